"""Linear layers with the norm before them, or the activation or residual add after them.

docs/linear.md describes them.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fused_norm._dispatch import Rotary, functional, is_rotary

Weights = Tensor | Sequence[Tensor]
ForEachWeight = Tensor | Sequence[Tensor | None] | None
Rotaries = Rotary | Sequence[Rotary | None] | None


def rms_norm_linear(
    input: Tensor,
    norm_weight: Tensor | None,
    weight: Weights,
    bias: ForEachWeight = None,
    eps: float | None = None,
    *,
    activation: str | None = None,
    gated: bool = False,
    weight_offset: float = 0.0,
    rotary: Rotaries = None,
    head_size: int | None = None,
    head_norm_weight: ForEachWeight = None,
) -> Any:
    """`linear` of RMSNorm over the last dimension.

    `head_norm_weight` gives each head of a result an RMSNorm of its own (QK-norm), before `rotary`.
    """
    norm = "rms", norm_weight, None, eps, weight_offset
    heads = rotary, head_size, head_norm_weight
    return _norm_linear(input, weight, bias, norm, activation, gated, heads)


def layer_norm_linear(
    input: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    weight: Weights,
    bias: ForEachWeight = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    gated: bool = False,
    weight_offset: float = 0.0,
    rotary: Rotaries = None,
    head_size: int | None = None,
    head_norm_weight: ForEachWeight = None,
) -> Any:
    """`rms_norm_linear` with LayerNorm."""
    norm = "layer", norm_weight, norm_bias, eps, weight_offset
    heads = rotary, head_size, head_norm_weight
    return _norm_linear(input, weight, bias, norm, activation, gated, heads)


def linear(
    input: Tensor,
    weight: Weights,
    bias: ForEachWeight = None,
    *,
    activation: str | None = None,
    gated: bool = False,
    rotary: Rotaries = None,
    head_size: int | None = None,
    head_norm_weight: ForEachWeight = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
) -> Any:
    """`activation(input @ weight.T + bias)`. A tuple of weights gives a tuple of results.

    With `gated`, the weights are (gate, up), and the one result is activation(gate) × up.
    `rotary` turns each head of `head_size` columns; of (query, key, value), only the first two.
    `eps` and `weight_offset` are for the heads' norms; see `rms_norm_linear`.
    """
    no_norm = None, None, None, eps, weight_offset
    heads = rotary, head_size, head_norm_weight
    return _norm_linear(input, weight, bias, no_norm, activation, gated, heads)


def linear_skip(
    input: Tensor,
    weight: Tensor,
    skip: Tensor,
    bias: Tensor | None = None,
    *,
    norm: str | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    return_sum: bool = False,
) -> Any:
    """`input @ weight.T + bias + skip` or, with `norm` ("rms" or "layer"), the norm of that sum.

    With `return_sum` too, it gives (norm, sum). The norm is then ready for the next `linear`.
    """
    eps = 1e-5 if eps is None and norm == "layer" else eps
    options = norm, norm_weight, norm_bias, eps, weight_offset, round_before_weight, return_sum
    constant_weights = False
    return functional("linear_skip", input, weight, skip, bias, constant_weights, *options)


def _norm_linear(
    input: Tensor,
    weight: Any,
    bias: Any,
    norm: tuple[Any, ...],
    activation: str | None,
    gated: bool,
    heads: tuple[Any, ...],
) -> Any:
    several = isinstance(weight, (tuple, list))
    weights = list(weight) if several else [weight]
    rotary, head_size, head_norm_weight = heads
    cos, sin, interleaved = (
        ([], [], False) if rotary is None else _tables(rotary, len(weights), norm[0])
    )
    lists = weights, _listed(bias), cos, sin, _listed(head_norm_weight)
    outputs = functional(
        "norm_linear", input, *lists, *norm, activation, gated, head_size, interleaved
    )
    return (outputs,) if several and len(weights) == 1 else outputs


def _listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, (tuple, list)) else [given]


def _tables(rotary: Any, count: int, norm: str | None) -> tuple[list[Any], list[Any], bool]:
    """cos and sin for each of `count` weights, and their pairing."""
    function = f"{norm}_norm_linear" if norm else "linear"
    if isinstance(rotary, Rotary):
        if count not in (1, 3):  # two might be (query, key) or (key, value)
            raise RuntimeError(
                f"{function}: rotary is one Rotary; for {count} weights it must be a tuple, with a "
                "Rotary or None for each"
            )
        rotary = [rotary, rotary, None][:count]
    given = [each for each in _listed(rotary) if each is not None]
    if not all(map(is_rotary, given)):
        raise TypeError(
            f"{function}: rotary is of type {type(rotary).__name__}; it must be a "
            "fused_norm.Rotary with tables, or a tuple with one or None for each weight"
        )
    if any(each.interleaved != given[0].interleaved for each in given):
        raise RuntimeError(f"{function}: rotary.interleaved must be the same for every weight")
    cos = [None if each is None else each.cos for each in rotary]
    sin = [None if each is None else each.sin for each in rotary]
    return cos, sin, given[0].interleaved if given else False
