"""Whole models with random weights: stock, fused, under torch.compile, and under the backend."""

import argparse
import copy
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch._inductor.utils import clear_caches, fresh_cache

import fused_norm
from benchmarks import harness
from benchmarks.jobs import MISSING_PEERS, optional
from fused_norm.timing import replay_time, wall_time

QWEN = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "head_dim": 128}
LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
# Family, configuration, layers, and a prefill's batch and tokens.
MODELS: dict[str, tuple[str, dict[str, int], int, tuple[int, int]]] = {
    "BERT-base": ("bert", {}, 12, (64, 512)),
    "GPT-2": ("gpt2", {"bos_token_id": 0, "eos_token_id": 0}, 12, (16, 1024)),
    "Qwen3-0.6B": ("qwen3", QWEN | {"num_key_value_heads": 8}, 28, (8, 2048)),
    "Llama-8B": ("llama", LLAMA | {"num_key_value_heads": 8}, 8, (4, 2048)),
}
VOCABULARY = 1000
CONTEXT = 512  # tokens before a decode step, in a static cache of twice as many
Call = Callable[[], Tensor]


def replace_norms(model: nn.Module, replacement: Callable[[Any], nn.Module]) -> nn.Module:
    for name, module in list(model.named_modules()):
        if type(module).__name__.endswith("Norm"):
            model.set_submodule(name, replacement(module))
    return model


def liger_norm(liger: Any, norm: Any) -> nn.Module:
    width = len(norm.weight)
    if isinstance(norm, nn.LayerNorm):
        twin: nn.Module = liger.LigerLayerNorm(width, norm.eps, bias=True)
    else:
        twin = liger.LigerRMSNorm(width, norm.variance_epsilon)
    twin.load_state_dict(norm.state_dict(), assign=True)
    return twin


def with_liger(model: nn.Module) -> nn.Module | None:
    liger = optional("liger_kernel.transformers")
    return replace_norms(model, partial(liger_norm, liger)) if liger else None


def with_pass(model: nn.Module) -> Any:
    options: dict[str, Any] = {"post_grad_custom_pre_pass": fused_norm.InductorPass()}
    return torch.compile(model, dynamic=False, options=options)


VARIANTS: dict[str, Callable[[Any], Any]] = {
    "stock": lambda model: model,
    "fuse": fused_norm.fuse,
    "compile": partial(torch.compile, dynamic=False),
    "backend": partial(torch.compile, dynamic=False, backend="fused_norm"),
    "pass": with_pass,
    "Liger": with_liger,
    "no-norms": partial(replace_norms, replacement=lambda _: nn.Identity()),
}
COMPILED = ("compile", "backend", "pass")


def variant(name: str, model: nn.Module) -> Any:
    """It shares the model's weights."""
    return VARIANTS[name](copy.deepcopy(model, {id(p): p for p in model.parameters()}))


def prefill(ids: Tensor, mask: Tensor | None, model: Any) -> Call:
    return lambda: model(ids, attention_mask=mask, use_cache=False)[0]


def right_padding(ids: Tensor) -> Tensor:
    """Sequences of between half and all of the tokens."""
    batch, tokens = ids.shape
    lengths = torch.linspace(tokens / 2, tokens, batch, device=ids.device)
    return (torch.arange(tokens, device=ids.device) < lengths[:, None]).long()


def decode(stock: Any, prompt: Tensor, model: Any) -> Call:
    """The same step again and again: each call takes its token back out of the cache."""
    cache: Any = transformers.StaticCache(config=stock.config, max_cache_len=2 * CONTEXT)
    stock(prompt, past_key_values=cache, use_cache=True)
    lengths = [layer.cumulative_length for layer in cache.layers]
    token = prompt[:, :1].contiguous()

    def step() -> Tensor:
        hidden: Tensor = model(token, past_key_values=cache, use_cache=True)[0]
        torch._foreach_sub_(lengths, 1)
        return hidden

    return step


def compare(
    calls: dict[str, Call], expected: Tensor, measure: Callable[[Call], float], rounds: int
) -> dict[str, float]:
    """Each variant's least time in milliseconds. They take turns, as a machine's speed drifts."""
    for name, call in calls.items():
        close = (call().float() - expected).norm() <= 0.05 * expected.float().norm()
        if name != "no-norms" and not close:
            raise AssertionError(f"{name} differs from the stock model")
    turns = [[measure(call) for call in calls.values()] for _ in range(rounds)]
    return {name: min(turn[i] for turn in turns) / 1e3 for i, name in enumerate(calls)}


def compile_times(name: str, model: nn.Module, ids: Tensor) -> tuple[float, float]:
    """Seconds for the first call with empty caches, and then with only those on disk."""

    def first_call() -> float:
        torch.compiler.reset()
        clear_caches()
        call = prefill(ids, None, variant(name, model))
        start = time.perf_counter()
        call().sum().item()
        return time.perf_counter() - start

    with fresh_cache():
        return first_call(), first_call()


def benchmark(name: str, given: argparse.Namespace) -> None:
    family, sizes, layers, shape = MODELS[name]
    layers, device = given.layers or layers, given.device
    config = transformers.AutoConfig.for_model(
        family, num_hidden_layers=layers, vocab_size=VOCABULARY, **sizes
    )
    with device:
        model = transformers.AutoModel.from_config(config, dtype=getattr(torch, given.dtype)).eval()
    shape = (
        (given.batch or 1, given.tokens) if given.tokens else (given.batch or shape[0], shape[1])
    )
    ids = torch.randint(VOCABULARY, shape, device=device)
    prompt = torch.randint(VOCABULARY, (given.batch or 1, CONTEXT), device=device)
    in_a_loop = partial(wall_time, device=device, seconds=0.1, rounds=3)
    captured = (lambda call: replay_time([call], 4)) if device.type == "cuda" else in_a_loop
    jobs: dict[str, tuple[Callable[[Any], Call], Callable[[Call], float], Any]] = {
        "prefill": (partial(prefill, ids, None), in_a_loop, shape),
        "padded": (partial(prefill, ids, right_padding(ids)), in_a_loop, shape),
        "decode": (partial(decode, model, prompt), captured, (len(prompt), 1)),
    }

    for job, (prepare, measure, (batch, tokens)) in jobs.items():
        if job not in given.jobs or (job == "decode" and family == "bert"):
            continue
        torch.compiler.reset()
        models = {key: variant(key, model) for key in given.variants}
        calls = {key: prepare(twin) for key, twin in models.items() if twin is not None}
        times = compare(calls, prepare(model)(), measure, given.rounds)
        print(f"\n{name}, {layers} layers, {job}, {batch} x {tokens}")
        for key, milliseconds in times.items():
            print(
                f"  {key:10} {milliseconds:9.3f} {next(iter(times.values())) / milliseconds:6.2f}x"
            )

    if "compilation" in given.jobs:
        compile_times("compile", model, ids)  # pays for what a process does only once
        print(f"\n{name}, {layers} layers, seconds to compile the prefill")
        for key in filter(COMPILED.__contains__, given.variants):
            print("  {:10} cold {:6.2f}  warm {:6.2f}".format(key, *compile_times(key, model, ids)))


@torch.no_grad()
def main() -> None:
    jobs = ["prefill", "padded", "decode", "compilation"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs[:3])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS)[:4])
    parser.add_argument("--device", type=torch.device, default=harness.default_device())
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--layers", type=int, help="instead of each model's own number")
    parser.add_argument("--tokens", type=int, help="prefill sequences of this length")
    parser.add_argument("--batch", type=int, help="by default 1 for decode, and with --tokens")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    print(f"{harness.describe(given.device)}; {given.dtype}, milliseconds per forward pass")
    for name in given.models:
        benchmark(name, given)
    for name, reason in MISSING_PEERS.items():
        print(f"Not run: {name} ({reason})")


if __name__ == "__main__":
    main()
