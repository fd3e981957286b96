"""Establishes what a call of a module computes, by recording it on fake tensors."""

import logging
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fused_norm._extension import _C
from fused_norm.fusion import nodes, norm_cores
from fused_norm.fusion.guards import Guards, Read
from fused_norm.fusion.report import Report
from fused_norm.fusion.rewrite import Refused, call_directly, rewrite
from fused_norm.fusion.sandbox import Sandbox

# The keywords of a call's last arguments. Or "add": the module is called on the sum of two
# arguments. Or "sum": that sum is returned too.
Form = tuple[str, ...] | str
# What may remain around the norm: nothing here depends on sizes or strides.
_LEFTOVERS = ("add", "mul", "permute", "transpose", "clone", "contiguous", "_to_copy")


class Plan(NamedTuple):
    """What to do with every call that passes `check`."""

    # Takes the module, its own forward or None, and the arguments. Gives `function`'s, or None.
    check: Callable[..., tuple[Tensor, ...] | None]
    function: Callable[..., Any] | None  # None if the module's own code must run
    remark: str  # what it computes, or why there is no function
    resembles_norm: bool


class Plans:
    """Those of one class, so that a model's many norms are recorded once.

    A trial takes every tensor to be on the CPU, whether or not it has any memory yet.
    """

    _by_class: ClassVar[WeakValueDictionary[int, "Plans"]] = WeakValueDictionary()

    def __init__(self) -> None:
        self._plans: dict[tuple[Form, bool], deque[Plan]] = {}

    @staticmethod
    def of(cls: type) -> "Plans":
        return Plans._by_class.setdefault(id(cls), Plans())

    def find(
        self, module: nn.Module, forward: Any, form: Form, arguments: Any, trial: bool = False
    ) -> Plan | None:
        known = [*self._plans.get((form, trial), ())]
        return next((p for p in known if p.check(module, forward, arguments) is not None), None)

    def add(
        self, module: nn.Module, forward: Any, form: Form, arguments: Any, trial: bool = False
    ) -> Plan:
        plan = _plan(module, forward, form, arguments, trial)
        if not torch.compiler.is_exporting():
            self._plans.setdefault((form, trial), deque(maxlen=128)).appendleft(plan)
        return plan


def _plan(module: nn.Module, forward: Any, form: Form, arguments: Any, trial: bool) -> Plan:
    guards = Guards()
    function = None
    with isolated(), _FakeMode():
        recorder = _Recorder(guards, arguments, trial)
        sandbox = Sandbox(guards, recorder)
        try:
            result = sandbox.unwrap(_call(sandbox, module, forward, form, arguments))
            recorder.graph.output(recorder.nodes_of(result))
        except Exception as error:  # the user's code, on input that it may not be made for
            sandbox.failure = sandbox.failure or error
        resembles = any(map(norm_cores.resembles, recorder.graph.nodes))
        real = [tensor.value for tensor in recorder.inputs]
        if sandbox.failure is None:
            function, remark = _fused(recorder.graph, isinstance(form, str))
        elif isinstance(sandbox.failure, Refused):
            remark = str(sandbox.failure)
        else:
            recorder.fix_shapes()
            remark = f"a trial call raised {type(sandbox.failure).__name__}"

    names = "".join(f"{tensor.source}, " for tensor in recorder.inputs)
    if not torch.compiler.is_exporting():
        describe = _sharded_kinds if any(map(_is_sharded, real)) else _C.kinds
        guards.equal(f"{guards.constant(describe)}({names})", kinds := describe(*real))
        if function and kinds is None and not trial:
            function, remark = None, "its tensors are sharded within a row, or not all DTensors"
    check = guards.function("module, forward, arguments", f"({names})")
    return Plan(check, function, remark, resembles)


def _call(
    sandbox: Sandbox, module: nn.Module, forward: Any, form: Form, arguments: tuple[Any, ...]
) -> Any:
    guards = sandbox.guards
    receiver, function = (
        sandbox.wrap(Read(*x)) for x in (("module", module), ("forward", forward))
    )
    if function is None and (found := guards.inherited(type(module), "forward")):
        function = sandbox.wrap(found)
        if type(found.value) is not FunctionType:
            raise Refused("its forward is no plain function")
    guards.equal("len(arguments)", len(arguments))
    given = [sandbox.wrap(Read(f"arguments[{i}]", item)) for i, item in enumerate(arguments)]
    if isinstance(form, str):
        sandbox.require_bare_call(Read("module", module))
        result = function(receiver, total := given[0] + given[1])
        return (result, total) if form == "sum" else result
    count = len(given) - len(form)
    return function(receiver, *given[:count], **dict(zip(form, given[count:], strict=True)))


def _fused(graph: Graph, adds: bool) -> tuple[Callable[..., Any] | None, str]:
    rewrite(graph, report := Report())
    fused = graph.find_nodes(op="call_function", target=torch.ops.fused_norm.norm.default)
    if len(fused) != 1 or (adds and nodes.arguments(fused[0])["skip"] is None):
        return None, report.left[0].what if report.left else "it is not one norm"
    call_directly(graph)
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload):
            if node.target._schema.is_mutable:
                return None, "it writes to a tensor in place"
            if nodes.name(node) not in _LEFTOVERS:
                return None, f"it also computes {node.target._opname}"
    return GraphModule(nn.Module(), graph).forward, report.fused[0].what


def _is_sharded(tensor: Tensor) -> bool:
    return type(tensor) is getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def _sharded_kinds(*tensors: Any) -> Any:
    """`_C.kinds` for DTensors whose rows are whole, which the stock code leaves where they are."""
    for tensor in tensors:
        if not _is_sharded(tensor) or any(
            p.is_partial() or p.is_shard(tensor.ndim - 1) for p in tensor.placements
        ):
            return None
    return _C.kinds(*(t._local_tensor for t in tensors)), [t.placements for t in tensors]


class _FakeMode(FakeTensorMode):
    # Otherwise, without a GPU, PyTorch registers a fake CUDA device for the whole process.
    avoid_device_init = False


@contextmanager
def isolated() -> Iterator[None]:
    """Hides fake work from the caller's modes, tracer and profiler, and from PyTorch's log."""

    def reject(_: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger("torch._subclasses.fake_tensor")
    grad = torch.is_grad_enabled()
    logger.addFilter(reject)
    torch._C._autograd._enable_record_function(False)
    try:
        with (
            torch._C.DisableTorchFunction(),
            _disable_current_modes(),
            torch._guards.tracing(None),
            torch.inference_mode(False),
            torch.set_grad_enabled(grad),
        ):
            yield
    finally:
        torch._C._autograd._enable_record_function(True)
        logger.removeFilter(reject)


class _Recorder(TorchDispatchMode):
    """The sandbox's tensors. `_C.kinds` guards what is known of them, and other sizes are hidden.

    make_fx would patch nn.Module for every thread while it traces.
    """

    def __init__(self, guards: Guards, arguments: tuple[Any, ...], trial: bool) -> None:
        super().__init__()
        self.guards, self.trial = guards, trial
        self.arguments = [item for item in arguments if issubclass(type(item), Tensor)]
        self.graph = Graph()
        self.inputs: list[Read] = []
        self.by_id: dict[int, Node] = {}
        self.fixed: set[int] = set()  # the fake tensors whose whole shape is guarded
        self.moved = False  # whether a last dimension may have been a leading one
        self.made_contiguous = False

    def admit(self, real: Read) -> Tensor:
        tensor = real.value
        traced = type(tensor) is FakeTensor and (self.trial or torch.compiler.is_exporting())
        if not (type(tensor) in (Tensor, nn.Parameter) or traced or _is_sharded(tensor)):
            raise Refused(f"it has a tensor of type {type(tensor).__name__}")
        self.inputs.append(real)
        device = torch.device("cpu") if self.trial else tensor.device
        if tensor.layout != torch.strided or tensor.is_nested or device.type not in ("cpu", "cuda"):
            raise Refused("it has a tensor that is not dense, or not on the CPU or a CUDA device")
        if device.type == "cuda" and len(self.inputs) == 1:
            self.guards.equal(f"{real.source}.get_device()", device.index)
        if not all(isinstance(size, int) for size in tensor.shape[-1:]):
            raise Refused("the width is dynamic")

        shape = [nodes.typical(size) for size in tensor.shape]
        is_argument = any(tensor is item for item in self.arguments)
        if is_argument:
            # A size of 1 or 0 would hide a dimension's place in memory from the patterns.
            for dim in range(-len(shape), -1):
                sizes = [t.shape[dim] for t in self.arguments if t.dim() >= -dim]
                shape[dim] = shape[dim] if max(map(nodes.typical, sizes)) > 1 else 2
        elif len(shape) > 1:
            self.guards.equal(f"{real.source}.shape", tensor.shape)
        order = list(range(len(shape)))
        if not tensor.is_contiguous():
            order.sort(key=lambda dim: -nodes.typical(tensor.stride(dim)))
            shape = [max(size, 2) for size in shape[:-1]] + shape[-1:] if is_argument else shape
        fake = torch.empty_permuted(shape, order, dtype=tensor.dtype, device=device)
        if not is_argument:
            self.fixed.add(id(fake))
        last = [None, *self.graph.find_nodes(op="placeholder")][-1]
        with self.graph.inserting_after(last) if last else self.graph.inserting_before():
            self._bind(self.graph.placeholder(f"input_{len(self.inputs)}"), fake)
        return fake

    def describe(self, fake: Tensor, name: str) -> Any:
        if name in (
            "dtype",
            "ndim",
            "layout",
            "device",
            "is_cuda",
            "is_cpu",
            "is_meta",
            "is_nested",
        ):
            return getattr(fake, name)
        if name == "mT":
            return self.compute(torch._C.TensorBase.transpose, (fake, -2, -1), {})
        if name != "shape":
            raise Refused(f"it reads a tensor's {name}")
        if id(fake) in self.fixed or fake.dim() == 0:
            return fake.shape
        if self.moved:
            self.fix_shapes()
        return (*[None] * (fake.dim() - 1), fake.shape[-1])

    def compute(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        self.made_contiguous |= name == "contiguous" or "memory_format" in kwargs
        if self.made_contiguous and (name.startswith("__i") or name.rstrip("_") == name[:-1]):
            raise Refused("it writes to what is a copy or not, depending on strides")
        with self:
            result = function(*args, **kwargs)
        reshapes = name in ("permute", "transpose", "movedim", "swapaxes")
        reduces = name in ("mean", "sum", "var", "var_mean") and not kwargs.get("keepdim")
        self.moved |= reshapes or reduces
        return result

    def fix_shapes(self) -> None:
        for source, tensor in self.inputs:
            if not tensor.is_nested and not torch.compiler.is_exporting():
                self.guards.equal(f"{source}.shape", tensor.shape)

    def nodes_of(self, values: Any) -> Any:
        return map_aggregate(values, lambda x: self.by_id[id(x)] if isinstance(x, Tensor) else x)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, (Tensor, tuple, list)):
            node = self.graph.call_function(func, self.nodes_of(args), self.nodes_of(kwargs or {}))
            self._bind(node, result)
        return result

    def _bind(self, node: Node, result: Any) -> None:
        node.meta["val"] = result  # which also keeps its id from being used again
        self.by_id[id(result)] = node
        for index, item in enumerate(result if isinstance(result, (tuple, list)) else ()):
            self._bind(self.graph.call_function(operator.getitem, (node, index)), item)
