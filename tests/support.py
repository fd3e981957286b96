"""Helpers that the test files share."""

import contextlib
import re

import pytest
import torch
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import fused_norm
from fused_norm import _C, reference

SKIP_NORM = {"layer": fused_norm.skip_layer_norm, "rms": fused_norm.skip_rms_norm}
SKIP_NORM_ = {"layer": fused_norm.skip_layer_norm_, "rms": fused_norm.skip_rms_norm_}
NORM = {"layer": fused_norm.layer_norm, "rms": fused_norm.rms_norm}
CODES = [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8]


def operands(shape, dtype, device, kind="layer", mean=0.0):
    """Keyword arguments for a skip norm, with weights far from 1."""
    tensors = {
        "input": torch.randn(shape, device=device) * 2 + mean,
        "skip": torch.randn(shape, device=device),
        "weight": torch.randn(shape[-1], device=device) * 2,
    }
    if kind == "layer":
        tensors["bias"] = torch.randn(shape[-1], device=device)
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}


def sink_factors(m, n, device):
    """Whose product is zero in its first column, and in each row one low value in the others."""
    a, b = torch.zeros(m, 64, device=device), torch.zeros(64, n, device=device)
    a[:, 0], b[0, 1:] = torch.linspace(10, 20, m), -1
    return a.bfloat16(), b.bfloat16()


def run(kind, input, skip=None, **options):
    if skip is None:
        return NORM[kind](input, input.shape[-1], **options)
    return SKIP_NORM[kind](input, skip, **options)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    assert actual.shape == expected.shape
    if actual.dtype in CODES:
        actual, expected = actual.float(), expected.float()
    same = (actual == expected) & (actual.signbit() == expected.signbit())
    assert (same | (actual.isnan() & expected.isnan())).all()


def assert_all_same_bits(actual, expected):
    for a, e in zip(actual, expected, strict=True):
        assert_same_bits(a, e)


def assert_within_contract(actual, expected):
    assert expected.error(actual) <= 1


def check(kind, input, skip=None, **options):
    """Compares every output of a norm with float64, and returns the result."""
    expected = reference.norm(input, skip, centered=kind == "layer", **options)
    result, total, *stats = run(kind, input, skip, return_sum=True, return_stats=True, **options)
    assert result.dtype == (options.get("out_dtype") or input.dtype)
    assert_within_contract(result, expected.result)
    assert_same_bits(total, expected.sum)
    wanted = [expected.mean, expected.rstd] if kind == "layer" else [expected.rstd]
    for actual, statistic in zip(stats, wanted, strict=True):
        assert actual.dtype == torch.float32
        assert_within_contract(actual, statistic)
    # Without the extra outputs, another kernel runs.
    assert_same_bits(run(kind, input, skip, **options), result)
    return result


def check_codes(kind, input, skip=None, *, quantize, **options):
    """Compares a quantised norm with float64, and returns its codes and scale."""
    centered = kind == "layer"
    expected = reference.norm(
        input, skip, centered=centered, quantized_dtype=quantize.dtype, **options
    )
    options["quantize"] = quantize
    (codes, scale), total, *stats = run(
        kind, input, skip, return_sum=True, return_stats=True, **options
    )
    assert (codes.dtype, codes.shape) == (quantize.dtype, input.shape)
    if quantize.scale is None:
        assert scale.dtype == torch.float32
        wanted = reference.scales(expected.result, quantize.dtype, quantize.group_size)
        assert_within_contract(scale, wanted)
        assert_column_major(scale)
    else:
        assert scale is quantize.scale
    assert reference.wrong_codes(expected.result, codes, scale) == 0
    assert_same_bits(total, expected.sum)
    assert_within_contract(stats[-1], expected.rstd)
    assert_all_same_bits(run(kind, input, skip, **options), (codes, scale))
    return codes, scale


class Guarded:
    """A copy of a tensor at any offset and row pitch, with NaN all round it."""

    BAND = 64

    def __init__(self, tensor, offset=0, padding=0):
        *rows, width = tensor.shape
        padded = torch.Size([*rows, width + padding])
        self.buffer = tensor.new_full([padded.numel() + offset + 2 * self.BAND], torch.nan)
        self.tensor = self.buffer[self.BAND + offset : -self.BAND].view(padded)[..., :width]
        self.tensor.copy_(tensor)

    def assert_bands_untouched(self):
        assert not self.tensor.isnan().any()
        assert self.buffer.isnan().sum() == self.buffer.numel() - self.tensor.numel()


def _request(request, enum, fields):
    for name, value in fields.items():
        setattr(request, name, getattr(enum, value) if isinstance(value, str) else value)
    return request


@contextlib.contextmanager
def forced_plan(**fields):
    if fields.get("cluster", 1) > 1 and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("needs clusters of 16 blocks")
    _C.request_plan(_request(_C.PlanRequest(), _C.Access, fields))
    try:
        yield
        for name in fields.keys() & {"streaming", "vectors", "cluster"}:
            assert getattr(_C.last_plan(), name) == fields[name]
    finally:
        _C.request_plan(_C.PlanRequest())


@contextlib.contextmanager
def forced_direct_gemm(**fields):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs a Hopper GPU, or a later one")
    _C.request_direct_plan(_request(_C.DirectRequest(), None, {"direct": True} | fields))
    try:
        with forced_gemm_plan("cuda", kind="workspace"):
            yield
        assert _C.last_direct_plan()
    finally:
        _C.request_direct_plan(_C.DirectRequest())


@contextlib.contextmanager
def forced_gemm_plan(device, **fields):
    if fields["kind"] == "decode":
        if device == "cpu" or not _C.decodes(torch.cuda.current_device()):
            pytest.skip("needs an Ampere GPU, or a later one")
    elif fields["kind"] != "workspace" and (
        device == "cpu" or torch.cuda.get_device_capability() != (9, 0)
    ):
        pytest.skip("needs a Hopper GPU")
    _C.request_gemm_plan(_request(_C.GemmRequest(), _C.GemmKind, fields))
    try:
        yield
        assert _C.last_gemm_plan().kind.name == fields["kind"]
    finally:
        _C.request_gemm_plan(_C.GemmRequest())


class ThroughDispatcher(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


class LlamaNorm(torch.nn.Module):
    def __init__(self, width, eps=1e-6):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.ones(width)), eps

    def forward(self, x):
        y = x.float()
        y = y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * y.to(x.dtype)


def assert_column_major(scale):
    """As a block-scaled GEMM takes it, once the leading dimensions are viewed as one."""
    matrix = scale.view(-1, scale.shape[-1])
    assert matrix.T.is_contiguous()
    assert 1 in matrix.shape or matrix.stride() == (1, matrix.shape[0])


def randomised(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module


@contextlib.contextmanager
def fused_calls(count):
    """Asserts how often the norm operator runs. Gives a list that will name all operators run."""
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    events = profile.events()
    outermost = [e for e in events if getattr(e.cpu_parent, "name", None) != e.name]
    names += [event.name for event in outermost]
    calls = names.count("fused_norm::norm")
    assert count in (None, calls), f"{calls} fused norms ran"


def peak_memory(call):
    """The most bytes that PyTorch's allocators hold for it at once, on any device."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        call()
    events = profile.profiler.kineto_results.events()
    return torch.tensor([e.nbytes() for e in events if e.name() == "[memory]"]).cumsum(0).max()


def refused(function, message, error=RuntimeError):
    return pytest.raises(error, match=re.escape(f"{function}: {message}"))


def check_softmax(input, dim=-1, log=False, dtype=None, **options):
    function = fused_norm.log_softmax if log else fused_norm.softmax
    result = function(input, dim, dtype=dtype, **options)
    assert result.dtype == (dtype or input.dtype)
    assert_within_contract(result, reference.softmax(input, dim, log=log, **options).result)
    return result


def check_gemm(a, b, out_dtype=None, **options):
    outputs = fused_norm.gemm_softmax(a, b, out_dtype=out_dtype, return_stats=True, **options)
    assert outputs[0].dtype == (out_dtype or torch.promote_types(a.dtype, b.dtype))
    for actual, expected in zip(outputs, reference.gemm_softmax(a, b, **options), strict=True):
        assert_within_contract(actual, expected)
    assert_same_bits(fused_norm.gemm_softmax(a, b, out_dtype=out_dtype, **options), outputs[0])
    return outputs[0]


DTYPES = st.sampled_from([torch.float16, torch.bfloat16, torch.float32])
widths = st.integers(1, 300) | st.integers(1, 700).map(lambda n: 8 * n) | st.integers(1, 9000)


def draw_tensor(data, shape, dtype, device, broadcasts=False):
    """Random values in a random layout: permuted, padded, offset or stepped."""
    if broadcasts and data.draw(st.booleans()):
        shape = [data.draw(st.sampled_from([size, size, 1])) for size in shape]
        shape = shape[data.draw(st.integers(0, len(shape) - 1)) :]
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 99)))
    values = torch.randn(shape, generator=generator)
    values = (values > -0.5 if dtype == torch.bool else values).to(device, dtype)
    if data.draw(st.booleans()):
        return values
    dims = list(range(len(shape)))
    order = data.draw(
        st.permutations(dims[:-1]).map(lambda p: [*p, dims[-1]]) | st.permutations(dims)
    )
    strides, reach = [0] * len(shape), data.draw(st.sampled_from([1, 1, 1, 2]))
    for dim in reversed(order):
        strides[dim] = reach
        reach = reach * shape[dim] + data.draw(st.sampled_from([0, 0, 1, 8]))
    offset = data.draw(st.sampled_from([0, 0, 1, 3, 8]))
    buffer = values.new_full([reach + offset], torch.nan)
    return buffer.as_strided(shape, strides, offset).copy_(values)
