"""A program that release 0.1.0 exported under PyTorch 2.11 still runs."""

from pathlib import Path

import torch
from support import assert_all_same_bits

import fused_norm


class Program(torch.nn.Module):
    """What stored/operators.pt2 holds. There, `reshape` was traced as a view of the scales."""

    def forward(self, x, skip):
        quantize = fused_norm.Quantize(torch.int8, group_size=4)
        codes, scale = fused_norm.skip_rms_norm(x, skip, quantize=quantize)
        out = torch.empty_like(codes)
        _, other = fused_norm.layer_norm(x, 8, quantize=quantize, out=out)
        y, total = fused_norm.skip_layer_norm_(x * 2, skip * 2)
        products = fused_norm.gemm_softmax(x, skip.T, scale=0.5)
        return codes, scale.reshape(-1), out, other.reshape(-1), y, total, products


def test_an_exported_program_runs(device):
    program = torch.export.load(Path(__file__).parent / "stored" / "operators.pt2")
    arguments = torch.randn(3, 8, device=device), torch.randn(3, 8, device=device)
    actual = program.module()(*arguments)
    assert_all_same_bits(actual, Program()(*arguments))
