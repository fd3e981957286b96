"""Measures the planners' fitted numbers again: each choice beside the plans that it passed over."""

import argparse
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

from fused_norm import _C
from fused_norm.benchmarks import harness
from fused_norm.benchmarks.decisions import DECISIONS, Decision, Request
from fused_norm.benchmarks.jobs import Job

PLANS: Any = _C


@contextmanager
def forced(fields: Request) -> Iterator[None]:
    """This thread's CUDA calls follow `fields`, each of which is in one planner's request."""
    planners = {
        PLANS.request_plan: PLANS.PlanRequest,
        PLANS.request_gemm_plan: PLANS.GemmRequest,
        PLANS.request_direct_plan: PLANS.DirectRequest,
    }
    requests = {send: new() for send, new in planners.items()}
    enums = {"access": PLANS.Access, "kind": PLANS.GemmKind}
    for name, value in fields.items():
        request = next((each for each in requests.values() if hasattr(each, name)), None)
        if request is None:
            raise ValueError(f"no planner has the field {name}")
        setattr(request, name, getattr(enums[name], str(value)) if name in enums else value)
    try:
        for send, request in requests.items():
            send(request)
        yield
    finally:
        for send, new in planners.items():
            send(new())


def name_of(fields: Request) -> str:
    return " ".join(f"{name}={value}" for name, value in fields.items())


@dataclass
class Comparison:
    """Times are in microseconds."""

    job: Job
    chosen: float
    alternatives: dict[str, float]  # those that a kernel runs

    @property
    def best(self) -> str:
        return min(self.alternatives, key=self.alternatives.__getitem__, default="none")

    @property
    def regret(self) -> float:
        """How many times as long as the best plan the planner's own takes."""
        return max(self.chosen / self.alternatives.get(self.best, math.inf), 1)

    def __str__(self) -> str:
        return f"{self.job.label:60} {self.chosen:9.2f} us, regret {self.regret:.2f}: {self.best}"


def compare(job: Job, alternatives: list[Request], device: torch.device) -> Comparison:
    case = harness.BUILDERS[job.operator](job, device)
    timer, call = harness.Timer(job, case, device), case.ours["default"]
    comparison = Comparison(job, timer(call), {})
    for fields in alternatives:
        with forced(fields):
            try:
                comparison.alternatives[name_of(fields)] = timer(call)
            except RuntimeError as error:
                if "no kernel" not in str(error):
                    raise
    return comparison


def measure(decision: Decision, device: torch.device) -> Iterator[Comparison]:
    """Prints each job, and marks where along a series another plan takes the lead."""
    for series in decision.series:
        leader = None
        for job in series:
            comparison = compare(job, decision.alternatives, device)
            # A smaller lead is within the scatter.
            beaten = comparison.alternatives.get(leader or "", math.inf) / 1.03
            if comparison.alternatives and comparison.alternatives[comparison.best] < beaten:
                if leader:
                    print(f"  crossover from {leader} to {comparison.best}")
                leader = comparison.best
            print(comparison, flush=True)
            yield comparison
        torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m fused_norm.benchmarks.planners", description=__doc__
    )
    parser.add_argument("pattern", nargs="?", default="", help="regex for a planner's functions")
    parser.add_argument("--json", type=Path, help="write every time here, to fit an estimate to")
    given = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the planners choose among CUDA kernels, and there is no GPU")
    device = torch.device("cuda")
    print(harness.describe(device))
    lines, times = ["| Functions | Mean regret | Worst |", "|---|---|---|"], []
    for decision in DECISIONS:
        if not re.search(given.pattern, decision.functions):
            continue
        print(f"\n{decision.functions}")
        found = [*measure(decision, device)]
        worst = max(found, key=lambda comparison: comparison.regret)
        mean = geometric_mean(comparison.regret for comparison in found)
        lines += [f"| {decision.functions} | {mean:.3f} | {worst.regret:.2f}: {worst.job.label} |"]
        times += [{"job": c.job.label, "chosen": c.chosen} | c.alternatives for c in found]
    print("", *lines, sep="\n")
    if given.json:
        given.json.write_text(json.dumps(times))


if __name__ == "__main__":
    main()
