"""Runs the benchmarks: `python -m benchmarks`, from the repository's root."""

import argparse
import json
import re
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean

import torch

from benchmarks import norms, softmaxes
from benchmarks.harness import MISSING_PEERS, Result, measure

SUITES = [norms, softmaxes]


def summarise(results: list[Result]) -> None:
    groups = defaultdict(list)
    for result in results:
        groups[result.group].append(result)
    print("\n| Cases | Of ceiling: mean | worst | Against best peer: mean | worst |")
    print("|---|---|---|---|---|")
    for group, members in groups.items():
        furthest = min(members, key=lambda r: r.of_ceiling)
        weakest = min(members, key=lambda r: r.speedup)
        print(
            f"| {group} ({len(members)}) | {geometric_mean(r.of_ceiling for r in members):.0%} "
            f"| {furthest.of_ceiling:.0%}, {furthest.label} "
            f"| {geometric_mean(r.speedup for r in members):.2f}× "
            f"| {weakest.speedup:.2f}×, {weakest.label} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="regex for '<group>: <label>'")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", type=Path, help="write every time here")
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    on_gpu = device.type == "cuda"
    machine = (
        torch.cuda.get_device_name(device) if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    )
    print(f"{machine}, PyTorch {torch.__version__}; microseconds per call")

    torch.set_grad_enabled(False)
    results = []
    for case in (case for suite in SUITES for case in suite.cases(device)):
        if not re.search(arguments.pattern, f"{case.group}: {case.label}"):
            continue
        results.append(result := measure(case))
        print(
            f"{result.label:44} {result.time:9.2f} {result.of_ceiling:7.1%} of ceiling "
            f"{result.speedup:6.2f}x {result.best_peer}",
            flush=True,
        )
        if arguments.json:
            report = {"machine": machine, "torch": torch.__version__, "missing": MISSING_PEERS}
            arguments.json.write_text(json.dumps(report | {"results": [*map(asdict, results)]}))
    summarise(results)
    for name, reason in MISSING_PEERS.items():
        print(f"Not run: {name} ({reason})")


if __name__ == "__main__":
    main()
