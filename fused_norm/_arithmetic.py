"""What each operator computes, in PyTorch's own operators and in any precision.

`reference` runs this in float64 and adds error bounds. `_composite` runs it for the ONNX exporter.
"""

from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_norm._operators import (
    LEAST_TEMPERATURE,
    RANDOM_BITS,
    Arguments,
    NormArguments,
    normalized_rank,
)

# Normalises rows with an epsilon, and applies a weight and a bias.
Normalize = Callable[[Tensor, float, Tensor | None, Tensor | None], Tensor]


def working_dtype(*operands: Tensor | torch.dtype | None) -> torch.dtype:
    """The precision in which the kernels compute with these."""
    dtypes = [each.dtype if isinstance(each, Tensor) else each for each in operands]
    return torch.float64 if torch.float64 in dtypes else torch.float32


def _constant(number: float, like: Tensor) -> Tensor:
    """With a dimension: the ONNX optimiser drops a step with a scalar that is nearly 0 or 1."""
    return torch.full([1] * min(like.dim(), 1), number, dtype=like.dtype, device=like.device)


def _scaled(x: Tensor, scale: float) -> Tensor:
    if scale == 1:
        return x
    wide = x.to(working_dtype(x))
    return (wide * _constant(scale, wide)).to(x.dtype)


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


class Norm(NamedTuple):
    """The steps of a norm."""

    sum: Tensor  # rounded to its dtype
    working: torch.dtype  # of the kernels
    ungated: Tensor  # the sum as it goes on
    row: Tensor  # what is normalised
    mean: Tensor
    rstd: Tensor
    normalized: Tensor
    weight: Tensor | None  # with its offset
    weighted: Tensor
    unturned: Tensor
    result: Tensor  # not yet rounded


def _sum(call: Arguments, dtype: torch.dtype | None) -> Tensor:
    """With each term in `dtype`, or in its own."""
    total: Tensor = call.input.to(dtype)
    if call.input_bias is not None:
        total = total + call.input_bias.to(dtype)
    if call.input_scale is not None:
        total = total * call.input_scale.to(dtype)
    if call.skip is not None:
        total = total + _scaled(call.skip.to(dtype), call.skip_scale)
    return total


def norm(
    call: Arguments, precision: torch.dtype | None = None, normalize: Normalize | None = None
) -> Norm:
    """What follows the sum is in `precision`, or else in the kernels' own.

    `normalize` is one operator that does the steps from `row` to `weighted`.
    """
    total = x = _sum(call, None)
    working = working_dtype(total, call.weight, call.bias, call.gate, call.out_dtype)
    if call.strict:
        x = _sum(call, working)
        total = x.to(total.dtype)
    precision = precision or working
    weight, bias, gate = (
        None if tensor is None else tensor.to(precision)
        for tensor in (call.weight, call.bias, call.gate)
    )
    if weight is not None and call.weight_offset != 0:
        weight = weight + _constant(call.weight_offset, weight)
    gate = None if gate is None else F.silu(gate)
    x = x.to(precision)
    row = x * gate if gate is not None and call.gate_first else x

    eps = torch.finfo(working_dtype(total)).eps if call.eps is None else call.eps
    if eps > 0 and precision != torch.float64:
        eps = max(eps, 2.0**-149)  # float32's least, so that a row of zeros stays zeros
    dims = list(range(-normalized_rank(call), 0))
    mean = row.mean(dims, keepdim=True)
    deviations = row - mean if call.centered else row
    rstd = torch.rsqrt(deviations.pow(2).mean(dims, keepdim=True) + _constant(eps, row))
    normalized = deviations * rstd
    if call.round_before_weight:
        y = normalize(row, eps, None, None) if normalize else normalized
        y = affine(y.to(call.out_dtype or call.input.dtype).to(precision), weight, bias)
    else:
        y = normalize(row, eps, weight, bias) if normalize else affine(normalized, weight, bias)
    result = y * gate if gate is not None and not call.gate_first else y
    unturned = result
    if call.cos is not None:
        rounded = result.to(dtype_before_rotation(call)).to(precision)
        result = turn(rounded, call.cos, call.sin, call.interleaved)
    return Norm(total, working, x, row, mean, rstd, normalized, weight, y, unturned, result)


def dtype_before_rotation(call: Arguments) -> torch.dtype:
    dtype: torch.dtype = torch.float32 if call.code_dtype else call.out_dtype or call.input.dtype
    return dtype


def turn(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, sign: int = -1) -> Tensor:
    """RoPE, in the precision of `x`. With a `sign` of 1, absolute values give a bound for it."""
    pairs = cos.shape[-1]
    cos, sin = cos.to(x.dtype), sin.to(x.dtype)
    side = -1 if interleaved else -2
    a, b = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(side)
    turned = torch.stack([a * cos + b * (sign * sin), b * cos + a * sin], side)
    return torch.cat([turned.flatten(-2), x[..., 2 * pairs :]], -1)


ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def linears(x: Tensor, call: Arguments) -> list[Tensor]:
    """The layers of a call, on its normalised input `x` and in the precision of that."""
    results = [
        F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
        for weight, bias in zip_longest(call.weights, call.biases)
    ]
    results = [_heads(result, index, call) for index, result in enumerate(results)]
    activate = ACTIVATIONS[call.activation]
    return [activate(results[0]) * results[1]] if call.gated else [*map(activate, results)]


def _heads(result: Tensor, index: int, call: Arguments) -> Tensor:
    """QK-norm and RoPE, of the result of weight number `index`."""
    weight, cos, sin = (
        items[index] if items else None for items in (call.head_norm_weights, call.cos, call.sin)
    )
    if weight is None and cos is None:
        return result
    heads: Tensor = result.unflatten(-1, (result.shape[-1] // call.head_size, call.head_size))
    if weight is not None:
        eps = torch.finfo(working_dtype(call.input)).eps if call.eps is None else call.eps
        given = heads, None, weight, None, eps, None, False
        heads = norm(NormArguments(*given, weight_offset=call.weight_offset)).result.to(
            result.dtype
        )
    if cos is not None and sin is not None:
        wide = heads.to(working_dtype(heads))
        heads = turn(wide, cos.unsqueeze(-2), sin.unsqueeze(-2), call.interleaved).to(result.dtype)
    return heads.flatten(-2)


def code_range(dtype: torch.dtype) -> tuple[float, float]:
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max


def scales(rows: Tensor, dtype: torch.dtype, group_size: int | None) -> Tensor:
    """One for each group of the last dimension, or for all of it."""
    magnitudes: Tensor = rows.abs().unflatten(-1, (-1, group_size or rows.shape[-1])).amax(-1)
    least = torch.finfo(torch.float32).smallest_normal
    return (magnitudes / code_range(dtype)[1]).clamp(min=least)


def quantize(quotients: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest values of `dtype`, saturating."""
    if not dtype.is_floating_point:
        quotients = quotients.round().masked_fill(quotients.isnan(), 0)
    return quotients.clamp(*code_range(dtype)).to(dtype)


def capped(x: Tensor, softcap: float | None) -> Tensor:
    return x if softcap is None else _scaled(_scaled(x, 1 / softcap).tanh(), softcap)


class Softmax(NamedTuple):
    logits: Tensor
    result: Tensor


def softmax(
    x: Tensor,
    dim: int,
    scale: float = 1.0,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    is_causal: bool = False,
    log: bool = False,
    empty_is_nan: bool = False,
    softcap: float | None = None,
) -> Softmax:
    """In the precision of `x`."""
    logits = capped(_scaled(x, scale), softcap)
    if bias is not None:
        logits = logits + bias.to(x.dtype)
    if is_causal:
        queries, keys = (torch.arange(size, device=x.device) for size in x.shape[-2:])
        logits = logits.where(keys <= queries[:, None], -torch.inf)
    if mask is not None:
        logits = logits.where(mask, -torch.inf)
    result = logits.log_softmax(dim) if log else logits.softmax(dim)
    if (bias is not None or mask is not None or is_causal) and not empty_is_nan:
        empty = (logits == -torch.inf).all(dim, keepdim=True)
        result = result.masked_fill(empty, -torch.inf if log else 0)
    return Softmax(logits, result)


def softmax_statistics(logits: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The maximum and the log-sum-exp."""
    return logits.amax(dim, keepdim=True), logits.logsumexp(dim, keepdim=True)


def temperatures(call: Arguments) -> Tensor:
    """A head's, shaped to divide its logits."""
    if call.temperatures is None:
        return torch.full([1], call.temperature, dtype=torch.float64, device=call.input.device)
    given: Tensor = call.temperatures.unsqueeze(-1)
    return given.double()


def head_logits(call: Arguments, precision: torch.dtype) -> Tensor:
    bias = None if call.bias is None else call.bias.to(precision)
    logits = F.linear(call.input.to(precision), call.weight.to(precision), bias)
    if getattr(call, "round_logits", False):
        logits = logits.to(call.input.dtype).to(precision)
    logits = capped(_scaled(logits, call.scale), call.softcap)
    if call.temperatures is None and call.temperature == 1:
        return logits
    return logits / temperatures(call).clamp(min=LEAST_TEMPERATURE).to(precision)


def draw(logits: Tensor, randomness: Tensor, greedy: Tensor) -> Tensor:
    """For each row, a column from its softmax. All but `logits` end in a dimension of 1."""
    uniform = (randomness.double() * _constant(2.0**-RANDOM_BITS, logits.double())).where(
        ~greedy, 0
    )
    sums = logits.double().softmax(-1).cumsum(-1)
    total = sums[..., -1:]
    return ((sums < total) & (sums <= uniform * total)).sum(-1, keepdim=True)


def sampled_log_probs(log_probs: Tensor, greedy: Tensor) -> Tensor:
    """A greedy token is certain, even among ties."""
    return log_probs.masked_fill(greedy & ~log_probs.isnan(), 0)


def at_target(values: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    ignored = target == ignore_index
    index = target.long().masked_fill(ignored, 0).unsqueeze(-1)
    return values.gather(-1, index).squeeze(-1).masked_fill(ignored, 0)


def entropy_terms(log_probs: Tensor) -> Tensor:
    """-p log p, which is 0 where p is."""
    return -log_probs.exp() * log_probs.masked_fill(log_probs == -torch.inf, 0)
