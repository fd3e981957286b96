"""Joins a language model's head to the gather, cross-entropy, argmax or top-k that reads it.

It reads AOT autograd's graphs, in which cross_entropy is a log_softmax and a gather.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from fused_norm import _C
from fused_norm._operators import LogProbArguments, TopKArguments
from fused_norm.fusion import linear_patterns, nodes, ordering, softmax_patterns
from fused_norm.fusion.match import Call
from fused_norm.fusion.nodes import dtype, first, name, value
from fused_norm.fusion.report import Entry, Report
from fused_norm.fusion.rewrite import emit, erase_unread, place_of

aten, operators = torch.ops.aten, torch.ops.fused_norm
# Storing the logits of a smaller head costs less than the operator's call.
LEAST_VOCABULARY, LEAST_MULTIPLICATIONS = 8192, 1 << 23
# To check its targets, linear_log_prob waits for the GPU, which then idles for one launch.
LEAST_LOGITS_FOR_A_WAIT = 1 << 25
_NO_INDEX = -(1 << 62)  # an ignore_index that no target has


@dataclass
class Head:
    """What lies between a GEMM and the reader of its logits."""

    gemm: Node
    log_softmax: bool = False
    narrows: bool = False  # whether the log-probabilities are rounded to half precision
    options: dict[str, float] = field(default_factory=dict)  # scale and softcap
    row_steps: list[Node] = field(default_factory=list)  # that choose or regroup rows, in order


def rewrite(graph: Graph, report: Report) -> None:
    for node in list(graph.nodes):
        replace = _READERS.get(name(node) or "")
        if replace is None or node._erased or not nodes.is_float(node.args[0]):
            continue
        along_rows = nodes.arguments(node)["dim"] in (-1, value(first(node)).dim() - 1)
        if along_rows and (head := _head(first(node))):
            where = place_of(head.gemm)
            what = f"linear + {'log_softmax + ' * head.log_softmax}{name(node)}"
            if reason := _objection(head, node) or replace(head, node):
                report.left.append(Entry(where, f"{what}: {reason}"))
            else:
                report.fused.append(Entry(where, what))


def pays(gemm: Node, reader: Node) -> bool:
    """On CUDA, only in the GEMM's epilogue: a workspace would hold the logits in float32."""
    head = value(nodes.arguments(gemm)["mat2"])
    tokens, vocabulary, hidden = map(nodes.typical, (*value(gemm).shape, head.shape[0]))
    if vocabulary < LEAST_VOCABULARY or tokens * vocabulary * hidden < LEAST_MULTIPLICATIONS:
        return False
    if not head.is_cuda or not torch.cuda.is_available():
        return bool(head.is_cpu)
    if name(reader) == "gather" and tokens * vocabulary < LEAST_LOGITS_FOR_A_WAIT:
        return False
    aligned = linear_patterns.is_addressable(nodes.arguments(gemm)["mat2"])
    return aligned and head.dtype in nodes.HALVES and _C.fuses_heads(head.device.index)


def _head(node: Node) -> Head | None:
    """Walks back from what the reader takes. Only steps in float32 may change the logits."""
    head, factors = Head(node), [1.0]  # before a tanh, if there is one, and after it
    while not linear_patterns.operands(node):
        untouched = factors == [1.0] and not head.log_softmax
        exact = dtype(node) == torch.float32
        if _moves_rows(node):
            head.row_steps.insert(0, node)
            node = first(node)
        elif nodes.is_cast(node) and dtype(node) != torch.float64 and (exact or untouched):
            head.narrows |= not exact and dtype(node) != dtype(first(node))
            node = first(node)
        elif untouched and exact and (core := softmax_patterns.core(node)) and core[1]:
            head.log_softmax, node = True, core[0]
        elif exact and (scaled := softmax_patterns.scaling(node)):
            node, factors[0] = scaled[0], factors[0] * scaled[1]
        elif exact and name(node) == "tanh" and len(factors) == 1:
            node, factors = first(node), [1.0, *factors]
        else:
            return None
        if not nodes.is_float(node):
            return None
    scale = factors[0] * factors[1] if len(factors) == 2 else factors[0]
    usual = 1e-6 < abs(scale) < 1e6 and 1e-6 < factors[-1] < 1e6
    if not usual or dtype(node) == torch.float64 or (head.narrows and not head.log_softmax):
        return None
    head.gemm = node
    head.options = {"scale": scale} | ({"softcap": factors[1]} if len(factors) == 2 else {})
    return head


def _moves_rows(node: Node) -> bool:
    if name(node) in ("slice", "select"):
        rank = value(first(node)).dim()
        return bool(nodes.arguments(node)["dim"] % rank != rank - 1)
    return name(node) == "clone" or linear_patterns.keeps_rows(node)


def _between(gemm: Node, reader: Node) -> set[Node]:
    """The GEMM, and all that is computed from its result on the way to the reader."""
    leading, pending = set(), [first(reader)]
    while pending:
        if (node := pending.pop()) not in leading and node >= gemm and nodes.is_tensor(node):
            leading.add(node)
            pending += node.all_input_nodes
    region = {gemm}
    for node in sorted(leading):
        if region.intersection(node.all_input_nodes):
            region.add(node)
    return region


def _objection(head: Head, reader: Node) -> str | None:
    region = _between(head.gemm, reader)
    if any(name(user) != "sym_size" for n in region for user in n.users.keys() - region - {reader}):
        return "the logits are used elsewhere"
    if ordering.may_read_late(head.gemm.all_input_nodes):
        return "the graph overwrites an operand"
    return None if pays(head.gemm, reader) else "Inductor is as fast"


def _gather(head: Head, node: Node) -> str | None:
    index = nodes.arguments(node)["index"]
    if not head.log_softmax:
        return "it picks logits, and not log-probabilities"
    if not nodes.same_sizes(value(index).shape, [*value(first(node)).shape[:-1], 1]):
        return "it does not pick one entry of each row"
    target, ignore_index = _ignoring(node, index) or (
        Call(aten.squeeze.dim, (index, -1)),
        _NO_INDEX,
    )
    call = partial(LogProbArguments, target=target, ignore_index=ignore_index)
    fused = _call(head, node, operators.linear_log_prob.default, call)
    _replace(node, Call(aten.unsqueeze.default, (Call(operator.getitem, (fused, 0)), -1)))
    return None


def _ignoring(gather: Node, index: Node) -> tuple[Node, int] | None:
    """The target and ignore_index, if it is nll_loss's gather, whose ignored entries are unread."""

    def test(where: Node) -> tuple[Any, ...]:
        compares = name(where) == "where" and name(first(where)) == "ne"
        return first(where).args if compares and isinstance(first(where).args[1], int) else ()

    node = gather
    for kind in ("squeeze", "neg", "where"):
        before, node = node, next(iter(node.users), node)
        if len(before.users) != 1 or name(node) != kind:
            return None
    if name(index) != "unsqueeze" or not (given := test(safe := first(index))):
        return None
    rows = value(gather).shape[:-1]
    aligned = all(nodes.same_sizes(value(each).shape, rows) for each in (given[0], before, node))
    fits = safe.args[1] is given[0] and test(node) == given and node.args[1:].count(before) == 1
    return (given[0], given[1]) if aligned and fits and node.args[1] is before else None


def _argmax(head: Head, node: Node) -> str | None:
    if head.log_softmax or head.options != {"scale": 1.0}:
        return "rounding could tie its logits"
    fused = _call(head, node, operators.linear_top_k.default, partial(TopKArguments, k=1))
    indices = Call(operator.getitem, (fused, 1))
    keeps = nodes.arguments(node)["keepdim"]
    _replace(node, indices if keeps else Call(aten.squeeze.dim, (indices, -1)))
    return None


def _topk(head: Head, node: Node) -> str | None:
    given = nodes.arguments(node)
    if not given["largest"] or not isinstance(given["k"], int) or given["k"] < 1:
        return "it does not take a fixed number of the largest"
    if dtype(head.gemm) != torch.float32 or head.narrows:
        return "half-precision logits tie, and PyTorch would order those otherwise"
    call = partial(TopKArguments, k=given["k"], partial=not head.log_softmax)
    fused = _call(head, node, operators.linear_top_k.default, call)
    for output in list(node.users):
        _replace(output, Call(operator.getitem, (fused, output.args[1])))
    return None


_READERS: dict[str, Callable[[Head, Node], str | None]] = {
    "gather": _gather,
    "argmax": _argmax,
    "topk": _topk,
}


def _call(head: Head, reader: Node, target: Any, arguments: Callable[..., Any]) -> Node:
    """Puts the operator before the reader, on just the rows of the input that it reads."""
    graph, operands = reader.graph, linear_patterns.operands(head.gemm)
    assert operands is not None
    rows, weight, bias = operands
    for node in sorted(_between(head.gemm, reader)):
        with graph.inserting_before(node):
            if node in head.row_steps and name(node) in ("slice", "select"):
                rows = emit(graph, Call(node.target, (rows, *node.args[1:])))  # type: ignore[arg-type]
            elif node in head.row_steps and name(node) in ("view", "reshape", "_unsafe_view"):
                leading: Any = node.args[1]
                rows = emit(
                    graph, Call(aten.reshape.default, (rows, [*leading[:-1], _size(weight, 1)]))
                )
            for query in [user for user in node.users if name(user) == "sym_size"]:
                last = query.args[1] in (-1, value(node).dim() - 1)
                query.args = (weight, 0) if last else (rows, query.args[1])
    rounds = dtype(head.gemm) in nodes.HALVES
    call = arguments(rows, weight, bias=bias, round_logits=rounds, **head.options)
    with graph.inserting_before(reader):
        fused: Node = emit(graph, Call(target, tuple(call)), like=head.gemm)
    return fused


def _size(node: Node, dim: int) -> Any:
    size = value(node).shape[dim]
    return size if isinstance(size, int) else Call(aten.sym_size.int, (node, dim))


def _replace(old: Node, new: Call) -> None:
    with old.graph.inserting_before(old):
        node = emit(old.graph, new)
        if dtype(node) != dtype(old):
            node = emit(
                old.graph, Call(torch.ops.prims.convert_element_type.default, (node, dtype(old)))
            )
    old.replace_all_uses_with(node)
    erase_unread(old)
