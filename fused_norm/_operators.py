"""The registered operators, and for the norms their arguments, what they write and return."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_norm import _extension  # noqa: F401 (registers the operators)

NAMES = (
    "norm",
    "norm_",
    "norm_out",
    "norm_skip_",
    "softmax",
    "gemm_softmax",
    "linear_log_prob",
    "norm_linear",
    "linear_skip",
)


class NormArguments(NamedTuple):
    """The schema that the norm operators share."""

    input: Tensor
    skip: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    eps: float | None
    normalized_shape: int | Sequence[int] | None
    centered: bool
    input_bias: Tensor | None = None
    skip_scale: float = 1.0
    strict: bool = False
    return_sum: bool = False
    return_stats: bool = False
    weight_offset: float = 0.0
    round_before_weight: bool = False
    out_dtype: torch.dtype | None = None
    input_scale: Tensor | None = None
    gate: Tensor | None = None
    gate_first: bool = False
    code_dtype: torch.dtype | None = None
    code_scale: Tensor | None = None
    group_size: int | None = None
    column_major_scales: bool = False


class NormLinearArguments(NamedTuple):
    """The schema of the operator behind `linear` and the norm + linear functions."""

    input: Tensor
    weights: Sequence[Tensor]
    biases: Sequence[Tensor | None]  # none, or one for each weight
    norm: str | None = None
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    eps: float | None = None
    weight_offset: float = 0.0
    activation: str | None = None
    gated: bool = False

    def norm_call(self) -> NormArguments:
        centered, width = self.norm == "layer", [self.input.shape[-1]]
        given = self.input, None, self.norm_weight, self.norm_bias, self.eps, width, centered
        return NormArguments(*given, weight_offset=self.weight_offset)


def function_name(in_place: bool, call: NormArguments) -> str:
    """The public function that makes such a call."""
    kind = "layer_norm" if call.centered else "rms_norm"
    if in_place:
        return f"skip_{kind}_"
    return f"skip_{kind}" if call.normalized_shape is None else kind


def normalized_rank(call: NormArguments) -> int:
    shape = call.normalized_shape
    return len(shape) if isinstance(shape, (list, tuple)) else 1


def _scale_outputs(call: NormArguments) -> int:
    return 1 if call.code_dtype is not None and call.code_scale is None else 0


def targets(out: Tensor | None, in_place: bool, call: NormArguments) -> dict[int, Any]:
    """The caller's tensors that are written, by their place among the outputs."""
    written: dict[int, Any] = {}
    if out is not None:
        written[0] = out
    elif in_place and call.code_dtype is None:
        written[0] = call.input
    if in_place:
        written[1 + _scale_outputs(call)] = call.skip
    return written


def without_writes(out: Tensor | None, in_place: bool, call: NormArguments) -> NormArguments:
    """The call that returns in new tensors what this one writes to its `targets`."""
    written = targets(out, in_place, call)
    if 0 in written and call.code_dtype is None:
        call = call._replace(out_dtype=written[0].dtype)
    return call._replace(return_sum=call.return_sum or in_place)


def norm(out: Tensor | None, in_place: bool, call: NormArguments) -> list[Tensor]:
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
