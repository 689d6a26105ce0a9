"""What an explicit program has made of `module.training`, which Python reads only once there."""

from __future__ import annotations

import dis
import sys
import weakref
from types import FrameType
from typing import Any

from minigrad import _C
from minigrad._observing.places import ITEM
from minigrad._observing.state import State
from minigrad.static._labels import is_ours

# A script that has recorded a module after eval() knows that each program keeps its own mode.
_evaluated: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

# These pack the arguments of a call, which may have `**kwargs`.
_BEFORE_CALL = "PRECALL", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "DICT_MERGE"


class Modes:
    def __init__(self) -> None:
        self.in_training: dict[int, Any] = {}  # the modules whose mode has mattered
        self.branches: list[str] = []  # lines that use a mode, other than to pass it to a layer
        self._call = 0, range(0)  # the id of a frame, and where it passes on the latest mode

    def note_read(self, module: object, frame: FrameType) -> None:
        self.in_training[id(module)] = module
        self.branches.append(_C._user_line())
        self._call = id(frame), _call_that_takes_top(frame)

    def note_argument(self) -> None:
        (reader, offsets), frame = self._call, sys._getframe()
        while id(frame) != reader and is_ours(frame) and frame.f_back:
            frame = frame.f_back
        if id(frame) == reader and frame.f_lasti in offsets:
            self.branches.pop()
            self._call = 0, range(0)

    def note_call(self, state: State) -> None:
        """Our own layers read the mode without its property."""
        for step in state.steps:
            if step.access == ITEM and type(step.key) is str and step.key == "_training":
                module = state.values[state.steps[step.holder].holder]
                (self.in_training if step.expected else _evaluated)[id(module)] = module

    def require_no_branch(self) -> None:
        if self.branches:
            raise _C.TraceError(
                f"{self.branches[0]}: this line depends on module.training, so a test program "
                "cannot be derived from the training one. Record the model again in another "
                "Program, after model.eval()"
            )

    def check(self) -> None:
        for module in self.in_training.values():
            if not module._training and id(module) not in _evaluated:
                raise _C.TraceError(
                    f"this program has a {type(module).__name__} in training mode, which a later "
                    "eval() cannot change. Run program.clone(for_test=True), or call train() again"
                )


def _call_that_takes_top(frame: FrameType) -> range:
    """The offsets of the call that gets the current instruction's result as it is, if one does."""
    above, start, last = 0, frame.f_lasti + 1, frame.f_lasti  # `above` counts the later operands
    code = dis.get_instructions(frame.f_code)
    for at in code:
        name = at.opname
        if at.offset < start or name in ("KW_NAMES", "EXTENDED_ARG", "NOP", "NOT_TAKEN"):
            continue
        above += dis.stack_effect(at.opcode, at.arg, jump=False)
        if name == "JUMP_FORWARD":
            start = at.argval
        elif name.startswith("CALL") and above < 1:
            return range(last + 1, next(code).offset)
        elif name.startswith(("POP_", "JUMP_IF")):  # these leave no result
            if above < 0:
                break
        elif above < 1 and name in _BEFORE_CALL:
            above = 0
        elif above < 1 or (name == "COPY" and (at.arg or 0) >= above):
            break
        last = last if name == "PRECALL" else at.offset
    return range(0)
