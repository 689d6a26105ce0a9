"""The 16-bit floats round correctly, compute in float32, and train."""

import numpy as np
import pytest
from static.agreement import in_mode

import minigrad as mg
from minigrad import nn

MODES = ["eager", "compile", "executor"]
HALVES = [mg.float16, mg.bfloat16]


def around(values):
    """Each float32, the midpoints between them, and the neighbours of all those."""
    values = np.unique(values[np.isfinite(values)])
    points = np.concatenate([values, values[:-1] / 2 + values[1:] / 2, np.float32([65520, -1e30])])
    return np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])


def test_float16_converts_as_numpy_does():
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    wide = mg.from_numpy(every).float().numpy()
    np.testing.assert_array_equal(wide, every.astype(np.float32))
    hard = np.concatenate([around(wide), wide[~np.isnan(wide)]])
    with np.errstate(over="ignore"):
        assert mg.from_numpy(hard).half().numpy().tobytes() == hard.astype(np.float16).tobytes()


def test_bfloat16_rounds_to_the_nearest_and_ties_to_even():
    low = np.arange(0x7F7F, dtype=np.uint32) << 16
    for extra, expected in [
        (0x7FFF, low),
        (0x8000, low + (low & 0x10000)),
        (0x8001, low + 0x10000),
    ]:
        rounded = mg.from_numpy((low + extra).view(np.float32)).bfloat16().float()
        assert rounded.numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", ["add", "mul", "neg", "relu", "tanh", "sigmoid", "square"])
def test_bfloat16_arithmetic_is_that_of_float32_rounded_once(name):
    every = mg.from_numpy(np.arange(2**16, dtype=np.uint16).view(np.int16)).view(mg.bfloat16)
    others = [every.roll(129), every.flip(0), every[0x3FC0]] if name in ("add", "mul") else [None]
    for other in others:
        inputs = [x for x in (every, other) if x is not None]
        wanted = getattr(mg, name)(*(x.float() for x in inputs)).bfloat16()
        assert mg.equal(getattr(mg, name)(*inputs).view(mg.int16), wanted.view(mg.int16))


def test_bfloat16_rows_of_every_length_are_done_to_their_end():
    values = mg.linspace(1, 2, 100).bfloat16()
    for length in range(100):
        row = values[:length].clone()
        assert mg.equal(row.tanh_(), values[:length].float().tanh().bfloat16())


@pytest.mark.parametrize("dtype", HALVES)
def test_nan_and_infinity_survive(dtype):
    low_nan = np.uint32([0x7F800001]).view(np.float32)[0]  # truncation would make it infinite
    values = np.float32([np.nan, low_nan, np.inf, -np.inf])
    np.testing.assert_array_equal(mg.from_numpy(values).to(dtype).float().numpy(), values)


def test_promotion():
    half, brain = mg.ones(2, dtype=mg.float16), mg.ones(2, dtype=mg.bfloat16)
    assert (half + brain).dtype is mg.float32
    assert (half * 2.5).dtype is (half * mg.tensor(2.5)).dtype is mg.float16
    assert (brain + mg.arange(2)).dtype is mg.bfloat16
    with pytest.raises(RuntimeError, match="one dtype"):
        half @ half.float()


@pytest.mark.parametrize("mode", MODES)
def test_no_step_in_between_overflows(mode):
    def compute(x):
        scaled = (x / 1e4).mul_(1e5)
        results = x.mean(), (x / 2**17)[0], scaled[0], x.norm(), (x * x.cumsum(0).sign()).std()
        return mg.stack(results)

    result = in_mode(mode, compute)(mg.full((400,), 625.0, dtype=mg.float16))
    assert result.dtype is mg.float16
    assert result.tolist() == np.float16([625, 625 / 2**17, 6250, 12500, 0]).tolist()


@pytest.mark.parametrize("mode", MODES)
def test_alpha_scales_in_float32(mode):
    def compute(x):
        return mg.cat([mg.sub(x * 300, x, alpha=400), (x * -300).add_(x, alpha=400)])

    result = in_mode(mode, compute)(mg.tensor([200], dtype=mg.float16))
    assert result.dtype is mg.float16 and result.tolist() == [-20000, 20000]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("mode", MODES)
def test_a_condition_is_read_as_its_own_dtype(mode, dtype):
    choose = in_mode(mode, lambda x: mg.cond(x[0], lambda: x + 1, lambda: x - 1))
    assert choose(mg.tensor([0, 1, 1, 1], dtype=dtype)).tolist() == [-1, 0, 0, 0]
    assert choose(mg.tensor([1, 0, 0, 0], dtype=dtype)).tolist() == [2, 1, 1, 1]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("mode", MODES)
def test_training_follows_float32(mode, dtype):
    def train(dtype, mode):
        mg.manual_seed(0)
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 3)
        model = nn.Sequential(*layers).to(dtype)
        optimizer = mg.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        x, y = (mg.randn(16, 4) * 200).to(dtype), mg.randint(3, (16,))

        def step(x, y):
            loss = nn.functional.cross_entropy(model(x), y)
            optimizer.minimize(loss)
            return loss

        run = in_mode(mode, step)
        losses = [run(x, y).item() for _ in range(5)]
        assert {p.dtype for p in model.parameters()} == {dtype}
        return losses + model[1].running_var.tolist()

    np.testing.assert_allclose(train(dtype, mode), train(mg.float32, "eager"), rtol=0.03)
