"""Softmax, losses, normalization and pooling on a GPU, around the sizes that divide their work."""

import numpy as np
import pytest
from ops.rows import assert_close, noise

import minigrad
from minigrad.nn import functional as F


def run(function, arrays, device):
    """The result, then its gradients. The arrays may be permuted."""
    tensors = [minigrad.from_numpy(array).to(device) for array in arrays]
    leaves = [x.requires_grad_() for x in tensors if x.is_floating_point()]
    y = function(*tensors)
    seed = minigrad.tensor(noise(y.shape, 9), dtype=y.dtype, device=device)
    return [x.detach().cpu() for x in (y, *minigrad.autograd.grad([y], leaves, [seed]))]


def check(function, *arrays):
    actual, expected = (run(function, arrays, device) for device in ("cuda", "cpu"))
    assert_close(actual, expected, arrays[0].dtype.name, [array.shape for array in arrays])


def channels_last(x):
    return x.contiguous(memory_format=minigrad.channels_last)


@pytest.mark.parametrize("function", [F.softmax, F.log_softmax])
def test_softmax_from_a_thread_to_a_block_for_each_line(function):
    along = [(300, 1), (70, 3), (9, 32), (9, 33), (2, 257), (2, 1024), (2, 1025), (33, 2000)]
    for shape in [*along, (3, 5, 3), (2, 40, 33), (1, 600, 2)]:
        check(lambda x: function(x, 1), noise(shape, 0).astype(np.float32))


@pytest.mark.parametrize("function", [F.softmax, F.log_softmax])
@pytest.mark.parametrize("length", [3, 70])
def test_softmax_of_nan_and_infinities(function, length):
    x = noise((6, length), 0).copy()
    x[:5, 1] = np.nan, np.inf, -np.inf, 1e300, -1e300
    x[5] = -np.inf
    check(lambda x: function(x, 1), x)
    check(lambda x: function(x.T, 0), x)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("rows", [0, 8192, 8193])
def test_nll_loss_in_one_launch_and_two(reduction, rows):
    def loss(x, target):
        weight = minigrad.tensor([0.5, 9, 2, 9], dtype=x.dtype, device=x.device)[::2]
        return F.nll_loss(x, target, weight, ignore_index=-1, reduction=reduction)

    check(loss, noise((rows, 2), 0), np.arange(rows) % 3 - 1)


@pytest.mark.parametrize("label", [-1, 3, 2**40])
@pytest.mark.parametrize("rows", [2, 8193])
def test_a_bad_target_is_raised_at_the_next_synchronization(label, rows):
    x = minigrad.zeros(rows, 3, device="cuda", requires_grad=True)
    F.nll_loss(x, minigrad.tensor([0] * (rows - 1) + [label], device="cuda")).backward()
    with pytest.raises(IndexError, match=f"nll_loss: target {label} is out of range for 3 classes"):
        minigrad.cuda.synchronize()


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_in_one_launch_and_two(training):
    def normalize(x, weight, bias):
        statistics = (minigrad.ones_like(bias.detach()) for _ in range(2))
        return F.batch_norm(x, *statistics, weight, bias, training)

    for shape in [(256, 33), (257, 33), (2, 2, 4096), (3, 2, 2731)]:
        check(normalize, noise(shape, 0), *noise((2, shape[1]), 1))
    images = noise((3, 20, 9, 11), 0), *noise((2, 20), 1)
    check(lambda x, *rest: normalize(channels_last(x), *rest), *images)
    check(lambda x, *rest: normalize(x.transpose(0, 3)[::2], *rest), *images)


@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e4), (np.float64, 1e9)])
@pytest.mark.parametrize("first", [0, 1e4])
def test_the_variance_bears_a_large_mean_and_an_outlier(dtype, offset, first):
    x = (noise((9000, 2), 0) + offset).astype(dtype)
    x[0] += first
    mean, variance = minigrad.zeros(2, 2, dtype=minigrad.from_numpy(x).dtype, device="cuda")
    F.batch_norm(minigrad.tensor(x, device="cuda"), mean, variance, training=True, momentum=1.0)
    exact = (x.astype(np.longdouble) - offset).var(0, ddof=1)
    np.testing.assert_allclose(variance.cpu().numpy(), exact, rtol=16 * np.finfo(dtype).eps)


def test_constants_normalize_to_zero_and_nan_stays_in_its_line():
    x = np.full((3, 70), 0.1, np.float32)
    x[1:, 0] = np.nan, np.inf
    x = minigrad.tensor(x, device="cuda")
    for y in F.layer_norm(x, (70,)), F.batch_norm(x.T, None, None, training=True).T:
        np.testing.assert_array_equal(y.cpu().numpy(), np.repeat([[0], [np.nan], [np.nan]], 70, 1))


@pytest.mark.parametrize("shape", [(0, 5), (256, 33), (257, 33), (2, 1025), (8193, 1), (4, 9, 7)])
def test_layer_norm_sums_its_columns_in_one_launch_and_two(shape):
    x, (weight, bias) = noise(shape, 0), noise((2, *shape[1:]), 1)
    check(lambda x, *rest: F.layer_norm(x, shape[1:], *rest), x, weight, bias)
    check(lambda x, w: F.rms_norm(x.mT.contiguous().mT, shape[1:], w, 1e-2), x, weight)


@pytest.mark.parametrize("layout", [channels_last, minigrad.Tensor.contiguous])
@pytest.mark.parametrize(
    "window", [(2, 2, 0, 1), (3, 1, 1, 1), (3, 2, 1, 2), (2, 3, 0, 1), ((2, 3), 1, 1, (7, 1))]
)
def test_max_pooling_picks_as_the_cpu_does(layout, window):
    x = np.random.default_rng(0).choice([-np.inf, -np.inf, 0, 1, np.nan], (2, 3, 6, 7))
    check(lambda x: F.max_pool2d(layout(x), *window, ceil_mode=True), x)
    on_gpu, on_cpu = (
        F.max_pool2d(layout(minigrad.tensor(x, device=device)), *window, True, True)[1].tolist()
        for device in ("cuda", "cpu")
    )
    assert on_gpu == on_cpu


@pytest.mark.parametrize("window", [(1, 1, 0), (2, 5, 1), (9, 1, 4), (7, 3, 2), (23, 30, 0)])
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_average_pooling_finds_every_window_of_an_input(window, ceil_mode):
    for padding_counts in False, True:
        settings = *window, ceil_mode, padding_counts
        check(lambda x, s=settings: F.avg_pool1d(x, *s), noise((1, 2, 23), 0))


@pytest.mark.parametrize("mode", ["area", "nearest", "nearest-exact", "bilinear", "bicubic"])
def test_resizing_finds_every_window_of_an_input(mode):
    x = noise((1, 2, 3, 201), 0).astype(np.float32)
    sizes = [{"size": (1, 1)}, {"size": (3, 202)}, {"size": (20, 13)}, {"scale_factor": 1.7}]
    corners = [False, True] if mode.startswith("bi") else [None]
    for settings in [{**size, "align_corners": align} for size in sizes for align in corners]:
        check(lambda x, s=settings: F.interpolate(x, mode=mode, **s), x)
        if mode.startswith("bi"):
            check(lambda x, s=settings: F.interpolate(x, mode=mode, antialias=True, **s), x)
