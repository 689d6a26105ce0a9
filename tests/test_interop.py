"""Memory that is shared with NumPy, directly and through DLPack."""

import ctypes
import operator
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import minigrad as m
from minigrad import _C, _data
from minigrad.utils.dlpack import to_dlpack

DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
LAYOUTS = ["a", "a.T", "a[1:, ::2]", "a[1, 2, ...]", "a[:0]", "a[:1][::-1]"]
needs_dlpack_1 = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy has only the legacy capsule"
)


class Legacy:
    """A producer that knows no versions."""

    def __init__(self, source):
        self.source = source

    def __dlpack__(self, stream=None):
        return self.source.__dlpack__()

    def __dlpack_device__(self):
        return self.source.__dlpack_device__()


IMPORTS = {
    "from_numpy": m.from_numpy,
    "as_tensor": m.as_tensor,
    "dlpack": m.from_dlpack,
    "legacy": lambda array: m.from_dlpack(Legacy(array)),
    "capsule": lambda array: m.from_dlpack(array.__dlpack__()),
}
EXPORTS = {
    "numpy": m.Tensor.numpy,
    "asarray": np.asarray,
    "dlpack": np.from_dlpack,
    "legacy": lambda x: np.from_dlpack(Legacy(x)),
}


def each(table):
    return pytest.mark.parametrize("share", table.values(), ids=table)


def arrays(share):
    is_dlpack = share not in (m.from_numpy, m.as_tensor, m.Tensor.numpy, np.asarray)
    lacks_bool = is_dlpack and np.lib.NumpyVersion(np.__version__) < "1.25.0"
    for dtype in DTYPES[lacks_bool:]:
        for layout in LAYOUTS:
            yield eval(layout, {"a": np.arange(12).reshape(3, 4).astype(dtype)})


def assert_same(actual, expected):
    actual = np.asarray(actual)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(actual, expected)


def misaligned():
    array = np.zeros(25, np.uint8)[1:].view(np.float64)
    array[:] = 1, 2, 3
    return array


def loan_in(capsule, name):
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)


@each(IMPORTS)
def test_a_tensor_shares_an_array(share):
    for array in arrays(share):
        x = share(array)
        assert x.dtype is getattr(m, array.dtype.name) and x.shape == array.shape
        assert x.tolist() == array.tolist()
        x.fill_(1)
        assert (array == 1).all()


@each(EXPORTS)
def test_an_array_shares_a_tensor(share):
    for original in arrays(share):
        array = share(m.from_numpy(original))
        np.testing.assert_array_equal(array, original, strict=True)
        assert np.shares_memory(array, original) or array.size == 0
    assert share(m.arange(5)[3:]).tolist() == [3, 4]
    assert share(m.ones(1).expand(2)).strides == (0,)
    assert share(m.zeros(0, 2)).shape == (0, 2)


@each(IMPORTS)
def test_an_array_lives_as_long_as_its_tensors(share):
    array = np.arange(1000.0)
    alive, x = weakref.ref(array), share(array)[1:]
    del array
    assert alive() is not None and x[0] == 1
    del x
    assert alive() is None


@each({**EXPORTS, "unused capsule": to_dlpack})
def test_a_tensors_memory_lives_as_long_as_its_borrower(share):
    before = _C._memory_use()[0]
    x = m.ones(10_000)
    borrower = share(x)
    x.data = m.zeros(0)
    del x
    assert _C._memory_use()[0] >= before + 40_000
    del borrower
    assert _C._memory_use()[0] <= before


def test_a_loan_may_end_on_another_thread_without_the_gil():
    array = np.ones(3)
    alive, capsule = weakref.ref(array), m.from_numpy(array).__dlpack__(max_version=(1, 0))
    del array
    loan, used = loan_in(capsule, b"dltensor_versioned"), b"used_dltensor_versioned"
    ctypes.pythonapi.PyCapsule_SetName(ctypes.py_object(capsule), used)
    deleter = ctypes.c_void_p.from_address(loan + 16).value
    # ctypes drops the GIL around a call of this kind.
    thread = threading.Thread(target=ctypes.CFUNCTYPE(None, ctypes.c_void_p)(deleter), args=[loan])
    thread.start()
    thread.join()
    del capsule
    assert alive() is None


def test_python_exits_cleanly_with_loans_open_and_ending():
    code = """if True:
        import threading, time, numpy as np, minigrad as m
        kept = [np.from_dlpack(m.from_dlpack(np.ones(3))), m.from_numpy(np.ones(3)).__dlpack__()]
        kept.append(kept)
        ending = threading.Event()

        class Slow(np.ndarray):
            def __del__(self, sleep=time.sleep):
                ending.set()
                while True:
                    sleep(0.001)

        def drop():
            m.from_numpy(np.ones(3).view(Slow))

        threading.Thread(target=drop, daemon=True).start()
        ending.wait()
    """
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (run.returncode, run.stderr) == (0, "")


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6.0).reshape(2, 3)[:, ::-1],
        misaligned(),
        np.arange(3, dtype=np.dtype("i4").newbyteorder()),
        np.array([(1, 2), (3, 4)], dtype="i4, i1")["f0"],
    ],
    ids=["reversed", "misaligned", "swapped", "field"],
)
def test_an_irregular_array_is_copied_or_refused(array):
    with pytest.raises(ValueError, match="cannot share"):
        m.from_numpy(array)
    for make in (m.tensor, m.as_tensor, m.Tensor):
        assert make(array).tolist() == array.tolist()


@pytest.mark.parametrize("array", [np.arange(6.0).reshape(2, 3)[::-1], misaligned()])
def test_dlpack_copies_what_it_cannot_share(array):
    assert m.from_dlpack(array).add_(1).tolist() == (array + 1).tolist()
    with pytest.raises(BufferError, match="needs a copy"):
        m.from_dlpack(array, copy=False)


@needs_dlpack_1
def test_read_only_memory_stays_so():
    array = np.frombuffer(bytes(8))
    for x in (m.from_numpy(array), m.from_dlpack(array)):
        with pytest.raises(RuntimeError, match="read-only"):
            x.add_(1)
        assert not x.numpy().flags.writeable and not np.from_dlpack(x).flags.writeable
        with pytest.raises(BufferError, match="read-only"):
            x.__dlpack__()
    assert m.from_dlpack(array, copy=True).add_(1).item() == 1


@needs_dlpack_1
def test_a_copy_can_be_asked_for():
    x = m.zeros(2)
    np.from_dlpack(x, copy=True)[:] = 1
    np.array(x)[:] = 1
    m.from_dlpack(x, device="cpu", copy=True).fill_(1)
    assert x.tolist() == [0, 0]


def test_bfloat16_passes_through_dlpack_but_not_to_numpy():
    x = m.tensor([1.5, -3e38], dtype=m.bfloat16)
    twin = m.from_dlpack(x)
    assert twin.dtype is m.bfloat16 and twin.data_ptr() == x.data_ptr()
    with pytest.raises(TypeError, match="no bfloat16"):
        np.asarray(x)


def test_a_capsule_is_used_once():
    capsule = to_dlpack(m.ones(2, requires_grad=True))
    assert m.from_dlpack(capsule).tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="not yet used"):
        m.from_dlpack(capsule)


@pytest.mark.parametrize(("offset", "words"), [(0, "DLPack 1"), (40, "not on the CPU")])
def test_a_refused_capsule_still_returns_its_memory(offset, words):
    array = np.ones(3)
    alive, capsule = weakref.ref(array), m.from_numpy(array).__dlpack__(max_version=(1, 0))
    ctypes.c_int32.from_address(loan_in(capsule, b"dltensor_versioned") + offset).value = 4
    with pytest.raises(BufferError, match=words):
        m.from_dlpack(capsule)
    del array, capsule
    assert alive() is None


def test_a_capsule_may_have_an_offset_and_no_strides():
    capsule = m.arange(8).view(4, 2)[:3].__dlpack__()
    fields = (ctypes.c_uint64 * 6).from_address(loan_in(capsule, b"dltensor"))
    fields[4:] = 0, 16
    assert m.from_dlpack(capsule).tolist() == [[2, 3], [4, 5], [6, 7]]


@pytest.mark.parametrize(
    ("code", "error", "words"),
    [
        ("m.from_dlpack([1])", RuntimeError, "got list"),
        ("m.from_dlpack(np.ones(1, 'u4'))", BufferError, "no dtype"),
        ("m.from_dlpack(np.ones(1, 'c8'))", BufferError, "no dtype"),
        ("m.from_dlpack(x, device='cuda')", RuntimeError, "not available"),
        ("x.requires_grad_().__dlpack__()", BufferError, "detach"),
        ("np.sin(x.requires_grad_())", RuntimeError, "detach"),
        ("x.__dlpack__(stream=1)", ValueError, "no streams"),
        ("x.__dlpack__(dl_device=(2, 0))", BufferError, "only the CPU"),
        (
            "m.compile(fullgraph=True)(lambda x: np.from_dlpack(x))(x)",
            m.TraceError,
            "reads the value",
        ),
        ("np.max(x, axis=0)", TypeError, "numpy()"),
    ],
)
def test_refusals(code, error, words):
    with pytest.raises(error, match=words):
        eval(code, globals(), {"x": m.ones(2)})


def test_a_cpu_tensor_is_lent_where_it_is_whatever_the_default_device(monkeypatch):
    x = m.ones(2)
    monkeypatch.setattr(_data.default, "device", m.device("cuda"))  # needs no GPU this way
    assert np.from_dlpack(x).ctypes.data == x.data_ptr()


@pytest.mark.parametrize("code", ["np.sin(x)", "a + x", "a < x", "x @ a.T", "np.float32(2) * x"])
def test_numpys_arithmetic_gives_tensors(code):
    a = np.arange(6.0).reshape(2, 3)
    result = eval(code, globals(), {"a": a, "x": m.tensor(a[::-1])})
    assert isinstance(result, m.Tensor)
    assert_same(result, eval(code, globals(), {"a": a, "x": a[::-1]}))


@pytest.mark.parametrize(
    "name", ["sum", "mean", "prod", "std", "var", "min", "argmax", "all", "cumsum", "argsort"]
)
@pytest.mark.parametrize("axis", [{}, {"axis": 0}], ids=str)
def test_numpys_functions_keep_their_meaning_or_raise(name, axis):
    array, function = np.array([[3.0, 1, 2], [0, 5, 4]]), getattr(np, name)
    try:
        result = function(m.tensor(array), **axis)
    except TypeError:
        return
    assert_same(result, function(array, **axis))


def test_an_array_argument_of_a_compiled_function_can_be_imported():
    double = m.compile(lambda array: m.from_dlpack(array) * 2)
    assert [double(np.full(1, n)).item() for n in (1, 2)] == [2, 4]


@pytest.mark.parametrize("name", ["iadd", "isub", "imul", "itruediv", "ipow", "imod", "ifloordiv"])
def test_an_array_is_changed_in_place_by_a_tensor(name):
    array, change = np.array([5.0, 7.0]), getattr(operator, name)
    expected = change(array.copy(), np.array([2.0, 3.0]))
    assert change(array, m.tensor([2.0, 3.0])) is array and array.tolist() == expected.tolist()
    with pytest.raises(RuntimeError, match="detach"):
        change(array, m.ones(2, requires_grad=True))


def test_numpys_operators_and_functions_give_tensors():
    x = m.tensor([1.0, 4.0], requires_grad=True)
    (np.array([1, 2], "f") * x - np.float64(3) / x).sum().backward()
    assert x.grad.tolist() == [4, 2 + 3 / 16] and (np.array([2, 2]) < x).tolist() == [False, True]
    assert np.sqrt(x.detach()).equal(m.tensor([1.0, 2.0])) and np.add.reduce(x.detach()) == 5
    table = np.add.outer(x.detach(), x.detach())  # an array, as with PyTorch
    assert isinstance(table, np.ndarray) and table.tolist() == [[2, 5], [5, 8]]
    with pytest.raises(TypeError, match="out must be an array"):
        np.sqrt(np.ones(2), out=x.detach())


def test_a_masked_array_keeps_its_mask_beside_a_tensor():
    array, x = np.ma.array([1.0, 2.0], mask=[False, True]), m.ones(2)
    results = array + x, array * x, array - x, np.add(array, x), np.add(x, array)
    assert [each.tolist() for each in results] == [[value, None] for value in (2, 1, 0, 2, 2)]
    with pytest.raises(TypeError, match=r"filled\(\)"):
        x + array
