"""Batch normalization."""

from __future__ import annotations

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._data import DeviceLike
from minigrad._ops.creation import ones, zeros
from minigrad.nn._layers import Layer
from minigrad.nn.parameter import Parameter


class _BatchNorm(Layer):
    _shown = ("num_features", "eps", "momentum", "affine", "track_running_stats")
    _ranks: tuple[int, ...]

    weight: Parameter | None
    bias: Parameter | None
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike = None,
        dtype: _C.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        for name, fill in ("weight", ones), ("bias", zeros):
            values = fill(num_features, device=device, dtype=dtype)
            self.register_parameter(name, Parameter(values) if affine else None)
        for name, values in (
            ("running_mean", zeros(num_features, device=device, dtype=dtype)),
            ("running_var", ones(num_features, device=device, dtype=dtype)),
            ("num_batches_tracked", zeros((), device=device, dtype=_C.int64)),
        ):
            self.register_buffer(name, values if track_running_stats else None)

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in self._ranks:
            ranks = " or ".join(map(str, self._ranks))
            raise ValueError(
                f"{type(self).__name__}: expected {ranks} dimensions, got {tuple(input.shape)}"
            )
        mean, variance, count = self.running_mean, self.running_var, self.num_batches_tracked
        if self._training and not self.track_running_stats:
            mean = variance = count = None
        if not self._training or count is None:
            training = self._training or mean is None
            return _C._batch_norm(
                input, mean, variance, self.weight, self.bias, training, 0, self.eps
            )

        with _recording.updating():
            # Without a momentum, the statistics are the plain average over all batches.
            momentum = 1 / (count + 1).double() if self.momentum is None else self.momentum
        result = _C._batch_norm(
            input, mean, variance, self.weight, self.bias, True, momentum, self.eps
        )
        with _recording.updating():
            count.add_(1)
        return result


class BatchNorm1d(_BatchNorm):
    """Normalizes each channel of an (N, C) or (N, C, L) batch. See `functional.batch_norm`."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalizes each channel of an (N, C, H, W) batch. See `functional.batch_norm`."""

    _ranks = (4,)
