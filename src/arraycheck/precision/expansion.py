"""Replacing each compiled program among the steps by the operations inside it.

That takes a run, since values decide how often a loop turns and which branch is taken.
"""

from collections.abc import Sequence
from typing import Any

from ..instrument.widening import BRANCH, Recipe
from ..tracing.hooks import OpCall, OpKind
from ..tracing.memory import ByOwner
from .program import Buffer, Program, Step, View
from .recorder import step_of
from .replay import GapError, Replay, as_recorded, to_host

MAX_STEPS = 200_000  # at about a millisecond for each, to diagnose


class _TooLongError(Exception):
    """Stops the expansion of one compiled program."""


def expanded(program: Program) -> Program:
    """Return a program with its compiled parts taken apart, except for those that are too long."""
    if not any(step.contents and step.contents.can_expand for step in program.steps):
        return program
    replay = Replay(program, as_recorded)
    steps: list[Step] = []
    for number, step in enumerate(program.steps):
        try:
            operands = replay.operands(step)
            try:
                if step.contents is None or not step.contents.can_expand or step.gap:
                    raise _TooLongError
                inner, outputs = _expand(step, operands, MAX_STEPS - len(steps))
            except _TooLongError:
                inner, outputs = [step], replay.compute(step, operands)
            replay.store(step, outputs)
        except GapError as gap:
            replay.fail(step, gap)
            inner = [step]
        steps += inner
        replay.release(number)
    return Program(steps, program.results)


def _expand(whole: Step, operands: list[Any], room: int) -> tuple[list[Step], list[Any]]:
    widener = whole.widener
    views: ByOwner[View] = ByOwner()
    steps: list[Step] = []
    for position, view in enumerate(whole.operands):
        if type(view) is View:
            x = operands[position]
            if view.as_number:
                operands[position] = x = to_host(view, x)
            views.put(x, view)

    def report(call: OpCall, outputs: Sequence[Any]) -> None:
        if len(steps) >= room:
            raise _TooLongError
        given = [views.get(x) or x for x in call.operands]
        step = step_of(widener, call, given, outputs, call.where())
        for x in outputs:
            view = None
            if x is not None:
                view = View(Buffer(widener, widener.dtype(x)), widener.dtype(x), tuple(x.shape))
                views.put(x, view)
            step.outputs.append(view)
        if call.op == BRANCH:
            step.exports = {0: outputs[0]}
        steps.append(step)

    outputs = widener.expand(whole.recipe, operands, whole.where, report)
    for slot, (x, view) in enumerate(zip(outputs, whole.outputs, strict=True)):
        if view is not None:
            # A copy hands each output over to the buffer that the later steps read.
            recipe = Recipe("copy", None, (), (view.dtype,))
            source = [views.get(x) or x]
            step = Step(widener, recipe, OpKind.MOVES, source, [view], whole.where)
            step.elementwise = True
            if whole.exports and slot in whole.exports:
                step.exports = {0: whole.exports[slot]}
            steps.append(step)
    return steps, outputs
