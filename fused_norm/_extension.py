"""Loads the compiled extension, if it was built for the PyTorch that is running."""

import importlib.util
import json
from pathlib import Path
from typing import NoReturn

import torch


def _refuse(problem: str) -> NoReturn:
    raise ImportError(
        f"fused_norm {problem}. Build it, from its source folder or git URL: "
        "pip install --force-reinstall --no-deps --no-cache-dir ."
    )


def _read_build_record() -> dict[str, str]:
    """setup.py writes it beside the binary, which may not even load under another PyTorch."""
    spec = importlib.util.find_spec("fused_norm._C")
    if spec is None or spec.origin is None:
        _refuse("has not been built for this Python")
    record: dict[str, str] = json.loads(Path(spec.origin).with_suffix(".json").read_text())
    return record


def _meets_requirement(version: str) -> bool:
    """As pip judges the wheel's requirement: a local label counts only if that names one."""
    if "+" in _BUILD["requirement"]:
        return version == _BUILD["torch"]
    return version.partition("+")[0] == _BUILD["torch"].partition("+")[0]


_BUILD = _read_build_record()
if not _meets_requirement(str(torch.__version__)):
    _refuse(f"was built for PyTorch {_BUILD['torch']}, but this is PyTorch {torch.__version__}")
try:
    from fused_norm import _C
except ImportError as error:
    _refuse(f"cannot be loaded ({error}); it was built for PyTorch {_BUILD['torch']}")

__all__ = ["_C", "build_info"]


def build_info() -> dict[str, str]:
    """What this installation was built for. `cuda` is empty in a CPU-only build."""
    return {"torch": _BUILD["torch"], "cuda": _BUILD["cuda"], "cpu": _C.cpu_instruction_set()}
