"""Sends a call straight to the extension, or to its registered operator.

The operator serves whatever PyTorch must see: tracing, tensor subclasses, modes and profilers.

Dynamo guards every function, module and builtin that it meets here, and checks those guards at each
compiled call. So an ordinary call's path uses few, and reaches no other module of ours.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor
from torch.compiler import is_dynamo_compiling

from fused_norm import _floats, _jagged, _operators  # noqa: F401 (_floats registers rules)
from fused_norm._extension import _C
from fused_norm._operators import NormArguments as NormArguments

_OVERLOADS = {name: getattr(torch.ops.fused_norm, name).default for name in _C.shortcuts}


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
    if not is_dynamo_compiling() and (result := _C.norm(*arguments)) is not None:
        return result
    if isinstance(shape := arguments[7], (int, SymInt)):
        arguments = (*arguments[:7], (shape,), *arguments[8:])
    return _through_operator("norm", arguments[2:], arguments[0], arguments[1])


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
    if not is_dynamo_compiling() and (result := getattr(_C, name)(*arguments)) is not None:
        return result
    return _through_operator(name, arguments, None, False)


def _through_operator(name: str, given: Sequence[Any], out: Tensor | None, in_place: bool) -> Any:
    arguments = _as_constants(given) if is_dynamo_compiling() else given
    rules = _rules_for((out, *arguments))
    if rules is None and out is None and not in_place:
        outputs = _OVERLOADS[name](*arguments)
    elif name == "norm":
        outputs = (rules or _operators).norm(out, in_place, NormArguments(*arguments))
    elif hasattr(rules, name):
        outputs = getattr(rules, name)(*arguments)
    else:
        raise RuntimeError(f"{name}: the linear functions take no nested tensor or DTensor")
    return outputs[0] if len(outputs) == 1 else (*outputs,)


def _as_constants(arguments: Sequence[Any]) -> Sequence[Any]:
    """Makes floats constants of Dynamo's graph; `_floats` says why."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return [guard_scalar(each) if isinstance(each, float) else each for each in arguments]


def _rules_for(arguments: Sequence[Any]) -> Any:
    """The module that has each operator for nested tensors or DTensors, if the call has those."""
    rules: Any = None
    for argument in arguments:
        for each in argument if isinstance(argument, list) else (argument,):
            if not isinstance(each, Tensor):
                continue
            if each.is_nested:
                return _jagged
            # DTensor's module takes a second to import.
            if type(each) is not Tensor and hasattr(each, "device_mesh"):
                from fused_norm import _sharded

                rules = _sharded
    return rules
