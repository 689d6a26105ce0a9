"""Optimizers that users write as they would for PyTorch."""

import copy
from collections import defaultdict

import pytest
from optim.runs import Lion, each_static_mode, rates_applied, run, stepper, weight

import minigrad
from minigrad import TraceError, lr, nn, optim
from minigrad.optim.optimizer import required


def halving():
    return lr.StepDecay(8, 1, 0.5)


class QuietLion(Lion):
    def step(self, closure=None):
        return super().step(closure)


class Skipping(optim.SGD):
    def step(self, closure=None):
        if all(p.grad.isfinite().all() for p in self.param_groups[0]["params"]):
            super().step()
            self.rate_afterwards = self.param_groups[0]["lr"]


class Rewriting:
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data -= self.param_groups[0]["lr"] * p.grad


class Rewritten(Rewriting, optim.SGD):
    pass


class Wrapper(optim.Optimizer):
    def __init__(self, params, lr):
        self.inner = optim.SGD(params, lr)
        self.param_groups, self.state = self.inner.param_groups, defaultdict(dict)

    def step(self):
        self.inner.step()


each_kind = pytest.mark.parametrize("kind", [Lion, QuietLion, Skipping, Rewritten, Wrapper])


@each_kind
def test_a_schedule_ticks_once_for_each_step(kind):
    w, decay = weight(), halving()
    optimizer = kind([w], decay)
    assert rates_applied(stepper("eager", optimizer, w.sum), w, 3) == [8, 4, 2]
    assert (decay.step_num, optimizer.num_updates, optimizer.last_lr) == (3, 3, 2)


@each_kind
def test_minimize_goes_through_their_step_and_leaves_grad_alone(kind):
    w = weight()
    w.grad = grad = minigrad.full_like(w, -100)
    optimizer, clip = kind([w], halving()), nn.ClipGradByValue(1)
    assert rates_applied(lambda: optimizer.minimize(w * 5, grad_clip=clip), w, 2) == [8, 4]
    assert (w.grad is grad, grad.item()) == (True, -100)


@each_static_mode
@each_kind
def test_their_step_cannot_be_recorded(kind, mode):
    w = weight()
    with pytest.raises(TraceError, match=rf"runs\.py:\d+: {kind.__name__}\.step\(\) is written"):
        stepper(mode, kind([w], halving()), w.sum)()
    assert w.item() == 0


def test_their_step_may_follow_a_compiled_backward_pass():
    w = weight()
    optimizer, backward = Lion([w], halving()), minigrad.compile(lambda: w.sum().backward())
    assert rates_applied(lambda: (optimizer.zero_grad(), backward(), optimizer.step()), w, 3) == [
        8,
        4,
        2,
    ]
    assert backward.trace_count == 1


def test_a_skipped_built_in_step_is_no_update():
    w, decay = weight(), halving()
    optimizer = Skipping([w], decay)
    optimizer.minimize(w * float("inf"))
    assert (w.item(), decay.step_num, optimizer.num_updates) == (0, 0, 0)
    optimizer.minimize(w * 1)
    assert (w.item(), optimizer.rate_afterwards, decay()) == (-8, 8, 4)


def test_a_step_that_raises_is_no_update():
    w, decay = weight(), halving()
    optimizer = Rewritten([w], decay)
    with pytest.raises(TypeError):
        optimizer.step()  # there is no gradient
    optimizer.minimize(w * 1)
    assert (w.item(), decay.step_num) == (-8, 1)


def test_a_subclass_without_a_step_of_its_own_compiles():
    class Preset(optim.SGD):
        def __init__(self, params):
            super().__init__(params, lr=halving())

    w = weight()
    step = stepper("compile", Preset([w]), w.sum)
    assert (rates_applied(step, w, 3), step.trace_count) == ([8, 4, 2], 1)


def test_their_state_is_saved_and_copied():
    w = weight()
    optimizer, resumed = Lion([w], halving()), Lion([w], halving())
    optimizer.state["total"] = 7
    run(lambda: optimizer.minimize(w * 100), 2)
    resumed.load_state_dict(optimizer.state_dict())
    for each in resumed, copy.deepcopy(optimizer):
        (param,) = each.param_groups[0]["params"]
        before = param.item()
        each.minimize(-param)  # the mean still points the old way
        assert (param.item() - before, each.state["total"]) == (-2, 7)


def test_a_rewritten_built_in_optimizer_may_keep_other_state():
    w, kind = weight(), type("Other", (Rewriting, optim.Adam), {})
    optimizer, resumed = kind([w]), kind([w])
    optimizer.state[w]["visits"] = 3
    resumed.load_state_dict(optimizer.state_dict())
    assert resumed.state[w] == {"visits": 3}


def test_a_required_setting():
    with pytest.raises(ValueError, match="lacks lr"):
        Lion([weight()], required)
    assert Lion([{"params": weight(), "lr": 2}], required).param_groups[0]["lr"] == 2


def test_a_step_that_finds_no_gradient_is_no_update():
    decay = halving()
    optimizer = Lion([weight()], decay)
    optimizer.step()
    assert (decay.step_num, optimizer.num_updates) == (0, 0)


def test_a_wrapper_that_is_made_from_the_inner_groups_shares_them():
    class Lookahead(optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {**inner.defaults, "k": 5})
            self.inner = inner

        def step(self):
            self.inner.step()

    w = weight()
    optimizer = Lookahead(optim.SGD([w], 8))
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = stepper("eager", optimizer, w.sum, after=lambda _: scheduler.step())
    assert rates_applied(step, w, 3) == [8, 4, 2]
    assert optimizer.param_groups[0]["k"] == 5


@pytest.mark.parametrize("own_schedule", [False, True])
@pytest.mark.parametrize("steps_inner", [False, True])
def test_a_group_added_through_a_wrapper_follows_its_schedule(own_schedule, steps_inner):
    w, optimizer = weight(), Wrapper([weight()], halving())
    optimizer.defaults = optimizer.inner.defaults
    optimizer.add_param_group({"params": [w], **({"lr": halving()} if own_schedule else {})})
    step = stepper("eager", optimizer.inner if steps_inner else optimizer, w.sum)
    assert rates_applied(step, w, 3) == [8, 4, 2]
