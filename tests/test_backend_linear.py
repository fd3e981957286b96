"""The backend's rewrites of linear layers. Most tests take them whether or not they would pay."""

import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from graph_support import compiled, operators, ours, rms, small_model, without_codegen
from torch.testing import assert_close

from fused_norm import _C, Report
from fused_norm.fusion import chains, linear_patterns

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(linear_patterns, "pays", lambda *_, **__: True)
    monkeypatch.setattr(chains, "has_decode_kernels", lambda _: False)


def tensors(device, dtype=torch.bfloat16):
    x, skip = torch.randn(2, 2, 9, 64, device=device).to(dtype)
    return x, skip, *(torch.randn(2, 64, 64, device=device) / 8).to(dtype)


def rewrites(function, *arguments, **settings):
    """What was fused. The result must be as close to float64 as the stock one."""
    result = without_codegen(function, report := Report(), **settings)(*arguments)
    stock, exact = function(*arguments), function(*(each.double() for each in arguments))
    assert result.dtype == stock.dtype and result.stride() == stock.stride()
    assert (result - exact).norm() <= 1.2 * (stock - exact).norm()
    return [what for _, what in report.fused]


def gpt2_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("relu", F.relu),
        ("gelu", F.gelu),
        ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
        ("gelu_tanh", gpt2_gelu),
        ("silu", F.silu),
        ("silu", lambda x: torch.sigmoid(x) * x),
        (None, lambda x: x * torch.sigmoid(1.702 * x)),
        (None, lambda x: F.relu6(4 * x)),
        (None, F.relu6),
        (None, lambda x: F.leaky_relu(x, 1e-3)),
        (None, lambda x: F.relu(x + 256 - 256)),  # which rounds on purpose
        (None, lambda x: F.relu(x) + x.roll(1, -1)),
    ],
)
def test_activations_are_known_by_their_values(device, always, name, activation):
    x, _, weight, _ = tensors(device)
    found = rewrites(lambda x, w: activation(F.linear(x, w, w[0])), x, weight)
    assert found == ([f"linear + {name}"] if name else [])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, s, a, b: F.linear(x, b) * F.silu(F.linear(x, a)), ["gated linear + silu"]),
        (lambda x, s, a, b: F.silu(F.linear(x, a)) * F.linear(s, b), []),
        (
            lambda x, s, a, b: F.silu(F.linear(x, a)) * (u := F.linear(x, b)) - u,
            ["2 linear layers"],
        ),
        (lambda x, s, a, b: s + F.linear(x, a, b[0]), ["linear + add"]),
        (lambda x, s, a, b: torch.add(s, F.linear(x, a), alpha=2), []),
        (lambda x, s, a, b: F.linear(x, a) + s[0], []),
        (lambda x, s, a, b: F.linear(x, a) + s.sin(), []),
        (lambda x, s, a, b: F.silu(F.linear(x, a) + F.linear(F.linear(x, a[:8]), b[:, :8])), None),
    ],
    ids=["gate", "other input", "read again", "add", "alpha", "broadcast", "unstored", "LoRA"],
)
def test_gates_and_adds(device, always, function, expected):
    found = rewrites(function, *tensors(device))
    assert found == expected if expected is not None else "linear + silu" not in found


@pytest.mark.parametrize(
    ("reader", "expected"),
    [
        (lambda y, p, q: F.silu(p) * q, ["gated linear + silu"]),
        (lambda y, p, q: p * F.gelu(q), ["gated linear + gelu"]),
        (lambda y, p, q: F.silu(p) + q, []),
        (lambda y, p, q: F.silu(p) * q - q, []),
        (lambda y, p, q: F.silu(p) * q + y[..., 16:48], []),
    ],
    ids=["Phi-3", "diffusers", "no product", "read again", "whole read again"],
)
def test_a_gate_within_one_weight(device, always, reader, expected):
    def function(x, skip, a, b):
        return reader(y := F.linear(x, a, b[0]), *y.chunk(2, -1))

    assert rewrites(function, *tensors(device)) == expected


def block(x, skip, a, b):
    total = skip + F.linear(x, a)
    normalized = rms(total.to(torch.promote_types(x.dtype, torch.float32))).to(x.dtype) * b[0]
    return total + F.linear(F.silu(F.linear(normalized, a)) * F.linear(normalized, b), a)


def test_a_block_with_dynamic_shapes(device, always):
    assert rewrites(block, *tensors(device, torch.float16), dynamic=True) == [
        "linear + add",
        "gated linear + silu",
        "linear + add",
        "rms_norm",
    ]


def test_nothing_is_taken_where_our_kernel_would_not_run():
    assert rewrites(block, *tensors("cpu")) == ["add + rms_norm"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_the_cpu_takes_half_precision_gemms_that_it_does_faster(dtype):
    x, skip, a, b = tensors("cpu", dtype)
    found = rewrites(block, x.repeat(1, 20, 1), skip.repeat(1, 20, 1), a, b, dynamic=True)
    faster = dtype != torch.float32 and _C.cpu_instruction_set() == "AVX2"
    assert found == ["linear"] * (4 if faster else 0) + ["add + rms_norm"]


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", {"linear_skip": 4, "norm_linear": 4, "norm": 5}),
        ("qwen3", {"linear_skip": 4, "norm_linear": 4, "norm": 5}),
        ("bert", {"linear_skip": 4, "norm_linear": 4, "norm": 5}),
    ],
)
def test_models(device, always, family, expected):
    model, ids = small_model(family, device), torch.randint(3, 99, (2, 17), device=device)
    exact = model(ids)[0]
    fused = without_codegen(model.bfloat16())
    fused(ids)
    with operators() as events:
        output = fused(ids)[0]
    # On CUDA, Inductor keeps the norm of BERT's embeddings. Llama's are stored for linear_skip.
    left = Counter(norm=int((family, device) == ("bert", "cuda")))
    assert Counter(ours(events)) + left == expected
    assert (output - exact).norm() < 1.1 * (model(ids)[0] - exact).norm()


@pytest.mark.parametrize(
    ("family", "expected"),
    [("qwen2", "3 linear layers + RoPE"), ("gemma3_text", "3 linear layers + QK-norm + RoPE")],
)
def test_queries_and_keys_turn_in_their_gemm(device, always, family, expected):
    model, ids = small_model(family, device), torch.randint(3, 99, (2, 17), device=device)
    exact = model.bfloat16().float()(ids)[0]
    torch._dynamo.maybe_mark_dynamic(ids, 1)
    output = without_codegen(model.bfloat16(), report := Report())(ids)[0]
    assert [what for _, what in report.fused].count(expected) == 2, report
    assert (output - exact).norm() < 1.1 * (model(ids)[0] - exact).norm()


def test_a_large_block_runs_in_our_kernels_and_follows_its_weights(cuda):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    x, skip = torch.randn(2, 8, 2048, 1024, device=cuda).bfloat16()
    a, b = (torch.randn(2, 1024, 1024, device=cuda) / 32).bfloat16()
    fused = compiled(block, report := Report())
    for _ in range(2):
        assert_close(fused(x, skip, a, b), block(x, skip, a, b), rtol=0.02, atol=0.04)
        a.copy_(a.flip(0))
    assert "gated linear + silu" in str(report) and "linear + add" in str(report)
