"""Modules that PyTorch keeps under this path."""

import typing as _typing

from minigrad._system.lazy import load_lazily as _load_lazily

if _typing.TYPE_CHECKING:
    from minigrad.utils import checkpoint, data, dlpack, hooks, model_zoo
    from minigrad.utils import tensorboard as tensorboard

__all__ = ["checkpoint", "data", "dlpack", "hooks", "model_zoo"]

_load_lazily(__name__, "checkpoint data dlpack hooks model_zoo tensorboard")
