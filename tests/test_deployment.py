"""The operators and fused models outside Python's eager mode: ONNX Runtime and AOTInductor."""

import copy
import zipfile

import onnx
import onnxruntime
import pytest
import torch
import transformers
from support import Function, LlamaNorm, randomised
from torch import nn

import fused_norm
from fused_norm import Quantize


def run_in_onnx_runtime(module, arguments, optimised=None, **options):
    """`optimised` is a file for the graph that the runtime makes of the model."""
    program = torch.onnx.export(module.eval(), arguments, dynamo=True, verbose=False, **options)
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 3
    settings.optimized_model_filepath = str(optimised or "")
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), settings)
    feed = {i.name: a.numpy() for i, a in zip(session.get_inputs(), arguments, strict=True)}
    return [torch.from_numpy(output) for output in session.run(None, feed)]


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False)[0]


def small_model(family):
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "head_dim": 16}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, **counts)
    model = transformers.AutoModel.from_config(config)
    for module in model.modules():
        if type(module).__name__.endswith("Norm"):
            randomised(module)
    return FirstOutput(model), (torch.randint(3, 99, (2, 9)),)


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        layer_norms = [nn.LayerNorm(8), nn.LayerNorm(8, bias=False), nn.LayerNorm((3, 8))]
        rms_norms = [nn.RMSNorm(8), nn.RMSNorm(8, elementwise_affine=False), LlamaNorm(8)]
        self.norms = nn.ModuleList(layer_norms + rms_norms)

    def forward(self, x):
        return [norm(x) for norm in self.norms]


def through_graph(model, arguments):
    return Function(fused_norm.fuse_graph(torch.export.export(model, arguments).module()).forward)


def assert_exports_as_stock(stock, fused, arguments, folder, **options):
    assert "fused_norm" in str(torch.export.export(fused, arguments).graph)
    outputs, nodes = [], []
    for model in (stock, fused):
        outputs.append(run_in_onnx_runtime(model, arguments, folder / "model.onnx", **options))
        nodes.append([node.op_type for node in onnx.load(folder / "model.onnx").graph.node])
    torch.testing.assert_close(outputs[1], outputs[0])
    assert len(nodes[1]) <= len(nodes[0]), nodes


@pytest.mark.parametrize(("family", "route"), [("bert", "fuse"), ("qwen3", "fuse_graph")])
def test_a_fused_model_exports_no_more_nodes(family, route, tmp_path):
    stock, arguments = small_model(family)
    fused = copy.deepcopy(stock.eval().requires_grad_(False))
    fused = fused_norm.fuse(fused) if route == "fuse" else through_graph(fused, arguments)
    assert_exports_as_stock(stock, fused, arguments, tmp_path)


@pytest.mark.parametrize(("dtype", "opset"), [(torch.half, 20), (torch.float, 23)], ids=str)
def test_each_norm_exports_no_more_nodes(dtype, opset, tmp_path):
    stock = randomised(Norms()).to(dtype).eval().requires_grad_(False)
    fused, arguments = fused_norm.fuse(copy.deepcopy(stock)), (torch.randn(2, 3, 8).to(dtype),)
    assert_exports_as_stock(stock, fused, arguments, tmp_path, opset_version=opset)


class NearlyNothing(nn.Module):
    """Numbers that the exporter's optimiser takes for 0 or 1."""

    def __init__(self):
        super().__init__()
        self.own = fused_norm.RMSNorm(8, 1e-8)
        self.stock = fused_norm.fuse(nn.RMSNorm(8, 1e-8).requires_grad_(False))

    def forward(self, x, large):
        almost_one = 1 + 2**-17
        return [
            self.own(x),
            self.stock(x),
            fused_norm.rms_norm(x, 8, eps=1e-60),
            *fused_norm.layer_norm(x, 8, eps=1e-12, return_stats=True),
            fused_norm.skip_rms_norm(-large, large, skip_scale=almost_one),
            fused_norm.rms_norm(large, 8, large * 0, weight_offset=1e-9) * 1e9,
            fused_norm.softmax(large, scale=almost_one, bias=-large),
        ]


@pytest.mark.parametrize("opset", [20, 23])
def test_onnx_export_keeps_small_numbers(opset):
    x = torch.tensor([[0.0, 0.0], [1e-5, -1e-5]]).repeat(1, 4)
    model, arguments = NearlyNothing(), (x, torch.arange(8.0)[None] * 2**17)
    actual = run_in_onnx_runtime(model, arguments, opset_version=opset)
    torch.testing.assert_close(actual, model(*arguments))
    for result in actual[:2]:
        assert result[:, :2].flatten().tolist() == pytest.approx([0, 0, 0.0995, -0.0995], abs=1e-4)


def every_operator(x, s, w, target):
    mask = s > 1
    options = {"input_bias": w, "input_scale": s, "gate": x, "skip_scale": 0.5}
    options |= {"weight_offset": 1.0, "return_stats": True}
    groups = Quantize(torch.int8, group_size=4)
    (codes, scale), total = fused_norm.skip_rms_norm_(x, s * 3, quantize=groups)
    return [
        *fused_norm.skip_layer_norm(x, s, w, w, return_sum=True, **options),
        *fused_norm.skip_rms_norm_(x * 2, s * 2, w, strict=True, gate_first=True, **options),
        fused_norm.layer_norm(x, (5, 8), out=torch.empty_like(x)),
        fused_norm.layer_norm(x, 8, s, w),
        fused_norm.rms_norm(x, 8, w, bias=w, round_before_weight=True),
        fused_norm.rms_norm(x, 8, quantize=Quantize(torch.int8, scale[..., :1]))[0],
        *(codes, total, scale.view(15, 2).T.view(-1)),
        fused_norm.softmax(x, scale=0.5, bias=w, mask=mask, is_causal=True),
        fused_norm.log_softmax(x, 1),
        *fused_norm.gemm_softmax(x, s.mT, is_causal=True, return_stats=True),
        *fused_norm.linear_log_prob(x, s[0], target, w[:5], scale=0.7, return_entropy=True),
        fused_norm.rms_norm(x, 8, w, rotary=fused_norm.Rotary(s[..., :3], x[..., :3], True)),
        fused_norm.linear(x, s[0, :4], rotary=fused_norm.Rotary(w[:1], w[1:2]), head_size=2),
        fused_norm.softmax(x, softcap=0.7, bias=w),
        fused_norm.gemm_softmax(x, s.mT, softcap=2.0),
        fused_norm.linear_log_prob(x, s[0], target, softcap=2.0, temperature=w[:5].exp()),
        *fused_norm.linear_top_k(x, s[0], 2, w[:5], temperature=0.5),
        *fused_norm.linear_sample(x, s[0], temperature=0),
        *fused_norm.linear_sample(x, s[0], top_k=1),
    ]


def test_onnx_export_of_every_operator():
    target = torch.randint(5, (3, 5)).index_fill_(1, torch.tensor(2), -100)
    arguments = (torch.randn(3, 5, 8), torch.randn(3, 5, 8), torch.randn(8), target)
    actual = run_in_onnx_runtime(Function(every_operator), arguments)
    torch.testing.assert_close(actual, every_operator(*arguments))


def test_aotinductor_package(device, tmp_path):
    layers = nn.LayerNorm(32), nn.Linear(32, 32), LlamaNorm(32)
    model = fused_norm.fuse(randomised(nn.Sequential(*layers)).to(device).requires_grad_(False))
    x = torch.randn(6, 32, device=device)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    with zipfile.ZipFile(path) as package:
        listings = [package.read(name) for name in package.namelist() if name.endswith(".json")]
    assert sum(listing.count(b"fused_norm::norm") for listing in listings) == 2
    actual = torch._inductor.aoti_load_package(path)(x[:4])
    torch.testing.assert_close(actual, model(x[:4]), rtol=1e-5, atol=1e-4)
