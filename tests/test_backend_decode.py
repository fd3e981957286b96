"""The backend's chain of decode kernels. On the CPU the same rewrites are forced."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import transformers
from graph_support import compiled, rms, small_model, without_codegen
from torch.testing import assert_close

from fused_norm import Report
from fused_norm.benchmarks.models import cache_keyword
from fused_norm.fusion import chains

FAMILIES = {
    "llama": "RoPE + ",
    "qwen2": "RoPE + ",
    "qwen3": "QK-norm + RoPE + ",
    "mistral": "RoPE + ",
    "gemma": "RoPE + ",
    "gemma3_text": "QK-norm + RoPE + ",
    "phi": "RoPE + ",
    "gpt2": "",
}


@pytest.fixture(autouse=True)
def _decode_kernels(monkeypatch, device, no_grad):
    if device == "cpu":
        monkeypatch.setattr(chains, "has_decode_kernels", lambda node: True)


def route(device):
    return compiled if device == "cuda" else without_codegen


def language_model(family, device):
    return small_model(family, device, transformers.AutoModelForCausalLM)


def logits_of(stock, step, tokens, kept, new=1):
    """Of the last four tokens, which `step` takes `new` at a time."""
    cache = transformers.StaticCache(config=stock.config, max_cache_len=40)
    keyword = cache_keyword(stock)
    positions = (kept.cumsum(1) - 1).clamp(min=0)

    def run(model, start, end):
        visible = torch.arange(40).to(tokens) <= torch.arange(start, end).to(tokens)[:, None]
        mask = (F.pad(kept, (0, 40 - kept.shape[1])).bool()[:, None] & visible)[:, None]
        ids, places = (each[:, start:end].clone() for each in (tokens, positions))
        return model(ids, attention_mask=mask, position_ids=places, **{keyword: cache}).logits

    first = tokens.shape[1] - 4
    run(stock, 0, first)
    return torch.cat([run(step, at, at + new) for at in range(first, first + 4, new)], 1)


def prompts(device):
    """Three, two of them padded on the left."""
    tokens = torch.randint(3, 99, (3, 24), device=device)
    return tokens, (torch.arange(24) >= torch.tensor([[0], [5], [18]])).long().to(device)


@pytest.mark.parametrize(("family", "new"), [*((each, 1) for each in FAMILIES), ("qwen3", 2)])
def test_models(device, family, new):
    wide, given = language_model(family, device).bfloat16().float(), prompts(device)
    model = copy.deepcopy(wide).bfloat16()
    result = logits_of(model, route(device)(model, report := Report()), *given, new)
    exact, stock = logits_of(wide, wide, *given), logits_of(model, model, *given, new)
    assert (result - exact).norm() < 1.2 * (stock - exact).norm()
    fused = Counter(what for _, what in report.fused)
    assert fused[f"{FAMILIES[family]}cache write + attention"] >= 2, report
    assert sum(n for what, n in fused.items() if what.endswith("norm in a linear layer")) >= (
        1 if family == "phi" else 5  # whose layers have one norm for attention and the MLP
    ), report


def generate(model, tokens, kept, **options):
    output = model.generate(
        tokens,
        attention_mask=kept,
        min_new_tokens=6,
        max_new_tokens=6,
        do_sample=False,
        cache_implementation="static",
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return output.sequences, torch.stack(output.logits, 1)


def test_generate_follows_the_weights(cuda, device):
    if device == "cpu":
        pytest.skip("transformers compiles only for a GPU")
    torch.compiler.reset()
    model, (tokens, kept) = language_model("qwen3", cuda).half(), prompts(cuda)
    config = transformers.CompileConfig(backend="fused_norm")
    for _ in range(3):
        sequences, logits = generate(model, tokens, kept, compile_config=config)
        for row, padding in enumerate((kept == 0).sum(1).tolist()):
            alone = model(sequences[row : row + 1, padding:-1]).logits[0, -6:]
            assert_close(logits[row], alone.float(), rtol=0, atol=0.05)
        for parameter in model.parameters():
            parameter.copy_(parameter.flip(0))


def test_soak(cuda, device):
    """10,000 tokens: one CUDA graph fills the same cache 40 times, to the same bits."""
    if device == "cpu":
        pytest.skip("needs CUDA graphs")
    model = language_model("qwen3", cuda).bfloat16()
    cache = transformers.StaticCache(config=model.config, max_cache_len=300)
    token, fused = torch.full((5, 1), 3, device=cuda), compiled(model)
    model(token, **(given := {cache_keyword(model): cache}))

    def step():
        logits = fused(token, **given).logits
        token.copy_(logits.argmax(-1))
        return logits

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = step()
    runs = []
    for _ in range(40):
        cache.reset()
        token.copy_(torch.arange(3, 8)[:, None])
        runs.append(torch.stack([graph.replay() or logits.clone() for _ in range(250)]))
    assert runs[0].isfinite().all() and all(torch.equal(run, runs[0]) for run in runs)


def test_only_weights_that_the_graph_leaves_alone_are_loaded_early(device):
    def function(x, a, b, c):
        x = F.linear(F.linear(x, a).sin(), b)
        return F.linear(F.linear(x, b * 2).cos(), c), c.add_(1)

    seen = []
    x, a, b, c = (torch.randn(4, 8, 8, device=device) / 3).half().clone().unbind()
    arguments = [each.clone() for each in (x, a, b, c)]
    with pytest.MonkeyPatch.context() as patch:
        link = chains.link
        patch.setattr(
            chains, "link", lambda graph, report: (link(graph, report), seen.append(str(graph)))
        )
        assert_close(without_codegen(function)(*arguments), function(x, a, b, c), rtol=0, atol=0.02)
    calls = [line for line in seen[0].splitlines() if "fused_norm.norm_linear" in line]
    assert [index for index, line in enumerate(calls) if "True" in line] == [1] and len(calls) > 2


def attend(q, k, v, keys, values, at, mask, cos, sin, change):
    def turned(x):
        halves = (-x[..., 8:], x[..., :8]) if change != "other way" else (x[..., 8:], -x[..., :8])
        return x * cos.unsqueeze(1) + torch.cat(halves, -1) * sin.unsqueeze(1)

    cos, sin = (torch.cat([x, -x if change == "unequal halves" else x], -1) for x in (cos, sin))
    before = keys.sum(2)
    keys.index_copy_(2, at, k if change == "key not turned" else turned(k))
    values.index_copy_(2, at, v)
    between = keys.sum(2) if change == "cache read" else before
    if change == "mask for each head":
        mask = torch.cat([mask, ~mask], 1)
    if change == "bias":
        mask = mask.to(q.dtype)
    q = turned(rms(q.float()).to(q.dtype) if change == "norm without weight" else q)
    return F.scaled_dot_product_attention(q, keys, values, mask), between


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (None, "RoPE + cache write + attention"),
        ("cache read", "RoPE + cache write + attention"),
        ("norm without weight", "RoPE + cache write + attention"),
        ("other way", "cache write + attention"),
        ("unequal halves", "cache write + attention"),
        ("key not turned", "cache write + attention"),
        ("mask for each head", None),
        ("bias", None),
    ],
)
def test_attention_that_differs(device, change, expected):
    def new(*shape):
        return torch.randn(shape).half().to(device)

    mask = (torch.arange(32, device=device) % 3 == 0).repeat(3, 1, 1, 1)
    given = [new(3, 2, 1, 16) for _ in range(3)] + [new(3, 2, 32, 16), new(3, 2, 32, 16)]
    given += [torch.tensor([6], device=device), mask, new(3, 1, 8), new(3, 1, 8)]
    stock = copy.deepcopy(given)
    results = route(device)(attend, report := Report())(*given, change)
    assert_close((results, given), (attend(*stock, change), stock), rtol=0.01, atol=0.02)
    assert [what for _, what in report.fused if "attention" in what] == [expected][: bool(expected)]
