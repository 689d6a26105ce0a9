"""Trains a model in each mode, and compares the results."""

import copy

from static.agreement import assert_same, in_mode

import minigrad as m
from minigrad import static


def assert_modes_agree(model, call, *shapes):
    """`call(model, *inputs)` gives a tensor. Each input has a free batch size before its shape."""
    model, found = model.double(), {}
    for mode in "eager", "compile", "executor":
        twin = copy.deepcopy(model)
        optimizer = m.optim.SGD(twin.parameters(), lr=0.1)

        def step(*inputs, twin=twin, optimizer=optimizer):
            result = call(twin, *inputs)
            optimizer.minimize(result.sin().mean())
            return result.detach()

        run = in_mode(mode, step)
        m.manual_seed(0)
        found[mode] = {
            i: run(*(m.randn(batch, *shape, dtype=m.float64) for shape in shapes))
            for i, batch in enumerate((3, 3, 1))
        } | twin.state_dict()
        assert getattr(run, "trace_count", 2) == 2
        assert_same(found[mode], found["eager"], mode)


def assert_test_program_evaluates(model, call, shape):
    main, x = static.Program(), m.randn(3, *shape, dtype=m.float64)
    with static.program_guard(main):
        result = call(model.double(), static.data("x", [None, *shape], "float64"))
    trained, tested = (
        static.Executor().run(program, {"x": x}, [result])[0]
        for program in (main, main.clone(for_test=True))
    )
    assert_same(tested, call(model.eval(), x))
    assert abs(trained - tested).max() > 1e-3
