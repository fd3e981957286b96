"""`rotary=` on the norms, and with QK-norm on norm + linear."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    DTYPES,
    NORM,
    SKIP_NORM_,
    Function,
    Guarded,
    assert_all_same_bits,
    assert_same_bits,
    assert_within_contract,
    check,
    check_codes,
    draw_tensor,
    forced_gemm_plan,
    operands,
    randomised,
    refused,
    run,
)
from test_linear import every_plan, halves, layers
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import fused_norm
from fused_norm import _C, Quantize, Rotary, _arithmetic, reference

pairings = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


def tables(positions, turned, interleaved=False, dtype=torch.float32):
    frequencies = 10000 ** -(torch.arange(0, turned, 2, device=positions.device) / turned)
    angles = positions[..., None] * frequencies
    return Rotary(angles.cos().to(dtype), angles.sin().to(dtype), interleaved)


@pytest.mark.parametrize(
    ("width", "interleaved", "expected"),
    [
        (4, False, [-0.724495, 0.715655, 0.899133, 1.467823]),
        (4, True, [-0.417233, 0.701843, 1.080785, 1.471475]),
        (
            8,
            False,
            [-0.392912, 0.388118, 0.487623, 0.796039, 0.990148, 1.188177, 1.386207, 1.584236],
        ),
    ],
)
def test_known_values(device, width, interleaved, expected):
    x = torch.arange(1.0, width + 1, device=device)
    rotary = tables(x.new_tensor(1), 4, interleaved)
    identity = torch.eye(width, device=device)
    for result in (
        fused_norm.rms_norm(x, width, eps=0.0, rotary=rotary),
        fused_norm.rms_norm_linear(x, None, identity, eps=0.0, rotary=rotary, head_size=width),
        reference.norm(x, eps=0.0, centered=False, rotary=rotary).result.value,
    ):
        assert result.tolist() == pytest.approx(expected, abs=2e-6)


@pairings
@pytest.mark.parametrize(("width", "turned"), [(2, 2), (128, 128), (80, 32), (67, 66), (64, 0)])
def test_a_position_for_each_row(device, dtype, kind, interleaved, width, turned):
    tensors = operands((3, 5, 4, width), dtype, device, kind)
    positions = torch.randint(5000, (3, 5, 1), device=device)
    for table_dtype in (dtype, torch.float32):
        check(kind, **tensors, rotary=tables(positions, turned, interleaved, table_dtype))


@settings(max_examples=40)
@given(data=st.data())
def test_any_layout_gives_the_bits_of_a_clean_one(device, data):
    shape = [data.draw(st.integers(1, 9)) for _ in range(2)] + [data.draw(st.integers(2, 200))]
    dtype, pairs = data.draw(DTYPES), data.draw(st.integers(1, shape[-1] // 2))
    x, out = (draw_tensor(data, shape, dtype, device) for _ in range(2))
    table = [*shape[data.draw(st.integers(0, 2)) : -1], pairs]
    cos, sin = (draw_tensor(data, table, data.draw(DTYPES), device) for _ in range(2))
    interleaved = data.draw(st.booleans())
    clean = Rotary(cos.contiguous(), sin.contiguous(), interleaved)
    run("rms", x, rotary=Rotary(cos, sin, interleaved), out=out)
    assert_same_bits(out, check("rms", x.contiguous(), rotary=clean))


@pairings
@pytest.mark.parametrize("shape", [(3, 300_000), (70_000, 8)], ids=str)
def test_wide_and_many_rows_in_float64_too(device, interleaved, shape):
    rotary = tables(torch.arange(shape[0], device=device), shape[1] - 2, interleaved)
    for dtype in (torch.bfloat16, torch.float64):
        check("rms", torch.randn(shape, device=device).to(dtype), rotary=rotary)


@pairings
def test_in_place_writes_nothing_else(device, dtype, kind, interleaved):
    tensors = operands((6, 3, 40), dtype, device, kind)
    rotary = tables(torch.arange(6, device=device)[:, None], 24, interleaved)
    expected = run(kind, **tensors, return_sum=True, rotary=rotary)
    guarded = [Guarded(tensors.pop(name), 1, 3) for name in ("input", "skip")]
    outputs = SKIP_NORM_[kind](*(each.tensor for each in guarded), **tensors, rotary=rotary)
    assert_all_same_bits(outputs, expected)
    for each in guarded:
        each.assert_bands_untouched()


def test_beside_each_other_option(device, dtype, kind):
    x, skip, weight, *_ = operands((5, 2, 32), dtype, device, kind).values()
    rotary = tables(torch.arange(5, device=device)[:, None], 24)
    for options in [
        {"skip": skip[0, 0, 0]},
        {"input_bias": weight[0], "input_scale": weight[1]},
        {"skip": skip.float(), "skip_scale": 0.5, "strict": True},
        {"weight": weight, "weight_offset": 1.0, "round_before_weight": True},
        {"gate": skip, "gate_first": True},
        {"gate": skip, "out_dtype": torch.float32},
    ]:
        check(kind, x, rotary=rotary, **options)
        if "out_dtype" not in options:
            check_codes(kind, x, rotary=rotary, quantize=Quantize(torch.int8), **options)


def test_quantised(device, dtype, kind):
    tensors = operands((5, 2, 64), dtype, device, kind)
    rotary = tables(torch.arange(5, device=device)[:, None], 48)
    scales = torch.rand(5, 1, 1, device=device) / 10 + 0.01
    for quantize in [
        Quantize(torch.int8),
        Quantize(torch.float8_e4m3fn, group_size=32),
        Quantize(torch.float8_e5m2, scales),
        Quantize(torch.int8, scales[0, 0, 0]),
    ]:
        check_codes(kind, **tensors, quantize=quantize, rotary=rotary)


def test_a_norm_over_all_heads_turns_each(device, kind):
    x = torch.randn(5, 3, 16, device=device)
    rotary = tables(torch.arange(5, device=device)[:, None], 16)
    result = NORM[kind](x, (3, 16), rotary=rotary)
    q = NORM[kind](x, (3, 16))
    cos, sin = (table[:, 0].repeat(1, 2) for table in rotary[:2])
    torch.testing.assert_close(result, apply_rotary_pos_emb(q, q, cos, sin)[0])
    codes, scale = NORM[kind](x, (3, 16), rotary=rotary, quantize=Quantize(torch.int8))
    assert scale.shape == (5, 1, 1) and ((codes * scale - result).abs() <= 0.501 * scale).all()


def test_jagged_tokens_have_their_own_positions(device):
    x = torch.randn(7, 2, 8, device=device)
    rotary = tables(torch.tensor([0, 1, 2, 0, 1, 2, 3], device=device)[:, None], 8)
    offsets = torch.tensor([0, 3, 7], device=device)
    nested = [torch.nested.nested_tensor_from_jagged(t, offsets) for t in (x, *rotary[:2])]
    result = fused_norm.rms_norm(nested[0], 8, rotary=Rotary(*nested[1:]))
    assert_same_bits(result.values(), fused_norm.rms_norm(x, 8, rotary=rotary))


def projections(dtype, device):
    x = torch.randn(2, 9, 48, device=device).to(dtype)
    weights = [(torch.randn(n, 48, device=device) / 7).to(dtype) for n in (64, 32, 32)]
    return x, weights, [*(torch.rand(2, 16, device=device) + 0.5).to(dtype), None]


def test_qwen3s_attention_inputs(device, dtype):
    x, weights, head_weights = projections(dtype, device)
    rotary = tables(torch.randint(999, (2, 9), device=device), 16, dtype=dtype)

    def stock(x):
        y = F.rms_norm(x, [48], eps=1e-6)
        q, k, v = (F.linear(y, w.to(x)).unflatten(-1, (-1, 16)) for w in weights)
        q, k = (
            F.rms_norm(t, [16], w.to(x), 1e-6) for t, w in zip((q, k), head_weights, strict=False)
        )
        cos, sin = (table.to(x).repeat(1, 1, 2) for table in rotary[:2])
        return torch.cat([*apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=2), v], -2).flatten(
            -2
        )

    heads = {"rotary": rotary, "head_size": 16, "head_norm_weight": head_weights}
    result = torch.cat(fused_norm.rms_norm_linear(x, None, weights, eps=1e-6, **heads), -1)
    exact = stock(x.double())
    torch.testing.assert_close(result, exact.to(dtype), rtol=0.03, atol=0.03)
    assert (result - exact).norm() <= (1.2 if dtype == torch.float32 else 1) * (
        stock(x) - exact
    ).norm()


@pairings
def test_a_rotary_for_each_weight(device, dtype, interleaved):
    x, weights, head_weights = projections(dtype, device)
    rotaries = [None, *(tables(torch.arange(9, device=device), n, interleaved) for n in (8, 16))]
    options = {"eps": 1e-5, "head_size": 16, "weight_offset": 1.0}
    results = fused_norm.layer_norm_linear(
        x, x[0, 0], None, weights, rotary=rotaries, head_norm_weight=head_weights, **options
    )
    options |= {name: [r and getattr(r, name) for r in rotaries] for name in ("cos", "sin")}
    options |= {"norm": "layer", "norm_weight": x[0, 0], "interleaved": interleaved}
    expected = reference.norm_linear(x, weights, head_norm_weights=head_weights, **options)
    for result, wanted in zip(results, expected, strict=True):
        assert_within_contract(result, wanted)
    assert fused_norm.linear(x[:0], weights, rotary=rotaries, head_size=16)[1].shape == (0, 9, 32)


def check_heads(x, weights, biases, rotaries, head_weights, size, **options):
    """A pass gives the row kernels' bits. The epilogue rounds once, and is held to the contract."""
    results = fused_norm.linear(
        x,
        weights,
        biases,
        rotary=rotaries,
        head_size=size,
        head_norm_weight=head_weights,
        **options,
    )
    plain = fused_norm.linear(x, weights, biases)
    lists = {name: [r and getattr(r, name) for r in rotaries] for name in ("cos", "sin")}
    lists["interleaved"] = any(r and r.interleaved for r in rotaries)
    expected = reference.norm_linear(
        x, weights, biases or (), head_norm_weights=head_weights, head_size=size, **lists, **options
    )
    for result, wanted, given_, rotary, weight in zip(
        results, expected, plain, rotaries, head_weights, strict=True
    ):
        heads = given_.unflatten(-1, (-1, size))
        if weight is not None:
            heads = check("rms", heads, weight=weight, **options)
        if rotary is not None:
            cos, sin = (table.unsqueeze(-2) for table in rotary[:2])
            heads = _arithmetic.turn(heads.float(), cos, sin, rotary.interleaved).to(x.dtype)
        if wanted.error(result) > 1 or _C.last_gemm_plan().kind.name == "workspace":
            assert_same_bits(result, heads.flatten(-2))


@every_plan
@halves
@pairings
@pytest.mark.parametrize(("size", "turned"), [(16, 16), (64, 64), (128, 128), (256, 256), (80, 32)])
def test_heads_in_every_kernel(device, plan, dtype, interleaved, size, turned):
    x, _, weights, biases = layers(150, 72, [5 * size, size, size], dtype, device)
    x, (q_norm, k_norm) = x.view(2, 75, 72), torch.randn(2, size).to(x)
    positions = torch.randint(5000, (2, 75), device=device)
    shared, own = (
        tables(positions[0], turned, interleaved, dtype),
        tables(positions, turned, interleaved),
    )
    with forced_gemm_plan(device, **plan):
        check_heads(x, weights, None, [shared, shared, None], [q_norm, k_norm, None], size)
        check_heads(x, weights, biases, [own, None, own], [None] * 3, size)
        options = {"eps": 0.1, "weight_offset": 1.0}
        narrow = tables(positions, turned, interleaved, dtype)
        check_heads(
            x, weights, biases, [narrow, None, narrow], [None, k_norm, None], size, **options
        )
        check_heads(x, weights[1:], None, [None, own], [q_norm.float(), None], size, **options)
        check_heads(
            x, weights[:1], None, [tables(positions, size * 3 // 4, interleaved)], [None], size
        )


@every_plan
def test_tables_and_weights_in_any_layout(device, plan):
    x, _, weights, _ = layers(72, 64, [128, 64], torch.bfloat16, device)
    x, table = x.view(2, 3, 4, 3, 64), torch.randn(2, 3, 4, 3, 130, device=device)
    with forced_gemm_plan(device, **plan):
        for cos, sin in [
            (table[..., 1:33], table.half()[..., 64:128:2]),
            (table[:, :1, :, :1, :32].clone(), table[:, :1, :, :1, :32].bfloat16()),
            (table[0, 0, 0, 0, :16], table[0, 0, 0, 0, :1].expand(16)),
        ]:
            weight = table.bfloat16()[0, 0, 0, 0, 1:65]
            check_heads(x, weights, None, [Rotary(cos, sin)] * 2, [weight, weight.half()], 64)


@every_plan
def test_hard_heads(device, plan):
    sizes = torch.tensor([0, 1e-30, 1, 1e30, torch.nan], device=device).repeat(20)
    x, _, weights, _ = layers(100, 64, [128, 128], torch.bfloat16, device)
    x = x * sizes[:, None].to(x)
    rotary = tables(torch.arange(100, device=device), 128, dtype=x.dtype)
    with forced_gemm_plan(device, **plan):
        check_heads(
            x, weights, None, [rotary, None], [weights[0][:, 0].contiguous(), None], 128, eps=0.0
        )


@every_plan
@pytest.mark.parametrize("k", [64, 1024])
def test_heads_of_many_tokens(cuda, plan, k):
    x, _, weights, biases = layers(4500, k, [2048, 384, 384], torch.bfloat16, cuda)
    rotary = tables(torch.arange(1500, device=cuda), 128, dtype=x.dtype)
    with forced_gemm_plan(cuda, **plan):
        norms = [biases[0][:128], biases[1][:128], None]
        check_heads(x.view(3, 1500, k), weights, biases, [rotary, rotary, None], norms, 128)


def test_heads_take_one_launch_or_none(cuda):
    x, skip, weights, biases = layers(300, 128, [128] * 3, torch.bfloat16, cuda)
    rotary = tables(torch.arange(300, device=cuda), 128, dtype=x.dtype)
    heads = {"rotary": rotary, "head_size": 128, "head_norm_weight": [*biases[:2], None]}

    def kernels(kind):
        with (
            forced_gemm_plan(cuda, kind=kind),
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile,
        ):
            normalized = fused_norm.linear_skip(x, weights[0], skip, norm="rms")
            fused_norm.linear(normalized, weights, **heads)
            torch.cuda.synchronize()
        if not (names := " ".join(event.name for event in profile.events())).count("fused_norm"):
            pytest.skip("the profiler sees no kernels")
        return [names.count(f"::{name}_kernel<") for name in ("linear", "row", "heads")]

    assert kernels("workspace") == [0, 1, 1]
    assert kernels("linear") == [2, 0, 0]


@halves
@pairings
@pytest.mark.parametrize(("size", "turned"), [(16, 16), (64, 32), (128, 128), (256, 64)])
def test_a_norm_of_heads(device, dtype, interleaved, size, turned):
    x, _, weight = operands((2, 37, 3, size), dtype, device, "rms").values()
    x[0, 0] *= 1e25 if dtype == torch.bfloat16 else 0
    rotary = tables(torch.arange(37, device=device)[:, None], turned, interleaved, dtype)
    check("rms", x, rotary=rotary)
    check("rms", x, weight=weight.float(), weight_offset=1.0, rotary=rotary)
    by_head = Rotary(rotary.cos[:, 0], rotary.sin[:, 0], interleaved)
    check("rms", x.transpose(1, 2), weight=weight, round_before_weight=True, rotary=by_head)


def test_modules(device):
    x = torch.randn(9, 48, device=device)
    rotary = tables(torch.arange(9, device=device), 16)
    module = fused_norm.RMSNormLinear(48, (64, 32, 32), False, head_size=16, qk_norm=True)
    q, k, v = randomised(module).to(device)(x, rotary=rotary)
    plain = fused_norm.rms_norm_linear(x, module.norm.weight, [m.weight for m in module.linears])
    for_heads = Rotary(rotary.cos[:, None], rotary.sin[:, None])
    for result, given_, stock in zip((q, k), plain, module.head_norms, strict=False):
        norm = fused_norm.RMSNorm(16, device=device)
        norm.load_state_dict(stock.state_dict())
        assert_same_bits(result, norm(given_.view(9, -1, 16), rotary=for_heads).flatten(-2))
    assert_same_bits(v, plain[2])
    skip_norm = fused_norm.SkipLayerNorm(48, device=device)
    assert_same_bits(skip_norm(x, x, rotary=rotary), run("layer", x, x, rotary=rotary))
    with refused("RMSNormLinear", "qk_norm needs a head_size"):
        fused_norm.RMSNormLinear(48, (64, 32), qk_norm=True)


def test_compiled_and_exported(device):
    def function(x, weight, cos, sin):
        rotary = Rotary(cos, sin, True)
        heads = {"rotary": rotary, "head_size": 16, "head_norm_weight": (weight[0], None, None)}
        qkv = fused_norm.rms_norm_linear(x, None, (weight,) * 3, **heads)
        return *qkv, fused_norm.skip_layer_norm(x, x, rotary=rotary)

    def arguments(tokens):
        x, weight = torch.randn(tokens, 16, device=device), torch.randn(32, 16, device=device)
        return x, weight, *tables(torch.arange(tokens, device=device), 8)[:2]

    given_ = arguments(5)
    exported = torch.export.export(Function(function), given_).module()
    assert_all_same_bits(exported(*given_), function(*given_))
    compiled = torch.compile(function, backend="fused_norm", fullgraph=True, dynamic=True)
    for given_ in (arguments(5), arguments(11)):
        assert_all_same_bits(compiled(*given_), function(*given_))


def test_a_graph_follows_its_tables(cuda):
    x = torch.randn(4, 64, device=cuda).bfloat16()
    rotary = tables(torch.arange(4, device=cuda), 64)
    run("rms", x, rotary=rotary)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run("rms", x, rotary=rotary)
    rotary.sin.neg_()
    graph.replay()
    assert_same_bits(result, run("rms", x, rotary=rotary))


def test_tables_that_do_not_fit_are_refused_before_any_write(device):
    x, out = torch.randn(3, 8, device=device), torch.full((3, 8), math.pi, device=device)
    table = x[:, :4].clone()
    for rotary, message, error in [
        (Rotary(x, x), "rotary.cos has shape [3, 8]; it must be [..., turned / 2]", RuntimeError),
        (Rotary(x[0, 0], x[0, 0]), "rotary.cos has shape []", RuntimeError),
        (Rotary(table, table[:, :3]), "rotary.sin has shape [3, 3]", RuntimeError),
        (Rotary(table[:2], table[:2]), "rotary.cos has shape [2, 4]; it must broad", RuntimeError),
        (Rotary(table, table.int()), "rotary.sin has dtype int32", RuntimeError),
        (Rotary(table, table.to("meta")), "rotary.sin is on meta", RuntimeError),
        (Rotary(table, out[:, 4:]), "out overlaps rotary.sin", RuntimeError),
        (Rotary(table, None), "rotary.sin is None", TypeError),
        (Rotary(None, None), "rotary is of type Rotary; it must be", TypeError),
        (Rotary(table, table, 1), "rotary.interleaved is of type int", TypeError),
        ((table, table), "rotary is of type tuple; it must be a fused_norm.Rotary", TypeError),
    ]:
        with refused("rms_norm", message, error):
            fused_norm.rms_norm(x, 8, rotary=rotary, out=out)
    assert (out == math.pi).all()


def test_norm_linear_refuses_heads_that_do_not_fit(device):
    x, weights, head_weights = projections(torch.float32, device)
    rotary = tables(torch.arange(9, device=device), 16)
    for message, change in {
        "head_size is None; rotary and head_norm_weight need it": {"head_size": None},
        "head_size is 24; it must be positive and divide": {"head_size": 24},
        "head_size is 0": {"head_size": 0},
        "rotary.cos has shape [9, 8]; it must be [..., turned / 2]": {"head_size": 8},
        "rotary is one Rotary; for 2 weights it must be a tuple": {"weight": weights[1:]},
        "rotary.cos has length 2; it must have weight's, 3": {"rotary": (rotary, rotary)},
        "rotary.interleaved must be": {"rotary": (rotary, rotary._replace(interleaved=True), None)},
        "head_norm_weight has length 1": {"head_norm_weight": head_weights[0]},
        "head_norm_weight has shape [16]": {"head_norm_weight": head_weights, "head_size": 32},
        "rotary and head_norm_weight must be None beside an activation": {"activation": "relu"},
    }.items():
        with refused("rms_norm_linear", message):
            given_ = {"weight": weights, "rotary": rotary, "head_size": 16} | change
            fused_norm.rms_norm_linear(x, None, **given_)
    with refused("linear", "rotary is of type tuple", TypeError):
        fused_norm.linear(x, weights[:2], rotary=tuple(rotary[:2]), head_size=16)
