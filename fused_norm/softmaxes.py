"""Softmax, alone and after a GEMM. docs/api.md describes the options."""

from typing import Any

import torch
from torch import Tensor

from fused_norm._dispatch import functional
from fused_norm.heads import linear_log_prob as linear_log_prob  # pickles name it here


def softmax(
    input: Tensor,
    dim: int = -1,
    *,
    scale: float = 1.0,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    is_causal: bool = False,
    dtype: torch.dtype | None = None,
    softcap: float | None = None,
) -> Tensor:
    """`softmax(scale * input + bias)` along `dim`, over what `mask` and `is_causal` keep.

    `bias` and `mask` broadcast to `input`. With any of the three, a row that is left with only
    -inf gives zeros. A `softcap` c makes `scale * input` c tanh(scale * input / c).
    """
    result: Tensor = functional(
        "softmax", input, dim, scale, bias, mask, is_causal, False, dtype, False, softcap
    )
    return result


def log_softmax(
    input: Tensor,
    dim: int = -1,
    *,
    scale: float = 1.0,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    is_causal: bool = False,
    dtype: torch.dtype | None = None,
    softcap: float | None = None,
) -> Tensor:
    """The logarithm of `softmax`, computed without forming it."""
    result: Tensor = functional(
        "softmax", input, dim, scale, bias, mask, is_causal, True, dtype, False, softcap
    )
    return result


def gemm_softmax(
    a: Tensor,
    b: Tensor,
    *,
    scale: float = 1.0,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    is_causal: bool = False,
    log: bool = False,
    out_dtype: torch.dtype | None = None,
    return_stats: bool = False,
    softcap: float | None = None,
) -> Any:
    """`softmax` of `a @ b` along its last dimension, with logits never rounded to half precision.

    With `return_stats`, returns a tuple of the result and each row's float32 maximum and
    log-sum-exp, shaped `[..., M, 1]`.
    """
    return functional(
        "gemm_softmax", a, b, scale, bias, mask, is_causal, log, out_dtype, return_stats, False,
        softcap,
    )  # fmt: skip
