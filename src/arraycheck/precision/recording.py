"""Calling the user's function once, and making a `Program` of what it did."""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np

from ..adapters import registry
from ..adapters.measure import leaves_of
from ..core.blocks import HostArray
from ..core.errors import type_name
from ..core.trees import join
from ..core.undo import Undo, undoing
from ..instrument.numpy.namespace import Proxies
from ..instrument.widening import is_float, replaying, widener_for
from ..tracing import results, session
from ..tracing.footprint import Footprint
from ..tracing.hooks import CannotReplayError, describe_fault
from .exports import Use
from .gaps import Gaps, may_get_unseen_arrays
from .literals import numbers_in
from .program import Program, Step, View
from .recorder import Recorder


class Recording(NamedTuple):
    """One call."""

    program: Program
    leaves: dict[str, Any]  # the arrays and numbers that it returned, for each of its `results`
    skipped: list[str]
    uses: dict[Step, Use]  # of the floats that went to Python

    def result(self, path: str) -> HostArray:
        """Return the values that the call gave."""
        x = self.leaves[path]
        widener = widener_for(x)
        return np.asarray(x if widener is None else widener.hooks.to_host(x))


def record(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recording:
    """Call a function, and record it."""
    with contextlib.closing(Recorder()) as recorder:
        return _record(recorder, fn, args, kwargs)


def _record(
    recorder: Recorder, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Recording:
    call_state = session.call_state_of(fn, args, kwargs, recorder, captured=True)
    try:
        footprint = Footprint.of_call(fn, call_state.arguments())
    except CannotReplayError:  # it reaches too many objects, so more of its arrays will be unknown
        footprint = Footprint(of_threads=False)
    for leaf in call_state.leaves:
        recorder.note_known(leaf.value)
    for _, found in footprint.arrays:
        recorder.note_known(found.value)
    if may_get_unseen_arrays(footprint):
        recorder.expect_unseen_arrays()
    returned: dict[str, Any] = {}

    def keep(result: object) -> None:
        """Take the leaves while they are stand-ins, by which a scalar is still recognized."""
        if registry.children_of(result) != ():
            for path, x in leaves_of(result, results.NAME)[1]:
                hooks = getattr(widener_for(x), "hooks", None)
                is_stand_in = isinstance(x, getattr(hooks, "stand_in_types", ()))
                returned[path] = hooks.strip(x) if hooks is not None and is_stand_in else x

    def call(undo: Undo) -> Any:
        proxies = Proxies(recorder, recorder.note_known)
        proxies.install([*call_state.holders, *footprint.holders], undo)
        with session.unwrapping_failures():
            return session.with_checks_off(lambda: session.run(call_state, recorder, keep))

    result = undoing(call)
    advice = "return the output, the gradients or the updated arrays"
    if results.open_arrays(result, "accuracy", advice).tracer() is not None:
        msg = "accuracy needs values, so it goes outside jit, grad and vmap: accuracy(jit(f))"
        raise TypeError(msg)
    if recorder.faults:
        return Recording(Program([], {}), {}, recorder.faults[:1], {})
    numbers = [x for holder in footprint.holders for x in holder.items.values()]
    numbers += [leaf.value for leaf in call_state.leaves]
    numbers += numbers_in(x.value for x in footprint.held_directly() if type(x.value) is tuple)
    try:
        return _finish(recorder, Gaps(recorder, footprint, numbers), returned)
    except Exception as error:
        return Recording(Program([], {}), {}, [describe_fault(error)], {})


def _finish(recorder: Recorder, gaps: Gaps, returned: dict[str, Any]) -> Recording:
    views: dict[str, View] = {}
    unknown = "was computed by code that is not traced"
    skipped = {}
    for path, x in returned.items():
        if recorder.widener_for(x) is not None:
            if recorder.is_known(x):
                views[path] = recorder.view_of(x)
            elif math.prod(x.shape):
                skipped[path] = unknown
        elif not isinstance(x, (int, float, complex, np.generic)):
            skipped[path] = f"is of type {type_name(type(x))}, whose operations are not traced"
    with replaying({step.widener for step in recorder.steps}):
        gaps.close({view.buffer for view in views.values()})
    for path, x in returned.items():
        # An integer that Python holds is covered by the check of what went to Python.
        if isinstance(x, (float, complex, np.generic)) and path not in views:
            if (view := gaps.link(x, len(recorder.steps))) is not None:
                views[path] = view._replace(as_number=False)
                if not is_float(view.dtype):
                    gaps.compare_as_result(view)
            elif is_float(np.asarray(x).dtype.name):
                skipped[path] = unknown
    for path, view in list(views.items()):
        if view.buffer.gap is not None:
            skipped[path] = f"has no counterpart: {view.buffer.gap}"
        if view.buffer.gap is not None or view.dtype.startswith("key"):
            del views[path]
    program = Program(recorder.steps, views)
    sentences = [f"'{join(results.NAME, path)}' {why}" for path, why in skipped.items()]
    sentences += gaps.of_arrays(program)
    leaves = {path: returned[path] for path in views}
    return Recording(program, leaves, sentences, gaps.uses(program))
