"""Recording a call as a `Program`, without changing what it computes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.dtypes import DTYPES, part_of
from ..instrument.widening import CannotRunError, Recipe, Widener, is_float, widener_for, widener_of
from ..tracing.frames import OpContext
from ..tracing.hooks import Hooks, Listener, MemoryLayout, OpCall, OpKind, all_hooks
from ..tracing.memory import ByOwner
from .program import Buffer, Step, View

MAX_STEPS = 1_000_000  # a step takes about a kilobyte


@dataclasses.dataclass(slots=True)
class Arrival:
    """An array that was not there before the call, and that no recorded step made."""

    view: View
    values: Any
    step: int  # how many steps came before it
    is_import: bool  # the library said that it was made of Python's or of NumPy's data
    where: OpContext | None = None  # it was made, if the library said


class Recorder(Listener):
    """Makes a step of each operation."""

    records_program = True

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.faults: list[str] = []
        self.arrivals: list[Arrival] = []
        # The scalars, integers and masks that no step has read so far. What is still here at the
        # end was either dropped or read by Python, which most libraries do not report.
        self.unread: dict[Buffer, tuple[int, int, Any]] = {}
        self.buffers: ByOwner[dict[str, Buffer]] = ByOwner()  # by owner, and then by dtype
        self._known: ByOwner[bool] = ByOwner()
        self._sees_all: dict[Widener, bool] = {}
        self._wideners: dict[object, Widener | None] = {}  # by hooks, and by type of array
        self._contexts: dict[object, OpContext] = {}
        for hooks in all_hooks():
            if (widener := widener_of(hooks)) is not None:
                existing = widener.existing_arrays()
                self._sees_all[widener] = existing is None
                for x in existing or ():
                    self._known.put(x, True)

    def close(self) -> None:
        """Let go of the record. A stand-in that the program has kept still refers to this."""
        self.steps, self.arrivals, self.unread = [], [], {}
        self.buffers.clear()

    def note_known(self, x: Any) -> None:
        """Take an array for an input, whose values are exact."""
        if (widener := self.widener_for(x)) is not None:
            self._known.put(widener.hooks.memory(x)[0], True)

    def expect_unseen_arrays(self) -> None:
        """Take no array for an input unless it has been noted as known."""
        self._sees_all = dict.fromkeys(self._sees_all, False)

    def is_known(self, x: Any) -> bool:
        """Whether an array is an input, or was made by a step."""
        widener = self.widener_for(x)
        owner = None if widener is None else widener.hooks.memory(x)[0]
        return bool(self._known.get(owner) or self.buffers.get(owner))

    def widener_for(self, x: Any) -> Widener | None:
        """Return the widener of an array, or None for a constant. NumPy's scalars are constants."""
        cls = type(x)
        if cls not in self._wideners:
            self._wideners[cls] = None if isinstance(x, np.generic) else widener_for(x)
        return self._wideners[cls]

    def wants(self) -> bool:
        if len(self.steps) == MAX_STEPS and not self.faults:
            self.faults.append(f"the call has more than {MAX_STEPS:,} operations")
        return not (self.is_orphaned or self.faults)

    def note_fault(self, op: str, fault: str) -> None:
        self.faults.append(f"{op} was not recorded: {fault}")

    def before_effect(self, what: str, summed: Sequence[Any] = ()) -> None:
        self.faults.append(f"the function {what}")

    def before(self, call: OpCall) -> None:
        for x in call.writes:
            if self.widener_for(x) is not None:
                buffer = self.view_of(x).buffer
                if buffer.initial is not None and not buffer.is_overwritten:
                    buffer.initial = buffer.widener.hooks.copy(buffer.initial)
                buffer.is_overwritten = True

    def note_no_array(self, call: OpCall) -> None:
        self.after(call, [])

    def after(self, call: OpCall, outputs: Sequence[Any]) -> None:
        widener = self._widener_of(call.hooks)
        if call.op == "lift_fresh":  # PyTorch's word that a tensor was made of Python's data
            if not self.is_known(outputs[0]):
                count = len(self.arrivals)
                self.view_of(outputs[0], is_import=True)
                for arrival in self.arrivals[count:]:
                    arrival.where = self._shared(call.where())
            return
        if not outputs:
            if (value := widener.exported(call)) is None:
                return
            outputs = [value]
        if (slot := widener.scratch.get(call.op)) is not None:
            outputs = [None if i == slot else x for i, x in enumerate(outputs)]
        gap, drawn = widener.refusal(call), None
        if widener.draws(call):
            try:
                if (rewritten := widener.as_deterministic(call, outputs)) is None:
                    drawn = [call.hooks.copy(x) for x in outputs]
                call = rewritten or dataclasses.replace(call, operands=(), updates=())
            except CannotRunError as error:
                gap = str(error)
        is_import = call.hooks.precomputes_derivatives  # JAX takes NumPy's arrays as they are
        operands = [self._operand(x, is_import=is_import) for x in call.operands]
        step = step_of(widener, call, operands, outputs, self._shared(call.where()))
        step.gap, step.drawn = gap, drawn
        if call.writes:
            step.in_place = tuple(any(x is w for w in call.writes) for x in outputs)
        for slot, x in enumerate(outputs):
            view = None if x is None else self._output(widener, x, any(step.in_place[slot:][:1]))
            step.outputs.append(view)
            if view is not None and not (view.shape and is_float(view.dtype)):
                self.unread[view.buffer] = len(self.steps), slot, call.hooks.alias(x)
        self.steps.append(step)

    def _widener_of(self, hooks: Hooks) -> Widener:
        if hooks not in self._wideners:
            self._wideners[hooks] = widener_of(hooks)
        if (widener := self._wideners[hooks]) is None:
            msg = "this library's operations cannot be run in another dtype"
            raise CannotRunError(msg)
        return widener

    def _shared(self, where: OpContext) -> OpContext:
        """Return one object for equal contexts. A loop would otherwise keep a stack per step."""
        key = (*[(id(code), offset) for code, offset in where.frames], *where[1:])
        return self._contexts.setdefault(key, where)

    def _operand(self, x: Any, *, is_import: bool) -> Any:
        if self.widener_for(x) is None:
            return x
        view = self.view_of(x, is_import=is_import)
        view.buffer.is_read = True
        self.unread.pop(view.buffer, None)
        return view

    def _output(self, widener: Widener, x: Any, in_place: bool) -> View:
        if isinstance(x, np.generic):  # it has no identity: `gaps` may find it again by its value
            return View(Buffer(widener, x.dtype.name), x.dtype.name, ())
        owner, place = widener.hooks.memory(x)
        if in_place or self.buffers.get(owner):
            view = self.view_of(x)
            extent = None if place is None else widener.extent(owner)
            if view.buffer.size is not None and place and extent and not view.parts:
                # An empty tensor that is given as `out` grows.
                view.buffer.size = max(view.buffer.size, extent[1] // place.itemsize)
            return view
        buffer = _new_buffer(widener, x, owner, place)
        self.buffers.put(owner if buffer.size is not None else x, {buffer.dtype: buffer})
        return _view(buffer, x, place)

    def view_of(self, x: Any, *, is_import: bool = False) -> View:
        """Return an array as a view of its buffer. One that is new to us becomes an input."""
        widener = self.widener_for(x)
        assert widener is not None
        owner, place = widener.hooks.memory(x)
        dtype = widener.dtype(x)
        buffers = self.buffers.get(owner) or self.buffers.get(x) or {}
        if dtype in buffers:
            return _view(buffers[dtype], x, place)
        # One file may hold inputs of several dtypes. What has been computed has only one.
        for buffer in buffers.values():
            if buffer.initial is None or buffer.is_overwritten:
                return _reinterpreted(buffer, x, place)
        buffer = _new_buffer(widener, x, owner, place)
        has_views = buffer.size is not None
        buffer.initial = widener.flat(owner, x) if has_views else widener.hooks.alias(x)
        if has_views or place is None:
            self.buffers.put(owner, buffers | {dtype: buffer})
        view = _view(buffer, x, place)
        if not self._known.get(owner) and (is_import or not self._sees_all.get(widener)):
            self.arrivals.append(Arrival(view, widener.hooks.alias(x), len(self.steps), is_import))
        return view


def step_of(
    widener: Widener, call: OpCall, operands: list[Any], outputs: Sequence[Any], where: OpContext
) -> Step:
    """Make a step of a call. Its outputs are left for the caller to add."""
    dtypes = tuple([None if x is None else widener.dtype(x) for x in outputs])
    # NumPy's outputs are the arrays that are written to, in that order.
    written = [i for w in call.writes for i in call.updates if call.operands[i] is w]
    recipe = Recipe(call.op, call.invocation, tuple(written), dtypes)
    kind = OpKind.MOVES if call.kind in (OpKind.IMPORTS, OpKind.EXPORTS) else call.kind
    step = Step(widener, recipe, kind, operands, [], where)
    step.elementwise, step.lanes = call.elementwise, call.lanes
    if call.unread:
        step.lanes = [range(len(operands) - call.unread)] * len(outputs)
    step.contents = widener.contents(call)
    return step


def _new_buffer(widener: Widener, x: Any, owner: Any, place: MemoryLayout | None) -> Buffer:
    buffer = Buffer(widener, widener.dtype(x))
    extent = None if place is None else widener.extent(owner)
    if place is not None and extent is not None and _is_aligned(place, extent[0]):
        buffer.start, buffer.size = extent[0], extent[1] // place.itemsize
    return buffer


def _is_aligned(place: MemoryLayout, start: int) -> bool:
    """Whether an array's elements lie on a grid from `start`. A field of a record's may not."""
    size = place.itemsize
    return size > 0 and not any(offset % size for offset in (place.start - start, *place.strides))


def _view(buffer: Buffer, x: Any, place: MemoryLayout | None, parts: int = 0) -> View:
    widener, layout = buffer.widener, None
    if buffer.size is not None and place is not None:
        size = place.itemsize
        strides = tuple([stride // size for stride in place.strides])
        layout = MemoryLayout((place.start - buffer.start) // size, place.shape, strides, 1)
    shape = tuple(x.shape) if place is None else place.shape
    return View(buffer, widener.dtype(x), shape, layout, parts, widener.lazy_form(x))


def _reinterpreted(buffer: Buffer, x: Any, place: MemoryLayout | None) -> View:
    """Return a view of a buffer that has another dtype."""
    own, viewed = buffer.dtype, buffer.widener.dtype(x)
    if is_float(own) and is_float(viewed) and part_of(DTYPES[own]) == part_of(DTYPES[viewed]):
        return _view(buffer, x, place, DTYPES[viewed].parts)
    gap = f"it reads the bits of {own} values as {viewed}"
    return View(Buffer(buffer.widener, viewed, gap=gap), viewed, tuple(x.shape))
