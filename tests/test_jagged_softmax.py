"""The softmaxes and products of jagged tensors, against the same call on each sequence."""

import pytest
import torch
from support import assert_same_bits, refused

import fused_norm


class Batch:
    """Makes jagged tensors of three sequences that share their offsets."""

    def __init__(self, device, gaps=False):
        self.device = device
        self.offsets = torch.tensor([0, 3, 4, 9], device=device)
        self.lengths = torch.tensor([2, 1, 4], device=device) if gaps else None

    def nest(self, values):
        return torch.nested.nested_tensor_from_jagged(values, self.offsets, self.lengths)

    def jagged(self, *shape):
        return self.nest(self.dense(9, *shape))

    def dense(self, *shape):
        return torch.randn(shape, device=self.device)


@pytest.fixture(params=[False, True], ids=["packed", "gaps"])
def batch(request, device):
    return Batch(device, request.param)


def check(function, *tensors, rank, **options):
    """Tensors of `rank` dimensions have one for the batch."""

    def sequence(value, index):
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_nested:
            return value.unbind()[index]
        return value[index % len(value)] if value.dim() == rank else value

    def as_tuple(outputs):
        return outputs if isinstance(outputs, tuple) else (outputs,)

    outputs = as_tuple(function(*tensors, **options))
    for index in range(3):
        expected = function(
            *(sequence(tensor, index) for tensor in tensors),
            **{name: sequence(value, index) for name, value in options.items()},
        )
        actual = tuple(output.unbind()[index] for output in outputs)
        torch.testing.assert_close(actual, as_tuple(expected), equal_nan=True)
    return outputs[0]


@pytest.mark.parametrize("function", [fused_norm.softmax, fused_norm.log_softmax])
@pytest.mark.parametrize("dim", [-1, -2, -3])
def test_softmax(batch, function, dim):
    x, bias, mask = batch.jagged(2, 5), batch.jagged(1, 5), batch.nest(batch.dense(9, 2, 5) > 0)
    assert check(function, x, dim, rank=4).shape == x.shape
    check(function, x, dim, rank=4, scale=0.5, bias=bias, mask=mask, is_causal=True)
    check(function, x, dim, rank=4, bias=batch.dense(1, 1, 2, 5), mask=batch.dense(5) > 0)
    check(function, x, dim, rank=4, bias=batch.dense(3, 1, 1, 5), dtype=torch.float64)
    check(function, x.transpose(1, 2), dim, rank=4, is_causal=True)
    check(function, batch.nest(batch.dense(9, 2, 5).fill_(-torch.inf)), dim, rank=4)


@pytest.mark.parametrize("dim", [1, 2, -1])
def test_softmax_is_torchs(device, dim):
    x = Batch(device).jagged(5)
    torch.testing.assert_close(fused_norm.softmax(x, dim).values(), x.softmax(dim).values())


def test_sequences_of_scores(batch):
    check(fused_norm.softmax, batch.jagged(), -1, rank=2)


def test_gemm_softmax(batch):
    def product(a, b, rank=3, **options):
        return check(fused_norm.gemm_softmax, a, b, rank=rank, return_stats=True, **options)

    x, dense = batch.jagged(8), batch.dense
    product(x, dense(8, 5), bias=batch.jagged(5), scale=0.5, log=True)
    product(x, dense(8, 5), is_causal=True)
    product(x, dense(3, 8, 5), mask=dense(5) > 0)
    product(batch.jagged(2, 8).transpose(1, 2), dense(2, 8, 5), rank=4)
    product(batch.jagged(2, 8), batch.jagged(8, 5), rank=4)
    product(dense(3, 2, 8), x.transpose(1, 2))
    assert not product(x.transpose(1, 2), batch.jagged(5)).is_nested
    check(fused_norm.LinearSoftmax(8, 5, device=batch.device), x, rank=3)


def test_linear_log_prob(batch):
    target = torch.randint(20, (9,), device=batch.device)
    target[0] = -100
    if batch.lengths is not None:
        target[2] = 99  # in a gap
    arguments = batch.jagged(8), batch.dense(20, 8), batch.nest(target), batch.dense(20)
    check(fused_norm.linear_log_prob, *arguments, rank=3, scale=0.5, return_entropy=True)


def test_top_k_and_sampling(batch):
    x, weight, each = batch.jagged(8), batch.dense(20, 8), batch.dense(9).abs() + 0.1
    if batch.lengths is not None:
        each[2] = -1  # in a gap
    for function, third, temperature in [
        (fused_norm.linear_top_k, 3, batch.nest(each)),
        (fused_norm.linear_sample, None, batch.nest(each.clamp(max=0))),
        (fused_norm.linear_sample, None, each.new_zeros(1, 1)),
    ]:
        outputs = function(x, weight, third, softcap=9.0, temperature=temperature)
        own = temperature.unbind() if temperature.is_nested else [0] * x.size(0)
        for rows, t, *actual in zip(x.unbind(), own, *(o.unbind() for o in outputs), strict=True):
            expected = function(rows, weight, third, softcap=9.0, temperature=t)
            torch.testing.assert_close(actual, list(expected))


def test_soft_cap(batch):
    x = batch.jagged(8)
    for dim in (1, 2):
        result = fused_norm.softmax(x, dim, softcap=0.5)
        for rows, actual in zip(x.unbind(), result.unbind(), strict=True):
            torch.testing.assert_close(actual, (rows.mul(2).tanh() / 2).softmax(dim - 1))


def test_compiled(device):
    def heads(x, weight):
        return fused_norm.softmax(x), fused_norm.gemm_softmax(x, weight)

    arguments = Batch(device).jagged(8), torch.randn(8, 5, device=device)
    compiled = torch.compile(heads, fullgraph=True, backend="aot_eager")
    for actual, expected in zip(compiled(*arguments), heads(*arguments), strict=True):
        assert_same_bits(actual.values(), expected.values())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_refusals(device):
    batch = Batch(device)
    x, other, dense = batch.jagged(8), Batch(device).jagged(8), batch.dense
    with refused("softmax", "dim is 0; for a jagged input it must be from 1 to 2", IndexError):
        fused_norm.softmax(x, 0)
    for bias in (other, dense(5, 8)):
        with refused("log_softmax", "bias has shape"):
            fused_norm.log_softmax(x, bias=bias)
    with refused("softmax", "input is dense; beside a jagged bias it must be jagged"):
        fused_norm.softmax(dense(3, 1, 8), bias=x)
    with refused("softmax", "mask has dtype float32; it must be bool"):
        fused_norm.softmax(x, 1, mask=x)
    for b in (x.transpose(1, 2), dense(8)):
        with refused("gemm_softmax", "a has shape"):
            fused_norm.gemm_softmax(x, b)
    target = torch.zeros(9, dtype=torch.long, device=device)
    with refused("linear_log_prob", "target is dense"):
        fused_norm.linear_log_prob(x, dense(4, 8), target)
    with refused("linear_log_prob", "target has shape"):
        fused_norm.linear_log_prob(x, dense(4, 8), Batch(device).nest(target))
    strided = torch.nested.nested_tensor([dense(2, 8), dense(3, 8)])
    with refused("softmax", "input is a strided nested tensor"):
        fused_norm.softmax(strided)
    with refused("rms_norm", "input is a strided nested tensor"):
        fused_norm.rms_norm(strided, 8)
