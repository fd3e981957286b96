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
    return wall_times([call], device, seconds, rounds)[0]


def wall_times(
    calls: Sequence[Call], device: torch.device, seconds: float = 0.1, rounds: int = 9
) -> list[float]:
    """Each one's `wall_time`. They take turns, so that a machine's slow spells hit all alike."""

    def measure(call: Call, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / count

    def count_for(call: Call) -> int:
        measure(call, 2)
        return max(1, round(seconds / rounds / measure(call, 3)))

    counts = [*map(count_for, calls)]
    turns = [[*map(measure, calls, counts)] for _ in range(rounds)]
    return [statistics.median(times) * 1e6 for times in zip(*turns, strict=True)]


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
