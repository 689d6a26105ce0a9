"""Running explicit programs: feeds in, fetches out."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minigrad import _C, _recording, _tensor
from minigrad._C import Tensor
from minigrad._data import (
    NUMPY_DTYPES,
    DeviceLike,
    can_share,
    checked_device,
    dtype_name,
    from_numpy,
)
from minigrad.static._program import Program

_MAX_JOBS = 16  # fetch lists that one program keeps ready
_FEEDS, _FETCHES = (dict, Mapping), (Tensor, str)  # a union would be built at each call


class _Job:
    """The part of a program that one fetch list needs."""

    def __init__(self, program: Program, fetch_list: Sequence[Tensor | str]) -> None:
        self.fetch_list = list(fetch_list)  # keeps the ids in the job's key in use
        self.fetches = [_resolve(program, fetch) for fetch in fetch_list]
        self.computed = [bool(_C._recorder_of(fetch)) for fetch in self.fetches]
        self.computes_all = all(self.computed)
        self.native = program._builder.make_job([f for f in self.fetches if _C._recorder_of(f)])
        self.feeds = [(name, program._feeds[name]) for name in self.native.feeds()]
        self.names = {name for name, _ in self.feeds}
        # Runs that share rates or change tensors take turns; the others may overlap in time.
        self.is_pure = not program._recording.preparations and not self.native.writes()


def _resolve(program: Program, fetch: Tensor | str) -> Tensor:
    if isinstance(fetch, Tensor):
        return fetch
    if not isinstance(fetch, str):
        raise TypeError(f"fetch_list: expected tensors or their names, got {type(fetch).__name__}")
    for found in (
        program._builder.find(fetch),
        program._globals.get(fetch),
        _tensor.named.get(fetch),
    ):
        if found is not None:
            return found
    raise ValueError(f"fetch_list: the program has no variable named {fetch!r}")


def _describe(variable: Tensor) -> str:
    sizes = tuple(size if isinstance(size, int) else None for size in variable.shape)
    return f"{dtype_name(variable.dtype)} {sizes}"


def _checked_feed(name: str, variable: Tensor, value: Any) -> Tensor:
    """The value as a tensor of the variable's dtype. The core checks its shape."""
    if isinstance(value, Tensor):
        if value.dtype is variable.dtype:
            return value
        value = (value.float() if value.dtype is _C.bfloat16 else value).numpy(force=True)
    if variable.dtype is _C.bfloat16:  # which NumPy lacks
        return _converted(name, variable, value, np.dtype("float32")).to(_C.bfloat16)
    return _converted(name, variable, value, NUMPY_DTYPES[variable.dtype])


def _converted(name: str, variable: Tensor, value: Any, wanted: np.dtype[Any]) -> Tensor:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"feed '{name}': expected {_describe(variable)}, but {error}") from None
    if array.dtype == wanted and can_share(array):
        return from_numpy(array)

    # Python's integers have no dtype of their own, so they may stand for floats.
    floats = "f" if hasattr(value, "dtype") else "fiu"
    got = f"feed '{name}': expected {_describe(variable)}, got {array.dtype} {array.shape}"
    if array.dtype.kind not in {"f": floats, "b": "b"}.get(wanted.kind, "iu"):
        raise ValueError(got)
    if wanted.kind in "iu" and array.size:
        low, high, limits = int(array.min()), int(array.max()), np.iinfo(wanted)
        if low < limits.min or high > limits.max:
            raise ValueError(f"{got} with values from {low} to {high}")
    return from_numpy(array.astype(wanted, order="C"))


class Executor:
    """Runs programs on one device: without a `place`, that of their parameters or feeds.

    What a program trains or changes, and what a startup program restores, moves there for good.
    """

    def __init__(self, place: DeviceLike = None) -> None:
        self.place = None if place is None else checked_device(place)

    def run(
        self,
        program: Program,
        feed: Mapping[str, Any] | None = None,
        fetch_list: Sequence[Tensor | str] | None = None,
        return_numpy: bool = True,
    ) -> list[Any]:
        """Do the program's updates and whatever the fetches need, and return the fetched values.

        `feed` maps the name of each input that those use to an array or a tensor, which the run
        leaves unchanged. A fetch is a variable, a tensor such as a parameter, or the `.name` of
        one; its value is that at the end of the run, and has memory of its own.
        """
        if _recording.active and _recording.state.recording:
            _recording.refuse_in_trace("run an Executor", "Call it outside")
            with _recording.using(None):
                return self.run(program, feed, fetch_list, return_numpy)
        if _C._in_body():
            _recording.refuse("the body of cond() or while_loop() cannot run an Executor")
        if not isinstance(program, Program):
            raise TypeError(f"Executor.run: expected a Program, got {type(program).__name__}")
        if feed is not None and not isinstance(feed, _FEEDS):
            raise TypeError(f"Executor.run: feed must be a dict, got {type(feed).__name__}")
        fetches = [fetch_list] if isinstance(fetch_list, _FETCHES) else list(fetch_list or ())

        with program._running:
            job = _job_for(program, fetches)
            if (feed := feed or {}).keys() != job.names:
                _check_names(program, job, feed)
            feeds = [_checked_feed(name, variable, feed[name]) for name, variable in job.feeds]
            start = functools.partial(job.native.run, self.place)
            if self.place is not None:
                for tensor in program._restored:
                    _C._move_with_grad(tensor, self.place)
            for restore in program._restorers:
                restore()
            if not job.is_pure:
                return _fetched(job, program._recording.run(start, feeds), return_numpy)
        return _fetched(job, program._recording.run(start, feeds), return_numpy)


def _job_for(program: Program, fetch_list: Sequence[Tensor | str]) -> _Job:
    key = (len(program._builder), *[f if isinstance(f, str) else id(f) for f in fetch_list])
    job = program._jobs[key] = program._jobs.pop(key, None) or _Job(program, fetch_list)
    if len(program._jobs) > _MAX_JOBS:
        del program._jobs[next(iter(program._jobs))]
    return job


def _check_names(program: Program, job: _Job, feed: Mapping[str, Any]) -> None:
    for name in feed:
        if name not in program._feeds:
            known = ", ".join(f"'{n}' {_describe(v)}" for n, v in program._feeds.items())
            raise ValueError(
                f"feed {name!r}: the program has no such input; it has {known or 'none'}"
            )
    for name, variable in job.feeds:
        if name not in feed:
            raise ValueError(
                f"feed '{name}' is missing: expected {_describe(variable)}, got {list(feed)}"
            )


def _fetched(job: _Job, computed: list[Tensor], return_numpy: bool) -> list[Any]:
    values = computed
    if not job.computes_all:
        results = iter(computed)
        values = [
            next(results) if is_computed else fetch.detach().clone()
            for fetch, is_computed in zip(job.fetches, job.computed, strict=True)
        ]
    return [(x.cpu() if x.is_cuda else x).numpy() for x in values] if return_numpy else values
