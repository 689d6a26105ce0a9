"""What reductions take, and what goes back to the system."""

import gc
import subprocess
import sys

import pytest

import minigrad as m
from minigrad import _C

MB = 1 << 20


def cached():
    return _C._memory_use()[1]


@pytest.fixture(autouse=True)
def empty_cache():
    gc.collect()
    m.cuda.empty_cache()


@pytest.mark.parametrize(
    ("dtypes", "calls"),
    [
        ("bool uint8 int16 int32", "x.sum() x.sum(0) x.sum(dtype=m.int32) x.prod() x.nansum()"),
        ("bool uint8", "x.mean(dtype=m.float32) x.sum(dtype=m.float64)"),
        ("bool uint8 float16 float32", "x.any() x.all() x.count_nonzero() x.t().any(1)"),
        ("float16 bfloat16 float32", "x.sum() x.mean() x.max() x.argmin() x.nansum()"),
        ("float16 float32 float64", "x.nanmean() x.prod() x.t().prod() x[:,::2].prod()"),
        ("float16 float32", "x.mean(dtype=m.float64) x.norm(dtype=m.float64) x[:,::2].std()"),
        ("bfloat16 float32 float64", "x.var() m.std_mean(x) x.norm() x.norm(1) x.norm(3)"),
    ],
)
def test_a_reduction_copies_nothing(dtypes, calls):
    # All that an operation has taken and freed is in the cache.
    for dtype in dtypes.split():
        x = m.ones(1000, 1000, dtype=getattr(m, dtype))
        for call in calls.split():
            for function in eval(f"lambda x: {call}"), m.compile(eval(f"lambda x: {call}")):
                m.cuda.empty_cache()
                function(x)
                assert cached() < x.numel() / 4, (dtype, call)


@pytest.mark.parametrize("dtype", [m.float16, m.float32])
@pytest.mark.parametrize("call", ["x.logsumexp((0, 1))", "x.t().dist(y.t())", "x.dist(y, 0)"])
def test_a_composed_reduction_goes_piece_by_piece(call, dtype):
    x, y = m.ones(2, 2000, 2000, dtype=dtype)
    for function in eval(f"lambda x, y: {call}"), m.compile(eval(f"lambda x, y: {call}")):
        m.cuda.empty_cache()
        function(x, y)
        assert cached() < 6 * MB


@pytest.mark.parametrize("compare", [m.equal, m.allclose])
def test_a_comparison_goes_piece_by_piece(compare):
    x = m.zeros((), dtype=m.int8).expand(2, 3, 4_000_000)
    y = x.clone()
    assert compare(x, y) and cached() < 16 * MB
    y[-1, -1, -1] = 1
    assert not compare(x, y)


def test_a_large_block_that_was_used_once_is_not_kept():
    m.ones(100 * MB, dtype=m.uint8)
    assert cached() < MB


def test_a_loop_keeps_its_blocks_until_it_stops_using_them():
    for _ in range(2):
        m.ones(80 * MB, dtype=m.uint8)
    assert cached() >= 80 * MB
    small = m.ones(2 * MB, dtype=m.uint8)
    for _ in range(6000):
        small.clone()
    assert cached() < 8 * MB


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("release", ["pass", "m.cuda.empty_cache()"])
def test_freed_memory_goes_back_to_the_system(release):
    code = f"""
import minigrad as m, os
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20
before = resident()
blocks = [(m.ones(25_000), m.ones(300)) for _ in range(2000)]
blocks = [small for _, small in blocks]
{release}
print(resident() - before)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert int(done.stdout) < (110 if release == "pass" else 30)


@pytest.mark.parametrize("call", [m.median, m.bincount])
def test_counting_small_integers_takes_no_wide_copy(call):
    x = m.ones(20 * MB, dtype=m.uint8)
    m.cuda.empty_cache()
    assert call(x).flatten()[-1] in (1, 20 * MB) and cached() < 30 * MB
