"""Finding cuBLAS and NVRTC for the CUDA back end, which calls `find` when it first needs one."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import sys

from minigrad import _C


def find(name: str) -> str:
    """The path of "cublasLt" or "nvrtc", or "" to leave the search to the system's loader."""
    from pathlib import Path  # which `import minigrad` can do without

    with contextlib.suppress(ImportError, OSError, RuntimeError):  # the last means "not found"
        pathfinder = importlib.import_module("cuda.pathfinder")
        return str(pathfinder.load_nvidia_dynamic_lib(name).abs_path or "")
    major = _C._cuda_version() // 1000
    for entry in sys.path:
        library = Path(entry, "nvidia", f"cu{major}", "lib", f"lib{name}.so.{major}")
        with contextlib.suppress(OSError):
            if library.is_file():
                # NVRTC loads these by name, and the system's loader would not look here.
                for companion in library.parent.glob(f"lib{name}-builtins.so.{major}*"):
                    ctypes.CDLL(str(companion))
                return str(library)
    return ""


_C._callbacks["find_library"] = find
