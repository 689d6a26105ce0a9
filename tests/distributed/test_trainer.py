"""The Trainer in a job gives what one process gives on the whole batches."""

import contextlib
import os
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from distributed import jobs
from train.models import Classifier, Total, assert_same_weights, bits, hooks, points, quiet_trainer

import minigrad
import minigrad.distributed as dist
from minigrad import lr, nn, optim
from minigrad.train import ModelCheckpoint, Trainer, TrainModule, seed_everything
from minigrad.utils.data import DataLoader, RandomSampler

MODES = "eager", "static"


class Plain(TrainModule):
    """It has no dropout or batch normalization, which are per rank."""

    def __init__(self, seed=0):
        super().__init__()
        minigrad.manual_seed(seed)
        self.body, self.head = nn.Linear(3, 4).double(), nn.Linear(4, 2).double()
        self.unused = nn.Parameter(minigrad.ones(1))
        self.rates = []

    def loss(self, batch):
        return nn.functional.cross_entropy(self.head(self.body(batch[0]).tanh()), batch[1])

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), on_epoch=True)
        self.log("samples", len(batch[0]), on_step=False, on_epoch=True, reduce_fx="sum")
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert not self.automatic_optimization or outputs["loss"].isfinite()
        self.rates.append(self.trainer.optimizers[0].last_lr)

    def configure_optimizers(self):
        decay = lr.CosineAnnealingDecay(0.05, self.trainer.estimated_stepping_batches)
        return optim.AdamW(self.parameters(), lr=decay)


class Totalling(Plain):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.total = Total(lambda x: sum(self.trainer.strategy.gathered(x)))

    def training_step(self, batch, batch_idx):
        self.total(batch[0])
        self.log("total", self.total, on_step=False, on_epoch=True)
        return self.loss(batch)


class TotallingByHand(Totalling):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()
        return self.loss(batch).detach()


def check_a_metric_object_counts_each_sample_once_even_if_ranks_run_out():
    for kind, count in (Totalling, 1), (Totalling, 13), (TotallingByHand, 13):
        _, trainer = alone_and_together(kind, count, max_epochs=2)
        total = points(count).dataset.tensors[0].sum().item()
        assert trainer.callback_metrics["total"].item() == pytest.approx(total)


def alone_and_together(kind, count, shuffle=True, **settings):
    """Each rank's batch has 6 / size samples. The ranks start from different weights."""
    runs = []
    for devices, size, seed in (1, 1, 0), ("auto", dist.get_world_size(), dist.get_rank()):
        model, trainer = kind(seed), quiet_trainer(devices=devices, **settings)
        minigrad.manual_seed(seed + 5)
        trainer.fit(model, points(count, 6 // size, shuffle=shuffle), points(7, 2))
        runs.append((model, trainer))
    (alone, reference), (model, trainer) = runs
    assert trainer.world_size == dist.get_world_size()
    assert_same_weights(model, alone)
    assert (model.rates, trainer.global_step) == (alone.rates, reference.global_step)
    assert all(each == bits(model) for each in trainer.strategy.gathered(bits(model)))
    minigrad.testing.assert_close(trainer.callback_metrics, reference.callback_metrics)
    return model, trainer


def check_twenty_updates_on_uneven_shards():
    for mode in MODES:
        # With 25 or 55 samples, only one rank has a part in the last batch.
        for count, window in (25, 1), (29, 1), (55, 2):
            settings = {"accumulate_grad_batches": window, "gradient_clip_val": 0.5}
            _, trainer = alone_and_together(Plain, count, mode=mode, max_epochs=4, **settings)
            assert (trainer.global_step, trainer.callback_metrics["samples"]) == (20, count)


class TwoOptimizers(Plain):
    automatic_optimization = False

    def configure_optimizers(self):
        return [optim.Adam(part.parameters(), lr=0.05) for part in (self.body, self.head)]

    def training_step(self, batch, batch_idx):
        for optimizer, every in zip(self.optimizers(), (2, 4), strict=True):
            steps = (batch_idx + 1) % every == 0
            with optimizer.toggle_model(sync_grad=steps):
                if steps:
                    optimizer.step(closure=lambda: self.manual_backward(self.loss(batch)))
                    optimizer.zero_grad()
                else:
                    self.manual_backward(self.loss(batch))


def check_manual_optimization():
    for mode in MODES:
        for count in 48, 47, 43:
            _, trainer = alone_and_together(TwoOptimizers, count, mode=mode, max_epochs=1)
            assert [optimizer.num_updates for optimizer in trainer.optimizers] == [4, 2]


class Weight(TrainModule):
    def __init__(self, is_automatic=True):
        super().__init__()
        self.automatic_optimization = is_automatic
        self.w, self.grads = nn.Parameter(minigrad.zeros(())), []

    def configure_optimizers(self):
        return optim.SGD([self.w], lr=lr.PiecewiseDecay([1], [0.1, 0.01]))

    def training_step(self, batch, batch_idx):
        if self.automatic_optimization:
            return self.w * batch.sum()
        with self.optimizers().toggle_model(sync_grad=batch_idx == 1):
            self.manual_backward(self.w * batch.sum())

    def on_after_backward(self):
        self.grads.append(self.w.grad + 0)


def check_gradients_are_averaged_only_when_they_are_needed():
    rank, mean = dist.get_rank(), (dist.get_world_size() - 1) / 2
    for mode in MODES:
        for window, expected in (2, [rank / 2, mean]), (1, [rank, 2 * mean]):
            model = Weight(is_automatic=window == 2)
            trainer = quiet_trainer(mode=mode, max_epochs=1, accumulate_grad_batches=window)
            trainer.fit(model, [minigrad.tensor([float(rank)])] * 2)
            assert [grad.item() for grad in model.grads] == expected


def check_an_overflow_on_one_rank_skips_the_update_on_all():
    for mode in MODES:
        model, trainer = Weight(), quiet_trainer(mode=mode, max_epochs=1, precision="16-mixed")
        trainer.fit(model, [minigrad.tensor([x]) for x in (1e36 if dist.get_rank() else 1.0, 1.0)])
        assert (trainer.global_step, trainer.scaler.get_scale()) == (1, 2**15)
        assert model.w.item() == pytest.approx(-0.1)


def check_five_samples_of_which_one_is_wrong():
    class Counts(Weight):
        def validation_step(self, batch, batch_idx):
            self.log("accuracy", (batch != 4).double().mean())

    for mode in MODES:
        results = quiet_trainer(mode=mode).validate(
            Counts(), DataLoader(range(5), 2), verbose=False
        )
        assert results == [{"accuracy": 0.8}]


def check_ranks_may_have_their_own_numbers_of_batches_or_none():
    model, trainer = Weight(), quiet_trainer(max_epochs=1)
    trainer.fit(model, iter([minigrad.tensor([1.0])] * 2 * (dist.get_rank() == 1)))
    assert (trainer.global_step, model.w.item()) == (2, pytest.approx(-0.11))


def check_one_rank_stops_all():
    def stop(trainer, *_):
        trainer.should_stop = trainer.global_rank == 1 and trainer.global_step == 3

    trainer = quiet_trainer(callbacks=[hooks(on_train_batch_end=stop)])
    trainer.fit(Plain(), points(40, 2))
    assert trainer.global_step == 3


def check_all_gather():
    class Gathers(Weight):
        def predict_step(self, batch, batch_idx):
            return self.all_gather({"x": batch})["x"]

    for mode in MODES:
        (found,) = quiet_trainer(mode=mode).predict(Gathers(), [minigrad.tensor(dist.get_rank())])
        assert found.tolist() == list(range(dist.get_world_size()))


def check_a_signal_to_one_rank_leaves_one_checkpoint_that_resumes_exactly():
    def send(trainer, module, outputs, batch, index):
        if (trainer.global_rank, trainer.current_epoch, index) == (1, 1, 2):
            signal.raise_signal(signal.SIGTERM)

    def fit(folder, mode, *callbacks, devices="auto"):
        model = Classifier()
        seed_everything(dist.get_rank())
        trainer = Trainer(
            mode=mode, accelerator="cpu", devices=devices, max_epochs=2, callbacks=callbacks,
            accumulate_grad_batches=2, default_root_dir=folder, enable_model_summary=False,
        )  # fmt: skip
        trainer.fit(model, points(60, shuffle=True), points(8), ckpt_path="last")
        return bits(model), trainer.callback_metrics

    job = quiet_trainer().strategy
    root = Path(job.broadcast(tempfile.mkdtemp() if job.rank == 0 else None))
    for mode in MODES:
        with pytest.raises(SystemExit):
            fit(root / mode, mode, hooks(on_train_batch_end=send))
        with pytest.raises(ValueError, match=f"an epoch on {job.size} ranks"):
            fit(root / mode, mode, devices=1)
        job.barrier()
        assert fit(root / mode, mode) == fit(root / f"whole {mode}", mode)
    job.barrier()
    files = sorted(
        str(f.relative_to(root / "whole eager")) for f in root.glob("whole eager/**/*.*")
    )
    job.barrier()
    if job.rank == 0:
        shutil.rmtree(root)
    last = f"checkpoints/epoch=1-step={8 if job.size == 2 else 6}.ckpt"
    assert files == [f"lightning_logs/version_0/{n}" for n in (last, "hparams.yaml", "metrics.csv")]


def agrees_with_one_process(kind, data, **settings):
    """`data` is given the number of ranks. The metrics are those of the last epoch."""
    for mode in MODES:
        runs = []
        for devices, size in (1, 1), ("auto", dist.get_world_size()):
            model, trainer = kind(), quiet_trainer(devices=devices, mode=mode, max_epochs=2)
            vars(trainer).update(settings)
            minigrad.manual_seed(5)
            trainer.fit(model, data(size))
            runs.append([model.state_dict(), trainer.callback_metrics, trainer.global_step])
        minigrad.testing.assert_close(*runs, rtol=1e-9, atol=1e-9)
        assert all(each == bits(model) for each in trainer.strategy.gathered(bits(model)))


class Both(Plain):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch[0]) + self.loss(batch[1]), on_epoch=True)
        self.log("second", len(batch[1][0]), on_step=False, on_epoch=True, reduce_fx="sum")
        return loss


def check_several_training_loaders_give_what_one_process_does():
    for first, second, window in (25, 7, 1), (8, 26, 2), (13, 13, 1), (15, 3, 2):

        def data(size, counts=(first, second)):
            return [points(count, 6 // size, shuffle=True) for count in counts]

        agrees_with_one_process(Both, data, accumulate_grad_batches=window)


def check_several_loaders_of_whole_batches_give_what_accumulation_does():
    size, models = dist.get_world_size(), [Both(), Both()]
    batches = [[[0, 1], [2], [3, 4, 5], [6], [7, 8], [9], [1, 5]], [[3], [1, 2], [4, 0]]]
    data = [DataLoader(points().dataset, batch_sampler=each) for each in batches]
    quiet_trainer(devices=1, max_epochs=2, accumulate_grad_batches=size).fit(models[0], data)
    quiet_trainer(max_epochs=2).fit(models[1], data)
    assert_same_weights(*models)


def check_loaders_of_both_kinds_give_what_accumulation_does():
    whole = DataLoader(points().dataset, batch_sampler=[[0, 1], [2], [3, 4, 5], [6], [7]])
    for count in 3, 13:
        models, data = [Both(), Both()], [points(count, 2), whole]
        alone = quiet_trainer(
            devices=1, max_epochs=2, accumulate_grad_batches=dist.get_world_size()
        )
        alone.fit(models[0], data)
        (trainer := quiet_trainer(max_epochs=2)).fit(models[1], data)
        assert_same_weights(*models)
        assert trainer.callback_metrics["second"] == alone.callback_metrics["second"]


def check_a_size_that_comes_after_backward_is_an_error_if_it_matters():
    for is_plain in True, False:

        class Late(Weight):
            def training_step(self, batch, batch_idx, is_plain=is_plain):
                loss = self.w * batch.mean()
                loss.backward() if is_plain else self.manual_backward(loss)
                self.optimizers().step()
                self.log("loss", loss, batch_size=self.count(batch))

        def make(count, kind=Late):
            (model := kind(False).double()).count = count
            return model

        def data(size):
            return DataLoader(minigrad.arange(17.0).double(), 6 // size)

        agrees_with_one_process(lambda: make(lambda x: 3 * len(x)), data)
        for mode in MODES:
            model = make(lambda x: x.max().long())
            with pytest.raises(RuntimeError, match="Log the loss before the backward pass"):
                quiet_trainer(mode=mode, max_epochs=3).fit(model, data(dist.get_world_size()))


def check_a_long_order_is_sent_in_parts():
    with mock.patch("minigrad.train._sharding._SAMPLES_AT_ONCE", 12):
        for count in 31, 36:
            alone_and_together(Plain, count, max_epochs=2)
        endless = RandomSampler(range(4), replacement=True, num_samples=10**10)
        trainer = quiet_trainer(max_steps=9)
        trainer.fit(Weight(), DataLoader(minigrad.ones(4), 2, sampler=endless))
    assert trainer.global_step == 9


def check_ranks_count_by_the_size_that_the_step_states():
    def time_first(items):
        return minigrad.stack(items).expand(int(items[0]) + 1, -1)

    def data(size):
        return DataLoader(minigrad.arange(17.0).double(), 6 // size, collate_fn=time_first)

    for is_automatic, window in (True, 1), (True, 2), (False, 1):
        for count in None, lambda x: x.shape[1], lambda x: (x[0] % 5 > 0).sum():

            class States(Weight):
                def training_step(self, batch, batch_idx, count=count):
                    is_masked = count and isinstance(count(batch), minigrad.Tensor)
                    mask = (batch[0] % 5 > 0) | (not is_masked)
                    loss = (self.w * batch[0] * mask).sum() / mask.sum().clamp(min=1)
                    if count:
                        self.log("loss", loss, batch_size=count(batch))
                    if self.automatic_optimization:
                        return loss
                    self.manual_backward(loss)
                    self.optimizers().step()

            if count or not is_automatic:
                make = lambda kind=States, given=is_automatic: kind(given).double()  # noqa: E731
                agrees_with_one_process(make, data, accumulate_grad_batches=window)


def by_backward(model, loss, optimizer, index):
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    model.optimizers(use_pl_optimizer=False).step()
    optimizer.zero_grad()


def by_grad(model, loss, optimizer, index):
    (model.head.weight.grad,) = minigrad.autograd.grad(loss, model.head.weight)
    optimizer.step()


def by_both_in_turn(model, loss, optimizer, index):
    if index % 2 == 0:
        with optimizer.toggle_model(sync_grad=False):
            return model.manual_backward(loss)
    minigrad.autograd.backward([loss])
    optimizer.step()
    optimizer.zero_grad()


def check_any_way_to_go_backward_gives_what_one_process_does():
    for update in by_backward, by_grad, by_both_in_turn, lambda m, loss, o, i: o.minimize(loss):

        class Manual(Plain):
            automatic_optimization = False

            def configure_optimizers(self):
                self.requires_grad_(False)
                return optim.SGD(self.parameters(), lr=0.5)

            def on_train_start(self):
                self.requires_grad_(True)

            def training_step(self, batch, batch_idx, update=update):
                update(self, self.loss(batch), self.optimizers(), batch_idx)

        for count in 19, 23:
            agrees_with_one_process(Manual, lambda size, n=count: points(n, 6 // size))


def check_ranks_that_drift_apart_are_an_error():
    class ByHand(Weight):
        def training_step(self, batch, batch_idx):
            self.w.data -= batch.sum()

    with pytest.raises(RuntimeError, match="drifted apart in 'w'"):
        quiet_trainer(max_epochs=1).fit(ByHand(False), DataLoader(minigrad.arange(6.0)))


def check_loaders_of_different_data_are_not_split():
    with pytest.raises(ValueError, match="use_distributed_sampler=False"):
        quiet_trainer(max_epochs=1).fit(Plain(), points(8 + dist.get_rank(), 2))


def check_a_fraction_limits_each_ranks_own_batches():
    model, trainer = Weight(), quiet_trainer(max_epochs=1, limit_train_batches=0.5)
    trainer.fit(model, [minigrad.tensor([1.0])] * 4 if dist.get_rank() else [minigrad.ones(2)] * 2)
    assert model.grads[1].item() == 1


def check_all_ranks_monitor_the_same_values():
    class Steps(Weight):
        def validation_step(self, batch, batch_idx):
            self.log("value", batch.float().mean() / 3, on_step=True, on_epoch=False)

    for count in 1, 6:
        trainer = quiet_trainer()
        trainer.validate(Steps(), DataLoader(range(1, count + 1), 3), verbose=False)
        expected = minigrad.tensor((count + 1) / 6)
        minigrad.testing.assert_close(trainer.callback_metrics["value"], expected)


def check_optimizers_and_hooks_copy_the_shared_weights():
    class Copies(Plain):
        def configure_optimizers(self):
            self.first = bits(self)
            return super().configure_optimizers()

    quiet_trainer(max_epochs=1).fit(model := Copies(dist.get_rank()), points())
    assert model.first == bits(Plain(0))


def check_a_rank_without_samples_transforms_no_empty_batch():
    class Scales(Plain):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] / batch[0].max(), batch[1]

    quiet_trainer(max_epochs=1).fit(Scales(), points(1))


@contextlib.contextmanager
def shared_folder():
    job = quiet_trainer().strategy
    with tempfile.TemporaryDirectory() as own:
        yield Path(job.broadcast(own))
        job.barrier()


def check_weights_that_a_checkpoint_lacks_are_shared():
    class Partial(Plain):
        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["body.weight"]

    with shared_folder() as folder:
        for epochs in 1, 2:
            model = Partial(dist.get_rank())
            model.strict_loading = False
            trainer = quiet_trainer(max_epochs=epochs, callbacks=[ModelCheckpoint(folder)])
            trainer.fit(model, points(6), ckpt_path="last")
    assert all(each == bits(model) for each in trainer.strategy.gathered(bits(model)))


def check_each_rank_resumes_its_own_attributes_and_one_that_diverges_spoils_no_file():
    class Counts(Plain):
        def on_train_epoch_start(self):
            self.total = getattr(self, "total", 0) + self.global_rank + 1
            if (self.current_epoch, self.global_rank) == (3, 1):
                self.unused.data.fill_(float("nan"))

    with shared_folder() as folder:
        for steps in 3, 8:
            model, saver = Counts(), ModelCheckpoint(folder, "{step}", save_last=True)
            trainer = quiet_trainer(max_steps=steps, callbacks=[saver])
            trainer.fit(model, points(2 * trainer.world_size, 1), ckpt_path="last")
        assert sorted(os.listdir(folder)) == ["diverged.ckpt", "last.ckpt", "step=6.ckpt"]
    assert model.total == 4 * (dist.get_rank() + 1)


def check_another_number_of_ranks_resumes_with_the_sums_of_all():
    class Sums(Weight):
        def training_step(self, batch, batch_idx):
            self.log("total", batch.sum(), on_step=False, on_epoch=True, reduce_fx="sum")
            with self.optimizers().toggle_model(sync_grad=False):
                self.manual_backward(self.w * batch.float().mean())

    data = DataLoader(range(6), 6)
    with shared_folder() as root:
        own = root / str(dist.get_rank())
        for folder, first, second in (root / "job", "auto", 1), (own, 1, "auto"):
            save = hooks(on_train_batch_end=lambda t, *_, f=folder: t.save_checkpoint(f / "a"))
            quiet_trainer(devices=first, max_epochs=1, callbacks=[save]).fit(Sums(False), data)
            model, trainer = Sums(False), quiet_trainer(devices=second, max_epochs=1)
            trainer.fit(model, data, ckpt_path=folder / "a")
            assert trainer.callback_metrics["total"] == 15
            assert model.w.grad.item() == pytest.approx(2.5)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", jobs.checks_in(globals()))
def test_in_a_job(name, ranks):
    assert jobs.results(__file__, ranks, name) == [None] * ranks


STARTS_ITSELF = """
import os, signal
from distributed.test_trainer import *

def end(trainer, *_):
    if (trainer.global_rank, trainer.global_step) == (1, 3):
        {}

callbacks = [hooks(on_train_batch_start=end), ModelCheckpoint("saved", every_n_train_steps=1)]
quiet_trainer(devices=2, callbacks=callbacks).fit(Plain(), points(40, 2))
"""


@pytest.mark.parametrize(
    ("ending", "message"),
    [("1 / 0", "ZeroDivisionError"), ("os.kill(os.getpid(), signal.SIGKILL)", "")],
)
def test_devices_starts_a_job_which_ends_when_a_rank_does(tmp_path, ending, message):
    (tmp_path / "script.py").write_text(STARTS_ITSELF.format(ending))
    done = jobs.run(None, "script.py", cwd=tmp_path)
    assert done.returncode != 0
    assert message in done.stderr
    trainer = quiet_trainer(max_epochs=0, callbacks=[ModelCheckpoint(tmp_path / "saved")])
    assert os.listdir(tmp_path / "saved") == ["epoch=0-step=3.ckpt"]
    assert trainer.validate(Plain(), points(), "last", verbose=False)[0]["val_loss"] > 0


if __name__ == "__main__":
    jobs.serve(globals())
