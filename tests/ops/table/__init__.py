"""Every operation, one row each or more, in a file per family. rows.py explains the notation."""

import importlib
import pkgutil

FAMILIES = [importlib.import_module(f"ops.table.{m.name}") for m in pkgutil.iter_modules(__path__)]
ROWS = [row for family in FAMILIES for row in family.ROWS]

for family in FAMILIES:
    for row in family.ROWS:
        row.names = getattr(family, "REFERENCES", {})  # its own functions, for references to call
