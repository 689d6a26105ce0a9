"""Tensors on a GPU: making, moving, showing and saving them, and minigrad.cuda itself."""

import copy
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import minigrad as m
from minigrad import cuda, static
from minigrad.testing import assert_close
from minigrad.utils import data

MAKERS = [
    "m.tensor([[1, 2]], **on)", "m.tensor([m.tensor(1.0), 2.0], **on)", "m.tensor([], **on)",
    "m.as_tensor(np.arange(3.0), **on)", "m.as_tensor(True, **on)", "m.zeros(2, 3, **on)",
    "m.full((2,), m.tensor(3, device='cpu'), **on)", "m.arange(5, **on)", "m.eye(2, 3, **on)",
    "m.empty(2, 3, 2, 2, memory_format=m.channels_last, **on)", "m.linspace(0, 1, 5, **on)",
    "m.logspace(0, 1, 3, **on)", "m.tril_indices(3, 3, **on)", "m.rand(5, **on)",
    "m.randn(5, dtype=m.float16, **on)", "m.randint(9, (5,), **on)", "m.randperm(7, **on)",
    "m.normal(1.0, 2.0, (3,), **on)", "m.rand(3, generator=m.Generator(**on), **on)",
    "m.nn.Transformer.generate_square_subsequent_mask(3, **on)",
]  # fmt: skip
FOLLOWERS = [
    "m.tensor(x)", "m.as_tensor(x, m.float64)", "m.Tensor(x)", "m.ones_like(x)", "m.rand_like(x)",
    "m.randint_like(x, 5)", "x.new_zeros(2)", "x.new_tensor([1, 2])", "x.new([1, 2])",
    "m.ones(2, 2, out=x)", "m.normal(x)", "m.normal(0.0, x.requires_grad_())", "m.bernoulli(x)",
    "x.bernoulli_(m.full((2,), 0.5, device='cpu'))", "x.exponential_()", "m.multinomial(x, 2)",
    "x[[1, 0]]", "x[np.array([1])]", "x.unflatten(1, (1, 2))", "x.type(m.float64)",
    "m.ones(2, device='cpu').type_as(x)", "copy.deepcopy(x)", "pickle.loads(pickle.dumps(x.T))",
]  # fmt: skip


def made(code, **names):
    m.manual_seed(0)
    return eval(code, globals(), names)


def python(code):
    home = Path(m.__file__).parents[1]  # the checkout may have another build
    run = subprocess.run([sys.executable, "-c", code], cwd=home, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


@pytest.mark.parametrize("code", MAKERS)
def test_a_new_tensor_is_on_the_named_or_the_default_device(code):
    expected = made(code, on={}).cuda()
    assert_close(made(code, on={"device": "cuda"}), expected, check_stride=True)
    with m.device("cuda"):
        assert_close(made(code, on={}), expected)
        assert_close(made(code, on={"device": "cpu"}), expected.cpu())


@pytest.mark.parametrize("code", FOLLOWERS)
def test_a_derived_tensor_follows_its_source_and_not_the_default(code):
    x = m.tensor([[0.1, 0.9], [0.6, 0.4]])
    expected = made(code, x=x.clone())
    assert_close(made(code, x=x.cuda()), expected.cuda())
    with m.device("cuda"):
        assert_close(made(code, x=x.clone()), expected)


def test_moves_copy_only_when_they_must_and_pass_gradients_back():
    x = m.arange(6.0).view(2, 3).requires_grad_()
    y = x.T.to("cuda", m.float64)
    assert (y.device, y.get_device(), y.stride()) == (m.device("cuda", 0), 0, (1, 3))
    assert y.cuda() is y.to(0) is y.to(y) is m.as_tensor(y) is y
    assert y.to("cuda", copy=True).data_ptr() != y.data_ptr()
    assert m.zeros_like(x, device=0).is_cuda
    (y * y).cpu().sum().backward()
    assert_close(x.grad, 2 * x)


def test_the_default_device_nests_and_belongs_to_its_thread():
    seen = []
    with m.device("cuda"):
        with pytest.raises(KeyError), m.device("cpu"):
            seen.append(m.get_default_device())
            raise KeyError
        thread = threading.Thread(target=lambda: seen.append(m.get_default_device()))
        thread.start(), thread.join()
        seen.append(m.get_default_device())
    assert [*map(str, [*seen, m.get_default_device()])] == ["cpu", "cpu", "cuda:0", "cpu"]


def test_the_default_device_leaves_random_states_and_data_on_the_host():
    items = [(np.float32(i), i, i / 2) for i in range(4)]
    with m.device("cuda"):
        weighted = data.WeightedRandomSampler([1, 2], 2)
        (batch,) = data.DataLoader(data.random_split(items, [3, 1])[0], 3, shuffle=True)
        m.set_rng_state(state := m.get_rng_state())
        assert all(x.is_cpu for x in (state, weighted.weights, *batch, m.FloatTensor(2)))


def test_a_loader_batches_a_data_set_that_is_on_the_gpu():
    x = m.arange(5, device="cuda")
    batches = [batch for (batch,) in data.DataLoader(data.TensorDataset(x), 2, shuffle=True)]
    assert_close(m.cat(batches).sort().values, x)


@pytest.mark.parametrize(
    ("code", "kind", "words"),
    [
        ("x + x.cpu()", RuntimeError, "one device, got cuda:0 and cpu"),
        ("m.cat([x, x.cpu()])", RuntimeError, "one device"),
        ("m.nn.Linear(2, 2)(x)", RuntimeError, "one device"),
        ("m.neg(x, out=x.cpu())", RuntimeError, "`out` is on cpu"),
        ("assert_close(x, x.cpu())", AssertionError, "device cpu, got cuda:0"),
        ("x.cuda('cpu')", ValueError, "expected a CUDA device"),
        ("cuda.synchronize('cpu')", ValueError, "expected a CUDA device"),
        ("x.to(cuda.device_count())", RuntimeError, "the last GPU is"),
        ("cuda.set_device(cuda.device_count())", RuntimeError, "the last GPU is"),
        ("m.set_default_device('cuda:99')", RuntimeError, "the last GPU is"),
    ],
)
def test_a_wrong_device_is_named(code, kind, words):
    with pytest.raises(kind, match=words):
        made(code, x=m.ones(2, device="cuda"))
    assert m.ones(1).is_cpu and cuda.current_device() == 0


def test_printing_and_pickling_keep_the_device_also_beside_a_program():
    x = m.tensor([1.0, 2.0], m.bfloat16, "cuda", True)
    text = "tensor([1., 2.], device='cuda:0', dtype=minigrad.bfloat16, requires_grad=True)"
    with static.program_guard(static.Program()):
        assert repr(x) == text
        saved = pickle.dumps(x)
    assert repr(pickle.loads(saved)) == repr(copy.deepcopy(x)) == text
    assert repr(m.ones(0, 2, device="cuda")) == "tensor([], device='cuda:0', size=(0, 2))"
    assert f"{x[1]:.1f}" == "2.0"


def test_type_names_say_where_a_tensor_is():
    x = cuda.LongTensor([1, 2])
    assert_close(x, m.tensor([1, 2], device="cuda"))
    assert isinstance(x, cuda.LongTensor) and not isinstance(x, m.LongTensor)
    assert x.type(m.FloatTensor).type() == "minigrad.FloatTensor"
    assert x.cpu().type("torch.cuda.HalfTensor").type() == "minigrad.cuda.HalfTensor"


def test_every_way_to_ask_finds_the_gpu():
    assert cuda.is_available() and m.accelerator.is_available() and m.backends.cuda.is_built()
    assert not (m.mps.is_available() or m.backends.mps.is_available())
    assert m.accelerator.current_accelerator(check_available=True) == m.device("cuda")
    assert float(m.version.cuda) >= 13
    properties = cuda.get_device_properties("cuda:0")
    assert cuda.get_device_name() == properties.name != ""
    assert cuda.get_device_capability(0) == (properties.major, properties.minor) >= (7, 5)
    assert properties.total_memory > 2**20 > properties.multi_processor_count > 0


def test_memory_is_counted_and_given_back():
    m.ones(1, device="cuda")
    cuda.empty_cache()
    cuda.reset_peak_memory_stats()
    before = cuda.memory_allocated()
    x = m.zeros(2**16, dtype=m.uint8, device="cuda")
    held = cuda.memory_allocated()
    assert before + 2**16 <= held <= cuda.memory_reserved()
    del x
    cuda.empty_cache()
    assert cuda.memory_allocated() == cuda.memory_reserved() == before
    assert cuda.max_memory_reserved() >= cuda.max_memory_allocated() == held
    cuda.reset_peak_memory_stats()
    assert cuda.max_memory_allocated() == before


def test_seeds_and_states_repeat_draws():
    cuda.manual_seed_all(5)
    states, first = cuda.get_rng_state_all(), m.rand(3, device="cuda")
    assert cuda.initial_seed() == 5 and len(states) == cuda.device_count()
    cuda.set_rng_state_all(states)
    assert m.rand(3, device="cuda").equal(first)
    cuda.seed()
    assert not m.rand(3, device="cuda").equal(first)


def test_synchronize_raises_what_a_kernel_met():
    m.ones(2, device="cuda")[m.tensor([2], device="cuda")]
    with pytest.raises(IndexError):
        cuda.synchronize()


def test_importing_and_seeding_do_not_start_cuda():
    code = """
import minigrad as m
m.cuda.manual_seed(0), m.cuda.empty_cache(), m.backends, m.version, m.nn.Linear(1, 1)
print(m.cuda.memory_allocated(), m.cuda.is_initialized())
m.ones(1, device="cuda")
print(m.cuda.is_initialized())
"""
    assert python(code).split() == ["0", "False", "True"]


def test_a_child_that_is_forked_after_seeding_can_use_the_gpu():
    code = """
import os, minigrad as m
m.manual_seed(1), m.cuda.manual_seed_all(2), m.cuda.seed(), m.cuda.manual_seed(3)
m.train.seed_everything(4)
if os.fork() == 0:
    print(m.ones(3, device="cuda").sum().item(), flush=True)
    os._exit(0)
os.wait()
"""
    assert python(code).split() == ["3.0"]


def test_check_lists_the_gpu_and_trains_on_it():
    lines = python("from minigrad._check import check; assert check()").splitlines()
    assert any(line.startswith(f"cuda:0: {cuda.get_device_name()}") for line in lines)
    assert lines[-1].startswith("static mode on cuda") and lines[-1].endswith("ok")


@pytest.mark.parametrize("wrap", [lambda f: f, m.compile])
@pytest.mark.parametrize("value", [5, m.tensor([5.0])])
def test_a_mask_on_the_host_picks_what_is_assigned(wrap, value):
    x = m.zeros(3, device="cuda")
    wrap(lambda mask: x.__setitem__(mask, value))(m.tensor([True, False, True]))
    assert x.tolist() == [5, 0, 5]


def test_only_a_0d_seed_may_come_from_the_host():
    x = m.ones(2, device="cuda", requires_grad=True)
    x.sum().backward(m.tensor(3.0))
    with pytest.raises(RuntimeError, match="gradient is on cpu, the tensor on cuda:0"):
        (x + 1).backward(m.ones(2))
    assert x.grad.tolist() == [3, 3]


@pytest.mark.parametrize("used", [0, 1])
def test_the_zeros_for_an_unused_output_are_beside_that_output(used):
    class Spread(m.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2, x.cpu() * 3

        @staticmethod
        def backward(ctx, here, there):
            assert here.is_cuda and there.is_cpu
            return here * 2 + there.cuda() * 3

    x = m.ones(1, device="cuda", requires_grad=True)
    Spread.apply(x)[used].backward()
    m.compile(lambda: Spread.apply(x)[used].backward())()
    assert x.grad.item() == 2 * (2 + used)
