"""Grows a norm's core into its neighbours: weight, bias and gate after it, the add before it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fused_norm.fusion import nodes, norm_cores
from fused_norm.fusion.match import Call, Match
from fused_norm.fusion.nodes import dtype, name, source, tensors, unwidened, value, with_number


def matches(node: Node) -> Iterator[Match]:
    """The ways to fuse the norm whose core ends in `node`, the largest first."""
    if (core := norm_cores.find(node)) is None or not nodes.is_float(core.input):
        return
    if not nodes.same_shape(node, core.input):
        return
    flaw = norm_cores.flaw(core, node)
    tail = _longest_tail(node, core)
    input = unwidened(core.input)
    options = tail.options | {"eps": core.eps, "centered": core.centered}
    kind = ("layer_norm" if core.centered else "rms_norm") + (
        " + gate" if "gate" in options else ""
    )

    def match(description: str, head: dict[str, Any], total: Node | None = None) -> Match:
        given: dict[str, Any] = {"skip": None, "weight": None, "bias": None} | options | head
        given["normalized_shape"] = core.shape or _last_sizes(given["input"], core.rank)
        if dtype(tail.result) != dtype(given["input"]):
            given["out_dtype"] = dtype(tail.result)
        target = torch.ops.fused_norm.norm.default
        return Match(description, target, given, tail.result, total, flaw)

    for head, total in _sums(input):
        yield match(f"{'scale + ' if 'input_scale' in head else ''}add + {kind}", head, total)
    if "gate" not in options and dtype(input) not in nodes.HALVES:
        for x, gate in _gatings(input):
            yield match(f"gate + {kind}", {"input": unwidened(x), "gate": gate, "gate_first": True})
    yield match(kind, {"input": input})


def _last_sizes(input: Node, rank: int) -> list[Any]:
    sizes = value(input).shape
    return [
        sizes[d] if isinstance(sizes[d], int) else Call(torch.ops.aten.sym_size.int, (input, d))
        for d in range(len(sizes) - rank, len(sizes))
    ]


@dataclass(frozen=True)
class _Tail:
    """A norm up to `result`. `steps` are those that may still follow, in their order."""

    result: Node
    options: dict[str, Any]
    steps: tuple[str, ...]
    roundings: frozenset[torch.dtype]  # to half precision, on the way

    def then(self, node: Node, done: str | None = None, **options: Any) -> "_Tail":
        steps = self.steps[self.steps.index(done) + 1 :] if done in self.steps else self.steps
        roundings = self.roundings | ({dtype(node)} & set(nodes.HALVES))
        return replace(
            self, result=node, options=self.options | options, steps=steps, roundings=roundings
        )


def _longest_tail(node: Node, core: norm_cores.Core) -> _Tail:
    tail = _Tail(node, {}, ("weight", "bias", "gate"), frozenset()).then(node)
    if core.weight is not None:
        tail = tail.then(node, "weight" if core.shape is None else "bias", **_weight(core.weight))
    if core.bias is not None:
        tail = tail.then(node, "bias", bias=unwidened(core.bias))
    longest = tail
    while (user := nodes.following(tail.result)) and (longer := _absorb(tail, user)):
        tail = longer
        # The kernel rounds only to its result's dtype.
        if tail.roundings <= {dtype(user)} and dtype(user).itemsize <= max(4, dtype(node).itemsize):
            longest = tail
    return longest


def _absorb(tail: _Tail, node: Node) -> _Tail | None:
    weighted = "weight" in tail.options
    if nodes.is_cast(node):
        # What is added to a finished norm is the next one's business.
        finished = weighted and dtype(node) != dtype(tail.result)
        return tail.then(node, "bias" if finished else None)
    rounds = {"round_before_weight": True} if tail.roundings and "weight" in tail.steps else {}
    for x, gate in _gatings(node):
        if x is tail.result and "gate" in tail.steps:
            return tail.then(node, "gate", gate=gate, **rounds)
    for x, weight in tensors(node, "mul"):
        if x is tail.result and "weight" in tail.steps and _spans_row(weight, x):
            return tail.then(node, "weight", **_weight(weight), **rounds)
    for x, bias in tensors(node, "add"):
        if x is not tail.result or not weighted or "bias" not in tail.steps:
            continue
        # skip + norm(branch) is no bias.
        skips = nodes.same_shape(bias, x) and not nodes.same_shape(bias, tail.options["weight"])
        if _spans_row(bias, x) and not skips:
            return tail.then(node, "bias", bias=unwidened(bias))
    return None


def _weight(node: Node) -> dict[str, Any]:
    node = unwidened(node)
    offset = with_number(node, "add")
    # 1 + weight in half precision is rounded, so it stays in the graph.
    if offset and dtype(node) not in nodes.HALVES:
        return {"weight": unwidened(offset[0]), "weight_offset": offset[1]}
    return {"weight": node}


def _spans_row(operand: Node, x: Node) -> bool:
    return operand is not x and nodes.same_sizes(value(operand).shape[-1:], value(x).shape[-1:])


def _gatings(node: Node) -> Iterator[tuple[Node, Node]]:
    """(x, gate), if it is x * silu(gate)."""
    for x, factor in tensors(node, "mul"):
        if nodes.same_shape(x, node) and (gate := _silu_of(nodes.uncast(factor))):
            yield x, unwidened(gate)


def _silu_of(node: Node) -> Node | None:
    if name(node) == "silu":
        return nodes.first(node)
    for gate, factor in tensors(node, "mul"):
        if name(factor) == "sigmoid" and nodes.equal(factor.args[0], gate):
            return gate
    for gate, divisor in tensors(node, "div"):
        power, one = with_number(divisor, "add") or (divisor, 0)
        if one == 1 and name(power) == "exp" and name(negated := nodes.first(power)) == "neg":
            return gate if nodes.equal(negated.args[0], gate) else None
    return None


def _sums(total: Node) -> Iterator[tuple[dict[str, Any], Node | None]]:
    """The options with which the operator forms `total`, and the node that its sum replaces."""
    pairs = [(a, b) for a, b in tensors(total, "add") if nodes.same_shape(a, total)]
    for a, b in pairs[:1]:
        terms = unwidened(a), unwidened(b)
        if nodes.same_shape(b, total) and dtype(terms[0]) == dtype(terms[1]) != dtype(total):
            stored = [u for u in total.users if nodes.is_cast(u) and dtype(u) == dtype(terms[0])]
            head = {"input": terms[0], "skip": terms[1], "strict": True}
            yield head, stored[0] if stored else None
    # The input is the term that has more steps to give.
    heads = [_input(a, b, total) | _skip(b) for a, b in pairs]
    for head in sorted(heads, key=len, reverse=True)[:1]:
        yield head, total
    for a, b in pairs[:1]:
        yield {"input": a, "skip": b}, total


def _is_step(node: Node) -> bool:
    """Whether only one node reads it, through any identities."""
    return len(nodes.users(node)) == 1 and (
        not nodes.is_identity(node) or _is_step(nodes.first(node))
    )


def _input(node: Node, skip: Node, total: Node) -> dict[str, Any]:
    head = {"input": source(node)}
    if dtype(skip) == dtype(total):
        head["input"] = unwidened(node)
    for option, kind in (("input_scale", "mul"), ("input_bias", "add")):
        step = head["input"]
        for x, operand in tensors(step, kind) if _is_step(node) and _is_step(step) else ():
            fits = nodes.same_shape(x, total) and _spans_row(operand, x)
            # The kernel reads these two as it does a weight, and another dtype would slow it.
            if fits and dtype(operand) == dtype(x) and option not in head:
                head |= {"input": source(x), option: operand}
    return head


def _skip(node: Node) -> dict[str, Any]:
    scaled = with_number(source(node), "mul")
    if scaled and _is_step(node):
        return {"skip": scaled[0], "skip_scale": scaled[1]}
    return {"skip": source(node)}
