"""Calling a function with every library's hooks installed, and other parts of the three wrappers.

PyTorch and JAX have global hooks, which `listen` installs. NumPy and CuPy have none, so `run` also
replaces the arrays around the call by stand-ins, and takes those out again afterwards. Every such
change is registered with an `Undo` first, so that even Ctrl-C leaves none behind.
"""

import contextlib
import contextvars
import functools
import os
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ..core.undo import Undo, undoing
from ..reporting import pending
from ..reporting.allow import Allow, parse_allow
from ..reporting.check import check_override
from ..reporting.options import Level, resolve
from ..reporting.scoped import Scoped
from .call_state import CallState, Extent, RebuiltTuples
from .hooks import Listener, all_hooks, hooks_for, untraceable

R = TypeVar("R")

# Set while `guard` repeats a call. A monitor must not count that as a step, or tell other ranks.
is_replaying: Scoped[bool] = Scoped("arraycheck.is_replaying")
_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()


def _orphan_listeners() -> None:
    for listener in _listeners:
        listener.is_orphaned = True


if hasattr(os, "register_at_fork"):  # a data loader's workers may outlive the call that forks them
    os.register_at_fork(after_in_child=_orphan_listeners)


def require_function(fn: object, wrapper: str) -> None:
    """Refuse what cannot be called."""
    if not callable(fn):
        msg = (
            f"{wrapper} wraps a function, not a {type(fn).__name__}: "
            f"write {wrapper}(fn)(*args), or check(x) for an array"
        )
        raise TypeError(msg)


def validate_arguments(level: Level | None, allow: Allow) -> Allow:
    """Check a wrapper's `level` and `allow` when it is made, and not at its first call.

    Return `allow` parsed, since it is read at every call and may have been given as an iterator.
    """
    resolve(level)
    return allow if type(allow) is tuple and not allow else parse_allow(allow, tracing=True)


def wraps(fn: Any) -> Callable[[Any], Any]:
    """Give a wrapper the name and signature of `fn`, but not a module's or a jit's attributes."""
    return functools.wraps(fn, updated=())


def listen(listener: Listener, undo: Undo) -> None:
    """Report to `listener` the operations of the libraries that have a global hook."""
    _listeners.add(listener)
    for hooks in all_hooks():
        try:
            hooks.listen(listener, undo)
        except Exception as error:
            listener.failed("any operation of one library", error)


def call_state_of(
    fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], listener: Listener, *, captured: bool
) -> CallState:
    """Collect the objects around a call, with those that `fn` has captured if `captured`.

    If the search fails, that is noted as a fault and the state returned can only make the call.
    """
    try:
        call_state = CallState(fn, args, kwargs, Extent.CAPTURED if captured else Extent.ARGUMENTS)
    except Exception as error:
        listener.failed("the arguments", error)
        return CallState(lambda: fn(*args, **kwargs), (), {}, Extent.ARGUMENTS)
    if not (captured or call_state.is_complete):
        listener.note_fault("every array of the method's object", "it holds too many objects")
    if refusal := untraceable(leaf.value for leaf in call_state.leaves if not leaf.captured):
        raise RuntimeError(refusal)
    return call_state


def run(call_state: CallState, listener: Listener, on_result: Callable[[Any], None]) -> Any:
    """Call the function and report its operations to `listener`.

    Stand-ins are removed afterwards from the result and from the objects around the call.
    `on_result` is called before that, while the result still has its stand-ins.
    """
    stand_ins: dict[int, Any] = {}
    result: list[Any] = []  # a list, so that `unwrap_all` can replace the result itself
    rebuilt: RebuiltTuples = {}

    def wrap(x: Any) -> Any:
        if id(x) not in stand_ins:
            hooks = hooks_for(x)
            new = x if hooks is None else hooks.to_stand_in(x, listener)
            if new is x:
                return x
            stand_ins[id(x)] = new
        return stand_ins[id(x)]

    def unwrap(x: Any) -> Any:
        hooks = hooks_for(x)
        return x if hooks is None else hooks.from_stand_in(x, listener)

    def unwrap_all() -> None:
        if stand_ins or listener.records_program:  # which makes more, from nothing
            # The first pass covers the containers from before the call, even those that it has
            # dropped since. The second searches anew, for where the call has stored stand-ins.
            # Each has its own table, or the second would undo the tuples that the first rebuilt.
            call_state.replace(unwrap, dict(rebuilt))
            roots = (result, call_state.args, call_state.kwargs)
            CallState(call_state.fn, roots, {}, Extent.RECENT).replace(unwrap, dict(rebuilt))

    def catching_faults(what: str, step: Callable[..., None], *args: Any) -> None:
        try:
            step(*args)
        except Exception as error:
            listener.failed(what, error)

    def call(undo: Undo) -> None:
        listen(listener, undo)
        result.append(call_state.call())

    def call_with_stand_ins(undo: Undo) -> None:
        undo.add(catching_faults, "the result", unwrap_all)
        catching_faults("the arguments", call_state.replace, wrap, rebuilt)
        undoing(call)
        catching_faults("the result", on_result, result[0])

    undoing(call_with_stand_ins)
    return result[0]


def with_checks_off(body: Callable[[], R]) -> R:
    """Call `body` with the program's own checks off."""

    def call(undo: Undo) -> R:
        check_override.set(lambda *_: None, undo)
        return body()

    return undoing(call)


def with_settings_restored(body: Callable[[Undo], R]) -> R:
    """Call `body`, and then restore the warning filters, context variables and library modes.

    A diagnosis can be stopped in the middle of the program's code, which may have changed them.
    """

    def call(undo: Undo) -> R:
        undo.add(setattr, warnings, "filters", warnings.filters)
        for hooks in all_hooks():
            hooks.preserve_modes(undo)
        return body(undo)

    return contextvars.copy_context().run(undoing, call)


@contextlib.contextmanager
def unwrapping_failures(last: Callable[[], Exception | None] = lambda: None) -> Iterator[None]:
    """Raise a check that failed in compiled code as itself, not as the library's own error.

    `last` returns the last failure that a listener raised.
    """
    try:
        yield
    except Exception as error:
        for hooks in all_hooks():
            if (failure := hooks.failure(error, last())) is not None:
                with contextlib.suppress(FloatingPointError):
                    pending.deliver()  # or it would be raised a second time
                raise failure from None
        raise
