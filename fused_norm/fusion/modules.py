"""`fuse` and `unfuse`: which of a model's modules get a faster `forward`."""

from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fused_norm import modules
from fused_norm.fusion import forwards, nodes, probe
from fused_norm.fusion.forwards import ADD, WRAPPED, Norm
from fused_norm.fusion.probe import Plan, Plans
from fused_norm.fusion.report import Line, Report

Model = TypeVar("Model", bound=nn.Module)
_restore = forwards.restore  # the name in pickles of version 0.1.0


def fuse(model: Model, *, report: Report | None = None, exclude: str | Iterable[str] = ()) -> Model:
    """Makes the norms of `model`, and the adds beside them, run as one kernel each. Returns it.

    `exclude` names modules, as `named_modules` does, that are left alone with all that is in them.
    """
    _check_model("fuse", model)
    if not isinstance(report, (Report, type(None))):
        raise TypeError(f"fuse: report is of type {type(report).__name__}; it must be a Report")
    excluded = _excluded(model, exclude)
    draft = _Draft()
    named = [
        pair for pair in model.named_modules() if not isinstance(pair[1], torch.jit.ScriptModule)
    ]
    with probe.isolated():
        for name, module in named:
            draft.consider_norm(name, module, id(module) in excluded)
        for name, module in named:
            if id(module) not in excluded:
                draft.consider_block(name, module)
    draft.apply(report)
    return model


def unfuse(model: Model) -> Model:
    """Undoes `fuse`, in place. Returns `model`."""
    _check_model("unfuse", model)
    for module in model.modules():
        if forward := forwards.installed(module):
            forward.uninstall()
    return model


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        kind = type(model).__name__
        raise TypeError(f"{function}: model is of type {kind}; it must be an nn.Module")


def _excluded(model: nn.Module, exclude: str | Iterable[str]) -> set[int]:
    named = dict(model.named_modules(remove_duplicate=False))
    found: set[int] = set()
    for name in (
        [exclude] if isinstance(exclude, str) or not isinstance(exclude, Iterable) else exclude
    ):
        if not isinstance(name, str):
            raise TypeError(f"fuse: exclude holds a {type(name).__name__}; it must hold names")
        if name not in named:
            raise ValueError(f"fuse: exclude holds {name!r}, which names no module of the model")
        found.update(map(id, named[name].modules()))
    return found


class _Draft:
    """All that `fuse` will do. Nothing is changed before `apply`, which cannot fail."""

    def __init__(self) -> None:
        self.norms: dict[int, Norm] = {}  # by the id of the module
        self.installs: list[tuple[forwards.Forward, str | None]] = []
        self.entries: list[tuple[str, bool, str, Norm | None]] = []
        self.adds: dict[Norm, tuple[str, str | None]] = {}  # the place, and why it is left
        self.plans: list[Plans] = []  # which live only while something holds them

    def consider_norm(self, name: str, module: nn.Module, excluded: bool) -> None:
        place = _place(module)
        if (plan := self._examine(module, place and place[1])) is None:
            return
        if excluded or plan.function is None:
            self.entries.append((name, False, "it is excluded" if excluded else plan.remark, None))
        elif place is None:
            self.entries.append((name, False, _NO_PLACE, None))
        else:
            norm = forwards.installed(module)
            if not isinstance(norm, Norm) or place[0] is not None:
                norm = forwards.create(module, None, place[1])
            assert isinstance(norm, Norm)
            self.norms[id(module)] = norm
            self.installs.append((norm, place[0]))
            self.entries.append((name, True, plan.remark, norm))

    def consider_block(self, name: str, module: nn.Module) -> None:
        children = module._modules
        names = frozenset(key for key, child in children.items() if id(child) in self.norms)
        if not names:
            return
        slot, pinned = (place := _place(module)) or (None, None)
        joined = forwards.rewriter(names).joined(pinned or forwards.class_forward(type(module)))
        if joined is None or (joined and place is None):
            reason = "its forward cannot be read" if joined is None else _NO_PLACE
            self.entries.append((name, False, f"any add before its norms: {reason}", None))
        elif joined:
            self.installs.append((forwards.create(module, names, pinned), slot))
            for key in sorted(joined):
                norm = self.norms[id(children[key])]
                self.adds[norm] = f"{name}.{key}".lstrip("."), self._obstacle_to_add(norm)

    def apply(self, report: Report | None) -> None:
        for forward, slot in self.installs:
            old = forwards.installed(forward.module())
            if old is not forward:
                forward.install(slot or (old.slot() if old else None))
        if report is None:
            return
        for name, fused, remark, norm in self.entries:
            (line := Line(report, name)).say(fused, remark)
            if norm:
                norm.line, norm.add_line = line, None
                norm.latest.clear()
        for norm, (name, obstacle) in self.adds.items():
            norm.add_line = Line(report, name)
            norm.add_line.say(obstacle is None, f"{ADD}: {obstacle}" if obstacle else ADD)

    def _examine(self, module: nn.Module, pinned: Any) -> Plan | None:
        """What can be done for a module, if it looks like a norm at all."""
        is_torch_norm = isinstance(module, (nn.LayerNorm, nn.RMSNorm))
        home = getattr(forwards.class_forward(type(module)), "__module__", None) or ""
        if home == modules.__name__ or (
            (home.startswith("torch.nn.") or module._modules) and not is_torch_norm
        ):
            return None
        plans = []
        for x in _trial_inputs(module):
            for arguments in ((x,), (x, torch.empty_like(x))):
                plans.append(plan := self._trial(module, pinned, (), arguments))
                if plan.function:
                    return plan
        named_so = "norm" in type(module).__name__.lower()  # which decides only what is reported
        resembling = [plan for plan in plans if plan.resembles_norm]
        return next(iter(resembling or (plans if named_so or is_torch_norm else [])), None)

    def _obstacle_to_add(self, norm: Norm) -> str | None:
        module = norm.module()
        if vars(module).get("_old_forward") is not None:
            return WRAPPED
        remarks = []
        for x in _trial_inputs(module):
            plan = self._trial(module, norm.pinned, "add", (x, torch.empty_like(x)))
            if plan.function:
                return None
            remarks.append(plan.remark)
        return remarks[0]

    def _trial(self, module: nn.Module, pinned: Any, form: probe.Form, arguments: Any) -> Plan:
        self.plans.append(plans := Plans.of(type(module)))
        call = module, pinned, form, arguments, True
        return plans.find(*call) or plans.add(*call)


_NO_PLACE = "its forward was replaced on the instance, or it copies itself"


def _place(module: nn.Module) -> tuple[str | None, FunctionType | None] | None:
    """The attribute to set, None if it is set, and any function of the instance's own in it."""
    if (old := forwards.installed(module)) and old.slot():
        return None, old.pinned
    state = vars(module)
    slot = "_old_forward" if "_hf_hook" in state and "_old_forward" in state else "forward"
    if hasattr(type(module), "__copy__"):  # its copies would run this module's forward
        return None
    if slot not in state:
        return slot, None
    method = state[slot]
    if type(method) is MethodType and method.__self__ is module:
        return (slot, method.__func__) if type(method.__func__) is FunctionType else None
    return None


def _trial_inputs(module: nn.Module) -> Iterator[Tensor]:
    """Guesses, from its tensors or else its attributes, at what the module is called on."""
    state: list[Any] = [
        *module._parameters.values(),
        *module._buffers.values(),
        *vars(module).values(),
    ]
    tensors = [
        item for item in state if issubclass(type(item), Tensor) and not nn.parameter.is_lazy(item)
    ]
    rows: list[Any] = [tensor.shape for tensor in tensors if not tensor.is_nested]
    if not rows:
        rows = [item if type(item) in (tuple, list, torch.Size) else (item,) for item in state]
    rows = [
        tuple(row) for row in rows if row and all(type(n) is int and 0 < n < 1 << 24 for n in row)
    ]
    rows = [row for row in rows if row[-1] > 1 and len(row) < 5]
    dtype = next((t.dtype for t in tensors if t.dtype in nodes.FLOATS), torch.float32)
    for row in [*dict.fromkeys([*rows, (8,)])][:3]:
        # With the width in the second place too, for norms that move their channels last.
        for shape in [(2, *row, *row), (2, *row, 3, *row)] if len(row) == 1 else [(2, *row)]:
            yield torch.empty(shape, dtype=dtype, device="meta")
