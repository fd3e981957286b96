"""The kernels of a decode step: linear layers for 1 to 64 rows, and attention over a cache."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_bits, forced_gemm_plan, refused
from test_linear import ACTIVATIONS, check, check_skip, halves, layers

import fused_norm
from fused_norm import _C

bf16 = torch.bfloat16
ROWS = [1, 3, 8, 9, 16, 23, 33, 64]
# (k, n): one step and one group; a short last stage; several tasks for each block; a wide norm.
SHAPES = [(8, 1), (72, 24), (1000, 4104), (3080, 264), (136, 40_001), (2048, 8200), (8200, 16)]
cached_attention = torch.ops.fused_norm.cached_attention


def conv1d(weight):
    """The same values, as GPT-2 stores them."""
    return weight.T.contiguous().T


@halves
@pytest.mark.parametrize(("k", "n"), SHAPES)
@pytest.mark.parametrize("transposed", [False, True])
def test_values(cuda, dtype, k, n, transposed):
    n = -(-n // 8) * 8 if transposed else n
    x, skip, weights, biases = layers(64, k, [n, n, 40], dtype, cuda)
    weights = [conv1d(weight) if transposed else weight for weight in weights]
    norm_weight, norm_bias = torch.randn(2, k).to(x)
    for index, m in enumerate(ROWS):
        activation = ACTIVATIONS[index % len(ACTIVATIONS)]
        with forced_gemm_plan(cuda, kind="decode"):
            check_skip(x[:m], weights[0], skip[:m], biases[0])
            check("layer", x[:m] + 1, weights, [None, *biases[1:]], norm_weight, norm_bias)
            options = {"activation": activation, "gated": True, "weight_offset": 1.0}
            check("rms", x[:m], weights[:2], biases[:2], norm_weight, **options)
            check(None, x[:m], weights[:1], activation=activation)


@halves
@pytest.mark.parametrize(
    ("k", "n"), [(136, 40_000), (768, 2304), (2048, 520), (4096, 6144), (8000, 72)]
)
def test_a_rows_bits_are_the_same_in_any_batch(cuda, dtype, kind, k, n):
    x, skip, weights, _ = layers(64, k, [n, n], dtype, cuda)
    x[1] += 100
    x[2] *= 1e30 if dtype == bf16 else 1e3
    x[5::2] = torch.nan
    parameters = torch.randn(1 if kind == "rms" else 2, k).to(x)
    function = getattr(fused_norm, f"{kind}_norm_linear")

    def results(rows):
        return (
            function(x[rows], *parameters, weights, activation="silu", gated=True),
            fused_norm.linear_skip(x[rows], weights[0], skip[rows]),
        )

    whole = results(slice(None))
    normalized = getattr(fused_norm, f"{kind}_norm")(x, k, *parameters)
    assert_same_bits(
        fused_norm.linear(normalized, weights, activation="silu", gated=True), whole[0]
    )
    assert whole[0][4::2].isfinite().all()
    for rows in [*(slice(m) for m in range(1, 64)), slice(6, 7), slice(2, None, 2)]:
        for part, expected in zip(results(rows), whole, strict=True):
            assert_same_bits(part, expected[rows])


@pytest.mark.parametrize(
    "plan", [{"stages": 1}, {"groups": 2, "m_blocks": 3}, {"groups": 4, "stages": 8}], ids=str
)
def test_tiles_and_stages_change_no_bit(cuda, plan):
    x, skip, (weight,), _ = layers(64, 4104, [20_000], bf16, cuda)
    for m in (1, 16, 64):
        expected = fused_norm.linear_skip(x[:m], weight, skip[:m])
        with forced_gemm_plan(cuda, kind="decode", **plan):
            result = torch.ops.fused_norm.linear_skip(x[:m], weight, skip[:m], None, True)[0]
        assert_same_bits(result, expected)


def test_a_chain_sees_weights_that_the_kernel_before_wrote(cuda):
    x, _, (weight,), _ = layers(64, 1024, [1024], bf16, cuda)

    def step():
        scale = fused_norm.linear(x[0], weight)
        fresh = fused_norm.rms_norm(weight, 1024, scale)
        last = fused_norm.linear(x, fresh)
        last = fused_norm.rms_norm_linear(x, last[0], last.repeat(16, 1))
        return fused_norm.rms_norm_linear(x[:2], last[0], last)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step()
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert_same_bits(result, step())


def attention_arguments(
    device, dtype, batch, groups, size, tokens, length, width, pairs, norm=True
):
    def new(*shape):
        return torch.randn(shape, device=device).to(dtype)

    positions = torch.arange(tokens, device=device) + (length - tokens) * 2 // 3
    slots = torch.arange(length, device=device)
    padding = torch.arange(batch, device=device)[:, None, None, None] * 7 % (positions[0] + 1)
    angles = torch.randn(batch, 1, tokens, pairs, device=device)
    return {
        "keys": new(batch, groups, length, width),
        "values": new(batch, groups, length, width),
        "query": new(batch, tokens, groups * size, width).transpose(1, 2),
        "key": new(batch, tokens, groups, width).transpose(1, 2),
        "value": new(batch, groups, tokens, width),
        "positions": positions,
        "mask": (slots <= positions[:, None]) & (slots >= padding) & (slots % 100 != 50),
        "scale": width**-0.5,
        **({"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)} if pairs else {}),
        **({"query_weight": new(width), "key_weight": new(width), "eps": 0.1} if norm else {}),
    }


def exact_attention(keys, values, query, key, value, positions, mask, scale, **steps):
    """The result in float64, from rounded queries and keys, and the two caches."""

    def prepared(heads, weight):
        x = heads.double()
        if weight is not None:
            x = F.rms_norm(x, weight.shape, weight.double(), steps["eps"])
        if "cos" in steps:
            cos, sin = steps["cos"].double(), steps["sin"].double()
            a, b, rest = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
            x = torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)
        return x.to(heads.dtype)

    keys = keys.index_copy(2, positions, prepared(key, steps.get("key_weight")))
    values = values.index_copy(2, positions, value)
    wide = (each.double() for each in (prepared(query, steps.get("query_weight")), keys, values))
    result = F.scaled_dot_product_attention(*wide, mask, scale=scale, enable_gqa=True)
    return result.transpose(1, 2), keys, values


# Batch, groups, heads in a group, tokens, length, head size, pairs, QK-norm.
ATTENTIONS = [
    (1, 1, 1, 1, 1, 8, 0, False),
    (3, 2, 2, 1, 37, 16, 6, False),
    (2, 8, 2, 1, 1024, 128, 64),
    (2, 2, 7, 3, 600, 64, 32, False),
    (2, 1, 12, 2, 300, 80, 20),
    (2, 1, 4, 1, 2100, 256, 120),
    (1, 1, 3, 1, 70_000, 32, 0, False),
    (1, 2, 2, 20, 64, 20, 5),  # which the kernel does not take
]


@halves
@pytest.mark.parametrize("sizes", ATTENTIONS, ids=str)
def test_attention(device, dtype, sizes):
    given = attention_arguments(device, dtype, *sizes)
    for mask in (given["mask"], None):
        exact, keys, values = exact_attention(**given | {"mask": mask})
        result = cached_attention(**given | {"mask": mask})
        unit = torch.finfo(dtype).eps
        assert ((result - exact).norm(dim=-1) <= 2 * unit * exact.norm(dim=-1)).all()
        torch.testing.assert_close(given["keys"], keys, rtol=unit, atol=4 * unit)
        assert_same_bits(given["values"], values)


def test_attention_keeps_its_rows_apart(cuda):
    given = attention_arguments(cuda, bf16, 64, 2, 4, 1, 700, 128, 64)
    rows = {key for key, each in given.items() if torch.is_tensor(each) and each.dim() == 4}
    clean = {key: each.clone() if key in rows else each for key, each in given.items()}
    expected = cached_attention(**clean)
    for role in ("query", "key", "value"):
        given[role][1::2] = torch.nan
    given["values"][:, :, 600:] = torch.nan  # masked
    given["mask"][2] = False
    expected[2] = 0
    for m in (1, 2, 17, 64):
        result = cached_attention(**{k: v[:m] if k in rows else v for k, v in given.items()})
        assert_same_bits(result[::2], expected[:m:2])
        assert result[1::2].isnan().all()
    assert_same_bits(given["keys"][::2], clean["keys"][::2])


def test_attention_sees_a_mask_that_the_kernel_before_wrote(cuda):
    given = attention_arguments(cuda, bf16, 1, 2, 2, 1, 1024, 64, 0)
    x, _, (weight,), _ = layers(1, 16384, [512], bf16, cuda)

    def mask():
        return fused_norm.linear(x, weight, activation="relu").view(torch.bool)

    cached_attention(**given | {"mask": mask()})
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = cached_attention(**given | {"mask": mask()})
    for _ in range(10):
        x.normal_()
        graph.replay()
        settled = mask().view(torch.uint8) != 0
        assert_same_bits(result, cached_attention(**given | {"mask": settled}))


def test_a_position_outside_the_cache_writes_nothing(cuda):
    given = attention_arguments(cuda, bf16, 2, 2, 2, 1, 600, 64, 0)
    before = given["keys"].clone()
    assert cached_attention(**given | {"positions": torch.tensor([600]).to(cuda)}).isnan().all()
    assert_same_bits(given["keys"], before)


def test_attention_without_clusters(cuda):
    given = attention_arguments(cuda, bf16, 2, 2, 2, 1, 3000, 64, 0)
    exact, *_ = exact_attention(**given)
    request = _C.GemmRequest()
    request.m_blocks, request.slices = 1, 8
    _C.request_gemm_plan(request)
    try:
        assert (cached_attention(**given) - exact).norm() < 0.005 * exact.norm()
    finally:
        _C.request_gemm_plan(_C.GemmRequest())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": torch.ones(2, 2, 1, 8).bfloat16()}, "key has shape [2, 2, 1, 8]"),
        ({"mask": torch.ones(9)}, "mask has dtype float32; it must be bool"),
        ({"positions": torch.tensor([1, 2])}, "positions has shape [2]"),
        ({"values": torch.ones(1).bfloat16().expand(2, 2, 9, 16)}, "values overlaps itself"),
    ],
    ids=["key", "mask", "positions", "values"],
)
def test_bad_attention(change, message):
    given = attention_arguments("cpu", bf16, 2, 2, 2, 1, 9, 16, 0)
    before = given["keys"].clone()
    with refused("cached_attention", message):
        cached_attention(**given | change)
    assert_same_bits(given["keys"], before)
