"""A numbered folder for each run, with its hparams.yaml."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from minigrad._system.files import write_atomically
from minigrad.train.loggers._base import Logger, local_path


class FolderLogger(Logger):
    def __init__(
        self,
        save_dir: str | os.PathLike[str],
        name: str | None,
        version: int | str | None,
        prefix: str,
    ) -> None:
        self._save_dir, self._name, self._version = local_path(save_dir), name or "", version
        self._prefix = f"{prefix}-" if prefix else ""
        self.hparams: dict[str, Any] = {}

    @property
    def name(self) -> str:
        return self._name

    @property
    def save_dir(self) -> str:
        return self._save_dir

    @property
    def root_dir(self) -> str:
        """The folder of all versions."""
        return os.path.join(self._save_dir, self._name)

    @property
    def version(self) -> int | str:
        """As given, or else the next number, which the first use reserves by making its folder."""
        while self._version is None:
            os.makedirs(self.root_dir or ".", exist_ok=True)
            with contextlib.suppress(FileExistsError):  # another process was quicker
                os.mkdir(os.path.join(self.root_dir, f"version_{(number := self._next_version())}"))
                self._version = number
        return self._version

    def _next_version(self) -> int:
        numbers = (path.name.partition("_")[2] for path in Path(self.root_dir).glob("version_*"))
        return max((int(each) for each in numbers if each.isdecimal()), default=-1) + 1

    def _planned_dir(self) -> str | None:
        if self._version is not None:
            return self.log_dir
        return os.path.join(self.root_dir, f"version_{self._next_version()}")

    def _file(self, name: str) -> Path:
        folder = Path(str(self.log_dir))
        folder.mkdir(parents=True, exist_ok=True)
        return folder / name

    def log_hyperparams(self, params: Any) -> None:
        from minigrad.train.loggers import _yaml  # a run without any needs no PyYAML

        given = params if isinstance(params, Mapping) else vars(params)
        write_atomically(self._file("hparams.yaml"), _yaml.encoded({**self.hparams, **given}))
        self.hparams.update(given)
