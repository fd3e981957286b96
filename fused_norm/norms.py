"""The norm functions. docs/api.md describes their options; docs/numerics.md, their rounding.

Each one hands its arguments straight on, in the order of the operators' schemas: on small inputs
the time spent in Python is a good part of the call.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fused_norm._dispatch import Quantize, Rotary, norm


def skip_layer_norm(
    input: Tensor,
    skip: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    input_bias: Tensor | None = None,
    skip_scale: float = 1.0,
    strict: bool = False,
    return_sum: bool = False,
    return_stats: bool = False,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    input_scale: Tensor | None = None,
    gate: Tensor | None = None,
    gate_first: bool = False,
    quantize: Quantize | None = None,
    rotary: Rotary | None = None,
) -> Any:
    """LayerNorm of `(input + input_bias) * input_scale + skip_scale * skip`, row by row.

    Returns the result, or a tuple of it and what was asked for: the sum, then mean and rstd.
    `skip` broadcasts to `input`, except in strict mode, which leaves the sum unrounded.
    """
    return norm(
        quantize, rotary, out, False, input, skip, weight, bias, eps, None, True, input_bias,
        skip_scale, strict, return_sum, return_stats, weight_offset, round_before_weight, out_dtype,
        input_scale, gate, gate_first,
    )  # fmt: skip


def skip_rms_norm(
    input: Tensor,
    skip: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    input_bias: Tensor | None = None,
    skip_scale: float = 1.0,
    strict: bool = False,
    return_sum: bool = False,
    return_stats: bool = False,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    input_scale: Tensor | None = None,
    gate: Tensor | None = None,
    gate_first: bool = False,
    quantize: Quantize | None = None,
    rotary: Rotary | None = None,
) -> Any:
    """RMSNorm of `(input + input_bias) * input_scale + skip_scale * skip`, row by row.

    Returns the result, or a tuple of it and what was asked for: the sum, then rstd.
    `skip` broadcasts to `input`, except in strict mode, which leaves the sum unrounded.
    """
    return norm(
        quantize, rotary, out, False, input, skip, weight, bias, eps, None, False, input_bias,
        skip_scale, strict, return_sum, return_stats, weight_offset, round_before_weight, out_dtype,
        input_scale, gate, gate_first,
    )  # fmt: skip


def skip_layer_norm_(
    input: Tensor,
    skip: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    input_bias: Tensor | None = None,
    skip_scale: float = 1.0,
    strict: bool = False,
    return_stats: bool = False,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    input_scale: Tensor | None = None,
    gate: Tensor | None = None,
    gate_first: bool = False,
    out: Tensor | None = None,
    quantize: Quantize | None = None,
    rotary: Rotary | None = None,
) -> Any:
    """`skip_layer_norm` in place: `input` becomes the result and `skip` the sum.

    Returns `(result, skip)`, followed by mean and rstd if asked for. With `out` or `quantize`,
    the result goes to `out` or to new tensors, and `input` is only read.
    """
    return norm(
        quantize, rotary, out, True, input, skip, weight, bias, eps, None, True, input_bias,
        skip_scale, strict, False, return_stats, weight_offset, round_before_weight, None,
        input_scale, gate, gate_first,
    )  # fmt: skip


def skip_rms_norm_(
    input: Tensor,
    skip: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    input_bias: Tensor | None = None,
    skip_scale: float = 1.0,
    strict: bool = False,
    return_stats: bool = False,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    input_scale: Tensor | None = None,
    gate: Tensor | None = None,
    gate_first: bool = False,
    out: Tensor | None = None,
    quantize: Quantize | None = None,
    rotary: Rotary | None = None,
) -> Any:
    """`skip_rms_norm` in place: `input` becomes the result and `skip` the sum.

    Returns `(result, skip)`, followed by rstd if asked for. With `out` or `quantize`,
    the result goes to `out` or to new tensors, and `input` is only read.
    """
    return norm(
        quantize, rotary, out, True, input, skip, weight, bias, eps, None, False, input_bias,
        skip_scale, strict, False, return_stats, weight_offset, round_before_weight, None,
        input_scale, gate, gate_first,
    )  # fmt: skip


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    input_bias: Tensor | None = None,
    strict: bool = False,
    return_sum: bool = False,
    return_stats: bool = False,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    input_scale: Tensor | None = None,
    gate: Tensor | None = None,
    gate_first: bool = False,
    quantize: Quantize | None = None,
    rotary: Rotary | None = None,
) -> Any:
    """`torch.nn.functional.layer_norm`, with the options of `skip_layer_norm`."""
    if normalized_shape is None:
        _refuse_no_shape("layer_norm")
    return norm(
        quantize, rotary, out, False, input, None, weight, bias, eps, normalized_shape, True,
        input_bias, 1.0, strict, return_sum, return_stats, weight_offset, round_before_weight,
        out_dtype, input_scale, gate, gate_first,
    )  # fmt: skip


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    input_bias: Tensor | None = None,
    strict: bool = False,
    return_sum: bool = False,
    return_stats: bool = False,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    input_scale: Tensor | None = None,
    gate: Tensor | None = None,
    gate_first: bool = False,
    quantize: Quantize | None = None,
    rotary: Rotary | None = None,
) -> Any:
    """`torch.nn.functional.rms_norm`, with the options of `skip_rms_norm`."""
    if normalized_shape is None:
        _refuse_no_shape("rms_norm")
    return norm(
        quantize, rotary, out, False, input, None, weight, bias, eps, normalized_shape, False,
        input_bias, 1.0, strict, return_sum, return_stats, weight_offset, round_before_weight,
        out_dtype, input_scale, gate, gate_first,
    )  # fmt: skip


def _refuse_no_shape(function: str) -> NoReturn:
    """The operators would take such a call for a skip norm's."""
    raise TypeError(
        f"{function}: normalized_shape is None; it must be an int or a sequence of ints"
    )
