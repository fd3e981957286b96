"""Replaces matches by fused_norm's operators, wherever the program cannot tell."""

import operator
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor import inductor_prims
from torch._prims_common import make_contiguous_strides_for
from torch.fx import Graph, Node

from fused_norm import _dispatch
from fused_norm.fusion import nodes, norm_cores, norm_patterns, softmax_patterns
from fused_norm.fusion.match import Call, Match, nodes_in
from fused_norm.fusion.nodes import value
from fused_norm.fusion.report import Entry, Report

aten = torch.ops.aten
# Says why a match that is safe should still be left, or returns None.
Objection = Callable[[Match, set[Node]], str | None]


class Refused(Exception):
    """Its text is the reason."""


def rewrite(graph: Graph, report: Report, objection: Objection | None = None) -> None:
    explained: set[Node] = set()
    for node in list(graph.nodes):
        if node._erased or not nodes.is_float(node):
            continue
        where = place_of(node)
        refusals: dict[str, str] = {}
        for match in chain(norm_patterns.matches(node), softmax_patterns.matches(node)):
            try:
                site = _Site(match)
                explained |= site.region
                if reason := site.danger() or (objection and objection(match, site.region)):
                    raise Refused(reason)
                site.replace()
            except Refused as refusal:
                refusals[match.description] = str(refusal)
            else:
                report.fused.append(Entry(where, match.description))
                refusals.pop(match.description, None)
                break
        report.left += [Entry(where, f"{what}: {why}") for what, why in refusals.items()][:1]
    for node in graph.nodes:
        if node not in explained and norm_cores.resembles(node):
            report.left.append(
                Entry(place_of(node), "not LayerNorm or RMSNorm over last dimensions")
            )
    graph.lint()


def call_directly(graph: Graph) -> None:
    """For graphs that run eagerly: the norms' function is 2 µs quicker than their operator."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.fused_norm.norm.default):
        call = _dispatch.NormArguments(*node.args)
        if call.return_stats or call.code_dtype:  # no pattern's, but the user's own call
            continue
        with graph.inserting_before(node):
            direct = graph.call_function(_dispatch.norm, (None, None, None, False, *call))
        for output in list(node.users):
            if call.return_sum:
                output.replace_input_with(node, direct)
            else:
                output.replace_all_uses_with(direct)
                graph.erase_node(output)
        graph.erase_node(node)


def place_of(node: Node) -> str:
    modules = list(node.meta.get("nn_module_stack", {}).values())
    path = modules[-1][0] if modules else ""
    # Dynamo's paths are expressions, such as L['self']._modules['layers'].0
    path = re.sub(r"(?:__dict__\['_modules'\]|_modules)\['([^']*)'\]", r"\1", path)
    path = re.sub(r"^[LG](\[[^]]*\])+\.", "", path)
    return path or node.name


class _Site:
    """A match in its graph. `region` is all that lies between its inputs and its outputs."""

    def __init__(self, match: Match) -> None:
        self.match = match
        self.inputs = set(match.inputs())
        self.region: set[Node] = set()
        pending = [match.result] + ([match.sum] if match.sum else [])
        while pending:
            node = pending.pop()
            constant = nodes.number(node) is not None
            tensors = isinstance(node.meta.get("val"), (torch.Tensor, tuple, list))
            if node not in self.region and node not in self.inputs and tensors and not constant:
                self.region.add(node)
                # type_as reads only the dtype of its second argument.
                pending += node.all_input_nodes[: 1 if nodes.name(node) == "type_as" else None]
        # The sum under its other names, which stay if anything else reads them.
        self.sums = [n for n in sorted(self.region) if self._stands_for_sum(n)]
        self.sum_readers = [user for n in self.sums for user in self._outside_readers(n)]
        self.position = min([match.result, *self.sum_readers])

    def danger(self) -> str | None:
        """Why the program would differ, or compute something twice."""
        match = self.match
        if match.flaw:
            return match.flaw
        data = set(nodes_in([match.arguments.get(key) for key in ("input", "skip", "a")]))
        computed = set(data)
        for node in sorted(self.region):
            if computed.intersection(node.all_input_nodes):
                computed.add(node)
        for node in computed - data - {match.result, *self.sums}:
            if nodes.uncast(node) not in map(nodes.uncast, data) and self._outside_readers(node):
                return "an intermediate is used elsewhere"
        if any(node >= self.position and node.op != "get_attr" for node in self.inputs):
            return "the sum is read before the norm's other operands exist"
        return "an operand may change in place on the way" if self._may_change() else None

    def _may_change(self) -> bool:
        start = min(self.region)
        memory = set().union(*map(nodes.bases, self.region | self.inputs))
        for node in _between(start, max(self.region)):
            if node not in self.region and (nodes.is_opaque(node) or nodes.may_write(node, memory)):
                return True
        # A step that is also an operand lies before the region, and is computed again in it.
        earliest = min(start, *(user for operand in self.inputs for user in operand.users))
        leading = set(self.inputs)
        for node in reversed([*_between(earliest, start)]):
            if node in leading:
                leading.update(node.all_input_nodes)
        for operand in self.inputs:
            read, memory = min([start, *(leading & operand.users.keys())]), nodes.bases(operand)
            if any(nodes.may_write(node, memory) for node in _between(read, start)):
                return True
        return False

    def replace(self) -> None:
        match, graph = self.match, self.match.result.graph
        outputs = [match.result, *self.sums[:1]] if self.sum_readers else [match.result]
        arguments = match.arguments | ({"return_sum": True} if self.sum_readers else {})
        arguments, restore = _in_memory_order(arguments, outputs)
        call = Call(match.target, _positional(match.target, arguments))
        try:
            dtypes = [output.dtype for output in _evaluate(call)]
        except RuntimeError as error:
            raise Refused(str(error).split("\n")[0]) from error
        if dtypes != [*map(nodes.dtype, outputs)]:
            raise Refused("its results would have other dtypes")

        for node in self.region:
            for unread in node.users.keys() - nodes.users(node):
                graph.erase_node(unread)
        for node in self.inputs:
            if node >= self.position:
                self.position.prepend(node)
        with graph.inserting_before(self.position):
            fused = emit(graph, call, like=match.result)
            new = [
                emit(graph, restore(Call(operator.getitem, (fused, i))))
                for i in range(len(outputs))
            ]
        for alias in reversed(self.sums[1:] if self.sum_readers else []):
            new[-1].append(alias)
        for old, replacement in zip(outputs, new, strict=True):
            old.replace_all_uses_with(replacement)
        for node in sorted(self.region, reverse=True):
            if not node.users:
                graph.erase_node(node)

    def _stands_for_sum(self, node: Node) -> bool:
        while node is not self.match.sum and nodes.is_cast(node):
            node = nodes.first(node)
        return node is self.match.sum

    def _outside_readers(self, node: Node) -> list[Node]:
        return [user for user in nodes.users(node) if user not in self.region]


def _between(node: Node, end: Node) -> Iterator[Node]:
    while node is not end:
        yield node
        node = node.next


def _in_memory_order(
    arguments: dict[str, Any], outputs: list[Node]
) -> tuple[dict[str, Any], Callable[[Call], Call]]:
    """The operators give contiguous results, and later views may rely on the graph's own layout.

    Returns arguments that are permuted to make the two the same, and what permutes a result back.
    """
    order, *others = {nodes.memory_order(value(node)) for node in outputs}
    rank = len(order)
    if not others and order == tuple(range(rank)):
        return arguments, lambda result: result
    kept = len(arguments.get("normalized_shape", [None]))
    if others or "input" not in arguments or order[-kept:] != tuple(range(rank - kept, rank)):
        raise Refused("its results are not laid out row by row")

    def permuted(argument: Any) -> Any:
        if not isinstance(argument, (Node, Call)) or (dims := _evaluate(argument).dim()) <= kept:
            return argument
        for _ in range(rank - dims):
            argument = Call(aten.unsqueeze.default, (argument, 0))
        return Call(aten.permute.default, (argument, list(order)))

    inverse = [order.index(dim) for dim in range(rank)]
    return (
        {key: permuted(argument) for key, argument in arguments.items()},
        lambda result: Call(aten.permute.default, (result, inverse)),
    )


def _positional(target: Any, arguments: dict[str, Any]) -> tuple[Any, ...]:
    schema = target._schema.arguments
    count = 1 + max(i for i, formal in enumerate(schema) if formal.name in arguments)
    return tuple(arguments.get(formal.name, formal.default_value) for formal in schema[:count])


def _evaluate(argument: Any) -> Any:
    """Its fake value."""
    if isinstance(argument, Call):
        with torch.no_grad(), enable_python_dispatcher():
            return argument.target(*map(_evaluate, argument.args))
    if isinstance(argument, list):
        return [_evaluate(item) for item in argument]
    return argument.meta["val"] if isinstance(argument, Node) else argument


def emit(graph: Graph, argument: Any, like: Node | None = None) -> Any:
    """Adds its calls to the graph. The last comes from the same source line as `like`."""
    if isinstance(argument, list):
        return [emit(graph, item) for item in argument]
    if not isinstance(argument, Call):
        return argument
    args = tuple(emit(graph, item) for item in argument.args)
    node = graph.call_function(argument.target, args)
    node.meta["val"] = _evaluate(Call(argument.target, args))
    for key in ("nn_module_stack", "stack_trace", "custom"):
        if like is not None and key in like.meta:
            node.meta[key] = like.meta[key]
    return node


def stored(node: Node) -> Node:
    """A contiguous copy for all that ask. Inductor would compute it anew for each of our calls."""
    strides = list(make_contiguous_strides_for(value(node).shape))
    if node.op == "placeholder" or not all(isinstance(stride, int) for stride in strides):
        return node
    for user in node.users:
        if user.target is inductor_prims.force_stride_order and user.args[1] == strides:
            return user
    with node.graph.inserting_before(node.next):
        copy: Node = emit(node.graph, Call(inductor_prims.force_stride_order, (node, strides)))
    return copy


def erase_unread(start: Node) -> None:
    """Erases it, if nothing reads it, and likewise all that it was computed from."""
    unread = [start]
    for node in unread:
        if not node._erased and not node.users and node.op == "call_function":
            unread += node.all_input_nodes
            node.graph.erase_node(node)
