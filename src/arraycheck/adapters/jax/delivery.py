"""Getting a failure out of a callback and into the user's Python, never missed.

On one device the callback raises, and JAX hands the message on as a `JaxRuntimeError`. On several
it must not: the others would wait at their next collective until the runtime aborts the process.
A failure that is not sure to have reached the user is held for the next check, step or flush.
"""

import logging
import sys
import time
from types import FrameType

import jax

from ...reporting import console, pending
from ...reporting.errors import NonFiniteError

_MARK = "There are NAN or INF"
_raised_and_held = False


def expect() -> None:
    """Note that a check has been compiled."""
    pending.expect(_wait)


def fail(error: NonFiniteError, *, alone: bool) -> None:
    """Deal with a failure in a callback. `alone` says that the program has one device."""
    global _raised_and_held
    if not alone:
        if pending.hold(error):
            when = "raised at the next arraycheck.check, step or flush"
            console.say(logging.ERROR, f"{error}\n  on several devices, this is {when}")
        return
    if not _caller_is_waiting():
        _raised_and_held = True
        pending.hold(error)
    raise error


def _caller_is_waiting() -> bool:
    """Whether the call that launched this program has not returned, and so will raise.

    JAX does not say, so this looks for a thread that stays in its dispatch. Should JAX move that
    code, the answer is no, and a failure is raised twice rather than never.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if _is_dispatch(frame):
            return True
        frame = frame.f_back
    waiting = [frame for frame in sys._current_frames().values() if _is_dispatch(frame)]
    if waiting:
        time.sleep(0.02)  # a call that only queues its program is gone by then
    return any(frame in sys._current_frames().values() for frame in waiting)


def _is_dispatch(frame: FrameType) -> bool:
    return frame.f_code.co_qualname == "ExecuteReplicated.__call__"


def _wait() -> None:
    global _raised_and_held
    try:
        jax.effects_barrier()
    except jax.errors.JaxRuntimeError as error:
        if _MARK not in str(error):
            raise
        # JAX would raise it at every barrier, until another callback has run on that device.
        with jax.ensure_compile_time_eval(), jax.set_mesh(None):
            for device in jax.local_devices():
                _succeed(jax.device_put(0, device))
        if not _raised_and_held:
            raise
    _raised_and_held = False


_succeed = jax.jit(lambda x: jax.debug.callback(lambda _: None, x))
