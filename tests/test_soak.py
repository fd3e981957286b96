"""Many random calls on several threads and streams, with invalid ones among them."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random

import pytest
import torch
from support import CODES, check, check_codes, check_gemm, check_softmax, operands, run
from test_norm_errors import BAD_CALLS, bad_call

import fused_norm
from fused_norm import Quantize, reference

CALLS, THREADS = 10_000, 4


def checked_call(random, device):
    """A call, and its first output, which has been held to float64."""
    dtype = random.choice([torch.float16, torch.bfloat16, torch.float32])
    width = random.choice([8, 64, 111, 768, 1001, 2880, 4096, 7168, 40000, 140001])
    rows = random.randint(1, max(1, min(70, 200_000 // width)))
    kind, operator = random.choice(["layer", "rms"]), random.randrange(6)
    tensors = operands((rows, width), dtype, device, kind)
    x = tensors["input"]
    if operator < 2:
        tensors |= random.choice([{}, {"strict": True}, {"gate": x}, {"input_scale": x[:1]}])
        return partial(run, kind, **tensors), check(kind, **tensors)
    if operator == 2:
        size = random.choice([None, 64]) if width % 64 == 0 else None
        tensors["quantize"] = Quantize(random.choice(CODES), group_size=size)
        return lambda: run(kind, **tensors)[0], check_codes(kind, **tensors)[0]
    if operator == 3:
        options = random.choice([{}, {"mask": x[0] > 0, "scale": 0.3}, {"is_causal": True}])
        return partial(fused_norm.softmax, x, **options), check_softmax(x, **options)
    a, b = (torch.randn(n, 72, device=device).to(dtype) / 3 for n in (rows, min(width, 5000)))
    if operator == 4:
        return partial(fused_norm.gemm_softmax, a, b.T), check_gemm(a, b.T)
    arguments = a, b, torch.randint(len(b), (rows,), device=device)
    result = fused_norm.linear_log_prob(*arguments)
    assert reference.linear_log_prob(*arguments)[0].error(result) <= 1
    return partial(fused_norm.linear_log_prob, *arguments), result


def count_wrong(seed, stream, good, bad):
    random = Random(seed)
    with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
        wrong = 0
        for _ in range(CALLS // THREADS // 2):
            if random.random() < 0.1:
                with pytest.raises(RuntimeError, match="skip_layer_norm: "):
                    fused_norm.skip_layer_norm(**random.choice(bad))
            call, expected = random.choice(good)
            wrong = wrong + (call().view(torch.uint8) != expected.view(torch.uint8)).any()
        return int(wrong)


def test_soak(device):
    random, on_gpu = Random(0), device == "cuda"
    good = [checked_call(random, device) for _ in range(200)]
    bad = [bad_call(device, message) for message in BAD_CALLS]
    streams = [torch.cuda.Stream() if on_gpu else None for _ in range(THREADS)]
    memory = []
    with contextlib.ExitStack() as stack:
        # cuBLAS keeps a workspace for each pair of a thread and a stream.
        workers = [stack.enter_context(ThreadPoolExecutor(1)) for _ in streams]
        for half in range(2):
            if on_gpu:
                torch.cuda.synchronize()
            counts = [
                worker.submit(count_wrong, 2 * i + half, streams[i], good, bad)
                for i, worker in enumerate(workers)
            ]
            assert [count.result() for count in counts] == [0] * THREADS
            memory.append(torch.cuda.memory_allocated() if on_gpu else 0)
    assert memory[1] <= memory[0]
