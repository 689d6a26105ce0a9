"""Copies, casts and elementwise kernels, where the operator table does not reach.

test_fused.py gives the special values to every function, in eager mode too.
"""

import itertools

import numpy as np
import pytest

import minigrad as mg
from minigrad._ops.checks import checked

INTEGERS = [mg.uint8, mg.int8, mg.int16, mg.int32, mg.int64]
DTYPES = [mg.bool, *INTEGERS, mg.float16, mg.bfloat16, mg.float32, mg.float64]


def assert_same(actual, expected):
    assert actual.device.type == "cuda"
    assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
    got, wanted = (
        (x.cpu().double() if x.is_floating_point() else x.cpu()).numpy() for x in (actual, expected)
    )
    np.testing.assert_array_equal(got, wanted)
    assert np.array_equal(np.signbit(got)[got == 0], np.signbit(wanted)[got == 0])


def agree(function, *inputs):
    assert_same(function(*(x.to("cuda") for x in inputs)), function(*(x.clone() for x in inputs)))


def counted(*shape, dtype=mg.float32):
    return (mg.arange(int(np.prod(shape))) * 7 % 101).reshape(shape).to(dtype)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts_round_and_overflow_as_on_the_cpu(source):
    if source.is_floating_point:
        edges = [2.0**n + d for n in (7, 8, 15, 16, 31, 32, 63, 64) for d in (-1, -0.5, 0, 1)]
        ties = [1 + 2.0**-n * k for n in (8, 11, 24) for k in (1, 3)]
        sizes = [0, 0.5, 2.0**-25, 3 * 2.0**-25, 1e-40, 65519, 65520, 1e300, np.inf, *edges, *ties]
        values = np.array([np.nan, *sizes, *(-float(size) for size in sizes)])
    else:
        # The last is rounded wrongly by way of float64.
        sizes = [0, 1, 127, 128, 256, 2049, 65520, 2**31, 2**63 - 1, 2**60 + 2**36 + 1]
        values = np.array([-(2**63), *sizes, *(-size for size in sizes)])
    x = mg.tensor(values).to(source)
    for target in DTYPES:
        assert_same(x.to("cuda").to(target), x.to(target))


@pytest.mark.parametrize("dtype", [mg.int8, mg.float16, mg.float32, mg.int64], ids=str)
def test_every_alignment_and_tail(dtype):
    for start, count in itertools.product([0, 1, 2, 4, 8, 16], [1, 15, 16, 17, 24]):

        def written(x, y, start=start, count=count):
            x[:, start : start + count] += y[:count]
            x[0, :count].copy_(y[start : start + count])
            x[1, :count] *= y[start : start + count]
            return mg.where(x[:, :count] < y[start], x[:, start : start + count], y[:count])

        agree(written, counted(3, 48, dtype=dtype), counted(48, dtype=dtype))


def test_rows_whose_stride_breaks_the_alignment():
    agree(lambda x: x[:, :8] + x[:, :1], counted(5, 10))
    agree(lambda x: x[:, :8].contiguous(), counted(5, 10))


def test_more_elements_than_the_grid_has_threads():
    count = mg.cuda.get_device_properties().multi_processor_count * 32 * 256 * 4 + 7
    agree(lambda x: mg.cat([x + x, x.flip(0), x.double().float()]), counted(count))


@pytest.mark.parametrize("count", [48, 49, 100])
def test_cat_of_many_unlike_parts(count):
    def joined(x):
        kinds = [x, x[:, :0], x[:, 1:2], x.transpose(0, 2), x[:1, :1, :1].expand(4, 3, 4)]
        return mg.cat([kinds[i % 5] for i in range(count)], 1)

    agree(joined, counted(4, 40, 4))
    agree(lambda x: mg.stack(list(x.unbind(1)), 1), counted(3, count, 6, dtype=mg.int16))
    agree(lambda x: mg.stack(list(x.unbind(0))), counted(count, dtype=mg.bool))


@pytest.mark.parametrize(
    "bounds", [(-1, 1, 0.1), (5, -300, -3), (0.5, 9, 1.5), (2**53, 2**53 + 9, 1)]
)
def test_arange_is_exact(bounds):
    for dtype in (mg.float32, mg.float64, mg.int64 if abs(bounds[2]) >= 1 else mg.float16):
        assert_same(mg.arange(*bounds, dtype=dtype, device="cuda"), mg.arange(*bounds, dtype=dtype))


@pytest.mark.parametrize("name", ["floor_divide", "remainder", "fmod"])
def test_integer_division_by_zero_is_a_fault(name):
    for dtype in INTEGERS:
        divisor = mg.ones(70, dtype=dtype)
        divisor[33] = 0
        x, y = mg.ones(70, dtype=dtype).to("cuda"), divisor.to("cuda")
        with pytest.raises(RuntimeError, match=f"{name}: ZeroDivisionError: integer division by"):
            getattr(mg, name)(x, y).cpu()
        agree(getattr(mg, name), mg.ones(0, 70, dtype=dtype), divisor)


@pytest.mark.parametrize("kind", [RuntimeError, ValueError, IndexError, AssertionError])
def test_a_failed_check_raises_its_own_error(kind):
    x = mg.arange(300, device="cuda")
    assert checked(x, x < 300, kind, "too large").sum().item() == 44850
    with pytest.raises(kind, match="too large"):
        checked(x, x < 299, kind, "too large").cpu()
