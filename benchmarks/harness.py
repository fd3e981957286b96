"""Checks and times one case: ours, its peers and its ceiling, in the same run."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fused_norm.timing import replay_time, wall_time

Inputs = tuple[Tensor, ...]
Contender = Callable[..., Any]

# Smaller inputs stay in L2 between layers of a model, so they are left there.
MAX_CACHED_BYTES = 4 << 20
ROTATED_BYTES = 200 << 20  # four times an H100's L2
MISSING_PEERS: dict[str, str] = {}


@dataclass
class Case:
    group: str
    label: str
    device: torch.device
    make_inputs: Callable[[], Inputs]
    moved_bytes: int
    ours: dict[str, Contender]
    peers: dict[str, Contender]
    # The error of one of ours as a fraction of what the contract allows.
    error: Callable[[str, Any, Inputs], float]
    eager: bool = False  # wall time of a Python loop, as on the CPU, instead of graph replay
    ceiling: Contender | None = None  # without one, a copy of `moved_bytes`


@dataclass
class Result:
    """Times are in microseconds."""

    group: str
    label: str
    ceiling: float
    ours: dict[str, float] = field(default_factory=dict)
    peers: dict[str, float] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)

    @property
    def time(self) -> float:
        """Our slowest mode's."""
        return max(self.ours.values())

    @property
    def best_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def of_ceiling(self) -> float:
        return self.ceiling / self.time

    @property
    def speedup(self) -> float:
        return self.peers[self.best_peer] / self.time


@cache
def optional(name: str) -> ModuleType | None:
    """A peer's module, or None after noting why it cannot be had."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        MISSING_PEERS[name.split(".")[0]] = str(error)
        return None


def compiled(function: Contender) -> Contender:
    """torch.compile for the one shape that it will see."""
    return torch.compile(function, dynamic=False, fullgraph=True)


def measure(case: Case) -> Result:
    torch.compiler.reset()
    torch.cuda.empty_cache()  # or the pools of earlier cases' graphs would stay reserved
    replayed = case.device.type == "cuda" and not case.eager
    rotated = replayed and case.moved_bytes > MAX_CACHED_BYTES
    count = math.ceil(ROTATED_BYTES / case.moved_bytes) if rotated else 1
    sets = [case.make_inputs() for _ in range(count)]

    def time(contender: Contender, sets: list[Inputs]) -> float:
        calls = [partial(contender, *inputs) for inputs in sets]
        if replayed:
            return replay_time(calls, max(2 * count, 6) if rotated else 100)
        return wall_time(calls[0], case.device)

    if case.ceiling is None:
        copied = partial(torch.randn, case.moved_bytes // 8, device=case.device)
        ceiling = time(torch.neg, [(copied(),) for _ in sets])
    else:
        ceiling = time(case.ceiling, sets)
    result = Result(case.group, case.label, ceiling)
    for name, contender in case.ours.items():
        error = case.error(name, contender(*sets[0]), sets[0])
        if not error <= 1:
            raise AssertionError(f"{case.label}, {name}: the error is {error} times the allowed")
        result.ours[name] = time(contender, sets)
    for name, contender in case.peers.items():
        try:
            contender(*sets[0])
        except (RuntimeError, ValueError, AssertionError) as error:  # a shape past its limits
            result.refused[name] = str(error).strip().split("\n")[0]
        else:
            result.peers[name] = time(contender, sets)
    return result
