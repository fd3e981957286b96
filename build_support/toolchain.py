"""Chooses the compilers, and the GPU architectures to compile for."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

OLDEST_GCC = 13
OLDEST_NVCC = (12, 8)
# Used when no GPU is visible. A binary also runs on later cards of its major version, and the
# PTX serves the rest.
DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX;10.0;12.0"
HOPPER = 90
CPU_ONLY = "FUSED_NORM_CPU_ONLY"


def host_compiler() -> list[str]:
    """The command of the C++ compiler, which may begin with a launcher such as ccache."""
    command = shlex.split(os.environ.get("CXX") or "c++")
    found = "was not found"
    if shutil.which(command[0]):
        probe = [*command, "-E", "-P", "-x", "c++", "-"]
        major = int(subprocess.check_output(probe, input="__GNUC__", text=True))
        if major >= OLDEST_GCC:
            return command
        found = "is " + subprocess.check_output([*command, "--version"], text=True).splitlines()[0]
    sys.exit(
        f"fused_norm needs GCC {OLDEST_GCC} or later, but `{shlex.join(command)}` {found}. "
        "Install a newer g++, and name it in the variable CXX if it is not the default."
    )


def choose_architectures() -> str:
    """The CUDA architectures, spelled as in TORCH_CUDA_ARCH_LIST; none for a CPU-only build."""
    import torch

    if os.environ.get(CPU_ONLY, "0") not in ("", "0"):
        return ""
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    if torch.version.cuda is None:
        if requested:
            sys.exit(
                f"TORCH_CUDA_ARCH_LIST is set, but PyTorch {torch.__version__} has no CUDA. "
                f"Install a CUDA build of PyTorch, or set {CPU_ONLY}=1."
            )
        return ""
    if requested not in ("", "native"):
        return requested
    cards = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    if cards:
        return ";".join(f"{major}.{minor}" for major, minor in sorted(cards))
    return DEFAULT_ARCHITECTURES if requested or find_cuda_toolkit() else ""


def find_cuda_toolkit() -> Path | None:
    """The folder of an nvcc that can build for this PyTorch."""
    from torch.utils.cpp_extension import CUDA_HOME

    for home in [*([Path(CUDA_HOME)] if CUDA_HOME else []), *_cuda_wheels()]:
        if nvcc := shutil.which("nvcc", path=home / "bin"):
            banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
            release = tuple(
                map(int, re.findall(r"release (\d+)\.(\d+)", banner + "release 0.0")[0])
            )
            if release[0] == _torch_cuda()[0] and release >= OLDEST_NVCC:
                return home
    return None


def require_cuda_toolkit() -> Path:
    if home := find_cuda_toolkit():
        return home
    major, minor = _torch_cuda()
    remedies = [f"pip install '{wheels}'" for wheels in compiler_wheels()]
    remedies.append(f"install CUDA {major}.{minor} or a later {major}.x and set CUDA_HOME")
    sys.exit(
        f"fused_norm found no nvcc for this PyTorch's CUDA {major}.{minor}. To build for the GPU, "
        f"{' or '.join(remedies)}. For a build without GPU support, set {CPU_ONLY}=1."
    )


def compiler_wheels() -> list[str]:
    """NVIDIA's wheels of PyTorch's own CUDA release. They hold nvcc from CUDA 13 on."""
    major, minor = _torch_cuda()
    wheels = f"cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]=={major}.{minor}.*"
    return [wheels] if major >= 13 else []


def cuda_folders(home: Path, *names: str) -> list[str]:
    """Those of the toolkit, then those of PyTorch's own CUDA wheels, which hold cuBLAS."""
    homes = [home, *_cuda_wheels()]
    # Named as a system folder, /usr/include would come before the C++ library's own.
    return [str(each / name) for each in homes if each != Path("/usr") for name in names]


def cuda_libraries() -> list[str]:
    """The linker's flags for them. NVIDIA's wheels have each only under its versioned name."""
    return [f"-l:lib{name}.so.{_torch_cuda()[0]}" for name in ("cudart", "cublas")]


def gencode_flags(architectures: str, wgmma: bool) -> list[str]:
    """nvcc's flags for `architectures`. With `wgmma`, Hopper gets its own instructions (sm_90a).

    The kernels use nothing newer than Hopper, so later cards are assembled from Hopper's PTX,
    which saves a run of the compiler's front end for each.
    """
    from torch.utils import cpp_extension

    os.environ["TORCH_CUDA_ARCH_LIST"] = architectures  # PyTorch knows every spelling of it
    wanted = re.findall(r"code=(sm|compute)_(\d+)", " ".join(cpp_extension._get_cuda_arch_flags()))
    flags = set()
    for kind, number in wanted:
        source = f"compute_{min(int(number), HOPPER)}"
        if wgmma and (kind, int(number)) == ("sm", HOPPER):
            flags.add(f"-gencode=arch={source}a,code=sm_{number}a")
        else:
            flags.add(f"-gencode=arch={source},code={f'sm_{number}' if kind == 'sm' else source}")
    return sorted(flags)


def _torch_cuda() -> tuple[int, int]:
    import torch

    major, minor = str(torch.version.cuda).split(".")[:2]
    return int(major), int(minor)


def _cuda_wheels() -> Iterator[Path]:
    for folder in sys.path:
        yield from Path(folder).glob("nvidia/cu[0-9]*")
