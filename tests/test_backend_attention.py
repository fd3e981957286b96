"""What the backend hands to PyTorch's attention kernels."""

import pytest
import torch
import torch.nn.functional as F
from graph_support import after_aot, compiled, operators, small_model
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from fused_norm import Report
from fused_norm.fusion import attention, nodes, paddings
from fused_norm.fusion.backend import BackendPass

pytestmark = pytest.mark.usefixtures("no_grad")


def observed(function, device, **settings):
    """The backend's steps without code generation, and a list for each kernel's arguments."""
    kernels = []

    def graph_pass(graph):
        BackendPass(None)(graph)
        found = [n for n in graph.nodes if (nodes.name(n) or "").startswith("_scaled_dot_product")]
        kernels.extend(map(nodes.arguments, found))

    def backend(module, inputs):
        attention.densify_masks(module.graph, device)
        module.recompile()
        return after_aot(graph_pass)(module, inputs)

    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **settings), kernels


def mask_of(kernel):
    return kernel.get("attn_bias") or kernel.get("attn_mask")


def heads_of(kernel):
    return nodes.value(kernel["key"]).shape[1]


def working_dtype(device):
    """CUDA's fastest kernels take only half precision."""
    return torch.float16 if device == "cuda" else torch.float32


def assert_agree(actual, expected):
    assert torch.equal(actual.isnan(), expected.isnan())
    actual, expected = actual.nan_to_num(), expected.nan_to_num()
    error = (actual - expected).float().norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1)
    assert error.max() < (1e-4 if actual.dtype == torch.float32 else 0.02)


FAMILIES = ["llama", "qwen3", "gpt2", "bert"]


@pytest.mark.parametrize(
    ("family", "dynamic"), [*zip(FAMILIES, [True, False, False, True], strict=True)]
)
def test_an_unpadded_batch_has_no_mask_and_no_copy(device, family, dynamic):
    model = small_model(family, device, layers=1).to(working_dtype(device))
    candidate, kernels = observed(model, device, dynamic=dynamic)
    for shape in [(2, 17), (3, 21)][: 1 + dynamic]:
        ids = torch.randint(3, 99, shape, device=device)
        assert_agree(candidate(ids, use_cache=False)[0], model(ids, use_cache=False)[0])
    assert kernels
    for kernel in kernels:
        assert mask_of(kernel) is None and kernel["is_causal"] == (family != "bert")
        assert heads_of(kernel) == (2 if family in ("llama", "qwen3") else 4)


@pytest.mark.parametrize("family", FAMILIES)
def test_padded_batches_stay_right(device, family):
    model = small_model(family, device, layers=2 if family == "llama" else 1)
    model.to(working_dtype(device))
    ids = torch.randint(3, 99, (3, 17), device=device)
    candidate, kernels = observed(model, device)
    for padding in (0, 5):  # the first is no reason to drop the mask
        mask = torch.ones_like(ids)
        mask[0, :padding] = mask[1, 17 - padding :] = 0
        assert_agree(candidate(ids, attention_mask=mask)[0], model(ids, attention_mask=mask)[0])
    assert len(kernels) == model.config.num_hidden_layers
    (shared,) = {mask_of(kernel) for kernel in kernels}
    assert shared is not None
    if device == "cpu":
        assert nodes.value(shared).shape == (3, 1, 1, 17)
        assert kernels[0]["is_causal"] == (family != "bert")
        assert heads_of(kernels[0]) == (2 if family in ("llama", "qwen3") else 4)


PADDINGS = {"none": slice(0), "right": slice(12, None), "gap": slice(3, 9), "left": slice(5)}


@pytest.mark.parametrize(("family", "dynamic"), [("llama", True), ("gpt2", False), ("bert", False)])
def test_a_large_attention_looks_at_its_padding(cuda, monkeypatch, family, dynamic):
    monkeypatch.setattr(paddings, "LEAST_MULTIPLICATIONS", 0)
    model = small_model(family, cuda).half()
    ids = torch.randint(3, 99, (3, 24), device=cuda)
    mask = torch.ones_like(ids)
    # A report keeps caches from skipping the pass.
    candidate = compiled(model, Report(), dynamic=dynamic)

    def run(function):
        return function(ids, attention_mask=mask, use_cache=False)[0]

    run(candidate)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run(candidate)
    for padding, hidden in PADDINGS.items():
        mask.fill_(1)[1, hidden] = 0
        with operators() as events:
            assert_agree(run(candidate), expected := run(model))
        graph.replay()
        assert_agree(captured, expected)
        kernels = [e for e in events if e.name == "aten::_scaled_dot_product_cudnn_attention"]
        if not kernels:
            pytest.skip("PyTorch does not choose cuDNN here")
        rows = kernels[0].input_shapes[3][2:3]
        assert rows == [] if padding == "none" else padding == "left" or rows == [1]


def test_packed_sequences_stay_apart(device):
    model = small_model("llama", device, layers=1).to(working_dtype(device))
    ids = torch.randint(3, 99, (1, 17), device=device)
    candidate, kernels = observed(model, device)
    for lengths in ([17], [6, 11]):
        positions = torch.cat([torch.arange(n, device=device) for n in lengths])[None]
        alone = torch.cat([model(part)[0] for part in ids.split(lengths, 1)], 1)
        assert_agree(candidate(ids, position_ids=positions, use_cache=False)[0], alone)
    assert len(kernels) == 1 and mask_of(kernels[0]) is not None


def lowest(kept, x):
    """float16's lowest is too high to hide any logit."""
    low = -torch.inf if x.dtype == torch.float16 else torch.finfo(x.dtype).min
    return torch.where(kept, x.new_full((), 0), x.new_full((), low))


# Of the queries' and the keys' positions and a tensor: the mask, and whether it can go.
MASKS = {
    "causal": (lambda q, k, x: k <= q, True),
    "tril": (lambda q, k, x: torch.ones(9, 9, dtype=torch.bool, device=x.device).tril(), True),
    "additive": (lambda q, k, x: lowest(~(k > q), x), True),
    "aligned": (lambda q, k, x: F.pad(lowest(k <= q, x), (0, 7))[:, :9].expand(2, 4, 9, 9), True),
    "wide window": (lambda q, k, x: (k <= q) & (q - k < 9), True),
    "all true": (lambda q, k, x: (q >= 0).expand(9, 9), True),
    "window": (lambda q, k, x: (k <= q) & (q - k < 8), False),
    "one ahead": (lambda q, k, x: k <= q + 1, False),
    "no diagonal": (lambda q, k, x: k < q, False),
    "additive, no diagonal": (lambda q, k, x: lowest(k < q, x), False),
    "reversed": (lambda q, k, x: (k >= q).mT.flip(0), False),
    "prefix": (lambda q, k, x: (k <= q) | (k < 2), False),
    "ones are added": (lambda q, k, x: (k <= q).to(x.dtype), False),
    "all but the last": (lambda q, k, x: (k < 8) & (q >= 0), False),
    "some queries": (lambda q, k, x: (x[0, 0, :, :1] > 0).expand(9, 9), False),
    "causal and data": (lambda q, k, x: (k <= q) & (x[:, :1, :, :9] > 0), False),
    "wrapped index": (lambda q, k, x: k[0][k - 1] <= q, False),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_goes_only_if_it_is_proved_needless(device, name):
    build, needless = MASKS[name]

    def function(x, key):
        positions = torch.arange(9, device=device)
        mask = build(positions[:, None], positions[None], x)
        key = key.repeat_interleave(2, 1)
        return F.scaled_dot_product_attention(x, key, key, mask)

    x, key = (torch.randn(2, n, 9, 16, device=device).to(working_dtype(device)) for n in (4, 2))
    candidate, kernels = observed(function, device)
    assert_agree(candidate(x, key), function(x, key))
    assert (mask_of(kernels[0]) is None) == needless


def test_through_inductor(device):
    def function(x, key, padding):
        positions = torch.arange(9, device=device)
        causal = positions <= positions[:, None]
        key = key.repeat_interleave(2, 1)
        masks = causal, causal & padding, (positions[:, None] >= 0).expand(9, 9)
        return [F.scaled_dot_product_attention(x, key, key, mask) for mask in masks]

    x, key = (torch.randn(2, n, 9, 16, device=device).to(working_dtype(device)) for n in (4, 2))
    padding = torch.rand(2, 1, 1, 9, device=device) < 0.6
    candidate = compiled(function)
    candidate(x, key, padding)
    with operators() as events:
        results = candidate(x, key, padding)
    for actual, expected in zip(results, function(x, key, padding), strict=True):
        assert_agree(actual, expected)
    assert sum(event.name.startswith("aten::_scaled_dot_product") for event in events) == 3


def test_a_kernel_that_the_program_chooses_is_kept(device):
    kernel = SDPBackend.EFFICIENT_ATTENTION if device == "cuda" else SDPBackend.FLASH_ATTENTION

    def function(x):
        positions = torch.arange(16, device=device)
        with sdpa_kernel(kernel):
            return F.scaled_dot_product_attention(x, x, x, positions <= positions[:, None])

    x = torch.randn(2, 4, 16, 16, device=device).to(working_dtype(device))
    candidate = compiled(function)
    candidate(x)
    with operators() as events:
        result = candidate(x)
    assert_close(result, function(x), rtol=0, atol=0)
    (event,) = (e for e in events if e.name.startswith("aten::_scaled_dot_product"))
    assert sum(shape[-2:] == [16, 16] for shape in event.input_shapes) == 4  # with the mask
