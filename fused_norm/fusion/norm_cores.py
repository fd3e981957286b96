"""Recognises the normalisation itself, as PyTorch's operator or spelled out."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fused_norm.fusion import nodes
from fused_norm.fusion.nodes import first, name, tensors, uncast, value, with_number


class Core(NamedTuple):
    input: Node
    rank: int  # of the normalised shape
    centered: bool
    eps: float | Node | None
    weight: Node | None = None
    bias: Node | None = None
    shape: list[Any] | None = None  # the normalised one, where the graph states it


def find(node: Node) -> Core | None:
    """The norm whose result `node` is."""
    if name(node) == "getitem" and node.args[1] == 0:
        if name(first(node)) in ("native_layer_norm", "_fused_rms_norm"):
            return _builtin(first(node))
    elif name(node) in ("layer_norm", "rms_norm"):
        return _builtin(node)
    return next(_spelled(node), None)


def resembles(node: Node) -> bool:
    """Whether it is a norm's operator, or the root of a statistic."""
    if name(node) in ("layer_norm", "native_layer_norm", "rms_norm", "_fused_rms_norm"):
        return True
    if name(node) not in ("rsqrt", "sqrt") or not nodes.is_float(first(node)):
        return False
    statistic = _without_eps(first(node))[0]
    return name(first(statistic) if name(statistic) == "getitem" else statistic) in _STATISTICS


def flaw(core: Core, result: Node) -> str | None:
    """Why the operator, which takes its statistics in float32, cannot stand for it."""
    if isinstance(core.eps, Node):
        return "its eps is a tensor, or changes between calls"
    if core.shape is not None:
        return None
    dtypes = set()
    pending = list(result.all_input_nodes)
    while pending:
        node = pending.pop()
        if node is core.weight or nodes.equal(node, core.input):
            continue
        if nodes.is_float(node):
            dtypes.add(nodes.dtype(node))
        if nodes.is_float(node) or name(node) == "var_mean":
            pending += node.all_input_nodes[: 1 if nodes.is_cast(node) else None]
    if core.centered and dtypes & {*nodes.HALVES}:
        return "it subtracts its mean in half precision, which rounds the deviations away"
    if torch.float16 in dtypes:
        return "its statistics are float16, which overflows where float32 does not"
    return None


_STATISTICS = ("mean", "sum", "var", "var_mean")


def _builtin(node: Node) -> Core:
    given = nodes.arguments(node)
    shape = list(given["normalized_shape"])
    centered = "bias" in given
    return Core(
        first(node), len(shape), centered, given["eps"], given["weight"], given.get("bias"), shape
    )


def _spelled(node: Node) -> Iterator[Core]:
    for numerator, radicand in _quotients(node):
        variance, eps = _without_eps(radicand)
        for x, weight in [(numerator, None), *tensors(nodes.source(numerator), "mul")]:
            uncentered, rank = _uncentered(x) or (None, None)
            squared = _mean_of(variance)
            if squared and _is_square(squared[0], x):
                centered = uncentered is not None and rank == squared[1]
                yield Core(
                    uncentered if uncentered and centered else x, squared[1], centered, eps, weight
                )
            elif uncentered and rank and _is_variance(variance, uncentered, rank):
                yield Core(uncentered, rank, True, eps, weight)


def _quotients(node: Node) -> Iterator[tuple[Node, Node]]:
    """(x, y) for each way in which it is x / sqrt(y)."""
    for x, divisor in tensors(node, "div"):
        if radicand := _base(divisor, 0.5):
            yield x, radicand
    for x, factor in tensors(node, "mul"):
        if radicand := _base(factor, -0.5):
            yield x, radicand


def _base(node: Node, exponent: float) -> Node | None:
    """The y of which it is that power, 1/2 or -1/2."""
    node = uncast(node)
    if name(node) == ("sqrt" if exponent > 0 else "rsqrt"):
        return first(node)
    if name(node) == "pow" and nodes.number(node.args[1]) == exponent:
        return first(node)
    if name(node) == "reciprocal":
        return _base(first(node), -exponent)
    scaled = with_number(node, "mul")  # 1 / y is traced as reciprocal(y) * 1
    return _base(scaled[0], exponent) if scaled and scaled[1] == 1 else None


def _without_eps(node: Node) -> tuple[Node, float | Node]:
    for statistic, eps in nodes.operands(uncast(node), "add"):
        if not nodes.is_float(statistic):
            continue
        if (constant := nodes.number(eps)) is not None:
            return uncast(statistic), constant
        if not nodes.is_float(eps):  # a tensor without dimensions, or a symbolic float
            return uncast(statistic), eps
    return uncast(node), 0.0


def _mean_of(node: Node) -> tuple[Node, int] | None:
    """What it is the mean of, and over how many last dimensions."""
    node = uncast(node)
    reduction, count = node, None
    if name(node) == "getitem" and node.args[1] == 1 and name(first(node)) == "var_mean":
        reduction = first(node)
    elif quotient := with_number(node, "div"):
        reduction, count = uncast(quotient[0]), quotient[1]
    elif (product := with_number(node, "mul")) and product[1] > 0:
        reduction, count = uncast(product[0]), 1 / product[1]
    if name(reduction) not in (("mean", "var_mean") if count is None else ("sum",)):
        return None
    if not nodes.is_float(first(reduction)) or not (rank := nodes.reduced_rank(reduction)):
        return None
    if count is not None:
        width = math.prod(value(first(reduction)).shape[-rank:])
        if not isinstance(width, int) or not math.isclose(width, count, rel_tol=1e-12):
            return None
    return first(reduction), rank


def _uncentered(node: Node) -> tuple[Node, int] | None:
    """The x and the rank, if it is x - mean(x)."""
    for x, mean in tensors(nodes.unwidened(node), "sub"):
        if (found := _mean_of(mean)) and nodes.equal(found[0], x):
            return x, found[1]
    return None


def _is_square(node: Node, x: Node) -> bool:
    node = uncast(node)
    if name(node) == "square" or (name(node) == "pow" and nodes.number(node.args[1]) == 2):
        return nodes.equal(node.args[0], x)
    return any(nodes.equal(a, x) and nodes.equal(b, x) for a, b in tensors(node, "mul"))


def _is_variance(node: Node, x: Node, rank: int) -> bool:
    if name(node) == "getitem" and node.args[1] == 0 and name(first(node)) == "var_mean":
        node = first(node)
    elif name(node) != "var":
        return False
    given = nodes.arguments(node)
    population = given.get("correction") == 0 or given.get("unbiased") is False
    return population and nodes.equal(first(node), x) and nodes.reduced_rank(node) == rank
