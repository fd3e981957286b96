"""Sends a call straight to the extension, or to its registered operator.

The operator serves whatever PyTorch must see: tracing, tensor subclasses, modes and profilers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fused_norm import _floats, _jagged, _operators
from fused_norm._extension import _C
from fused_norm._operators import NormArguments as NormArguments


class Quantize(NamedTuple):
    """Turns a norm's result into `(quantized, scale)`, whose product is about that result.

    `dtype` is float8_e4m3fn, float8_e5m2 or int8. Without a float32 `scale`, one is computed for
    each row, or for each `group_size` columns.
    """

    dtype: torch.dtype
    scale: Tensor | None = None
    group_size: int | None = None


class Rotary(NamedTuple):
    """Rotary position embedding (RoPE) of a head's first `turned` columns.

    `cos` and `sin` are `[..., turned / 2]`, one value for each pair of columns. Column i pairs with
    i + turned / 2 or, if `interleaved`, 2i with 2i + 1.
    """

    cos: Tensor
    sin: Tensor
    interleaved: bool = False


def norm(quantize: Quantize | None, rotary: Rotary | None, *arguments: Any) -> Any:
    """Takes `out`, `in_place` and then the fields of `NormArguments`, up to those of `quantize`."""
    if quantize is not None or rotary is not None:
        return _with_bundles(quantize, rotary, arguments)
    if is_dynamo_compiling():
        arguments = _floats.as_constants(arguments)
    elif (result := _C.norm(*arguments)) is not None:
        return result
    call = NormArguments(*arguments[2:])
    if isinstance(call.normalized_shape, (int, torch.SymInt)):
        call = call._replace(normalized_shape=(call.normalized_shape,))
    rules = _rules_for(arguments)
    run = _operators.norm if rules is None else rules.norm
    return _unwrapped(run(arguments[0], arguments[1], call))


def is_rotary(argument: object) -> bool:
    return isinstance(argument, Rotary) and argument.cos is not None


def _with_bundles(
    quantize: Quantize | None, rotary: Rotary | None, arguments: tuple[Any, ...]
) -> Any:
    problem = None
    if quantize is not None and (not isinstance(quantize, Quantize) or quantize.dtype is None):
        problem = f"quantize is {quantize!r}; it must be a fused_norm.Quantize with a dtype"
    if rotary is not None and not is_rotary(rotary):
        problem = (
            f"rotary is of type {type(rotary).__name__}; it must be a fused_norm.Rotary with tables"
        )
    if problem:
        function = _operators.function_name(arguments[1], NormArguments(*arguments[2:]))
        raise TypeError(f"{function}: {problem}")
    if quantize is None:
        return norm(None, None, *arguments, None, None, None, False, *rotary or ())
    column_major_scales = True
    outputs = norm(None, None, *arguments, *quantize, column_major_scales, *rotary or ())
    if not isinstance(outputs, tuple):
        return outputs, quantize.scale
    if quantize.scale is not None:
        return (outputs[0], quantize.scale), *outputs[1:]
    return outputs if len(outputs) == 2 else (outputs[:2], *outputs[2:])


def functional(name: str, *arguments: Any) -> Any:
    """Runs an operator that writes to none of its arguments."""
    if is_dynamo_compiling():
        arguments = _floats.as_constants(arguments)
    elif (result := getattr(_C, name)(*arguments)) is not None:
        return result
    listed = [item for each in arguments if isinstance(each, list) for item in each]
    if (rules := _rules_for([*arguments, *listed])) is not None:
        if not hasattr(rules, name):
            raise RuntimeError(f"{name}: the linear functions take no nested tensor or DTensor")
        return _unwrapped(getattr(rules, name)(*arguments))
    return _unwrapped(getattr(torch.ops.fused_norm, name).default(*arguments))


def is_sharded(argument: object) -> bool:
    """Whether it is a DTensor, whose module takes a second to import."""
    return isinstance(argument, Tensor) and hasattr(argument, "device_mesh")


def _rules_for(arguments: Sequence[Any]) -> Any:
    """The module that has each operator for nested tensors or DTensors, if the call has those."""
    if any(_jagged.is_nested(argument) for argument in arguments):
        return _jagged
    if any(is_sharded(argument) for argument in arguments):
        from fused_norm import _sharded

        return _sharded
    return None


def _unwrapped(outputs: Sequence[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
