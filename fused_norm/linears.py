"""Linear layers with the norm before them, or the activation or residual add after them.

docs/linear.md describes them.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fused_norm._dispatch import functional

Weights = Tensor | Sequence[Tensor]
Biases = Tensor | Sequence[Tensor | None] | None


def rms_norm_linear(
    input: Tensor,
    norm_weight: Tensor | None,
    weight: Weights,
    bias: Biases = None,
    eps: float | None = None,
    *,
    activation: str | None = None,
    gated: bool = False,
    weight_offset: float = 0.0,
) -> Any:
    """`linear` of RMSNorm over the last dimension."""
    norm = "rms", norm_weight, None, eps, weight_offset
    return _norm_linear(input, weight, bias, norm, activation, gated)


def layer_norm_linear(
    input: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    weight: Weights,
    bias: Biases = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    gated: bool = False,
    weight_offset: float = 0.0,
) -> Any:
    """`rms_norm_linear` with LayerNorm."""
    norm = "layer", norm_weight, norm_bias, eps, weight_offset
    return _norm_linear(input, weight, bias, norm, activation, gated)


def linear(
    input: Tensor,
    weight: Weights,
    bias: Biases = None,
    *,
    activation: str | None = None,
    gated: bool = False,
) -> Any:
    """`activation(input @ weight.T + bias)`. A tuple of weights gives a tuple of results.

    With `gated`, the weights are (gate, up), and the one result is activation(gate) × up.
    """
    return _norm_linear(input, weight, bias, (None, None, None, None, 0.0), activation, gated)


def linear_skip(input: Tensor, weight: Tensor, skip: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias + skip`."""
    result: Tensor = functional("linear_skip", input, weight, skip, bias)
    return result


def _norm_linear(
    input: Tensor,
    weight: Any,
    bias: Any,
    norm: tuple[Any, ...],
    activation: str | None,
    gated: bool,
) -> Any:
    several = isinstance(weight, (tuple, list))
    weights = list(weight) if several else [weight]
    biases = [] if bias is None else list(bias) if isinstance(bias, (tuple, list)) else [bias]
    outputs = functional("norm_linear", input, weights, biases, *norm, activation, gated)
    return (outputs,) if several and len(weights) == 1 else outputs
