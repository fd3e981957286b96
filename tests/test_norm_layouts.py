"""Shapes, strides, offsets and broadcasts: the same bits as for clean input, and no stray write."""

import pytest
import torch
from support import (
    NORM,
    SKIP_NORM,
    SKIP_NORM_,
    Guarded,
    assert_all_same_bits,
    assert_same_bits,
    check,
    check_codes,
    operands,
    run,
)

import fused_norm
from fused_norm import Quantize


def test_packed_tokens_equal_one_sequence(device, dtype, kind):
    x, s, w, _ = operands((37, 768), dtype, device).values()
    out = Guarded(torch.zeros_like(x))
    assert run(kind, x, s, weight=w, out=out.tensor) is out.tensor
    assert_same_bits(out.tensor, run(kind, x[None], s[None], weight=w)[0])
    out.assert_bands_untouched()


@pytest.mark.parametrize(
    "shape", [(1, 3, 8), (3, 8), (8,), (2, 1, 8), (2, 3, 1), (1,), ()], ids=str
)
def test_skip_broadcasts(device, dtype, kind, shape):
    x = torch.randn(2, 3, 8, device=device).to(dtype)
    s = torch.randn(shape, device=device).to(dtype)
    assert_same_bits(check(kind, x, s), run(kind, x, s.expand_as(x).contiguous()))


def test_a_skip_without_dimensions_does_not_widen_the_sum(device):
    x = torch.randn(4, 64, device=device).bfloat16()
    check("layer", x, torch.tensor(0.3, device=device))


@pytest.mark.parametrize("width", [3, 64, 111, 1024, 4097, 20000])
@pytest.mark.parametrize("moved", ["input", "skip", "weight", "bias", "input_bias", "out"])
def test_one_operand_misaligned(device, dtype, width, moved):
    tensors = operands((5, width), dtype, device)
    tensors |= {"input_bias": tensors["bias"] * 3, "out": torch.zeros_like(tensors["input"])}
    expected = fused_norm.skip_layer_norm(**tensors).clone()
    for offset in (1, 2, 7):
        guarded = Guarded(tensors[moved], offset)
        assert_same_bits(fused_norm.skip_layer_norm(**tensors | {moved: guarded.tensor}), expected)
        guarded.assert_bands_untouched()


def test_in_place_at_every_offset_and_small_width(device, dtype):
    for width in [*range(1, 34), 255, 256, 257, 263]:
        x, s, w, _ = operands((9, width), dtype, device).values()
        expected = fused_norm.skip_rms_norm(x, s, w, return_sum=True)
        guarded = Guarded(x, width % 5, width % 2), Guarded(s, 3, 1 - width % 2)
        fused_norm.skip_rms_norm_(guarded[0].tensor, guarded[1].tensor, w)
        for actual, wanted in zip(guarded, expected, strict=True):
            assert_same_bits(actual.tensor, wanted)
            actual.assert_bands_untouched()


def test_slices_of_a_packed_projection(device, dtype, kind):
    base = torch.full((3, 6, 128), torch.nan, dtype=dtype, device=device)
    x = base[:, :4].normal_()
    assert x.stride() == (768, 128, 1)
    assert_same_bits(run(kind, x), run(kind, x.contiguous()))

    q, k, v = base.normal_().split(2, dim=1)
    expected = (*SKIP_NORM[kind](q, k, return_sum=True), v.clone())
    SKIP_NORM_[kind](q, k)
    assert_all_same_bits((q, k, v), expected)


@pytest.mark.parametrize(
    "rearrange",
    [
        lambda t: t.mT.contiguous().mT,
        lambda t: t.transpose(0, 2).contiguous().transpose(0, 2),
        lambda t: t.repeat_interleave(2, -1)[..., ::2],
        lambda t: torch.nn.functional.pad(t, [1] * 12)[(slice(1, -1),) * 6],
        lambda t: torch._neg_view(-t),
    ],
    ids=["transposed", "permuted", "stepped", "five strides", "lazily negated"],
)
def test_strides(device, dtype, kind, rearrange):
    tensors = operands((2, 3, 4, 2, 5, 72), dtype, device)
    expected = SKIP_NORM[kind](**tensors, return_sum=True, return_stats=True)
    for name in ("input", "skip", "out"):
        tensor = rearrange(tensors.get(name, torch.zeros_like(expected[0])))
        actual = SKIP_NORM[kind](**tensors | {name: tensor}, return_sum=True, return_stats=True)
        assert_all_same_bits(actual, expected)


def test_several_normalised_dimensions_that_do_not_merge(device, kind):
    x = torch.randn(3, 4, 6, device=device)
    weight = torch.randn(6, 4, device=device).T
    out = Guarded(torch.zeros_like(x), padding=2)
    NORM[kind](Guarded(x, padding=1).tensor, (4, 6), weight, out=out.tensor)
    assert_same_bits(out.tensor, run(kind, x.flatten(1), weight=weight.flatten()).view_as(x))
    out.assert_bands_untouched()


@pytest.mark.parametrize("name", ["input", "skip"])
def test_out_may_be_an_input(device, kind, name):
    tensors = operands((4, 300), torch.float32, device)
    expected = SKIP_NORM[kind](**tensors, return_sum=True)
    actual = SKIP_NORM[kind](**tensors, return_sum=True, out=tensors[name])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_writing_a_lazy_clone_spares_its_source(device):
    x, s, _, _ = operands((4, 32), torch.float32, device).values()
    before, expected = x.clone(), fused_norm.skip_rms_norm(x, s)
    assert_same_bits(fused_norm.skip_rms_norm_(torch._lazy_clone(x), s)[0], expected)
    assert_same_bits(x, before)


@pytest.mark.parametrize("shape", [(3, 0, 2520), (0, 4096), (4, 0)], ids=str)
def test_empty(device, kind, shape):
    tensors = operands(shape, torch.float16, device)
    result, total, *stats = SKIP_NORM[kind](**tensors, return_sum=True, return_stats=True)
    assert result.shape == total.shape == shape
    assert all(s.shape == (*shape[:-1], 1) and s.isnan().all() for s in stats)
    check(kind, **operands((2, 8), torch.float16, device))


@pytest.mark.parametrize("shape", [(70000, 1, 8), (2, 70000, 8), (66000, 264)], ids=str)
def test_more_rows_than_a_grid_dimension(device, shape):
    x, s, w, _ = operands(shape, torch.float16, device).values()
    check("rms", x, s[0], weight=w)


@pytest.mark.parametrize("width", [5, 37, 96, 2056])
@pytest.mark.parametrize("strict", [False, True])
def test_widening_the_parameters_changes_no_bit(dtype, kind, width, strict):
    tensors = operands((19, width), dtype, "cpu", kind)
    x, skip = tensors.pop("input"), tensors.pop("skip")
    wide = {name: tensor.float() for name, tensor in tensors.items()}
    options = {"strict": strict, "return_sum": True}
    expected = run(kind, x, skip, **tensors, **options)
    assert_all_same_bits(run(kind, x, skip, **wide, **options), expected)
    # A NaN whose low bits would carry into its sign if it were rounded as a number.
    wide["weight"].view(torch.int32)[3] = 0x7FFFFFFF
    assert run(kind, x, skip, **wide)[:, 3].isnan().all()


@pytest.mark.parametrize("width", [5, 37, 96, 300])
@pytest.mark.parametrize("wide_weight", [False, True])
def test_hard_rows_among_narrow_ones(device, dtype, kind, width, wide_weight):
    """The CPU takes narrow rows several at a time, and hard ones apart from those."""
    tensors = operands((3, 21, width), dtype, device, kind)
    x, skip = tensors.pop("input")[:, :19], tensors.pop("skip")[:, :19]
    x[:, 2::5] += 200
    tensors["weight"] = tensors["weight"].to(torch.float32 if wide_weight else dtype)
    x[1, 17] = torch.randn(width, device=device).clamp(-4, 4) * (torch.finfo(dtype).max / 64)
    result = check(kind, x, skip, **tensors)
    pairs = zip(x.flatten(0, 1), skip.flatten(0, 1), strict=True)
    assert_same_bits(
        torch.stack([run(kind, *row, **tensors) for row in pairs]), result.flatten(0, 1)
    )
    check_codes(kind, x, skip, quantize=Quantize(torch.int8), **tensors)
    total = x + skip
    assert_all_same_bits(SKIP_NORM_[kind](x, skip, **tensors), (result, total))


def test_bits_do_not_depend_on_the_batch(device, kind):
    rows = 4096 if device == "cuda" else 600
    x, s, w, _ = operands((rows, 4096), torch.bfloat16, device).values()
    whole = run(kind, x, s, weight=w, out_dtype=torch.float32), run(kind, x, s, weight=w)
    for size in (1, 255, 256):
        for expected in whole:
            chunks = zip(x.split(size), s.split(size), strict=True)
            parts = [run(kind, a, b, weight=w, out_dtype=expected.dtype) for a, b in chunks]
            assert_same_bits(torch.cat(parts), expected)


@pytest.mark.large
def test_more_than_2_to_the_31_elements(device):
    x = torch.zeros(524289, 4096, dtype=torch.float16, device=device)
    x[-1] = 3
    # Two rows that are 4 GiB apart.
    assert fused_norm.rms_norm(x[::524288], 4096, eps=1e-6)[:, 0].tolist() == [0, 1]
    fused_norm.rms_norm(x, 4096, eps=1e-6, out=x)
    assert (x[-1] == 1).all()
    assert x[:-1].max() == 0


@pytest.mark.large
@pytest.mark.parametrize("shape", [(2**31 + 3, 1), (1, 2**31 + 8)], ids=str)
def test_more_than_2_to_the_31_rows_or_columns(cuda, shape):
    x = torch.full(shape, -2.0, dtype=torch.float16, device=cuda)
    x[-1, -1] = 2
    result = fused_norm.rms_norm(x, shape[1], out=x).flatten()
    assert result[-1] == 1
    assert torch.stack(result[:-1].aminmax()).tolist() == [-1, -1]


def jagged(values, offsets, **keywords):
    return torch.nested.nested_tensor_from_jagged(values, offsets, **keywords)


def test_jagged(device, dtype, kind):
    x, s, w, b = operands((9, 2, 64), dtype, device).values()
    offsets = torch.tensor([0, 2, 2, 9], device=device)
    nested = jagged(x, offsets)
    options = {"weight": w, "return_sum": True, "return_stats": True}
    for skip, dense in [(jagged(s, offsets), s), (b, b), (s[None, :1], s[0])]:
        actual = SKIP_NORM[kind](nested, skip, **options)
        assert (actual[0] + nested).shape == nested.shape
        for a, e in zip(actual, SKIP_NORM[kind](x, dense, **options), strict=True):
            assert_same_bits(a.values(), e)
    assert_same_bits(NORM[kind](nested, (2, 64)).values(), NORM[kind](x, (2, 64)))
    heads = NORM[kind](nested.transpose(1, 2), 64)
    assert_same_bits(heads.transpose(1, 2).values(), NORM[kind](x, 64))

    expected = SKIP_NORM[kind](x, s)
    assert SKIP_NORM_[kind](nested, jagged(s, offsets))[0] is nested
    assert_same_bits(nested.values(), expected)


def test_jagged_refusals(device):
    x = torch.randn(6, 8, device=device)
    offsets = torch.tensor([0, 2, 6], device=device)
    nested = jagged(x, offsets)
    for skip in (jagged(x, torch.tensor([0, 3, 6], device=device)), x):
        with pytest.raises(
            RuntimeError, match=r"skip_rms_norm: skip has shape .* share the offsets"
        ):
            fused_norm.skip_rms_norm(nested, skip)
    with pytest.raises(RuntimeError, match="strict mode"):
        fused_norm.skip_rms_norm(nested, x[0], strict=True)
    with pytest.raises(RuntimeError, match="input is dense"):
        fused_norm.skip_rms_norm(x, nested)
    with pytest.raises(RuntimeError, match="ragged dimension"):
        fused_norm.rms_norm(nested, (6, 8))
    gappy = jagged(x, offsets, lengths=torch.tensor([1, 2], device=device))
    with pytest.raises(RuntimeError, match="gaps"):
        fused_norm.rms_norm(gappy, 8, out=gappy)


@pytest.mark.parametrize(
    "shape", [(2, 1501, 7), (3, 70, 129), (1, 37, 9001), (1, 5, 30000)], ids=str
)
def test_rows_that_run_across_memory(device, dtype, kind, shape):
    tensors = operands(shape, dtype, device, kind)
    tensors["gate"] = tensors["input"].flip(0)
    expected = run(kind, **tensors, return_sum=True, return_stats=True)
    across = {name: tensors[name].mT.contiguous().mT for name in ("input", "skip", "gate")}
    assert_same_bits(check(kind, **tensors | across), expected[0])
    assert_all_same_bits(SKIP_NORM_[kind](**tensors | across, return_stats=True), expected)


@pytest.mark.parametrize("shape", [(2, 35, 20_001), (1, 3, 270_000)], ids=str)
def test_wide_rows_are_transposed_only_into_free_outputs(device, dtype, kind, shape):
    tensors = operands(shape, dtype, device, kind)
    x, skip = tensors.pop("input"), tensors.pop("skip")
    turned_x, turned_skip = (each.mT.contiguous().mT for each in (x, skip))
    expected = run(kind, x, skip, **tensors, return_sum=True)
    assert_all_same_bits(run(kind, turned_x, turned_skip, **tensors, return_sum=True), expected)
    assert_same_bits(run(kind, turned_x, turned_skip, **tensors), expected[0])
    spent = skip.clone()
    assert_same_bits(run(kind, turned_x, spent, **tensors, out=spent), expected[0])
    assert_same_bits(fused_norm.softmax(turned_x), fused_norm.softmax(x))
    assert_all_same_bits((turned_x, turned_skip), (x, skip))
