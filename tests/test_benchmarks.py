"""The harness runs and checks its results. No time is asserted."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

FOLDER = Path(__file__).parent.parent / "benchmarks"


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", *arguments], cwd=FOLDER.parent, capture_output=True, text=True
    )


@pytest.mark.large
def test_notebook(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "benchmarks")
    notebook = nbformat.read(folder / "benchmark.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=folder)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 4
    assert len(json.loads((folder / "results.json").read_text())["results"]) >= 40


def test_own_shapes(device, tmp_path):
    arguments = [
        "--shapes",
        "3x256",
        "16x128",
        "--dtypes",
        "float16",
        "--options",
        "int8",
        "groups",
    ]
    arguments += ["--device", device, "--no-compile-peer", "--json", tmp_path / "r.json"]
    process = command("benchmarks", *arguments)
    assert process.returncode == 0, process.stderr
    results = json.loads((tmp_path / "r.json").read_text())["results"]
    assert [result["job"]["shape"] for result in results] == [[3, 256], [16, 128]]
    assert all(result["errors"]["default"] <= 1 and result["peers"] for result in results)


def test_an_unknown_option_is_named():
    process = command("benchmarks", "--shapes", "3x8", "--options", "fp9")
    assert process.returncode == 2 and "fp9 must be one of sum, " in process.stderr


def test_sweep():
    arguments = ["(?<!compile)$", "--sweep", "0", "--count", "12", "--device", "cpu"]
    process = command("benchmarks", *arguments)
    assert process.returncode == 0, process.stderr
    assert "Furthest behind a peer" in process.stdout


def test_models(device):
    arguments = ["--models", "BERT-base", "--layers", "1", "--tokens", "8", "--rounds", "1"]
    process = command("benchmarks.models", *arguments, "--device", device)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("  fuse ") == 2


def test_linears(device):
    arguments = ["--shapes", "70x64x72", "--device", device, "--no-compile-peer"]
    process = command("benchmarks.linears", *arguments)
    assert process.returncode == 0, process.stderr
    assert "70x64x72:  cuBLAS " in process.stdout
