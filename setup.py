"""Builds the extension against the PyTorch of the environment that it is installed into."""

import importlib.util
import os
import platform
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup

OLDEST_TORCH = "2.11"
# Used when no GPU is visible. A binary also runs on later cards of its major version, and the
# PTX serves the rest.
DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX;10.0;12.0"
SOURCES = Path("csrc")
CPU_KERNELS = sorted(str(path) for path in SOURCES.glob("cpu/*.cpp"))
X86_FLAGS = {
    "AVX2": ["-mavx2", "-mfma", "-mf16c"],
    "AVX512": ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mfma", "-mf16c"],
}
# Without contraction, every kernel variant rounds at the same points and gives the same bits.
CXX_FLAGS = ["-std=c++20", "-O2", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-fopenmp"]
CXX_FLAGS += ["-fno-math-errno", "-Wno-unknown-pragmas", "-Wno-psabi"]
CXX_FLAGS += ["-Wno-uninitialized", "-Wno-maybe-uninitialized"]  # of GCC's own intrinsics
NVCC_FLAGS = ["-std=c++20", "-O3", "-fmad=false", "--expt-relaxed-constexpr"]
# PyTorch hides these for the sake of its own half types, which the kernels do not include.
NVCC_FLAGS += [f"-U__CUDA_NO_{x}__" for x in ("HALF_CONVERSIONS", "HALF2_OPERATORS")]
NVCC_FLAGS += ["-U__CUDA_NO_BFLOAT16_CONVERSIONS__", "-Xfatbin=-compress-all"]


def expose_installed_torch() -> bool:
    """Makes the target environment's PyTorch importable, which pip's build isolation prevents."""
    if importlib.util.find_spec("torch") is None:
        probe = "import sys; print(*sys.path[1:], sep='\\n')"
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
        paths = subprocess.check_output([sys.executable, "-c", probe], env=environment, text=True)
        sys.path += paths.splitlines()
    return importlib.util.find_spec("torch") is not None


def choose_architectures() -> str:
    """Returns the CUDA architectures to compile for; none for a CPU-only build."""
    import torch
    from torch.utils.cpp_extension import CUDA_HOME

    if torch.version.cuda is None or not Path(CUDA_HOME or "", "bin", "nvcc").is_file():
        print("fused_norm: no nvcc, or a PyTorch without CUDA: building CPU-only", file=sys.stderr)
        return ""
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST", "native")
    if requested not in ("", "native"):
        return requested
    cards = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    return ";".join(f"{major}.{minor}" for major, minor in sorted(cards)) or DEFAULT_ARCHITECTURES


def build() -> None:
    import torch
    from torch.utils import cpp_extension
    from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

    if torch.__version__ < OLDEST_TORCH:
        sys.exit(f"fused_norm needs PyTorch {OLDEST_TORCH} or later; found {torch.__version__}")
    architectures = os.environ["TORCH_CUDA_ARCH_LIST"] = choose_architectures()
    # The fused GEMM kernels need Hopper's own instructions, which sm_90a adds to sm_90.
    gencode = [
        flag.replace("compute_90,code=sm_90", "compute_90a,code=sm_90a")
        for flag in (cpp_extension._get_cuda_arch_flags() if architectures else [])
    ]
    instruction_sets = X86_FLAGS if platform.machine() == "x86_64" else {}

    class Build(BuildExtension):
        def build_extension(self, ext: Extension) -> None:
            # A Python extension has one set of flags, so the other instruction sets are extras.
            for name, flags in instruction_sets.items():
                ext.extra_objects += self.compiler.compile(
                    CPU_KERNELS,
                    output_dir=os.path.join(self.build_temp, name),
                    include_dirs=ext.include_dirs,
                    macros=[("CPU_CAPABILITY", name), (f"CPU_CAPABILITY_{name}", None)],
                    extra_postargs=CXX_FLAGS + flags,
                )
            super().build_extension(ext)

        def run(self) -> None:
            super().run()
            Path(self.get_ext_fullpath("fused_norm._C")).with_name("_build.py").write_text(
                f"TORCH_VERSION = {str(torch.__version__)!r}\n"
                f"CUDA_ARCHITECTURES = {architectures!r}\n"
            )
            if self.inplace:
                self.run_command("egg_info")  # where torch.compile finds the backend

    sources = [p for p in SOURCES.rglob("*.c*") if p.suffix in (".cpp", ".cu")]
    macros: list[tuple[str, str | None]] = [("CPU_CAPABILITY", "DEFAULT")]
    macros += [("FN_WITH_AVX", None)] if instruction_sets else []
    macros += [("FN_WITH_CUDA", None)] if architectures else []
    extension = (CUDAExtension if architectures else CppExtension)(
        "fused_norm._C",
        sorted(str(p) for p in sources if architectures or "cuda" not in p.parts),
        include_dirs=[str(SOURCES.resolve())],
        depends=sorted(str(p) for p in SOURCES.rglob("*") if p.suffix in (".h", ".cuh")),
        define_macros=macros,
        extra_compile_args={"cxx": CXX_FLAGS, "nvcc": NVCC_FLAGS + gencode},
    )
    setup(
        ext_modules=[extension],
        cmdclass={"build_ext": Build},
        # PyTorch's C++ interface changes with each release, so a wheel is for one of them.
        install_requires=[f"torch=={torch.__version__.split('+')[0]}"],
    )


if expose_installed_torch():
    build()
else:
    # pip installs this among the build's requirements, and runs this file again.
    setup(setup_requires=[f"torch>={OLDEST_TORCH}"])
