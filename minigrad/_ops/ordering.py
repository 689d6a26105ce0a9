"""Scans, sorting and searching."""

from __future__ import annotations

__all__: list[str] = []
