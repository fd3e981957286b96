"""`nn.Module` forms of `linears`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fused_norm import linears
from fused_norm.modules import Device


class _NormLinear(nn.Module):
    """Its parameters are those of a stock `norm` and of stock `linears`, which are never called."""

    def __init__(
        self,
        norm: nn.RMSNorm | nn.LayerNorm,
        out_features: int | Sequence[int],
        bias: bool,
        activation: str | None,
        gated: bool,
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

    def _arguments(self) -> dict[str, Any]:
        weights = [layer.weight for layer in self.linears]
        return {
            "weight": weights if self.several else weights[0],
            "bias": [layer.bias for layer in self.linears],
            "eps": self.norm.eps,
            "activation": self.activation,
            "gated": self.gated,
        }

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, gated={self.gated}"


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
    ) -> None:
        norm = nn.RMSNorm(in_features, eps, device=device, dtype=dtype)
        super().__init__(norm, out_features, bias, activation, gated)

    def forward(self, input: Tensor) -> Any:
        return linears.rms_norm_linear(input, self.norm.weight, **self._arguments())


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
    ) -> None:
        norm = nn.LayerNorm(in_features, eps, device=device, dtype=dtype)
        super().__init__(norm, out_features, bias, activation, gated)

    def forward(self, input: Tensor) -> Any:
        norm: Any = self.norm
        return linears.layer_norm_linear(input, norm.weight, norm.bias, **self._arguments())


class LinearSkip(nn.Linear):
    """An `nn.Linear` whose `forward(input, skip)` is `linear_skip`."""

    def forward(self, input: Tensor, skip: Tensor) -> Tensor:  # type: ignore[override]
        return linears.linear_skip(input, self.weight, skip, self.bias)
