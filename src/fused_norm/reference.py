"""The numerical contract, executable: float64 references and the error that a result may have."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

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
) -> ExpectedNorm:
    """LayerNorm if `centered`, or else RMSNorm, over the last dimension."""
    out_dtype = out_dtype or input.dtype
    rounded = input if input_bias is None else input + input_bias
    if input_scale is not None:
        rounded = rounded * input_scale
    if skip is not None:
        rounded = rounded + skip * skip_scale
    dtypes = [t.dtype for t in (rounded, weight, bias, gate) if t is not None] + [out_dtype]
    working = torch.float64 if torch.float64 in dtypes else torch.float32
    x = rounded.double()
    if strict:
        x = input.to(working) if input_bias is None else input.to(working) + input_bias.to(working)
        if input_scale is not None:
            x = x * input_scale.to(working)
        if skip is not None:
            x = x + skip.to(working) * skip_scale
        rounded, x = x.to(rounded.dtype), x.double()
    round_off = ROUND_OFF * torch.finfo(working).eps
    gated = None if gate is None else _silu(gate, round_off)
    if gated and gate_first:
        x, input_slack = x * gated.value, x.abs() * gated.slack
    if eps is None:
        eps = (
            1e-5 if centered else torch.finfo(torch.promote_types(rounded.dtype, torch.float32)).eps
        )

    mean = x.mean(-1, keepdim=True) if centered else torch.zeros_like(x[..., :1])
    rstd = torch.rsqrt((x - mean).square().mean(-1, keepdim=True) + eps)
    y = (x - mean) * rstd
    slack = round_off * (y.abs() + (1 if centered else 0))
    drift: Tensor | float = 0.0  # of the statistics, in deviations
    if gated and gate_first:
        drift = input_slack.square().mean(-1, keepdim=True).sqrt() * rstd
        slack = slack + input_slack * rstd + drift * (y.abs() + (1 if centered else 0))
    if working == torch.float64:  # the reference's own round-off counts too
        slack = slack + round_off * mean.abs() * rstd
    if round_before_weight:
        # Next to a tie, round-off decides which way the value goes.
        low, y, high = ((y + side * slack).to(out_dtype).double() for side in (-1, 0, 1))
        slack = slack + (high - low)
    if weight is not None:
        factor = weight.double() + weight_offset
        y, slack = y * factor, slack * (factor.abs() + abs(weight_offset) / ROUND_OFF)
    if bias is not None:
        y = y + bias.double()
    if gated and not gate_first:
        y, slack = y * gated.value, slack * gated.value.abs() + y.abs() * gated.slack
    return ExpectedNorm(
        Expected(y, slack),
        rounded,
        Expected(mean, round_off * x.abs().mean(-1, keepdim=True) + drift / rstd),
        Expected(rstd, (round_off + drift) * rstd),
    )


def _silu(gate: Tensor, round_off: float) -> Expected:
    gate = gate.double()
    value = gate * gate.sigmoid()
    # The exponential's argument is rounded, and its result flushes near the smallest normal number.
    flushed = 16 * torch.finfo(torch.float32).smallest_normal * gate.abs()
    return Expected(value, round_off * value.abs() * (1 - gate.clamp(max=0) / 4) + flushed)


def code_range(dtype: torch.dtype) -> tuple[float, float]:
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max


def scales(result: Expected, dtype: torch.dtype, group_size: int | None = None) -> Expected:
    """The scales that `Quantize(dtype, group_size=group_size)` computes for a result."""
    magnitude, slack = (
        t.abs().unflatten(-1, (-1, group_size or t.shape[-1])).amax(-1) / code_range(dtype)[1]
        for t in result
    )
    info = torch.finfo(torch.float32)
    return Expected(magnitude.clamp(min=info.smallest_normal), slack + 2 * info.eps * magnitude)


def wrong_codes(result: Expected, codes: Tensor, scale: Tensor) -> int:
    """How many codes are not the nearest to `result / scale`, whichever way round-off takes it."""
    if scale.dim() > 0:
        scale = scale.repeat_interleave(codes.shape[-1] // scale.shape[-1], -1)
    value = result.value / scale
    slack = result.slack / scale.abs() + 4 * torch.finfo(torch.float32).eps * value.abs()
    low, high = ((value + side * slack).clamp(*code_range(codes.dtype)) for side in (-1, 1))
    if not codes.dtype.is_floating_point:
        low, high = low.round().nan_to_num(0), high.round().nan_to_num(0)
    low, high, actual = (t.to(codes.dtype).float() for t in (low, high, codes))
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
    input_slack: Tensor | float = 0.0,
) -> ExpectedSoftmax:
    """`input_slack` is how far `input` may itself be from its exact value."""
    round_off = ROUND_OFF * torch.finfo(torch.float32).eps
    logits = input.double() * scale
    exact = scale == 1 and bias is None
    slack = abs(scale) * input_slack + logits.abs() * (0 if exact else round_off / 4)
    if bias is not None:
        logits, slack = logits + bias.double(), slack + round_off / 4 * bias.double().abs()
    if is_causal:
        mask = torch.ones(input.shape[-2:], dtype=torch.bool, device=input.device).tril() & (
            True if mask is None else mask
        )
    if mask is not None:
        logits = logits.masked_fill(~mask, -torch.inf)

    maximum = logits.amax(dim, keepdim=True)
    logs = logits.log_softmax(dim)
    if mask is not None or bias is not None:
        logs = logs.masked_fill(maximum == -torch.inf, -torch.inf)
    slack = slack.masked_fill(logits.isinf(), 0)
    shared_slack = (logs.exp() * slack).sum(dim, keepdim=True).nan_to_num(0) + round_off
    slack = slack + shared_slack + round_off / 4 * logs.abs().nan_to_num(0, 0)
    # float32 exponentials flush to zero near its smallest normal number.
    flushed = 4 * torch.finfo(torch.float32).smallest_normal
    return ExpectedSoftmax(
        Expected(logs, slack) if log else Expected(logs.exp(), logs.exp() * slack + flushed),
        Expected(maximum, slack.masked_fill(logits != maximum, 0).amax(dim, keepdim=True)),
        Expected(
            logits.logsumexp(dim, keepdim=True),
            shared_slack + round_off * maximum.abs().nan_to_num(0, 0),
        ),
    )


def product(a: Tensor, b: Tensor) -> Expected:
    """`a @ b`, accumulated in float32 by tensor cores, which truncate."""
    a, b = a.double(), b.double()
    return Expected(a @ b, ROUND_OFF * torch.finfo(torch.float32).eps * (a.abs() @ b.abs()))


def gemm_softmax(a: Tensor, b: Tensor, **options: Any) -> ExpectedSoftmax:
    logits = product(a, b)
    return softmax(logits.value, input_slack=logits.slack, **options)


def linear_log_prob(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    ignore_index: int = -100,
) -> tuple[Expected, Expected]:
    """The log-probabilities and the entropies."""
    bias = None if bias is None else bias.double() * scale
    logs, slack = gemm_softmax(input, weight.T, scale=scale, bias=bias, log=True).result
    ignored = target == ignore_index
    index = target.long().masked_fill(ignored, 0).unsqueeze(-1)
    picked = (t.gather(-1, index).squeeze(-1).masked_fill(ignored, 0) for t in (logs, slack))
    weights = logs.exp()
    surprise = -logs.clamp(min=torch.finfo(logs.dtype).min)
    entropy = Expected((weights * surprise).sum(-1), (weights * (1 + surprise) * slack).sum(-1))
    return Expected(*picked), entropy
