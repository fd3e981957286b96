"""Jagged nested tensors, which the operators see as their packed values."""

from typing import Any

import torch
from torch import Tensor


def is_jagged(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.layout == torch.jagged


class Packing:
    """The ragged structure of one call's input, of which the last `rank` dimensions form a row."""

    def __init__(self, function: str, input: Any, rank: int) -> None:
        self.function = function
        self.input = input
        if not is_jagged(input):
            raise RuntimeError(
                f"{function}: input is dense; beside a jagged tensor it must be jagged"
            )
        self.dense_rank = input.dim() - 1 - input._ragged_idx
        if rank > self.dense_rank:
            raise RuntimeError(
                f"{function}: input has shape {list(input.shape)}; "
                "the ragged dimension must not be normalised"
            )

    def values(self, name: str, tensor: Any, written: bool, broadcasts: bool = False) -> Any:
        """What stands for `tensor` beside the input's values."""
        if tensor is None:
            return None
        # Sizes up to the ragged one; PyTorch tells ragged sizes apart by their offsets tensor.
        outer = list(tensor.shape[: max(tensor.dim() - self.dense_rank, 0)])
        if is_jagged(tensor) and outer == list(self.input.shape[: -self.dense_rank]):
            if written and tensor.lengths() is not None:
                raise RuntimeError(
                    f"{self.function}: {name} has gaps between its sequences; "
                    "to be written it must be contiguous"
                )
            return tensor.values()
        broadcasts = broadcasts and not written
        if broadcasts and len(outer) + self.dense_rank <= self.input.dim() and set(outer) <= {1}:
            return tensor[0] if outer else tensor
        accepted = ", or be the same for every token" if broadcasts else ""
        accepted += "" if broadcasts or written else " in strict mode"
        raise RuntimeError(
            f"{self.function}: {name} has shape {list(tensor.shape)}; it must share the offsets "
            f"and the shape of input, {list(self.input.shape)}{accepted}"
        )

    def nest(self, values: Tensor) -> Tensor:
        input = self.input
        return torch.nested.nested_tensor_from_jagged(
            values,
            input.offsets(),
            input.lengths(),
            jagged_dim=input._ragged_idx,
            min_seqlen=input._maybe_min_seqlen,
            max_seqlen=input._maybe_max_seqlen,
        )
