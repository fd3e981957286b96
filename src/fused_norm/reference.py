"""The numerical contract, executable: float64 references and the error that a result may have."""

from typing import NamedTuple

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
        same = (actual == rounded) | (actual.isnan() & rounded.isnan())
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
) -> ExpectedNorm:
    """LayerNorm if `centered`, or else RMSNorm, over the last dimension."""
    out_dtype = out_dtype or input.dtype
    rounded = input if input_bias is None else input + input_bias
    if skip is not None:
        rounded = rounded + skip * skip_scale
    dtypes = [t.dtype for t in (rounded, weight, bias) if t is not None] + [out_dtype]
    working = torch.float64 if torch.float64 in dtypes else torch.float32
    x = rounded.double()
    if strict:
        x = input.to(working) if input_bias is None else input.to(working) + input_bias.to(working)
        if skip is not None:
            scale = torch.tensor(skip_scale, dtype=working).item()
            x = (x.double() + skip.double() * scale).to(working)
        rounded, x = x.to(rounded.dtype), x.double()
    if eps is None:
        eps = 1e-5 if centered else torch.finfo(torch.promote_types(rounded.dtype, torch.float32)).eps

    mean = x.mean(-1, keepdim=True) if centered else torch.zeros_like(x[..., :1])
    rstd = torch.rsqrt((x - mean).square().mean(-1, keepdim=True) + eps)
    y = (x - mean) * rstd
    round_off = ROUND_OFF * torch.finfo(working).eps
    slack = round_off * (y.abs() + (1 if centered else 0))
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
    return ExpectedNorm(
        Expected(y, slack),
        rounded,
        Expected(mean, round_off * x.abs().mean(-1, keepdim=True)),
        Expected(rstd, round_off * rstd),
    )
