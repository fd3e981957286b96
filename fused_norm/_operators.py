"""The registered operators: their arguments, and for the norms what they write and return."""

from collections import namedtuple
from typing import Any

import torch
from torch import Tensor

from fused_norm._extension import _C

NAMES = (
    "norm",
    "norm_",
    "norm_out",
    "norm_skip_",
    "softmax",
    "gemm_softmax",
    "linear_log_prob",
    "linear_top_k",
    "linear_sample",
    "norm_linear",
    "linear_skip",
)


def _install_shortcuts() -> None:
    """Lets ordinary calls of the functional operators skip the dispatcher, as the functions' do.

    Compiled and exported graphs call these, and converting their many arguments takes PyTorch
    longer than a small kernel runs. `_op` is what an overload calls. It is also its hash, so this
    comes before any other use.
    """
    for name, shortcut in _C.shortcuts.items():
        overload = getattr(torch.ops.fused_norm, name).default
        overload._op = shortcut(overload._op)


_install_shortcuts()


def _named_tuple(name: str, operator: str) -> Any:
    """Of the operator's arguments, with their defaults."""
    formals = getattr(torch.ops.fused_norm, operator).default._schema.arguments
    defaults = [formal.default_value for formal in formals if formal.has_default_value()]
    return namedtuple(name, [formal.name for formal in formals], defaults=defaults, module=__name__)


# An instance of one of the named tuples below, whose fields a type checker cannot know.
Arguments = Any

NormArguments = _named_tuple("NormArguments", "norm")  # which the other norm operators share
NormLinearArguments = _named_tuple("NormLinearArguments", "norm_linear")
LinearSkipArguments = _named_tuple("LinearSkipArguments", "linear_skip")
SoftmaxArguments = _named_tuple("SoftmaxArguments", "softmax")
GemmSoftmaxArguments = _named_tuple("GemmSoftmaxArguments", "gemm_softmax")
LogProbArguments = _named_tuple("LogProbArguments", "linear_log_prob")
TopKArguments = _named_tuple("TopKArguments", "linear_top_k")
SampleArguments = _named_tuple("SampleArguments", "linear_sample")

# linear_sample's `randomness` has this many numbers for each token, and they this many bits.
DRAWS, RANDOM_BITS = 4, 53
LEAST_TEMPERATURE = 2.0**-60  # a lower one is greedy


def norm_of(rows: Tensor, call: Arguments) -> Arguments:
    """The norm of a call of norm + linear, or of linear + add + norm."""
    centered, width = call.norm == "layer", [rows.shape[-1]]
    given = rows, None, call.norm_weight, call.norm_bias, call.eps, width, centered
    rounds = getattr(call, "round_before_weight", False)
    return NormArguments(*given, weight_offset=call.weight_offset, round_before_weight=rounds)


def function_name(in_place: bool, call: Arguments) -> str:
    """The public function that makes such a call."""
    kind = "layer_norm" if call.centered else "rms_norm"
    if in_place:
        return f"skip_{kind}_"
    return f"skip_{kind}" if call.normalized_shape is None else kind


def normalized_rank(call: Arguments) -> int:
    shape = call.normalized_shape
    return len(shape) if isinstance(shape, (list, tuple)) else 1


def _scale_outputs(call: Arguments) -> int:
    return 1 if call.code_dtype is not None and call.code_scale is None else 0


def targets(out: Tensor | None, in_place: bool, call: Arguments) -> dict[int, Any]:
    """The caller's tensors that are written, by their place among the outputs."""
    written: dict[int, Any] = {}
    if out is not None:
        written[0] = out
    elif in_place and call.code_dtype is None:
        written[0] = call.input
    if in_place:
        written[1 + _scale_outputs(call)] = call.skip
    return written


def without_writes(out: Tensor | None, in_place: bool, call: Arguments) -> Arguments:
    """The call that returns in new tensors what this one writes to its `targets`."""
    written = targets(out, in_place, call)
    if 0 in written and call.code_dtype is None:
        call = call._replace(out_dtype=written[0].dtype)
    return call._replace(return_sum=call.return_sum or in_place)


def norm(out: Tensor | None, in_place: bool, call: Arguments) -> list[Tensor]:
    """The result, its scales if they are computed, the sum and the statistics, as asked for."""
    operators = torch.ops.fused_norm
    if out is None and not in_place:
        return list(operators.norm.default(*call))
    if not in_place:
        new = operators.norm_out.default(out, *call)
    elif out is None and call.code_dtype is None:
        new = operators.norm_.default(*call)
    else:
        new = operators.norm_skip_.default(out, *call)
    # These return the outputs that are new tensors, and then empty ones.
    outputs = list(new)
    for place, target in targets(out, in_place, call).items():
        outputs.insert(place, target)
    sums = 1 if in_place or call.return_sum else 0
    statistics = (2 if call.centered else 1) if call.return_stats else 0
    return outputs[: 1 + _scale_outputs(call) + sums + statistics]
