"""What scripts ask and set before they begin."""

import copy
import pickle

import numpy as np
import pytest

import minigrad as m
import minigrad.backends.cudnn as cudnn
import minigrad.distributed as dist


def test_the_limits_of_a_dtype_can_be_copied_and_pickled():
    for limits in m.finfo(m.float16), m.iinfo(m.int8):
        assert copy.deepcopy(limits) == pickle.loads(pickle.dumps(limits)) == limits
    assert pickle.loads(b"cminigrad._limits\nfinfo\n(tR.") == m.finfo()


def test_every_way_to_choose_a_device_finds_the_cpu():
    for module in (m.cuda, m.mps, m.accelerator, m.backends.mps, cudnn):
        assert module.is_available() is False
    assert m.cuda.device_count() == m.accelerator.device_count() == m.cuda.memory_allocated() == 0
    assert m.accelerator.current_accelerator(check_available=True) is cudnn.version() is None
    assert (m.accelerator.current_accelerator() is None) == (m.version.cuda is None)
    assert not dist.is_initialized() and not m.cuda.is_bf16_supported()
    m.set_default_device("cpu")
    assert m.get_default_device() == m.ones(1).device == m.device("cpu")


def test_settings_for_gpus_leave_results_alone(monkeypatch):
    def result():
        return (m.rand(9, 9) @ m.rand(9, 9)).tolist()

    m.manual_seed(0)
    expected = result()
    m.manual_seed(0)
    m.cuda.manual_seed_all(0 if m.version.cuda else 1)  # with the back end, it seeds the CPU too
    m.cuda.empty_cache()
    m.cuda.set_device(-1)
    monkeypatch.setattr(cudnn, "benchmark", True)
    monkeypatch.setattr(m.backends.cuda.matmul, "allow_tf32", True)
    assert result() == expected


@pytest.mark.parametrize(
    ("write", "read", "value"),
    [
        (m.set_float32_matmul_precision, m.get_float32_matmul_precision, "high"),
        (m.use_deterministic_algorithms, m.are_deterministic_algorithms_enabled, True),
        (m.set_num_interop_threads, m.get_num_interop_threads, 3),
    ],
)
def test_a_setting_is_remembered(write, read, value):
    before = read()
    write(value)
    after = read()
    write(before)
    assert after == value != before


@pytest.mark.parametrize(
    ("code", "error", "words"),
    [
        ("m.ones(1).cuda()", RuntimeError, "'cuda' is not available"),
        ("m.ones(1).to(1)", RuntimeError, "'cuda:1' is not available"),
        ("m.set_default_device('cuda')", RuntimeError, "'cuda' is not available"),
        ("m.cuda.synchronize()", RuntimeError, "not available"),
        ("m.cuda.set_device(0)", RuntimeError, "not available"),
        ("m.cuda.get_device_name(0)", RuntimeError, "not available"),
        ("m.set_float32_matmul_precision('low')", ValueError, "'highest'"),
        ("m.set_num_interop_threads(0)", RuntimeError, "at least 1"),
        ("m.set_printoptions(profile='long')", ValueError, "'short'"),
        ("m.set_printoptions(precision=-1)", ValueError, "0 or more"),
        ("m.set_printoptions(linewidth=1.5)", TypeError, "integer"),
        ("m.finfo(m.int8)", TypeError, "iinfo"),
        ("m.iinfo(m.bool)", TypeError, "integer dtype"),
    ],
)
def test_refusals(code, error, words):
    with pytest.raises(error, match=words):
        eval(code)


def test_limits_agree_with_numpy():
    for name in ("float16", "float32", "float64"):
        for field in ("bits", "eps", "min", "max", "tiny", "smallest_normal", "resolution"):
            ours = np.array(getattr(m.finfo(getattr(m, name)), field), name)
            assert ours == getattr(np.finfo(name), field)
    for name in ("uint8", "int8", "int16", "int32", "int64"):
        ours, theirs = m.iinfo(getattr(m, name)), np.iinfo(name)
        assert (ours.bits, ours.min, ours.max) == (theirs.bits, theirs.min, theirs.max)
    assert m.finfo() == m.finfo(m.float32) and m.finfo(m.bfloat16).max == 255 * 2.0**120


def test_the_names_for_tf32_are_one_setting():
    matmul = m.backends.cuda.matmul
    m.set_float32_matmul_precision("medium")
    assert (matmul.allow_tf32, matmul.fp32_precision) == (True, "tf32")
    matmul.allow_tf32 = False
    assert m.get_float32_matmul_precision() == "highest"
    matmul.fp32_precision = "tf32"
    assert m.get_float32_matmul_precision() != "highest"
    m.set_float32_matmul_precision("highest")
    assert not matmul.allow_tf32
