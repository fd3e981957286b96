"""Rewrites a module's own `forward`, so that a norm that is called on a sum forms that sum itself.

Only `self.norm(a + b)` and its spellings in several statements change, each to a call that falls
back to just that. Everything else stays the code it was, so branches and side effects are kept.
"""

import ast
import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

HELPER = "_fused_add_norm"  # a method: (norm, a, b, return_sum) -> result or (result, sum)
_RESULT = "_fused_result"


def rewritten(forward: Any, norms: frozenset[str]) -> tuple[Callable[..., Any], set[str]] | None:
    """The new function and the names of the norms that get an add; None if it cannot be read."""
    if not isinstance(forward, FunctionType):
        return None
    if hasattr(forward, "__wrapped__"):
        return _rewrapped(forward, norms)
    code = forward.__code__
    if code.co_argcount == 0 or (found := _definition(code)) is None:
        return None
    tree, definition = found
    rewriter = _Rewriter(code.co_varnames[0], norms)
    rewriter.generic_visit(definition)
    if not rewriter.done:
        return forward, set()
    new_code = _compiled(ast.fix_missing_locations(tree), code)
    return _like(forward, new_code, forward.__closure__), rewriter.done


def _rewrapped(wrapper: Any, norms: frozenset[str]) -> tuple[Callable[..., Any], set[str]] | None:
    """A decorator's function, closed over the rewritten one instead of the one that it wraps."""
    inner, done = rewritten(wrapper.__wrapped__, norms) or (None, None)
    if not done:
        return None if done is None else (wrapper, done)
    old, new = wrapper.__closure__ or (), CellType(inner)
    closure = tuple(new if _holds(cell, wrapper.__wrapped__) else cell for cell in old)
    if not any(cell is new for cell in closure):
        return None
    return _like(wrapper, wrapper.__code__, closure), done


def _holds(cell: CellType, function: object) -> bool:
    with contextlib.suppress(ValueError):  # an empty cell
        return cell.cell_contents is function
    return False


def _like(old: FunctionType, code: Any, closure: tuple[CellType, ...] | None) -> FunctionType:
    function = FunctionType(code, old.__globals__, old.__name__, old.__defaults__, closure)
    function.__kwdefaults__ = old.__kwdefaults__
    return function


def _definition(code: CodeType) -> tuple[ast.Module, ast.FunctionDef] | None:
    """Source that compiles to this very code: the file may have changed since it was imported."""
    try:
        whole = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        return None
    for statement in whole.body:
        for node in ast.walk(statement):
            if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
                continue
            if min([node.lineno, *(n.lineno for n in node.decorator_list)]) == code.co_firstlineno:
                # Notebooks compile one statement at a time, which can give other bytecode.
                for tree in (whole, ast.Module([statement], [])):
                    if _essence(_compiled(tree, code)) == _essence(code):
                        return tree, node
    return None


def _compiled(tree: ast.Module, like: CodeType) -> CodeType | None:
    pending: list[Any] = [compile(tree, like.co_filename, "exec", dont_inherit=True)]
    for code in pending:
        if isinstance(code, CodeType):
            if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno):
                return code
            pending += code.co_consts
    return None


def _essence(code: Any) -> Any:
    if not isinstance(code, CodeType):
        return code
    constants = [*map(_essence, code.co_consts)]
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants


class _Rewriter(ast.NodeTransformer):
    def __init__(self, self_name: str, norms: frozenset[str]) -> None:
        self.self_name = self_name
        self.norms = norms
        self.done: set[str] = set()

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node  # an inner scope may give the names other meanings

    visit_Lambda = visit_ClassDef = visit_FunctionDef

    def visit_Try(self, node: ast.Try) -> ast.AST:
        return node  # a handler could see the sum of a norm that failed

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if self._is_norm(node) and _is_sum(node.args[0]):
            return self._fused(node, node.args[0], return_sum=False)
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
            if self._is_norm(call) and getattr(call.args[0], "id", None) in names:
                replaced = call is expression and (
                    isinstance(statement, ast.Return) or names == {_target(statement)}
                )
                add.value = self._fused(call, add.value, return_sum=not replaced)
                result = total if replaced else _RESULT
                if not replaced:
                    both = [ast.Name(name, ast.Store()) for name in (_RESULT, total)]
                    add.targets = [ast.Tuple([*both], ast.Store())]
                _Substitute(call, result).visit(statement)
                return

    def _is_norm(self, call: ast.Call) -> bool:
        function = call.func
        return (
            isinstance(function, ast.Attribute)
            and getattr(function.value, "id", None) == self.self_name
            and function.attr in self.norms
            and len(call.args) == 1
            and not call.keywords
        )

    def _fused(self, call: Any, total: Any, return_sum: bool) -> ast.expr:
        self.done.add(call.func.attr)
        helper = ast.Attribute(ast.Name(self.self_name, ast.Load()), HELPER, ast.Load())
        arguments = [call.func, total.left, total.right, ast.Constant(return_sum)]
        return ast.copy_location(ast.Call(helper, arguments, []), total)


class _Substitute(ast.NodeTransformer):
    def __init__(self, call: ast.Call, name: str) -> None:
        self.call = call
        self.name = name

    def visit_Call(self, node: ast.Call) -> ast.AST:
        return ast.Name(self.name, ast.Load()) if node is self.call else self.generic_visit(node)


def _is_sum(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)


def _target(statement: ast.stmt) -> str:
    """The one variable that it assigns, or nothing."""
    targets = getattr(statement, "targets", [])
    return getattr(targets[0], "id", "") if len(targets) == 1 else ""


def _is_lookup(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) or (
        isinstance(node, ast.Attribute) and _is_lookup(node.value)
    )


def _first_calls(node: ast.AST | None) -> Iterator[ast.Call]:
    """The calls before whose first argument nothing is evaluated but names and attributes."""
    if isinstance(node, ast.BinOp):
        yield from _first_calls(node.right if _is_lookup(node.left) else node.left)
    elif isinstance(node, ast.Call) and _is_lookup(node.func) and node.args:
        yield node
        yield from _first_calls(node.args[0])
