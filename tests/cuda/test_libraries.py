"""NVIDIA's own cuBLAS and NVRTC are found and used, and so is CuPy's compiler."""

from pathlib import Path

import pytest
from cuda.scripts import last_line_of

import minigrad


@pytest.mark.parametrize(
    "library", ["libnvrtc.so", pytest.param("libcublasLt.so", marks=pytest.mark.hardware)]
)
def test_a_product_and_a_fused_group_load(library, monkeypatch):
    monkeypatch.delenv("MINIGRAD_CUDA_NVRTC", raising=False)
    x = minigrad.ones(64, 64, device="cuda")
    assert minigrad.compile(lambda x: (x @ x * 2 + 1).relu())(x)[0, 0].item() == 129
    assert library in Path("/proc/self/maps").read_text()


@pytest.mark.hardware
def test_the_cupy_kernels_agree_with_the_composed_form():
    assert "agree" in last_line_of("cupy_kernel.py")
