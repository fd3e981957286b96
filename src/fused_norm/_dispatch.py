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


class Quantize(NamedTuple):
    """Turns a norm's result into `(codes, scale)`, with value ≈ codes × scale.

    `dtype` is float8_e4m3fn, float8_e5m2 or int8. Without a float32 `scale`, one is computed for
    each row, or for each `group_size` columns.
    """

    dtype: torch.dtype
    scale: Tensor | None = None
    group_size: int | None = None


class NormArguments(NamedTuple):
    """The schema that the three norm operators share."""

    input: Tensor
    skip: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    eps: float | None
    normalized_shape: int | Sequence[int] | None
    centered: bool
    input_bias: Tensor | None = None
    skip_scale: float = 1.0
    strict: bool = False
    return_sum: bool = False
    return_stats: bool = False
    weight_offset: float = 0.0
    round_before_weight: bool = False
    out_dtype: torch.dtype | None = None
    input_scale: Tensor | None = None
    gate: Tensor | None = None
    gate_first: bool = False
    code_dtype: torch.dtype | None = None
    code_scale: Tensor | None = None
    group_size: int | None = None


def norm(quantize: Quantize | None, *arguments: Any) -> Any:
    """Takes `out`, `in_place` and then the fields of `NormArguments`; `quantize` adds its own."""
    if quantize is not None:
        return _quantized(quantize, arguments)
    if not is_dynamo_compiling():
        result = _C.norm(*arguments)
        if result is not None:
            return result
    return _unwrapped(_norm_operator(arguments[0], arguments[1], NormArguments(*arguments[2:])))


def _quantized(quantize: Quantize, arguments: tuple[Any, ...]) -> Any:
    if not isinstance(quantize, Quantize) or quantize.dtype is None:
        raise TypeError(
            f"{_name(NormArguments(*arguments[2:]))}: quantize is {quantize!r}; "
            "it must be a fused_norm.Quantize with a dtype"
        )
    outputs = norm(None, *arguments, *quantize)
    if not isinstance(outputs, tuple):
        return outputs, quantize.scale
    if quantize.scale is not None:
        return (outputs[0], quantize.scale), *outputs[1:]
    return outputs if len(outputs) == 2 else (outputs[:2], *outputs[2:])


def _name(call: NormArguments) -> str:
    kind = "layer_norm" if call.centered else "rms_norm"
    return f"skip_{kind}" if call.normalized_shape is None else kind


def functional(name: str, *arguments: Any) -> Any:
    """Runs an operator that writes to none of its arguments."""
    if not is_dynamo_compiling():
        result = getattr(_C, name)(*arguments)
        if result is not None:
            return result
    if any(is_sharded(argument) for argument in arguments):
        from fused_norm import _sharded

        return _unwrapped(getattr(_sharded, name)(*arguments))
    return _unwrapped(getattr(torch.ops.fused_norm, name).default(*arguments))


def is_sharded(argument: object) -> bool:
    """Whether it is a DTensor, whose module takes a second to import."""
    return isinstance(argument, Tensor) and hasattr(argument, "device_mesh")


def _unwrapped(outputs: Sequence[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _norm_operator(out: Tensor | None, in_place: bool, call: NormArguments) -> Sequence[Any]:
    if isinstance(call.normalized_shape, (int, torch.SymInt)):
        call = call._replace(normalized_shape=(call.normalized_shape,))
    if any(_jagged.is_jagged(tensor) for tensor in (out, *call)):
        return _jagged_norm(out, in_place, call)
    if any(is_sharded(tensor) for tensor in (out, *call)):
        from fused_norm import _sharded

        return _sharded.norm(out, in_place, call)
    statistics = (2 if call.centered else 1) if call.return_stats else 0
    if in_place:
        return call.input, call.skip, *torch.ops.fused_norm.norm_.default(*call)[:statistics]
    if out is not None:
        others = torch.ops.fused_norm.norm_out.default(out, *call)
        scales = 1 if call.code_dtype is not None and call.code_scale is None else 0
        return out, *others[: scales + (1 if call.return_sum else 0) + statistics]
    outputs: list[Tensor] = torch.ops.fused_norm.norm.default(*call)
    return outputs


def _jagged_norm(out: Tensor | None, in_place: bool, call: NormArguments) -> Sequence[Any]:
    shape = call.normalized_shape
    rank = len(shape) if isinstance(shape, Sequence) else 1
    packing = _jagged.Packing(_name(call) + ("_" if in_place else ""), call.input, rank)
    packed = call._replace(
        input=packing.values("input", call.input, written=in_place),
        skip=packing.values("skip", call.skip, written=in_place, broadcasts=not call.strict),
        code_scale=packing.values("quantize.scale", call.code_scale, False, broadcasts=True),
        **{
            name: packing.values(name, getattr(call, name), False, broadcasts=True)
            for name in ("weight", "bias", "input_bias", "input_scale", "gate")
        },
    )
    outputs = _norm_operator(packing.values("out", out, written=True), in_place, packed)
    targets = (call.input, call.skip) if in_place else () if out is None else (out,)
    return *targets, *(packing.nest(values) for values in outputs[len(targets) :])
