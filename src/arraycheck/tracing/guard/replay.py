"""Running a failed call again on the tape, if that reproduces the failure and does no harm.

`isolation` decides about Python's objects before the function runs. Arrays are protected here while
it runs. `_ReplayTape` stops it before it writes to one that it did not make, and before a
collective. `_InputBackups` finds and undoes the writes that no hook saw. The arrays of a
``state=`` are exempt from both, since `state_copy` rewinds and restores them.

A wrong line is worse than none. So the replay's non-finite values must match those of the call, and
an input is blamed only if the replay had it as the call did. Where that is uncertain, the origin
says so and is not exact.
"""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from ...adapters import registry
from ...adapters.measure import open_leaves
from ...core.stats import Stats
from ...core.undo import Undo, undoing
from ...reporting.allow import MISSING, offends
from ...reporting.check import check_override
from ...reporting.options import Options
from ...reporting.steps import current_step
from .. import results, session, values
from ..call_state import CallState, Leaf
from ..hooks import CannotReplayError, Hooks, OpCall, all_hooks, hooks_of_array
from ..locate import api
from ..locate.provenance import BadInput
from ..locate.search import Finding
from ..locate.tape import Tape
from ..memory import ByOwner
from ..origin import Origin
from ..repro.api import with_repro
from .isolation import Isolation
from .snapshot import Snapshot
from .state_copy import StateCopy, StatefulCall

_REMEDY = "give guard what it updates as state=, or guard the part before the update, or use watch"

# How a call ended: in a result or an array at which a check raised, in an exception, or unknown.
Failure = Stats | Exception | None


class _CheckFailedError(BaseException):
    """Stops a replay at the check that stopped the call."""


class _Ending(NamedTuple):
    """The arrays at which a replay ended."""

    measured: Stats
    arrays: object
    settings: Options
    before: str | None = None  # the collective that they were about to go into


class _ReplayTape(Tape):
    """A tape that stops the function before it writes to anything that it did not make.

    Running statistics and accumulated gradients may be written to; `undo` puts them back.
    """

    ignores_finite = False  # it must see each write, and each array that is made

    def __init__(self, settings: Options, isolation: Isolation, undo: Undo) -> None:
        super().__init__(settings.max_tape_bytes, finds_fresh=MISSING in settings.allow)
        self.names: dict[int, str] = {}  # of the inputs, by their memory
        self.restorable: set[int] = set()  # the memory of gradients and running statistics
        self.state: StateCopy | None = None
        self.undone: dict[int, object] = {}  # the memory whose writes `undo` will take back
        self.stop: CannotReplayError | None = None
        self.summed: _Ending | None = None  # bad arrays that were about to go into an all-reduce
        self._settings, self._isolation, self._undo = settings, isolation, undo
        self._made: ByOwner[bool] = ByOwner()  # memory that the replay made, and arrays backed up

    def wants(self) -> bool:
        if self.is_orphaned:
            return False
        if self.stop is not None and not self.searching:  # a bare `except` has swallowed it
            raise self.stop
        return True

    def note_fault(self, op: str, fault: str) -> None:
        self._end(CannotReplayError(fault))

    def before_effect(self, what: str, summed: Sequence[Any] = ()) -> None:
        if summed and self.stop is None:
            measured = open_leaves(list(summed), None, skip_unknown=True).measure()
            if offends(measured, self._settings.allow):
                self.summed = _Ending(measured, list(summed), self._settings, what)
            else:
                what += "; what it gives to that is sound, so look at the other ranks first"
        self._end(CannotReplayError(f"the function {what}"))

    def before(self, call: OpCall) -> None:
        hooks = call.hooks
        for x in call.writes:
            owner = hooks.memory(x)[0]
            # Where the hooks do not see every array made, the known inputs are protected instead.
            if self._made.get(owner) or not (hooks.sees_every_write or id(owner) in self.names):
                continue
            if self.state is not None and self.state.covers(hooks, x):
                continue
            name = self.names.get(id(owner))
            if not self._is_restorable(call, owner, name) or self._isolation.is_shared(owner):
                self._end(_writes_to(name))
            self.undone[id(owner)] = owner
            if not self._made.get(x):  # several gradients may be views of one buffer
                self._undo.add(hooks.overwrite, x, hooks.copy(x))
                self._made.put(x, True)
        super().before(call)

    def _is_restorable(self, call: OpCall, owner: object, name: str | None) -> bool:
        """Whether the memory is a gradient's or a running statistic's."""
        if call.bookkeeping or id(owner) in self.restorable:
            return True
        # A parameter that was not found has a gradient too.
        return name is None and call.where().phase == "backward"

    def after(self, call: OpCall, outputs: Sequence[Any]) -> None:
        for x in outputs:
            if x is not None and not any(x is written for written in call.writes):
                owner = call.hooks.memory(x)[0]
                if id(owner) not in self.names:
                    self._made.put(owner, True)
        super().after(call, outputs)

    def _end(self, stop: CannotReplayError) -> NoReturn:
        if self.stop is None:
            self.stop = stop
        raise self.stop


class _Attempt:
    """One replay. `failed` is how the call ended."""

    def __init__(
        self, snapshot: Snapshot, failed: Failure, settings: Options, *, is_saved: bool = False
    ) -> None:
        self._snapshot, self._failed, self._settings = snapshot, failed, settings
        self._state = snapshot.state
        self._is_saved = is_saved  # the call was made elsewhere, so what it left is not known
        self.isolation = Isolation(snapshot)
        self.doubts: list[str] = []
        self.ends_outside = False  # the trail leads to something from before the call
        self._changed = snapshot.changed()
        known = [(hooks, leaf.value, leaf.path) for hooks, leaf in snapshot.arrays]
        known += [(hooks, x, path) for hooks, (x, path, _) in self.isolation.call.arrays]
        self._arrays = {
            id(x): (hooks, Leaf(path, x, True))
            for hooks, x, path in reversed(known)
            if not hooks.is_donated(x)
        }

    def run(self, undo: Undo, *, to_check: bool) -> Origin | None:
        """Return the origin, or raise `CannotReplayError`."""
        session.is_replaying.set(True, undo)
        snapshot, isolation = self._snapshot, self.isolation
        state = self._state
        if state is None:
            self._require_intact()
        isolation.require_reversible()
        if state is not None:
            state.rewind(isolation, undo)
            self._changed = [x for x in self._changed if not state.covers(x[0], x[1].value)]
            self._require_intact()
        isolation.rewind(undo)
        if state is not None:
            state.rewind_tables(isolation, undo)
        tape = _ReplayTape(self._settings, isolation, undo)
        tape.state, tape.doubts = state, self.doubts
        undo.add(tape.close)
        call_state, copies = _with_copies(snapshot.call_state, isolation, state)
        tape.note_inputs(call_state.inputs())
        tape.names = {id(h.memory(leaf.value)[0]): leaf.name for h, leaf in self._arrays.values()}
        tape.restorable = {
            id(hooks.memory(gradient)[0])
            for hooks, leaf in self._arrays.values()
            for key in hooks.attributes(leaf.value)
            if (gradient := getattr(leaf.value, key)) is not None
        }
        for hooks in all_hooks():
            statistics = hooks.running_statistics(isolation.call)
            tape.restorable.update(id(hooks.memory(x)[0]) for x in statistics)
        inputs = list(self._arrays.values())
        if state is not None:
            inputs = [(h, leaf) for h, leaf in inputs if not state.covers(h, leaf.value)]
            # A write to part of an array with gaps is not known to be covered, so it is backed up.
            tape.restorable |= state.owners() - {id(h.memory(x.value)[0]) for h, x in inputs}
        unshared = [
            (hooks, leaf)
            for hooks, leaf in inputs
            if not isolation.is_shared(hooks.memory(leaf.value)[0])
        ]
        backups = _InputBackups(unshared, tape, self._settings.max_tape_bytes)
        undo.add(backups.restore)
        skipped = [hooks.isolate(isolation.call, backups.uncopied, undo) for hooks in all_hooks()]
        warnings.filters = [("ignore", None, Warning, None, 0)]  # the call has given them
        ending = self._call(call_state, tape, to_check=to_check)

        if (written := backups.restore()) is not None:
            raise _writes_to(written)
        for name, x, copy in copies:
            if not x.equals(copy):
                raise _writes_to(name)
        # A replay that was stopped before a collective has drawn fewer numbers.
        is_whole = not (self._is_saved or getattr(ending, "before", None))
        generator = isolation.diverged_generator() if is_whole else None
        if isinstance(ending, Exception):
            before, settings = None, self._settings
            found = api.search_exception(tape, call_state.fn, ending, settings.allow)
        else:
            before, settings = ending.before, ending.settings
            if not before:
                self._require_same(ending.measured, next(filter(None, skipped), None))
            found = api.search(tape, call_state.fn, ending.arrays, ending.measured, settings.allow)
        if found is None:
            return None
        origin = self._verify_blamed_input(*found, tape, call_state)
        if generator is not None:
            caveat = (
                f"the replay drew other numbers from the random generator '{generator}' than the "
                "call did, as it does if torch.compile has compiled the drawing"
            )
            origin = _with_caveat(origin, caveat)
        if before:
            caveat = f"that is the origin of what goes in where the function {before}"
            return _with_caveat(origin, caveat)
        origin = api.refine_custom_derivative(origin, found[1], call_state, settings)
        if isolation.not_rewound is not None or (self.ends_outside and isolation.stale is not None):
            return origin  # `replay` will withdraw it or make it inexact
        return with_repro(origin, found[1], self._settings)

    def _require_intact(self) -> None:
        """Refuse if the call changed or donated an input, whose earlier values are gone."""
        call = self.isolation.call
        exempt = {id(x) for hooks in all_hooks() for x in hooks.bookkeeping(call)}
        for hooks, leaf in self._changed:
            if hooks.is_donated(leaf.value):
                msg = f"'{leaf.name}' was donated for the first time in this call"
                raise CannotReplayError(msg)
            if not self.isolation.is_shared(hooks.memory(leaf.value)[0]):
                if id(leaf.value) not in exempt:
                    raise _writes_to(leaf.name)
            elif call.has(leaf.value):
                msg = f"'{leaf.name}' changed during the call, and another thread uses it too"
                raise CannotReplayError(msg)

    def _call(
        self, call_state: CallState, tape: _ReplayTape, *, to_check: bool
    ) -> _Ending | Exception:
        """Call the function on the tape, and return the arrays or exception to follow back."""
        try:
            if to_check:
                return _record_to_check(call_state, tape)
            result = api.record(call_state, tape)
        except (CannotReplayError, Exception) as error:
            if tape.summed is not None:
                return tape.summed
            if tape.stop is not None or isinstance(error, CannotReplayError):
                raise tape.stop or error from None
            if type(error) is type(self._failed):
                return error
            msg = f"the second call raised {error!r}"
            raise CannotReplayError(msg) from None
        if tape.stop is not None:
            raise tape.stop
        if isinstance(self._failed, Exception):
            msg = "the second call did not raise, so it depends on something that was not restored"
            raise CannotReplayError(msg)
        name = results.NAME if self._state is None else None
        measured = open_leaves(result, name, skip_unknown=True).measure()
        return _Ending(measured, result, self._settings)

    def _require_same(self, measured: Stats, skipped: str | None) -> None:
        """Refuse if the replay's non-finite values are not those of the call.

        If communication was `skipped`, they may differ, as long as there still is a failure.
        """
        failed = self._failed
        if not isinstance(failed, Stats) or _signature(measured) == _signature(failed):
            return
        if skipped is None:
            msg = (
                "the second call gave another result, so the function depends on something that "
                "was not restored"
            )
            raise CannotReplayError(msg)
        if not offends(measured, self._settings.allow):
            msg = f"without {skipped} this rank's result is sound, so look at the other ranks"
            raise CannotReplayError(msg)

    def _verify_blamed_input(
        self, origin: Origin, finding: Finding, tape: _ReplayTape, call_state: CallState
    ) -> Origin:
        """Blame an input only if the replay had it as the call did."""
        self.ends_outside = finding.end is not None
        if not isinstance(finding.end, BadInput):
            return origin
        name = finding.end.name
        # The name may lead on into a leaf: to a table's column, or into a library's object.
        around = (leaf for leaf in call_state.inputs() if f"{name}.".startswith(f"{leaf.name}."))
        x = max(around, key=lambda leaf: len(leaf.name)).value
        # A model's array may have been recorded under another path than the one that is shown.
        names = {name, *(leaf.name for leaf in call_state.leaves if leaf.value is x)}
        if self._state is not None and not names.isdisjoint(self._state.names()):
            return origin
        written = {leaf.name for _, leaf in self._changed} | set(map(tape.names.get, tape.undone))
        if names & written or any(leaf.value is x for _, leaf in self._changed):
            raise _writes_to(name)
        recorded = {id(leaf.value): leaf for _, leaf in self._snapshot.arrays}
        has_recorded_name = any(leaf.name in names for leaf in recorded.values())
        is_data = hooks_of_array(x) is None and registry.adapter_for(x) is not None
        if id(x) in recorded or has_recorded_name or is_data:
            return origin
        return _with_caveat(
            origin, "it was not looked at before the call, which may have changed it"
        )


def replay(
    snapshot: Snapshot, failed: Failure, settings: Options, *, to_check: bool = False
) -> Origin | None:
    """Find the origin of a call that has been made. `failed` is its result or exception.

    With `to_check`, `failed` is what a check inside raised for, and the replay ends there too.
    """
    try:
        attempt = _Attempt(snapshot, failed, settings)
        origin = session.with_settings_restored(lambda undo: attempt.run(undo, to_check=to_check))
    except CannotReplayError as stop:
        return _cannot(stop.args[0])
    api.warn_of_doubts(attempt.doubts, "guard", 6)
    stale, name = attempt.isolation.stale, attempt.isolation.not_rewound
    if attempt.ends_outside and stale is not None:
        return _cannot(f"the function updates '{stale}', whose earlier value is gone; {_REMEDY}")
    if origin is not None and name is not None:
        return _with_caveat(
            origin, f"the replay had '{name}' as the call left it, not as it found it"
        )
    return origin


def replay_saved(snapshot: Snapshot, settings: Options) -> Origin:
    """Locate a failure from the arguments and the random state of a dump."""

    def call(undo: Undo) -> Origin | None:
        Isolation(snapshot).rewind(undo)
        call_state = snapshot.call_state
        return api.locate_call(call_state.fn, tuple(call_state.args), call_state.kwargs, settings)

    try:
        if snapshot.state is None:
            origin = undoing(call)
        else:
            attempt = _Attempt(snapshot, None, settings, is_saved=True)
            origin = session.with_settings_restored(lambda undo: attempt.run(undo, to_check=False))
    except CannotReplayError as stop:
        return _cannot(stop.args[0])
    return origin or _cannot(
        "the saved arguments give a finite result here, so the failure depends on something that "
        "the dump does not hold, such as the weights of a model that the function has captured; "
        "load those first, or pass the model as an argument"
    )


def _with_copies(
    earlier: CallState, isolation: Isolation, state: StateCopy | None
) -> tuple[CallState, list[tuple[str, Any, Any]]]:
    """Give the function copies of its data frames, which can be neither protected nor restored.

    Return the new state, and the name, the original and the copy of each.
    """
    if state is None:
        call_state = CallState(earlier.fn, tuple(earlier.args), earlier.kwargs)
    else:
        call_state = StatefulCall(earlier, state.found.root)
    copies = {}
    for leaf in call_state.leaves:
        if state is not None and id(leaf.value) in state.tables:
            continue
        adapter = registry.adapter_for(leaf.value)
        copy = None if adapter is None else adapter._scratch_copy(leaf.value)
        if copy is not None:
            copies[id(leaf.value)] = leaf.name, leaf.value, copy
    call_state.replace(
        lambda x: copies[id(x)][2] if id(x) in copies else x, {}, isolation.may_write
    )
    call_state.leaves = [
        leaf._replace(value=copies[id(leaf.value)][2]) if id(leaf.value) in copies else leaf
        for leaf in call_state.leaves
    ]
    return call_state, list(copies.values())


def _record_to_check(call_state: CallState, tape: Tape) -> _Ending:
    """Call the function until a check fails. What follows it, such as a save, must not run."""

    def stop(checked: Stats, x: Any, settings: Options) -> None:
        aborts = settings.level == "abort" and settings.covers(current_step())
        if aborts and offends(checked, settings.allow):
            tape.note_scalar_sources(x)
            raise _CheckFailedError(checked, x, settings)

    def call(undo: Undo) -> None:
        check_override.set(stop, undo)
        session.run(call_state, tape, tape.note_scalar_sources)

    try:
        undoing(call)
    except _CheckFailedError as failure:
        return _Ending(*failure.args)
    msg = "no check failed"
    raise RuntimeError(msg)


class _InputBackups:
    """The inputs that could be written to unseen, with copies of as many as there is room for.

    Compiled code bypasses every hook, and `np.add.at` even writes to a read-only array.
    """

    def __init__(self, arrays: list[tuple[Hooks, Leaf]], tape: _ReplayTape, room: int) -> None:
        self._tape = tape
        self._kept: list[tuple[Hooks, Leaf, Stats, Any]] = []
        self.uncopied: list[Any] = []
        for hooks, leaf in arrays:
            x, copy = leaf.value, None
            before = values.try_measure(x) if hooks.can_overwrite(x) else None
            if before is not None:
                size = math.prod(x.shape) * x.dtype.itemsize
                if size <= room:
                    room, copy = room - size, hooks.copy(x)
                self._kept.append((hooks, leaf, before, copy))
            if copy is None:
                self.uncopied.append(x)

    def restore(self) -> str | None:
        """Put back those that have changed, and return the name of one."""
        written = None
        while self._kept:
            hooks, leaf, before, copy = self._kept[-1]
            x = leaf.value
            has_changed = values.try_measure(x) != before or (
                copy is not None and hooks.differs(x, copy)
            )
            if has_changed and id(hooks.memory(x)[0]) not in self._tape.undone:
                written = leaf.name
                if copy is not None:
                    hooks.overwrite(x, copy)
            self._kept.pop()  # last, so that `undo` repeats an entry that Ctrl-C interrupted
        return written


def _signature(s: Stats) -> list[tuple[object, ...]]:
    """Return the counts and the first place of the non-finite values in each array."""
    leaves = s.leaves.values() if s._is_tree else [s]
    return [(a.name, a.num_nan, a.num_posinf, a.num_neginf, a.first_bad) for a in leaves]


def _with_caveat(origin: Origin, caveat: str) -> Origin:
    return dataclasses.replace(origin, reason=f"{origin.reason}; {caveat}", exact=False)


def _writes_to(name: str | None) -> CannotReplayError:
    what = f"its input '{name}'" if name else "an array that it did not make"
    return CannotReplayError(f"the function writes to {what}; {_REMEDY}")


def _cannot(cause: str) -> Origin:
    """Return the origin of a call that could not be replayed."""
    return Origin(reason=f"cannot replay: {cause}", exact=False)
