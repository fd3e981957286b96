"""Operands that differ from row to row: per-head weights, adaLN and gates."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_all_same_bits, assert_same_bits, check, operands, run

import fused_norm


@pytest.mark.parametrize("size", [64, 80, 128])
def test_per_head_norms_in_a_packed_projection(device, dtype, kind, size):
    packed = torch.randn(2, 7, (8 + 2 + 2) * size, device=device).to(dtype)
    before = packed.clone()
    queries, keys, values = packed.unflatten(-1, (-1, size)).split([8, 2, 2], -2)
    for heads in (queries, keys):
        weight = torch.randn(heads.shape[-2:], device=device).to(dtype)
        expected = check(kind, heads, weight=weight)
        assert run(kind, heads, weight=weight, out=heads) is heads
        assert_same_bits(heads, expected)
    assert_same_bits(values.flatten(-2), before[..., -2 * size :])


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("width", [72, 1152, 3073])
def test_adaln(device, dtype, kind, strict, width):
    x, skip = torch.randn(2, 3, 5, width, device=device).to(dtype)
    shift, scale, gate = torch.randn(3, 1, 3 * width, device=device).to(dtype).chunk(3, -1)
    options = {"weight": scale, "weight_offset": 1.0, "bias": shift, "input_scale": gate}
    result = check(kind, x, skip, strict=strict, **options)
    if strict:
        return
    total = skip + gate * x
    if dtype == torch.float32 and kind == "layer":
        torch.testing.assert_close(result, F.layer_norm(total, [width]) * (1 + scale) + shift)
    in_place = fused_norm.skip_layer_norm_ if kind == "layer" else fused_norm.skip_rms_norm_
    assert_all_same_bits(in_place(x, skip, **options), (result, total))


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("width", [7, 128, 5120, 270000])
def test_gate(device, dtype, kind, first, width):
    x, gate, w, _ = operands((3, width), dtype, device).values()
    result = check(kind, x, weight=w, eps=1e-5, gate=gate * 3, gate_first=first)
    if dtype == torch.float32:
        norm = F.layer_norm if kind == "layer" else F.rms_norm
        before, after = (F.silu(gate * 3), 1) if first else (1, F.silu(gate * 3))
        torch.testing.assert_close(result, norm(x * before, [width], w, eps=1e-5) * after)


def test_extreme_gates(device, dtype):
    gate = torch.tensor([-60000, -200, -88, -20, -0.0, 20, 200, 30000], device=device).to(dtype)
    result = check("rms", torch.ones_like(gate), gate=gate)
    assert result[0] == 0 and result.isfinite().all()
    gate[3] = torch.nan
    assert run("rms", torch.ones_like(gate), gate=gate).isnan().tolist() == gate.isnan().tolist()


def test_a_term_without_dimensions_follows_pytorch(device, dtype):
    x, s, _, _ = operands((3, 40), dtype, device).values()
    scalar = torch.tensor(0.123456, device=device)
    total = run("rms", x, s, input_bias=scalar, input_scale=scalar, return_sum=True)[1]
    assert_same_bits(total, (x + scalar.to(dtype)) * scalar.to(dtype) + s)


def test_operands_are_not_expanded(cuda):
    x, skip = torch.randn(2, 4, 512, 1024, device=cuda).bfloat16()
    shift, scale, gate = x[:, :3].chunk(3, 1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = fused_norm.skip_layer_norm(x, skip, scale, shift, input_scale=gate)
    assert torch.cuda.max_memory_allocated() - before == result.nbytes
