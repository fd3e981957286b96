"""Finds the norm that gave a tensor, for operators that can do that norm themselves.

It reads AOT autograd's graphs, in which any step may be computed again later.
"""

from typing import NamedTuple

from torch.fx import Node

from fused_norm.fusion import nodes, norm_patterns
from fused_norm.fusion.nodes import value

_MOST_STEPS = 8  # from a norm's core to its result: casts, weight, bias and views
_KNOWN = {"input", "skip", "weight", "bias", "eps", "centered", "normalized_shape"}
_KNOWN |= {"weight_offset", "round_before_weight"}


class PlainNorm(NamedTuple):
    """Over the last dimension, with parameters of that size. It keeps its input's dtype."""

    input: Node
    centered: bool
    weight: Node | None
    bias: Node | None
    eps: float | None
    weight_offset: float


def unsliced(node: Node) -> Node:
    """The node before any identities, and slices that keep everything."""
    node = nodes.source(node)
    whole = nodes.name(node) == "slice" and nodes.same_shape(node, nodes.first(node))
    return unsliced(nodes.first(node)) if whole else node


def before(node: Node) -> PlainNorm | None:
    """The norm whose result `node` is."""
    result = unsliced(node)
    steps = [result]
    for step in steps:
        for match in norm_patterns.matches(step):
            given = match.arguments
            if unsliced(match.result) is not result or match.flaw or given.keys() - _KNOWN:
                continue
            parameters = given["weight"], given["bias"]
            sizes = [value(each).shape for each in parameters if each is not None]
            rows = all(nodes.same_sizes(size, value(result).shape[-1:]) for size in sizes)
            if rows and given["skip"] is None and len(given["normalized_shape"]) == 1:
                offset = given.get("weight_offset", 0.0)
                return PlainNorm(
                    given["input"], given["centered"], *parameters, given["eps"], offset
                )
        if len(steps) < _MOST_STEPS and nodes.name(step):
            steps += [n for n in step.all_input_nodes if _is_alike(n, result)]
    return None


def _is_alike(node: Node, result: Node) -> bool:
    return nodes.is_float(node) and nodes.same_shape(node, result)
