"""Sharding rules for DTensors.

Rows are independent, so each process computes the rows that it holds. An operand that is divided
within its rows, or is a partial sum, is redistributed first. A plain tensor counts as replicated.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from fused_norm import _operators
from fused_norm._operators import Arguments, NormArguments

operators = torch.ops.fused_norm


class _Layout:
    """How one call's rows are divided: for each dimension of the mesh, a dimension of the result.

    Operands line up with the result at their ends. `shift` is how many dimensions one lacks there,
    and `fixed` how many of its last ones must stay whole.
    """

    def __init__(
        self, function: str, arguments: Sequence[Any], shape: Sequence[int], whole: set[int]
    ) -> None:
        sharded = [argument for argument in arguments if isinstance(argument, DTensor)]
        self.mesh = sharded[0].device_mesh
        if any(tensor.device_mesh != self.mesh for tensor in sharded):
            raise RuntimeError(f"{function}: the DTensors of a call must be on one device mesh")
        self.shape = shape
        self.whole = whole
        self.dims: list[int | None] = [None] * self.mesh.ndim

    def follow(self, tensor: Any, shift: int = 0, fixed: int = 0) -> None:
        """Keeps the tensor's sharding wherever no earlier one has decided."""
        for axis, placement in enumerate(tensor.placements if isinstance(tensor, DTensor) else ()):
            if self.dims[axis] is None and type(placement) is Shard:
                dim = placement.dim + len(self.shape) - shift - tensor.dim()
                if (
                    dim not in self.whole
                    and self._placement(tensor, dim, shift, fixed) == placement
                ):
                    self.dims[axis] = dim

    def local(self, tensor: Any, shift: int = 0, fixed: int = 0) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        return self.local_as(tensor, [self._placement(tensor, d, shift, fixed) for d in self.dims])

    def local_as(self, tensor: Tensor, placements: Sequence[Placement]) -> Tensor:
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim)
        return tensor.redistribute(self.mesh, placements).to_local()

    def join(self, outputs: Sequence[Tensor], models: Sequence[Tensor]) -> list[Tensor]:
        placements = [Replicate() if dim is None else Shard(dim) for dim in self.dims]
        return [
            DTensor.from_local(
                output, self.mesh, placements, shape=like.shape, stride=like.stride()
            )
            for output, like in zip(outputs, models, strict=True)
        ]

    def _placement(self, tensor: Tensor, dim: int | None, shift: int, fixed: int) -> Placement:
        if dim is None:
            return Replicate()
        own = dim - (len(self.shape) - shift - tensor.dim())
        divided = 0 <= own < tensor.dim() - fixed and tensor.shape[own] == self.shape[dim]
        return Shard(own) if divided else Replicate()


def _checked(operator: Callable[..., Any], arguments: Sequence[Any]) -> list[Tensor]:
    """Outputs of the global shapes. Every process so refuses a bad call, before any exchange."""
    outputs: list[Tensor] = operator(*[_on_meta(argument) for argument in arguments])
    return outputs


def _on_meta(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    return torch.empty(argument.shape, dtype=argument.dtype, device="meta")


def norm(out: Any, in_place: bool, call: Arguments) -> list[Tensor]:
    function = _operators.function_name(in_place, call)
    models = _operators.norm(_on_meta(out), in_place, NormArguments(*[_on_meta(a) for a in call]))
    targets = _operators.targets(out, in_place, call)
    if not all(isinstance(target, DTensor) for target in targets.values()):
        raise RuntimeError(f"{function}: beside a DTensor, what is written must be a DTensor")
    call = _operators.without_writes(out, in_place, call)
    tensors = (*targets.values(), *call)
    rank = call.input.dim()
    row = set(range(rank - _operators.normalized_rank(call), rank))
    layout = _Layout(function, tensors, call.input.shape, row)
    for tensor in tensors:
        layout.follow(tensor)
    outputs = layout.join(operators.norm.default(*[layout.local(a) for a in call]), models)
    for place, target in targets.items():
        # A partial sum stays one: the first process holds the value, and the others zeros.
        target.to_local().copy_(_as_placed(outputs[place], target))
        outputs[place] = target
    return outputs


def _as_placed(output: Any, target: DTensor) -> Tensor:
    mesh, placements = target.device_mesh, target.placements
    local: Tensor = output.redistribute(
        mesh, [Replicate() if p.is_partial() else p for p in placements]
    ).to_local()
    summed = [axis for axis, p in enumerate(placements) if p.is_partial("sum")]
    return torch.zeros_like(local) if any(mesh.get_local_rank(a) for a in summed) else local


def _local_masks(
    layout: _Layout, mask: Any, is_causal: bool, device: torch.device
) -> tuple[Any, bool]:
    """The kernel counts queries from zero, so a process that holds later ones needs a mask."""
    mask = layout.local(mask)
    if not is_causal or len(layout.shape) - 2 not in layout.dims:
        return mask, is_causal
    queries, keys = (torch.arange(size, device=device) for size in layout.shape[-2:])
    causal = layout.local(queries[:, None]) >= keys
    return causal if mask is None else causal & mask, False


def softmax(*arguments: Any) -> list[Tensor]:
    input, dim, scale, bias, mask, is_causal, log, dtype = arguments
    models = _checked(operators.softmax.default, arguments)
    whole = {dim % max(input.dim(), 1), input.dim() - 1 if is_causal else -1}
    layout = _Layout("log_softmax" if log else "softmax", arguments, input.shape, whole)
    for tensor in (input, bias, mask):
        layout.follow(tensor)
    masks = _local_masks(layout, mask, is_causal, input.device)
    local = (layout.local(input), dim, scale, layout.local(bias), *masks, log, dtype)
    return layout.join(operators.softmax.default(*local), models)


def gemm_softmax(*arguments: Any) -> list[Tensor]:
    a, b, scale, bias, mask, is_causal, *rest = arguments
    models = _checked(operators.gemm_softmax.default, arguments)
    layout = _Layout("gemm_softmax", arguments, models[0].shape, {models[0].dim() - 1})
    b_shift = -1 if a.dim() == 1 else 0  # the result then has no rows
    layout.follow(a)
    layout.follow(b, b_shift, fixed=2)
    masks = _local_masks(layout, mask, is_causal, a.device)
    local = (layout.local(a), layout.local(b, b_shift, 2), scale, layout.local(bias), *masks, *rest)
    return layout.join(operators.gemm_softmax.default(*local), models)


def linear_log_prob(*arguments: Any) -> list[Tensor]:
    input, weight, target, bias, _, ignore_index, _ = arguments
    models = _checked(operators.linear_log_prob.default, arguments)
    layout = _Layout("linear_log_prob", arguments, input.shape, {input.dim() - 1})
    layout.follow(input)
    layout.follow(target, shift=1)
    mesh, vocabulary = layout.mesh, weight.shape[0]
    # The head stays divided along one dimension of the mesh, if that leaves no process empty.
    axis, size = None, vocabulary
    for index, placement in enumerate(weight.placements if isinstance(weight, DTensor) else ()):
        share = -(-vocabulary // mesh.size(index))
        if axis is None and placement == Shard(0) and share * (mesh.size(index) - 1) < vocabulary:
            axis, size, layout.dims[index] = index, share, None
    head = [Shard(0) if index == axis else Replicate() for index in range(mesh.ndim)]
    target = layout.local(target, shift=1)
    bias = None if bias is None else layout.local_as(bias, head)
    local = (layout.local(input), layout.local_as(weight, head), target, bias, *arguments[4:])
    if axis is None:
        return layout.join(operators.linear_log_prob.default(*local), models)

    own = operators.linear_log_prob.default(*local, mesh.get_local_rank(axis) * size, vocabulary)
    gathered = DTensor.from_local(torch.stack(own)[None], mesh, head).full_tensor()
    log_probs, *entropies, log_sums = gathered.unbind(1)
    log_shares = log_sums.log_softmax(0)
    owner = (target.long() // size).clamp(0, mesh.size(axis) - 1)[None]
    # A part that is wholly -inf has no softmax of its own.
    absent = log_shares == -torch.inf
    picked = (log_probs + log_shares).masked_fill(absent, -torch.inf).gather(0, owner)[0]
    outputs = [picked.masked_fill(target == ignore_index, 0)]
    outputs += [
        (log_shares.exp() * (h - log_shares)).masked_fill(absent, 0).sum(0) for h in entropies
    ]
    return layout.join(outputs, models)
