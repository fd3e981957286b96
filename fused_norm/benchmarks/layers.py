"""The cases of rms_norm_linear, layer_norm_linear and linear_skip."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_norm
from fused_norm import reference
from fused_norm.benchmarks.jobs import Case, Inputs, Job
from fused_norm.benchmarks.norm_peers import EPS

OPTIONS = {
    "rms_norm_linear": ("bias", "gelu", "swiglu"),
    "layer_norm_linear": ("bias", "gelu", "swiglu"),
    "linear_skip": ("bias",),
}
CHECKED = slice(-32, None)  # rows


def make_inputs(job: Job, device: torch.device) -> Inputs:
    rows, out, hidden = job.shape
    new = partial(torch.randn, dtype=job.dtype, device=device)
    layers = 2 if job.has("swiglu") else 1
    inputs = {"input": job.activations((rows, hidden), device)}
    inputs["weights"] = new(layers, out, hidden).mul_(hidden**-0.5)
    if job.has("bias"):
        inputs["biases"] = new(layers, out)
    if job.operator == "linear_skip":
        return inputs | {"skip": job.activations((rows, out), device)}
    return inputs | {"norm_weight": new(hidden)}


def skip_calls() -> tuple[Any, Any, Any]:
    """Ours, PyTorch's and the reference, each of which takes the inputs as keywords."""

    def call(
        function: Any, input: Tensor, weights: Tensor, skip: Tensor, biases: Any = (None,)
    ) -> Any:
        return function(input, weights[0], skip, biases[0])

    def eager(input: Tensor, weight: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(input, weight, bias) + skip

    return (
        partial(call, fused_norm.linear_skip),
        partial(call, eager),
        partial(call, reference.linear_skip),
    )


def norm_calls(job: Job) -> tuple[Any, Any, Any]:
    """As `skip_calls`."""
    gated, norm = job.has("swiglu"), job.operator.split("_")[0]
    activation = "silu" if gated else "gelu" if job.has("gelu") else None
    options: dict[str, Any] = {"eps": EPS, "activation": activation, "gated": gated}
    function = getattr(fused_norm, job.operator)

    def ours(input: Tensor, weights: Tensor, norm_weight: Tensor, biases: Any = None) -> Any:
        parameters = (norm_weight, None) if norm == "layer" else (norm_weight,)
        layers = [
            None if each is None else each.unbind() if gated else each[0]
            for each in (weights, biases)
        ]
        return function(input, *parameters, *layers, **options)

    def eager(
        input: Tensor, weights: Tensor, norm_weight: Tensor, biases: Any = (None, None)
    ) -> Tensor:
        stock_norm: Any = F.layer_norm if norm == "layer" else F.rms_norm
        x = stock_norm(input, norm_weight.shape, norm_weight, eps=EPS)
        y = F.linear(x, weights[0], biases[0])
        y = getattr(F, activation)(y) if activation else y
        return y * F.linear(x, weights[1], biases[1]) if gated else y

    def expected(input: Tensor, weights: Tensor, norm_weight: Tensor, biases: Any = ()) -> Any:
        given = options | {"norm": norm, "norm_weight": norm_weight}
        return reference.norm_linear(input, [*weights], [*biases], **given)[0]

    return ours, eager, expected


def case(job: Job, device: torch.device) -> Case:
    job.require(3, OPTIONS[job.operator])
    if job.interface == "module" or (job.has("gelu") and job.has("swiglu")):
        raise ValueError(f"{job.label}: these jobs call functions, with one activation")
    rows, out, hidden = job.shape
    ours, eager, expected = skip_calls() if job.operator == "linear_skip" else norm_calls(job)

    def error(_: str, output: Tensor, inputs: Inputs) -> float:
        some = {k: each[CHECKED] if k in ("input", "skip") else each for k, each in inputs.items()}
        return float(expected(**some).error(output[CHECKED]))

    return Case(
        partial(make_inputs, job, device),
        (rows * (hidden + out) + (2 if job.has("swiglu") else 1) * out * hidden)
        * job.dtype.itemsize,
        {"default": ours},
        eager,
        error,
        {},
        ceiling=lambda input, weights, **_: F.linear(input, weights.flatten(0, 1)),
    )
