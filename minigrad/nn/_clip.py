"""PaddlePaddle's clipping rules, for `optimizer.minimize(loss, grad_clip=...)`."""

from __future__ import annotations

from collections.abc import Iterable

from minigrad import _C
from minigrad._C import Tensor
from minigrad._data import CPU
from minigrad._ops.creation import zeros
from minigrad._ops.reductions import shrunk_norm
from minigrad._system.validation import POSITIVE, check
from minigrad.autograd import no_grad


def wide_norm(grads: list[Tensor], order: float) -> Tensor:
    """The norm of all elements, on the device of the first. It may not fit less than float64."""
    pairs = [shrunk_norm(g, order, None, False, _C.float64) for g in grads if 0 not in g.shape]
    if not pairs:
        return zeros((), dtype=_C.float64, device=grads[0].device if grads else CPU)
    device = pairs[0][0].device
    # Only the norm of a float64 tensor can have been shrunk.
    shrinks = any(grad.dtype is _C.float64 for grad in grads)
    norms = [_C._transfer(size / factor if shrinks else size, device) for size, factor in pairs]
    size, factor = shrunk_norm(_C.stack(norms), order, None, False)
    return size / factor


def limited(grad: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    return _C.minimum(_C.maximum(grad, low), high)


class _Clip:
    """Its limits cannot be assigned, since a program holds them as constants."""

    @no_grad()
    def __call__(
        self, params_grads: Iterable[tuple[Tensor, Tensor]]
    ) -> list[tuple[Tensor, Tensor]]:
        """The pairs with new gradients, but for parameters whose `need_clip` is False."""
        pairs = list(params_grads)
        chosen = [
            i for i, (p, g) in enumerate(pairs) if g is not None and getattr(p, "need_clip", True)
        ]
        for i, grad in zip(chosen, self._clipped([pairs[i][1] for i in chosen]), strict=True):
            pairs[i] = pairs[i][0], grad
        return pairs

    def _clipped(self, grads: list[Tensor]) -> list[Tensor]:
        raise NotImplementedError


class _ClipNorm(_Clip):
    def __init__(self, clip_norm: float) -> None:
        check(self, "clip_norm", clip_norm, POSITIVE)
        self._clip_norm = float(clip_norm)

    @property
    def clip_norm(self) -> float:
        """The largest norm that is left as it is."""
        return self._clip_norm

    def _scaled_together(self, grads: list[Tensor]) -> list[Tensor]:
        scale = self._clip_norm / _C.maximum(wide_norm(grads, 2), self._clip_norm)
        return [(grad * _C._transfer(scale, grad.device)).to(grad.dtype) for grad in grads]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._clip_norm})"


class ClipGradByGlobalNorm(_ClipNorm):
    """Scales all gradients alike, so that their joint norm is at most `clip_norm`."""

    def _clipped(self, grads: list[Tensor]) -> list[Tensor]:
        return self._scaled_together(grads)


class ClipGradByNorm(_ClipNorm):
    """Scales each gradient by itself, so that its norm is at most `clip_norm`."""

    def _clipped(self, grads: list[Tensor]) -> list[Tensor]:
        return [self._scaled_together([grad])[0] for grad in grads]


class ClipGradByValue(_Clip):
    """Moves each element into the range from `min`, by default `-max`, to `max`."""

    def __init__(self, max: float, min: float | None = None) -> None:
        self._min, self._max = float(-max if min is None else min), float(max)
        if not self._min <= self._max:
            raise ValueError(f"ClipGradByValue: the range from {self._min} to {max} is empty")

    @property
    def max(self) -> float:
        """The upper limit."""
        return self._max

    @property
    def min(self) -> float:
        """The lower limit."""
        return self._min

    def _clipped(self, grads: list[Tensor]) -> list[Tensor]:
        return [limited(grad, self._min, self._max) for grad in grads]

    def __repr__(self) -> str:
        return f"ClipGradByValue(max={self._max}, min={self._min})"
