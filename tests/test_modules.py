import copy
import pickle

import pytest
import torch
from support import assert_all_same_bits, assert_same_bits, check, operands, randomised
from torch import nn

import fused_norm


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("LayerNorm", (8,)),
        ("LayerNorm", ((3, 8), 1e-3, True, False)),
        ("LayerNorm", (8, 1e-5, False)),
        ("RMSNorm", (8,)),
        ("RMSNorm", ([3, 8], 1e-3, False)),
    ],
)
def test_drop_ins(device, dtype, name, arguments):
    theirs = getattr(nn, name)(*arguments, device=device, dtype=dtype)
    ours = getattr(fused_norm, name)(*arguments, device=device, dtype=dtype)
    assert repr(ours) == repr(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    ours.load_state_dict(randomised(theirs).state_dict())
    x = torch.randn(2, 3, 8, device=device).to(dtype)
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize(
    ("module", "function", "namesake"),
    [
        (fused_norm.SkipLayerNorm, fused_norm.skip_layer_norm, nn.LayerNorm),
        (fused_norm.SkipRMSNorm, fused_norm.skip_rms_norm, nn.RMSNorm),
    ],
)
def test_skip_modules(device, module, function, namesake):
    x, s, _, _ = operands((3, 8), torch.bfloat16, device).values()
    plain, theirs = module(8, device=device), randomised(namesake(8, device=device))
    plain.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(plain(x.float(), s.float()), theirs(x.float() + s.float()))

    options = {
        "eps": 0.1,
        "skip_scale": 2.0,
        "strict": True,
        "return_sum": True,
        "return_stats": True,
        "weight_offset": 1.0,
        "round_before_weight": True,
        "out_dtype": torch.float16,
    }
    full = randomised(module(8, bias=True, input_bias=True, **options)).to(device)
    assert list(full.state_dict()) == ["weight", "bias", "input_bias"]
    assert all(f"{name}={value}" in repr(full) for name, value in options.items())
    expected = function(x, s, **full.state_dict(), **options)
    for twin in (full, copy.deepcopy(full), pickle.loads(pickle.dumps(full))):
        assert_all_same_bits(twin(x, s), expected)


def test_a_fresh_module_with_an_offset_is_a_bare_norm(device):
    x = torch.randn(3, 8, device=device)
    module = fused_norm.RMSNorm(8, weight_offset=1.0, device=device)
    assert_same_bits(module(x), fused_norm.rms_norm(x, 8))


def test_modulation_and_gate_come_with_the_call(device):
    x, s, gate = torch.randn(3, 2, 5, 8, device=device)
    given = dict(zip(("weight", "bias", "input_scale"), x[:, :3].chunk(3, 1), strict=True))
    options = {"weight_offset": 1.0, "gate_first": True}
    for module, inputs in [
        (fused_norm.SkipLayerNorm, (x, s)),
        (fused_norm.SkipRMSNorm, (x, s)),
        (fused_norm.LayerNorm, (x,)),
        (fused_norm.RMSNorm, (x,)),
    ]:
        actual = module(8, 1e-5, elementwise_affine=False, **options)(*inputs, gate=gate, **given)
        kind = "layer" if "Layer" in module.__name__ else "rms"
        assert_same_bits(actual, check(kind, *inputs, eps=1e-5, gate=gate, **given, **options))


def test_a_static_scale_is_stored_and_stays_float32(device):
    quantize = fused_norm.Quantize(torch.int8, torch.tensor(0.0123))
    module = fused_norm.RMSNorm(8, quantize=quantize).to(device, torch.bfloat16)
    twin = fused_norm.RMSNorm(8, quantize=quantize._replace(scale=torch.tensor(1.0))).to(device)
    twin.load_state_dict(module.state_dict())
    x = torch.randn(3, 8, device=device).bfloat16()
    expected = fused_norm.rms_norm(
        x, 8, quantize=quantize._replace(scale=quantize.scale.to(device))
    )
    for candidate in (module, twin, pickle.loads(pickle.dumps(module))):
        assert_all_same_bits(candidate(x), expected)


def test_refusals():
    with pytest.raises(RuntimeError, match="weight is given, but the module has its own"):
        fused_norm.RMSNorm(8)(torch.ones(8), weight=torch.ones(8))
    with pytest.raises(TypeError, match="SkipRMSNorm: strct is not an option"):
        fused_norm.SkipRMSNorm(8, strct=True)
    with pytest.raises(RuntimeError, match="its last dimension must be hidden_size, 8"):
        fused_norm.SkipRMSNorm(8, elementwise_affine=False)(torch.ones(2, 4), torch.ones(2, 4))
