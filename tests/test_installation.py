"""What a fresh process sees."""

import ast
import os
import subprocess
import sys
from importlib.metadata import requires, version
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import fused_norm


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_the_extension_has_what_its_stub_declares():
    stub = ast.parse(Path(fused_norm.__file__).with_name("_C.pyi").read_text())
    declared = {node.name for node in stub.body if isinstance(node, ast.FunctionDef)}
    assert declared and declared <= set(dir(fused_norm._C))


def test_another_torch_is_named_with_the_remedy():
    process = python("-c", "import torch; torch.__version__ = '9.9.9'; import fused_norm")
    assert "ImportError: fused_norm was built for PyTorch 2." in process.stderr
    assert "this is PyTorch 9.9.9" in process.stderr
    assert "pip install --force-reinstall" in process.stderr


def test_the_requirement_and_the_check_at_import_agree():
    (requirement,) = (r for r in map(Requirement, requires("fused-norm")) if r.name == "torch")
    assert version("torch") in requirement.specifier
    relabelled = version("torch").partition("+")[0] + "+other"
    process = python("-c", f"import torch; torch.__version__ = '{relabelled}'; import fused_norm")
    assert (process.returncode == 0) == (relabelled in requirement.specifier)


def test_every_public_name_is_listed():
    import fused_norm

    assert set(fused_norm.__all__) <= set(dir(fused_norm))


def test_demo():
    process = python("-m", "fused_norm")
    assert process.returncode == 0, process.stderr
    assert "skip_layer_norm" in process.stdout


@pytest.mark.parametrize("instruction_set", ["default", "avx2"])
def test_narrower_instruction_sets(instruction_set):
    import fused_norm

    if fused_norm.build_info()["cpu"].lower() in (instruction_set, "default"):
        pytest.skip("the other tests run this instruction set, or the processor lacks it")
    environment = {"ATEN_CPU_CAPABILITY": instruction_set, "CUDA_VISIBLE_DEVICES": ""}
    used = python("-c", "import fused_norm as f; print(f.build_info()['cpu'])", **environment)
    assert used.stdout.strip() == instruction_set.upper()
    chosen = ["norm_values.py", "norm_layouts.py", "softmax.py", "quantize.py", "modulation.py"]
    chosen += ["gemm_softmax.py::test_edges_of_the_cpu_panels"]
    files = [os.path.join(os.path.dirname(__file__), f"test_{name}") for name in chosen]
    process = python("-m", "pytest", "-qx", "-m", "not large", *files, **environment)
    assert process.returncode == 0, process.stdout
