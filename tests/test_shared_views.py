"""Views by dtype and by strides, and tensors over buffers."""

import copy

import numpy as np
import pytest

import minigrad as m


def test_a_view_by_dtype_shares_the_bits_and_the_version():
    x = m.tensor([[1.0, -2.0], [0.5, 3.0]])
    for name in "int32", "uint8", "float16", "int64":
        assert x.view(getattr(m, name)).tolist() == x.numpy().view(name).tolist()
    assert x[1].view(m.uint8).view(m.float32).tolist() == [0.5, 3.0]
    loss = (m.ones(2, requires_grad=True) * x).sum()
    x.view(m.int32).bitwise_and_(0x7FFFFFFF)
    assert x.tolist() == [[1.0, 2.0], [0.5, 3.0]]
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    assert not x.requires_grad_().view(m.float16).requires_grad


def test_a_view_by_dtype_is_copied_and_saved_with_its_values(tmp_path):
    x = m.arange(4.0)
    both = [x, x.view(m.uint8)[3:], x.view(m.int64)]
    m.save(both, tmp_path / "both.pt")
    for found in m.load(tmp_path / "both.pt"), copy.deepcopy(both):
        m.testing.assert_close(found, both)


def test_data_can_become_a_view_of_itself_by_dtype():
    x = m.ones(1)
    x.data = x.view(m.int32)
    assert x.tolist() == [0x3F800000]


def test_a_view_by_dtype_needs_whole_aligned_elements():
    odd = m.from_numpy(np.zeros(9, np.uint8)[1:])
    for x in m.ones(()), m.ones(3), m.ones(5)[1:], m.ones(2, 2).T, m.ones(2, 3)[:, :2], odd:
        with pytest.raises(RuntimeError, match="cannot be viewed as"):
            x.view(m.float64)


def test_as_strided_reaches_all_of_the_storage_and_no_further():
    x = m.arange(6.0)
    assert x[2:4].as_strided((2, 2), (1, 2)).tolist() == [[2, 4], [3, 5]]
    x[4:].as_strided((2,), (3,), 0).fill_(-1)
    assert x.tolist() == [-1, 1, 2, -1, 4, 5]
    for source in x, m.from_numpy(np.zeros(9)[2:8]):
        for layout in [(7,), (1,)], [(2,), (6,)], [(), (), 6], [(2,), (-1,)], [(5,), (2**62,)]:
            with pytest.raises(RuntimeError, match="as_strided"):
                source.as_strided(*layout)


def test_as_strided_adds_the_gradients_of_overlapping_windows():
    x = m.arange(5.0, requires_grad=True)
    x[1:].as_strided((3, 2), (1, 1)).sum().backward()
    assert x.grad.tolist() == [0, 1, 2, 2, 1]
    with pytest.raises(RuntimeError, match="no gradient"):
        x[1:].as_strided((2,), (1,), 0)


def in_a_cat(x):
    part = x * 2
    return m.cat([part, x], 1).sum() + part.as_strided((2, 2), (1, 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.as_strided((2, 2), (1, 1)) * 2,
        lambda x: (x.T * 2).as_strided((5,), (1,)) + 1,
        lambda x: x.T.contiguous().as_strided((2, 2), (2, 1)).exp(),
        in_a_cat,
    ],
)
def test_a_trace_holds_as_strided_inside_a_dense_tensor(function):
    compiled = m.compile(function, fullgraph=True)
    for x in m.randn(2, 3), m.randn(4, 3)[2:], m.randn(3, 2).T, m.randn(5, 3), m.randn(6, 3):
        m.testing.assert_close(compiled(x), function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.view(m.int32) + 1,
        lambda x: x.as_strided((2,), (1,), 0) + 1,
        lambda x: x[:1].as_strided((2,), (1,)) + 1,
        lambda x: x + m.frombuffer(bytes(4), dtype=m.float32),
    ],
)
def test_programs_refuse_the_views_that_they_cannot_hold(function):
    with pytest.raises(m.TraceError):
        m.compile(function, fullgraph=True)(m.ones(4)[1:])
    with m.static.program_guard(m.static.Program()), pytest.raises(m.TraceError):
        function(m.static.data("x", [3]))


def test_a_compiled_function_may_get_one_memory_as_two_dtypes():
    def step(x, bits):
        x.mul_(2)
        return bits + 0

    compiled, x = m.compile(step), m.ones(2)
    for _ in range(3):
        assert compiled(x, x.view(m.uint8)).tolist() == x.view(m.uint8).tolist()


def test_frombuffer_shares_and_checks_its_bounds():
    memory = bytearray(12)
    m.frombuffer(memory, dtype=m.bfloat16, count=1, offset=2).fill_(1)
    assert memory[:5] == b"\0\0\x80\x3f\0"
    assert m.frombuffer(b"\0\1\0", dtype=m.int16, offset=1).tolist() == [1]
    for options in {"count": 4}, {"offset": 16}, {"offset": 2}, {"offset": 1, "count": 1}:
        with pytest.raises(ValueError, match=r"buffer|aligned"):
            m.frombuffer(memory, dtype=m.float32, **options)
    with pytest.raises(RuntimeError, match="read-only"):
        m.frombuffer(bytes(4), dtype=m.uint8).zero_()


def test_asarray_copies_only_if_it_must_or_is_told_to():
    array, x = np.zeros(2), m.ones(2, requires_grad=True)
    m.asarray(array, copy=False).add_(1)
    m.asarray(array, copy=True).add_(1)
    assert array.tolist() == [1, 1]
    assert m.asarray(x) is x
    assert m.asarray(b"\1\0\2\0", dtype=m.int16).tolist() == [1, 2]
    assert m.asarray([1.0], requires_grad=True).requires_grad
    for data, dtype in ([1], None), (array, m.float32):
        with pytest.raises(ValueError, match="needs a copy"):
            m.asarray(data, dtype=dtype, copy=False)


@pytest.mark.parametrize("name", ["float16", "float32", "float64"])
def test_nextafter_is_exact_at_every_exponent(name):
    limits = np.finfo(name)
    powers = np.ldexp(1.0, np.arange(limits.minexp - limits.nmant, limits.maxexp)).astype(name)
    x = np.concatenate([powers, np.array([0, limits.max, np.inf, np.nan], name)])
    with np.errstate(all="ignore"):
        x = np.concatenate([x, np.nextafter(x, -x), np.nextafter(x, x + x), x + x / 2])
        x = np.concatenate([x, -x])[:, None]
        goals = np.array([-np.inf, 0, 1, np.inf, np.nan], name)
        expected = np.nextafter(x, goals)
    for function in m.nextafter, m.compile(lambda a, b: m.nextafter(a, b), fullgraph=True):
        found = function(m.from_numpy(x), m.from_numpy(goals)).numpy()
        np.testing.assert_array_equal(found, expected, strict=True)
        moved = (x != goals) & ~np.isnan(expected)
        assert (np.signbit(found) == np.signbit(expected))[moved].all()


def test_no_tensor_is_of_a_kind_that_minigrad_lacks():
    x = m.scalar_tensor(3)
    assert (x.dtype, x.shape, x.item()) == (m.float32, (), 3)
    assert not any((x.is_mps, x.is_meta, x.is_xpu, x.is_quantized, x.is_nested, x.is_mkldnn))
