"""A finished trace: telling whether it fits a call, and replaying it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from minigrad import _C, _data, _recording
from minigrad._C import Tensor
from minigrad._observing import places
from minigrad._observing.places import MISSING
from minigrad._observing.state import Step, find, label_of

if TYPE_CHECKING:
    from minigrad._observing.refusal import Refusal
    from minigrad._recording.tree import Structure
    from minigrad._tracing.recipes import Recipe
    from minigrad._tracing.sizes import Axis, Shape

Args = tuple[Any, ...]
Keywords = dict[str, Any]
_Conditions = list[tuple[Callable[[], Any], Any]]
_Writes = list[tuple[int, int, Any, "Recipe"]]

# In place of a result, when nothing has happened. The trace does not fit the call; an operation has
# failed; the trace itself has; or it fits, and only that was asked.
MISFIT, UNDONE, UNFIT, FITS = OUTCOMES = tuple[Any, ...](object() for _ in range(4))


class _Parts(NamedTuple):
    """What csrc/python/replaying.cpp works with. It skips a function that is None."""

    guards: _C._Guards
    builder: _C._Trace | None
    input_count: int
    defaults: object
    device: _C.device
    catch_up: Callable[[], bool] | None
    adopt: Callable[[list[Any]], list[Any] | None] | None
    conditions: Callable[[], bool] | None
    preparations: tuple[Callable[[], None], ...]
    effects: tuple[_recording.Effect | None, ...]
    finish: Callable[[list[Tensor], list[Any]], Any] | None
    patience: int
    outcomes: tuple[Any, ...] = OUTCOMES


def _hold(conditions: _Conditions) -> bool:
    try:
        return all(_C._same_value(read(), expected) for read, expected in conditions)
    except Exception:  # an eager call raises it at the user's line
        return False


def _adopted(positions: range, found: list[Any]) -> list[Any] | None:
    """With tensors over the arrays."""
    if not all(_data.can_share(found[position]) for position in positions):
        return None
    return [*found[: positions.start], *(_data.from_numpy(found[i]) for i in positions)]


def _finish(writes: _Writes, result: Recipe, tensors: list[Tensor], found: list[Any]) -> Any:
    made: dict[int, Any] = {}
    for position, access, key, recipe in writes:
        places.write(found[position], access, key, recipe(tensors, found, made))
    return result(tensors, found, made)


class Trace(_recording.Recording):
    """`Tracing` fills it in. With a `refusal`, the calls that it fits have to run eagerly."""

    builder: _C._Trace
    program: _recording.Recorded  # what shows it to users
    steps: list[Step]
    guards: _C._Guards
    result: Recipe
    # To record the call again, for export.
    structure: Structure
    examples: list[tuple[_C.Size, _C.dtype, bool]]

    def __init__(self, recording: _recording.Recording, function: Callable[..., Any]) -> None:
        vars(self).update(vars(recording))  # the very lists, which it goes on to fill
        self.function, self.device = function, _data.default.device
        self.refusal: Refusal | None = None
        self.first_conditions: _Conditions = []
        self.conditions: _Conditions = []  # these may need the sizes of the call
        self.inputs: list[int] = []  # the steps that find its tensors, and then its arrays
        self.arrays = range(0)  # among those
        self.shapes: dict[str, Shape] = {}  # of the inputs that may have free sizes, by place
        self.sized: dict[str, int] = {}  # their positions
        self.free_axes: list[Axis] = []
        self.writes: _Writes = []
        self.assigns: list[tuple[int, int, Any]] = []  # the places that get new tensors
        self.plain: list[Any] = []  # the constants that it returns or assigns
        self.returns_a_tensor = False
        self.is_pure = False  # it changes nothing but the random state, so calls may overlap
        self.has_been_reused = False

    def assemble(self, patience: int, ignores_tensors: bool) -> None:
        """Make `parts`, for `_C._attempt`."""
        is_plain = self.refusal is not None or (self.returns_a_tensor and not self.writes)
        self.parts = _Parts(
            self.guards,
            None if ignores_tensors else self.builder,
            len(self.inputs),
            _data.default,
            self.device,
            partial(_hold, self.first_conditions) if self.first_conditions else None,
            partial(_adopted, self.arrays) if self.arrays else None,
            partial(_hold, self.conditions) if self.conditions else None,
            tuple(self.preparations.values()),
            (*self.effects[:-1], None),
            None if is_plain else partial(_finish, self.writes, self.result),
            patience,
        )

    def fits(self, args: Args, kwargs: Keywords) -> bool:
        """Whether a replay would do what the function does with these arguments."""
        return _C._attempt(self.parts, args, kwargs, True) is FITS

    def shapes_in(self, args: Args, kwargs: Keywords) -> dict[str, Shape] | None:
        """As `shapes`, for a call that passes the guards on Python's state."""
        if type(found := self.guards.match(args, kwargs)) is int:
            return None
        return {place: tuple(found[position].shape) for place, position in self.sized.items()}

    def misfit(self, args: Args, kwargs: Keywords) -> str:
        """Why it does not fit."""
        if type(step := self.guards.match(args, kwargs)) is int:
            return f"{label_of(self.steps, step)} changes"
        for place, shape in (self.shapes_in(args, kwargs) or {}).items():
            if shape != self.shapes[place]:
                return f"the shape of {place} changes"
        if not _hold(self.conditions):
            return "a count, such as batch_idx, changes, and the code needs its very value"
        return "the layout, dtype, gradient or hooks of a tensor change, or a global mode"

    def difference(self, other: Trace) -> str | None:
        """What a new trace of the same call does differently."""
        for trace in self, other:
            for prepare in trace.preparations.values():
                prepare()
        if difference := self.builder.difference(other.builder):
            return difference
        same = _C._same_value(tuple(self.plain), tuple(other.plain))
        return None if same else "it returns or assigns other plain values"

    # ---- For static.save ----

    def found_inputs(self) -> list[Tensor | None]:
        """What a call would find for each of `inputs` now, or None for its arguments."""
        now = [find(self.steps, step) for step in self.inputs]
        return [x if isinstance(x, Tensor) else None for x in now]

    def sources(self) -> list[tuple[Tensor, bool]]:
        """The tensors that a call would use now, arguments aside, and whether it writes each."""
        return self.builder.sources(self.found_inputs())

    def carried(self) -> list[tuple[Any, int, Any]]:
        """The (holder, access, key) of the places to which each call assigns tensors."""
        found = [(find(self.steps, step), access, key) for step, access, key in self.assigns]
        return [place for place in found if place[0] is not MISSING]
