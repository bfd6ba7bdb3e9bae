"""Running a program again, with each step in a type of our choice.

A step that runs wider than it did leaves wider outputs. They are rounded when a step that is not
widened reads them, which is what casting the inputs of some lines up, and their results back down,
would do. The program's inputs are never written to: a buffer is copied before its first write.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.blocks import HostArray
from ..core.dtypes import DTYPES, part_of
from ..instrument.widening import REFERENCE, CannotRunError, bits_of, is_float, widened
from ..tracing.hooks import MemoryLayout
from .program import Buffer, Program, Step, View

Policy = Callable[[Step], str | None]  # gives the target of each step


class GapError(Exception):
    """A value cannot be had. The message says why, and names the line."""


def as_recorded(step: Step) -> None:
    """Run each step as the program did."""


def in_float64(step: Step) -> str:
    """Run each step in the type of the reference."""
    return REFERENCE


class Replay:
    """The state of one run. Use it inside `Program.replaying`."""

    def __init__(self, program: Program, policy: Policy) -> None:
        self.program, self._policy = program, policy
        # A buffer's value is kept as the step gave it, and is laid out flat only for another view.
        self._shaped: dict[Buffer, tuple[View, Any]] = {}
        self._flat: dict[Buffer, Any] = {}
        self._owned: set[Buffer] = set()  # those whose flat array nothing else uses
        self._gaps: dict[Buffer, str] = {}

    def run(self, on_outputs: Callable[[int, list[Any] | GapError], None] | None = None) -> None:
        """Run every step. `on_outputs` gets the number of each that exports, and its outputs."""
        for number, step in enumerate(self.program.steps):
            outputs: list[Any] | GapError
            try:
                outputs = self.compute(step, self.operands(step))
                self.store(step, outputs)
            except GapError as gap:
                outputs = gap
                self.fail(step, gap)
            if on_outputs is not None and step.exports:
                on_outputs(number, outputs)
            del outputs
            self.release(number)

    def fail(self, step: Step, gap: GapError) -> None:
        """Record that a step's outputs cannot be had."""
        self._gaps.update((view.buffer, str(gap)) for view in step.outputs if view is not None)

    def release(self, number: int) -> None:
        """Free what no step after this one uses."""
        for buffer in self.program.last_uses[number]:
            self._shaped.pop(buffer, None)
            self._flat.pop(buffer, None)

    def replace_input(self, buffer: Buffer, values: Any) -> None:
        """Start from other values than the `initial` ones of an input."""
        self._flat[buffer] = values

    def operands(self, step: Step) -> list[Any]:
        """Return a step's operands, in the dtypes in which they are stored."""
        for view in step.views():
            if view.buffer.gap is not None:
                msg = f"an operand of {step.place()} has no counterpart: {view.buffer.gap}"
                raise GapError(msg)
        return [self.read(x) if type(x) is View else x for x in step.operands]

    def read(self, view: View) -> Any:
        """Return the current values of a view."""
        buffer = view.buffer
        if buffer in self._gaps:
            raise GapError(self._gaps[buffer])
        stored = self._shaped.get(buffer)
        if stored is not None and stored[0].layout == view.layout and not view.parts:
            x = stored[1]
        elif view.layout is None:
            x = self._flat.get(buffer, buffer.initial)
        else:
            x = buffer.widener.strided(self._flat_of(buffer), view.layout, parts=view.parts)
        return x if view.lazy_form is None else view.lazy_form(x)

    def result(self, path: str) -> HostArray:
        """Return a result's values on the host."""
        view = self.program.results[path]
        return to_host(view, self.read(view))

    def compute(self, step: Step, operands: Sequence[Any]) -> list[Any]:
        """Return a step's outputs for these operands."""
        target = self._policy(step)
        if target is None and step.only_moves():
            target = _widest_of(step, operands)  # a real copy or slice keeps its operand's dtype
        return compute(step, operands, target)

    def store(self, step: Step, outputs: Sequence[Any]) -> None:
        """Put a step's outputs into their buffers."""
        # In another dtype, what was a copy may be the operand itself, which is written to later.
        may_alias = step.narrows() or step.only_moves()
        must_copy = may_alias and any(view.buffer.is_overwritten for view in step.views())
        for slot, view in enumerate(step.outputs):
            if view is None or (x := outputs[slot]) is None:
                continue
            buffer = view.buffer
            if view.layout is not None and (self._holds(buffer) or any(step.in_place[slot:][:1])):
                self._write(view, x)
                continue
            if must_copy:
                x = buffer.widener.cast(x, buffer.widener.dtype(x), copy=True)
            self._shaped[buffer] = view, x

    def _holds(self, buffer: Buffer) -> bool:
        return buffer in self._shaped or buffer in self._flat

    def _flat_of(self, buffer: Buffer) -> Any:
        if buffer not in self._flat:
            if buffer not in self._shaped:
                return buffer.initial
            view, x = self._shaped.pop(buffer)
            assert view.layout is not None
            assert buffer.size is not None
            if _is_contiguous(view.layout, buffer.size):
                self._flat[buffer] = buffer.widener.raveled(x)
            else:
                self._flat[buffer] = flat = buffer.widener.zeros(buffer.size, x)
                buffer.widener.strided(flat, view.layout)[...] = x
                self._owned.add(buffer)
        return self._flat[buffer]

    def _write(self, view: View, x: Any) -> None:
        buffer, widener = view.buffer, view.buffer.widener
        assert view.layout is not None
        assert buffer.size is not None
        if _is_contiguous(view.layout, buffer.size) and not view.parts:  # it replaces everything
            self._flat.pop(buffer, None)
            self._owned.discard(buffer)
            self._shaped[buffer] = view, x
            return
        flat = self._flat_of(buffer)
        dtype = widener.dtype(flat)
        if is_float(dtype):
            dtype = widened(dtype, _as_target(widener.dtype(x)))
        flat = widener.cast(flat, dtype, copy=buffer not in self._owned)
        if len(flat) < buffer.size:
            flat, earlier = widener.zeros(buffer.size, flat), flat
            flat[: len(earlier)] = earlier
        self._flat[buffer] = flat
        self._owned.add(buffer)
        widener.strided(flat, view.layout, parts=view.parts)[...] = x


def compute(step: Step, operands: Sequence[Any], target: str | None) -> list[Any]:
    """Run a step at a target, and check that its outputs are the counterparts of the real ones."""
    if step.gap is not None:
        msg = f"{step.place()} cannot be run again: {step.gap}"
        raise GapError(msg)
    widener = step.widener
    if step.drawn is not None:
        return [widener.cast(x, widened(widener.dtype(x), target)) for x in step.drawn]
    try:
        outputs = _run(step, operands, target)
    except Exception as error:
        outputs = _run_in_float32(step, operands, target, error)
    for view, x in zip(step.outputs, outputs, strict=False):
        if view is not None and x is not None and tuple(x.shape) != view.shape:
            msg = (
                f"{step.place()} gives the shape {list(x.shape)} in {target or 'a replay'}, and "
                f"{list(view.shape)} in the call"
            )
            raise GapError(msg)
    return outputs


def run_on(step: Step, operands: Sequence[Any], target: str | None) -> list[Any]:
    """Run a step on operands of any shapes, which are cast first."""
    written = step.recipe.written
    given = list(operands)
    copies: dict[View, Any] = {}  # an array that is given twice must stay one array
    for position, (operand, x) in enumerate(zip(step.operands, operands, strict=True)):
        if type(operand) is not View:
            if isinstance(x, np.generic) and target is not None:
                given[position] = x.astype(widened(x.dtype.name, target))
        elif position in written and operand in copies:
            given[position] = copies[operand]
        else:
            widener = operand.buffer.widener
            x = widener.cast(x, widened(operand.dtype, target), copy=position in written)
            given[position] = to_host(operand, x).item() if operand.as_number else x
            if position in written:
                copies[operand] = x
    return step.widener.run(step.recipe, given, target)


def _run(step: Step, operands: Sequence[Any], target: str | None) -> list[Any]:
    outputs = run_on(step, operands, target)
    if len(outputs) < len(step.outputs):
        msg = "it gives other outputs"
        raise CannotRunError(msg)
    for view, x in zip(step.outputs, outputs, strict=False):
        if target and view is not None and x is not None and is_float(view.dtype):
            dtype = step.widener.dtype(x)
            if not is_float(dtype) or bits_of(dtype) < bits_of(target):
                msg = f"it gives {dtype} all the same"
                raise CannotRunError(msg)
    return outputs


def _run_in_float32(
    step: Step, operands: Sequence[Any], target: str | None, error: Exception
) -> list[Any]:
    """Run a step that has no float64 version. For a 16-bit one, float32 has digits enough."""
    dtypes = [view.dtype for view in step.views() if is_float(view.dtype)]
    if target == REFERENCE and dtypes and min(map(bits_of, dtypes)) < bits_of("float32"):
        try:
            return _run(step, operands, "float32")
        except Exception:
            pass
    cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
    how = "be run again" if target is None else f"run in {target}"
    msg = f"{step.place()} cannot {how}: {cause}"
    raise GapError(msg) from None


def _widest_of(step: Step, operands: Sequence[Any]) -> str | None:
    """Return the widest type among the operands that are stored wider than the program had them."""
    dtypes = [
        dtype
        for view, x in zip(step.operands, operands, strict=True)
        if type(view) is View
        and is_float(dtype := view.buffer.widener.dtype(x))
        and bits_of(dtype) > bits_of(view.buffer.dtype)
    ]
    return _as_target(max(dtypes, key=bits_of)) if dtypes else None


def _as_target(dtype: str) -> str | None:
    name = part_of(DTYPES[dtype]).name if DTYPES[dtype].parts == 2 else dtype
    return name if name in ("float32", REFERENCE) else None


def _is_contiguous(layout: MemoryLayout, size: int) -> bool:
    """Whether a layout is all of a buffer, in C's order."""
    expected = 1
    for length, stride in zip(layout.shape[::-1], layout.strides[::-1], strict=True):
        if length != 1 and stride != expected:
            return False
        expected *= length
    return layout.start == 0 and math.prod(layout.shape) == size


def to_host(view: View, x: Any) -> HostArray:
    """Return the values that were read for a view, as a NumPy array."""
    return np.asarray(view.buffer.widener.hooks.to_host(x))
