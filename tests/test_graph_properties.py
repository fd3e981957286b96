"""Generated functions through the graph routes, against the same functions run eagerly."""

import copy
import random
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from graph_support import after_aot, compiled, exported, operators, ours

from fused_norm import Report
from fused_norm.fusion import norm_patterns, rewrite, softmax_patterns

SHAPE = (3, 4, 8)
# Each line computes {out} from earlier values {a}, {b} and {c}, the weight w and the mask m.
NORMS = [
    "{out} = F.layer_norm({a}, [8], w, w.flip(0))",
    "{out} = F.rms_norm({a}, [8], w, 1e-3)",
    "{out} = w * rms({a}.float()).to(w.dtype)",
    "{out} = (rms({a}.float()) * (1 + w.float())).to(w.dtype)",
]
SOFTMAXES = [
    "{out} = ({a} + m).softmax(-1)",
    "{out} = ({a} * 0.5).masked_fill(m < 0, -torch.inf).softmax(-1)",
    "{out} = ({a} * 0.3 + m).log_softmax(-1)",
]
SUMS = ["{a} + {b}", "{a} + {b} * 1.5", "({a} + w) + {b}", "{b} + w * {a}", "{a} + {b}[:1]"]
WRITES = ["{a}.mul_(2)", "{a}[0].zero_()", "{a}.mT[1, 2].add_(1)", "{a}.add_({b} * 0.5)"]
VIEWS = ["{out} = {a}.view(3, 4, 8)", "{out} = {a}.detach()", "{out} = {a}[:]"]


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)


@dataclass
class Case:
    source: str
    arguments: tuple
    patterns: int
    plain: bool  # without writes or transposed input, so that every pattern must be fused

    def function(self):
        scope = {"torch": torch, "F": F, "rms": rms}
        exec(self.source, scope)
        return scope["function"]


def generate(seed, device):
    """Results are returned and never read again, so that no difference grows on its way."""
    rng = random.Random(seed)
    values, results, lines = ["x", "y", "z"], [], []

    def emit(template, out=None, **fixed):
        lines.append(template.format(out=out, **({k: rng.choice(values) for k in "ab"} | fixed)))

    for step in range(rng.randint(2, 3)):
        emit("{out} = " + rng.choice(SUMS), total := f"sum{step}", a=(term := rng.choice(values)))
        if rng.random() < 0.3:
            emit(rng.choice(VIEWS), f"view{step}", a=rng.choice([term, total]))
            values.append(f"view{step}")
        if rng.random() < 0.5:
            emit(rng.choice(WRITES), a=rng.choice([term, total, values[-1]]))
        emit(rng.choice(SOFTMAXES if rng.random() < 0.3 else NORMS), f"out{step}", a=total)
        results.append(f"out{step}")
        if rng.random() < 0.6:
            values.append(total)
    lines.append(f"return [{', '.join(results)}], [{', '.join(values[3:])}]")

    generator = torch.Generator().manual_seed(seed)
    dtype = rng.choice([torch.float32, torch.float16, torch.bfloat16])
    x, y, z = (torch.randn(SHAPE, generator=generator) * 3 for _ in range(3))
    w = torch.randn(8, generator=generator)
    m = (torch.rand(SHAPE[1:], generator=generator) < 0.3) * -1e4
    m[1] = -1e4
    if rng.random() < 0.3:
        x[2, 3, 5] = rng.choice([torch.nan, torch.inf])
    if rng.random() < 0.3:
        y = y.transpose(0, 1).contiguous().transpose(0, 1)
    source = "def function(x, y, z, w, m):\n" + "".join(f"    {line}\n" for line in lines)
    plain = y.is_contiguous() and "_(" not in source
    return Case(source, tuple(t.to(device, dtype) for t in (x, y, z, w, m)), len(results), plain)


def check(case, route, exact_sums=True):
    """Returns what was fused."""
    report = Report()
    candidate = route(case.function(), case.arguments, report)
    given, stock = copy.deepcopy(case.arguments), copy.deepcopy(case.arguments)
    candidate(*copy.deepcopy(given))
    with operators() as events:
        results, sums = candidate(*given)
    expected_results, expected_sums = case.function()(*stock)

    def agree(actual, expected, places):
        """To that many units in the last place of the row's largest value."""
        assert actual.dtype == expected.dtype, case.source
        # On CUDA, PyTorch's own norms and their traces differ in how they lay out a result.
        assert actual.is_cuda or actual.stride() == expected.stride(), case.source
        finite = expected.isfinite()
        scale = expected.where(finite, 0).abs().amax(-1, keepdim=True).double()
        close = (actual.double() - expected).abs() <= places * torch.finfo(actual.dtype).eps * scale
        same = (actual == expected) | (actual.isnan() & expected.isnan())
        assert (same | (close & finite)).all(), case.source

    for actual, expected in zip(results, expected_results, strict=True):
        agree(actual, expected, 8 if actual.dtype == torch.float32 else 2)
    for actual, expected in zip([*sums, *given], [*expected_sums, *stock], strict=True):
        agree(actual, expected, 0 if exact_sums else 2)
    assert len(ours(events)) == len(report.fused), case.source
    return [entry.what for entry in report.fused]


def traced(function, _, report):
    torch.compiler.reset()
    return torch.compile(function, backend=after_aot(lambda g: rewrite.rewrite(g, report)))


@pytest.mark.parametrize(("route", "seeds"), [(exported, range(40)), (traced, range(40, 64))])
def test_generated_functions(device, route, seeds):
    cases = [generate(seed, device) for seed in seeds]
    fused = [check(case, route) for case in cases]
    for case, found in zip(cases, fused, strict=True):
        assert len(found) == case.patterns or not case.plain, case.source
    assert sum(map(len, fused)) > 0.8 * sum(case.patterns for case in cases)
    assert sum("add" in what for found in fused for what in found) > len(cases) / 2


def test_generated_functions_through_inductor(device):
    """In float32, where Inductor rounds the remaining steps as eager code does."""
    cases = (generate(seed, device) for seed in range(100, 200))
    cases = [c for c in cases if c.arguments[0].dtype == torch.float32 and "soft" not in c.source]
    fused = [
        check(case, lambda f, _, report: compiled(f, report), exact_sums=False)
        for case in cases[:2]
    ]
    assert any(fused)


def changed(patterns, **changes):
    """The patterns' matches, with other values for those arguments that they have."""
    matches = patterns.matches

    def wrong(node):
        for match in matches(node):
            arguments = {k: changes.get(k, v) for k, v in match.arguments.items()}
            yield replace(match, arguments=arguments)

    return patterns, "matches", wrong


PLANTED = {
    "writes are ignored": lambda: (rewrite._Site, "_may_change", lambda _: False),
    "a mask is added in float32": lambda: (softmax_patterns, "sum_rounds", lambda _: False),
    "an empty row is zero": lambda: changed(softmax_patterns, empty_is_nan=False),
    "eps is lost": lambda: changed(norm_patterns, eps=0.0),
    "the skip's scale is a little off": lambda: changed(norm_patterns, skip_scale=1.501),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_wrong_rewrite_is_caught(monkeypatch, name):
    monkeypatch.setattr(*PLANTED[name]())
    with pytest.raises(AssertionError, match="def function"):
        for seed in range(40):
            check(generate(seed, "cpu"), exported)
