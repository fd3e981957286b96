import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    DTYPES,
    Guarded,
    assert_same_bits,
    check_gemm,
    draw_tensor,
    forced_direct_gemm,
    forced_gemm_plan,
    refused,
    sink_factors,
)

import fused_norm

bf16, f16, f32 = torch.bfloat16, torch.float16, torch.float32

# Each plan, with (m, n, k) that end early, on a boundary and just after one.
PLANS = [
    ({"kind": "workspace"}, [(5, 10, 3), (9, 1031, 2104), (130, 300, 72)]),
    ({"kind": "workspace", "workspace_bytes": 200_000}, [(5, 10, 3), (300, 257, 40)]),
    ({"kind": "single_pass", "tile": 64}, [(1, 1, 1), (64, 64, 64), (130, 200, 650)]),
    ({"kind": "single_pass", "tile": 128}, [(17, 81, 24), (128, 128, 128), (129, 1000, 200)]),
    ({"kind": "single_pass", "tile": 256}, [(70, 255, 72), (200, 520, 400)]),
    ({"kind": "single_pass", "tile": 64, "m_blocks": 2}, [(33, 60, 1000), (128, 64, 512)]),
    ({"kind": "single_pass", "tile": 128, "groups": 4}, [(300, 386, 200)]),
    ({"kind": "single_pass", "tile": 256, "m_blocks": 2}, [(300, 250, 520)]),
    ({"kind": "recompute", "groups": 1}, [(3, 7, 5), (65, 640, 256)]),
    ({"kind": "recompute", "groups": 2}, [(128, 128, 64), (300, 1027, 80)]),
    ({"kind": "recompute", "groups": 4}, [(520, 650, 128)]),
    ({"kind": "recompute", "buffers": 1}, [(1, 8, 96), (70, 648, 32)]),
    ({"kind": "single_pass", "tile": 256, "buffers": 1}, [(1, 264, 96), (70, 776, 33)]),
    ({"kind": "rescale", "slices": 1}, [(1, 1, 1), (9, 13, 8), (64, 256, 64), (130, 1031, 200)]),
    ({"kind": "rescale", "slices": 3, "groups": 1}, [(11, 1023, 72), (70, 2056, 80)]),
    ({"kind": "rescale", "slices": 40}, [(9, 10241, 16), (300, 1288, 520)]),
]
every_plan = pytest.mark.parametrize(
    ("plan", "shapes"), PLANS, ids=[str(list(p.values())) for p, _ in PLANS]
)


def factors(m, n, k, dtype, device, batch=()):
    a, b = torch.randn(*batch, m, k, device=device), torch.randn(*batch, k, n, device=device)
    return a.to(dtype), (b * 3 / max(k, 1) ** 0.5).to(dtype)


def transposed(tensor):
    return tensor.mT.contiguous().mT


@every_plan
@pytest.mark.parametrize("dtype", [f16, bf16], ids=str)
def test_layouts(device, dtype, plan, shapes):
    for shape in shapes:
        a, b = factors(*shape, dtype, device, (2,))
        with forced_gemm_plan(device, **plan):
            for left in (a, transposed(a)):
                for right in (b, transposed(b)):
                    check_gemm(left, right)


@pytest.mark.parametrize("dtype", [f16, bf16, f32], ids=str)
@pytest.mark.parametrize("splits", [1, 3, 16])
@pytest.mark.parametrize("fragments", [1, 2])
def test_direct_gemm(cuda, dtype, fragments, splits):
    for m, n, k in [(1, 1, 8), (3, 139, 2880), (16, 32, 128), (37, 2203, 72)]:
        a, b = factors(m, n, k, dtype, cuda, (3,))
        # NaN follows each line, where nothing may be read.
        a, b = (F.pad(t, (0, 8), value=torch.nan)[..., :k] for t in (a, b.mT.contiguous()))
        with forced_direct_gemm(fragments=fragments, splits=splits):
            check_gemm(a, b.mT)
            check_gemm(a[0], b.mT, out_dtype=f32)
        check_gemm(transposed(a), b.mT)  # copied first, or left to another kernel


@pytest.mark.parametrize("dtypes", [(bf16, bf16), (f16, f16), (f32, f32), (bf16, f32), (f32, f16)])
@pytest.mark.parametrize("m", [1, 2, 3, 5, 8, 49, 600])
def test_edges_of_the_cpu_panels(dtypes, m):
    for n, k in [(1, 300), (63, 31), (65, 256), (130, 513), (64, 1090), (1100, 66)]:
        a, b = factors(m, n, k, f32, "cpu")
        a, b = a.to(dtypes[0]), b.to(dtypes[1])
        for right in (b, transposed(b), b.repeat_interleave(2, -1)[:, ::2]):
            check_gemm(a, right)


@pytest.mark.parametrize("m", [2, 7, 70])
@pytest.mark.parametrize("padding", [1, 2])
def test_the_cpu_reads_padded_and_repeated_rows_in_place(dtype, m, padding):
    a, b = factors(m, 67, 600, dtype, "cpu")
    for right in (b, transposed(b)):
        for left in (Guarded(a, offset=1, padding=padding).tensor, a[:1].expand_as(a)):
            assert_same_bits(
                *(fused_norm.gemm_softmax(x, right) for x in (left, left.contiguous()))
            )


@every_plan
def test_fused_graphs_get_nan_for_an_empty_row(device, plan, shapes):
    a, b = factors(*shapes[-1], bf16, device)
    mask = torch.arange(len(a), device=device)[:, None] != 1
    with forced_gemm_plan(device, **plan):
        (result,) = torch.ops.fused_norm.gemm_softmax(a, b, mask=mask, empty_is_nan=True)
    assert torch.equal(result.isnan(), ~mask.expand_as(result))


@every_plan
def test_options(device, plan, shapes):
    for m, n, k in shapes:
        a, b = factors(m, n, k, bf16, device, (2, 3))
        bias = torch.randn(2, 1, m, n, device=device)
        mask = torch.rand(3, m, n, device=device) < 0.7
        mask[1, m // 2] = False
        for options in [
            {"scale": 0.3, "log": True},
            {"scale": -2.0, "out_dtype": f32},
            {"scale": 0.0, "out_dtype": f16},
            {"is_causal": True, "scale": 0.5},
            {"bias": bias, "log": True, "out_dtype": f32},
            {"bias": bias[0, 0, 0].bfloat16(), "scale": 0.7},
            {"bias": transposed(bias.half()), "mask": mask[0, :, :1]},
            {"mask": mask, "log": True},
            {"mask": mask[:, :1], "is_causal": True, "bias": bias[..., :1]},
        ]:
            if plan["kind"] == "rescale" and options.get("out_dtype") == f32:
                options["out_dtype"] = f16
            with forced_gemm_plan(device, **plan):
                check_gemm(a, b[:, :1], **options)


@every_plan
def test_nan_stays_in_its_row_and_huge_biases_are_harmless(device, plan, shapes):
    m, n, k = shapes[-1]
    a, b = factors(m, n, k, bf16, device)
    a[1, 0] = math.nan
    bias = torch.zeros(m, n, device=device)
    bias[2], bias[3, 1:], bias[4, 0] = torch.finfo(f32).min, -math.inf, math.inf
    with forced_gemm_plan(device, **plan):
        result = fused_norm.gemm_softmax(a, b, bias=bias)
        check_gemm(a, b)
    assert (
        result.isnan().all(1).nonzero().tolist()
        == result.isnan().any(1).nonzero().tolist()
        == [[1], [4]]
    )
    torch.testing.assert_close(result[2], torch.full_like(result[2], 1 / n))
    assert result[3].tolist() == [1] + [0] * (n - 1)


@pytest.mark.parametrize(
    ("kind", "n"), [("workspace", 20000), ("single_pass", 1000), ("recompute", 20000)]
)
def test_a_sink_among_equal_logits(device, kind, n):
    with forced_gemm_plan(device, kind=kind):
        check_gemm(*sink_factors(200, n, device), out_dtype=f32)


@every_plan
def test_logits_far_below_zero(device, plan, shapes):
    a, b = factors(*shapes[-1], bf16, device)
    with forced_gemm_plan(device, **plan):
        check_gemm(a, b, bias=torch.tensor(-1000.0, device=device))


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("dtype", [f16, bf16], ids=str)
def test_unscaled_values_hold_the_whole_range_of_the_result(cuda, dtype, log):
    a, b = factors(200, 3001, 64, dtype, cuda)
    spreads = torch.logspace(-3, 4.1 if dtype == f16 else 37, len(a), device=cuda)
    bias = torch.rand(200, 3001, device=cuda) * -spreads[:, None]
    bias[5, :600], bias[6, 600:] = -math.inf, torch.finfo(f32).min
    with forced_gemm_plan(cuda, kind="rescale", slices=2):
        check_gemm(a * 0, b, bias=bias, log=log)


@every_plan
def test_more_blocks_than_run_at_once(cuda, plan, shapes):
    a, b = factors(*shapes[-1], bf16, cuda, (500,))
    with forced_gemm_plan(cuda, **plan):
        check_gemm(a, b)


@pytest.mark.parametrize("n", [10, 81, 127, 129, 1001, 3000])
def test_padding_is_not_counted(device, n):
    a = torch.ones(9, 64, dtype=f16, device=device)
    result = fused_norm.gemm_softmax(a, a.new_full((64, n), -4))
    torch.testing.assert_close(result, torch.full_like(result, 1 / n))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [bf16, f32], ids=str)
def test_logits_are_not_rounded_to_half(device, dtype, autocast):
    a = torch.ones(1, 2, dtype=dtype, device=device)
    b = torch.tensor([[256, 256], [0.5, 0]], dtype=dtype, device=device)
    with torch.autocast(device, bf16, enabled=autocast):
        result = fused_norm.gemm_softmax(a, b, out_dtype=f32)
    torch.testing.assert_close(result.cpu(), torch.tensor([[0.6224593, 0.3775407]]))


def test_float32_follows_the_tf32_setting(cuda):
    a, b = factors(256, 256, 256, f32, cuda)
    exact = check_gemm(a, b)
    torch.set_float32_matmul_precision("high")
    try:
        result, expected = fused_norm.gemm_softmax(a, b), torch.softmax(a @ b, -1)
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(result, expected)
    assert torch.equal(result, exact) == (torch.cuda.get_device_capability() < (8, 0))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((8,), (8, 5)),
        ((8,), (3, 8, 5)),
        ((4, 1, 8), (8, 5)),
        ((2, 3, 4, 8), (8, 5)),
        ((4, 8), (2, 3, 8, 5)),
        ((2, 1, 3, 1, 4, 8), (3, 1, 2, 8, 5)),
        ((70000, 2, 8), (70000, 8, 3)),
        ((4, 0), (0, 5)),
        ((0, 8), (8, 5)),
        ((0, 4, 8), (1, 8, 5)),
    ],
    ids=str,
)
def test_shapes_are_matmuls(device, dtype, a, b):
    a, b = (torch.randn(shape, device=device).to(dtype) for shape in (a, b))
    check_gemm(a, b, bias=torch.randn((a @ b).shape, device=device))
    check_gemm(a, b, bias=b.new_ones(b.shape[-1]))


def test_no_columns(device):
    a, b = factors(3, 0, 4, f32, device)
    result, maximum, total = fused_norm.gemm_softmax(a, b, return_stats=True)
    assert result.shape == (3, 0)
    assert maximum.tolist() == total.tolist() == [[-math.inf]] * 3


def test_float64(device):
    a, b = factors(9, 70, 33, torch.float64, device)
    torch.testing.assert_close(
        fused_norm.gemm_softmax(a, b), (a @ b).softmax(-1), rtol=1e-12, atol=0
    )


@settings(max_examples=200)
@given(data=st.data())
def test_any_call(device, data):
    batch = data.draw(st.lists(st.integers(1, 3), max_size=3))
    m, n, k = (
        data.draw(st.integers(1, top) | st.integers(1, top // 8).map(lambda x: 8 * x))
        for top in (200, 1400, 300)
    )
    dtype = data.draw(DTYPES)

    def factor(*matrix):
        own = [data.draw(st.sampled_from([size, size, 1])) for size in batch]
        return draw_tensor(
            data, [*own, *matrix], data.draw(st.just(dtype) | st.just(dtype) | DTYPES), device
        )

    a, b = factor(m, k), factor(k, n)
    shape = [*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), m, n]
    options = {name: data.draw(st.booleans()) for name in ("is_causal", "log")}
    for name, dtypes in [("bias", DTYPES), ("mask", st.just(torch.bool))]:
        if data.draw(st.booleans()):
            options[name] = draw_tensor(data, shape, data.draw(dtypes), device, broadcasts=True)
    check_gemm(a, b, scale=k**-0.5, out_dtype=data.draw(st.none() | DTYPES), **options)


@pytest.mark.large
def test_memory_is_bounded_and_offsets_are_wide(cuda):
    for k in (64, 512):
        a, b = factors(16400, 131072, k, bf16, cuda)
        torch.mm(a[:8], b)  # cuBLAS takes its own workspace once
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = fused_norm.gemm_softmax(a, b)
        totals = 8 * result.numel() // 256 + (2 << 20)  # and the allocator's rounding
        allowed = {"recompute": 0, "rescale": totals, "workspace": 256 * 10**6}
        used = torch.cuda.max_memory_allocated() - before - result.nbytes
        assert used <= allowed[fused_norm._C.last_gemm_plan().kind.name]
        torch.testing.assert_close(result[-9:], check_gemm(a[-9:], b))
        del result


def test_linear_softmax(device, dtype):
    linear = torch.nn.Linear(24, 10, device=device, dtype=dtype)
    x = torch.randn(2, 5, 24, device=device).to(dtype)
    for log in (False, True):
        module = fused_norm.LinearSoftmax(24, 10, device=device, dtype=dtype, log=log)
        module.load_state_dict(linear.state_dict())
        with torch.no_grad():
            assert_same_bits(module(x), check_gemm(x, linear.weight.T, bias=linear.bias, log=log))


def test_refusals(device):
    a, b = factors(3, 5, 4, f16, device, (2,))
    for message, arguments in {
        "b has shape [2, 5, 4]; beside a of shape [2, 3, 4] it must be [..., 4, N]": {"b": b.mT},
        "b has shape [4]": {"b": b[0, :, 0]},
        "b has shape [4, 4, 5]; its batch must broadcast": {"b": b.repeat(2, 1, 1)},
        "a has shape []": {"a": a[0, 0, 0]},
        "a has dtype int8": {"a": a.char()},
        "mask has shape [3]; it must broadcast to the product's shape, [2, 3, 5]": {
            "mask": a[0, :, 0] > 0
        },
        "is_causal is True, but a has shape [4]": {"a": a[0, 0], "is_causal": True},
        "b is on meta": {"b": b.to("meta")},
    }.items():
        with refused("gemm_softmax", message):
            fused_norm.gemm_softmax(**{"a": a, "b": b} | arguments)


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize(
    ("setting", "dtype"),
    [("allow_fp16_accumulation", f16), ("allow_bf16_reduced_precision_reduction", bf16)],
)
def test_global_settings_leave_the_accumulator_float32(device, setting, dtype, batch):
    a, b = factors(40, 72, 4096, dtype, device, batch)
    before = getattr(torch.backends.cuda.matmul, setting)
    setattr(torch.backends.cuda.matmul, setting, True)  # monkeypatch cannot undo these settings
    try:
        with forced_gemm_plan(device, kind="workspace"):
            check_gemm(a, b, f32)
    finally:
        setattr(torch.backends.cuda.matmul, setting, before)
