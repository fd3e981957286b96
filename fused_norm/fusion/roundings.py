"""Keeps Inductor from skipping the rounding of a half-precision sum before a softmax.

A large negative mask rounds the logits away, so that a fully masked row comes out uniform. Inductor
would add in float32, and give that row the softmax of its logits.
"""

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fused_norm.fusion import nodes, ordering, softmax_patterns
from fused_norm.fusion.nodes import first, name


def _add(a: Tensor, b: Tensor | None, number: float) -> Tensor:
    """`a + number * b`, or `a + number`."""
    return a + number if b is None else torch.add(a, b, alpha=number)


# PyTorch's own addition, in an operator that Inductor cannot see into.
torch.library.custom_op("fused_norm_stock::add", _add, mutates_args=()).register_fake(_add)


def before_softmaxes(graph: Graph) -> list[Node]:
    """The sums that round, among the elementwise steps that lead to a softmax."""
    pending = [logits for node in graph.nodes if (logits := _logits(node))]
    steps: dict[Node, None] = {}
    while pending:
        node = pending.pop()
        if node not in steps and nodes.is_float(node) and _is_elementwise(node):
            steps[node] = None
            pending += [n for n in node.all_input_nodes if _carries_logits(n, node)]
    sums = [node for node in steps if _arguments(node) and softmax_patterns.sum_rounds(node)]
    return [node for node in sums if not ordering.may_read_late(node.all_input_nodes)]


def keep(sums: list[Node]) -> None:
    for node in sums:
        if not node._erased and (arguments := _arguments(node)):
            node.target = torch.ops.fused_norm_stock.add.default
            node.args, node.kwargs = arguments, {}


def _arguments(node: Node) -> tuple[Node, Node | None, float] | None:
    """Those with which `_add` computes it."""
    if name(node) not in ("add", "sub"):
        return None
    a, b, alpha = (nodes.arguments(node).get(key, 1) for key in ("self", "other", "alpha"))
    if name(node) == "add" and alpha == 1 and not isinstance(a, Node):
        a, b = b, a
    if not nodes.is_tensor(a) or not isinstance(alpha, int | float):
        return None
    alpha = float(alpha if name(node) == "add" else -alpha)
    if nodes.is_tensor(b):
        return a, b, alpha
    return (a, None, alpha * b) if isinstance(b, int | float) else None


def _logits(node: Node) -> Node | None:
    """The x, if it is x - amax(x): every softmax is decomposed to begin so."""
    for x, top in nodes.tensors(node, "sub"):
        if name(top) == "amax" and first(top) is x:
            return x
    return None


def _is_elementwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return (
        torch.Tag.pointwise in tags or nodes.is_view(node) or name(node) in (*nodes.CASTS, "clone")
    )


def _carries_logits(operand: Node, node: Node) -> bool:
    return nodes.is_float(operand) and (nodes.is_view(node) or nodes.same_shape(operand, node))
