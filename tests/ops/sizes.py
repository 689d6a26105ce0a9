"""The dtypes and shapes that rows share, and the sizes around the kernels' thresholds."""

from ops.rows import INTEGERS, NUMBERS, sweep

ALL, BITS = (*NUMBERS, "bool"), (*INTEGERS, "bool")
X, X3, IMAGES = "n k", "n k j", "n c h w"


def around(*thresholds):
    return [size + step for size in thresholds for step in (-1, 0, 1)]


# Vectors hold 2 to 16 elements, tiles 1024, and tasks 16384.
LENGTHS = (1, 2, *around(4, 8, 16), 33, 65, *around(1024), 16383, 16385, 32769)
LINES = sweep("n k", *[(1, k) for k in LENGTHS], (70, 15), (33, 31), (1001, 1000))
# Rows under 16 are short, and transposes go by 32 x 32.
BLOCKS = sweep("n k", *[(69, k) for k in (1, 2, *around(16, 32))], (3, 1025), (1100, 31), (513, 65))
# Sums flush every 128 vectors or 32 rows, take 1024 outputs at a time, and split from 65536.
SUMS = sweep(
    "n k",
    *[(2, k) for k in (1, *around(16), 255, 257, 513, *around(1024), 2049, 65535, 65537)],
    *[(n, 5) for n in (1, *around(32), 1025, 26215)],
    (33, 2100),
    (1001, 1000),
)
SOFTMAXES = sweep("n k", *[(19, k) for k in (*range(1, 19), 33, 1025)], (4099, 10), (257, 300))
GATHERS = sweep("n k j", (1, 1, 1), (3, 17, 33), (9, 3641, 5), (9, 5, 3641), (300, 11, 300))
DRAWS = sweep("n k", *[(1, k) for k in (1, 17, *around(1024, 16384))], (1001, 1000))
UPDATES = sweep("n k", *[(1, k) for k in (1, 7, 17, 1025, *around(8192))], (301, 300))
# Strips of 6 rows and panels of 4 to 64 columns; depth blocks of 256 and 1024; packing from 17 rows
# and 32 KB, and strip by strip from 1 KB of columns; B streams from 1 MB; shares of 512 or more of
# the depth; threads from about 2^19 multiply-adds. B is held up to a depth of 4.
PRODUCTS = sweep(
    "n k j",
    *[(n, 9, 19) for n in (1, 2, *around(6), 12, 13)],
    *[(7, 5, j) for j in (1, 2, *around(4, 8, 16, 32, 64), 97, 129)],
    *[(17, k, 33) for k in (1, *around(256, 1024))],
    *[(8, k, j) for k, j in ((1, 2), (2, 4), (3, 3), (4, 2), (4, 8), (4, 16), (4, 17))],
    (16, 130, 65),
    (17, 130, 65),
    (64, 64, 127),
    (64, 64, 129),
    (1, 1100, 500),
    (500, 1100, 1),
    (301, 270, 290),
    (53, 200, 520),
    (70, 150, 3),
    (3, 40000, 2),
    (19, 2100, 21),
)
# Blocks of 128 to 640 pixels or of whole images up to 1024, panels of filters, splits of the
# filters from 96, and mirrored input gradients from 512 pixels.
CONVOLUTIONS = sweep(
    "n c j h w",
    *[(2, 3, j, 6, 7) for j in (1, 3, 7, 8, 9, 16, 17, 24, 33, 65)],
    *[(1, 17, j, 5, 5) for j in (*around(96), 200)],
    (1, 1, 6, 13, 13),
    (1, 2, 5, 27, 28),
    (1, 2, 3, 7, 73),
    (1, 2, 3, 32, 33),
    (3, 2, 210, 14, 15),
    (3, 33, 20, 15, 14),
    (17, 8, 32, 28, 28),
)
FEW_CONVOLUTIONS = sweep("n c j h w", (1, 1, 1, 5, 5), (2, 9, 17, 13, 12), (5, 4, 34, 30, 29))
# From 8 channels, in blocks of 8 to 256, and tiles of 3072 input pixels or fewer.
DEPTHWISE = sweep("n h w", (1, 5, 5), (2, 7, 9), (2, 61, 53), (1, 5, 700))
POOLS = sweep(
    "n c h w",
    *[(2, 3, 5, w) for w in (5, 8, 9, 16, 18, 31, 32, 35, 66)],
    *[(2, c, 5, 6) for c in (1, 8, 17, 33)],
    *[(2, 3, 4, w) for w in (2, 6, 14, 34)],
    (9, 20, 28, 28),
)
NORMS = sweep("n c h w", (2, 1, 1, 3), (3, 17, 1, 1), (2, 33, 3, 11), (33, 5, 32, 33))
