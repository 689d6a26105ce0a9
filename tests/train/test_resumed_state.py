"""A resumed run has what hooks and data have kept in attributes."""

import collections
import dataclasses
import enum
import functools
import random
import tracemalloc
import types

import numpy as np
import pytest
from train.models import both_modes, hooks
from train.ordered import SETTINGS, SHARED_RNG, Ordered, fit, numbers, resumes_exactly

import minigrad
from minigrad import nn, optim
from minigrad.train import Callback, ModelCheckpoint, seed_everything
from minigrad.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    WeightedRandomSampler,
    random_split,
)

# ---- Hooks ----


class Anneals(Ordered):
    def on_train_epoch_start(self):
        self.hparams.beta = 1.0 + self.current_epoch

    def factor(self):
        return self.hparams.beta


class Compounds(Ordered):
    """Doing any of this twice would show."""

    def __init__(self):
        super().__init__()
        self.is_odd, self.counts = False, collections.Counter()
        self.register_buffer("saved", minigrad.ones(()))
        self.register_buffer("unsaved", minigrad.ones(()), persistent=False)

    def on_train_epoch_start(self):
        self.beta *= random.uniform(0.5, 1)
        self.is_odd = not self.is_odd
        self.counts["epochs"] += 1
        self.saved += 0.1
        self.unsaved = self.unsaved * 0.9
        self.w.data.mul_(0.5)
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

    def factor(self):
        return self.beta * self.saved * self.unsaved + self.is_odd + self.counts["epochs"] / 4


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


@dataclasses.dataclass
class Scale:
    by: float


class MakesObjects(Ordered):
    def __init__(self):
        super().__init__()
        self.function, self.phase, self.scale, self.stage = abs, Phase.EARLY, Scale(1), 0

    def on_train_epoch_start(self):
        self.stage += 1
        self.scale = Scale(self.stage + random.random())
        if self.current_epoch == 1:
            self.function, self.phase = functools.partial(pow, exp=self.stage), Phase.LATE

    def on_train_batch_end(self, *_):
        self.scale.by *= 0.99 if self.global_step % 4 == 0 else 1

    def factor(self):
        return self.function(0.8) * self.phase.value * self.scale.by / 4


class Annealer:
    value = 1.0

    def step(self):
        self.value *= 0.8


class StepsItsOwnSchedules(Ordered):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.annealer, self.scheduler = Annealer(), optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        return optimizer

    def on_train_epoch_start(self):
        self.annealer.step()
        if self.current_epoch:
            self.scheduler.step()

    def factor(self):
        return self.annealer.value


class SetsAGlobal(Ordered):
    def on_train_epoch_start(self):
        SETTINGS["beta"] = self.current_epoch + 1

    def factor(self):
        return SETTINGS["beta"]


class SetsLayersAndTheTrainer(Ordered):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Dropout(0.0))

    def on_train_epoch_start(self):
        self.net[0].p += 0.1
        if self.current_epoch == 1:
            self.trainer.gradient_clip_val = 0.3

    def factor(self):
        return self.net(minigrad.ones(8)).mean()


class UsesOtherHooks(Ordered):
    def on_train_start(self):
        self.seen = []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append(batch.sum())

    def on_train_epoch_end(self):
        self.beta *= float(sum(self.seen)) / 32
        self.seen = []


@both_modes
@pytest.mark.parametrize(
    "kind",
    [Anneals, Compounds, MakesObjects, StepsItsOwnSchedules, SetsAGlobal, SetsLayersAndTheTrainer],
)
def test_what_the_start_of_an_epoch_has_set(tmp_path, kind, mode):
    resumes_exactly(tmp_path, kind, mode=mode)


class Distils(Ordered):
    def on_train_epoch_start(self):
        teacher = self.w.item()
        self.factor = lambda: 1 + abs(teacher) / 10


class ReadsAMetric(Ordered):
    def on_train_epoch_start(self):
        latest = float(self.trainer.callback_metrics.get("w", 0))
        self.factor = lambda: 1 + abs(latest) / 10

    def on_train_batch_end(self, *args):
        self.log("w", self.w.detach())


class Appends(Ordered):
    def __init__(self):
        super().__init__()
        self.stages = []

    def on_train_epoch_start(self):
        self.stages.append(types.SimpleNamespace(steps=0))

    def factor(self):
        self.stages[-1].steps += 1
        return 1 / (len(self.stages) + sum(stage.steps for stage in self.stages))


@pytest.mark.parametrize("kind", [Distils, ReadsAMetric, Appends])
def test_a_repeated_start_of_an_epoch_finds_what_it_found_before(tmp_path, kind):
    resumes_exactly(tmp_path, kind)


class Watches(Ordered):
    def on_train_epoch_start(self):
        self.handle = self.w.register_hook(lambda grad: grad / 2)

    def on_train_epoch_end(self):
        self.handle.remove()


class WatchesAndMakes(Ordered):
    def on_train_epoch_start(self):
        self.handles, self.factor = [self.w.register_hook(lambda grad: grad / 2)], lambda: 0.5

    def on_train_epoch_end(self):
        self.handles.pop().remove()


def saving_epochs(folder):
    return lambda: [ModelCheckpoint(folder, "{epoch}", save_top_k=-1)]


@pytest.mark.parametrize("kind", [Watches, WatchesAndMakes])
def test_a_hook_that_an_epoch_has_removed_stays_removed(tmp_path, kind):
    whole = fit(kind, callbacks=saving_epochs(tmp_path), max_epochs=3)[0]
    resumed = fit(kind, start=tmp_path / "epoch=1.ckpt", max_epochs=3)[0]
    assert resumed.w.item() == whole.w.item()


@pytest.mark.parametrize("closes", [True, False])
def test_resuming_leaves_the_file_of_a_finished_epoch_alone(tmp_path, closes):
    files = []

    class Writes(Ordered):
        def on_train_epoch_start(self):
            self.file = (tmp_path / f"{self.current_epoch}.txt").open("w")
            files.append(self.file)

        def on_train_epoch_end(self):
            print("done", file=self.file, flush=True)
            if closes:
                self.file.close()

    fit(Writes, callbacks=saving_epochs(tmp_path), max_epochs=2)
    fit(Writes, start=tmp_path / "epoch=1.ckpt", max_epochs=3)
    for file in files:
        file.close()
    assert [(tmp_path / f"{epoch}.txt").read_text() for epoch in range(3)] == ["done\n"] * 3


def test_the_contents_of_a_queue_that_the_start_of_an_epoch_has_made(tmp_path):
    class Remembers(Ordered):
        def on_train_epoch_start(self):
            self.recent, self.counts = collections.deque(maxlen=3), collections.Counter()

        def factor(self):
            self.recent.append(self.w.item())
            self.counts[self.global_step % 2] += 1
            return 1 / (1 + sum(self.recent) + self.counts[0])

    resumes_exactly(tmp_path, Remembers)


def test_an_epoch_has_the_length_that_its_start_gives_the_data():
    samples, seen = [], []

    class Curriculum(Ordered):
        def on_train_epoch_start(self):
            samples[:] = [1.0] * [3, 5, 2][self.current_epoch]

        def on_train_batch_end(self, outputs, batch, batch_idx):
            seen.append(self.current_epoch)

    samples += [1.0] * 3
    fit(Curriculum, lambda: DataLoader(samples), max_epochs=3)
    assert seen == [0] * 3 + [1] * 5 + [2] * 2


def test_data_in_many_parts_is_not_copied():
    loader = numbers()
    loader.shards = [Scale(np.ones(100_000)) for _ in range(100)]
    loader.by_class = [[Scale(1.0) for _ in range(100)] for _ in range(100)]
    tracemalloc.start()
    try:
        fit(Anneals, lambda: loader, max_epochs=2)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_what_other_hooks_have_set(tmp_path):
    resumes_exactly(tmp_path, UsesOtherHooks)


def test_an_epoch_that_was_cut_short_ends_only_once(tmp_path):
    class Steps(Ordered):
        automatic_optimization = False

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [optim.lr_scheduler.StepLR(optimizer, 2, 0.5)]

        def training_step(self, batch, batch_idx):
            self.optimizers().minimize(super().training_step(batch, batch_idx))

        def on_train_epoch_end(self):
            self.lr_schedulers().step()

    resumes_exactly(tmp_path, Steps)


def test_a_list_of_bare_objects(tmp_path):
    class Collects(Compounds):
        def on_train_epoch_start(self):
            super().on_train_epoch_start()
            self.outputs = []

        def on_train_batch_end(self, *_):
            self.outputs.append(object())
            self.beta *= 1 - len(self.outputs) / 99

    resumes_exactly(tmp_path, Collects)


def test_what_a_callback_keeps(tmp_path):
    class Decays(Callback):
        beta = 1.0

        def on_train_epoch_start(self, trainer, module):
            self.beta *= 0.8

        def on_after_backward(self, trainer, module):
            module.w.grad *= self.beta

    resumes_exactly(tmp_path, Ordered, callbacks=lambda: [Decays()])


def test_a_setting_that_the_run_has_left_alone_is_the_users(tmp_path):
    def make(gamma):
        (model := Anneals()).hparams.gamma = model.delta = gamma
        return model

    fit(lambda: make(1), max_steps=11)[1].save_checkpoint(tmp_path / "a")
    model, _ = fit(lambda: make(2), max_steps=12, start=tmp_path / "a")
    assert (model.hparams, model.delta) == ({"beta": 2, "gamma": 2}, 2)


def test_a_second_fit_keeps_the_changes_of_the_first(tmp_path):
    model, trainer = fit(Compounds, max_epochs=1)
    trainer.max_epochs = 2
    trainer.fit(model, numbers())
    trainer.save_checkpoint(tmp_path / "a")
    assert fit(Compounds, max_epochs=2, start=tmp_path / "a")[0].counts == {"epochs": 2}


def test_a_validation_that_is_interrupted_collects_nothing_twice(tmp_path):
    class Collects(Ordered):
        def __init__(self, fails_at=None):
            super().__init__()
            self.outputs, self.fails_at = [], fails_at

        def val_dataloader(self):
            return numbers()

        def validation_step(self, batch, batch_idx):
            self.outputs.append(batch_idx)
            if batch_idx == self.fails_at:
                raise KeyboardInterrupt

    settings = {"default_root_dir": tmp_path, "max_epochs": 1, "num_sanity_val_steps": 0}
    with pytest.raises(KeyboardInterrupt):
        fit(lambda: Collects(3), **settings)
    assert fit(Collects, start="last", **settings)[0].outputs == list(range(8))


def test_a_checkpoint_that_still_does_not_fit_after_the_hook_changes_no_weight(tmp_path):
    class Wider(MakesObjects):
        def __init__(self):
            super().__init__()
            self.extra = nn.Linear(1, 1)

    fit(MakesObjects, max_steps=11)[1].save_checkpoint(tmp_path / "a")
    model = Wider()
    with pytest.raises(RuntimeError, match=r"extra\.weight"):
        fit(lambda: model, max_steps=20, start=tmp_path / "a")
    assert (model.w.item(), model.global_step) == (0, 0)


# ---- Data ----


class Buckets:
    def __init__(self, shuffle):
        self.batches, self.shuffle = [[2 * i, 2 * i + 1] for i in range(8)], shuffle
        self.order, self.array, self.passes = list(range(8)), np.arange(8), 0

    def __len__(self):
        return 8

    def __iter__(self):
        self.shuffle(self)
        for i in self.order:
            yield self.batches[self.array[i]][:1]


def counting(sampler):
    sampler.passes += 1
    sampler.order = sampler.order[sampler.passes :] + sampler.order[: sampler.passes]


@pytest.mark.parametrize(
    "shuffle",
    [
        lambda s: random.shuffle(s.order),
        lambda s: np.random.shuffle(s.array),
        lambda s: [random.shuffle(each) for each in (*s.batches, s.batches)],
        counting,
    ],
)
def test_a_sampler_that_shuffles_in_place(tmp_path, shuffle):
    def data():
        return DataLoader(minigrad.arange(16.0), batch_sampler=Buckets(shuffle))

    resumes_exactly(tmp_path, Ordered, data=data)


def test_a_loader_that_has_served_the_first_run_serves_the_resumed_one(tmp_path):
    def make():
        sampler = Buckets(lambda s: random.shuffle(s.order))
        return DataLoader(minigrad.arange(16.0), batch_sampler=sampler)

    whole, loader = fit(Ordered, make, max_steps=20)[0], make()
    fit(Ordered, lambda: loader, max_steps=3)[1].save_checkpoint(tmp_path / "a")
    assert fit(Ordered, lambda: loader, max_steps=20, start=tmp_path / "a")[0].w == whole.w


@pytest.mark.parametrize("count", [8, 20_000])
def test_a_stream_that_shuffles_its_objects_in_place(tmp_path, count):
    class Files(IterableDataset):
        def __init__(self):
            self.files = [Scale(n % 8) for n in range(count)]

        def __iter__(self):
            random.shuffle(self.files)
            return (minigrad.tensor(float(each.by)) for each in self.files[:8])

    resumes_exactly(tmp_path, Ordered, [(11, 13)], data=lambda: DataLoader(Files()))


@pytest.mark.parametrize("every", [0, 1, 2])
def test_data_that_is_split_by_unseeded_draws(tmp_path, every):
    class Splits(Ordered):
        def __init__(self):
            super().__init__()
            if trainers:  # as in a new process
                seed_everything(len(trainers))

        def setup(self, stage):
            self.part = random_split(minigrad.arange(32.0), [16, 16])[0]

        def train_dataloader(self):
            return DataLoader(Subset(self.part, random.sample(range(16), 8)))

    def run(steps, start=None):
        settings = {"max_steps": steps, "reload_dataloaders_every_n_epochs": every}
        model, trainer = fit(Splits, lambda: None, start=start, **settings)
        return model.w.item(), trainer

    for steps in 3, 16, 21:
        trainers = []
        whole, _ = run(30)
        trainers.append(run(steps)[1])
        trainers[0].save_checkpoint(tmp_path / "a")
        assert run(30, tmp_path / "a")[0] == whole


def test_weights_that_a_hook_gives_the_sampler(tmp_path):
    def reweigh(trainer, module):
        trainer.train_dataloader.sampler.weights[trainer.current_epoch] *= 9

    def data():
        return DataLoader(minigrad.arange(8.0), sampler=WeightedRandomSampler([1.0] * 8, 8))

    callback = hooks(on_train_epoch_end=reweigh)
    resumes_exactly(tmp_path, Ordered, data=data, callbacks=lambda: [callback])


class Noise:
    def __init__(self):
        self.rng = random.Random(0)

    def __call__(self):
        return self.rng.random()


class Compose:
    def __init__(self, *parts):
        self.parts = {"all": list(parts)}

    def __call__(self):
        return sum(part() for part in self.parts["all"])


def closure():
    generator = minigrad.Generator().manual_seed(0)
    return lambda: minigrad.rand((), generator=generator).item()


class Draws(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return minigrad.tensor(self.transform())


@pytest.mark.parametrize(
    "make",
    [
        Noise,
        lambda: Compose(Compose(Noise()), Noise().__call__),
        closure,
        lambda: functools.partial(np.random.RandomState.rand, np.random.RandomState(0)),
        lambda: np.random.default_rng(0).normal,
        lambda: lambda: SHARED_RNG.normal(),
    ],
)
def test_a_transforms_own_generator(tmp_path, make):
    resumes_exactly(tmp_path, Ordered, data=lambda: DataLoader(Draws(make())))


def test_a_generator_of_the_collate_function(tmp_path):
    def data():
        noise = Noise()
        return DataLoader(range(8), collate_fn=lambda items: minigrad.tensor(items) + noise())

    resumes_exactly(tmp_path, Ordered, data=data)


def test_a_cache_is_left_out_with_the_flag_that_says_it_is_filled(tmp_path):
    class Lazy(Dataset):
        is_loaded = False

        def __len__(self):
            return 8

        def __getitem__(self, index):
            if not self.is_loaded:
                self.is_loaded, self.rows = True, minigrad.arange(1e6)
            return self.rows[index]

    resumes_exactly(tmp_path, Ordered, data=lambda: DataLoader(Lazy()))
    assert (tmp_path / "a").stat().st_size < 100_000


def test_checkpoints_do_not_grow_within_a_stream_that_draws(tmp_path):
    class Endless(IterableDataset):
        def __iter__(self):
            while True:
                yield minigrad.rand(())

    saver = ModelCheckpoint(tmp_path / "c", "{step}", every_n_train_steps=200, save_top_k=-1)
    kind, data = SetsLayersAndTheTrainer, lambda: DataLoader(Endless())
    fit(kind, data, lambda: [saver], max_steps=600)
    sizes = [path.stat().st_size for path in (tmp_path / "c").iterdir()]
    assert len(sizes) == 3 and max(sizes) - min(sizes) < 100
    resumes_exactly(tmp_path, kind, data=data)


def test_negating_float64_values_changes_their_checksum():
    x = np.arange(1.0, 4097)
    assert minigrad._C._checksum(x) != minigrad._C._checksum(-x)
