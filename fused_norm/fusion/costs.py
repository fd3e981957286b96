"""Says where Inductor would be faster without a match.

Inductor merges a norm or a softmax with the elementwise operators around it. Our operators are
opaque to it, so their operands and results must be in memory.
"""

import math
from collections.abc import Collection, Iterator

from torch.fx import Node

from fused_norm.fusion import nodes, ordering
from fused_norm.fusion.match import Match
from fused_norm.fusion.nodes import name, value

# On the CPU, a tensor of up to this many elements stays in a core's cache, and a further loop over
# it needs no launch.
CACHED_ELEMENTS = 1 << 15
OVERWRITTEN = "the graph overwrites an operand, which this PyTorch might do too early"
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "_scaled_mm", "_int_mm")


def elements(node: Node) -> int:
    return math.prod(map(nodes.typical, value(node).shape))


def extra_pass(match: Match, region: set[Node], stored: Collection[Node]) -> str | None:
    """The backend's objection to a match. `stored` are nodes that will be written to memory."""
    if ordering.may_read_late(match.inputs()):
        return OVERWRITTEN
    if value(match.result).is_cpu and elements(match.result) <= CACHED_ELEMENTS:
        return None
    attends = "centered" not in match.arguments and "bmm" in map(name, _readers(match.result))
    if attends and match.arguments.get("input") not in stored:
        return "Inductor can make it part of an attention kernel"
    return merges(match, region, stored)


def merges(match: Match, region: set[Node], stored: Collection[Node] = ()) -> str | None:
    """What Inductor could merge the match with, or do in a better layout."""
    for node in filter(nodes.is_float, match.inputs()):
        if not nodes.same_shape(node, match.result) or _is_factor(node, match):
            continue
        if node not in stored and not _is_stored(node, region):
            return "Inductor can merge it with what comes before"
        if nodes.typical(value(node).stride(-1)) > 1:
            return "Inductor is as fast on strided rows"
    if not any(map(_is_external, _readers(match.result))):
        return "Inductor can merge it with what comes after"
    return None


def _is_factor(node: Node, match: Match) -> bool:
    return node is match.arguments.get("a") or node is match.arguments.get("b")


def _is_free(node: Node) -> bool:
    """Whether Inductor moves no data for it."""
    return nodes.is_view(node) or nodes.is_identity(node)


def _is_external(node: Node) -> bool:
    """Whether Inductor calls it as it is, so that its operands and results are in memory."""
    kind = name(node)
    return kind is None or kind in _PRODUCTS or kind.startswith("_scaled_dot_product")


def _readers(node: Node) -> Iterator[Node]:
    return nodes.users_beyond(node, _is_free)


def _is_stored(node: Node, region: set[Node]) -> bool:
    """Whether it is in memory whatever becomes of the match."""
    # A model looks its embeddings up once, and its first residual add needs them again. On CUDA,
    # though, each lookup would become a launch of its own.
    if _is_external(node) or (name(node) == "embedding" and value(node).is_cpu):
        return True
    start = min(region)
    if any(r not in region and (_is_external(r) or r < start) for r in _readers(node)):
        return True
    # Some models scale a branch by 1, which Inductor leaves out.
    scaled = nodes.with_number(node, "div") or nodes.with_number(node, "mul")
    if scaled and scaled[1] == 1:
        return _is_stored(scaled[0], region | {node})
    return _is_free(node) and _is_stored(nodes.first(node), region)
