"""The numerical contract, executable: float64 references and the error that a result may have.

The values are `_arithmetic`'s. This module adds the bounds.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_norm import _arithmetic
from fused_norm._arithmetic import code_range as code_range
from fused_norm._dispatch import Rotary
from fused_norm._operators import NormArguments, NormLinearArguments, TopKArguments, norm_of

# float32 round-off at the row's scale, in units of float32's epsilon.
ROUND_OFF = 8


class Expected(NamedTuple):
    """A float64 value, and how far arithmetic may stray from it before the last rounding."""

    value: Tensor
    slack: Tensor

    def error(self, actual: Tensor) -> float:
        """The worst element's error as a fraction of what is allowed: at most 1 is right."""
        if actual.shape != self.value.shape:
            raise ValueError(f"shape {list(actual.shape)} is not {list(self.value.shape)}")
        allowed = unit_in_last_place(self.value, actual.dtype) + self.slack
        rounded = self.value.to(actual.dtype)
        same = (actual.isinf() & (actual == rounded)) | (actual.isnan() & rounded.isnan())
        errors = ((actual.double() - self.value).abs() / allowed).nan_to_num(torch.inf)
        return float(errors.masked_fill(same, 0).max()) if actual.numel() else 0.0


class ExpectedNorm(NamedTuple):
    result: Expected
    sum: Tensor  # rounded to its dtype
    mean: Expected
    rstd: Expected


def unit_in_last_place(value: Tensor, dtype: torch.dtype) -> Tensor:
    info = torch.finfo(dtype)
    exponent = torch.frexp(value.abs().clamp(min=info.smallest_normal)).exponent
    return info.eps * torch.exp2(exponent.double() - 1)


def norm(
    input: Tensor,
    skip: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float | None = None,
    *,
    centered: bool,
    input_bias: Tensor | None = None,
    skip_scale: float = 1.0,
    strict: bool = False,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    input_scale: Tensor | None = None,
    gate: Tensor | None = None,
    gate_first: bool = False,
    rotary: Rotary | None = None,
    quantized_dtype: torch.dtype | None = None,
) -> ExpectedNorm:
    """LayerNorm if `centered`, or else RMSNorm, over the last dimension.

    The result is the one before any quantisation, of which only `rotary` needs to be told.
    """
    call = NormArguments(
        input,
        skip,
        weight,
        bias,
        1e-5 if eps is None and centered else eps,
        None,
        centered,
        input_bias,
        skip_scale,
        strict,
        weight_offset=weight_offset,
        round_before_weight=round_before_weight,
        out_dtype=out_dtype,
        input_scale=input_scale,
        gate=gate,
        gate_first=gate_first,
        code_dtype=quantized_dtype,
        **({} if rotary is None else rotary._asdict()),
    )
    steps = _arithmetic.norm(call, torch.float64)
    y, rstd = steps.normalized, steps.rstd
    mean = steps.mean if centered else torch.zeros_like(steps.mean)
    round_off = ROUND_OFF * torch.finfo(steps.working).eps
    gated = None if gate is None else _silu(gate, round_off)
    size = y.abs() + (1 if centered else 0)
    slack = round_off * size
    drift: Tensor | float = 0.0  # of the statistics, in deviations
    if gated and gate_first:
        input_slack = steps.ungated.abs() * gated.slack
        drift = input_slack.square().mean(-1, keepdim=True).sqrt() * rstd
        slack = slack + input_slack * rstd + drift * size
    if steps.working == torch.float64:  # the reference's own round-off counts too
        slack = slack + round_off * mean.abs() * rstd
    if round_before_weight:
        slack = _after_rounding(Expected(y, slack), out_dtype or input.dtype)
    if steps.weight is not None:
        slack = slack * (steps.weight.abs() + abs(weight_offset) / ROUND_OFF)
    if gated and not gate_first:
        slack = slack * gated.value.abs() + steps.weighted.abs() * gated.slack
    if rotary is not None:
        dtype = _arithmetic.dtype_before_rotation(call)
        slack = _after_rounding(Expected(steps.unturned, slack), dtype)
        slack = slack + round_off / 4 * steps.unturned.abs()
        slack = _arithmetic.turn(slack, rotary.cos.abs(), rotary.sin.abs(), rotary.interleaved, 1)
    return ExpectedNorm(
        Expected(steps.result, slack),
        steps.sum,
        Expected(mean, round_off * steps.row.abs().mean(-1, keepdim=True) + drift / rstd),
        Expected(rstd, (round_off + drift) * rstd),
    )


def _after_rounding(step: Expected, dtype: torch.dtype) -> Tensor:
    """Its slack then. Next to a tie, round-off decides which way a value goes."""
    low, high = ((step.value + side * step.slack).to(dtype).double() for side in (-1, 1))
    return step.slack + (high - low)


def _silu(gate: Tensor, round_off: float) -> Expected:
    gate = gate.double()
    value = torch.nn.functional.silu(gate)
    # The exponential's argument is rounded, and its result flushes near the smallest normal number.
    flushed = 16 * torch.finfo(torch.float32).smallest_normal * gate.abs()
    return Expected(value, round_off * value.abs() * (1 - gate.clamp(max=0) / 4) + flushed)


def scales(result: Expected, dtype: torch.dtype, group_size: int | None = None) -> Expected:
    """The scales that `Quantize(dtype, group_size=group_size)` computes for a result."""
    value = _arithmetic.scales(result.value, dtype, group_size)
    slack = result.slack.unflatten(-1, (value.shape[-1], -1)).amax(-1) / code_range(dtype)[1]
    return Expected(value, slack + 2 * torch.finfo(torch.float32).eps * value)


def wrong_codes(result: Expected, codes: Tensor, scale: Tensor) -> int:
    """How many codes are not the nearest to `result / scale`, whichever way round-off takes it."""
    if scale.dim() > 0:
        scale = scale.repeat_interleave(codes.shape[-1] // scale.shape[-1], -1)
    value = result.value / scale
    slack = result.slack / scale.abs() + 4 * torch.finfo(torch.float32).eps * value.abs()
    low, high = (_arithmetic.quantize(value + s * slack, codes.dtype).float() for s in (-1, 1))
    actual = codes.float()
    right = ((low <= actual) & (actual <= high)) | (actual.isnan() & low.isnan())
    return int((~right).sum())


class ExpectedSoftmax(NamedTuple):
    result: Expected
    maximum: Expected
    log_sum_exp: Expected


def softmax(
    input: Tensor,
    dim: int = -1,
    *,
    scale: float = 1.0,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    is_causal: bool = False,
    log: bool = False,
    softcap: float | None = None,
    input_slack: Tensor | float = 0.0,
) -> ExpectedSoftmax:
    """`input_slack` is how far `input` may itself be from its exact value."""
    round_off = ROUND_OFF * torch.finfo(torch.float32).eps
    input = input.double()
    logits, logs = _arithmetic.softmax(
        input, dim, scale, bias, mask, is_causal, log=True, softcap=softcap
    )
    maximum, log_sum_exp = _arithmetic.softmax_statistics(logits, dim)
    exact = scale == 1 and bias is None
    slack = abs(scale) * (input_slack + input.abs() * (0 if exact else round_off / 4))
    slack = _after_cap(Expected(scale * input, slack), softcap)
    if bias is not None:
        slack = slack + round_off / 4 * bias.double().abs()
    slack = slack.masked_fill(logits.isinf(), 0)
    shared_slack = (logs.exp() * slack).sum(dim, keepdim=True).nan_to_num(0) + round_off
    slack = slack + shared_slack + round_off / 4 * logs.abs().nan_to_num(0, 0)
    # float32 exponentials flush to zero near its smallest normal number.
    flushed = 4 * torch.finfo(torch.float32).smallest_normal
    return ExpectedSoftmax(
        Expected(logs, slack) if log else Expected(logs.exp(), logs.exp() * slack + flushed),
        Expected(maximum, slack.masked_fill(logits != maximum, 0).amax(dim, keepdim=True)),
        Expected(log_sum_exp, shared_slack + round_off * maximum.abs().nan_to_num(0, 0)),
    )


def _after_cap(logits: Expected, softcap: float | None) -> Tensor:
    """Their slack then. The cap moves no two logits apart, and takes infinite ones to its bound."""
    if softcap is None:
        return logits.slack
    size = _arithmetic.capped(logits.value, softcap).abs()
    slack = logits.slack.masked_fill(logits.value.isinf(), 0)
    return slack + ROUND_OFF * torch.finfo(torch.float32).eps * size


def product(a: Tensor, b: Tensor) -> Expected:
    """`a @ b`, accumulated in float32 by tensor cores, which truncate."""
    a, b = a.double(), b.double()
    return Expected(a @ b, ROUND_OFF * torch.finfo(torch.float32).eps * (a.abs() @ b.abs()))


def gemm_softmax(a: Tensor, b: Tensor, **options: Any) -> ExpectedSoftmax:
    logits = product(a, b)
    return softmax(logits.value, input_slack=logits.slack, **options)


def head(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor | None = None,
) -> Expected:
    """The log-probabilities of the whole vocabulary, of which the head's functions give some."""
    given = torch.as_tensor(1.0 if temperature is None else temperature, dtype=torch.float64)
    call = TopKArguments(
        input, weight, 1, bias, scale, softcap, temperatures=given.to(input.device)
    )
    value, slack = product(input, weight.T)
    round_off = ROUND_OFF * torch.finfo(torch.float32).eps
    if bias is not None or scale != 1:
        shift = torch.zeros_like(value) if bias is None else bias.double()
        slack = abs(scale) * (slack + round_off / 4 * (value.abs() + shift.abs()))
        value = scale * (value + shift)
    slack = _after_cap(Expected(value, slack), softcap) / _arithmetic.temperatures(call)
    logits = _arithmetic.head_logits(call, torch.float64)
    if temperature is not None:
        slack = slack + round_off / 4 * logits.abs()
    return softmax(logits, log=True, input_slack=slack.masked_fill(logits.isinf(), 0)).result


def linear_log_prob(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    **options: Any,
) -> tuple[Expected, Expected]:
    """The log-probabilities and the entropies. `options` are those of `head`."""
    logs, slack = head(input, weight, bias, **options)
    picked = (_arithmetic.at_target(values, target, ignore_index) for values in (logs, slack))
    terms = _arithmetic.entropy_terms(logs)
    return Expected(*picked), Expected(terms.sum(-1), ((logs.exp() + terms) * slack).sum(-1))


class ExpectedRows(NamedTuple):
    """A float64 value, and what the unfused code gives for it in the input's dtype."""

    value: Tensor
    unfused: Tensor
    from_rounded_input: Tensor  # in float64, with only the norm's result rounded

    def error(self, actual: Tensor) -> float:
        """The worst row's error as a fraction of what is allowed: at most 1 is right.

        A row's distance from `value` may be the unfused code's or, where the roundings of that
        happen to cancel, that of its first rounding alone. To this comes half a unit in the last
        place of each element. Rows that the unfused code leaves infinite or NaN are skipped.
        """
        if actual.shape != self.value.shape:
            raise ValueError(f"shape {list(actual.shape)} is not {list(self.value.shape)}")
        theirs, first, ours = (
            (x.double() - self.value).norm(dim=-1)
            for x in (self.unfused, self.from_rounded_input, actual)
        )
        allowed = (
            theirs.maximum(first) + unit_in_last_place(self.value, actual.dtype).norm(dim=-1) / 2
        )
        if actual.dtype.itemsize > 2:  # then the order of a GEMM's additions shows
            allowed = allowed + ROUND_OFF * torch.finfo(actual.dtype).eps * self.value.norm(dim=-1)
        errors = (
            (ours / allowed).nan_to_num(torch.inf).masked_fill(~theirs.isfinite() | (ours == 0), 0)
        )
        return float(errors.max()) if errors.numel() else 0.0


def norm_linear(
    input: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None] = (), **options: Any
) -> list[ExpectedRows]:
    """`options` are the operator's: `norm` ("rms", "layer" or None), and so on."""
    no_heads: dict[str, Any] = dict.fromkeys(["cos", "sin", "head_norm_weights"], ())
    call = NormLinearArguments(input, weights, biases, **no_heads | options)
    x = input.double()
    if call.norm:
        x = _arithmetic.norm(norm_of(input, call), torch.float64).result
    inputs = x, x.to(input.dtype), x.to(input.dtype).double()
    return [*map(ExpectedRows, *(_arithmetic.linears(rows, call) for rows in inputs))]


def linear_skip(
    input: Tensor, weight: Tensor, skip: Tensor, bias: Tensor | None = None
) -> ExpectedRows:
    """The sum. Its norm is held to what `norm` expects for the sum as that was rounded."""
    return ExpectedRows(*(each + skip for each in norm_linear(input, [weight], [bias])[0]))
