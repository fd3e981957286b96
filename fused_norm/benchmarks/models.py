"""Times whole models: stock, after `fuse`, under torch.compile, and under the backend."""

import argparse
import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch._inductor.utils import clear_caches, fresh_cache
from tqdm import tqdm

import fused_norm
from fused_norm.benchmarks import harness, plots
from fused_norm.benchmarks.jobs import MISSING_PEERS, missing_peers, optional
from fused_norm.timing import replay_time, wall_time

QWEN = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "head_dim": 128}
QWEN |= {"num_key_value_heads": 8, "vocab_size": 151936, "tie_word_embeddings": True}
LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
LLAMA_1B = LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True}
LLAMA_8B = LLAMA | {"hidden_size": 4096, "intermediate_size": 14336}
# With random weights: family, configuration, layers, and a prefill's batch and tokens.
MODELS: dict[str, tuple[str, dict[str, int], int, tuple[int, int]]] = {
    "BERT-base": ("bert", {}, 12, (64, 512)),
    "GPT-2": ("gpt2", {}, 12, (16, 1024)),
    "Qwen3-0.6B": ("qwen3", QWEN, 28, (8, 2048)),
    "Llama-3.2-1B": ("llama", LLAMA_1B, 16, (8, 2048)),
    "Llama-8B": ("llama", LLAMA_8B, 8, (4, 2048)),
}
CONTEXT = 512  # tokens before a decode step, in a static cache of twice as many
NEW_TOKENS = 128  # of the job "generate"
JOBS = ("prefill", "padded", "decode", "generate", "compilation")
PLOT = Path("fused_norm_models.png")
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
    "tuned": partial(torch.compile, dynamic=False, options={"coordinate_descent_tuning": True}),
    "pass": with_pass,
    "Liger": with_liger,
    "no-norms": partial(replace_norms, replacement=lambda _: nn.Identity()),
}
COMPILED = ("compile", "backend", "tuned", "pass")
# `generate` compiles by itself, and takes these settings.
GENERATING: dict[str, dict[str, Any]] = {
    "compile": {},
    "backend": {"backend": "fused_norm"},
    "tuned": {
        "mode": None,
        "options": {"coordinate_descent_tuning": True, "triton.cudagraphs": True},
    },
}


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


def cache_keyword(model: Any) -> str:
    """transformers is renaming this argument."""
    return "cache" if "cache" in signature(model.forward).parameters else "past_key_values"


def decode(stock: Any, prompt: Tensor, model: Any) -> Call:
    """The same step again and again: each call takes its token back out of the cache."""
    cache: Any = transformers.StaticCache(config=stock.config, max_cache_len=2 * prompt.shape[1])
    keyword = cache_keyword(stock)
    stock(prompt, use_cache=True, **{keyword: cache})
    lengths = [layer.cumulative_length for layer in cache.layers]
    sliding = [layer for layer in cache.layers if hasattr(layer, "cumulative_length_int")]
    token = prompt[:, :1].contiguous()

    def step() -> Tensor:
        hidden: Tensor = model(token, use_cache=True, **{keyword: cache})[0]
        torch._foreach_sub_(lengths, 1)
        for layer in sliding:
            layer.cumulative_length_int -= 1
        return hidden

    return step


def generation_time(name: str, model: Any, prompt: Tensor, rounds: int) -> float | None:
    """Milliseconds for each token of `generate`, with the host's time and the prompt's pass."""
    options: dict[str, Any] = {"disable_compile": True}
    if name in GENERATING:
        options = {"compile_config": transformers.CompileConfig(**GENERATING[name])}
    twin = None if name == "pass" else variant("stock" if name in GENERATING else name, model)
    if twin is None:
        return None
    options |= {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    options |= {"attention_mask": torch.ones_like(prompt), "pad_token_id": 0}
    call = partial(twin.generate, prompt, cache_implementation="static", **options)
    return wall_time(call, prompt.device, 0, rounds) / 1e3 / NEW_TOKENS


def compare(
    calls: dict[str, Call], expected: Tensor, measure: Callable[[Call], float], rounds: int
) -> dict[str, float]:
    """Each variant's least time in milliseconds. They take turns, as a machine's speed drifts."""
    for name, call in tqdm(calls.items(), "first calls", leave=False):
        # The median token's: in a pretrained model, a few are very sensitive to last bits.
        errors = (call().float() - expected).norm(dim=-1) / expected.float().norm(dim=-1)
        if name != "no-norms" and not errors.median() <= 0.05:
            raise AssertionError(f"{name} differs from the stock model")
    turns = [
        [measure(call) for call in calls.values()]
        for _ in tqdm(range(rounds), "timing", leave=False)
    ]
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


@dataclass
class Settings:
    """The command's options. Without `batch` and `tokens`, a prefill has a usual size."""

    jobs: Sequence[str] = JOBS[:3]
    variants: Sequence[str] = tuple(VARIANTS)[:4]
    device: torch.device = field(default_factory=harness.default_device)
    dtype: str = "bfloat16"
    layers: int | None = None
    tokens: int | None = None
    batch: int | None = None
    rounds: int = 5


def load(name: str, given: Settings) -> tuple[Any, tuple[int, int]]:
    """The model, with its head if it decodes, and the batch and tokens of its usual prefill."""
    changes: dict[str, Any] = {"num_hidden_layers": given.layers} if given.layers else {}
    dtype = getattr(torch, given.dtype)
    if name in MODELS:
        family, sizes, layers, shape = MODELS[name]
        settings = sizes | {"num_hidden_layers": layers} | changes
        config = transformers.AutoConfig.for_model(family, **settings)
        with given.device:
            return model_class(config).from_config(config, dtype=dtype).eval(), shape
    config = transformers.AutoConfig.from_pretrained(name)
    model = model_class(config).from_pretrained(name, dtype=dtype, **changes)
    if model.main_input_name != "input_ids" or config.is_encoder_decoder:
        raise ValueError(f"{name}: it must be an encoder or a decoder of text, and not both")
    batch, tokens = (8, 1024) if given.device.type == "cuda" else (1, 128)
    return model.to(given.device), (batch, min(tokens, longest(model)))


def model_class(config: Any) -> Any:
    return transformers.AutoModelForCausalLM if decodes(config) else transformers.AutoModel


def longest(model: Any) -> int:
    """The most tokens that a job gives it. RoBERTa's first two positions are for padding."""
    positions: int = getattr(model.config, "max_position_embeddings", 1 << 30)
    return positions // 8 * 8 or positions


def decodes(config: Any) -> bool:
    kind = type(config)
    causal = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return causal and kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING


@torch.no_grad()
def run(name: str, given: Settings) -> dict[str, dict[str, float]]:
    """Milliseconds for each job and variant. `name` is one of MODELS, a hub's name or a folder."""
    model, shape = load(name, given)
    config, device = model.config.get_text_config(), given.device
    shape = (given.batch or (1 if given.tokens else shape[0]), given.tokens or shape[1])
    ids = torch.randint(config.vocab_size, shape, device=device)
    window = getattr(config, "sliding_window", None) or longest(model)
    context = min(CONTEXT, longest(model) // 2, window // 2)
    prompt = torch.randint(config.vocab_size, (given.batch or 1, context), device=device)
    in_a_loop = partial(wall_time, device=device, seconds=0.1, rounds=3)
    captured = (lambda call: replay_time([call], 4)) if device.type == "cuda" else in_a_loop
    jobs: dict[str, tuple[Callable[[Any], Call], Callable[[Call], float], str]] = {
        "prefill": (partial(prefill, ids, None), in_a_loop, "{} x {}".format(*shape)),
        "padded": (partial(prefill, ids, right_padding(ids)), in_a_loop, "{} x {}".format(*shape)),
        "decode": (partial(decode, model, prompt), captured, f"{len(prompt)} x 1 after {context}"),
    }
    wanted = set(given.jobs)
    for job in sorted(wanted & {"decode", "generate"}) if not decodes(model.config) else ():
        MISSING_PEERS[f"{job} of {name}"] = "it is no causal language model"
        wanted.remove(job)

    title, times = f"{name}, {config.num_hidden_layers} layers", {}
    for job, (prepare, measure, size) in jobs.items():
        if job in wanted:
            torch.compiler.reset()
            stock = model if job == "decode" else model.base_model
            models = {key: variant(key, stock) for key in given.variants}
            calls = {key: prepare(twin) for key, twin in models.items() if twin is not None}
            times[f"{title}, {job}, {size}"] = compare(
                calls, prepare(stock)(), measure, given.rounds
            )
    if "generate" in wanted:
        torch.compiler.reset()
        each = {key: generation_time(key, model, prompt, given.rounds) for key in given.variants}
        row = {key: time for key, time in each.items() if time}
        times[f"{title}, generate, a token of {len(prompt)} x {NEW_TOKENS}"] = row
    if "compilation" in wanted:
        model = model.base_model
        compile_times("compile", model, ids)  # pays for what a process does only once
        seconds = {key: compile_times(key, model, ids) for key in given.variants if key in COMPILED}
        for index, caches in enumerate(("cold", "warm") if seconds else ()):
            row = {key: pair[index] * 1e3 for key, pair in seconds.items()}
            times[f"{title}, compiling the prefill, {caches}"] = row
    return times


def table(times: dict[str, dict[str, float]]) -> str:
    """In Markdown. Each time is followed by its speed-up over the row's first."""
    names = list(dict.fromkeys(name for row in times.values() for name in row))
    lines = [["Milliseconds", *names], ["---"] * (1 + len(names))]
    for job, row in times.items():
        base = next(iter(row.values()))
        cells = (f"{row[k]:.3f}, {base / row[k]:.2f}×" if k in row else "" for k in names)
        lines.append([job, *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    usual = Settings()
    parser = argparse.ArgumentParser(
        prog="python -m fused_norm.benchmarks.models", description=__doc__
    )
    parser.add_argument(
        "--models",
        nargs="+",
        default=list(MODELS),
        help=f"hub names, folders, or {', '.join(MODELS)}",
    )
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=usual.jobs)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=usual.variants)
    parser.add_argument("--device", type=torch.device, default=usual.device)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default=usual.dtype)
    parser.add_argument("--layers", type=int, help="instead of each model's own number")
    parser.add_argument("--tokens", type=int, help="prefill sequences of this length")
    parser.add_argument("--batch", type=int, help="by default 1 for decode, and with --tokens")
    parser.add_argument("--rounds", type=int, default=usual.rounds)
    parser.add_argument("--plot", type=Path, default=PLOT)
    options = vars(parser.parse_args())
    names, plot = options.pop("models"), options.pop("plot")
    given = Settings(**options)
    print(title := f"{harness.describe(given.device)}, {given.dtype}")
    times: dict[str, dict[str, float]] = {}
    for name in names:
        try:
            own = run(name, given)
        except (OSError, ValueError) as error:
            parser.error(str(error))
        print(f"\n{table(own)}")
        times |= own
    print("", *missing_peers(), sep="\n")
    if times:
        plots.save(plots.models(times, title), plot)


if __name__ == "__main__":
    main()
