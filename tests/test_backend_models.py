"""Whole models through the backend."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from graph_support import operators, ours, small_model, without_codegen
from torch import nn
from torch.testing import assert_close

from fused_norm import Report

# With one layer: the norms, the adds that feed one, and whether CUDA leaves some to Inductor.
FAMILIES = {
    "llama": (3, 2, False),
    "gpt2": (3, 3, False),
    "bert": (3, 3, False),
    "qwen3": (5, 2, True),
    "gemma2": (5, 2, True),
}

pytestmark = pytest.mark.usefixtures("no_grad")


def run(candidate, *arguments, **keywords):
    """Its first output, and the fused operators that ran."""
    candidate(*arguments, **keywords)
    with operators() as events:
        output = candidate(*arguments, **keywords)[0]
    return output, ours(events)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_norm_is_fused_with_its_add(device, family):
    norms, adds, merged = FAMILIES[family]
    model, ids = small_model(family, device, layers=1), torch.randint(3, 99, (2, 17), device=device)
    output, calls = run(without_codegen(model, report := Report(), fullgraph=True), ids)
    assert_close(output, model(ids)[0], rtol=1e-4, atol=1e-4)
    assert len(calls) == len(report.fused)
    found = [what for _, what in report.fused if "norm" in what]
    if merged and device == "cuda":
        assert len(found) + len(report.left) >= norms and "Inductor can merge" in str(report)
    elif device == "cuda":  # which leaves the norm of the embeddings to Inductor
        assert (len(found), sum("add" in what for what in found)) == (norms - 1, norms - 1)
        assert "what comes before" in str(report)
    else:
        assert (len(found), sum("add" in what for what in found)) == (norms, adds)


def test_half_precision_is_as_close_to_float32_as_stock(device):
    model = small_model("llama", device, layers=1, attn_implementation="eager")
    ids = torch.randint(3, 99, (2, 17), device=device)
    exact = model(ids)[0]
    model.bfloat16()
    with operators() as events:
        output = without_codegen(model, report := Report())(ids)[0]
    assert (output - exact).norm() < 1.1 * (model(ids)[0] - exact).norm()
    assert [where for where, what in report.fused if "norm" in what][-1] == "norm"
    # transformers' mask is 0 or the lowest bfloat16, so its sum needs no rounding.
    assert not any("fused_norm_stock" in event.name for event in events)


def test_generate_takes_a_compile_config(device):
    torch.compiler.reset()
    model = small_model("llama", device, transformers.AutoModelForCausalLM, layers=1)
    ids = torch.randint(3, 99, (2, 5), device=device)
    greedy = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    expected = model.generate(ids, **greedy)
    config = transformers.CompileConfig(backend="fused_norm")
    config._compile_all_devices = True
    with operators() as events:
        tokens = model.generate(ids, **greedy, cache_implementation="static", compile_config=config)
    assert torch.equal(tokens, expected)
    assert "norm" in ours(events)


class DiTBlock(nn.Module):
    """adaLN-Zero, in the order of operations that diffusers has."""

    def __init__(self):
        super().__init__()
        self.modulation = nn.Linear(16, 6 * 16)
        self.attention, self.feed_forward = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, hidden, condition):
        shift, scale, gate, *others = self.modulation(F.silu(condition)).chunk(6, dim=1)
        normed = F.layer_norm(hidden, [16]) * (1 + scale[:, None]) + shift[:, None]
        branch = F.dropout(self.attention(normed), training=False) / 1.0
        hidden = gate.unsqueeze(1) * branch + hidden
        shift, scale, gate = others
        normed = F.layer_norm(hidden, [16]) * (1 + scale[:, None]) + shift[:, None]
        return gate.unsqueeze(1) * self.feed_forward(normed) + hidden


def test_the_gated_adds_of_dit_blocks_are_fused(device, dtype):
    blocks = nn.ModuleList([DiTBlock(), DiTBlock()]).to(device, dtype)

    def model(hidden, condition):
        for block in blocks:
            hidden = block(hidden, condition)
        return (hidden,)

    arguments = [torch.randn(shape, device=device, dtype=dtype) for shape in [(2, 5, 16), (2, 16)]]
    output, calls = run(without_codegen(model, report := Report()), *arguments)
    expected = model(*arguments)[0]
    assert (output - expected).norm() < 4 * torch.finfo(dtype).eps * expected.norm()
    norms = [what for _, what in report.fused if what != "linear"]  # which are decode kernels
    assert norms == ["layer_norm"] + ["scale + add + layer_norm"] * 3
    assert len(calls) == len(report.fused)
