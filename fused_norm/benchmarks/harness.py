"""Checks and times jobs: ours, its peers and its ceiling, in the same run."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from tqdm import tqdm

from fused_norm.benchmarks import heads, layers, norms, softmaxes
from fused_norm.benchmarks.jobs import MISSING_PEERS, Case, Contender, Inputs, Job, missing_peers
from fused_norm.timing import replay_time, wall_times

BUILDERS = dict.fromkeys(norms.OPERATORS, norms.case) | softmaxes.BUILDERS
BUILDERS |= dict.fromkeys(heads.OPTIONS, heads.case) | dict.fromkeys(layers.OPTIONS, layers.case)
# Smaller inputs stay in L2 between layers of a model, so they are left there.
MAX_CACHED_BYTES = 4 << 20
ROTATED_BYTES = 200 << 20  # four times an H100's L2


@dataclass
class Result:
    """Times are in microseconds, and errors are fractions of what the contract allows."""

    job: Job
    moved_bytes: int
    ceiling: float
    ours: dict[str, float] = field(default_factory=dict)
    peers: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)

    @property
    def time(self) -> float:
        """Our slowest mode's."""
        return max(self.ours.values())

    @property
    def best_peer(self) -> str:
        """A compiled call pays for its guards, and so is compared with a peer that does too."""
        if self.job.interface == "compile" and "compile" in self.peers:
            return "compile"
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def of_ceiling(self) -> float:
        return self.ceiling / self.time

    @property
    def speedup(self) -> float:
        return self.peers[self.best_peer] / self.time

    def __str__(self) -> str:
        return (
            f"{self.job.label:64} {self.time:10.2f} us {self.of_ceiling:7.1%} of ceiling "
            f"{self.speedup:6.2f}x {self.best_peer}"
        )


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def describe(device: torch.device) -> str:
    cpu = f"CPU, {torch.get_num_threads()} threads"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    return f"{name}, PyTorch {torch.__version__}"


def compiled(function: Contender) -> Contender:
    """torch.compile for the one shape that it will see."""
    return torch.compile(function, dynamic=False, fullgraph=True)


class Timer:
    """Times contenders on one job's inputs."""

    def __init__(self, job: Job, case: Case, device: torch.device) -> None:
        self.device = device
        self.replayed = device.type == "cuda" and not job.eager
        rotated = self.replayed and case.moved_bytes > MAX_CACHED_BYTES
        count = math.ceil(ROTATED_BYTES / case.moved_bytes) if rotated else 1
        self.length = max(2 * count, 6) if rotated else 100
        self.sets = [case.make_inputs() for _ in range(count)]

    def __call__(self, contender: Contender, sets: list[Inputs] | None = None) -> float:
        return self.all([contender], sets)[0]

    @torch.no_grad()
    def all(self, contenders: list[Contender], sets: list[Inputs] | None = None) -> list[float]:
        calls = [[partial(each, **inputs) for inputs in sets or self.sets] for each in contenders]
        if self.replayed:
            return [replay_time(rotation, self.length) for rotation in calls]
        return wall_times([rotation[0] for rotation in calls], self.device)

    def copy(self, moved_bytes: int) -> float:
        copied = partial(torch.randn, max(moved_bytes // 8, 1), device=self.device)
        # On the CPU, a large new tensor would time the kernel's zeroing of pages.
        names = ("input", "out") if self.device.type == "cpu" else ("input",)
        return self(torch.neg, [{name: copied() for name in names} for _ in self.sets])


class Trial:
    """A job whose contenders have been compiled and checked."""

    @torch.no_grad()
    def __init__(self, job: Job, device: torch.device, compile_peer: bool) -> None:
        self.job, self.device = job, device
        case = self.case = BUILDERS[job.operator](job, device)
        inputs = case.make_inputs()
        self.ours = {
            mode: compiled(contender) if job.interface == "compile" else contender
            for mode, contender in case.ours.items()
        }
        self.errors: dict[str, float] = {}
        for mode, contender in self.ours.items():
            error = self.errors[mode] = case.error(mode, contender(**inputs), inputs)
            if not error <= 1:
                raise AssertionError(f"{job.label}, {mode}: the error is {error} times the allowed")
        self.errors["eager"] = case.error("default", case.eager(**inputs), inputs)
        self.peers = {"eager": case.eager}
        if job.interface == "compile" or (compile_peer and not job.eager):
            self.peers["compile"] = compiled(case.eager)
        self.peers |= case.peers
        self.refused: dict[str, str] = {}
        for name, contender in [*self.peers.items()]:
            try:
                contender(**inputs)
            except Exception as error:  # past its limits, for which each has errors of its own
                self.refused[name] = str(error).strip().split("\n")[0]
                del self.peers[name]

    def time(self) -> Result:
        case = self.case
        torch.cuda.empty_cache()  # or the pools of earlier jobs' graphs would stay reserved
        timer = Timer(self.job, case, self.device)
        ceiling = timer(case.ceiling) if case.ceiling else timer.copy(case.moved_bytes)
        times = iter(timer.all([*self.ours.values(), *self.peers.values()]))
        ours, peers = ({name: next(times) for name in names} for names in (self.ours, self.peers))
        return Result(self.job, case.moved_bytes, ceiling, ours, peers, self.errors, self.refused)


def run(
    jobs: Iterable[Job],
    device: torch.device,
    *,
    compile_peer: bool | None = None,
    json_path: Path | None = None,
    verbose: bool = False,
) -> list[Result]:
    """torch.compile is a peer on a GPU; on the CPU, where it takes seconds a job, if asked for."""
    results = []
    compiles = device.type == "cuda" if compile_peer is None else compile_peer
    MISSING_PEERS.pop("torch.compile", None)
    if not compiles:
        MISSING_PEERS["torch.compile"] = "ask for it with --compile-peer or compile_peer=True"
    if device.type != "cuda":
        MISSING_PEERS["Liger, FlashInfer and QuACK"] = "they need a GPU"
    for job in tqdm(list(jobs), leave=False):
        torch.compiler.reset()
        results.append(Trial(job, device, compiles).time())
        if verbose:
            tqdm.write(str(results[-1]))
        if json_path:
            save(results, device, json_path)
    return results


def save(results: list[Result], device: torch.device, path: Path) -> None:
    report: dict[str, Any] = {"machine": describe(device), "missing": MISSING_PEERS}
    report["results"] = [*map(asdict, results)]
    path.write_text(json.dumps(report, default=str))


def summary(results: list[Result]) -> str:
    """A Markdown table of geometric means and worst jobs, and the peers that are missing."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.job.group or result.job.operator, []).append(result)
    lines = ["| Jobs | Of ceiling: mean | worst | Against best peer: mean | worst |"]
    lines.append("|---|---|---|---|---|")
    for group, members in groups.items():
        furthest = min(members, key=lambda r: r.of_ceiling)
        weakest = min(members, key=lambda r: r.speedup)
        lines.append(
            f"| {group} ({len(members)}) | {geometric_mean(r.of_ceiling for r in members):.0%} "
            f"| {furthest.of_ceiling:.0%}: {furthest.job.label} "
            f"| {geometric_mean(r.speedup for r in members):.2f}× "
            f"| {weakest.speedup:.2f}×: {weakest.job.label} |"
        )
    lines += [f"\n{line}" for line in missing_peers()]
    for result in results:
        lines += [f"\nRefused by {k}: {result.job.label} ({v})" for k, v in result.refused.items()]
    return "\n".join(lines)
