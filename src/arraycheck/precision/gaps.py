"""Where values left the array library during a call, or came into it unseen.

A replay in float64 holds fixed whatever no recorded step computed. That is right for an input or a
literal. It is wrong for a value that the program computed some other way, whose errors would then
be in the reference too. This module tells the two apart:

- A Python number that equals a scalar which left the library, as by ``x.item()``, is that scalar,
  and the operand is linked to it.
- Any other number is in doubt if it is new, is not written in the source, and comes after a scalar
  has left. The comparison is incomplete if that scalar turns out to have an error.
- An array from nowhere is a gap, unless it is known to hold constants.

Being equal to a number in the source is weak evidence just where most is lost: ``exp(x) - 1`` is 0
for a tiny `x`, and ``exp(x)`` is the 1 that stands beside it. So a float 0 must be written as a
float, and a value that an array repeats must be written in a list.
"""

import bisect
import functools
import itertools
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..core.blocks import HostArray
from ..core.locations import is_users
from ..instrument.widening import is_float
from ..tracing.footprint import Footprint
from ..tracing.frames import OpContext
from ..tracing.hooks import OpKind
from . import literals
from .exports import Use, doubt, has_branch
from .program import Buffer, Program, Step, View, is_narrow
from .recorder import Arrival, Recorder

# Code that uses none of these cannot compute with an array's values outside its library.
_HOST_PACKAGES = frozenset({"numpy", "scipy", "pandas"})
_HOST_METHODS = frozenset({"numpy", "tolist"})
# Code that uses one of these may get arrays from another thread or library, with no step.
_UNSEEN_SOURCES = frozenset({"Thread", "ThreadPool", "ThreadPoolExecutor", "submit", "from_dlpack"})
_FROM_LISTS = frozenset({"array", "asarray"})  # each item of the list is an operand
_MAX_LITERALS = 1000  # in one array


def may_get_unseen_arrays(footprint: Footprint) -> bool:
    """Whether an array that no step made may have been computed during the call."""
    return bool(footprint.names & _UNSEEN_SOURCES)


class Gaps:
    """The analysis of one recording. `numbers` are those among the arguments and what is held."""

    def __init__(self, recorder: Recorder, footprint: Footprint, numbers: Iterable[Any]) -> None:
        self._recorder, self._steps, self._footprint = recorder, recorder.steps, footprint
        held = [x for x in numbers if type(x) is int or _is_float_number(x)]
        self._numbers = set(held)  # and then the operands from before any value left
        self._held = set(held)
        self._holds_float_zero = any(type(x) is not int and x == 0 for x in held)
        # The scalars that left the library: the step's number, the output and the value.
        self._scalars: list[tuple[int, View, Any]] = []
        self._by_value: dict[str, dict[Any, list[tuple[int, View]]]] = {}
        self._converts = bool(footprint.names & _HOST_METHODS)  # whole arrays, to Python's data
        self._linked: set[Buffer] = set()
        self._in_source: dict[int, HostArray] = {}  # by context
        self._dropped: int | None = None
        # The steps that use a tensor made of a list, whose items may have been a tensor's elements.
        self._use_lists: set[Step] = set()
        self._given: dict[object, set[float]] = {}  # the magnitudes, by context and dtype
        # The steps that use a number in doubt, and their numbers.
        self._doubtful: list[tuple[int, Step]] = []

    def close(self, results: set[Buffer]) -> None:
        """Mark the exports of each step, link the numbers, and mark the arrays that are gaps."""
        for number, slot, x in self._recorder.unread.values():
            step = self._steps[number]
            view = step.outputs[slot]
            assert view is not None
            is_used = any(v and (v.buffer.is_read or v.buffer in results) for v in step.outputs)
            # An operation may give more than was wanted, as `max` gives indices too. Under
            # `jax.grad`, the loss itself is left unused.
            is_extra = is_used and (view.shape or step.contents is None)
            if view.buffer in results or is_extra or step.where.linearized:
                continue
            if not view.shape or step.where.phase == "forward":
                self._export(number, step, slot, view, x)
        self._scalars.sort(key=_number_of)
        self._dropped = self._first_dropped(results)
        self._link_operands()
        for arrival in self._recorder.arrivals:
            self._judge_arrival(arrival)

    def uses(self, program: Program) -> dict[Step, Use]:
        """Return what Python may have done with each scalar that left, if anything."""
        live = set(program.steps)
        doubtful = sorted((pair for pair in self._doubtful if pair[1] in live), key=_number_of)
        found = {}
        for number, view, _ in self._scalars:
            step = self._steps[number]
            position = bisect.bisect_right(doubtful, number, key=_number_of)
            later = doubtful[position : position + 1]
            own = (code for code, _ in step.where.frames if is_users(code.co_filename))
            can_branch = any(map(has_branch, itertools.islice(own, 1)))
            if later or can_branch:
                thresholds = self._magnitudes(step.where) if can_branch else None
                user = later[0][1] if later else None
                found[step] = Use(user, thresholds, view.buffer in self._linked)
        return found

    def _export(self, number: int, step: Step, slot: int, view: View, x: Any) -> None:
        try:
            values = np.asarray(step.widener.hooks.to_host(x))
        except TypeError:  # a random key, which nothing but the library can read
            return
        step.exports = (step.exports or {}) | {slot: values}
        if not view.shape:
            self._scalars.append((number, view, values))

    def link(self, x: Any, before: int) -> View | None:
        """Return the last scalar before a step that left the library with the value of a number."""
        dtype = x.dtype if isinstance(x, np.generic) else np.dtype(type(x))
        if dtype.name not in self._by_value:
            table = self._by_value[dtype.name] = {}
            for number, view, value in self._scalars:
                if is_float(view.dtype) == is_float(dtype.name):
                    table.setdefault(_key(value.astype(dtype)), []).append((number, view))
        found = self._by_value[dtype.name].get(_key(np.asarray(x)), [])
        count = bisect.bisect_left(found, before, key=_number_of)
        if not count:
            return None
        view = found[count - 1][1]
        self._linked.add(view.buffer)
        if isinstance(x, np.generic) and view.buffer.widener.hooks.sees_every_write is False:
            return view._replace(dtype=dtype.name)
        return view._replace(as_number=True)

    def compare_as_result(self, view: View) -> None:
        """Take back an export that is part of the result, where a difference is an error."""
        for number, exported, _ in self._scalars:
            if exported.buffer is view.buffer:
                self._steps[number].exports = None

    def of_arrays(self, program: Program) -> list[str]:
        """Say if a whole array may have left the library, and come back as a number in doubt."""
        if self._dropped is not None:
            live, first = set(program.steps), self._dropped
            for number, step in self._doubtful:
                if number > first and step in live and (self._converts or step in self._use_lists):
                    return [doubt(self._steps[first], "rounded numbers", step)]
        return []

    def _first_dropped(self, results: set[Buffer]) -> int | None:
        """Return the first step whose arrays nothing reads."""
        for number, step in enumerate(self._steps):
            views = [view for view in step.outputs if view is not None]
            if any(view.shape and is_narrow(view.dtype) for view in views) and not (
                step.where.linearized
                or step.where.phase == "backward"
                or any(view.buffer.is_read or view.buffer in results for view in views)
            ):
                return number
        return None

    def _link_operands(self) -> None:
        left = [number for number, view, _ in self._scalars if is_float(view.dtype)]
        if self._converts and self._dropped is not None:
            left.append(self._dropped)
        first = min(left, default=len(self._steps))
        for number, step in enumerate(self._steps):
            for position, x in enumerate(step.operands):
                if not _is_float_number(x):
                    continue
                if number <= first:
                    self._numbers.add(x)
                elif (view := self.link(x, number)) is not None:
                    step.operands[position] = view
                elif not self._is_given(np.asarray(x), step.where) or (
                    x == 0 and not self._is_zero_given(x, step)
                ):
                    self._doubtful.append((number, step))
            if number > first and step.op in _FROM_LISTS and not _is_librarys(step.where):
                items = np.array([x for x in step.operands if type(x) is float])
                if items.size > 1 and not self._are_repeats_listed(items, step.where):
                    self._doubtful.append((number, step))

    def _is_given(self, values: Any, where: OpContext) -> bool:
        """Whether numbers were there before the call, in its source, or are a library's own."""
        if _is_librarys(where):
            return True
        sizes = np.asarray(abs(values))
        key = id(where), sizes.dtype
        if key not in self._given:
            given = self._magnitudes(where).astype(sizes.dtype)
            self._given[key] = set(given.astype(np.float64).tolist())
        return self._given[key].issuperset(sizes[np.isfinite(sizes)].astype(np.float64).tolist())

    def _is_zero_given(self, zero: Any, step: Step) -> bool:
        """Whether a 0 is a literal, and not all that a cancellation in Python has left."""
        # `np.float32(0)` and JAX's `zeros` make floats of an integer, or of no number at all.
        if isinstance(zero, np.generic) or step.kind is not OpKind.COMPUTES:
            return True
        if self._holds_float_zero or _is_librarys(step.where):
            return True
        codes = literals.codes_in_call(step.where)
        written = (x for code in codes for x in literals.numbers_in(code.co_consts))
        return any(type(x) is not int and x == 0 for x in written)

    def _is_literal(self, values: Any, arrival: Arrival, where: OpContext) -> bool:
        """Whether an array from nowhere holds only numbers that the program was given."""
        if values.size > _MAX_LITERALS or not self._is_given(values, where):
            return False
        if _is_librarys(where):
            return True
        if not values.shape:
            has_left = self._first_left.get(values.item(), arrival.step) < arrival.step
            return not (arrival.is_import and has_left)
        return self._are_repeats_listed(values, where)

    def _are_repeats_listed(self, values: Any, where: OpContext) -> bool:
        """Whether each value that an array repeats, or has alone, is held or written in a list."""
        sizes, counts = np.unique(abs(values[np.isfinite(values)]), return_counts=True)
        repeated = sizes[counts >= min(2, values.size)]
        listed = [x for code in literals.codes_in_call(where) for x in literals.listed_in(code)]
        given = _magnitudes_of([*self._held, *listed]).astype(sizes.dtype)
        return bool(np.isin(repeated.astype(np.float64), given.astype(np.float64)).all())

    @functools.cached_property
    def _first_left(self) -> dict[Any, int]:
        """By value, the number of the first step whose float left the library with it."""
        floats = (entry for entry in reversed(self._scalars) if is_float(entry[1].dtype))
        return {value.item(): number for number, _, value in floats}

    def _magnitudes(self, where: OpContext) -> HostArray:
        """Return those of the numbers in the source, and of those from before the call."""
        if id(where) not in self._in_source:
            codes = literals.codes_in_call(where)
            numbers = [
                *self._numbers,
                *(x for code in codes for x in literals.numbers_in(code.co_consts)),
            ]
            self._in_source[id(where)] = _magnitudes_of(numbers)
        return self._in_source[id(where)]

    def _judge_arrival(self, arrival: Arrival) -> None:
        view = arrival.view
        if not is_float(view.dtype) or 0 in view.shape:
            return
        later = (self._steps[number] for number in range(arrival.step, len(self._steps)))
        user = next((s for s in later if any(v.buffer is view.buffer for v in s.views())), None)
        # A scalar among the arguments arrives as the array with no axes behind its stand-in.
        if user is not None and (arrival.is_import or not view.shape):
            values = np.asarray(view.buffer.widener.hooks.to_host(arrival.values))
            if self._is_literal(values, arrival, arrival.where or user.where):
                return
        if user is not None and arrival.is_import:
            if not (view.shape and self._uses_host()):
                self._doubtful.append((arrival.step, user))
                if view.shape and arrival.where is not None:
                    self._use_lists.add(user)
                return
            if self._copies_constants(values):
                return
        view.buffer.gap = "it comes from code that is not traced"

    def _uses_host(self) -> bool:
        footprint = self._footprint
        converts = footprint.packages & _HOST_PACKAGES or footprint.names & _HOST_METHODS
        return bool(converts) or may_get_unseen_arrays(footprint)

    def _copies_constants(self, values: Any) -> bool:
        """Whether an array is a copy of one of NumPy's that was there before the call."""
        arrays = (found.value for _, found in self._footprint.arrays)
        return any(
            x.size == values.size
            and x.dtype.kind in "biufV"
            and np.array_equal(x.astype(values.dtype).ravel(), values.ravel(), equal_nan=True)
            for x in arrays
            if type(x) is np.ndarray and not x.dtype.fields
        )


def _is_librarys(where: OpContext) -> bool:
    """Whether a step's numbers were chosen by a library, and not by the user's code."""
    return where.phase == "backward" or where.scope == "optimizer" or bool(where.in_library())


def _magnitudes_of(numbers: Iterable[Any]) -> HostArray:
    return np.array([abs(x) for x in numbers if abs(x) <= sys.float_info.max], np.float64)


def _number_of(entry: tuple[int, *tuple[Any, ...]]) -> int:
    return entry[0]


def _is_float_number(x: object) -> bool:
    return type(x) in (float, complex) or (isinstance(x, np.generic) and is_float(x.dtype.name))


def _key(value: Any) -> Any:
    number = value.item()
    return number if number == number else "nan"
