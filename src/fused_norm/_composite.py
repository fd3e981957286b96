"""The operators spelled in PyTorch's own, which is how `torch.onnx.export` gets to see them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from fused_norm._dispatch import NormArguments
from fused_norm.reference import code_range


def _working(*tensors: Tensor | None) -> torch.dtype:
    wide = any(tensor is not None and tensor.dtype == torch.float64 for tensor in tensors)
    return torch.float64 if wide else torch.float32


def _sum(call: NormArguments, dtype: torch.dtype | None) -> Tensor:
    """With each term in `dtype`, or in its own."""
    total = call.input.to(dtype)
    if call.input_bias is not None:
        total = total + call.input_bias.to(dtype)
    if call.input_scale is not None:
        total = total * call.input_scale.to(dtype)
    if call.skip is not None:
        total = total + (
            call.skip.to(dtype) * call.skip_scale if call.skip_scale != 1 else call.skip.to(dtype)
        )
    return total


def _norm(call: NormArguments) -> list[Tensor]:
    total = _sum(call, None)
    working = _working(total, call.weight, call.bias, call.gate)
    x = _sum(call, working) if call.strict else total.to(working)
    total = x.to(total.dtype) if call.strict else total
    gate = None if call.gate is None else F.silu(call.gate.to(working))
    if gate is not None and call.gate_first:
        x = x * gate

    rank = len(call.normalized_shape) if isinstance(call.normalized_shape, list) else 1
    dims = list(range(-rank, 0))
    eps = torch.finfo(_working(total)).eps if call.eps is None else call.eps
    mean = x.mean(dims, keepdim=True)
    deviations = x - mean if call.centered else x
    rstd = torch.rsqrt(deviations.pow(2).mean(dims, keepdim=True) + eps)
    y = F.layer_norm(x, x.shape[-rank:], eps=eps) if call.centered else x * rstd
    dtype = call.out_dtype or call.input.dtype
    if call.round_before_weight:
        y = y.to(dtype).to(working)
    if call.weight is not None:
        weight = call.weight.to(working)
        y = y * (weight + call.weight_offset if call.weight_offset else weight)
    if call.bias is not None:
        y = y + call.bias.to(working)
    if gate is not None and not call.gate_first:
        y = y * gate

    outputs = [y.to(dtype)] if call.code_dtype is None else _codes(y, rank, call, call.code_dtype)
    outputs += [total.clone()] if call.return_sum else []
    statistics = [mean.float(), rstd.float()] if call.centered else [rstd.float()]
    return outputs + (statistics if call.return_stats else [])


def _codes(y: Tensor, rank: int, call: NormArguments, dtype: torch.dtype) -> list[Tensor]:
    low, high = code_range(dtype)
    scales = []
    if call.code_scale is not None:
        quotients = y / call.code_scale
    else:
        rows = y.flatten(-rank)
        groups = rows.unflatten(-1, (-1, call.group_size or rows.shape[-1]))
        scale = (groups.abs().amax(-1, keepdim=True) / high).float()
        scale = scale.clamp(min=torch.finfo(torch.float32).smallest_normal)
        quotients = (groups / scale).reshape(y.shape)
        scales = [scale.reshape(*y.shape[:-rank], *[1] * (rank - 1), -1)]
    quotients = quotients if dtype.is_floating_point else quotients.round()
    return [quotients.clamp(low, high).to(dtype), *scales]


def _writing_norm(targets: list[Any], call: NormArguments, returns: int) -> tuple[Tensor, ...]:
    dtype = None if call.code_dtype else targets[0].dtype
    outputs = _norm(call._replace(out_dtype=dtype, return_sum=call.return_sum or len(targets) > 1))
    for target, output in zip(targets, outputs, strict=False):
        target.copy_(output)
    return tuple([*outputs[len(targets) :], *[call.input.new_empty(0)] * returns][:returns])


def _logits(
    x: Tensor, scale: float, bias: Tensor | None, mask: Tensor | None, causal: bool
) -> Tensor:
    x = x.to(_working(x, bias))
    x = x * scale if scale != 1 else x
    x = x if bias is None else x + bias
    if causal:
        queries, keys = (torch.arange(size, device=x.device) for size in x.shape[-2:])
        x = x.masked_fill(keys > queries[:, None], -torch.inf)
    return x if mask is None else x.masked_fill(~mask, -torch.inf)


def _softmax(
    input: Tensor,
    dim: int,
    scale: float = 1.0,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    is_causal: bool = False,
    log: bool = False,
    dtype: torch.dtype | None = None,
    empty_is_nan: bool = False,
) -> list[Tensor]:
    logits = _logits(input, scale, bias, mask, is_causal)
    result = logits.log_softmax(dim) if log else logits.softmax(dim)
    if (bias is not None or mask is not None or is_causal) and not empty_is_nan:
        empty = (logits == -torch.inf).all(dim, keepdim=True)
        result = result.masked_fill(empty, -torch.inf if log else 0)
    return [result.to(dtype or input.dtype)]


def _gemm_softmax(
    a: Tensor,
    b: Tensor,
    scale: float = 1.0,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    is_causal: bool = False,
    log: bool = False,
    out_dtype: torch.dtype | None = None,
    return_stats: bool = False,
    empty_is_nan: bool = False,
) -> list[Tensor]:
    product = a.to(_working(a, b)) @ b.to(_working(a, b))
    dtype = out_dtype or torch.promote_types(a.dtype, b.dtype)
    outputs = _softmax(product, -1, scale, bias, mask, is_causal, log, dtype, empty_is_nan)
    if not return_stats:
        return outputs
    logits = _logits(product, scale, bias, mask, is_causal).float()
    return [*outputs, logits.amax(-1, True), logits.logsumexp(-1, True)]


def _linear_log_prob(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    scale: float = 1.0,
    ignore_index: int = -100,
    return_entropy: bool = False,
) -> list[Tensor]:
    dtype = _working(input, weight, bias)
    logits = F.linear(input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    logs = (logits * scale).log_softmax(-1).float()
    ignored = target == ignore_index
    picked = logs.gather(-1, target.long().masked_fill(ignored, 0).unsqueeze(-1)).squeeze(-1)
    entropy = -(logs.exp() * logs.clamp(min=torch.finfo(logs.dtype).min)).sum(-1)
    return [picked.masked_fill(ignored, 0), *([entropy] if return_entropy else [])]


def _register(name: str, spelled_out: Callable[..., Any]) -> None:
    # The exporter functionalises every graph, wherever that came from. PyTorch's table of
    # decompositions would reach it too, but fake tensors would then skip the operator's checks.
    def rule(mode: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not torch.onnx.is_in_onnx_export():
            return mode.__torch_dispatch__(operator, types, args, kwargs)
        with mode:
            return spelled_out(*args, **kwargs)

    torch.library.register_torch_dispatch(f"fused_norm::{name}", FunctionalTensorMode, rule)


_register("norm", lambda *args: _norm(NormArguments(*args)))
_register("norm_", lambda *args: _writing_norm([*args[:2]], NormArguments(*args), 2))
_register("norm_out", lambda out, *args: _writing_norm([out], NormArguments(*args), 4))
_register("softmax", _softmax)
_register("gemm_softmax", _gemm_softmax)
_register("linear_log_prob", _linear_log_prob)
