"""Turns some of Dynamo's symbolic floats back into constants, which its guards then watch.

A Python float becomes an input of the graph once it has changed, or at once with `dynamic=True`.
"""

from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch._dynamo import config
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import CompileContext
from torch.fx import Graph, Node


def specialize(graph: Graph) -> None:
    """If Dynamo's graph has floats that should be constants, makes Dynamo trace again."""
    names = {name for name in _constants(graph) if not TensorifyState.should_specialize(name)}
    for name in names:
        TensorifyState.specialize(name)
    if names:
        raise TensorifyScalarRestartAnalysis


def _constants(graph: Graph) -> Iterator[str]:
    for node in graph.find_nodes(op="call_method", target="item"):
        number = node.meta.get("example_value")
        if not isinstance(number, torch.SymFloat):
            continue
        symbolic: Any = number.node
        symbol, environment = symbolic._expr, symbolic.shape_env
        if symbol not in environment.backed_var_to_val:
            continue
        # An operator has taken its value, or one computed from it. AOT autograd's cache would
        # store that value without its guard.
        taken = symbol in environment.replacements or any(
            isinstance(guard.expr, sympy.Eq) and symbol in guard.expr.free_symbols
            for guard in environment.guards
        )
        if taken or (_is_epsilon(node) and _may_be_constant()):
            yield symbol.name


def _is_epsilon(node: Node) -> bool:
    """Whether it is only added to statistics. The operators take `eps` as a constant."""

    def is_statistic(user: Node) -> bool:
        total = user.meta.get("example_value")
        adds = getattr(user.target, "__name__", user.target) in ("add", "add_", "iadd")
        if not adds or not isinstance(total, torch.Tensor) or total.dim() == 0:
            return False
        return isinstance(width := total.shape[-1], int) and width == 1

    return bool(node.users) and all(map(is_statistic, node.users))


def _may_be_constant() -> bool:
    """Whether floats are symbolic without having changed, and compilations are still to spare."""
    current = CompileContext.current_compile_id()
    compilations = (current.frame_compile_id or 0) if current else 0
    return not config.assume_static_by_default and compilations < config.recompile_limit // 2
