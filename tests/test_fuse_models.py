"""Whole models from transformers, timm and diffusers, under `fuse`."""

import copy
import importlib

import accelerate
import pytest
import torch
import transformers
from fuse_support import fused_norms
from pretrained import BERT, GPT2, SMOL, error_ratio, load, passages
from support import fused_calls, randomised
from test_fuse import no_grad  # noqa: F401

import fused_norm
from fused_norm import Report

T5, VIT = "google-t5/t5-small", "google/vit-base-patch16-224"
SMALL = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Norms, and the adds in the same `forward` that feed one. OLMo 2 adds after its norms.
FAMILIES = {
    "llama": (5, 2),
    "qwen3": (9, 2),
    "gemma2": (9, 2),
    "gemma3_text": (13, 2),
    "olmo2": (9, 0),
    "cohere": (3, 0),
    "gpt2": (5, 0),
    "bert": (6, 5),
}


def is_norm(module):
    return type(module).__name__.endswith("Norm")


def random_model(family, device):
    config = transformers.AutoConfig.for_model(family, **SMALL)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for norm in filter(is_norm, model.modules()):
        norm.weight.normal_(0.5, 2)
    return model.to(device), {"input_ids": torch.randint(3, 99, (2, 17), device=device)}


def run_counted(model, inputs, report, norms, adds):
    """The first output, once the operator's calls and the report have both been checked."""
    with fused_norms(norms, adds):
        output = model(**inputs)[0]
    claimed = sum(what == "the add before a norm" for _, what in report.fused)
    assert (len(report.fused) - claimed, claimed) == (norms, adds)
    return output


def run_fused(model, inputs, norms, adds):
    fused = fused_norm.fuse(copy.deepcopy(model), report=(report := Report()))
    return fused, run_counted(fused, inputs, report, norms, adds)


def assert_agree(output, expected):
    torch.testing.assert_close(output, expected, rtol=0, atol=2e-5 * float(expected.abs().max()))


def distance(a, b):
    return float((a.float() - b).norm())


@pytest.mark.parametrize("family", FAMILIES)
def test_random_models(device, family):
    model, inputs = random_model(family, device)
    exact = model(**inputs).logits
    assert_agree(run_fused(model, inputs, *FAMILIES[family])[1], exact)
    output = run_fused(model.bfloat16(), inputs, *FAMILIES[family])[1]
    assert output.dtype == torch.bfloat16
    assert distance(output, exact) < 1.1 * distance(model(**inputs).logits, exact)


def test_generate_and_hidden_states(device):
    model, inputs = random_model("llama", device)
    fused = fused_norm.fuse(copy.deepcopy(model))
    greedy = inputs | {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    with fused_calls(20):
        tokens = fused.generate(**greedy)
    assert torch.equal(tokens, model.generate(**greedy))
    states = (m(**inputs, output_hidden_states=True).hidden_states for m in (fused, model))
    for ours, theirs in zip(*states, strict=True):
        assert_agree(ours, theirs)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("fused_first", [False, True])
def test_under_accelerates_hooks(device, tmp_path, on_disk, fused_first):
    model, inputs = random_model("llama", device)
    expected, report = model(**inputs).logits, Report()
    parts = ["lm_head", *(f"model.{x}" for x in ("embed_tokens", "rotary_emb", "norm", "layers.0"))]
    place = 0 if device == "cuda" else "cpu"
    places = dict.fromkeys(parts, place) | {"model.layers.1": "disk" if on_disk else place}
    steps = [
        lambda: accelerate.dispatch_model(model, places, offload_dir=tmp_path, force_hooks=True),
        lambda: fused_norm.fuse(model, report=report),
    ]
    for step in reversed(steps) if fused_first else steps:
        step()
    assert model.model.layers[1].input_layernorm.weight.is_meta == on_disk
    assert_agree(run_counted(model, inputs, report, 5, 0), expected)
    fused_norm.unfuse(model)
    with fused_calls(0):
        assert_agree(model(**inputs).logits, expected)


def test_accelerates_hooks_can_be_removed(device):
    model, inputs = random_model("llama", device)
    expected = model(**inputs).logits
    accelerate.dispatch_model(model, {"": 0 if device == "cuda" else "cpu"}, force_hooks=True)
    fused_norm.fuse(model, report=(report := Report()))
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert_agree(run_counted(model, inputs, report, 5, 2), expected)


def test_whispers_transposed_sum_is_reported_as_left(device):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{part}_{k}": v for part in ("encoder", "decoder") for k, v in sizes.items()}
    config = transformers.WhisperConfig(d_model=16, max_source_positions=6, **sizes)
    model = transformers.WhisperModel(config).eval().to(device).encoder
    inputs = {"input_features": torch.randn(2, 80, 12, device=device)}
    assert_agree(run_fused(model, inputs, 3, 0)[1], model(**inputs)[0])


@pytest.mark.parametrize(
    ("family", "name", "count"),
    [
        ("qwen3_next", "Qwen3NextRMSNormGated", 2),
        ("nemotron", "NemotronLayerNorm1P", 1),
        ("t5", "T5LayerNorm", 1),
    ],
)
def test_other_norms_of_transformers(device, family, name, count):
    cls = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)
    norm, inputs = randomised(cls(16)).to(device), torch.randn(count, 5, 16, device=device)
    expected = norm(*inputs)
    fused_norm.fuse(norm)
    with fused_calls(1):
        torch.testing.assert_close(norm(*inputs), expected)


def test_diffusers_norms(device, dtype):
    norms = pytest.importorskip("diffusers.models.normalization")
    x = torch.randn(2, 5, 16, device=device).to(dtype)
    for norm in (norms.RMSNorm(16, 1e-6), norms.RMSNorm(16, 1e-6, False), norms.FP32LayerNorm(16)):
        expected = randomised(norm).to(device, dtype)(x)
        fused_norm.fuse(norm)
        with fused_calls(1):
            torch.testing.assert_close(norm(x), expected)


def test_save_pretrained_gives_the_stock_model_back(tmp_path):
    model, inputs = random_model("qwen3", "cpu")
    expected = model(**inputs).logits
    fused_norm.fuse(model).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(**inputs).logits, expected)


@pytest.mark.parametrize(("name", "norms"), [("vit_tiny_patch16_224", 25), ("convnext_atto", 17)])
def test_timm(device, name, norms):
    timm = pytest.importorskip("timm")  # no extra names it: its torchvision must match PyTorch
    model = timm.create_model(name).eval().requires_grad_(False).to(device)
    inputs = {"x": torch.randn(1, 3, 224, 224, device=device)}
    fused = fused_norm.fuse(copy.deepcopy(model))
    # TF32 convolutions would turn a last bit's difference into a thousand times as much.
    with fused_calls(norms), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_agree(fused(**inputs), model(**inputs))


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "kind", "norms", "adds"),
    [
        (BERT, "AutoModel", 25, 25),
        (GPT2, "AutoModelForCausalLM", 25, 0),
        (T5, "AutoModelForSeq2SeqLM", 32, 0),
        (SMOL, "AutoModelForCausalLM", 61, 30),
    ],
)
def test_pretrained_language_models(name, kind, norms, adds):
    model, tokens = load(name, kind, dtype=torch.float32)
    decoder = {"decoder_input_ids": tokens["input_ids"][:, :9]} if name == T5 else {}
    inputs = dict(tokens) | decoder
    exact = model(**inputs)[0]
    fused, output = run_fused(model, inputs, norms, adds)
    assert_agree(output, exact)
    if model.can_generate():
        greedy = dict(tokens) | {"max_new_tokens": 12, "do_sample": False}
        assert torch.equal(fused.generate(**greedy), model.generate(**greedy))
    inputs = dict.fromkeys(["input_ids", *decoder], passages(tokens))
    exact = model(**inputs)[0]
    assert error_ratio(*(m.bfloat16()(**inputs)[0] for m in (fused, model)), exact) < 1.25


@pytest.mark.pretrained
def test_pretrained_vit_on_a_photograph():
    from matplotlib import cbook, image

    photo = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg")))
    pixels = photo.permute(2, 0, 1)[None] / 127.5 - 1
    inputs = {"pixel_values": torch.nn.functional.interpolate(pixels, 224, mode="area")}
    model = transformers.AutoModelForImageClassification.from_pretrained(VIT).requires_grad_(False)
    assert_agree(run_fused(model, inputs, 25, 12)[1], model(**inputs).logits)
