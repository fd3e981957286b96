"""Rewrites a module's own `forward`, so that a norm that is called on a sum forms that sum itself.

Only `self.norm(a + b)` and its spellings in several statements change, each to a call that falls
back to just that. Everything else stays the code it was, so branches and side effects are kept.
"""

import ast
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from fused_norm.fusion import source

# The new code reaches its Rewriter as a constant, so it needs no name in the user's namespaces.
_REWRITER = "<fused_norm's rewriter>"
_NORM = "_fused_norm"


class _Rewritten(NamedTuple):
    original: CodeType  # held so that its id stays its own
    code: CodeType | None  # None if nothing changes
    joined: frozenset[str] | None  # the norms that get an add; None if there is no source
    called: frozenset[str]  # the closure's variables that it calls, as a decorator does


class Rewriter:
    """For the blocks that have norms of these names.

    It keeps only code, which is immutable. The function is made anew for each call, from whatever
    the class has then.
    """

    def __init__(self, norms: frozenset[str], fused: Callable[[Any, str, Any, Any], Any]) -> None:
        self.norms = norms
        self.fused = fused  # takes a norm, "add" or "sum", and the terms; may return None
        self._codes: dict[int, _Rewritten] = {}

    def joined(self, function: Any, seen: tuple[Any, ...] = ()) -> frozenset[str] | None:
        """The names of the norms that get an add; None if the function cannot be read."""
        if type(function) is not FunctionType:
            return None
        _, _, joined, called = self._rewritten(function.__code__)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                inner = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
            if joined is not None and name in called and all(inner is not f for f in seen):
                more = self.joined(inner, (*seen, function))
                if more is None and inner is vars(function).get("__wrapped__"):
                    return None
                joined |= more or frozenset()
        return joined

    def function(self, function: Any) -> Any:
        """What to call in its place."""
        if type(function) is not FunctionType:
            return function
        rewritten = self._codes.get(id(function.__code__)) or self._rewritten(function.__code__)
        if (code := rewritten.code) is None:
            return function
        new = FunctionType(
            code, function.__globals__, None, function.__defaults__, function.__closure__
        )
        new.__kwdefaults__ = function.__kwdefaults__
        return new

    def norm_of_sum(self, norm: Any, a: Any, b: Any) -> Any:
        result = self.fused(norm, "add", a, b)
        return norm(a + b) if result is None else result

    def norm_after_sum(self, a: Any, b: Any, norm: Any) -> Any:
        return self.norm_of_sum(norm, a, b)

    def sum_and_norm(self, a: Any, b: Any, norm: Any) -> tuple[Any, Any]:
        """The sum, and what to call on it where the code calls the norm."""
        if (both := self.fused(norm, "sum", a, b)) is None:
            return a + b, norm
        result = [both[0]]
        return both[1], lambda _: result.pop()  # the caller's frame must not keep it alive

    def _rewritten(self, code: CodeType) -> _Rewritten:
        if id(code) not in self._codes:
            self._codes[id(code)] = self._rewrite(code)
        return self._codes[id(code)]

    def _rewrite(self, code: CodeType) -> _Rewritten:
        if not code.co_freevars and self.norms.isdisjoint(code.co_names):
            return _Rewritten(code, None, frozenset(), frozenset())
        reads_frame = {"locals", "vars", "eval", "exec"}.intersection(code.co_names)
        if reads_frame or (found := source.definition(code)) is None:
            return _Rewritten(code, None, None, frozenset())
        (editor := _Editor(code, self.norms)).generic_visit(found[1])
        new = None
        if editor.joined or editor.called:
            new = source.compiled(ast.fix_missing_locations(found[0]), code)
        return _Rewritten(
            code, new and self._linked(new), frozenset(editor.joined), frozenset(editor.called)
        )

    def _linked(self, constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return constant.replace(co_consts=tuple(map(self._linked, constant.co_consts)))
        return self if isinstance(constant, str) and constant == _REWRITER else constant


class _Editor(ast.NodeTransformer):
    def __init__(self, code: CodeType, norms: frozenset[str]) -> None:
        self.code = code
        self.norms = norms
        self.joined: set[str] = set()
        self.called: set[str] = set()

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node  # an inner scope may give the names other meanings

    visit_AsyncFunctionDef = visit_Lambda = visit_ClassDef = visit_FunctionDef

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if (name := self._norm(node)) and isinstance(total := node.args[0], ast.BinOp):
            if _is_sum(total):
                self.joined.add(name)
                return _call("norm_of_sum", node, node.func, total.left, total.right)
        elif isinstance(node.func, ast.Name) and node.func.id in self.code.co_freevars:
            self.called.add(node.func.id)
            node.func = _call("function", node, node.func)
        return node

    def generic_visit(self, node: ast.AST) -> ast.AST:
        for field in ("body", "orelse"):
            if isinstance(statements := getattr(node, field, None), list):
                for index in range(len(statements)):
                    self._join(statements, index)
        return super().generic_visit(node)

    def _join(self, statements: list[ast.stmt], index: int) -> None:
        """total = a + b; any `alias = total`; then a statement that first calls norm(total)."""
        add = statements[index]
        if not isinstance(add, ast.Assign) or not (total := _target(add)) or not _is_sum(add.value):
            return
        names = {total}
        for statement in statements[index + 1 :]:
            expression = getattr(statement, "value", None)
            if isinstance(expression, ast.Name) and expression.id in names and _target(statement):
                names.add(_target(statement))
            elif isinstance(statement, (ast.Assign, ast.Return)):
                break
            else:
                return
        else:
            return
        for call in _first_calls(expression):
            if (name := self._norm(call)) and getattr(call.args[0], "id", None) in names:
                self.joined.add(name)
                terms: Any = add.value
                arguments = terms.left, terms.right, call.func
                dead = isinstance(statement, ast.Return) or names == {_target(statement)}
                if call is expression and dead and self._is_private(names):
                    add.value = _call("norm_after_sum", call, *arguments)
                    statement.value = ast.Name(total, ast.Load())
                else:
                    add.value = _call("sum_and_norm", call, *arguments)
                    add.targets = [
                        ast.Tuple([ast.Name(n, ast.Store()) for n in (total, _NORM)], ast.Store())
                    ]
                    call.func = ast.Name(_NORM, ast.Load())
                return

    def _is_private(self, names: set[str]) -> bool:
        """Whether no closure, other function or exception handler could read these variables."""
        handles = getattr(self.code, "co_exceptiontable", True)
        return not handles and names <= set(self.code.co_varnames) - set(self.code.co_cellvars)

    def _norm(self, call: ast.Call) -> str | None:
        """The name, if it is `self.name(argument)`."""
        function = call.func
        if not isinstance(function, ast.Attribute) or len(call.args) != 1 or call.keywords:
            return None
        on_self = getattr(function.value, "id", None) in self.code.co_varnames[:1]
        return function.attr if on_self and function.attr in self.norms else None


def _call(method: str, place: ast.AST, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Constant(_REWRITER), method, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), place)


def _is_sum(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)


def _target(statement: ast.stmt) -> str:
    """The one variable that it assigns, or nothing."""
    targets = getattr(statement, "targets", [])
    return getattr(targets[0], "id", "") if len(targets) == 1 else ""


def _is_lookup(node: ast.AST) -> bool:
    return isinstance(node, (ast.Name, ast.Constant)) or (
        isinstance(node, ast.Attribute) and _is_lookup(node.value)
    )


def _first_calls(node: ast.AST | None) -> Iterator[ast.Call]:
    """The calls before whose first argument nothing is evaluated but names and attributes."""
    if isinstance(node, ast.BinOp):
        yield from _first_calls(node.right if _is_lookup(node.left) else node.left)
    elif isinstance(node, ast.Tuple) and node.elts:
        yield from _first_calls(node.elts[0])
    elif isinstance(node, ast.Call) and _is_lookup(node.func) and node.args:
        yield node
        yield from _first_calls(node.args[0])
