"""A resumed run has the first one's objects, each once, or says which it cannot have."""

import collections
import concurrent.futures
import copy
import dataclasses
import functools
import itertools
import json
import multiprocessing
import random
import re
import sys
import threading
import types
import uuid
from logging import getLogger

import numpy as np
import pytest
from train.models import both_modes
from train.ordered import Ordered, fit, numbers, resumes_exactly
from train.test_resumed_state import Scale

import minigrad
from minigrad import nn, optim
from minigrad.train import Callback
from minigrad.utils.data import DataLoader, Dataset, IterableDataset


def with_hooks(**methods):
    return type("Hooked", (Ordered,), methods)


class KeyedByParameters(Ordered):
    def __init__(self):
        super().__init__()
        self.sums, self.seen = {}, set()

    def on_train_batch_end(self, *_):
        self.sums[self.w] = self.sums.get(self.w, 0) + self.w.detach().abs()
        self.beta = 1 / (1 + float(self.sums[self.w]) / 9) + (self.w in self.seen)
        self.seen.add(self.w)


class SharesAList(Ordered):
    def on_train_batch_end(self, *_):
        if self.global_step % 5 == 1:
            self.written = self.read = []
            self.written.append(self.read)
        self.written.append(None)
        self.beta = 1 / len(self.read)


@dataclasses.dataclass(frozen=True, slots=True)
class Key:
    step: int


class MakesObjectsInOtherHooks(Ordered):
    def on_train_batch_end(self, *_):
        if self.global_step % 7 == 2:
            total, self.count = self.w.item(), 0

            def grown():
                nonlocal total
                total += 0.25
                return total

            self.grown, self.table = grown, {Key(1): Scale(np.float32(0.5))}
            self.rng, self.act = np.random.default_rng(self.global_step), minigrad.tanh
            self.part = functools.partial(self.mixed, by=nn.Linear(1, 1))
        if hasattr(self, "count"):
            self.count += 1
            self.beta = (self.table[Key(1)].by + self.rng.random() + self.part()) / self.count

    def mixed(self, by):
        return self.act(by(minigrad.ones(1)) * self.grown()).abs().item()


class HasALargeState(Ordered):
    def on_train_batch_end(self, *_):
        self.bank = getattr(self, "bank", minigrad.zeros(600_000)) + self.w.item()
        self.beta = 1 / (1 + self.bank[-1].abs().item() / 9)


class SharesMemory(Ordered):
    def on_train_batch_end(self, *_):
        if self.global_step == 2:
            self.live, self.table = self.state_dict(), minigrad.ones(3, 3)
            self.column, self.row = self.table[:, 1], self.table[2]
        if self.global_step > 2:
            self.column += self.live["w"].abs()
            self.beta = 1 / self.row[1].sqrt().item()


class KeepsWhatItsStepsHaveMade(Ordered):
    def __init__(self):
        super().__init__()
        self.layer, self.memory = nn.utils.spectral_norm(nn.Linear(2, 2)), nn.GRU(2, 2)
        self.normed = nn.utils.weight_norm(nn.Linear(2, 2))
        self.hidden = None

    def factor(self):
        x = self.normed(self.layer(minigrad.ones(1, 2)))
        output, hidden = self.memory(x, self.hidden)
        self.hidden, self.best = hidden.detach(), output.max(1)
        self.posterior = minigrad.distributions.Normal(output, 1.0)
        self.loader = DataLoader([1, 2])
        return self.posterior.rsample().sigmoid().sum()


class RemembersItsStart(Ordered):
    def on_train_start(self):
        self.anchor = self.w.detach() + 1

    def factor(self):
        return 1 / (1 + self.anchor.abs())


class HasAnOptimizerOfItsOwn(Ordered):
    def __init__(self):
        super().__init__()
        self.probe = minigrad.ones((), requires_grad=True)
        self.inner = optim.Adam([self.probe], lr=0.1)

    def on_train_batch_end(self, *_):
        self.inner.minimize((self.probe - self.w.item()).square())
        self.beta = self.probe.abs().item()


@pytest.mark.parametrize(
    "kind",
    [
        KeyedByParameters,
        SharesAList,
        MakesObjectsInOtherHooks,
        HasALargeState,
        SharesMemory,
        KeepsWhatItsStepsHaveMade,
        RemembersItsStart,
        HasAnOptimizerOfItsOwn,
    ],
)
def test_the_objects_of_a_run(tmp_path, kind):
    resumes_exactly(tmp_path, kind)


@both_modes
@pytest.mark.parametrize("hook", ["setup", "on_fit_start", "on_train_batch_start"])
def test_an_average_of_the_model_that_a_callback_keeps(tmp_path, hook, mode):
    class Averages(Callback):
        average = None

        def start(self, trainer, module, *_):
            self.average = self.average or copy.deepcopy(module).requires_grad_(False)

        def on_train_batch_end(self, trainer, module, *_):
            self.average.w.lerp_(module.w.detach(), 0.25)
            module.w.data.lerp_(self.average.w, 0.5)

    setattr(Averages, hook, Averages.start)
    resumes_exactly(tmp_path, Ordered, callbacks=lambda: [Averages()], mode=mode)


def shuffled():
    return DataLoader(minigrad.arange(5.0), shuffle=True)


def again_and_again(items):
    while True:
        yield from items


def draws(self, *_):
    if (item := next(self.items, None)) is None:
        item = next(items := self.make())
        self.items = items
    self.beta = (float(item) + minigrad.rand(()).item()) / 9


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_start", "setup"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: iter([3, 1, 4]),
        lambda: iter(shuffled()),
        lambda: (n % 7 for n in range(99)),
        lambda: itertools.cycle([3, 1, 4]),
        lambda: itertools.count(2),
        lambda: again_and_again(numbers()),
    ],
)
def test_an_iterator_goes_on(tmp_path, hook, make):
    def start(self, *_):
        self.items = make()

    methods = {hook: start, "on_train_batch_start": draws, "make": staticmethod(make)}
    resumes_exactly(tmp_path, with_hooks(**methods))


def test_a_tee_goes_on_where_python_tells_its_place(tmp_path):
    def start(self):
        self.items, self.behind = itertools.tee(range(99))

    kind = with_hooks(on_train_start=start, on_train_batch_start=draws)
    if sys.version_info < (3, 14):
        return resumes_exactly(tmp_path, kind)
    with pytest.raises(ValueError, match=r"module\.items"):
        resumes_exactly(tmp_path, kind)


@pytest.mark.parametrize("mode", ["w", "a"])
@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_start"])
def test_a_file_that_a_hook_opens_keeps_its_lines(tmp_path, hook, mode):
    def start(self):
        self.file = open(tmp_path / "log", mode)  # noqa: SIM115

    def first_line(self):
        with (tmp_path / "other").open(mode) as file:
            print("start", file=file)

    def write(self, *_):
        print(self.global_step, file=self.file, flush=True)
        with (tmp_path / "other").open("a") as file:
            print(self.global_step, file=file)

    def both(self):
        start(self), first_line(self)

    methods = {"on_train_epoch_start": first_line, "on_train_batch_end": write}
    kind = with_hooks(**methods | {hook: start if hook == "on_train_start" else both})
    model, trainer = fit(kind, max_steps=2)
    trainer.save_checkpoint(tmp_path / "a")
    model.file.close()
    fit(kind, max_steps=4, start=tmp_path / "a")[0].file.close()
    assert (tmp_path / "log").read_text() == "1\n2\n3\n4\n"
    assert (tmp_path / "other").read_text() == "start\n1\n2\n3\n4\n"


@pytest.mark.parametrize(
    "make",
    [lambda: optim.SGD(nn.Linear(1, 1).parameters()), lambda: again_and_again(shuffled())],
)
def test_what_no_checkpoint_holds_is_an_error_unless_the_user_sees_to_it(tmp_path, make):
    class Keeps(Ordered):
        count = 0

        def on_train_batch_end(self, *_):
            self.count, self.kept = self.count + 1, make()

    class MakesItAgain(Keeps):
        def on_load_checkpoint(self, checkpoint):
            self.kept = make()

    class DoesWithout(Keeps):
        strict_loading = False

    fit(Keeps, max_steps=3)[1].save_checkpoint(tmp_path / "a")
    model = Keeps()
    with pytest.raises(ValueError, match=r"has put in module\.kept\. Make it again"):
        fit(lambda: model, max_steps=5, start=tmp_path / "a")
    assert (model.w.item(), model.count) == (0, 0)
    for kind in MakesItAgain, DoesWithout:
        assert fit(kind, max_steps=5, start=tmp_path / "a")[0].count == 5


@pytest.mark.parametrize("name", [["os", "system"], ["builtins", "eval"], ["minigrad", "save"]])
def test_a_checkpoint_cannot_name_a_function_that_acts(tmp_path, name):
    kind = with_hooks(on_train_batch_end=lambda self, *_: setattr(self, "function", abs))
    fit(kind, max_steps=1)[1].save_checkpoint(tmp_path / "a")
    checkpoint = minigrad.load(tmp_path / "a")
    records = json.loads(checkpoint["changes"]["records"])
    (record,) = (each for each in records if each.get("recipe") == ["name", "builtins", "abs"])
    record["recipe"][1:] = name
    checkpoint["changes"]["records"] = json.dumps(records).encode()
    minigrad.save(checkpoint, tmp_path / "a")
    with pytest.raises(ValueError, match=r"module\.function"):
        fit(kind, max_steps=2, start=tmp_path / "a")


def test_loaders_that_are_asked_for_again_see_the_attributes_of_that_time(tmp_path):
    class Shifts(Ordered):
        shift = 0

        def train_dataloader(self):
            return DataLoader(minigrad.arange(8.0) + self.shift)

        def on_train_batch_end(self, *_):
            self.shift += 0.125

    resumes_exactly(tmp_path, Shifts, data=lambda: None, reload_dataloaders_every_n_epochs=1)


@pytest.mark.parametrize("count", [8, 2000])
def test_labels_that_a_hook_gives_a_data_set(tmp_path, count):
    class Labelled(Dataset):
        def __init__(self):
            self.labels, self.samples = None, [Scale(1.0) for _ in range(count)]

        def __len__(self):
            return 8

        def __getitem__(self, index):
            label = minigrad.zeros(()) if self.labels is None else self.labels[index]
            return label + self.samples[index].by

    def relabel(self):
        dataset = self.trainer.train_dataloader.dataset
        dataset.labels = minigrad.rand(400_000)
        for sample in dataset.samples:
            sample.by += 1

    resumes_exactly(
        tmp_path, with_hooks(on_train_epoch_end=relabel), data=lambda: DataLoader(Labelled())
    )


def test_a_setting_from_the_start_of_a_run_follows_the_new_limit(tmp_path):
    kind = with_hooks(on_train_start=lambda self: setattr(self, "total", self.trainer.max_steps))
    fit(kind, max_steps=3)[1].save_checkpoint(tmp_path / "a")
    assert fit(kind, max_steps=5, start=tmp_path / "a")[0].total == 5


def test_the_same_module_resumes_in_the_same_process(tmp_path):
    class Locks(SharesAList):
        def on_train_batch_start(self, *_):
            self.lock = getattr(self, "lock", None) or threading.Lock()

    model, trainer = fit(Locks, max_steps=3)
    trainer.save_checkpoint(tmp_path / "a")
    fit(lambda: model, max_steps=9, start=tmp_path / "a")
    assert model.w.item() == fit(Locks, max_steps=9)[0].w.item()


def test_another_process_finds_the_classes_and_functions(tmp_path):
    fit(MakesObjectsInOtherHooks, max_steps=11)[1].save_checkpoint(tmp_path / "a")
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(last_weight, tmp_path / "a").result() == last_weight(None)


def last_weight(start):
    return fit(MakesObjectsInOtherHooks, max_steps=20, start=start)[0].w.item()


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
def test_a_checkpoint_that_an_epochs_hook_saves_counts_that_hook_once(tmp_path, hook):
    def decay(self):
        self.beta *= 0.9 + minigrad.rand(()).item() / 10
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9
        self.trainer.save_checkpoint(tmp_path / str(self.current_epoch))

    kind = with_hooks(**{hook: decay})
    whole = fit(kind, max_epochs=3)[0]
    assert fit(kind, max_epochs=3, start=tmp_path / "1")[0].w.item() == whole.w.item()


@both_modes
def test_the_hooks_after_one_that_saves_at_a_batchs_end_are_made_up_for(tmp_path, mode):
    class Saves(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.save_checkpoint(tmp_path / str(trainer.global_step))

    def follow(self, outputs, batch, index):
        self.log("seen", batch.mean(), on_epoch=True)
        self.w.data += (outputs["loss"] + batch.mean() + self.w.grad + index) / 99

    settings = {"callbacks": lambda: [Saves()], "max_epochs": 2, "mode": mode}
    kind = with_hooks(on_train_batch_end=follow)
    whole, trainer = fit(kind, **settings)
    for step in "3", "8", "11":
        model, resumed = fit(kind, start=tmp_path / step, **settings)
        assert model.w.item() == whole.w.item()
        assert resumed.callback_metrics == trainer.callback_metrics


def test_a_checkpoint_from_a_validations_hook_counts_its_draws_once(tmp_path):
    class Validates(Ordered):
        def val_dataloader(self):
            return numbers()

        def validation_step(self, batch, batch_idx):
            self.beta = minigrad.rand(()).item()

        def on_validation_end(self):
            self.trainer.save_checkpoint(tmp_path / str(self.global_step))

    whole = fit(Validates, max_epochs=3)[0]
    assert fit(Validates, max_epochs=3, start=tmp_path / "8")[0].w.item() == whole.w.item()


def test_a_checkpoint_from_within_a_step_resumes_only_if_it_has_not_learned_yet(tmp_path):
    class Saves(Ordered):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.trainer.save_checkpoint(tmp_path / f"before {self.global_step}")
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()
            self.trainer.save_checkpoint(tmp_path / f"after {self.global_step}")

    whole = fit(Saves, max_steps=6)[0]
    assert fit(Saves, max_steps=6, start=tmp_path / "before 3")[0].w.item() == whole.w.item()
    with pytest.raises(ValueError, match="would count that twice"):
        fit(Saves, max_steps=6, start=tmp_path / "after 3")


def test_a_librarys_object_that_is_made_on_demand_or_never_read_is_no_error(tmp_path):
    class Keeps(Ordered):
        lock = pattern = logger = None

        def on_train_batch_end(self, *_):
            self.lock, self.logger = self.lock or threading.Lock(), self.logger or getLogger("a")
            self.pattern = self.pattern or re.compile(f"{self.global_step}+")
            self.latest, self.all = uuid.uuid4(), [*getattr(self, "all", []), uuid.uuid4()]
            with self.lock:
                self.beta = 1 / len(self.all) + bool(self.pattern.match("11"))

    resumes_exactly(tmp_path, Keeps)


@pytest.mark.parametrize(
    "use", [bool, str, np.asarray, lambda x: x.int, lambda x: isinstance(x, uuid.UUID)]
)
def test_a_librarys_object_that_is_lost_raises_when_it_is_used(tmp_path, use):
    kind = with_hooks(on_train_batch_end=lambda self, *_: setattr(self, "id", uuid.uuid4()))
    fit(kind, max_steps=3)[1].save_checkpoint(tmp_path / "a")
    model = copy.deepcopy(fit(kind, max_steps=3, start=tmp_path / "a")[0])
    with pytest.raises(ValueError, match=r"has put in module\.id\. Make it again"):
        use(model.id)


@pytest.mark.parametrize(
    "make",
    [
        lambda: "x" * 400_000,
        lambda: minigrad.ones(100_000),
        uuid.uuid4,
        lambda: Scale(bytes(10**6)),
    ],
)
def test_a_cache_that_is_large_or_opaque_is_filled_anew_with_its_index(tmp_path, make):
    class Caches(Dataset):
        def __init__(self):
            self.cache, self.seen, self.rows = {}, set(), np.zeros((8, 9))

        def __len__(self):
            return 8

        def __getitem__(self, index):
            if index not in self.seen:
                self.cache[index], self.rows[index] = (make(), index), index + 1
                self.seen.add(index)
            return minigrad.tensor(float(self.cache[index][1] + self.rows[index, 0]))

    resumes_exactly(tmp_path, Ordered, data=lambda: DataLoader(Caches()))
    assert (tmp_path / "a").stat().st_size < 100_000


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros((2**21 + 9, 1)),
        lambda: minigrad.zeros(2**22 + 9, 1),
        lambda: [[0.0] for _ in range(2000)],
        lambda: [minigrad.zeros(1) for _ in range(2000)],
        lambda: [collections.OrderedDict({0: 0.0, 1: Scale(1)}) for _ in range(2000)],
    ],
)
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end"])
def test_one_edit_in_a_large_data_set(tmp_path, make, hook):
    class Large(Dataset):
        def __init__(self):
            self.rows = make()

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return minigrad.tensor(float(self.rows[index][0]))

    def relabel(self, *_):
        if self.global_step == 2 or hook == "on_train_epoch_end":
            self.trainer.train_dataloader.dataset.rows[5][0] += 1

    kind = with_hooks(**{hook: relabel})
    resumes_exactly(tmp_path, kind, [(3, 11)], data=lambda: DataLoader(Large()))


def test_samples_that_are_both_shuffled_and_edited(tmp_path):
    class Shuffles(IterableDataset):
        def __init__(self):
            self.samples = [Scale(n % 7.0) for n in range(1100)]

        def __iter__(self):
            random.shuffle(self.samples)
            return (minigrad.tensor(each.by) for each in self.samples[:8])

    def relabel(self):
        for each in self.trainer.train_dataloader.dataset.samples:
            each.by += 1

    kind = with_hooks(on_train_epoch_end=relabel)
    resumes_exactly(tmp_path, kind, [(11, 13)], data=lambda: DataLoader(Shuffles()))


def test_one_edit_in_a_long_table_of_the_module(tmp_path):
    class Counts(Ordered):
        def __init__(self):
            super().__init__()
            self.table = {str(n): [1] for n in range(2000)}

        def on_train_batch_end(self, *_):
            self.table["5"][0] += 1
            self.beta = 1 / self.table["5"][0]

    resumes_exactly(tmp_path, Counts)


def edited(tmp_path, edit):
    """A module whose function a checkpoint holds, and that checkpoint after an edit."""
    kind = with_hooks(on_train_batch_end=lambda self, *_: setattr(self, "made", Scale(numbers)))
    fit(kind, max_steps=1)[1].save_checkpoint(tmp_path / "a")
    checkpoint = minigrad.load(tmp_path / "a")
    records = json.loads(checkpoint["changes"]["records"])
    edit(records, *(each for each in records if each.get("type") == "Scale"))
    checkpoint["changes"]["records"] = json.dumps(records).encode()
    minigrad.save(checkpoint, tmp_path / "a")
    return kind()


@pytest.mark.parametrize(
    "edit",
    [
        lambda records, scale: records.pop(),
        lambda records, scale: scale.pop("named"),
        lambda records, scale: scale.update(at=7),
        lambda records, scale: scale.update(recipe=["name", "lazy", "anything"]),
    ],
)
def test_damaged_attributes_raise_and_change_nothing(tmp_path, monkeypatch, edit):
    monkeypatch.setitem(sys.modules, "lazy", lazy := types.ModuleType("lazy"))
    model, asked = edited(tmp_path, edit), []
    lazy.__file__, lazy.__getattr__ = "lazy.py", asked.append
    with pytest.raises(ValueError, match=r"damaged|module\.made"):
        fit(lambda: model, max_steps=2, start=tmp_path / "a")
    assert model.w.item() == 0
    assert not hasattr(model, "made")
    assert "anything" not in asked


@pytest.mark.parametrize("entry", ["progress.epoch", "random.numpy", "data.pass", "metrics.meters"])
def test_an_entry_that_is_missing_or_of_another_kind_is_named(tmp_path, entry):
    fit(Ordered, max_steps=3)[1].save_checkpoint(tmp_path / "a")
    checkpoint, model, (part, key) = minigrad.load(tmp_path / "a"), Ordered(), entry.split(".")
    others = {name: each for name, each in checkpoint[part].items() if name != key}
    for damaged in others, others | {key: "text"}:
        minigrad.save(checkpoint | {part: damaged}, tmp_path / "a")
        with pytest.raises(ValueError, match=f"'{entry}' is missing or damaged"):
            fit(lambda: model, max_steps=5, start=tmp_path / "a")
        assert model.w.item() == 0


def test_loading_calls_no_function_that_the_file_puts_in_place_of_a_method(tmp_path):
    def edit(_, scale):
        scale["named"] |= {".load_state_dict": scale["named"][".by"], "#state_dict": 1}

    model = edited(tmp_path, edit)  # `numbers` takes no argument, so a call would raise
    fit(lambda: model, max_steps=1, start=tmp_path / "a")
    assert model.made.by is numbers
