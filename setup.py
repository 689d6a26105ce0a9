"""Build the native module with CMake, and its stub. The package's metadata is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class CMakeBuild(build_ext):
    def run(self) -> None:
        super().run()
        # Only now does the module lie in its package, for an editable installation too.
        package = Path(self.get_ext_fullpath("minigrad._C")).parent
        subprocess.run([sys.executable, "-B", ROOT / "cmake/stub.py", package], check=True)

    def build_extension(self, ext: Extension) -> None:
        module_dir = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        configure = [
            f"-S{ROOT}",
            f"-B{self.build_temp}",
            # An earlier cache names tools in a build environment that pip has since deleted.
            "--fresh",
            "-DMINIGRAD_TESTS=OFF",
            f"-DMINIGRAD_MODULE_DIR={module_dir}",
            f"-DPython_EXECUTABLE={sys.executable}",
        ]
        for name in "MINIGRAD_CUDA", "MINIGRAD_CUDA_ARCHITECTURES", "MINIGRAD_WERROR":
            if name in os.environ:
                configure.append(f"-D{name}={os.environ[name]}")
        build = ["--build", self.build_temp, "--target", "_C"]
        if shutil.which("ninja") and "CMAKE_GENERATOR" not in os.environ:
            configure.append("-GNinja")
        elif "CMAKE_BUILD_PARALLEL_LEVEL" not in os.environ:
            build.append(f"-j{os.cpu_count() or 1}")
        subprocess.run(["cmake", *configure], check=True)
        subprocess.run(["cmake", *build], check=True)


setup(ext_modules=[Extension("minigrad._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
