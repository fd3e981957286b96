"""Real models' activations, outliers included."""

import pytest
import torch
from pretrained import GPT2, load, recording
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


def test_perplexity_is_the_one_that_transformers_computes():
    model, tokens = load(GPT2, "AutoModelForCausalLM")
    ids = tokens["input_ids"]
    hidden = model.transformer(ids).last_hidden_state
    log_probs = fused_norm.linear_log_prob(hidden[:, :-1], model.lm_head.weight, ids[:, 1:])
    expected = model(ids, labels=ids).loss.exp()
    torch.testing.assert_close((-log_probs.mean()).exp(), expected, rtol=1e-5, atol=0)
