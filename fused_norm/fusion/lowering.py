"""Has Inductor's generated code write a large norm's results over its dead operands."""

from typing import Any

import torch
from torch import Tensor
from torch._inductor import config, ir
from torch._inductor.lowering import fallback_handler, register_lowering
from torch._inductor.virtualized import V
from torch.fx import Graph, Node

from fused_norm._dispatch import NormArguments
from fused_norm.fusion import costs, nodes, ordering
from fused_norm.fusion.nodes import first, name, value

_OPERATORS = torch.ops.fused_norm
_MARK = "fused_norm_pass"
# From here on, overwriting an operand that is still in the cache saves more than the dispatcher
# costs.
IN_PLACE_BYTES = 1 << 20


def mark(graph: Graph) -> None:
    """Only code that is cached under our passes' key may depend on this module."""
    for node in graph.find_nodes(op="call_function", target=_OPERATORS.norm.default):
        node.meta[_MARK] = True


def _lower(*args: Any, **kwargs: Any) -> Any:
    node = V.graph.current_node
    ours = node.meta.get(_MARK) and not (kwargs or V.graph.cpp_wrapper or config.fx_wrapper)
    if ours and (outputs := _in_place(node, NormArguments(*args))):
        return outputs
    return fallback_handler(_OPERATORS.norm.default)(*args, **kwargs)


register_lowering(_OPERATORS.norm.default, type_promotion_kind=None)(_lower)


def _in_place(node: Node, call: Any) -> list[Any] | None:
    """The outputs, if the result can take an operand's memory. The sum may take the other's."""
    operands = NormArguments(*node.args)
    outputs = node.meta["val"]
    large = costs.elements(operands.input) * outputs[0].element_size() >= IN_PLACE_BYTES
    if (
        not large
        or call.return_stats
        or call.code_dtype
        or not ordering.is_reliable(operands.input)
    ):
        return None

    def is_spare(role: str, output: Tensor) -> bool:
        operand = getattr(operands, role)
        dead = operand is not None and _may_overwrite(operand, output, node)
        # Inductor would hand the operator a copy of what is no buffer.
        return dead and ir.is_storage_and_layout(getattr(call, role))

    call = call._replace(out_dtype=None)
    sums = call.return_sum and len(call.normalized_shape or [0]) == 1
    if sums and is_spare("input", outputs[0]) and is_spare("skip", outputs[1]):
        call = call._replace(return_sum=False, normalized_shape=None)
        fallback_handler(_OPERATORS.norm_.default)(*call)
        return [call.input, call.skip]
    for role in ("input", "skip"):
        if is_spare(role, outputs[0]):
            others = fallback_handler(_OPERATORS.norm_out.default)(getattr(call, role), *call)
            return [getattr(call, role), *others[: len(outputs) - 1]]
    return None


def _may_overwrite(operand: Node, output: Tensor, reader: Node) -> bool:
    """Whether it has the output's form, and is a GEMM's or a norm's result that is now dead."""
    tensor = value(operand)
    if tensor.dtype != output.dtype or not nodes.same_sizes(tensor.shape, output.shape):
        return False
    while name(operand) in ("view", "reshape"):
        operand = first(operand)
    maker = first(operand) if name(operand) == "getitem" else operand
    if not _allocates(maker):
        return False
    names = [operand] if maker is operand else [n for n in maker.users if n.args == operand.args]
    for alias in names:
        names += filter(nodes.is_view, alias.users)
    others = {user for alias in names for user in alias.users} - {*names, reader}
    once = sum(isinstance(given, Node) and given in names for given in reader.args) == 1
    return once and all(_allocates(other) and other < reader for other in others)


def _allocates(node: Node) -> bool:
    """Whether its results are new memory, and it is done with its operands when it returns."""
    return name(node) in ("mm", "addmm", "bmm") or node.target is _OPERATORS.norm.default
