"""Compiles csrc as one ninja graph.

PyTorch's BuildExtension cannot do it: it refuses any GCC that is newer than nvcc's release, and
has one set of flags, where the CPU kernels need one for each instruction set.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import ninja

from build_support import toolchain

SOURCES = Path("csrc").resolve()
CUDA_FOLDERS = {"cuda", "sm90", "decode"}
X86_FLAGS = {
    "AVX2": ["-mavx2", "-mfma", "-mf16c"],
    "AVX512": ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mfma", "-mf16c"],
}
X86_FLAGS["AVX512"] += ["-mamx-tile", "-mamx-bf16"]  # which only intrinsics use
# Without contraction, every kernel variant rounds at the same points and gives the same bits.
CXX_FLAGS = ["-std=c++23", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-fopenmp"]
CXX_FLAGS += ["-Wall", "-Wno-unknown-pragmas", "-Wno-psabi"]
CXX_FLAGS += ["-Wno-uninitialized", "-Wno-maybe-uninitialized"]  # of GCC's own intrinsics
NVCC_FLAGS = ["-std=c++20", "-fmad=false", "--expt-relaxed-constexpr", "-Xfatbin=-compress-all"]
# nvcc refuses a GCC that is newer than itself. All that this compiles of a .cu file is a table of
# kernels, and the tests pass on the GPU with GCC 16 under nvcc 13.0.
NVCC_FLAGS += ["-allow-unsupported-compiler", "-Xcompiler=-O2,-fPIC,-fvisibility=hidden"]
RULES = """\
rule compile
  command = $run -MD -MF $out.d -c $in -o $out
  description = $out
  depfile = $out.d
  deps = gcc
rule link
  command = $run -o $out $in $libraries
  description = $out
"""

Step = tuple[str, Path, list[str]]  # an object file, its source, and the compiler's command


def compile_extension(folder: Path, architectures: str) -> Path:
    """Builds what is out of date in `folder`, and returns the shared library."""
    from torch.utils.cpp_extension import library_paths

    cxx = toolchain.host_compiler()
    cuda = toolchain.require_cuda_toolkit() if architectures else None
    steps = [*_host_steps(cxx, cuda), *(_cuda_steps(cxx, cuda, architectures) if cuda else ())]
    libraries = [f"-L{path}" for path in library_paths()]
    libraries += ["-lc10", "-ltorch", "-ltorch_cpu", "-ltorch_python"]
    if cuda:
        libraries += [f"-L{path}" for path in toolchain.cuda_folders(cuda, "lib64", "lib")]
        libraries += ["-lc10_cuda", "-ltorch_cuda", *toolchain.cuda_libraries()]

    lines = [RULES]
    for target, source, command in steps:
        lines += [f"build {target}: compile {_path(source)}", f"  run = {_command(command)}"]
    lines += [
        f"build _C.so: link {' '.join(step[0] for step in steps)}",
        f"  run = {_command([*cxx, '-shared', '-fopenmp', *_from_environment('LDFLAGS')])}",
        f"  libraries = {_command(libraries)}\n",
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text("\n".join(lines))
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-C", folder, "-j", jobs], check=True)
    return folder / "_C.so"


def _cuda_steps(cxx: list[str], cuda: Path, architectures: str) -> Iterator[Step]:
    # Left to itself nvcc takes some gcc, whose C++ library need not be the extension's.
    program = [word for word in cxx if not word.startswith("-")][-1]
    nvcc = [str(cuda / "bin" / "nvcc"), f"-ccbin={shutil.which(program)}"]
    for source in sorted(SOURCES.rglob("*.cu")):
        wgmma = "sm90" in _folders(source)
        flags = NVCC_FLAGS + toolchain.gencode_flags(architectures, wgmma)
        yield _object(source), source, [*nvcc, "-DNDEBUG", f"-I{SOURCES}", *flags]


def _host_steps(cxx: list[str], cuda: Path | None) -> Iterator[Step]:
    import torch
    from torch.utils.cpp_extension import include_paths

    instruction_sets = X86_FLAGS if platform.machine() == "x86_64" else {}
    headers = [*include_paths(), sysconfig.get_path("include")]
    # With -I, csrc/torch would hide PyTorch's own headers.
    command = [*cxx, "-DNDEBUG", f"-iquote{SOURCES}", *CXX_FLAGS, "-fPIC", "-fvisibility=hidden"]
    command += [f"-isystem{path}" for path in headers] + _from_environment("CXXFLAGS")
    # The version is there so that a change of PyTorch rebuilds, whatever its files' dates.
    command += ["-DTORCH_EXTENSION_NAME=_C", f'-DFN_TORCH_VERSION="{torch.__version__}"']
    command += ["-DFN_WITH_AVX"] if instruction_sets else []
    folders = toolchain.cuda_folders(cuda, "include") if cuda else []
    with_cuda = ["-DFN_WITH_CUDA", *(f"-isystem{path}" for path in folders)] if cuda else []
    sources = sorted(SOURCES.rglob("*.cpp"))
    bindings = [source for source in sources if "torch" in _folders(source)]
    kernels = [source for source in sources if "cpu" in _folders(source)]
    yield _unit("torch.o", bindings, command + with_cuda)
    yield _unit("DEFAULT.o", kernels, [*command, "-DCPU_CAPABILITY=DEFAULT"])
    for name, flags in instruction_sets.items():
        macros = [f"-DCPU_CAPABILITY={name}", f"-DCPU_CAPABILITY_{name}"]
        yield _unit(f"{name}.o", kernels, command + macros + flags)
    for source in sources:
        if source not in bindings + kernels and (cuda or not _folders(source) & CUDA_FOLDERS):
            yield _object(source), source, command + with_cuda


def _unit(target: str, sources: list[Path], command: list[str]) -> Step:
    """One translation unit for several files, as PyTorch's headers take much of a file's time."""
    last, *others = sources
    return target, last, command + [f"-include{other}" for other in others]


def _folders(source: Path) -> set[str]:
    return set(source.relative_to(SOURCES).parent.parts)


def _object(source: Path) -> str:
    return f"{source.relative_to(SOURCES)}.o"


def _from_environment(name: str) -> list[str]:
    return shlex.split(os.environ.get(name, ""))


def _command(words: list[str]) -> str:
    return shlex.join(words).replace("$", "$$")


def _path(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
