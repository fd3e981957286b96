"""`nn.Module` forms of `linears`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fused_norm import linears
from fused_norm.modules import Device


class _NormLinear(nn.Module):
    """Its parameters are those of stock `norm`, `linears` and `head_norms`, which never run."""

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

    def forward(self, input: Tensor, *, rotary: linears.Rotaries = None) -> Any:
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

    def forward(self, input: Tensor, *, rotary: linears.Rotaries = None) -> Any:
        norm: Any = self.norm
        return linears.layer_norm_linear(input, norm.weight, norm.bias, **self._arguments(rotary))


class LinearSkip(nn.Linear):
    """An `nn.Linear` whose `forward(input, skip)` is `linear_skip`."""

    def forward(self, input: Tensor, skip: Tensor) -> Tensor:  # type: ignore[override]
        return linears.linear_skip(input, self.weight, skip, self.bias)
