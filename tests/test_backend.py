"""torch.compile(backend="fused_norm"), through Inductor's code generation."""

import copy

import pytest
import torch
import torch.nn.functional as F
from graph_support import compiled, operators, ours, rms, without_codegen
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fused_norm import Report
from fused_norm.fusion import lowering
from fused_norm.fusion.backend import BackendPass

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def x(device):
    return torch.randn(4, 8, device=device)


@pytest.fixture
def ln(device):
    module = nn.LayerNorm(8, device=device)
    nn.init.normal_(module.weight)
    return module


def fused(report):
    return [entry.what for entry in report.fused]


def test_a_write_through_data_is_kept(x):
    def function(x):
        x.data.mul_(2)
        return F.layer_norm(x, [8]) + x

    twin = x.clone()
    assert_close(compiled(function)(x), function(twin))
    assert torch.equal(x, twin)


@pytest.mark.parametrize(
    "function",
    [
        lambda ln, x: F.layer_norm(x, [8]).data,
        lambda ln, x: F.layer_norm(x.data, [8]),
        lambda ln, x: ln(x.data),
        lambda ln, x: checkpoint(ln, x, use_reentrant=False),
        lambda ln, x: checkpoint(ln, x, use_reentrant=True),
    ],
    ids=["data of result", "data of input", "data into module", "checkpoint", "reentrant"],
)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_data_and_checkpoints(x, ln, function):
    result = compiled(function, report := Report())(ln, x)
    assert type(result) is torch.Tensor
    assert_close(result, function(ln, x))
    assert fused(report) == ["layer_norm"]


def test_a_view_as_another_dtype(x):
    result = compiled(lambda x: x.view(torch.float32).softmax(-1))(x.view(torch.int32))
    assert_close(result, x.softmax(-1))


@torch.enable_grad()
def test_gradients_are_the_stock_ones(x, ln):
    def function(x):
        return checkpoint(ln, x + x.flip(0), use_reentrant=False)

    leaves, upstream = [x.requires_grad_(), *ln.parameters()], torch.randn_like(x)
    actual = torch.autograd.grad(compiled(function, report := Report())(x), leaves, upstream)
    assert_close(actual, torch.autograd.grad(function(x), leaves, upstream))
    assert not report.fused and "needs gradients" in str(report)


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_modes(x, ln, mode):
    def function(x):
        return ln(x + x)

    candidate = compiled(function, mode=mode)
    for _ in range(4):  # a CUDA graph is warmed up, recorded and replayed
        ln.weight.normal_()
        assert_close(candidate(x.normal_()).clone(), function(x))
    with operators() as events:
        candidate(x)
    assert ours(events) == ([] if x.is_cuda else ["norm"])  # a replay calls no operator


def test_bad_options_are_named(x, ln):
    with pytest.raises(Exception, match="Unexpected optimization option reprot"):
        compiled(ln, options={"reprot": Report()})(x)
    with pytest.raises(Exception, match="report is of type list"):
        compiled(ln, options={"report": []})(x)


class SetEps(CustomGraphPass):
    def __init__(self, eps):
        self.eps = eps

    def __call__(self, graph):
        (add,) = graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)
        add.update_arg(1, self.eps)

    def uuid(self):
        return f"eps {self.eps}"


def test_a_users_pass_runs_first_and_is_part_of_the_cache_key(x):
    plain = [lambda graph, eps=eps: SetEps(eps)(graph) for eps in (3.0, 4.0)]
    for eps, their_pass in enumerate([SetEps(1.0), SetEps(2.0), *plain], 1):
        result = compiled(rms, options={"joint_custom_pre_pass": their_pass})(x)
        assert_close(result, F.rms_norm(x, [8], eps=eps))
    with torch._inductor.config.patch(joint_custom_pre_pass=SetEps(5.0)):
        assert_close(compiled(rms)(x), F.rms_norm(x, [8], eps=5))


def test_caches_are_on_and_apart_from_inductors(x, ln):
    def hits(candidate, calls):
        counters.clear()
        candidate(x)
        with operators() as events:
            assert_close(candidate(x), ln(x))
        assert len(ours(events)) == calls
        return counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"][
            "fxgraph_cache_hit"
        ]

    hits(compiled(ln), 1)
    torch.compiler.reset()
    hits(torch.compile(ln), 0)
    assert hits(compiled(ln), 1) == (1, 1)
    assert hits(compiled(ln, report := Report()), 1) == (0, 1)
    assert fused(report) == ["layer_norm"]


def spelled_eps(x, number):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + number)


@pytest.mark.parametrize(
    "function",
    [
        spelled_eps,
        lambda x, number: F.layer_norm(x * number, [8], eps=1 / number),
        lambda x, number: (x * number).softmax(-1),
    ],
    ids=["eps", "eps and a factor", "scale"],
)
def test_numbers_that_change_between_calls(x, function):
    candidate = compiled(function, fullgraph=True)
    for number in (1.0, 2.0, 4.0):
        assert_close(candidate(x, number), function(x, number))


def test_dynamic_shapes_keep_eps_a_guarded_constant(device):
    def function(x, skip, eps):
        return spelled_eps(total := x + skip, eps), total

    candidate = compiled(function, report := Report(), dynamic=True, fullgraph=True)
    for shape, eps in [((3, 5, 8), 0.5), ((7, 2, 24), 0.5), ((3, 5, 8), 2.0)]:
        arguments = (*(torch.randn(shape, device=device) for _ in range(2)), eps)
        assert_close(candidate(*arguments), function(*arguments))
    assert fused(report) == ["add + rms_norm"] * 2  # one graph for each eps


def test_masked_rows_are_the_stock_ones(device):
    def function(logits, masks):
        rows = [(x + mask).softmax(-1) for x, mask in zip(logits, masks, strict=True)]
        x, mask = logits[0], masks[0]
        heads = x.expand(1, 2, 8, 8) * torch.eye(8).to(x)
        attention = (heads @ heads.transpose(-2, -1) / 2.0 + mask).softmax(-1) @ heads
        return rows, ((x * 0.3 + mask) / 2).mT.log_softmax(0), (x - 1e4).softmax(-1), attention

    x = torch.tensor([[3, 0, -1, -2, 0, 1, -3, -1]], device=device)
    logits = [x.half(), x.half(), x.bfloat16()]
    masks = [torch.full_like(x, low) for x, low in zip(logits, (-1e4, -65504, -1e4), strict=True)]
    result = compiled(function)(logits, masks)
    assert_close(result, function(logits, masks))
    assert [row[0, 0] for row in result[0]] == [0.125] * 3


def test_dead_operands_are_overwritten_and_no_others(device, monkeypatch):
    def function(x, m, w):
        first = x + x @ m  # x is the caller's
        second = first + (rms(first) * w) @ m
        branch = (rms(second) * w) @ m
        third = second + branch  # branch is read again
        return F.layer_norm(rms(third) @ m, [8]), branch[1:], third

    monkeypatch.setattr(lowering, "IN_PLACE_BYTES", 0)
    arguments = [torch.randn(shape, device=device) for shape in [(2, 3, 8), (8, 8), (8,)]]
    given = copy.deepcopy(arguments)
    candidate = compiled(function, Report(), {"fx_graph_cache": False})
    candidate(*given)
    with operators() as events:
        result = candidate(*given)
    assert_close(result, function(*arguments), rtol=1e-4, atol=1e-4)
    assert_close(given, arguments, rtol=0, atol=0)
    overwrites = device == "cuda" or torch.__version__ >= "2.16"
    assert ours(events) == (
        ["norm_out", "norm_", "norm_out", "norm_out"] if overwrites else ["norm"] * 4
    )


def test_an_input_is_read_before_it_is_overwritten(device):
    def function(x, skip, weight):
        total = x + skip[:1]
        x[0].zero_()
        return F.rms_norm(total, [8]), F.layer_norm(skip + total * 1.5, [8], weight, weight.flip(0))

    arguments = [torch.randn(shape, device=device) for shape in [(3, 4, 8), (3, 4, 8), (8,)]]
    given = copy.deepcopy(arguments)
    assert_close(compiled(function)(*given), function(*arguments))
    assert_close(given, arguments, rtol=0, atol=0)


def rope(q):
    return q * 0.5 + torch.cat([-q[..., 64:], q[..., :64]], -1)


CHOICES = {
    "between products": (lambda x, m: rms(x @ m + x) @ m, "add + rms_norm", None),
    "before RoPE": (lambda x, m: rope(rms(x @ m)) @ m, None, "what comes after"),
    "after an activation": (lambda x, m: rms(x.tanh()) @ m, None, "what comes before"),
    "transposed": (lambda x, m: F.layer_norm(x.mT, [128]) @ m, None, ""),
    "an attention map": (
        lambda x, m: (x @ x.mT * 0.1).softmax(-1),
        "matmul + scale + softmax",
        None,
    ),
    "attention": (lambda x, m: (x @ x.mT * 0.1).softmax(-1) @ x, None, "attention kernel"),
}


@pytest.mark.parametrize("name", CHOICES)
def test_a_match_that_would_cost_a_pass_over_memory_is_left(device, name):
    function, what, reason = CHOICES[name]
    x, m = torch.randn(4, 128, 128, device=device), torch.randn(128, 128, device=device) / 11
    assert_close(
        without_codegen(function, report := Report())(x, m), function(x, m), rtol=1e-4, atol=1e-4
    )
    assert fused(report) == ([what] if what else [])
    assert what or reason in report.left[0].what


def test_on_cuda_a_launch_counts_as_a_pass():
    for device, count in [("cpu", 1), ("cuda", 0)]:
        with FakeTensorMode():
            graph = make_fx(lambda x: rms(x).tanh())(torch.empty(1, 128, device=device)).graph
            BackendPass(report := Report())(graph)
        assert len(report.fused) == count
