"""A fused model gives what the stock model gives, whatever its code does and is done to it."""

import abc
import ast
import copy
import functools
import importlib
import linecache
import sys
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_bits, fused_calls, randomised
from test_fuse import no_grad, pair  # noqa: F401
from torch import nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import fused_norm
from fused_norm import Report

ADD = "the add before a norm"
GAIN = 2.0


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8))


def block_class(norm=nn.LayerNorm):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = norm(8)

        def forward(self, a, b):
            return self.norm(a + b)

    return Block


def agree(stock, fused, device, calls=None, count=1):
    inputs = torch.randn(count, 4, 8, device=device)
    with fused_calls(calls):
        actual = fused(*inputs)
    torch.testing.assert_close(actual, stock(*inputs))


def test_a_block_follows_its_class(device):
    cls = block_class()
    stock, fused, report = pair(cls(), device)
    agree(stock, fused, device, 1, count=2)
    cls.forward = lambda self, a, b: self.norm(a - b)
    agree(stock, fused, device, 1, count=2)
    assert report.fused == [("norm", "layer_norm")]
    agree(*pair(cls(), device)[:2], device, 1, count=2)


def test_a_block_follows_its_code_defaults_and_decorators(device):
    def forward(self, a, b, gain=1.0, *, shift=0.0):
        return self.norm(a + b) * gain + shift

    def other(self, a, b, gain=1.0, *, shift=0.0):
        return self.norm(a + b * 2) * gain + shift

    gains, inner = {forward: 3.0}, forward

    @functools.wraps(inner)
    def wrapper(self, a, b):
        return inner(self, a, b) * gains.get(inner, 1.0)

    stock, fused, report = pair(type("Block", (block_class(),), {"forward": wrapper})(), device)
    for name, value in [
        ("__defaults__", (1.0,)),
        ("__defaults__", (0.5,)),
        ("__kwdefaults__", {"shift": 1.0}),
        ("__code__", other.__code__),
    ]:
        setattr(forward, name, value)
        agree(stock, fused, device, 1, count=2)
    inner = other
    agree(stock, fused, device, 1, count=2)
    assert ("norm", ADD) in report.fused


def test_a_norm_follows_all_that_it_reads(device, monkeypatch):
    shift = 0.0

    class Base(Weighted):
        eps = 1e-6

        def core(self, x):
            return rms(x, self.eps + shift)

    class Norm(Base):
        def forward(self, x):
            return super().core(x) * self.weight * GAIN

    stock, fused, _ = pair(Norm(), device)
    agree(stock, fused, device, 1)
    shift = 0.25
    for owner, name, value, calls in [
        (Base, "unread", 0, 1),
        (Base, "eps", 1.0, 1),
        (Norm, "eps", 2.0, 1),
        (Norm, "eps", property(lambda self: 3.0), 1),
        (sys.modules[__name__], "GAIN", 0.5, 1),
        (sys.modules[__name__], "rms", lambda x, eps, rms=rms: rms(x, 2 * eps), 1),
        (Base, "core", lambda self, x: rms(x, 0.125), 1),
        (torch.Tensor, "pow", lambda x, _: torch.pow(x, 4), 0),
    ]:
        monkeypatch.setattr(owner, name, value, raising=False)
        agree(stock, fused, device, calls)
        agree(*pair(Norm(), device)[:2], device, calls)


@pytest.mark.parametrize(
    ("owner", "name"), [(F, "layer_norm"), (torch, "layer_norm"), (torch.Tensor, "__add__")]
)
def test_patches_of_pytorch_are_followed(device, monkeypatch, owner, name):
    stock, fused, _ = pair(block_class()(), device)
    agree(stock, fused, device, 1, count=2)
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: original(*args, **kwargs).sin())
    agree(stock, fused, device, count=2)
    monkeypatch.undo()
    agree(stock, fused, device, 1, count=2)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def registered(method):
    def change(norm):
        weight = norm.weight
        del norm.weight
        getattr(norm, method)("weight", weight)

    return change


@pytest.mark.parametrize(
    ("change", "calls"),
    [
        (registered("register_parameter"), 1),
        (registered("register_buffer"), 1),
        (lambda norm: vars(norm).update(eps=0.5), 1),
        (lambda norm: vars(norm).update(weight=norm.bias * 3), 1),
        (lambda norm: norm._parameters.update(bias=None), 1),
        (lambda norm: setattr(norm, "bias", norm.weight), 1),
        (lambda norm: setattr(norm, "__class__", nn.RMSNorm), 1),
        (lambda norm: parametrize.register_parametrization(norm, "weight", Doubled()), 0),
        (lambda norm: setattr(norm, "forward", torch.sin), 0),
    ],
)
def test_changes_of_an_instance_are_followed(device, change, calls):
    stock, fused, _ = pair(block_class()(), device)
    agree(stock, fused, device, 1, count=2)
    agree(stock.norm, fused.norm, device, 1)
    change(stock.norm), change(fused.norm)
    agree(stock, fused, device, calls, count=2)
    agree(stock.norm, fused.norm, device, calls)


@pytest.mark.parametrize(
    "condition",
    [
        lambda self, x: isinstance(self.weight, nn.Parameter),
        lambda self, x: type(self.weight) is nn.Parameter,
        lambda self, x: self.weight.float().__class__ == nn.Parameter,
        lambda self, x: not isinstance(self.weight * 1, nn.Parameter),
        lambda self, x: type(x) is torch.Tensor,
        lambda self, x: torch.is_tensor(self.scale),
        lambda self, x: self.scale is not self.weight,
        lambda self, x: isinstance(self.options, dict),
        lambda self, x: isinstance(self.sizes, list) and len(self.sizes) == 1,
        lambda self, x: hasattr(self, "options") and not hasattr(self, "missing"),
        lambda self, x: getattr(self.config, "scaled", False),
        lambda self, x: type(self).__name__ == "Norm" and type(self) in self.classes,
        lambda self, x: not self.training and not torch.is_grad_enabled(),
        lambda self, x: x.size(-1) == 8 and x.dim() < 4,
    ],
)
def test_branches_go_the_stock_way(device, condition):
    class Norm(Weighted):
        def forward(self, x):
            return rms(x) * self.scale if condition(self, x) else rms(x)

    norm = Norm()
    norm.scale, norm.options = torch.randn(8, device=device), {"gain": 3.0}
    norm.sizes, norm.config, norm.classes = [8], types.SimpleNamespace(scaled=True), (Norm,)
    stock, fused, _ = pair(norm, device)
    assert condition(stock, torch.ones(4, 8))
    agree(stock, fused, device)


def test_a_parent_sees_its_norms_own_class(device):
    class Block(block_class()):
        def forward(self, a, b):
            exact = type(self.norm) is nn.LayerNorm and type(self) is Block
            return self.norm(a + b) if exact else a

    agree(*pair(Block(), device)[:2], device, 1, count=2)


def test_a_refusal_that_the_code_catches_still_counts(device):
    class Norm(Weighted):
        def forward(self, x):
            try:
                gain = self.options["gain"]
            except:  # noqa: E722
                gain = 1.0
            return rms(x) * gain

    norm = Norm()
    norm.options = {"gain": 3.0}
    agree(*pair(norm, device)[:2], device, 0)


@pytest.mark.parametrize("name", ["__call__", "_call_impl"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_norms_own_call_runs(device, name, when):
    cls = type("Norm", (nn.LayerNorm,), {})
    if when == "after":
        stock, fused, report = pair(block_class(cls)(), device)
        agree(stock, fused, device, 1, count=2)
    setattr(cls, name, lambda self, x: 2 * getattr(nn.LayerNorm, name)(self, x))
    if when == "before":
        stock, fused, report = pair(block_class(cls)(), device)
    agree(stock, fused, device, 1, count=2)
    assert report.fused == [("norm", "layer_norm")] and len(report.left) == 1


def test_global_hooks_run(device):
    stock, fused, _ = pair(block_class()(), device)
    agree(stock, fused, device, 1, count=2)
    with nn.modules.module.register_module_forward_hook(lambda _, __, out: out * 2):
        agree(stock, fused, device, 1, count=2)


class NoNorm(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return args[0] if func is F.layer_norm else func(*args, **(kwargs or {}))


class Subtracting(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.add.Tensor:
            func = torch.ops.aten.sub.Tensor
        return func(*args, **(kwargs or {}))


class Clamping(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.add.Tensor:
            torch.clamp(result, 0, out=result)
        return result


@pytest.mark.parametrize("mode", [NoNorm, Subtracting, Clamping])
def test_modes_get_the_stock_operators(device, mode):
    stock, fused, _ = pair(block_class()(), device)
    a, b = torch.randn(2, 4, 8, device=device)
    fused(a, b)
    with mode():
        actual, expected = fused(a, b), stock(a, b)
    assert_same_bits(actual, expected)


def test_a_mode_that_only_looks_sees_what_runs_without_it(device):
    seen = []

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    _, fused, _ = pair(block_class()(), device)
    a, b = torch.randn(2, 4, 8, device=device)
    with torch.device(device), Log():
        fused(a, b)
    assert seen == [torch.ops.fused_norm.norm.default]


def test_fuse_runs_none_of_the_users_code(device):
    events = []

    class Meta(abc.ABCMeta):
        def __init__(cls, *args):
            super().__init__(*args)
            events.append("metaclass")

    class Base(Weighted, metaclass=Meta):
        def __init_subclass__(cls):
            events.append("subclass")

        def __setattr__(self, name, value):
            events.append(name)
            super().__setattr__(name, value)

    class Norm(Base):
        def forward(self, x):
            return rms(x) * self.weight

    class LoggingNorm(Base):
        def forward(self, x):
            events.append("call")
            return rms(x) * torch.rand(8, device=x.device)

    class CountingNorm(Base):
        def forward(self, x):
            nonlocal count
            count += 1
            return rms(x)

    model, count = nn.Sequential(Norm(), LoggingNorm(), CountingNorm()).to(device), 0
    model[0].register_forward_hook(lambda *_: events.append("hook"))
    events.clear()
    random_state = torch.get_rng_state()
    fused_norm.fuse(model)
    assert (events, count, Norm.__subclasses__()) == ([], 0, [])
    assert torch.equal(torch.get_rng_state(), random_state)
    with fused_calls(1):
        model(torch.ones(4, 8, device=device))
    assert (events, count) == (["hook", "call"], 1)


def test_no_thread_is_needed(device, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    stock, fused, _ = pair(type("Norm", (nn.LayerNorm,), {})(8), device)
    x = torch.randn(4, 8, device=device)
    actual = fused(x)
    monkeypatch.undo()
    torch.testing.assert_close(actual, stock(x))
    agree(stock, fused, device, 1)


def test_fuse_during_an_import(device, tmp_path, monkeypatch):
    name = f"fuses_on_import_{device}"
    (tmp_path / f"{name}.py").write_text(f"""
import torch, fused_norm
EPS = 0.5
class Norm(torch.nn.Module):
    def forward(self, x):
        from {name} import EPS
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS)
fused = fused_norm.fuse(Norm())
""")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module(name)
    for module.EPS in (0.5, 2.0):
        agree(module.Norm(), module.fused, device, 1)


CELL = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
    def forward(self, a, b):
        return self.norm(a + b)
await something()
"""


@pytest.mark.parametrize("source", [CELL, CELL.replace("a + b", "b + a"), "%magic", ""])
def test_a_block_from_a_notebook_cell(device, monkeypatch, source):
    """Only the source that it was compiled from will do."""
    names = {"nn": nn, "__name__": "__main__"}
    exec(compile(ast.Module(ast.parse(CELL).body[:1], []), "<cell>", "exec"), names)
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, source.splitlines(True), "<cell>"))
    stock, fused, report = pair(names["Block"](), device)
    agree(stock, fused, device, 1, count=2)
    assert (len(report.fused), len(report.left)) == ((2, 0) if source == CELL else (1, 1))


@pytest.mark.parametrize("cls", [nn.RMSNorm, nn.LayerNorm])
@pytest.mark.parametrize("shape", [(8,), (1, 8), (2, 3, 8), (2, 3, 4, 8), (2, 2, 3, 4, 8)])
def test_every_rank_runs_fused(device, cls, shape):
    stock, fused, report = pair(cls(8, 1e-6), device)
    x = torch.randn(shape, device=device)
    with fused_calls(1):
        actual = fused(x)
    torch.testing.assert_close(actual, stock(x))
    assert len(report.fused) == 1 and not report.left


def test_a_report_follows_the_calls(device):
    class Block(block_class()):
        def forward(self, a, b):
            total = a + b
            return self.norm(total), total

    stock, fused, report = pair(Block(), device)
    x = torch.randn(3, 8, 8, device=device)
    for a, adds in ((x, True), (x.mT, False), (x, True)):
        with fused_calls(1) as names:
            actual = fused(a, a.clone())
        torch.testing.assert_close(actual, stock(a, a), check_stride=True)
        assert (("norm", ADD) in report.fused) == ("aten::add" not in names) == adds
        assert len(report.left) == (0 if adds else 1)


def test_a_report_follows_a_wrapper(device):
    stock, fused, report = pair(block_class()(), device)
    agree(stock, fused, device, 1, count=2)
    forward = fused.norm.forward
    for fused.norm.forward, left in ((functools.partial(forward), 1), (forward, 0)):
        agree(stock, fused, device, 1, count=2)
        assert (len(report.fused), len(report.left)) == (2 - left, left)


def test_code_that_is_not_reached_is_not_reported_as_fused(device):
    layer = nn.TransformerDecoderLayer(8, 2, 8, norm_first=True)
    _, fused, report = pair(layer, device)
    x = torch.randn(4, 2, 8, device=device)
    with fused_calls(3):
        fused(x, x)
    assert [where for where, what in report.fused if what == ADD] == ["norm2", "norm3"]
    assert [where for where, _ in report.left] == ["norm1"]

    _, fused, report = pair(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), device)
    with fused_calls(0):  # its fast path reads the norms' weights
        fused(x)
    assert not report.fused and len(report.left) == 4


def test_a_sum_that_broadcasts(device):
    stock, fused, _ = pair(block_class()(), device)
    for shapes in ["348 148", "148 348", "318 148", "148 148", "348 8", "8 348", "341 348"]:
        a, b = (torch.randn([*map(int, shape)], device=device) for shape in shapes.split())
        torch.testing.assert_close(fused(a, b), stock(a, b), check_stride=True)
    torch.testing.assert_close(fused(b, 2), stock(b, 2))


def test_a_norm_that_changes_at_every_call_stays_right(device):
    stock = randomised(type("Norm", (nn.RMSNorm,), {})(8)).to(device)
    fused = fused_norm.fuse(copy.deepcopy(stock), report=(report := Report()))
    x = torch.randn(4, 8, device=device)
    for step in range(1, 70):
        stock.eps = fused.eps = step / 8
        torch.testing.assert_close(fused(x), stock(x))
    assert report.left == [("", "its calls or its state have changed too often")]
