"""Writes the files in 0.1.0/. It was run with that release, PyTorch 2.11 and Python 3.12.

The files are never written again: a later format gets a folder of its own.
Usage: python tests/stored/write.py FOLDER
"""

import sys
from pathlib import Path

import torch
from torch import nn

import fused_norm

H = 8


def models():
    """Each with its arguments. All classes are PyTorch's or fused_norm's."""
    x, skip = torch.randn(2, 3, 2, H)
    int8 = fused_norm.Quantize(torch.int8, torch.tensor([0.05]))
    modules = {
        "fused layer norm": (fused_norm.fuse(nn.LayerNorm(H)), (x,)),
        "fused rms norm": (fused_norm.fuse(nn.RMSNorm(H, 0.5)), (x,)),
        "fused block": (fused_norm.fuse(nn.TransformerDecoderLayer(H, 2, 4)), (x, skip)),
        "LayerNorm": (fused_norm.LayerNorm(H, weight_offset=1.0), (x,)),
        "RMSNorm": (fused_norm.RMSNorm(H, quantize=int8), (x,)),
        "SkipLayerNorm": (fused_norm.SkipLayerNorm(H, input_bias=True, return_sum=True), (x, skip)),
        "SkipRMSNorm": (fused_norm.SkipRMSNorm(H, bias=True, skip_scale=0.5), (x, skip)),
        "LinearSoftmax": (fused_norm.LinearSoftmax(H, 5, log=True), (x,)),
    }
    for module, _ in modules.values():
        for parameter in module.eval().parameters():
            nn.init.normal_(parameter, std=0.5)
    return modules


class Operators(nn.Module):
    def forward(self, x, skip, target):
        groups = fused_norm.Quantize(torch.int8, group_size=4)
        return (
            *fused_norm.skip_layer_norm(x, skip, x[0], x[1], return_sum=True, return_stats=True),
            *fused_norm.skip_rms_norm_(x * 2, skip * 2, x[0], skip_scale=0.5),
            fused_norm.layer_norm(x, H, out=torch.empty_like(x)),
            *fused_norm.rms_norm(x, H, quantize=groups),
            fused_norm.softmax(x, scale=0.5, mask=skip > -1),
            fused_norm.gemm_softmax(x, skip.T, is_causal=True),
            fused_norm.linear_log_prob(x, skip, target),
        )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    made = models()
    programs = {
        "block": made["fused block"],
        "operators": (Operators(), (*torch.randn(2, 4, H).unbind(), torch.tensor([0, 3, -100, 1]))),
    }
    calls = {name: (args, module(*args)) for name, (module, args) in (made | programs).items()}
    torch.save(calls, folder / "calls.pt")
    torch.save({name: module for name, (module, _) in made.items()}, folder / "pickles.pt")
    torch.save({name: m.state_dict() for name, (m, _) in made.items()}, folder / "state_dicts.pt")
    for name, (module, args) in programs.items():
        program = torch.export.export(module, tuple(tensor.clone() for tensor in args))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # which names files of the machine that wrote it
        torch.export.save(program, folder / f"{name}.pt2")
