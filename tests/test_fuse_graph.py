"""Patterns in graphs: what is fused, and that near misses are never rewritten wrongly."""

import copy
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from graph_support import Function, decomposed, exported, rms, traced
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import fused_norm
from fused_norm import InductorPass, Report

bf16, f16, f32 = torch.bfloat16, torch.float16, torch.float32
H = 24


@pytest.fixture(params=[exported, decomposed, traced], ids=lambda route: route.__name__)
def fusions(request):
    """Holds the fused function to the stock one, and returns the names of what was fused."""

    def run(function, *arguments):
        run.report = Report()
        fused = request.param(function, arguments, run.report)
        ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
        actual, expected = fused(*ours), function(*theirs)
        half = any(argument.dtype in (f16, bf16) for argument in arguments)
        tolerance = {"rtol": 2**-6, "atol": 2**-5} if half else {"rtol": 1e-5, "atol": 1e-5}
        torch.testing.assert_close(actual, expected, equal_nan=True, check_stride=True, **tolerance)
        torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerance)
        return [entry.what for entry in run.report.fused]

    return run


@pytest.fixture
def tensors(device):
    x, s = torch.randn(2, 3, 5, H, device=device).unbind()
    w, b = torch.randn(2, H, device=device).unbind()
    return [t.clone() for t in (x, s, w, b)]


def centered(x):
    return x - x.mean(-1, keepdim=True)


SPELLINGS = {
    "divide": ("rms_norm", lambda x, w: x / (x.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt() * w),
    "swapped": ("rms_norm", lambda x, w: w * ((1e-6 + (x * x).mean(2, True)).rsqrt() * x)),
    "reciprocal": ("rms_norm", lambda x, w: x * (1 / (x.square().mean(-1, True) + 0.1).sqrt())),
    "sum": ("rms_norm", lambda x, w: x * ((x * x).sum(-1, True) / H + 1e-6).pow(-0.5) * w),
    "offset": ("rms_norm", lambda x, w: rms(x) * (1 + w)),
    "two dimensions": ("rms_norm", lambda x, w: x * (x.pow(2).mean((-2, -1), True) + 1).rsqrt()),
    "builtin rms": ("rms_norm", lambda x, w: F.rms_norm(x, [H], w)),
    "builtin layer": ("layer_norm", lambda x, w: F.layer_norm(x, [H], w, w)),
    "layer": ("layer_norm", lambda x, w: rms(centered(x)) * w + w),
    "layer, centred twice": (
        "layer_norm",
        lambda x, w: centered(x) / (centered(x).pow(2).mean(-1, True) + 1e-5).sqrt(),
    ),
    "layer, var": (
        "layer_norm",
        lambda x, w: centered(x) * (x.var(-1, keepdim=True, unbiased=False) + 1e-5).rsqrt() * w,
    ),
    "gate": ("rms_norm + gate", lambda x, w: w * rms(x) * F.silu(x.flip(0))),
    "gate first": ("gate + rms_norm", lambda x, w: w * rms(x * F.silu(x.flip(0)))),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(fusions, tensors, name):
    what, function = SPELLINGS[name]
    assert fusions(function, tensors[0], tensors[2]) == [what]


@pytest.mark.parametrize(("cast_in", "cast_back"), list(product([False, True], repeat=2)))
def test_onnx_runtimes_four_cases(fusions, tensors, cast_in, cast_back):
    def function(x, w):
        x = x.float() if cast_in else x
        y = x / (x.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt()
        return w * (y.half() if cast_back else y)

    x, w = tensors[0].to(f16 if cast_in else f32), tensors[2].to(f16 if cast_back else f32)
    assert fusions(function, x, w) == ["rms_norm"]


def adaln(x, s, w, b):
    shift, scale, gate = torch.cat([x, s, x * s], -1)[:, :1].chunk(3, -1)
    total = s + gate * x
    return F.layer_norm(total, [H]) * (1 + scale) + shift, total


def two_layers(x, s, w, b):
    total = x + s
    return F.layer_norm(total + rms(total).tanh(), [H], w, b)


def in_place_add(x, s, w, b):
    x = x.tanh()
    x += s
    return rms(x), x


def permuted(x, s, w, b):
    total = x.transpose(0, 1) + s.transpose(0, 1)
    return F.layer_norm(total, [H]), total.transpose(0, 1).view(-1)


SUMS = {
    "plain": (lambda x, s, w, b: F.layer_norm(x + s, [H], w, b), ["add + layer_norm"]),
    "bias": (lambda x, s, w, b: (rms(t := s + (x + b)) * w, t), ["add + rms_norm"]),
    "broadcast first": (lambda x, s, w, b: rms(s[0] + x), ["add + rms_norm"]),
    "scaled skip": (lambda x, s, w, b: rms(x + s * 1.5), ["add + rms_norm"]),
    "adaln": (adaln, ["scale + add + layer_norm"]),
    "two layers": (two_layers, ["add + rms_norm", "add + layer_norm"]),
    "in place": (in_place_add, ["add + rms_norm"]),
    "both broadcast": (lambda x, s, w, b: rms(x[:1] + s[:, :1]), ["rms_norm"]),
    "alpha": (lambda x, s, w, b: rms(torch.add(x, s, alpha=2)), ["rms_norm"]),
    "skip after": (lambda x, s, w, b: s + rms(x) * w, ["rms_norm"]),
}


@pytest.mark.parametrize("name", SUMS)
def test_sums(fusions, tensors, name):
    function, expected = SUMS[name]
    assert fusions(function, *tensors) == expected


@pytest.mark.parametrize("route", [exported, decomposed, traced])
def test_additions_keep_their_order_and_bits(tensors, route):
    def function(x, s, w, b):
        totals = [s + (x + b), (s + b) + x, (s + x) + b, s.float() + x, x * w + s * 0.3]
        return totals, [F.layer_norm(total, [H]) for total in totals]

    arguments, report = tuple(t.bfloat16() for t in tensors), Report()
    totals, _ = route(function, arguments, report)(*arguments)
    torch.testing.assert_close(totals, function(*arguments)[0], rtol=0, atol=0)
    assert len(report.fused) == 5 and all("add" in entry.what for entry in report.fused)


def shares_statistic(x, s, w, b):
    factor = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    return x * factor, s * factor


def mutates_midway(x, s, w, b):
    factor = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    x[0].mul_(3)
    return x * factor


NEAR_MISSES = {
    "axis": lambda x, s, w, b: x * (x.pow(2).mean(1, True) + 1e-6).rsqrt(),
    "power": lambda x, s, w, b: x * (x.pow(4).mean(-1, True) + 1e-6).rsqrt(),
    "eps outside": lambda x, s, w, b: x / (x.pow(2).mean(-1, True).sqrt() + 0.1),
    "sum, not mean": lambda x, s, w, b: x * (x.pow(2).sum(-1, True) + 1e-6).rsqrt(),
    "another tensor": lambda x, s, w, b: s * (x.pow(2).mean(-1, True) + 1e-6).rsqrt(),
    "sample variance": lambda x, s, w, b: centered(x) / (x.var(-1, keepdim=True) + 1e-5).sqrt(),
    "no keepdim": lambda x, s, w, b: x[0, :, :5] * (x[0, :, :5].pow(2).mean(-1) + 1).rsqrt(),
    "negative eps": lambda x, s, w, b: x * (x.pow(2).mean(-1, True) + -0.01).rsqrt(),
    "shared statistic": shares_statistic,
    "mutation": mutates_midway,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_left_with_a_reason(fusions, tensors, name):
    assert fusions(NEAR_MISSES[name], *tensors) == []
    assert fusions.report.left


def mutates_term(x, s, w, b):
    total = x + s
    s.view(-1).zero_()
    return rms(total)


def mutates_sum(x, s, w, b):
    total = x + s
    total[0].zero_()
    return rms(total), total


def mutates_sum_later(x, s, w, b):
    total = x + s
    y = rms(total)
    total.mul_(2)
    return y, total


def adds_to_input(x, s, w, b):
    x += s
    return rms(x)


def mutates_term_of_weight(x, s, w, b):
    total = x + s
    s.mul_(0.5)
    return rms(total) * total


def adds_wider_in_place(x, s, w, b):
    total = x.tanh()
    total += s.double()
    return rms(total), total


def adds_through_an_alias(x, s, w, b):
    return rms(torch.atleast_2d(x.type_as(s)).add_(s))


def weight_from_sum(x, s, w, b):
    total = x + s
    return rms(total) * total.mean((0, 1))


@pytest.mark.parametrize(
    "function",
    [
        mutates_term,
        mutates_sum,
        mutates_sum_later,
        mutates_term_of_weight,
        adds_wider_in_place,
        adds_to_input,
        adds_through_an_alias,
        weight_from_sum,
        permuted,
    ],
)
def test_mutation_order_and_layout_are_respected(fusions, tensors, function):
    assert len(fusions(function, *tensors)) == 1


def test_a_long_chain_of_adds_in_place(tensors):
    def function(x, s):
        x = x.tanh()
        for _ in range(60):
            x += rms(x) * s
        return x

    report = Report()
    actual = exported(function, tuple(tensors[:2]), report)(*tensors[:2])
    torch.testing.assert_close(actual, function(*tensors[:2]), rtol=1e-4, atol=1e-4)
    assert len(report.fused) == 60


def spelled_softmax(q, k, mask):
    logits = q @ k.mT
    weights = (logits - logits.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


SOFTMAXES = {
    "matmul + scale + mask + softmax": lambda q, k, mask: (
        (q @ k.mT / 5).masked_fill(~mask, -torch.inf).softmax(-1)
    ),
    "matmul + scale + bias + softmax": lambda q, k, mask: (mask * -9.0 + q @ k.mT * 0.2).softmax(
        -1
    ),
    "matmul + log_softmax": lambda q, k, mask: F.linear(q, k[0]).log_softmax(-1),
    "matmul + softmax": spelled_softmax,
    "mask + softmax": lambda q, k, mask: torch.where(mask, q[..., :5], -torch.inf).softmax(-1),
}


@pytest.mark.parametrize("what", SOFTMAXES)
def test_softmaxes_keep_pytorchs_nan_for_an_empty_row(fusions, tensors, what):
    q, k, _, _ = tensors
    mask = torch.rand(5, 5, device=q.device) < 0.7
    mask[2] = False
    assert fusions(SOFTMAXES[what], q, k, mask) == [what]


def test_a_classifier_keeps_its_bias(fusions, tensors):
    x, s, _, b = tensors
    (what,) = fusions(lambda x, w, b: F.linear(x, w, b).softmax(-1), x, s[0], b[:5])
    assert what.startswith("matmul")


def test_softmax_near_misses(fusions, tensors):
    q, k, _, _ = tensors
    assert fusions(lambda q, k: (q @ k.mT * 2).softmax(1), q, k) == []
    assert fusions(lambda q, k: ((t := q @ k.mT).softmax(-1), t), q, k) == []


def test_a_view_as_another_dtype(fusions, tensors):
    assert fusions(lambda x: x.view(f32).softmax(-1), tensors[0].view(torch.int32)) == []


def hidden(mask, dtype):
    return torch.where(mask < 0, torch.full((), 0.0, dtype=dtype, device=mask.device), -torch.inf)


# With x, a mask that hides whole rows, and what is fused.
HALF_LOGITS = {
    "mask": (lambda x, m: (x + m).softmax(-1), "softmax"),
    "scale and mask": (lambda x, m: (m + x * 0.5).float().log_softmax(-1).to(x), "log_softmax"),
    "product and mask": (lambda x, m: (x @ x.mT + m[..., :5]).softmax(-1), "softmax"),
    "two masks": (
        lambda x, m: (x + m).masked_fill(x > 2, -torch.inf).softmax(-1),
        "mask + softmax",
    ),
    "large logits": (lambda x, m: ((x + 900) * 0.3).softmax(-1), "softmax"),
    "large product": (lambda x, m: ((y := x + 9) @ y.mT).softmax(-1), "softmax"),
    "exact": (lambda x, m: (x / 8 + hidden(x, x.dtype)).softmax(-1), "scale + bias + softmax"),
}


@pytest.mark.parametrize("name", HALF_LOGITS)
def test_half_precision_logits_keep_their_rounding(fusions, tensors, name):
    function, what = HALF_LOGITS[name]
    for dtype, low in [(f16, -1e4), (f16, -65504)] if name == "mask" else [(bf16, -1e4)]:
        x = (tensors[0] * 3).to(dtype)
        assert fusions(function, x, torch.full_like(x, low)) == [what]
        assert ("rounds its logits" in str(fusions.report)) == (name != "exact")


def test_half_precision_statistics_are_left(fusions, tensors):
    assert fusions(rms, (tensors[0] * 300).half()) == []
    assert "overflows" in str(fusions.report)
    assert fusions(lambda x: rms(centered(x)), (tensors[0] + 200).bfloat16()) == []
    assert "subtracts its mean in half precision" in str(fusions.report)
    assert fusions(rms, (tensors[0] * 300).bfloat16()) == ["rms_norm"]


def test_an_eps_that_is_a_tensor_is_left(fusions, tensors):
    def function(x, eps):
        return x * (x.pow(2).mean(-1, True) + eps).rsqrt()

    assert fusions(function, tensors[0], tensors[0].new_tensor(0.5)) == []
    assert "its eps is a tensor" in str(fusions.report)


def inner_autocast(x, s, w, b):
    with torch.autocast(x.device.type, bf16):
        y = F.linear(x, s[0])
        return F.layer_norm(y + y, [5]), rms(y), (x @ s.mT * 0.1).softmax(-1)


def inner_no_grad(x, s, w, b):
    with torch.no_grad():
        total = x + s
    return rms(total) * w


def branches(x, s, w, b):
    return torch.cond(x.sum() > 0, lambda x, s: rms(x + s), lambda x, s: x - s, (x, s)) + rms(s)


def changes_shape_in_place(x, s, w, b):
    total = x + s
    total.transpose_(0, 1)
    return rms(total)


def own_calls(x, s, w, b):
    quantize = fused_norm.Quantize(torch.int8)
    own = (
        fused_norm.layer_norm(x, H, return_stats=True),
        fused_norm.rms_norm(x, H, quantize=quantize),
    )
    return own, fused_norm.skip_rms_norm(x, s), rms(x + torch.tensor([2.0]).to(x))


def selects_rows(x, s, w, b):
    return rms(x[s[..., 0] > 0] + w)


@pytest.mark.parametrize(
    "function",
    [inner_autocast, inner_no_grad, branches, changes_shape_in_place, own_calls, selects_rows],
)
@pytest.mark.parametrize("route", [exported, traced])
def test_programs_with_modes_and_control_flow(tensors, route, function):
    report = Report()
    actual = route(function, tuple(tensors), report)(*copy.deepcopy(tensors))
    tolerance = {"rtol": 0.02, "atol": 0.02} if function is inner_autocast else {}
    torch.testing.assert_close(actual, function(*tensors), **tolerance)
    assert report.fused


def test_dynamic_shapes(tensors):
    report = Report()
    dims = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    program = torch.export.export(
        Function(two_layers), tuple(tensors), dynamic_shapes=((dims, dims, None, None),)
    )
    module = fused_norm.fuse_graph(program.module(), report=report)
    for shape in [(3, 5, H), (7, 11, H)]:
        arguments = [*(tensors[0].new_empty(shape).normal_() for _ in range(2)), *tensors[2:]]
        torch.testing.assert_close(module(*arguments), two_layers(*arguments))
    assert len(report.fused) == 2


def test_the_pass_fuses_what_inductor_could_not_merge(tensors):
    def function(x, s, w, m):
        total = x @ m + s
        return F.rms_norm(total, [H], w) @ m, total, F.layer_norm(x.tanh(), [H]).relu()

    torch.compiler.reset()
    arguments, report = (*tensors[:3], torch.randn(H, H).to(tensors[0])), Report()
    everywhere = InductorPass(report=report, min_elements=0, min_width=0)
    options = {"post_grad_custom_pre_pass": everywhere}
    actual = torch.compile(function, options=options)(*arguments)
    torch.testing.assert_close(actual, function(*arguments), rtol=1e-5, atol=1e-4)
    assert [entry.what for entry in report.fused] == ["add + rms_norm"]
    assert "Inductor can merge" in str(report)


@pytest.mark.parametrize(("width", "taken"), [(1001, 0), (4096, 0), (4097, 1), (65536, 1)])
def test_on_cuda_the_inductor_pass_takes_only_rows_that_inductor_is_slow_on(width, taken):
    with FakeTensorMode():
        x, m = torch.empty(512, width, device="cuda"), torch.empty(width, 8, device="cuda")
        graph = make_fx(lambda x, m: rms(x) @ m)(x, m).graph
        InductorPass(report=(report := Report()))(graph)
    assert len(report.fused) == taken
    assert taken or "min_width" in str(report)


def test_backward_through_a_fused_graph_raises(tensors):
    x, _, w, _ = tensors
    result = exported(lambda x, w: rms(x) * w, (x, w), Report())(x, w.requires_grad_())
    with pytest.raises(RuntimeError, match="fused_norm is for inference"):
        result.sum().backward()


def test_fuse_graph_refuses_what_has_no_shapes():
    with pytest.raises(TypeError, match="GraphModule with recorded shapes"):
        fused_norm.fuse_graph(nn.LayerNorm(4))
