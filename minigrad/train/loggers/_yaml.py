"""Hyperparameters as YAML, which any reader takes for the same values."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Mapping
from typing import Any

import yaml

from minigrad._system.validation import plain

# Readers disagree on which other bare text is a number, a date or a truth value.
_WORD = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)\Z)[A-Za-z_]\w*")


class _Dumper(yaml.SafeDumper):  # type: ignore[misc,unused-ignore]
    def represent_data(self, data: Any) -> yaml.Node:
        data = data if isinstance(data, type) else plain(data)
        if isinstance(data, Mapping):
            # A reader could not use a list as a key.
            pairs = [(str(k) if isinstance(k, tuple) else k, v) for k, v in data.items()]
            return self.represent_mapping("tag:yaml.org,2002:map", pairs, flow_style=True)
        if isinstance(data, list):
            return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)
        if data is None:
            return self.represent_none(data)
        if isinstance(data, bool):
            return self.represent_bool(data)
        if isinstance(data, int):
            return self.represent_int(int(data))
        if isinstance(data, float):
            return self.represent_float(float(data))
        style = None if _WORD.fullmatch(text := str(data)) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


def encoded(values: Mapping[Any, Any]) -> bytes:
    """A line for each entry. What is no number, list or mapping is written as its text."""
    root: Any = _Dumper(io.StringIO()).represent_data(values)
    root.flow_style = False
    return str(yaml.serialize(root, allow_unicode=True, width=sys.maxsize)).encode()
