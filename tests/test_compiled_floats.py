"""A float that changes between compiled calls is never served from a cache with its old value."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fused_norm

ops = torch.ops.fused_norm


def target(x):
    return torch.arange(2, device=x.device)


# Each float also enters a stock operator, which makes it an input of the graph.
CALLS = {
    "softmax": lambda x, s: fused_norm.softmax(x * s, scale=1 / s),
    "gemm_softmax": lambda x, s: fused_norm.gemm_softmax(x * s, x, scale=s),
    "linear_log_prob": lambda x, s: fused_norm.linear_log_prob(x * s, x, target(x), scale=1 / s),
    "skip_scale": lambda x, s: fused_norm.skip_rms_norm(x * s, x, skip_scale=-s / 2),
    "eps": lambda x, s: fused_norm.skip_layer_norm_(x * s, x.clone(), eps=s * s),
    "weight_offset": lambda x, s: fused_norm.rms_norm(x * s, 2, x, weight_offset=s, out=x.clone()),
    "ops.softmax": lambda x, s: ops.softmax(x * s, -1, 1 / s),
    "ops.gemm_softmax": lambda x, s: ops.gemm_softmax(x * s, x, s),
    "ops.linear_log_prob": lambda x, s: ops.linear_log_prob(x * s, x, target(x), None, s + 1),
    "ops.norm": lambda x, s: ops.norm(x * s, x, None, None, None, None, False, skip_scale=-s),
    "ops.norm_": lambda x, s: ops.norm_(x * s, x.clone(), None, None, s * s, None, True),
    "ops.norm_out": lambda x, s: ops.norm_out(x * s, x, x, x, None, s, None, True),
    "ops.norm_skip_": lambda x, s: ops.norm_skip_(x * s, x, x * 2, x, None, s, None, True),
}


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def assert_a_graph_for_each_value(function, call):
    """The caches know a graph by its code, so no two values may share that."""
    graphs = []

    def backend(graph, _):
        modules = [m for m in graph.modules() if isinstance(m, torch.fx.GraphModule)]
        graphs.append("".join(module.code for module in modules))
        return graph.forward

    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    for value in (2.0, 4.0):
        torch.testing.assert_close(call(compiled, value), call(function, value))
    assert len(set(graphs)) == 2


@pytest.mark.parametrize("name", CALLS)
def test_every_float_argument(device, name):
    x = torch.randn(2, 2, device=device)
    assert_a_graph_for_each_value(CALLS[name], lambda function, value: function(x, value))


def test_a_modules_attribute_inside_a_checkpoint(device):
    norm = fused_norm.RMSNorm(2, device=device).requires_grad_(False)
    x = torch.randn(2, 2, device=device)

    def block(x):
        return checkpoint(lambda x: norm(x * norm.eps), x, use_reentrant=False)

    def call(function, value):
        norm.eps = value
        return function(x)

    assert_a_graph_for_each_value(block, call)


@pytest.mark.parametrize("name", ["softmax", "ops.softmax"])
def test_inductor_with_default_settings(device, name):
    compiled, x = torch.compile(CALLS[name]), torch.tensor([0.0, 1.0], device=device)
    for s in (1.0, 2.0, 4.0, 8.0):
        result = compiled(x, s)
        result = result[0] if isinstance(result, list) else result
        assert result[1].item() == pytest.approx(0.731059, abs=1e-6)
