"""`nn.Module` forms of `linears`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fused_norm import linears
from fused_norm.modules import Device

_KINDS = {nn.RMSNorm: "rms", nn.LayerNorm: "layer"}


class _NormLinear(nn.Module):
    """Its parameters are those of stock `norm`, `linears` and `head_norms`, which never run.

    An input that is `normalized` has been through `norm` already, as in `LinearSkip`.
    """

    def __init__(
        self,
        norm: nn.RMSNorm | nn.LayerNorm,
        out_features: int | Sequence[int],
        bias: bool,
        activation: str | None,
        gated: bool,
        head_size: int | None,
        qk_norm: bool,
    ) -> None:
        super().__init__()
        self.several = not isinstance(out_features, int) or gated
        if isinstance(out_features, int):
            out_features = [out_features] * (2 if gated else 1)
        assert norm.weight is not None
        like: dict[str, Any] = {"device": norm.weight.device, "dtype": norm.weight.dtype}
        self.norm = norm
        self.linears = nn.ModuleList(
            nn.Linear(norm.normalized_shape[0], size, bias, **like) for size in out_features
        )
        self.activation = activation
        self.gated = gated
        self.head_size = head_size
        if qk_norm and (head_size is None or len(out_features) not in (2, 3)):
            raise RuntimeError(
                f"{type(self).__name__}: qk_norm needs a head_size, and out_features of "
                "(query, key) or (query, key, value)"
            )
        self.head_norms = nn.ModuleList(
            nn.RMSNorm(head_size or 0, norm.eps, **like) for _ in range(2 if qk_norm else 0)
        )

    def _arguments(self, rotary: linears.Rotaries) -> dict[str, Any]:
        weights = [layer.weight for layer in self.linears]
        head_weights = [norm.weight for norm in self.head_norms]
        return {
            "weight": weights if self.several else weights[0],
            "bias": [layer.bias for layer in self.linears],
            "eps": self.norm.eps,
            "activation": self.activation,
            "gated": self.gated,
            "rotary": rotary,
            "head_size": self.head_size,
            "head_norm_weight": [*head_weights, None][: len(weights)] if head_weights else None,
        }

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, gated={self.gated}, head_size={self.head_size}"


class RMSNormLinear(_NormLinear):
    """`forward(input)` is `rms_norm_linear`. Several `out_features` give a tuple."""

    def __init__(
        self,
        in_features: int,
        out_features: int | Sequence[int],
        bias: bool = True,
        eps: float | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        gated: bool = False,
        head_size: int | None = None,
        qk_norm: bool = False,
    ) -> None:
        norm = nn.RMSNorm(in_features, eps, device=device, dtype=dtype)
        super().__init__(norm, out_features, bias, activation, gated, head_size, qk_norm)

    def forward(
        self, input: Tensor, *, rotary: linears.Rotaries = None, normalized: bool = False
    ) -> Any:
        if normalized:
            return linears.linear(input, **self._arguments(rotary))
        return linears.rms_norm_linear(input, self.norm.weight, **self._arguments(rotary))


class LayerNormLinear(_NormLinear):
    """`forward(input)` is `layer_norm_linear`. Several `out_features` give a tuple."""

    def __init__(
        self,
        in_features: int,
        out_features: int | Sequence[int],
        bias: bool = True,
        eps: float = 1e-5,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        gated: bool = False,
        head_size: int | None = None,
        qk_norm: bool = False,
    ) -> None:
        norm = nn.LayerNorm(in_features, eps, device=device, dtype=dtype)
        super().__init__(norm, out_features, bias, activation, gated, head_size, qk_norm)

    def forward(
        self, input: Tensor, *, rotary: linears.Rotaries = None, normalized: bool = False
    ) -> Any:
        if normalized:
            return linears.linear(input, **self._arguments(rotary))
        norm: Any = self.norm
        return linears.layer_norm_linear(input, norm.weight, norm.bias, **self._arguments(rotary))


class LinearSkip(nn.Linear):
    """An `nn.Linear` whose `forward(input, skip)` is `linear_skip`.

    `norm` is a stock norm over the last dimension, which lends its parameters and does not run.
    """

    def forward(  # type: ignore[override]
        self,
        input: Tensor,
        skip: Tensor,
        *,
        norm: nn.RMSNorm | nn.LayerNorm | None = None,
        return_sum: bool = False,
    ) -> Any:
        options: dict[str, Any] = {"return_sum": return_sum}
        if norm is not None:
            if type(norm) not in _KINDS or tuple(norm.normalized_shape) != (self.out_features,):
                raise RuntimeError(
                    f"{type(self).__name__}: norm is {norm!r}; it must be an nn.RMSNorm or an "
                    f"nn.LayerNorm of out_features, {self.out_features}"
                )
            options["norm"], options["eps"] = _KINDS[type(norm)], norm.eps
            options["norm_weight"], options["norm_bias"] = norm.weight, getattr(norm, "bias", None)
        return linears.linear_skip(input, self.weight, skip, self.bias, **options)
