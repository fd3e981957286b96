"""Moves a norm into the `linear_skip` that makes its input, so that it has no pass of its own.

It runs after the other rewrites, and joins the operators that they or the user put in the graph.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from fused_norm._extension import _C
from fused_norm._operators import LinearSkipArguments, NormArguments, NormLinearArguments
from fused_norm.fusion import chains, linear_patterns, nodes
from fused_norm.fusion.match import Call, nodes_in
from fused_norm.fusion.nodes import first, name, value
from fused_norm.fusion.report import Entry, Report
from fused_norm.fusion.rewrite import emit, erase_unread, place_of

_OPERATORS = torch.ops.fused_norm
_LINEAR_SKIP = _OPERATORS.linear_skip.default
# The options that linear_skip's norm has, under the names of the norm operator.
_SHARED = "input", "weight", "bias", "eps", "centered", "weight_offset", "round_before_weight"


def join(graph: Graph, report: Report) -> None:
    for reader in list(graph.nodes):
        if reader._erased or not (options := _options(reader)):
            continue
        total = nodes.source(first(reader))
        maker = first(total) if name(total) == "getitem" else total
        if maker.target is not _LINEAR_SKIP or len(maker.users) != 1:
            continue
        call = LinearSkipArguments(**nodes.arguments(maker))
        if call.norm is None and _fits(options, maker, total) and pays(call):
            report.fused.append(Entry(place_of(reader), f"{options['norm']}_norm in linear + add"))
            _replace(maker, total, reader, call._replace(**options))


def pays(call: Any) -> bool:
    """Whether the GEMM's epilogue would do the norm."""
    x, weight, skip = (value(node) for node in (call.input, call.weight, call.skip))
    if not x.is_cuda or not torch.cuda.is_available() or x.dtype not in nodes.HALVES:
        return False
    if chains.decodes(call.input, call.weight):
        return False
    n, k = map(nodes.typical, weight.shape)
    rows = nodes.typical(x.numel()) // max(k, 1)
    whole = skip.dtype == x.dtype and nodes.typical(skip.numel()) == rows * n
    aligned = linear_patterns.is_addressable(call.weight)
    return whole and aligned and _C.fuses_norm_of_sum(x.device.index, rows, k, n)


def _options(reader: Node) -> dict[str, Any] | None:
    """linear_skip's for the norm that `reader` takes of its first argument, if there are such."""
    if reader.target is _OPERATORS.norm_linear.default:
        given = nodes.arguments(reader)
        keys = "norm", "norm_weight", "norm_bias", "eps", "weight_offset"
        return {key: given[key] for key in keys} if given["norm"] else None
    if reader.target is not _OPERATORS.norm.default:
        return None
    call = NormArguments(**nodes.arguments(reader))
    plain = NormArguments(
        skip=None, normalized_shape=None, **{k: getattr(call, k) for k in _SHARED}
    )
    if len(call.normalized_shape or ()) != 1 or call._replace(normalized_shape=None) != plain:
        return None
    return {
        "norm": "layer" if call.centered else "rms",
        "norm_weight": call.weight,
        "norm_bias": call.bias,
        "eps": call.eps,
        "weight_offset": call.weight_offset,
        "round_before_weight": call.round_before_weight,
    }


def _fits(options: dict[str, Any], maker: Node, total: Node) -> bool:
    """Whether the norm's parameters exist in time, and are such as the epilogue reads."""
    return all(
        parameter < maker
        and nodes.is_tensor(parameter)
        and nodes.dtype(parameter) == nodes.dtype(total)
        and nodes.same_sizes(value(parameter).shape, value(total).shape[-1:])
        for parameter in nodes_in(list(options.values()))
    )


def _replace(maker: Node, total: Node, reader: Node, call: Any) -> None:
    graph, given = maker.graph, first(reader)
    reads_twice = nodes_in(reader.args).count(given) > 1
    keeps_sum = reads_twice or any(
        user is not reader for user in nodes.users_beyond(total, nodes.is_identity)
    )
    with graph.inserting_before(maker):
        fused = emit(graph, Call(_LINEAR_SKIP, call._replace(return_sum=keeps_sum)), like=maker)
        normalized = emit(graph, Call(operator.getitem, (fused, 0)))
        if keeps_sum:
            total.replace_all_uses_with(emit(graph, Call(operator.getitem, (fused, 1))))
    if reader.target is _OPERATORS.norm.default:
        for result in list(reader.users):
            result.replace_all_uses_with(normalized)
            erase_unread(result)
    else:
        layers = NormLinearArguments(**nodes.arguments(reader))
        offset = layers.weight_offset if any(layers.head_norm_weights) else 0.0
        without_norm = {"norm": None, "norm_weight": None, "norm_bias": None}
        given = first(reader)
        reader.args = tuple(layers._replace(input=normalized, weight_offset=offset, **without_norm))
        reader.kwargs = {}
        erase_unread(given)
    erase_unread(total)
