"""Establishes what a module computes, by running a stand-in for it on fake tensors.

The stand-in's leading sizes are unknown to it, so that code which branches on them, or on values,
fails instead of being recorded for one case.
"""

import logging
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import lru_cache
from threading import Thread
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from fused_norm.fusion import nodes, norm_cores
from fused_norm.fusion.report import Report
from fused_norm.fusion.rewrite import Refused, call_directly, rewrite

_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, Enum)
# What may remain around the norm: nothing here depends on sizes or strides.
_LEFTOVERS = ("add", "mul", "permute", "transpose", "clone", "contiguous", "_to_copy")


class Kind(NamedTuple):
    """A tensor without its data. An argument's `shape` is its last size alone."""

    dtype: torch.dtype
    device: str
    order: tuple[int, ...]
    shape: tuple[int, ...]


class Question(NamedTuple):
    """All that a probe sees of a module and a call."""

    cls: type[nn.Module]
    forward: Callable[..., Any]
    attributes: tuple[tuple[str, Any], ...]
    parameters: tuple[tuple[str, Kind | None], ...]
    buffers: tuple[tuple[str, Kind | None], ...]
    arguments: tuple[Kind | None, ...]  # all of one shape
    keywords: tuple[str, ...]  # of the last arguments
    autocast: torch.dtype | None
    # "add": the module is called on the sum of two arguments. "sum": that is returned too.
    mode: str | None


class Answer(NamedTuple):
    # Takes the arguments, the parameters and the buffers. None if the module's own code must run.
    function: Callable[..., Any] | None
    remark: str  # what it computes, or why there is no function
    resembles_norm: bool = True


class _FakeMode(FakeTensorMode):
    # To do that without a GPU, PyTorch 2.11 registers a guard that dangles once this thread ends.
    avoid_device_init = False


class _Unwatched:
    """Stands for an attribute that could change without the module's knowing."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Refused(f"it uses {self.name}, which is no parameter, buffer or plain value")

    __getattr__ = __call__ = __bool__ = __eq__ = __getitem__ = __iter__ = __len__ = _refuse


def kind_of(tensor: Tensor | None, dims: int | None = None) -> Kind | None:
    if tensor is None:
        return None
    order = tuple(range(tensor.dim())) if tensor.is_contiguous() else nodes.memory_order(tensor)
    shape = tuple(int(size) for size in tensor.shape[-dims if dims else 0 :])
    return Kind(tensor.dtype, "cuda" if tensor.is_cuda else "cpu", order, shape)


def ask(
    module: nn.Module,
    cls: type[nn.Module],
    arguments: tuple[Kind | None, ...],
    keywords: tuple[str, ...] = (),
    mode: str | None = None,
) -> Answer:
    """What `cls.forward` computes for `module`, which has no children."""
    assert arguments[0] is not None
    device = arguments[0].device
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    attributes = tuple((k, _frozen(v)) for k, v in vars(module).items() if k not in _BOOKKEEPING)
    parameters, buffers = (
        tuple((name, kind_of(tensor)) for name, tensor in tensors.items())
        for tensors in (module._parameters, module._buffers)
    )
    question: Any = Question(
        cls, cls.forward, attributes, parameters, buffers, arguments, keywords, autocast, mode
    )
    return _answer(question)


def _frozen(attribute: Any) -> Any:
    if isinstance(attribute, (tuple, list)) and all(isinstance(a, _PLAIN) for a in attribute):
        return tuple(attribute)
    return attribute if isinstance(attribute, _PLAIN) else _Unwatched


@lru_cache(maxsize=4096)
def _answer(question: Question) -> Answer:
    # A new thread has none of the caller's modes and transforms. Only export's tracer is global.
    answers: list[Answer] = []
    thread = Thread(target=lambda: answers.append(_probe(question)))
    with _quiet(), disable_proxy_modes_tracing():
        thread.start()
        thread.join()
    return answers[0]


@contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch logs the errors that many probes end in."""
    names = ("torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes")
    loggers = [logging.getLogger(name) for name in (*names, "torch.fx.experimental.recording")]

    def reject(_: logging.LogRecord) -> bool:
        return False

    for logger in loggers:
        logger.addFilter(reject)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(reject)


def _probe(question: Question) -> Answer:
    recorder = _Recorder()
    graph, report = recorder.graph, Report()
    try:
        _record(question, recorder)
        failure = None
    except Refused as refusal:
        failure = str(refusal)
    except GuardOnDataDependentSymNode:
        failure = "what it computes depends on its input's sizes or values"
    except Exception as error:  # the user's code, on input that it may not be made for
        failure = f"a trial call raised {type(error).__name__}"
    resembles = any(map(norm_cores.resembles, graph.nodes))
    if failure:
        return Answer(None, failure, resembles)

    rewrite(graph, report)
    fused = graph.find_nodes(op="call_function", target=torch.ops.fused_norm.norm.default)
    if len(fused) != 1:
        return Answer(None, report.left[0].what if report.left else "it is not one norm", resembles)
    call_directly(graph)
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload) and nodes.name(node) not in _LEFTOVERS:
            return Answer(None, f"it also computes {node.target._opname}")
    return Answer(GraphModule(nn.Module(), graph).forward, report.fused[0].what)


def _record(question: Question, recorder: "_Recorder") -> None:
    environment = ShapeEnv()
    lead = question.arguments[0]
    assert lead is not None
    state = [kind for _, kind in question.parameters + question.buffers]
    # Sizes that a weight must match are known.
    known = max(
        [lead.shape, *(k.shape for k in state if k and k.shape[-1:] == lead.shape)], key=len
    )
    known = known[-len(lead.order) :]
    unknown = {d: environment.create_unbacked_symint() for d in range(len(lead.order))}
    for size in unknown.values():
        torch._check(size >= 1)
    shape = [
        known[d - len(unknown)]
        if len(unknown) - d <= len(known) and known[d - len(unknown)] > 1
        else size
        for d, size in unknown.items()
    ]
    shape[-1] = lead.shape[0]

    def fake(kind: Kind | None, shape: Any = None) -> Tensor | None:
        tensor = kind and torch.empty_permuted(
            shape or kind.shape, kind.order, dtype=kind.dtype, device=kind.device
        )
        recorder.add_input(tensor)
        return tensor

    autocast = torch.autocast(lead.device, question.autocast, question.autocast is not None)
    with _FakeMode(shape_env=environment), torch.no_grad(), autocast:
        arguments: list[Any] = [fake(kind, shape) for kind in question.arguments]
        module = object.__new__(question.cls)
        nn.Module.__init__(module)
        vars(module).update(
            {k: _Unwatched(k) if v is _Unwatched else v for k, v in question.attributes}
        )
        vars(module)["_parameters"] = {name: fake(kind) for name, kind in question.parameters}
        vars(module)["_buffers"] = {name: fake(kind) for name, kind in question.buffers}
        before = _identities(module)
        with recorder:
            if question.mode:
                arguments = [arguments[0] + arguments[1]]
            count = len(arguments) - len(question.keywords)
            keywords = dict(zip(question.keywords, arguments[count:], strict=True))
            result = question.forward(module, *arguments[:count], **keywords)
    if _identities(module) != before:
        raise Refused("it changes its own attributes")
    recorder.graph.output(
        recorder.nodes_of((result, arguments[0]) if question.mode == "sum" else result)
    )


def _identities(module: nn.Module) -> dict[str, int]:
    return {k: id(v) for k, v in (vars(module) | module._parameters | module._buffers).items()}


class _Recorder(TorchDispatchMode):
    """make_fx would patch nn.Module for every thread while it traces."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        self.by_id: dict[int, Node] = {}

    def add_input(self, tensor: Tensor | None) -> None:
        self._bind(self.graph.placeholder(f"input_{len(self.graph.nodes)}"), tensor)

    def nodes_of(self, values: Any) -> Any:
        def node_of(item: Any) -> Any:
            if isinstance(item, Tensor) and id(item) in self.by_id:
                return self.by_id[id(item)]
            if isinstance(item, (*_PLAIN, torch.layout, torch.memory_format)):
                return item
            raise Refused("it computes with its input's sizes, or with tensors from elsewhere")

        return map_aggregate(values, node_of)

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
