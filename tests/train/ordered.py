"""A model whose weight depends on the order of its batches, and a check that it resumes."""

import numpy as np
from train.models import Weight, quiet_trainer

import minigrad
from minigrad import optim
from minigrad.train import seed_everything
from minigrad.utils.data import (
    DataLoader,
)

SETTINGS = {}
SHARED_RNG = np.random.default_rng()


class Ordered(Weight):
    """The result depends on every batch and on their order, and on `factor`."""

    def __init__(self):
        super().__init__(lambda self: optim.SGD([self.w], lr=0.1, momentum=0.5))
        self.beta = 1.0

    def factor(self):
        return self.beta

    def training_step(self, batch, batch_idx):
        return (self.w - batch.mean()).square() * self.factor() / 8


def numbers():
    return DataLoader(minigrad.arange(8.0))


def fit(kind, data=numbers, callbacks=list, start=None, **settings):
    SETTINGS.clear()
    SHARED_RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state
    seed_everything(0)
    model, trainer = kind(), quiet_trainer(callbacks=callbacks(), **settings)
    trainer.fit(model, data(), ckpt_path=start)
    return model, trainer


def resumes_exactly(folder, kind, stops=((3,), (11, 13), (16,), (21,)), **settings):
    """In the first epoch, twice within the second, between two, and in the third."""
    whole = fit(kind, max_steps=30, **settings)[0].state_dict()
    for steps in stops:
        start = None
        for step in steps:
            fit(kind, max_steps=step, start=start, **settings)[1].save_checkpoint(folder / "a")
            start = folder / "a"
        resumed = fit(kind, max_steps=30, start=start, **settings)[0].state_dict()
        minigrad.testing.assert_close(resumed, whole, rtol=0, atol=0)
