"""What can be asked of the harness, and what an operator's builder gives it."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

Inputs = dict[str, Tensor]
Contender = Callable[..., Any]  # takes the inputs as keywords

LAYOUTS = ("dense", "offset", "padded", "transposed")
INTERFACES = ("function", "module", "compile")
CHECKED_ROWS = 64
MISSING_PEERS: dict[str, str] = {}


@dataclass(frozen=True)
class Job:
    """`shape` is rows × width for a norm or a softmax, batch × M × N × K for gemm_softmax, tokens ×
    vocabulary × hidden for a head, and rows × out × hidden for a linear layer.
    """

    operator: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    options: tuple[str, ...] = ()
    layout: str = "dense"
    interface: str = "function"
    eager: bool = False  # on a GPU: wall time of a Python loop, instead of graph replay
    group: str = ""  # for the summary; by default, the operator

    @property
    def label(self) -> str:
        words = [self.operator, str(self.dtype)[6:], "x".join(map(str, self.shape)), *self.options]
        words += [
            word for word in (self.layout, self.interface) if word not in ("dense", "function")
        ]
        return " ".join(words + (["eager"] if self.eager else []))

    def has(self, *options: str) -> bool:
        return any(option in self.options for option in options)

    def require(self, rank: int, options: tuple[str, ...]) -> None:
        if len(self.shape) != rank or min(self.shape) < 1:
            raise ValueError(f"{self.label}: the shape must be {rank} positive sizes")
        given = [(self.layout, LAYOUTS), (self.interface, INTERFACES)]
        for word, known in given + [(option, options) for option in self.options]:
            if word not in known:
                raise ValueError(f"{self.label}: {word} must be one of {', '.join(known)}")

    def activations(
        self, shape: tuple[int, ...], device: torch.device, dtype: Any = None
    ) -> Tensor:
        """Random values in the job's layout."""
        new: dict[str, Any] = {"dtype": dtype or self.dtype, "device": device}
        if self.layout == "offset":
            return torch.randn(math.prod(shape) + 1, **new)[1:].view(shape)
        if self.layout == "padded":
            return torch.randn(*shape[:-1], shape[-1] + 64, **new)[..., : shape[-1]]
        if self.layout == "transposed":
            return torch.randn(*shape[:-2], shape[-1], shape[-2], **new).mT
        return torch.randn(shape, **new)


@dataclass
class Case:
    make_inputs: Callable[[], Inputs]
    moved_bytes: int
    ours: dict[str, Contender]  # each mode's
    eager: Contender  # the same steps in PyTorch
    # Given a mode, an output and its inputs: the error as a fraction of what the contract allows.
    error: Callable[[str, Any, Inputs], float]
    peers: dict[str, Contender]  # beside PyTorch
    ceiling: Contender | None = None  # without one, a copy of `moved_bytes`


class SomeRows:
    """The rows of a result that are compared with float64, spread from its first to its last."""

    def __init__(self, like: Tensor) -> None:
        self.rows = like.shape[:-1]
        count = max(2, min(CHECKED_ROWS, (1 << 20) // like.shape[-1]))
        flat = torch.linspace(0, self.rows.numel() - 1, count, dtype=torch.float64).long().unique()
        self.index = torch.unravel_index(flat.to(like.device), self.rows)

    def __call__(self, tensor: Tensor) -> Tensor:
        if tensor.dim() < 2:
            return tensor
        bits = tensor.view(torch.uint8) if tensor.dtype.itemsize == 1 else tensor
        return bits.expand(*self.rows, -1)[self.index].view(tensor.dtype)


def parse_shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("x")))


def missing_peers() -> list[str]:
    return [f"Not run: {name} ({reason})" for name, reason in MISSING_PEERS.items()]


@cache
def optional(name: str) -> ModuleType | None:
    """A peer's module, or None after noting why it cannot be had."""
    try:
        return importlib.import_module(name)
    except Exception as error:  # some raise their own errors without the CUDA that they want
        MISSING_PEERS[name.split(".")[0]] = str(error)
        return None
