"""A call as straight-line code: steps that read and write buffers.

A *buffer* is the memory of one owner, as `Hooks.memory` gives it. An operand is a *view* of a
buffer, so slices and writes in place need no rules of their own. A program holds the values of its
inputs and of its random numbers, and no others.
"""

import bisect
import dataclasses
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from ..core.dtypes import DTYPES, Limits, limits
from ..core.locations import place_of
from ..instrument.widening import REFERENCE, Contents, Recipe, Widener, bits_of, is_float, replaying
from ..tracing.frames import OpContext
from ..tracing.hooks import MemoryLayout, OpKind
from ..tracing.memory import address_of, index_at
from ..tracing.values import ElementIndex, try_measure

_CASTS = frozenset(
    "_to_copy copy_ astype asarray array setitem copyto convert_element_type stage".split()
)
_RANGES = frozenset({"arange", "iota", "linspace"})


@dataclasses.dataclass(eq=False, slots=True)
class Buffer:
    """The memory of one owner."""

    widener: Widener
    dtype: str
    start: int = 0  # its address
    size: int | None = None  # in elements, or None for an array that can have no views
    initial: Any = None  # for an input, its values; flat if it has a size
    is_overwritten: bool = False  # some step writes to it in place
    is_read: bool = False
    gap: str | None = None  # why its values have no counterpart in float64


class View(NamedTuple):
    """An array, as some elements of a buffer."""

    buffer: Buffer
    dtype: str
    shape: tuple[int, ...]
    layout: MemoryLayout | None = None  # in elements of `dtype`, from the buffer's start
    parts: int = 0  # as for `Widener.strided`
    lazy_form: Callable[[Any], Any] | None = None
    as_number: bool = False  # the program took it out as a Python number, and passed that on


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    """One operation."""

    widener: Widener
    recipe: Recipe
    kind: OpKind
    operands: list[Any]  # each a `View`, or a constant
    outputs: list[View | None]  # None for a mere view of an operand
    where: OpContext
    in_place: tuple[bool, ...] = ()  # for each output, if any is
    elementwise: bool = False
    lanes: Any = ()  # for each output, the positions of its operands, unless that is all
    contents: Contents | None = None  # for a compiled program
    drawn: list[Any] | None = None  # its outputs, if they are random
    gap: str | None = None  # why it cannot be run again
    # The values of its outputs that went to Python, which may have acted on them, by slot.
    exports: dict[int, Any] | None = None

    @property
    def op(self) -> str:
        """The operation's name."""
        return self.recipe.op

    def views(self) -> list[View]:
        """Return the operands that are not constants."""
        return [x for x in self.operands if type(x) is View]

    def float_dtypes(self) -> set[str]:
        """Return the types to which it may round."""
        own = {x.dtype for x in self.outputs if x is not None and is_float(x.dtype)}
        return own if self.contents is None else own | self.contents.dtypes

    def only_moves(self) -> bool:
        """Whether every output element is exactly some operand's."""
        return self.kind in (OpKind.MOVES, OpKind.EXTRACTS) and not self.narrows()

    def narrows(self) -> bool:
        """Whether it converts numbers to a type that may not hold them."""
        dtype = self.recipe.dtypes[0] if self.recipe.dtypes else None
        if dtype is None or not is_narrow(dtype):
            return False
        if self.op in _RANGES:
            return True
        sources = [x.dtype for x in self.views() if x.dtype != "bool"]
        if self.op == "setitem":  # the others are the array that is written to, and its indices
            sources = [x.dtype for x in self.operands[-1:] if type(x) is View]
        return self.op in _CASTS and any(
            not is_float(source) or bits_of(source) > bits_of(dtype) for source in sources
        )

    def site(self) -> tuple[object, ...]:
        """Return what the steps of one expression have in common, in every iteration."""
        where = self.where
        return where.line(), where.in_library(), where.phase, where.scope

    def place(self) -> str:
        """Write the operation and its line."""
        line = self.where.line()
        return self.op if line is None else f"{self.op} at {place_of(line.filename, line.lineno)}"


class Ancestry(NamedTuple):
    """What the steps that lead to a buffer are like."""

    narrowest: str | None = None  # of the floats that they round to
    mixes_elements: bool = False
    differentiates: bool = False
    has_narrow_input: bool = False

    def joined(self, other: "Ancestry") -> "Ancestry":
        """Return the ancestry of what is computed from both."""
        if other == self:
            return self
        return Ancestry(
            min(filter(None, (self.narrowest, other.narrowest)), key=bits_of, default=None),
            self.mixes_elements or other.mixes_elements,
            self.differentiates or other.differentiates,
            self.has_narrow_input or other.has_narrow_input,
        )


class Program:
    """The steps that lead to some results, or to a value that Python may have acted on."""

    def __init__(self, steps: list[Step], results: dict[str, View]) -> None:
        self.results = results
        self.steps: list[Step] = []
        # For each step, the buffers that no later one uses.
        self.last_uses: list[list[Buffer]] = []
        live = {view.buffer for view in results.values()}
        for step in reversed(steps):
            written = [view.buffer for view in step.outputs if view is not None]
            if step.exports or not live.isdisjoint(written):
                used = {*written, *(view.buffer for view in step.views())}
                self.steps.append(step)
                self.last_uses.append(list(used - live))
                live |= used
        self.steps.reverse()
        self.last_uses.reverse()
        read = dict.fromkeys(view.buffer for step in self.steps for view in step.views())
        self.inputs = [buffer for buffer in read if buffer.initial is not None]
        self._wideners = {x.widener for x in self.steps} | {buffer.widener for buffer in live}

    def replaying(self) -> AbstractContextManager[None]:
        """Set each of its libraries up to run it."""
        return replaying(self._wideners)

    def fingerprint(self) -> list[str]:
        """Return what changes if one of the inputs is written to."""
        mutable = [buffer.initial for buffer in self.inputs if buffer.size]
        measured = (s for s in map(try_measure, mutable) if s is not None)
        return [repr((s.min, s.max, s.mean, s.norm)) for s in measured]

    @functools.cached_property
    def ancestries(self) -> dict[str, Ancestry]:
        """The ancestry of each result."""
        found: dict[Buffer, Ancestry] = {}
        for step in self.steps:
            ancestry = _own_ancestry(step)
            written = [view for view in step.outputs if view is not None]
            for view in (*step.views(), *written):
                ancestry = ancestry.joined(found.get(view.buffer, ancestry))
            found.update((view.buffer, ancestry) for view in written)
        return {path: found.get(view.buffer, Ancestry()) for path, view in self.results.items()}

    @functools.cached_property
    def _writers(self) -> dict[Buffer, list[tuple[int, int]]]:
        writers: dict[Buffer, list[tuple[int, int]]] = {}
        for number, step in enumerate(self.steps):
            for slot, view in enumerate(step.outputs):
                if view is not None:
                    writers.setdefault(view.buffer, []).append((number, slot))
        return writers

    def last_writer(self, view: View, before: int) -> int | None:
        """Return the number of the last step before another that wrote to a view's buffer."""
        writers = self._writers.get(view.buffer, [])
        count = bisect.bisect_left(writers, (before, 0))
        return writers[count - 1][0] if count else None

    def is_gradient(self, view: View) -> bool:
        """Whether an array comes from a backward pass, with nothing but copies and casts since."""
        number = len(self.steps)
        while (writer := self.last_writer(view, number)) is not None:
            number, step = writer, self.steps[writer]
            if step.where.phase == "backward":
                return True
            if step.contents is not None:
                written = (step.outputs[slot] for slot in step.contents.gradients)
                return any(x is not None and x.buffer is view.buffer for x in written)
            if step.kind is OpKind.COMPUTES or not step.views():
                break
            view = step.views()[0]
        return False

    def source(
        self, view: View, index: ElementIndex, before: int
    ) -> tuple[int, int, ElementIndex] | None:
        """Return the step, the output and the index there that gave an element its value.

        Return None for an element of an input.
        """
        writers = self._writers.get(view.buffer, [])
        for position in reversed(range(bisect.bisect_left(writers, (before, 0)))):
            number, slot = writers[position]
            written = self.steps[number].outputs[slot]
            assert written is not None
            if view.layout is None or written.layout is None:
                return number, slot, index
            # In halves of the buffer's elements, for complex numbers that are viewed as real.
            halves = address_of(view.layout, index) * _HALVES[view.parts]
            found = index_at(written.layout, halves // _HALVES[written.parts])
            if found is not None:
                return number, slot, found
        return None


_HALVES = {0: 2, 1: 1, 2: 4}


def _own_ancestry(step: Step) -> Ancestry:
    narrowest = min(step.float_dtypes(), key=bits_of, default=None)
    is_backward = step.where.phase == "backward"
    mixes = not step.elementwise and step.kind is OpKind.COMPUTES
    if step.contents is not None:
        mixes, is_backward = (
            step.contents.mixes_elements,
            is_backward or step.contents.differentiates,
        )
    has_narrow_input = any(is_narrow(view.dtype) for view in step.views())
    return Ancestry(narrowest, mixes or step.drawn is not None, is_backward, has_narrow_input)


@functools.cache
def is_narrow(dtype: str | None) -> bool:
    """Whether a dtype is a float with fewer digits than the reference."""
    return dtype is not None and is_float(dtype) and bits_of(dtype) < bits_of(REFERENCE)


def limits_of(dtype: str) -> Limits:
    """Return the precision and the range of a type."""
    return limits(DTYPES[dtype])
