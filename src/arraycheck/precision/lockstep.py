"""Running a program as recorded and in float64 side by side, to see both values of each array.

The trail visits the steps from last to first, and the values of all of them may not fit in memory.
So only the latest are kept, and the program is run again up to an earlier step when that is needed.
"""

import collections
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import DTYPES
from ..instrument.widening import BRANCH, REFERENCE, is_float, widened
from . import errors
from .program import Program, Step, View
from .replay import GapError, Replay, as_recorded, in_float64, to_host

_MIN_KEPT_BYTES = 64 << 20
_MAX_RUNS = 3  # more is kept if the trail would otherwise need more runs than this
_MAX_TIES = 0.1  # the share of a derivative's decisions that may be near ties
_GIVE_VECTORS = frozenset("svd eigh _linalg_svd _linalg_eigh linalg_svd linalg_eigh".split())


class Values(NamedTuple):
    """The operands and outputs of one step, as the program had them and in float64."""

    operands: list[Any]
    wide_operands: list[Any]
    outputs: list[Any]
    wide_outputs: list[Any]


class Lockstep:
    """Both runs of a program.

    At the steps of the sites in `explained`, the reference takes on the program's own values. Their
    errors are then in both runs, and what difference is left has another cause.
    """

    def __init__(self, program: Program, explained: Collection[object] = ()) -> None:
        self.program, self._explained = program, explained
        self.has_ties = False  # the reference has followed a choice of the program's
        self.branch: Step | None = None  # the first, in a compiled program, that the runs part at
        self._kept: collections.OrderedDict[int, Values] = collections.OrderedDict()
        self._room = max(_MIN_KEPT_BYTES, sum(map(_bytes_of, program.steps)) // _MAX_RUNS)
        # A run with an explanation most often finds nothing more, so it keeps no values.
        self.narrow, self.wide = self._run(len(program.steps), 0 if explained else self._room)

    def values(self, number: int) -> Values:
        """Return the values of a step."""
        if number not in self._kept:
            self._run(number + 1, self._room)
        return self._kept[number]

    def close(self) -> None:
        """Free the values that are kept, and the reference."""
        self._kept.clear()
        del self.wide

    def _run(self, end: int, room: int) -> tuple[Replay, Replay]:
        program, kept, used = self.program, self._kept, 0
        narrow, wide = Replay(program, as_recorded), Replay(program, in_float64)
        kept.clear()
        for number, step in enumerate(program.steps[:end]):
            used += _bytes_of(step)
            while used > room and kept:
                used -= _bytes_of(program.steps[kept.popitem(last=False)[0]])
            try:
                kept[number] = self._advance(step, narrow, wide)
            except GapError as gap:
                narrow.fail(step, gap)
                wide.fail(step, gap)
            narrow.release(number)
            wide.release(number)
        return narrow, wide

    def _advance(self, step: Step, narrow: Replay, wide: Replay) -> Values:
        operands, wide_operands = narrow.operands(step), wide.operands(step)
        self._follow_ties(step, operands, wide_operands)
        outputs = narrow.compute(step, operands)
        if self._explained and step.site() in self._explained:
            wide_outputs = _widened(step, outputs)
        else:
            wide_outputs = wide.compute(step, wide_operands)
        if step.op == "eq" and step.where.linearized:  # JAX's derivative of a maximum
            wide_outputs = [self._tie(step.outputs[0], outputs[0], wide_outputs[0])]
        if step.op == BRANCH and not self.branch and np.any(outputs[0] != wide_outputs[0]):
            self.branch = step
        if step.op in _GIVE_VECTORS:
            wide_outputs = self._follow_signs(step, outputs, wide_outputs)
        found = Values(
            _unchanging(step.operands, operands),
            _unchanging(step.operands, wide_operands),
            outputs,
            wide_outputs,
        )
        narrow.store(step, outputs)
        wide.store(step, wide_outputs)
        return found

    def _follow_ties(self, step: Step, operands: list[Any], wide_operands: list[Any]) -> None:
        """Have a derivative take the side of each kink that the program took.

        In any large model, some input of a ReLU is so near zero that the two runs give it different
        signs. The derivative there is 0 in one and 1 in the other, and neither is wrong.
        """
        if step.where.phase != "backward":
            return
        for position, view in enumerate(step.operands):
            if type(view) is View and view.buffer.initial is None:
                is_decision = view.dtype == "bool" or view.dtype.startswith("int")
                if is_decision or step.widener.kinks.get(step.op) == position:
                    pair = operands[position], wide_operands[position]
                    wide_operands[position] = self._tie(view, *pair)

    def _follow_signs(self, step: Step, outputs: list[Any], wide_outputs: list[Any]) -> list[Any]:
        """Give each eigenvector or singular vector the sign that it has in the program.

        Either sign is right, and which one comes out depends on the rounding.
        """
        views = {slot: view for slot, view in enumerate(step.outputs) if view is not None}
        rank = max(len(view.shape) for view in views.values())
        slots = [slot for slot, view in views.items() if len(view.shape) == rank >= 2]
        if not slots or len(views) == 1:
            return wide_outputs
        own, exact = (to_host(views[slots[0]], x[slots[0]]) for x in (outputs, wide_outputs))
        products = (exact.conj() * own).sum(-2)
        signs = np.where(products == 0, 1, products / abs(products))
        if (signs == 1).all():
            return wide_outputs
        self.has_ties, aligned = True, list(wide_outputs)
        for slot in slots:
            x = np.array(to_host(views[slot], wide_outputs[slot]))
            if slot == slots[0]:
                x *= signs[..., None, :]
            else:  # the right singular vectors, as rows
                count = min(x.shape[-2], signs.shape[-1])
                x[..., :count, :] *= signs[..., :count, None].conj()
            aligned[slot] = step.widener.hooks.from_host(x, wide_outputs[slot])
        return aligned

    def _tie(self, view: View | None, x: Any, wide: Any) -> Any:
        """Return the program's values if they differ from the reference only as near ties do."""
        if view is None or 0 in view.shape:
            return wide
        own, exact = to_host(view, x), to_host(view, wide)
        if is_float(view.dtype):
            share = errors.difference(own, exact).max() / abs(exact).max()
        else:
            share = np.mean(own != exact)
        if not 0 < share <= _MAX_TIES:
            return wide
        self.has_ties = True
        return x


def _widened(step: Step, outputs: list[Any]) -> list[Any]:
    widener = step.widener
    return [
        x if x is None else widener.cast(x, widened(widener.dtype(x), REFERENCE)) for x in outputs
    ]


def _unchanging(operands: list[Any], values: list[Any]) -> list[Any]:
    """Copy the operands whose memory a later step may write to."""
    return [
        view.buffer.widener.hooks.copy(x)
        if type(view) is View and view.buffer.is_overwritten
        else x
        for view, x in zip(operands, values, strict=True)
    ]


def _bytes_of(step: Step) -> int:
    """Return about how much memory the `Values` of a step keep alive."""
    views = [view for view in step.outputs if view is not None]
    views += [view for view in step.views() if view.buffer.is_overwritten]
    return sum(
        math.prod(v.shape) * (DTYPES.get(v.dtype, DTYPES["int32"]).itemsize + 8) for v in views
    )
