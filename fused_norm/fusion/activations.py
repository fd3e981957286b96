"""Recognises an activation, however it is spelled, by trying it on every half-precision value."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node, map_arg
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from fused_norm._arithmetic import ACTIVATIONS
from fused_norm.fusion import nodes

_MOST_STEPS = 24  # GPT-2's spelling of GELU takes 8, and PyTorch's own 11

# An operator, its arguments and its keywords. An operand is the `range` of its place among the
# values, of which the first is the activation's input.
Step = tuple[Any, tuple[Any, ...], tuple[tuple[str, Any], ...]]


def after(x: Node) -> tuple[str, Node] | None:
    """The name and the result of the activation that is all that reads `x`."""
    chain = _elementwise_chain(x)
    for count in range(len(chain), 1, -1):
        *inner, result = region = chain[:count]
        private = all(user in region for node in inner for user in node.users)
        if private and nodes.dtype(result) == nodes.dtype(x):
            steps = tuple(_step(node, region) for node in region[1:])
            if name := _identify(steps, nodes.dtype(x)):
                return name, result
    return None


def _elementwise_chain(x: Node) -> list[Node]:
    """`x`, and in order what is computed from it alone, element by element."""
    chain = [x]
    while len(chain) <= _MOST_STEPS:
        readers = {user for node in chain for user in node.users} - {*chain}
        ready = [n for n in readers if _is_step(n, x) and {*n.all_input_nodes} <= {*chain}]
        if not ready:
            break
        chain.append(min(ready))
    return chain


def _is_step(node: Node, x: Node) -> bool:
    if not nodes.is_float(node) or nodes.dtype(node) not in (nodes.dtype(x), torch.float32):
        return False
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return nodes.name(node) == "convert_element_type" or (pointwise and bool(nodes.name(node)))


def _step(node: Node, region: list[Node]) -> Step:
    def place(operand: Node) -> Any:
        return range(region.index(operand))

    return node.target, map_arg(node.args, place), tuple(map_arg(node.kwargs, place).items())


@cache
def _identify(steps: tuple[Step, ...], dtype: torch.dtype) -> str | None:
    with unset_fake_temporarily(), disable_proxy_modes_tracing(), torch.device("cpu"):
        x = torch.arange(-(2**15), 2**15).short().view(dtype)
        # NaN stays. Beyond this bound a cube overflows float32, and no activation still bends.
        x = x[~(x.double().abs() > 2.0**40)]
        exact, rounded = _run(steps, x.double()), _run(steps, x).double()
        size = x.double().abs().nan_to_num(0) + torch.finfo(dtype).smallest_normal

        def is_close(a: Tensor, b: Tensor, tolerance: float) -> bool:
            return bool((((a - b).abs() <= tolerance * size) | (a.isnan() & b.isnan())).all())

        # The two GELUs differ by 2e-4 of the input, and constants are often given to 5 digits.
        if is_close(exact, rounded, 2 * torch.finfo(dtype).eps):
            for name, function in ACTIVATIONS.items():
                if name and is_close(exact, function(x.double()), math.ldexp(1, -16)):
                    return name
    return None


def _run(steps: tuple[Step, ...], x: Tensor) -> Tensor:
    """With float64 input, nothing is rounded."""
    values = [x]

    def operand(argument: Any) -> Any:
        if isinstance(argument, torch.dtype) and x.dtype == torch.float64:
            return x.dtype
        return values[len(argument)] if isinstance(argument, range) else argument

    for target, args, kwargs in steps:
        values.append(target(*map(operand, args), **{k: operand(v) for k, v in kwargs}))
    return values[-1]
