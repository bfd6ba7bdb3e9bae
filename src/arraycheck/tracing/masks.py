"""Telling the non-finite values that `watch` passes over from those that it reports."""

import enum
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.stats import Stats
from ..kernels.host import HostArray
from ..reporting.allow import offends
from . import values
from .hooks import Call, Hooks, Kind
from .memory import ByOwner

_MOVES = (Kind.MOVES, Kind.EXTRACTS)


class Mark(enum.Enum):
    """What the non-finite values in a piece of memory are. It may be out of date."""

    MASK = enum.auto()  # infinities that come from a literal
    UNSEEN = enum.auto()  # infinities that a library made out of sight; wrong only in a result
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

    def judge(self, call: Call, slot: int, output: Stats, allowed: frozenset[str]) -> Mark:
        """Say what the non-finite values of an output are."""
        if call.kind is Kind.FILLS:
            return Mark.BLANK if output.num_nan else Mark.MASK
        marks = {
            position: mark
            for position in range(len(call.operands))
            if (mark := self._of_operand(call, position, allowed))
        }
        if not marks or Mark.REPORTED in marks.values():
            return Mark.REPORTED
        if Mark.BLANK in marks.values():
            s = _rerun(call, slot, lambda i, x: np.full_like(x, 0.5) if i in marks else x)
            return Mark.BLANK if s is not None and s.ok else Mark.REPORTED
        if output.num_nan and "nan" not in allowed:
            return Mark.REPORTED
        if _only_selects(call, output) or _only_carries(call, slot, output, set(marks)):
            return Mark.UNSEEN if Mark.UNSEEN in marks.values() else Mark.MASK
        return Mark.REPORTED

    def _of_operand(self, call: Call, position: int, allowed: frozenset[str]) -> Mark | None:
        """Return what an operand's non-finite values are, or None if it has none that matter."""
        hooks, x, moves = call.hooks, call.operands[position], call.kind in _MOVES
        is_number = values.is_number(x)
        mark = None if is_number else self.get(hooks, x)
        if position in call.updates:  # its values are gone
            return None if mark is Mark.BLANK and not moves else mark
        s = values.measured(x) if is_number or hooks.is_inexact(x) else None
        if s is None or s.ok:
            return None
        if mark is Mark.BLANK and moves:
            return mark
        if not s.num_nan:
            if mark in (Mark.MASK, Mark.UNSEEN):
                return mark
            if mark is None and (found := _of_stranger(call, s)):
                return found
        return Mark.REPORTED if offends(s, allowed) else None


def _of_stranger(call: Call, s: Stats) -> Mark | None:
    """Judge infinities that no operation was seen to make."""
    if values.is_mask(s) and s.num_zero:
        return Mark.MASK
    where = call.where()
    if not call.hooks.sees_every_write and where.in_library():
        return Mark.UNSEEN
    constant = values.is_mask(s) or s.size == 1
    return Mark.MASK if constant and (call.kind in _MOVES or where.has_literal()) else None


def _only_selects(call: Call, output: Stats) -> bool:
    """Whether it moves values with no cast, and so cannot have made an infinity."""
    arrays = (x for x in call.operands if not values.is_number(x) and call.hooks.is_inexact(x))
    return call.kind in _MOVES and all(values.dtype_name(x.dtype) == output.dtype for x in arrays)


def _only_carries(call: Call, slot: int, output: Stats, masks: set[int]) -> bool:
    """Whether the masks alone, among harmless numbers, give as many infinities."""

    def only_masks(position: int, x: HostArray) -> HostArray:
        harmless = np.full_like(x, 0.5)
        return np.where(np.isinf(x), x, harmless) if position in masks else harmless

    with_masks = _rerun(call, slot, only_masks)
    if with_masks is None or with_masks.num_inf < output.num_inf:
        return False
    if all(type(x) is float or call.hooks.is_inexact(x) for x in call.operands):
        return True
    without = _rerun(call, slot, lambda _, x: np.full_like(x, 0.5))  # an integer may be a zero
    return without is not None and not without.num_inf


def _rerun(call: Call, slot: int, change: Callable[[int, HostArray], HostArray]) -> Stats | None:
    """Run an operation on changed floating-point operands, and measure an output."""
    hooks, earlier, operands = call.hooks, call.state or {}, list(call.operands)
    try:
        for position, x in enumerate(operands):
            if type(x) is float or hooks.is_inexact(x):
                data = change(position, values.host(hooks, earlier.get(position, x)))
                operands[position] = values.like(hooks, data, x)
            if position in call.updates:
                operands[position] = hooks.copy(operands[position])
        with np.errstate(all="ignore"):
            return values.measured(call.rerun(operands)[slot])
    except Exception:  # whatever the library makes of these operands, the alarm stands
        return None
