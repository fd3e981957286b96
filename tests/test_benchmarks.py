"""The harness runs and checks its results. No time is asserted."""

import json
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
from graph_support import small_model
from torch.utils._pytree import tree_leaves

from fused_norm.benchmarks import harness, heads, layers, models, planners
from fused_norm.benchmarks.decisions import DECISIONS
from fused_norm.benchmarks.jobs import Job

FOLDER = Path(__file__).parent.parent / "benchmarks"


def command(*arguments, folder=FOLDER.parent):
    return subprocess.run(
        [sys.executable, "-m", *arguments], cwd=folder, capture_output=True, text=True
    )


@pytest.mark.large
def test_notebook(tmp_path):
    notebook = nbformat.read(FOLDER / "benchmark.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 5
    assert len(json.loads((tmp_path / "results.json").read_text())["results"]) >= 40


def test_own_shapes_from_any_folder(device, tmp_path):
    arguments = ["--shapes", "3x256", "16x128", "--dtypes", "float16"]
    arguments += ["--options", "int8", "groups", "--device", device, "--no-compile-peer"]
    process = command("fused_norm.benchmarks", *arguments, "--json", "r.json", folder=tmp_path)
    assert process.returncode == 0, process.stderr
    results = json.loads((tmp_path / "r.json").read_text())["results"]
    assert [result["job"]["shape"] for result in results] == [[3, 256], [16, 128]]
    assert all(result["errors"]["default"] <= 1 and result["peers"] for result in results)
    assert "Not run: torch.compile" in process.stdout
    assert (tmp_path / "fused_norm_shapes.png").read_bytes().startswith(b"\x89PNG")


def test_an_unknown_option_is_named():
    process = command("benchmarks", "--shapes", "3x8", "--options", "fp9")
    assert process.returncode == 2 and "fp9 must be one of sum, " in process.stderr


def test_sweep():
    arguments = ["(?<!compile)$", "--sweep", "0", "--count", "10", "--device", "cpu"]
    process = command("benchmarks", *arguments)
    assert process.returncode == 0, process.stderr
    assert "Furthest behind a peer" in process.stdout


def test_every_decision_is_made_of_jobs_and_requests():
    for decision in DECISIONS:
        for fields in decision.alternatives:
            with planners.forced(fields):
                pass
        for job in decision.series[-1][:1]:
            assert harness.BUILDERS[job.operator](job, torch.device("cpu")).moved_bytes > 0
    with (
        pytest.raises(ValueError, match="no planner has the field vector"),
        planners.forced({"vector": 1}),
    ):
        pass


def test_planners_are_timed_beside_their_alternatives(cuda):
    job, device = Job("rms_norm", (8, 65536)), torch.device(cuda)
    found = planners.compare(job, [{"streaming": True}, {"vectors": 1, "cluster": 1}], device)
    assert [*found.alternatives] == [found.best] == ["streaming=True"]
    assert found.regret == max(found.chosen / found.alternatives[found.best], 1)


def test_every_option_of_the_heads_and_layers(device):
    known = heads.OPTIONS | layers.OPTIONS
    jobs = [Job(name, (9, 80, 16), options=(o,)) for name in known for o in known[name]]
    jobs += [Job("rms_norm", (16, 8), options=("heads", "rotary", "int8"))]
    jobs += [Job("gemm_softmax", (2, 9, 80, 16), options=("softcap", "causal"))]
    for job in jobs:
        case = harness.BUILDERS[job.operator](job, torch.device(device))
        inputs = case.make_inputs()
        ours, eager = (tree_leaves(call(**inputs)) for call in (case.ours["default"], case.eager))
        assert case.error("default", case.ours["default"](**inputs), inputs) <= 1
        if job.operator != "linear_sample":
            torch.testing.assert_close(
                ours[0].float(), eager[0].float(), rtol=0.03, atol=2 if job.has("int8") else 0.06
            )


def test_a_model_in_a_folder(device, tmp_path):
    model = small_model("gemma2", "cpu")
    model.config.sliding_window = 16
    model.save_pretrained(tmp_path / "mine")
    arguments = ["--models", "mine", "BERT-base", "--layers", "2", "--tokens", "8", "--rounds", "1"]
    arguments += ["--variants", "stock", "fuse", "--device", device]
    process = command("fused_norm.benchmarks.models", *arguments, folder=tmp_path)
    assert process.returncode == 0, process.stderr
    assert (
        process.stdout.count("× |\n") == 5 and "| mine, 2 layers, decode, 1 x 1" in process.stdout
    )
    assert "Not run: decode of BERT-base" in process.stdout
    assert (tmp_path / "fused_norm_models.png").exists()


def test_compiled_variants_of_a_model(device):
    given = models.Settings(["prefill"], device=torch.device(device), layers=1, tokens=8, rounds=1)
    (times,) = models.run("BERT-base", given).values()
    assert list(times) == ["stock", "fuse", "compile", "backend"]


def test_linears(device):
    arguments = ["--shapes", "70x64x72", "--device", device, "--no-compile-peer"]
    process = command("benchmarks.linears", *arguments)
    assert process.returncode == 0, process.stderr
    assert "70x64x72:  cuBLAS " in process.stdout
