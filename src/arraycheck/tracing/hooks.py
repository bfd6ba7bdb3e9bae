"""The interface between a library's instrumentation and the tools that trace it.

Each library has a `Hooks` subclass in `instrument`. It describes every operation as an `OpCall` and
passes that to a `Listener`, which belongs to `watch`, `locate` or `guard`. A listener handles
arrays through the hooks, so it works with any library. For one operation the hooks call:

- `wants`, and nothing more if that is false;
- `before`, if the operation will overwrite an array, so that the old values can be copied;
- once it has run, `note_view` if it only made a view, and otherwise `after`.

`needs_before` and `accepts_if_finite` are shortcuts: they let the hooks avoid building an `OpCall`
that the listener would not use.

A *stand-in* is an instance of an array subclass that intercepts operations. It replaces the
program's array in libraries that have no global hook, such as NumPy and CuPy.
"""

import abc
import contextlib
import dataclasses
import enum
import functools
import re
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from ..adapters import libraries, registry
from ..adapters.base import Adapter
from ..adapters.host_blocks import typed
from ..adapters.numpy import NUMPY
from ..adapters.registry import host_blocks_of
from ..adapters.unusable import Unusable
from ..core.blocks import HostArray
from ..core.locations import PACKAGE, is_ours
from ..core.undo import Undo
from ..reporting.errors import NonFiniteError
from .frames import OpContext

if TYPE_CHECKING:
    from .footprint import Footprint


class OpKind(enum.Enum):
    """What an operation does with values."""

    COMPUTES = enum.auto()
    MOVES = enum.auto()  # copies, selects, rearranges or casts
    EXTRACTS = enum.auto()  # takes elements out of an array that was checked as a whole
    FILLS = enum.auto()  # fills an array with numbers that the program gave
    RESERVES = enum.auto()  # allocates memory without initialising it
    IMPORTS = enum.auto()  # makes an array of data from outside the library
    EXPORTS = enum.auto()  # makes a Python number of a scalar


class Invocation(NamedTuple):
    """The library's own function for an operation, with all of its arguments."""

    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]


@dataclasses.dataclass(slots=True)
class OpCall:
    """One call of an operation, described in the same way for every library."""

    hooks: "Hooks"
    op: str
    kind: OpKind
    operands: Sequence[Any]  # the arrays and Python floats that it reads
    rerun: Callable[[Sequence[Any]], Sequence[Any]]  # it must not keep `operands` alive
    where: Callable[[], OpContext]  # valid only during the listener's method
    updates: Sequence[int] = ()  # the positions of the operands that it overwrites
    writes: Sequence[Any] = ()  # every array that it overwrites, whether it reads it or not
    elementwise: bool = False
    unread: int = 0  # how many of the last operands only say where the outputs go
    lanes: Sequence[Sequence[int]] = ()  # for a batched operation, each output's operand positions
    random: bool = False
    bookkeeping: bool = False  # it overwrites only running statistics, as batch norm does
    opaque: str | None = None  # if the origin may be hidden inside it, the caveat to show
    state: Any = None  # whatever the listener wants to carry from `before` to `after`
    # The call that `rerun` would make for some operands, to read its options or to write it out.
    invocation: Callable[[Sequence[Any]], Invocation] | None = None


class CannotReplayError(BaseException):
    """Abandons a replay, with the reason.

    It is a `BaseException`, so that an ``except Exception`` in the program does not swallow it.
    """


class Listener(abc.ABC):
    """Receives the operations that the hooks intercept."""

    wants_untraced_events = False
    # If True, it need not be told of an operation on NumPy arrays whose floats come out finite.
    ignores_finite = False
    # If True, it will run the operations again itself. A compiled program is then reported as one
    # operation, and what an operation saves for its derivative is among the outputs.
    records_program = False
    # Set in a forked child, which keeps the hooks but never gets to the end of the call.
    is_orphaned = False
    # The models that modules are named by, if there is no traced function to find them from.
    models: Sequence[Any] = ()

    def failed(self, op: str, error: Exception) -> None:
        """Handle an exception that was raised while an operation was being reported.

        A failed check is raised to the program. Anything else is a *fault*: an error in arraycheck
        itself, which is only noted, since it must not replace the program's result.
        """
        if isinstance(error, NonFiniteError):
            raise error
        self.note_fault(op, describe_fault(error))

    @abc.abstractmethod
    def note_fault(self, op: str, fault: str) -> None:
        """Record that an operation was missed, and why."""

    def before_effect(self, what: str, summed: Sequence[Any] = ()) -> None:  # noqa: B027
        """Handle a side effect that is about to happen and cannot be undone, such as a collective.

        `summed` holds this process's contribution, if the effect is an all-reduce.
        """

    def wants(self) -> bool:
        """Whether the next operation is to be reported."""
        return not self.is_orphaned

    def follows_statements(self) -> bool:
        """Whether it sees what the user's functions do with plain arrays."""
        return False

    @abc.abstractmethod
    def before(self, call: OpCall) -> None:
        """Handle an operation before it runs. The hooks may skip this if it overwrites nothing."""

    @abc.abstractmethod
    def after(self, call: OpCall, outputs: Sequence[Any]) -> None:
        """Handle an operation that has run. Views are left out, or None among `outputs`."""

    def needs_before(self, hooks: "Hooks", writes: Sequence[Any]) -> bool:
        """Whether it needs `before` for the next operation, which overwrites these arrays."""
        return True

    def waits(self) -> bool:
        """Whether it reads the outputs of the next operation before the program goes on."""
        return True

    def accepts_if_finite(self, hooks: "Hooks", op: str, outputs: Sequence[Any]) -> bool:
        """Try to handle a computation from its outputs alone. If True, `after` is not needed."""
        return False

    def note_view(self, hooks: "Hooks", op: str, output: Any) -> None:  # noqa: B027
        """Handle an operation that made no new values, such as a view."""

    def note_no_array(self, call: OpCall) -> None:  # noqa: B027
        """Handle a function of stand-ins that gave no array, as `np.allclose` does."""

    def note_derivative_end(self, gradients: object) -> None:  # noqa: B027
        """Handle the end of one operation's derivative, in a backward pass."""

    def note_untraced(self, kind: str, what: str, where: OpContext) -> None:  # noqa: B027
        """Record that untraced code made a ``"nan"`` or an ``"inf"``. `what` says how."""


class MemoryLayout(NamedTuple):
    """The layout of an array in its owner's memory, in bytes."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


class RandomSource(NamedTuple):
    """A source of random numbers. `restore` also takes a state that has been through JSON."""

    save: Callable[[], Any]
    restore: Callable[[Any], object]
    source: object = None  # the object that has the state
    is_global: bool = False  # any library may draw from it
    # Code that uses this package and names such a function draws from it without holding it.
    drawn_by: tuple[str, re.Pattern[str]] | None = None


class Hooks:
    """What tracing needs from one library: intercepting its operations, and handling its arrays."""

    sees_every_write = True  # False if an array can be made or changed with no `OpCall`
    precomputes_derivatives = False  # it computes parts of derivatives during the forward pass

    def listen(self, listener: Listener, undo: Undo) -> None:
        """Report the library's operations on this thread to `listener`, until `undo` is run.

        Listeners may be stopped in any order.
        """

    def to_stand_in(self, x: Any, listener: Listener) -> Any:
        """Return a stand-in for `x` that reports its operations to `listener`, or `x` itself."""
        return x

    def from_stand_in(self, x: Any, listener: Listener) -> Any:
        """Return the array that `x` stands in for."""
        return x

    def is_array(self, x: Any) -> bool:
        """Whether `x`, which the adapter handles, is an array and not a function or a module."""
        return hasattr(x, "dtype") and hasattr(x, "shape")

    def is_inexact(self, x: Any) -> bool:
        """Whether `x` is an array of a dtype that may hold NaN."""
        raise NotImplementedError

    def dtype(self, x: Any) -> Any:
        """Return the element type of an array, as the library has it or by name."""
        return x.dtype

    def is_placeholder(self, x: Any) -> bool:
        """Whether `x` has a shape and, on purpose, no values."""
        return False

    def is_on_device(self, x: Any) -> bool:
        """Whether `x` is a device array, whose statistics can be computed asynchronously."""
        return False

    def memory(self, x: Any) -> tuple[Any, MemoryLayout | None]:
        """Return the object that owns the memory of `x`, and the layout of `x` in that memory.

        Views of one array have the same owner. An immutable array is its own owner and has no
        layout.
        """
        return x, None

    def view_of(self, owner: Any, place: MemoryLayout | None, dtype: Any) -> Any:
        """Undo `memory`: return an array with the elements at `place`, and perhaps with more."""
        return owner

    def alias(self, x: Any) -> Any:
        """Return a view of `x` that keeps its shape, and nothing alive but its memory."""
        return x

    def copy(self, x: Any) -> Any:
        """Return an array with the values of `x` that no later write will reach."""
        return x

    def harmless(self, x: Any, *, keep_infinities: bool) -> Any:
        """Return an array like `x`, on its device, filled with 0.5 except for kept infinities."""
        filled = np.full_like(x, 0.5)  # NumPy hands CuPy's arrays on to CuPy
        if keep_infinities:
            filled = np.where(np.isinf(x), x, filled)
        return filled[()] if isinstance(x, np.generic) else filled

    def overwrite(self, x: Any, earlier: Any) -> None:
        """Give `x` back the values of its `copy`."""
        x[...] = earlier

    def can_overwrite(self, x: Any) -> bool:
        """Whether `copy` and `overwrite` can take back a write to `x`."""
        return self.memory(x)[1] is not None

    def prepare_rewind(self, x: Any, alias: Any, undo: Undo) -> str | None:
        """Make ready for a replay to write to `x`, or return why it must not.

        Point `x` at the memory of its earlier `alias`. Have `undo` restore all but its values.
        """
        return None

    def differs(self, x: Any, earlier: Any) -> bool:
        """Whether `x` differs from its earlier `copy`. False if that is not cheap to find out."""
        return False

    def to_host(self, x: Any) -> HostArray:
        """Return the values of `x`, which the caller does not write to."""
        tensor = host_blocks_of(x)
        return typed(tensor.fetch_all(), tensor.dtype).reshape(tensor.shape)

    def element(self, x: Any, index: tuple[int, ...]) -> Any:
        """Return one value of `x`, as a Python number."""
        return self.to_host(x)[index].item()

    def from_host(self, values: HostArray, like: Any) -> Any:
        """Return `values` as an array of the type and device of `like`."""
        raise NotImplementedError

    def version(self, x: Any) -> object:
        """Return something that changes when `x` is written to, if that is cheap."""
        return None

    def bookkeeping(self, call: "Footprint") -> list[Any]:
        """Return the arrays that a call may have written to and still be replayed."""
        return []

    def running_statistics(self, call: "Footprint") -> list[Any]:
        """Return those of `bookkeeping` that a replay may update, such as a batch norm's mean."""
        return []

    def back_up(self, arrays: list[Any], *, scarce: bool) -> list[Callable[[], Any] | None]:
        """Back up arrays that a call may donate.

        Return for each a function that gives the backup, or None if it has none. With `scarce`, it
        is not yet known which will be donated, so the backups should not take up device memory.
        """
        return [None] * len(arrays)

    def is_donated(self, x: Any) -> bool:
        """Whether `x` has been donated to a call, and so has no values any more."""
        return False

    def attributes(self, x: Any) -> tuple[str, ...]:
        """Return the attributes of `x` to which a call may bind other arrays, such as ``grad``."""
        return ()

    def callbacks(self, x: Any) -> list[dict[Any, Any]]:
        """Return the dicts of callbacks that are registered on `x`, such as gradient hooks."""
        return []

    def preserve_modes(self, undo: Undo) -> None:
        """Have `undo` restore this thread's settings, should a `with` block be cut short."""

    def isolate(self, call: "Footprint", arrays: list[Any], undo: Undo) -> str | None:
        """Prevent the side effects of a replay that the hooks would not see, until `undo` is run.

        `arrays` are inputs that have no backup and that no other thread uses, so they can be made
        read-only. Return a description of the communication that the replay will skip, if any.
        Raise `CannotReplayError` if the replay cannot be made safe.
        """
        return None

    def generators(self) -> dict[str, RandomSource]:
        """Return the library's global sources of random numbers."""
        return {}

    def generator(self, x: Any) -> RandomSource | None:
        """Return `x` as a source of random numbers, if it is one."""
        return None

    def to_storable(self, x: Any) -> Any:
        """Return `x` in a form that `dump` takes."""
        return x

    def from_storable(self, values: HostArray, like: Any) -> Any:
        """Undo `to_storable`, to give an argument that can take the place of `like`."""
        return self.from_host(values, like)

    def leaves_inputs_alone(self, fn: Any) -> bool:
        """Whether `fn` is compiled, and can neither change its arguments nor use them up."""
        return False

    def uncompiled(self, fn: Any) -> contextlib.AbstractContextManager[Any] | None:
        """Return a context manager in which `fn` runs as Python, or None if it is not compiled.

        Only a compiled function is known to be safe to call a second time.
        """
        return None

    def failure(self, error: Exception, last: Exception | None) -> Exception | None:
        """Return the failed check that the library has wrapped in `error`, if it has.

        `last` is the last that a listener raised.
        """
        return None


class Untraceable(Hooks):
    """Takes the place of a library's hooks if they do not work with its installed version."""

    def __init__(self, library: str, cause: str) -> None:
        self.library = library
        self.refusal = f"the operations of {library} cannot be traced: {cause}"

    def is_array(self, x: Any) -> bool:
        """Return False, so that nothing tries to trace the library's arrays."""
        return False

    def isolate(self, call: "Footprint", arrays: list[Any], undo: Undo) -> None:
        """Refuse a function that uses the library."""
        if self.library in call.packages or any(
            hooks_for(x.value) is self for x in call.found.values()
        ):
            raise CannotReplayError(self.refusal)


def untraceable(values: Iterable[object]) -> str | None:
    """If one of `values` is of a library that cannot be traced, say why."""
    if not any(isinstance(hooks, Untraceable) for hooks in all_hooks()):
        return None
    return next((h.refusal for h in map(hooks_for, values) if isinstance(h, Untraceable)), None)


def hooks_for(x: object) -> Hooks | None:
    """Return the hooks of the library that `x` is an array of."""
    return _hooks_of(registry.adapter_for(x))


def hooks_of_array(x: object) -> Hooks | None:
    """Return the hooks of `x` if it is an array, and not a model or a function of the library's."""
    hooks = hooks_for(x)
    return hooks if hooks is not None and hooks.is_array(x) else None


def describe_fault(error: Exception) -> str:
    """Say what went wrong inside arraycheck, and where, for a bug report."""
    ours = [at for at in traceback.extract_tb(error.__traceback__) if is_ours(at.filename)]
    place = f" at {ours[-1].filename.removeprefix(PACKAGE)}:{ours[-1].lineno}" if ours else ""
    cause = str(error).strip().partition("\n")[0][:200]
    return f"arraycheck itself failed{place} ({type(error).__name__}: {cause})"


def all_hooks() -> list[Hooks]:
    """Return the hooks of every library that has been imported."""
    adapters = (NUMPY, *registry.imported(), *registry.tracing_plugins())
    return [hooks for adapter in adapters if (hooks := _hooks_of(adapter)) is not None]


@functools.cache
def _hooks_of(adapter: Adapter | None) -> Hooks | None:
    if adapter is None:
        return None
    if adapter in registry.tracing_plugins():
        return cast(Hooks, libraries.load_plugin_hooks().PluginHooks(adapter))
    if adapter in registry.plugins() or not libraries.provides(adapter.name, "hooks"):
        return None
    if too_old := libraries.too_old(adapter.name):
        return Untraceable(adapter.name, too_old)
    if isinstance(adapter, Unusable):
        return Untraceable(adapter.name, adapter.cause)
    try:
        return cast(Hooks, libraries.load(adapter.name, "hooks").HOOKS)
    except (AttributeError, ImportError, TypeError) as error:  # what a change of its API raises
        return Untraceable(adapter.name, f"this version of it is not understood ({error})")
