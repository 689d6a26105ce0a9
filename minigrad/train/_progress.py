"""How far training has come. A checkpoint holds exactly this, so a run can go on from any of it."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple


class Moment(NamedTuple):
    """When a value was logged."""

    epoch: int = -1
    step: int = -1
    batches: int = -1  # with the one that logged it
    in_validation: bool = False


@dataclasses.dataclass
class Progress:
    epoch: int = 0
    global_step: int = 0  # the batches in which an optimizer applied an update
    total_batches: int = 0
    has_validated: bool = False

    # Each of these is set before the hooks that may save a checkpoint, which so resumes after them.
    batch: int = 0  # how many of this epoch are done
    step_at_epoch_start: int = 0
    epoch_started: bool = False
    is_last_batch: bool = False
    validation_due: bool = False
    batches_ended: bool = False
    epoch_ended: bool = False

    # The open window of accumulation.
    window_batches: int = 0
    window_samples: float = 0
    window_expected: float = 0  # the samples that it would have, if all batches were like its first
    defers_averaging: bool = False  # a step has kept gradients on its rank, so there may be some

    def moment(self, ahead: int = 0, in_validation: bool = False) -> Moment:
        fields = self.epoch, self.global_step, self.total_batches + ahead, in_validation
        return tuple.__new__(Moment, fields)  # with no Python call, as each step needs one

    def next_epoch(self) -> None:
        self.epoch += 1
        self.batch, self.step_at_epoch_start = 0, self.global_step
        self.epoch_started = self.is_last_batch = self.validation_due = False
        self.batches_ended = self.epoch_ended = False

    @property
    def is_within_data(self) -> bool:
        return self.epoch_started and not self.batches_ended
