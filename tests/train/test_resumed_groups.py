"""A resumed run has the parameter groups that hooks have added to its optimizers."""

import pytest
from train.models import both_modes, hooks
from train.ordered import Ordered, fit, resumes_exactly

import minigrad
from minigrad import lr, nn


def thaw(model, **settings):
    model.trainer.optimizers[0].add_param_group({"params": model.body.parameters(), **settings})


def grow(model):
    model.body.append(nn.Linear(1, 1))
    model.trainer.optimizers[0].add_param_group({"params": model.body[-1].parameters()})


def extend(model):
    model.trainer.optimizers[0].param_groups[0]["params"].extend(model.body.parameters())


@both_modes
@pytest.mark.parametrize(
    ("hook", "add"),
    [
        ("on_train_epoch_start", lambda m: m.current_epoch == 1 and thaw(m, lr=0.01)),
        ("on_train_epoch_start", lambda m: m.current_epoch == 1 and extend(m)),
        (
            "on_train_epoch_start",
            lambda m: m.current_epoch == 1 and thaw(m, lr=lr.StepDecay(0.1, 1, interval="epoch")),
        ),
        ("on_train_epoch_start", grow),
        ("on_train_batch_end", lambda m, *_: m.global_step == 2 and thaw(m, momentum=0.1)),
        ("on_fit_start", thaw),
    ],
)
def test_groups_that_a_hook_has_added(tmp_path, hook, add, mode):
    class FineTunes(Ordered):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(1, 1))

        def factor(self):
            return self.body(minigrad.ones(1)).sigmoid().sum()

    def call(self, *args):
        add(self, *args)

    resumes_exactly(
        tmp_path, type("Adds", (FineTunes,), {hook: call}), [(11, 13), (16,)], mode=mode
    )


def test_the_schedule_of_an_added_group_moves_by_epoch():
    def add(trainer, module):
        group = {"params": [nn.Parameter(minigrad.zeros(()))], "lr": decay}
        trainer.optimizers[0].add_param_group(group)

    decay = lr.StepDecay(1.0, 1, interval="epoch")
    fit(Ordered, callbacks=lambda: [hooks(on_train_start=add)], max_epochs=3)
    assert decay.step_num == 3


def as_released(path):
    """The first release's checkpoints name no groups, and have no attributes."""
    checkpoint = minigrad.load(path)
    for key in "groups", "changes", "epoch_starts", "nonfinite", "saved_at", "stopped_within":
        del checkpoint[key]
    if place := checkpoint["data"]["pass"]:
        del place["way_back"], place["start"]["changes"]
    del checkpoint["data"]["draws"]
    minigrad.save(checkpoint, path)
    return path


def thaw_layer(model, index):
    model.trainer.optimizers[0].add_param_group({"params": model.body[index].parameters()})


class Thaws(Ordered):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))

    def factor(self):
        return self.body(minigrad.ones(1)).sigmoid().sum()


@pytest.mark.parametrize("steps", [16, 19])
@pytest.mark.parametrize(
    "methods",
    [
        {
            "on_train_epoch_start": lambda m: (
                0 < m.current_epoch < 3 and thaw_layer(m, -m.current_epoch)
            )
        },
        {"on_train_batch_end": lambda m, *_: m.global_step == 2 and thaw(m)},
        {"on_fit_start": thaw},
    ],
)
def test_groups_that_the_checkpoint_does_not_name(tmp_path, methods, steps):
    kind = type("Adds", (Thaws,), methods)
    fit(kind, max_steps=steps)[1].save_checkpoint(tmp_path / "a")
    resumed = fit(kind, max_steps=30, start=as_released(tmp_path / "a"))[0].state_dict()
    minigrad.testing.assert_close(resumed, fit(kind, max_steps=30)[0].state_dict(), rtol=0, atol=0)


def test_groups_that_cannot_be_told_apart_are_not_guessed(tmp_path):
    class Adds(Thaws):
        def on_train_batch_end(self, *_):
            if self.global_step < 3:
                thaw_layer(self, -self.global_step)

    fit(Adds, max_steps=4)[1].save_checkpoint(tmp_path / "a")
    with pytest.raises(ValueError, match="Add their groups in on_train_start"):
        fit(Adds, max_steps=9, start=as_released(tmp_path / "a"))
