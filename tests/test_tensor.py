"""Views, promotion, indexing, NumPy, copies, and the life of the Python object."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import minigrad as m
from minigrad import _C, nn
from minigrad.nn import functional as F


def grid():
    return m.arange(6.0).view(2, 3)


def images():
    return m.arange(96.0).view(2, 4, 4, 3).permute(0, 3, 1, 2)


# ---- Views and layouts ----


@pytest.mark.parametrize(
    "view",
    ["x[:]", "x.view(6)", "x.reshape(3, 2)", "x.t()", "x[None, ...]", "x.detach()", "x.data"],
)
def test_a_write_through_a_view_reaches_the_base(view):
    x = grid()
    eval(view).add_(1)
    assert x.tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("copied", ["x.clone()", "x.t().reshape(6)", "x[[0, 1]]", "m.tensor(x)"])
def test_a_write_to_a_copy_does_not(copied):
    x = grid()
    eval(copied).add_(1)
    assert m.equal(x, grid())


def test_overlapping_writes_read_the_old_values():
    x = m.arange(5000)
    x[1:] += x[:-1]
    assert x[1:].tolist() == list(range(1, 9999, 2))
    y = m.arange(4).view(2, 2)
    assert y.copy_(y.t()).tolist() == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    "code",
    [
        "x * 2",
        "x.double()",
        "m.zeros_like(x)",
        "m.randn_like(x)",
        "m.cat([x, x], 1)",
        "F.dropout(x)",
        "F.max_pool2d(x[:, :, 1:], 1)",
        "F.conv2d(x[:, :, 1:], m.ones(2, 3, 2, 2), padding='same')",
        "F.conv2d(x.contiguous(), x, padding=1)",
        "F.batch_norm(x, None, None, training=True)",
    ],
)
def test_channels_last_is_kept(code):
    assert eval(code, globals(), {"x": images()}).is_contiguous(m.channels_last)


def test_a_permuted_image_is_not_a_channels_last_batch():
    image = images()[0]
    assert m.stack([image, image]).is_contiguous()
    assert F.conv2d(image[None], m.ones(2, 3, 2, 2)).is_contiguous()
    assert F.max_pool2d(image, 2).is_contiguous()


def test_no_dimensions_are_not_all_dimensions():
    x = m.ones(1, 2)
    assert x.squeeze(()).shape == x.any(()).shape == x.all(()).shape == (1, 2)


def test_conversions_return_the_tensor_itself_if_nothing_changes():
    x = grid()
    assert x.float() is x.contiguous() is x.to("cpu") is x.cpu() is m.as_tensor(x) is x
    assert x.to(m.float32, copy=True) is not x
    assert x.to(m.float32, False, True) is not x


# ---- Dtypes ----


@pytest.mark.parametrize(
    ("code", "dtype"),
    [
        ("u + u.char()", m.int16),
        ("u + 1", m.uint8),
        ("u + 1.5", m.float32),
        ("u + m.tensor(1)", m.uint8),
        ("u + m.tensor([1])", m.int64),
        ("u.float() + m.tensor(1, dtype=m.float64)", m.float32),
        ("u + m.tensor(1, dtype=m.float64)", m.float64),
        ("u.bool() + 1", m.int64),
        ("u.bool().add(u.bool(), alpha=2)", m.bool),
        ("u / u", m.float32),
        ("u.sum()", m.int64),
        ("u.any()", m.uint8),
        ("m.tensor([])", m.float32),
        ("m.tensor([True, 2])", m.int64),
        ("m.tensor([1.0, 2**70])", m.float32),
        ("m.tensor(np.ones(1))", m.float64),
        ("m.tensor([np.float32(1), 2.0])", m.float32),
        ("m.tensor([1, np.float64(2)])", m.float64),
        ("m.Tensor([1])", m.float32),
        ("m.Tensor(u)", m.uint8),
        ("m.LongTensor([1.5])", m.int64),
        ("m.tensor(np.ones(1, 'float16'))", m.float16),
        ("m.tensor([1], dtype=float)", m.float64),
        ("u.type(m.HalfTensor)", m.float16),
        ("u.type(u.bfloat16().type())", m.bfloat16),
        ("u.new(2, 3)", m.uint8),
    ],
)
def test_result_dtypes(code, dtype):
    assert eval(code, globals(), {"u": m.ones(2, dtype=m.uint8)}).dtype is dtype


def test_python_floats_take_the_default_dtype():
    m.set_default_dtype(m.float64)
    try:
        made = [m.tensor([0.1]), m.Tensor([0.1]), m.as_tensor([0.1])]
        assert [x.item() for x in made] == [0.1] * 3 and m.Tensor(2).dtype is m.float64
        assert repr(made[0].float()) == "tensor([0.1000], dtype=minigrad.float32)"
    finally:
        m.set_default_dtype(m.float32)


def test_typed_tensors():
    assert isinstance(grid(), m.FloatTensor) and not isinstance(grid(), m.LongTensor)
    assert m.IntTensor(grid().shape[1:]).shape == (3,) and grid().type() == "minigrad.FloatTensor"
    with pytest.raises(TypeError, match="convert it"):
        m.LongTensor(grid())
    with pytest.raises(ValueError, match="expected a name"):
        grid().type("float")


def test_alpha_scales_in_the_dtype_of_the_result():
    assert m.zeros(1).add(m.tensor([200], dtype=m.uint8), alpha=2).item() == 400
    assert m.zeros(1).double().add_(m.ones(1), alpha=0.1).item() == 0.1


def test_a_comparison_sees_a_number_that_does_not_fit():
    assert (m.zeros(1, dtype=m.uint8) < 256).item()


def test_tensors_in_a_list_stand_for_numbers():
    assert m.tensor([m.ones(1), m.zeros(1, 1), m.tensor(2.0)]).tolist() == [1, 0, 2]
    mixed = m.compile(lambda x: m.tensor([[1.0, 2.0], [3.0, x]]))
    assert mixed(m.tensor(4.0, requires_grad=True)).tolist() == [[1, 2], [3, 4]]


# ---- Indexing ----

KEYS = [
    -1,
    (1, slice(None, None, 2)),
    (..., None, 0),
    slice(5, 1),
    slice(-(2**70), 2**70),
    [1, 0],
    [],
    np.array([True, False]),
    (slice(None), [2, 0], [1, -1]),
    ([[0], [1]], slice(1, None), [0, 3]),
    np.arange(6).reshape(2, 3) % 2 == 0,
    (np.int64(1), range(2)),
    True,
]


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_reading_and_writing_agree_with_numpy(key):
    array = np.arange(24.0).reshape(2, 3, 4)
    x = m.tensor(array)
    np.testing.assert_array_equal(x[key].numpy(), array[key], strict=True)
    x[key] = -x[key]
    array[key] = -array[key]
    np.testing.assert_array_equal(x.numpy(), array)


def test_python_protocols():
    x = grid()
    assert [row.tolist() for row in x] == x.tolist()
    assert (len(x), x.dim(), x.size(-1), x.stride(), x.shape.numel()) == (2, 2, 3, (3, 1), 6)
    assert 4 in x and 9 not in x
    assert "abc"[m.tensor(1)] == "b"
    assert f"{x[0, 1]:.1f}" == "1.0"
    assert repr(m.tensor([1, 2], dtype=m.int8)) == "tensor([1, 2], dtype=minigrad.int8)"


def test_parts_and_sums_of_a_size_are_sizes():
    size = m.Size([2, np.int64(3)])
    parts = [size[1:], size + (4,), (1,) + size, size * 2]  # noqa: RUF005
    assert [part.numel() for part in parts] == [3, 24, 6, 36] and {(2, 3): 1}[size] == 1
    with pytest.raises(TypeError):
        m.Size([1.5])


def test_a_tensor_tells_where_it_lies():
    x = grid().half()
    assert (x[1].storage_offset(), x[1].data_ptr() - x.data_ptr(), x.nbytes) == (3, 6, 12)


def test_printing():
    assert repr(m.tensor([0.5, -20], dtype=m.bfloat16, requires_grad=True)) == (
        "tensor([  0.5000, -20.0000], dtype=minigrad.bfloat16, requires_grad=True)"
    )
    assert repr(nn.Parameter(m.tensor([1e-5, 1]), False)).splitlines() == [
        "Parameter containing:",
        "tensor([1.0000e-05, 1.0000e+00])",
    ]
    assert repr(m.arange(2000).view(2, -1)).splitlines() == [
        "tensor([[   0,    1,    2,  ...,  997,  998,  999],",
        "        [1000, 1001, 1002,  ..., 1997, 1998, 1999]])",
    ]
    assert len(repr(m.ones(1).bfloat16().expand(10**6, 10**6))) < 500


# ---- NumPy ----


def test_arrays_share_memory_both_ways():
    array = np.zeros((2, 3))
    x = m.from_numpy(array.T)
    x[0, 1] = 1
    x.numpy()[2, 0] = 2
    assert array.tolist() == [[0, 0, 2], [1, 0, 0]]
    assert x.stride() == m.tensor(array.T).stride() == (1, 3)


# ---- Objects ----


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_class_flags_and_attributes(duplicate):
    p = nn.Parameter(grid().double().t())
    p.note = [1]
    twin, again, dtype, size = duplicate([p, p, m.int8, p.shape])
    assert twin is again and type(twin) is nn.Parameter and twin.requires_grad
    assert twin.dtype is m.float64 and m.equal(twin, p) and twin.note == [1]
    assert dtype is m.int8 and size == p.shape
    twin.data.zero_()
    assert p.sum() == 15


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("dtype", [m.bool, m.int16, m.float16, m.bfloat16, m.float32], ids=str)
def test_copies_keep_the_layout(duplicate, dtype):
    x = images().to(dtype)
    for original in (x, x.permute(1, 2, 0, 3), x[0, 0, 0, 1], x[1]):
        twin = duplicate(original)
        assert (twin.dtype, twin.stride()) == (dtype, original.stride())
        assert twin.tolist() == original.tolist() and twin.data_ptr() != original.data_ptr()
    for original in (x[:0], x[:, :, ::2], x[:1].expand(2, -1, -1, -1)):
        assert m.equal(duplicate(original), original)


@pytest.mark.parametrize("x", [grid(), m.from_numpy(np.arange(12.0).reshape(2, 6)[:, ::2])])
def test_a_deep_copy_keeps_views_sharing_memory(x):
    before = x.tolist()
    row, whole, parameter = copy.deepcopy([x[1], x.t(), nn.Parameter(x)])
    row.zero_()
    assert whole.t().tolist() == [before[0], [0, 0, 0]]
    assert x.tolist() == parameter.tolist() == before


def test_a_program_refuses_a_deep_copy_that_would_share_memory():
    assert m.compile(fullgraph=True)(lambda x: copy.deepcopy(x).add_(1) - x)(grid()).sum() == 6
    with pytest.raises(m.TraceError, match="sharing memory"):
        m.compile(fullgraph=True)(lambda x: copy.deepcopy([x, x[0]]))(grid())


def test_a_shallow_copy_shares_memory():
    p = nn.Parameter(grid())
    p.note = [1]
    twin = copy.copy(p)
    assert twin is not p and type(twin) is nn.Parameter and twin.requires_grad
    assert twin.data_ptr() == p.data_ptr() and twin.note is p.note


def test_a_pickle_of_the_first_release_loads():
    class Old:
        def __reduce__(self):
            arguments = nn.Parameter, np.array([[1.0, 2], [3, 4]]), True, m.float64, [1, 0]
            return m._tensor._restore, arguments, {"note": 1}

    written = pickle.dumps(Old(), 2)
    assert b"minigrad._tensor\n_restore\n" in written
    p = pickle.loads(written)
    assert type(p) is nn.Parameter and p.requires_grad and p.note == 1
    assert p.tolist() == [[1, 3], [2, 4]]


def test_a_tensor_has_one_python_object():
    p = nn.Parameter(m.ones(2))
    p.sum().backward()
    assert p.grad is p.grad
    assert p.requires_grad_() is p and {p: 1}[p] == 1
    assert type(p + 1) is type(p[0]) is m.Tensor


def test_a_subclass_can_be_constructed():
    class Tagged(m.Tensor):
        pass

    assert type(Tagged([1, 2])) is Tagged and Tagged(2, 3).shape == (2, 3)


def test_memory_is_returned_even_from_a_cycle():
    gc.collect()
    before = _C._memory_use()[0]
    x = m.zeros(10_000, requires_grad=True)
    y = x.exp()
    y[:5] *= y[5:10].clone()
    y.me = y
    alive = weakref.ref(y)
    assert _C._memory_use()[0] > before
    del x, y
    gc.collect()
    assert alive() is None and _C._memory_use()[0] == before


def test_generators_are_separate_and_can_be_restored():
    own = m.Generator().manual_seed(5)
    m.manual_seed(5)
    state, first = own.get_state(), m.rand(9, generator=own)
    assert m.equal(first, m.rand(9))
    assert not m.equal(first, m.rand(9, generator=own))
    assert m.equal(first, m.rand(9, generator=own.set_state(state)))


@pytest.mark.parametrize("make", [m.zeros_like, m.randn_like])
def test_a_tensor_like_another_takes_a_memory_format(make):
    x = m.ones(2, 3, 4, 5).permute(0, 1, 3, 2)
    formats = m.preserve_format, m.contiguous_format, m.channels_last
    strides = [make(x, memory_format=f, pin_memory=True).stride() for f in formats]
    assert strides == [(60, 20, 1, 5), (60, 20, 4, 1), (60, 1, 12, 3)]
