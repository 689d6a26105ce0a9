"""Normalization layers."""

from __future__ import annotations

from typing import Any

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._data import DeviceLike
from minigrad._ops.creation import ones, zeros
from minigrad._ops.shapes import differ
from minigrad.nn import functional as F
from minigrad.nn import init
from minigrad.nn._layers._base import Layer
from minigrad.nn.functional._arguments import Sizes, repeated
from minigrad.nn.parameter import Parameter

__all__ = [
    "BatchNorm1d", "BatchNorm2d", "GroupNorm", "InstanceNorm1d", "InstanceNorm2d", "LayerNorm",
    "RMSNorm",
]  # fmt: skip


class _Norm(Layer):
    weight: Parameter | None
    bias: Parameter | None

    def __init__(self, shape: Sizes, wanted: dict[str, bool], **options: Any) -> None:
        super().__init__()
        for name in wanted:
            values = (ones if name == "weight" else zeros)(shape, **options)
            self.register_parameter(name, Parameter(values) if wanted[name] else None)

    def reset_parameters(self) -> None:
        """Set the weight to ones, and the bias to zeros."""
        for name, fill in ("weight", init.ones_), ("bias", init.zeros_):
            if (parameter := getattr(self, name, None)) is not None:
                fill(parameter)


class LayerNorm(_Norm):
    """Normalizes the last dimensions, of this shape, then scales and shifts each element."""

    _shown = (
        "{normalized_shape}, eps={eps}, elementwise_affine={elementwise_affine}, bias={has_bias}"
    )

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: _C.dtype | None = None,
    ) -> None:
        wanted = {"weight": elementwise_affine, "bias": elementwise_affine and bias}
        super().__init__(normalized_shape, wanted, device=device, dtype=dtype)
        self.normalized_shape = repeated(normalized_shape, 1)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Norm):
    """As `LayerNorm`, without subtracting the mean and without a bias."""

    _shown = "{normalized_shape}, eps={eps}, elementwise_affine={elementwise_affine}"

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: DeviceLike = None,
        dtype: _C.dtype | None = None,
    ) -> None:
        super().__init__(
            normalized_shape, {"weight": elementwise_affine}, device=device, dtype=dtype
        )
        self.normalized_shape = repeated(normalized_shape, 1)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Norm):
    """Normalizes each group of channels in each sample, then scales and shifts each channel."""

    _shown = "{num_groups}, {num_channels}, eps={eps}, affine={affine}, bias={has_bias}"

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: DeviceLike = None,
        dtype: _C.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(
                f"GroupNorm: {num_groups} groups do not divide {num_channels} channels"
            )
        wanted = {"weight": affine, "bias": affine and bias}
        super().__init__(num_channels, wanted, device=device, dtype=dtype)
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _TrackingNorm(_Norm):
    _shown = (
        "{num_features}, eps={eps}, momentum={momentum}, affine={affine}, bias={has_bias}, "
        "track_running_stats={track_running_stats}"
    )
    _version = 2  # PyTorch's, since it has `num_batches_tracked`
    _ranks: tuple[int, ...]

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
        *,
        bias: bool = True,
    ) -> None:
        wanted = {"weight": affine, "bias": affine and bias}
        super().__init__(num_features, wanted, device=device, dtype=dtype)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        for name, values in (
            ("running_mean", zeros(num_features, device=device, dtype=dtype)),
            ("running_var", ones(num_features, device=device, dtype=dtype)),
            ("num_batches_tracked", zeros((), device=device, dtype=_C.int64)),
        ):
            self.register_buffer(name, values if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Forget all batches."""
        for name, value in ("running_mean", 0), ("running_var", 1), ("num_batches_tracked", 0):
            if (buffer := getattr(self, name)) is not None:
                init.constant_(buffer, value)

    def reset_parameters(self) -> None:
        """Set the weight to ones and the bias to zeros, and forget all batches."""
        super().reset_parameters()
        self.reset_running_stats()

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim not in self._ranks:
            ranks = " or ".join(map(str, self._ranks))
            raise ValueError(
                f"{type(self).__name__}: expected {ranks} dimensions, got {tuple(input.shape)}"
            )


class _BatchNorm(_TrackingNorm):
    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        mean, variance, count = self.running_mean, self.running_var, self.num_batches_tracked
        if self._training and not self.track_running_stats:
            mean = variance = count = None
        operands = input, mean, variance, self.weight, self.bias
        if not self._training or count is None:
            return _C._batch_norm(*operands, self._training or mean is None, 0, self.eps)

        with _recording.updating():
            # Without a momentum, the statistics are the plain average over all batches.
            momentum = 1 / (count + 1).double() if self.momentum is None else self.momentum
        result = _C._batch_norm(*operands, True, momentum, self.eps)
        with _recording.updating():
            count.add_(1)
        return result


class BatchNorm1d(_BatchNorm):
    """Normalizes each channel of an (N, C) or (N, C, L) batch. See `functional.batch_norm`."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalizes each channel of an (N, C, H, W) batch. See `functional.batch_norm`."""

    _ranks = (4,)


class _InstanceNorm(_TrackingNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: DeviceLike = None,
        dtype: _C.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        settings = eps, momentum, affine, track_running_stats
        super().__init__(num_features, *settings, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        batch = input if input.ndim == self._ranks[-1] else input.unsqueeze(0)
        if self.affine and differ(batch.shape[1:2], [self.num_features]):
            raise ValueError(
                f"{type(self).__name__}: expected {self.num_features} channels, got {input.shape}"
            )
        state = self.running_mean, self.running_var, self.weight, self.bias
        own_statistics = not self.track_running_stats or self._training
        result = F.instance_norm(batch, *state, own_statistics, self.momentum or 0.0, self.eps)
        return result if batch is input else _C._as_new(result.squeeze(0))


class InstanceNorm1d(_InstanceNorm):
    """Normalizes each channel of each (C, L) sample. See `functional.instance_norm`."""

    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """Normalizes each channel of each (C, H, W) sample. See `functional.instance_norm`."""

    _ranks = (3, 4)
