"""Sends a call straight to the extension, or to its registered operator.

The operator serves whatever PyTorch must see: tracing, tensor subclasses, modes and profilers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fused_norm import _jagged
from fused_norm._extension import _C


class NormArguments(NamedTuple):
    """The schema that the three norm operators share."""

    input: Tensor
    skip: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    eps: float | None
    normalized_shape: int | Sequence[int] | None
    centered: bool
    input_bias: Tensor | None
    skip_scale: float
    strict: bool
    return_sum: bool
    return_stats: bool
    weight_offset: float
    round_before_weight: bool
    out_dtype: torch.dtype | None


def norm(*arguments: Any) -> Any:
    """Takes `out`, `in_place` and then the fields of `NormArguments`."""
    if not is_dynamo_compiling():
        result = _C.norm(*arguments)
        if result is not None:
            return result
    return _unwrapped(_norm_operator(arguments[0], arguments[1], NormArguments(*arguments[2:])))


def functional(name: str, *arguments: Any) -> Any:
    """Runs an operator that writes to none of its arguments."""
    if not is_dynamo_compiling():
        result = getattr(_C, name)(*arguments)
        if result is not None:
            return result
    return _unwrapped(getattr(torch.ops.fused_norm, name).default(*arguments))


def _unwrapped(outputs: Sequence[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _norm_operator(out: Tensor | None, in_place: bool, call: NormArguments) -> Sequence[Any]:
    if isinstance(call.normalized_shape, (int, torch.SymInt)):
        call = call._replace(normalized_shape=(call.normalized_shape,))
    if any(_jagged.is_jagged(tensor) for tensor in (call.input, call.skip, out)):
        return _jagged_norm(out, in_place, call)
    statistics = (2 if call.centered else 1) if call.return_stats else 0
    if in_place:
        return call.input, call.skip, *torch.ops.fused_norm.norm_.default(*call)[:statistics]
    if out is not None:
        others = torch.ops.fused_norm.norm_out.default(out, *call)
        return out, *others[: statistics + (1 if call.return_sum else 0)]
    outputs: list[Tensor] = torch.ops.fused_norm.norm.default(*call)
    return outputs


def _jagged_norm(out: Tensor | None, in_place: bool, call: NormArguments) -> Sequence[Any]:
    shape = call.normalized_shape
    name = ("skip_" if shape is None else "") + ("layer_norm" if call.centered else "rms_norm")
    rank = len(shape) if isinstance(shape, Sequence) else 1
    packing = _jagged.Packing(name + ("_" if in_place else ""), call.input, rank)
    packed = call._replace(
        input=packing.values("input", call.input, written=in_place),
        skip=packing.values("skip", call.skip, written=in_place, broadcasts=not call.strict),
    )
    outputs = _norm_operator(packing.values("out", out, written=True), in_place, packed)
    targets = (call.input, call.skip) if in_place else () if out is None else (out,)
    return *targets, *(packing.nest(values) for values in outputs[len(targets) :])
