"""The softmax operators under opcheck, torch.compile, torch.export, CUDA graphs and autograd."""

import io

import pytest
import torch
from support import assert_all_same_bits

import fused_norm

ops = torch.ops.fused_norm


class Heads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.router = fused_norm.LinearSoftmax(16, 300, dtype=torch.bfloat16)

    def forward(self, x, target):
        mask = (target > 30)[:, None]
        return (
            *fused_norm.gemm_softmax(x, x.mT, scale=0.25, mask=mask, return_stats=True),
            routed := self.router(x),
            fused_norm.log_softmax(routed, 1, is_causal=True, dtype=torch.float32),
            fused_norm.softmax(x, bias=x[0]),
            *fused_norm.linear_log_prob(x, self.router.weight, target, return_entropy=True),
        )


def inputs(batch, tokens, device):
    x = torch.randn(batch, tokens, 16, device=device).bfloat16()
    return x, torch.randint(300, (batch, tokens), device=device)


def assert_runs_like(module, heads, arguments):
    assert_all_same_bits(module(*arguments), heads(*arguments))


def test_opcheck(device):
    x, target = inputs(2, 5, device)
    for op, arguments in [
        (ops.softmax, (x.mT, 1, 0.5, None, x.mT > 0, True, True, torch.float32)),
        (ops.gemm_softmax, (x, x[:1].mT, 0.5, x[0, 0, :5], None, True, False, None, True)),
        (ops.linear_log_prob, (x, x[0], target % 5, None, 1.0, -100, True)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def test_compile_once_for_all_shapes(device):
    heads = Heads().to(device)
    compiled = torch.compile(heads, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(3, 5), (4, 7)]:
            assert_runs_like(compiled, heads, inputs(*shape, device))


def test_export(device):
    heads = Heads().to(device)
    dims = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens")}
    file = io.BytesIO()
    torch.export.save(
        torch.export.export(heads, inputs(3, 5, device), dynamic_shapes=(dims, dims)), file
    )
    file.seek(0)
    assert_runs_like(torch.export.load(file).module(), heads, inputs(2, 9, device))


@pytest.mark.parametrize("tokens", [9, 700])
def test_graph_replay(cuda, tokens):
    heads = Heads().to(cuda).requires_grad_(False)
    x, target = inputs(2, tokens, cuda)
    heads(x, target)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = heads(x, target)
    x.normal_()
    graph.replay()
    assert_runs_like(lambda *_: outputs, heads, (x, target))


def test_backward_raises(device):
    x, target = inputs(2, 5, device)
    for output in Heads().to(device)(x.requires_grad_(), target):
        with pytest.raises(RuntimeError, match="fused_norm is for inference"):
            output.sum().backward(retain_graph=True)
