"""What a pattern hands to the rewriter."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch._ops import OpOverload
from torch.fx import Node


@dataclass(frozen=True)
class Call:
    """A node that does not exist yet. Its arguments may be nodes or further calls."""

    target: Callable[..., Any]
    args: tuple[Any, ...]


@dataclass(frozen=True)
class Match:
    description: str
    target: OpOverload
    arguments: dict[str, Any]
    result: Node
    # A value on the way that the operator can return too, given `return_sum`.
    sum: Node | None = None
    # Why the operator's result could differ from the graph's by more than its last places.
    flaw: str | None = None

    def inputs(self) -> list[Node]:
        return nodes_in(list(self.arguments.values()))


def nodes_in(argument: Any) -> list[Node]:
    if isinstance(argument, Call):
        return nodes_in(argument.args)
    if isinstance(argument, (list, tuple)):
        return [node for item in argument for node in nodes_in(item)]
    return [argument] if isinstance(argument, Node) else []
