"""Works around a fault of Inductor's CPU scheduler in older PyTorch.

When it merges two loops of different shapes, it forgets which writes they must wait for or precede.
An operator that it calls could then read memory after, or be read before, a write in place.
"""

from collections.abc import Iterable

import torch
from torch.fx import Node

from fused_norm.fusion import nodes

_FORGETS = torch.__version__ < "2.16"  # seen in 2.11; TorchVersion compares as a version


def is_reliable(node: Node) -> bool:
    """Whether Inductor keeps reads and writes of it in order."""
    return not (_FORGETS and nodes.value(node).is_cpu)


def may_read_late(operands: Iterable[Node]) -> bool:
    """Whether one is an input that the graph could overwrite before an operator reads it."""
    for node in filter(nodes.is_tensor, operands):
        while nodes.is_view(node) or nodes.is_identity(node):
            node = nodes.first(node)
        overwritten = any(
            user.target is torch.ops.aten.copy_.default and user.args[0] is node
            for user in node.users
        )
        if overwritten and not is_reliable(node):
            return True
    return False
