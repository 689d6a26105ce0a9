"""Which code a trace has to look into, and which native functions it may call.

Whatever is not named here is unknown: Python code is then observed, and native code is refused.
"""

from __future__ import annotations

import functools
import sys
import sysconfig


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Trusted code is not observed. It depends only on its arguments and on what it declares with
# `Recording.watch`, and it records, defers or refuses each of its effects. The standard library's
# code is observed when observed code has called it.
OBSERVED, LIBRARY, TRUSTED = "observed", "library", "trusted"

# By the longest prefix of a module's name. The layers above this one add theirs, by `declare`.
_OURS = {
    f"minigrad.{name}": TRUSTED
    for name in names("""
        _C _data _formats _observing _ops _recording _system.interrupts _system.lacking _system.lazy
        _system.validation _tensor amp autograd linalg lr nn.functional nn.init nn.parameter optim
        random utils.dlpack
    """)
}
# They keep caches, which change no result.
_THEIR_TRUSTED = "abc", "importlib", "_frozen_importlib", "_frozen_importlib_external", "typing"
_STANDARD_FOLDER = sysconfig.get_path("stdlib")

_NUMPY_WITH_EFFECTS = names("""
    DataSource datetime64 dump errstate fromfile fromregex genfromtxt get_printoptions
    getbufsize geterr info load loadtxt memmap nditer open_memmap printoptions resize save
    savetxt savez savez_compressed set_printoptions setbufsize seterr seterrcall setflags tofile
""")
_OURS_WITH_EFFECTS = names("""
    _allow_tf32 _allows_tf32 _cuda_is_initialized _device_memory _graph_launches _memory_use
    _profile_clock _reset_peaks _start_profile _stop_profile get_num_threads set_num_threads
""")
# By module: the functions and classes whose results follow from their arguments, or None for all.
_PURE = {
    "builtins": """abs all any ascii bin bool bytearray bytes chr classmethod complex dict divmod
        filter float format frozenset hex int map max min object oct ord pow property range repr
        round set slice sorted staticmethod str sum method mappingproxy""",
    "_operator": """abs add and_ concat contains countOf eq floordiv ge getitem gt index indexOf inv
        invert is_ is_not le length_hint lshift lt matmul mod mul ne neg not_ or_ pos pow rshift sub
        truediv truth xor""",
    "operator": "itemgetter attrgetter",
    "_warnings": "_filters_mutated",
    "_functools": "reduce cmp_to_key",
    "functools": "partial",
    "_bisect": "bisect_left bisect_right",
    "collections": "OrderedDict defaultdict deque",
    "types": "SimpleNamespace GenericAlias UnionType",
    "weakref": "ReferenceType",
    "sys": "exc_info exception intern",
    "math": None,
    "cmath": None,
    "itertools": None,
}
_PURE_NAMES = {module: text and names(text) for module, text in _PURE.items()}


def declare(module: str, standing: str) -> None:
    """Call it as that module or package is imported."""
    _OURS[module] = standing
    standing_of.cache_clear()


def is_ours(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "minigrad"


def is_numpys(module: object, name: str) -> bool:
    """Whether this is a function of NumPy that only computes. A write to an array is seen later."""
    if not isinstance(module, str) or module.partition(".")[0] != "numpy":
        return False
    return not module.startswith("numpy.random") and name not in _NUMPY_WITH_EFFECTS


def is_pure(module: object, name: str) -> bool:
    """For a native function or class."""
    if is_ours(module):
        return name not in _OURS_WITH_EFFECTS
    pure = _PURE_NAMES.get(str(module), ())
    return pure is None or name in pure or is_numpys(module, name)


@functools.lru_cache(maxsize=4096)
def standing_of(module: str | None, path: str) -> str:
    package = (prefix := module or "").partition(".")[0]
    if package == "minigrad":
        while prefix and prefix not in _OURS:
            prefix = prefix.rpartition(".")[0]
        return _OURS.get(prefix, OBSERVED)
    if package == "numpy":
        return TRUSTED
    if package in sys.stdlib_module_names and path.startswith((_STANDARD_FOLDER, "<")):
        return TRUSTED if package in _THEIR_TRUSTED else LIBRARY
    return OBSERVED
