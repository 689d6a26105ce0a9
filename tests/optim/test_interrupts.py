"""An update is whole or absent, wherever a signal comes."""

import contextlib
import faulthandler
import gc
import itertools
import random
import signal
import sys

import pytest
from optim.runs import Lion, each_mode, stepper, weight

import minigrad
from minigrad import amp, enable_grad, is_grad_enabled, lr, nn, optim


@contextlib.contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def signalled(function, moment, without=None):
    """Calls it, with SIGINT at that call or return inside. False if it has fewer."""
    events = itertools.count()

    def profile(frame, event, argument):
        # Python swallows an exception in a finalizer, and in a generator that is being dropped.
        if frame.f_code.co_name != "<genexpr>" and event != without and next(events) == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    with contextlib.suppress(KeyboardInterrupt):
        gc.disable()
        sys.setprofile(profile)
        try:
            function()
        finally:
            sys.setprofile(None)
            gc.enable()
    return next(events) > moment


class Logging(optim.Adam):
    def step(self):
        super().step()
        self.param_groups[0]["steps"] = self.param_groups[0].get("steps", 0) + 1


class Run:
    """Each update takes 1 from both weights."""

    def __init__(self, mode, kind=optim.Adam):
        self.weights, self.decay = [weight(), weight()], lr.StepDecay(1.0, 1000, 1)
        self.optimizer = kind([{"params": [w]} for w in self.weights], lr=self.decay)
        self.step = stepper(mode, self.optimizer, lambda: self.weights[0] + self.weights[1])

    def counts(self):
        state = self.optimizer.state_dict()
        steps = [int(state["state"].get(i, {}).get("step", 0)) for i in range(2)]
        found = {self.optimizer.num_updates, self.decay.step_num}
        found |= {round(-w.item()) for w in self.weights}
        return found | set(steps) if isinstance(self.optimizer, optim.Adam) else found


@pytest.fixture(autouse=True)
def ctrl_c():
    with handling(signal.SIGINT, signal.default_int_handler):
        yield


@pytest.mark.parametrize(
    "mode, kind",
    [(mode, optim.Adam) for mode in ("eager", "compile", "program")]
    + [("eager", Lion), ("eager", Logging)],
)
def test_ctrl_c_at_any_point_of_a_step(mode, kind):
    run = Run(mode, kind)
    for _ in range(3):
        run.step()
    for moment in itertools.takewhile(lambda n: signalled(run.step, n), itertools.count()):
        assert len(run.counts()) == 1, moment
        run.step()
    assert len(run.counts()) == 1 and moment > 10


def test_ctrl_c_at_any_point_of_the_first_update():
    for moment in itertools.count():
        run = Run("eager")
        sum(run.weights).backward()
        if not signalled(run.optimizer.step, moment):
            break
        (count,) = run.counts()
        run.step()
        assert run.counts() == {count + 1}, moment


@each_mode
@pytest.mark.parametrize("raises", [True, False])
def test_a_timers_handler_sees_no_half_update(mode, raises):
    run, seen = Run(mode), []
    run.step()

    def handler(number, frame):
        seen.append({round(-w.item()) for w in run.weights} | {run.decay.step_num})
        if raises:
            raise KeyboardInterrupt

    with handling(signal.SIGALRM, handler):
        for count in range(150):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0002, 0.001))
                while len(seen) == count:
                    run.step()
    assert {len(each) for each in seen} == {1} and len(run.counts()) == 1


def test_one_ctrl_c_does_not_change_how_later_signals_are_handled():
    run, seen = Run("eager", Lion), []

    def note(number, frame):
        seen.append(number)

    def closure():
        signal.raise_signal(signal.SIGINT)
        seen.append("went on")

    with handling(signal.SIGUSR1, note):
        for moment in itertools.takewhile(lambda n: signalled(run.step, n), itertools.count()):
            signal.raise_signal(signal.SIGUSR1)
            with pytest.raises(KeyboardInterrupt):
                optim.LBFGS([weight()]).step(lambda: closure() or weight())
            assert seen == [signal.SIGUSR1, "went on"], moment
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            assert signal.getsignal(signal.SIGUSR1) is note
            seen.clear()


def test_ctrl_c_while_clipping_leaves_gradients_on():
    w = weight()
    (w * 2).backward()
    for moment in itertools.count():
        with enable_grad():
            # Python handles no signal just before a native call.
            if not signalled(lambda: nn.utils.clip_grad_value_(w, 1), moment, without="c_call"):
                break
            assert is_grad_enabled(), moment
    assert moment > 5


def test_a_second_ctrl_c_ends_a_step_in_python():
    reached = []

    def closure():
        for count in 1, 2, 3:
            reached.append(count)
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        optim.LBFGS([weight()]).step(closure)
    assert reached == [1, 2] and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_at_any_point_of_a_schedulers_step():
    optimizer = optim.SGD([{"params": [weight()]} for _ in range(2)], lr=1.0)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for moment in itertools.takewhile(lambda n: signalled(scheduler.step, n), itertools.count()):
        rates = {group["lr"] for group in optimizer.param_groups}
        assert rates == {0.5**scheduler.last_epoch}, moment
    assert moment > 10


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_step_that_was_left_after_unscaling_does_not_scale_the_next(set_to_none):
    w, scaler = weight(), amp.GradScaler()
    optimizer = optim.SGD([w], lr=1.0)
    scaler.scale(w * 1).backward()
    scaler.unscale_(optimizer)
    optimizer.zero_grad(set_to_none)
    scaler.scale(w * 1).backward()
    scaler.step(optimizer)
    assert w.item() == -1


@pytest.mark.parametrize("unscales", [True, False])
@pytest.mark.parametrize("clears", ["first", "after scaling", "last"])
def test_ctrl_c_in_a_scaled_step_leaves_the_next_its_true_gradients(clears, unscales):
    def step():
        if clears == "first":
            optimizer.zero_grad()
        loss = scaler.scale(sum(weights))
        if clears == "after scaling":
            optimizer.zero_grad(set_to_none=False)
        loss.backward()
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    for moment in itertools.count():
        weights, scaler = [weight(), weight()], amp.GradScaler()
        optimizer = optim.SGD(weights, lr=1.0)
        if not signalled(step, moment, without="c_call"):
            break
        if clears == "last" and optimizer.num_updates:
            optimizer.zero_grad()
        # As without a scaler, a gradient that was neither used nor cleared counts with the next.
        left = clears == "last" and weights[0].grad is not None
        expected = weights[0].item() - 1 - left
        step()
        assert [w.item() for w in weights] == [expected] * 2, moment
    assert moment > 50


@pytest.mark.filterwarnings("ignore::minigrad.EagerFallbackWarning")
def test_a_compiled_backward_pass_joins_gradients_that_were_left_unscaled():
    w, scaler = weight(), amp.GradScaler()
    optimizer = optim.SGD([w], lr=1.0)
    backward = minigrad.compile(lambda: scaler.scale(w * 1).backward())
    backward(), backward()
    scaler.unscale_(optimizer)
    backward()
    scaler.step(optimizer)
    assert w.item() == -3


def modes():
    autocast = minigrad.is_autocast_enabled("cpu"), minigrad.get_autocast_dtype("cpu")
    return is_grad_enabled(), minigrad.is_inference_mode_enabled(), autocast


@pytest.mark.parametrize(
    "make",
    [minigrad.no_grad, minigrad.inference_mode, lambda: amp.autocast("cpu", minigrad.float16)],
)
def test_ctrl_c_at_the_edge_of_a_block_leaves_its_mode(make):
    def block():
        with make():
            modes()

    before = modes()
    for function in block, make()(modes):
        for moment in itertools.count():
            if not signalled(function, moment, without="c_call"):
                break
            assert modes() == before, moment
        assert moment > 5


def test_a_native_handler_outlasts_a_step_in_python(tmp_path):
    seen = []
    with handling(signal.SIGUSR1, lambda *_: seen.append(1)), open(tmp_path / "log", "w") as log:
        faulthandler.register(signal.SIGUSR1, log, all_threads=False, chain=True)
        try:
            Run("eager", Lion).step()
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert seen == [1] and "test_a_native_handler" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_scaler_goes_on_after_one_missed_update(compiled):
    weights, scaler = [weight(), weight()], amp.GradScaler()
    optimizers = [optim.SGD([w], lr=1.0) for w in weights]

    def step():
        for w, optimizer in zip(weights, optimizers, strict=True):
            optimizer.zero_grad()
            scaler.scale(w * 1).backward()
            scaler.step(optimizer)

    step = minigrad.compile(step) if compiled else step
    for _ in range(2):
        step(), step(), scaler.update()
    assert [w.item() for w in weights] == [-4, -4]
    step(), step()
    with pytest.raises(RuntimeError, match=r"since the last update"):
        step()
