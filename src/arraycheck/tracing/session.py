"""Running a function with every library's hooks in place."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ..reporting import pending
from ..reporting.allow import Allow, parse_allow
from ..reporting.options import Level, resolve
from .hooks import Hooks, Listener, all_hooks, hooks_for
from .reach import Reach, Remade


def require_function(fn: Any, wrapper: str) -> None:
    """Refuse what cannot be called."""
    if not callable(fn):
        msg = (
            f"{wrapper} wraps a function, not a {type(fn).__name__}: "
            f"write {wrapper}(fn)(*args), or check(x) for an array"
        )
        raise TypeError(msg)


def settled(level: Level | None, allow: Allow) -> Allow:
    """Check a wrapper's arguments now, and return `allow` in a form that can be read again."""
    resolve(level)
    return allow if type(allow) is tuple and not allow else parse_allow(allow)


def wraps(fn: Any) -> Callable[[Any], Any]:
    """Give a wrapper the name and signature of `fn`, but not a module's or a jit's attributes."""
    return functools.wraps(fn, updated=())


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Tell `listener` of the operations of the libraries that have a global hook."""
    with contextlib.ExitStack() as stack:
        for hooks in all_hooks():
            stack.enter_context(hooks.listening(listener))
        yield


def run(
    reach: Reach, listener: Listener, on_result: Callable[[Any], None], *, captured: bool
) -> Any:
    """Call the function and tell `listener` of its operations. No stand-in outlives the call.

    `on_result` sees the result while it still has them.
    """
    stand_ins: dict[int, Any] = {}

    def follow(x: Any) -> Any:
        if id(x) not in stand_ins:
            if (hooks := _owner(x)) is None or (new := hooks.follow(x, listener)) is x:
                return x
            stand_ins[id(x)] = new
        return stand_ins[id(x)]

    def release(x: Any) -> Any:
        return x if (hooks := _owner(x)) is None else hooks.release(x, listener)

    result: list[Any] = []
    remade: Remade = {}
    reach.replace(follow, remade, captured=captured)
    try:
        with listening(listener):
            result.append(reach.call())
        on_result(result[0])
    finally:
        if stand_ins:
            around = Reach(reach.fn, (result, reach.args, reach.kwargs), {})
            around.replace(release, remade)
            reach.replace(release, remade, as_now=True)  # what the call has put out of reach
    return result[0]


def _owner(x: Any) -> Hooks | None:
    if isinstance(x, ModuleType):
        return next((hooks for hooks in all_hooks() if hooks.namespace == x.__name__), None)
    return hooks_for(x)


@contextlib.contextmanager
def clean_failures(last: Callable[[], Exception | None] = lambda: None) -> Iterator[None]:
    """Raise a check that failed in compiled code as itself, not as the library's own error.

    `last` gives a failure that was raised from a hook.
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
