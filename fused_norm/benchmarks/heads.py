"""The cases of linear_log_prob, linear_top_k and linear_sample."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fused_norm
from fused_norm import reference
from fused_norm.benchmarks.jobs import Case, Inputs, Job
from fused_norm.benchmarks.softmaxes import SOFTCAP, factors

K, LARGE_K = 5, 64
OPTIONS = {
    "linear_log_prob": ("softcap", "temperature", "ignored"),  # three tokens in four
    "linear_top_k": ("softcap", "temperature", "large_k"),
    "linear_sample": ("softcap", "temperature", "top_k"),  # LARGE_K of them
}
CHECKED = slice(-32, None)  # tokens


def eager_log_probs(
    input: Tensor, weight: Tensor, softcap: float | None = None, temperature: Tensor | None = None
) -> Tensor:
    logits = input @ weight.T
    logits = logits if softcap is None else (logits / softcap).tanh() * softcap
    logits = logits if temperature is None else logits / temperature[:, None]
    return logits.log_softmax(-1, dtype=torch.float32)


def eager_log_prob(target: Tensor, **others: Any) -> Tensor:
    return -torch.nn.functional.nll_loss(eager_log_probs(**others), target, reduction="none")


def eager_top_k(k: int, **others: Any) -> tuple[Tensor, ...]:
    return tuple(eager_log_probs(**others).topk(k))


def eager_sample(top_k: int | None, **others: Any) -> tuple[Tensor, Tensor]:
    """As torch.multinomial draws one token, without its checks, which would wait for the GPU."""
    logs, indices = eager_log_probs(**others), None
    if top_k is not None:
        logs, indices = logs.topk(top_k)
    choice = (logs.exp() / torch.empty_like(logs).exponential_()).argmax(-1, keepdim=True)
    tokens = choice if indices is None else indices.gather(-1, choice)
    return tokens[:, 0], logs.gather(-1, choice)[:, 0]


EAGER: dict[str, Callable[..., Any]] = {
    "linear_log_prob": eager_log_prob,
    "linear_top_k": eager_top_k,
    "linear_sample": eager_sample,
}


def error(operator: str, softcap: float | None, _: str, output: Any, inputs: Inputs) -> float:
    """Of the log-probabilities, at the tokens that were asked for or chosen."""
    some = {name: each if name == "weight" else each[CHECKED] for name, each in inputs.items()}
    if operator == "linear_log_prob":
        return reference.linear_log_prob(**some, softcap=softcap)[0].error(output[CHECKED])  # type: ignore[arg-type]
    log_probs, tokens = (each[CHECKED].view(len(some["input"]), -1) for each in output)
    if operator == "linear_sample":
        log_probs, tokens = tokens, log_probs
    whole = reference.head(**some, softcap=softcap)  # type: ignore[arg-type]
    return reference.Expected(*(each.gather(-1, tokens) for each in whole)).error(log_probs)


def case(job: Job, device: torch.device) -> Case:
    job.require(3, OPTIONS[job.operator])
    if job.interface == "module":
        raise ValueError(f"{job.label}: the heads have no module")
    tokens, vocabulary, hidden = job.shape
    options: dict[str, Any] = {"softcap": SOFTCAP if job.has("softcap") else None}
    if job.operator == "linear_top_k":
        options["k"] = min(LARGE_K if job.has("large_k") else K, vocabulary)
    if job.operator == "linear_sample":
        options["top_k"] = min(LARGE_K, vocabulary) if job.has("top_k") else None

    def make_inputs() -> Inputs:
        x, head = factors(job, (1, *job.shape), device)
        inputs = {"input": x, "weight": head.T}
        if job.operator == "linear_log_prob":
            ignored = (torch.arange(tokens, device=device) % 4 > 0) & job.has("ignored")
            inputs["target"] = torch.randint(vocabulary, (tokens,), device=device).where(
                ~ignored, -100
            )
        if job.has("temperature"):
            inputs["temperature"] = torch.rand(tokens, device=device) + 0.5
        return inputs

    return Case(
        make_inputs,
        (tokens + vocabulary) * hidden * job.dtype.itemsize,
        {"default": partial(getattr(fused_norm, job.operator), **options)},
        partial(EAGER[job.operator], **options),
        partial(error, job.operator, options["softcap"]),
        {},
        ceiling=lambda input, weight, **_: input @ weight.T,
    )
