"""What the build decides, on machines that are imitated here. Nothing is compiled."""

import importlib.metadata

import pytest
import torch
from torch.utils import cpp_extension

from build_support import environment, toolchain


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets up a PyTorch for CUDA 13.0, some cards, and an nvcc of some release or none."""

    def set_up(cards=(), nvcc=None, cuda="13.0", **variables):
        for name in (toolchain.CPU_ONLY, "TORCH_CUDA_ARCH_LIST"):
            monkeypatch.setenv(name, variables.get(name, ""))
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: cards[index])
        monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))
        monkeypatch.setattr(toolchain, "_cuda_wheels", lambda: [tmp_path / "wheels"])
        if nvcc:
            script(tmp_path / "bin" / "nvcc", f"echo 'Cuda compilation tools, release {nvcc}, V1'")

    return set_up


@pytest.mark.parametrize(
    ("situation", "architectures"),
    [
        ({}, ""),
        ({"nvcc": "13.0"}, toolchain.DEFAULT_ARCHITECTURES),
        ({"cards": [(9, 0), (8, 6), (9, 0)]}, "8.6;9.0"),
        ({"TORCH_CUDA_ARCH_LIST": "8.0"}, "8.0"),
        ({"cards": [(9, 0)], "nvcc": "13.0", toolchain.CPU_ONLY: "1"}, ""),
        ({"nvcc": "13.0", "cuda": None}, ""),
    ],
    ids=str,
)
def test_architectures(machine, situation, architectures):
    machine(**situation)
    assert toolchain.choose_architectures() == architectures


@pytest.mark.parametrize("nvcc", [None, "12.9", "14.0"])
def test_a_gpu_build_without_a_fitting_nvcc_says_what_to_install(machine, nvcc):
    machine(cards=[(9, 0)], nvcc=nvcc)
    with pytest.raises(SystemExit, match=r"pip install 'cuda-toolkit\[nvcc,.*==13\.0\.\*'"):
        toolchain.require_cuda_toolkit()


def test_nvidias_wheels_stand_in_for_a_toolkit(machine, tmp_path):
    machine(cards=[(9, 0)], nvcc="12.4")
    script(tmp_path / "wheels" / "bin" / "nvcc", "echo release 13.0")
    assert toolchain.require_cuda_toolkit() == tmp_path / "wheels"


def test_architectures_for_a_torch_without_cuda_are_refused(machine):
    machine(cuda=None, TORCH_CUDA_ARCH_LIST="9.0")
    with pytest.raises(SystemExit, match="has no CUDA"):
        toolchain.choose_architectures()


def test_only_the_gemm_kernels_are_tied_to_hopper(machine):
    machine()
    assert toolchain.gencode_flags("8.0;9.0+PTX;12.0", wgmma=True) == [
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_90,code=compute_90",
        "-gencode=arch=compute_90,code=sm_120",
        "-gencode=arch=compute_90a,code=sm_90a",
    ]
    assert toolchain.gencode_flags("9.0a", wgmma=False) == ["-gencode=arch=compute_90,code=sm_90"]


def test_an_old_or_missing_compiler_is_named(monkeypatch, tmp_path):
    old = script(tmp_path / "g++", 'if [ "$1" = --version ]; then echo g++ 12.2; else echo 12; fi')
    for compiler, problem in [(old, r"is g\+\+ 12.2"), (old + "-none", "was not found")]:
        monkeypatch.setenv("CXX", compiler)
        with pytest.raises(SystemExit, match=f"needs GCC 13 or later.* {problem}"):
            toolchain.host_compiler()


@pytest.mark.parametrize(
    "version", ["2.11.0", "2.11.0a0+eb65b36914.nv26.2", "2.17.0.dev20270104+cu132", "2.16.0+cpu"]
)
def test_any_build_of_torch_is_required_as_it_is(monkeypatch, version):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: version)
    assert environment.torch_requirement() == f"torch=={version}"


def test_an_old_torch_is_refused(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "2.10.0")
    with pytest.raises(SystemExit, match=r"2\.11 or later"):
        environment.torch_requirement()
