"""Recognises a softmax, with the mask, bias, scale and product before it."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from fused_norm.fusion import nodes
from fused_norm.fusion.match import Call, Match
from fused_norm.fusion.nodes import dtype, first, name, tensors, unwidened, value, with_number

aten = torch.ops.aten
# Up to this K, the product costs less than the logits' trips through memory.
MAX_DEPTH = 256


def matches(node: Node) -> Iterator[Match]:
    """The ways to fuse the softmax that ends in `node`, the largest first."""
    if (core := _core(node)) is None:
        return
    logits, log = core
    result = node
    while (user := nodes.following(result)) and nodes.is_cast(user):
        if dtype(user) != dtype(result) and dtype(result) in nodes.HALVES:
            break
        result = user

    logits, options = _steps(unwidened(logits))
    parts = [key for key in ("scale", "bias", "mask") if key in options]
    description = " + ".join([*parts, "log_softmax" if log else "softmax"])
    options |= {"log": log, "empty_is_nan": True}
    if (factors := _factors(logits, options)) and _pays(logits, factors):
        given = options | factors | {"out_dtype": dtype(result)}
        yield Match(
            f"matmul + {description}", torch.ops.fused_norm.gemm_softmax.default, given, result
        )
    if parts:
        given = options | {"input": logits, "dim": -1, "dtype": dtype(result)}
        yield Match(description, torch.ops.fused_norm.softmax.default, given, result)


def _core(node: Node) -> tuple[Node, bool] | None:
    """The logits of a softmax along the last dimension, and whether it is logarithmic."""
    kind = name(node)
    if kind in ("softmax", "_softmax", "log_softmax", "_log_softmax"):
        logits = first(node)
        last = nodes.is_float(logits) and node.args[1] in (-1, value(logits).dim() - 1)
        # A narrower `dtype` would round the logits first.
        widens = dtype(node) == dtype(logits) or dtype(node).itemsize > dtype(logits).itemsize
        return (logits, "log" in kind) if last and widens else None
    for weights, total in tensors(node, "div"):
        if _is_reduction(total, "sum", weights) and name(weights) == "exp":
            for logits, top in tensors(first(weights), "sub"):
                if _is_reduction(top, "amax", logits):
                    return logits, False
    return None


def _is_reduction(node: Node, kind: str, of: Node) -> bool:
    return name(node) == kind and first(node) is of and nodes.reduced_rank(node) == 1


def _steps(logits: Node) -> tuple[Node, dict[str, Any]]:
    """Takes a mask, a bias and a scale off the logits, as far as nothing else reads those."""
    options: dict[str, Any] = {}
    for step in (_mask, _bias, _scale):
        found = step(logits) if len(nodes.users(logits)) == 1 else None
        if found and nodes.is_float(found[0]) and nodes.same_shape(found[0], logits):
            logits = unwidened(found[0])
            options[step.__name__.lstrip("_")] = found[1]
    return logits, options


def _mask(node: Node) -> tuple[Node, Any] | None:
    if name(node) == "masked_fill" and nodes.number(node.args[2]) == -math.inf:
        return first(node), _negated(node.args[1])
    if name(node) == "where" and len(node.args) == 3:
        condition, *choices = node.args
        for (kept, other), mask in ((choices, condition), (choices[::-1], _negated(condition))):
            if isinstance(kept, Node) and nodes.number(other) == -math.inf:
                return kept, mask
    return None


def _negated(mask: Any) -> Any:
    if name(mask) in ("bitwise_not", "logical_not") and dtype(first(mask)) == torch.bool:
        return first(mask)
    return Call(aten.logical_not.default, (mask,))


def _bias(node: Node) -> tuple[Node, Node] | None:
    def is_product(term: Node) -> bool:
        scaled = _scale(unwidened(term))
        return _factors(unwidened(scaled[0] if scaled else term), {}) is not None

    pairs = [(x, unwidened(bias)) for x, bias in tensors(node, "add") if nodes.same_shape(x, node)]
    return max(pairs, key=lambda pair: is_product(pair[0]), default=None)


def _scale(node: Node) -> tuple[Node, float] | None:
    quotient = with_number(node, "div")
    return (quotient[0], 1 / quotient[1]) if quotient and quotient[1] else with_number(node, "mul")


def _factors(product: Node, options: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments a and b, and the product's own bias if `options` leave room for it."""
    shape: Any = None
    if name(product) in ("view", "reshape", "_unsafe_view"):
        shape, whole, product = product.args[1], value(product), first(product)
        kept = 2 if name(product) == "bmm" else 1
        if -1 in shape or not nodes.same_sizes(whole.shape[-kept:], value(product).shape[-kept:]):
            return None
    kind = name(product)
    if kind not in ("matmul", "mm", "bmm", "linear", "addmm") or product.kwargs:
        return None
    given: Any = product.args
    bias, a, b = given if kind == "addmm" else ((*given, None)[2], given[0], given[1])
    # Under autocast, the operator rounds its operands first.
    if not all(nodes.is_float(t) and dtype(t) == dtype(product) for t in (a, b)):
        return None
    if value(b).dim() < 2 or (shape and kind in ("matmul", "linear")):
        return None
    if bias is not None and (options.keys() & {"scale", "bias"} or value(bias).dim() != 1):
        return None
    if kind == "linear":
        b = Call(aten.t.default, (b,))
    if shape:
        a = Call(aten.reshape.default, (a, [*shape[:-1], -1]))
        if kind == "bmm":
            b = Call(aten.reshape.default, (b, [*shape[:-2], -1, shape[-1]]))
    return {"a": a, "b": b} | ({} if bias is None else {"bias": bias})


def depth(arguments: dict[str, Any]) -> int:
    a = arguments["a"]
    return nodes.typical(value(a.args[0] if isinstance(a, Call) else a).shape[-1])


def _pays(logits: Node, factors: dict[str, Any]) -> bool:
    """With a long K, our float32 logits cost more than half-precision ones."""
    return dtype(logits) not in nodes.HALVES or depth(factors) <= MAX_DEPTH
