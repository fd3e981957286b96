"""CUDA streams, green contexts, graphs, dependent launch and memory."""

import concurrent.futures
import contextlib
import functools

import pytest
import torch
from support import assert_same_bits, check, check_gemm, check_softmax, operands

import fused_norm
from fused_norm import _C

SHAPES = [(1, 768), (8, 8192), (700, 1001), (3, 131072), (2, 600000)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_graph_replay_sees_new_input(cuda, shape):
    x, s, w, b = operands(shape, torch.bfloat16, cuda).values()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fused_norm.skip_layer_norm(x, s, w, b)
    x.normal_()
    graph.replay()
    assert_same_bits(result, fused_norm.skip_layer_norm(x, s, w, b))


def test_side_stream_behind_a_slow_producer(cuda):
    x, s, w, b = operands((64, 1024), torch.float16, cuda).values()
    expected = fused_norm.skip_layer_norm(x, s, w, b)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        result = fused_norm.skip_layer_norm(late.copy_(x), s, w, b)
        assert not torch.cuda.current_stream().query()  # the call did not synchronise
    torch.cuda.synchronize()
    assert_same_bits(result, expected)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_kernel_sees_what_the_previous_one_wrote(cuda, shape):
    def chain(x, s, between):
        for _ in range(30):
            # One launch writes all that the next reads: input, skip, weight and bias.
            x, s = fused_norm.skip_layer_norm(x, s, x[-1], s[0], skip_scale=0.5, return_sum=True)
            between()
            x, s = fused_norm.skip_rms_norm(x, s, s[-1], return_sum=True)
            between()
            fused_norm.skip_layer_norm_(s, x)
            between()
            fused_norm.layer_norm(x, shape[-1], out=x)
            between()
        return x

    x, s, _, _ = operands(shape, torch.float32, cuda).values()
    expected = chain(x, s, torch.cuda.synchronize)
    assert expected.isfinite().all()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(x, s, lambda: None)
    for _ in range(5):
        graph.replay()
        assert_same_bits(result, expected)


def test_no_memory_beyond_the_outputs(cuda):
    x = torch.randn(4, 32, 6, 1024, device=cuda).half()[:, 1:, :4, 1:513]
    s, w = torch.randn(31, 1, 512, device=cuda), torch.randn(513, device=cuda)[1:]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = fused_norm.skip_layer_norm(x, s, w)
    assert torch.cuda.max_memory_allocated() - before == result.nbytes


@functools.cache
def green_context(multiprocessors):
    return torch.cuda.green_contexts.GreenContext.create(num_sms=multiprocessors, device_id=0)


@contextlib.contextmanager
def part_of_the_card(multiprocessors):
    torch.cuda.synchronize()
    with torch.cuda.stream(green_context(multiprocessors).Stream()):
        yield
        torch.cuda.current_stream().synchronize()


def check_everything_that_takes_clusters(device, before_each=lambda: None):
    for shape in [(1, 128256), (3, 262144), (40, 50257), (2, 600000)]:
        tensors = operands(shape, torch.bfloat16, device)
        before_each()
        check_softmax(tensors["input"])
        before_each()
        check("layer", **tensors)
    for m, n, k in [(300, 2000, 64), (4096, 1000, 768), (4096, 256, 1024), (1024, 9000, 512)]:
        a, b = torch.randn(m, k, device=device), torch.randn(k, n, device=device) / k**0.5
        a, b, target = a.half(), b.half(), torch.randint(n, (m,), device=device)
        before_each()
        check_gemm(a, b)
        exact = (a.double() @ b.double()).log_softmax(-1).gather(-1, target[:, None])[:, 0]
        torch.testing.assert_close(fused_norm.linear_log_prob(a, b.T, target), exact.float())


@pytest.mark.parametrize("multiprocessors", [8, 16, 64])
def test_plans_follow_a_green_context(cuda, multiprocessors):
    whole = _C.multiprocessors()
    with part_of_the_card(multiprocessors):
        assert _C.multiprocessors() == multiprocessors
        check_everything_that_takes_clusters(cuda)
    assert _C.multiprocessors() == whole


def test_a_refused_cluster_is_planned_again(cuda):
    with part_of_the_card(8):
        check_everything_that_takes_clusters(cuda, lambda: _C.set_max_cluster(16))


def test_without_clusters(cuda):
    with part_of_the_card(24):
        check_everything_that_takes_clusters(cuda, lambda: _C.set_max_cluster(1))


def test_the_first_call_of_a_thread(cuda):
    x = torch.randn(8, 4096, device=cuda)
    expected, out = fused_norm.rms_norm(x, 4096), torch.empty_like(x)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(fused_norm.rms_norm, x, 4096, out=out).result()
    assert_same_bits(out, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device():
    x = torch.randn(8, 4096, device="cuda:0")
    assert_same_bits(fused_norm.rms_norm(x.to("cuda:1"), 4096).to(x), fused_norm.rms_norm(x, 4096))
