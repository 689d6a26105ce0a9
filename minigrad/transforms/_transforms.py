"""The transforms, and which of them may run on a whole batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad import _C
from minigrad._C import Tensor, float32, get_default_dtype
from minigrad._data import as_tensor, from_numpy
from minigrad._data.limits import iinfo
from minigrad.nn import Module


@dataclass(eq=False)
class Compose:
    """Apply `transforms` one after another."""

    transforms: Sequence[Callable[[Any], Any]]

    def __call__(self, img: Any) -> Any:
        for transform in self.transforms:
            img = transform(img)
        return img


@dataclass(eq=False)
class Lambda:
    """Apply the function `lambd`."""

    lambd: Callable[[Any], Any]

    def __call__(self, img: Any) -> Any:
        return self.lambd(img)


@dataclass(eq=False)
class ToImage:
    """Copy a PIL image, or an `[H, W, C]` or `[H, W]` array, into a `[C, H, W]` tensor.

    A tensor stays as it is, except that `[H, W]` gains a channel.
    """

    def __call__(self, pic: Any) -> Tensor:
        if isinstance(pic, Tensor):
            return pic.unsqueeze(0) if pic.ndim == 2 else pic
        if hasattr(pic, "getbands"):  # a PIL image, told without importing PIL
            pic = np.asarray(pic.convert("L") if pic.mode == "1" else pic)
            pic = pic.astype(np.int32) if pic.itemsize == 2 else pic  # there is no uint16
        if not isinstance(pic, np.ndarray):
            raise TypeError(f"expected a PIL image or a NumPy array, got {type(pic).__name__}")
        if pic.ndim not in (2, 3):
            raise ValueError(f"expected an image of shape (H, W, C) or (H, W), got {pic.shape}")
        return from_numpy(np.atleast_3d(pic).transpose(2, 0, 1).copy())


@dataclass(eq=False)
class ToTensor:
    """Copy a PIL image, or an `[H, W, C]` or `[H, W]` array, into a `[C, H, W]` tensor.

    Bytes are scaled to floats in 0..1; other types keep their values. A data set's image is such a
    tensor already, and is not scaled again.
    """

    def __call__(self, pic: Any) -> Tensor:
        if not isinstance(pic, Tensor):
            image = ToImage()(pic)
            return image.to(get_default_dtype()) / 255 if image.dtype == _C.uint8 else image
        if not pic.is_floating_point() or pic.ndim < 3:
            raise TypeError(
                f"ToTensor: expected a PIL image, a NumPy array or a float (C, H, W) tensor, got a "
                f"{pic.dtype} tensor of shape {tuple(pic.shape)}; pass its numpy()"
            )
        return pic.to(get_default_dtype()) if pic.dtype == float32 else pic


@dataclass(eq=False)
class ToDtype:
    """Convert an image tensor to a float type, with an integer type's range scaled to 0..1."""

    dtype: _C.dtype
    scale: bool = False

    def __post_init__(self) -> None:
        # The other forms promise pixels in 0..255, which a data set's image no longer has.
        if not (self.scale and getattr(self.dtype, "is_floating_point", False)):
            raise NotImplementedError(f"{self}: only a float dtype with scale=True is supported")

    def __call__(self, image: Any) -> Tensor:
        if not isinstance(image, Tensor):
            raise TypeError(f"ToDtype: expected a tensor, got {type(image).__name__}; use ToImage")
        result = image.to(self.dtype)
        return result if image.is_floating_point() else result / iinfo(image.dtype).max


class Normalize(Module):
    """Compute `(image - mean) / std` for `[..., C, H, W]`, with one value, or one per channel."""

    def __init__(self, mean: Any, std: Any, inplace: bool = False) -> None:
        super().__init__()
        self.mean, self.std, self.inplace = mean, std, inplace

    def forward(self, tensor: Tensor) -> Tensor:
        """The normalized image or images."""
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            given = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"Normalize: expected a float tensor, got {given}; use ToTensor first")
        if tensor.ndim < 3:
            raise ValueError(f"Normalize: expected (..., C, H, W), got {tuple(tensor.shape)}")
        mean, std = (as_tensor(v, tensor.dtype, tensor.device) for v in (self.mean, self.std))
        if 0 in np.ravel(self.std.tolist() if isinstance(self.std, Tensor) else self.std):
            raise ValueError(f"Normalize: cannot divide by std={self.std}")
        mean, std = (v.reshape(-1, 1, 1) if v.ndim == 1 else v for v in (mean, std))
        if mean.ndim == 3 and len(mean) not in (1, tensor.shape[-3]):
            raise RuntimeError(f"Normalize: {len(mean)} means for {tensor.shape[-3]} channels")
        return (tensor if self.inplace else tensor.clone()).sub_(mean).div_(std)

    def extra_repr(self) -> str:
        """The mean and the deviation."""
        return f"mean={self.mean}, std={self.std}"


def takes_batches(transform: Any) -> bool:
    """Whether a batch comes out as its images would. Subclasses and hooks may do anything."""
    if type(transform) is Compose:
        return all(map(takes_batches, transform.transforms))
    if type(transform) is Normalize:
        return not transform._call_hooks
    return type(transform) in (ToDtype, ToImage, ToTensor)
