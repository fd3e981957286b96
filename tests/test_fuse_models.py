"""Whole models from transformers and timm, fused in place and as graphs."""

import copy

import pytest
import torch
import transformers
from pretrained import BERT, GPT2, load
from support import fused_calls

import fused_norm
from fused_norm import Report

SMOL, T5, VIT = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
    "google/vit-base-patch16-224",
)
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
# Norms, and the adds that feed one. OLMo 2 adds after its norms; only the last sum is normalised.
FAMILIES = {
    "llama": (5, 4),
    "qwen3": (9, 4),
    "gemma2": (9, 4),
    "gemma3_text": (13, 4),
    "olmo2": (9, 1),
    "cohere": (3, 2),
}


def is_norm(module):
    return type(module).__name__.endswith("Norm")


def random_model(family, device):
    config = transformers.AutoConfig.for_model(family, **SMALL)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for norm in filter(is_norm, model.modules()):
        norm.weight.normal_(0.5, 2)
    return model.to(device), {"input_ids": torch.randint(3, 99, (2, 17), device=device)}


def both_routes(model, inputs, norms, adds):
    """The first output of the fused model and of the fused graph."""
    fused = fused_norm.fuse(copy.deepcopy(model), report=(report := Report()))
    assert sum("Fused" in m._get_name() for m in fused.modules() if is_norm(m)) == norms
    assert not report.left
    with fused_calls(norms):
        eager = fused(**inputs)[0]

    torch.compiler.reset()
    options = {"report": (report := Report())}
    graph = torch.compile(model, backend="fused_norm", options=options)(**inputs)[0]
    found = [what for _, what in report.fused if "norm" in what]
    assert (len(found), sum("add" in what for what in found)) == (norms, adds)
    return fused, (eager, graph)


def assert_agree(outputs, expected):
    for output in outputs:
        torch.testing.assert_close(
            output, expected, rtol=0, atol=2e-5 * float(expected.abs().max())
        )


def distance(a, b):
    return float((a.float() - b).norm())


@pytest.mark.parametrize("family", FAMILIES)
def test_random_models(device, family):
    model, inputs = random_model(family, device)
    exact = model(**inputs).logits
    assert_agree(both_routes(model, inputs, *FAMILIES[family])[1], exact)
    model.bfloat16()
    for output in both_routes(model, inputs, *FAMILIES[family])[1]:
        assert output.dtype == torch.bfloat16
        assert distance(output, exact) < 1.1 * distance(model(**inputs).logits, exact)


def test_save_pretrained_gives_the_stock_model_back(tmp_path):
    model, inputs = random_model("qwen3", "cpu")
    expected = model(**inputs).logits
    fused_norm.fuse(model).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(**inputs).logits, expected)


@pytest.mark.parametrize(
    ("name", "norms", "adds"), [("vit_tiny_patch16_224", 25, 25), ("convnext_atto", 17, 0)]
)
def test_timm(device, name, norms, adds):
    timm = pytest.importorskip("timm")  # no extra names it: its torchvision must match PyTorch
    model = timm.create_model(name).eval().requires_grad_(False).to(device)
    inputs = {"x": torch.randn(1, 3, 224, 224, device=device)}
    fused = fused_norm.fuse(copy.deepcopy(model))
    # TF32 convolutions would turn a last bit's difference into a thousand times as much.
    with fused_calls(norms), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_agree([fused(**inputs)], model(**inputs))


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "kind", "norms", "adds"),
    [
        (BERT, "AutoModel", 25, 25),
        (GPT2, "AutoModelForCausalLM", 25, 25),
        (T5, "AutoModelForSeq2SeqLM", 32, 30),
        (SMOL, "AutoModelForCausalLM", 61, 60),
    ],
)
def test_pretrained_language_models(name, kind, norms, adds):
    model, tokens = load(name, kind, dtype=torch.float32)
    decoder = {"decoder_input_ids": tokens["input_ids"][:, :9]} if name == T5 else {}
    inputs = dict(tokens) | decoder
    exact = model(**inputs)[0]
    fused, outputs = both_routes(model, inputs, norms, adds)
    assert_agree(outputs, exact)
    if model.can_generate():
        greedy = dict(tokens) | {"max_new_tokens": 12, "do_sample": False}
        assert torch.equal(fused.generate(**greedy), model.generate(**greedy))
    ours, theirs = (m.bfloat16()(**inputs)[0] for m in (fused, model))
    assert distance(ours, exact) < 1.25 * distance(theirs, exact)


@pytest.mark.pretrained
def test_pretrained_vit_on_a_photograph():
    from matplotlib import cbook, image

    photo = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg")))
    pixels = photo.permute(2, 0, 1)[None] / 127.5 - 1
    inputs = {"pixel_values": torch.nn.functional.interpolate(pixels, 224, mode="area")}
    model = transformers.AutoModelForImageClassification.from_pretrained(VIT).requires_grad_(False)
    assert_agree(both_routes(model, inputs, 25, 25)[1], model(**inputs).logits)
