"""The figures of the commands and the notebook."""

from collections.abc import Callable
from pathlib import Path

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from fused_norm.benchmarks.harness import Result

OURS, CEILING = "fused_norm", "ceiling"
COLOURS = {
    OURS: "#c0392b",
    CEILING: "#222222",
    "eager": "#7f8c8d",
    "compile": "#2471a3",
    "Liger": "#1e8449",
    "FlashInfer": "#b9770e",
    "QuACK": "#7d3c98",
    "ONNX Runtime": "#148f77",
}


def bandwidth(results: list[Result]) -> Figure:
    figure, panels = _panels(results, lambda r: r.job.operator)
    for axes, members in panels:
        _lines(
            axes, members, 1, lambda r: {k: r.moved_bytes / t / 1e3 for k, t in _times(r).items()}
        )
        axes.set(xlabel="width", ylabel="GB/s (higher is better)", ylim=(0, None))
    return _with_legend(figure)


def latency(results: list[Result]) -> Figure:
    def title(result: Result) -> str:
        job = result.job
        return f"width {job.shape[1]}, {'Python calls' if job.eager else 'CUDA graph replay'}"

    figure, panels = _panels(results, title)
    for axes, members in panels:
        _lines(axes, members, 0, _times)
        axes.set(xlabel="rows", ylabel="microseconds (lower is better)", yscale="log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    return _with_legend(figure)


def error(results: list[Result]) -> Figure:
    figure, panels = _panels(results, lambda r: r.job.operator)
    for axes, members in panels:
        _lines(axes, members, 1, lambda r: {OURS: r.errors["default"], "eager": r.errors["eager"]})
        axes.axhline(1, color=COLOURS[CEILING], linestyle="--", label="allowed")
        axes.set(xlabel="width", ylabel="worst error against float64 / allowed", ylim=(0, None))
    return _with_legend(figure)


def speedups(results: list[Result], title: str = "") -> Figure:
    figure, axes = pyplot.subplots(figsize=(9, 1.4 + 0.42 * len(results)), layout="constrained")
    places = range(len(results))
    series = {
        "against PyTorch eager": ([r.peers["eager"] / r.time for r in results], -0.2, "eager"),
        "against the best peer": ([r.speedup for r in results], 0.2, OURS),
    }
    for name, (values, shift, colour) in series.items():
        bars = axes.barh(
            [p + shift for p in places], values, 0.4, label=name, color=COLOURS[colour]
        )
        axes.bar_label(bars, fmt="%.2f×", padding=2, fontsize=8)
    axes.axvline(1, color=COLOURS[CEILING], linewidth=0.8)
    axes.set_yticks(places, [result.job.label for result in results])
    axes.set(title=title, xlabel="speed-up")
    axes.margins(x=0.1, y=0.02)
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def models(times: dict[str, dict[str, float]], title: str = "") -> Figure:
    """`times` has milliseconds for each job and variant, as `models.run` gives them."""
    figure, grid = pyplot.subplots(
        len(times), figsize=(8, 0.6 + 1.7 * len(times)), squeeze=False, layout="constrained"
    )
    for axes, (job, row) in zip(grid[:, 0], times.items(), strict=True):
        colours = [
            COLOURS[OURS if name in ("fuse", "backend", "pass") else "eager"] for name in row
        ]
        axes.bar_label(
            axes.barh(list(row), list(row.values()), color=colours), fmt="%.4g", padding=2
        )
        axes.set_title(job, fontsize=10)
        axes.margins(x=0.1)
        axes.invert_yaxis()
    figure.suptitle(title)
    figure.supxlabel("milliseconds (lower is better)", fontsize=10)
    return figure


def save(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=120)
    print(f"\nThe plot is in {path}")


def _times(result: Result) -> dict[str, float]:
    return {OURS: result.time, CEILING: result.ceiling} | result.peers


def _panels(
    results: list[Result], title: Callable[[Result], str]
) -> tuple[Figure, list[tuple[Axes, list[Result]]]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(f"{title(result)}, {str(result.job.dtype)[6:]}", []).append(result)
    figure, grid = pyplot.subplots(
        1, len(groups), figsize=(5 * len(groups), 3.8), squeeze=False, layout="constrained"
    )
    for axes, text in zip(grid[0], groups, strict=True):
        axes.set_title(text)
    return figure, list(zip(grid[0], groups.values(), strict=True))


def _lines(
    axes: Axes, results: list[Result], dim: int, values: Callable[[Result], dict[str, float]]
) -> None:
    points: dict[str, list[tuple[int, float]]] = {}
    for result in results:
        for name, value in values(result).items():
            points.setdefault(name, []).append((result.job.shape[dim], value))
    for name, line in points.items():
        style = {CEILING: "--", OURS: "o-"}.get(name, "x:")
        axes.plot(*zip(*sorted(line), strict=True), style, label=name, color=COLOURS[name])
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.grid(alpha=0.3)


def _with_legend(figure: Figure) -> Figure:
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.get_lines()}
    figure.legend(
        lines.values(), lines, loc="outside lower center", ncols=len(lines), frameon=False
    )
    return figure
