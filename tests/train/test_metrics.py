"""`self.log`: names, weights, and where the values go."""

import numpy as np
import pytest
from train.models import Total, Weight, both_modes, points, quiet_trainer, values

import minigrad
from minigrad.train import Logger, ModelCheckpoint, TrainModule
from minigrad.train._idling import keep_metrics

UNEVEN = values([1, 2], [3, 4], [10])


class Rows(Logger):
    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))


def logging(step, **members):
    def training_step(self, batch, batch_idx):
        step(self, batch)
        return Weight.training_step(self, batch, batch_idx)

    return type("Logs", (Weight,), {"training_step": training_step, **members})()


@both_modes
def test_names_weights_and_destinations(mode):
    def step(self, batch):
        self.log("a", batch.mean(), on_step=True, on_epoch=True, prog_bar=True)
        self.log("b", batch.mean(), logger=False)
        self.log_dict({"c": batch.mean(), "d": 2}, on_step=False, on_epoch=True, batch_size=1)
        self.log("most", batch.max(), on_step=False, on_epoch=True, reduce_fx=minigrad.max)

    def on_train_epoch_end(self):
        self.log("e", self.trainer.callback_metrics["a_epoch"] * 2)

    logger = Rows()
    trainer = quiet_trainer(mode=mode, max_epochs=2, logger=logger, log_every_n_steps=2)
    trainer.fit(logging(step, on_train_epoch_end=on_train_epoch_end), UNEVEN)
    epoch = {"a_epoch": 4, "c": 5, "d": 2, "most": 10, "e": 8}
    assert trainer.logged_metrics == {"a_step": 10, **epoch}
    assert trainer.callback_metrics == {"a": 4, "a_step": 10, "b": 10, **epoch}
    assert trainer.progress_bar_metrics == {"a_step": 10, "a_epoch": 4}
    assert logger.rows == [
        (1, {"epoch": 0, "a_step": 3.5}),
        (2, {"epoch": 0, **epoch}),
        (3, {"epoch": 1, "a_step": 1.5}),
        (5, {"epoch": 1, "a_step": 10}),
        (5, {"epoch": 1, **epoch}),
    ]


@both_modes
def test_a_value_is_taken_when_it_is_logged(mode):
    trainer = quiet_trainer(mode=mode, max_steps=2)
    trainer.fit(logging(lambda self, batch: self.log("w", self.w)), UNEVEN)
    assert trainer.callback_metrics == {"w": -1.5}


@both_modes
def test_each_loader_has_its_own_metrics_and_the_sanity_check_has_none(mode):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("size", len(batch[0]) + dataloader_idx)

    def on_train_start(self):
        assert self.trainer.callback_metrics == {}

    model = logging(print, validation_step=validation_step, on_train_start=on_train_start)
    trainer, loaders = quiet_trainer(mode=mode, max_epochs=0), [points(5), points(2)]
    trainer.fit(model, UNEVEN, loaders)
    assert trainer.validate(model, loaders, verbose=False) == [
        {"size/dataloader_idx_0": 17 / 5},
        {"size/dataloader_idx_1": 3},
    ]


@both_modes
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda self, batch: self.log("a", batch), r"one number, got shape \(2,\)"),
        (lambda self, batch: self.log("a", "good"), "must be a number, got a str"),
        (lambda self, batch: self.log("a", 1, on_step=False), "on_step=False and on_epoch=False"),
        (lambda self, batch: self.log("a", 1, reduce_fx="median"), "not 'median'"),
        (lambda self, batch: self.log("a", 1, batch_size=-1), "not negative, got -1"),
        (lambda self, batch: self.log("a", 1, batch_size=batch.shape), "must be one number"),
    ],
)
def test_what_cannot_be_logged_is_named(mode, step, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        quiet_trainer(mode=mode).fit(logging(step), UNEVEN)


def test_a_hook_that_has_no_epoch_cannot_log():
    with pytest.raises(RuntimeError, match="in on_fit_start"):
        quiet_trainer().fit(logging(print, on_fit_start=lambda self: self.log("a", 1)), UNEVEN)


def test_loggers_get_what_is_logged_at_the_start_and_early_in_a_window():
    def step(self, batch):
        if len(batch) == 2:
            self.log("early", batch.sum())

    logger, model = Rows(), logging(step, on_train_start=lambda self: self.log("start", 1))
    settings = {"max_epochs": 1, "accumulate_grad_batches": 3, "log_every_n_steps": 1}
    quiet_trainer(logger=logger, **settings).fit(model, UNEVEN)
    assert logger.rows == [(0, {"epoch": 0, "start": 1}), (0, {"epoch": 0, "early": 7})]


class Totals(Weight):
    def __init__(self):
        super().__init__()
        self.of_training, self.of_validation = Total(), Total()

    def training_step(self, batch, batch_idx):
        self.of_training(batch)
        self.log("t", self.of_training, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.of_validation(batch)
        self.log("v", self.of_validation)


@both_modes
def test_a_metric_object_gives_steps_and_epochs_and_is_reset(mode):
    trainer = quiet_trainer(mode=mode, max_epochs=2, logger=(logger := Rows()), log_every_n_steps=1)
    trainer.fit(Totals(), UNEVEN, UNEVEN)
    found = [item for _, row in logger.rows for item in row.items() if item[0] != "epoch"]
    assert found == [("t_step", 3), ("t_step", 7), ("t_step", 10), ("v", 20), ("t_epoch", 20)] * 2


def test_a_hook_may_reset_a_metric_object_itself():
    class Resets(Totals):
        def on_validation_epoch_end(self):
            self.of_validation.reset()

    assert quiet_trainer().validate(Resets(), UNEVEN, verbose=False) == [{"v": 20}]


@pytest.mark.parametrize("steps", [2, 3])
@pytest.mark.parametrize("way", ["resumed", "same trainer", "new trainer"])
def test_a_metric_object_counts_each_batch_once_after_a_stop(way, steps, tmp_path):
    saver = ModelCheckpoint(tmp_path, "at", every_n_train_steps=steps)
    trainer = quiet_trainer(max_steps=steps, callbacks=[saver])
    trainer.fit(model := Totals(), UNEVEN)
    if way == "same trainer":
        trainer.max_steps = 6
        trainer.fit(model, UNEVEN)
    elif way == "resumed":
        trainer = quiet_trainer(max_steps=3 * steps - 3)
        trainer.fit(Totals(), UNEVEN, ckpt_path=tmp_path / "at.ckpt")
    else:
        (trainer := quiet_trainer(max_epochs=1)).fit(model, UNEVEN)
    assert trainer.callback_metrics["t_epoch"] == 20


@pytest.mark.parametrize(
    ("value", "message"), [(Total(), "attribute of the module"), (minigrad.nn.ReLU(), "a number")]
)
def test_a_module_that_is_no_metric_of_the_model_is_refused(value, message):
    with pytest.raises(ValueError, match=message):
        quiet_trainer(max_steps=1).fit(logging(lambda self, batch: self.log("a", value)), UNEVEN)


def test_a_metric_object_forgets_a_borrowed_batch_however_it_keeps_its_state():
    module = TrainModule()
    metric = module.metric = Total()
    metric.register_buffer("hits", hits := minigrad.ones(2))
    metric.seen, metric.counts = [1], np.ones(2)
    restore = keep_metrics(module)
    metric(minigrad.ones(3))
    metric.hits += 1
    metric.counts += 1
    metric.seen.append(2)
    restore()
    assert metric.hits is hits and hits.tolist() == metric.counts.tolist() == [1, 1]
    assert (metric.compute().item(), metric.seen) == (0, [1])
