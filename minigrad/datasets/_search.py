"""Finding one split's images and labels among a user's files.

Content says what a file is. Its name says what content cannot: the split, and which files pair up.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sized
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from minigrad.datasets import _arrays, _csv, _labels
from minigrad.datasets._archives import ZIP_MAGIC, File
from minigrad.datasets._csv import Table

_REMEDY = "replace it with a good copy, or pass the right file, or a folder and download=True"
_TRAIN_SIZE, _TEST_SIZE = 60_000, 10_000
# The data sets share file names and shapes, but not how each published split's labels begin.
_FIRST_LABELS = {
    (5, 0, 4, 1, 9, 2, 1, 3, 1, 4): ("MNIST", "train"),
    (7, 2, 1, 0, 4, 1, 4, 9, 5, 9): ("MNIST", "test"),
    (9, 0, 0, 3, 0, 2, 7, 2, 5, 5): ("FashionMNIST", "train"),
    (9, 2, 1, 1, 6, 1, 4, 6, 5, 7): ("FashionMNIST", "test"),
}
_SPLITS = {"train": "train", "test": "test", "t10k": "test"}
_ROLES = {"image": "images", "x": "images", "label": "labels", "target": "labels", "y": "labels"}
_FORMAT_WORDS = {"idx", "ubyte", "gz", "zip", "npz", "npy", "csv", "tsv", "xlsx"}
_PLAIN_WORDS = {*_SPLITS, *_ROLES, *_FORMAT_WORDS, "s", "ing"}
# Only folders named with these are entered, since other data sets use MNIST's file names too.
_FOLDER_WORDS = {*_PLAIN_WORDS, "mnist", "fashion", "raw"}
# Held-out images, a model's guesses and unfinished downloads, all of which look like a split.
_NO_SPLIT = re.compile(
    r"^(.*[\W_])?(val(id(ation)?)?|pred[a-z]*)([\W_]|$)|submission|\.(part|crdownload)$"
)
_NO_DATA = re.compile(r"\.(png|jpe?g|svg|pdf|py|ipynb)$")
_STANDARD_NAME = re.compile(r"(train|t10k)-(images.idx3|labels.idx1)-ubyte(\.gz)?", re.IGNORECASE)


class Split(NamedTuple):
    source: str
    images: NDArray[np.uint8]
    labels: NDArray[np.int64]  # -1 where there are none

    def equals(self, other: Split) -> bool:
        has_same_labels = np.array_equal(self.labels, other.labels)
        return has_same_labels and np.array_equal(self.images, other.images)

    def is_named_for(self, dataset: str) -> bool:
        return _owner(Path(self.source).name) == dataset

    def published_as(self, start: int = 0) -> tuple[str | None, str | None]:
        """The data set and the split whose labels begin as these do from `start` on."""
        return _FIRST_LABELS.get(tuple(self.labels[start : start + 10]), (None, None))


class _Found(NamedTuple):
    file: File
    split: str | None
    role: str | None  # "labels", or "images", which includes tables
    format: str | None = None
    problem: str | None = None

    def read(self) -> Table:
        try:
            if self.problem:
                raise ValueError(self.problem)
            if self.format == "CSV":
                table = (_csv.parse if self.role == "images" else _labels.parse)(self.file)
            else:
                array = _arrays.parse(self.file)
                table = Table(array, None) if self.role == "images" else Table(None, array)
            pixels = table.images
            if pixels is not None and self.format != "IDX" and pixels.max(initial=0) == 1:
                raise ValueError("its pixels are all 0 or 1, as if scaled (multiply them by 255)")
            return table
        except ValueError as problem:
            raise ValueError(f"cannot read {self.file.path}: {problem}; {_REMEDY}") from None


def stands_alone(root: Path) -> bool:
    """Whether `root` is a file, and not the images or labels of a pair, which needs its folder."""
    if not root.is_file() or _STANDARD_NAME.fullmatch(root.name):
        return False
    found = _identify(File.at(root), None)
    return found.format not in _arrays.MAGICS and (found.format, found.role) != ("CSV", "labels")


def _held_out_as(path: Path) -> str | None:
    """Which kind of file that is no split the name says this is, such as "val"."""
    match = _NO_SPLIT.search(path.name.lower())
    return (match[2] or match[0])[:3] if match else None


def _survey(paths: list[Path], root: Path, dataset: str) -> tuple[list[_Found], list[str]]:
    """What these files are, and why any that might serve is left out."""
    folder = root.parent if root.is_file() else root
    found, doubts, asked_for = [], [], _held_out_as(root) if root.is_file() else None
    for file, problem in _unpacked(paths):
        if _held_out_as(file.path) not in (None, asked_for):
            continue
        names = file.path.relative_to(folder).parts[::-1]
        splits = (*(_meaning(name, _SPLITS) for name in names), _SPLITS.get(folder.name.lower()))
        item = _identify(file, next(filter(None, splits), None), problem)
        owner = next(filter(None, map(_owner, names)), dataset)
        if owner == dataset:
            found.append(item)
        elif item.role or (root.is_file() and paths == [root]):
            doubts.append(f"{file.path} is named for {owner}: use that, or rename the file")
    return found, doubts


def load(root: Path, dataset: str, train: bool) -> Split:
    """The split that `root` holds. FileNotFoundError means that no file comes close."""
    wanted, alone = "train" if train else "test", stands_alone(root)
    folder = root.parent if root.is_file() else root
    found, doubts = _survey([root] if alone else list(_walk(folder, dataset)), root, dataset)

    @functools.cache
    def nearby() -> list[_Found]:
        """Where to look for labels that the file of the images lacks."""
        return _survey(list(_walk(folder, dataset)), root, dataset)[0] if alone else everything

    everything, given = found, next((f for f in found if f.file.path == root), None)
    if given and given.format in {f.format for f in found if f.format and f.role == "images"}:
        found = [f for f in found if f.format in (given.format, None)]

    for split in (None,) if given and not given.split else (wanted, None):
        peers, chosen = [f for f in found if f.split == split], None
        for images in _best(peers, "images", root):
            for result in _labelled(images, nearby, root):
                if not split and len(result.images) == _TRAIN_SIZE + _TEST_SIZE:
                    result = _part_of_both(result, train)
                elif not split and (len(result.images) == _TEST_SIZE) == train:
                    doubts.append(
                        f"{result.source} is not named for a split, and its size suggests "
                        f'train={not train}: pass that, or put "{wanted}" in its name'
                    )
                    continue
                if chosen and not chosen.equals(result):
                    raise ValueError(
                        f"{chosen.source} and {result.source} differ, and either could be the "
                        f"{wanted} split; pass one as root, or name them for their splits"
                    )
                chosen = result
        if chosen:
            return chosen
        _refuse_damaged(peers, alone)
        if given and given.split:
            break
    if alone and (other := next((f for f in found if f.split and f.role == "images"), None)):
        doubts.append(f"{other.file.path} is named for the other split: pass train={not train}")
    if doubts or alone:
        raise ValueError("; ".join([f"{root} has no {wanted} split", *doubts[:2]]))
    name = f"{'train' if train else 't10k'}-images-idx3-ubyte"
    problem = f"has no {name}, nor its .npz or CSV" if root.exists() else "does not exist"
    raise FileNotFoundError(f"{folder} {problem}")


def _part_of_both(both: Split, train: bool) -> Split:
    """One split of a file that has them one after the other, as OpenML's does."""
    if both.published_as(_TRAIN_SIZE)[1] != "test":
        raise ValueError(
            f"{both.source} is as large as both splits, but the test split is not its end; to "
            'read it whole, put "train" in its name'
        )
    rows = slice(_TRAIN_SIZE) if train else slice(_TRAIN_SIZE, None)
    return Split(both.source, both.images[rows].copy(), both.labels[rows])


def _labelled(images: _Found, nearby: Callable[[], list[_Found]], root: Path) -> Iterator[Split]:
    """The images with each set of labels that may be theirs."""
    path, table = images.file.path, images.read()
    pixels = cast(NDArray[np.uint8], table.images)
    if table.labels is not None:
        yield Split(str(path), pixels, table.labels.astype(np.int64))
        return
    peers = [f for f in nearby() if f.split == images.split]
    # Labels in another format belong to its images, unless the name says that these are a half.
    is_half = _meaning(path.name, _ROLES) == "images"
    taken = {f.format for f in peers if f.role == "images" and not is_half} - {images.format, None}
    free = [f for f in nearby() if f.format not in taken]
    partners = _best([f for f in free if f.split == images.split], "labels", root, images)
    if not partners and images.split == "train" and images.format == "CSV":
        unsplit = [f for f in free if not f.split and f.format == "CSV"]
        partners = _best(unsplit, "labels", root, images)
    if not partners and images.format == "CSV":
        others = [f for f in free if None in (f.split, images.split) or f.split == images.split]
        _refuse_possible_labels(others, images, len(pixels))
        yield Split(str(path), pixels, np.full(len(pixels), -1, np.int64))
        return
    if not partners:
        _refuse_damaged(peers, False)
        name = f"{'t10k' if images.split == 'test' else 'train'}-labels-idx1-ubyte"
        raise FileNotFoundError(f"{path.parent} has no {name}, nor other labels for {path.name}")
    paired = False
    for partner in partners:
        if len(targets := _labels_in(partner, table)) == len(pixels):
            paired = True
            yield Split(f"{path} with {partner.file.path.name}", pixels, targets.astype(np.int64))
    if not paired:
        header = partner.read().header[:30]
        hint = f" after the header {header!r}" if header else ""
        if partner.format == "CSV" and not header and len(targets) == len(pixels) + 1:
            hint = " (if its first line is a header, delete that)"
        raise ValueError(
            f"{path} has {len(pixels)} images, but {partner.file.path} has {len(targets)} labels"
            f"{hint}; find the wrong file and {_REMEDY}"
        )


def _labels_in(partner: _Found, images: Table) -> NDArray[np.uint8]:
    table = partner.read()
    labels, count = cast(NDArray[np.uint8], table.labels), len(cast(Sized, images.images))
    # pandas calls a column without a name 0, which only the images' header tells from a label.
    if images.header and partner.format == "CSV" and not table.header:
        labels = labels[1:] if len(labels) == count + 1 and labels[0] == 0 else labels
    if table.ids is not None and images.ids is not None:
        ours, theirs = images.ids.tolist(), table.ids.tolist()
        if ours != theirs and sorted(ours) == sorted(theirs):
            raise ValueError(
                f"{partner.file.path} has the ids of the images in another order; sort both by them"
            )
    return labels


def _refuse_possible_labels(found: list[_Found], images: _Found, count: int) -> None:
    """Images go without labels only if no file looks like theirs, by its name or its content."""
    for item in found:
        name = item.file.path.name
        is_named = _meaning(name, _ROLES) == "labels" and not _NO_DATA.search(name.lower())
        if item.problem and is_named and item.split == images.split:
            item.read()
        if item.role != "images" and _labels.count_in(item.file) in (count, count + 1):
            split = images.split or item.split or "train"
            raise ValueError(
                f"{images.file.path} has no labels, and {name} may hold them; if so, call the two "
                f"x_{split}{images.file.path.suffix} and y_{split}{item.file.path.suffix}, and if "
                "not, move it away"
            )


def _best(found: list[_Found], role: str, root: Path, images: _Found | None = None) -> list[_Found]:
    """The files in this role that have the strongest claim, all of which must agree."""

    def claim(item: _Found) -> tuple[bool, ...]:
        path, partner = item.file.path, images.file.path if images else root
        has_partner = not partner.is_dir()
        return (
            path == root,
            images is not None and item.format in (images.format, None),
            has_partner and _words(path.name) - _PLAIN_WORDS == _words(partner.name) - _PLAIN_WORDS,
            path.match("raw/*-ubyte.gz"),  # a download, which replaces a damaged copy
            has_partner and path.parent == partner.parent,
            # Kaggle's Fashion-MNIST has the published files beside a CSV in another order.
            bool(_STANDARD_NAME.fullmatch(path.name)),
        )

    candidates = [item for item in found if item.role == role]
    strongest = max(map(claim, candidates), default=None)
    return [item for item in candidates if claim(item) == strongest]


def _refuse_damaged(found: list[_Found], is_any_ours: bool) -> None:
    """Raise for an unreadable file whose name suggests that it was meant."""
    for item in found:
        words = _words(item.file.path.name)
        is_ours = words & _FORMAT_WORDS and (item.split or words & _FOLDER_WORDS - _FORMAT_WORDS)
        if item.problem and (is_any_ours or is_ours):
            item.read()


def _identify(file: File, split: str | None, problem: str | None = None) -> _Found:
    role = _meaning(file.path.name, _ROLES)
    try:
        if problem:
            raise ValueError(problem)
        with file.open() as stream:
            head = stream.read(1 << 17)
        for form, magic in _arrays.MAGICS.items():
            if head.startswith(magic):
                shape = _arrays.read_header(head).shape
                return _Found(file, split, _arrays.role_of(shape, role), form)
        if _csv.is_table(head):
            return _Found(file, split, "images", "CSV")
        if role == "labels" and _labels.is_column(head):
            return _Found(file, split, role, "CSV")
        if head[:64].lstrip().startswith(b"<"):
            raise ValueError("it is a web page")
        if head[257:262] == b"ustar" or head.startswith(ZIP_MAGIC):
            raise ValueError("it is a tar archive, or a zip inside another file (unpack it first)")
        kinds = "an IDX file of bytes, a NumPy file, or a CSV with rows of 784 pixels"
        kinds += " or a column of labels in 0..9" * (role == "labels")
        raise ValueError(f"it is not {kinds}" if head else "it is empty")
    except ValueError as error:
        is_standard = _STANDARD_NAME.fullmatch(file.path.name)
        return _Found(file, split, role if is_standard else None, None, str(error))


def _walk(folder: Path, dataset: str, depth: int = 3) -> Iterator[Path]:
    for path in sorted(folder.glob("[!.]*")):
        if path.is_file():
            yield path
        elif depth and _is_worth_entering(path.name, dataset):
            yield from _walk(path, dataset, depth - 1)


def _unpacked(paths: list[Path]) -> Iterator[tuple[File, str | None]]:
    """Each file or its members, with what is wrong with an archive that does not open."""
    for file in map(File.at, paths):
        try:
            yield from ((member, None) for member in file.members())
        except ValueError as problem:
            yield file, str(problem)


def _words(name: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    known = r"[xy](?=train|test)|t10k|train|test|image|label|target|mnist|fashion"
    return set(re.findall(known + r"|[^\W\d_]+", spaced))


def _meaning(name: str, meanings: Mapping[str, str]) -> str | None:
    said = {meanings[word] for word in _words(name) & meanings.keys()}
    return said.pop() if len(said) == 1 else None


def _owner(name: str) -> str | None:
    if re.search(r"fashion|(?<![a-z])f[-_]?mnist", name.lower()):
        return "FashionMNIST"
    match = re.search(r"((?<![a-z])([ekq]|(not|sign|kannada|dig)[-_ ]?))?mnist", name.lower())
    return match[0].upper() if match else None


def _is_worth_entering(name: str, dataset: str) -> bool:
    words = _words(name) - {"data", "dataset", "in"}
    return bool(words) and words <= _FOLDER_WORDS and _owner(name) in (dataset, None)
