"""Random programs around a norm: however much is fused, the program's meaning stays."""

import copy

import torch
import torch.nn.functional as F
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from test_fuse_graph import centered, rms
from torch.fx.experimental.proxy_tensor import make_fx

import fused_norm
from fused_norm.fusion import nodes

SHAPE = (3, 8, 8)
SHAPES = [SHAPE, SHAPE, (8,), (8,), (3, 1, 8), (8, 1), (1,), (), (2, 3, 8, 8)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
# Each takes the running value and an operand, or an earlier value.
STEPS = [
    lambda x, t: x + t,
    lambda x, t: t + x,
    lambda x, t: x * t,
    lambda x, t: x * (1 + t),
    lambda x, t: x + t * 0.5,
    lambda x, t: x - t,
    lambda x, t: x * F.silu(t),
    lambda x, t: x.float(),
    lambda x, t: x.to(t.dtype),
    lambda x, t: x.type_as(t),
    lambda x, t: x.clone(),
    lambda x, t: torch.atleast_1d(x),
    lambda x, t: x.mT,
    lambda x, t: x.transpose(0, -2),
    lambda x, t: x.mul_(2),
    lambda x, t: x.add_(t) if torch.broadcast_shapes(x.shape, t.shape) == x.shape else x,
    lambda x, t: (t.mul_(0.5), x)[1],
]
CORES = [
    rms,
    lambda x: rms(x.float()).to(x.dtype),
    lambda x: rms(centered(x.float())),
    lambda x: F.layer_norm(x, x.shape[-1:]),
    lambda x: F.rms_norm(x, x.shape[-2:]),
    lambda x: x.softmax(-1),
    lambda x: (x * 0.5).log_softmax(-1, dtype=torch.float32),
]
steps = st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9), st.booleans()), max_size=4)


def program(before, core, after):
    def function(x, *operands):
        values, returned = list(operands), []
        for step, index, is_returned in [*before, (lambda x, _: core(x), 0, False), *after]:
            x = step(x, values[index % len(values)])
            values.append(x)
            returned += [x] if is_returned and index % 2 else []
        return x, *returned

    return function


@settings(max_examples=300)
@given(before=steps, core=st.sampled_from(CORES), after=steps, data=st.data())
def test_any_program_keeps_its_meaning(before, core, after, data):
    dtype = data.draw(st.sampled_from(DTYPES))
    dtypes = st.just(dtype) | st.sampled_from(DTYPES)
    shapes = [SHAPE, *(data.draw(st.sampled_from(SHAPES)) for _ in range(4))]
    torch.manual_seed(0)
    arguments = [(torch.rand(shape) + 0.5).to(data.draw(dtypes)) for shape in shapes]
    function = program(before, core, after)
    theirs, ours, wide = (copy.deepcopy(arguments) for _ in range(3))
    try:
        expected = function(*theirs)
    except RuntimeError:  # shapes that do not broadcast
        reject()
    graph = make_fx(function, tracing_mode="fake", pre_dispatch=data.draw(st.booleans()))(*wide)
    actual = fused_norm.fuse_graph(graph)(*ours)
    half = any(t.dtype.itemsize == 2 for t in arguments)
    for a, e in zip([*actual, *ours], [*expected, *theirs], strict=True):
        assert (a.dtype, a.shape) == (e.dtype, e.shape)
        assert nodes.memory_order(a) == nodes.memory_order(e)
        error = (a - e).double().abs().max()
        assert not error > (0.1 if half else 1e-4) * (1 + e.double().abs().max())
