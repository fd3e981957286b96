"""How the demo and the benchmarks take times. All results are microseconds per call."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

import torch

Call = Callable[[], object]


def replay_time(calls: Sequence[Call], length: int, replays: int = 9) -> float:
    """GPU time: the median replay of a CUDA graph of `length` calls, which take turns.

    Each call's outputs live until its next turn, so that calls on different inputs also write to
    different memory.
    """
    stream = _capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        calls[0]()
        graph = torch.cuda.CUDAGraph()
        outputs: list[object] = [None] * len(calls)
        graph.capture_begin()
        try:
            for turn in range(length):
                outputs[turn % len(calls)] = None
                outputs[turn % len(calls)] = calls[turn % len(calls)]()
        finally:
            graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        for event in events:
            graph.replay()
            event.record()
        stream.synchronize()
    milliseconds: list[float] = [a.elapsed_time(b) for a, b in pairwise(events)]
    return statistics.median(milliseconds) * 1e3 / length


def wall_time(call: Call, device: torch.device, seconds: float = 0.1, rounds: int = 9) -> float:
    """Wall time of calls in a Python loop: the median of `rounds`, which take `seconds` in all."""

    def measure(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / count

    measure(2)
    count = max(1, round(seconds / rounds / measure(3)))
    return statistics.median(measure(count) for _ in range(rounds)) * 1e6


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
