"""Checks that finish after their caller has moved on, and their failures, held until raised.

There are two kinds. Compiled code calls back when it finds something, often where no exception can
reach the user. And a check that does not wait for its device joins a queue. The queue is acted on
strictly in order, so the failure that is raised is the earliest, which is the nearest to the cause.

- `enqueue` adds a check, and `process_queue` acts on those whose results have arrived. Acting
  logs, and passes a failure to `hold`; it does not raise it.
- `deliver` waits for both kinds, and raises the first held failure. `check`, `step` and `flush`
  call it. A failure is raised in the thread that took the check, if that is known.
- A failure that is still held at exit is printed, and makes the exit status 1.
"""

import atexit
import collections
import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..core.forks import released_after_fork
from ..logs import finish_writing
from .errors import NonFiniteError
from .steps import Moment

_MAX_HELD = 100
_MAX_QUEUED = 4096  # CUDA itself lets the host get about a quarter as many launches ahead
_OVERDUE_SECONDS = 10

COMPILED_NOTE = "The check failed earlier, in compiled code."  # a note for `hold`


class _Failure(NamedTuple):
    error: NonFiniteError
    note: str
    thread: int | None  # the one that took the check, if that is known


class Queued(NamedTuple):
    """A check whose result may not have arrived."""

    is_ready: Callable[[], bool]
    fetch: Callable[[], Any]  # it waits, and may be called again if it is interrupted
    act: Callable[[Any], None]  # given what was fetched, it logs, and may `hold` failures


is_expecting = False  # while False, nothing is queued or held, so `check` can skip `deliver`
# Functions that wait for compiled code: this thread's, or if given True, every thread's.
_waiters: list[Callable[[bool], None]] = []
_held: list[_Failure] = []
_queue: collections.deque[Queued] = collections.deque()
_queue_lock = released_after_fork(threading.RLock())
_deferred_count = 0  # how many calls of `enqueue` have left something queued or held
_held_since = 0.0


def expect(wait: Callable[[bool], None] | None = None) -> None:
    """Note that checks may now finish late, and arrange for them to be delivered at exit.

    `wait` waits for a library's compiled code.
    """
    global is_expecting
    if is_expecting and (wait is None or wait in _waiters):
        return
    is_expecting = True
    if wait is not None:
        _waiters.append(wait)
    # Registered last, so that it runs before the library that does the work shuts down.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    if _is_forked_worker():
        from multiprocessing.util import Finalize

        Finalize(None, _at_exit, exitpriority=-1000)  # such a worker may skip `atexit`


def enqueue(check: Queued) -> None:
    """Add a check to the queue, and act on those whose results have arrived."""
    global _deferred_count
    _queue.append(check)
    process_queue(block=False)
    if _queue or _held:
        _deferred_count += 1
        expect()


def enqueue_and_raise(check: Queued) -> None:
    """`enqueue` a check, and raise an earlier one's failure if that was already held."""
    failed = _has_failed()
    enqueue(check)
    if failed:
        deliver()


def is_idle() -> bool:
    """Whether every queued check has been acted on."""
    return not _queue


def _has_failed() -> bool:
    """Whether a failure is held that this thread should raise."""
    return bool(_held) and any(failure.thread in (None, threading.get_ident()) for failure in _held)


def is_overdue() -> bool:
    """Whether a failure has been held for so long that no `step` or `flush` seems to be coming."""
    return _has_failed() and time.monotonic() - _held_since > _OVERDUE_SECONDS


@contextlib.contextmanager
def delivered_after(*, always: bool = False) -> Iterator[None]:
    """Call `deliver` at the end of a block, if the block has left any check for later.

    A failure takes the place of the block's own exception, as it would have had it been waited for.
    A compiled check may not have run by the end of the block, and so goes uncounted. To cover
    those, pass `always`.
    """
    before = _deferred_count
    try:
        yield
    except Exception:
        if always or _deferred_count != before:
            with contextlib.suppress(RuntimeError):  # the device itself may be what has failed
                deliver()
        raise
    if always or _deferred_count != before:
        deliver()


def process_queue(*, block: bool) -> None:
    """Act on the queued checks in order: on all, or without `block`, up to the first unready one.

    A queue that is over its limit is waited for in either case, until it is back within it.
    """
    # If another thread is emptying the queue, a caller that does not block can leave it to that.
    if not _queue_lock.acquire(blocking=block or len(_queue) > _MAX_QUEUED):
        return
    try:
        while _queue and (block or len(_queue) > _MAX_QUEUED or _queue[0].is_ready()):
            try:
                # The check stays in the queue until it is fetched, so Ctrl-C does not lose it.
                result = _queue[0].fetch()
            except Exception:  # the device has failed, and every retry would raise again
                _queue.popleft()
                raise
            _queue.popleft().act(result)
    finally:
        _queue_lock.release()


finish_writing.append(lambda: process_queue(block=True))


def hold(error: NonFiniteError, note: str, thread: int | None = None) -> bool:
    """Keep a failure for `deliver`. Return whether no other was held."""
    global _held_since
    expect()
    first = not _held
    if first:
        _held_since = time.monotonic()
    if sum(failure.thread == thread for failure in _held) < _MAX_HELD:
        _held.append(_Failure(error, note, thread))
    return first


def hold_unawaited(error: NonFiniteError | None, moment: Moment) -> None:
    """Keep the failure, if there is one, of a check that did not wait."""
    if error is not None:
        note = f"The check was taken earlier, at step {moment.step}, and not waited for."
        hold(error, note, moment.thread)


def deliver(*, every_thread: bool = False, block: bool = True) -> None:
    """Wait for outstanding checks, and raise the first that failed.

    Without `block`, it waits for queued checks only if there is a failure to raise. Later failures
    probably follow from that one, so they are counted in its note and not raised by a later call.
    """
    for wait in _waiters:
        wait(every_thread)
    process_queue(block=block)
    if not (_held if every_thread else _has_failed()):
        return
    with _queue_lock:
        process_queue(block=True)
        # Another thread's failure is left for it, or it would go on as if nothing had happened.
        failures = [f for f in _held if every_thread or f.thread in (None, threading.get_ident())]
        for failure in failures:
            _held.remove(failure)
    if failures:
        first, note, _ = failures[0]
        later = len(failures) - 1
        if note:
            first.add_note(note)
        if later:
            at_least = "At least " if len(failures) >= _MAX_HELD else ""
            first.add_note(f"{at_least}{later} more failed after it.")
        raise first


def _is_forked_worker() -> bool:
    """Whether `multiprocessing` will end this process with `os._exit`."""
    module = sys.modules.get("multiprocessing")
    return bool(module and module.parent_process() and module.get_start_method() != "spawn")


def _at_exit() -> None:
    try:
        deliver(every_thread=True)
    except NonFiniteError as error:
        print(f"arraycheck: a failed check was never raised:\n{error}", file=sys.stderr, flush=True)
        _exit_with_failure()


def _exit_with_failure() -> None:
    """Make the exit status 1, which an exception in an exit handler would not.

    Python has chosen the status before it runs its exit handlers, and has no way to change it. So
    a handler of the C library exits again, with 1. It runs after Python has shut down, closed its
    files and called the handlers of extensions, such as mpi4py's ``MPI_Finalize``.

    Being the last to be registered, it runs before the other C handlers, which include the static
    destructors of CUDA and NCCL. glibc lets a handler call ``exit``, and then runs the remaining
    ones. POSIX leaves that undefined, so any other C library gets ``_exit``, which skips them.

    With no such C library, as on Windows, the process ends here and skips the remaining handlers of
    Python too. So does a forked worker, which `multiprocessing` was about to end in the same way.
    """
    if not _is_forked_worker():
        with contextlib.suppress(AttributeError, OSError, TypeError):
            libc = ctypes.CDLL(None)
            leave = "exit" if hasattr(libc, "gnu_get_libc_version") else "_exit"
            libc["__cxa_atexit"](libc[leave], ctypes.c_void_p(1), None)
            return
    sys.stdout.flush()
    os._exit(1)


def _reset_in_child() -> None:
    """Start afresh in a child, which has neither its parent's failures nor its devices."""
    global is_expecting
    is_expecting = False
    _waiters.clear()
    _held.clear()
    _queue.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)
