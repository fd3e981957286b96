"""`fuse` on users' own modules."""

import copy
import functools
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_bits, fused_calls, randomised
from torch import nn

import fused_norm
from fused_norm import Report

H = 32


class Scaler(nn.Module):
    """A Llama-style norm whose name gives nothing away."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(H))
        self.tiny = 1e-6

    def normalised(self, x):
        x = x.float()
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.tiny)

    def forward(self, x):
        return self.gain * self.normalised(x).to(x.dtype)


class OffsetScaler(Scaler):
    def forward(self, x):
        return (self.normalised(x) * (1.0 + self.gain.float())).type_as(x)


class LateRounder(Scaler):
    def forward(self, x):
        return (self.gain * self.normalised(x)).to(x.dtype)


class Gated(Scaler):
    def forward(self, x, gate=None):
        if gate is not None:
            x, dtype = x.float() * F.silu(gate.float()), x.dtype
            return self.gain * self.normalised(x).to(dtype)
        return super().forward(x)


def decorated(forward):
    @functools.wraps(forward)
    def wrapper(*arguments):
        return forward(*arguments) * 2

    return wrapper


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.first, self.second = nn.Linear(H, H), nn.LayerNorm(H), Scaler()

    @decorated
    def forward(self, x):
        x = self.first(self.dense(x) + x)
        x = x + self.dense(x)
        residual = x
        x = self.second(x)
        return residual + self.dense(x)


def pair(module, device, dtype=torch.float32):
    stock = randomised(module).to(device, dtype).eval()
    report = Report()
    return stock, fused_norm.fuse(copy.deepcopy(stock), report=report), report


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (Scaler, {"round_before_weight": True}),
        (OffsetScaler, {"weight_offset": 1.0}),
        (LateRounder, {}),
    ],
)
def test_rounding_points_are_the_modules_own(device, dtype, cls, options):
    stock, fused, report = pair(cls(), device, dtype)
    x = torch.randn(4, 50, H, device=device).to(dtype)
    assert report.fused == [("", "rms_norm")]
    assert_same_bits(fused(x), fused_norm.rms_norm(x, H, stock.gain, 1e-6, **options))
    torch.testing.assert_close(fused(x), stock(x))


def test_gated(device):
    stock, fused, _ = pair(Gated(), device)
    x, gate = torch.randn(2, 4, 5, H, device=device)
    for call in (lambda m: m(x), lambda m: m(x, gate), lambda m: m(x, gate=gate)):
        with fused_calls(1):
            torch.testing.assert_close(call(fused), call(stock))


def test_adds_are_fused_and_parameters_shared(device):
    stock = randomised(Block()).to(device)
    x = torch.randn(3, 5, H, device=device)
    expected, parameters, report = stock(x), dict(stock.named_parameters()), Report()
    assert fused_norm.fuse(stock, report=report) is stock
    assert all(p is parameters[name] for name, p in stock.named_parameters())
    assert list(stock.state_dict()) == list(parameters)
    assert "2 the add before a norm (first, second)" in str(report)
    with fused_calls(2) as others:
        actual = stock(x)
    assert others.count("aten::add") == 1
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "twin_of",
    [fused_norm.fuse, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded],
)
def test_a_fused_model_is_still_a_model(device, twin_of):
    stock, fused, _ = pair(Block(), device)
    x = torch.randn(3, H, device=device)
    fused(x)
    twin = twin_of(fused)
    assert isinstance(twin, Block) and isinstance(twin.first, nn.LayerNorm)
    assert "FusedScaler" in repr(twin) and "FusedFused" not in repr(twin)
    twin.load_state_dict(randomised(stock).state_dict(), strict=True)
    for dtype in (torch.float32, torch.float64):
        with fused_calls(2 if dtype == torch.float32 else None):
            actual = twin.to(dtype)(x.to(dtype))
        torch.testing.assert_close(actual, stock.to(dtype)(x.to(dtype)), rtol=1e-5, atol=1e-4)


def test_hooks_see_what_they_saw(device):
    stock, fused, _ = pair(Block(), device)
    x = torch.randn(3, H, device=device)
    fused(x)
    seen = []
    for model in (stock, fused):
        model.first.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
        model.second.register_forward_hook(lambda _, args, out: out * 2)
    torch.testing.assert_close(fused(x), stock(x), rtol=1e-5, atol=1e-4)
    assert_same_bits(*seen)


def test_later_changes_are_followed(device):
    stock, fused, _ = pair(Scaler(), device)
    x = torch.randn(3, H, device=device)
    for change in [
        lambda m: None,
        lambda m: setattr(m, "tiny", 0.5),
        lambda m: m.gain.data.mul_(3),
        lambda m: setattr(m, "gain", nn.Parameter(x[0].clone())),
        lambda m: m.half(),
    ]:
        change(stock), change(fused)
        with fused_calls(1):
            torch.testing.assert_close(fused(x), stock(x))


@pytest.mark.parametrize("norm", [nn.LayerNorm(H), nn.RMSNorm(H), Scaler()], ids=type)
def test_autocast_and_layouts(device, norm):
    stock, fused, _ = pair(norm, device)
    base = torch.randn(H, 4, H, device=device)
    for x in (base, base.bfloat16(), base.transpose(0, 1), base.transpose(0, 2), base[:0]):
        with torch.autocast(device, torch.bfloat16):
            torch.testing.assert_close(fused(x), stock(x), check_stride=x.numel() > 0)


def test_inputs_that_the_module_refuses_are_still_refused(device):
    _, fused, _ = pair(nn.LayerNorm((4, H)), device)
    fused(torch.ones(2, 4, H, device=device))
    for shape in [(2, 5, H), (2, 4, 7), (H,)]:
        with pytest.raises(RuntimeError, match="normalized_shape"):
            fused(torch.ones(shape, device=device))


class ChannelsFirstNorm(Scaler):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + self.tiny)


class BranchingNorm(Scaler):
    def forward(self, x):
        return super().forward(x) * (2 if x.shape[0] > 100 else 1)


class CountingNorm(Scaler):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class ClampingNorm(Scaler):
    def forward(self, x):
        return super().forward(x.clamp(-1, 1) if x.abs().max() > 5 else x)


class ConfiguredNorm(Scaler):
    def __init__(self):
        super().__init__()
        self.settings = {"gain": 2}

    def forward(self, x):
        return super().forward(x) * self.settings["gain"]


@pytest.mark.parametrize(
    "cls", [ChannelsFirstNorm, BranchingNorm, CountingNorm, ClampingNorm, ConfiguredNorm]
)
def test_what_cannot_be_established_is_left(cls):
    _, fused, report = pair(cls(), "cpu")
    assert type(fused) is cls and getattr(fused, "calls", 0) == 0
    assert not report.fused and len(report.left) == 1


def test_a_model_fused_before_it_has_weights(device):
    stock = randomised(Block()).to(device)
    with torch.device("meta"):
        model = fused_norm.fuse(Block())
    model.load_state_dict(stock.state_dict(), assign=True)
    x = torch.randn(3, H, device=device)
    with fused_calls(2):
        actual = model(x)
    torch.testing.assert_close(actual, stock(x), rtol=1e-5, atol=1e-4)


def test_backward_raises(device):
    _, fused, _ = pair(Block(), device)
    with pytest.raises(RuntimeError, match="fused_norm is for inference"):
        fused(torch.randn(3, H, device=device)).sum().backward()


def test_compile_and_export(device):
    stock, fused, _ = pair(Block(), device)
    stock.first.eps = fused.first.eps = 0.0123  # which no earlier call has established
    x = torch.randn(3, 5, H, device=device)
    dims = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(fused, (x,), dynamic_shapes=dims)
    assert str(program.graph).count("fused_norm.norm") == 2
    torch.compiler.reset()
    compiled = torch.compile(fused, backend="fused_norm", fullgraph=True)
    for candidate in (program.module(), compiled):
        candidate(x[:2])
        with fused_calls(2):
            actual = candidate(x[:2])
        torch.testing.assert_close(actual, stock(x[:2]), rtol=1e-5, atol=1e-4)


def test_fuse_refuses_what_is_no_module():
    with pytest.raises(TypeError, match="fuse: model is of type dict"):
        fused_norm.fuse({})
