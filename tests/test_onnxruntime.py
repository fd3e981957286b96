"""Parity with ONNX Runtime's own operators, which run on its CPU provider."""

import pytest
import torch
from support import operands

import fused_norm

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

TYPES = {torch.float32: onnx.TensorProto.FLOAT, torch.float16: onnx.TensorProto.FLOAT16}
EPS = 1e-6


def run_node(operator, domain, inputs, outputs):
    """`outputs` gives each output's dtype, or None to leave it out."""
    helper = onnx.helper
    feeds = {f"in{i}": tensor for i, tensor in enumerate(inputs)}
    names = ["" if dtype is None else f"out{i}" for i, dtype in enumerate(outputs)]
    graph = helper.make_graph(
        [helper.make_node(operator, list(feeds), names, domain=domain, epsilon=EPS)],
        operator,
        [helper.make_tensor_value_info(n, TYPES[t.dtype], t.shape) for n, t in feeds.items()],
        [
            helper.make_tensor_value_info(n, TYPES[d], None)
            for n, d in zip(names, outputs, strict=True)
            if n
        ],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    results = session.run(None, {name: tensor.cpu().numpy() for name, tensor in feeds.items()})
    return tuple(torch.from_numpy(result).to(inputs[0].device) for result in results)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("shape", [(7, 768), (2, 5, 111)], ids=str)
def test_skip_norms(device, dtype, shape):
    x, s, w, b = operands(shape, dtype, device).values()
    input_bias = torch.randn_like(b)
    options = {"eps": EPS, "input_bias": input_bias, "strict": True, "return_sum": True}
    outputs = [dtype, None, None, dtype]
    torch.testing.assert_close(
        fused_norm.skip_layer_norm(x, s, w, b, **options),
        run_node("SkipLayerNormalization", "com.microsoft", [x, s, w, b, input_bias], outputs),
    )
    torch.testing.assert_close(
        fused_norm.skip_rms_norm(x, s, w, **options),
        run_node(
            "SkipSimplifiedLayerNormalization", "com.microsoft", [x, s, w, input_bias], outputs
        ),
    )


@pytest.mark.parametrize("skip_shape", [(1, 5, 64), (5, 64)], ids=str)
def test_broadcast_skip(device, skip_shape):
    x, s, w, b = operands((3, 5, 64), torch.float32, device).values()
    s = s[0].view(skip_shape)
    (expected,) = run_node("SkipLayerNormalization", "com.microsoft", [x, s, w, b], [x.dtype])
    torch.testing.assert_close(fused_norm.skip_layer_norm(x, s, w, b, EPS), expected)


@pytest.mark.parametrize("v", TYPES, ids=str)
@pytest.mark.parametrize("t", TYPES, ids=str)
def test_simplified_layer_normalization_type_pairs(device, t, v):
    # Values that float16 holds exactly: the CPU provider casts a mixed pair to one type.
    x, _, w, _ = operands((6, 320), torch.float16, device).values()
    x, w = x.to(t), w.to(v)
    (expected,) = run_node("SimplifiedLayerNormalization", "", [x, w], [v])
    torch.testing.assert_close(fused_norm.rms_norm(x, 320, w, EPS, out_dtype=v), expected)
