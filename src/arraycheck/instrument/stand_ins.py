"""Tracing for libraries with no global hook: a subclass stands in for each array.

NumPy and CuPy cannot be asked to report every operation, but they do hand one to an operand's
class, through ``__array_ufunc__``, ``__array_function__`` and ordinary methods. So a traced
function is given stand-ins: views of its arrays, of a subclass that routes all of these to
`StandInHooks.run`. That runs the operation on the plain arrays, tells the listeners, and wraps the
results, so that whatever is computed from a stand-in is one too.

Each stand-in carries its own listeners, and a result gets those of all its operands. An operation
with no stand-in among its operands is not seen. It may even write to a stand-in's memory, which is
why `sees_every_write` is False.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ..adapters.numpy import dtype_of
from ..core.locations import is_users
from ..core.undo import Undo
from ..tracing import frames
from ..tracing.frames import OpContext
from ..tracing.hooks import Hooks, Invocation, Listener, OpCall, OpKind
from .numpy import untraced
from .operands import extract_operands, flatten, insert_operands, map_leaves

_KINDS = {
    **dict.fromkeys(
        """append array array_split asanyarray asarray ascontiguousarray asfortranarray astype
        block choose column_stack compress concatenate copy
        copyto delete diag diagflat diagonal dstack extract fill_diagonal flatten hstack insert
        meshgrid pad partition place put put_along_axis putmask ravel repeat reshape resize roll
        select setitem sort stack take take_along_axis tile tril triu vstack where""".split(),
        OpKind.MOVES,
    ),
    "getitem": OpKind.EXTRACTS,
    "item": OpKind.EXPORTS,
    "empty": OpKind.RESERVES,
    "empty_like": OpKind.RESERVES,
    "full": OpKind.FILLS,
    "fill": OpKind.FILLS,
    "full_like": OpKind.FILLS,
}
_WRITE_THEIR_FIRST = frozenset("copyto fill_diagonal place put put_along_axis putmask".split())
_WRITING_METHODS = ("fill", "partition", "put", "sort")
_METHODS = """argmax argmin argsort astype choose clip compress conj conjugate copy cumprod cumsum
    dot flatten max mean min prod ravel repeat reshape round std sum take trace var""".split()


class StandInHooks(Hooks):
    """Hooks that learn of an operation from a stand-in among its operands."""

    sees_every_write = False
    array_type: Any
    stand_in_types: Any
    folder: str  # of the library's own files

    def __init__(self) -> None:
        # For each listener, the threads that were running before it. They may come across one of
        # its stand-ins, but what they do is not part of the call.
        self._active: dict[Listener, set[threading.Thread]] = {}

    def wrap(self, x: Any, listeners: tuple[Listener, ...]) -> Any:
        """Return a stand-in for `x`, or `x` if it is not of a type that can have one."""
        raise NotImplementedError

    def strip(self, x: Any) -> Any:
        """Return the plain array behind a stand-in."""
        raise NotImplementedError

    def listen(self, listener: Listener, undo: Undo) -> None:
        undo.add(self._active.pop, listener, None)
        self._active[listener] = {*threading.enumerate()} - {threading.current_thread()}

    def ignore_finite(self, listeners: tuple[Listener, ...]) -> bool:
        """Whether `listeners` are one that hears this thread, and only wants NaN and Inf."""
        if len(listeners) != 1 or not listeners[0].ignores_finite:
            return False
        others = self._active.get(listeners[0])
        return others is not None and not (others and threading.current_thread() in others)

    def to_stand_in(self, x: Any, listener: Listener) -> Any:
        if isinstance(x, self.stand_in_types):
            return self.wrap(self.strip(x), (*x._listeners, listener))
        return self.wrap(x, (listener,))

    def from_stand_in(self, x: Any, listener: Listener) -> Any:
        if not isinstance(x, self.stand_in_types):
            return x
        others = tuple(one for one in x._listeners if one in self._active)
        return self.wrap(self.strip(x), others) if others else self.plain(x)

    def plain(self, x: Any) -> Any:
        """Return what the program would have had in place of a stand-in."""
        return self.strip(x)

    def is_inexact(self, x: object) -> bool:
        try:
            return isinstance(x, (self.array_type, np.generic)) and dtype_of(x.dtype).is_float
        except TypeError:
            return False

    def copy(self, x: Any) -> Any:
        return x.copy(order="K") if isinstance(x, (self.array_type, np.generic)) else np.array(x)

    def where(self) -> OpContext:
        """Return the circumstances of the operation that is running."""
        return OpContext(frames.outside(frames.current(), self.folder))

    def run(
        self,
        op: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        *,
        written: object = (),
        elementwise: bool = False,
        calls_back: bool = False,
    ) -> Any:
        """Run an operation on plain arrays, tell the listeners, and return stand-ins.

        The operation overwrites `written` and its ``out`` argument. The listeners are those of its
        operands. `calls_back` says that it is given a function of the user's, as `piecewise` is.
        """
        found: dict[Listener, None] = {}  # an ordered set
        # Both go by `id`. A stand-in that is given twice must become the same plain array, since
        # operands and writes are matched by identity.
        stripped: dict[int, Any] = {}
        stand_in_of: dict[int, Any] = {}

        def strip(x: Any) -> Any:
            if not isinstance(x, self.stand_in_types):
                return x
            found.update(dict.fromkeys(x._listeners))
            plain = stripped.setdefault(id(x), self.strip(x))
            stand_in_of[id(plain)] = x
            return plain

        args, kwargs, written = map_leaves((tuple(args), kwargs, written), strip)
        thread = threading.current_thread()
        # One that has stopped is not in `_active`, and the default leaves it out too.
        listeners = tuple(one for one in found if thread not in self._active.get(one, [thread]))
        if calls_back:  # the user's function is better followed than repeated
            listeners = tuple(one for one in listeners if not one.follows_statements())
        writes = [x for x in flatten([written, kwargs.get("out")]) if self._is_array(x)]
        calls: dict[Listener, OpCall] = {}
        for listener in listeners:
            try:
                if listener.wants():
                    calls[listener] = self._describe_call(
                        op, function, args, kwargs, writes, elementwise
                    )
                    if writes:
                        listener.before(calls[listener])
            except Exception as error:
                listener.failed(op, error)
        with _silence_warnings() if calls else contextlib.nullcontext():
            result = function(*args, **kwargs)

        def stand_in(x: Any) -> Any:
            # An operand that is returned, as by ``x += 1``, must keep its identity.
            if id(x) in stand_in_of and x.ndim:
                return stand_in_of[id(x)]
            return self.wrap(x, listeners) if listeners else x

        result = map_leaves(result, stand_in)
        outputs = self._outputs(map_leaves(result, self._stripped), writes)
        for listener, call in calls.items():
            try:
                self._notify(listener, call, outputs)
            except Exception as error:
                listener.failed(op, error)
        return result

    def _notify(self, listener: Listener, call: OpCall, outputs: list[Any]) -> None:
        """Tell a listener of the outputs. Those that only view an operand hold no new values."""
        owners = {id(self.memory(x)[0]) for x in call.operands if self._is_array(x)}
        is_new = [
            any(x is w for w in call.writes) or id(self.memory(x)[0]) not in owners for x in outputs
        ]
        if any(is_new):
            listener.after(call, [x if n else None for x, n in zip(outputs, is_new, strict=True)])
        elif outputs:
            listener.note_view(self, call.op, outputs[0])
        else:
            listener.note_no_array(call)

    def _is_array(self, x: object) -> bool:
        return isinstance(x, (self.array_type, np.generic)) and x.dtype.kind not in "OSUT"

    def _stripped(self, x: object) -> Any:
        return self.strip(x) if isinstance(x, self.stand_in_types) else x

    def _outputs(self, result: object, writes: Sequence[Any]) -> list[Any]:
        """Return the arrays that an operation wrote to, or if there are none, those it returned."""
        return list(writes) or [x for x in flatten(result) if self._is_array(x)]

    def _describe_call(
        self,
        op: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        writes: list[Any],
        elementwise: bool,
    ) -> OpCall:
        operands: list[Any] = []
        numbers = (int, float, complex) if elementwise else (float, complex)

        def is_operand(x: object) -> bool:
            return self._is_array(x) or type(x) in numbers or _is_foreign(x)

        positional = extract_operands(args, is_operand, operands)
        inputs = len(operands)
        template = positional, extract_operands(kwargs, is_operand, operands)
        updates = [i for i, x in enumerate(operands) if any(x is w for w in writes)]
        # An array may be among the operands twice, as in `np.add(x, 1, out=x)`. The one that is
        # written to is the last if it is an `out`, and otherwise the first.
        pick = max if "out" in kwargs else min
        output_positions = [pick(i for i in updates if operands[i] is w) for w in writes]

        def rerun(others: Sequence[Any]) -> list[Any]:
            args, kwargs = insert_operands(template, others)
            return self._outputs(function(*args, **kwargs), [others[i] for i in output_positions])

        kind = _KINDS.get(op, OpKind.COMPUTES)
        call = OpCall(self, op, kind, operands, rerun, self.where, updates, writes)
        call.invocation = lambda others: Invocation(function, *insert_operands(template, others))
        if elementwise and inputs <= len(args):  # a list gives an operand for each element
            call.elementwise, call.unread = True, len(operands) - inputs
        return call


def _is_users_function(x: object) -> bool:
    x = x.func if isinstance(x, functools.partial) else x
    x = x.__func__ if inspect.ismethod(x) else x
    return inspect.isfunction(x) and is_users(x.__code__.co_filename)


def _is_foreign(x: object) -> bool:
    """Whether `x` is an array of another library, such as a pandas Series."""
    return hasattr(type(x), "__array__") and not isinstance(x, (np.ndarray, np.generic))


def _silence_warnings() -> np.errstate:
    """Silence NumPy's own warnings, which would name this file and say less than a check does."""
    silenced = ("warn", "call") if untraced.is_listening_to_flags() else ("warn",)
    return np.errstate(**{kind: "ignore" for kind, mode in np.geterr().items() if mode in silenced})  # type: ignore[arg-type]


def _argument(function: object, name: str, args: Sequence[Any]) -> Any:
    """Return the argument `name` of a call if it was given by position, or else None."""
    parameters = _positional_parameters(function)[: len(args)]
    return args[parameters.index(name)] if name in parameters else None


@functools.cache
def _positional_parameters(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # there is none, or it is compiled and has no signature
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _assign(target: Any, value: object) -> None:
    target[...] = value


def is_basic_index(key: object) -> bool:
    """Whether `key` is what NumPy calls a basic index, which selects without copying."""
    return all(
        part is None or part is ... or type(part) in (int, slice) or isinstance(part, np.integer)
        for part in (key if type(key) is tuple else (key,))
    )


def _view_index(key: object) -> tuple[Any, ...]:
    """Make a basic index give a view even if it picks one element."""
    parts = key if type(key) is tuple else (key,)
    return parts if any(part is ... for part in parts) else (*parts, ...)


def add_hooks(cls: Any, hooks: StandInHooks) -> None:
    """Give a stand-in class the methods and protocols that NumPy and CuPy have in common."""

    def method(name: str) -> Callable[..., Any]:
        twin = getattr(np, name, None)

        def call(x: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(x, name)(*args, **kwargs)

        def hooked(self: Any, *args: Any, **kwargs: Any) -> Any:
            # A method has `out` where the function of its name does, counting `self`.
            written = self if name in _WRITING_METHODS else _argument(twin, "out", (self, *args))
            return hooks.run(
                name, call, (self, *args), kwargs, written=written, elementwise=name == "astype"
            )

        return hooked

    def array_ufunc(
        self: Any, ufunc: np.ufunc, ufunc_method: str, *inputs: Any, **kwargs: Any
    ) -> Any:
        return hooks.run(
            ufunc.__name__ if ufunc_method == "__call__" else f"{ufunc.__name__}.{ufunc_method}",
            getattr(ufunc, ufunc_method),
            inputs,
            kwargs,
            written=inputs[0] if ufunc_method == "at" else (),
            elementwise=ufunc_method == "__call__" and ufunc.signature is None,
        )

    def array_function(
        self: Any,
        function: Callable[..., Any],
        types: Collection[type],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        leaves = _leaves(args, kwargs)
        if not any(isinstance(x, hooks.stand_in_types) for x in leaves):
            # It is in a container that was not looked into, or is the `like` of a creation, which
            # NumPy 2.1 fails to hand to the method of its own class.
            if hooks.array_type is np.ndarray and not isinstance(function, type(np.concatenate)):
                return function(*args, **kwargs)
            return hooks.array_type.__array_function__(
                hooks.strip(self), function, types, args, kwargs
            )
        name = function.__name__
        in_place = name in _WRITE_THEIR_FIRST or (
            name == "nan_to_num" and kwargs.get("copy", _argument(function, "copy", args)) is False
        )
        written = (*args, *kwargs.values())[0] if in_place else _argument(function, "out", args)
        calls_back = any(map(_is_users_function, filter(callable, leaves)))
        return hooks.run(name, function, args, kwargs, written=written, calls_back=calls_back)

    def getitem(self: Any, key: object) -> Any:
        # A scalar is a copy. Reading it from a 0-d view shows listeners which element it was.
        if is_basic_index(key) and isinstance(hooks.strip(self)[key], np.generic):
            element = hooks.wrap(hooks.strip(self)[_view_index(key)], self._listeners)
            return hooks.run("getitem", lambda x: x[()], (element,), {})
        return hooks.run("getitem", lambda x, key: x[key], (self, key), {})

    def setitem(self: Any, key: object, value: object) -> None:
        # Writing through a view shows listeners which part of the array is overwritten.
        if is_basic_index(key) and self.dtype.kind != "O":
            part = hooks.wrap(hooks.strip(self)[_view_index(key)], self._listeners)
            hooks.run("setitem", _assign, (part, value), {}, written=part)
        else:
            hooks.run(
                "setitem",
                lambda x, *rest: x.__setitem__(*rest),
                (self, key, value),
                {},
                written=self,
            )

    for name in (*_METHODS, *_WRITING_METHODS):
        if hasattr(hooks.array_type, name):
            setattr(cls, name, method(name))
    cls.__array_ufunc__, cls.__array_function__ = array_ufunc, array_function
    if issubclass(cls, hooks.array_type):
        cls.__getitem__, cls.__setitem__ = getitem, setitem
    # Printing, pickling and deep copies must give what they would for the plain array.
    for name in ("__repr__", "__str__", "__format__", "__reduce_ex__", "__deepcopy__"):
        setattr(cls, name, functools.partialmethod(_as_plain, hooks, name))


def _as_plain(self: Any, hooks: StandInHooks, name: str, *args: Any) -> Any:
    return getattr(hooks.plain(self), name)(*args)


def _leaves(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    leaves: list[Any] = []
    map_leaves((tuple(args), kwargs), leaves.append)
    return leaves
