"""Makes an operator's float arguments constants of the graph that torch.compile captures.

A Python float that changes between calls becomes an input of that graph. The operators take only
constants, so AOT autograd bakes in the value, but its cache knows the graph alone and would serve
that code for every other value. A constant in the graph is part of the cache's key.

The functions call `guard_scalar` on theirs while Dynamo traces them. This module does the rest.
"""

import sys
from typing import Any

import torch
from torch._subclasses import FakeTensorMode

from fused_norm._operators import NAMES


def _specializing(mode: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """For direct calls of torch.ops, which Dynamo runs on fake tensors and does not look into.

    By now a symbolic argument has become a number and a guard. Dynamo turns the inputs that it is
    told of into constants when it completes the graph.
    """
    if mode.shape_env is not None and "torch._dynamo" in sys.modules:
        from torch._dynamo.symbolic_convert import TensorifyState
        from torch.utils._sympy.symbol import SymT, symbol_is_type

        for guard in mode.shape_env.guards:
            for symbol in guard.expr.free_symbols if guard.expr.is_Equality else ():
                if symbol_is_type(symbol, SymT.FLOAT):
                    TensorifyState.specialize(symbol.name)
    return mode.__torch_dispatch__(operator, types, args, kwargs)


for _name in NAMES:
    torch.library.register_torch_dispatch(f"fused_norm::{_name}", FakeTensorMode, _specializing)
