"""The names that a function's code uses, read from its bytecode."""

from __future__ import annotations

import dataclasses
import dis
import functools
import sys
import types


@dataclasses.dataclass
class Names:
    globals: set[str] = dataclasses.field(default_factory=set)
    attributes: set[str] = dataclasses.field(default_factory=set)
    methods: set[str] = dataclasses.field(default_factory=set)  # attributes that are called
    assigned: set[str] = dataclasses.field(default_factory=set)  # of the globals and attributes
    imports: set[str] = dataclasses.field(default_factory=set)

    def add(self, other: Names) -> None:
        for kind, names in vars(other).items():
            getattr(self, kind).update(names)


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> Names:
    """The names in this code and the functions inside it. Callers must not change the result."""
    names = Names()
    for instruction in dis.get_instructions(code):
        op, name = instruction.opname, instruction.argval
        calls = op == "LOAD_ATTR" and sys.version_info >= (3, 12) and (instruction.arg or 0) & 1
        if op in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"):
            names.globals.add(name)
        elif calls or op in ("LOAD_METHOD", "LOAD_SUPER_ATTR"):
            names.methods.add(name)
        elif op in ("LOAD_ATTR", "STORE_ATTR", "IMPORT_FROM"):
            names.attributes.add(name)
        elif op == "IMPORT_NAME":
            names.imports.add(name)
        if op in ("STORE_GLOBAL", "STORE_ATTR"):
            names.assigned.add(name)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names.add(names_in(constant))
    return names
