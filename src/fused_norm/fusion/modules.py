"""`fuse`: gives a model's norms, and the blocks that add before them, a faster `forward`.

A module stays the same object, and its class becomes a subclass of the one it had. What a norm
computes depends on dtypes and attributes that can change, so each new kind of call is probed.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.compiler import is_dynamo_compiling
from torch.jit._trace import is_tracing
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from fused_norm import _dispatch, modules
from fused_norm._extension import _C
from fused_norm.fusion import nodes, probe, residuals
from fused_norm.fusion.report import Entry, Report

Model = TypeVar("Model", bound=nn.Module)
_FUNCTIONS = "_fused_functions"  # in a norm's __dict__: from kinds of calls to what runs them


def fuse(model: Model, *, report: Report | None = None) -> Model:
    """Makes the norms of `model`, and the adds beside them, run as one kernel each. Returns it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse: model is of type {type(model).__name__}; it must be an nn.Module")
    report = report or Report()
    named = [
        (name, m) for name, m in model.named_modules() if not isinstance(m, torch.jit.ScriptModule)
    ]
    for name, module in named:
        if answer := _examine(module):
            (report.fused if answer.function else report.left).append(Entry(name, answer.remark))
            if answer.function:
                module.__class__ = _norm_class(_original(module))
    for name, module in named:
        norms = frozenset(key for key, child in module._modules.items() if _is_fused_norm(child))
        if not norms or "forward" in vars(module):
            continue
        cls, joined = _block_class(_original(module), norms)
        module.__class__ = cls
        if joined is None:
            report.left.append(Entry(name, "any add before its norms: forward cannot be read"))
        report.fused += [
            Entry(f"{name}.{n}".lstrip("."), "the add before a norm") for n in sorted(joined or ())
        ]
    return model


def _original(module: nn.Module) -> Any:
    return vars(type(module)).get("_unfused", type(module))


def _is_fused_norm(module: object) -> bool:
    return "_fused_function" in vars(type(module))


def _examine(module: nn.Module) -> probe.Answer | None:
    """What can be done for a module, if it looks like a norm at all."""
    cls = _original(module)
    home = getattr(cls.forward, "__module__", None) or ""
    builtin = home.startswith("torch.nn.") and not isinstance(module, (nn.LayerNorm, nn.RMSNorm))
    if builtin or home == modules.__name__:
        return None
    named_so = "norm" in cls.__name__.lower()  # which decides only what is reported
    if module._modules:
        lost = isinstance(module, (nn.LayerNorm, nn.RMSNorm))
        return probe.Answer(None, "it holds other modules") if lost else None
    answers = []
    for arguments in _trial_calls(module, cls):
        answers.append(answer := probe.ask(module, cls, arguments))
        if answer.function:
            hidden = "forward" in vars(module)
            return (
                probe.Answer(None, "its forward was replaced on the instance") if hidden else answer
            )
    resembling = [answer for answer in answers if answer.resembles_norm]
    return next(iter(resembling or (answers if named_so else [])), None)


def _trial_calls(module: nn.Module, cls: type[nn.Module]) -> Iterator[tuple[probe.Kind, ...]]:
    tensors = [t for t in _state(module) if t is not None and not nn.parameter.is_lazy(t)]
    if len(tensors) < sum(t is not None for t in _state(module)):
        return
    sizes = [size for tensor in tensors for size in tensor.shape[-1:]]
    for attribute in () if sizes else vars(module).values():
        sizes += attribute[-1:] if isinstance(attribute, (tuple, list)) else [attribute]
    widths = [*dict.fromkeys(size for size in [*sizes, 8] if type(size) is int and size > 1)]
    dtype = next((t.dtype for t in tensors if t.dtype in nodes.FLOATS), torch.float32)
    device = "cuda" if any(tensor.is_cuda for tensor in tensors) else "cpu"
    signature = inspect.signature(cls.forward)
    for count, rank, width in product((1, 2), (3, 4), widths[: 1 if tensors else 3]):
        try:
            signature.bind(*[None] * (1 + count))
        except TypeError:
            continue
        yield (probe.Kind(dtype, device, tuple(range(rank)), (width,)),) * count


def _state(module: nn.Module) -> tuple[Tensor | None, ...]:
    return *module._parameters.values(), *module._buffers.values()


def _subclass(cls: type[nn.Module], restore: tuple[Any, ...], **methods: Any) -> type[nn.Module]:
    """It keeps the name, by which libraries pick modules to wrap, initialise or keep together."""

    def __reduce_ex__(self: nn.Module, protocol: int) -> Any:
        state = {key: item for key, item in self.__getstate__().items() if key != _FUNCTIONS}
        return _restore, restore, state

    def _get_name(self: nn.Module) -> str:
        return f"Fused{cls._get_name(self)}"

    functools.update_wrapper(methods["forward"], cls.forward)
    namespace = {key: getattr(cls, key) for key in ("__module__", "__qualname__", "__doc__")}
    namespace |= {"_unfused": cls, "__reduce_ex__": __reduce_ex__, "_get_name": _get_name}
    metaclass: Any = type(cls)
    subclass: type[nn.Module] = metaclass(cls.__name__, (cls,), namespace | methods)
    return subclass


def _restore(cls: Any, norms: frozenset[str] | None = None) -> nn.Module:
    """Pickles name this function and hold its arguments."""
    return object.__new__(_norm_class(cls) if norms is None else _block_class(cls, norms)[0])


@functools.cache
def _norm_class(cls: type[nn.Module]) -> type[nn.Module]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Compilers get the model's own code, which they can merge with its neighbours.
        if not is_dynamo_compiling():
            inputs = (*args, *kwargs.values(), *self._parameters.values(), *self._buffers.values())
            if function := _function(self, inputs, tuple(kwargs)):
                return function(*inputs)
        return cls.forward(self, *args, **kwargs)

    def _function(
        self: nn.Module, inputs: tuple[Any, ...], keywords: tuple[str, ...], mode: str | None = None
    ) -> Any:
        kinds = _C.kinds(*inputs)
        key = kinds, keywords, mode, cls.forward
        try:
            return self.__dict__[_FUNCTIONS][key]
        except KeyError:
            functions = self.__dict__.pop(_FUNCTIONS, {})
            function = _establish(self, cls, inputs, keywords, mode)
            self.__dict__[_FUNCTIONS] = functions | ({} if kinds is None else {key: function})
            return function

    def __setattr__(self: nn.Module, name: str, value: Any) -> None:
        self.__dict__.pop(_FUNCTIONS, None)
        cls.__setattr__(self, name, value)

    return _subclass(
        cls, (cls,), forward=forward, _fused_function=_function, __setattr__=__setattr__
    )


def _establish(
    module: nn.Module,
    cls: type[nn.Module],
    inputs: tuple[Any, ...],
    keywords: tuple[str, ...],
    mode: str | None,
) -> Callable[..., Any] | None:
    arguments = inputs[: len(inputs) - len(_state(module))]
    if module._modules or is_tracing() or not arguments or arguments[0] is None:
        return None
    for tensor in inputs:
        plain = type(tensor) in (Tensor, nn.Parameter, FakeTensor) or _dispatch.is_sharded(tensor)
        if tensor is not None and not (plain and _is_dense(tensor)):
            return None
    shape = arguments[0].shape
    if not shape or not all(t is None or nodes.same_sizes(t.shape, shape) for t in arguments):
        return None
    kinds = tuple(probe.kind_of(tensor, dims=1) for tensor in arguments)
    return probe.ask(module, cls, kinds, keywords, mode).function


def _is_dense(tensor: Tensor) -> bool:
    on_device = tensor.device.type in ("cpu", "cuda")
    return on_device and tensor.layout == torch.strided and not tensor.is_nested


@functools.cache
def _block_class(
    cls: type[nn.Module], norms: frozenset[str]
) -> tuple[type[nn.Module], set[str] | None]:
    """The class, and the norms that get an add; None if that cannot be told."""
    forward, joined = residuals.rewritten(cls.forward, norms) or (None, None)
    if not joined:
        return cls, joined
    helper = {residuals.HELPER: staticmethod(_add_norm)}
    return _subclass(cls, (cls, norms), forward=forward, **helper), joined


def _add_norm(norm: Any, a: Any, b: Any, return_sum: bool) -> Any:
    """`norm(a + b)`, and that sum if asked for."""
    if not is_dynamo_compiling() and _is_fused_norm(norm):
        hooked = norm._forward_hooks or norm._forward_pre_hooks or "forward" in norm.__dict__
        if not (hooked or _global_forward_hooks or _global_forward_pre_hooks):
            inputs = (a, b, *norm._parameters.values(), *norm._buffers.values())
            if function := norm._fused_function(inputs, (), "sum" if return_sum else "add"):
                return function(*inputs)
    total = a + b
    return (norm(total), total) if return_sum else norm(total)
