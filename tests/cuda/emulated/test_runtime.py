"""The allocator, the stream and graphs, seen through the emulator's counters."""

import gc
import os
import subprocess
import sys
import textwrap

import pytest
from cuda.emulated import emulator
from cuda.updates import updated_rows

import minigrad
from minigrad import cuda, nn, optim, static
from minigrad.nn import functional as F


def in_new_process(code, **settings):
    names = "import minigrad as m\nfrom minigrad import cuda\nfrom cuda.emulated import emulator\n"
    done = subprocess.run(
        [
            sys.executable,
            "-Wignore",
            "-c",
            f"import sys; sys.path = {sys.path}\n{names}{textwrap.dedent(code)}",
        ],
        env=os.environ | {"MINIGRAD_CUDA_CACHE": "1"} | settings,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_a_freed_block_is_used_again_without_a_wait():
    code = """
        m.ones(1000, device="cuda") + 1
        with emulator.counting() as gained:
            for _ in range(10):
                m.ones(1000, device="cuda") + 1
        print(gained.mallocs, gained.synchronizations, cuda.memory_allocated())
        print(cuda.memory_reserved() >= 8000)
        cuda.empty_cache()
        print(cuda.memory_reserved())
    """
    assert in_new_process(code) == ["0", "0", "0", "True", "0"]


def test_the_cache_is_given_up_before_memory_runs_out():
    code = """
        megabytes = lambda count: m.empty(count << 18, device="cuda")
        kept = m.arange(3, device="cuda")
        megabytes(5), megabytes(4)
        print(megabytes(7).nbytes >> 20)
        try:
            megabytes(13)
        except cuda.OutOfMemoryError as error:
            print("13 MiB" in str(error), kept.sum().item())
    """
    assert in_new_process(code, MINIGRAD_EMULATOR_MEMORY=str(12 << 20)) == ["7", "True", "3"]


def test_a_driver_without_devices_says_so():
    code = """
        try:
            m.ones(1, device="cuda")
        except RuntimeError as error:
            print(cuda.is_available(), "shows no GPU" in str(error))
    """
    assert in_new_process(code, MINIGRAD_EMULATOR_DEVICES="0") == ["False", "True"]


def test_a_forked_child_is_told_that_it_cannot_use_the_gpu():
    code = """
        import os
        x = m.ones(3, device="cuda")
        if os.fork() == 0:
            try:
                x + 1
            except RuntimeError as error:
                del x
                print("forked" in str(error), flush=True)
            os._exit(0)
        print(os.wait()[1], x.sum().item())
    """
    assert in_new_process(code) == ["True", "0", "3.0"]


def test_threads_may_wait_for_a_plan_whose_maker_is_looking_for_a_library():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        compiled, x = m.compile(lambda x: (x * 2 + 1) * x), m.ones(1, device="cuda")
        print(*ThreadPoolExecutor(3).map(lambda _: compiled(x).item(), range(3)))
    """
    assert in_new_process(code, MINIGRAD_CUDA_NVRTC="1") == ["3.0"] * 3


def test_a_source_may_change_as_soon_as_it_has_been_sent():
    for size in (3, 5000):
        source = minigrad.ones(size)
        sent = source.cuda()
        source.zero_()
        assert sent.sum().item() == size


def test_a_copy_between_gpus_waits_for_its_source_and_holds_it():
    x = minigrad.arange(100.0, device="cuda:0") * 2
    y = x.to("cuda:1")
    x.zero_()
    assert x.sum().item() == 0
    assert y.sum().item() == 9900 and emulator.current_device() == 0


def training():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 3)).cuda()
    return model, optim.Adam(model.parameters(), minigrad.lr.ExponentialDecay(0.1, 1, 0.9))


def batch():
    return minigrad.randn(5, 4, device="cuda"), minigrad.randint(3, (5,), device="cuda")


def train_step():
    model, optimizer = training()

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return model, step


def explicit_step():
    model, optimizer = training()
    with static.program_guard(program := static.Program()):
        loss = F.cross_entropy(model(static.data("x", [5, 4])), static.data("y", [5], "int64"))
        optimizer.minimize(loss)
    return lambda x, y: static.Executor().run(program, {"x": x, "y": y}, [loss], False)


def steady(step):
    """What one more call costs, once all has settled. No feed or result has an earlier address."""
    held = [(feeds := batch(), step(*feeds)) for _ in range(8)]
    feeds = batch()
    with emulator.counting() as gained:
        held.append(step(*feeds))
    return gained


def test_an_eager_step_brings_nothing_to_the_host():
    gained = steady(train_step()[1])
    assert (gained.bytes_to_host, gained.bytes_to_device, gained.graph_launches) == (0, 0, 0)


@pytest.mark.parametrize("make", [lambda: minigrad.compile(train_step()[1]), explicit_step])
def test_a_step_is_one_graph(make):
    gained = steady(make())
    assert (gained.graph_launches, gained.captures, gained.bytes_to_host) == (1, 0, 0)
    assert gained.kernel_launches == 5  # the key, the rate, the settings, feeds in, results out


def test_a_graph_is_captured_again_when_a_parameter_moves():
    model, step = train_step()
    steady(compiled := minigrad.compile(step))
    old = model[0].weight.data
    model[0].weight.data, values = old.clone(), old.tolist()
    with emulator.counting() as gained:
        compiled(*batch())
    assert gained.captures == 1 and old.tolist() == values != model[0].weight.tolist()


def test_a_graph_frees_its_arena_with_its_function():
    while gc.collect():  # what a native object held in an earlier test goes one round later
        pass
    before = cuda.memory_allocated()
    steady(minigrad.compile(train_step()[1]))
    gc.collect()
    assert cuda.memory_allocated() == before


def test_running_statistics_are_kept_for_a_failure_in_one_launch():
    def launches(count):
        norms = nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(count))).cuda()

        @minigrad.compile
        def step(x, y):
            with minigrad.no_grad():
                return nn.functional.cross_entropy(norms(x[:, :2]), y % 2)

        return steady(step).kernel_launches

    assert launches(5) == launches(1)


def test_plans_with_control_flow_launch_directly():
    @minigrad.compile
    def branching(x, y):
        return minigrad.cond(y.sum() > 2, x.sin, x.cos).softmax(0).cumsum(0).softmax(1).sum()

    assert steady(branching).graph_launches == 0


def test_a_failed_capture_warns_once_and_is_not_tried_again(monkeypatch):
    def losses(wrap):
        minigrad.manual_seed(0)
        step = wrap(train_step()[1])
        return [step(*batch()).item() for _ in range(5)]

    monkeypatch.setenv("MINIGRAD_EMULATOR_GRAPHS", "0")
    words = r"test_runtime.py:\d+: could not capture a CUDA graph.*CaptureInvalidated"
    with emulator.counting() as gained, pytest.warns(RuntimeWarning, match=words) as warned:
        assert losses(minigrad.compile) == pytest.approx(losses(lambda step: step), rel=1e-5)
    assert (len(warned), gained.captures, gained.graph_launches) == (1, 1, 0)


def test_a_failed_capture_whose_warning_is_an_error_updates_nothing(monkeypatch):
    monkeypatch.setenv("MINIGRAD_EMULATOR_GRAPHS", "0")
    model, step = train_step()
    (compiled := minigrad.compile(step))(*batch())
    before = model[0].weight.tolist()
    with pytest.raises(RuntimeWarning):
        compiled(*batch())
    assert model[0].weight.tolist() == before
    compiled(*batch())
    assert model[0].weight.tolist() != before


def test_one_launch_updates_454_parameters():
    def launches(count):
        with emulator.counting() as gained:
            updated_rows(count, 1, "cuda")
        return gained.kernel_launches

    assert launches(50) == launches(454) == launches(455) - 1


def test_capture_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("MINIGRAD_DEBUG", "no-capture")
    assert steady(minigrad.compile(train_step()[1])).graph_launches == 0


def test_the_profiler_sees_the_kernels_of_a_graph():
    steady(compiled := minigrad.compile(train_step()[1]))
    with minigrad.profiler.profile() as taken:
        compiled(*batch())
    assert "adam" in taken.key_averages().table()
