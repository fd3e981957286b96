"""The backend moves norms into linear_skip. Most tests do so whether or not it would pay."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from graph_support import compiled, operators, ours, small_model, without_codegen
from support import assert_all_same_bits, assert_same_bits, forced_gemm_plan
from test_backend_linear import tensors

import fused_norm
from fused_norm import Report, linear_skip
from fused_norm.fusion import linear_patterns, sum_norms

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def always(monkeypatch):
    for module in (linear_patterns, sum_norms):
        monkeypatch.setattr(module, "pays", lambda *_, **__: True)


def joined(report):
    return [what.split()[0] for _, what in report.fused if what.endswith("in linear + add")]


def heads(t, w, a):
    options = {"head_size": 64, "head_norm_weight": w, "weight_offset": 1.0, "eps": 0.5}
    return fused_norm.rms_norm_linear(t, w, a, **options)


READERS = {
    "post-norm": (lambda t, w, a: [fused_norm.layer_norm(t, 64, w, w)], ["layer_norm"]),
    "pre-norm": (lambda t, w, a: [fused_norm.rms_norm(t, 64, w, 0.5), t], ["rms_norm"]),
    "options": (
        lambda t, w, a: [fused_norm.rms_norm(t, 64, w, weight_offset=1, round_before_weight=True)],
        ["rms_norm"],
    ),
    "two norms": (
        lambda t, w, a: [fused_norm.rms_norm(t, 64), fused_norm.layer_norm(t, 64)],
        ["rms_norm"],
    ),
    "linear": (lambda t, w, a: [fused_norm.layer_norm_linear(t, w, w, a), t], ["layer_norm"]),
    "heads": (lambda t, w, a: [heads(t, w, a)], ["rms_norm"]),
    "gate": (lambda t, w, a: [fused_norm.rms_norm(t, 64, gate=t)], []),
    "skip": (lambda t, w, a: [fused_norm.skip_rms_norm(t, t)], []),
    "statistics": (lambda t, w, a: fused_norm.rms_norm(t, 64, return_stats=True), []),
    "wider": (lambda t, w, a: [fused_norm.rms_norm(t, 64, out_dtype=torch.float32)], []),
    "two dimensions": (lambda t, w, a: [fused_norm.rms_norm(t, (9, 64))], []),
    "late weight": (lambda t, w, a: [fused_norm.rms_norm(t, 64, t[0, 0])], []),
}


@pytest.mark.parametrize("case", READERS)
def test_norms_that_join(device, always, case):
    reader, expected = READERS[case]

    def function(x, skip, a, w):
        return reader(linear_skip(x, a, skip), w, a)

    x, skip, a, b = tensors(device)
    given = x.repeat(5, 1, 1), skip.repeat(5, 1, 1), a, b[0].clone()
    fused = without_codegen(function, report := Report())
    with forced_gemm_plan(device, kind="workspace"):  # with or without a norm
        assert_all_same_bits(fused(*given), function(*given))
    assert joined(report) == expected


@pytest.mark.parametrize(("family", "kind"), [("llama", "rms_norm"), ("bert", "layer_norm")])
def test_models(device, always, family, kind):
    model, ids = small_model(family, device), torch.randint(3, 99, (4, 17), device=device)
    exact = model(ids)[0]
    fused = without_codegen(model.bfloat16(), report := Report())
    fused(ids)
    with operators() as events:
        output = fused(ids)[0]
    assert joined(report) == [kind] * 4
    assert Counter(ours(events))["norm"] <= 1  # of the embeddings
    assert (output - exact).norm() < 1.1 * (model(ids)[0] - exact).norm()


def test_a_large_block_has_no_norm_kernel(cuda):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    x, skip = torch.randn(2, 8, 2048, 1024, device=cuda).bfloat16()
    a, w = (torch.randn(1024, 1024, device=cuda) / 32).bfloat16(), x[0, 0].clone()

    def function(x, skip, a, w):
        return F.linear(F.rms_norm(F.linear(x, a) + skip, [1024], w), a)

    result = compiled(function, report := Report())(x, skip, a, w)
    assert joined(report) == ["rms_norm"]
    assert_same_bits(result, F.linear(linear_skip(x, a, skip, norm="rms", norm_weight=w), a))
