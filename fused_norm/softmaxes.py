"""Softmax, alone and after a product. docs/api.md describes the options."""

from typing import Any

import torch
from torch import Tensor

from fused_norm._dispatch import functional


def softmax(
    input: Tensor,
    dim: int = -1,
    *,
    scale: float = 1.0,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    is_causal: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`softmax(scale * input + bias)` along `dim`, over what `mask` and `is_causal` keep.

    `bias` and `mask` broadcast to `input`. With any of the three, a row that is left with only
    -inf gives zeros.
    """
    result: Tensor = functional("softmax", input, dim, scale, bias, mask, is_causal, False, dtype)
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
) -> Tensor:
    """The logarithm of `softmax`, computed without forming it."""
    result: Tensor = functional("softmax", input, dim, scale, bias, mask, is_causal, True, dtype)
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
) -> Any:
    """`softmax` of `a @ b` along its last dimension, with logits never rounded to half precision.

    With `return_stats`, returns a tuple of the result and each row's float32 maximum and
    log-sum-exp, shaped `[..., M, 1]`.
    """
    return functional(
        "gemm_softmax", a, b, scale, bias, mask, is_causal, log, out_dtype, return_stats
    )


def linear_log_prob(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    ignore_index: int = -100,
    return_entropy: bool = False,
) -> Any:
    """The float32 `log_softmax(scale * (input @ weight.T + bias))` at `target`.

    It is 0 where `target` is `ignore_index`. The logits are never all in memory. With
    `return_entropy`, returns a tuple of that and each distribution's entropy, in nats.
    """
    return functional(
        "linear_log_prob", input, weight, target, bias, scale, ignore_index, return_entropy
    )
