"""The module that nvcc built, where it finds no driver or no device. For `make cuda-check`."""

import pytest

import minigrad
from minigrad import cuda


def test_it_has_the_back_end_and_says_what_is_missing():
    assert minigrad.version.cuda is not None
    assert not cuda.is_available() and cuda.device_count() == 0 and not cuda.is_initialized()
    for ask in (minigrad.ones(1).cuda, cuda.synchronize, lambda: minigrad.static.Executor("cuda")):
        with pytest.raises(RuntimeError, match=r"no NVIDIA driver|driver shows no GPU"):
            ask()


def test_the_cpu_works_in_both_modes():
    x = minigrad.arange(4.0)
    assert minigrad.compile(lambda x: (x * x).sum())(x).item() == (x @ x).item() == 14
