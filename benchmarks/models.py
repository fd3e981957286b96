"""Whole models with random weights: stock, fused, and with no norms at all."""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

import fused_norm
from benchmarks import harness
from benchmarks.jobs import MISSING_PEERS, optional
from fused_norm.timing import wall_time

QWEN = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "head_dim": 128}
LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
# Family, configuration, layers, and a prefill's batch and tokens.
MODELS: dict[str, tuple[str, dict[str, int], int, tuple[int, int]]] = {
    "BERT-base": ("bert", {}, 12, (64, 512)),
    "Qwen3-0.6B": ("qwen3", QWEN | {"num_key_value_heads": 8}, 28, (8, 2048)),
    "Llama-8B": ("llama", LLAMA | {"num_key_value_heads": 8}, 8, (4, 2048)),
}
# While it is traced, transformers builds a mask for "sdpa" that eager runs leave out, and
# attention then takes several times as long. It builds none for a name that it does not know.
transformers.AttentionInterface.register("unmasked", transformers.AttentionInterface()["sdpa"])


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


def variants(model: nn.Module, device: torch.device, inductor: bool) -> dict[str, Any]:
    def twin() -> nn.Module:
        return copy.deepcopy(model, {id(p): p for p in model.parameters()})

    found = {
        "stock": model,
        "no norms": replace_norms(twin(), lambda _: nn.Identity()),
        "fuse": fused_norm.fuse(twin()),
        "backend": torch.compile(twin(), backend="fused_norm", dynamic=False),
    }
    if device.type == "cuda" and (liger := optional("liger_kernel.transformers")):
        found["Liger"] = replace_norms(twin(), partial(liger_norm, liger))
    if inductor:
        options: dict[str, Any] = {"post_grad_custom_pre_pass": fused_norm.InductorPass()}
        found["Inductor"] = torch.compile(twin(), dynamic=False)
        found["Inductor + pass"] = torch.compile(twin(), dynamic=False, options=options)
    return found


def compare(models: dict[str, Any], ids: torch.Tensor, rounds: int) -> dict[str, float]:
    """Each variant's least time in milliseconds. They take turns, as a machine's speed drifts."""
    torch.compiler.reset()
    calls = {name: partial(model, ids, use_cache=False) for name, model in models.items()}
    expected = calls["stock"]()[0].float()
    for name, call in calls.items():
        if name != "no norms" and (call()[0] - expected).norm() > 0.05 * expected.norm():
            raise AssertionError(f"{name} differs from the stock model")
    turns = [
        [wall_time(call, ids.device, 0.1, 3) for call in calls.values()] for _ in range(rounds)
    ]
    return {name: min(turn[i] for turn in turns) / 1e3 for i, name in enumerate(calls)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--device", type=torch.device, default=harness.default_device())
    parser.add_argument("--layers", type=int, help="instead of each model's own number")
    parser.add_argument("--tokens", type=int, help="prefill one sequence of this length")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--inductor", action="store_true", help="also with and without the pass")
    given = parser.parse_args()
    print(f"{harness.describe(given.device)}; bfloat16, milliseconds per forward pass")
    for name in given.models:
        family, sizes, layers, prefill = MODELS[name]
        config = transformers.AutoConfig.for_model(
            family, num_hidden_layers=given.layers or layers, vocab_size=1000, **sizes
        )
        with given.device:
            model = transformers.AutoModel.from_config(
                config, dtype=torch.bfloat16, attn_implementation="unmasked"
            ).eval()
        models = variants(model, given.device, given.inductor)
        for shape in ((1, given.tokens) if given.tokens else prefill, (1, 1)):
            times = compare(models, torch.randint(1000, shape, device=given.device), given.rounds)
            gap = times["stock"] - times["no norms"]
            clear = gap > 0.03 * times["stock"]  # of the noise
            print(f"\n{name}, {shape[0]} x {shape[1]}")
            for variant, time in times.items():
                won = f"{(times['stock'] - time) / gap:5.0%} of the norms' time" if clear else ""
                print(f"  {variant:16} {time:9.3f} {times['stock'] / time:6.2f}x {won}")
    for name, reason in MISSING_PEERS.items():
        print(f"Not run: {name} ({reason})")


if __name__ == "__main__":
    main()
