"""Whether Python would have acted otherwise on the values that it was given, had they been wider.

A replay follows the path that the call took, and holds Python's own arithmetic fixed. That is the
float64 program only if the values that Python read lead it to do the same.
"""

import dis
import functools
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from ..core.blocks import HostArray
from ..instrument.widening import is_float
from . import errors
from .program import Program, Step, View, is_narrow
from .replay import GapError, to_host


class Use(NamedTuple):
    """What Python may have done with a float."""

    operand_of: Step | None  # a later step with a number that may have been computed from it
    thresholds: HostArray | None  # the magnitudes that it may have been compared with, if any
    is_passed_on: bool  # it came back unchanged, so its error is followed


@functools.lru_cache(256)
def has_branch(code: CodeType) -> bool:
    """Whether a function has a condition."""
    return any("JUMP" in x.opname and "_IF_" in x.opname for x in dis.get_instructions(code))


def doubt(source: Step, what: str, user: Step) -> str:
    """Say that a number may have been computed in Python."""
    return (
        f"{source.place()} gave Python {what}, from which an operand of {user.place()} may have "
        "been computed; keep that arithmetic in the array library"
    )


class ExportCheck:
    """Compares the exports of each step of a run in float64 with those of the call."""

    def __init__(self, program: Program, uses: dict[Step, Use]) -> None:
        self._program, self._uses = program, uses
        self.skipped: dict[object, str] = {}  # one sentence for each expression

    def __call__(self, number: int, outputs: list[Any] | GapError) -> None:
        """Check the outputs of a step."""
        step = self._program.steps[number]
        for slot, value in (step.exports or {}).items():
            view = step.outputs[slot]
            assert view is not None
            if is_float(view.dtype) and step not in self._uses:
                continue
            if isinstance(outputs, GapError):
                text: str | None = f"what Python did with the output of {step.place()}: {outputs}"
            else:
                text = self._objection(step, view, value, to_host(view, outputs[slot]))
            if text is not None:
                self.skipped.setdefault(step.site(), text)

    def _objection(self, step: Step, view: View, own: HostArray, exact: HostArray) -> str | None:
        if not errors.difference(own, exact).any():
            return None
        if is_float(view.dtype):
            use = self._uses[step]
            if use.operand_of is not None:
                return doubt(step, "a rounded number", use.operand_of)
            if not _may_decide(use, view.dtype, own.item(), exact.item()):
                return None
        return (
            f"{step.place()} gives Python another value in float64, so a branch or an index may "
            "go the other way; the reference follows the way that the call took"
        )


def _may_decide(use: Use, dtype: str, own: Any, exact: Any) -> bool:
    """Whether a comparison of a float, which no hook sees, may come out otherwise."""
    if use.thresholds is None:
        return False
    low, high = sorted([abs(own), abs(exact)])
    if np.any((low <= use.thresholds) & (use.thresholds <= high)):
        return True
    # It may be compared with anything else, such as its own earlier value.
    rtol = errors.default_rtol(dtype if is_narrow(dtype) else "float32")
    return not (use.is_passed_on or abs(own - exact) <= rtol * abs(exact))
