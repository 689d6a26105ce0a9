"""PyTorch's schedulers in each mode, and users' own. tests/parity checks their rates."""

import copy
import itertools
import json
import pickle
from collections import Counter

import pytest
from optim.runs import (
    MODE_CHANGES,
    SCHEDULERS,
    Problem,
    Schedulers,
    assert_close,
    each_mode,
    each_static_mode,
    rates_applied,
    run,
    stepper,
    weight,
)

from minigrad import TraceError, lr, optim, static
from minigrad.optim import lr_scheduler
from minigrad.optim.lr_scheduler import LRScheduler, StepLR, _LRScheduler


def training(mode, line):
    problem = Problem()
    optimizer = optim.SGD(problem.groups(lr=0.02), lr=0.05, momentum=0.5)
    schedulers = Schedulers(line, optimizer)
    step = stepper(mode, optimizer, problem.loss, after=schedulers.step)

    def rates(count):
        return [(step(), optimizer.last_lr)[1] for _ in range(count)]

    return problem, [optimizer, *schedulers.all], rates, step


def test_every_scheduler_has_a_case():
    assert {line.split("(")[0] for line in SCHEDULERS} == {*lr_scheduler.__all__} - {"LRScheduler"}


@pytest.mark.parametrize(("first", "second"), MODE_CHANGES)
@pytest.mark.parametrize("line", SCHEDULERS)
def test_a_run_resumes_in_another_mode(line, first, second):
    whole, _, unbroken, _ = training("eager", line)
    stopped, saved, before, _ = training(first, line)
    problem, parts, after, step = training(second, line)
    rates = before(8)
    problem.take_weights(stopped)
    parts[0].load_state_dict(saved[0].state_dict())
    for own, theirs in zip(parts[:0:-1], saved[:0:-1], strict=True):
        own.load_state_dict(json.loads(json.dumps(theirs.state_dict())))
    assert rates + after(16) == unbroken(24)
    assert_close(problem.values(), whole.values())
    assert getattr(step, "trace_count", 1) == 1


@each_mode
@pytest.mark.parametrize(
    "line",
    [
        "CosineAnnealingLR(o, 10)",
        "LinearLR(o, 1 / 16, 15 / 16, 10)",
        "LambdaLR(o, lambda n: n / 10)",
    ],
)
def test_a_scheduler_is_restored_in_any_order(mode, line):
    w = weight()
    stopped = optim.SGD([w], lr=0.1)
    saved = Schedulers(line, stopped)
    run(stepper(mode, stopped, w.sum, after=saved.step), 5)
    for order in itertools.permutations(["construct", "scheduler", "optimizer"]):
        if order.index("scheduler") < order.index("construct"):
            continue
        optimizer = optim.SGD([w], lr=0.1)
        for action in order:
            if action == "construct":
                (scheduler,) = Schedulers(line, optimizer).all
            elif action == "scheduler":
                scheduler.load_state_dict(saved.all[0].state_dict())
            else:
                optimizer.load_state_dict(stopped.state_dict())
        assert rates_applied(stepper(mode, optimizer, w.sum), w, 1) == [pytest.approx(0.05, 1e-14)]


class Warmup(_LRScheduler):
    """It skips the constructor, and writes the groups itself."""

    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0
        self.step()

    def step(self, count=None):
        self.count = self.count + 1 if count is None else count
        for group in self.optimizer.param_groups:
            group["lr"] = self.count


class Anonymous(LRScheduler):
    """It does not say which optimizer it drives."""

    def __init__(self, optimizer):
        self.group = optimizer.param_groups[0]

    def step(self):
        self.group["lr"] += 1


class Rising(LRScheduler):
    def get_lr(self):
        return [base + self.last_epoch for base in self.base_lrs]


class Unrelated:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self):
        self.optimizer.param_groups[0]["lr"] += 1


@each_mode
@pytest.mark.parametrize("kind", [Warmup, Anonymous, Rising, Unrelated])
def test_a_users_scheduler_works_between_steps(mode, kind):
    w = weight()
    optimizer = optim.SGD([w], lr=1)
    scheduler, step = kind(optimizer), stepper(mode, optimizer, w.sum)
    assert rates_applied(lambda: (step(), scheduler.step()), w, 3) == [1, 2, 3]
    assert getattr(step, "trace_count", 1) == 1


@each_mode
@pytest.mark.parametrize("kind", [Warmup, Anonymous, Rising])
def test_a_users_scheduler_is_replayed_inside_a_step(mode, kind):
    w = weight()
    optimizer = optim.SGD([w], lr=1)
    scheduler = kind(optimizer)
    step = stepper(mode, optimizer, w.sum, after=lambda loss: scheduler.step())
    assert rates_applied(step, w, 3) == [1, 2, 3]
    assert getattr(step, "trace_count", 1) == 1


@pytest.mark.parametrize("kind", [Warmup, Unrelated])
def test_what_cannot_be_replayed_is_refused(kind):
    w = weight()
    optimizer = optim.SGD([w], lr=1)
    scheduler = kind(optimizer)
    step = stepper("compile", optimizer, w.sum, after=lambda _: (scheduler.step(), scheduler.count))
    with pytest.raises(TraceError, match=r"test_schedulers\.py:\d+: .* cannot read"):
        step()
    assert (w.item(), optimizer.param_groups[0]["lr"]) == (0, 1)


@each_static_mode
@pytest.mark.parametrize("kind", [Warmup, Anonymous, Rising])
def test_a_step_before_the_update_is_refused(mode, kind):
    w = weight()
    optimizer = optim.SGD([w], lr=1)
    scheduler = kind(optimizer)
    with pytest.raises(TraceError, match="after the update"):
        stepper(mode, optimizer, w.sum, before=lambda loss: scheduler.step())()


@pytest.mark.parametrize("kind", [Warmup, Rising])
def test_making_and_loading_act_at_once_inside_a_guard(kind):
    w, main = weight(), static.Program()
    optimizer = optim.SGD([w], lr=1)
    with static.program_guard(main):
        scheduler = kind(optimizer)
        scheduler.load_state_dict(scheduler.state_dict())
        optimizer.minimize(w.sum())
    assert rates_applied(lambda: static.Executor().run(main), w, 2) == [1, 1]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_drives_a_copy_of_the_optimizer(duplicate):
    scheduler = StepLR(optim.SGD([weight()], lr=8), 1, 0.5)
    twin = duplicate(scheduler)
    twin.step()
    assert (twin.get_last_lr(), scheduler.optimizer.param_groups[0]["lr"]) == ([4], 8)


def test_a_failed_load_changes_nothing():
    _, (optimizer, scheduler), rates, _ = training("eager", SCHEDULERS[18])
    state = scheduler.state_dict()
    state["_schedulers"][2]["_written"].pop()
    rates(7)
    before = scheduler.state_dict()
    with pytest.raises(ValueError, match="expected 2 groups"):
        scheduler.load_state_dict(state)
    assert scheduler.state_dict() == before
    assert optimizer.param_groups[0]["lr"] == scheduler.get_last_lr()[0]


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("StepLR(o, 0)", ValueError),
        ("StepLR(o.param_groups, 1)", TypeError),
        ("StepLR(scheduled, 1)", RuntimeError),
        ("StepLR(o, 1, last_epoch=3)", KeyError),
        ("ExponentialLR(o, -0.5)", ValueError),
        ("LinearLR(o, 0)", ValueError),
        ("ConstantLR(o, 2)", ValueError),
        ("LambdaLR(o, [abs, abs])", ValueError),
        ("CosineAnnealingWarmRestarts(o, 0)", ValueError),
        ("OneCycleLR(o, 0.1)", ValueError),
        ("OneCycleLR(o, 0.1, 10)", ValueError),
        ("CyclicLR(o, 0.1, 1, mode='sine', cycle_momentum=False)", ValueError),
        ("ReduceLROnPlateau(o, factor=1)", ValueError),
        ("SequentialLR(o, [], [])", ValueError),
        ("SequentialLR(o, [ReduceLROnPlateau(o)], [])", ValueError),
    ],
)
def test_bad_arguments_leave_the_optimizer_alone(line, error):
    o, scheduled = optim.Adagrad([weight()]), optim.SGD([weight()], lr.StepDecay(1, 1))
    before = o.state_dict(), scheduled.state_dict()
    with pytest.raises(error):
        eval(line, {**vars(lr_scheduler), "o": o, "scheduled": scheduled})
    assert (o.state_dict(), scheduled.state_dict()) == before


def test_the_state_of_something_else_is_rejected():
    optimizer = optim.SGD([weight()], 1)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 2)
    before, other = scheduler.state_dict(), optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for state in other.state_dict(), optimizer.state_dict(), {**before, "gamma": -1}:
        with pytest.raises(ValueError, match=r"StepLR"):
            scheduler.load_state_dict(state)
    assert scheduler.state_dict() == before


def test_milestones_load_in_the_form_that_pytorch_saves():
    w = weight()
    optimizer = optim.SGD([w], 8)
    scheduler = optim.lr_scheduler.MultiStepLR(optimizer, [9], 0.5)
    scheduler.load_state_dict({"milestones": Counter([1, 3, 3]), "last_epoch": 0})
    step = stepper("eager", optimizer, w.sum, after=lambda _: scheduler.step())
    assert rates_applied(step, w, 4) == [8, 4, 4, 1]


def test_a_callable_objects_state_resumes():
    class Halving:
        def __init__(self):
            self.factor, self.function = 2.0, abs

        def __call__(self, epoch):
            self.factor /= 2
            return self.factor

    first, second = (
        optim.lr_scheduler.LambdaLR(optim.SGD([weight()], lr=1), Halving()) for _ in range(2)
    )
    first.step(), first.step()
    assert first.state_dict()["lr_lambdas"] == [{"factor": 0.25}]
    second.load_state_dict(first.state_dict())
    second.step()
    assert second.get_last_lr() == [0.125]
