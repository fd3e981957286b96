"""Finds the source of a function's code, and compiles it again."""

import ast
import linecache
import warnings
from types import CodeType
from typing import Any

_FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT  # notebooks allow it


def definition(code: CodeType) -> tuple[ast.Module, ast.FunctionDef] | None:
    """Source that compiles to this very code: the file may have changed since it was imported."""
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename))
    whole = _compile(text, code.co_filename, ast.PyCF_ONLY_AST)
    for statement in whole.body if whole else ():
        for node in ast.walk(statement):
            if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
                continue
            if min([node.lineno, *(n.lineno for n in node.decorator_list)]) == code.co_firstlineno:
                # Notebooks compile one statement at a time, which can give other bytecode.
                for tree in (whole, ast.Module([statement], [])):
                    if _essence(compiled(tree, code)) == _essence(code):
                        return tree, node
    return None


def compiled(tree: ast.Module, like: CodeType) -> CodeType | None:
    """The code in `tree` that has the name and the line of `like`."""
    pending = [_compile(tree, like.co_filename)]
    for code in pending:
        if isinstance(code, CodeType):
            if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno):
                return code
            pending += code.co_consts
    return None


def _compile(source: str | ast.Module, filename: str, flags: int = 0) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the import has given them
        try:
            return compile(source, filename, "exec", _FLAGS | flags, dont_inherit=True)
        except (SyntaxError, ValueError):
            return None


def _essence(code: Any) -> Any:
    if not isinstance(code, CodeType):
        return code if isinstance(code, frozenset) else repr(code)  # 1 is not 1.0
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    handlers = getattr(code, "co_exceptiontable", None)
    return code.co_code, names, signature, handlers, [*map(_essence, code.co_consts)]
