"""What users store must open in every later release."""

import pickle
from pathlib import Path

import pytest
import torch
from fuse_support import fused_norms
from stored.write import models
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_leaves

import fused_norm

FOLDER = Path(__file__).parent / "stored" / "0.1.0"
NORM = (
    "Tensor? weight, Tensor? bias, float? eps, SymInt[]? normalized_shape, bool centered, "
    "Tensor? input_bias=None, float skip_scale=1., bool strict=False, bool return_sum=False, "
    "bool return_stats=False, float weight_offset=0., bool round_before_weight=False, "
    "ScalarType? out_dtype=None, Tensor? input_scale=None, Tensor? gate=None, "
    "bool gate_first=False, ScalarType? code_dtype=None, Tensor? code_scale=None, "
    "int? group_size=None"
)
SOFTMAX = (
    "float scale=1., Tensor? bias=None, Tensor? mask=None, bool is_causal=False, bool log=False"
)
HEAD = (
    "Tensor? bias=None, float scale=1., float? softcap=None, float temperature=1., "
    "Tensor? temperatures=None"
)
# The calls that exported programs may hold. Never edit one: add the new schema beside it.
RELEASED_SCHEMAS = [
    f"norm(Tensor input, Tensor? skip, {NORM}) -> Tensor[]",
    f"norm_(Tensor(a!) input, Tensor(b!) skip, {NORM}) -> (Tensor, Tensor)",
    f"norm_out(Tensor(a!) out, Tensor input, Tensor? skip, {NORM}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    f"softmax(Tensor input, int dim, {SOFTMAX}, ScalarType? dtype=None, "
    "bool empty_is_nan=False) -> Tensor[]",
    f"gemm_softmax(Tensor a, Tensor b, {SOFTMAX}, ScalarType? out_dtype=None, "
    "bool return_stats=False, bool empty_is_nan=False) -> Tensor[]",
    "linear_log_prob(Tensor input, Tensor weight, Tensor target, Tensor? bias=None, "
    "float scale=1., int ignore_index=-100, bool return_entropy=False, int first_index=0, "
    "int? vocabulary=None) -> Tensor[]",
    f"norm_skip_(Tensor(a!)? out, Tensor input, Tensor(b!) skip, {NORM}, "
    "bool column_major_scales=False, Tensor? cos=None, Tensor? sin=None, bool interleaved=False) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    "norm_linear(Tensor input, Tensor[] weights, Tensor?[] biases, Tensor?[] cos, Tensor?[] sin, "
    "Tensor?[] head_norm_weights, str? norm=None, Tensor? norm_weight=None, "
    "Tensor? norm_bias=None, float? eps=None, float weight_offset=0., str? activation=None, "
    "bool gated=False, int? head_size=None, bool interleaved=False) -> Tensor[]",
    f"linear_top_k(Tensor input, Tensor weight, int k, {HEAD}, bool partial=False, "
    "bool round_logits=False) -> Tensor[]",
    f"linear_sample(Tensor input, Tensor weight, Tensor randomness, {HEAD}, int? top_k=None, "
    "bool partial=False) -> Tensor[]",
    "linear_skip(Tensor input, Tensor weight, Tensor skip, Tensor? bias=None) -> Tensor[]",
]


@pytest.mark.parametrize("text", RELEASED_SCHEMAS, ids=lambda text: text.split("(")[0])
def test_operators_accept_released_calls(text):
    schema = getattr(torch.ops.fused_norm, text.split("(")[0]).default._schema
    assert schema.is_backward_compatible_with(torch._C.parse_schema(f"fused_norm::{text}"))


def test_pickles_of_fused_modules_find_their_constructor():
    norm = pickle.loads(
        b"cfused_norm.fusion.modules\n_restore\n(ctorch.nn.modules.normalization\nRMSNorm\ntR."
    )
    assert isinstance(norm, torch.nn.RMSNorm) and norm._get_name() == "FusedRMSNorm"


def test_pickles_find_the_functions_that_a_model_holds():
    norms = ["layer_norm", "rms_norm"]
    names = {
        "norms": [*norms, *(f"skip_{name}{end}" for name in norms for end in ("", "_"))],
        "softmaxes": ["softmax", "log_softmax", "gemm_softmax", "linear_log_prob"],
    }
    for module, functions in names.items():
        for name in functions:
            stored = f"cfused_norm.{module}\n{name}\n.".encode()
            assert pickle.loads(stored) is getattr(fused_norm, name)


def assert_gives_stored_results(name, module, device):
    arguments, expected = torch.load(FOLDER / "calls.pt", device)[name]
    with torch.no_grad():
        actual = module(*(tensor.clone() for tensor in arguments))
    torch.testing.assert_close(tree_leaves(actual), tree_leaves(expected))


def test_pickled_modules(device):
    modules = torch.load(FOLDER / "pickles.pt", device, weights_only=False)
    assert modules.keys() == models().keys()
    for name, module in modules.items():
        assert_gives_stored_results(name, module, device)
        assert_gives_stored_results(name, pickle.loads(pickle.dumps(module)), device)
    block = modules["fused block"]
    with fused_norms(3, adds=3):
        assert_gives_stored_results("fused block", block, device)
    with fused_norms(0, adds=0):
        assert_gives_stored_results("fused block", fused_norm.unfuse(block), device)


def test_state_dicts(device):
    states = torch.load(FOLDER / "state_dicts.pt")
    for name, (module, _) in models().items():
        module.load_state_dict(states[name], strict=True)
        assert_gives_stored_results(name, module.to(device), device)


def test_exported_operators(device):
    program = torch.export.load(FOLDER / "operators.pt2")
    place = torch.empty(0, device=device).device
    assert_gives_stored_results("operators", move_to_device_pass(program, place).module(), device)


def test_exported_block():
    """Its views rely on the layout of the CPU's attention."""
    block = torch.export.load(FOLDER / "block.pt2").module()
    with fused_norms(3, adds=3):
        assert_gives_stored_results("block", block, "cpu")


def test_a_static_scale_keeps_its_key():
    module = fused_norm.RMSNorm(4, quantize=fused_norm.Quantize(torch.int8, torch.ones(1)))
    assert list(module.state_dict()) == ["weight", "quantize_scale"]


@pytest.mark.parametrize("module", [fused_norm.SkipLayerNorm, fused_norm.SkipRMSNorm])
def test_state_dict_keys(module):
    state = module(4, bias=True, input_bias=True).state_dict()
    assert {k: v.shape for k, v in state.items()} == dict.fromkeys(
        ["weight", "bias", "input_bias"], (4,)
    )
