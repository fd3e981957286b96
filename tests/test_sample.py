"""linear_sample."""

import math
from functools import partial

import pytest
import torch
from support import assert_all_same_bits, assert_within_contract, refused
from test_log_prob import following, head, through

import fused_norm
from fused_norm import reference

DRAWS = 30_000
WHOLE, IN_SLICES = {"kind": "workspace"}, {"kind": "workspace", "workspace_bytes": 2 << 20}


def deviations(tokens, probabilities):
    """How far Pearson's statistic lies above its mean, in standard deviations.

    It is the worse of two: over single tokens, and over 12 runs of neighbours, which shows a slight
    bias that many tokens share.
    """
    expected = probabilities.cpu() * tokens.numel()
    counts = torch.bincount(tokens.cpu().flatten(), minlength=len(expected)).double()
    if counts[expected == 0].any():
        return math.inf
    worst = -math.inf
    for bins in (torch.arange(len(expected)), torch.arange(len(expected)) * 12 // len(expected)):
        pairs = (
            torch.zeros(2, max(len(expected), 12))
            .double()
            .index_add(1, bins, torch.stack([counts, expected]))
        )
        rare = pairs[1] < 5
        seen, wanted = torch.cat([pairs[:, ~rare], pairs[:, rare].sum(1, keepdim=True)], 1)
        terms = ((seen - wanted) ** 2 / wanted)[wanted > 0]
        freedom = max(len(terms) - 1, 1)
        worst = max(worst, (terms.sum().item() - freedom) / math.sqrt(2 * freedom))
    return worst


def one_distribution(vocabulary, dtype, device):
    x, weight, _ = head((), vocabulary, 8, dtype, device)
    return x.expand(DRAWS, 8), weight / 2


def probabilities(x, weight, bias=None, top_k=None, **options):
    logs = reference.head(x[0], weight, bias, **options).value
    return logs.where(logs >= logs.topk(top_k or len(logs)).values[-1], -math.inf).softmax(-1)


@pytest.mark.parametrize(
    ("vocabulary", "dtype", "plan", "options"),
    [
        (3, torch.float32, WHOLE, {}),
        (900, torch.bfloat16, WHOLE, {"temperature": 1.7}),
        (1100, torch.float16, IN_SLICES, {"softcap": 2.0, "temperature": 0.5}),
        (700, torch.float64, IN_SLICES, {"scale": -1.0}),
        (700, torch.float32, IN_SLICES, {"top_k": 40}),
        (3, torch.float16, {"kind": "reduce"}, {}),
        (3001, torch.bfloat16, {"kind": "reduce", "slices": 1}, {"temperature": 1.7}),
        (2100, torch.float16, {"kind": "reduce", "slices": 3}, {"softcap": 2.0, "scale": -1.0}),
        (1700, torch.bfloat16, {"kind": "reduce", "slices": 7}, {"temperature": 0.5}),
        (700, torch.bfloat16, {"kind": "reduce"}, {"top_k": 41, "temperature": 0.5}),
    ],
    ids=str,
)
def test_the_distribution(device, vocabulary, dtype, plan, options):
    x, weight = one_distribution(vocabulary, dtype, device)
    bias = torch.zeros(vocabulary, device=device)
    bias[250:520] = -math.inf * options.get("scale", 1)  # a whole group, and parts of two
    with following(plan, device, dtype):
        tokens, log_probs = fused_norm.linear_sample(x, weight, bias, **options)
    assert deviations(tokens, probabilities(x, weight, bias, **options)) < 4.5
    whole = {name: value for name, value in options.items() if name != "top_k"}
    logs, slack = reference.head(x[0], weight, bias, **whole)
    assert_within_contract(log_probs, reference.Expected(logs[tokens], slack[tokens]))


def test_few_tokens_draw_among_many_slices(cuda):
    x, weight = one_distribution(40_000, torch.bfloat16, cuda)
    tokens = torch.cat([fused_norm.linear_sample(some, weight)[0] for some in x.split(100)])
    assert deviations(tokens, probabilities(x, weight)) < 4.5


def test_the_statistic_catches_a_planted_bias(device):
    x, weight = one_distribution(900, torch.float32, device)
    right = probabilities(x, weight)
    last_group, one_token = torch.zeros(2, 900, device=device)
    last_group[768:], one_token[right.argmax()] = 0.15, 0.7
    for planted in [
        {"bias": last_group},
        {"bias": one_token},
        {"temperature": 1.1},
        {"top_k": 600},
    ]:
        assert deviations(fused_norm.linear_sample(x, weight, **planted)[0], right) > 4.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_each_token_has_its_own_temperature(device, dtype):
    x, weight = one_distribution(300, dtype, device)
    each = x.new_tensor([0.5, 0, 2]).repeat(DRAWS // 3)
    tokens, log_probs = (
        t.view(-1, 3).T for t in fused_norm.linear_sample(x, weight, temperature=each)
    )
    for column in (0, 2):
        expected = probabilities(x, weight, temperature=each[column])
        assert deviations(tokens[column], expected) < 4.5
    assert (tokens[1] == expected.argmax()).all() and (log_probs[1] == 0).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("top_k", [None, 1, 30])
@through(50_000)
def test_greedy_takes_the_first_of_the_largest(device, dtype, top_k, plan):
    x = torch.eye(20, dtype=dtype, device=device)
    weight = torch.randint(-900, 4, (1500, 20), device=device).to(dtype)
    weight[:, 0], weight[:, 1] = 0, weight[:, 1].clamp(max=0)
    with following(plan, device, dtype):
        for temperature in (0, 1e-30, x.new_zeros(20)):
            tokens, log_probs = fused_norm.linear_sample(
                x, weight, temperature=temperature, top_k=top_k
            )
            assert torch.equal(tokens, weight.argmax(0)) and (log_probs == 0).all()


def test_seeds_and_generators(device):
    x, weight, _ = head((4, 25), 500, 8, torch.float32, device)

    def sample(**options):
        return fused_norm.linear_sample(x, weight, temperature=3.0, **options)

    torch.manual_seed(1)
    first, second = sample(), sample()
    assert first[0].shape == (4, 25) and (first[0] != second[0]).float().mean() > 0.9
    torch.manual_seed(1)
    assert_all_same_bits(sample(generator=torch.Generator(device).manual_seed(1)), first)
    assert_all_same_bits(sample(), first)  # which that call did not advance


@pytest.mark.parametrize("options", [{}, {"top_k": 5}, {"temperature": 0}], ids=str)
def test_a_row_of_nan_spares_the_others(device, options):
    x, weight, _ = head((5,), 700, 8, torch.bfloat16, device)
    generator = torch.Generator(device)
    clean = fused_norm.linear_sample(x, weight, generator=generator.manual_seed(0), **options)
    x[1], x[3, 0] = math.nan, math.inf
    outputs = fused_norm.linear_sample(x, weight, generator=generator.manual_seed(0), **options)
    assert_all_same_bits([t[::2] for t in outputs], [t[::2] for t in clean])
    assert outputs[1][1::2].isnan().all() and 0 <= outputs[0].min() <= outputs[0].max() < 700


@through(32 << 20)
def test_what_a_part_of_a_sharded_vocabulary_gives(device, plan):
    x, weight, _ = head((6,), 900, 16, torch.bfloat16, device)
    each, randomness = x.new_tensor([1, 2, 0.5] * 2), torch.randint(1 << 53, (6, 4), device=device)
    logits = (x.double() @ weight.double().T / each[:, None]).float()
    nothing = torch.full((900,), -math.inf, device=device)
    sample = partial(torch.ops.fused_norm.linear_sample, x, weight, randomness, partial=True)
    with following(plan, device, x.dtype):
        for top_k in (None, 7):
            tokens, chosen, log_sums = sample(temperatures=each, top_k=top_k)
            torch.testing.assert_close(chosen.view(6, -1), logits.gather(1, tokens.view(6, -1)))
            torch.testing.assert_close(log_sums, logits.logsumexp(1))
            assert top_k is None or torch.equal(tokens, logits.topk(top_k).indices)
            tokens, chosen, log_sums = sample(nothing, top_k=top_k)
            assert chosen.isneginf().all() and log_sums.isneginf().all() and tokens.max() < 900


@pytest.mark.parametrize("tokens", [(), (0,), (2, 0)], ids=str)
def test_shapes(device, tokens):
    x, weight, _ = head(tokens, 1, 8, torch.float16, device)
    sampled, log_probs = fused_norm.linear_sample(x, weight)
    assert sampled.shape == log_probs.shape == tokens and not sampled.any() and not log_probs.any()


def test_compiled_and_exported_calls_draw_anew(device):
    class Twice(torch.nn.Module):
        def forward(self, x, weight):
            return [fused_norm.linear_sample(x, weight)[0] for _ in range(2)]

    x, weight = one_distribution(40, torch.float32, device)
    compiled = torch.compile(Twice(), backend="fused_norm", fullgraph=True)
    for module in (compiled, torch.export.export(Twice(), (x, weight)).module()):
        samples = torch.stack([*module(x, weight), *module(x, weight)])
        assert len(samples.unique(dim=0)) == 4
        assert deviations(samples, probabilities(x, weight)) < 4.5


@pytest.mark.parametrize("top_k", [None, 20])
def test_a_graph_draws_anew_and_nothing_waits(cuda, top_k):
    x, weight = one_distribution(600, torch.bfloat16, cuda)
    each = x.new_ones(DRAWS)
    fused_norm.linear_sample(x, weight, temperature=each, top_k=top_k)
    torch.cuda.set_sync_debug_mode("error")
    try:
        fused_norm.linear_sample(x, weight, temperature=each, top_k=top_k)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tokens, log_probs = fused_norm.linear_sample(x, weight, temperature=each, top_k=top_k)
    samples = torch.stack([graph.replay() or tokens.clone() for _ in range(3)])
    assert len(samples.unique(dim=0)) == 3
    assert deviations(samples, probabilities(x, weight, top_k=top_k)) < 4.5
    each[:2] = x.new_tensor([-1, math.nan])
    graph.replay()
    assert log_probs.isnan().nonzero().flatten().tolist() == [0, 1] and tokens.max() < 600


def test_a_generator_of_another_device():
    x = torch.ones(2, 4, device="meta")
    with refused("linear_sample", "generator is on cpu; it must be on meta, as input is"):
        fused_norm.linear_sample(x, x, generator=torch.Generator())
    with refused("linear_sample", "generator is of type int", TypeError):
        fused_norm.linear_sample(x, x, generator=0)
    with refused("linear_sample", "input is of type list", TypeError):
        fused_norm.linear_sample([1.0], x)
