"""Fused models outside Python's eager mode: ONNX Runtime and AOTInductor."""

import zipfile

import onnxruntime
import pytest
import torch
from support import randomised
from test_fuse import Block, H
from test_fuse_graph import Function
from test_fuse_models import random_model

import fused_norm
from fused_norm import Quantize


def run_in_onnx_runtime(module, arguments):
    program = torch.onnx.export(module.eval(), arguments, dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    feed = {i.name: a.numpy() for i, a in zip(session.get_inputs(), arguments, strict=True)}
    return [torch.from_numpy(output) for output in session.run(None, feed)]


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


@pytest.mark.parametrize("route", ["fuse", "fuse_graph"])
def test_onnx_export_of_a_fused_model(route):
    model, inputs = random_model("qwen3", "cpu")
    model, arguments = Logits(model), (inputs["input_ids"],)
    expected = model(*arguments)
    if route == "fuse":
        model = fused_norm.fuse(model)
    else:
        model = Function(
            fused_norm.fuse_graph(torch.export.export(model, arguments).module()).forward
        )
    torch.testing.assert_close(run_in_onnx_runtime(model, arguments), [expected])


def every_operator(x, s, w, target):
    mask = s > 1
    options = {"input_bias": w, "input_scale": s, "gate": x, "skip_scale": 0.5}
    options |= {"weight_offset": 1.0, "return_stats": True}
    _, scale = fused_norm.rms_norm(x, 8, quantize=Quantize(torch.int8, group_size=4))
    return [
        *fused_norm.skip_layer_norm(x, s, w, w, return_sum=True, **options),
        *fused_norm.skip_rms_norm_(x * 2, s * 2, w, strict=True, gate_first=True, **options),
        fused_norm.layer_norm(x, (5, 8), out=torch.empty_like(x)),
        fused_norm.rms_norm(x, 8, quantize=Quantize(torch.int8, scale[..., :1]))[0],
        scale,
        fused_norm.softmax(x, scale=0.5, bias=w, mask=mask, is_causal=True),
        fused_norm.log_softmax(x, 1),
        *fused_norm.gemm_softmax(x, s.mT, is_causal=True, return_stats=True),
        *fused_norm.linear_log_prob(x, s[0], target, w[:5], scale=0.7, return_entropy=True),
    ]


def test_onnx_export_of_every_operator():
    target = torch.randint(5, (3, 5)).index_fill_(1, torch.tensor(2), -100)
    arguments = (torch.randn(3, 5, 8), torch.randn(3, 5, 8), torch.randn(8), target)
    actual = run_in_onnx_runtime(Function(every_operator), arguments)
    torch.testing.assert_close(actual, every_operator(*arguments))


def test_aotinductor_package(device, tmp_path):
    model = fused_norm.fuse(randomised(Block()).to(device).requires_grad_(False))
    x = torch.randn(6, H, device=device)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    with zipfile.ZipFile(path) as package:
        listings = [package.read(name) for name in package.namelist() if name.endswith(".json")]
    assert sum(listing.count(b"fused_norm::norm") for listing in listings) == 2
    actual = torch._inductor.aoti_load_package(path)(x[:4])
    torch.testing.assert_close(actual, model(x[:4]), rtol=1e-5, atol=1e-4)
