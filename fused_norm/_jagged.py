"""The operators for jagged nested tensors.

Where every token is treated alike, they run on the packed values. A softmax or a product that
must tell the sequences apart runs on copies padded to the longest one.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from fused_norm import _operators
from fused_norm._operators import Arguments

operators = torch.ops.fused_norm
_LABELS = {"code_scale": "quantize.scale", "cos": "rotary.cos", "sin": "rotary.sin"}


def is_nested(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_nested


def _ragged_dim(tensor: Any) -> int:
    """Counted from the end, as broadcasting counts."""
    return int(tensor._ragged_idx - tensor.dim())


class _Sequences:
    """The ragged structure of a call, which its first jagged argument gives to the others."""

    def __init__(self, function: str, tensors: dict[str, Any]) -> None:
        self.function = function
        nested = {name: tensor for name, tensor in tensors.items() if is_nested(tensor)}
        for name, tensor in nested.items():
            if tensor.layout != torch.jagged:
                self.refuse(f"{name} is a strided nested tensor; its layout must be torch.jagged")
        self.name = next(iter(nested))
        self.model = nested[self.name]

    def refuse(self, problem: str) -> NoReturn:
        raise RuntimeError(f"{self.function}: {problem}")

    def require_jagged(self, name: str, tensor: Any) -> None:
        if not is_nested(tensor):
            self.refuse(f"{name} is dense; beside a jagged {self.name} it must be jagged")

    def refuse_shape(self, name: str, tensor: Tensor, alternative: str) -> NoReturn:
        self.refuse(
            f"{name} has shape {list(tensor.shape)}; it must share the offsets and the shape of "
            f"{self.name}, {list(self.model.shape)}{alternative}"
        )

    def shares_offsets(self, tensor: Any) -> bool:
        """PyTorch tells ragged sizes apart by their offsets tensor."""
        return bool(tensor.shape[tensor._ragged_idx] == self.model.shape[self.model._ragged_idx])

    def nest(self, values: Tensor, dim: int) -> Tensor:
        """`dim` is the ragged one, from the end."""
        return torch.nested.nested_tensor_from_jagged(
            values,
            self.model.offsets(),
            self.model.lengths(),
            jagged_dim=values.dim() + 1 + dim,
            min_seqlen=self.model._maybe_min_seqlen,
            max_seqlen=self.model._maybe_max_seqlen,
        )


class _Padding:
    """Moves between packed values and dense tensors with room for the longest sequence."""

    def __init__(self, sequences: _Sequences) -> None:
        self.sequences = sequences
        model = sequences.model
        lengths = model.offsets().diff() if model.lengths() is None else model.lengths()
        positions = torch.arange(max(lengths.tolist(), default=0), device=lengths.device)
        self.present = positions < lengths[:, None]  # [batch, longest]
        self.tokens = (model.offsets()[:-1, None] + positions)[self.present]

    def pad(self, tensor: Any, fill: int = 0) -> Any:
        if not is_nested(tensor):
            return tensor
        dim = _ragged_dim(tensor)
        values = tensor.values().movedim(dim, 0)
        padded = values.new_full((*self.present.shape, *values.shape[1:]), fill)
        padded[self.present] = values[self.tokens]
        return padded.movedim(1, dim)

    def mask(self, rank: int, dim: int) -> Tensor:
        present: Tensor = self.present.view(*self.present.shape, *[1] * (rank - 2))
        return present.movedim(1, dim)

    def nest(self, padded: Tensor, dim: int) -> Tensor:
        model = self.sequences.model
        rows = padded.movedim(dim, 1)[self.present]
        values = rows.new_zeros(model.values().shape[_ragged_dim(model)], *rows.shape[1:])
        values[self.tokens] = rows
        return self.sequences.nest(values.movedim(0, dim).contiguous(), dim)


def norm(out: Tensor | None, in_place: bool, call: Arguments) -> list[Tensor]:
    given = {name: each for name, each in call._asdict().items() if isinstance(each, Tensor)}
    tensors = {_LABELS.get(name, name): each for name, each in given.items()} | {"out": out}
    sequences = _Sequences(_operators.function_name(in_place, call), tensors)
    input = call.input
    sequences.require_jagged("input", input)
    dim = _ragged_dim(input)
    dense_rank = -1 - dim
    if _operators.normalized_rank(call) > dense_rank:
        sequences.refuse(
            f"input has shape {list(input.shape)}; the ragged dimension must not be normalised"
        )
    targets = _operators.targets(out, in_place, call)
    written = {"out": True, "skip": in_place, "input": 0 in targets and out is None}

    def values(name: str) -> Any:
        tensor: Any = tensors[name]
        if tensor is None:
            return None
        outer = list(tensor.shape[: max(tensor.dim() - dense_rank, 0)])  # up to the ragged size
        if is_nested(tensor) and outer == list(input.shape[:-dense_rank]):
            if written.get(name) and tensor.lengths() is not None:
                sequences.refuse(
                    f"{name} has gaps between its sequences; to be written it must be contiguous"
                )
            return tensor.values()
        if written.get(name):
            sequences.refuse_shape(name, tensor, "")
        if name == "skip" and call.strict:
            sequences.refuse_shape(name, tensor, " in strict mode")
        if is_nested(tensor) or tensor.dim() > input.dim() or any(size != 1 for size in outer):
            sequences.refuse_shape(name, tensor, ", or be the same for every token")
        return tensor[0] if outer else tensor

    packed = call._replace(**{name: values(_LABELS.get(name, name)) for name in given})
    outputs = _operators.norm(values("out"), in_place, packed)
    return [
        targets[place] if place in targets else sequences.nest(output, dim)
        for place, output in enumerate(outputs)
    ]


def _line_up(sequences: _Sequences, tensors: dict[str, Any], dim: int) -> bool:
    """Checks tensors that broadcast with the ragged `dim`. Returns whether they can be packed."""
    rank, packable = sequences.model.dim(), True
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if is_nested(tensor):
            fits = tensor.dim() == rank and _ragged_dim(tensor) == dim
            fits = fits and sequences.shares_offsets(tensor)
        else:
            fits = tensor.dim() <= rank and (tensor.dim() < -dim or tensor.shape[dim] == 1)
            packable = packable and (tensor.dim() < rank or tensor.shape[0] == 1)
        if not fits:
            sequences.refuse(
                f"{name} has shape {list(tensor.shape)}; beside {sequences.name}, "
                f"{list(sequences.model.shape)}, it must share its offsets and its ragged "
                "dimension, or be the same for every token of a sequence"
            )
    return packable


def _packed(tensor: Any, rank: int) -> Any:
    if is_nested(tensor):
        return tensor.values()
    return tensor[0] if tensor is not None and tensor.dim() == rank else tensor


def _padded_mask(
    padding: _Padding, rank: int, dim: int, bias: Any, mask: Any, is_causal: bool
) -> tuple[Tensor, bool]:
    """The mask of a softmax along the ragged `dim`, and the operator's `empty_is_nan`."""
    present = padding.mask(rank, dim)
    if mask is None:
        return present, bias is None and not is_causal
    return padding.pad(mask) * present, False  # keeps a wrong dtype for the operator to refuse


def softmax(*arguments: Any) -> list[Tensor]:
    input, dim, scale, bias, mask, is_causal, log, dtype, _, softcap = arguments
    tensors = {"input": input, "bias": bias, "mask": mask}
    sequences = _Sequences("log_softmax" if log else "softmax", tensors)
    sequences.require_jagged("input", input)
    rank, ragged = input.dim(), _ragged_dim(input)
    if not -rank < dim < rank or dim == 0:
        raise IndexError(
            f"{sequences.function}: dim is {dim}; for a jagged input it must be from 1 to "
            f"{rank - 1} or from {1 - rank} to -1"
        )
    dim = dim - rank if dim > 0 else dim
    if _line_up(sequences, tensors, ragged) and dim != ragged and not (is_causal and ragged >= -2):
        input, bias, mask = (_packed(tensor, rank) for tensor in (input, bias, mask))
        (result,) = operators.softmax.default(input, dim, scale, bias, mask, *arguments[5:])
        return [sequences.nest(result, ragged)]
    padding, empty_is_nan = _Padding(sequences), False
    if dim == ragged:
        mask, empty_is_nan = _padded_mask(padding, rank, dim, bias, mask, is_causal)
    input, bias, mask = (padding.pad(tensor) for tensor in (input, bias, mask))
    options = (scale, bias, mask, is_causal, log, dtype, empty_is_nan, softcap)
    return [padding.nest(operators.softmax.default(input, dim, *options)[0], ragged)]


def _ragged_dim_of_gemm(sequences: _Sequences, a: Any, b: Any) -> tuple[int | None, bool]:
    """None if the product sums over it; and whether the factors can be packed."""
    if not is_nested(b):
        sequences.require_jagged("a", a)
    rank, dim = sequences.model.dim(), _ragged_dim(sequences.model)
    if a.dim() >= 2 and b.dim() >= 2 and rank >= 3:
        if dim < -2:
            return dim, _line_up(sequences, {"a": a, "b": b}, dim)
        if is_nested(a) and is_nested(b):
            sums_over_it = (_ragged_dim(a), _ragged_dim(b)) == (-1, -2)
            if sums_over_it and b.dim() == rank and sequences.shares_offsets(b):
                return None, False
        elif dim == (-2 if is_nested(a) else -1) and max(a.dim(), b.dim()) == rank:
            return dim, is_nested(a) and (b.dim() < rank or b.shape[0] == 1)
    sequences.refuse(
        f"a has shape {list(a.shape)} and b {list(b.shape)}; they must be matrices, and their "
        "ragged dimension either one dimension of the product or the K of both"
    )


def gemm_softmax(*arguments: Any) -> list[Tensor]:
    a, b, scale, bias, mask, is_causal, *rest = arguments
    masks = {"bias": bias, "mask": mask}
    sequences = _Sequences("gemm_softmax", {"a": a, "b": b} | masks)
    ragged, packable = _ragged_dim_of_gemm(sequences, a, b)
    rank = sequences.model.dim()
    if ragged is not None:
        packable = _line_up(sequences, masks, ragged) and packable
    elif is_nested(bias) or is_nested(mask):
        sequences.refuse(f"{'bias' if is_nested(bias) else 'mask'} is jagged; a @ b is dense")
    if ragged is not None and packable and not (is_causal and ragged == -2):
        a, b, bias, mask = (_packed(tensor, rank) for tensor in (a, b, bias, mask))
        outputs = operators.gemm_softmax.default(a, b, scale, bias, mask, is_causal, *rest)
        return [sequences.nest(output, ragged) for output in outputs]
    padding, empty_is_nan = _Padding(sequences), False
    if ragged == -1:
        mask, empty_is_nan = _padded_mask(padding, rank, -1, bias, mask, is_causal)
    a, b, bias, mask = (padding.pad(tensor) for tensor in (a, b, bias, mask))
    options = (scale, bias, mask, is_causal, *rest[:-2], empty_is_nan, rest[-1])
    result, *statistics = operators.gemm_softmax.default(a, b, *options)
    if ragged is None:
        return [result, *statistics]
    if ragged != -1:
        statistics = [padding.nest(statistic, ragged) for statistic in statistics]
    return [padding.nest(result, ragged), *statistics]


def _head(function: str, call: Arguments, extra_dims: int = 0) -> list[Tensor]:
    """The results have `extra_dims` after those of the tokens."""
    input, target = call.input, getattr(call, "target", None)
    tensors = {"input": input, "target": target, "temperature": call.temperatures}
    sequences = _Sequences(function, tensors | {"weight": call.weight, "bias": call.bias})
    for name in ("weight", "bias"):
        if is_nested(getattr(call, name)):
            sequences.refuse(f"{name} is jagged; it must be dense")
    sequences.require_jagged("input", input)
    if target is not None:
        sequences.require_jagged("target", target)
    ragged = _ragged_dim(input) + 1  # among the tokens
    if ragged == 0:
        sequences.refuse(f"input has shape {list(input.shape)}; its last dimension must be dense")
    for name in ("target", "temperature"):
        tensor = tensors[name]
        same_for_all = tensor is None or (not is_nested(tensor) and tensor.numel() == 1)
        if not same_for_all and tensor.shape != input.shape[:-1]:
            sequences.refuse_shape(name, tensor, ", without its last dimension")
    if call.temperatures is not None and not is_nested(call.temperatures):
        call = call._replace(temperatures=call.temperatures.view(()))

    operator, dim = getattr(operators, function).default, ragged - extra_dims
    if input.lengths() is None:
        outputs = operator(*(each.values() if is_nested(each) else each for each in call))
        return [sequences.nest(output, dim) for output in outputs]
    # What lies in the gaps need not be a valid target or temperature.
    padding, fills = (
        _Padding(sequences),
        {"target": getattr(call, "ignore_index", 0), "temperatures": 1},
    )
    if function == "linear_sample":
        call = call._replace(randomness=sequences.nest(call.randomness, ragged - 1))
    outputs = operator(
        *(padding.pad(each, fills.get(name, 0)) for name, each in call._asdict().items())
    )
    return [padding.nest(output, dim) for output in outputs]


def linear_log_prob(*arguments: Any) -> list[Tensor]:
    return _head("linear_log_prob", _operators.LogProbArguments(*arguments))


def linear_top_k(*arguments: Any) -> list[Tensor]:
    return _head("linear_top_k", _operators.TopKArguments(*arguments), extra_dims=1)


def linear_sample(*arguments: Any) -> list[Tensor]:
    return _head("linear_sample", _operators.SampleArguments(*arguments))
