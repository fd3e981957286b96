"""Joins attention over a static KV cache with its write, and the QK-norm and RoPE before."""

import math
import operator
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Graph, Node, map_arg

from fused_norm.fusion import attention, chains, nodes, rotations
from fused_norm.fusion.match import Call
from fused_norm.fusion.nodes import first, name, value
from fused_norm.fusion.plain_norms import unsliced
from fused_norm.fusion.report import Entry, Report
from fused_norm.fusion.rewrite import emit, erase_unread, place_of, stored
from fused_norm.fusion.rotations import Heads

aten = torch.ops.aten
_OPERATOR = torch.ops.fused_norm.cached_attention.default
# The kernel's limits. Each new token reads the cache again.
_MOST_TOKENS, _WIDEST_HEAD = 4, 256


class _Write(NamedTuple):
    """`result` is `cache`, with `new` at `positions`."""

    result: Node
    cache: Node
    positions: Node
    new: Node


def rewrite(graph: Graph, report: Report) -> None:
    done = []
    for kernel in [node for node in graph.nodes if name(node) in attention.KERNELS]:
        where = place_of(kernel)
        if what := _replace(kernel):
            done.append(Entry(where, what))
    report.fused += done
    if done:
        _count_together(graph)
        _multiply_angles(graph)


def _replace(kernel: Node) -> str | None:
    given = nodes.arguments(kernel)
    query, results = given["query"], nodes.users(kernel)
    keys, values = _write_before(given["key"]), _write_before(given["value"])
    if not keys or not values or not _fits(query, keys, values):
        return None
    if (
        [result.args[1:] for result in results] != [(0,)]
        or given["dropout_p"]
        or given["is_causal"]
    ):
        return None
    scale = 1 / math.sqrt(value(query).shape[3]) if given["scale"] is None else given["scale"]
    mask = attention.kept_keys(kernel)
    if isinstance(scale, Node) or (attention.bias_of(kernel) and not _is_shared_by_heads(mask)):
        return None
    (result,) = results
    contiguous = value(result).is_contiguous()
    if not contiguous and not value(result).transpose(1, 2).is_contiguous():
        return None

    steps = _common_steps(query, keys.new)
    arguments = {"keys": keys.cache, "values": values.cache, "value": values.new, **steps}
    arguments |= {
        "positions": _positions(keys.positions),
        "mask": mask and stored(mask),
        "scale": scale,
    }
    graph = kernel.graph
    with graph.inserting_before(kernel):
        fused = _emit_write(graph, arguments)
        output, *caches = (emit(graph, Call(operator.getitem, (fused, i))) for i in range(3))
        output = emit(graph, Call(aten.permute.default, (output, rotations.SWAP)))
        if contiguous and not value(output).is_contiguous():
            output = graph.call_function(
                aten.clone.default, (output,), {"memory_format": torch.contiguous_format}
            )
            output.meta["val"] = value(result)
    result.replace_all_uses_with(output)
    for reader in list(kernel.users):
        erase_unread(reader)
    for write, cache in zip((keys, values), caches, strict=True):
        write.result.replace_all_uses_with(cache, lambda user: user > fused)
        erase_unread(write.result)
    norms, turns = steps.keys() & {"query_weight", "key_weight"}, "cos" in steps
    return f"{'QK-norm + ' if norms else ''}{'RoPE + ' if turns else ''}cache write + attention"


def _write_before(heads: Node) -> _Write | None:
    if grouped := attention.groups_of(heads):
        grouped = unsliced(grouped)
        if name(grouped) != "unsqueeze" or grouped.args[1] != 2:
            return None
        heads = first(grouped)
    node = unsliced(heads)
    if name(node) != "index_put":
        return None
    cache, indices, new, accumulate = nodes.arguments(node).values()
    if accumulate or len(indices) != 3 or indices[0] or indices[1] or not indices[2]:
        return None
    return _Write(node, cache, indices[2], new)


def _fits(query: Node, keys: _Write, values: _Write) -> bool:
    tensors = query, keys.cache, keys.new, values.cache, values.new
    if not all(
        nodes.is_float(each) and nodes.dtype(each) == nodes.dtype(query) for each in tensors
    ):
        return False
    if value(query).dim() != 4 or value(keys.cache).dim() != 4 or keys.cache is values.cache:
        return False
    batch, _, tokens, size = value(query).shape
    _, groups, length, _ = value(keys.cache).shape
    positions = value(keys.positions)
    return (
        chains.has_decode_kernels(query)
        and isinstance(size, int)
        and size % 8 == 0
        and size <= _WIDEST_HEAD
        and nodes.typical(tokens) <= _MOST_TOKENS
        and keys.positions is values.positions
        and (positions.dtype, positions.device) == (torch.int64, value(query).device)
        and nodes.same_sizes(positions.shape, [tokens])
        and all(
            nodes.same_sizes(value(write.cache).shape, [batch, groups, length, size])
            and nodes.same_sizes(value(write.new).shape, [batch, groups, tokens, size])
            and nodes.typical(value(write.cache).stride(3)) == 1
            for write in (keys, values)
        )
    )


def _is_shared_by_heads(mask: Node | None) -> bool:
    return mask is not None and (
        value(mask).dim() < 3 or nodes.same_sizes(value(mask).shape[-3:-2], [1])
    )


def _common_steps(query: Node, key: Node) -> dict[str, Any]:
    """The operator has one rotation, eps and offset for the queries and the keys."""
    both = {"query": rotations.heads_of(query), "key": rotations.heads_of(key)}
    settings = {(heads.norm.eps, heads.norm.weight_offset) for heads in both.values() if heads.norm}
    tables = both["query"].tables
    # The kernel's lanes take up to 8 columns each, which must all turn or all stay.
    ragged = tables and value(tables[0]).shape[-1] % (4 if value(query).shape[3] <= 64 else 16)
    if tables != both["key"].tables or len(settings) > 1 or ragged:
        return {"query": query, "key": key}
    steps: dict[str, Any] = {role: _source(heads) for role, heads in both.items()}
    for role, heads in both.items():
        if norm := heads.norm:
            steps |= {f"{role}_weight": norm.weight, "eps": norm.eps}
            steps["weight_offset"] = norm.weight_offset
    for role, table in zip(("cos", "sin"), tables or (), strict=False):
        steps[role] = rotations.half_of(table, for_heads=True)
    return steps


def _source(heads: Heads) -> Node | Call:
    swapped = Call(aten.permute.default, (heads.source, rotations.SWAP))
    return swapped if heads.swapped else heads.source


def _positions(node: Node) -> Node | Call:
    """For one token, arange(1) + length is the length, and needs no kernel."""
    for steps, start in nodes.operands(node, "add"):
        if name(steps) != "iota" or not nodes.is_tensor(start) or value(start).dim():
            continue
        single = steps.args[0] == 1 and steps.kwargs["start"] == 0
        if single and (value(start).dtype, value(start).device) == (
            torch.int64,
            value(node).device,
        ):
            return Call(aten.unsqueeze.default, (start, 0))
    return node


def _emit_write(graph: Graph, arguments: dict[str, Any]) -> Node:
    """The operator as AOT autograd would spell it. Inductor lets it write in place where it can."""
    defaults = {formal.name: formal.default_value for formal in _OPERATOR._schema.arguments}
    given = {key: emit(graph, argument) for key, argument in (defaults | arguments).items()}
    node = graph.call_function(auto_functionalized, (_OPERATOR,), given)
    with torch.no_grad(), enable_python_dispatcher():
        node.meta["val"] = auto_functionalized(_OPERATOR, **map_arg(given, value))
    return node


def _multiply_angles(graph: Graph) -> None:
    """RoPE's angles are a GEMM with K = 1. As a product, Inductor merges it with its neighbours."""
    for node in graph.find_nodes(op="call_function", target=aten.bmm.default):
        if nodes.dtype(node) == torch.float32 and nodes.same_sizes(
            value(first(node)).shape[2:], [1]
        ):
            with graph.inserting_before(node):
                product = emit(graph, Call(aten.mul.Tensor, node.args))
            if value(product).is_contiguous():
                node.replace_all_uses_with(product)
            erase_unread(node if not node.users else product)


def _count_together(graph: Graph) -> None:
    """Each layer's cache counts its own tokens, for which Inductor would launch a kernel each."""
    counters = defaultdict(list)
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        counter, total = write.args[:2]
        for old, step in nodes.operands(total, "add"):
            if old is counter and isinstance(step, int) and len(total.users) == 1:
                counters[step, value(old).dtype, value(old).device].append(total)
    for (step, dtype, _), totals in counters.items():
        if dtype != torch.int64 or len(totals) < 2:
            continue
        writes = [next(iter(total.users)) for total in totals]
        with graph.inserting_before(min(writes)):
            fused = emit(graph, Call(aten._foreach_add.Scalar, ([*map(first, writes)], step)))
            for index, total in enumerate(totals):
                total.replace_all_uses_with(emit(graph, Call(operator.getitem, (fused, index))))
                graph.erase_node(total)
