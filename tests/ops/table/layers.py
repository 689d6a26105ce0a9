"""Convolution, pooling, resizing and normalization."""

import numpy as np
from ops.references import _taps, conv
from ops.rows import Row, index, positive, sweep
from ops.sizes import BLOCKS, CONVOLUTIONS, DEPTHWISE, FEW_CONVOLUTIONS, IMAGES, NORMS, POOLS, X3, X

# Pieces of 64 vectors; tasks of 32768 elements, and of at least 64 rows with parameters.
ROWS_TO_NORMALIZE = sweep(
    "n k", *[(3, k) for k in (4, 15, 16, 17, 1023, 1025, 40000)], (4099, 10), (130, 600)
)


def transposed(x, weight, bias, stride, padding, extra, dilation=1):
    """A convolution with mirrored filters, of the input with zeros between its pixels."""
    (n, c, h, w), reach = x.shape, dilation * (np.array(weight.shape[2:]) - 1)
    spread = np.zeros((n, c, (h - 1) * stride + 1 + extra, (w - 1) * stride + 1 + extra))
    spread[:, :, : h * stride : stride, : w * stride : stride][:, :, :h, :w] = x
    filters = weight.swapaxes(0, 1)[:, :, ::-1, ::-1]
    return conv(spread, filters, bias, 1, reach - padding, dilation)


def average(x, window, stride, padding=0, ceil=False, counts_padding=True):
    def sums(values, margin):
        return sum(_taps(values, np.broadcast_to(window, 2), stride, margin, 1, 0, ceil))

    ones, total = np.ones((1, 1, *x.shape[2:])), sums(x, padding)
    if not counts_padding:
        return total / sums(ones, padding)
    counts = sums(np.pad(ones, [(0,), (0,), (padding,), (padding,)], constant_values=1), 0)
    return total / counts[..., : total.shape[2], : total.shape[3]]


def adaptive(x, sizes, reduce):
    for axis, count in enumerate(sizes, x.ndim - len(sizes)):
        size = x.shape[axis]
        windows = (range(i * size // count, -(-(i + 1) * size // count)) for i in range(count))
        x = np.stack([reduce(x.take(window, axis), axis) for window in windows], axis)
    return x


def bilinear(x, sizes, aligned=False):
    for axis, count in enumerate(sizes, 2):
        size = x.shape[axis]
        centres = (np.arange(count) + 0.5) * size / count - 0.5
        places = np.linspace(0, size - 1, count) if aligned else centres
        matrix = np.array([np.interp(places, np.arange(size), unit) for unit in np.eye(size)])
        x = np.moveaxis(np.moveaxis(x, axis, -1) @ matrix, -1, axis)
    return x


def standardize(x, axes):
    """With an epsilon of 0.01, which keeps constant rows well conditioned."""
    centred = x - x.mean(axes, keepdims=True)
    return centred / np.sqrt((centred**2).mean(axes, keepdims=True) + 0.01)


REFERENCES = {f.__name__: f for f in (transposed, average, adaptive, bilinear, standardize)}


def convolution(window, sizes=FEW_CONVOLUTIONS, **options):
    settings = ", ".join(f"{name}={value}" for name, value in options.items())
    arguments = f"(a, b, c, {settings})"
    return Row(
        "F.conv2d" + arguments, "conv" + arguments, IMAGES, f"j c {window}", "j", sizes=sizes
    )


def channels_last(window, settings, *sizes):
    """The output's gradient is channels-last too."""
    call = "{0}(a.{1}(0, 3, 1, 2), b, c, {2}).{1}(0, 2, 3, 1)".format
    code, reference = call("F.conv2d", "permute", settings), call("conv", "transpose", settings)
    return Row(code, reference, "n h w c", f"j c {window}", "j", sizes=sweep("n c j h w", *sizes))


def depthwise(channels, window, settings, sizes=DEPTHWISE):
    arguments = f"(a, b, c, {settings}, {channels})"
    shapes = f"n {channels} h w", f"{channels} 1 {window}", f"{channels}"
    return Row("F.conv2d" + arguments, "conv" + arguments, *shapes, sizes=sizes)


def pooling(settings, ceil=False):
    code = f"F.max_pool2d(a, {settings}, ceil_mode={ceil}, return_indices=True)"
    return Row(code, f"pool(a, {settings}, ceil={ceil})", IMAGES, sizes=POOLS)


# fmt: off
ROWS = [
    convolution("3 3", CONVOLUTIONS, padding=1),
    convolution("1 1", CONVOLUTIONS + sweep("n c j h w", (5, 9, 17, 1, 1)), padding=0),
    convolution("5 5", stride=1),
    convolution("3 3", stride=2, padding=1),
    convolution("2 4", stride=3, padding=(0, 3)),
    convolution("4 4", stride=4),
    convolution("1 1", stride=(2, 1), padding=2),
    convolution("3 2", stride=(1, 2), padding=2, dilation=(2, 3)),
    Row("F.conv2d(a, b, None, 2, 1, 1, 3)", "conv(a, b, None, 2, 1, 1, 3)",
        "n 6 h w", "27 2 3 3", sizes=sweep("h w", (30, 33))),
    # Channels go in the lanes from 960 pixels, and 32 channels (in NCHW, 256) in multiples of 16.
    convolution("1 2", sweep("n c j h w", (20, 256, 272, 7, 7)), padding=(0, 1)),
    channels_last("3 3", "1, 1", (8, 32, 32, 10, 11), (16, 32, 48, 11, 11)),
    channels_last("2 3", "(2, 1), (3, 1), (1, 2)", (9, 144, 32, 17, 13)),
    depthwise(7, "3 3", "1, 1, 1"),
    depthwise(8, "3 3", "1, 1, 1"),
    depthwise(16, "3 2", "1, (1, 2), (1, 4)", DEPTHWISE[1:3]),
    depthwise(18, "3 3", "2, 1, 1"),
    depthwise(9, "2 4", "(3, 2), (0, 5), (2, 1)"),
    depthwise(9, "2 2", "1, 23, 45", DEPTHWISE[:1]),
    depthwise(259, "3 3", "1, 1, 1", DEPTHWISE[:2]),
    Row("F.conv2d(a, b, padding='same')", "conv(a, b, padding=1)[..., 1:]", IMAGES, "j c 3 2"),
    Row("F.conv2d(a, b, padding='valid')", "conv(a[None], b)[0]", "c h w", "j c 3 3"),
    pooling("2, 2"),
    pooling("2, 2", ceil=True),
    pooling("3, 2, 1"),
    pooling("3, 1, 1"),
    pooling("(2, 3), 3, 1, (2, 1)", ceil=True),
    Row("F.max_pool2d(a, 2)", "pool(a[None], 2, 2)[0][0]", "c h w"),
    Row("F.batch_norm(a, None, None, b, c, True)", "normalize(a, b, c)",
        IMAGES, "c", "c", sizes=NORMS, without="empty"),
    Row("F.batch_norm(a, None, None, training=True)", "normalize(a)",
        X, sizes=BLOCKS[:-3], without="empty layouts"),
    Row("F.batch_norm(a, d, e, b, c)", "normalize(a, b, c, d, e)",
        IMAGES, "c", "c", "c", positive("c"), sizes=NORMS, fixed="de"),
    Row("F.batch_norm(a, b.mul_(1), c, None, None, True, 0.5); b, c",
        "(b + moments(a)[0]) / 2, (c + moments(a, 1)[1]) / 2", X3, "k", "k",
        without="empty gradients"),
    Row("F.conv1d(a, b, c, 2, 1, 2)",
        "conv(a[:, :, None], b[:, :, None], c, 2, (0, 1), 2)[:, :, 0]",
        "n c w", "j c 3", "j", sizes=sweep("w", 5000)),
    Row("F.conv_transpose2d(a, b, c, 2, 1, 1)", "transposed(a, b, c, 2, 1, 1)",
        IMAGES, "c j 3 4", "j", sizes=FEW_CONVOLUTIONS[:2]),
    Row("F.conv_transpose2d(a, b, output_padding=2, dilation=3)",
        "transposed(a, b, None, 1, 0, 2, 3)", IMAGES, "c j 2 2"),
    Row("F.conv_transpose1d(a, b, c, 3)",
        "transposed(a[:, :, None], b[:, :, None], c, 3, 0, 0)[:, :, 0]", "n c w", "c j 4", "j"),
    Row("F.max_pool1d(a, 3, 2, 1, return_indices=True)",
        "[y[:, :, 0] for y in pool(a[:, :, None], (1, 3), 2, (0, 1))]", "n c w"),
    Row("F.avg_pool2d(a, 2), F.avg_pool2d(a, 3, 2, 1, True)",
        "average(a, 2, 2), average(a, 3, 2, 1, True)", IMAGES, sizes=POOLS),
    Row("F.avg_pool2d(a, (5, 6), 1, 2, False, False), "
        "F.avg_pool2d(a, 2, 1, divisor_override=8)",
        "average(a, (5, 6), 1, 2, counts_padding=False), average(a, 2, 1) / 2", IMAGES),
    Row("F.avg_pool1d(a, 3, 2)", "average(a[:, :, None], (1, 3), 2)[:, :, 0]", "n c w"),
    Row("F.adaptive_avg_pool2d(a, (4, 3)), F.adaptive_avg_pool2d(a, 1)",
        "adaptive(a, (4, 3), np.mean), adaptive(a, (1, 1), np.mean)", IMAGES),
    Row("F.adaptive_max_pool2d(a, (3, 4))", "adaptive(a, (3, 4), np.max)", IMAGES,
        without="strides"),
    Row("F.adaptive_avg_pool1d(a, 9), F.adaptive_max_pool1d(a, 5)",
        "adaptive(a, [9], np.mean), adaptive(a, [5], np.max)", "n c w"),
    Row("F.interpolate(a, scale_factor=(2, 3))", "a.repeat(2, 2).repeat(3, 3)", IMAGES,
        sizes=POOLS[-5:]),
    Row("F.interpolate(a, (9, 4), mode='bilinear'), F.interpolate(a, 11, None, 'bilinear', True)",
        "bilinear(a, (9, 4)), bilinear(a, (11, 11), True)", IMAGES, sizes=POOLS[-5:]),
    Row("[F.interpolate(a, (2, 9), mode=k, antialias=True) for k in ('bilinear', 'bicubic')]",
        "antialiased(a, (2, 9), 1), antialiased(a, (2, 9), 2)", IMAGES, sizes=POOLS[-5:],
        without="empty"),
    Row("[F.grid_sample(a, b, 'bilinear', k, True) for k in ('zeros', 'border', 'reflection')]",
        "[sampled(a, b, k) for k in ('constant', 'edge', 'reflect')]", IMAGES, "n k j 2",
        without="strides"),
    Row("F.affine_grid(a, (a.shape[0], 1, 2, 3), True)",
        "np.einsum('nij,hwj->nhwi', a, [[(x, y, 1) for x in (-1, 0, 1)] for y in (-1, 1)])",
        "n 2 3", without="empty"),
    Row("F.pad(a, (1, 2, -1, 3), value=0.5)",
        "np.pad(a[:, 1:], [(0, 0), (0, 3), (1, 2)], constant_values=0.5)", X3),
    Row("F.pad(a, (0, 0, 2, 1))", "np.pad(a, [(2, 1), (0, 0)])", X),
    Row("F.pad(a, (3, 1), 'reflect'), F.pad(a, (3, 1), 'replicate'), F.pad(a, (3, 1), 'circular')",
        "[np.pad(a, [(0, 0), (0, 0), (3, 1)], mode) for mode in ('reflect', 'edge', 'wrap')]", X3),
    # Here and in instance_norm, PyTorch mishandles an empty batch.
    Row("y = F.pixel_unshuffle(a, 2); y[:, 1::4], F.pixel_shuffle(y, 2)", "a[:, :, ::2, 1::2], a",
        "n c 6 4", without="empty strides"),
    Row("F.unfold(a, (2, 3), 2, 1, (1, 2))",
        "np.stack(list(_taps(a, (2, 3), (1, 2), 1, 2)), 2).reshape(len(a), 12, 18)", IMAGES),
    Row("F.embedding(a, b, 1)", "b[a]", index("n j", "k"), "k c", without="gradients"),
    Row("F.one_hot(a, 4)", "np.eye(4, dtype=np.int64)[a]", index("n j", "k")),
    Row("F.layer_norm(a, b.shape, b, c, 0.01)", "standardize(a, 1) * b + c", X, "k", "k",
        sizes=ROWS_TO_NORMALIZE),
    Row("F.layer_norm(a, (4, 5), eps=0.01), F.layer_norm(a, (4, 5), b, None, 0.01), "
        "F.layer_norm(a, (4, 5), None, b, 0.01)",
        "y = standardize(a, (1, 2)); y, y * b, y + b", X3, "k j"),
    Row("F.rms_norm(a, b.shape, b, 0.01)", "a / np.sqrt(mean(a * a, 1, True) + 0.01) * b", X, "k",
        sizes=ROWS_TO_NORMALIZE[1:5]),
    Row("F.group_norm(a, 2, b, c, 0.01)",
        "standardize(a.reshape(-1, 2, 10), 2).reshape(a.shape) * b[:, None] + c[:, None]",
        X3, "k", "k"),
    Row("F.instance_norm(a, None, None, b, c, eps=0.01)",
        "standardize(a, 2) * b[:, None] + c[:, None]", X3, "k", "k", without="empty"),
    Row("F.instance_norm(a, b.mul_(1), c, momentum=0.5, eps=0.01), b, c",
        "standardize(a, 2), (b + a.mean((0, 2))) / 2, (c + a.var(2, ddof=1).mean(0)) / 2",
        X3, "k", "k", without="empty gradients"),
]
# fmt: on
