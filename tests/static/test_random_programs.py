"""Random programs do the same eagerly, compiled and behind an Executor.

MINIGRAD_TEST_EXAMPLES=500 makes this long; add --hypothesis-seed=N to choose the programs, and -s
to see how the comparisons ended.
"""

import collections
import os
import re
import traceback

from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st
from static.agreement import assert_same, copied, in_mode, sharing
from static.program_generator import BUFFERS, PARAMETERS, new_state, random_program

import minigrad as mg

EXAMPLES = os.environ.get("MINIGRAD_TEST_EXAMPLES")
PASSES = ["dce", "elide", "cse", "fold", "fuse", "reuse"]
# The words of each refusal, and what a program must contain to earn it. Any other is a failure.
REFUSALS = {
    "whether this .grad is None depends on the branch": r"def f",
    "goes backward through all that any run might use": r"def f|\[trips\]",
    "minimize: backward() has freed": r"def f|\[trips\]",
    "reshape() and contiguous() count as views": r"reshape|flatten|contiguous\(",
    "a history, while a view of it also comes from outside": r"\by\b",
    "a compiled call that has freed or overwritten its history": r"return .*[^)]\]$",
}


def observe_state(state):
    seen = {name: copied(state[name]) for name in PARAMETERS + BUFFERS}
    seen |= {f"{name}.grad": copied(state[name].grad) for name in PARAMETERS}
    for name in "sgd", "adam":
        saved = state[name].state_dict()
        seen[f"{name} updates"] = saved["num_updates"]
        for number, entry in saved["state"].items():
            seen |= {f"{name} {number} {key}": copied(value) for key, value in entry.items()}
    return seen | {"random state": copied(mg.default_generator.get_state())}


def observe_aliases(state, arguments, results):
    """What only a function call has: it shares tensors with its caller, and has a history."""
    grads = [t.grad for t in (arguments[0], *map(state.get, PARAMETERS)) if t.grad is not None]
    return {
        "arguments": dict(enumerate(map(copied, arguments))),
        "x.grad": copied(arguments[0].grad),
        "sharing": sharing([*results, *arguments[:2], state["w"], state["table"], *grads]),
        "contiguous": [result.is_contiguous() for result in results],
    }


def go_backward(state, results):
    """The gradients of results that left the call with a history."""
    loss = sum(result.sum() for result in results) + state["c"]
    try:
        grads = mg.autograd.grad(loss, [state[name] for name in PARAMETERS], allow_unused=True)
    except RuntimeError as error:
        return error
    return dict(zip(PARAMETERS, map(copied, grads), strict=True))


def run(program, mode, as_feeds):
    """Yields the error or None, and all that can be observed, for each call."""
    state = new_state()
    exec(compile(program.source(), "<random program>", "exec"), state)
    step = in_mode(mode, state["step"])
    mg.manual_seed(0)
    for call in program.calls:
        arguments = call.arguments(program.x_requires_grad)
        if as_feeds and mode == "eager":
            arguments = [a.clone(memory_format=mg.contiguous_format) for a in arguments]
        results, error = [], None
        try:
            results = step(*arguments)
        except (RuntimeError, IndexError, ValueError) as raised:
            error = raised
        seen = observe_state(state) | {"results": dict(enumerate(map(copied, results)))}
        if not as_feeds:
            seen |= observe_aliases(state, arguments, results)
            if results and not program.results[0].endswith(".detach()"):
                seen["later gradients"] = go_backward(state, results)
        yield error, seen


def words(error):
    """x[i] with a 0-d tensor i is a select() only in eager mode."""
    return error and (type(error), str(error).removeprefix("select: "))


def comes_from_values(error):
    """As opposed to a size, which a constant index may exceed too."""
    return re.search(
        r"by zero|is out of range(?! for dimension \d of (size [01]\b|\())", str(error)
    )


def comes_from_a_body(error):
    frames = traceback.extract_tb(error.__traceback__)
    return any(re.fullmatch(r"f\d+", frame.name) for frame in frames)


def is_expected(refusal, source):
    return any(
        words in str(refusal) and re.search(cause, source) for words, cause in REFUSALS.items()
    )


def compare(program, mode):
    """Raises if `mode` differs from eager mode. Returns "agreed", or why it had to stop early."""
    as_feeds = mode == "executor"
    expected = list(run(program, "eager", as_feeds))
    actual = run(program, mode, as_feeds)
    for call, (wanted, reference), (error, seen) in zip(
        program.calls, expected, actual, strict=True
    ):
        # A mistake in the program itself, which only some sizes, layouts or branches show. Static
        # mode finds it before it runs anything, or never if the fetches do not need that part.
        if wanted and not comes_from_values(wanted):
            assert error or as_feeds or "def f" in program.source(), f"{call}: no {wanted!r}"
            return f"invalid: {wanted}"
        if error and not comes_from_values(error) and (wanted or comes_from_a_body(error)):
            return f"invalid: {error}"
        later, wanted_later = (side.pop("later gradients", None) for side in (seen, reference))
        for refusal in error, later:
            if isinstance(refusal, mg.TraceError) and not isinstance(wanted_later, RuntimeError):
                assert is_expected(refusal, program.source()), refusal
                return f"refused: {refusal}"
        if isinstance(error, mg.TraceError):
            return f"invalid: {wanted_later}"
        where = f"{mode}, {call}:"
        assert_same(words(error), words(wanted), where)
        assert_same(seen, reference, where)
        if not isinstance(wanted_later, RuntimeError):
            assert_same(later, wanted_later, f"{where} later gradients")
    return "agreed"


def count_outcomes(debug):
    outcomes = collections.Counter()

    @settings(
        max_examples=int(EXAMPLES or 35),
        derandomize=not EXAMPLES,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(length=st.integers(1, 35), seed=st.integers(0, 2**32))
    def check(length, seed):
        program = random_program(f"{seed} {debug}", length)
        note(f"With MINIGRAD_DEBUG={debug}:\n{program.source()}")
        for mode in ["compile", "executor"] if program.explicit else ["compile"]:
            outcomes[compare(program, mode).partition(":")[0]] += 1

    check()
    return outcomes


def test_the_modes_agree_on_random_programs(monkeypatch):
    outcomes = collections.Counter()
    for debug in ["", "poison", *(f"poison,no-{name}" for name in PASSES)]:
        monkeypatch.setenv("MINIGRAD_DEBUG", debug)
        outcomes += count_outcomes(debug)
    print(dict(outcomes))
    assert outcomes["refused"] <= 0.04 * outcomes.total(), outcomes
    assert outcomes["agreed"] >= 0.85 * outcomes.total(), outcomes
