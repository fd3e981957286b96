"""The norms' results, against float64, PyTorch and values worked out by hand."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support import (
    SKIP_NORM,
    SKIP_NORM_,
    assert_all_same_bits,
    assert_same_bits,
    check,
    operands,
    run,
)

import fused_norm

bf16, f16, f32, f64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
WIDTHS = [1, 7, 8, 32, 111, 768, 1032, 3584, 4097, 16384, 50257, 131072, 600001]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("width", WIDTHS)
def test_widths(device, dtype, kind, width, strict):
    check(kind, **operands((3, width), dtype, device, kind), strict=strict)


@pytest.mark.parametrize("mean", [3, 100, -3000])
@pytest.mark.parametrize("width", [24, 769, 8192, 40000])
def test_large_mean(device, dtype, width, mean):
    check("layer", **operands((5, width), dtype, device, mean=mean), strict=True)


@pytest.mark.parametrize(
    "options",
    [
        {"skip_scale": 1.7},
        {"weight_offset": 1.0},
        {"round_before_weight": True},
        {"out_dtype": f32},
        {"out_dtype": bf16, "round_before_weight": True},
        {"weight": None},
        {"bias": None},
        {"eps": 0.0},
        {"eps": 0.5},
    ],
    ids=str,
)
@pytest.mark.parametrize("strict", [False, True])
def test_options(device, dtype, kind, options, strict):
    tensors = operands((2, 3, 520), dtype, device) | options
    check(kind, **tensors, strict=strict)
    check(kind, **tensors, strict=strict, input_bias=torch.randn(520, device=device).to(dtype))


@pytest.mark.parametrize("strict", [False, True])
def test_every_mix_of_dtypes(device, kind, strict):
    tensors = operands((3, 100), f64, device)
    for x, s, w, out in itertools.product([f16, bf16, f32, f64], repeat=4):
        check(
            kind,
            tensors["input"].to(x),
            tensors["skip"].to(s),
            weight=tensors["weight"].to(w),
            input_bias=tensors["bias"].to(w),
            out_dtype=out,
            strict=strict,
        )


@pytest.mark.parametrize("width", [5, 768, 4097, 70000])
def test_float64(device, kind, width):
    check(kind, **operands((3, width), f64, device, mean=5), skip_scale=0.3)


def test_agrees_with_pytorch(device, dtype):
    x, s, w, b = operands((4, 9, 768), dtype, device).values()
    close = torch.testing.assert_close
    close(fused_norm.skip_layer_norm(x, s, w, b), torch.layer_norm(x + s, (768,), w, b))
    close(fused_norm.skip_rms_norm(x, s, w, 1e-6), F.rms_norm(x + s, (768,), w, 1e-6))
    close(fused_norm.layer_norm(x, (9, 768), s[0], s[1]), F.layer_norm(x, (9, 768), s[0], s[1]))
    close(fused_norm.rms_norm(x, [9, 768], s[0]), F.rms_norm(x, [9, 768], s[0]))


@pytest.mark.parametrize("dtype", [f16, bf16, f32, f64], ids=str)
def test_default_eps_is_pytorchs(device, dtype):
    x = torch.full((2, 16), 1e-9 if dtype == f64 else 1e-4, dtype=dtype, device=device)
    torch.testing.assert_close(fused_norm.rms_norm(x, 16), F.rms_norm(x, (16,)))


def test_statistics_are_pytorchs(device):
    x = torch.randn(2, 3, 4, 5, device=device)
    torch.testing.assert_close(
        fused_norm.layer_norm(x, (4, 5), return_stats=True),
        torch.native_layer_norm(x, (4, 5), None, None, 1e-5),
    )


@pytest.mark.parametrize("width", [64, 1001, 8192])
def test_fused_has_the_bits_of_unfused(device, dtype, kind, width):
    x, s, w, b = operands((6, width), dtype, device).values()
    assert_same_bits(run(kind, x, s, weight=w, bias=b), run(kind, x + s, weight=w, bias=b))
    wide = s.float()
    assert_same_bits(run(kind, x, wide, weight=w), run(kind, x + wide, weight=w, out_dtype=dtype))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("width", [40, 4097, 300000])
def test_in_place(device, dtype, kind, width, strict):
    tensors = operands((3, width), dtype, device, kind, mean=20)
    options = {"strict": strict, "return_stats": True}
    expected = SKIP_NORM[kind](**tensors, **options, return_sum=True)
    actual = SKIP_NORM_[kind](**tensors, **options)
    assert actual[0] is tensors["input"]
    assert actual[1] is tensors["skip"]
    assert_all_same_bits(actual, expected)


def test_in_place_with_a_float32_residual(device, kind):
    x, s, w, _ = operands((3, 256), f32, device).values()
    x = x.bfloat16()
    result, total = SKIP_NORM[kind](x, s, w, return_sum=True)
    SKIP_NORM_[kind](x, s, w)
    assert_same_bits(x, result)
    assert_same_bits(s, total)


@pytest.mark.parametrize(
    ("kind", "dtype", "values", "options", "expected"),
    [
        ("rms", f16, [20000] + [1] * 1023, {}, [32, 0.0016]),
        ("rms", f32, [1e30, -1e30] * 8, {}, [1, -1]),
        ("rms", bf16, [1e30, -1e30] * 8, {}, [1, -1]),
        ("layer", f32, [1e30, -1e30] * 8, {}, [1, -1]),
        ("layer", bf16, [3e38, -3e38] * 8, {}, [1, -1]),
        ("layer", f64, [1e300, -1e300] * 8, {}, [1, -1]),
        ("layer", f32, [3e38] * 777, {}, [0] * 777),
        ("layer", f32, [1.1e20] * 777, {}, [0] * 777),
        ("layer", f32, [1000.1] * 777, {"eps": 1e-12}, [0] * 777),
        ("rms", f32, [1e-30, -1e-30] * 8, {"eps": 0.0}, [1, -1]),
        ("rms", f64, [1e-200, -1e-200] * 8, {"eps": 0.0}, [1, -1]),
        ("layer", f32, [10001, 9999] * 8, {}, [0.999995, -0.999995]),
        ("layer", f32, [9, 11] * 384 + [10], {}, [-1.000646, 1.000646] * 384 + [0]),
        ("rms", f16, [0] * 16, {"eps": 1e-12}, [0] * 16),
        ("rms", f32, [0] * 16, {"eps": 1e-60}, [0] * 16),
        ("layer", f16, [0] * 2, {"eps": 1e-12, "bias": [0.5, -2]}, [0.5, -2]),
        ("rms", bf16, [1, 3], {"skip": [2**-8, 0]}, [0.447265625]),
        ("rms", bf16, [1, 3], {"skip": [2**-8, 0], "strict": True}, [0.44921875]),
        ("rms", bf16, [3, 4], {"weight": [3, 3]}, [2.546875, 3.390625]),
        ("rms", bf16, [3, 4], {"weight": [3, 3], "round_before_weight": True}, [2.546875, 3.40625]),
        ("rms", bf16, [3, 4], {"weight": [2**-8] * 2, "weight_offset": 1.0}, [0.8515625]),
    ],
)
def test_known_values(device, kind, dtype, values, options, expected):
    def tensor(numbers):
        return torch.tensor(numbers, dtype=dtype, device=device)

    options = {k: tensor(v) if isinstance(v, list) else v for k, v in options.items()}
    actual = run(kind, tensor(values), **{"eps": 1e-6 if kind == "rms" else 1e-5} | options)
    torch.testing.assert_close(actual[: len(expected)], tensor(expected), rtol=1e-6, atol=0)


@pytest.mark.parametrize("width", [256, 744, 1024, 5000])
def test_terms_that_all_round_one_way(device, kind, width):
    """Their errors add up, where those of random terms cancel."""
    level = torch.linspace(0.1, 1, 64, device=device)[:, None]
    coarse = torch.randn(64, width, device=device).bfloat16()
    outlier = torch.arange(width, device=device) == 0
    check(kind, coarse + 3.5 * level)
    check(kind, torch.where(coarse > 0, level, 2 * level))
    check(kind, torch.where(outlier, 1, level / 1000))


def test_float32_weight_beside_bfloat16(device):
    ones = torch.ones(2, 8, dtype=bf16, device=device)
    assert_same_bits(fused_norm.rms_norm(ones, 8, torch.full((8,), 2.0, device=device)), ones * 2)


@pytest.mark.parametrize("eps", [0.0, 1e-5])
@pytest.mark.parametrize("width", [12, 2000, 40000, 300000])
def test_extreme_rows_beside_ordinary_ones(device, kind, width, eps):
    scales = torch.tensor([1, 1e37, 1e-36, 1, 1e19, 1e-20, 1e25, 1e-25], device=device)
    means = torch.tensor([0, 0, 0, 1e4, 0, 0, 1e3, 1e3], device=device)
    x = (torch.randn(8, width, device=device) + means[:, None]) * scales[:, None]
    result = check(kind, x, eps=eps)
    assert_same_bits(result, torch.stack([run(kind, row, eps=eps) for row in x]))


def test_statistics_of_a_huge_constant_row(device):
    x = torch.full((1, 100), 3e38, device=device)
    _, mean, rstd = fused_norm.layer_norm(x, 100, eps=0.25, return_stats=True)
    assert (mean.item(), rstd.item()) == (x[0, 0].item(), 2)


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("width", [16, 999])
def test_nan_and_infinity_stay_in_their_row(device, dtype, kind, width, poison):
    x = torch.randn(5, width, device=device).to(dtype)
    clean = run(kind, x)
    x[2, 3] = poison
    result = run(kind, x)
    assert result[2, 3].isnan()
    assert result[2].isnan().all() or (kind == "rms" and math.isinf(poison))
    assert_same_bits(result[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])
