"""These tests need a build with a CUDA device, real or emulated. Nothing here is ever skipped."""

import pytest

import minigrad


@pytest.fixture(autouse=True)
def leaves_no_fault():
    yield
    if minigrad.cuda.is_initialized():
        minigrad.cuda.synchronize()
        # Without protection keys, the emulator makes system calls for every block at every wait.
        minigrad.cuda.empty_cache()


@pytest.fixture(autouse=True, scope="session")
def own_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINIGRAD_CUDA_KERNELS", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture
def graphs():
    """Gives how many CUDA graphs the test has launched so far."""
    before = minigrad._C._graph_launches()
    return lambda: minigrad._C._graph_launches() - before
