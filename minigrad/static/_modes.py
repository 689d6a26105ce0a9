"""What an explicit program has made of `module.training`, which Python reads only once there."""

from __future__ import annotations

import bisect
import dis
import sys
import weakref
from types import FrameType
from typing import Any

from minigrad import _C
from minigrad._observing.places import ITEM
from minigrad._observing.state import State
from minigrad._observing.trust import names
from minigrad.static._labels import is_ours

# A script that has recorded a module after eval() knows that each program keeps its own mode.
_evaluated: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

# These pack the arguments of a call, which may have `*args` and `**kwargs`.
_PACKING = names("""
    BUILD_CONST_KEY_MAP BUILD_MAP BUILD_TUPLE CALL_INTRINSIC_1 DICT_MERGE LIST_APPEND LIST_TO_TUPLE
    PRECALL
""")
_IDLE = names("EXTENDED_ARG JUMP_FORWARD KW_NAMES NOP NOT_TAKEN")
_REORDERED = {"ROT_TWO": 2, "ROT_THREE": 3}  # how many operands; later, the argument of SWAP


class Modes:
    def __init__(self) -> None:
        self.in_training: dict[int, Any] = {}  # the modules whose mode has mattered
        self.branches: list[str] = []  # lines that use a mode, other than to pass it to a layer
        self._reader = 0, 0  # the ids of the frame that has read the latest mode, and of its code
        self._calls: set[int] = set()  # the offsets at which that passes it on

    def note_read(self, module: object, frame: FrameType) -> None:
        self.in_training[id(module)] = module
        self.branches.append(_C._user_line())
        self._reader, self._calls = (id(frame), id(frame.f_code)), _calls_that_take_top(frame)

    def note_argument(self) -> None:
        frame = sys._getframe()
        while id(frame) != self._reader[0] and is_ours(frame) and frame.f_back:
            frame = frame.f_back
        if (id(frame), id(frame.f_code)) == self._reader and frame.f_lasti in self._calls:
            self.branches.pop()
            self._calls = set()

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


def _calls_that_take_top(frame: FrameType) -> set[int]:
    """The offsets of the calls that get the current instruction's result as it is.

    Python may compile one call into several, one after each branch of a later argument.
    """
    code = list(dis.get_instructions(frame.f_code))
    offsets, calls = [at.offset for at in code], set[int]()
    first = bisect.bisect_right(offsets, frame.f_lasti)
    first += code[first - 1].opname == "PRECALL"  # which may do the work of its CALL
    pending, seen = [(first, 0)], set()
    while pending:
        index, before = pending.pop()  # `before` and `above` count the later operands
        if index in seen:
            continue
        seen.add(index)
        name, arg = (at := code[index]).opname, at.arg or 0
        above = before + dis.stack_effect(at.opcode, at.arg, jump=False)
        if (arg if name in ("COPY", "SWAP") else _REORDERED.get(name, 0)) > before:
            continue
        if name in _PACKING:
            above = max(above, 0)
        elif name.startswith("CALL") and above < 1:
            calls.update(range(at.offset, offsets[index + 1]))
            continue
        elif above < (0 if name in _IDLE or name.startswith(("POP_", "JUMP_IF")) else 1):
            continue  # it has used the operand; those few leave no result in its place
        if at.opcode in dis.hasjrel + dis.hasjabs:
            effect = dis.stack_effect(at.opcode, at.arg, jump=True)
            pending.append((offsets.index(at.argval), before + effect))
        if name not in ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE"):
            pending.append((index + 1, above))
    return calls
