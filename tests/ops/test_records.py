"""A call by name is checked against the operation's record."""

import pytest

import minigrad as m
from minigrad import _C

RECORDS = _C._operations()
INTERNAL = {name for name, x in RECORDS.items() if not (x["stored"] or x["decomposes"])}


@pytest.mark.parametrize("name", sorted(INTERNAL | {"checked", "cond", "while_loop"}))
def test_an_operation_that_trusts_its_caller_cannot_be_called_by_name(name):
    with pytest.raises(ValueError, match=f"{name} is internal"):
        _C._apply(name, [m.zeros(2)] * RECORDS[name]["inputs"])


@pytest.mark.parametrize(
    ("attributes", "error", "message"),
    [
        ({}, TypeError, "the attribute 'dim' is missing"),
        ({"dim": 0.5}, TypeError, "dim cannot be 0.5"),
        ({"dim": 0, "axis": 0}, TypeError, "unknown attributes"),
        ({"dim": 1}, RuntimeError, "dim=1 does not fit an input of 1 dimensions"),
    ],
)
def test_attributes_are_checked(attributes, error, message):
    with pytest.raises(error, match=message):
        _C._apply("softmax", [m.zeros(2)], **attributes)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: _C._statistic("median", "median", x, None, False, 0, m.float32),
        lambda x: _C._nll_loss(x, m.tensor(0), None, "median", -100),
        lambda x: _C._checked(x, x == 0, "median", "never"),
        lambda x: _C._clone(x, "median"),
    ],
)
def test_an_unknown_choice_is_refused(call):
    with pytest.raises(ValueError, match="got 'median'"):
        call(m.zeros(2))


def test_a_reduction_by_name_needs_the_attributes_of_one():
    with pytest.raises(ValueError, match="sum has other attributes"):
        _C._reduce("sum", m.zeros(2), None, False)


def test_an_operation_that_expands_checks_its_call_first():
    x = m.zeros(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="expected a seed for each target"):
        _C._apply("gradients", [x, x], targets=3)
    with pytest.raises(RuntimeError, match="cannot arrange"):
        _C._apply("arranged_like", [x, m.zeros(2, 3, 4).mT])
