"""Recognises what is done to queries and keys before attention: QK-norm, and RoPE by halves."""

from typing import Any, NamedTuple, cast

import torch
from torch.fx import Node

from fused_norm.fusion import nodes, plain_norms
from fused_norm.fusion.match import Call
from fused_norm.fusion.nodes import first, name, value
from fused_norm.fusion.plain_norms import PlainNorm, unsliced
from fused_norm.fusion.rewrite import emit, stored

aten = torch.ops.aten
SWAP = [0, 2, 1, 3]  # of heads and tokens
_SHARED = "fused_norm_shared"
Tables = tuple[Node, Node]  # cos and sin, [batch, tokens, turned], each of two equal halves


class Heads(NamedTuple):
    """[batch, heads, tokens, head_size] is `source`, normalised and then turned."""

    source: Node
    swapped: bool = False  # then `source` is [batch, tokens, heads, head_size]
    norm: PlainNorm | None = None
    tables: Tables | None = None


def heads_of(node: Node) -> Heads:
    source, tables = rotation(node) or (node, None)
    heads = _unswapped(Heads(source, tables=tables))
    norm = plain_norms.before(heads.source)
    if not norm or norm.centered or norm.bias or not norm.weight:
        return heads
    if nodes.dtype(norm.weight) != nodes.dtype(node):
        return heads
    return _unswapped(heads._replace(source=norm.input, norm=norm))


def rotation(node: Node) -> tuple[Node, Tables] | None:
    """What `node` is the rotation of, in all of its columns or in the first."""
    node = unsliced(node)
    if not nodes.is_float(node) or value(node).dim() != 4:
        return None
    if parts := _halves(node):
        turned, rest = _rotation(parts[0]), _columns(parts[1])
        start = turned and _columns(turned[0])
        if not (turned and start and rest):
            return None
        whole = start[:2] == (rest[0], 0) and start[2] == rest[1] and rest[2] == _width(rest[0])
        return (rest[0], turned[1]) if whole else None
    return _rotation(node)


def half_of(table: Node, for_heads: bool = False) -> Node:
    """One value for each pair, and if `for_heads` a dimension for these. All layers share it."""
    half = _shared(Call(aten.slice.Tensor, (table, -1, 0, _width(table) // 2)))
    return stored(_shared(Call(aten.unsqueeze.default, (half, 1))) if for_heads else half)


def _shared(view: Call) -> Node:
    source = view.args[0]
    for user in source.users:
        if (user.target, user.args, user.meta.get(_SHARED)) == (view.target, view.args, True):
            return cast(Node, user)
    with source.graph.inserting_before(source.next):
        node: Node = emit(source.graph, view)
    node.meta[_SHARED] = True
    return node


def _unswapped(heads: Heads) -> Heads:
    source = unsliced(heads.source)
    if name(source) == "permute" and source.args[1] == SWAP:
        return _unswapped(heads._replace(source=first(source), swapped=not heads.swapped))
    return heads._replace(source=source)


def _rotation(total: Node) -> tuple[Node, Tables] | None:
    """x * cos + cat(-x2, x1) * sin."""
    for straight, crossed in nodes.tensors(total, "add"):
        for x, cos in nodes.tensors(straight, "mul"):
            for turned, sin in nodes.tensors(crossed, "mul"):
                if not nodes.same_shape(x, total) or not _is_quarter_turn(turned, x):
                    continue
                tables = _table(cos, x), _table(sin, x)
                if tables[0] and tables[1] and nodes.same_shape(tables[0], tables[1]):
                    return x, (tables[0], tables[1])
    return None


def _is_quarter_turn(turned: Node, x: Node) -> bool:
    parts, width = _halves(turned), _width(x)
    if not parts or name(parts[0]) != "neg" or not isinstance(width, int) or width % 2:
        return False
    sides = _columns(parts[1]), _columns(first(parts[0]))
    return sides == ((unsliced(x), 0, width // 2), (unsliced(x), width // 2, width))


def _table(node: Node, x: Node) -> Node | None:
    """What it is before it gets a dimension for the heads."""
    if name(node) != "unsqueeze" or node.args[1] != 1 or value(node).dim() != 4:
        return None
    fits = nodes.dtype(node) == nodes.dtype(x) and nodes.same_sizes([_width(node)], [_width(x)])
    return first(node) if fits and _repeats(first(node)) else None


def _repeats(node: Node) -> bool:
    """Whether the two halves of its last dimension are equal."""
    if parts := _halves(node):
        return parts[0] is parts[1]
    if nodes.is_cast(node) or torch.Tag.pointwise in getattr(node.target, "tags", ()):
        tensors = filter(nodes.is_tensor, node.all_input_nodes)
        wide = [each for each in tensors if not nodes.same_sizes([_width(each)], [1])]
        return all(map(_repeats, wide))
    # cat([x, x]) is decomposed to a view of a copy of an expansion.
    if name(node) not in ("view", "reshape", "_unsafe_view"):
        return False
    expanded = first(first(node)) if name(first(node)) == "clone" else first(node)
    return (
        name(expanded) == "expand"
        and nodes.dtype(expanded) == nodes.dtype(node)
        and nodes.same_sizes(value(first(expanded)).shape[-2:], [1, _width(expanded)])
        and nodes.same_sizes(value(expanded).shape[-2:-1], [2])
        and nodes.same_sizes([_width(node)], [2 * _width(expanded)])
    )


def _width(node: Node) -> Any:
    return value(node).shape[-1] if value(node).dim() else 1


def _halves(node: Node) -> list[Node] | None:
    """The two parts, if it joins them along the last dimension."""
    if name(node) != "cat":
        return None
    parts, dim = nodes.arguments(node).values()
    return list(parts) if len(parts) == 2 and dim in (-1, value(node).dim() - 1) else None


def _columns(node: Node) -> tuple[Node, int, int] | None:
    """The tensor, start and end, if it is some of that tensor's columns."""
    if name(node) != "slice":
        return None
    source, dim, *bounds = nodes.arguments(node).values()
    static = all(isinstance(each, int | None) for each in [*bounds, _width(source)])
    if not static or dim not in (-1, value(node).dim() - 1):
        return None
    start, end, step = slice(*bounds).indices(_width(source))
    return (unsliced(source), start, end) if step == 1 else None
