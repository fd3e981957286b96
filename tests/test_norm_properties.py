"""Random shapes, strides, dtypes and options."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    CODES,
    DTYPES,
    assert_all_same_bits,
    assert_same_bits,
    check,
    check_codes,
    draw_tensor,
    run,
    widths,
)

from fused_norm import Quantize


@pytest.mark.parametrize("serving", [False, True], ids=["plain", "serving"])
@settings(max_examples=300)
@given(data=st.data())
def test_any_call_is_right_and_indifferent_to_layout(device, kind, serving, data):
    width = data.draw(widths | st.integers(1, 40).map(lambda n: 128 * n))
    shape = [*data.draw(st.lists(st.integers(1, 4), max_size=4)), width]
    dtype = data.draw(DTYPES)
    dtypes = DTYPES if data.draw(st.booleans()) else st.just(dtype)
    options = data.draw(
        st.fixed_dictionaries(
            {},
            optional={
                "eps": st.sampled_from([1e-12, 1e-6, 0.1]),
                "strict": st.booleans(),
                "round_before_weight": st.booleans(),
                "out_dtype": dtypes,
            },
        )
    )
    tensors = {"input": draw_tensor(data, shape, dtype, device)}
    tensors["input"] += data.draw(st.sampled_from([0, 1, 300]))
    for name in ("weight", "bias", "input_bias", *(("input_scale", "gate") if serving else ())):
        if data.draw(st.booleans()):
            own = shape if serving else shape[-1:]
            tensors[name] = draw_tensor(data, own, data.draw(dtypes), device, broadcasts=serving)
    if "weight" in tensors:
        options["weight_offset"] = data.draw(st.sampled_from([0.0, 1.0]))
    if "gate" in tensors:
        options["gate_first"] = data.draw(st.booleans())
    if data.draw(st.integers(0, 3)):
        broadcasts = not options.get("strict")
        tensors["skip"] = draw_tensor(data, shape, data.draw(dtypes), device, broadcasts)
        options["skip_scale"] = data.draw(st.sampled_from([1.0, 1.0, -0.7]))
    clean = {k: t.clone(memory_format=torch.contiguous_format) for k, t in tensors.items()}

    if serving and data.draw(st.booleans()):
        options.pop("out_dtype", None)
        options["quantize"] = draw_quantize(data, shape, device)
        assert_all_same_bits(check_codes(kind, **tensors, **options), run(kind, **clean, **options))
    else:
        assert_same_bits(check(kind, **tensors, **options), run(kind, **clean, **options))


def draw_quantize(data, shape, device):
    dtype = data.draw(st.sampled_from(CODES))
    if data.draw(st.integers(0, 2)) == 0:
        scale = draw_tensor(data, [*shape[:-1], 1], torch.float32, device, broadcasts=True)
        return Quantize(dtype, scale.abs_().add_(0.01).mul_(0.1))
    sizes = [size for size in (128, 64, 32, 16, 3, 1, shape[-1]) if shape[-1] % size == 0]
    return Quantize(dtype, group_size=data.draw(st.sampled_from([None, *sizes])))
