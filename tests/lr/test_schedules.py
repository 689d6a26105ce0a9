"""The formulas of the schedules, and the rates that updates really use."""

import copy
import json
import math
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from optim.runs import MODE_CHANGES, each_mode, rates_applied, stepper, weight

from minigrad import lr, optim

# Each sequence names its source.
RECORDED = json.loads(Path(__file__).with_name("schedules.json").read_text("utf-8"))
each_recorded = pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["class"])
DOCS = Path(__file__).parents[2] / "docs"


class Halving(lr.LearningRateDecay):
    def __init__(self, first):
        self.first = first

    def value_at(self, n):
        return self.first / 2**n


def reciprocal(n):
    return 1 / (1 + n)


def make(line):
    return eval(line, {**vars(lr), "Halving": Halving, "reciprocal": reciprocal, "np": np})


# Worked out from the formulas in docs/schedules.md.
WORKED = {
    "Halving(8)": [8, 4, 2, 1],
    "PiecewiseDecay(np.array([1, 3]), (3, 2, 1))": [3, 2, 2, 1, 1],
    "PiecewiseDecay([4, 6], [3, 2, 1], begin=1, step=2)": [3, 3, 2, 1],
    "CosineDecay(2, 1, 2)": [2, 1, 0, 0, 0],
    "CosineAnnealingDecay(3, 2, 1)": [3, 2, 1, 1, 1],
    "CosineAnnealingWarmRestarts(2, 2)": [2, 1, 2, 1],
    "NoamDecay(4, 4, 16, begin=0)": [0, 1, 2, 3, 4],
    "NoamDecay(4, 0, 2)": [1, 2**-0.5],
    "StepDecay(8, 2, 0.25, min_lr=1)": [8, 8, 2, 2, 1, 1, 1],
    "LambdaDecay(6, reciprocal)": [6, 3, 2],
    "LinearWarmup(0.1, 0, 0, 0.1)": [0.1, 0.1],
    "LinearWarmup(Halving(8), 2, 0, 8)": [0, 4, 8, 4, 2],
    "LinearWarmup(NoamDecay(1, 1), 1, 0, 1)": [0, 1, 2**-0.5],
    "SequentialDecay([Halving(8), 5, Halving(6)], [2, 3])": [8, 4, 5, 6, 3],
    "SequentialDecay([1, LinearWarmup(Halving(4), 2, 2, 4)], [1])": [1, 2, 3, 4, 2],
    "WarmupStableDecay(4, 2, 1, 3, 1)": [0, 2, 4, 4, 3, 2, 1, 1],
    "WarmupStableDecay(4, 0, 1, 0)": [4, 0, 0],
    "OneCycleDecay(4, 6, 2, 1, 0.5, 'linear')": [2, 3, 4, 3, 2, 1, 1, 1],
    "OneCycleDecay(4, 8, 2, 1, 0.375, 'linear', True)": [2, 3, 4, 3, 2, 5 / 3, 4 / 3, 1, 1],
    "OneCycleDecay(4, 2, 2, 1, 0.5)": [4, 1, 1],
    "CyclicDecay(1, 3, 1, 2)": [1, 3, 2, 1, 3],
    "CyclicDecay(0, 8, 1, mode='exp_range', exp_gamma=0.5)": [0, 4, 0, 1],
    "CyclicDecay(0, 6, 1, scale_fn=reciprocal)": [0, 3, 0, 2],
    "ReduceOnPlateau(2)": [2, 2],
    "AnnealingDecay(4, 2, 2, 'Exponential', 0.25)": [0, 2, 4, 2, 1, 1],
    "AnnealingDecay(4, 2, 2, None)": [4, 4, 4, 4, 4],
    "AnnealingDecay(4, 0, 2, 'inverse_square_root')": [4, 4, 8**0.5],
    "AnnealingDecay.for_run(4, 13, 0.5, 3)": [0, 2, 4, 3, 2, 2],
    "AnnealingDecay.for_run(4, 99, 0, decay_iters=2, decay_ratio=0)": [4, 2, 0, 0],
}
PUBLIC = [name for name in dir(lr) if not name.startswith("_")]
ALL = [*WORKED, *(f"{case['class']}(**{case['kwargs']})" for case in RECORDED)]


def applied(mode, decay, count):
    w = weight()
    return rates_applied(stepper(mode, optim.SGD([w], lr=decay), w.sum), w, count)


def test_every_schedule_has_a_case():
    assert {line.split("(")[0] for line in ALL} >= set(PUBLIC) - {"LearningRateDecay"}


@each_recorded
def test_value_at_gives_the_recorded_rates(case):
    decay = getattr(lr, case["class"])(**case["kwargs"])
    rates = [decay.value_at(decay.begin + n) for n in range(len(case["rates"]))]
    np.testing.assert_allclose(rates, case["rates"], rtol=case["rtol"], atol=0)
    assert decay.step_num == decay.begin


@each_mode
@each_recorded
def test_updates_use_the_recorded_rates(case, mode):
    decay = getattr(lr, case["class"])(**case["kwargs"])
    rates = applied(mode, decay, len(case["rates"]))
    np.testing.assert_allclose(rates, case["rates"], rtol=case["rtol"], atol=0)
    assert rates == [decay.value_at(decay.begin + n) for n in range(len(rates))]


@each_mode
@pytest.mark.parametrize("line", WORKED)
def test_updates_use_the_worked_rates(line, mode):
    decay = make(line)
    assert type(decay()) is float
    assert applied(mode, decay, len(WORKED[line])) == pytest.approx(WORKED[line], 1e-14, 0)


@pytest.mark.parametrize(("first", "second"), MODE_CHANGES)
@pytest.mark.parametrize("line", ALL)
def test_a_run_resumes_in_another_mode(line, first, second):
    w = weight()
    stopped, resumed = (optim.SGD([w], lr=make(line)) for _ in range(2))
    rates = rates_applied(stepper(first, stopped, w.sum), w, 3)
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    rates += rates_applied(stepper(second, resumed, w.sum), w, 11)
    assert rates == applied("eager", make(line), 14)


@pytest.mark.parametrize("line", ALL)
def test_copies_go_on_with_a_clock_of_their_own(line):
    decay, expected = make(line), applied("eager", make(line), 6)
    applied("eager", decay, 2)
    for twin in decay.clone(), copy.deepcopy(decay), pickle.loads(pickle.dumps(decay)):
        assert applied("eager", twin, 4) == expected[2:]
    assert decay() == expected[2]


def test_step_decay_rounds_as_repeated_multiplication():
    decay, rate = lr.StepDecay(0.3, 1, 0.97), 0.3
    for n in range(1000):
        assert decay.value_at(n) == rate
        rate *= 0.97


@pytest.mark.parametrize("line", [line for line in ALL if "Halving" not in line])
def test_a_very_late_rate_is_still_a_rate(line):
    assert 0 <= make(line).value_at(10**15) < math.inf


@each_mode
def test_clocks_stay_exact_beyond_the_floats(mode):
    for start in 2**24, 2**53:
        decay = lr.PiecewiseDecay([start + 1, start + 3], [3, 2, 1], begin=start)
        assert applied(mode, decay, 4) == [3, 2, 2, 1]
        assert decay.step_num == decay.state_dict()["step_num"] == start + 4


@pytest.mark.parametrize(
    ("line", "culprit"),
    [
        ("PiecewiseDecay([5, 2], [1, 2, 3])", "boundaries"),
        ("PiecewiseDecay([2, 2], [1, 2, 3])", "boundaries"),
        ("PiecewiseDecay([2], [1])", "values must be 2 long"),
        ("PiecewiseDecay([2], [1, -1])", "values"),
        ("PiecewiseDecay(2, [1, 1])", "boundaries"),
        ("ExponentialDecay(-1, 2, 0.5)", "learning_rate"),
        ("ExponentialDecay('0.1', 2, 0.5)", "learning_rate"),
        ("ExponentialDecay(0.1, 0, 0.5)", "decay_steps"),
        ("ExponentialDecay(0.1, 2, -0.5)", "decay_rate"),
        ("StepDecay(float('nan'), 2)", "learning_rate"),
        ("StepDecay(1, 2, begin=-1)", "begin"),
        ("StepDecay(1, 2, step=0.5)", "step"),
        ("StepDecay(1, 2, interval='batch')", "interval"),
        ("MultiStepDecay(1, [3, 1])", "milestones"),
        ("LambdaDecay(1, 0.5)", "lr_lambda"),
        ("LinearWarmup(-1, 2, 0, 1)", "learning_rate"),
        ("LinearWarmup(1, -2, 0, 1)", "warmup_steps"),
        ("LinearWarmup(StepDecay(1, 2, interval='epoch'), 2, 0, 1)", "outer"),
        ("SequentialDecay([Halving(1)], [2])", "schedules"),
        ("CosineAnnealingDecay(1, 0)", "T_max"),
        ("CosineAnnealingWarmRestarts(1, 2, 0.5)", "T_mult"),
        ("OneCycleDecay(1, 10, anneal_strategy='square')", "anneal_strategy"),
        ("OneCycleDecay(1, 10, phase_pct=0.6, three_phase=True)", "phase_pct"),
        ("CyclicDecay(0, 1, 2, mode='sine')", "mode"),
        ("ReduceOnPlateau(1, factor=1)", "factor"),
        ("ReduceOnPlateau(1, mode='least')", "mode"),
        ("AnnealingDecay(1, 2, 3, 'quadratic')", "decay_style"),
        ("AnnealingDecay.for_run(1, 10, accumulation_steps=0)", "accumulation_steps"),
    ],
)
def test_bad_settings_fail_at_construction(line, culprit):
    with pytest.raises(ValueError, match=culprit):
        make(line)


@each_mode
def test_switch_linear_goes_on_from_the_present_rate_and_survives_a_resume(mode):
    decay, resumed = (lr.AnnealingDecay(8, 4, 100, "cosine") for _ in range(2))
    w = weight()
    step = stepper(mode, optim.SGD([w], lr=decay), w.sum)
    assert rates_applied(step, w, 2) == [0, 2]
    decay.switch_linear(6)
    assert rates_applied(step, w, 2) == [4, 3.5]
    resumed.load_state_dict(decay.state_dict())
    assert applied(mode, resumed, 4) == [3, 2.5, 2, 2]
    with pytest.raises(ValueError, match="total_iters"):
        resumed.switch_linear(8)


def test_the_state_has_plain_settings_and_nested_schedules():
    state = lr.LinearWarmup(lr.LambdaDecay(2, reciprocal), 3, 0, 2).state_dict()
    assert json.loads(json.dumps(state)) == state
    assert "lr_lambda" not in state["learning_rate"]
    inner = lr.LambdaDecay(9, reciprocal)
    other = lr.LinearWarmup(inner, 7, 0, 9)
    other.load_state_dict(state)
    assert (other.value_at(4), inner.learning_rate) == (1, 2)


@pytest.mark.parametrize(
    "damage",
    [{"step_num": -1}, {"warmup_steps": "3"}, {"class": "StepDecay"}, {"learning_rate": {}}],
)
def test_a_failed_load_changes_nothing(damage):
    decay = lr.LinearWarmup(lr.StepDecay(1, 2), 3, 0, 1)
    before, other = decay.state_dict(), lr.LinearWarmup(lr.StepDecay(5, 6), 7, 0, 5, begin=4)
    with pytest.raises(ValueError):
        decay.load_state_dict({**other.state_dict(), **damage})
    assert decay.state_dict() == before


def test_repr_shows_the_settings_and_the_clock():
    assert repr(lr.LinearWarmup(Halving(1), 2, 0, 1, begin=3)) == (
        "LinearWarmup(learning_rate=Halving(first=1, step_num=0), warmup_steps=2, start_lr=0, "
        "end_lr=1, begin=3, step_num=3)"
    )


def test_plot_draws_the_rates_without_moving_the_clock(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    decay = lr.PiecewiseDecay([4], [2, 1], begin=1, step=2)
    axes = decay.plot(3)
    assert decay.plot([0, 9], axes) is axes
    assert [line.get_xydata().tolist() for line in axes.lines] == [
        [[1, 2], [3, 2], [5, 1]],
        [[0, 2], [9, 1]],
    ]
    assert decay.step_num == 1


def test_matplotlib_is_needed_only_by_plot():
    code = "import sys; sys.modules['matplotlib'] = None; from minigrad import lr\n"
    command = [sys.executable, "-c", code + "lr.StepDecay(1, 2).plot(3)"]
    error = subprocess.run(command, cwd=DOCS.parent, capture_output=True, text=True).stderr
    assert error.splitlines()[-1].startswith("ImportError: plot() needs matplotlib")


def test_the_picture_is_current_and_shows_every_schedule():
    picture = runpy.run_path(str(DOCS / "draw_schedules.py"))["draw"]()
    assert picture == (DOCS / "schedules.svg").read_text("utf-8")
    assert [name for name in PUBLIC if f">{name}<" not in picture] == ["LearningRateDecay"]
