"""What only the stand-in for cuBLASLt can show: a library that declines, and one that is wrong."""

import pytest

import minigrad as mg
from minigrad._check import check


@pytest.fixture(autouse=True)
def with_the_library(monkeypatch):
    monkeypatch.setenv("MINIGRAD_CUDA_CUBLAS", "1")


def test_our_kernel_serves_where_the_library_has_no_algorithm(monkeypatch):
    monkeypatch.setenv("MINIGRAD_EMULATOR_ALGORITHMS", "0")
    monkeypatch.setenv("MINIGRAD_EMULATOR_SKEW", "1")
    x = mg.ones(23, 29, dtype=mg.bfloat16, device="cuda")
    assert (x @ x.T).unique().tolist() == [29]


def test_the_check_names_the_library_that_disagrees(monkeypatch, capsys):
    monkeypatch.setenv("MINIGRAD_EMULATOR_SKEW", "1")
    assert not check()
    lines = capsys.readouterr().out.splitlines()
    assert any(line.startswith("products (cuBLASLt): FAILED") for line in lines)
    assert "fused groups (NVRTC): ok" in lines
