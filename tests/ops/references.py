"""The formulas that the table's references use, in NumPy."""

import math

import numpy as np

erf = np.vectorize(math.erf, otypes=[float])


def log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def mean(x, axis=None, keepdims=False):
    """As NumPy's, but without a warning for nothing."""
    return x.sum(axis, keepdims=keepdims) / np.ones_like(x).sum(axis, keepdims=keepdims)


def nll(scores, target, weight=None, ignore=-100, reduction="mean"):
    weights = (target != ignore) * (1.0 if weight is None else weight[target])
    losses = -np.take_along_axis(scores, target[:, None], 1)[:, 0] * weights
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}[reduction]


def scatter(x, axis, index, source, add=False):
    positions = list(np.indices(index.shape))
    values = source[tuple(positions)] if np.ndim(source) else source
    positions[axis] = index
    result = x.copy()
    if add:
        np.add.at(result, tuple(positions), values)
    else:
        result[tuple(positions)] = values
    return result


def _taps(x, window, stride, padding, dilation, fill=0, ceil=False):
    """For each position in the window, the elements that it meets."""
    stride, padding, dilation = (np.broadcast_to(v, 2) for v in (stride, padding, dilation))
    size = np.array(x.shape[2:])
    room = size + 2 * padding - dilation * (np.array(window) - 1) - 1
    count = room // stride + 1
    if ceil:
        count = np.minimum(-(-room // stride) + 1, -(-(size + padding) // stride))
    edges = [(0, 0), (0, 0), *zip(padding, padding + stride, strict=True)]
    padded = np.pad(x, edges, constant_values=fill)
    for i, j in np.ndindex(*window):
        tap = padded[:, :, i * dilation[0] :: stride[0], j * dilation[1] :: stride[1]]
        yield tap[:, :, : count[0], : count[1]]


def conv(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    taps = np.stack(list(_taps(x, weight.shape[2:], stride, padding, dilation)), 2)
    (n, _, _, h, w), filters = taps.shape, len(weight)
    columns = taps.reshape(n, groups, weight[0].size, h * w)
    y = (weight.reshape(groups, filters // groups, -1) @ columns).reshape(n, filters, h, w)
    return y if bias is None else y + bias[:, None, None]


def pool(x, window, stride, padding=0, dilation=1, ceil=False):
    """The maxima, and their positions."""
    geometry = np.broadcast_to(window, 2), stride, padding, dilation
    positions = np.arange(x.shape[2] * x.shape[3]).reshape(1, 1, *x.shape[2:])
    taps = np.stack(list(_taps(x, *geometry, -np.inf, ceil)))
    places = np.broadcast_to(np.stack(list(_taps(positions, *geometry, -1, ceil))), taps.shape)
    return taps.max(0), np.take_along_axis(places, taps.argmax(0)[None], 0)[0]


def normalize(x, weight=1, bias=0, center=None, variance=None):
    channels_last = np.moveaxis(x, 1, -1)
    if center is None:
        center, variance = moments(x)
    return np.moveaxis((channels_last - center) / np.sqrt(variance + 1e-5) * weight + bias, -1, 1)


def moments(x, ddof=0):
    others = (0, *range(2, x.ndim))
    return x.mean(others), x.var(others, ddof=ddof)


def plausible(y, expected_mean, deviation):
    """Whether the mean and the deviation of these draws are within 5 standard errors."""
    if y.size < 100:
        return np.isfinite(y).all()
    margin = 5 * deviation / math.sqrt(y.size)
    return abs(y.mean() - expected_mean) < margin and abs(y.std() - deviation) < margin


def two_updates(name, p, g):
    """The parameter after the updates of `programs.two_updates`."""
    first = second = 0
    for t, grad in ((1, g), (2, g * g)):
        if name == "sgd":
            change = first = 0.9 * first + grad
        elif name == "adam":
            first, second = 0.9 * first + 0.1 * grad, 0.8 * second + 0.2 * grad**2
            change = first / (1 - 0.9**t) / (np.sqrt(second / (1 - 0.8**t)) + 0.01)
        elif name == "rmsprop":
            second = 0.8 * second + 0.2 * grad**2
            change = first = 0.9 * first + grad / (np.sqrt(second) + 0.01)
        elif name == "adagrad":
            second = second + grad**2
            change = grad / (np.sqrt(second) + 0.01) / (1 + (t - 1) * 0.5)
        elif name == "adadelta":
            second = 0.8 * second + 0.2 * grad**2
            change = np.sqrt((first + 0.01) / (second + 0.01)) * grad
            first = 0.8 * first + 0.2 * change**2
        else:
            first, second = 0.9 * first + 0.1 * grad, np.maximum(0.8 * second, np.abs(grad) + 0.01)
            change = first / (1 - 0.9**t) / second
        p = p - 0.1 * change
    return p


def antialiased(x, sizes, reach):
    """With a triangle for a reach of 1, and a cubic for 2."""
    for size in sizes:
        length = x.shape[2]
        centres = (np.arange(size) + 0.5) * length / size
        d = abs(np.arange(length)[:, None] + 0.5 - centres) / max(length / size, 1)
        cubic = np.where(d < 1, 1.5 * d**3 - 2.5 * d**2 + 1, -0.5 * (d - 1) * (d - 2) ** 2)
        weights = (d < reach) * (1 - d if reach == 1 else cubic)
        x = x.swapaxes(2, 3) @ (weights / weights.sum(0))
    return x


def sampled(x, grid, padding):
    """Bilinear, with aligned corners, for a grid within -2 and 2."""
    h, w = x.shape[2:]
    padded = np.pad(x, [(0, 0), (0, 0), (h, h), (w, w)], padding)
    across, down = (
        np.maximum(1 - abs((grid[..., [d]] + 1) * (n - 1) / 2 - np.arange(-n, 2 * n)), 0)
        for d, n in enumerate((w, h))
    )
    return np.einsum("nchw,nijh,nijw->ncij", padded, down, across)
