"""The MNIST handwritten digits."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from minigrad._C import Tensor, int64
from minigrad._data import from_numpy
from minigrad.datasets import _idx
from minigrad.utils.data.dataset import Dataset, _reads_like, _select_rows

_REMEDY = "replace it with a good copy, or pass download=True"


class MNIST(Dataset[tuple[Any, int]]):
    """Handwritten digits, by Yann LeCun, Corinna Cortes and Christopher Burges (CC BY-SA 3.0).

    An item is `(image, label)`: a float32 `[1, 28, 28]` tensor in 0..1, and an int.

    Args:
        root: A folder with the standard IDX files, gzipped or not, in itself or in `MNIST/raw`;
            or one of those files, which stands for its folder. The default is `minigrad` in the
            user's cache folder.
        train: Whether to load the 60,000 training images, or else the 10,000 test images.
        download: Whether to fetch the files, into `root/MNIST/raw`, if they are missing or damaged.
        transform: A function to apply to each item's image.

    Attributes:
        data: The pixels, uint8 `[N, 28, 28]`.
        targets: The labels, int64 `[N]`.
        mirrors: The addresses that a download tries, in order.
    """

    mirrors: ClassVar[Sequence[str]] = (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
    )
    # Of the decompressed bytes, since copies differ in how they were compressed.
    _sha256: ClassVar[Mapping[str, str]] = {
        "train-images-idx3-ubyte":
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "train-labels-idx1-ubyte":
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "t10k-images-idx3-ubyte":
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "t10k-labels-idx1-ubyte":
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    }  # fmt: skip

    def __init__(
        self,
        root: str | os.PathLike[str] | None = None,
        train: bool = True,
        download: bool = False,
        transform: Callable[[Tensor], Any] | None = None,
    ) -> None:
        if callable(download):
            raise TypeError("MNIST: the third argument is download; pass transform= by name")
        self.root = _cache_folder() if root is None else Path(root).expanduser()
        if self.root.is_file():
            if _idx.standard_name(self.root) not in self._sha256:
                raise ValueError(
                    f"MNIST: cannot read {self.root}: pass a folder that holds the IDX files "
                    f"{', '.join(self._sha256)}, gzipped or not"
                )
            self.root = self.root.parent
        self.train = train
        self.transform = transform
        self._split = "train" if train else "t10k"
        self._downloads = self.root / "MNIST" / "raw"
        self.data, self.targets = self._load_or_download() if download else self._load()

    @staticmethod
    def sample(train: bool = True) -> MNIST:
        """The first 6,000 training images or 1,000 test images, which come with the package."""
        return MNIST(Path(__file__).with_name("sample"), train)

    def __getitem__(self, index: Any) -> tuple[Any, int]:
        label = int(self.targets[index])
        image = self.data[index].unsqueeze(0).float() / 255
        return image if self.transform is None else self.transform(image), label

    def __len__(self) -> int:
        return len(self.data)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(root={str(self.root)!r}, train={self.train})"

    def _gather(self, indices: Sequence[Any]) -> list[Tensor] | None:
        if self.transform is not None or not _reads_like(self, MNIST):
            return None
        if (rows := _select_rows((self.data, self.targets), indices)) is None:
            return None
        pixels, labels = rows
        return [pixels.unsqueeze(1).float() / 255, labels.to(int64)]

    def _load(self) -> tuple[Tensor, Tensor]:
        images_path = self._find(f"{self._split}-images-idx3-ubyte")
        labels_path = self._find(f"{self._split}-labels-idx1-ubyte")
        images, labels = _read(images_path, (28, 28)), _read(labels_path, ())
        if len(images) != len(labels):
            raise ValueError(
                f"MNIST: {images_path} has {len(images)} images, but {labels_path} has "
                f"{len(labels)} labels; find the wrong file and {_REMEDY}"
            )
        if (largest := labels.numpy().max(initial=0)) > 9:
            raise ValueError(f"MNIST: {labels_path} has the label {largest}, no digit; {_REMEDY}")
        return images, labels.to(int64)

    def _find(self, name: str) -> Path:
        if path := _idx.find([self._downloads, self.root], name):
            return path
        problem = f"has no {name}, gzipped or not" if self.root.exists() else "does not exist"
        raise FileNotFoundError(
            f"MNIST: {self.root} {problem}; pass the folder that holds the files, or "
            "download=True, or use MNIST.sample()"
        )

    def _load_or_download(self) -> tuple[Tensor, Tensor]:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return self._load()
        from minigrad.datasets._download import download

        # Scripts often pass download=True for one split and count on getting both. Ours comes
        # last, so that an interrupted run leaves it missing and the next run finishes the job.
        for name in sorted(self._sha256, key=lambda name: name.startswith(self._split)):
            download(self.mirrors, self._downloads / f"{name}.gz", self._sha256[name])
        return self._load()


def _read(path: Path, item_shape: tuple[int, ...]) -> Tensor:
    try:
        return from_numpy(_idx.parse(path.read_bytes(), item_shape))
    except ValueError as problem:
        raise ValueError(f"MNIST: cannot read {path}: {problem}; {_REMEDY}") from None


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "minigrad"
