"""linear, linear_skip and the norm + linear functions."""

import io
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    DTYPES,
    assert_same_bits,
    assert_within_contract,
    draw_tensor,
    forced_gemm_plan,
    randomised,
    refused,
)

import fused_norm
from fused_norm import reference

bf16, f16, f32 = torch.bfloat16, torch.float16, torch.float32
ACTIVATIONS = [None, "relu", "gelu", "gelu_tanh", "silu"]
PLANS = [
    {"kind": "workspace"},
    *(
        {"kind": "linear", "tile": t, "groups": 2, "m_blocks": b}
        for t in (128, 256)
        for b in (1, 2)
    ),
]
PING_PONG = [{"kind": "linear", "groups": 3, "m_blocks": b} for b in (1, 2)]  # takes no skip


def each_of(plans):
    return pytest.mark.parametrize("plan", plans, ids=lambda plan: str(list(plan.values())))


every_plan, every_plan_without_skip = each_of(PLANS), each_of(PLANS + PING_PONG)
halves = pytest.mark.parametrize("dtype", [f16, bf16], ids=str)
# (m, k, n) that end early, on a boundary and just after one.
SHAPES = [(1, 8, 8), (128, 64, 256), (129, 192, 264), (300, 328, 72), (70, 640, 520)]


def layers(m, k, widths, dtype, device):
    """An input, a skip for the first layer, and weights and biases."""

    def new(*shape, scale=1.0):
        return (torch.randn(shape, device=device) * scale).to(dtype)

    weights = [new(n, k, scale=2 / max(k, 1) ** 0.5) for n in widths]
    return new(m, k), new(m, widths[0]), weights, [new(n) for n in widths]


def check(norm, x, weights, biases=None, norm_weight=None, norm_bias=None, **options):
    if norm == "layer":
        options.setdefault("eps", 1e-5)
        results = fused_norm.layer_norm_linear(
            x, norm_weight, norm_bias, weights, biases, **options
        )
    elif norm == "rms":
        norm_bias = None
        results = fused_norm.rms_norm_linear(x, norm_weight, weights, biases, **options)
    else:
        results = fused_norm.linear(x, weights, biases, **options)
    results = (results,) if options.get("gated") else results
    parameters = {"norm": norm, "norm_weight": norm_weight, "norm_bias": norm_bias}
    expected = reference.norm_linear(x, weights, biases or (), **parameters, **options)
    for result, wanted in zip(results, expected, strict=True):
        assert result.dtype == x.dtype and result.is_contiguous()
        assert_within_contract(result, wanted)
    return results


def check_skip(x, weight, skip, bias=None):
    total = fused_norm.linear_skip(x, weight, skip, bias)
    assert total.dtype == torch.result_type(x, skip) and total.is_contiguous()
    assert_within_contract(total, reference.linear_skip(x, weight, skip, bias))
    return total


def check_norm_of_sum(kind, x, weight, skip, bias=None, norm_weight=None, norm_bias=None, **rest):
    given = {"norm": kind, "norm_weight": norm_weight, "norm_bias": norm_bias} | rest
    result, total = fused_norm.linear_skip(x, weight, skip, bias, return_sum=True, **given)
    assert_within_contract(total, reference.linear_skip(x, weight, skip, bias))
    expected = reference.norm(total, None, norm_weight, norm_bias, centered=kind == "layer", **rest)
    assert result.dtype == total.dtype == torch.result_type(x, skip)
    assert_within_contract(result, expected.result)
    assert_same_bits(fused_norm.linear_skip(x, weight, skip, bias, **given), result)
    return result


@every_plan
@halves
def test_linear_skip(device, dtype, plan):
    for m, k, n in SHAPES:
        x, skip, (weight,), (bias,) = layers(m, k, [n], dtype, device)
        with forced_gemm_plan(device, **plan):
            check_skip(x, weight, skip)
            check_skip(x, weight, skip + 30, bias)


@every_plan_without_skip
@halves
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_and_gates(device, dtype, plan, activation):
    for m, k, n in SHAPES:
        x, _, weights, biases = layers(m, k, [n, n], dtype, device)
        with forced_gemm_plan(device, **plan):
            check(None, x, weights[:1], biases[:1], activation=activation)
            check(None, x, weights, biases, activation=activation, gated=True)


@every_plan_without_skip
@halves
def test_norms(device, dtype, plan, kind):
    for m, k, n in SHAPES:
        x, _, weights, biases = layers(m, k, [n, 8, 136, n], dtype, device)
        x = x * torch.logspace(-2, 2, m, device=device)[:, None].to(dtype) + 1
        parameters = dict(zip(["norm_weight", "norm_bias"], torch.randn(2, k).to(x), strict=True))
        with forced_gemm_plan(device, **plan):
            check(kind, x, weights, [None, *biases[1:]], **parameters)
            check(kind, x, weights[:1])
            options = {"activation": "silu", "gated": True, "weight_offset": 1.0, "eps": 0.1}
            check(kind, x, weights[::3], None, parameters["norm_weight"], **options)


@every_plan
@halves
def test_the_norm_of_a_sum(device, dtype, plan, kind):
    for m, k, n in SHAPES:
        x, skip, (weight,), (bias,) = layers(m, k, [n], dtype, device)
        parameters = torch.randn(2, n).to(x)
        with forced_gemm_plan(device, **plan):
            check_norm_of_sum(kind, x, weight, skip)
            check_norm_of_sum(kind, x, weight, skip + 30, bias, *parameters, eps=0.1)
            options = {"weight_offset": 1.0, "round_before_weight": True}
            check_norm_of_sum(kind, x, weight, skip, None, parameters[0], **options)
            check_norm_of_sum(kind, x, weight, skip, None, *parameters.float())


def test_the_norm_of_any_sum(device, dtype, kind):
    for m, k, n in [(5, 16, 24), (70, 16, 21), (0, 8, 8), (3, 0, 8)]:
        x, skip, (weight,), (bias,) = layers(m, k, [n], dtype, device)
        for each in (skip, skip.float(), bias, bias[0].double()):
            check_norm_of_sum(kind, x, weight, each, bias, bias)


@every_plan
@pytest.mark.parametrize("eps", [0.0, 1e-5])
def test_the_norm_of_a_hard_sum(device, plan, kind, eps):
    values = torch.randn(600, device=device)
    steps = (torch.arange(600, device=device) // 256).float()
    rows = [values * size for size in (0, 1e-38, 1e-25, 1, 1e25, 5e37)]
    rows += [values * 0 + 3e30, values + 200, (steps - 1) * 3e38, values * 1e-25 ** (steps - 1)]
    rows += [(values > 2.5) * 2.0**-7 + 1, values * torch.nan]
    skip = torch.stack(rows).bfloat16()
    x, weight = skip.new_zeros(len(rows), 8), skip.new_zeros(600, 8)
    with forced_gemm_plan(device, **plan):
        check_norm_of_sum(kind, x, weight, skip, eps=eps)


@every_plan
@pytest.mark.parametrize(("k", "n"), [(64, 1000), (1024, 768), (320, 4096), (64, 8192)])
def test_the_norm_of_many_rows(cuda, plan, k, n):
    x, skip, (weight,), (bias,) = layers(12_000_000 // n, k, [n], bf16, cuda)
    with forced_gemm_plan(cuda, **plan):
        check_norm_of_sum("layer", x, weight, skip, bias, bias, bias)
        check_norm_of_sum("rms", x, weight, skip, None, bias)


def test_norms_of_sums_on_streams_and_in_graphs(cuda):
    x, skip, (weight,), _ = layers(3000, 256, [4096], bf16, cuda)
    graph, streams = torch.cuda.CUDAGraph(), [torch.cuda.Stream(priority=-i) for i in range(4)]
    with forced_gemm_plan(cuda, kind="linear"):
        with torch.cuda.graph(graph):
            captured = fused_norm.linear_skip(x, weight, skip, norm="rms")
        graph.replay()
        skip.mul_(3)
        graph.replay()
        torch.cuda.synchronize()
        results = []
        for stream in streams * 10:
            with torch.cuda.stream(stream):
                results.append(fused_norm.linear_skip(x, weight, skip, norm="rms"))
    torch.cuda.synchronize()
    for result in results:
        assert_same_bits(result, captured)


@every_plan
def test_blocks_that_take_many_tiles(cuda, plan):
    x, skip, (weight,), (bias,) = layers(5000, 320, [2304], bf16, cuda)
    _, _, weights, _ = layers(1, 2304, [1000, 1000], bf16, cuda)
    with forced_gemm_plan(cuda, **plan):
        total = check_skip(x, weight, skip, bias)
        for norm in ("rms", "layer"):
            check(norm, total, weights, None, bias, activation="silu", gated=True)
        check(None, x, [weight, weight[:72]], [bias, bias[:72]], activation="gelu")
        check(None, total, weights * 2, [bias[:1000]] * 4)


@each_of(PING_PONG)
@halves
def test_warpgroups_that_take_many_turns(cuda, dtype, plan):
    for m, k in [(5000, 64), (5000, 328), (1800, 1024)]:
        x, _, weights, biases = layers(m, k, [1000, 1000, 72], dtype, cuda)
        transposed = [weight.T.contiguous().T for weight in weights]
        with forced_gemm_plan(cuda, **plan):
            check(None, x, weights, [biases[0], None, biases[2]], activation="gelu")
            check(None, x, transposed, biases)
            (before,) = check(None, x, weights[:2], activation="silu", gated=True)
            x[1::2] = torch.nan
            after = fused_norm.linear(x, weights[:2], activation="silu", gated=True)
        assert_same_bits(after[::2], before[::2])


@every_plan_without_skip
@halves
def test_on_average_closer_than_the_unfused_code(device, dtype, plan, kind):
    x, _, weights, _ = layers(256, 512, [512, 512], dtype, device)
    options = {"norm_weight": torch.randn(512).to(x), "activation": "gelu", "gated": True}
    with forced_gemm_plan(device, **plan):
        (result,) = check(kind, x, weights, eps=1e-5, **options)
    ((exact, unfused, _),) = reference.norm_linear(x, weights, norm=kind, eps=1e-5, **options)
    assert (result - exact).norm() <= 1.001 * (unfused - exact).norm()


@halves
@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_every_value_is_activated_to_its_last_place(cuda, activation, dtype):
    values = torch.arange(-(2**15), 2**15, device=cuda).short().view(dtype)
    if dtype == bf16:  # which also has the far tails, and squares that leave float32
        values = values[(values > -6) & (values < 2.0**60)]
    x = F.pad(values[:, None], (0, 7))
    with forced_gemm_plan(cuda, kind="linear"):
        result = fused_norm.linear(x, torch.eye(8).to(x), activation=activation)[:, 0]
    ((exact, *_),) = reference.norm_linear(x, [torch.eye(8).to(x)], activation=activation)
    checked = values != -math.inf  # where PyTorch has -inf * 0
    exact = exact[checked, 0]
    assert_within_contract(result[checked], reference.Expected(exact, torch.zeros_like(exact)))


@every_plan
@pytest.mark.parametrize(
    ("value", "norm_weight", "weight", "eps", "expected"),
    [(1024, 128, 2**-6, 0.0, 128), (2**-13, 2**-13, 1, 1e-12, 0.0078125)],
)
def test_input_times_weight_may_leave_float16(
    device, plan, value, norm_weight, weight, eps, expected
):
    x, w, matrix = (
        torch.full(shape, number, dtype=f16, device=device)
        for shape, number in [((2, 64), value), ((64,), norm_weight), ((8, 64), weight)]
    )
    with forced_gemm_plan(device, **plan):
        result = fused_norm.rms_norm_linear(x, w, matrix, eps=eps)
    assert (result == expected).all()


def test_a_large_mean_does_not_cancel(device):
    x = torch.tensor([[1.0, -1.0] * 32], device=device)
    weight, skip = torch.tensor([[0.3, 0.1] * 32], device=device), torch.full_like(x, 1e6)
    total = fused_norm.linear_skip(x, torch.eye(64).to(x), skip)
    result = fused_norm.layer_norm_linear(total, None, None, weight)
    assert result.item() == pytest.approx(6.399968, abs=2e-6)


@every_plan
def test_a_large_mean_in_half_precision(device, plan):
    x = torch.tensor([[1.0, -1.0] * 160], dtype=f16, device=device)
    weight, ones = torch.tensor([[0.25, 0.125] * 160] * 8).to(x), torch.ones(320).to(x)
    with forced_gemm_plan(device, **plan):
        total = fused_norm.linear_skip(x, ones.diag(), x * 0 + 2000)
        result = fused_norm.layer_norm_linear(total, ones, None, weight)
    assert (result == 20).all()


@every_plan
def test_rows_do_not_depend_on_each_other(device, plan, kind):
    x, skip, (weight,), (bias,) = layers(200, 64, [128], bf16, device)
    _, _, weights, _ = layers(1, 128, [96, 96], bf16, device)
    norm = [bias] if kind == "rms" else [bias, bias]
    function = getattr(fused_norm, f"{kind}_norm_linear")

    def block():
        with forced_gemm_plan(device, **plan):
            total = fused_norm.linear_skip(x, weight, skip)
            return function(total, *norm, weights, activation="relu", gated=True)

    before = block()
    x[1::2] = torch.nan
    after = block()
    assert_same_bits(after[::2], before[::2])
    assert after[1::2].isnan().all()


@every_plan_without_skip
def test_a_replay_follows_the_weights(cuda, plan):
    x, _, (weight,), _ = layers(130, 64, [64], bf16, cuda)
    norm_weight = torch.ones(64).to(x)
    graph = torch.cuda.CUDAGraph()
    with forced_gemm_plan(cuda, **plan):
        fused_norm.rms_norm_linear(x, norm_weight, weight)
        with torch.cuda.graph(graph):
            result = fused_norm.rms_norm_linear(x, norm_weight, weight)
        norm_weight.normal_(), weight.normal_()
        graph.replay()
        assert_same_bits(result, fused_norm.rms_norm_linear(x, norm_weight, weight))


@settings(max_examples=40)
@given(data=st.data())
def test_any_shape_and_layout(device, data):
    sizes = st.integers(1, 70) | st.integers(1, 5).map(lambda n: 64 * n)
    dtype, k, n = data.draw(DTYPES), data.draw(sizes), max(data.draw(sizes), 8)
    lead = data.draw(st.lists(st.integers(1, 40), max_size=2))
    x, weight, bias, norm_weight = (
        draw_tensor(data, shape, dtype, device) for shape in ([*lead, k], [n, k], [n], [k])
    )
    skip = draw_tensor(data, [*lead, n], data.draw(st.sampled_from([dtype, f32])), device)
    check_skip(x, weight, skip, bias)
    check("rms", x, [weight], [bias], norm_weight)


@every_plan
def test_strided_operands(device, plan):
    x, skip, (weight,), (bias,) = layers(150, 136, [136], bf16, device)
    with forced_gemm_plan(device, **plan):
        for rows in (
            x[:, :128],
            x[:, 1:129],
            x.T.contiguous().T[:, :128],
            x[:1, :128].expand(150, -1),
        ):
            check_skip(rows, weight[:128, 8:], skip[:, 3:131], bias[1:129])
            check("rms", rows, [weight[:, :128]], None, bias[1:129])


@every_plan
@halves
def test_transposed_weights(device, dtype, plan):
    for m, k, n in SHAPES:
        x, skip, weights, biases = layers(m, k, [n, n], dtype, device)
        weights = [weight.T.contiguous().T for weight in weights]
        with forced_gemm_plan(device, **plan):
            check_norm_of_sum("layer", x, weights[0], skip, biases[0])
            check(None, x, weights, biases, activation="gelu_tanh")
            check(None, x, weights, gated=True)


@pytest.mark.parametrize(("m", "k", "n"), [(0, 8, 8), (3, 0, 8), (3, 8, 0)])
def test_empty(device, m, k, n):
    x, skip, (weight,), (bias,) = layers(m, k, [n], bf16, device)
    expected = F.linear(x, weight, bias)
    assert_same_bits(fused_norm.rms_norm_linear(x, None, weight, bias), expected)
    assert_same_bits(fused_norm.linear_skip(x, weight, skip, bias), expected + skip)


@halves
def test_the_cpus_own_gemm_in_blocks_of_rows(dtype):
    x, skip, (weight,), (bias,) = layers(1100, 24, [4001], dtype, "cpu")
    check_skip(x, weight, skip, bias)
    check(None, x.T.contiguous().T, [weight.T.contiguous().T], activation="gelu")


def test_a_skip_broadcasts(device):
    x, skip, (weight,), _ = layers(6, 16, [8], bf16, device)
    for each in (skip[0], skip[:, :1].float(), skip[0, 0].float()):
        check_skip(x, weight, each)
        with forced_gemm_plan(device, kind="workspace"):
            assert_same_bits(fused_norm.linear_skip(x, weight, each), F.linear(x, weight) + each)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(4, 7)}, "weight has shape [4, 7]; it must be [out, 8]"),
        ({"weight": torch.ones(4, 8).half()}, "weight has dtype float16; it must have input's"),
        ({"weight": torch.ones(4, 8, device="meta")}, "weight is on meta"),
        ({"weight": ()}, "weight is empty"),
        ({"bias": torch.ones(5)}, "bias has shape [5]"),
        ({"bias": (None, None)}, "bias has length 2"),
        ({"norm_weight": torch.ones(7)}, "norm_weight has shape [7]"),
        ({"activation": "swish"}, "activation is 'swish'"),
        ({"gated": True}, "gated is True"),
        ({"gated": True, "weight": (torch.ones(4, 8), torch.ones(5, 8))}, "gated is True"),
        ({"eps": -1.0}, "eps is -1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(change, message):
    arguments = {"input": torch.ones(2, 8), "norm_weight": None, "weight": torch.ones(4, 8)}
    with refused("rms_norm_linear", message):
        fused_norm.rms_norm_linear(**arguments | change)


def test_bad_skips_and_types():
    x, weight = torch.ones(2, 8), torch.ones(4, 8)
    with refused("linear_skip", "skip has shape [2, 8]"):
        fused_norm.linear_skip(x, weight, x)
    for message, options in {
        "norm is 'group'; it must be 'rms' or 'layer'": {"norm": "group"},
        "norm is 'None'": {"norm_weight": weight[:, 0]},
        "norm is None; eps, round_before_weight and return_sum need": {"return_sum": True},
        "norm_bias has shape [8]": {"norm": "layer", "norm_bias": x[0]},
        "eps is -1": {"norm": "rms", "eps": -1.0},
        "weight_offset is 1": {"norm": "rms", "weight_offset": 1.0},
    }.items():
        with refused("linear_skip", message):
            fused_norm.linear_skip(x, weight, x[:, :4], **options)
    with refused("LinearSkip", "norm is RMSNorm((8,)"):
        fused_norm.LinearSkip(8, 4)(x, x[:, :4], norm=torch.nn.RMSNorm(8))
    with refused("linear", "weight is of type int", TypeError):
        fused_norm.linear(x, (weight, 3))
    with pytest.raises(RuntimeError, match="take no nested tensor"):
        fused_norm.linear(torch.nested.nested_tensor([x, x], layout=torch.jagged), weight)


def test_a_backward_pass_raises():
    result = fused_norm.linear(torch.ones(2, 8), [torch.ones(4, 8, requires_grad=True)])[0]
    with refused("linear", "fused_norm is for inference"):
        result.sum().backward()


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.out = fused_norm.LinearSkip(64, 64)
        self.up = fused_norm.RMSNormLinear(64, 32, False, 1e-6, activation="silu", gated=True)
        self.heads = fused_norm.LayerNormLinear(64, (8, 16))

    def forward(self, x):
        normalized, total = self.out(x, x, norm=self.up.norm, return_sum=True)
        post_norm = self.out(x, x, norm=self.heads.norm)
        handed = self.up(normalized, normalized=True), *self.heads(post_norm, normalized=True)
        return self.up(self.out(x, x)), *self.heads(total), *handed

    def stock(self, x):
        total = F.linear(x, self.out.weight, self.out.bias) + x
        gate, up = (layer(self.up.norm(total)) for layer in self.up.linears)
        heads = (layer(self.heads.norm(total)) for layer in self.heads.linears)
        return (F.silu(gate) * up, *heads) * 2


@torch.no_grad()
def test_modules_compile_and_export(device):
    block, x = randomised(Block()).to(device), torch.randn(3, 5, 64, device=device)
    torch.testing.assert_close(block(x), block.stock(x), rtol=1e-4, atol=1e-3)
    program = torch.export.export(block, (x,), dynamic_shapes=[{1: torch.export.Dim("tokens")}])
    torch.export.save(program, file := io.BytesIO())
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for run in (torch.export.load(file).module(), compiled):
        torch.testing.assert_close(run(x[:, :4].clone()), block(x[:, :4].clone()), rtol=0, atol=0)


@torch.no_grad()
def test_onnx():
    block, x = randomised(Block()).eval(), torch.randn(3, 64)
    results = torch.onnx.export(block, (x,), dynamo=True, verbose=False)(x)
    torch.testing.assert_close(tuple(results), block(x), rtol=1e-4, atol=1e-3)
