import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, Guarded, assert_same_bits, check_softmax, draw_tensor, refused, widths

import fused_norm

inf, nan = math.inf, math.nan


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("width", [1, 7, 32, 111, 1032, 4097, 50257, 152064, 262144, 600001])
def test_widths(device, dtype, width, log):
    x = (torch.randn(3, width, device=device) * 5).to(dtype)
    result = check_softmax(x, log=log)
    assert_same_bits(check_softmax(Guarded(x[1:2], offset=1).tensor, log=log), result[1:2])
    check_softmax(x, log=log, scale=-0.4, mask=x[0] > -1, bias=x[1], dtype=torch.float32)


@pytest.mark.parametrize("dim", range(-4, 4))
@pytest.mark.parametrize("is_causal", [False, True])
def test_any_dim(device, dtype, dim, is_causal):
    x = torch.randn(3, 5, 70, 41, device=device).to(dtype)
    check_softmax(x, dim, is_causal=is_causal, mask=x[0, :, :1] < 1)
    check_softmax(x, dim, bias=x[0, 0, 0], mask=torch.tensor(True, device=device))
    torch.testing.assert_close(fused_norm.softmax(x, dim), torch.softmax(x, dim))
    torch.testing.assert_close(
        fused_norm.log_softmax(x, dim), torch.log_softmax(x.double(), dim).to(dtype)
    )


def test_long_columns_have_the_bits_of_rows(device, dtype):
    x = torch.randn(300, 9000, device=device).to(dtype)
    assert_same_bits(check_softmax(x, 0).T, fused_norm.softmax(x.T.contiguous()))


def test_float64(device):
    x = torch.randn(5, 333, dtype=torch.float64, device=device) * 30
    torch.testing.assert_close(
        fused_norm.softmax(x, scale=0.1), (x * 0.1).softmax(-1), rtol=1e-13, atol=0
    )
    torch.testing.assert_close(fused_norm.log_softmax(x), x.log_softmax(-1), rtol=1e-13, atol=1e-15)


@pytest.mark.parametrize("shape", [(5, 9), (9, 5), (40, 40)], ids=str)
def test_masks_mean_what_they_mean_to_attention(device, shape):
    q, k = (torch.randn(2, 3, size, 8, device=device) for size in shape)
    identity = torch.eye(shape[1], device=device).expand(2, 3, -1, -1)
    mask = torch.rand(2, 1, *shape, device=device) < 0.6
    mask[0, 0, 2] = False
    for ours, theirs in [({"is_causal": True},) * 2, ({"mask": mask}, {"attn_mask": mask})]:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            expected = F.scaled_dot_product_attention(q, k, identity, scale=0.3, **theirs)
        torch.testing.assert_close(fused_norm.softmax(q @ k.mT, scale=0.3, **ours), expected)


@pytest.mark.parametrize("place", [0, 70001, 131071])
def test_one_finite_logit(device, dtype, place):
    x = torch.full((2, 131072), -inf, dtype=dtype, device=device)
    x[:, place] = 0
    assert_same_bits(fused_norm.softmax(x), (x == 0).to(dtype))


@pytest.mark.parametrize("width", [256, 1024, 30000])
def test_a_sink_among_equal_logits(device, width):
    """Each of the others rounds the same way when it is added to the sink's weight."""
    x = torch.linspace(-18, -8, 64, device=device)[:, None].repeat(1, width)
    x[:, 0] = 0
    assert_same_bits(check_softmax(x.T.contiguous(), 0).T, check_softmax(x))


def test_far_from_zero(device):
    x = torch.tensor([[-60000, -60001], [3e38, -3e38], [-3e38, -3e38]], device=device)
    expected = torch.tensor([[0.731059, 0.268941], [1, 0], [0.5, 0.5]], device=device)
    torch.testing.assert_close(fused_norm.softmax(x), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("width", [5, 64, 3000, 270000])
def test_nan_and_infinity_as_in_pytorch(device, dtype, width):
    x = torch.randn(6, width, device=device).to(dtype)
    x[0, 1], x[1, 2], x[2], x[3], x[4, 0] = nan, inf, -inf, -inf, -inf
    x[3, 4] = nan
    for name in ("softmax", "log_softmax"):
        expected = getattr(torch, name)(x.double(), -1).to(dtype)
        torch.testing.assert_close(getattr(fused_norm, name)(x), expected, equal_nan=True)


def test_masked_rows(device, dtype):
    x = torch.randn(4, 50, device=device).to(dtype)
    mask = torch.ones_like(x, dtype=torch.bool)
    mask[0], mask[2, 7] = False, False
    x[1, 3] = x[2, 7] = nan
    result = check_softmax(x, mask=mask)
    assert (result[0] == 0).all()
    assert (
        result.isnan().all(1).tolist()
        == result.isnan().any(1).tolist()
        == [False, True, False, False]
    )
    assert (check_softmax(x, mask=mask, log=True)[0] == -inf).all()
    assert (check_softmax(x[3], bias=torch.tensor(-inf, device=device)) == 0).all()


@pytest.mark.parametrize("shape", [(), (0, 4), (4, 0), (70000, 1, 8)], ids=str)
def test_unusual_shapes(device, shape):
    x = torch.randn(shape, device=device)
    torch.testing.assert_close(fused_norm.softmax(x), torch.softmax(x, -1))


@settings(max_examples=400)
@given(data=st.data())
def test_any_call_is_right_and_indifferent_to_layout(device, data):
    shape = [*data.draw(st.lists(st.integers(1, 4), max_size=4)), data.draw(widths)]
    dtype = data.draw(DTYPES)
    dtypes = DTYPES if data.draw(st.booleans()) else st.just(dtype)
    tensors = {"input": draw_tensor(data, shape, dtype, device)}
    if data.draw(st.booleans()):
        tensors["bias"] = draw_tensor(data, shape, data.draw(dtypes), device, broadcasts=True)
    if data.draw(st.booleans()):
        tensors["mask"] = draw_tensor(data, shape, torch.bool, device, broadcasts=True)
    options = {
        "dim": data.draw(st.just(-1) | st.integers(0, len(shape) - 1)),
        "scale": data.draw(st.sampled_from([1.0, 0.125, -7.3])),
        "is_causal": len(shape) > 1 and data.draw(st.booleans()),
        "log": data.draw(st.booleans()),
        "dtype": data.draw(dtypes),
    }
    clean = {
        k: t.expand(shape).clone(memory_format=torch.contiguous_format) for k, t in tensors.items()
    }
    assert_same_bits(check_softmax(**tensors, **options), check_softmax(**clean, **options))


def test_refusals(device):
    x = torch.randn(2, 3, 4, device=device)
    for message, arguments in {
        "mask has dtype float32; it must be bool": {"mask": x},
        "mask has shape [2, 4]; it must broadcast to input's shape, [2, 3, 4]": {
            "mask": x[:, 0] > 0
        },
        "bias has shape [1, 2, 3, 4]": {"bias": x[None]},
        "bias has dtype bool": {"bias": x > 0},
        "scale is nan": {"scale": nan},
        "dtype has dtype int32": {"dtype": torch.int32},
        "input has dtype int64": {"input": x.long()},
        "is_causal is True, but input's shape is [4]": {"input": x[0, 0], "is_causal": True},
    }.items():
        with refused("softmax", message):
            fused_norm.softmax(**{"input": x} | arguments)
    with refused("log_softmax", "dim is 3; it must be from -3 to 2", IndexError):
        fused_norm.log_softmax(x, 3)


@pytest.mark.parametrize("shape", [(2, 7, 1501), (3, 129, 70), (1, 9001, 37)], ids=str)
def test_many_rows_along_another_dim(device, dtype, shape):
    x, bias = torch.randn(2, *shape, device=device).to(dtype)
    check_softmax(x, 1, bias=bias, mask=bias > -1, is_causal=True, dtype=torch.float32)
    assert_same_bits(check_softmax(x, 1), check_softmax(x.mT.contiguous()).mT)


@pytest.mark.parametrize("width", [2, 21, 32, 33, 100, 256, 40_003])
def test_another_dim_gives_the_bits_of_the_last(device, dtype, width):
    x = (torch.randn(3, width, 70 if width <= 256 else 19, device=device) * 4).to(dtype)
    x[1, :, 5] = -math.inf
    terms = {"bias": x[0, :, :1].float(), "mask": x[2] > -2}
    for options in ({}, {"log": True}, {"dtype": torch.float32, "scale": 0.3}, terms):
        turned = {k: v.mT if torch.is_tensor(v) else v for k, v in options.items()}
        expected = check_softmax(x.mT.contiguous(), **turned).mT
        assert_same_bits(check_softmax(x, 1, **options), expected)
