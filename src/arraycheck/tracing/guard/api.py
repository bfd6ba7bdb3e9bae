"""The public `guard`: what happens at every call, and how a failure is reported.

An error in taking the snapshot or in replaying must not hide the program's result or its NaN. It
becomes an `Origin` that says ``cannot replay``, which is shown only if the call fails. That is why
a snapshot here has the type ``Snapshot | Origin``.
"""

import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

from ...adapters.compilers import refuse_compiling, tracing_caller
from ...core.locations import Site, caller
from ...core.stats import Stats
from ...reporting import console, dumps, pending, steps
from ...reporting.allow import EVERY_KIND, MISSING, Allow, offends
from ...reporting.check import can_be_overridden, check_override, check_traced
from ...reporting.errors import NonFiniteError
from ...reporting.options import Level, Options, is_off, resolve
from ...reporting.report import report
from .. import results, session, values
from ..call_state import CallState, Extent
from ..hooks import all_hooks, describe_fault
from ..origin import Origin
from . import state_dump
from .snapshot import Donations, Snapshot
from .state import StateContents, require_state
from .state_copy import StateCopy

P = ParamSpec("P")
R = TypeVar("R")
MaybeOrigin = TypeVar("MaybeOrigin", Origin, Origin | None)

_MAX_REPLAYS = 10  # below `abort`, a job that has gone bad must not pay for one in every step


class _Guard:
    """The state of one guarded function, which lasts from call to call."""

    def __init__(
        self, fn: Any, level: Level | None, allow: Allow, replay: bool, state: object
    ) -> None:
        self.fn, self.level, self.allow, self.replays = fn, level, allow, replay
        self.name = getattr(fn, "__name__", type(fn).__name__)
        self.donations = Donations()
        self.explained = self.raised = 0  # the replays for results, and for exceptions
        self.state, self.calls = state, itertools.count()
        # The copies of the state that no call is using. Calls may nest, or run in several threads.
        self.buffers: list[list[Any]] = []

    @functools.cached_property
    def _is_pure(self) -> bool:
        return self.state is None and any(x.leaves_inputs_alone(self.fn) for x in all_hooks())

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the function and check its result."""
        number = None if self.state is None else next(self.calls)
        settings = resolve(self.level, self.allow)
        if settings.level == "off" and (self.level is not None or is_off()):
            return self.fn(*args, **kwargs)
        snapshot: Snapshot | Origin | None = None
        covered = settings.covers(steps.current_step()) and check_override.get() is None
        before = StateContents(self.state) if covered and self.state is not None else None
        wanted = covered and (self.replays or settings.dump_dir is not None)
        # Once a pure function has been traced, its start can be recorded after it has failed.
        is_late = wanted and self._is_pure and self.donations.paths is not None
        if wanted and not is_late:
            snapshot = self._snapshot(args, kwargs, before)

        def start() -> Snapshot | Origin | None:
            return self._snapshot(args, kwargs, None) if is_late else snapshot

        try:
            with session.unwrapping_failures():
                result = self._run(args, kwargs, start, settings, number)
                if isinstance(snapshot, Snapshot):
                    snapshot.note_donations()
                checked, after = result, None
                if before is not None:
                    after = StateContents(self.state)
                    after.warn_of_unopened(3)
                    checked = after.with_result(result, before)
                elif self.state is not None:
                    return result
                if (
                    covered
                    and settings.level in ("abort", "report")
                    and (after is None or after.checked)
                    and values.surely_finite(checked)
                ):
                    pending.deliver()
                    return result
                if after is None:
                    opened = results.open_result(result, "guard", 3)
                else:
                    opened = after.open(checked, 3)
                if opened.tracer() is not None:
                    where = caller(self.name)
                    check_traced(opened, checked, where, self.level, self.allow, wait=True)
                    return result
                if not covered:
                    return result
                pending.deliver()
                measured = opened.measure()
        except NonFiniteError as error:
            if error.origin is None and (started := start()) is not None:
                self._explain_inner_failure(error, started, settings, number)
            raise
        else:
            if settings.level in ("overflow", "all") or not measured.ok:
                self._report(checked, measured, start(), settings, number)
            return result
        finally:
            if isinstance(snapshot, Snapshot) and snapshot.state is not None:
                self.buffers.append(snapshot.state.buffers())

    def _run(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        start: Callable[[], Snapshot | Origin | None],
        settings: Options,
        number: int | None,
    ) -> Any:
        """Call the function. If it raises for a NaN or Inf, add the origin to its exception."""
        try:
            with session.unwrapping_failures():
                return self.fn(*args, **kwargs)
        except Exception as error:
            from ..locate import exceptions

            may_replay = self.replays and self.raised < _MAX_REPLAYS
            snapshot = start() if may_replay else None
            if snapshot is not None and exceptions.has_evidence(error):
                self.raised += 1  # a caller may catch it in every step
                if (origin := _in_call(_replay(snapshot, error, settings), number)) is not None:
                    exceptions.attach(error, origin)
                    for note in self._save(snapshot, caller(self.name), settings, number):
                        error.add_note(f"  {note}")
            raise

    def _snapshot(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], state: StateContents | None
    ) -> Snapshot | Origin:
        """Record the start of a call. If that fails, return the origin to report in its place."""
        try:
            copy = None
            if state is not None:
                copy = StateCopy(state, self._take_buffers())
            return Snapshot(CallState(self.fn, args, kwargs, Extent.BRIEF), self.donations, copy)
        except Exception as error:
            return _failed(error)

    def _take_buffers(self) -> list[Any]:
        try:
            return self.buffers.pop()
        except IndexError:
            return []

    def _report(
        self,
        result: Any,
        measured: Stats,
        snapshot: Snapshot | Origin | None,
        settings: Options,
        number: int | None,
    ) -> None:
        """Report a result as the level says. For a failure, first save the arguments and replay.

        `number` is that of the call, if there is a state.
        """
        where, origin, notes = caller(self.name), None, self._call_notes(number)
        is_failure = offends(measured, settings.allow)
        if is_failure and MISSING in settings.allow:
            # Only a replay can tell a new value from a missing one.
            if snapshot is None or not self.replays:
                notes.append("with replay=False, missing input data cannot be told from new values")
            elif (origin := _in_call(_replay(snapshot, measured, settings), number)) is None:
                is_failure, settings = False, settings._replace(allow=EVERY_KIND)
        if snapshot is not None and is_failure:
            notes += self._save(snapshot, where, settings, number)
            is_due = settings.level == "abort" or self.explained < _MAX_REPLAYS
            if self.replays and is_due and origin is None:
                self.explained += 1
                origin = _in_call(_replay(snapshot, measured, settings), number)
        if origin is not None and origin.exact and origin.filename is not None:
            where = Site(origin.op, str(origin.phase), origin.filename, origin.lineno)
        error = report(measured, where, settings, lambda: values.leaves(result))
        if error is not None:
            _attach(error, origin, notes)
            raise error
        if origin is not None:
            if self.explained == _MAX_REPLAYS:
                notes.append(f"later failures of {self.name} are logged without a replay")
            console.say(logging.WARNING, "\n".join([repr(origin), *notes]))

    def _explain_inner_failure(
        self,
        error: NonFiniteError,
        snapshot: Snapshot | Origin,
        settings: Options,
        number: int | None,
    ) -> None:
        """Add an origin to the error of a check that failed inside the function."""
        notes = self._call_notes(number) + self._save(snapshot, caller(self.name), settings, number)
        # A check in compiled code, or a watch, cannot stop the replay; it is off for it.
        to_check = can_be_overridden(error)
        failed = error.stats if to_check else None
        origin = _replay(snapshot, failed, settings, to_check) if self.replays else None
        _attach(error, _in_call(origin, number), notes)

    def _call_notes(self, number: int | None) -> list[str]:
        """Say which call failed, even if there is no origin to say it."""
        return [] if number is None else [f"in call {number} of {self.name}, counted from 0"]

    def _save(
        self, snapshot: Snapshot | Origin, where: Site, settings: Options, number: int | None
    ) -> list[str]:
        """Save the arguments if there is a `dump_dir`, and return notes for the message."""
        if settings.dump_dir is None:
            return []
        if isinstance(snapshot, Origin):
            return ["the arguments are not saved"]
        try:
            return self._save_arguments(snapshot, where, settings, number)
        except Exception as error:
            return [f"the arguments are not saved: {describe_fault(error)}"]

    def _save_arguments(
        self, snapshot: Snapshot, where: Site, settings: Options, number: int | None
    ) -> list[str]:
        arrays, what = snapshot.to_dump(), "the arguments"
        if snapshot.state is not None and number is not None:
            arrays |= state_dump.to_dump(snapshot.state, number, snapshot.earlier_values)
            what += " and the state from before the call"
        saved = dumps.save(
            arrays,
            name=f"{self.name}-arguments",
            is_tree=True,
            site=where,
            step=steps.current_step(),
            rank=steps.rank(),
            options=settings,
        )
        changed = [leaf.name for _, leaf in snapshot.changed() if not leaf.captured]
        late = f", but the call had already changed '{changed[0]}'" if changed else ""
        if not saved.file:
            return saved.problems
        return [f"{what} are saved in {saved.file}{late}", *saved.problems]

    def replay(self, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> Origin:
        """Locate the failure whose arguments a guarded function saved in `dump_dir`.

        If a state was saved with them, the call starts from that. The guarded function's `state`
        is as it was afterwards.

        Parameters
        ----------
        path : str or path
            The file, whose name ends in ``-arguments.safetensors``.
        *args, **kwargs
            Arguments of the same structure as that call's, with any values in their arrays.

        Returns
        -------
        Origin
            Where the NaN or Inf was made. If the result is finite this time, the `Origin` says
            so and is not `exact`.

        Raises
        ------
        ValueError
            If the file does not hold saved arguments, or they do not match those given.

        Examples
        --------
        >>> import glob, arraycheck as ac, numpy as np
        >>> guarded = ac.guard(lambda x: np.sqrt(x), level="report")
        >>> with ac.options(dump_dir="dumps"), np.errstate(all="ignore"):
        ...     y = guarded(np.array([-4.0]))
        >>> [path] = glob.glob("dumps/*-arguments.safetensors")
        >>> guarded.replay(path, np.zeros(1)).reason
        'sqrt of -4'
        """
        from ...files.api import load
        from .replay import replay_saved

        stored = load(path)
        if not isinstance(stored, dict):
            msg = f"{path} holds one array, not the arguments that guard saved"
            raise ValueError(msg)
        state, number = None, None
        if self.state is not None:
            state = StateCopy(StateContents(self.state), [])
        snapshot = Snapshot(CallState(self.fn, args, kwargs), Donations(frozenset()), state)
        if state_dump.OUTLINE in stored:
            if state is None:
                msg = f"{path} holds a state too; replay it with guard(fn, state=...)"
                raise ValueError(msg)
            number = state_dump.load_dump(state, stored, path)
        snapshot.load_dump(stored, path)
        return _in_call(replay_saved(snapshot, resolve(None, self.allow)), number)


def _in_call(origin: MaybeOrigin, number: int | None) -> MaybeOrigin:
    """Put the number of the call, which is a simulation's time step, before its own loops."""
    if origin is None or number is None:
        return origin
    return dataclasses.replace(origin, iteration=(number, *origin.iteration))


def _replay(
    snapshot: Snapshot | Origin,
    failed: Stats | Exception | None,
    settings: Options,
    to_check: bool = False,
) -> Origin | None:
    from .replay import replay  # a healthy program never needs the tape

    if isinstance(snapshot, Origin):
        return snapshot
    try:
        return replay(snapshot, failed, settings, to_check=to_check)
    except Exception as error:  # it must not hide the numerical error
        return _failed(error)


def _failed(error: Exception) -> Origin:
    return Origin(reason=f"cannot replay: {describe_fault(error)}", exact=False)


def _attach(error: NonFiniteError, origin: Origin | None, notes: list[str]) -> None:
    error.origin = origin
    lines = [error.args[0], *(f"  {note}" for note in notes)]
    error.args = ("\n".join(lines if origin is None else [*lines, "", repr(origin)]),)


@overload
def guard(
    fn: Callable[P, R],
    *,
    level: Level | None = None,
    allow: Allow = (),
    replay: bool = True,
    state: object = None,
) -> Callable[P, R]: ...


@overload
def guard(
    *, level: Level | None = None, allow: Allow = (), replay: bool = True, state: object = None
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def guard(
    fn: Callable[..., Any] | None = None,
    *,
    level: Level | None = None,
    allow: Allow = (),
    replay: bool = True,
    state: object = None,
) -> Any:
    """Wrap a function, to check its result and on a failure find the line that caused it.

    A healthy call costs one read of the result. A failed call is repeated under `locate`, from
    the same inputs and random state. With the option `dump_dir`, its arguments are saved too.

    Parameters
    ----------
    fn : callable, optional
        A function that returns arrays, or a tree of them. Leave it out to get a decorator.
    level : str or int, optional
        As for `check`.
    allow : str or iterable of str
        As for `locate`. With ``"input"``, each call whose result has missing data is replayed.
    replay : bool
        Whether `fn` may be called a second time. Turn it off if it prints, logs or writes files,
        and that must not happen twice.
    state : object, optional
        What `fn` updates: an array, a DataFrame, your own object, a model, or a container such as
        ``(model, optimizer)``. Its arrays are copied before each call and checked after it, and a
        replay starts from the copy. `fn` may then return None, and `Origin.iteration` starts with
        the number of the failed call, counted from 0.

    Returns
    -------
    callable
        A wrapper that takes and returns what `fn` does. Its ``replay(path, *args, **kwargs)``
        returns the `Origin` of a failure from the arguments saved in `path`, in any process.

    Raises
    ------
    NonFiniteError
        From the wrapper, at level ``"abort"``, with the `Origin` as its ``origin``.
    Exception
        From the wrapper, whatever `fn` raised. If a NaN or Inf had reached the call that raised it,
        it has the `Origin` as its ``origin``.
    TypeError
        If `fn` is not callable. From the wrapper, if it is called inside `torch.compile`. From
        either, if `state` holds no array.
    ValueError
        From the wrapper, if an array of `state` cannot be read.

    Examples
    --------
    >>> import arraycheck as ac, numpy as np
    >>> try:
    ...     with np.errstate(all="ignore"):
    ...         ac.guard(lambda x: np.log(x - 1).sum())(np.array([2.0, 0.5]))
    ... except ac.NonFiniteError as error:
    ...     print(error.origin.reason)
    log of -0.5
    """
    allow = session.validate_arguments(level, allow)
    if fn is None:
        return lambda fn: guard(fn, level=level, allow=allow, replay=replay, state=state)
    session.require_function(fn, "guard")
    if state is not None:
        require_state(state)
    checker = _Guard(fn, level, allow, replay, state)

    @session.wraps(fn)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if compiler := tracing_caller():
            compiler.outside(refuse_compiling, "guard")
        return checker.call(args, kwargs)

    guarded.replay = checker.replay
    return guarded
