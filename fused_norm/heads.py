"""A language model's head, without its logits in memory. docs/heads.md describes the functions.

Logits are `cap(scale * (input @ weight.T + bias)) / temperature`, where a `softcap` c makes cap(z)
c tanh(z / c). Log-probabilities are float32, and over the whole vocabulary.
"""

from typing import Any

import torch
from torch import Tensor

from fused_norm._dispatch import functional
from fused_norm._operators import DRAWS, RANDOM_BITS

Temperature = float | Tensor | None


def linear_log_prob(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    ignore_index: int = -100,
    return_entropy: bool = False,
    softcap: float | None = None,
    temperature: Temperature = None,
) -> Any:
    """The log-probability of each `target`, or 0 where that is `ignore_index`.

    With `return_entropy`, returns a tuple of that and each distribution's entropy, in nats.
    """
    options = scale, ignore_index, return_entropy, 0, None, softcap, *_split(temperature)
    return functional("linear_log_prob", input, weight, target, bias, *options)


def linear_top_k(
    input: Tensor,
    weight: Tensor,
    k: int,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: Temperature = None,
) -> tuple[Tensor, Tensor]:
    """`(log_probs, indices)` of the k likeliest tokens, sorted; a tie goes to the lower index."""
    outputs: tuple[Tensor, Tensor] = functional(
        "linear_top_k", input, weight, k, bias, scale, softcap, *_split(temperature)
    )
    return outputs


def linear_sample(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: Temperature = None,
    top_k: int | None = None,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """`(tokens, log_probs)`, drawn from the softmax of the logits or of the `top_k` largest.

    A `temperature` of 0 takes the likeliest token, whose log-probability is then 0.
    """
    randomness = _randomness(input, generator) if isinstance(input, Tensor) else None
    outputs: tuple[Tensor, Tensor] = functional(
        "linear_sample",
        input,
        weight,
        randomness,
        bias,
        scale,
        softcap,
        *_split(temperature),
        top_k,
    )
    return outputs


def _split(temperature: Any) -> tuple[Any, Any]:
    """The operators take a number and a tensor."""
    if isinstance(temperature, Tensor):
        return 1.0, temperature
    return 1.0 if temperature is None else temperature, None


def _randomness(input: Any, generator: torch.Generator | None) -> Tensor:
    """For a jagged input, that of its packed tokens."""
    tokens = input.values() if input.is_nested else input
    size, device = (*tokens.shape[:-1], DRAWS), input.device
    if generator is None:
        return torch.randint(1 << RANDOM_BITS, size, device=device)
    if not isinstance(generator, torch.Generator):
        raise TypeError(
            f"linear_sample: generator is of type {type(generator).__name__}; "
            "it must be a torch.Generator"
        )
    own = generator.device
    if own.type != device.type or own.index not in (None, device.index):
        raise RuntimeError(
            f"linear_sample: generator is on {own}; it must be on {device}, as input is"
        )
    return torch.randint(1 << RANDOM_BITS, size, device=device, generator=generator)
