"""Random shapes, strides, dtypes and options."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, assert_same_bits, check, draw_tensor, run, widths


@settings(max_examples=300)
@given(data=st.data())
def test_any_call_is_right_and_indifferent_to_layout(device, kind, data):
    shape = [*data.draw(st.lists(st.integers(1, 4), max_size=4)), data.draw(widths)]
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
    for name in ("weight", "bias", "input_bias"):
        if data.draw(st.booleans()):
            tensors[name] = draw_tensor(data, shape[-1:], data.draw(dtypes), device)
    if "weight" in tensors:
        options["weight_offset"] = data.draw(st.sampled_from([0.0, 1.0]))
    if data.draw(st.integers(0, 3)):
        broadcasts = not options.get("strict")
        tensors["skip"] = draw_tensor(data, shape, data.draw(dtypes), device, broadcasts)
        options["skip_scale"] = data.draw(st.sampled_from([1.0, 1.0, -0.7]))

    result = check(kind, **tensors, **options)
    clean = {k: t.clone(memory_format=torch.contiguous_format) for k, t in tensors.items()}
    assert_same_bits(result, run(kind, **clean, **options))
