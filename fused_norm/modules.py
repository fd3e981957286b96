"""Modules, with the state_dicts of `nn.LayerNorm`, `nn.RMSNorm` and `nn.Linear`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fused_norm import norms, softmaxes
from fused_norm._dispatch import Quantize, Rotary

Device = torch.device | str | int | None


def _check_width(module: nn.Module, input: object, name: str, width: int) -> None:
    """Anything but a tensor is the function's to judge."""
    if isinstance(input, Tensor) and input.shape[-1:] != (width,):
        raise RuntimeError(
            f"{type(module).__name__}: input has shape {list(input.shape)}; "
            f"its last dimension must be {name}, {width}"
        )


class _Configured(nn.Module):
    """Holds options of the module's function as attributes; `_defaults` names them.

    A static scale of `quantize` is the buffer `quantize_scale`, which stays float32.
    """

    _defaults: dict[str, Any] = {  # noqa: RUF012
        "weight_offset": 0.0,
        "round_before_weight": False,
        "out_dtype": None,
        "gate_first": False,
        "quantize": None,
    }
    weight_offset: float = 0.0
    round_before_weight: bool
    out_dtype: torch.dtype | None
    gate_first: bool
    _quantize: Quantize | None
    quantize_scale: Tensor | None

    def _configure(self, options: dict[str, Any]) -> None:
        if unknown := options.keys() - self._defaults.keys():
            raise TypeError(
                f"{type(self).__name__}: {min(unknown)} is not an option; "
                f"the options are {', '.join(self._defaults)}"
            )
        for name, value in (self._defaults | options).items():
            setattr(self, name, value)
        self.reset_parameters()

    @property
    def quantize(self) -> Quantize | None:
        if self._quantize is None:
            return None
        return Quantize(self._quantize.dtype, self.quantize_scale, self._quantize.group_size)

    @quantize.setter
    def quantize(self, value: Quantize | None) -> None:
        if not isinstance(value, Quantize | None):
            raise TypeError(
                f"{type(self).__name__}: quantize is {value!r}; it must be a fused_norm.Quantize"
            )
        self._quantize = value and value._replace(scale=None)
        self.register_buffer("quantize_scale", value.scale if value else None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        scale = self.quantize_scale

        def keeping_scale(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            rounded = tensor is scale and moved.dtype != tensor.dtype
            return tensor.to(moved.device) if rounded else moved

        return super()._apply(keeping_scale, recurse)

    def _affine(self, name: str, given: Tensor | None) -> Tensor | None:
        """The parameter of that name or, in a module without one, what the call gave."""
        own: Tensor | None = getattr(self, name)
        if given is None:
            return own
        if own is not None:
            raise RuntimeError(
                f"{type(self).__name__}: {name} is given, but the module has its own; "
                "construct it with elementwise_affine=False"
            )
        return given

    def reset_parameters(self) -> None:
        """Makes the module a bare norm: weight + weight_offset is 1, and biases are 0."""
        for name, parameter in self.named_parameters(recurse=False):
            nn.init.constant_(parameter, 1 - self.weight_offset if name == "weight" else 0)

    def _options_repr(self) -> str:
        values = {name: getattr(self, name) for name in self._defaults}
        return "".join(f", {k}={v}" for k, v in values.items() if v != self._defaults[k])


class LayerNorm(_Configured, nn.LayerNorm):
    """`nn.LayerNorm`, with the options of its function; docs/api.md lists them."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)
        self._configure(options)

    def forward(
        self,
        input: Tensor,
        *,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        input_scale: Tensor | None = None,
        gate: Tensor | None = None,
        rotary: Rotary | None = None,
    ) -> Any:
        return norms.layer_norm(
            input,
            self.normalized_shape,
            self._affine("weight", weight),
            self._affine("bias", bias),
            self.eps,
            weight_offset=self.weight_offset,
            round_before_weight=self.round_before_weight,
            out_dtype=self.out_dtype,
            input_scale=input_scale,
            gate=gate,
            gate_first=self.gate_first,
            quantize=self.quantize,
            rotary=rotary,
        )

    def extra_repr(self) -> str:
        return super().extra_repr() + self._options_repr()


class RMSNorm(_Configured, nn.RMSNorm):
    """`nn.RMSNorm`, with the options of its function; docs/api.md lists them."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
        self._configure(options)

    def forward(
        self,
        x: Tensor,
        *,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        input_scale: Tensor | None = None,
        gate: Tensor | None = None,
        rotary: Rotary | None = None,
    ) -> Any:
        return norms.rms_norm(
            x,
            self.normalized_shape,
            self._affine("weight", weight),
            self.eps,
            bias=bias,
            weight_offset=self.weight_offset,
            round_before_weight=self.round_before_weight,
            out_dtype=self.out_dtype,
            input_scale=input_scale,
            gate=gate,
            gate_first=self.gate_first,
            quantize=self.quantize,
            rotary=rotary,
        )

    def extra_repr(self) -> str:
        return super().extra_repr() + self._options_repr()


class _SkipNorm(_Configured):
    _defaults = _Configured._defaults | {
        "skip_scale": 1.0,
        "strict": False,
        "return_sum": False,
        "return_stats": False,
    }
    _function: Callable[..., Any]
    weight: nn.Parameter | None
    bias: nn.Parameter | None
    input_bias: nn.Parameter | None

    def __init__(
        self,
        hidden_size: int,
        eps: float | None,
        parameters: dict[str, bool],
        device: Device,
        dtype: torch.dtype | None,
        options: dict[str, Any],
    ) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.eps = eps
        for name, present in parameters.items():
            value = torch.empty(hidden_size, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(value) if present else None)
        self._configure(options)

    def forward(
        self,
        input: Tensor,
        skip: Tensor,
        *,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        input_scale: Tensor | None = None,
        gate: Tensor | None = None,
        rotary: Rotary | None = None,
    ) -> Any:
        _check_width(self, input, "hidden_size", self.hidden_size)
        return self._function(
            input,
            skip,
            self._affine("weight", weight),
            bias=self._affine("bias", bias),
            eps=self.eps,
            input_bias=self.input_bias,
            skip_scale=self.skip_scale,
            strict=self.strict,
            return_sum=self.return_sum,
            return_stats=self.return_stats,
            weight_offset=self.weight_offset,
            round_before_weight=self.round_before_weight,
            out_dtype=self.out_dtype,
            input_scale=input_scale,
            gate=gate,
            gate_first=self.gate_first,
            quantize=self.quantize,
            rotary=rotary,
        )

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}{self._options_repr()}"


class SkipLayerNorm(_SkipNorm):
    """`forward(input, skip)` is `skip_layer_norm`, whose options but `out` are keywords here.

    `input_bias=True` adds a parameter of that name.
    """

    _function = staticmethod(norms.skip_layer_norm)

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        input_bias: bool = False,
        **options: Any,
    ) -> None:
        affine = elementwise_affine
        parameters = {"weight": affine, "bias": affine and bias, "input_bias": input_bias}
        super().__init__(hidden_size, eps, parameters, device, dtype, options)


class SkipRMSNorm(_SkipNorm):
    """`forward(input, skip)` is `skip_rms_norm`, whose options but `out` are keywords here.

    `bias=True` and `input_bias=True` add parameters of those names.
    """

    _function = staticmethod(norms.skip_rms_norm)

    def __init__(
        self,
        hidden_size: int,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = False,
        input_bias: bool = False,
        **options: Any,
    ) -> None:
        affine = elementwise_affine
        parameters = {"weight": affine, "bias": affine and bias, "input_bias": input_bias}
        super().__init__(hidden_size, eps, parameters, device, dtype, options)


class LinearSoftmax(nn.Linear):
    """`softmax(nn.Linear(...)(input), -1)`, or its logarithm, through `gemm_softmax`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        log: bool = False,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.log = log
        self.out_dtype = out_dtype

    def forward(self, input: Tensor) -> Any:
        weight = self.weight
        _check_width(self, input, "in_features", weight.shape[-1])
        return softmaxes.gemm_softmax(
            input,
            weight.T,
            bias=self.bias,
            log=self.log,
            out_dtype=self.out_dtype or input.dtype,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, log={self.log}, out_dtype={self.out_dtype}"
