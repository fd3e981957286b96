"""Gives `torch.onnx.export` the operators in PyTorch's own, as `_arithmetic` states them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from fused_norm import _arithmetic, _operators
from fused_norm._arithmetic import working_dtype
from fused_norm._operators import (
    Arguments,
    NormArguments,
    NormLinearArguments,
    norm_of,
    normalized_rank,
)

# Before opset 23, F.rms_norm becomes an add of epsilon, which the optimiser drops up to 1e-8.
_LEAST_KEPT_EPSILON = 2e-8


def _stock_norm(
    call: Arguments, x: Tensor, eps: float, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """PyTorch's operator, which is one ONNX node, with as much of the affine step as it takes."""
    shape = x.shape[-normalized_rank(call) :]
    inner_weight = inner_bias = None
    if _spans_row(weight, call):
        inner_weight, weight = weight, None
    if call.centered and weight is None and _spans_row(bias, call):
        inner_bias, bias = bias, None
    if call.centered:
        y = F.layer_norm(x, shape, inner_weight, inner_bias, eps)
    else:
        y = F.rms_norm(x, shape, inner_weight, eps)
    return _arithmetic.affine(y, weight, bias)


def _spans_row(tensor: Tensor | None, call: Arguments) -> bool:
    return tensor is not None and tensor.shape == call.input.shape[-normalized_rank(call) :]


def _needs_no_casts(call: Arguments) -> bool:
    """Whether `_stock_norm` in the input's dtype rounds only where the kernels do."""
    tensors = [argument for argument in call if isinstance(argument, Tensor)]
    if {call.out_dtype or call.input.dtype, *(t.dtype for t in tensors)} != {call.input.dtype}:
        return False
    if call.strict or call.return_stats or call.weight_offset or call.code_dtype:
        return False
    if call.gate is not None or call.cos is not None:
        return False
    if call.round_before_weight:
        return call.weight is None or call.bias is None
    if call.bias is not None and not (call.centered and _spans_row(call.bias, call)):
        return False
    return call.weight is None or _spans_row(call.weight, call)


def _norm(call: Arguments) -> list[Tensor]:
    if call.centered or call.eps is None or call.eps >= _LEAST_KEPT_EPSILON:
        precision = call.input.dtype if _needs_no_casts(call) else None
        steps = _arithmetic.norm(call, precision, partial(_stock_norm, call))
    else:
        steps = _arithmetic.norm(call)
    if call.code_dtype is None:
        outputs = [steps.result.to(call.out_dtype or call.input.dtype)]
    else:
        outputs = _quantized(steps.result, call, call.code_dtype)
    outputs += [steps.sum.clone()] if call.return_sum else []
    statistics = [steps.mean, steps.rstd] if call.centered else [steps.rstd]
    return outputs + [statistic.float() for statistic in statistics if call.return_stats]


def _quantized(y: Tensor, call: Arguments, dtype: torch.dtype) -> list[Tensor]:
    if call.code_scale is not None:
        return [_arithmetic.quantize(y / call.code_scale, dtype)]
    rank = normalized_rank(call)
    rows = y.flatten(-rank)
    scales = _arithmetic.scales(rows, dtype, call.group_size).float()
    quotients = rows.unflatten(-1, (scales.shape[-1], -1)) / scales.unsqueeze(-1)
    scales = scales.reshape(*y.shape[:-rank], *[1] * (rank - 1), -1)
    if call.group_size and call.column_major_scales:
        scales = scales.movedim(-1, 0).contiguous().movedim(0, -1)  # for views that follow
    return [_arithmetic.quantize(quotients.reshape(y.shape), dtype), scales]


def _writing_norm(
    out: Tensor | None, in_place: bool, call: Arguments, returns: int
) -> tuple[Tensor, ...]:
    outputs = _norm(_operators.without_writes(out, in_place, call))
    targets = _operators.targets(out, in_place, call)
    for place, target in targets.items():
        target.copy_(outputs[place])
    new = [output for place, output in enumerate(outputs) if place not in targets]
    return (*new, *[call.input.new_empty(0) for _ in range(returns - len(new))])


def _softmax_steps(x: Tensor, dim: int, call: Arguments) -> _arithmetic.Softmax:
    masks = call.bias, call.mask, call.is_causal
    return _arithmetic.softmax(
        x, dim, call.scale, *masks, call.log, call.empty_is_nan, call.softcap
    )


def _softmax(call: Arguments) -> list[Tensor]:
    input, dtype = call.input, call.dtype or call.input.dtype
    bare = call.scale == 1 and call.bias is None and call.softcap is None
    x = input if bare and dtype == input.dtype else input.to(working_dtype(input, call.bias, dtype))
    return [_softmax_steps(x, call.dim, call).result.to(dtype)]


def _gemm_softmax(call: Arguments) -> list[Tensor]:
    a, b = call.a, call.b
    precision = working_dtype(a, b, call.bias, call.out_dtype)
    steps = _softmax_steps(a.to(precision) @ b.to(precision), -1, call)
    result = steps.result.to(call.out_dtype or torch.promote_types(a.dtype, b.dtype))
    statistics = _arithmetic.softmax_statistics(steps.logits, -1) if call.return_stats else ()
    return [result, *(statistic.float() for statistic in statistics)]


def _logits(call: Arguments) -> Tensor:
    return _arithmetic.head_logits(call, working_dtype(call.input, call.weight, call.bias))


def _linear_log_prob(call: Arguments) -> list[Tensor]:
    logs = _logits(call).log_softmax(-1)
    outputs = [_arithmetic.at_target(logs, call.target, call.ignore_index)]
    outputs += [_arithmetic.entropy_terms(logs).sum(-1)] if call.return_entropy else []
    return [output.float() for output in outputs]


def _linear_top_k(call: Arguments) -> list[Tensor]:
    logits = _logits(call)
    indices = logits.topk(call.k).indices  # ONNX's TopK gives ties to the lowest index
    return [logits.log_softmax(-1).gather(-1, indices).float(), indices]


def _linear_sample(call: Arguments) -> list[Tensor]:
    logits = _logits(call)
    greedy = _arithmetic.temperatures(call) <= _operators.LEAST_TEMPERATURE
    if call.top_k is None:
        tokens = _arithmetic.draw(logits, call.randomness[..., :1], greedy)
    else:
        best, indices = logits.topk(call.top_k)
        tokens = indices.gather(-1, _arithmetic.draw(best, call.randomness[..., :1], greedy))
    log_probs = _arithmetic.sampled_log_probs(logits.log_softmax(-1).gather(-1, tokens), greedy)
    return [tokens.squeeze(-1), log_probs.squeeze(-1).float()]


def _norm_linear(call: Arguments) -> list[Tensor]:
    return _arithmetic.linears(
        _norm(norm_of(call.input, call))[0] if call.norm else call.input, call
    )


def _linear_skip(call: Arguments) -> list[Tensor]:
    total = F.linear(call.input, call.weight, call.bias) + call.skip
    if call.norm is None:
        return [total]
    return _norm(norm_of(total, call)) + ([total] if call.return_sum else [])


SPELLINGS: dict[str, Callable[..., Any]] = {
    "norm": lambda *args: _norm(NormArguments(*args)),
    "norm_": lambda *args: _writing_norm(None, True, NormArguments(*args), 2),
    "norm_out": lambda out, *args: _writing_norm(out, False, NormArguments(*args), 4),
    "norm_skip_": lambda out, *args: _writing_norm(out, True, NormArguments(*args), 4),
    "softmax": lambda *args: _softmax(_operators.SoftmaxArguments(*args)),
    "gemm_softmax": lambda *args: _gemm_softmax(_operators.GemmSoftmaxArguments(*args)),
    "linear_log_prob": lambda *args: _linear_log_prob(_operators.LogProbArguments(*args)),
    "linear_top_k": lambda *args: _linear_top_k(_operators.TopKArguments(*args)),
    "linear_sample": lambda *args: _linear_sample(_operators.SampleArguments(*args)),
    "norm_linear": lambda *args: _norm_linear(NormLinearArguments(*args)),
    "linear_skip": lambda *args: _linear_skip(_operators.LinearSkipArguments(*args)),
}


def _rule(name: str, mode: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if not torch.onnx.is_in_onnx_export():
        return mode.__torch_dispatch__(operator, types, args, kwargs)
    with mode:
        return SPELLINGS[name](*args, **kwargs)


# The exporter functionalises every graph, wherever that came from. PyTorch's table of
# decompositions would reach it too, but fake tensors would then skip the operator's checks.
for _name in _operators.NAMES:
    torch.library.register_torch_dispatch(
        f"fused_norm::{_name}", FunctionalTensorMode, partial(_rule, _name)
    )
