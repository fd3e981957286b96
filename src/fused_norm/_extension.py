"""Loads the compiled extension, if it was built for the PyTorch that is running."""

import torch

from fused_norm import _build

if torch.__version__ != _build.TORCH_VERSION:
    raise ImportError(
        f"fused_norm was built for PyTorch {_build.TORCH_VERSION}, but this is PyTorch "
        f"{torch.__version__}. Build it again, from its source folder or git URL: "
        "pip install --force-reinstall --no-deps --no-cache-dir ."
    )

from fused_norm import _C

__all__ = ["_C", "build_info"]


def build_info() -> dict[str, str]:
    """What this installation was built for. `cuda` is empty in a CPU-only build."""
    return {
        "torch": _build.TORCH_VERSION,
        "cuda": _build.CUDA_ARCHITECTURES,
        "cpu": _C.cpu_instruction_set(),
    }
