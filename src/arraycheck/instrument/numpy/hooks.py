"""NumPy's part in tracing. `instrument.stand_ins` has the design.

There are two kinds of stand-in:

- `FollowedArray`, a view of an array.
- A subclass of each floating-point scalar type, so that tracing goes on after a reduction. A scalar
  has no memory to identify it by, so its stand-in keeps a 0-d array, which listeners see in its
  place.

Other subclasses of `ndarray` get no stand-in, since a view as ours would lose their behaviour.
Those, and the arrays that the program makes from nothing, are left to `instrument.python`.
"""

import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.blocks import HostArray
from ...core.locations import folder_of
from ...core.undo import Undo
from ...tracing.footprint import Footprint
from ...tracing.hooks import CannotReplayError, Listener, MemoryLayout, RandomSource
from ...tracing.locate.tape import Tape
from ..stand_ins import StandInHooks, add_hooks
from . import shortcuts, untraced

_MAX_HASHED = 1 << 16  # elements; a larger array has no `version`
_OPERATORS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "power",
}


class FollowedArray(np.ndarray[Any, Any]):
    """Stands in for an array while a function is traced."""

    # A masked array copies the `__dict__` of the array that it is made of, and takes that array's
    # class for its own `data` unless it finds `_baseclass`.
    # `_baseclass` is private to NumPy; test_other_subclasses_behave_as_with_a_plain_array pins it.
    __slots__ = ("_listeners", "_original")
    _baseclass = np.ndarray
    _listeners: tuple[Listener, ...]
    _original: HostArray | None

    def __array_finalize__(self, parent: object) -> None:
        object.__setattr__(self, "_listeners", getattr(parent, "_listeners", ()))
        object.__setattr__(self, "_original", None)

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("shape", "dtype", "strides") and self._original is not None:
            setattr(self._original, name, value)  # which the caller holds
        super().__setattr__(name, value)

    def setflags(self, *args: Any, **kwargs: Any) -> None:
        """Set them on the caller's array too. An assignment to `flags` comes here as well."""
        if self._original is not None:
            self._original.setflags(*args, **kwargs)
        super().setflags(*args, **kwargs)


def _operator(name: str) -> Callable[[Any, Any], Any]:
    """Return the binary operator `name` for `FollowedArray`.

    Python tries the right operand's reflected method first if its class derives from the left's.
    `np.matrix` derives from `ndarray` but not from `FollowedArray`, so it would lose that priority.
    With such an operand, the operator is therefore applied to the plain array.
    """
    own, function = getattr(np.ndarray, f"__{name}__"), getattr(operator, f"__{name}__", divmod)

    def hooked(self: Any, other: object) -> Any:
        if not isinstance(other, np.ndarray) or type(other) in (np.ndarray, FollowedArray):
            return own(self, other)
        return HOOKS.run(_OPERATORS.get(name, name), function, (self, other), {})

    return hooked


for _name in (*_OPERATORS, *"matmul divmod and or xor lshift rshift eq ne lt le gt ge".split()):
    setattr(FollowedArray, f"__{_name}__", _operator(_name))


class NumPyHooks(StandInHooks):
    """NumPy's hooks, for arrays and scalars."""

    array_type = np.ndarray
    folder = folder_of(np.__file__)

    def listen(self, listener: Listener, undo: Undo) -> None:
        super().listen(listener, undo)
        if listener.wants_untraced_events:
            untraced.listen_to_flags(listener, self.where, undo)
        if isinstance(listener, Tape):
            from ..python.follower import Follower  # it builds on these hooks

            Follower(listener).start(undo)

    def wrap(self, x: Any, listeners: tuple[Listener, ...]) -> Any:
        stand_in: Any
        if type(x) is np.ndarray:
            stand_in = x.view(FollowedArray)
            stand_in._original = x
        elif type(x) in _SCALARS:
            stand_in = _SCALARS[type(x)](x)
            stand_in._original = np.asarray(x)
        else:
            return x
        stand_in._listeners = listeners
        return stand_in

    def to_stand_in(self, x: Any, listener: Listener) -> Any:
        stand_in = super().to_stand_in(x, listener)
        # A scalar that was a stand-in already has been wrapped as a 0-d array, and must stay a
        # scalar.
        if isinstance(x, np.generic) and stand_in is not x and type(x) not in _SCALARS:
            return _scalar_with_listeners(x, stand_in._listeners)
        return stand_in

    def from_stand_in(self, x: Any, listener: Listener) -> Any:
        released = super().from_stand_in(x, listener)
        if isinstance(x, np.generic) and isinstance(released, FollowedArray):
            return _scalar_with_listeners(x, released._listeners)
        return released

    def strip(self, x: Any) -> Any:
        original = x._original
        if original is None or (original.shape, original.dtype) != (x.shape, x.dtype):
            return np.ndarray.view(x, np.ndarray)
        return original

    def plain(self, x: Any) -> Any:
        return self.strip(x)[()] if isinstance(x, np.generic) else self.strip(x)

    def memory(self, x: Any) -> tuple[Any, MemoryLayout | None]:
        if not isinstance(x, np.ndarray):
            if not isinstance(x, self.stand_in_types):
                return x, None
            x = self.strip(x)
        # The owner is the last array in the chain of bases, which may have other objects in it.
        owner = link = x
        while (link := getattr(link, "base", None)) is not None:
            if isinstance(link, np.ndarray):
                owner = link
        return owner, MemoryLayout(x.__array_interface__["data"][0], x.shape, x.strides, x.itemsize)

    def to_host(self, x: Any) -> HostArray:
        return np.asarray(x)

    def from_host(self, values: HostArray, like: object) -> Any:
        return values[()] if isinstance(like, np.generic) else values

    def can_overwrite(self, x: object) -> bool:
        return type(x) is np.ndarray and x.flags.writeable and not x.dtype.hasobject

    def differs(self, x: HostArray, earlier: HostArray) -> bool:
        return bool(x.tobytes() != earlier.tobytes())

    def version(self, x: object) -> object:
        if not isinstance(x, np.ndarray) or x.size > _MAX_HASHED or x.dtype.kind == "O":
            return None
        return hash(np.asarray(x).tobytes())

    def isolate(self, call: Footprint, arrays: list[Any], undo: Undo) -> None:
        if "spawn" in call.names and any(_can_spawn(found.value) for found in call.found.values()):
            msg = "the function spawns random generators, whose count cannot be put back"
            raise CannotReplayError(msg)
        writable = [x for x in arrays if isinstance(x, np.ndarray) and x.flags.writeable]
        # Writes to plain arrays are not seen, so the arrays are made read-only instead. Views go
        # first: `undo` runs in reverse, and a view can be made writable only after its base.
        for x in sorted(writable, key=lambda x: x.base is None):
            if _can_be_made_writable(x):
                undo.add(x.setflags, True)
                x.setflags(write=False)

    def generators(self) -> dict[str, RandomSource]:
        state = np.random.set_state.__self__  # type: ignore[attr-defined]
        drawn_by = ("numpy", re.compile("rvs"))  # SciPy's distributions
        return {"numpy": _random_state_source(state)._replace(is_global=True, drawn_by=drawn_by)}

    def generator(self, x: object) -> RandomSource | None:
        if not str(type(x).__module__).startswith("numpy.random"):
            return None
        if isinstance(x, np.random.RandomState):
            return _random_state_source(x)
        bits = getattr(x, "bit_generator", x)
        if not isinstance(bits, np.random.BitGenerator):
            return None
        return RandomSource(lambda: bits.state, lambda state: setattr(bits, "state", state), x)


def _can_spawn(x: object) -> bool:
    return isinstance(x, (np.random.Generator, np.random.BitGenerator, np.random.SeedSequence))


def _random_state_source(x: "np.random.RandomState") -> RandomSource:
    return RandomSource(lambda: x.get_state(legacy=False), x.set_state, x)


def _can_be_made_writable(x: HostArray) -> bool:
    """Whether NumPy would make `x` writable again. It refuses for memory that it does not know."""
    try:
        x.setflags(write=True)
    except ValueError:
        return False
    return True


def _scalar_with_listeners(x: Any, listeners: tuple[Listener, ...]) -> Any:
    """Return a copy of a scalar's stand-in with other listeners, and the same 0-d array."""
    twin = type(x)(x._original[()])
    twin._original, twin._listeners = x._original, listeners
    return twin


def _to_python(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a scalar's conversion to a Python number, for a listener that records the program."""

    def hooked(self: Any, *args: Any) -> Any:
        if any(listener.records_program for listener in self._listeners):
            HOOKS.run("item", lambda x: None, (self,), {}, elementwise=True)
        return method(self, *args)

    return hooked


def _scalar_type(base: type[np.generic]) -> Any:
    """Make the class that stands in for the scalars of type `base`."""

    def arithmetic(name: str, op: str, *, swapped: bool = False) -> Callable[..., Any]:
        plainly = getattr(operator, name)

        def function(*args: Any) -> Any:
            # The stand-in comes as a 0-d array, which the other operand may treat as no scalar.
            if swapped:
                own, *others = reversed(args)
                return plainly(*others, own[()])
            own, *others = args
            return plainly(own[()], *others)

        def hooked(self: Any, *others: object) -> Any:
            args = (*others, self) if swapped else (self, *others)
            if (result := shortcuts.finite_result(HOOKS, plainly, args)) is not None:
                return result
            return HOOKS.run(op, function, args, {}, elementwise=True)

        return hooked

    methods = {f"__{name}__": arithmetic(name, op) for name, op in _OPERATORS.items()}
    methods |= {f"__r{n}__": arithmetic(n, op, swapped=True) for n, op in _OPERATORS.items()}
    methods |= {"__neg__": arithmetic("neg", "negative"), "__abs__": arithmetic("abs", "absolute")}
    methods |= {name: _to_python(getattr(base, name)) for name in ("__float__", "item")}
    cls = type(base.__name__, (base,), {**methods, "_listeners": (), "__module__": __name__})
    add_hooks(cls, HOOKS)
    shortcuts.add_to(cls, HOOKS)
    return cls


HOOKS = NumPyHooks()
add_hooks(FollowedArray, HOOKS)
shortcuts.add_to(FollowedArray, HOOKS)
_SCALARS = {
    base: _scalar_type(base)
    for base in (np.float16, np.float32, np.float64, np.longdouble, np.complex64, np.complex128)
}
HOOKS.stand_in_types = (FollowedArray, *_SCALARS.values())
