import math

import pytest
import torch
from support import (
    assert_same_bits,
    assert_within_contract,
    forced_gemm_plan,
    peak_memory,
    refused,
    sink_factors,
)

import fused_norm
from fused_norm import reference


def head(tokens, vocabulary, hidden, dtype, device):
    x = torch.randn(*tokens, hidden, device=device).to(dtype)
    weight = (torch.randn(vocabulary, hidden, device=device) * 3 / hidden**0.5).to(dtype)
    return x, weight, torch.randint(vocabulary, tokens, device=device)


def through(*workspaces):
    """Parametrises `plan`: workspaces of these sizes, and Hopper's epilogue."""
    plans = [{"kind": "workspace", "workspace_bytes": size} for size in workspaces]
    return pytest.mark.parametrize(
        "plan", [*plans, {"kind": "reduce"}, {"kind": "reduce", "slices": 1}], ids=str
    )


def following(plan, device, dtype, k=1):
    if plan["kind"] == "reduce" and (dtype.itemsize > 2 or k > 64):
        pytest.skip("only the workspace serves this")
    return forced_gemm_plan(device, **plan)


def check(*tensors, **options):
    outputs = fused_norm.linear_log_prob(*tensors, return_entropy=True, **options)
    for actual, expected in zip(
        outputs, reference.linear_log_prob(*tensors, **options), strict=True
    ):
        assert actual.dtype == torch.float32
        assert_within_contract(actual, expected)
    assert_same_bits(fused_norm.linear_log_prob(*tensors, **options), outputs[0])
    return outputs[0]


@pytest.mark.parametrize(
    "plan",
    [
        {"kind": "workspace"},
        {"kind": "workspace", "workspace_bytes": 100_000},
        {"kind": "reduce"},
        {"kind": "reduce", "slices": 1, "m_blocks": 1},
        {"kind": "reduce", "slices": 3, "m_blocks": 2, "band": 4},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (7, 256, 64), (130, 2001, 77), (1100, 1800, 328)], ids=str
)
def test_every_plan(device, dtype, plan, shape):
    tokens, vocabulary, hidden = shape
    x, weight, target = head((tokens,), vocabulary, hidden, dtype, device)
    target[-1], target[0] = vocabulary - 1, 0
    bias = torch.randn(vocabulary, device=device)
    bias[1:600] = -math.inf  # whole tiles of forbidden tokens
    with forced_gemm_plan(device, **plan):
        check(x, weight, target, scale=0.7)
        check(x, weight.T.contiguous().T, target, bias, scale=1.3)
        check(x, weight, target, bias.clamp(-2).to(dtype), scale=-1.0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("tokens", "slices"), [(100, 1), (4400, 2)])
def test_warpgroups_that_take_turns(cuda, dtype, tokens, slices):
    x, weight, target = head((tokens,), 12301, 136, dtype, cuda)
    with forced_gemm_plan(cuda, kind="reduce", slices=slices):
        check(x, weight, target, weight[:, 0], softcap=5.0)
        assert "x192" in repr(fused_norm._C.last_gemm_plan())
        weight = weight[:, :64].T.contiguous().T
        for period in (1, 2, 50):  # of the tokens that are scored
            given = x[:, :64], weight, target.where(target % period == 0, -100)
            result = fused_norm.linear_log_prob(*given)
            assert_within_contract(result, reference.linear_log_prob(*given)[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("tokens", [(), (0,), (3, 5)], ids=str)
def test_shapes_and_dtypes(device, dtype, tokens):
    x, weight, target = head(tokens, 300, 16, dtype, device)
    expected = -torch.nn.functional.cross_entropy(
        (x.double() @ weight.double().T).view(-1, 300), target.view(-1), reduction="none"
    )
    torch.testing.assert_close(check(x, weight, target), expected.view(tokens).float())
    check(x, weight.float(), target.int())


@through(1 << 25, 1 << 19)
@pytest.mark.parametrize("tokens", [60, 1100])
def test_a_sink_among_equal_logits(device, plan, tokens):
    """Each of the others rounds the same way when it is added to the sink's weight."""
    x, weight = sink_factors(tokens, 20000, device)
    target = torch.zeros(tokens, dtype=torch.long, device=device)
    with following(plan, device, x.dtype):
        results = [
            fused_norm.linear_log_prob(x, weight.T, target),
            fused_norm.linear_top_k(x, weight.T, 1)[0][:, 0],
        ]
        drawn, log_probs = fused_norm.linear_sample(x, weight.T)
    some = slice(None, None, tokens // 60)
    expected = reference.linear_log_prob(x[some], weight.T, target[some])[0]
    for result in (*results, log_probs.where(drawn == 0, results[0])):
        assert_within_contract(result[some], expected)


def test_ignored_and_shifted_targets(device):
    x, weight, target = head((2, 9), 50, 16, torch.bfloat16, device)
    target[0, 3] = -100
    assert check(x[:, :-1], weight, target[:, 1:])[0, 2] == 0
    assert check(x, weight, target.clamp(min=5), ignore_index=5)[0, 3] == 0


@pytest.mark.parametrize("scored", [0, 1, 300, 2100])
def test_ignored_tokens_are_not_multiplied(device, scored):
    x, weight, target = head((3, 1000), 2000, 8, torch.float32, device)
    target.view(-1)[torch.randperm(3000)[scored:]] = -100
    each = torch.rand(1000, device=device) + 0.5
    with torch.profiler.profile(record_shapes=True) as profile:
        result = fused_norm.linear_log_prob(x, weight, target, temperature=each)
    assert_within_contract(
        result, reference.linear_log_prob(x, weight, target, temperature=each)[0]
    )
    gathers = [e.input_shapes for e in profile.events() if e.name == "aten::index_select"]
    assert sum(shapes[2][0] for shapes in gathers if shapes[0] == [3000, 8]) == scored


@pytest.mark.parametrize(
    ("tokens", "hidden", "plan"),
    [(257, 8, {}), (1300, 72, {"m_blocks": 1}), (9000, 264, {}), (700, 2056, {"slices": 2})],
    ids=str,
)
def test_a_graph_follows_which_tokens_are_ignored(cuda, tokens, hidden, plan):
    x, weight, every = head((tokens,), 3001, hidden + 8, torch.bfloat16, cuda)
    x, weight, target = x[:, 8:], weight[:, 8:], every.clone()
    options = {"temperature": torch.rand(tokens, device=cuda) + 0.5, "softcap": 9.0}
    expected = reference.linear_log_prob(x, weight, every, **options)[0]
    with forced_gemm_plan(cuda, kind="reduce", **plan):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = fused_norm.linear_log_prob(x, weight, target, **options)
        for scored in (tokens, 0, 1, 256, tokens // 4, tokens - 1):
            ignored = torch.randperm(tokens, device=cuda) >= scored
            target.copy_(every.masked_fill(ignored, -100))
            graph.replay()
            wanted = reference.Expected(*(each.masked_fill(ignored, 0) for each in expected))
            assert_within_contract(result, wanted)
            assert_within_contract(fused_norm.linear_log_prob(x, weight, target, **options), wanted)


def test_nan_stays_with_its_token(device):
    x, weight, target = head((4,), 700, 16, torch.bfloat16, device)
    x[2, 0] = math.nan
    assert check(x, weight, target).isnan().tolist() == [False, False, True, False]


@pytest.mark.large
def test_logits_are_not_held(device):
    x = torch.zeros(8192, 64, dtype=torch.bfloat16, device=device)
    weight, target = x.new_zeros(151936, 64), torch.arange(8192, device=device) * 18
    results = []
    peak = peak_memory(lambda: results.append(fused_norm.linear_log_prob(x, weight, target)))
    assert 0 < peak < 64 * 10**6
    torch.testing.assert_close(results[0], torch.full_like(results[0], -11.931215))


@pytest.mark.parametrize("bad", [50, -1, 2**40])
def test_target_out_of_range(device, bad):
    x, weight, target = head((4,), 50, 16, torch.bfloat16, device)
    with refused("linear_log_prob", f"target holds {bad}; it must hold indices from 0 to 49"):
        fused_norm.linear_log_prob(x, weight, target.index_fill(0, target.new_tensor(2), bad))
    check(x, weight, target)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_in_a_graph_a_bad_target_gives_nan(cuda, dtype):
    x, weight, target = head((4,), 50, 16, dtype, cuda)
    expected = check(x, weight, target)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fused_norm.linear_log_prob(x, weight, target)
    target[1], expected[1] = 2**40, math.nan
    graph.replay()
    assert_same_bits(result, expected)


def test_refusals(device):
    x, weight, target = head((3,), 5, 4, torch.float32, device)
    for message, arguments in {
        "weight has shape [4, 5]; it must be [vocabulary, 4]": {"weight": weight.T},
        "weight has shape [0, 4]": {"weight": weight[:0]},
        "target has shape [2]": {"target": target[:2]},
        "target has dtype float32; it must be int64 or int32": {"target": target.float()},
        "bias has shape [4]; it must have the vocabulary's size, [5]": {"bias": x[0]},
        "scale is inf": {"scale": math.inf},
    }.items():
        with refused("linear_log_prob", message):
            fused_norm.linear_log_prob(
                **{"input": x, "weight": weight, "target": target} | arguments
            )
