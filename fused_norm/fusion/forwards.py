"""The `forward`s that `fuse` puts into modules' own `__dict__`s, which leaves classes untouched."""

import copyreg
import weakref
from functools import cache
from types import FunctionType
from typing import Any

from torch import is_grad_enabled, nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_dynamo_compiling, is_exporting

from fused_norm.fusion.modes import interposed
from fused_norm.fusion.probe import Form, Plan, Plans
from fused_norm.fusion.report import Line
from fused_norm.fusion.residuals import Rewriter

ADD = "the add before a norm"
WRAPPED = "a wrapper must see the sum"
# accelerate's hook is a `forward` that calls the second.
SLOTS = ("forward", "_old_forward")
# PyTorch and `copy` look these up on the instance.
_METHODS = ("__reduce_ex__", "_replicate_for_data_parallel", "_get_name")
# A norm whose state differs at every call would otherwise be recorded at every call.
_MAX_PROBES = 64


class Forward:
    """Runs the module's stock code, or code that has been shown to be equal to it."""

    __slots__ = ("cls", "norms", "pinned", "reference", "retired", "state")

    def __init__(self, module: nn.Module, norms: frozenset[str] | None, pinned: Any) -> None:
        # Weak, because a cycle would keep a deleted model's memory until the collector runs.
        self.reference: Any = weakref.ref(module, self._leave)
        self.cls, self.state = type(module), vars(module)
        self.norms = norms  # a block's; None for a norm
        self.pinned = pinned  # the function that the instance had, in place of its class's
        self.retired = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (module := self.reference()) is None:
            module = self.module()
        if is_dynamo_compiling():  # compilers can merge the stock code with its neighbours
            return (self.pinned or type(module).forward)(module, *args, **kwargs)
        if self.retired:
            return self.stock(module)(*args, **kwargs)
        return self.run(module, args, kwargs)

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def module(self) -> Any:
        """It is rebuilt if only this forward was kept, as in `fuse(Norm()).forward(x)`."""
        if (module := self.reference()) is None:
            module = object.__new__(self.cls)
            vars(module).update(self.state)
            self.reference = lambda: module
        return module

    def _leave(self, _: object = None) -> list[str]:
        """Takes itself out of the module. Gives the attributes that held it."""
        names = [name for name in SLOTS if self.state.get(name) is self]
        for name in self.state.keys() - self._without_self(self.state).keys():
            del self.state[name]
        return names

    def stock(self, module: nn.Module) -> Any:
        function = self.pinned or class_forward(type(module))
        bind = getattr(type(function), "__get__", None)
        return bind(function, module, type(module)) if bind else function

    # To `inspect`, it is the stock method.
    __wrapped__ = property(lambda self: self.stock(self.module()))
    __name__ = property(lambda self: self.__wrapped__.__name__)
    __code__ = property(lambda self: self.__wrapped__.__code__)
    __func__ = property(lambda self: self.__wrapped__.__func__)
    __self__ = property(lambda self: self.module())

    def __reduce__(self) -> Any:
        return create, (self.module(), self.norms, self.pinned)

    def install(self, slot: str | None) -> None:
        state = vars(self.module())
        state.update({name: getattr(self, f"{name.strip('_')}_of_module") for name in _METHODS})
        state.update({slot: self} if slot else {})

    def uninstall(self) -> None:
        self.state = vars(self.module())
        for name in self._leave():
            if self.pinned or name != "forward":
                self.state[name] = self.stock(self.module())
        self.retired = True  # a wrapper of the user's may still hold it

    def _without_self(self, state: dict[str, Any]) -> dict[str, Any]:
        return {
            name: item
            for name, item in state.items()
            if not (name in SLOTS and item is self)
            and not (name in _METHODS and getattr(item, "__self__", None) is self)
        }

    def slot(self) -> str | None:
        return next((name for name in SLOTS if vars(self.module()).get(name) is self), None)

    def reduce_ex_of_module(self, protocol: int) -> Any:
        """Gives a copy, even a shallow one, a `forward` of its own."""
        cls: Any = type(module := self.module())
        recipe = cls.__reduce_ex__(module, max(protocol, 2))
        if len(recipe) < 3 or type(recipe[2]) is not dict:
            return recipe
        recipe = *recipe[:2], self._without_self(recipe[2]), *recipe[3:]
        if recipe[:2] != (vars(copyreg)["__newobj__"], (cls,)):  # the class has its own way
            return recipe
        pinned = None if self.pinned is class_forward(cls) else self.pinned
        return restore, (cls, self.norms, self.slot(), pinned), *recipe[2:]

    def replicate_for_data_parallel_of_module(self) -> nn.Module:
        replica: nn.Module = type(self.module())._replicate_for_data_parallel(self.module())
        create(replica, self.norms, self.pinned).install(self.slot())
        return replica

    def get_name_of_module(self) -> str:
        return f"Fused{type(self.module())._get_name(self.module())}"


class Norm(Forward):
    __slots__ = ("add_line", "known", "latest", "line", "probes")

    def __init__(self, module: nn.Module, norms: None, pinned: Any) -> None:
        super().__init__(module, norms, pinned)
        self.known = Plans.of(type(module))
        self.latest: dict[Form, Plan | None] = {}
        self.probes = 0
        self.line: Line | None = None
        self.add_line: Line | None = None

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs:
            result = self.fused(module, tuple(kwargs), (*args, *kwargs.values()))
        else:
            result = self.fused(module, (), args)
        return self.stock(module)(*args, **kwargs) if result is None else result

    def fused(self, module: nn.Module, form: Form, args: tuple[Any, ...]) -> Any:
        """The result, or None if the stock code must run."""
        if interposed():
            return self._exported(module, form, args) if is_exporting() else None
        plan = self.latest.get(form)
        if plan is None or (tensors := plan.check(module, self.pinned, args)) is None:
            plan = self._choose(module, form, args)
            if plan is None or (tensors := plan.check(module, self.pinned, args)) is None:
                return None
        if plan.function is None or (is_grad_enabled() and any(t.requires_grad for t in tensors)):
            return None
        try:
            return plan.function(*tensors)
        except RuntimeError as error:
            # Nothing has been written. The stock code broadcasts more, and has errors of its own.
            self.latest[form] = None
            self.say(form, False, str(error).partition("\n")[0])
            return None

    def _exported(self, module: nn.Module, form: Form, args: tuple[Any, ...]) -> Any:
        plan = self.known.add(module, self.pinned, form, args)
        tensors = plan.check(module, self.pinned, args)
        return plan.function(*tensors) if plan.function and tensors else None

    def _choose(self, module: nn.Module, form: Form, args: tuple[Any, ...]) -> Plan | None:
        plan = self.known.find(module, self.pinned, form, args)
        if plan is None:
            if self.probes >= _MAX_PROBES:
                self.latest[form] = None
                self.say(form, False, "its calls or its state have changed too often")
                return None
            self.probes += 1
            plan = self.known.add(module, self.pinned, form, args)
        self.latest[form] = plan
        self.say(form, plan.function is not None, plan.remark)
        return plan

    def say(self, form: Form, fused: bool, remark: str) -> None:
        adds = isinstance(form, str)
        if adds and self.add_line:
            self.add_line.say(fused, ADD if fused else f"{ADD}: {remark}")
        if self.line and (fused or not adds):
            self.line.say(fused, remark.removeprefix("add + ") if adds else remark)


class Block(Forward):
    __slots__ = ("rewriter", "watched")

    def __init__(self, module: nn.Module, norms: frozenset[str], pinned: Any) -> None:
        super().__init__(module, norms, pinned)
        self.rewriter = rewriter(norms)
        self.watched: Any = None  # the function whose first call has been compared with the report

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = self.pinned or class_forward(type(module))
        if type(function) is not FunctionType or get_eval_frame_callback() is not None:
            return self.stock(module)(*args, **kwargs)
        if function is self.watched or interposed():
            return self.rewriter.function(function)(module, *args, **kwargs)
        children = (installed(module._modules.get(name)) for name in self.rewriter.norms)
        norms = [norm for norm in children if isinstance(norm, Norm)]
        for norm in norms:
            norm.latest.clear()
        result = self.rewriter.function(function)(module, *args, **kwargs)
        self.watched = function
        for norm in norms:
            if not any(norm.latest.values()):
                norm.say((), False, "its module's forward did not call it")
            if norm.latest.keys().isdisjoint(("add", "sum")):
                norm.say("add", False, "it was not reached")
        return result


def _add_and_norm(module: Any, form: str, a: Any, b: Any) -> Any:
    if not isinstance(module, nn.Module):
        return None
    norm = module.__dict__.get("forward")
    if isinstance(norm, Norm) and norm.reference() is module and not norm.retired:
        return norm.fused(module, form, (a, b))
    if isinstance(norm := installed(module), Norm):
        norm.latest[form] = None
        norm.say(form, False, WRAPPED)
    return None


@cache
def rewriter(norms: frozenset[str]) -> Rewriter:
    return Rewriter(norms, _add_and_norm)


def class_forward(cls: type) -> Any:
    for base in cls.__mro__:
        if "forward" in (table := base.__dict__):
            return table["forward"]
    return None


def installed(module: nn.Module | None) -> Forward | None:
    """The module's, even if another `forward` has since been put over it."""
    forward = (
        getattr(vars(module).get(_METHODS[0]), "__self__", None) if module is not None else None
    )
    return forward if isinstance(forward, Forward) else None


def create(module: nn.Module, norms: frozenset[str] | None, pinned: Any) -> Forward:
    """Pickles may name this function and hold its arguments."""
    cls = _with_own_code(Norm if norms is None else Block, type(module).__qualname__)
    return cls(module, norms, pinned)


def restore(
    cls: Any, norms: frozenset[str] | None = None, slot: str | None = "forward", pinned: Any = None
) -> nn.Module:
    """A fused module that has no state yet. Pickles name this function and hold its arguments."""
    module: nn.Module = cls.__new__(cls)
    create(module, norms, pinned).install(slot)
    return module


@cache
def _with_own_code(base: type[Forward], name: str) -> type[Forward]:
    """Dynamo limits the graphs of each code object, so classes must not share `__call__`'s."""
    call = FunctionType(Forward.__call__.__code__.replace(), globals())
    return type(f"Fused{name}", (base,), {"__call__": call, "__slots__": ()})
