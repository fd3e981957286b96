"""Proves what an attention mask holds, from the ATen nodes that build it, for every size at once.

An element is followed back through the graph with symbols for its indices. It comes out as a number
(1 or 0 for a boolean) if that is certain, and otherwise as an unknown function of those symbols.
Whatever is read from the graph's inputs is unknown.
"""

import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from sympy import Expr, Integer
from torch.fx import Node

from fused_norm.fusion import nodes
from fused_norm.fusion.nodes import dtype, first, name, value

Index = tuple[Expr, ...]
# Added to any logit, this gives a weight of zero beside a logit that is kept.
_LOWEST = -3e38
_SAME = ("alias", "clone", "expand", "detach", "lift_fresh_copy")


class Mask:
    """A boolean or additive mask that broadcasts to [batch, head, query, key]."""

    def __init__(self, node: Node, shape: Sequence[Any]) -> None:
        self.node = node
        self.elements = _Elements()
        self.batch, self.head, self.query, self.key = map(self.elements.variable, shape)
        # Positions from the diagonal: at most the number of queries, or of keys.
        self.below, self.above = map(self.elements.variable, shape[2:])

    def keeps_all(self) -> bool:
        return self._keeps(self.query, self.key)

    def keeps_past(self) -> bool:
        return self._keeps(self.key + self.below, self.key)

    def keeps_diagonal(self) -> bool:
        return self._keeps(self.query, self.query)

    def hides_future(self) -> bool:
        element = self._at(self.query, self.query + 1 + self.above)
        if dtype(self.node) == torch.bool:
            return bool(element == 0)
        return bool(element.is_number and float(element) <= _LOWEST)

    def erases_future(self) -> bool:
        """Whether it hides the future with -inf."""
        return bool(self._at(self.query, self.query + 1 + self.above) == -sympy.oo)

    def has_one_row(self, past_only: bool) -> bool:
        """Whether it is the same for all queries, or for all that are not before the key."""
        query = self.key + self.below if past_only else self.query
        return not self._at(query, self.key).has(self.query, self.below)

    def _keeps(self, query: Expr, key: Expr) -> bool:
        element = self._at(query, key)
        return bool(element.is_number and float(element) == (dtype(self.node) == torch.bool))

    def _at(self, query: Expr, key: Expr) -> Expr:
        return self.elements.of(self.node, (self.batch, self.head, query, key))


class _Elements:
    def __init__(self) -> None:
        self.largest: dict[Expr, Expr] = {}
        self.found: dict[tuple[Node, Index], Expr] = {}

    def variable(self, size: Any) -> Expr:
        """Stands for each index below `size`."""
        symbol = sympy.Dummy(integer=True, nonnegative=True)
        self.largest[symbol] = _symbolic(size) - 1
        return symbol

    def of(self, operand: Any, index: Index) -> Expr:
        """The element of a number or a node, which broadcasts to what `index` is an index of."""
        if not nodes.is_tensor(operand):
            return _symbolic(operand.meta["val"] if isinstance(operand, Node) else operand)
        shape = value(operand).shape
        own = zip(shape, index[len(index) - len(shape) :], strict=True)
        index = tuple(Integer(0) if _is_one(size) else i for size, i in own)
        if (operand, index) not in self.found:
            element = self._computed(operand, index)
            self.found[operand, index] = _unknown(operand, index) if element is None else element
        return self.found[operand, index]

    def _computed(self, node: Node, index: Index) -> Expr | None:
        if (constant := _constant(node)) is not None:
            return constant
        if name(node) in (None, "getitem"):
            return None
        given = nodes.arguments(node)
        if name(node) in _SAME:
            return self.of(first(node), index)
        if (moved := self._moved(node, given, index)) is not None:
            return self.of(*moved)
        if name(node) == "iota" and dtype(node) == torch.int64:
            return self.of(given["start"], ()) + self.of(given["step"], ()) * index[0]
        if name(node) in ("cumsum", "any") and isinstance(given.get("dim"), int):
            return self._reduced(node, given, index)
        return self._elementwise(node, given, index)

    def _moved(self, node: Node, given: dict[str, Any], index: Index) -> tuple[Any, Index] | None:
        """Where the element comes from, if the operator only rearranges."""
        dim = given["dim"] % len(index) if index and isinstance(given.get("dim"), int) else 0
        match name(node):
            case "unsqueeze":
                return first(node), index[:dim] + index[dim + 1 :]
            case "permute":
                order = [d % len(index) for d in given["dims"]]
                return first(node), tuple(index[order.index(d)] for d in range(len(index)))
            case "view" | "reshape" | "squeeze" if dtype(node) == dtype(first(node)):
                old, new = value(first(node)).shape, value(node).shape
                if nodes.same_sizes(
                    *([s for s in shape if not _is_one(s)] for shape in (old, new))
                ):
                    kept = (i for size, i in zip(new, index, strict=True) if not _is_one(size))
                    return first(node), tuple(Integer(0) if _is_one(s) else next(kept) for s in old)
            case "slice":
                start, step = self.of(given["start"] or 0, ()), self.of(given["step"], ())
                if self._is_nonnegative(start):
                    return first(node), _with(index, dim, start + step * index[dim])
            case "cat" if all(dtype(part) == dtype(node) for part in given["tensors"]):
                position = index[dim]
                for part in given["tensors"]:
                    if value(part).dim() != len(index) or not self._is_nonnegative(position):
                        return None
                    size = _symbolic(value(part).shape[dim])
                    if part is given["tensors"][-1] or self._is_nonnegative(size - 1 - position):
                        return part, _with(index, dim, position)
                    position -= size
            case "index" if len(given["indices"]) == value(first(node)).dim():
                if all(i is not None and dtype(i) == torch.int64 for i in given["indices"]):
                    places = tuple(self.of(i, index) for i in given["indices"])
                    if all(map(self._is_nonnegative, places)):
                        return first(node), places
        return None

    def _reduced(self, node: Node, given: dict[str, Any], index: Index) -> Expr | None:
        source = first(node)
        if dtype(source) != torch.bool or not index or value(source).dim() != len(index):
            return None
        dim = given["dim"] % len(index)
        size = value(source).shape[dim]
        head = self.of(source, _with(index, dim, Integer(0)))
        if name(node) == "any":
            return head if head == 1 and self._is_nonnegative(_symbolic(size) - 1) else None
        # The first element is apart because torch.diff's `prepend` makes it so.
        tail = self.of(source, _with(index, dim, 1 + self.variable(size - 1)))
        return Integer(0) if head == tail == 0 else None

    def _elementwise(self, node: Node, given: dict[str, Any], index: Index) -> Expr | None:
        kind = name(node)
        if kind == "where" and len(node.args) == 3:
            condition = self.of(node.args[0], index)
            if not all(nodes.is_tensor(a) and dtype(a) == dtype(node) for a in node.args[1:]):
                return None
            if condition.is_number:
                return self.of(node.args[1 if condition else 2], index)
            return _unknown(node, (condition, *(self.of(a, index) for a in node.args[1:])))
        if kind == "convert_element_type":
            element = self.of(first(node), index)
            return (
                _rounded(float(element), node) if _is_small(element) else _unknown(node, [element])
            )

        # Integers are exact, and masks are far from overflowing int64.
        tensors = list(filter(nodes.is_tensor, node.args))
        types = {dtype(tensor) for tensor in tensors}
        if types not in ({torch.bool}, {torch.int64}) or nodes.is_float(node):
            return None
        if kind not in _LOGICAL + _ARITHMETIC or given.get("alpha", 1) != 1:
            return None
        a, b, *_ = *(self.of(operand, index) for operand in node.args), Integer(0)
        if types == {torch.bool} and kind in _LOGICAL and (len(node.args) == len(tensors)):
            if kind.endswith("not"):
                return 1 - a if a.is_number else _unknown(node, [a])
            decisive = int(kind.endswith("or"))
            if decisive in (a, b):
                return Integer(decisive)
            return b if a.is_number else a if b.is_number else _unknown(node, [a, b])
        if types == {torch.int64} and kind in _ARITHMETIC and a.is_integer and b.is_integer:
            if kind in ("add", "sub", "mul"):
                return a + b if kind == "add" else a - b if kind == "sub" else a * b
            outcome = self._compared(kind, a - b)
            return _unknown(node, [a, b]) if outcome is None else Integer(outcome)
        return None

    def _compared(self, kind: str, difference: Expr) -> bool | None:
        """The outcome of comparing it with 0, if all its possible signs agree."""
        signs = {
            -1: not self._is_nonnegative(difference),
            0: not (self._is_nonnegative(difference - 1) or self._is_nonnegative(-difference - 1)),
            1: not self._is_nonnegative(-difference),
        }
        outcomes = {getattr(operator, kind)(sign, 0) for sign, may in signs.items() if may}
        return outcomes.pop() if len(outcomes) == 1 else None

    def _is_nonnegative(self, expression: Expr) -> bool:
        """Whether it certainly is. Where it is linear in a variable, its least is at either end."""
        expression = sympy.expand(expression)
        for variable in expression.free_symbols & self.largest.keys():
            slope = expression.coeff(variable)
            rest = expression - slope * variable
            if not slope.is_number or variable in rest.free_symbols:
                return False
            expression = rest + (slope * self.largest[variable] if slope < 0 else 0)
        return bool(expression.is_nonnegative)


_LOGICAL = tuple(f"{a}_{b}" for a in ("bitwise", "logical") for b in ("and", "or", "not"))
_ARITHMETIC = ("add", "sub", "mul", "eq", "ne", "le", "lt", "ge", "gt")


def _unknown(node: Node, arguments: Sequence[Expr]) -> Expr:
    """Equal only to the same node's element for the same arguments."""
    assumptions = {"integer": True} if dtype(node) == torch.int64 else {}
    return sympy.Function(node.name, **assumptions)(*arguments)


def _constant(node: Node) -> Expr | None:
    """The value of a tensor that is filled with one."""
    number = nodes.number(node.args[1]) if name(node) == "full" else nodes.constant(node)
    if number is None or (dtype(node) == torch.int64 and abs(number) >= 2**53):
        return None
    return _rounded(number, node)


def _is_small(element: Expr) -> bool:
    """Whether it is a number that a Python float holds exactly."""
    return bool(element.is_number and not (element.is_Integer and abs(element) > 2**53))


def _rounded(number: float, node: Node) -> Expr:
    return _symbolic(nodes.rounded(number, dtype(node)))


def _symbolic(number: Any) -> Expr:
    if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number.node.expr
    return sympy.sympify(int(number) if isinstance(number, bool) else number)


def _is_one(size: Any) -> bool:
    return nodes.same_sizes([size], [1])


def _with(index: Index, dim: int, position: Expr) -> Index:
    return (*index[:dim], position, *index[dim + 1 :])
