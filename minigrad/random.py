"""The state of the default generator."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from minigrad import _recording
from minigrad._ops.random import (
    default_generator,
    get_rng_state,
    initial_seed,
    manual_seed,
    seed,
    set_rng_state,
)

__all__ = ["fork_rng", "get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]


@contextlib.contextmanager
def fork_rng(
    devices: object = None, enabled: bool = True, *, device_type: str | None = None
) -> Iterator[None]:
    """Put the default generator back afterwards. It serves all devices, whichever are named."""
    with contextlib.ExitStack() as stack:
        if enabled:
            stack.callback(set_rng_state, get_rng_state())
        if enabled and _recording.is_building():  # those two act at once, and runs draw later
            state = default_generator._state
            stack.callback(state.copy_, state.clone())
        yield
