"""Branches and loops that depend on the values of tensors, in both modes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from minigrad import _C, _recording
from minigrad._C import Tensor
from minigrad._data import as_tensor
from minigrad._recording import tree as _tree


class _SameStructure:
    """Takes the tensors out of several trees that must be built alike."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._structures: list[_tree.Structure] = []

    def flatten(self, tree: Any) -> list[Tensor]:
        tensors: list[Tensor] = []
        self._structures[1:] = [_tree.flatten(tree, tensors)]
        if _outline(self._structures[-1]) != _outline(self._structures[0]):
            first, last = _outline(self._structures[0]), _outline(self._structures[-1])
            raise RuntimeError(f"{self._what} must be built alike, got {first} and {last}")
        return tensors

    def unflatten(self, tensors: list[Tensor]) -> Any:
        return _tree.unflatten(self._structures[0], iter(tensors))


def _outline(structure: _tree.Structure) -> Any:
    """The structure in a form that is easy to read, with no difference between lists and tuples."""
    if structure is None or isinstance(structure, _tree.Leaf):
        return "tensor" if structure is None else structure
    _, keys, children = structure
    items = [_outline(child) for child in children]
    return items if keys is None else list(zip(keys, items, strict=True))


def _call_body(function: Callable[..., Any], *args: Any) -> Any:
    """A body is recorded once, however often it runs, so it must leave Python state as it is."""
    recording = _recording.state.recording if _recording.active else None
    return function(*args) if recording is None else recording.record_body(function, args)


def cond(pred: Tensor | bool, true_fn: Callable[[], Any], false_fn: Callable[[], Any]) -> Any:
    """The result of `true_fn()` if the one element of `pred` is not zero, else of `false_fn()`.

    Both must give tensors of the same shapes and dtypes, nested alike. They may read any tensor,
    but change only their own. The results are copies, and are differentiable.
    """
    results = _SameStructure("cond: the results of both branches")
    return results.unflatten(
        _C._cond(
            as_tensor(pred),
            lambda _: results.flatten(_call_body(true_fn)),
            lambda _: results.flatten(_call_body(false_fn)),
        )
    )


def while_loop(
    cond: Callable[..., Tensor], body: Callable[..., Any], loop_vars: Sequence[Any]
) -> Any:
    """Replace `loop_vars` by `body(*loop_vars)` while `cond(*loop_vars)` holds, and return them.

    The variables are tensors, perhaps nested, and keep their shapes and dtypes. `body` works on
    copies of them; it may read any other tensor, but not change it. The results are differentiable.
    """
    if not isinstance(loop_vars, tuple | list) or not loop_vars:
        raise TypeError("while_loop: expected a list or tuple with at least one loop variable")
    for leaf in _tree.leaves(_tree.flatten(loop_vars, [])):
        raise TypeError(f"while_loop: loop variables must be tensors; use minigrad.tensor({leaf})")
    variables = _SameStructure("while_loop: the loop variables and the results of the body")

    def advance(tensors: list[Tensor]) -> list[Tensor]:
        result = _call_body(body, *variables.unflatten(tensors))
        return variables.flatten(result if isinstance(result, tuple | list) else [result])

    def holds(tensors: list[Tensor]) -> list[Tensor]:
        return [as_tensor(_call_body(cond, *variables.unflatten(tensors)))]

    return variables.unflatten(_C._while_loop(holds, advance, variables.flatten(loop_vars)))
