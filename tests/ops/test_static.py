"""Each row gives eager mode's results and gradients in a program, and nothing lacks a row."""

import functools
import inspect
import itertools
import re

import pytest
from ops import programs
from ops.rows import assert_close, each, laid_out
from ops.table import ROWS

import minigrad
from minigrad import _C, static
from minigrad._system import settings


def dtype_for(row):
    return "float64" if "float64" in row.dtypes else row.dtypes[0]


def with_gradients(row, *inputs):
    """The row's results, followed by the gradients of a loss that is made of them."""
    if "gradients" in row.without:
        return row.run_on_copies(*inputs)
    tensors = [x.detach() for x in inputs]
    leaves = row.with_gradients(tensors)
    outputs = row.run_on_copies(*tensors)
    loss = sum(x.sum() for x in leaves) + sum(y.sin().sum() for y in outputs if y.requires_grad)
    grads = minigrad.autograd.grad(loss, leaves) if leaves else ()
    return [y.detach() for y in (*outputs, *grads)]


def seeded(function, *args):
    minigrad.manual_seed(0)
    return function(*args)


def compile_row(function, row, **options):
    row.run(*map(minigrad.tensor, row.arrays(dtype_for(row))))  # it is made a function only once
    return minigrad.compile(function, fullgraph=True, **options)


def build(row):
    program, feeds = static.Program(), []
    with static.program_guard(program, static.Program()):
        for name, spec, array in zip("abcde", row.inputs, row.arrays(dtype_for(row)), strict=False):
            sizes = zip(spec.shape.split(), array.shape, strict=True)
            shape = [None if letter == "n" else size for letter, size in sizes]
            feeds.append(static.data(name, shape, array.dtype))
        return program, with_gradients(row, *feeds)


@each(ROWS, "static")
def test_executor_with_a_free_size(row):
    program, fetches = build(row)
    dtype = dtype_for(row)
    for n in (3, 7) if "empty" in row.without else (3, 1, 0):
        arrays = row.arrays(dtype, n=n)
        expected = seeded(with_gradients, row, *map(minigrad.tensor, arrays))
        feed = dict(zip("abcde", arrays, strict=False))
        assert_close(seeded(static.Executor().run, program, feed, fetches), expected, dtype, n)


@each(ROWS, "static")
def test_compile(row):
    dtype, function = dtype_for(row), functools.partial(with_gradients, row)
    compiled = compile_row(function, row, dynamic=False)
    cases = [(layout, {}) for layout in ("contiguous", *row.layouts())]
    for layout, sizes in cases + [("contiguous", sizes) for sizes in row.sizes[-2:-1]]:
        tensors = [minigrad.from_numpy(laid_out(a, layout)) for a in row.arrays(dtype, **sizes)]
        actual, expected = seeded(compiled, *tensors), seeded(function, *tensors)
        assert_close(actual, expected, dtype, (layout, sizes))
        assert [y.is_contiguous() for y in actual] == [y.is_contiguous() for y in expected], layout


@each(ROWS, "static")
def test_compile_with_a_free_size(row):
    dtype, function = dtype_for(row), functools.partial(with_gradients, row)
    compiled = compile_row(function, row)
    layouts = itertools.cycle(["contiguous", *row.layouts()])
    cases = [(n, "contiguous") for n in (3, 7)] + [(n, next(layouts)) for n in (1, 4, 8, 9)]
    for n, layout in cases + cases[-1:] * 9:  # by then it is planned
        tensors = [minigrad.from_numpy(laid_out(a, layout)) for a in row.arrays(dtype, n=n)]
        try:
            expected = seeded(function, *tensors)
        except (RuntimeError, ValueError, IndexError) as error:
            with pytest.raises(type(error)):
                compiled(*tensors)
            continue
        actual = seeded(compiled, *tensors)
        assert_close(actual, expected, dtype, (layout, n))
        assert [y.is_contiguous() for y in actual] == [y.is_contiguous() for y in expected], layout
    assert compiled._sizes.obstacle is None


@each(ROWS, "static", "gradients")
def test_backward_through_a_compiled_call(row):
    def gradients(run):
        tensors = [minigrad.tensor(array) for array in row.arrays(dtype_for(row))]
        leaves = row.with_gradients(tensors)
        outputs = seeded(run, *tensors)
        loss = sum(x.sum() for x in leaves) + sum(y.sin().sum() for y in outputs if y.requires_grad)
        grads = minigrad.autograd.grad(loss, leaves) if leaves else ()
        return [y.detach() for y in (*outputs, *grads)]

    compiled = compile_row(row.run_on_copies, row)
    assert_close(gradients(compiled), gradients(row.run_on_copies), dtype_for(row), "")


def test_every_primitive_is_reached_by_a_row(monkeypatch, capfd):
    monkeypatch.setenv("MINIGRAD_DEBUG", "dump")  # what the passes make shows only in plans
    listings = []
    for row in ROWS:
        if "static" not in row.without:
            compiled = compile_row(functools.partial(with_gradients, row), row)
            compiled(*map(minigrad.tensor, row.arrays(dtype_for(row))))
            listings += [str(compiled.program), str(build(row)[0]), capfd.readouterr().err]
    reached = set(re.findall(r"(\w+)\(", "\n".join(listings)))
    if "while_loop" in reached:
        reached.add("random_fork")  # a loop runs it, so no program lists it
    reached.add("transfer")  # it needs a GPU; the table's run in tests/cuda is full of it
    reached.add("host_call")  # the collectives of tests/distributed
    # Plans make them of large operands; see tests/static/test_chains.py.
    reached |= {"blocked", "add_rows", "with_epilogue", "log_softmax_at", "cross_entropy_backward"}
    # Of weights that no run changes; see tests/static/test_weights.py.
    reached |= {"fold_weights", "fold_bias", "pack_weights", "packed_matmul", "packed_conv2d"}
    reached |= {"group_norm", "inverted_residual", "window_maxima"}
    reached.add("dropout_attention")  # see test_large_kernels.py
    reached |= {"identity", "detach_"}  # they compute nothing; see tests/static
    assert set(_C._operations()) - reached == set()


# These compute no tensor. The tests of tensors, autograd and compile cover them.
NOT_OPERATIONS = {
    *("backward", "grad", "grad_fn", "is_leaf", "requires_grad", "stop_gradient", "name"),
    *("device", "dim", "ndim", "size", "stride", "is_contiguous", "is_floating_point"),
    *("item", "tolist", "is_sparse", "compile", "manual_seed", "is_grad_enabled"),
    *("is_tensor", "is_complex", "result_type", "promote_types", "can_cast", "from_dlpack"),
    *("data_ptr", "storage_offset", "nelement", "ndimension", "element_size", "itemsize", "nbytes"),
    *("layout", "is_cpu", "is_cuda", "cuda", "get_device", "pin_memory", "new", "type"),
    *("seed", "initial_seed", "get_rng_state", "set_rng_state", "set_printoptions"),
    *("get_default_dtype", "set_default_dtype", "is_anomaly_enabled", "is_inference_mode_enabled"),
    *("register_hook", "register_post_accumulate_grad_hook", "retain_grad", "retains_grad"),
    *("is_autocast_enabled", "get_autocast_dtype", "save", "load"),
    *("is_ipu", "is_maia", "is_meta", "is_mkldnn", "is_mps", "is_mtia", "is_nested", "is_xla"),
    *("is_quantized", "is_sparse_csr", "is_vulkan", "is_xpu"),
    *("is_shared", "share_memory_", "untyped_storage"),
    *("as_torch", "detach_", "conj", "resize_", "resize_as_", "set_default_tensor_type"),
    *settings.__all__,
}


def test_every_public_function_and_method_has_a_row():
    code = " ".join(row.code for row in ROWS) + inspect.getsource(programs).replace("minigrad", "m")
    functions = {n for n, _ in inspect.getmembers(minigrad, inspect.isroutine) if n[0] != "_"}
    methods = {name for name in dir(minigrad.ones(1)) if not name.startswith("_")}
    assert functions - NOT_OPERATIONS - set(re.findall(r"\bm\.(\w+)", code)) == set()
    assert methods - NOT_OPERATIONS - set(re.findall(r"\.(\w+)", code)) == set()
    assert set(minigrad.nn.functional.__all__) - set(re.findall(r"\bF\.(\w+)", code)) == set()
