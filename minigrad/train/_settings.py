"""What the Trainer's arguments may be."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from minigrad import _C, cuda
from minigrad._data import CPU
from minigrad._system.validation import AT_LEAST_0, Rule, check, int_at_least, one_of, optional
from minigrad.distributed import _group
from minigrad.train._job import Job
from minigrad.train._run import PRECISIONS
from minigrad.train.callbacks import Callback, ModelCheckpoint, ModelSummary, ProgressBar

_LIMIT = Rule(
    "a count of batches, or a float from 0 to 1",
    lambda x: x >= 0 and (isinstance(x, int) or (isinstance(x, float) and x <= 1)),
)
RULES = {
    "mode": one_of("eager", "static"),
    "precision": one_of(*PRECISIONS),
    "fast_dev_run": int_at_least(0),
    "max_epochs": optional(int_at_least(-1)),
    "max_steps": int_at_least(-1),
    "min_epochs": optional(int_at_least(0)),
    "min_steps": optional(int_at_least(0)),
    **{f"limit_{stage}_batches": _LIMIT for stage in ("train", "val", "test", "predict")},
    "val_check_interval": Rule(_LIMIT.expected, lambda x: _LIMIT.holds(x) and x > 0),
    "check_val_every_n_epoch": optional(int_at_least(1)),
    "num_sanity_val_steps": Rule("a count of batches", lambda x: x >= 0),
    "log_every_n_steps": int_at_least(1),
    "accumulate_grad_batches": int_at_least(1),
    "gradient_clip_val": optional(AT_LEAST_0),
    "gradient_clip_algorithm": one_of(None, "norm", "value"),
    "reload_dataloaders_every_n_epochs": int_at_least(0),
}
_STRATEGIES = "auto", "ddp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false"
OLD_PRECISIONS = {"16": "16-mixed", "bf16": "bf16-mixed", "32": "32-true", "64": "64-true"}
# Lightning's other arguments, with the values at which they do nothing. Runs are always
# deterministic, and there are no algorithms to choose between by timing.
_INERT: dict[str, tuple[Any, ...]] = {
    "deterministic": (None, False, True, "warn"),
    "benchmark": (None, False, True),
    "overfit_batches": (0,),
    **dict.fromkeys(["max_time", "profiler", "plugins"], (None,)),
    **dict.fromkeys(["barebones", "sync_batchnorm"], (False,)),
}


def check_others(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in _INERT:
            raise TypeError(f"Trainer: there is no argument '{name}'")
        if value not in _INERT[name]:
            raise NotImplementedError(f"Trainer: {name}={value!r} is not supported")


def placement(
    accelerator: str, devices: Any, num_nodes: int, strategy: str
) -> tuple[Job, _C.device]:
    """The ranks, and the device of this one."""
    check("Trainer", "accelerator", accelerator, one_of("auto", "cpu", "cuda", "gpu"))
    check("Trainer", "num_nodes", num_nodes, int_at_least(1))
    if strategy not in _STRATEGIES:
        raise NotImplementedError(f"Trainer: strategy={strategy!r} is not supported; use 'ddp'")
    uses_gpu = accelerator != "cpu" and (accelerator != "auto" or cuda.is_available())
    if devices in (-1, "-1"):
        devices = cuda.device_count() if uses_gpu else "auto"
    chosen = list(devices) if uses_gpu and isinstance(devices, list | tuple) else None
    count = len(chosen) if chosen else int(devices) if str(devices).isdigit() else devices
    if count != "auto":
        check("Trainer", "devices", count, int_at_least(1))
    takes_any = count == "auto" or (count == num_nodes == 1 and strategy != "auto")
    if num_nodes > 1 and _group.launched_size() == 1:
        raise ValueError(f"Trainer: start a job of num_nodes={num_nodes} with mpiexec or srun")
    job = Job(None if takes_any else count * num_nodes)
    if not uses_gpu:
        return job, CPU
    # A launcher may show each rank only its own GPU.
    index = job.local_rank % max(len(chosen or []) or cuda.device_count(), 1)
    if chosen or job.size > 1:
        return job, _C.device("cuda", chosen[index] if chosen else index)
    return job, _C._resolved(_C.device("cuda"))


def listed(given: Any, kind: type, name: str) -> list[Any]:
    items = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    for item in items:
        if not isinstance(item, kind):
            raise TypeError(f"Trainer: {name} must be {kind.__name__} objects, got {item!r}")
    return items


def with_defaults(callbacks: list[Callback], **enabled: bool | None) -> list[Callback]:
    """The callbacks in the order of their turns, with a default one for each part that has none."""
    kinds = {"checkpointing": ModelCheckpoint, "progress_bar": ProgressBar}
    for name, kind in {**kinds, "model_summary": ModelSummary}.items():
        is_given = any(isinstance(callback, kind) for callback in callbacks)
        if is_given and enabled[name] is False:
            raise ValueError(f"Trainer: enable_{name}=False, but a {kind.__name__} is given")
        if not is_given and enabled[name] is not False:
            callbacks = [*callbacks, kind()]
    return sorted(callbacks, key=lambda callback: callback._turn)
