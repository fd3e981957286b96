"""The cases of the softmaxes and gemm_softmax."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fused_norm
from fused_norm import reference
from fused_norm.benchmarks.jobs import Case, Contender, Inputs, Job, SomeRows, optional

SCALE = 0.125  # with any of the options
# The mask is a padding mask, one row of it for each of 4 sequences. The bias is as wide as a row.
OPTIONS = ("mask", "bias", "causal")
SOFTCAP = 30.0


def eager_softmax(
    input: Tensor,
    dim: int = -1,
    scale: float = 1.0,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    is_causal: bool = False,
    log: bool = False,
    softcap: float | None = None,
) -> Tensor:
    x = input if scale == 1 else input * scale
    x = x if softcap is None else (x / softcap).tanh() * softcap
    x = x if bias is None else x + bias
    x = x if mask is None else x.masked_fill(~mask, -torch.inf)
    if is_causal:
        queries, keys = (torch.arange(size, device=x.device) for size in x.shape[-2:])
        x = x.masked_fill(keys > queries[:, None], -torch.inf)
    return x.log_softmax(dim) if log else x.softmax(dim)


def terms(job: Job, batch: int, width: int, device: torch.device) -> Inputs:
    inputs = {}
    if job.has("mask"):
        inputs["mask"] = torch.rand(batch, 1, width, device=device).squeeze(0) < 0.9
        inputs["mask"][..., 0] = True
    if job.has("bias"):
        inputs["bias"] = torch.randn(width, dtype=job.dtype, device=device)
    return inputs


def options_of(job: Job) -> dict[str, Any]:
    options = {"scale": SCALE, "is_causal": job.has("causal")} if job.has(*OPTIONS) else {}
    return options | ({"softcap": SOFTCAP} if job.has("softcap") else {})


def reference_options(job: Job, some: SomeRows, inputs: Inputs, width: int) -> dict[str, Any]:
    options: dict[str, Any] = {k: some(inputs[k]) for k in ("mask", "bias") if k in inputs}
    if job.has("causal"):
        queries = some.index[-1][:, None]
        causal = torch.arange(width, device=queries.device) <= queries
        options["mask"] = causal & options.get("mask", True)
    return options | {name: value for name, value in options_of(job).items() if name != "is_causal"}


def softmax_case(job: Job, device: torch.device) -> Case:
    job.require(2, (*OPTIONS, "softcap", "dim0"))
    rows, width = job.shape
    log, across = job.operator == "log_softmax", job.has("dim0")
    if job.interface == "module" or (across and job.has(*OPTIONS, "softcap")):
        raise ValueError(f"{job.label}: softmax has no module, and dim0 no other option here")
    batch = 4 if job.has("mask") and rows >= 4 else 1
    shape = (width, rows) if across else (batch, rows // batch, width)
    options = {"dim": 0} if across else options_of(job)

    def error(_: str, output: Tensor, inputs: Inputs) -> float:
        x, y = (t.T if across else t for t in (inputs["input"], output))
        some = SomeRows(x)
        given = reference_options(job, some, inputs, width)
        return reference.softmax(some(x), log=log, **given).result.error(some(y))

    peers: dict[str, Contender] = {}
    if device.type == "cuda" and not (log or job.options or job.eager) and job.layout == "dense":
        if liger := optional("liger_kernel.ops.softmax"):
            peers["Liger"] = lambda input: liger._softmax_forward(input)
        if quack := optional("quack.softmax"):
            peers["QuACK"] = lambda input: quack.softmax_fwd(input[0])
    return Case(
        lambda: {"input": job.activations(shape, device)} | terms(job, batch, width, device),
        2 * math.prod(shape) * job.dtype.itemsize,
        {"default": partial(getattr(fused_norm, job.operator), **options)},
        partial(eager_softmax, log=log, **options),
        error,
        peers,
    )


def factors(job: Job, shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """a in the job's layout, and b stored as keys and weights are: [N, K]."""
    batch, m, n, k = shape
    b = torch.randn(batch, n, k, dtype=job.dtype, device=device).mul_(k**-0.5)
    return job.activations((batch, m, k), device).squeeze(0), b.squeeze(0).mT


def gemm_case(job: Job, device: torch.device) -> Case:
    job.require(4, (*OPTIONS, "softcap"))
    batch, m, n, k = job.shape
    options = options_of(job)

    def make_inputs() -> Inputs:
        a, b = factors(job, job.shape, device)
        return {"a": a, "b": b} | terms(job, batch, n, device)

    def error(_: str, output: Tensor, inputs: Inputs) -> float:
        last = {name: t[-1] if t.dim() == 3 else t for name, t in (inputs | {"y": output}).items()}
        some = SomeRows(last["y"])
        given = reference_options(job, some, last, n)
        expected = reference.gemm_softmax(some(last["a"]), last["b"], **given)
        return expected.result.error(some(last["y"]))

    ours: Contender = partial(fused_norm.gemm_softmax, **options)
    if job.interface == "module":
        if job.options or batch > 1:
            raise ValueError(f"{job.label}: LinearSoftmax has one matrix and no options")
        module = fused_norm.LinearSoftmax(k, n, bias=False, device="meta")

        def ours(a: Tensor, b: Tensor) -> Any:
            module._parameters["weight"] = b.T  # type: ignore[assignment]
            return module(a)

    return Case(
        make_inputs,
        batch * (m * k + n * k + m * n) * job.dtype.itemsize,
        {"default": ours},
        lambda a, b, **others: eager_softmax(a @ b, **others, **options),
        error,
        {},
        ceiling=lambda a, b, **_: a @ b,
    )


BUILDERS: dict[str, Callable[[Job, torch.device], Case]] = {
    "softmax": softmax_case,
    "log_softmax": softmax_case,
    "gemm_softmax": gemm_case,
}
