"""The planner, which needs no GPU, and every kernel that it can choose."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import (
    CODES,
    SKIP_NORM_,
    Guarded,
    assert_all_same_bits,
    assert_same_bits,
    check,
    check_codes,
    check_softmax,
    forced_plan,
    operands,
    run,
)

import fused_norm
from fused_norm import _C, Quantize

# Each tier, with widths that end early, on a boundary and just after one.
TIERS = [
    *(
        ({"access": access, "vectors": vectors, "cluster": cluster}, widths)
        for access, counts in [
            ("aligned", (1, 4)),
            ("shifted", (4,)),
            ("elements", (1,)),
            ("mixed", (1, 4)),
        ]
        for vectors in counts
        for cluster, widths in [
            (1, [8, 24, 120, 256, 1032, 3072]),
            (3, [8, 5000]),
            (16, [32768 * vectors - 8]),
        ]
    ),
    ({"access": "aligned", "vectors": 2, "cluster": 1}, [8, 24, 120, 256, 1032, 3072]),
    ({"access": "shifted", "vectors": 2, "cluster": 1}, [8, 24, 120, 256]),
    *(({"access": access, "vectors": 3}, [8, 72, 384]) for access in ("aligned", "shifted")),
    ({"access": "mixed", "vectors": 8, "cluster": 16}, [5000, 262144]),
    ({"across": 8, "block": 512}, [8, 72, 1024, 1032, 11000]),
    ({"across": 32, "block": 512}, [8, 152, 256, 4096]),
    ({"across": 128}, [8, 24, 136]),
    ({"across": 16, "streaming": True, "cluster": 1}, [8, 256, 1800]),
    ({"across": 8, "streaming": True, "cluster": 4}, [14344]),
    ({"streaming": True, "block": 64, "cluster": 1}, [8, 120, 512, 3592]),
    ({"streaming": True, "block": 128, "cluster": 1}, [1032, 14344]),
    ({"streaming": True, "block": 64, "cluster": 4}, [8, 28680]),
]


@pytest.mark.parametrize(("plan", "widths"), TIERS, ids=[str(list(p.values())) for p, _ in TIERS])
def test_every_tier_gives_the_same_bits(cuda, dtype, kind, plan, widths):
    ragged = plan.get("access") != "aligned"
    for width in widths:
        width -= 3 if ragged else 0
        tensors = operands((5, width), dtype, cuda, kind)
        tensors["input"][1] += 50  # measured twice
        tensors["input"][2] *= 1 if dtype == torch.float16 else 1e30  # rescaled
        for options in ({"strict": False}, {"strict": True}, {"skip": None}):
            expected = run(kind, **tensors | options)
            with forced_plan(**plan):
                assert_same_bits(check(kind, **tensors | options), expected)

        expected = run(kind, **tensors, return_sum=True)
        written = [Guarded(tensors[name], offset=int(ragged)) for name in ("input", "skip")]
        with forced_plan(**plan):
            SKIP_NORM_[kind](**tensors | {"input": written[0].tensor, "skip": written[1].tensor})
        for actual, wanted in zip(written, expected, strict=True):
            assert_same_bits(actual.tensor, wanted)
            actual.assert_bands_untouched()


@pytest.mark.parametrize(("plan", "widths"), TIERS, ids=[str(list(p.values())) for p, _ in TIERS])
def test_every_tier_gives_the_same_softmax(cuda, dtype, plan, widths):
    for width in widths:
        width -= 0 if plan.get("access") == "aligned" else 3
        x, bias = (torch.randn(2, 5, width, device=cuda) * 4).to(dtype)
        mask = torch.rand(5, width, device=cuda) < 0.7
        mask[3] = False
        everything = {"bias": bias[0], "mask": mask, "is_causal": True, "log": True}
        calls = [{}, {"scale": 0.3}, {"mask": mask}, {"log": True}]
        if plan.get("access") != "shifted" or plan["vectors"] == 4:  # the others have no more
            calls += [everything, {"bias": bias[0]}, {"is_causal": True}]
        for options in calls:
            expected = check_softmax(x, **options)
            with forced_plan(**plan):
                assert_same_bits(check_softmax(x, **options), expected)


@pytest.mark.parametrize(("plan", "widths"), TIERS, ids=[str(list(p.values())) for p, _ in TIERS])
def test_every_tier_gives_the_same_serving_fusions(cuda, dtype, plan, widths):
    few_vectors = plan.get("access") == "shifted" and plan["vectors"] != 4
    if few_vectors or plan.keys() >= {"across", "streaming"}:
        pytest.skip("not compiled")
    for width in widths:
        whole_groups = max(width // 128, 1) * 128
        ragged = width - (0 if plan.get("access") == "aligned" else 3)
        for size, calls in ((ragged, serving_calls), (whole_groups, grouped_calls)):
            if calls is grouped_calls and "across" in plan:
                continue  # a group must lie within a warp
            for call in calls(*operands((5, size), dtype, cuda).values()):
                expected = call()
                with forced_plan(**plan):
                    assert_all_same_bits(call(), expected)


def serving_calls(x, s, w, b):
    """One for each form of the kernel, and some that need the general one."""
    gate, static = s.flip(0), Quantize(CODES[1], torch.full([], 0.01, device=x.device))
    return [
        lambda: check_codes("rms", x, weight=w, quantize=static),
        lambda: check_codes("rms", x, s, weight=w, quantize=Quantize(CODES[0])),
        lambda: check_codes("layer", x, s, weight=w, bias=b, strict=True, quantize=static),
        lambda: check_codes("layer", x, s, gate=gate, quantize=Quantize(CODES[2])),
        lambda: [check("rms", x, weight=w, gate=gate)],
        lambda: [check("rms", x, weight=w, gate=gate, gate_first=True)],
        lambda: [check("layer", x, s, weight=gate, bias=b, input_scale=w, weight_offset=1.0)],
    ]


def grouped_calls(x, s, w, b):
    return [
        lambda: check_codes("rms", x, s, weight=w, quantize=Quantize(CODES[0], group_size=128)),
        lambda: check_codes("rms", x, weight=w, quantize=Quantize(CODES[2], group_size=32)),
        lambda: check_codes("layer", x, bias=b, quantize=Quantize(CODES[1], group_size=64)),
    ]


@pytest.mark.parametrize(
    ("plan", "widths"), [t for t in TIERS if t[0].get("access") in ("aligned", "elements")], ids=str
)
def test_float32_parameters_beside_half_precision(cuda, dtype, kind, plan, widths):
    for width in widths:
        width -= 0 if plan["access"] == "aligned" else 3
        tensors = operands((5, width), dtype, cuda, kind)
        tensors |= {k: torch.randn(width, device=cuda) for k in ("weight", "bias") if k in tensors}
        for options in ({}, {"weight_offset": 1.0, "gate": tensors["skip"]}):
            with forced_plan(streaming=True):
                expected = run(kind, **tensors | options)
            with forced_plan(**plan):
                assert_same_bits(check(kind, **tensors | options), expected)
                assert _C.last_plan().access.name == plan["access"]


@pytest.mark.parametrize("width", [3, 21, 150, 768, 5000, 20001])
@pytest.mark.parametrize("rows", [8, 37, 301])
def test_rows_across_memory(cuda, dtype, rows, width):
    x, s, w, b = operands((2, rows, width), dtype, cuda).values()
    x[0, 1] += 50  # measured twice, while its neighbours are not
    turned_x, turned_s = (t.mT.contiguous().mT for t in (x, s))
    expected = run("layer", x, s, weight=w, bias=b), check_softmax(x, mask=s > 0)
    assert_same_bits(check("layer", turned_x, turned_s, weight=w, bias=b), expected[0])
    assert_same_bits(check_softmax(turned_x.mT, dim=1, mask=turned_s.mT > 0).mT, expected[1])
    assert _C.last_plan().across or rows < 301 or not 100 < width < 8192


@pytest.mark.parametrize(("rows", "width"), [(2, 2), (64, 128), (37, 129), (301, 1001), (9, 20002)])
def test_rows_transposed_into_the_outputs(cuda, dtype, rows, width):
    x, s, w, b = operands((2, rows, width), dtype, cuda).values()
    turned_x, turned_s = (t.mT.contiguous().mT for t in (x, s))
    before = turned_x.clone(), turned_s.clone()

    def everything(x, s, plain):
        out, gate = Guarded(plain, offset=1), plain.clone()
        fused_norm.rms_norm(x, width, w, out=out.tensor)
        out.assert_bands_untouched()
        return (
            out.tensor,
            *fused_norm.skip_layer_norm(x, s, w, b, return_sum=True),
            check("rms", x, s, weight=w),
            fused_norm.rms_norm(x, width, w, gate=gate),
            check_softmax(x, mask=s > 0),
        )

    expected = everything(x, s, s)
    with forced_plan(transposes=True):
        assert_all_same_bits(everything(turned_x, turned_s, s), expected)
        assert not _C.last_plan().across
        # Along another dimension, through a temporary.
        for turned in (turned_x.mT, x.mT):
            assert_same_bits(check_softmax(turned, dim=1, mask=s.mT > 0).mT, expected[-1])
            assert not _C.last_plan().across
        # The result takes the place of skip, which must first be read.
        skip = s.clone()
        fused_norm.skip_rms_norm(turned_x, skip, w, out=skip)
        assert_same_bits(skip, expected[3])
    assert_all_same_bits((turned_x, turned_s), before)


@pytest.mark.parametrize("width", [140000, 262144, 200003])
@pytest.mark.parametrize("result", [torch.float32, torch.bfloat16], ids=str)
def test_widest_resident_rows(cuda, width, result):
    x = torch.randn(3, width, device=cuda)
    with forced_plan(streaming=True):
        expected = run("layer", x, x.flip(0), weight=x[0].to(result))
    with forced_plan(vectors=8, cluster=16):
        assert_same_bits(check("layer", x, x.flip(0), weight=x[0].to(result)), expected)
    for options in ({}, {"mask": x[0] > -1, "bias": x[1]}):
        with forced_plan(streaming=True):
            expected = check_softmax(x, dtype=result, **options)
        with forced_plan(vectors=8, cluster=16):
            assert_same_bits(check_softmax(x, dtype=result, **options), expected)


@pytest.mark.parametrize(
    ("width", "cluster"), [(5000, 2), (50257, 5), (131072, 16), (262147, 16), (524288, 16)]
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_softmax_of_64_values_a_thread(cuda, dtype, width, cluster):
    x = (torch.randn(3, width, device=cuda) * 4).to(dtype)
    for options in ({}, {"scale": 0.3}, {"log": True}, {"mask": x.flip(0) > -1}):
        with forced_plan(streaming=True):
            expected = check_softmax(x, **options)
        with forced_plan(access="aligned", vectors=8, cluster=cluster):
            assert_same_bits(check_softmax(x, **options), expected)
    check_softmax(x, bias=x[0], is_causal=True)  # which has no such kernel


@pytest.mark.parametrize("offset", [0, 1, 3])
@pytest.mark.parametrize(
    ("vectors", "width"), [(2, 1), (2, 7), (2, 32), (3, 33), (3, 383), (4, 111), (4, 202), (4, 511)]
)
def test_staged_rows(cuda, dtype, vectors, width, offset):
    x, s, w, b = operands((3, 91, width), dtype, cuda).values()
    padded = torch.nn.functional.pad(x, (offset, 2), value=torch.nan)[..., offset:-2]

    def everything():
        written = Guarded(x, offset=offset), Guarded(s)
        SKIP_NORM_["rms"](written[0].tensor, written[1].tensor, w)
        for guarded in written:
            guarded.assert_bands_untouched()
        return (
            *(guarded.tensor for guarded in written),
            check_softmax(padded, mask=s > 0),
            check_softmax(x[0, :1], log=True),
            check("layer", padded, s, weight=w, bias=b, input_bias=w, strict=True),
            check("rms", x, weight=s[0]),
            check("rms", x, weight=padded[0, 0]),
            *check_codes("layer", padded, s, gate=padded, quantize=Quantize(CODES[2])),
            *check_codes("rms", x, weight=w, gate=s, gate_first=True, quantize=Quantize(CODES[0])),
            *fused_norm.skip_rms_norm(x, s, w, quantize=Quantize(CODES[1]), return_sum=True)[1:],
            check("rms", padded, weight=w, gate=s),
            check("layer", x, s, weight=w, input_scale=b, gate=s[0]),
            check("layer", x, s[0], weight=w, bias=b),
        )

    with forced_plan(staged=False):
        expected = everything()
    with forced_plan(staged=True, access="shifted", vectors=vectors):
        actual = everything()
        assert _C.last_plan().staged == (torch.cuda.get_device_capability() >= (9, 0))
    assert_all_same_bits(actual, expected)


@pytest.mark.parametrize("width", [1, 2, 5, 9, 14, 31, 255, 257, 1023, 1026, 2051])
def test_codes_at_every_alignment(cuda, dtype, width):
    x = torch.randn(9, width, device=cuda).to(dtype)
    expected = check_codes("rms", x, quantize=Quantize(CODES[2]))
    for access in ("shifted", "mixed"):
        with forced_plan(access=access, vectors=4):
            assert_all_same_bits(check_codes("rms", x, quantize=Quantize(CODES[2])), expected)


def test_an_impossible_request_is_refused(cuda):
    x = torch.ones(1, 65536, device=cuda)
    with pytest.raises(RuntimeError, match="no kernel runs"), forced_plan(vectors=1, cluster=1):
        run("rms", x)


def magnitudes(bits):
    return st.integers(0, bits).flatmap(lambda n: st.integers(2**n // 2 + 1, 2**n))


@settings(max_examples=2000)
@example(
    rows=1,
    width=6145,
    access=_C.Access.aligned,
    element_size=4,
    streams=1,
    across=False,
    result_across=False,
    heavy=False,
    plain=False,
    multiprocessors=16,
    max_cluster=2,
)
@given(
    rows=magnitudes(30),
    width=magnitudes(21),
    access=st.sampled_from(list(_C.Access.__members__.values())),
    element_size=st.sampled_from([2, 4]),
    streams=st.sampled_from([1, 2]),
    across=st.booleans(),
    result_across=st.booleans(),
    heavy=st.booleans(),
    plain=st.booleans(),
    multiprocessors=st.sampled_from([2, 8, 16, 40, 108, 132]),
    max_cluster=st.sampled_from([1, 2, 8, 16]),
)
def test_every_problem_has_a_plan_that_covers_it(width, access, element_size, max_cluster, **rest):
    plan = _C.plan_rows(
        width=width, access=access, element_size=element_size, max_cluster=max_cluster, **rest
    )
    assert int(plan.access) >= int(access)
    assert plan.cluster <= max_cluster
    assert plan.threads * plan.rows_per_block in range(32, 1025, 32)
    if not plan.across:
        assert plan.threads >= plan.vectors
        assert plan.rows_per_block == 1 or (plan.threads <= 32 and plan.cluster == 1)
    length = 16 // element_size if int(plan.access) <= int(_C.Access.shifted) else 4
    assert plan.streaming or plan.cluster * plan.threads * plan.vectors * length >= width


@settings(max_examples=1000)
@given(
    batch=magnitudes(12),
    m=magnitudes(20),
    n=magnitudes(20),
    k=magnitudes(16),
    log_prob=st.booleans(),
    multiprocessors=st.sampled_from([2, 8, 16, 114, 132]),
    max_cluster=st.sampled_from([1, 2, 4]),
)
def test_gemms_fit_the_clusters_of_part_of_a_card(max_cluster, **rest):
    assert _C.plan_gemm(max_cluster=max_cluster, **rest).cluster <= max_cluster


@settings(max_examples=1000)
@given(
    batch=magnitudes(12),
    m=magnitudes(20),
    n=magnitudes(20),
    k=magnitudes(16),
    log_prob=st.booleans(),
    multiprocessors=st.sampled_from([16, 114, 132]),
)
def test_every_gemm_has_a_plan(n, k, log_prob, **rest):
    kind = _C.plan_gemm(n=n, k=k, log_prob=log_prob, **rest).kind.name
    assert kind in (
        ("workspace", "reduce")
        if log_prob
        else ("workspace", "single_pass", "recompute", "rescale")
    )
    small_head = log_prob and rest["batch"] * rest["m"] * n < 2 << 20
    assert kind != "workspace" or n > 2048 or k > 128 or rest["m"] == 1 or small_head
    if k <= 128 and rest["m"] >= 16384 and not log_prob:
        assert kind in ("single_pass", "recompute")
