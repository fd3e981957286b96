"""Runs the fixed suite, your own shapes, or a random sweep."""

import argparse
import re
from collections.abc import Iterable
from pathlib import Path

import torch

from fused_norm.benchmarks import harness, plots, suites, sweep
from fused_norm.benchmarks.jobs import INTERFACES, LAYOUTS, Job, parse_shape

PLOT = Path("fused_norm_shapes.png")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m fused_norm.benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="regex for '<group>: <label>'")
    parser.add_argument("--device", type=torch.device, default=harness.default_device())
    parser.add_argument("--json", type=Path, help="write every time and error here")
    parser.add_argument("--plot", type=Path, help=f"draw the speed-ups; with --shapes, in {PLOT}")
    parser.add_argument("--compile-peer", action=argparse.BooleanOptionalAction)
    parser.add_argument("--sweep", type=int, metavar="SEED", help="run random jobs")
    parser.add_argument("--count", type=int, default=100, help="of the sweep's jobs")
    own = parser.add_argument_group("your own jobs")
    own.add_argument("--shapes", type=parse_shape, nargs="+", metavar="8192x4096", help=Job.__doc__)
    own.add_argument("--operator", choices=harness.BUILDERS, default="skip_layer_norm")
    dtypes = [str(dtype)[6:] for dtype in suites.DTYPES]
    own.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes[:1])
    own.add_argument("--options", nargs="+", default=[])
    own.add_argument("--layout", choices=LAYOUTS, default=LAYOUTS[0])
    own.add_argument("--interface", choices=INTERFACES, default=INTERFACES[0])
    own.add_argument("--eager", action="store_true", help="time Python calls, not graph replay")
    return parser


def chosen_jobs(given: argparse.Namespace) -> Iterable[Job]:
    if given.sweep is not None:
        return sweep.jobs(given.sweep, given.count, given.device)
    if given.shapes is None:
        return suites.jobs(given.device)
    rest = tuple(given.options), given.layout, given.interface, given.eager
    return (
        Job(given.operator, sizes, getattr(torch, dtype), *rest)
        for dtype in given.dtypes
        for sizes in given.shapes
    )


def main() -> None:
    parser = make_parser()
    given = parser.parse_args()
    jobs = [
        job for job in chosen_jobs(given) if re.search(given.pattern, f"{job.group}: {job.label}")
    ]
    print(harness.describe(given.device))
    try:
        results = harness.run(
            jobs, given.device, compile_peer=given.compile_peer, json_path=given.json, verbose=True
        )
    except ValueError as error:
        parser.error(str(error))
    if given.sweep is not None:
        large = [result for result in results if result.moved_bytes > harness.MAX_CACHED_BYTES]
        print("\nFurthest behind a peer:", *sorted(results, key=lambda r: r.speedup)[:15], sep="\n")
        print(
            "\nFurthest from the ceiling:",
            *sorted(large, key=lambda r: r.of_ceiling)[:15],
            sep="\n",
        )
    print(f"\n{harness.summary(results)}")
    if results and (given.plot or given.shapes):
        plots.save(plots.speedups(results, harness.describe(given.device)), given.plot or PLOT)


if __name__ == "__main__":
    main()
