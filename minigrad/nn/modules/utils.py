"""What custom layers call to turn a size into one for each dimension."""

from minigrad.nn.functional._arguments import Sizes, repeated


def _single(x: Sizes) -> tuple[int, ...]:
    return repeated(x, 1)


def _pair(x: Sizes) -> tuple[int, ...]:
    return repeated(x, 2)
