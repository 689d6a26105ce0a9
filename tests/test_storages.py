"""What libraries ask of a tensor's memory, and of a file's."""

import numpy as np
import pytest

import minigrad


def test_views_have_their_bases_storage():
    x = minigrad.arange(6, dtype=minigrad.int16)
    storage = x[2:4].untyped_storage()
    assert (storage.data_ptr(), storage.nbytes(), storage.device) == (x.data_ptr(), 12, x.device)
    assert (storage[2], len(storage[4:]), minigrad.ones(0).untyped_storage().size()) == (1, 8, 0)
    minigrad.asarray(storage, dtype=minigrad.int16)[0] = 7
    assert x[0] == 7


@pytest.mark.parametrize("start", [8, 3])
@pytest.mark.parametrize("shared", [False, True])
def test_a_part_of_a_file_becomes_a_tensor(tmp_path, start, shared):
    (path := tmp_path / "file").write_bytes(content := bytes(start) + np.float32([1, 2]).tobytes())
    storage = minigrad.UntypedStorage.from_file(str(path), shared=shared, nbytes=len(content))
    x = minigrad.asarray(storage.untyped()[start:], dtype=minigrad.uint8).view(
        dtype=minigrad.float32
    )
    assert x.tolist() == [1, 2] and x.untyped_storage().nbytes() == 8
    minigrad.asarray(storage, dtype=minigrad.uint8).zero_()
    assert path.read_bytes() == (bytes(len(content)) if shared else content)


def test_a_file_that_is_too_short_is_not_mapped(tmp_path):
    (path := tmp_path / "file").write_bytes(b"ab")
    with pytest.raises(ValueError, match="greater than file size"):
        minigrad.UntypedStorage.from_file(path, nbytes=10_000)
