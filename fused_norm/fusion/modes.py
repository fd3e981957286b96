"""Whether a compiler, a transform or a mode stands between the stock code and its kernels."""

import ast
from functools import lru_cache
from types import CodeType

from torch._C import (
    _are_functorch_transforms_active,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from fused_norm.fusion import source


def interposed() -> bool:
    """Such a thing may give the stock operators another meaning, so they must run."""
    if get_eval_frame_callback() is not None or _are_functorch_transforms_active() or _is_tracing():
        return True
    if _len_torch_function_stack() and not all(
        type(mode) is DeviceContext or _only_looks(mode.__torch_function__)
        for mode in _get_current_function_mode_stack()
    ):
        return True
    if _len_torch_dispatch_stack() and not all(
        _only_looks(mode.__torch_dispatch__) for mode in _get_current_dispatch_mode_stack()
    ):
        return True
    return forward_ad._current_level >= 0


def _only_looks(handler: object) -> bool:
    # PyTorch wraps a dispatch mode's handler, to keep Dynamo out of it.
    code = getattr(getattr(handler, "__wrapped__", handler), "__code__", None)
    return code is not None and _passes_through(code)


@lru_cache(maxsize=64)
def _passes_through(code: CodeType) -> bool:
    """Whether a mode's handler only ever returns `func(*args, **kwargs)`, as a logger does."""
    found = source.definition(code)
    if found is None or code.co_argcount != 5 or not isinstance(found[1].body[-1], ast.Return):
        return False
    _, func, _, args, kwargs = code.co_varnames[:5]
    keywords = (kwargs, f"{kwargs} or {{}}", f"{{}} if {kwargs} is None else {kwargs}")
    calls = [f"{func}(*{args}, **{spelling})" for spelling in keywords]
    tree = [*ast.walk(found[1])]
    results, harmless = set(), set()
    for node in tree:
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
            if ast.unparse(node.value) in calls and len(node.targets) == 1:
                results.add(target.id)
                harmless.add(target)
            elif target.id == kwargs and ast.unparse(node.value) in keywords:
                harmless.add(target)
        elif isinstance(node, (ast.Return, ast.Attribute)) and isinstance(node.value, ast.Name):
            harmless.add(node.value)
    for node in tree:
        if isinstance(node, ast.Return):
            changes = not node.value or ast.unparse(node.value) not in (*calls, *results)
        elif isinstance(node, ast.Name) and node not in harmless:
            written = isinstance(node.ctx, ast.Store) and node.id in (func, args, kwargs)
            changes = written or node.id in results
        elif isinstance(node, ast.Attribute):
            in_place = node.attr.endswith("_") and not node.attr.endswith("__")
            edits = ast.unparse(node.value) == kwargs and node.attr not in ("get", "items")
            changes = in_place or edits or node.attr == "data"
        elif isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            changes = ast.unparse(node.value).startswith((args, kwargs))
        else:
            changes = isinstance(node, ast.Raise)
        if changes:
            return False
    return True
