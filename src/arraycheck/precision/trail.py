"""Following the error of one element of the result back to the rounding that began it.

At each step, an output element's error has two parts. The step *inherited* what float64 makes of
the program's own operands, and the rest is *local*: its own rounding. Running the step in float64
with only one operand, or some of its elements, taken from the program shows how much came from
there. The trail goes on to the element that gave the most. So it needs no rule for any operation,
and an error that does not reach the result is never on it.
"""

import cmath
import dataclasses
import math
from typing import Any

import numpy as np

from ..core.blocks import HostArray
from ..instrument.widening import REFERENCE, is_float, widened
from ..tracing.values import ElementIndex
from . import errors
from .lockstep import Lockstep, Values
from .program import Step, View
from .replay import compute, run_on, to_host

# The trail goes on if an operand gave at least this share of the local error. Of several roundings
# of one size it thus reaches the earliest, such as a cast.
_MIN_SHARE = 0.25
_MAX_BISECTED = 1 << 17  # elements in all operands; beyond that, the worst element is followed


@dataclasses.dataclass(slots=True)
class Hop:
    """One element of a step's output, on the way to the result."""

    number: int
    step: Step
    slot: int
    index: ElementIndex
    value: Any  # as the program computed it
    exact: Any  # in float64
    unrounded: Any = None  # what float64 makes of the program's own operands
    local: float = 0.0  # the absolute error that the step itself added
    inherited: float = 0.0
    followed: int | None = None  # the position of the operand that the error came from
    # For an element-wise step, each operand's element in the program and in float64.
    elements: dict[int, tuple[Any, Any]] = dataclasses.field(default_factory=dict)

    @property
    def dtype(self) -> str:
        """The type of the element."""
        view = self.step.outputs[self.slot]
        assert view is not None
        return view.dtype

    @property
    def error(self) -> float:
        """The relative error, up to 1: there are no more digits to lose beyond that."""
        gap = distance(self.value, self.exact)
        if not gap or math.isinf(gap) or not is_float(self.dtype):
            return min(gap, 1.0)
        return min(1.0, gap / float(max(abs(self.value), abs(self.exact))))


def distance(a: Any, b: Any) -> float:
    """Return what `errors.difference` does, for two numbers."""
    if a == b or (cmath.isnan(a) and cmath.isnan(b)):
        return 0.0
    gap = float(abs(a - b))
    return math.inf if math.isnan(gap) else gap


def follow(runs: Lockstep, path: str, position: int) -> list[Hop]:
    """Return the trail of an element of a result, from its start to the result."""
    program = runs.program
    view = program.results[path]
    source = program.source(view, _index(position, view), len(program.steps))
    hops = []
    while source is not None:
        number, slot, index = source
        step, values = program.steps[number], runs.values(number)
        output = step.outputs[slot]
        assert output is not None
        pair = (_number(output, x[slot], index) for x in (values.outputs, values.wide_outputs))
        hop = Hop(number, step, slot, index, *pair)
        hops.append(hop)
        found = _Experiments(runs, hop, values).trace()
        del values  # or they would stay in memory while earlier ones are computed again
        if found is None:
            break
        hop.followed = found[0]
        source = program.source(step.operands[found[0]], found[1], number)
    return hops[::-1]


class _Experiments:
    """Runs one step in float64, on mixtures of the program's operands and the reference's."""

    def __init__(self, runs: Lockstep, hop: Hop, values: Values) -> None:
        self._hop, self._step, self._values = hop, hop.step, values
        step = hop.step
        self._lane = (
            step.lanes[hop.slot] if hop.slot < len(step.lanes) else range(len(step.operands))
        )
        # Only what has been computed can have an error.
        self._computed = [
            position
            for position in self._lane
            if type(view := step.operands[position]) is View
            and 0 not in view.shape
            and runs.program.last_writer(view, hop.number) is not None
        ]
        self._narrow, self._wide, self._index = values.operands, values.wide_operands, hop.index

    def trace(self) -> tuple[int, ElementIndex] | None:
        """Fill in the hop, and return the operand and the element to go on to."""
        hop, step = self._hop, self._step
        if step.only_moves() and (found := self._same_element()) is not None:
            hop.inherited = distance(hop.value, hop.exact)
            return found
        if step.elementwise:
            self._keep_one_element()
        wrong = [position for position in self._computed if self._differences(position).any()]
        if not wrong or step.drawn is not None:
            hop.local, hop.unrounded = distance(hop.value, hop.exact), hop.exact
            return None
        from_all = self._output({position: self._narrow[position] for position in wrong})
        hop.unrounded = from_all
        hop.local, hop.inherited = distance(hop.value, from_all), distance(from_all, hop.exact)
        shares = {wrong[0]: hop.inherited}
        if len(wrong) > 1:
            shares = {i: distance(self._output({i: self._narrow[i]}), hop.exact) for i in wrong}
        position = max(shares, key=lambda i: (shares[i], self._relative_error(i)))
        if max(shares[position], hop.inherited) <= _MIN_SHARE * hop.local:
            return None
        view = step.operands[position]
        if step.elementwise:
            return position, _broadcast(hop.index, view.shape)
        return position, _index(self._element_that_matters(position), view)

    def _same_element(self) -> tuple[int, ElementIndex] | None:
        """Find the operand's element that was moved, by its two values."""
        hop = self._hop
        for position in self._computed:
            view = self._step.operands[position]
            if self._step.elementwise:
                index = _broadcast(hop.index, view.shape)
                own, exact = (_number(view, x[position], index) for x in (self._narrow, self._wide))
                if not (distance(own, hop.value) or distance(exact, hop.exact)):
                    return position, index
                continue
            matches = np.flatnonzero(to_host(view, self._wide[position]) == hop.exact)
            own = to_host(view, self._narrow[position]).flat[matches]
            same = matches[errors.difference(own, np.asarray(hop.value)) == 0]
            if same.size:
                return position, _index(int(same[0]), view)
        return None

    def _keep_one_element(self) -> None:
        """Cut the operands of an element-wise step down to the element that is followed."""
        hop, step = self._hop, self._step
        narrow, wide = list(self._narrow), list(self._wide)
        try:
            for position, operand in enumerate(step.operands):
                is_own = position in self._lane
                if type(operand) is View:
                    index = _broadcast(hop.index if is_own else (), operand.shape)
                    for x in (narrow, wide):
                        x[position] = operand.buffer.widener.element(x[position], index)
                    pair = [to_host(operand, x[position]).item() for x in (narrow, wide)]
                else:
                    array = np.asarray(operand)  # a constant of a compiled program may have axes
                    pair = [array[_broadcast(hop.index, array.shape)].item()] * 2
                    if array.ndim:
                        narrow[position] = wide[position] = np.asarray(pair[0], array.dtype)
                if is_own:
                    hop.elements[position] = pair[0], pair[1]
            if hop.index and self._computed:
                run_on(step, wide, REFERENCE)
        except Exception:  # an argument that is no operand has a shape, so all of it is run
            return
        self._narrow, self._wide, self._index = narrow, wide, ()

    def _differences(self, position: int) -> HostArray:
        view = self._step.operands[position]
        if view.dtype.startswith("key"):
            return np.zeros(())
        narrow, wide = (to_host(view, x[position]) for x in (self._narrow, self._wide))
        return errors.difference(narrow, wide)

    def _relative_error(self, position: int) -> float:
        own, exact = self._hop.elements.get(position, (0, 0))
        return distance(own, exact) / (abs(exact) or 1.0)

    def _output(self, replaced: dict[int, Any]) -> Any:
        """Return the element in float64, with some operands replaced."""
        step, slot = self._step, self._hop.slot
        operands = [replaced.get(position, x) for position, x in enumerate(self._wide)]
        is_whole = self._wide is self._values.wide_operands
        output = (compute if is_whole else run_on)(step, operands, REFERENCE)[slot]
        view = step.outputs[slot]
        assert view is not None
        return _number(view, output, self._index if is_whole else (0,) * output.ndim)

    def _element_that_matters(self, position: int) -> int:
        """Bisect an operand's wrong elements, keeping the half that moves the output more."""
        step, view = self._step, self._step.operands[position]
        differences = self._differences(position).reshape(-1)
        if sum(math.prod(x.shape) for x in step.views()) > _MAX_BISECTED:
            return int(differences.argmax())
        widener = view.buffer.widener
        like = widener.cast(self._wide[position], widened(view.dtype, REFERENCE))
        own, exact = to_host(view, self._narrow[position]).reshape(-1), to_host(view, like)

        def effect(elements: HostArray) -> float:
            mixed = np.array(exact, order="C")
            mixed.reshape(-1)[elements] = own[elements]
            operand = widener.hooks.from_host(mixed, like)
            return distance(self._output({position: operand}), self._hop.exact)

        candidates = np.flatnonzero(differences)
        while candidates.size > 1:
            candidates = max(np.array_split(candidates, 2), key=effect)
        return int(candidates[0])


def _number(view: View, x: Any, index: ElementIndex) -> Any:
    return to_host(view, view.buffer.widener.element(x, index)).item()


def _index(position: int, view: View) -> ElementIndex:
    return tuple(map(int, np.unravel_index(position, view.shape)))


def _broadcast(index: ElementIndex, shape: tuple[int, ...]) -> ElementIndex:
    """Return the element of an operand that is broadcast to an element of the output."""
    padded = ((0,) * len(shape) + index)[len(index) :]
    return tuple(i if length > 1 else 0 for i, length in zip(padded, shape, strict=True))
