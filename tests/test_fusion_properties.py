"""Random blocks around random norms, changed at random after `fuse`, against their stock twins.

A program's source is run twice, so that the twins share no class, global or closure.
"""

import linecache
import random
import textwrap
import types

import pytest
import torch
from fuse_support import fused_norms
from test_fuse import no_grad  # noqa: F401

import fused_norm
from fused_norm.fusion import forwards, guards, probe, residuals, sandbox

SOURCE = """
import torch
import torch.nn.functional as F
from torch import nn

EPS, LOG = 1e-3, []

def closure():
    eps = 1e-2
    def change(value):
        nonlocal eps
        eps = value
    return lambda: eps, change

closed_eps, set_closed_eps = closure()

def rms(x, eps):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)

class Base(nn.Module):
    class_eps, flag, calls = 1e-4, True, 0

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(8))
        self.eps, self.shape, self.options = 1e-5, [8], {{"gain": 3.0}}

    def get_eps(self):
        return {eps}

    def core(self, x, eps):
        return {core}

class Norm(Base):
    def forward(self, x):
{prologue}
        return super().core(x, self.get_eps()){gain}

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = Norm()

    def forward(self, a, b):
{block}
"""
EPSILONS = ["self.eps", "self.class_eps", "EPS", "closed_eps()", "type(self).class_eps"]
CORES = [
    "self.weight * rms(x.float(), eps).to(x.dtype)",
    "(rms(x.float(), eps) * (1 + self.weight.float())).type_as(x)",
    "F.layer_norm(x, self.shape, self.weight, self.bias, eps)",
    "F.rms_norm(x, x.shape[-1:], self.weight, eps)",
]
CONDITIONS = [
    "self.flag",
    "self.training",
    "isinstance(self.weight, nn.Parameter)",
    "type(self.weight) is torch.Tensor",
    "hasattr(self, 'extra')",
    "isinstance(self.options, dict)",
    "x.dim() == 2",
]
# Each of these makes the norm run its own code.
UNFUSABLE = [
    "self.calls += 1",
    "type(self).calls += 1",
    "LOG.append(x.dim())",
    "x.mul_(2)",
    "x[..., 0] = 1",
    "x = x * self.options['gain']",
    "x = x - 1 if x.shape[0] == 3 else x",
    "x = x.flip(-1)",
]
# With whether the add is one with the norm.
BLOCKS = [
    ("return self.norm(a + b),", True),
    ("x = a + b\nx = self.norm(x)\nreturn x, a", True),
    ("x = b + a\nresidual = x\nx = self.norm(x)\nreturn x, residual", True),
    ("x = a + b\ny = 2 * self.norm(x)\nx.add_(1)\nreturn y, x", True),
    ("peek = lambda: x\nx = a + b\ny = self.norm(x)\nreturn y, peek()", True),
    ("x = a + b\nx.mul_(2)\nreturn self.norm(x), x", False),
    ("x = a + b\nview = x[..., :4]\nview.zero_()\nreturn self.norm(x), view", False),
    ("a += b\nreturn self.norm(a), a", False),
    ("return self.norm(a + b.mul_(2)), b", True),
    ("return self.norm(a.flip(-1) + a.zero_().add(b)), a", True),
    ("return self.norm(a - b),", False),
]
# With what no longer runs fused afterwards.
CHANGES = [
    ("norm.eps = 0.5", None),
    ("vars(norm)['eps'] = 2.0", None),
    ("Base.class_eps = 1.0", None),
    ("type(norm).class_eps = 3.0", None),
    ("EPS = 0.75", None),
    ("set_closed_eps(1.5)", None),
    ("Base.get_eps = lambda self: 4.0", None),
    (
        "rms.__code__ = (lambda x, eps: x / torch.sqrt((x * x).mean(-1, True) + 5 * eps)).__code__",
        None,
    ),
    ("Base.flag = False", None),
    ("norm.flag = 0", None),
    ("norm.extra = None", None),
    ("norm.options['gain'] = 0.5", None),
    ("model.train(not model.training)", None),
    ("norm.weight.data.mul_(-2)", None),
    ("w = norm.weight; del norm.weight; norm.register_parameter('weight', nn.Parameter(w))", None),
    ("w = norm.weight; del norm.weight; norm.register_buffer('weight', w.data)", None),
    ("norm.register_forward_hook(lambda _, args, out: out * 2)", "add"),
    ("norm.register_forward_pre_hook(lambda _, args: LOG.append(args[0].dim()))", "add"),
    ("Norm.__call__ = lambda self, x: -nn.Module.__call__(self, x)", "add"),
    ("Block.forward = lambda self, a, b: (self.norm(a * b),)", "add"),
    ("Base.core = lambda self, x, eps: x.sin()", "norm"),
]
LAYOUTS = [
    lambda x: x[0, :, :8].contiguous(),
    lambda x: x[..., :8].contiguous(),
    lambda x: x[..., 3:11],
    lambda x: x[:1, :1, :8].contiguous(),
]


def load(source, name):
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    module = types.ModuleType(name)
    exec(compile(source, name, "exec"), vars(module))
    torch.manual_seed(0)
    module.model = module.Block().eval()
    module.norm = module.model.norm
    return module


def assert_same_to_last_places(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.is_contiguous() == expected.is_contiguous()
    assert torch.equal(actual.isnan(), expected.isnan())
    places = 2 if expected.dtype.itemsize == 2 else 8
    limit = places * torch.finfo(expected.dtype).eps
    actual, expected = actual.double().nan_to_num(0), expected.double().nan_to_num(0)
    assert ((actual - expected).abs() <= limit * expected.abs().amax(-1, keepdim=True)).all()


def check_program(seed, device):
    """Gives the number of calls in which the add ran fused."""
    draw = random.Random(seed)
    fusable, (block, joins) = draw.random() < 0.8, draw.choice(BLOCKS)
    source = SOURCE.format(
        eps=draw.choice(EPSILONS),
        core=draw.choice(CORES),
        prologue=" " * 8 + ("pass" if fusable else draw.choice(UNFUSABLE)),
        gain=draw.choice(["", f" * (2 if {draw.choice(CONDITIONS)} else -1)"]),
        block=textwrap.indent(block, " " * 8),
    )
    dtype = draw.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    twins = stock, fused = [load(source, f"<{side} {seed}>") for side in ("stock", "fused")]
    for twin in twins:
        twin.model.to(device, dtype)
    fused_norm.fuse(fused.model)

    total, history = 0, []
    for change, ends in [("pass", None), *draw.sample(CHANGES, 3)]:
        history.append(change)
        for twin in twins:
            exec(change, vars(twin))
        fusable, joins = fusable and ends != "norm", joins and ends is None
        values, layout = torch.randn(2, 3, 5, 16).to(device, dtype), draw.choice(LAYOUTS)
        values[0, 0, 1, 4] = draw.choice([0.0, torch.nan])
        theirs, ours = ([layout(x) for x in values.clone()] for _ in twins)
        try:
            expected = stock.model(*theirs)
            with fused_norms(fusable, fusable and joins):
                actual = fused.model(*ours)
            for a, e in zip(actual, expected, strict=True):
                assert_same_to_last_places(a, e)
            exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
            torch.testing.assert_close(ours, theirs, **exactly)
            torch.testing.assert_close(*(t.model.state_dict() for t in twins), **exactly)
            assert len({repr((t.LOG, t.norm.calls, t.Norm.calls)) for t in twins}) == 1
        except AssertionError as error:
            raise AssertionError(f"seed {seed}, {dtype}, after {history}:\n{source}") from error
        total += fusable and joins
    return total


@pytest.mark.parametrize("first", range(0, 80, 20))
def test_fused_programs_keep_their_meaning(device, first):
    assert sum(check_program(seed, device) for seed in range(first, first + 20)) > 10


def with_results(change):
    """A rewrite whose results are off."""
    original = probe._fused

    def planted(*arguments):
        function, remark = original(*arguments)

        def wrong(*tensors):
            result = function(*tensors)
            return (change(result[0]), result[1]) if type(result) is tuple else change(result)

        return function and wrong, remark

    return probe, "_fused", planted


FAULTS = {
    "stale values": (guards.Guards, "equal", lambda *_: None),
    "stale code": (guards.Guards, "same", lambda *_: None),
    "skipped hooks": (sandbox.Sandbox, "require_bare_call", lambda *_: None),
    "wrong branch": (sandbox, "_SPECIAL", sandbox._SPECIAL | {id(isinstance): lambda *_: False}),
    "wrong sum": (residuals.Rewriter, "sum_and_norm", lambda _, a, b, norm: (a, norm)),
    "nothing fused": (forwards, "interposed", lambda: True),
    "no add fused": (residuals.Rewriter, "function", lambda _, function: function),
    "slightly off": with_results(lambda y: y * (1 + 1e-5)),
    "NaN lost": with_results(lambda y: y.nan_to_num()),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(monkeypatch, fault):
    monkeypatch.setattr(*FAULTS[fault])
    with pytest.raises(AssertionError, match="seed"):
        for seed in range(80):
            check_program(seed, "cpu")
