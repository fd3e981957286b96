"""Real models' activations, outliers included."""

import pytest
import torch
import transformers
from pretrained import BERT, GPT2, SMOL, error_ratio, load, passages, recording
from support import check, check_gemm

import fused_norm
from fused_norm import reference

pytestmark = pytest.mark.pretrained


@pytest.mark.parametrize("name", ["bert norms", "gpt2 norms"])
def test_every_residual_norm_of_a_model(device, dtype, name):
    cases = recording(name)
    assert len(cases) == 24
    for case in cases:
        tensors = {k: case[k].to(device, dtype) for k in ("input", "skip", "weight", "bias")}
        check("rms", **tensors, eps=case["eps"])
        for strict in (False, True):
            result = check("layer", **tensors, eps=case["eps"], strict=strict)
        if dtype == torch.float32:
            torch.testing.assert_close(result.cpu(), case["output"])


def test_attention_maps_are_closer_to_float64_than_the_models_own(device):
    layers = recording("gpt2 attention")
    assert len(layers) == 12
    for layer in layers:
        q, k, theirs = (layer[name].to(device) for name in ("queries", "keys", "maps"))
        options = {"scale": q.shape[-1] ** -0.5, "is_causal": True}
        ours = check_gemm(q, k.mT, **options)
        exact = reference.gemm_softmax(q, k.mT, **options).result.value
        assert (ours - exact).norm() < (theirs - exact).norm() < 0.2 * exact.norm()


def test_perplexity_and_top_5_against_float64():
    model, tokens = load(GPT2, "AutoModelForCausalLM")
    ids, head = tokens["input_ids"], model.lm_head.weight
    hidden = model.transformer(ids).last_hidden_state[:, :-1]
    logs = (hidden.double() @ head.double().T).log_softmax(-1)
    exact = logs.gather(-1, ids[:, 1:, None]).mean().neg().exp().item()
    assert model(ids, labels=ids).loss.exp().item() == pytest.approx(exact, rel=1e-3)
    log_probs = fused_norm.linear_log_prob(hidden, head, ids[:, 1:])
    assert log_probs.mean().neg().exp().item() == pytest.approx(exact, rel=1e-5)
    best, indices = fused_norm.linear_top_k(hidden, head, 5)
    assert torch.equal(indices, logs.topk(5).indices)
    torch.testing.assert_close(best, logs.topk(5).values.float(), rtol=0, atol=2e-4)


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize("name", [GPT2, BERT, SMOL])
def test_the_backend_is_as_close_to_float32_as_stock(device, name):
    model, tokens = load(name, "AutoModelForMaskedLM" if name == BERT else "AutoModelForCausalLM")
    ids = passages(tokens).to(device)
    ids = ids.repeat(64, 1) if device == "cuda" else ids  # enough rows for the fused GEMMs
    exact = model.to(device, torch.float32)(ids).logits
    compiled = torch.compile(
        model.bfloat16(), backend="fused_norm", options={"report": (report := fused_norm.Report())}
    )
    ratio = error_ratio(compiled(ids).logits, model(ids).logits, exact)
    print(f"{name}: {len(report.fused)} fused, {len(report.left)} left, error ratio {ratio:.2f}")
    assert len(report.fused) >= 2 * model.config.num_hidden_layers and ratio < 1.05


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_generated_logits_are_as_close_to_float32_as_stock(cuda, name):
    model, tokens = load(name, "AutoModelForCausalLM")
    ids = passages(tokens).to(cuda)
    model.to(cuda, torch.bfloat16)
    options = {"min_new_tokens": 24, "max_new_tokens": 24, "do_sample": False}
    options |= {"attention_mask": torch.ones_like(ids), "cache_implementation": "static"}
    config = transformers.CompileConfig(backend="fused_norm")
    output = model.generate(
        ids, **options, compile_config=config, output_logits=True, return_dict_in_generate=True
    )
    # The first token's logits come from the prompt's pass, which is not compiled.
    ours, text = torch.stack(output.logits[1:], 1), output.sequences[:, :-1]
    stock = model(text).logits[:, -23:]
    ratio = error_ratio(ours, stock, model.float()(text).logits[:, -23:])
    print(f"{name}: error ratio {ratio:.2f}")
    assert ratio < 1.05
