"""Data as people have it: each form gives the same arrays, or a message that names the cause."""

import gzip
import io
import random
import struct
import tarfile
import tracemalloc
import zipfile
from functools import partial

import numpy as np
import pytest
from test_datasets import DIGITS, FILES, IMAGES, LABELS, PIXELS, assert_holds_both_splits, idx

import minigrad
from minigrad.datasets import MNIST, FashionMNIST
from minigrad.nn.functional import cross_entropy
from minigrad.utils.data import DataLoader

NAMES = [f"pixel{i}" for i in range(784)]
HEADER = ["label", *NAMES]
ROWS = np.column_stack([DIGITS, PIXELS.reshape(8, 784)]).tolist()
TRAIN, TEST = ROWS[:5], ROWS[5:]
ARRAYS = {"x_train": PIXELS[:5], "y_train": DIGITS[:5], "x_test": PIXELS[5:], "y_test": DIGITS[5:]}


def csv(rows, delimiter=",", end="\n", cell="{}", encoding="utf-8"):
    lines = (delimiter.join(map(cell.format, row)) + end for row in rows)
    return "".join(lines).encode(encoding)


def saved(save, *args, **arrays):
    save(buffer := io.BytesIO(), *args, **arrays)
    return buffer.getvalue()


def npz(save=np.savez, **changes):
    return saved(save, **ARRAYS | changes)


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return buffer.getvalue()


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).unlink(missing_ok=True)  # overwriting makes some file systems flush
        (root / name).write_bytes(content)
    return root


def tables(train="train.csv", test="test.csv"):
    return {train: csv([HEADER, *TRAIN]), test: csv([HEADER, *TEST])}


def renamed(*names):
    return dict(zip(names, FILES.values(), strict=True))


def changed(rows, row, column, value):
    rows = [list(row) for row in rows]
    rows[row][column] = value
    return rows


FOLDERS = {
    "keras": {"mnist.npz": npz()},
    "keras, compressed and without its suffix": {"data": npz(np.savez_compressed)},
    "flat floats and wide labels": {
        "mnist.npz": npz(x_train=PIXELS[:5].reshape(5, 784) * 1.0, y_test=DIGITS[5:].astype(">i8"))
    },
    "column-major": {"mnist.npz": npz(x_train=np.asfortranarray(PIXELS[:5].reshape(5, 784)))},
    "with a channel": {"mnist.npz": npz(x_train=PIXELS[:5, ..., None], y_train=DIGITS[:5, None])},
    "npy": {f"{name}.npy": saved(np.save, array) for name, array in ARRAYS.items()},
    "npy from Python 2": {
        f"{name}.npy": saved(np.save, array).replace(b"28, 28), }  ", b"28L, 28L), }")
        for name, array in ARRAYS.items()
    },
    "npy of version 3": {
        f"{name}.npy": saved(partial(np.lib.format.write_array, version=(3, 0)), array)
        for name, array in ARRAYS.items()
    },
    "a zipped npz": {"archive.zip": zipped({"mnist.npz": npz()})},
    "kaggle": tables() | {"sample_submission.csv": b"ImageId,Label\n1,0\n"},
    "mnist_train": tables("mnist_train.csv", "mnist_test.csv"),
    "a folder for each table": tables("train.csv/train.csv", "test.csv/test.csv"),
    "gzipped tables": {f"{name}.gz": gzip.compress(data) for name, data in tables().items()},
    "a zip for each table": {f"{n}.zip": zipped({n: data}) for n, data in tables().items()},
    "one zip, from a Mac": {"digits.zip": zipped(tables() | {"__MACOSX/._train.csv": b"\0\5"})},
    "zipped gzipped idx": {
        "a.zip": zipped({n + ".gz": gzip.compress(c) for n, c in FILES.items()})
    },
    "other idx names": renamed("TrainImages.idx", "TrainLabels.idx", "test_x.bin", "test_y.bin"),
    "idx without roles": renamed("train1", "train2", "testing (1)", "testing (2)"),
    "a folder for each split": renamed("train/images", "train/labels", "test/a", "test/b"),
    "copies that agree": tables() | {"mnist.npz": npz()},
    "published files beside a shuffled table": FILES | {"train.csv": csv(TRAIN[::-1])},
    "other files": tables() | {"train.py": b"pass", "train_labels.png": b"\x89PNG", "x.zip": b""},
    "xtrain": {"mnist.npz": saved(np.savez, **{k.replace("_", ""): v for k, v in ARRAYS.items()})},
    "tensorflow's folder": {f"MNIST_data/{name}": content for name, content in FILES.items()},
    "renamed by a browser": tables() | tables("train (1).csv", "test (1).csv"),
    "an unfinished download": tables() | {"train (1).csv.crdownload": csv(TRAIN)[:-900]},
    "hidden files in a zip": {"a.zip": zipped(tables("./train.csv") | {".old/train": csv(TEST)})},
    "other arrays": {
        "mnist.npz": npz(),
        "cifar.npz": saved(np.savez, x_train=np.zeros((5, 32, 32, 3)), y_train=DIGITS[3:]),
    },
    "other data sets": tables()
    | {"KMNIST/raw/" + IMAGES: idx(PIXELS), "fashion-mnist_train.csv": csv(TEST)},
}


@pytest.mark.parametrize("name", FOLDERS)
def test_every_usual_folder_gives_the_same_arrays(tmp_path, name):
    assert_holds_both_splits(write(tmp_path, FOLDERS[name]))


@pytest.mark.parametrize("name", ["keras", "a zipped npz", "one zip, from a Mac"])
def test_one_file_may_hold_both_splits(tmp_path, name):
    assert_holds_both_splits(write(tmp_path, FOLDERS[name]) / next(iter(FOLDERS[name])))


BY_NAME = np.argsort(HEADER[1:] + HEADER[:1])
TABLES = {
    "header": csv([HEADER, *TRAIN]),
    "no header": csv(TRAIN),
    "no last newline": csv(TRAIN).rstrip(),
    "semicolons": csv([HEADER, *TRAIN], ";"),
    "tabs": csv([HEADER, *TRAIN], "\t"),
    "aligned by spaces": csv(TRAIN, " ", cell="{:3}"),
    "spaces after commas": csv([HEADER, *TRAIN], ", "),
    "BOM": csv(TRAIN, encoding="utf-8-sig"),
    "UTF-16": csv([HEADER, *TRAIN], "\t", "\r\n", encoding="utf-16"),
    "UTF-16 without a BOM": csv([HEADER, *TRAIN], encoding="utf-16-le"),
    "UTF-32": csv([HEADER, *TRAIN], encoding="utf-32"),
    "CRLF": csv([HEADER, *TRAIN], end="\r\n"),
    "CR": csv(TRAIN, end="\r"),
    "blank lines": csv([[], HEADER, [""] * 785, *TRAIN, [" "]], end="\n\n"),
    "title": csv([["Ziffern für 2024"], [], HEADER, *TRAIN], encoding="cp1252"),
    "a date as the title": csv([["2024-01-05 12:30"], *TRAIN]),
    "no last newline after a label": csv([*r[1:], r[0]] for r in [HEADER, *TRAIN]).rstrip(),
    "padded title, no header": csv([["MNIST, 28 x 28", *[""] * 784], *TRAIN], ";"),
    "quotes": csv([HEADER, *TRAIN], cell='"{}"'),
    "trailing delimiters": csv([HEADER, *TRAIN], end=",\n"),
    "savetxt": csv(TRAIN, cell="{:.18e}"),
    "decimal commas": csv(TRAIN, ";", cell="{},0"),
    "numbers as names": csv([range(785), *TRAIN]),
    "rows and columns as names": csv(
        [["label", *(f"{r + 1}x{c + 1}" for r, c in np.ndindex(28, 28))], *TRAIN]
    ),
    "label last": csv([*row[1:], row[0]] for row in [["Class", *NAMES], *TRAIN]),
    "pandas's index": csv(
        [i, *row] for i, row in zip(["", *range(5)], [HEADER, *TRAIN], strict=True)
    ),
    "columns sorted by name": csv(np.roll([HEADER, *TRAIN], -1, 1)[:, BY_NAME]),
}


@pytest.mark.parametrize("name", TABLES)
def test_every_usual_table_gives_the_same_arrays(tmp_path, name):
    digits = MNIST(write(tmp_path, {"digits.csv": TABLES[name]}) / "digits.csv")
    np.testing.assert_array_equal(digits.data.numpy(), PIXELS[:5])
    assert digits.targets.tolist() == [3, 1, 4, 1, 5]


@pytest.mark.parametrize(
    "rows",
    [
        [row[1:] for row in TEST],
        [row[1:] for row in [HEADER, *TEST]],
        [["id", *NAMES], *TEST],
    ],
    ids=["no header", "header", "row numbers"],
)
def test_784_columns_are_images_without_labels(tmp_path, rows):
    digits = MNIST(write(tmp_path, {"test.csv": csv(rows)}), train=False)
    np.testing.assert_array_equal(digits.data.numpy(), PIXELS[5:])
    ((images, labels),) = DataLoader(digits, batch_size=3)
    assert (labels.tolist(), digits[0][1]) == ([-1] * 3, -1)
    with pytest.raises((IndexError, RuntimeError)):
        cross_entropy(images.flatten(1), labels)


X = [row[1:] for row in TRAIN]
Y = [row[:1] for row in TRAIN]
SHUFFLED = [7, 30, 2, 11, 0]


def indexed(rows, header, index=range(5)):
    return [header, *([i, *row] for i, row in zip(index, rows, strict=True))]


def pair(labels, name="y_train.csv", images=X):
    return {"x_train.csv": csv(images), name: labels}


PAIRS = {
    "a column": pair(csv(Y)),
    "a header": pair(csv([["digit"], *Y])),
    "savetxt": pair(csv([["# labels"], *Y], cell="{}")) | {"x_train.csv": csv(X, cell="{:.18e}")},
    "floats": pair(csv(Y, cell="{:.18e}")),
    "decimal commas": pair(csv(Y, cell="{},0")),
    "one row": pair(csv([DIGITS[:5]])),
    "a list": pair(str(DIGITS[:5].tolist()).encode(), "y_train.json"),
    "from a spreadsheet": pair(csv([["My labels"], [], *Y, []], ";", ";\r\n", '"{}"', "utf-16")),
    "kaggle's ids": pair(csv(indexed(Y, ["ImageId", "Label"], range(1, 6))), "trainLabels.csv"),
    "other columns": pair(csv([["file", "label", "note"], *(["a.png", *y, '"a, b"'] for y in Y)])),
    "the label first": pair(csv([["label", "id"], *([*y, 40 + i] for i, y in enumerate(Y))])),
    "pandas": pair(csv([[0], *Y]), images=[range(784), *X]),
    "pandas's index, after a shuffle": pair(
        csv(indexed(Y, ["", 0], SHUFFLED)), images=indexed(X, ["", *range(784)], SHUFFLED)
    ),
    "R": pair(csv(indexed(Y, ["x"], range(1, 6)), " ", cell='"{}"'), "train_targets.txt"),
    "gzipped": pair(gzip.compress(csv(Y)), "y_train.csv.gz"),
    "no split in its name": pair(csv(Y), "labels.csv"),
    "no split in either name": {"images.csv": csv(X), "labels.csv": csv(Y)},
    "labels from NumPy": pair(saved(np.save, DIGITS[:5]), "y_train.npy"),
    "images from NumPy": {"x_train.npy": saved(np.save, PIXELS[:5]), "y_train.csv": csv(Y)},
    "images in two forms": pair(saved(np.save, DIGITS[:5]), "y_train.npy")
    | {"x_train.npy": saved(np.save, PIXELS[:5])},
    "a zip": {"digits.zip": zipped(pair(csv(Y)))},
}


@pytest.mark.parametrize("name", PAIRS)
def test_labels_may_be_in_a_file_of_their_own(tmp_path, name):
    write(tmp_path, PAIRS[name] | {"y_test.csv": csv(Y[::-1]), "y_train_pred.csv": csv(Y[::-1])})
    roots = [file for file in PAIRS[name] if (name, file) != ("no split in its name", "labels.csv")]
    for root in "", *roots:
        digits = MNIST(tmp_path / root)
        np.testing.assert_array_equal(digits.data.numpy(), PIXELS[:5])
        assert digits.targets.tolist() == [3, 1, 4, 1, 5]


DOUBTFUL_PAIRS = {
    "too few": (pair(csv(Y[1:])), "5 images.*4 labels"),
    "a header or a label": (pair(csv([[0], *Y])), "6 labels .if its first line is a header"),
    "a word": (pair(csv(changed(Y, 2, 0, "n/a"))), "line 3 has 'n/a'"),
    "a missing label": (pair(csv(indexed(changed(Y, 2, 0, ""), ["id", "y"]))), "line 4 has '2'"),
    "only ids": (pair(csv(indexed([[""]] * 5, ["id", "y"], range(5)))), "labels is empty"),
    "a word first": (pair(csv(changed(Y, 0, 0, "n/a"))), "4 labels after the header 'n/a'"),
    "ten": (pair(csv(changed(Y, 4, 0, 10))), "line 5 has '10'"),
    "names": (pair(csv([["three"]] * 5)), "not .* a column of labels"),
    "one-hot": (pair(csv(np.eye(10)[DIGITS[:5]])), "one-hot"),
    "two columns": (pair(csv(y * 2 for y in Y)), '2 columns.*"label"'),
    "empty": (pair(b""), "it is empty"),
    "a pickle": (pair(b"\x80\x04K\x01.", "y_train.pkl"), r"y_train\.pkl: it is not"),
    "another name": (pair(csv(Y), "train_answers.csv"), "may hold them.*y_train.csv"),
    "another order": (
        pair(csv(indexed(Y, ["id", "y"], range(5)[::-1])), images=indexed(X, ["id", *NAMES])),
        "another order",
    ),
}


@pytest.mark.parametrize("root", ["", "x_train.csv"])
@pytest.mark.parametrize("name", DOUBTFUL_PAIRS)
def test_doubtful_labels_are_refused_with_the_cause(tmp_path, name, root):
    files, problem = DOUBTFUL_PAIRS[name]
    with pytest.raises(ValueError, match=problem):
        MNIST(write(tmp_path, files) / root)


def test_labels_that_are_named_for_a_split_are_not_passed_over(tmp_path):
    with pytest.raises(ValueError, match=r"y_train\.csv may hold them"):
        MNIST(write(tmp_path, {"pixels.csv": csv(X), "y_train.csv": csv(Y)}))


def test_held_out_images_do_not_take_predictions_for_labels(tmp_path):
    write(tmp_path, {"x_val.csv": csv(X), "y_pred.csv": csv(Y[::-1])})
    assert MNIST(tmp_path / "x_val.csv").targets.tolist() == [-1] * 5
    write(tmp_path, {"y_val.csv": csv(Y)})
    assert MNIST(tmp_path / "x_val.csv").targets.tolist() == [3, 1, 4, 1, 5]


def test_images_without_labels_take_none_that_are_others(tmp_path):
    guesses = csv(indexed(Y, ["ImageId", "Label"]))
    others = {"sample_submission.csv": guesses, "y_train.csv": csv(Y), "test_labels.png": b"\x89"}
    write(tmp_path, {"test.csv": csv(X), "test_loss.csv": csv([[0.5]] * 5)} | others | FILES)
    assert MNIST(tmp_path / "test.csv", train=False).targets.tolist() == [-1] * 5


LABEL_LAST = [[0, *row[2:], row[0]] for row in TRAIN]
BAD_TABLES = {
    "half a file": (csv([HEADER, *TRAIN])[:-1000], r"line 6 has \d+ columns, not 785"),
    "a cut in the last cell": (csv(changed(TRAIN, 4, -1, 255))[:-2], "line 5 may be cut short"),
    "names that may transpose": (
        csv([["label", *(f"x{c}y{r}" for r, c in np.ndindex(28, 28))], *TRAIN]),
        "the row or the column first",
    ),
    "a short first row": (csv([TRAIN[0][:300], *TRAIN]), "line 1 is neither"),
    "a word": (csv(changed(TRAIN, 2, 7, "n/a")), "line 3 has 'n/a' in column 8"),
    "a word in the first row": (csv(changed(TRAIN, 0, 0, "x")), "line 1 has 'x' in column 1"),
    "an empty cell": (csv(changed(TRAIN, 1, 1, "")), "line 2 has '' in column 2"),
    "256": (csv(changed(TRAIN, 4, 9, 256)), "line 5.*pixel 256"),
    "negative": (csv(changed(TRAIN, 4, 9, -1)), "line 5.*pixel -1"),
    "scaled": (csv([row[0], *np.divide(row[1:], 255)] for row in TRAIN), "line 1.*scaled"),
    "binary": (csv([row[0], *np.sign(row[1:])] for row in TRAIN), "all 0 or 1"),
    "label 10": (csv([HEADER, *changed(TRAIN, 3, 0, 10)]), "line 5.*label 10"),
    "unnamed label last": (csv(LABEL_LAST), 'last column.*"label"'),
    "unnamed label elsewhere": (csv(row[::-1] for row in TRAIN), 'line 1.*label.*"label"'),
    "an unnamed extra column": (csv([0, *row] for row in TRAIN), "786 columns"),
    "a pixel short": (csv(row[:-1] for row in [HEADER, *TRAIN]), "784 columns, 1 of them"),
    "a pixel short, no header": (csv([*row[:-1], ""] for row in TRAIN), "only 783 pixels"),
    "two labels": (csv([row[0], *row] for row in [HEADER, *TRAIN]), "2 of them named as labels"),
    "only a header": (csv([HEADER]), "rows of 784 pixels"),
    "two tables in one": (csv([HEADER, *TRAIN, HEADER, *TEST]), "line 7 has 'label'"),
}


@pytest.mark.parametrize("name", BAD_TABLES)
def test_a_doubtful_table_is_refused_with_the_cause(tmp_path, name):
    content, problem = BAD_TABLES[name]
    with pytest.raises(ValueError, match=rf"train\.csv: .*{problem}"):
        MNIST(write(tmp_path, {"train.csv": content}))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


DOUBTFUL_FOLDERS = {
    "two tables": (
        tables("train.csv", "mnist_train.csv"),
        r"mnist_train\.csv and .*train.* differ",
    ),
    "two unnamed tables": (tables("a.csv", "b.csv"), r"a\.csv and .*b\.csv differ"),
    "a table and arrays": ({"train.csv": csv(TEST), "mnist.npz": npz()}, "differ"),
    "two sets of labels": (FILES | {f"{LABELS}.gz": idx(DIGITS[3:])}, "differ"),
    "a damaged table and another": (
        {"train.csv": b"", "b.csv": csv(TEST)},
        "train.csv: it is empty",
    ),
    "half an npz": ({"mnist.npz": npz()[:3000]}, r"mnist\.npz: .*cut short.*download=True"),
    "pickles": ({"mnist.npz": npz(y_train=np.array([Trap()] * 5))}, "y_train.*never loaded"),
    "scaled arrays": ({"mnist.npz": npz(x_train=PIXELS[:5] / 255)}, "x_train.*scaled"),
    "one-hot": ({"mnist.npz": npz(y_train=np.eye(10)[:5])}, r"y_train.*\[5, 10\], not \[N\]"),
    "more images": ({"mnist.npz": npz(x_train=PIXELS)}, "8 images.*5 labels"),
    "clothes": (tables("fashion-mnist_train.csv", "b_test.csv"), "named for FashionMNIST"),
    "letters": ({"notMNIST_train.csv": csv(TRAIN)}, "named for NOTMNIST"),
    "excel": ({"train.xlsx": zipped({"xl/workbook.xml": b"<?xml"})}, r"xlsx: .*save it as CSV"),
    "tar": ({"mnist.tar.gz": gzip.compress(tarfile.TarInfo(IMAGES).tobuf())}, "tar archive"),
    "a checkpoint": ({"mnist.zip": zipped({"model/data.pkl": b""})}, "torch.save"),
    "bzip2": ({"mnist.zip": zipped(tables(), zipfile.ZIP_BZIP2)}, "unpack it"),
}


@pytest.mark.parametrize("name", DOUBTFUL_FOLDERS)
def test_a_doubtful_folder_is_refused_with_the_cause(tmp_path, name):
    files, problem = DOUBTFUL_FOLDERS[name]
    with pytest.raises(ValueError, match=problem) as error:
        MNIST(write(tmp_path, files))
    assert str(tmp_path) in str(error.value)


def test_naming_a_file_settles_which_is_meant(tmp_path):
    write(tmp_path, tables("train.csv", "mnist_train.csv") | FILES)
    write(tmp_path, {"my-train-images": idx(PIXELS[3:]), "my-train-labels": idx(DIGITS[3:])})
    assert MNIST(tmp_path / "mnist_train.csv").targets.tolist() == [9, 2, 6]
    for half in ("my-train-images", "my-train-labels"):
        digits = MNIST(tmp_path / half)
        np.testing.assert_array_equal(digits.data.numpy(), PIXELS[3:])
        assert digits.targets.tolist() == [1, 5, 9, 2, 6]


def test_no_file_serves_as_both_splits(tmp_path):
    write(tmp_path, tables("digits.csv", "test.csv"))
    with pytest.raises(ValueError, match=r"digits\.csv is not named for a split.*\"test\""):
        MNIST(tmp_path / "digits.csv", train=False)
    with pytest.raises(ValueError, match=r"test\.csv is named for the other.*train=False"):
        MNIST(tmp_path / "test.csv")


def test_where_names_say_nothing_the_test_split_is_told_by_its_size(tmp_path):
    test = np.zeros((10_000, 28, 28), np.uint8)
    write(
        tmp_path, {"a": FILES[IMAGES], "b": FILES[LABELS], "c": idx(test), "d": idx(test[:, 0, 0])}
    )
    assert (len(MNIST(tmp_path)), len(MNIST(tmp_path, train=False))) == (5, 10_000)


def test_a_file_with_both_splits_is_divided_only_in_the_published_order(tmp_path):
    images, labels = np.zeros((70_000, 28, 28), np.uint8), np.zeros(70_000, np.uint8)
    write(tmp_path, {"images": idx(images), "labels": idx(labels)})
    with pytest.raises(ValueError, match="as large as both splits"):
        MNIST(tmp_path)
    labels[60_000:61_000] = MNIST.sample(train=False).targets.numpy()
    write(tmp_path, {"labels": idx(labels)})
    train, test = MNIST(tmp_path), MNIST(tmp_path, train=False)
    assert (len(train), len(test), train.targets.max(), test[0][1]) == (60_000, 10_000, 0, 7)


@pytest.mark.parametrize(
    "files",
    [
        {"mnist_val.csv": csv(TEST)},
        {"val-images": idx(PIXELS), "val-labels": idx(DIGITS)},
        {"x_train.npy": saved(np.save, PIXELS), "y_train_pred.npy": saved(np.save, DIGITS)},
    ],
    ids=["validation", "a pair for validation", "predictions"],
)
def test_what_only_looks_like_a_split_is_not_taken_for_one(tmp_path, files):
    with pytest.raises(FileNotFoundError):
        MNIST(write(tmp_path, files))
    assert len(MNIST(tmp_path / list(files)[-1])) in (3, 8)


def test_a_large_archive_in_an_archive_stays_shut(tmp_path, monkeypatch):
    monkeypatch.setattr("minigrad.datasets._archives._ALWAYS_ALLOWED", 1000)
    with pytest.raises(ValueError, match=r"mnist\.npz: it is .*unpack it"):
        MNIST(write(tmp_path, FOLDERS["a zipped npz"]))


class TestTheTwoDataSets:
    def test_each_reads_its_own_files(self, tmp_path):
        write(tmp_path, {"mnist_train.csv": csv(TRAIN), "fashion-mnist_train.csv": csv(TEST)})
        assert (len(MNIST(tmp_path)), len(FashionMNIST(tmp_path))) == (5, 3)

    def test_the_folder_of_one_is_not_read_by_the_other(self, tmp_path):
        write(tmp_path, {f"MNIST/raw/{name}": content for name, content in FILES.items()})
        with pytest.raises(FileNotFoundError, match=r"FashionMNIST: .*download=True"):
            FashionMNIST(tmp_path)

    @pytest.mark.parametrize("train", [True, False])
    def test_digits_are_not_taken_for_clothes(self, train):
        with pytest.raises(ValueError, match="is MNIST, by its labels"):
            FashionMNIST(MNIST.sample().root, train)

    def test_clothes_are_not_taken_for_digits(self, tmp_path):
        labels = np.array([9, 0, 0, 3, 0, 2, 7, 2, 5, 5], np.uint8)
        write(tmp_path, {IMAGES: idx(PIXELS[[0] * 10]), LABELS: idx(labels)})
        assert FashionMNIST(tmp_path)[0][1] == 9
        with pytest.raises(ValueError, match="is FashionMNIST, by its labels"):
            MNIST(tmp_path)

    def test_shuffled_digits_are_clothes_only_if_named_so(self, tmp_path):
        digits = MNIST.sample(train=False)
        images, labels = digits.data.numpy(), digits.targets.to(minigrad.uint8).numpy()
        write(tmp_path, {IMAGES: idx(images[::-1]), LABELS: idx(labels[::-1])})
        with pytest.raises(ValueError, match="looks like MNIST"):
            FashionMNIST(tmp_path)
        (tmp_path / IMAGES).rename(tmp_path / f"FashionMNIST-{IMAGES}")
        assert len(FashionMNIST(tmp_path)) == 1000

    def test_only_digits_have_a_sample(self):
        with pytest.raises(NotImplementedError, match="FashionMNIST has no sample"):
            FashionMNIST.sample()


def bomb(start, filler=b"\0"):
    """A gigabyte in a megabyte."""
    return gzip.compress(start) + gzip.compress(filler * ((1 << 20) // len(filler))) * 1024


def claiming(count):
    return struct.pack(">4I", 0x803, count, 28, 28)


def npy_claiming(shape):
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    return saved(np.lib.format.write_array_header_1_0, header)


def zip_claiming(size):
    archive = bytearray(zipped({"train.csv": csv(TRAIN) + b"\n" * (1 << 20)}))
    struct.pack_into("<I", archive, archive.rindex(b"PK\1\2") + 24, size)
    return archive


HOSTILE = {
    "idx that claims terabytes": (IMAGES, lambda: claiming(2**32 - 1), "claims"),
    "idx that claims 47 MB": (IMAGES, lambda: claiming(60_000), "cut short"),
    "a bomb with an honest header": (IMAGES, lambda: bomb(claiming(2**30 // 784)), "claims"),
    "a bomb after the data": (IMAGES, lambda: bomb(FILES[IMAGES]), "too long"),
    "a bomb of nothing": ("train.csv.gz", lambda: bomb(b""), "not an IDX"),
    "an endless line": ("train.csv.gz", lambda: bomb(csv(TRAIN), b"0,"), "line 6 is too long"),
    "endless blank lines": ("train.csv.gz", lambda: bomb(csv(TRAIN), b"\n"), "too many"),
    "npy that claims exabytes": ("x_train.npy", lambda: npy_claiming((10**16, 784)), "claims"),
    "npy of a negative size": (
        "x_train.npy.gz",
        lambda: bomb(npy_claiming((-1, 784)), b"\0"),
        "not an array",
    ),
    "an endless npy header": (
        "x_train.npy",
        lambda: b"\x93NUMPY\2\0" + b"\xff" * 9,
        "not an array",
    ),
    "a zip that claims gigabytes": ("train.zip", lambda: zip_claiming(2**32 - 2), "claims"),
    "a zip that claims too little": ("train.zip", lambda: zip_claiming(len(csv(TRAIN))), "damaged"),
    "a crowded zip": ("train.zip", lambda: zipped({str(i): b"" for i in range(500)}), "100 files"),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_a_hostile_file_is_refused_in_little_memory(tmp_path, case):
    name, content, problem = HOSTILE[case]
    write(tmp_path, {name: content(), LABELS: FILES[LABELS]})
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"{name}.*{problem}"):
            MNIST(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def mutations(content, count, alphabet=range(256)):
    """Seeded changes, cuts, insertions and deletions, half of them near an end, among headers."""
    rng = random.Random(0)
    for _ in range(count):
        at = rng.choice(
            [rng.randrange(140), -1 - rng.randrange(260), *[rng.randrange(1 << 30)] * 2]
        )
        at %= len(content)
        new = bytes(rng.choices(alphabet, k=rng.choice([1, 1, 4])))
        rest = content[at + rng.choice([0, len(new), len(new), len(new) + 1]) :]
        yield content[:at] + rng.choice([new + rest] * 4 + [rest, b""])


def loaded(folder, files):
    """The arrays, or None after a refusal that names the place."""
    try:
        digits = MNIST(write(folder, files))
    except (ValueError, FileNotFoundError) as error:
        assert str(folder) in str(error)
        return None
    return digits.data.numpy(), digits.targets.numpy()


CHECKSUMMED = {
    IMAGES: gzip.compress(FILES[IMAGES], mtime=0),
    "mnist.npz": zipped({f"{k}.npy": saved(np.save, v) for k, v in ARRAYS.items()}, 0),
    "train.zip": zipped({"train.csv": csv([HEADER, *TRAIN])}),
    "train.csv.gz": gzip.compress(csv(TRAIN), mtime=0),
}


@pytest.mark.parametrize("name", CHECKSUMMED)
def test_a_mutated_archive_is_refused_or_gives_the_same_arrays(tmp_path, name):
    labels = {LABELS: FILES[LABELS]} if name == IMAGES else {}
    results = [loaded(tmp_path, {name: c} | labels) for c in mutations(CHECKSUMMED[name], 80)]
    assert None in results
    for images, targets in filter(None, results):
        assert (images.tobytes(), targets.tolist()) == (PIXELS[:5].tobytes(), [3, 1, 4, 1, 5])


@pytest.mark.parametrize("encode", [idx, lambda array: saved(np.save, array)], ids=["idx", "npy"])
@pytest.mark.parametrize("part", [0, 1], ids=["images", "labels"])
def test_a_mutated_array_is_refused_or_gives_the_bytes_that_it_holds(tmp_path, encode, part):
    files = {"train-images": encode(PIXELS[:5]), "train-labels": encode(DIGITS[:5])}
    name, refusals = list(files)[part], 0
    for content in mutations(files[name], 120):
        if arrays := loaded(tmp_path, files | {name: content}):
            assert arrays[part].astype(np.uint8).tobytes() == content[-arrays[part].size :]
            assert len(arrays[0]) == len(arrays[1]) == 5
        refusals += arrays is None
    assert refusals > 30


def test_a_mutated_table_is_refused_or_gives_the_numbers_that_it_holds(tmp_path):
    accepted = 0
    for content in mutations(csv(TRAIN[:2]), 200, b'0123456789,,,;\n\r\t ."-ex\0\xff'):
        if arrays := loaded(tmp_path, {"train.csv": content}):
            lines = content.decode().replace('"', "").splitlines()
            rows = [line.rstrip(",; \t").split(",") for line in lines if line.strip(",; \t")]
            table = np.column_stack([arrays[1], arrays[0].reshape(-1, 784)])
            assert table.tolist() == [list(map(float, row)) for row in rows]
            accepted += 1
    assert 0 < accepted < 150


@pytest.mark.parametrize("root", ["", "train.csv"])
@pytest.mark.parametrize("form", ["csv", "header", "npy"])
def test_one_hot_labels_under_another_name_are_not_passed_over(tmp_path, form, root):
    rows = np.eye(10, dtype=int)[DIGITS[:5]]
    write(tmp_path, {"train.csv": csv(X)})
    if form == "npy":
        np.save(tmp_path / "train_onehot.npy", rows)
    else:
        write(tmp_path, {"train_onehot.csv": csv([range(10)] * (form == "header") + [*rows])})
    with pytest.raises(ValueError, match=r"train_onehot\.\w+ may hold them"):
        MNIST(tmp_path / root)
