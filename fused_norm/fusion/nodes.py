"""Reads graphs of ATen operators: torch.export's, AOTAutograd's and Inductor's alike."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch._subclasses.fake_tensor import is_fake, unset_fake_temporarily
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
HALVES = FLOATS[:2]
CASTS = ("to", "_to_copy", "convert_element_type", "type_as")
_COPIES = ("clone", "contiguous", "alias", "view", "reshape", "_unsafe_view")


def name(node: object) -> str | None:
    """The operator's name. One in place counts as its plain form if nothing can tell them apart."""
    if not isinstance(node, Node):
        return None
    if node.target is operator.getitem:
        return "getitem"
    if not isinstance(node.target, OpOverload) or node.target.namespace not in ("aten", "prims"):
        return None
    text = node.target._opname
    return text[:-1] if text.endswith("_") and _could_be_plain(node) else text


def arguments(node: Node) -> dict[str, Any]:
    """By their names in the schema, with defaults."""
    assert isinstance(node.target, OpOverload)
    schema = node.target._schema.arguments
    given = {formal.name: actual for formal, actual in zip(schema, node.args, strict=False)}
    return {formal.name: formal.default_value for formal in schema} | given | node.kwargs


def first(node: Node) -> Node:
    assert isinstance(node.args[0], Node)
    return node.args[0]


def value(node: Node) -> Tensor:
    result: Tensor = node.meta["val"]
    return result


def is_tensor(node: object) -> TypeGuard[Node]:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), Tensor)


def is_float(node: object) -> bool:
    """Whether it is a dense floating-point tensor with dimensions, on the CPU or a CUDA device."""
    tensor = node.meta.get("val") if isinstance(node, Node) else None
    return (
        type(tensor) is FakeTensor
        and tensor.dtype in FLOATS
        and tensor.layout == torch.strided
        and tensor.dim() > 0
        and tensor.device.type in ("cpu", "cuda")
    )


def dtype(node: Node) -> torch.dtype:
    return value(node).dtype


def same_sizes(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whatever values their symbols take."""
    return len(a) == len(b) and all(
        statically_known_true(x == y) for x, y in zip(a, b, strict=True)
    )


def same_shape(a: Node, b: Node) -> bool:
    return same_sizes(value(a).shape, value(b).shape)


def typical(size: Any) -> int:
    """A likely value of a size or stride, for choices that any value leaves correct."""
    if isinstance(size, int):
        return size
    hint, expression = size.node.hint, size.node.expr
    return int(expression.subs(dict.fromkeys(expression.free_symbols, 8)) if hint is None else hint)


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions from the outermost in memory to the innermost."""
    strides = [typical(stride) for stride in tensor.stride()]
    telling = [s for s, size in zip(strides, tensor.shape, strict=True) if typical(size) > 1 and s]
    if telling == sorted(telling, reverse=True):
        return tuple(range(tensor.dim()))
    return tuple(sorted(range(tensor.dim()), key=lambda dim: -strides[dim]))


def users(node: Node) -> list[Node]:
    """Without the assertions of dtypes that export adds, and outputs that nothing reads."""
    return [
        user
        for user in node.users
        if user.target is not torch.ops.aten._assert_tensor_metadata.default
        and (user.users or user.target is not operator.getitem)
    ]


def users_beyond(node: Node, passes_on: Callable[[Node], bool]) -> Iterator[Node]:
    """All that read it, directly or through nodes that only pass it on."""
    for user in node.users:
        yield from users_beyond(user, passes_on) if passes_on(user) else [user]


def is_identity(node: Node) -> bool:
    """Whether it gives its argument's values, in the same dtype, shape and order in memory."""
    kind = name(node)
    if kind == "dropout":
        return is_float(node) and (not arguments(node)["train"] or arguments(node)["p"] == 0)
    if kind not in CASTS + _COPIES or not _converts(node) or dtype(node) != dtype(first(node)):
        return False
    return memory_order(value(node)) == memory_order(value(first(node)))


def is_view(node: Node) -> bool:
    """Whether it is a view of its first argument, or one of that node's several outputs."""
    return name(node) == "getitem" or getattr(node.target, "is_view", False)


def is_cast(node: Node) -> bool:
    """Whether it changes at most the dtype."""
    return is_identity(node) or (name(node) in CASTS and _converts(node))


def source(node: Node) -> Node:
    """The node before any identities."""
    return source(first(node)) if is_identity(node) else node


def unwidened(node: Node) -> Node:
    """The node before any identities and casts from half precision to float32."""
    node = source(node)
    widens = is_cast(node) and dtype(node) == torch.float32 and dtype(first(node)) in HALVES
    return source(first(node)) if widens else node


def uncast(node: Node) -> Node:
    return uncast(first(node)) if is_cast(node) else node


def following(node: Node) -> Node | None:
    """The one node that reads it, if that gives a float tensor of the same shape."""
    readers = users(node)
    fits = len(readers) == 1 and is_float(readers[0]) and same_shape(readers[0], node)
    return readers[0] if fits else None


def operands(node: object, kind: str) -> Iterator[tuple[Any, Any]]:
    """Those of a plain "add" or "mul" in both orders, or of a "sub" or "div" in theirs."""
    if not isinstance(node, Node) or name(node) != kind:
        return
    given = arguments(node)
    if given.get("alpha", 1) != 1 or given.get("rounding_mode") is not None:
        return
    yield node.args[0], node.args[1]
    if kind in ("add", "mul"):
        yield node.args[1], node.args[0]


def tensors(node: object, kind: str) -> Iterator[tuple[Node, Node]]:
    """`operands`, if both are float tensors."""
    return ((a, b) for a, b in operands(node, kind) if is_float(a) and is_float(b))


def with_number(node: object, kind: str) -> tuple[Node, float] | None:
    """The tensor and the constant of `tensor <kind> constant`."""
    for a, b in operands(node, kind):
        if is_float(a) and (found := number(b)) is not None:
            return a, found
    return None


def number(argument: Any) -> float | None:
    if isinstance(argument, (int, float)):
        return float(argument)
    if name(argument) == "scalar_tensor":
        return number(argument.args[0])
    if name(argument) == "full" and not argument.args[0]:
        return number(argument.args[1])
    return None


def constant(argument: Any) -> float | None:
    """`number`, or the value of a literal tensor without dimensions, as its dtype holds it."""
    if not isinstance(argument, Node):
        return number(argument)
    if name(argument) in ("detach", "detach_"):
        return constant(argument.args[0])
    with unset_fake_temporarily():
        if name(argument) == "lift_fresh_copy" and first(argument).op == "get_attr":
            literal = operator.attrgetter(str(first(argument).target))(argument.graph.owning_module)
            return float(literal) if literal.dim() == 0 and not is_fake(literal) else None
    found = number(argument)
    return None if found is None else rounded(found, dtype(argument))


def rounded(number: float, dtype: torch.dtype) -> Any:
    """The number as a tensor of that dtype holds it."""
    with unset_fake_temporarily():
        return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()


def equal(a: Any, b: Any) -> bool:
    """Whether two arguments hold the same values: one node, or one subtraction or mean twice."""
    if not isinstance(a, Node) or not isinstance(b, Node):
        return bool(a == b)
    a, b = unwidened(a), unwidened(b)
    return a is b or (
        name(a) in ("sub", "mean")
        and a.target is b.target
        and all(map(equal, arguments(a).values(), arguments(b).values()))
    )


def reduced_rank(node: Node) -> int | None:
    """How many last dimensions a reduction covers, if it covers only those and keeps them."""
    given = arguments(node)
    rank = value(first(node)).dim()
    dims = sorted(dim % rank for dim in given.get("dim") or ())
    trailing = dims and dims == list(range(rank - len(dims), rank))
    return len(dims) if trailing and given.get("keepdim") else None


def bases(node: Node) -> set[Node | None]:
    """It and the nodes whose memory it may share. None stands for the graph's inputs."""
    found: set[Node | None] = set()
    pending = [node]
    while pending:
        node = pending.pop()
        if node.op != "call_function":
            found.add(None)
        elif node not in found:
            found.add(node)
            pending += _aliased(node)
    return found


def _aliased(node: Node) -> Iterable[Node]:
    if not isinstance(node.target, OpOverload):
        return node.all_input_nodes
    # Schemas are silent about composite operators that return their argument, and a loaded
    # program's values no longer share storages.
    if node.target._opname in ("dropout", "type_as", "_unsafe_view"):
        return [first(node)]
    own = _storages(node)
    shared = [other for other in node.all_input_nodes if _storages(other) & own]
    return [*shared, *_annotated(node, written=False)]


def _storages(node: Node) -> set[int]:
    values = tree_leaves(node.meta.get("val"))
    return {
        t.untyped_storage()._cdata
        for t in values
        if type(t) is FakeTensor and t.layout == torch.strided
    }


def is_opaque(node: Node) -> bool:
    """Whether it is a module, a subgraph or a change of mode, of which no schema tells."""
    sizes = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
    harmless = node.target is operator.getitem or isinstance(node.meta.get("val"), sizes)
    return node.op.startswith("call") and not harmless and not isinstance(node.target, OpOverload)


def may_write(node: Node, memory: set[Node | None]) -> bool:
    if isinstance(node.target, OpOverload):
        return any(bases(tensor) & memory for tensor in _annotated(node, written=True))
    return is_opaque(node) and any(bases(tensor) & memory for tensor in node.all_input_nodes)


def _annotated(node: Node, written: bool) -> Iterable[Node]:
    """The arguments that the schema says are written, or may be aliased."""
    assert isinstance(node.target, OpOverload)
    given = arguments(node)
    found: list[Node] = []
    for formal in node.target._schema.arguments:
        if formal.alias_info is not None and (formal.alias_info.is_write or not written):
            torch.fx.map_arg(given[formal.name], found.append)
    return found


def _could_be_plain(node: Node) -> bool:
    """Whether it rounds no wider operand, and writes memory of the graph's that only it reads."""
    if not is_float(node) or not isinstance(node.args[0], Node):
        return False
    wider = any(
        is_float(other) and torch.promote_types(dtype(other), dtype(node)) != dtype(node)
        for other in node.all_input_nodes
    )
    private = all(base is not None and len(users(base)) == 1 for base in bases(first(node)))
    return private and not wider


def _converts(node: Node) -> bool:
    return (
        is_float(node)
        and is_float(node.args[0])
        and value(node).device == value(first(node)).device
        and same_shape(node, first(node))
    )
