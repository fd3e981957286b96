"""Sharding rules for DTensors.

Rows are independent, so each process computes the rows that it holds. An operand that is divided
within its rows, or is a partial sum, is redistributed first. A plain tensor counts as replicated.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from fused_norm import _arithmetic, _operators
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
    input, dim, scale, bias, mask, is_causal, log, *rest = arguments
    models = _checked(operators.softmax.default, arguments)
    whole = {dim % max(input.dim(), 1), input.dim() - 1 if is_causal else -1}
    layout = _Layout("log_softmax" if log else "softmax", arguments, input.shape, whole)
    for tensor in (input, bias, mask):
        layout.follow(tensor)
    masks = _local_masks(layout, mask, is_causal, input.device)
    local = (layout.local(input), dim, scale, layout.local(bias), *masks, log, *rest)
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


class _Head(_Layout):
    """A head stays divided along one dimension of the mesh, if that leaves no process empty.

    `call` has this process's tensors, whose vocabulary is at most `size` entries from `first` on.
    """

    def __init__(self, function: str, call: Arguments) -> None:
        self.operator = getattr(operators, function).default
        self.models = _checked(self.operator, call)
        input, weight = call.input, call.weight
        super().__init__(function, call, input.shape, {input.dim() - 1})
        self.follow(input)
        self.follow(getattr(call, "target", None), shift=1)
        self.axis, self.size, self.first = None, weight.shape[0], 0
        for axis, placement in enumerate(weight.placements if isinstance(weight, DTensor) else ()):
            parts = self.mesh.size(axis)
            share = -(-self.size // parts)
            if self.axis is None and placement == Shard(0) and share * (parts - 1) < self.size:
                self.axis, self.size, self.dims[axis] = axis, share, None
                self.first = self.mesh.get_local_rank(axis) * share
        self.parts = [Shard(0) if i == self.axis else Replicate() for i in range(self.mesh.ndim)]

        def local(name: str, argument: Any) -> Any:
            if name in ("weight", "bias") and argument is not None:
                return self.local_as(argument, self.parts)
            return self.local(argument, shift=int(name in ("target", "temperatures")))

        self.call = type(call)(*(local(name, each) for name, each in call._asdict().items()))

    def run(self) -> list[Tensor]:
        """For a head that is whole."""
        return self.join(self.operator(*self.call), self.models)

    def gather(self, own: Tensor) -> Tensor:
        """Every part's, along a new first dimension."""
        return DTensor.from_local(own[None], self.mesh, self.parts).full_tensor()

    def gather_choices(self, logits: Tensor, indices: Tensor, log_sums: Tensor) -> list[Tensor]:
        """Of every part, side by side in the last dimension: logits, indices and log-sum-exps."""
        own = [logits.double(), (indices + self.first).double(), log_sums[..., None].double()]
        gathered = self.gather(torch.cat(own, -1)).movedim(0, -2)
        logits, indices, log_sums = gathered.split([each.shape[-1] for each in own], -1)
        return [logits.flatten(-2), indices.flatten(-2).long(), log_sums.squeeze(-1)]

    def best(self, k: int) -> list[Tensor]:
        """As `gather_choices`, for the k largest logits."""
        count = min(k, self.call.weight.shape[0])
        if hasattr(self.call, "k"):
            logits, indices, log_sums = self.operator(*self.call._replace(k=count, partial=True))
        else:
            indices, logits, log_sums = self.operator(
                *self.call._replace(top_k=count, partial=True)
            )
        # Only the last part can be short, so what fills it up loses every tie.
        short = (0, min(k, self.size) - count)
        logits, indices = F.pad(logits, short, value=-torch.inf), F.pad(indices, short)
        logits, indices, log_sums = self.gather_choices(logits, indices, log_sums)
        order = logits.sort(stable=True, dim=-1, descending=True).indices[..., :k]
        return [logits.gather(-1, order), indices.gather(-1, order), log_sums]


def linear_log_prob(*arguments: Any) -> list[Tensor]:
    whole = _operators.LogProbArguments(*arguments)
    head = _Head("linear_log_prob", whole)
    if head.axis is None:
        return head.run()
    call = head.call._replace(first_index=head.first, vocabulary=whole.weight.shape[0])
    log_probs, *entropies, log_sums = head.gather(torch.stack(head.operator(*call))).unbind(1)
    log_shares = log_sums.log_softmax(0)
    owner = (call.target.long() // head.size).clamp(0, len(log_sums) - 1)[None]
    # A part that is wholly -inf has no softmax of its own.
    absent = log_shares == -torch.inf
    picked = (log_probs + log_shares).masked_fill(absent, -torch.inf).gather(0, owner)[0]
    outputs = [picked.masked_fill(call.target == call.ignore_index, 0)]
    outputs += [
        (log_shares.exp() * (h - log_shares)).masked_fill(absent, 0).sum(0) for h in entropies
    ]
    return head.join(outputs, head.models)


def linear_top_k(*arguments: Any) -> list[Tensor]:
    head = _Head("linear_top_k", _operators.TopKArguments(*arguments))
    if head.axis is None:
        return head.run()
    logits, indices, log_sums = head.best(head.call.k)
    log_probs = logits - log_sums.logsumexp(-1, keepdim=True)
    return head.join([log_probs.float(), indices], head.models)


def linear_sample(*arguments: Any) -> list[Tensor]:
    call = _operators.SampleArguments(*arguments)
    mesh = next(each for each in call if isinstance(each, DTensor)).device_mesh
    _checked(operators.linear_sample.default, call)
    # All processes take the first one's random numbers, however each of them was seeded.
    own = call.randomness * (not any(mesh.get_coordinate() or ()))
    shared = DTensor.from_local(own, mesh, [Partial()] * mesh.ndim).full_tensor()
    head = _Head("linear_sample", call._replace(randomness=shared))
    if head.axis is None:
        return head.run()
    call = head.call
    greedy = _arithmetic.temperatures(call) <= _operators.LEAST_TEMPERATURE
    if call.top_k is None:
        tokens, logits, log_sums = head.operator(*call._replace(partial=True))
        logits, indices, log_sums = head.gather_choices(
            logits[..., None], tokens[..., None], log_sums
        )
        weights = log_sums
    else:
        logits, indices, log_sums = head.best(call.top_k)
        weights = logits
    choice = _arithmetic.draw(weights, call.randomness[..., :1], greedy)
    log_probs = logits.gather(-1, choice) - log_sums.logsumexp(-1, keepdim=True)
    outputs = indices.gather(-1, choice), _arithmetic.sampled_log_probs(log_probs, greedy).float()
    return head.join([output.squeeze(-1) for output in outputs], head.models)
