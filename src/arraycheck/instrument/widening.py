"""What `accuracy` needs from a library: running a recorded operation again, in a wider type.

Each library has a `Widener`, beside its `Hooks`. Dtypes go by name here, so that `precision` needs
to know no library. A *target* is the name of a real type, ``"float32"`` or ``"float64"``. To run an
operation at a target is to use that type in place of every float that has fewer digits. None as a
target means as the program ran it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from ..adapters import libraries, registry
from ..core.dtypes import DTYPES
from ..tracing.frames import OpContext
from ..tracing.hooks import Hooks, Invocation, MemoryLayout, OpCall
from ..tracing.values import dtype_name

REFERENCE = "float64"
BRANCH = "branch"  # as `Widener.expand` reports the test of a loop or a conditional
_COMPLEX = {"float32": "complex64", "float64": "complex128"}


class CannotRunError(Exception):
    """An operation cannot be run again as it was asked to be. The message says why."""


class Recipe(NamedTuple):
    """How to run an operation again. It holds no operand."""

    op: str
    invocation: Callable[[Sequence[Any]], Invocation] | None
    written: tuple[int, ...]  # the positions of the operands that it overwrites
    dtypes: tuple[str | None, ...]  # of its outputs


class Contents(NamedTuple):
    """What a compiled program does, in the terms in which one operation is described."""

    dtypes: frozenset[str]  # of the floats that it computes
    mixes_elements: bool
    differentiates: bool
    can_expand: bool = False
    gradients: frozenset[int] = frozenset()  # the outputs that come straight from a backward pass


# Told of each operation inside a compiled program: its description and its outputs.
Reporter = Callable[[OpCall, Sequence[Any]], None]


@functools.cache
def is_float(dtype: str | None) -> bool:
    """Whether a dtype is a real or complex floating-point type."""
    return dtype in DTYPES and DTYPES[dtype].is_float


def bits_of(dtype: str) -> int:
    """Return the bits of a float's mantissa."""
    return DTYPES[dtype].mantissa or 64  # a long double has no fixed layout


@functools.cache
def widened(dtype: str, target: str | None) -> str:
    """Return the dtype that takes the place of `dtype` at a target."""
    if target is None or not is_float(dtype) or bits_of(dtype) >= bits_of(target):
        return dtype
    return _COMPLEX[target] if DTYPES[dtype].parts == 2 else target


class Widener:
    """Runs one library's operations again, and lays out its arrays as the program had them."""

    hooks: Hooks
    # By operation, the operand that only chooses a side of a kink, in the derivative of a function
    # such as ReLU.
    kinks: dict[str, int] = {}  # noqa: RUF012

    # By operation, the output that is a library's working memory, and has no wider counterpart.
    scratch: dict[str, int] = {}  # noqa: RUF012

    def dtype(self, x: Any) -> str:
        """Name the dtype of an array."""
        return dtype_name(x.dtype)

    def cast(self, x: Any, dtype: str, *, copy: bool = False) -> Any:
        """Return `x` in a dtype."""
        raise NotImplementedError

    def run(self, recipe: Recipe, operands: Sequence[Any], target: str | None) -> list[Any]:
        """Run an operation on operands that have been cast already, and return its outputs."""
        raise NotImplementedError

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Set the library up to run operations of ours on this thread, unseen by the program."""
        yield

    def element(self, x: Any, index: tuple[int, ...]) -> Any:
        """Return one element as an array with no axes."""
        return x[(*index, ...)]

    def existing_arrays(self) -> list[Any] | None:
        """Return the arrays that exist now, or None if the hooks see every array being made."""
        return None

    def refusal(self, call: OpCall) -> str | None:
        """If an operation must not be run again, say why."""
        return None

    def draws(self, call: OpCall) -> bool:
        """Whether an operation's outputs are random, and so must be kept and not computed again."""
        return False

    def as_deterministic(self, call: OpCall, outputs: Sequence[Any]) -> OpCall | None:
        """Return an operation that `draws` as one that has its random numbers among its operands.

        Return None if it computes with no operand. Raise `CannotRunError` if it cannot be done.
        """
        return None

    def exported(self, call: OpCall) -> Any:
        """Return, as an array, the Python value that an operation with no outputs gave, or None."""
        return None

    def contents(self, call: OpCall) -> Contents | None:
        """Describe a compiled program. Return None for any other operation."""
        return None

    def expand(
        self, recipe: Recipe, operands: Sequence[Any], where: OpContext, report: Reporter
    ) -> list[Any]:
        """Run a compiled program one operation at a time, as the program ran it."""
        raise NotImplementedError

    # The rest is for libraries whose arrays can share memory and be written to. A *flat* array has
    # one axis, and spans all of the memory that an owner has.

    def extent(self, owner: Any) -> tuple[int, int] | None:
        """Return where an owner's memory starts and its bytes, or None if it has gaps."""
        return None

    def flat(self, owner: Any, like: Any) -> Any:
        """Return an owner's memory as a flat array with the dtype of `like`."""
        raise NotImplementedError

    def raveled(self, x: Any) -> Any:
        """Return the elements of `x` in C's order as a flat array, a copy only if need be."""
        return x.ravel()

    def zeros(self, size: int, like: Any) -> Any:
        """Return a new flat array with the dtype and device of `like`."""
        raise NotImplementedError

    def strided(self, flat: Any, layout: MemoryLayout, *, parts: int = 0) -> Any:
        """Return a view of a flat array. The layout counts elements, not bytes.

        With `parts` of 1, complex numbers are viewed as pairs of real ones, and with 2 the reverse.
        """
        raise NotImplementedError

    def lazy_form(self, x: Any) -> Callable[[Any], Any] | None:
        """If `x` reads its memory through a function, such as the conjugate, return that."""
        return None


@contextlib.contextmanager
def replaying(wideners: Iterable[Widener]) -> Iterator[None]:
    """Enter `Widener.replaying` for several libraries."""
    with contextlib.ExitStack() as stack:
        for widener in wideners:
            stack.enter_context(widener.replaying())
        yield


def widener_for(x: object) -> Widener | None:
    """Return the widener of the library that `x` is an array of."""
    adapter = registry.adapter_for(x)
    widener = None if adapter is None else _of_library(adapter.name)
    return widener if widener is not None and widener.hooks.is_array(x) else None


def widener_of(hooks: Hooks) -> Widener | None:
    """Return the widener that goes with a library's hooks."""
    names = ("numpy", *(adapter.name for adapter in registry.imported()))
    return next((w for w in map(_of_library, names) if w is not None and w.hooks is hooks), None)


@functools.cache
def _of_library(name: str) -> Widener | None:
    if not libraries.provides(name, "widener") or libraries.too_old(name):
        return None
    try:
        return cast(Widener, libraries.load(name, "widener").WIDENER)
    except (AttributeError, ImportError, TypeError):  # its hooks fail too, and say why
        return None
