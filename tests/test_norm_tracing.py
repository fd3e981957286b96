"""The registered operators under opcheck, torch.compile, torch.export and autograd."""

import io

import pytest
import torch
from support import SKIP_NORM, SKIP_NORM_, assert_all_same_bits, assert_same_bits, operands
from torch.autograd import forward_ad

import fused_norm

ops = torch.ops.fused_norm


@pytest.mark.parametrize("extras", [False, True])
def test_opcheck(device, kind, extras):
    x, s, w, b = operands((2, 3, 16), torch.bfloat16, device).values()
    rest = (w, b, 1e-5, None, kind == "layer")
    options = {"return_sum": extras, "return_stats": extras}
    for op, arguments in [
        (ops.norm, (x, s[0].float(), *rest)),
        (ops.norm, (x.transpose(0, 1), None, None, None, 1e-5, [2, 16], kind == "layer")),
        (ops.norm_, (x, s, *rest)),
        (ops.norm_out, (torch.zeros_like(x), x, s, *rest)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments, options).values()) == {"SUCCESS"}


@pytest.mark.parametrize("scales", ["given", "rows", "groups"])
def test_opcheck_with_codes(device, scales):
    x, s, w, b = operands((2, 3, 16), torch.bfloat16, device).values()
    rest = (x, s, w, b, 1e-5, None, True)
    options = {"input_scale": s[:, :1], "gate": s, "code_dtype": torch.int8, "return_sum": True}
    options["code_scale"] = torch.ones(1, device=device) if scales == "given" else None
    options["group_size"] = 4 if scales == "groups" else None
    options["column_major_scales"] = True
    separate = (x, s.clone(), *rest[2:])
    for op, arguments in [
        (ops.norm, rest),
        (ops.norm_out, (x.to(torch.int8), *rest)),
        (ops.norm_skip_, (None if scales == "rows" else x.to(torch.int8), *separate)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments, options).values()) == {"SUCCESS"}


class Block(torch.nn.Module):
    """Every kind of call."""

    def __init__(self):
        super().__init__()
        self.first = fused_norm.SkipLayerNorm(
            16, return_sum=True, return_stats=True, input_bias=True
        )
        self.second = fused_norm.RMSNorm(16, weight_offset=1.0)
        self.third = fused_norm.RMSNorm(16, quantize=fused_norm.Quantize(torch.int8, group_size=8))
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter)

    def forward(self, x, s):
        y, total, mean, rstd = self.first(x, s[:1])
        y, total, scale = fused_norm.skip_rms_norm_(y, total, self.second.weight, return_stats=True)
        out = fused_norm.layer_norm(total, x.shape[-1], out=torch.empty_like(x))
        return self.second(y), out, mean, rstd, scale, *self.third(y, input_scale=s[:1], gate=x)


@pytest.mark.parametrize("grad", [False, True])
def test_compile_once_for_all_shapes(device, grad):
    torch.compiler.reset()
    block = Block().to(device)
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    with torch.set_grad_enabled(grad), torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(3, 5, 16), (4, 7, 16)]:
            x, s = torch.randn(2, *shape, device=device).unbind()
            assert_all_same_bits(compiled(x.clone(), s.clone()), block(x, s))


def test_compiled_in_place_call_writes_the_callers_tensors(device, kind):
    x, s, w, _ = operands((5, 32), torch.float16, device).values()
    expected = SKIP_NORM[kind](x, s, w, return_sum=True)
    torch.compile(SKIP_NORM_[kind], fullgraph=True, dynamic=True)(x, s, w)
    assert_all_same_bits((x, s), expected)


def test_compiled_jagged(device):
    x, s, w, _ = operands((9, 32), torch.float32, device).values()
    offsets = torch.tensor([0, 4, 9], device=device)
    nested = [torch.nested.nested_tensor_from_jagged(t, offsets) for t in (x, s)]
    result = torch.compile(fused_norm.skip_rms_norm, fullgraph=True, backend="aot_eager")(
        *nested, w
    )
    assert_same_bits(result.values(), fused_norm.skip_rms_norm(x, s, w))


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_loads_and_decomposes(device, strict):
    block = Block().to(device)
    dims = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens")}
    example = tuple(torch.randn(3, 5, 16, device=device) for _ in range(2))
    program = torch.export.export(block, example, dynamic_shapes=(dims, dims), strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    x, s = torch.randn(2, 6, 9, 16, device=device)
    for loaded in (torch.export.load(file), program.run_decompositions()):
        assert_all_same_bits(loaded.module()(x, s), block(x, s))


def test_row_count_that_depends_on_data(device):
    def select(x, s):
        keep = (x[:, 0] > 0).nonzero()[:, 0]
        return fused_norm.skip_layer_norm(x[keep], s[keep])

    x, s, _, _ = operands((20, 8), torch.float32, device).values()
    assert_same_bits(torch.compile(select, fullgraph=True, backend="aot_eager")(x, s), select(x, s))


def in_place(x, s, w):
    return fused_norm.skip_rms_norm_(x * 1, s * 1, w)[1]


def into_out(x, s, w):
    return fused_norm.skip_rms_norm(x, s, w, out=torch.zeros_like(x))


@pytest.mark.parametrize("tracked", range(3))
@pytest.mark.parametrize(
    "function",
    [
        fused_norm.skip_rms_norm,
        in_place,
        into_out,
        torch.compile(fused_norm.skip_rms_norm, backend="aot_eager", fullgraph=True),
    ],
    ids=["eager", "in place", "out", "compiled"],
)
def test_backward_raises(device, function, tracked):
    torch.compiler.reset()
    arguments = list(operands((3, 8), torch.float32, device, "rms").values())
    expected = function(*arguments)
    arguments[tracked].requires_grad_()
    result = function(*arguments)
    assert_same_bits(result.detach(), expected)
    with pytest.raises(RuntimeError, match="skip_rms_norm: fused_norm is for inference"):
        result.sum().backward()


def test_forward_mode_raises(device):
    x = torch.randn(3, 8, device=device)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        fused_norm.rms_norm(forward_ad.make_dual(x, x), 8)


@pytest.mark.parametrize("direct", [False, True])
def test_autograd_notices_writes(device, direct):
    x, s, w, _ = operands((3, 8), torch.float32, device).values()
    product = (w.requires_grad_() * s).sum()
    if direct:
        ops.norm_(x, s, None, None, None, None, False)
    else:
        fused_norm.skip_rms_norm_(x, s)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_profiler_sees_the_operator():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fused_norm.rms_norm(torch.ones(2, 8), 8)
        ops.softmax.default(torch.ones(2, 8), -1)
    names = {event.name for event in profile.events()}
    assert names >= {"fused_norm::norm", "fused_norm::softmax"}


def outcome(operator, args, kwargs):
    try:
        outputs = operator(*args, **kwargs)
    except (RuntimeError, TypeError, IndexError) as error:
        return type(error)
    return type(outputs), [(each.tolist(), each.requires_grad) for each in outputs]


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((-1,), {}),
        ((0, 2.0), {"log": True}),
        ((), {"dim": 0, "scale": 2, "softcap": 3.0}),
        ((), {"softcap": 3.0, "dim": 0}),  # out of order
        ((0,), {"dim": 1}),
        ((0,), {"unknown": 1}),
        ((), {}),
        ((5,), {}),
        (("0",), {}),
        ((0, 1.0, None, None, False, False, None, False, None, "one too many"), {}),
        ((0, 1.0, torch.ones(3, requires_grad=True)), {}),
        ((0, 1.0, torch.arange(3.0)._neg_view()), {}),
    ],
    ids=str,
)
def test_an_overloads_shortcut_does_what_the_dispatcher_does(args, kwargs):
    args = torch.randn(2, 3), *args
    assert outcome(ops.softmax.default, args, kwargs) == outcome(ops.softmax, args, kwargs)


def test_inference_mode_and_meta_tensors(device):
    x, s, w, _ = operands((3, 8), torch.float32, device).values()
    expected = fused_norm.skip_rms_norm(x, s, w)
    with torch.inference_mode():
        assert_same_bits(fused_norm.skip_rms_norm_(x.clone(), s.clone(), w)[0], expected)
    result = fused_norm.rms_norm(x.to("meta"), 8, out_dtype=torch.half)
    assert (result.is_meta, result.shape, result.dtype) == (True, x.shape, torch.half)
