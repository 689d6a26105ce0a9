"""What custom layers call to turn a size into one for each dimension."""

from minigrad.nn.functional import _arguments


def _single(x: _arguments.Sizes) -> tuple[int, ...]:
    return _arguments.repeated(x, 1)


def _pair(x: _arguments.Sizes) -> tuple[int, ...]:
    return _arguments.repeated(x, 2)


def _triple(x: _arguments.Sizes) -> tuple[int, ...]:
    return _arguments.repeated(x, 3)
