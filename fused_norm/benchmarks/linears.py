"""Norm + linear and linear + add beside cuBLAS alone, the unfused code, torch.compile and QuACK."""

import argparse
from collections.abc import Callable
from functools import partial
from random import Random
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_norm
from fused_norm import reference
from fused_norm.benchmarks import harness
from fused_norm.benchmarks.jobs import MISSING_PEERS, optional, parse_shape
from fused_norm.timing import replay_time, wall_time

EPS = 1e-6
# Rows, hidden, intermediate.
SHAPES = [(16384, 1024, 3072), (8192, 2048, 8192), (8192, 4096, 14336), (4096, 8192, 28672)]
Contenders = dict[str, Callable[[], Any]]


def stock_block(
    x: Tensor, skip: Tensor, out: Tensor, norm: Tensor, gate: Tensor, up: Tensor
) -> Any:
    total = F.linear(x, out) + skip
    normalized = F.rms_norm(total, norm.shape, norm, EPS)
    return total, F.silu(F.linear(normalized, gate)) * F.linear(normalized, up)


def fused_block(
    x: Tensor, skip: Tensor, out: Tensor, norm: Tensor, gate: Tensor, up: Tensor
) -> Any:
    normalized, total = fused_norm.linear_skip(
        x, out, skip, norm="rms", norm_weight=norm, eps=EPS, return_sum=True
    )
    return total, fused_norm.linear(normalized, (gate, up), activation="silu", gated=True)


def quack_block(inputs: tuple[Tensor, ...]) -> Contenders:
    """Where it is installed and runs. It takes the gate's and the other rows in turn."""
    x, skip, out, norm, gate, up = inputs
    if not x.is_cuda or not (quack := optional("quack.gemm_interface")):
        return {}
    both = torch.stack([gate, up], 1).flatten(0, 1)

    def block() -> Any:
        total = torch.empty_like(skip)
        weighted, rstd = quack.gemm_rms(x, out.T, skip, norm, premult_out=total, eps=EPS)
        return total, quack.gemm_norm_act(weighted, both.T, rstd, activation="swiglu")[1]

    try:
        block()
    except Exception as error:  # it has no error type of its own
        MISSING_PEERS["quack"] = str(error)
        return {}
    return {"QuACK": block}


def make_block(rows: int, hidden: int, inner: int, device: torch.device) -> tuple[Tensor, ...]:
    new = partial(torch.randn, dtype=torch.bfloat16, device=device)
    out, gate, up = (new(size, hidden) / hidden**0.5 for size in (hidden, inner, inner))
    return new(rows, hidden), new(rows, hidden), out, new(hidden), gate, up


def block_contenders(inputs: tuple[Tensor, ...], compiles: bool) -> Contenders:
    """Linear + add + RMSNorm + SwiGLU linear. The first contender is its two GEMMs alone."""
    x, _, out, norm, gate, up = inputs
    total, result = (tensor[-64:] for tensor in fused_block(*inputs))
    options: dict[str, Any] = {"norm": "rms", "norm_weight": norm, "eps": EPS, "activation": "silu"}
    (expected,) = reference.norm_linear(total, [gate, up], gated=True, **options)
    if not expected.error(result) <= 1:
        raise AssertionError(f"the error is {expected.error(result)} times the allowed")
    both = torch.cat([gate, up])
    contenders: Contenders = {
        "cuBLAS": lambda: F.linear(F.linear(x, out), both),
        "ours": partial(fused_block, *inputs),
        "eager": partial(stock_block, *inputs),
    }
    if compiles:
        contenders["compile"] = partial(harness.compiled(stock_block), *inputs)
    return contenders | quack_block(inputs)


def median_times(contenders: Contenders, device: torch.device, turns: int = 9) -> dict[str, float]:
    """In a new order at each turn: a card's clock follows the power that it has just drawn."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(turns):
        for name in Random(turn).sample([*contenders], len(contenders)):
            call = contenders[name]
            on_gpu = device.type == "cuda"
            times[name].append(
                replay_time([call], 4, 5) if on_gpu else wall_time(call, device, 0.02)
            )
    return {name: median(values) for name, values in times.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m fused_norm.benchmarks.linears", description=__doc__
    )
    parser.add_argument(
        "--shapes", type=parse_shape, nargs="+", metavar="ROWSxHIDDENxINTERMEDIATE", default=SHAPES
    )
    parser.add_argument("--device", type=torch.device, default=harness.default_device())
    parser.add_argument("--compile-peer", action=argparse.BooleanOptionalAction, default=True)
    given = parser.parse_args()
    print(f"{harness.describe(given.device)}, bfloat16, microseconds")
    for rows, hidden, inner in given.shapes:
        inputs = make_block(rows, hidden, inner, given.device)
        times = median_times(block_contenders(inputs, given.compile_peer), given.device)
        print(f"{rows}x{hidden}x{inner}:", *(f" {name} {time:.1f}" for name, time in times.items()))
    for peer, reason in MISSING_PEERS.items():
        print(f"{peer} was not run: {reason}")


if __name__ == "__main__":
    main()
