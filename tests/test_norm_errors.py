"""Bad input: one clear error on every route, and nothing written."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ThroughDispatcher, assert_same_bits, check, operands, refused
from torch._subclasses import FakeTensorMode

import fused_norm
from fused_norm import Quantize


def halves(t):
    """Two tensors of t's shape, one element apart."""
    buffer = t.new_zeros(t.numel() + 1)
    return buffer[:-1].view_as(t), buffer[1:].view_as(t)


def int8(x, **fields):
    return {
        "out": torch.zeros_like(x, dtype=torch.int8),
        "quantize": Quantize(torch.int8, **fields),
    }


# From a valid input of shape [4, 3, 8] to the arguments that replace valid ones.
BAD_CALLS = {
    "skip has shape [3, 3, 8]; it must broadcast to input's shape, [4, 3, 8]": lambda x: {
        "skip": x[:3]
    },
    "skip has shape [2, 3, 8]; it must broadcast": lambda x: {"skip": x[:2]},
    "skip has shape [1, 4, 3, 8]; it must broadcast": lambda x: {"skip": x[None]},
    "skip has shape [1, 3, 8]; it must have input's shape in strict mode, [4, 3, 8]": lambda x: {
        "skip": x[:1],
        "strict": True,
    },
    "skip has shape [3, 8]; it must have input's shape in strict mode": lambda x: {
        "skip": x[0],
        "strict": True,
    },
    "weight has shape [7]; it must broadcast to input's shape, [4, 3, 8]": lambda x: {
        "weight": x[0, 0, :7]
    },
    "bias has shape [9]": lambda x: {"bias": x.new_zeros(9)},
    "input_bias has shape [2, 8]": lambda x: {"input_bias": x[0, :2]},
    "out has shape [4, 24]": lambda x: {"out": x.new_zeros(4, 24)},
    "input has shape []": lambda x: {"input": x[0, 0, 0]},
    "input has dtype int64; it must be float16, bfloat16, float32 or float64": lambda x: {
        "input": x.long()
    },
    "skip has dtype complex64": lambda x: {"skip": x.cfloat()},
    "weight has dtype float8_e4m3fn": lambda x: {"weight": x[0, 0].to(torch.float8_e4m3fn)},
    "out_dtype has dtype int8": lambda x: {"out_dtype": torch.int8},
    "out has dtype float32; it must have out_dtype, float16": lambda x: {"out_dtype": torch.half},
    "eps is -1; it must be zero or positive": lambda x: {"eps": -1.0},
    "eps is nan": lambda x: {"eps": math.nan},
    "eps is inf": lambda x: {"eps": math.inf},
    "skip_scale is nan": lambda x: {"skip_scale": math.nan},
    "weight_offset is 1; without a weight it must be 0": lambda x: {
        "weight": None,
        "weight_offset": 1.0,
    },
    "out partly overlaps input": lambda x: dict(zip(("input", "out"), halves(x), strict=True)),
    "out partly overlaps skip": lambda x: {"out": (out := x.clone()), "skip": out[0]},
    "out overlaps weight": lambda x: {"out": (out := x.clone()), "weight": out[3, 2]},
    "out overlaps gate": lambda x: {"out": (out := x.clone()), "gate": out},
    "input_scale has shape [2, 1, 8]; it must broadcast": lambda x: {"input_scale": x[:2, :1]},
    "gate has shape [4, 3, 4]; it must broadcast": lambda x: {"gate": x[..., :4]},
    "gate has dtype bool": lambda x: {"gate": x > 0},
    "gate_first is True; without a gate it must be False": lambda x: {"gate_first": True},
    "quantize.dtype is uint8; it must be float8_e4m3fn, float8_e5m2 or int8": lambda x: {
        "quantize": Quantize(torch.uint8)
    },
    "out has dtype float32; it must have quantize.dtype, int8": lambda x: {
        "quantize": Quantize(torch.int8)
    },
    "out_dtype is float16; beside quantize it must be None": lambda x: (
        int8(x) | {"out_dtype": torch.half}
    ),
    "quantize.group_size is 3; it must be positive and divide the width, 8": lambda x: int8(
        x, group_size=3
    ),
    "quantize.group_size is 0": lambda x: int8(x, group_size=0),
    "quantize.group_size is 4; beside a given scale it must be None": lambda x: int8(
        x, scale=x.new_ones(1), group_size=4
    ),
    "quantize.scale has shape [8]; it must broadcast to one value for each row, [4, 3, 1]": (
        lambda x: int8(x, scale=x.new_ones(8))
    ),
    "quantize.scale has dtype float16; it must be float32": lambda x: int8(
        x, scale=x.new_ones(1).half()
    ),
    "out overlaps itself": lambda x: {"out": x[:1].clone().expand_as(x)},
    "out overlaps itself (shape [4, 3, 8], strides [12, 4, 1])": lambda x: {
        "out": x.clone().as_strided(x.shape, (12, 4, 1))
    },
}


def bad_call(device, message):
    tensors = operands((4, 3, 8), torch.float32, device)
    return (
        tensors | {"out": torch.zeros_like(tensors["input"])} | BAD_CALLS[message](tensors["input"])
    )


@pytest.mark.parametrize("message", BAD_CALLS)
def test_refused_on_every_route_with_nothing_written(device, message):
    arguments = bad_call(device, message)
    tensors = [t for t in arguments.values() if isinstance(t, torch.Tensor)]
    before = [(t.clone(), t._version) for t in tensors]
    with refused("skip_layer_norm", message):
        fused_norm.skip_layer_norm(**arguments)
    with refused("skip_layer_norm", message), ThroughDispatcher():
        fused_norm.skip_layer_norm(**arguments)
    with refused("skip_layer_norm", message), FakeTensorMode():
        fused_norm.skip_layer_norm(**bad_call(device, message))
    for tensor, (values, version) in zip(tensors, before, strict=True):
        assert torch.equal(tensor.to(torch.cfloat), values.to(torch.cfloat))
        assert tensor._version == version
    check("layer", **operands((2, 8), torch.float32, device))


def test_torch_compile_reports_the_same(device):
    x = torch.randn(4, 3, 8, device=device)
    compiled = torch.compile(fused_norm.skip_rms_norm, fullgraph=True, backend="eager")
    with refused("skip_rms_norm", "skip has shape [3, 8]"):
        compiled(x, x[0], strict=True)


def test_in_place_refusals(device):
    x, s, w, _ = operands((4, 8), torch.float32, device).values()
    before = x.clone()
    for message, arguments in {
        "input overlaps skip; the two": (x, x),
        "input overlaps skip": halves(x),
        "skip overlaps weight": (x, s, s[1]),
        "skip has shape [8]; it must have input's shape to receive the sum": (x, w),
        "skip overlaps itself": (x, w.expand_as(x)),
    }.items():
        with refused("skip_rms_norm_", message):
            fused_norm.skip_rms_norm_(*arguments)
    with torch.inference_mode():
        frozen = s.clone()
    with refused("skip_rms_norm_", "skip is an inference tensor"):
        fused_norm.skip_rms_norm_(x, frozen)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        fused_norm.skip_rms_norm_(x, s.requires_grad_())
    assert_same_bits(x, before)


@pytest.mark.parametrize("shape", [(), (3,), (4, 8), (2, 4, 3, 8), -8], ids=str)
def test_normalized_shape(device, shape):
    with refused("layer_norm", "normalized_shape is"):
        fused_norm.layer_norm(torch.ones(4, 3, 8, device=device), shape)


@pytest.mark.parametrize("function", [fused_norm.layer_norm, fused_norm.rms_norm])
def test_errors_name_the_function_that_was_called(device, function):
    x = torch.ones(4, 8, device=device)
    for shape, message in [(None, "is None"), ("8", "is of type str"), ([None], "is of type list")]:
        with refused(function.__name__, f"normalized_shape {message}", TypeError):
            function(x, shape)
    with refused(function.__name__, "normalized_shape is None", TypeError):
        function(x, None, quantize=Quantize(torch.int8))
    with refused(function.__name__, "input is None", TypeError):
        function(None, 8)


def test_modules_name_themselves(device):
    x = torch.ones(4, 8, device=device)
    with refused("LinearSoftmax", "input has shape [4, 8]; its last dimension must be in_features"):
        fused_norm.LinearSoftmax(7, 3, device=device)(x)
    with refused("SkipRMSNorm", "input has shape [4, 8]; its last dimension must be hidden_size"):
        fused_norm.SkipRMSNorm(7, device=device)(x, x)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("input", [1.0], "input is of type list; it must be a Tensor"),
        ("input", None, "input is None"),
        ("skip", None, "skip is None"),
        ("weight", 2.0, "weight is of type float"),
        ("eps", "small", "eps is of type str; it must be a number"),
        ("eps", None, "eps is None"),
        ("skip_scale", torch.tensor(2.0), "skip_scale is of type Tensor"),
        ("strict", "no", "strict is of type str; it must be a bool"),
        ("out_dtype", "half", "out_dtype is of type str"),
    ],
)
def test_python_types(device, name, value, message):
    with refused("skip_layer_norm", message, error=TypeError):
        fused_norm.skip_layer_norm(**operands((2, 8), torch.float32, device) | {name: value})


@pytest.mark.parametrize("name", ["skip", "weight", "bias"])
def test_devices(device, name):
    tensors = operands((2, 8), torch.float32, device)
    other = "cpu" if device == "cuda" else "meta"
    with refused("skip_layer_norm", f"{name} is on {other}; it must be on {device}"):
        fused_norm.skip_layer_norm(**tensors | {name: tensors[name].to(other)})


def test_sparse(device):
    x = torch.eye(4, device=device)
    with refused("skip_layer_norm", "skip has layout Sparse"):
        fused_norm.skip_layer_norm(x, x.to_sparse())


def test_freed_storage(device):
    x, s, w, _ = operands((2, 8), torch.float32, device).values()
    w.untyped_storage().resize_(0)
    with refused("skip_layer_norm", "weight has a storage of 0 bytes"):
        fused_norm.skip_layer_norm(x, s, w)


def test_overflowing_count(device):
    x = torch.ones(1, device=device).expand(2**31, 2**31)
    with refused("skip_layer_norm", "a result of shape [2147483648, 2147483648] overflows"):
        fused_norm.skip_layer_norm(x, x)


@settings(max_examples=400)
@given(st.data())
def test_overlap_is_judged_byte_by_byte(data):
    shape = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    buffer = torch.zeros(2048, dtype=torch.uint8)

    def draw_view():
        dtype = data.draw(st.sampled_from([torch.float16, torch.float32]))
        strides = [data.draw(st.integers(0, 24)) for _ in shape]
        layout = (shape, strides, data.draw(st.integers(0, 12)))
        starts = torch.arange(0, 2048, dtype.itemsize).as_strided(*layout).flatten().tolist()
        addresses = [start + byte for start in starts for byte in range(dtype.itemsize)]
        return buffer.view(dtype).as_strided(*layout), addresses

    (x, read), (out, written) = draw_view(), draw_view()
    same = read == written
    if len(set(written)) == len(written) and (same or not set(read) & set(written)):
        assert fused_norm.rms_norm(x, shape[-1], out=out) is out
    else:
        with pytest.raises(RuntimeError, match="overlaps"):
            fused_norm.rms_norm(x, shape[-1], out=out)
