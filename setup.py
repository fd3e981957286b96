"""Builds the extension against the PyTorch of the environment that it is installed into."""

import json
import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.append(str(Path(__file__).resolve().parent))

from build_support import compilation, environment, toolchain


def build() -> None:
    import torch

    requirement = environment.torch_requirement()
    architectures = toolchain.choose_architectures()
    record = {"torch": torch.__version__, "requirement": requirement, "cuda": architectures}

    class Build(build_ext):
        def build_extension(self, ext: Extension) -> None:
            # Not `build_temp`, which every editable install begins anew.
            objects = Path("build", f"objects.{sys.implementation.cache_tag}")
            built = compilation.compile_extension(objects, architectures)
            target = Path(self.get_ext_fullpath(ext.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(built, target)

        def run(self) -> None:
            super().run()
            binary = Path(self.get_ext_fullpath("fused_norm._C"))
            binary.with_suffix(".json").write_text(json.dumps(record))
            if self.inplace:
                self.run_command("egg_info")  # where torch.compile finds the backend

    needs_nvcc = architectures and not toolchain.find_cuda_toolkit()
    setup(
        ext_modules=[Extension("fused_norm._C", [])],
        cmdclass={"build_ext": Build},
        install_requires=[requirement],
        setup_requires=toolchain.compiler_wheels() if needs_nvcc else [],
    )


toolchain.host_compiler()  # fails before anything is downloaded
# An installer adds `setup_requires` to the build's environment, and runs this file again.
if environment.expose_installed_torch():
    build()
else:
    setup(setup_requires=[f"torch>={environment.OLDEST_TORCH}"])
