"""Seeded random jobs, which nobody tuned to."""

import math
from collections.abc import Iterator
from dataclasses import replace
from random import Random

import torch

from fused_norm.benchmarks import heads, layers, norms, softmaxes
from fused_norm.benchmarks.jobs import LAYOUTS, Job
from fused_norm.benchmarks.suites import DTYPES

MODEL_WIDTHS = [64, 128, 768, 896, 1024, 1152, 2880, 3584, 4096, 5120, 7168, 8192]
PRIMES = [13, 37, 127, 257, 769, 1021, 4099, 8191, 16381, 65537, 262139]
# Of an operand's elements, and of a GEMM's multiplications.
LIMITS = {"cpu": (1 << 23, 1 << 32), "cuda": (1 << 27, 1 << 39)}


def jobs(seed: int, count: int, device: torch.device) -> Iterator[Job]:
    """`count` norms, softmaxes and GEMMs with one; then a fifth as many heads and linear layers."""
    random = Random(seed)
    elements, multiplications = LIMITS[device.type]
    for index in range(count + count // 5):
        kind = random.choices(["norm", "softmax", "gemm"], [6, 2, 2])[0]
        if index >= count:
            job = _layer(random, elements, multiplications)
        elif kind == "gemm":
            job = _gemm(random, elements, multiplications)
        else:
            width = _width(random)
            shape = (_between(random, 1, min(10**6, elements // width)), width)
            job = (_norm if kind == "norm" else _softmax)(random, shape)
        layout = random.choices(LAYOUTS, [14, 2, 3, 1])[0]
        interface = "compile" if random.random() < 0.1 else job.interface
        yield replace(job, dtype=random.choice(DTYPES), layout=layout, interface=interface)


def _between(random: Random, low: int, high: int) -> int:
    """Evenly on a logarithmic scale."""
    return round(math.exp(random.uniform(math.log(low), math.log(high))))


def _width(random: Random) -> int:
    any_width = _between(random, 8, 262144)
    return random.choice(
        [*random.sample(MODEL_WIDTHS, 2), random.choice(PRIMES), any_width, any_width // 8 * 8]
    )


def _norm(random: Random, shape: tuple[int, int]) -> Job:
    operator = random.choice(norms.OPERATORS)
    skips = operator.startswith("skip")
    options = ["sum"] if skips and random.random() < 0.6 else []
    extras = [
        "float32_weight",
        "llama",
        "gemma",
        "heads",
        "adaln",
        "gate",
        "gate_first",
        "fp8",
        "int8",
    ]
    extras += ["input_bias", "float32_skip"] if skips else []
    options += random.sample(extras, random.choice([0, 0, 1, 1, 2]))
    if {"fp8", "int8"} & set(options):
        options += random.choice([[], ["static"], ["groups"] if shape[1] % 128 == 0 else []])
    in_module = "input_bias" not in options and random.random() < 0.2
    return Job(
        operator, shape, options=(*options,), interface="module" if in_module else "function"
    )


def _softmax(random: Random, shape: tuple[int, int]) -> Job:
    options = random.sample(softmaxes.OPTIONS, random.choice([0, 0, 1, 1, 2]))
    options = ["dim0"] if random.random() < 0.1 else options
    return Job(random.choice(["softmax", "softmax", "log_softmax"]), shape, options=(*options,))


def _gemm(random: Random, elements: int, multiplications: int) -> Job:
    while True:
        if attention := random.random() < 0.4:
            batch, n = _between(random, 1, 128), _between(random, 32, 8192)
            m, k = random.choice([n, n, 1]), random.choice([32, 64, 80, 128, 256])
        else:
            batch, m = 1, _between(random, 1, 16384)
            n, k = _between(random, 8, 152064), random.choice(MODEL_WIDTHS)
        small = batch * max(m * n, m * k, n * k) <= 4 * elements
        if small and batch * m * n * k <= multiplications:
            break
    if attention:
        options = random.sample(softmaxes.OPTIONS, random.choice([0, 1, 1]))
        return Job("gemm_softmax", (batch, m, n, k), options=(*options,))
    if random.random() < 0.35:
        return Job("linear_log_prob", (m, n, k))
    return Job("gemm_softmax", (1, m, n, k), interface=random.choice(["function", "module"]))


def _layer(random: Random, elements: int, multiplications: int) -> Job:
    operator, known = random.choice([*heads.OPTIONS.items(), *layers.OPTIONS.items()])
    options = random.sample(known, random.choice([0, 1]))
    while True:
        m, k = _between(random, 1, 16384), random.choice(MODEL_WIDTHS)
        n = (
            _between(random, 1000, 262144)
            if operator in heads.OPTIONS
            else random.choice(MODEL_WIDTHS)
        )
        if max(m * n, m * k, n * k) <= 4 * elements and m * n * k <= multiplications:
            return Job(operator, (m, n, k), options=(*options,))
