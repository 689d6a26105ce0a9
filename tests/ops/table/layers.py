"""Convolution, pooling and normalization."""

from ops.rows import Row, positive, sweep
from ops.sizes import BLOCKS, CONVOLUTIONS, FEW_CONVOLUTIONS, IMAGES, NORMS, POOLS, X3, X


def convolution(window, sizes=FEW_CONVOLUTIONS, **options):
    settings = ", ".join(f"{name}={value}" for name, value in options.items())
    arguments = f"(a, b, c, {settings})"
    return Row(
        "F.conv2d" + arguments, "conv" + arguments, IMAGES, f"j c {window}", "j", sizes=sizes
    )


def pooling(settings, ceil=False):
    code = f"F.max_pool2d(a, {settings}, ceil_mode={ceil}, return_indices=True)"
    return Row(code, f"pool(a, {settings}, ceil={ceil})", IMAGES, sizes=POOLS)


# fmt: off
ROWS = [
    convolution("3 3", CONVOLUTIONS, padding=1),
    convolution("1 1", CONVOLUTIONS, padding=0),
    convolution("5 5", stride=1),
    convolution("3 3", stride=2, padding=1),
    convolution("2 4", stride=3, padding=(0, 3)),
    convolution("1 1", stride=(2, 1), padding=2),
    convolution("3 2", stride=(1, 2), padding=2, dilation=(2, 3)),
    Row("F.conv2d(a, b, None, 2, 1, 1, 3)", "conv(a, b, None, 2, 1, 1, 3)",
        "n 6 h w", "27 2 3 3", sizes=sweep("h w", (30, 33))),
    Row("F.conv2d(a, b, padding=1, groups=18)", "conv(a, b, padding=1, groups=18)",
        "n 18 h w", "18 1 3 3", sizes=sweep("h w", (30, 33))),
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
]
# fmt: on
