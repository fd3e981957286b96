"""Runs a `forward` so that it can change nothing, and everything that it reads gets a guard.

Code reaches the world through its arguments, globals, builtins, closure and defaults. Here each of
those gives it an immutable value or a stand-in, and a stand-in allows only what is listed below.
"""

import builtins
import dis
import math
import sys
from abc import ABCMeta
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from enum import Enum
from functools import partial
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor, nn

from fused_norm.fusion.guards import Guards, Read
from fused_norm.fusion.rewrite import Refused


def _members(owner: object, names: str) -> set[int]:
    return {id(getattr(owner, name)) for name in names.split() if hasattr(owner, name)}


_SINGLETONS = (NoneType, bool, torch.dtype, torch.memory_format, torch.layout)
_PLAIN = (*_SINGLETONS, int, float, str, torch.device, torch.Size)
_CONTEXTS = (torch.autocast, torch.no_grad, nullcontext)
_METHODS = (FunctionType, MethodDescriptorType, WrapperDescriptorType)
_OPERATORS = [
    f"__{form}{name}__" for name in ("add", "sub", "mul", "truediv", "pow") for form in ("", *"ri")
]
# Operators whose meaning does not depend on sizes.
_OPERATIONS = " ".join(_OPERATORS) + (
    " __idiv__ add add_ sub sub_ mul mul_ div div_ multiply divide true_divide neg pow pow_ square"
    " sqrt sqrt_ rsqrt rsqrt_ reciprocal reciprocal_ exp sigmoid silu mean sum var var_mean"
    " layer_norm native_layer_norm rms_norm to type type_as half bfloat16 float double"
    " clone contiguous permute transpose movedim swapaxes"
)
_ON_TENSORS = set().union(
    *(
        _members(owner, _OPERATIONS)
        for owner in (torch._C.TensorBase, torch._C._VariableFunctions, torch._C._nn)
    )
)
# These treat a stand-in as they treat any object, so it sees all that they do to it.
_PURE = (
    _members(builtins, "abs all any bool enumerate float int len list max min range reversed")
    | _members(builtins, "round slice sum tuple zip")
    | _members(math, "pow prod sqrt")
)
_SETTINGS = _members(
    torch._C,
    "is_autocast_enabled get_autocast_dtype is_grad_enabled get_default_dtype _is_tracing",
)
_OVERRIDE_TESTS = _members(
    torch._C, "_has_torch_function _has_torch_function_unary _has_torch_function_variadic"
)
# What these do would pass the stand-ins by.
_UNSEEN = ("STORE_GLOBAL", "DELETE_GLOBAL", "MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE")


class Tensors(Protocol):
    """What becomes of the tensors."""

    def admit(self, real: Read) -> Tensor:
        """The fake tensor for one that the code has reached."""

    def describe(self, fake: Tensor, name: str) -> Any:
        """An attribute such as `dtype`. A size that may vary is None."""

    def compute(self, function: Any, args: Any, kwargs: Any) -> Any: ...


class _StandIn:
    """Hands everything that is done to it to its sandbox."""

    __slots__ = ("act",)


def _forwarder(name: str) -> Callable[..., Any]:
    def method(self: _StandIn, /, *args: Any, **kwargs: Any) -> Any:
        return object.__getattribute__(self, "act")(self, name, args, kwargs)

    return method


for _name in _OPERATORS + [
    f"__{name}__"
    for name in (
        *("getattribute", "setattr", "delattr", "call", "enter", "exit", "repr", "hash", "bool"),
        *("len", "iter", "contains", "getitem", "setitem", "delitem", "index", "float", "neg"),
        *("eq", "ne", "lt", "le", "gt", "ge"),
    )
]:
    setattr(_StandIn, _name, _forwarder(_name))


class _Meaning(NamedTuple):
    """What a stand-in stands for. `source` is empty for what the code has made itself."""

    source: str
    value: Any
    fake: Tensor | None = None


class _Bound(NamedTuple):
    function: Any
    receiver: Any


class _Super(NamedTuple):
    after: type
    receiver: Any


class _Shape(tuple[Any, ...]):
    """A `torch.Size` that holds stand-ins."""


class _Globals(dict[str, Any]):
    look_up: Callable[[str], Any]

    def __missing__(self, name: str) -> Any:
        return self.look_up(name)


def _is_pytorchs(function: object) -> bool:
    """Whether it is one of nn.Module's own methods. Export's wrappers of them add nothing."""
    if type(function) is FunctionType and torch.compiler.is_exporting():
        function = getattr(function, "__wrapped__", function)
    return type(function) is FunctionType and function.__globals__ is vars(nn.modules.module)


class Sandbox:
    def __init__(self, guards: Guards, tensors: Tensors) -> None:
        self.guards = guards
        self.tensors = tensors
        self.failure: Exception | None = None  # the first, which the code may have caught
        self._meanings: dict[int, _Meaning] = {}  # by the id of a stand-in
        self._stand_ins: dict[int, Any] = {}  # by the id of what it stands for

    def wrap(self, read: Read) -> Any:
        """What the code gets for a value."""
        guards, value, kind = self.guards, read.value, type(read.value)
        by_identity = (*_SINGLETONS, *_METHODS, BuiltinFunctionType, ModuleType, type, Enum)
        if issubclass(kind, by_identity):
            name = guards.constant(value)
            if name != read.source:
                guards.same(read.source, value)
            return value if kind in _SINGLETONS else self._stand_in(_Meaning(name, value))
        name = guards.variable(read.source)
        guards.same(f"type({name})", kind)
        if _is_plain(value):
            guards.equal(name, value)
            return value
        if kind is tuple:
            return tuple(self._elements(_Meaning(name, value)))
        for other in self._meanings.values():
            if other.source not in ("", name) and type(other.value) is kind:
                guards.require(f"{name} is {'' if other.value is value else 'not '}{other.source}")
        is_new_tensor = issubclass(kind, Tensor) and id(value) not in self._stand_ins
        fake = self.tensors.admit(Read(name, value)) if is_new_tensor else None
        return self._stand_in(_Meaning(name, value, fake))

    def unwrap(self, item: Any) -> Any:
        """Fake tensors and plain values, for what the code passes to an operator or returns."""
        if type(item) in (tuple, list, _Shape):
            return (list if type(item) is list else tuple)(map(self.unwrap, item))
        meaning = self._meaning(item)
        if meaning.fake is not None:
            return meaning.fake
        if type(meaning.value) is list:
            return self.unwrap(self._elements(meaning))
        return item if _is_plain(item) else self._refuse(meaning)

    def require_bare_call(self, module: Read) -> None:
        """Refuses unless calling the module does nothing but call its `forward`."""
        guards = self.guards
        for name in ("__call__", "_call_impl", "_compiled_call_impl"):
            own = None if name == "__call__" else guards.own(module, name)
            found = own or guards.inherited(type(module.value), name)
            assert found is not None
            guards.same(*found)
            if found.value is not None and not _is_pytorchs(found.value):
                raise Refused("the module has a __call__ of its own")
        for owner, prefix in ((module, ""), (Read("", nn.modules.module), "_global")):
            for name in ("_forward_pre_hooks", "_forward_hooks"):
                hooks = guards.own(owner, prefix + name)
                assert hooks is not None
                guards.require(hooks.source if hooks.value else f"not {hooks.source}")
                if hooks.value:
                    raise Refused("a hook must see the module's input")

    def _stand_in(self, meaning: _Meaning) -> Any:
        if id(meaning.value) not in self._stand_ins:
            stand_in = _StandIn()
            object.__setattr__(stand_in, "act", partial(self._noting, self._act))
            self._meanings[id(stand_in)] = meaning
            for value in (meaning.value, meaning.fake):
                if value is not None:
                    self._stand_ins[id(value)] = stand_in
        return self._stand_ins[id(meaning.value)]

    def _made(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._made, value))
        fake = value if isinstance(value, Tensor) else None
        return value if _is_plain(value) else self._stand_in(_Meaning("", value, fake))

    def _constant(self, value: Any) -> Any:
        return self.wrap(Read(self.guards.constant(value), value))

    def _meaning(self, item: Any) -> _Meaning:
        return self._meanings.get(id(item)) or _Meaning("", item)

    def _elements(self, sequence: _Meaning) -> list[Any]:
        name = sequence.source
        self.guards.equal(f"len({name})", len(sequence.value))
        return [self.wrap(Read(f"{name}[{i}]", item)) for i, item in enumerate(sequence.value)]

    def _refuse(self, meaning: _Meaning) -> NoReturn:
        if meaning.fake is not None or type(meaning.value) in (object, _Shape):
            raise Refused("what it computes depends on its input's sizes or values")
        raise Refused(f"it uses an object of type {type(meaning.value).__name__}")

    def _noting(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            self.failure = self.failure or error
            raise

    def _act(self, item: Any, action: str, args: Any, kwargs: Any) -> Any:
        meaning = self._meaning(item)
        kind = type(meaning.value)
        if action == "__call__":
            return self._call(meaning, args, kwargs)
        if action == "__getattribute__":
            return self._getattr(item, *args)
        if action in ("__setattr__", "__delattr__", "__setitem__", "__delitem__"):
            raise Refused("it writes to an attribute or an item")
        if meaning.fake is not None and action in (*_OPERATORS, "__neg__"):
            return self._getattr(item, action)(*args)
        if kind is list and action in ("__len__", "__iter__", "__getitem__"):
            return getattr(self._elements(meaning), action)(*args)
        if kind in _CONTEXTS and not meaning.source:
            return self._made(getattr(meaning.value, action)(*args))
        if action == "__getitem__" and meaning.source and meaning.fake is None:
            method = self.guards.inherited(kind, action)
            if method and type(method.value) is FunctionType:
                return self.wrap(method)(item, *args)
        if action in ("__eq__", "__ne__"):
            both = meaning.value, self._meaning(args[0]).value
            methods = [self.guards.inherited(type(value), action) for value in both]
            if meaning.source and all(m and m.value is vars(object)[action] for m in methods):
                return (item is args[0]) == (action == "__eq__")
        self._refuse(meaning)

    # Attributes

    def _getattr(self, item: Any, name: str, *default: Any) -> Any:
        if found := self._attribute(item, name) or default:
            return found[0]
        raise AttributeError(name)

    def _attribute(self, item: Any, name: str) -> tuple[Any, ...]:
        """Python's rules of look-up. Gives the attribute in a tuple, which is empty without one."""
        guards, meaning = self.guards, self._meaning(item)
        value, kind = meaning.value, type(meaning.value)
        if name == "__class__":
            return (self._type(item),)
        if meaning.fake is not None:
            return (self._tensor_attribute(item, meaning, name),)
        if kind is _Super:
            cls = type(self._meaning(value.receiver).value)
            found = guards.inherited(cls, name, value.after)
            return (self._bind(found, value.receiver, cls),) if found else ()
        if value is torch.backends.cudnn and name == "enabled":  # F.layer_norm reads it
            return (self._setting(torch._C._get_cudnn_enabled),)
        if not meaning.source or not self._is_builtin(guards.inherited(kind, "__getattribute__")):
            self._refuse(meaning)

        found = guards.inherited(kind, name)
        if issubclass(kind, type):
            if found and name == "__name__":
                return (self.wrap(Read(f"{meaning.source}.__name__", value.__name__)),)
            if not found and (found := guards.inherited(value, name)):
                return (self._bind(found, None, value),)
            self._refuse(meaning)
        overrides = found and hasattr(type(found.value), "__set__")
        if found and not overrides:
            guards.same(f"type({found.source})", type(found.value))
        if not overrides and (own := guards.own(Read(meaning.source, value), name)):
            return (self.wrap(own),)
        if found:
            return (self._bind(found, item, kind),)
        fallback = guards.inherited(kind, "__getattr__")
        if fallback:
            guards.same(*fallback)
            if _is_pytorchs(fallback.value):
                return self._registered(Read(meaning.source, value), name)
        return self._refuse(meaning) if fallback or issubclass(kind, ModuleType) else ()

    def _is_builtin(self, method: Read | None) -> bool:
        return bool(method and type(method.value) is WrapperDescriptorType)

    def _registered(self, module: Read, name: str) -> tuple[Any, ...]:
        """nn.Module's `__getattr__`."""
        for key in ("_parameters", "_buffers", "_modules"):
            if table := self.guards.own(module, key):
                self.guards.same(f"type({self.guards.variable(table.source)})", type(table.value))
                if type(table.value) not in (dict, OrderedDict):
                    self._refuse(_Meaning(*table))
                if found := self.guards.entry(table, name):
                    return (self.wrap(found),)
        return ()

    def _bind(self, found: Read, receiver: Any, cls: type) -> Any:
        """A class's attribute, as `receiver` or the class gives it."""
        value, kind = found.value, type(found.value)
        if kind in _METHODS:
            function = self.wrap(found)
            return function if receiver is None else self._made(_Bound(function, receiver))
        if not hasattr(kind, "__get__"):
            return self.wrap(found)
        self.guards.same(*found)
        if kind is property and receiver is not None:
            return self._constant(value.fget)(receiver)
        if kind is staticmethod:
            return self._constant(value.__func__)
        if kind is classmethod:
            return self._made(_Bound(self._constant(value.__func__), self._constant(cls)))
        self._refuse(_Meaning(*found))

    def _tensor_attribute(self, item: Any, meaning: _Meaning, name: str) -> Any:
        assert meaning.fake is not None
        cls = nn.Parameter if type(meaning.value) is nn.Parameter else Tensor
        if not (found := self.guards.inherited(cls, name)):
            raise Refused(f"it reads a tensor's {name}")
        if type(found.value) is not GetSetDescriptorType:
            return self._bind(found, item, cls)
        return self._described(meaning.fake, name)

    def _described(self, fake: Tensor, name: str) -> Any:
        value = self.tensors.describe(fake, name)
        if type(value) is tuple:
            return _Shape(self._made(object()) if size is None else size for size in value)
        return self._made(value)

    # Calls

    def _call(self, meaning: _Meaning, args: Any, kwargs: Any) -> Any:
        function, kind = meaning.value, type(meaning.value)
        if kind is FunctionType:
            return self._run(function, args, kwargs)
        if kind is _Bound:
            return function.function(function.receiver, *args, **kwargs)
        if kind is MethodType:
            method, receiver = (
                self.wrap(Read(f"{meaning.source}.{name}", getattr(function, name)))
                for name in ("__func__", "__self__")
            )
            return method(receiver, *args, **kwargs)
        if issubclass(kind, nn.Module):
            self.require_bare_call(Read(meaning.source, function))
            return self._stand_ins[id(function)].forward(*args, **kwargs)
        if kind is type and issubclass(function, nn.Module) and not (args or kwargs):
            return self._stateless(function)
        if id(function) in _PURE:
            return function(*args, **kwargs)
        if id(function) in _OVERRIDE_TESTS:
            return False  # fused code runs only where nothing overrides PyTorch's functions
        if special := _SPECIAL.get(id(function)):
            return special(self, *args, **kwargs)
        is_context = any(function is cls for cls in _CONTEXTS)
        if not (is_context or id(function) in _ON_TENSORS or id(function) in _SETTINGS):
            if kind in (BuiltinFunctionType, *_METHODS, type):
                raise Refused(f"it also calls {function.__name__}")
            self._refuse(meaning)
        args, kwargs = self.unwrap(args), {key: self.unwrap(item) for key, item in kwargs.items()}
        if id(function) in _SETTINGS:
            return self._setting(function, *args, **kwargs)
        if is_context:
            return self._made(function(*args, **kwargs))
        return self._made(self.tensors.compute(function, args, kwargs))

    def _run(self, function: Any, args: Any, kwargs: Any) -> Any:
        guards, code = self.guards, function.__code__
        name = guards.constant(function)
        guards.same(f"{name}.__code__", code)
        if any(_escapes(code, code.co_freevars)):
            raise Refused("it writes to an outer variable, or has a match statement")
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        outer = {
            key: self.wrap(Read(f"{guards.constant(cell)}.cell_contents", cell.cell_contents))
            for key, cell in cells.items()
        }

        def look_up(key: str) -> Any:
            for table in (function.__globals__, function.__builtins__):
                if found := guards.entry(Read(guards.constant(table), table), key):
                    if found.value is not super:
                        return self.wrap(found)
                    guards.same(*found)
                    return lambda *given: self._super(*(given or (outer["__class__"], args[0])))
            raise NameError(key)

        names = _Globals(__builtins__={"__import__": partial(self._noting, self._import)})
        names.look_up = partial(self._noting, look_up)
        copy = FunctionType(code.replace(), names, closure=tuple(map(CellType, outer.values())))
        if function.__defaults__ and len(args) < code.co_argcount:
            copy.__defaults__ = self.wrap(Read(f"{name}.__defaults__", function.__defaults__))
        if table := function.__kwdefaults__:
            guards.same(f"{name}.__kwdefaults__", table)
            copy.__kwdefaults__ = {
                key: self.wrap(Read(f"{name}.__kwdefaults__[{key!r}]", value))
                for key, value in table.items()
            }
        return copy(*args, **kwargs)

    def _stateless(self, cls: type[nn.Module]) -> Any:
        """A new module, such as the activation that transformers' gated norms make at each call."""
        # Once Dynamo has run, nn.Module's `__init__` is a wrapper of Dynamo's.
        for name, plain in (("__new__", object.__new__), ("__init__", nn.Module.__init__)):
            found = self.guards.inherited(cls, name)
            assert found is not None
            self.guards.same(*found)
            if found.value is not plain:
                raise Refused(f"it makes a {cls.__name__}")
        return self._constant(cls())

    def _item(self, table: Any, key: Any) -> Any:
        meaning, key = self._meaning(table), self.unwrap(key)
        get, known = self.guards.constant(dict.get), self.guards.constant(key)
        found = self.wrap(Read(f"{get}({meaning.source}, {known})", dict.get(meaning.value, key)))
        return self._refuse(meaning) if found is None else found

    def _import(self, name: str, _: Any, __: Any, members: Any, level: int) -> Any:
        modules = Read(self.guards.constant(sys.modules), sys.modules)
        if level or not self.guards.entry(modules, name):
            raise Refused(f"it imports {name}")
        name = name if members else name.partition(".")[0]
        return self.wrap(Read(f"{modules.source}[{name!r}]", sys.modules[name]))

    def _setting(self, function: Any, *args: Any) -> Any:
        call = f"{self.guards.constant(function)}({', '.join(map(self.guards.constant, args))})"
        return self.wrap(Read(call, function(*args)))

    def _super(self, after: Any, receiver: Any) -> Any:
        return self._made(_Super(self._meaning(after).value, receiver))

    def _type(self, item: Any) -> Any:
        meaning = self._meaning(item)
        if meaning.source or _is_plain(item) or type(item) in (tuple, list, dict):
            return self._constant(type(meaning.value))
        return self._refuse(meaning) if meaning.fake is None else self._constant(Tensor)

    def _isinstance(self, item: Any, classes: Any) -> bool:
        if type(classes) is tuple:
            return any(self._isinstance(item, cls) for cls in classes)
        meaning, cls = self._meaning(item), self._meaning(classes).value
        if type(cls) not in (type, ABCMeta, type(Tensor), type(nn.Parameter)):
            self._refuse(_Meaning("", cls))
        if not meaning.source:
            return issubclass(self._meaning(self._type(item)).value, cls)
        answer = isinstance(meaning.value, cls)
        self.guards.same(f"isinstance({meaning.source}, {self.guards.constant(cls)})", answer)
        return answer

    def _size(self, tensor: Any, dim: int | None = None) -> Any:
        return tensor.shape if dim is None else tensor.shape[dim]


_SPECIAL: dict[int, Callable[..., Any]] = {
    id(dict.__getitem__): Sandbox._item,
    id(type): Sandbox._type,
    id(isinstance): Sandbox._isinstance,
    id(getattr): Sandbox._getattr,
    id(hasattr): lambda sandbox, item, name: bool(sandbox._attribute(item, name)),
    id(torch._C.TensorBase.size): Sandbox._size,
    id(torch._C.TensorBase.dim): lambda _, tensor: tensor.ndim,
    id(torch._C.TensorBase.is_floating_point): lambda _, tensor: tensor.dtype.is_floating_point,
    id(torch.finfo): lambda sandbox, dtype: torch.finfo(sandbox.unwrap(dtype)),
}


def _is_plain(value: Any) -> bool:
    kind = type(value)
    if kind is tuple:
        return all(map(_is_plain, value))
    return kind in _PLAIN or (issubclass(kind, float) and kind.__module__ == "numpy")


def _escapes(code: CodeType, outer: tuple[str, ...]) -> Iterator[bool]:
    for step in dis.get_instructions(code):
        writes_cell = step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in outer
        yield writes_cell or step.opname in _UNSEEN
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _escapes(constant, outer)
