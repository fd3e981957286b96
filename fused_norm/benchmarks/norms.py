"""The norms' cases, with their options."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_norm
from fused_norm import Quantize, Rotary, reference
from fused_norm.benchmarks import norm_peers
from fused_norm.benchmarks.jobs import Case, Contender, Inputs, Job, SomeRows
from fused_norm.benchmarks.norm_peers import EPS, STATIC_SCALE

MODULES = {
    "skip_layer_norm": fused_norm.SkipLayerNorm,
    "skip_rms_norm": fused_norm.SkipRMSNorm,
    "layer_norm": fused_norm.LayerNorm,
    "rms_norm": fused_norm.RMSNorm,
}
OPERATORS = tuple(MODULES)
OPTIONS = (
    "sum",  # return_sum
    "input_bias",
    "float32_weight",
    "float32_skip",
    "llama",  # round_before_weight
    "gemma",  # weight_offset=1
    "heads",  # a weight for each of 8 heads, which are a slice of a packed projection
    "adaln",  # weight, bias and input_scale for each of 4 images
    "gate",
    "gate_first",
    "fp8",
    "int8",
    "static",  # a given scale
    "groups",  # a scale for each 128 columns
    "rotary",  # of the whole row, by halves
)


def eager_norm(
    input: Tensor,
    weight: Tensor,
    skip: Tensor | None = None,
    bias: Tensor | None = None,
    input_bias: Tensor | None = None,
    input_scale: Tensor | None = None,
    gate: Tensor | None = None,
    gate_first: bool = False,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    return_sum: bool = False,
    quantize: Quantize | None = None,
    rotary: Rotary | None = None,
) -> Any:
    """LayerNorm if there is a bias."""
    total = input if input_bias is None else input + input_bias
    total = total if input_scale is None else total * input_scale
    x = total = total if skip is None else total + skip
    if gate is not None and gate_first:
        x = x * F.silu(gate)
    weight = weight + weight_offset if weight_offset else weight
    width = x.shape[-1:]
    if weight.dim() == 1 and weight.dtype == x.dtype and not round_before_weight:
        y = (
            F.rms_norm(x, width, weight, EPS)
            if bias is None
            else F.layer_norm(x, width, weight, bias, EPS)
        )
    elif bias is None:
        y = (F.rms_norm(x, width, eps=EPS) * weight).to(input.dtype)
    else:
        y = torch.addcmul(bias, F.layer_norm(x, width, eps=EPS), weight).to(input.dtype)
    if gate is not None and not gate_first:
        y = y * F.silu(gate)
    if rotary is not None:
        (a, b), (cos, sin, _) = y.chunk(2, -1), rotary
        y = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
    result = y if quantize is None else eager_quantize(y, quantize)
    return (result, total) if return_sum else result


def eager_quantize(y: Tensor, quantize: Quantize) -> tuple[Tensor, Tensor]:
    low, high = reference.code_range(quantize.dtype)
    groups = y.unflatten(-1, (-1, quantize.group_size or y.shape[-1]))
    scale = quantize.scale
    if scale is None:
        scale = groups.abs().amax(-1).float() / high
    quotients = groups / scale[..., None]
    quotients = quotients if quantize.dtype.is_floating_point else quotients.round()
    return quotients.clamp(low, high).to(quantize.dtype).flatten(-2), scale


def make_inputs(job: Job, device: torch.device) -> Inputs:
    rows, width = job.shape
    new = partial(torch.randn, dtype=job.dtype, device=device)
    shape: tuple[int, ...] = job.shape
    affine: tuple[int, ...] = (width,)
    if job.has("adaln"):
        shape = (min(rows, 4), max(rows // 4, 1), width)
        affine = (shape[0], 1, width)
    elif job.has("heads"):
        shape, affine = (max(rows // 8, 1), 8, width), (8, width)
    inputs = {"input": job.activations(shape, device)}
    if job.has("heads") and not job.has("adaln"):
        inputs["input"] = job.activations((shape[0], 12, width), device)[:, :8]
    if job.operator.startswith("skip"):
        dtype = torch.float32 if job.has("float32_skip") else None
        inputs["skip"] = job.activations(shape, device, dtype)
    dtype = torch.float32 if job.has("float32_weight") else job.dtype
    weight, bias, scale = new(*affine[:-1], 3 * width, dtype=dtype).chunk(3, -1)
    inputs["weight"] = weight if job.has("adaln") else weight.clone()
    if "layer" in job.operator:
        inputs["bias"] = bias if job.has("adaln") else bias.clone()
    if job.has("adaln") and "skip" in inputs:
        inputs["input_scale"] = scale
    if job.has("input_bias"):
        inputs["input_bias"] = new(width)
    if job.has("gate", "gate_first"):
        inputs["gate"] = job.activations(shape, device)
    return inputs


def options_of(job: Job, device: torch.device) -> dict[str, Any]:
    options: dict[str, Any] = {
        "return_sum": job.has("sum"),
        "round_before_weight": job.has("llama"),
        "weight_offset": float(job.has("gemma", "adaln")),
        "gate_first": job.has("gate_first"),
    }
    if job.has("fp8", "int8"):
        options["quantize"] = Quantize(
            torch.int8 if job.has("int8") else torch.float8_e4m3fn,
            torch.full((1,), STATIC_SCALE, device=device) if job.has("static") else None,
            128 if job.has("groups") else None,
        )
    if job.has("rotary"):
        rows = make_inputs(job, torch.device("meta"))["input"].shape[:-1]
        angles = torch.randn(rows[0], *[1] * (len(rows) - 1), job.shape[1] // 2, device=device)
        options["rotary"] = Rotary(angles.cos().to(job.dtype), angles.sin().to(job.dtype))
    return {name: value for name, value in options.items() if value}


def ours(job: Job, options: dict[str, Any]) -> Contender:
    width = job.shape[1]
    if job.interface == "module":
        if job.has("input_bias", "rotary") or (
            job.has("sum") and not job.operator.startswith("skip")
        ):
            raise ValueError(f"{job.label}: the module's call has no such option")
        module = MODULES[job.operator](width, EPS, elementwise_affine=False, **options)
        return lambda input, **others: module(input, **others)
    if not job.operator.startswith("skip"):
        options = options | {"normalized_shape": width}
    return partial(getattr(fused_norm, job.operator), eps=EPS, **options)


def error(options: dict[str, Any], mode: str, output: Any, inputs: Inputs) -> float:
    options = dict(options)
    result = output[0] if options.pop("return_sum", False) else output
    quantize = options.pop("quantize", None)
    some = SomeRows(inputs["input"])
    options |= {name: some(tensor) for name, tensor in inputs.items()}
    if rotary := options.get("rotary"):
        options["rotary"] = Rotary(some(rotary.cos), some(rotary.sin))
    expected = reference.norm(
        quantized_dtype=quantize and quantize.dtype,
        eps=EPS,
        centered="bias" in inputs,
        strict=mode == "strict",
        **options,
    ).result
    if quantize is None:
        return expected.error(some(result))
    codes, scale = map(some, result)
    if reference.wrong_codes(expected, codes, scale):
        return torch.inf
    computed = reference.scales(expected, quantize.dtype, quantize.group_size)
    return computed.error(scale) if quantize.scale is None else 0.0


def moved_bytes(job: Job) -> int:
    """Each operand and output once, but for the weights."""
    meta = torch.device("meta")
    inputs, options = make_inputs(job, meta), options_of(job, meta)
    outputs = torch.utils._pytree.tree_leaves(ours(job, options)(**inputs))
    streamed = [inputs[name] for name in ("input", "skip", "gate") if name in inputs]
    return sum(tensor.nbytes for tensor in streamed + outputs)


def case(job: Job, device: torch.device) -> Case:
    job.require(2, OPTIONS)
    if job.has("rotary") and job.shape[1] % 2:
        raise ValueError(f"{job.label}: rotary needs an even width here")
    options = options_of(job, device)
    modes = {"default": ours(job, options)}
    if job.operator.startswith("skip"):
        modes["strict"] = ours(job, options | {"strict": True})
    return Case(
        partial(make_inputs, job, device),
        moved_bytes(job),
        modes,
        partial(eager_norm, **options),
        partial(error, options),
        norm_peers.peers(job, device),
    )
