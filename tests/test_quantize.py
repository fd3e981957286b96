"""Codes and their scales."""

import contextlib
import itertools

import pytest
import torch
from support import (
    CODES,
    SKIP_NORM_,
    Guarded,
    ThroughDispatcher,
    assert_all_same_bits,
    assert_column_major,
    assert_same_bits,
    check_codes,
    operands,
    refused,
    run,
)
from torch._subclasses import FakeTensorMode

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
    assert actual[1].values().stride() == (1, 9)

    skip = torch.nested.nested_tensor_from_jagged(x * 3, nested.offsets())
    expected, total = run("rms", x, x * 3, quantize=quantize, return_sum=True)
    actual, written = fused_norm.skip_rms_norm_(nested, skip, quantize=quantize)
    assert written is skip
    assert_all_same_bits([t.values() for t in (*actual, skip)], (*expected, total))


@pytest.mark.parametrize("rows", [(), (1,), (16,), (7,), (2, 5), (3, 1, 2), (2, 3, 2, 2)], ids=str)
@pytest.mark.parametrize("size", [128, 16])
def test_group_scales_are_column_major(device, rows, size):
    x = torch.randn(*reversed(rows), 512, device=device)
    x = x.permute(*reversed(range(len(rows))), -1)
    quantize = Quantize(torch.float8_e4m3fn, group_size=size)
    _, scale = check_codes("rms", x, quantize=quantize)
    assert scale.stride(-1) == x.numel() // 512
    with FakeTensorMode() as mode:
        _, fake = fused_norm.rms_norm(mode.from_tensor(x), 512, quantize=quantize)
    assert fake.stride() == scale.stride()


def test_a_compiled_call_keeps_the_layout_and_writes_the_sum(device):
    def step(x, residual, out):
        quantize = Quantize(torch.float8_e4m3fn, group_size=128)
        first, _ = fused_norm.skip_rms_norm_(x, residual, quantize=quantize)
        second, _ = fused_norm.skip_rms_norm_(x, residual, quantize=quantize, out=out)
        return *first, *second, fused_norm.rms_norm(residual, 256, quantize=quantize)[1]

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for shape in [(3, 5, 256), (4, 7, 256)]:
        x, residual = (torch.randn(shape, device=device) for _ in range(2))
        buffers = [(residual.clone(), x.to(torch.float8_e4m3fn)) for _ in range(2)]
        actual, expected = compiled(x, *buffers[0]), step(x, *buffers[1])
        assert_all_same_bits((*actual, *buffers[0]), (*expected, *buffers[1]))
        for index in (1, 3, 4):
            assert_column_major(actual[index])


@pytest.mark.parametrize("route", ["direct", "operator", "autograd"])
@pytest.mark.parametrize("width", [96, 111, 4096, 270336])
def test_in_place_forms_write_the_sum_and_keep_the_input(device, kind, route, width):
    tensors = operands((3, width), torch.bfloat16, device, kind)
    tensors["weight"].requires_grad_(route == "autograd")
    x, skip = tensors.pop("input"), tensors.pop("skip")
    before = x.clone()
    quantizers = [Quantize(CODES[0], torch.tensor(0.05, device=device)), Quantize(torch.int8)]
    quantizers += [Quantize(CODES[0], group_size=n) for n in (3, 32, 128) if width % n == 0]
    for quantize, strict, given in itertools.product(quantizers, (False, True), (False, True)):
        options = tensors | {"quantize": quantize, "strict": strict, "return_stats": True}
        expected, *others = run(kind, x, skip, return_sum=True, **options)
        total = Guarded(skip)
        out = torch.empty_like(x, dtype=quantize.dtype) if given else None
        with ThroughDispatcher() if route == "operator" else contextlib.nullcontext():
            actual, *rest = SKIP_NORM_[kind](x, total.tensor, out=out, **options)
        assert rest[0] is total.tensor and (actual[0] is out or not given)
        assert_all_same_bits((*actual, *rest, x), (*expected, *others, before))
        assert actual[1].stride() == expected[1].stride()
        total.assert_bands_untouched()


def test_in_place_form_with_an_unquantised_out(device):
    x, skip, weight = operands((3, 64), torch.bfloat16, device, "rms").values()
    skip, before, out = skip.float(), x.clone(), torch.empty_like(x, dtype=torch.half)
    expected = run("rms", x, skip, weight=weight, return_sum=True, out_dtype=torch.half)
    assert fused_norm.skip_rms_norm_(x, skip, weight, out=out)[0] is out
    assert_all_same_bits((out, skip, x), (*expected, before))


def test_in_place_refusals(device):
    x, skip, _ = operands((3, 64), torch.float32, device, "rms").values()
    before, quantize = skip.clone(), Quantize(torch.int8)
    for message, options in {
        "skip overlaps out": {"out": skip},
        "skip overlaps out;": {"out": skip.view(torch.int8)[:, :64], "quantize": quantize},
        "skip overlaps input": {"input": skip, "quantize": quantize},
        "skip overlaps quantize.scale": {"quantize": Quantize(torch.int8, skip[:, :1])},
        "out has dtype float32; it must have quantize.dtype": {"out": x, "quantize": quantize},
    }.items():
        with refused("skip_rms_norm_", message):
            fused_norm.skip_rms_norm_(**{"input": x, "skip": skip} | options)
    with refused("skip_rms_norm_", "quantize is torch.int8", TypeError):
        fused_norm.skip_rms_norm_(x, skip, quantize=torch.int8)
    arguments = (x, skip, None, None, None, None, False)
    with pytest.raises(RuntimeError, match="with out or code_dtype is norm_skip_"):
        torch.ops.fused_norm.norm_(*arguments, code_dtype=torch.int8)
    with pytest.raises(RuntimeError, match="any other is norm_"):
        torch.ops.fused_norm.norm_skip_(None, *arguments)
    assert_same_bits(skip, before)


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


@pytest.mark.parametrize("rows", [(16,), (2, 128)], ids=str)
def test_a_block_scaled_matmul_takes_the_output(cuda, rows):
    if torch.cuda.get_device_capability()[0] != 9 or torch.version.cuda < "12.9":
        pytest.skip("cuBLAS has 1 x 128 scaling on Hopper, from CUDA 12.9")
    tensors = operands((*rows, 512), torch.bfloat16, cuda, "rms")
    # Scales that differ from group to group and from row to row, so that their order shows.
    factors = torch.randint(-3, 4, (*rows, 4), device=cuda).float().exp2()
    tensors["weight"] = tensors["weight"] * factors.repeat_interleave(128, -1).bfloat16()
    quantize = Quantize(torch.float8_e4m3fn, group_size=128)
    codes, scale = check_codes("rms", **tensors, quantize=quantize)
    codes, scale = codes.view(-1, 512), scale.view(-1, 4)
    head = torch.randn(256, 512, device=cuda).to(torch.float8_e4m3fn).T
    per_block = torch.ones(2, 4, device=cuda).T  # of 128 x 128
    product = torch._scaled_mm(codes, head, scale, per_block, out_dtype=torch.bfloat16)
    assert_near(product, (codes.float() * scale.repeat_interleave(128, -1)) @ head.float(), 0.01)


def test_an_int8_matmul_takes_the_output(device):
    tensors = operands((32, 256), torch.bfloat16, device, "rms")
    head = torch.randint(-128, 128, (64, 256), dtype=torch.int8, device=device).T
    codes, scale = run("rms", **tensors, quantize=Quantize(torch.int8))
    product = torch._int_mm(codes, head) * scale
    assert_near(product, run("rms", **tensors).float() @ head.float(), 0.03)


def test_quantize_must_be_a_quantize():
    with pytest.raises(TypeError, match=r"rms_norm: quantize is torch\.int8; it must be"):
        fused_norm.rms_norm(torch.ones(8), 8, quantize=torch.int8)
