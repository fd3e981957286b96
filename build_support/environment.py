"""Finds the PyTorch of the environment that is being installed into.

Installers hide that environment from the build. Building against any other PyTorch would make
them replace the user's.
"""

import contextlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import psutil
from packaging.version import Version

OLDEST_TORCH = "2.11"


def expose_installed_torch() -> bool:
    """Makes that PyTorch importable, and returns whether there is one."""
    if importlib.util.find_spec("torch") is None:
        probe = "import sys; print(*sys.path[1:], sep='\\n')"
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
        paths = subprocess.check_output([_target_python(), "-c", probe], env=environment, text=True)
        sys.path += paths.splitlines()
    return importlib.util.find_spec("torch") is not None


def _target_python() -> str:
    """pip builds with the target's own interpreter, and uv in a virtual environment of its own."""
    for process in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):
            if process.name() != "uv":
                continue
            # However uv chose its target, it holds a lock file there while it installs.
            for file in map(Path, (opened.path for opened in process.open_files())):
                if file.name == ".lock" and (python := file.parent / "bin" / "python").exists():
                    return str(python)
            # That lock lies elsewhere if the target is no virtual environment.
            return os.path.realpath(sys.executable)
    return sys.executable


def torch_requirement() -> str:
    """PyTorch's C++ interface changes with each build, so a wheel is for the installed one."""
    version = importlib.metadata.version("torch")
    if Version(version).release < Version(OLDEST_TORCH).release:
        sys.exit(f"fused_norm needs PyTorch {OLDEST_TORCH} or later; found {version}")
    return f"torch=={version}"
