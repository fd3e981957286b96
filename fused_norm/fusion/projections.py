"""Gives the linear layers that read one input one launch, with the QK-norm and RoPE after them."""

import operator
from collections import defaultdict
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from fused_norm._operators import NormLinearArguments
from fused_norm.fusion import linear_patterns, nodes, ordering, rotations
from fused_norm.fusion.linear_patterns import Layer
from fused_norm.fusion.match import Call, nodes_in
from fused_norm.fusion.nodes import first, name, value
from fused_norm.fusion.report import Entry, Report
from fused_norm.fusion.rewrite import emit, erase_unread, place_of
from fused_norm.fusion.rotations import Heads

aten = torch.ops.aten
_NORM_LINEAR = torch.ops.fused_norm.norm_linear.default
_MOST_LAYERS = 3  # of one launch


class _Turn(NamedTuple):
    """A layer's result, as `heads`, becomes `result`."""

    heads: Heads
    result: Node


def rewrite(graph: Graph, report: Report) -> None:
    siblings = defaultdict(list)
    for node in list(graph.nodes):
        if layer := linear_patterns.layer_of(node):
            siblings[layer.input].append(node)
    turns = _turns(graph) if siblings else {}
    for gemms in siblings.values():
        # An earlier rewrite may have replaced their input.
        layers = [layer for gemm in gemms if (layer := linear_patterns.layer_of(gemm))]
        where = place_of(gemms[0])
        if linear_patterns.decodes(layers):
            groups = (
                [layers] if _replace(layers, {}) else [[x] for x in layers if _replace([x], {})]
            )
            report.fused += [Entry(where, _described(group, {})) for group in groups]
            continue
        own = {each.result: turns[each.result] for each in layers if each.result in turns}
        fits = (own or len(layers) > 1) and len(layers) <= _MOST_LAYERS
        if fits and linear_patterns.pays(layers, turns=bool(own)) and _replace(layers, own):
            report.fused.append(Entry(where, _described(layers, own)))


def _described(layers: list[Layer], turns: dict[Node, _Turn]) -> str:
    text = "linear" if len(layers) == 1 else f"{len(layers)} linear layers"
    normalizes = any(turn.heads.norm for turn in turns.values())
    return text + (" + QK-norm" if normalizes else "") + (" + RoPE" if turns else "")


def _turns(graph: Graph) -> dict[Node, _Turn]:
    """By the [batch, tokens, columns] whose only use they are."""
    found = {}
    for node in graph.nodes:
        if name(node) not in ("add", "cat") or not rotations.rotation(node):
            continue
        heads = rotations.heads_of(node)
        if not heads.swapped or name(heads.source) not in ("view", "reshape", "_unsafe_view"):
            continue
        columns, sizes = first(heads.source), value(heads.source).shape
        splits = nodes.same_sizes(value(columns).shape, [*sizes[:2], sizes[2] * sizes[3]])
        # Later views and kernels may rely on the result's layout.
        same_layout = value(node).transpose(1, 2).is_contiguous()
        if splits and same_layout and isinstance(sizes[3], int) and _leads_only_to(columns, node):
            found[columns] = _Turn(heads, node)
    return found


def _leads_only_to(start: Node, end: Node) -> bool:
    steps = [start]
    for step in steps:
        if step > end:
            return False
        steps += [user for user in step.users if user is not end and user not in steps]
    return True


def _replace(layers: list[Layer], turns: dict[Node, _Turn]) -> bool:
    """With one call, before the graph's last steps overwrite any operand."""
    if not (call := _call(layers, turns)) or ordering.may_read_late(nodes_in(call)):
        return False
    results = [
        turns[each.result].result if each.result in turns else each.result for each in layers
    ]
    shapes = [turn.heads.source.args[1] for turn in turns.values()]
    latest = max(nodes_in([call, shapes]))
    readers = [user for result in results for user in result.users]
    if not readers or min(readers) <= latest:
        return False
    if not all(value(layer.result).is_contiguous() for layer in layers):
        return False
    graph = latest.graph
    with graph.inserting_before(max(latest.next, min(results))):
        fused = emit(graph, call, like=layers[0].result)
        for index, (layer, result) in enumerate(zip(layers, results, strict=True)):
            output = Call(operator.getitem, (fused, index))
            if result is not layer.result:
                shape = turns[layer.result].heads.source.args[1]
                output = Call(aten.view.default, (output, shape))
                output = Call(aten.permute.default, (output, rotations.SWAP))
            result.replace_all_uses_with(emit(graph, output))
    for result in results:
        erase_unread(result)
    return True


def _call(layers: list[Layer], turns: dict[Node, _Turn]) -> Call | None:
    given = layers[0].input, [each.weight for each in layers], [each.bias for each in layers]
    if not turns:
        return Call(_NORM_LINEAR, NormLinearArguments(*given, [], [], []))
    sizes = {value(turn.result).shape[3] for turn in turns.values()}
    heads = [turns[each.result].heads if each.result in turns else None for each in layers]
    norms = [each and each.norm for each in heads]
    settings = {(norm.eps, norm.weight_offset) for norm in norms if norm} or {(None, 0.0)}
    if len(sizes) > 1 or len(settings) > 1:
        return None
    ((eps, offset),) = settings
    cos, sin = (
        [rotations.half_of(each.tables[i]) if each and each.tables else None for each in heads]
        for i in range(2)
    )
    weights = [norm and norm.weight for norm in norms]
    arguments = NormLinearArguments(
        *given, cos, sin, weights, eps=eps, weight_offset=offset, head_size=sizes.pop()
    )
    return Call(_NORM_LINEAR, arguments)
