"""Recognises a softmax, with the mask, bias, scale and GEMM before it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fused_norm.fusion import nodes
from fused_norm.fusion.match import Call, Match
from fused_norm.fusion.nodes import dtype, first, name, tensors, unwidened, value, with_number

aten = torch.ops.aten


def matches(node: Node) -> Iterator[Match]:
    """The ways to fuse the softmax that ends in `node`, the largest first."""
    if (found := core(node)) is None:
        return
    logits, log = found
    result = node
    while (user := nodes.following(result)) and nodes.is_cast(user):
        if dtype(user) != dtype(result) and dtype(result) in nodes.HALVES:
            break
        result = user

    # A match that would skip a rounding is offered too, so that the report says why it was left.
    stages = [*_stages(unwidened(logits))]
    exact = [stage for stage in stages if not stage.rounds]
    if stages[-1].rounds:
        yield _match(stages[-1], log, result)
    if "a" in exact[-1].arguments:
        yield _match(exact.pop(), log, result)
    if len(stages) > 1 and (len(exact) > 1 or stages[1].rounds):
        yield _match(exact[-1], log, result)


def sum_rounds(node: Node) -> bool:
    """Whether an addition gives other values than it would in float32."""
    if dtype(node) not in nodes.HALVES:
        return False
    return not any(_keeps_or_hides(term, dtype(node)) for _, term in nodes.operands(node, "add"))


def _keeps_or_hides(term: Any, sum_dtype: torch.dtype) -> bool:
    """Whether each element is 0, or so low that it absorbs any logit in float32 too."""
    if (constant := nodes.constant(term)) is not None:
        return constant in (0, -math.inf) or constant == torch.finfo(sum_dtype).min < -1e38
    if name(term) == "where":
        return all(_keeps_or_hides(choice, sum_dtype) for choice in term.args[1:])
    passes = name(term) in ("slice", "expand", "unsqueeze", "alias", "clone")
    return passes and _keeps_or_hides(first(term), sum_dtype)


class _Stage(NamedTuple):
    """The operator's arguments once it has taken `parts`, and whether one of those rounds."""

    arguments: dict[str, Any]
    parts: tuple[str, ...] = ()
    rounds: bool = False


def _match(stage: _Stage, log: bool, result: Node) -> Match:
    given = stage.arguments | {"log": log, "empty_is_nan": True}
    if "a" in given:
        target = torch.ops.fused_norm.gemm_softmax.default
        given |= {"out_dtype": dtype(result)}
    else:
        target = torch.ops.fused_norm.softmax.default
        given |= {"dim": -1, "dtype": dtype(result)}
    description = " + ".join([*stage.parts, "log_softmax" if log else "softmax"])
    flaw = "the graph rounds its logits to half precision" if stage.rounds else None
    return Match(description, target, given, result, flaw=flaw)


def core(node: Node) -> tuple[Node, bool] | None:
    """The logits of a softmax along the last dimension, and whether it is logarithmic."""
    kind = name(node)
    if kind in ("softmax", "_softmax", "log_softmax", "_log_softmax"):
        logits = first(node)
        last = nodes.is_float(logits) and node.args[1] in (-1, value(logits).dim() - 1)
        # A narrower `dtype` would round the logits first.
        widens = dtype(node) == dtype(logits) or dtype(node).itemsize > dtype(logits).itemsize
        return (logits, "log" in kind) if last and widens else None
    for weights, total in tensors(node, "div"):
        if (shifted := _exponents(total)) and first(total) is weights:
            return _unshifted(shifted, log=False)
    for shifted, logarithm in tensors(node, "sub"):
        if name(logarithm) == "log" and _exponents(first(logarithm)) is shifted:
            return _unshifted(shifted, log=True)
    return None


def _exponents(total: Node) -> Node | None:
    """The x, if it is sum(exp(x))."""
    if name(total) != "sum" or name(weights := first(total)) != "exp":
        return None
    fits = nodes.is_float(weights) and dtype(total) == dtype(weights)
    return first(weights) if fits and _is_reduction(total, "sum", weights) else None


def _unshifted(shifted: Node, log: bool) -> tuple[Node, bool] | None:
    """The x, if it is x - amax(x). In half precision that would round, as would each later step."""
    for logits, top in tensors(shifted, "sub"):
        if _is_reduction(top, "amax", logits) and dtype(logits) not in nodes.HALVES:
            return logits, log
    return None


def _is_reduction(node: Node, kind: str, of: Node) -> bool:
    return name(node) == kind and first(node) is of and nodes.reduced_rank(node) == 1


def _stages(logits: Node) -> Iterator[_Stage]:
    """Takes a mask, a bias, a scale and a GEMM off the logits, one after the other."""
    options: dict[str, Any] = {}
    rounds = False
    yield _Stage({"input": logits})
    for part, step in (("mask", _mask), ("bias", _bias), ("scale", scaling)):
        # A softmax that is spelled out reads its logits for their maximum too.
        readers = [user for user in nodes.users(logits) if name(user) != "amax"]
        found: Any = step(logits) if len(readers) == 1 else None
        if not found or not nodes.is_float(found[0]) or not nodes.same_shape(found[0], logits):
            continue
        if part == "bias":
            rounds |= sum_rounds(logits)
        if part == "scale" and dtype(logits) in nodes.HALVES:
            rounds |= abs(found[1]) > 1 or abs(math.frexp(found[1])[0]) != 0.5
        logits, options = unwidened(found[0]), {part: found[1]} | options
        yield _Stage(options | {"input": logits}, (*options,), rounds)
    if factors := _factors(logits, options):
        rounds |= dtype(logits) in nodes.HALVES
        yield _Stage(options | factors, ("matmul", *options), rounds)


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
        scaled = scaling(unwidened(term))
        return _factors(unwidened(scaled[0] if scaled else term), {}) is not None

    pairs = [(x, unwidened(bias)) for x, bias in tensors(node, "add") if nodes.same_shape(x, node)]
    return max(pairs, key=lambda pair: is_product(pair[0]), default=None)


def scaling(node: Node) -> tuple[Node, float] | None:
    """The tensor and the factor, if it multiplies or divides by a constant."""
    quotient = with_number(node, "div")
    return (quotient[0], 1 / quotient[1]) if quotient and quotient[1] else with_number(node, "mul")


def _factors(product: Node, options: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments a and b, and the product's own bias if `options` leave room for it."""
    shape: Any = None
    if name(product) in ("view", "reshape", "_unsafe_view"):
        shape, whole, product = product.args[1], value(product), first(product)
        if not isinstance(shape, list | tuple):  # a view as another dtype
            return None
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
