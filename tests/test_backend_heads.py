"""The backend's rewrites of a language model's head."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from graph_support import compiled, operators, ours, small_model, without_codegen
from torch.testing import assert_close

from fused_norm import Report
from fused_norm.fusion import head_patterns

GATHER, ARGMAX, TOPK = "linear + log_softmax + gather", "linear + argmax", "linear + topk"

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(head_patterns, "pays", lambda *_: True)


def tensors(device, dtype=torch.float32, tokens=7, vocabulary=300):
    """Of small integers, so that a GEMM's sums are exact in any order, and half precision ties."""
    x, weight = (
        torch.randint(-8, 9, s, device=device) for s in [(2, tokens, 16), (vocabulary, 16)]
    )
    target = torch.randint(vocabulary, (2, tokens), device=device)
    return (
        (x / 4).to(dtype),
        (weight / 2).to(dtype),
        torch.rand(vocabulary).to(weight.device, dtype),
        target,
    )


def rewrites(function, *arguments, **settings):
    result = without_codegen(function, report := Report(), **settings)(*arguments)
    assert_close(result, function(*arguments), equal_nan=True)
    return [what for _, what in report.fused if what.endswith(("gather", "argmax", "topk"))]


def picked(logits, target):
    return logits.log_softmax(-1).gather(-1, target[..., None])


def loss(logits, target, **options):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten(), **options)


CASES = {
    "gather": (lambda z, t: picked(z, t), [GATHER]),
    "widened": (lambda z, t: picked(z.float(), t), [GATHER]),
    "shifted first": (lambda z, t: picked(z[:, :-1], t[:, 1:]), [GATHER]),
    "shifted last": (lambda z, t: z.log_softmax(2)[:, ::2].gather(2, t[:, ::2, None]), [GATHER]),
    "loss": (lambda z, t: loss(z.float(), t.where(t % 3 > 0, -100)), [GATHER]),
    "ignored": (lambda z, t: loss(z.float(), t % 3, ignore_index=1, reduction="none"), [GATHER]),
    "capped": (lambda z, t: picked((z.float() / 9).tanh() * 9 / 0.7, t), [GATHER]),
    "negated": (lambda z, t: picked(z.float() * -2 / 3, t), None),
    "argmax": (lambda z, t: z[:, -1].argmax(-1), [ARGMAX]),
    "argmax, kept": (lambda z, t: z.float().argmax(2, keepdim=True), [ARGMAX]),
    "argmax of all": (lambda z, t: z.argmax(), []),
    "argmax of tokens": (lambda z, t: z.argmax(1), []),
    "argmax, saturated": (lambda z, t: z.float().tanh().argmax(-1), []),
    "argmax, narrowed": (lambda z, t: z.float().bfloat16().float().argmax(-1), None),
    "part of the vocabulary": (lambda z, t: z[..., 1:].argmax(-1), []),
    "smoothed": (lambda z, t: loss(z.float(), t, label_smoothing=0.1), []),
    "returned": (lambda z, t: (z, picked(z, t)), []),
    "two entries": (lambda z, t: z.log_softmax(-1).gather(-1, t[..., None].repeat(1, 1, 2)), []),
    "fewer rows": (lambda z, t: z.log_softmax(-1).gather(-1, t[:1, :3, None]), []),
    "a logit": (lambda z, t: z.gather(-1, t[..., None]), []),
    "scaled afterwards": (
        lambda z, t: (z.float().log_softmax(-1) * 2).gather(-1, t[..., None]),
        [],
    ),
    "twice": (lambda z, t: picked(z.float().log_softmax(-1), t), []),
    "rounded top-k": (lambda z, t: z.float().log_softmax(-1).bfloat16().float().topk(3)[0], []),
    "smallest": (lambda z, t: z.topk(3, largest=False).values, []),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_the_result_is_the_stock_one(device, always, dtype, case):
    read, expected = CASES[case]
    found = rewrites(lambda x, w, b, t: read(F.linear(x, w, b), t), *tensors(device, dtype))
    assert expected in (None, found)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_top_k_is_left_where_logits_tie(device, always, dtype):
    def best(x, w, b, _):
        return F.linear(x, w, b).topk(4), F.linear(x.neg(), w, b).float().log_softmax(-1)[0].topk(2)

    expected = [TOPK, "linear + log_softmax + topk"] if dtype == torch.float32 else []
    assert rewrites(best, *tensors(device, dtype)) == expected


def test_nan_and_bad_targets(device, always):
    def both(x, w, _, t):
        return F.linear(x, w).argmax(-1), picked(F.linear(x.neg(), w), t)

    x, weight, bias, target = tensors(device)
    x[0, 1, 0], weight[7, 0] = math.inf, 0
    assert rewrites(both, x, weight, bias, target) == [ARGMAX, GATHER]
    with pytest.raises(RuntimeError, match="target holds -100"):
        without_codegen(both)(x, weight, bias, target.fill_(-100))


def test_dynamic_shapes_through_inductor():
    def score(x, w, _, t):
        return loss(F.linear(x, w)[:, :-1], t[:, 1:]), F.linear(x.neg(), w)[:, -1].argmax(-1)

    fused = compiled(score, report := Report(), dynamic=True, fullgraph=True)
    for tokens in (40, 50):
        arguments = tensors(
            "cpu", tokens=tokens, vocabulary=head_patterns.LEAST_VOCABULARY + tokens
        )
        assert_close(fused(*arguments), score(*arguments))
    assert [what for _, what in report.fused] == [GATHER, ARGMAX]


def test_on_cuda_only_the_epilogue_pays(cuda):
    def score(x, w, _, t):
        return loss(F.linear(x, w).float(), t), F.linear(x.neg(), w).argmax(-1)

    hopper = torch.cuda.get_device_capability() == (9, 0)
    for dtype, expected in [(torch.float32, []), (torch.bfloat16, [GATHER, ARGMAX] * hopper)]:
        assert rewrites(score, *tensors(cuda, dtype, tokens=2000, vocabulary=9001)) == expected


def test_tokens_chosen_by_their_data(device, always):
    def score(x, w, _, t):
        return picked(F.linear(x[t > 100], w), t[t > 100])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert rewrites(score, *tensors(device), fullgraph=True) in ([GATHER], [])


def test_a_small_vocabulary_is_left():
    assert rewrites(lambda x, w, _, t: picked(F.linear(x, w), t), *tensors("cpu")) == []


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_loss_of_a_model(device, always, family):
    model = small_model(family, device, transformers.AutoModelForCausalLM, layers=1)
    ids = torch.randint(3, 99, (2, 17), device=device)

    def score(ids):
        return model(ids, labels=ids.where(ids > 40, -100), use_cache=False).loss

    fused = without_codegen(score, fullgraph=True)
    fused(ids)
    with operators() as events:
        assert_close(fused(ids), score(ids))
    assert "linear_log_prob" in ours(events)
