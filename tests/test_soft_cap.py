"""`softcap` on the softmaxes and the heads, and `temperature` on linear_log_prob."""

import math

import pytest
import torch
from support import assert_same_bits, check_gemm, check_softmax, forced_gemm_plan, refused
from test_gemm_softmax import every_plan, factors
from test_log_prob import check, following, head, through

import fused_norm


@pytest.mark.parametrize("shape", [(5, 1), (7, 77), (3, 4096), (2, 300_001)], ids=str)
@pytest.mark.parametrize("softcap", [0.5, 30.0, 1e6])
def test_softmax(device, dtype, shape, softcap):
    x = (torch.randn(shape, device=device) * 20).to(dtype)
    bias = torch.randn(shape[-1], device=device)
    for log in (False, True):
        check_softmax(x, log=log, softcap=softcap)
        check_softmax(x, log=log, softcap=softcap, scale=-0.3, bias=bias, mask=bias > -1)


def test_other_dims_layouts_and_float64(device):
    x = torch.randn(40, 50, device=device) * 9
    along = check_softmax(x.T.contiguous(), softcap=5.0)
    assert_same_bits(check_softmax(x, 0, softcap=5.0).T, along)
    check_softmax(x.double(), softcap=5.0, is_causal=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_cap_is_exact_to_float32_at_every_magnitude(device, dtype):
    z = torch.logspace(-6, 2, 20_000, device=device).to(dtype)
    z = torch.cat([z, -z])
    _, capped, _ = fused_norm.gemm_softmax(
        z[:, None], z.new_ones(1, 1), softcap=1.0, return_stats=True
    )
    assert (capped[:, 0] / z.double().tanh() - 1).abs().max() < 4 * torch.finfo(torch.float32).eps


def test_the_mask_comes_after_the_cap(device):
    x = torch.tensor([[math.inf, -math.inf, 0], [math.nan, 0, 0], [1, 1, 1]], device=device)
    bias = torch.tensor([0, 0, -math.inf], device=device)
    result = check_softmax(x, softcap=0.5, bias=bias)
    assert result[0].tolist() == pytest.approx([0.731059, 0.268941, 0], abs=1e-6)
    assert result[1].isnan().all() and result[2].tolist() == [0.5, 0.5, 0]


@every_plan
def test_every_plan_of_a_gemm(device, plan, shapes):
    a, b = factors(*shapes[-1], torch.bfloat16, device)
    bias = torch.randn(b.shape[-1], device=device)
    with forced_gemm_plan(device, **plan):
        check_gemm(a, b, softcap=2.0)
        check_gemm(a, b, softcap=30.0, scale=-3.0, bias=bias, mask=bias > -1, log=True)


def test_gemma_2s_attention(device, dtype):
    q, k = (torch.randn(2, 3, 70, 64, device=device) * 6).to(dtype)
    maps = check_gemm(q, k.mT, scale=0.125, softcap=50.0, is_causal=True, out_dtype=torch.float32)
    logits = (q.double() @ k.double().mT * 0.125 / 50).tanh() * 50
    causal = torch.ones(70, 70, dtype=torch.bool, device=device).tril()
    expected = logits.where(causal, -math.inf).softmax(-1).float()
    torch.testing.assert_close(maps, expected, rtol=1e-3, atol=1e-6)


def test_known_values(device, dtype):
    x, target = torch.ones(1, dtype=dtype, device=device), torch.tensor(1, device=device)
    weight = x.new_tensor([[60], [30], [0]])
    for head_, options, expected in [
        (weight, {}, -6.075304),
        (weight, {"temperature": 2}, -3.083388),
        (weight, {"temperature": x.new_tensor(2)}, -3.083388),
        (weight * 0 - 300, {}, -1.098612),  # whose padding lanes the cap must not bring back
    ]:
        result = check(x, head_, target, softcap=30.0, **options)
        assert result.item() == pytest.approx(expected, abs=1e-5)


@through(100_000, 32 << 20)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_heads(device, dtype, plan):
    x, weight, target = head((3, 50), 1501, 40, dtype, device)
    bias = torch.randn(1501, device=device)
    each = torch.logspace(-2, 2, 50, device=device)
    with following(plan, device, dtype):
        for softcap in (None, 3.0):
            for temperature in (None, 0.7, each, each.half().expand(3, 50), each[:3, None]):
                check(x, weight, target, bias, scale=1.5, softcap=softcap, temperature=temperature)
    check(x, weight, target, temperature=0.3)
    check(x, weight, target, temperature=each)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_likeliest_token_is_certain_when_cold(device, dtype):
    x, weight, _ = head((9,), 700, 16, dtype, device)
    best = (x.float() @ weight.float().T).argmax(-1)
    for temperature in (1e-7, x.new_tensor(1e-7)):
        result = fused_norm.linear_log_prob(x, weight, best, softcap=30.0, temperature=temperature)
        assert (result == 0).all()


@pytest.mark.parametrize("softcap", [0.0, -1.0, math.nan, math.inf, 1e-30])
def test_a_cap_that_is_not_positive(device, softcap):
    x, weight, target = head((3,), 5, 4, torch.float32, device)
    for name, arguments in {
        "softmax": (x,),
        "gemm_softmax": (x, weight.T),
        "linear_log_prob": (x, weight, target),
        "linear_top_k": (x, weight, 1),
        "linear_sample": (x, weight),
    }.items():
        with refused(name, "softcap is "):
            getattr(fused_norm, name)(*arguments, softcap=softcap)


def test_bad_temperatures(device):
    x, weight, target = head((3,), 5, 4, torch.float32, device)
    for name, third in [("linear_log_prob", target), ("linear_top_k", 2), ("linear_sample", None)]:
        function = getattr(fused_norm, name)
        for bad in (-1.0, math.nan, math.inf, *([] if third is None else [0.0])):
            with refused(name, "temperature is "):
                function(x, weight, third, temperature=bad)
            if third is not None or device == "cpu":
                with refused(name, "temperature holds "):
                    function(x, weight, third, temperature=x.new_tensor([1, bad, 1]))
        for message, bad in {"shape [2]": x[:2, 0], "dtype int64": target}.items():
            with refused(name, f"temperature has {message}"):
                function(x, weight, third, temperature=bad)
        with refused(name, "temperature is of type str", TypeError):
            function(x, weight, third, temperature="hot")
    with refused("linear_top_k", "scale / temperature is 1e+40"):
        fused_norm.linear_top_k(x, weight, 1, scale=1e30, temperature=1e-10)
