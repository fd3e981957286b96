"""linear_top_k. On the CPU, float64 takes the selection that CUDA's workspace takes."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    DTYPES,
    assert_all_same_bits,
    assert_within_contract,
    draw_tensor,
    forced_gemm_plan,
    peak_memory,
    refused,
)
from test_log_prob import following, head, through

import fused_norm
from fused_norm import reference

dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
in_slices = through(20_000, 32 << 20)


def check(x, weight, k, bias=None, **options):
    log_probs, indices = fused_norm.linear_top_k(x, weight, k, bias, **options)
    assert (log_probs.dtype, indices.dtype) == (torch.float32, torch.int64)
    logs, slack = reference.head(x, weight, bias, **options)
    chosen = reference.Expected(logs.gather(-1, indices), slack.gather(-1, indices))
    assert_within_contract(log_probs, chosen)
    assert (log_probs[..., :-1] >= log_probs[..., 1:]).all() and (log_probs <= 0).all()
    assert (indices.sort().values.diff() > 0).all()
    # No token that was left out is better than the last, by more than round-off.
    others = (logs - slack).scatter(-1, indices, -math.inf).amax(-1)
    assert (others <= chosen.value[..., -1] + chosen.slack[..., -1]).all()
    return log_probs, indices


@dtypes
@in_slices
@pytest.mark.parametrize("k", [1, 5, 64, 300, 2001])
def test_any_k(device, dtype, plan, k):
    x, weight, _ = head((2, 7), 2001, 24, dtype, device)
    bias, each = torch.randn(2001, device=device), torch.rand(7, device=device) + 0.1
    with following(plan, device, dtype, k):
        check(x, weight, k)
        check(x, weight, k, bias, scale=-0.5, temperature=0.7)
        check(x, weight, k, softcap=4.0, temperature=each)


@dtypes
@in_slices
@pytest.mark.parametrize("k", [1, 2, 7, 64, 700, 1500])
def test_ties_go_to_the_lowest_index(device, dtype, plan, k):
    x = torch.eye(9, dtype=dtype, device=device)
    weight = torch.randint(-300, 4, (1500, 9), device=device).clamp(min=-2).to(dtype)
    weight[:, 0], weight[:, 1] = 0, torch.arange(1500) // 7  # all equal; ever larger
    bias = torch.zeros(1500, device=device).index_fill(
        0, torch.arange(40, 900, device=device), -math.inf
    )
    with following(plan, device, dtype, k):
        _, indices = check(x, weight, k, bias)
    assert torch.equal(indices, (weight.T + bias).sort(descending=True, stable=True).indices[:, :k])


@pytest.mark.parametrize("plan", [{}, {"slices": 1}, {"slices": 7, "m_blocks": 1}], ids=str)
@pytest.mark.parametrize(("tokens", "vocabulary"), [(9, 70_001), (300, 20_000), (4200, 1100)])
def test_the_epilogue_selects_in_any_order_of_logits(cuda, plan, tokens, vocabulary):
    """Sums of these integers are exact. Orders that defeat the bounds make the lists run full."""
    column = torch.arange(vocabulary, device=cuda)
    noise = torch.randint(-255, 256, (2, vocabulary), device=cuda)
    parts = [column // 512 * 512, column % 512, *noise, column % 8 // 2 == 0, column * 0]
    weight = torch.stack([parts[0] / 4, parts[1] / 4, *parts[2:], *parts[-2:]], 1).half()
    rising, mixed, one_lane = [4, 4, 0, 0, 0], [0, 0, 256, 1, 0], [0, 0, 1, 0, 999]
    kinds = [rising, [-4, -4, 0, 0, 0], mixed, one_lane, [0] * 5, [0, 0, 1, 0, 0], [0, 4, 0, 0, 0]]
    x = torch.tensor([kind + [0] * 3 for kind in kinds], device=cuda).half()
    order = (x.double() @ weight.double().T).sort(descending=True, stable=True).indices
    kind = torch.arange(tokens, device=cuda) % len(kinds)
    with forced_gemm_plan(cuda, kind="reduce", **plan):
        for k in (1, 2, 3, 8, 9, 16, 17, 40, 64):
            _, indices = fused_norm.linear_top_k(x[kind], weight, k, scale=2.0**-10)
            assert torch.equal(indices, order[:, :k][kind]), k


@pytest.mark.parametrize("k", [1, 20])
def test_nan_ranks_first_in_a_wide_row(device, k):
    x, weight, _ = head((3,), 5000, 8, torch.bfloat16, device)
    weight[[4321, 4700], 0], x[1] = math.nan, math.nan
    log_probs, indices = fused_norm.linear_top_k(x, weight, k)
    assert log_probs.isnan().all() and indices[1].tolist() == list(range(k))
    assert indices[0, :2].tolist() == [4321, 4700][:k]


@dtypes
def test_a_row_of_nan_spares_the_others(device, dtype):
    weight = torch.tensor([0.5, 0.2, 0.2, 0.1], device=device).log().to(dtype)[:, None]
    x = torch.tensor([[1], [math.nan], [1], [-math.inf]], dtype=dtype, device=device)
    log_probs, indices = fused_norm.linear_top_k(x, weight, 2)
    assert indices.tolist() == [[0, 1]] * 4
    assert log_probs.isnan().all(-1).tolist() == [False, True, False, True]
    assert log_probs[2].exp().tolist() == pytest.approx([0.5, 0.2], abs=1e-2)


@pytest.mark.parametrize("tokens", [(), (0,), (2, 0), (2500,)], ids=str)
def test_shapes(device, tokens):
    x, weight, _ = head(tokens, 300, 8, torch.float16, device)
    each = torch.rand(tokens, device=device) + 0.5
    assert check(x, weight, 3, temperature=each)[1].shape == (*tokens, 3)
    assert check(x[..., :0], weight[:, :0], 3)[1].shape == (*tokens, 3)


@settings(max_examples=30)
@given(data=st.data())
def test_any_layout(device, data):
    tokens, vocabulary, hidden = (data.draw(st.integers(1, most)) for most in (20, 700, 70))
    x = draw_tensor(data, [2, tokens, hidden], data.draw(DTYPES), device)
    weight = draw_tensor(data, [vocabulary, hidden], data.draw(DTYPES), device)
    bias = draw_tensor(data, [vocabulary], data.draw(DTYPES), device)
    check(x, weight, data.draw(st.integers(1, vocabulary)), bias)


def test_compiled_and_exported(device):
    class Head(torch.nn.Module):
        def forward(self, x, weight, each):
            return fused_norm.linear_top_k(x, weight, 3, softcap=9.0, temperature=each)

    def arguments(tokens):
        return *head((tokens,), 50, 8, torch.float32, device)[:2], torch.rand(tokens, device=device)

    dim = {0: torch.export.Dim("tokens")}
    exported = torch.export.export(Head(), arguments(4), dynamic_shapes=(dim, None, dim)).module()
    compiled = torch.compile(Head(), fullgraph=True, dynamic=True)
    for given_ in (arguments(5), arguments(6)):
        for module in (exported, compiled):
            assert_all_same_bits(module(*given_), Head()(*given_))
    operator = torch.ops.fused_norm.linear_top_k.default
    assert set(torch.library.opcheck(operator, (*given_[:2], 3)).values()) == {"SUCCESS"}


def test_a_backward_pass_raises(device):
    x, weight, _ = head((3,), 5, 4, torch.float32, device)
    x.requires_grad_()
    for log_probs in (
        fused_norm.linear_top_k(x, weight, 2)[0],
        fused_norm.linear_sample(x, weight)[1],
    ):
        with pytest.raises(RuntimeError, match="fused_norm is for inference"):
            log_probs.sum().backward()


@pytest.mark.large
@pytest.mark.parametrize("top_k", [None, 64])
def test_logits_are_not_held(device, top_k):
    x, weight, _ = head((1100 if device == "cpu" else 8000,), 262144, 8, torch.bfloat16, device)
    assert 0 < peak_memory(lambda: fused_norm.linear_sample(x, weight, top_k=top_k)) < 64 * 10**6


@pytest.mark.parametrize("k", [0, -1, 6])
def test_k_outside_the_vocabulary(device, k):
    x, weight, _ = head((3,), 5, 4, torch.float32, device)
    with refused("linear_top_k", f"k is {k}; it must be from 1 to the vocabulary's size, 5"):
        fused_norm.linear_top_k(x, weight, k)
    with refused("linear_sample", f"top_k is {k}; it must be from 1 to the vocabulary's size, 5"):
        fused_norm.linear_sample(x, weight, top_k=k)
    with refused("linear_top_k", "k is of type float", TypeError):
        fused_norm.linear_top_k(x, weight, 2.0)
