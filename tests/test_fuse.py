"""`fuse` on users' own modules."""

import copy
import functools
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_bits, fused_calls, randomised
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fused_norm
from fused_norm import Report

H = 32


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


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
    assert "forward" not in vars(fused) and getattr(fused, "calls", 0) == 0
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


def test_one_model_is_trained_and_evaluated_in_turn(device):
    stock, fused, _ = pair(Block(), device)
    x = torch.randn(3, H, device=device)
    for training in (True, False):
        for model in (stock, fused):
            with torch.enable_grad(), fused_calls(0):
                model.train(training)(x).square().mean().backward()
            torch.optim.SGD(model.parameters(), 1e-4).step()
        for ours, theirs in zip(fused.parameters(), stock.parameters(), strict=True):
            assert_same_bits(ours.grad, theirs.grad)
        with torch.inference_mode(), fused_calls(2):
            actual = fused(x)
        torch.testing.assert_close(actual, stock(x), rtol=1e-5, atol=1e-4)


def test_a_frozen_model_runs_fused_until_its_input_needs_a_gradient(device):
    stock, fused, _ = pair(Block().requires_grad_(False), device)
    x = torch.randn(3, H, device=device)
    with torch.enable_grad():
        with fused_calls(2):
            fused(x)
        x.requires_grad_()
        assert_same_bits(*(torch.autograd.grad(m(x).sum(), x)[0] for m in (fused, stock)))


def test_transforms_get_the_stock_code(device):
    stock, fused, _ = pair(Block().requires_grad_(False), device)
    x, tangent = torch.randn(2, 3, 5, H, device=device)
    assert_same_bits(torch.vmap(fused)(x), torch.vmap(stock)(x))
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, tangent)
        assert_same_bits(
            *(torch.autograd.forward_ad.unpack_dual(m(dual))[1] for m in (fused, stock))
        )


def test_unfuse_gives_the_stock_model_back(device):
    stock, fused, _ = pair(Block(), device)
    x = torch.randn(3, H, device=device)
    held = fused.first.forward
    fused_norm.fuse(fused)(x)
    assert fused_norm.unfuse(fused) is fused
    for ours, theirs in zip(fused.modules(), stock.modules(), strict=True):
        assert type(ours) is type(theirs) and vars(ours).keys() == vars(theirs).keys()
    assert b"fused_norm" not in pickle.dumps(fused) and repr(fused) == repr(stock)
    with fused_calls(0):
        assert_same_bits(fused(x), stock(x))
        assert_same_bits(held(x), stock.first(x))
    fused_norm.fuse(fused)
    with fused_calls(2):
        fused(x)


@pytest.mark.parametrize(
    ("exclude", "left"),
    [("0.first", ["0.first"]), (["1", "0.second"], ["0.second", "1.first", "1.second"])],
)
def test_exclude(device, exclude, left):
    model, report = nn.Sequential(Block(), Block()).to(device), Report()
    fused_norm.fuse(model, exclude=exclude, report=report)
    assert report.left == [(name, "it is excluded") for name in left]
    assert all("forward" not in vars(model.get_submodule(name)) for name in left)
    with fused_calls(4 - len(left)):
        model(torch.randn(3, H, device=device))
    assert len(report.fused) == 2 * (4 - len(left))


def test_an_error_leaves_the_model_as_it_was(monkeypatch):
    model, report = nn.Sequential(Block(), Block()), Report()
    before = [dict(vars(module)) for module in model.modules()]
    with pytest.raises(ValueError, match=r"'0\.third', which names no module"):
        fused_norm.fuse(model, exclude=["0.first", "0.third"])
    with pytest.raises(TypeError, match="exclude holds a Block"):
        fused_norm.fuse(model, exclude=[model[0]])

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("fused_norm.fusion.residuals.Rewriter.joined", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fused_norm.fuse(model, report=report)
    assert [vars(module) for module in model.modules()] == before and report == Report()


@pytest.mark.parametrize("twin_of", [copy.copy, lambda m: m._replicate_for_data_parallel()])
def test_a_shallow_copy_runs_on_its_own_state(device, twin_of):
    _, fused, _ = pair(Scaler(), device)
    x = torch.randn(3, H, device=device)
    fused(x)
    twin = twin_of(fused)
    twin._parameters, twin.tiny = {"gain": x[0]}, 1.0
    with fused_calls(1):
        torch.testing.assert_close(twin(x), Scaler.forward(twin, x))


def test_a_deleted_model_is_freed_at_once(device):
    _, fused, _ = pair(Block(), device)
    fused(torch.randn(3, H, device=device))
    gc.collect()
    weights = [weakref.ref(parameter) for parameter in fused.parameters()]
    del fused
    assert not any(weight() is not None for weight in weights)


def test_a_forward_outlives_its_module(device):
    stock, x = randomised(Block()).to(device), torch.randn(3, H, device=device)
    forward = fused_norm.fuse(copy.deepcopy(stock)).forward
    with fused_calls(2):
        actual = forward(x)
    torch.testing.assert_close(actual, stock(x), rtol=1e-5, atol=1e-4)


def test_a_first_call_can_be_captured(cuda):
    stock, fused, _ = pair(type("Norm", (nn.LayerNorm,), {})(H), cuda)
    x, graph = torch.zeros(3, H, device=cuda), torch.cuda.CUDAGraph()
    fused_norm.layer_norm(x, H, stock.weight, stock.bias)  # loads the kernel
    with torch.cuda.graph(graph):
        result = fused(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, stock(x))


def test_tracers_get_the_stock_code():
    stock, fused, _ = pair(nn.Sequential(nn.LayerNorm(H), Scaler()), "cpu")
    x = torch.randn(3, H)
    for traced in (make_fx(fused)(x), torch.fx.symbolic_trace(fused)):
        assert "fused_norm" not in traced.code
        torch.testing.assert_close(traced(x), stock(x))


def test_forward_keeps_its_signature():
    stock, fused, _ = pair(nn.TransformerDecoderLayer(H, 4, 8), "cpu")
    assert inspect.signature(fused.forward) == inspect.signature(stock.forward)


def test_compile_and_export(device):
    stock, fused, _ = pair(Block(), device)
    stock.first.eps = fused.first.eps = 0.0123
    x = torch.randn(3, 5, H, device=device)
    dims = ({0: torch.export.Dim.DYNAMIC},)
    with torch.enable_grad():
        program = torch.export.export(fused, (x,), dynamic_shapes=dims)
    strict = torch.export.export(fused, (x[:2],), strict=True)
    assert strict.state_dict.keys() == program.state_dict.keys() == stock.state_dict().keys()
    assert str(program.graph).count("fused_norm.norm") == 2
    torch.compiler.reset()
    compiled = torch.compile(fused, backend="eager", fullgraph=True)
    for candidate, count in ((program.module(), 2), (strict.module(), 0), (compiled, 0)):
        candidate(x[:2])
        with fused_calls(count):
            actual = candidate(x[:2])
        torch.testing.assert_close(actual, stock(x[:2]), rtol=1e-5, atol=1e-4)


def test_a_graph_break_in_a_compiled_block(device):
    class Broken(Block):
        def forward(self, x):
            x = self.first(x + x.flip(0))
            torch._dynamo.graph_break()
            return self.second(x)

    stock, fused, _ = pair(Broken(), device)
    x, graphs = torch.randn(3, H, device=device), []
    torch.compiler.reset()
    compiled = torch.compile(fused, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_same_bits(compiled(x), stock(x))
    assert len(graphs) == 2


@pytest.mark.parametrize("name", ["fuse", "unfuse"])
def test_what_is_no_module_is_refused(name):
    assert name in dir(fused_norm)
    with pytest.raises(TypeError, match=f"{name}: model is of type dict"):
        getattr(fused_norm, name)({})
