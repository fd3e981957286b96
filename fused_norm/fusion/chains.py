"""Links the linear layers of a decode step into a chain of kernels that overlap.

Each takes the norm before it into its prologue, and loads its weights while the others still run.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from fused_norm._extension import _C
from fused_norm._operators import NormLinearArguments
from fused_norm.fusion import nodes, plain_norms
from fused_norm.fusion.nodes import first, name, value
from fused_norm.fusion.report import Entry, Report
from fused_norm.fusion.rewrite import erase_unread, place_of

_NORM_LINEAR = torch.ops.fused_norm.norm_linear.default
_LINEAR_SKIP = torch.ops.fused_norm.linear_skip.default
MOST_ROWS = 64


def has_decode_kernels(node: Node) -> bool:
    """For the dtype and the device of `node`."""
    tensor = value(node)
    usable = tensor.dtype in nodes.HALVES and tensor.is_cuda and torch.cuda.is_available()
    return usable and _C.decodes(tensor.device.index)


def decodes(input: Node, weight: Node) -> bool:
    """Whether the decode kernel would run that linear layer."""
    n, k = map(nodes.typical, value(weight).shape)
    between_rows, along_row = map(nodes.typical, value(weight).stride())
    along_k = along_row == 1 and between_rows % 8 == 0
    along_n = between_rows == 1 and along_row % 8 == 0 and n % 8 == 0
    few = 0 < nodes.typical(value(input).numel()) <= MOST_ROWS * k
    return few and k % 8 == 0 and (along_k or along_n) and has_decode_kernels(input)


def link(graph: Graph, report: Report) -> None:
    after_a_link: set[Node] = set()
    for node in list(graph.nodes):
        if node._erased:
            continue
        if node.target in (_NORM_LINEAR, _LINEAR_SKIP) and _is_link(node):
            if node.target is _NORM_LINEAR and (kind := _take_norm(node)):
                report.fused.append(Entry(place_of(node), f"{kind}_norm in a linear layer"))
            # The chain's first kernel waits for all before it, which may have written weights.
            if first(node) in after_a_link and all(map(_is_constant, _parameters(node))):
                _set(node, constant_weights=True)
            after_a_link.add(node)
        if after_a_link.intersection(node.all_input_nodes):
            after_a_link.add(node)


def _weights(node: Node) -> list[Node]:
    given = nodes.arguments(node)
    return list(given["weights"]) if "weights" in given else [given["weight"]]


def _parameters(node: Node) -> list[Node]:
    given = nodes.arguments(node)
    return _weights(node) + [given[key] for key in ("norm_weight", "norm_bias") if given.get(key)]


def _is_link(node: Node) -> bool:
    return all(decodes(first(node), weight) for weight in _weights(node))


def _is_constant(node: Node) -> bool:
    """Whether it is an input of the graph that the graph does not write."""
    while nodes.is_view(node) and name(node) != "getitem":
        node = first(node)
    return node.op == "placeholder" and not any(name(user) == "copy_" for user in node.users)


def _take_norm(node: Node) -> str | None:
    """Unless something else reads the norm's result."""
    call = NormLinearArguments(**nodes.arguments(node))
    has_heads = any(call.head_norm_weights)  # which share the norm's eps
    if call.norm or has_heads or not (norm := plain_norms.before(call.input)):
        return None
    result = plain_norms.unsliced(call.input)
    readers = nodes.users_beyond(result, lambda user: plain_norms.unsliced(user) is result)
    if {*readers} != {node}:
        return None
    kind = "layer" if norm.centered else "rms"
    _set(node, input=norm.input, norm=kind, norm_weight=norm.weight, norm_bias=norm.bias)
    _set(node, eps=norm.eps, weight_offset=norm.weight_offset)
    erase_unread(call.input)
    return kind


def _set(node: Node, **changes: Any) -> None:
    node.args, node.kwargs = tuple((nodes.arguments(node) | changes).values()), {}
