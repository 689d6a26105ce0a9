"""Checkpoints, early stopping, rates, the progress bar and the summary, through a Trainer."""

import io
import itertools
import math
import os
import re
import shutil
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest

import minigrad
from minigrad import lr, nn, optim, train
from minigrad.train import EarlyStopping, LearningRateMonitor, ModelCheckpoint, ProgressBar

BATCHES = [minigrad.full((2, 1), float(i)) for i in range(4)]


class Model(train.TrainModule):
    """Each epoch's validation logs the next of `scores`."""

    def __init__(self, scores=(1.0,) * 9):
        super().__init__()
        self.layer, self.scores = nn.Sequential(nn.Linear(1, 1)), scores

    def forward(self, x):
        return self.layer(x)

    def training_step(self, batch, batch_idx):
        return self(batch).mean()

    def validation_step(self, batch, batch_idx):
        self.log("score", self.scores[self.current_epoch], prog_bar=True)

    test_step = validation_step

    def configure_optimizers(self):
        return optim.SGD(self.parameters(), lr=0.1)


class Rows(train.Logger):
    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))


class Killed(BaseException):
    """Stands for SIGKILL: the Trainer saves nothing on its way out."""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(*callbacks, model=None, scores=(1.0,) * 9, resume=None, validates=True, **options):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": len(scores),
        "logger": False,
        "enable_checkpointing": any(isinstance(c, ModelCheckpoint) for c in callbacks),
        "enable_model_summary": any(isinstance(c, train.ModelSummary) for c in callbacks),
    }
    trainer = train.Trainer(callbacks=callbacks, **defaults | options)
    validation = BATCHES[:1] if validates else None
    trainer.fit(model or Model(scores), BATCHES, validation, ckpt_path=resume)
    return trainer


def saved(folder="c"):
    return sorted(path.stem for path in Path(folder).glob("*"))


# ---- ModelCheckpoint ----


def test_by_default_the_latest_epoch_is_kept_in_the_loggers_folder():
    trainer = fit(max_epochs=2, logger=True, enable_checkpointing=True)
    path = Path("lightning_logs/version_0/checkpoints/epoch=1-step=8.ckpt").resolve()
    assert list(path.parent.iterdir()) == [path]
    assert trainer.checkpoint_callback.best_model_path == str(path)


@pytest.mark.parametrize(
    ("mode", "kept"), [("min", ["3-1.0", "2-2.0"]), ("max", ["4-5.0", "1-3.0"])]
)
def test_the_best_are_kept_and_nan_never_is(mode, kept):
    options = {"mode": mode, "save_top_k": 2, "auto_insert_metric_name": False}
    callback = ModelCheckpoint("c", "{epoch}-{score:.1f}", "score", save_last=True, **options)
    fit(callback, scores=[math.nan, 3, 2, 1, 5, math.nan])
    assert saved() == [*sorted(kept), "last"]
    assert [Path(path).stem for path in callback.best_k_models] == kept
    assert callback.best_model_score == float(kept[0][2:])
    state = minigrad.load(callback.best_model_path)["callbacks"][callback.state_key]
    assert state["best_model_path"] == callback.best_model_path
    assert minigrad.load(callback.last_model_path)["global_step"] == 24


@pytest.mark.parametrize(
    ("trigger", "options", "steps"),
    [
        ({"every_n_train_steps": 2}, {"accumulate_grad_batches": 2}, [2, 4]),
        ({"train_time_interval": timedelta(0)}, {"accumulate_grad_batches": 3}, [1, 2, 3, 4]),
        ({"train_time_interval": timedelta(days=1)}, {}, []),
        ({"every_n_epochs": 2}, {}, [8]),
        ({}, {"val_check_interval": 2}, [2, 4, 6, 8]),
        ({"save_on_train_epoch_end": True}, {"val_check_interval": 2}, [4, 8]),
        ({}, {"check_val_every_n_epoch": 2, "validates": False}, [4, 8]),
        ({}, {"max_steps": 6}, [4, 6]),
        ({"every_n_train_steps": 3}, {"max_steps": 6}, [3, 6]),
        ({"monitor": "score"}, {"max_steps": 6}, [4]),
        ({"monitor": "score", "every_n_train_steps": 3}, {}, [4, 8]),
        ({"monitor": "score", "every_n_train_steps": 4}, {"val_check_interval": 2}, [4, 8]),
        ({"monitor": "score", "save_on_train_epoch_end": True}, {"val_check_interval": 3}, [3, 7]),
        ({"monitor": "score", "save_on_train_epoch_end": True}, {"val_check_interval": 2}, [4, 8]),
        ({"save_last": True}, {"fast_dev_run": True}, []),
    ],
)
def test_when_it_saves(trigger, options, steps):
    fit(ModelCheckpoint("c", "{step}", save_top_k=-1, **trigger), max_epochs=2, **options)
    assert saved() == [f"step={step}" for step in steps]


class Counts(Model):
    """Each metric is the step that it belongs to."""

    def training_step(self, batch, batch_idx):
        self.log("of_epoch", self.global_step + 1, on_step=False, on_epoch=True, reduce_fx="max")
        if batch_idx == 2:
            self.log("rare", self.global_step + 1)
        return self(batch).mean()

    def validation_step(self, batch, batch_idx):
        self.log("of_validation", self.global_step)


@pytest.mark.parametrize("mode", ["eager", "static"])
@pytest.mark.parametrize(
    ("monitor", "trigger", "options", "steps"),
    [
        ("of_validation", {"every_n_train_steps": 2}, {"val_check_interval": 2}, range(2, 13, 2)),
        ("of_validation", {"every_n_train_steps": 5}, {"val_check_interval": 2}, [6, 10]),
        ("of_validation", {"every_n_train_steps": 4}, {}, [4, 8, 12]),
        ("of_validation", {"train_time_interval": timedelta(0)}, {}, [4, 8, 12]),
        ("of_validation", {"save_on_train_epoch_end": True}, {"check_val_every_n_epoch": 2}, [8]),
        ("of_epoch", {"every_n_train_steps": 5}, {}, [8, 12]),
        ("of_epoch", {"every_n_epochs": 2}, {"check_val_every_n_epoch": 2}, [8]),
        ("rare", {"every_n_train_steps": 4}, {}, [7, 11]),
    ],
)
def test_a_file_is_ranked_by_the_score_of_its_own_weights(monitor, trigger, options, steps, mode):
    callback = ModelCheckpoint("c", monitor=monitor, save_top_k=-1, **trigger)
    fit(callback, model=Counts(), max_epochs=3, mode=mode, **options)
    scores = {minigrad.load(path)["global_step"]: x for path, x in callback.best_k_models.items()}
    assert (scores, len(saved())) == ({step: step for step in steps}, len(steps))


def test_a_save_that_waits_for_its_score_survives_a_resume():
    for steps in 3, 4:
        callback = ModelCheckpoint("c", "{step}", "score", every_n_train_steps=3, save_last=True)
        fit(callback, max_steps=steps, resume="last")
    assert saved() == ["last", "step=4"]


@pytest.mark.parametrize("given", [str, os.path.abspath, lambda p: os.symlink(p, "link") or "link"])
@pytest.mark.parametrize("options", [{}, {"monitor": "score"}, {"filename": "{epoch}"}])
def test_resuming_keeps_the_file_that_it_was_given(options, given):
    fit(callback := ModelCheckpoint("c", **options), scores=[3, 2], max_steps=6)
    path = Path(os.path.relpath(callback.best_model_path))
    content = path.read_bytes()
    trainer = fit(ModelCheckpoint("c", **options), scores=[3, 2, 1, 0], resume=given(path))
    trainer.max_epochs = 5
    trainer.fit(Model([0] * 5), BATCHES, BATCHES)
    assert (path.read_bytes(), len(saved())) == (content, 2)


def test_a_fixed_name_always_has_the_latest():
    for epochs, start in (1, None), (2, "c/model.ckpt"):
        fit(ModelCheckpoint("c", "model"), max_epochs=epochs, resume=start)
    assert (saved(), minigrad.load("c/model.ckpt")["global_step"]) == (["model"], 8)


def test_going_back_to_an_earlier_file_keeps_the_later_and_is_then_the_last():
    fit(ModelCheckpoint("c", "{epoch}"), max_epochs=1)
    shutil.copy("c/epoch=0.ckpt", "early.ckpt")
    fit(ModelCheckpoint("c", "{epoch}"), max_epochs=5, resume="last")
    fit(ModelCheckpoint("c", "{epoch}"), max_epochs=2, resume="early.ckpt")
    assert saved() == ["epoch=1", "epoch=4"]
    assert fit(ModelCheckpoint("c"), max_epochs=0, resume="last").global_step == 8


def last():
    return Path(fit(ModelCheckpoint("c"), max_epochs=0, resume="last").ckpt_path).stem


@pytest.mark.parametrize("has_times", [True, False])
def test_last_goes_by_what_the_files_hold(has_times, monkeypatch):
    monkeypatch.setattr(time, "time_ns", itertools.count(10**18, -1).__next__)  # a clock set back
    fit(ModelCheckpoint("c", "{epoch}", save_top_k=-1), scores=[1] * 12)
    for order, path in enumerate(sorted(Path("c").iterdir())):
        if not has_times:
            minigrad.save({k: v for k, v in minigrad.load(path).items() if k != "saved_at"}, path)
        os.utime(path, (order, order))  # as `cp *` leaves them
    assert last() == "epoch=11"


def test_last_is_the_latest_run_and_not_the_longest():
    for epochs, resume in (3, None), (1, None), (0, "last"):
        trainer = fit(max_epochs=epochs, logger=True, enable_checkpointing=True, resume=resume)
    assert trainer.ckpt_path.endswith("version_1/checkpoints/epoch=0-step=4.ckpt")


def test_last_passes_over_what_is_no_checkpoint(capsys):
    fit(ModelCheckpoint("c", "{epoch}", save_top_k=-1), max_epochs=3)
    Path("c/._epoch=2.ckpt").write_bytes(b"\0\5\26\7")
    Path("c/folder.ckpt").mkdir()
    Path("c/link.ckpt").symlink_to("nowhere")
    assert (last(), "Passing" in capsys.readouterr().err) == ("epoch=2", False)
    os.truncate("c/epoch=2.ckpt", 1000)
    assert (last(), "epoch=2.ckpt" in capsys.readouterr().err) == ("epoch=1", True)
    with pytest.raises(ValueError, match="truncated"):
        train.Trainer(callbacks=ModelCheckpoint("c")).validate(Model(), BATCHES, "last")
    for name in "epoch=0", "epoch=1":
        os.remove(f"c/{name}.ckpt")
    with pytest.raises(ValueError, match="truncated"):
        last()


class Diverges(Model):
    def __init__(self, ruin):
        super().__init__(range(9, 0, -1))
        self.ruin, self.norm = ruin, nn.BatchNorm1d(1)
        self.mask = nn.Parameter(minigrad.tensor(-math.inf))
        self.register_buffer("average", minigrad.zeros(()))

    def on_train_epoch_start(self):
        if self.current_epoch == 2:
            self.ruin(self)


@pytest.mark.parametrize(
    "ruin",
    [
        lambda m: m.layer[0].weight.data.fill_(math.nan),
        lambda m: m.layer[0].bias.data.fill_(math.inf),
        lambda m: m.mask.data.fill_(math.nan),
        lambda m: m.norm.running_var.fill_(math.nan),
        lambda m: m.average.fill_(math.nan),
        lambda m: m.trainer.optimizers[0].state[m.mask].update(sum=minigrad.tensor(math.inf)),
    ],
)
@pytest.mark.parametrize("options", [{}, {"monitor": "score"}, {"filename": "model"}])
def test_weights_that_are_no_longer_finite_replace_no_checkpoint(ruin, options, capsys):
    for resume in None, "last", "c/diverged.ckpt":
        callback = ModelCheckpoint("c", save_last=True, **options)
        fit(callback, model=Diverges(ruin), max_epochs=4 + bool(resume), resume=resume)
        steps = [minigrad.load(path)["global_step"] for path in sorted(Path("c").glob("[elm]*"))]
        assert steps == [8, 8] and minigrad.load(callback.best_model_path)["global_step"] == 8
        if resume is None:
            assert capsys.readouterr().err.count("diverged.ckpt") == 1
    assert minigrad.load("c/diverged.ckpt")["global_step"] == 20


@pytest.mark.parametrize("monitor", [None, "score"])
def test_checkpoints_do_not_grow_with_their_number(monitor):
    scores = [abs(n - 7) + 1000 for n in range(40)]
    for epochs in 20, 30, 40:
        callback = ModelCheckpoint(monitor=monitor, save_top_k=-1)
        fit(callback, scores=scores, max_epochs=epochs, logger=True, resume="last")
    sizes = sorted(path.stat().st_size for path in Path().glob("**/*.ckpt"))
    assert len(sizes) == 40 and sizes[-1] - sizes[0] < 1500
    assert Path(callback.best_model_path).stem.startswith("epoch=7" if monitor else "epoch=39")
    assert list(callback.best_k_models.values()) == (sorted(scores) if monitor else [])


def test_a_run_that_stops_within_an_epoch_updates_last():
    fit(ModelCheckpoint("c", monitor="score", save_last=True, save_weights_only=True), max_steps=6)
    last = minigrad.load("c/last.ckpt")
    assert last["global_step"] == 6 and "optimizer_states" not in last


def test_another_runs_files_are_left_alone_unless_it_may_overwrite():
    for _ in range(2):
        fit(ModelCheckpoint("c", "model", save_last=True), max_epochs=2)
    assert saved() == ["last", "last-v1", "model", "model-v1"]
    fit(ModelCheckpoint("c", "model", enable_version_counter=False), max_epochs=1)
    assert len(saved()) == 4 and minigrad.load("c/model.ckpt")["global_step"] == 4


def test_a_resumed_run_spares_a_file_that_took_the_name_of_its_own():
    fit(ModelCheckpoint("c", "{epoch}", save_last=True), max_epochs=2)
    fit(ModelCheckpoint("c", "epoch=0"), max_epochs=1)
    Path("c/epoch=1.ckpt").write_text("notes")
    fit(ModelCheckpoint("c", "{epoch}", save_last=True), max_epochs=3, resume="c/last.ckpt")
    assert saved() == ["epoch=0", "epoch=1", "epoch=2", "last"]


@pytest.mark.parametrize("resume", ["last", "c/last.ckpt"])
@pytest.mark.parametrize("writes", range(3, 10))
def test_a_kill_after_any_write_leaves_a_checkpoint_and_no_stale_files(writes, resume, monkeypatch):
    def run(**options):
        best = ModelCheckpoint("c", "best-{epoch}", "score", save_top_k=2)
        fit(ModelCheckpoint("c", "{epoch}", save_last=True), best, scores=[4, 3, 2, 1], **options)

    def save_and_die(trainer, *args):
        save(trainer, *args)
        if next(countdown) == 1:
            raise Killed

    save, countdown = train.Trainer.save_checkpoint, iter(range(writes, -99, -1))
    monkeypatch.setattr(train.Trainer, "save_checkpoint", save_and_die)
    with pytest.raises(Killed):
        run()
    run(resume=resume)
    assert [name for name in saved() if "best" not in name] == ["epoch=3", "last"]
    assert len(saved()) == 4 and "best-epoch=3" in saved()


def test_a_failed_save_keeps_the_old_file_and_the_old_state(monkeypatch):
    callback = ModelCheckpoint("c")
    trainer = fit(callback, max_epochs=1)
    trainer.max_epochs = 2
    monkeypatch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError(28, "full")))
    with pytest.raises(OSError, match="full"):
        trainer.fit(trainer.model, BATCHES)
    assert saved() == [Path(callback.best_model_path).stem] == ["epoch=0-step=4"]


@pytest.mark.parametrize(("carry", "home"), [(shutil.move, "d"), (lambda *_: None, "c")])
def test_the_best_so_far_survives_a_change_of_folder(carry, home):
    fit(ModelCheckpoint("c", "{epoch}", "score"), scores=[1])
    carry("c", "d")
    callback = ModelCheckpoint("d", "{epoch}", "score")
    fit(callback, scores=[1, 2], resume=f"{home}/epoch=0.ckpt")
    assert callback.best_model_path == os.path.realpath(f"{home}/epoch=0.ckpt")
    fit(ModelCheckpoint("d", "{epoch}", "score"), scores=[1, 0], resume=callback.best_model_path)
    assert sorted(saved("c") + saved("d")) == ["epoch=0", "epoch=1"] and "epoch=1" in saved("d")


@pytest.mark.parametrize(
    "options", [{}, {"validates": False}, {"validates": False, "max_steps": 2}]
)
@pytest.mark.parametrize("trigger", [{}, {"every_n_train_steps": 1}])
def test_a_monitor_that_is_never_logged_is_an_error(trigger, options):
    with pytest.raises(RuntimeError, match="monitors 'typo'"):
        fit(ModelCheckpoint("c", monitor="typo", **trigger), **options)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: ModelCheckpoint(save_top_k=2), ValueError, "needs a monitor"),
        (lambda: ModelCheckpoint(mode="auto"), ValueError, "mode"),
        (lambda: ModelCheckpoint(filename="{epoch"), ValueError, "}"),
        (lambda: ModelCheckpoint(train_time_interval=60), ValueError, "timedelta"),
        (lambda: ModelCheckpoint(every_n_epochs=1, every_n_train_steps=1), ValueError, "only one"),
        (lambda: ModelCheckpoint(save_last="link"), NotImplementedError, "link"),
        (lambda: EarlyStopping("a", patience=-1), ValueError, "patience"),
        (lambda: fit(EarlyStopping("typo")), RuntimeError, r"'typo', but only \['score'\]"),
        (lambda: LearningRateMonitor("batch"), ValueError, "logging_interval"),
        (lambda: fit(LearningRateMonitor()), ValueError, "needs a logger"),
    ],
)
def test_bad_settings_are_refused(make, error, words):
    with pytest.raises(error, match=words):
        make()


# ---- EarlyStopping ----


@pytest.mark.parametrize(
    ("options", "scores", "epochs"),
    [
        ({"patience": 2}, [3, 3, 2, 2, 2, 1], 5),
        ({"patience": 2, "min_delta": 1}, [3, 2.5, 2, 0], 3),
        ({"patience": 1, "mode": "max"}, [1, 2, 1, 3], 3),
        ({}, [1, math.nan, 0], 2),
        ({"check_finite": False}, [1, math.nan, 0], 3),
        ({"stopping_threshold": 1}, [2, 1, 0.5, 0], 3),
        ({"divergence_threshold": 0, "mode": "max"}, [1, -1, 2], 2),
    ],
)
def test_when_it_stops(options, scores, epochs):
    assert fit(EarlyStopping("score", **options), scores=scores).current_epoch == epochs


@pytest.mark.parametrize(
    ("monitor", "at_epoch_end", "options", "steps"),
    [
        ("of_validation", True, {"check_val_every_n_epoch": 3}, 36),
        ("rare", False, {"val_check_interval": 3}, 11),
    ],
)
def test_an_old_value_uses_up_no_patience(monitor, at_epoch_end, options, steps):
    callback = EarlyStopping(monitor, patience=2, check_on_train_epoch_end=at_epoch_end)
    assert fit(callback, model=Counts(), max_epochs=20, **options).global_step == steps


def test_a_stopped_run_goes_on_with_another_threshold():
    def run(goal):
        callbacks = EarlyStopping("score", stopping_threshold=goal), ModelCheckpoint("c")
        return fit(*callbacks, scores=[5, 4, 3, 2, 1], resume="last").current_epoch

    assert (run(4.5), run(4.5), run(2.5)) == (2, 2, 4)


def test_a_missing_metric_only_warns_without_strict():
    with pytest.warns(RuntimeWarning, match="typo"):
        assert fit(EarlyStopping("typo", strict=False), max_epochs=2).current_epoch == 2


@pytest.mark.parametrize(("options", "steps"), [({}, 12), ({"val_check_interval": 2}, 6)])
def test_a_stopped_run_stays_stopped_unless_it_gets_more_patience(options, steps):
    def run(patience, **more):
        callbacks = EarlyStopping("score", patience=patience), ModelCheckpoint("c")
        return fit(*callbacks, **options, **more).global_step

    assert run(2) == run(2, resume="last") == run(2, resume="last", max_epochs=20) == steps
    assert run(3, resume="last") == steps * 4 // 3


# ---- LearningRateMonitor ----


def decayed(parameters):
    return optim.SGD(parameters, lr=lr.StepDecay(1.0, 1, 0.5))


def stepped(parameters, interval="step"):
    optimizer = optim.SGD(parameters, lr=1.0)
    scheduler = {"scheduler": optim.lr_scheduler.StepLR(optimizer, 1, 0.5), "interval": interval}
    return [optimizer], [scheduler]


def rates(configure, monitor, **options):
    model, logger = Model(), Rows()
    model.configure_optimizers = lambda: configure(list(model.parameters()))
    options = {"max_epochs": 2, "log_every_n_steps": 1, "validates": False, **options}
    return fit(monitor, model=model, logger=logger, **options), logger.rows


@pytest.mark.parametrize("mode", ["eager", "static"])
@pytest.mark.parametrize("configure", [decayed, stepped])
def test_the_rate_of_each_update_is_logged_once(configure, mode):
    trainer, rows = rates(configure, LearningRateMonitor(), accumulate_grad_batches=2, mode=mode)
    assert rows == [(step, {"lr-SGD": 0.5**step}) for step in range(4)]
    assert trainer.callback_metrics["lr-SGD"] == 0.125


def test_an_epochs_rate_is_logged_at_its_start():
    monitor = LearningRateMonitor()
    _, rows = rates(lambda parameters: stepped(parameters, "epoch"), monitor)
    assert rows == [(0, {"lr-SGD": 1}), (4, {"lr-SGD": 0.5})]
    assert monitor.lrs == {"lr-SGD": [1, 0.5]}


def test_groups_have_lightnings_names():
    def configure(p):
        return optim.Adam([{"params": p[:1]}, {"params": p[1:], "name": "bias", "lr": 0.5}], 0.25)

    _, rows = rates(configure, LearningRateMonitor("step", log_momentum=True), log_every_n_steps=8)
    momenta = {"lr-Adam/pg1-momentum": 0.9, "lr-Adam/bias-momentum": 0.9}
    assert rows == [(7, {"lr-Adam/pg1": 0.25, "lr-Adam/bias": 0.5, **momenta})]


# ---- ProgressBar and ModelSummary ----


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def on_terminal(monkeypatch):
    def run(action):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", screen := Terminal())
            patch.setattr("tqdm.tqdm.monitor_interval", 0)  # its thread would outlive the test
            action()
        return screen.getvalue()

    return run


def test_the_bar_follows_all_four_loops(on_terminal):
    def run():
        trainer = fit(scores=[0.5, 0.25])
        for loop in trainer.validate, trainer.test, trainer.predict:
            loop(Model(), BATCHES[:3])

    text = on_terminal(run)
    assert re.search(
        r"Epoch 1: 100%[^\r]* 4/4 \[00:00<00:00, +[\d.]+it/s, loss=\S+, score=0.25", text
    )
    for label in "Validation", "Testing", "Predicting":
        assert re.search(rf"{label}: 100%[^\r]* 3/3 ", text)


def test_the_bar_starts_where_a_resumed_run_does(on_terminal):
    fit(ModelCheckpoint("c"), max_steps=6)
    text = on_terminal(lambda: fit(ModelCheckpoint("c"), max_steps=7, resume="last"))
    counts = re.findall(r"Epoch 1:[^\r]* (\d)/4", text)
    assert (counts[0], counts[-1]) == ("2", "3")


def test_the_bar_makes_room_for_print_and_closes_on_an_exception(on_terminal):
    def run():
        model = Model(scores=[])
        model.on_train_epoch_start = lambda: model.print("hello", file=sys.stderr)
        model.on_validation_batch_start = lambda *_: model.print("again", file=sys.stderr)
        with pytest.raises(IndexError):
            fit(model=model, num_sanity_val_steps=0)

    text = on_terminal(run)
    assert "hello\n" in text and " \ragain\n" in text
    assert re.search(r"Epoch 0: 100%[^\r]*\n$", text)


def test_off_a_terminal_the_default_callbacks_are_silent_and_cost_a_batch_nothing(capsys):
    trainer = fit(ProgressBar(), ModelCheckpoint("c"), max_epochs=1)
    assert capsys.readouterr() == ("", "")
    assert trainer._latest.hooks.last["on_train_batch_end"] == []


@pytest.mark.parametrize(("depth", "names"), [(1, ["layer"]), (-1, ["layer", "layer.0"])])
def test_the_summary_counts_parameters(depth, names, capsys):
    model = Model()
    model.layer[0].bias.requires_grad = False
    fit(train.ModelSummary(depth), model=model, max_steps=1)
    _, *rows, total = capsys.readouterr().out.splitlines()
    assert [row.split()[::2] for row in rows] == [[name, "2"] for name in names]
    assert total.startswith("2 parameters, 1 trainable")
