"""Codes and their scales."""

import pytest
import torch
from support import (
    CODES,
    Guarded,
    assert_all_same_bits,
    assert_same_bits,
    check_codes,
    operands,
    run,
)

import fused_norm
from fused_norm import Quantize, reference

every_code = pytest.mark.parametrize("code", CODES, ids=str)


@every_code
@pytest.mark.parametrize("width", [1, 7, 111, 768, 4097, 16384, 270336])
def test_given_and_computed_scales(device, dtype, kind, code, width):
    tensors = operands((3, width), dtype, device, kind)
    per_row = torch.tensor([[0.01], [0.3], [5.0]], device=device)
    for scale in (None, per_row[0, 0], per_row):
        check_codes(kind, **tensors, quantize=Quantize(code, scale))


@every_code
@pytest.mark.parametrize("size", [1, 16, 32, 48, 64, 128, 384])
def test_groups(device, dtype, kind, code, size):
    for width in (384, 7296) + ((270336,) if size == 128 else ()):
        tensors = operands((2, 2, width), dtype, device, kind)
        _, scale = check_codes(kind, **tensors, quantize=Quantize(code, group_size=size))
        assert scale.shape == (2, 2, width // size)


@pytest.mark.parametrize(
    ("code", "high", "low"), [(CODES[0], 448, -448), (CODES[1], 1024, -1024), (CODES[2], 127, -128)]
)
def test_each_type_saturates_at_its_own_range(device, dtype, code, high, low):
    x = torch.ones(2, 64, dtype=dtype, device=device)
    x[1] = -1
    quantize = Quantize(code, torch.ones([], device=device))
    codes, _ = fused_norm.rms_norm(x, 64, x[0] * 1024, 1e-6, quantize=quantize)
    assert codes.float().tolist() == [[high] * 64, [low] * 64]
    codes, _ = fused_norm.rms_norm(x, 64, x[0] * torch.inf, quantize=quantize)
    assert codes.float()[:, 0].tolist() == [*reversed(reference.code_range(code))]


@every_code
def test_every_half_precision_value_gets_the_nearest_code(device, code):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(torch.half).float()
    values = values[values.isfinite()]
    quantize = Quantize(code, torch.ones([], device=device))
    codes, _ = fused_norm.rms_norm(
        torch.zeros_like(values), len(values), bias=values, quantize=quantize
    )
    expected = (values if code.is_floating_point else values.round()).clamp(
        *reference.code_range(code)
    )
    assert torch.equal(codes.float(), expected.to(code).float())


@every_code
@pytest.mark.parametrize("size", [None, 8, 32])
def test_zeros_and_nan(device, dtype, code, size):
    x = torch.zeros(3, 64, dtype=dtype, device=device)
    x[1, 40], x[2] = torch.nan, 1
    codes, scale = fused_norm.rms_norm(x, 64, quantize=Quantize(code, group_size=size))
    assert (codes[0].float() == 0).all()
    assert (scale[0] > 0).all() and scale[0].reciprocal().isfinite().all()
    values = codes.float() * scale.repeat_interleave(size or 64, -1)
    assert values[1].isnan().all()
    torch.testing.assert_close(values[2], x[2].float())


@every_code
@pytest.mark.parametrize(("offset", "padding"), [(0, 0), (0, 16), (1, 0), (4, 3)])
@pytest.mark.parametrize("size", [None, 8, 64])
def test_out_gets_the_codes_and_nothing_else_is_written(device, code, offset, padding, size):
    tensors = operands((5, 192), torch.bfloat16, device, "rms")
    tensors["quantize"] = Quantize(code, group_size=size)
    buffer = torch.full((7, offset + 192 + padding), 77, dtype=torch.int8, device=device)
    out = buffer[1:-1, offset : offset + 192].view(code)
    tensors["input"] = Guarded(tensors["input"], offset, padding).tensor
    actual = run("rms", **tensors, out=out)
    assert actual[0] is out
    assert_all_same_bits(actual, run("rms", **tensors))
    out.view(torch.int8).fill_(77)
    assert (buffer == 77).all()


def test_several_normalised_dimensions_and_no_rows(device):
    x = torch.randn(3, 4, 32, device=device)
    quantize = Quantize(torch.int8, group_size=64)
    codes, scale = fused_norm.layer_norm(x, (4, 32), quantize=quantize)
    flat = check_codes("layer", x.flatten(1), quantize=quantize)
    assert_all_same_bits((codes, scale), (flat[0].view_as(x), flat[1][:, None]))
    codes, scale = fused_norm.layer_norm(x.flatten(1)[:0], 128, quantize=quantize)
    assert (codes.shape, scale.shape) == ((0, 128), (0, 2))


def test_jagged(device):
    x = torch.randn(9, 64, device=device)
    nested = torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 4, 9], device=device))
    quantize = Quantize(torch.int8, group_size=32)
    actual = fused_norm.rms_norm(nested, 64, gate=nested, quantize=quantize)
    expected = check_codes("rms", x, gate=x, quantize=quantize)
    assert_all_same_bits([t.values() for t in actual], expected)


def test_a_replay_reads_the_scale_again(cuda):
    x, scale = torch.randn(4, 256, device=cuda), torch.ones(1, device=cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        codes, _ = fused_norm.rms_norm(x, 256, quantize=Quantize(torch.int8, scale))
    scale.fill_(0.05)
    graph.replay()
    assert_same_bits(codes, check_codes("rms", x, quantize=Quantize(torch.int8, scale))[0])


def assert_near(product, exact, fraction):
    assert (product - exact).norm() < fraction * exact.norm()


@pytest.mark.parametrize("per_row", [False, True])
def test_an_fp8_matmul_takes_the_output(device, per_row):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8 tensor cores")
    if device == "cpu" and per_row:
        pytest.skip("PyTorch's CPU kernel takes one scale")
    tensors = operands((32, 256), torch.bfloat16, device, "rms")
    head = torch.randn(64, 256, device=device).to(torch.float8_e4m3fn).T
    given = None if per_row else torch.tensor(0.05, device=device)
    codes, scale = run("rms", **tensors, quantize=Quantize(torch.float8_e4m3fn, given))
    ones = torch.ones((1, 64) if per_row else (), device=device)
    product = torch._scaled_mm(codes, head, scale, ones, out_dtype=torch.bfloat16)
    assert_near(product, run("rms", **tensors).float() @ head.float(), 0.04)


def test_an_int8_matmul_takes_the_output(device):
    tensors = operands((32, 256), torch.bfloat16, device, "rms")
    head = torch.randint(-128, 128, (64, 256), dtype=torch.int8, device=device).T
    codes, scale = run("rms", **tensors, quantize=Quantize(torch.int8))
    product = torch._int_mm(codes, head) * scale
    assert_near(product, run("rms", **tensors).float() @ head.float(), 0.03)


def test_quantize_must_be_a_quantize():
    with pytest.raises(TypeError, match=r"rms_norm: quantize is torch\.int8; it must be"):
        fused_norm.rms_norm(torch.ones(8), 8, quantize=torch.int8)
