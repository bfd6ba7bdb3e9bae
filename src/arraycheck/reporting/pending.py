"""Failures from compiled code, held until Python can raise them."""

import atexit
import collections
import contextlib
import ctypes
import os
import sys
from collections.abc import Callable

from .errors import NonFiniteError

_MAX_HELD = 100

# Functions that wait for outstanding checks: this thread's, or if given True, every thread's.
# While there are none, no failure can be held.
waiters: list[Callable[[bool], None]] = []
_held: collections.deque[NonFiniteError] = collections.deque()


def expect(wait: Callable[[bool], None]) -> None:
    """Announce that checks will run apart from the caller, and how to wait for them."""
    if wait not in waiters:
        waiters.append(wait)
        # Registered last, so that it runs before the library that does the work shuts down.
        atexit.unregister(_at_exit)
        atexit.register(_at_exit)
        if _is_forked_worker():
            from multiprocessing.util import Finalize

            Finalize(None, _at_exit, exitpriority=-1000)  # it may skip `atexit`


def hold(error: NonFiniteError) -> bool:
    """Keep a failure for `deliver`. Return whether it is the first that waits."""
    first = not _held
    if len(_held) < _MAX_HELD:
        _held.append(error)
    return first


def deliver(*, every_thread: bool = False) -> None:
    """Wait for outstanding checks, and raise the first that failed."""
    for wait in waiters:
        wait(every_thread)
    failures = []
    with contextlib.suppress(IndexError):
        while True:
            failures.append(_held.popleft())
    if failures:
        first, later = failures[0], len(failures) - 1
        first.add_note("The check failed earlier, in compiled code.")
        if later:
            first.add_note(f"{'At least ' * (later + 1 >= _MAX_HELD)}{later} more failed after it.")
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
    """Make the exit status 1, which an exception in an exit handler would not."""
    if not _is_forked_worker():
        with contextlib.suppress(AttributeError, OSError, TypeError):
            # Have the C library call _exit(1) once Python has shut down and closed its files.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
            return
    sys.stdout.flush()
    os._exit(1)


if hasattr(os, "register_at_fork"):
    # A child has neither its parent's failures nor the threads to wait for.
    os.register_at_fork(after_in_child=waiters.clear)
    os.register_at_fork(after_in_child=_held.clear)
