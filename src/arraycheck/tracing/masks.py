"""Telling the non-finite values that `watch` passes over from those that it reports."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.stats import Stats
from ..reporting.allow import offends
from . import values
from .hooks import Call, Hooks, Kind
from .memory import ByOwner


class Mark(enum.Enum):
    """What the non-finite values in a piece of memory are."""

    MASK = enum.auto()  # infinities that come from a literal
    BLANK = enum.auto()  # uninitialised, or a literal NaN that waits to be overwritten
    REPORTED = enum.auto()


class Marks:
    """What is known of the arrays that hold non-finite values."""

    def __init__(self) -> None:
        self._marks: ByOwner[Mark] = ByOwner()

    def __bool__(self) -> bool:
        return bool(self._marks)

    def get(self, hooks: Hooks, x: Any) -> Mark | None:
        """Return the mark of an array's memory."""
        return self._marks.get(hooks.memory(x)[0]) if self._marks else None

    def put(self, hooks: Hooks, x: Any, mark: Mark) -> None:
        """Mark an array's memory."""
        self._marks.put(hooks.memory(x)[0], mark)

    def of_operand(self, hooks: Hooks, x: Any, s: Stats) -> Mark | None:
        """Return the mark of an operand that is not finite, or None if nothing speaks for it."""
        if values.is_number(x):
            return Mark.BLANK if s.num_nan else Mark.MASK
        return self.get(hooks, x) or (Mark.MASK if values.is_mask(s) else None)

    def judge(
        self, call: Call, earlier: dict[int, Any], slot: int, output: Stats, allowed: frozenset[str]
    ) -> Mark:
        """Say what the non-finite values of an output are.

        `earlier` has copies of some of the operands that the call overwrote, by position.
        """
        if call.kind is Kind.FILLS:
            return Mark.BLANK if output.num_nan else Mark.MASK
        hooks, marks = call.hooks, {}
        for position, x in enumerate(call.operands):
            if position in call.updates:
                if (mark := self.get(hooks, x)) is not None:
                    marks[position] = mark
            elif values.is_number(x) or hooks.is_inexact(x):
                s = values.measured(x)
                if s is not None and not s.ok:
                    mark = self.of_operand(hooks, x, s)
                    if mark in (Mark.MASK, Mark.BLANK) or offends(s, allowed):
                        literal_nan = mark is Mark.BLANK and values.is_number(x)
                        marks[position] = Mark.REPORTED if literal_nan or not mark else mark
        found = set(marks.values())
        moves = call.kind in (Kind.MOVES, Kind.EXTRACTS)
        if not found or Mark.REPORTED in found:
            return Mark.REPORTED
        if moves and Mark.BLANK in found:
            return Mark.BLANK
        if output.num_nan and "nan" not in allowed:
            return Mark.REPORTED
        if moves and len({x.dtype for x in call.operands if _is_inexact_array(hooks, x)}) == 1:
            source = next(x for x in call.operands if _is_inexact_array(hooks, x))
            if (s := values.measured(source)) is not None and s.dtype == output.dtype:
                return Mark.MASK  # with no cast, it cannot have made an infinity
        carried = _infinities_carried(call, earlier, marks, slot)
        return Mark.MASK if carried is not None and carried >= output.num_inf else Mark.REPORTED


def _is_inexact_array(hooks: Hooks, x: Any) -> bool:
    return not values.is_number(x) and hooks.is_inexact(x)


def _infinities_carried(
    call: Call, earlier: dict[int, Any], masks: Sequence[int] | dict[int, Any], slot: int
) -> int | None:
    """Count the infinities that the operation gives when all but the masks is harmless."""
    hooks, operands = call.hooks, list(call.operands)
    try:
        for position, x in enumerate(operands):
            if _is_inexact_array(hooks, x):
                data = hooks.to_host(earlier.get(position, x))
                tame = np.full(data.shape, 0.5, data.dtype)
                if position in masks:
                    np.copyto(tame, data, where=np.isinf(data))
                operands[position] = hooks.from_host(tame, x)
            elif position in call.updates:
                operands[position] = hooks.copy(x)
            elif values.is_number(x) and position not in masks:
                operands[position] = 0.5
        with np.errstate(all="ignore"):
            s = values.measured(call.rerun(operands)[slot])
    except Exception:  # whatever the library makes of these operands, the alarm stands
        return None
    return None if s is None else s.num_inf
