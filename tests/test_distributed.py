"""DTensors, on two processes."""

import contextlib
import datetime
import os
import warnings
from itertools import product

import pytest
import torch
import torch.distributed as dist
from support import LlamaNorm, assert_column_major, assert_same_bits, randomised
from test_sample import deviations
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.profiler import profile

import fused_norm
from fused_norm import Quantize, reference

PLACEMENTS = [Shard(0), Shard(1), Shard(2), Replicate(), Partial()]


def place(mesh, tensor, placement):
    if placement.is_partial():
        return DTensor.from_local(tensor / 2, mesh, [placement])
    return distribute_tensor(tensor, mesh, [placement])


@contextlib.contextmanager
def exchanged():
    """Gives a list that will hold the elements that this process put into each collective."""
    sizes = []
    with profile(record_shapes=True) as profiler:
        yield sizes
    events = [event for event in profiler.events() if event.name.startswith("gloo:")]
    sizes += [torch.Size(event.input_shapes[0]).numel() for event in events]


def assert_whole(outputs, expected, compare=assert_same_bits):
    if isinstance(expected, tuple):
        for output, wanted in zip(outputs, expected, strict=True):
            assert_whole(output, wanted, compare)
    else:
        compare(outputs.full_tensor(), expected)


def norms(mesh):
    x, s, w = torch.randn(3, 5, 8), torch.randn(3, 5, 8), torch.randn(8)
    groups = Quantize(torch.int8, group_size=4)
    calls = [
        lambda x, s: fused_norm.skip_layer_norm(x, s, w, w, return_sum=True, return_stats=True),
        lambda x, s: fused_norm.rms_norm(x, 8, gate=s, quantize=groups),
        lambda x, s: fused_norm.skip_rms_norm_(x, s, w),
    ]
    for call, first, second in product(calls, PLACEMENTS, PLACEMENTS):
        placed = place(mesh, x.clone(), first), place(mesh, s.clone(), second)
        with exchanged() as sizes:
            outputs = call(*placed)
        assert_whole(outputs, call(x.clone(), s.clone()))
        if first == second and first in (Shard(0), Shard(1)):
            assert not sizes and outputs[0].placements == (first,)
    for placement in PLACEMENTS:
        placed = place(mesh, x, placement)
        assert_whole(
            fused_norm.skip_rms_norm(placed, s[:, :1]), fused_norm.skip_rms_norm(x, s[:, :1])
        )
        assert_whole(fused_norm.layer_norm(placed, (5, 8)), fused_norm.layer_norm(x, (5, 8)))
        rotary = fused_norm.Rotary(*s[0].chunk(2, -1))
        assert_whole(*(fused_norm.rms_norm(t, 8, rotary=rotary) for t in (placed, x)))
        skip = place(mesh, s.clone(), placement)
        outputs = fused_norm.skip_rms_norm_(placed, skip, quantize=groups)
        assert_whole(outputs, fused_norm.skip_rms_norm_(x, s.clone(), quantize=groups))
        assert outputs[1] is skip and outputs[0][1].stride() == (5, 1, 15)
        assert_column_major(outputs[0][1].to_local())
    with pytest.raises(RuntimeError, match=r"weight has shape \[7\]"):
        fused_norm.rms_norm(place(mesh, x, Shard(0)), 8, w[:7])


def softmaxes(mesh):
    x, k = torch.randn(3, 5, 8), torch.randn(3, 8, 7)
    options = {"mask": torch.rand(5, 1) < 0.8, "is_causal": True, "softcap": 2.0}
    for placement, dim in product(PLACEMENTS, (1, -1)):
        placed = place(mesh, x, placement)
        with exchanged() as sizes:
            result = fused_norm.softmax(placed, dim, **options)
        assert_whole(result, fused_norm.softmax(x, dim, **options))
        assert not (sizes and placement == Shard(0))
    for first, second in product(PLACEMENTS, repeat=2):
        placed = place(mesh, x, first), place(mesh, k, second)
        with exchanged() as sizes:
            outputs = fused_norm.gemm_softmax(*placed, return_stats=True, **options)
        expected = fused_norm.gemm_softmax(x, k, return_stats=True, **options)
        assert_whole(outputs, expected, torch.testing.assert_close)
        assert not (sizes and (first, second) in [(Shard(0), Shard(0)), (Shard(1), Replicate())])


def log_probs(mesh):
    x, head, bias = torch.randn(3, 5, 8), torch.randn(101, 8), torch.randn(101)
    target = torch.randint(101, (3, 5))
    target[0, :3] = torch.tensor([-100, 0, 100])
    options = {"scale": 0.7, "return_entropy": True}
    for bias in (bias, bias.masked_fill(torch.arange(101) > 40, -torch.inf)):  # noqa: B020
        expected = fused_norm.linear_log_prob(x, head, target, bias, **options)
        for first, second in product(PLACEMENTS, (Shard(0), Shard(1), Replicate())):
            placed = place(mesh, x, first), place(mesh, head, second)
            with exchanged() as sizes:
                outputs = fused_norm.linear_log_prob(*placed, target, bias, **options)
            assert_whole(outputs, expected, torch.testing.assert_close)
            if (first, second) == (Replicate(), Shard(0)):
                assert sizes == [3 * target.numel()]
    with pytest.raises(RuntimeError, match="target"):
        fused_norm.linear_log_prob(x, place(mesh, head, Shard(0)), target.fill_(101))


def choices(mesh):
    x, head = torch.randn(3, 5, 8).round(), torch.randn(101, 8).round()  # which have ties
    each = torch.rand(3, 5) + 0.5
    bias = torch.zeros(101).index_fill(0, torch.arange(30, 99), -torch.inf)
    target = torch.randint(30, (3, 5)).index_fill(1, torch.tensor([0, 2]), -100)
    calls = [
        lambda x, w: fused_norm.linear_log_prob(x, w, target, softcap=9.0, temperature=each),
        lambda x, w: fused_norm.linear_top_k(x, w, 4, temperature=each),
        lambda x, w: fused_norm.linear_top_k(x, w, 101, bias),
        lambda x, w: fused_norm.linear_sample(x, w, temperature=0),
        lambda x, w: fused_norm.linear_sample(x, w, temperature=each * 0, top_k=60),
    ]
    for call, first, second in product(calls, PLACEMENTS[::3], (Shard(0), Replicate())):
        placed = place(mesh, x, first), place(mesh, head, second)
        assert_whole(call(*placed), call(x, head), torch.testing.assert_close)
    divided = place(mesh, head, Shard(0))
    with exchanged() as sizes:
        fused_norm.linear_top_k(x, divided, 4)
        fused_norm.linear_sample(x, divided)
    assert sizes == [15 * numbers for numbers in (2 * 4 + 1, 4, 3)]

    many = x[0, 0].div(4).expand(8000, 8).clone()
    logs = reference.head(many[0], head).value
    for seeds, first, top_k in [
        ((0, 0), Shard(0), None),
        ((1, 2), Replicate(), None),
        ((0, 0), Replicate(), 70),
    ]:
        placed = place(mesh, many, first), divided if first == Replicate() else head
        torch.manual_seed(seeds[dist.get_rank()])
        tokens, log_probs = fused_norm.linear_sample(*placed, top_k=top_k)
        halves = DTensor.from_local(tokens.to_local()[None], mesh, [Shard(0)]).full_tensor()
        assert torch.equal(*halves) == (first == Replicate())
        kept = logs.sort(descending=True, stable=True).indices[:top_k]
        expected = torch.zeros_like(logs).index_copy(0, kept, logs[kept].softmax(0))
        assert deviations(tokens.full_tensor(), expected) < 4.5
        torch.testing.assert_close(log_probs.full_tensor(), logs[tokens.full_tensor()].float())


def models(mesh):
    x = torch.randn(2, 6, 32)
    for norm in (torch.nn.LayerNorm(32), LlamaNorm(32)):
        expected = fused_norm.fuse(randomised(norm))(x)
        parallel = parallelize_module(norm, mesh, SequenceParallel())
        assert_whole(parallel(place(mesh, x, Shard(1))), expected)
    compiled = torch.compile(fused_norm.skip_rms_norm, backend="aot_eager", fullgraph=True)
    placed = place(mesh, x, Shard(1))
    assert_whole(compiled(placed, placed), fused_norm.skip_rms_norm(x, x))


def run_process(rank, store):
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("error", category=category, module="fused_norm")
    for part in (norms, softmaxes, log_probs, choices, models):
        torch.manual_seed(0)
        with torch.no_grad():
            part(mesh)
    dist.barrier()
    # gloo's threads can abort an interpreter that is finalising, by releasing their last tensors.
    os._exit(0)


def test_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_process, (tmp_path / "store",), nprocs=2)
