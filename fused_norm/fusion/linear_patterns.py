"""Moves activations, gates and residual adds into the GEMMs before them.

It reads AOT autograd's graphs, which write to nothing before their end.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Graph, Node

from fused_norm._extension import _C
from fused_norm._operators import NormLinearArguments
from fused_norm.fusion import activations, chains, nodes, ordering
from fused_norm.fusion.match import Call, nodes_in
from fused_norm.fusion.nodes import first, name, value
from fused_norm.fusion.report import Entry, Report
from fused_norm.fusion.rewrite import emit, erase_unread, place_of

aten = torch.ops.aten
_NORM_LINEAR = torch.ops.fused_norm.norm_linear.default
_LINEAR_SKIP = torch.ops.fused_norm.linear_skip.default


class Layer(NamedTuple):
    """A half-precision `result = input @ weight.T + bias`, with the leading sizes of its use."""

    input: Node
    weight: Node
    bias: Node | None
    result: Node


def rewrite(graph: Graph, report: Report) -> None:
    """Takes what follows a linear layer: an activation, a gate or an add. Or the layer alone."""
    for node in list(graph.nodes):
        if not node._erased and (layer := layer_of(node)):
            where = place_of(node)
            if what := _activate(layer) or _add_skip(layer) or _multiply_on_cpu(node, layer):
                report.fused.append(Entry(where, what))


def decodes(layers: Sequence[Layer]) -> bool:
    return all(chains.decodes(layer.input, layer.weight) for layer in layers)


def is_addressable(weight: Node) -> bool:
    """Whether our GEMM reads it as it lies: along either dimension, in aligned vectors."""
    near, far = sorted(map(nodes.typical, value(weight).stride()))
    return near == 1 and far % 8 == 0


def pays(
    layers: Sequence[Layer], *, activates: bool = False, adds: bool = False, turns: bool = False
) -> bool:
    """Whether our kernel beats Inductor's way. Two layers with an activation are gated."""
    if decodes(layers):
        return True
    x = value(layers[0].input)
    if not x.is_cuda or not torch.cuda.is_available():
        return False
    if not all(is_addressable(layer.weight) for layer in layers):
        return False
    k = nodes.typical(x.shape[-1])
    widths = [nodes.typical(value(layer.weight).shape[0]) for layer in layers]
    rows = nodes.typical(x.numel()) // max(k, 1)
    gated = activates and len(layers) == 2
    return _C.fuses_linear(x.device.index, rows, k, widths, gated, activates, adds, turns)


def operands(node: Node) -> tuple[Node, Node, Node | None] | None:
    """The input, weight and bias, if it is a linear layer's GEMM."""
    if name(node) not in ("mm", "addmm") or not nodes.is_float(node) or node.kwargs:
        return None
    given = nodes.arguments(node)
    bias, x = (given["self"], given["mat1"]) if name(node) == "addmm" else (None, given["self"])
    b = given["mat2"]
    transposes = name(b) == "t" or (name(b) == "permute" and [*b.args[1]] == [1, 0])
    if not transposes or nodes.dtype(node) != nodes.dtype(x):
        return None
    if bias is not None and not nodes.same_sizes(value(bias).shape, value(node).shape[1:]):
        return None
    return x, first(b), bias


def layer_of(node: Node) -> Layer | None:
    _respell_conv1d(node)
    if not (found := operands(node)) or nodes.dtype(node) not in nodes.HALVES:
        return None
    x, weight, bias = found
    while len(node.users) == 1 and keeps_rows(user := next(iter(node.users))):
        node = user
    while not nodes.same_sizes(value(x).shape[:-1], value(node).shape[:-1]):
        if not keeps_rows(x):
            return None
        x = first(x)
    return Layer(nodes.source(x), weight, bias, node)


def _respell_conv1d(gemm: Node) -> None:
    """Spells x @ w, where w is an input of the graph, as a linear layer whose weight is w.T."""
    if name(gemm) not in ("mm", "addmm") or nodes.dtype(gemm) not in nodes.HALVES:
        return
    matrix = gemm.args[-1]
    if isinstance(matrix, Node) and matrix.op == "placeholder" and nodes.is_float(matrix):
        with gemm.graph.inserting_before(gemm):
            gemm.update_arg(len(gemm.args) - 1, emit(gemm.graph, _transposed(_transposed(matrix))))


def _transposed(matrix: Node | Call) -> Call:
    return Call(aten.permute.default, (matrix, [1, 0]))


def keeps_rows(node: Node) -> bool:
    """Whether it has its argument's rows in their order, perhaps under other leading sizes."""
    if name(node) not in ("view", "reshape", "_unsafe_view") and not nodes.is_identity(node):
        return False
    own, given = value(node), value(first(node))
    return own.dtype == given.dtype and nodes.same_sizes(own.shape[-1:], given.shape[-1:])


def _origin(node: Node) -> Node:
    return _origin(first(node)) if keeps_rows(node) else node


def _sole_step(node: Node, kind: str) -> tuple[Node, Node] | None:
    """The one reader of `node` and its other operand, if all three are alike."""
    step = nodes.following(node)
    for own, other in nodes.tensors(step, kind):
        alike = nodes.same_shape(other, node) and nodes.dtype(other) == nodes.dtype(node)
        if step and own is node and other is not node and alike:
            return step, other
    return None


def _activate(layer: Layer) -> str | None:
    halves = _halves(layer)
    for gate in halves or [layer]:
        if not (found := activations.after(gate.result)):
            continue
        activation, result = found
        layers = [gate]
        if product := _sole_step(result, "mul"):
            result, factor = product
            others: Sequence[Layer | None] = halves or [layer_of(_origin(factor))]
            layers += [up for up in others if up and up.result is factor and up.input is gate.input]
            if len(layers) == 1 or len(factor.users) > 1:
                return None  # Inductor does the activation and the product in one pass
        elif halves:
            return None
        gated = len(layers) == 2
        given: Any = gate.input, [each.weight for each in layers], [each.bias for each in layers]
        arguments = NormLinearArguments(*given, [], [], [], activation=activation, gated=gated)
        if pays(layers, activates=True) and _replace(result, Call(_NORM_LINEAR, arguments)):
            return f"{'gated ' if gated else ''}linear + {activation}"
    return None


def _halves(layer: Layer) -> list[Layer]:
    """A layer for each half of the columns, if the result is only cut in two, as for a gate."""
    readers, width = nodes.users(layer.result), value(layer.result).shape[-1]
    if [*map(name, readers)] not in (["split"], ["split_with_sizes"]) or not isinstance(width, int):
        return []
    (split,) = readers
    parts = sorted(split.users, key=lambda part: cast(int, part.args[1]))
    shape = [*value(layer.result).shape[:-1], width // 2]
    fit = [part.args[1] for part in parts if nodes.same_sizes(value(part).shape, shape)]
    if len(parts) != 2 or fit != [0, 1] or width % 2:
        return []

    def rows_of(parameter: Node | None, half: int) -> Any:
        bounds = half * width // 2, (half + 1) * width // 2
        return parameter and emit(split.graph, Call(aten.slice.Tensor, (parameter, 0, *bounds)))

    with split.graph.inserting_before(split):
        return [
            Layer(layer.input, rows_of(layer.weight, half), rows_of(layer.bias, half), part)
            for half, part in enumerate(parts)
        ]


def _add_skip(layer: Layer) -> str | None:
    if not (found := _sole_step(layer.result, "add")) or not pays([layer], adds=True):
        return None
    total, skip = found
    # Inductor would have computed any other skip on the way, and never stored it.
    origin = _origin(skip)
    readers = list(nodes.users_beyond(origin, keeps_rows))
    stored = name(origin) in (None, "getitem", "embedding") or len(readers) > 1 or decodes([layer])
    call = Call(_LINEAR_SKIP, (layer.input, layer.weight, skip, layer.bias))
    return (
        "linear + add" if stored and value(skip).is_contiguous() and _replace(total, call) else None
    )


def _multiply_on_cpu(gemm: Node, layer: Layer) -> str | None:
    """The CPU has no epilogues, but some have no fast half-precision GEMM in ATen."""
    work = nodes.typical(value(gemm).numel()) * nodes.typical(value(layer.weight).shape[1])
    if not value(gemm).is_cpu or not _C.outruns_aten_in_halves(work):
        return None
    call = NormLinearArguments(layer.input, [layer.weight], [layer.bias], [], [], [])
    return "linear" if _replace(layer.result, Call(_NORM_LINEAR, call)) else None


def _replace(result: Node, call: Call) -> bool:
    """Puts the call in the place of `result`, which comes after all its operands."""
    if not value(result).is_contiguous() or ordering.may_read_late(nodes_in(call)):
        return False
    graph = result.graph
    with graph.inserting_before(result):
        fused = emit(graph, call, like=result)
        result.replace_all_uses_with(emit(graph, Call(operator.getitem, (fused, 0))))
    erase_unread(result)
    return True
