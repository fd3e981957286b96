"""Real models' activations, outliers included."""

import pytest
import torch
from pretrained import recording
from support import check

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
