"""Small models and data for the Trainer's tests."""

import contextlib
from unittest import mock

import pytest

import minigrad
from minigrad import nn, optim
from minigrad._tracing.tracing import Tracing
from minigrad.train import Callback, Trainer, TrainModule
from minigrad.utils.data import DataLoader, TensorDataset

both_modes = pytest.mark.parametrize("mode", ["eager", "static"])


def quiet_trainer(**settings):
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_model_summary"], False)
    if any(type(each).__name__ == "ModelCheckpoint" for each in settings.get("callbacks", [])):
        del off["enable_checkpointing"]
    return Trainer(**{"accelerator": "cpu", **off, **settings})


def hooks(**functions):
    """A callback with these hooks, which take the trainer, the module and the hook's arguments."""
    return type("Hooks", (Callback,), {k: staticmethod(v) for k, v in functions.items()})()


def points(count=40, batch_size=4, **options):
    generator = minigrad.Generator().manual_seed(1)
    x = minigrad.randn(count, 3, generator=generator, dtype=minigrad.float64)
    return DataLoader(TensorDataset(x, (x[:, 0] * x[:, 1] > 0).long()), batch_size, **options)


def values(*batches):
    return [minigrad.tensor(batch, dtype=minigrad.float64) for batch in batches]


class Weight(TrainModule):
    """One weight, whose gradient is the mean of the batch."""

    def __init__(self, configure=lambda self: optim.SGD([self.w], lr=1.0)):
        super().__init__()
        self.w = nn.Parameter(minigrad.zeros((), dtype=minigrad.float64))
        self.configure = configure

    def training_step(self, batch, batch_idx):
        return (self.w * batch).mean()

    def configure_optimizers(self):
        return self.configure(self)


class Total(nn.Module):
    """A metric object, with the protocol of torchmetrics."""

    def __init__(self, over_ranks=lambda x: x):
        super().__init__()
        self.over_ranks = over_ranks
        self.reset()

    def forward(self, x):
        self._forward_cache = x.sum()
        self.total = self.total + self._forward_cache
        return self._forward_cache

    def compute(self):
        return self.over_ranks(self.total)

    def reset(self):
        self.total, self._forward_cache = minigrad.zeros((), dtype=minigrad.float64), None


class Classifier(TrainModule):
    def __init__(self, width=8, rate=0.05):
        super().__init__()
        self.save_hyperparameters()
        minigrad.manual_seed(0)
        # A bias before the normalization has a gradient of pure rounding, which Adam would amplify.
        first = nn.Linear(3, width, bias=False)
        layers = first, nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 2)
        self.net = nn.Sequential(*layers).double()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = optim.Adam(self.parameters(), lr=self.hparams.rate)
        scheduler = optim.lr_scheduler.StepLR(optimizer, 3, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def bits(module):
    return {name: tensor.cpu().numpy().tobytes() for name, tensor in module.state_dict().items()}


def assert_same_weights(a, b):
    minigrad.testing.assert_close(a.state_dict(), b.state_dict(), rtol=1e-9, atol=1e-9)


@contextlib.contextmanager
def counting_traces():
    """Gives a list, which gets an entry for each trace that is made inside."""
    traces, run = [], Tracing.trace
    with mock.patch.object(Tracing, "trace", lambda *args: traces.append(None) or run(*args)):
        yield traces
