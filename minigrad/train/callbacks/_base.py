"""The hooks through which a callback joins a run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from minigrad._C import Tensor
    from minigrad.optim import Optimizer
    from minigrad.train import Trainer, TrainModule


class Callback:
    """Code for the Trainer to call at points of a run. A subclass overrides the hooks it needs.

    A callback's hook comes before the module's of the same name. In static mode, the four around
    backward and the update are part of the trace.
    """

    _holds_users_data = True  # static.save looks for state in its attributes

    # Callbacks of a higher turn act on what the others and the module have logged, and so go last.
    _turn: ClassVar[int] = 0

    @property
    def state_key(self) -> str:
        """What tells this callback's state from the others' in a checkpoint."""
        return type(self).__qualname__

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of this callback: tensors and plain values."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave."""

    def setup(self, trainer: Trainer, pl_module: TrainModule, stage: str) -> None:
        """Get ready for "fit", "validate", "test" or "predict"."""

    def teardown(self, trainer: Trainer, pl_module: TrainModule, stage: str) -> None:
        """Undo `setup`."""

    def on_sanity_check_start(self, trainer: Trainer, pl_module: TrainModule) -> None:
        """Before the few validation batches that precede training."""

    def on_sanity_check_end(self, trainer: Trainer, pl_module: TrainModule) -> None:
        """After those batches."""

    def on_exception(
        self, trainer: Trainer, pl_module: TrainModule, exception: BaseException
    ) -> None:
        """When a run ends with an exception."""

    def on_fit_start(self, trainer: Trainer, pl_module: TrainModule) -> None:
        """When `fit` has made the optimizers and loaded any checkpoint."""

    def on_fit_end(self, trainer: Trainer, pl_module: TrainModule) -> None:
        """When `fit` is about to return."""

    def on_train_start(self, trainer: Trainer, pl_module: TrainModule) -> None:
        """Before training."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: TrainModule) -> None:
        """Before each pass over the data for training."""

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: TrainModule, batch: Any, batch_idx: int
    ) -> None:
        """Before each step of training."""

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: TrainModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """After each step of training, with what it returned."""

    def on_train_epoch_end(self, trainer: Trainer, pl_module: TrainModule) -> None:
        """After each pass over the data for training."""

    def on_train_end(self, trainer: Trainer, pl_module: TrainModule) -> None:
        """After training."""

    def on_validation_start(self, trainer: Trainer, pl_module: TrainModule) -> None:
        """Before validation."""

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: TrainModule) -> None:
        """Before each pass over the data for validation."""

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: TrainModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Before each step of validation."""

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: TrainModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """After each step of validation, with what it returned."""

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: TrainModule) -> None:
        """After each pass over the data for validation."""

    def on_validation_end(self, trainer: Trainer, pl_module: TrainModule) -> None:
        """After validation."""

    def on_test_start(self, trainer: Trainer, pl_module: TrainModule) -> None:
        """Before testing."""

    def on_test_epoch_start(self, trainer: Trainer, pl_module: TrainModule) -> None:
        """Before each pass over the data for testing."""

    def on_test_batch_start(
        self,
        trainer: Trainer,
        pl_module: TrainModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Before each step of testing."""

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: TrainModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """After each step of testing, with what it returned."""

    def on_test_epoch_end(self, trainer: Trainer, pl_module: TrainModule) -> None:
        """After each pass over the data for testing."""

    def on_test_end(self, trainer: Trainer, pl_module: TrainModule) -> None:
        """After testing."""

    def on_predict_start(self, trainer: Trainer, pl_module: TrainModule) -> None:
        """Before prediction."""

    def on_predict_epoch_start(self, trainer: Trainer, pl_module: TrainModule) -> None:
        """Before each pass over the data for prediction."""

    def on_predict_batch_start(
        self,
        trainer: Trainer,
        pl_module: TrainModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Before each step of prediction."""

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: TrainModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """After each step of prediction, with what it returned."""

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: TrainModule) -> None:
        """After each pass over the data for prediction."""

    def on_predict_end(self, trainer: Trainer, pl_module: TrainModule) -> None:
        """After prediction."""

    def on_before_zero_grad(
        self, trainer: Trainer, pl_module: TrainModule, optimizer: Optimizer
    ) -> None:
        """Before the Trainer clears the gradients."""

    def on_before_backward(self, trainer: Trainer, pl_module: TrainModule, loss: Tensor) -> None:
        """Before each backward pass."""

    def on_after_backward(self, trainer: Trainer, pl_module: TrainModule) -> None:
        """After each backward pass. No loss scale is in the gradients."""

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: TrainModule, optimizer: Optimizer
    ) -> None:
        """Before each update, and before the Trainer clips."""

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: TrainModule, checkpoint: dict[str, Any]
    ) -> None:
        """Add tensors or plain values to a checkpoint that is about to be written."""

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: TrainModule, checkpoint: dict[str, Any]
    ) -> None:
        """Read or edit a checkpoint that is about to be loaded."""


def leave_out(callback: Callback, owner: type, *hooks: str) -> None:
    """Spare each batch these hooks of `owner`, except where a subclass has its own."""
    for name in hooks:
        if getattr(type(callback), name) is getattr(owner, name):
            setattr(callback, name, None)
