"""Questions about non-finite values and operands that `watch`, `locate` and `guard` share.

The *kind* of a value is ``"nan"``, ``"+inf"`` or ``"-inf"``, as in the option `allow`.
"""

import cmath
import contextlib
import functools
import math
import warnings
from collections.abc import Container, Hashable, Iterator
from typing import Any

import numpy as np

from ..adapters import registry
from ..adapters.measure import leaves_of, measure, open_leaves
from ..core.blocks import HostArray
from ..core.partial import INF, NAN
from ..core.stats import Stats
from ..kernels import cpu
from ..reporting.allow import KINDS
from .hooks import Hooks

ElementIndex = tuple[int, ...]

_MAX_DEPTH = 1000  # a tree that contains itself has no end

KIND_LABELS = {"nan": "NaN", "+inf": "+Inf", "-inf": "-Inf"}


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence warnings while something is run again, perhaps in the middle of the program.

    `warnings.catch_warnings` would make Python forget which warnings it has shown already.
    """
    filters: list[Any] = warnings.filters  # type: ignore[assignment]
    entry = ("ignore", None, Warning, None, 0)  # a new tuple, since it names a global
    try:
        filters.insert(0, entry)
        with np.errstate(all="ignore"):
            yield
    finally:
        filters[:] = [each for each in filters if each is not entry]


def is_number(x: Any) -> bool:
    """Whether `x` is a Python number, and not an array's scalar."""
    return isinstance(x, (int, float, complex)) and not isinstance(x, np.generic)


@functools.cache
def dtype_name(dtype: Hashable) -> str:
    """Name any library's dtype."""
    return str(dtype).rpartition(".")[2]


def kind_of(value: Any) -> str | None:
    """Return a scalar's kind as `allow` spells it, or None if it is finite."""
    if isinstance(value, (np.longdouble, np.clongdouble)) and np.isfinite(value):
        return None  # it may be too large for a Python number
    number = complex(value)
    if cmath.isnan(number):
        return "nan"
    if cmath.isinf(number):
        infinite_part = number.real if cmath.isinf(number.real) else number.imag
        return "+inf" if infinite_part > 0 else "-inf"
    return None


def mask_of(x: HostArray, kind: str) -> HostArray:
    """Return which elements are of a kind."""
    if kind == "nan":
        return np.asarray(np.isnan(x))
    sign = np.where(np.isinf(x.real), x.real, x.imag) if x.dtype.kind == "c" else x
    return np.asarray(np.isinf(x) & ~np.isnan(x) & ((sign > 0) == (kind == "+inf")))


def kinds_of(x: HostArray) -> HostArray:
    """Return for each element 0 if it is finite, or else 1 + its kind's place in `KINDS`."""
    kinds = np.zeros(x.shape, np.int8)
    for code, kind in enumerate(KINDS, 1):
        kinds[mask_of(x, kind)] = code
    return kinds


def first_of(x: HostArray, kind: str) -> ElementIndex:
    """Return the index of the first element of a kind."""
    return tuple(map(int, np.unravel_index(mask_of(x, kind).argmax(), x.shape)))


def is_mask(s: Stats) -> bool:
    """Whether an array holds only zeros and -Inf, as an additive mask does."""
    return s.num_neginf > 0 and s.num_neginf + s.num_zero == s.size


def non_finite_pattern(s: Stats) -> Hashable:
    """Return a key that is the same for an array and a copy of it, even in another dtype."""
    return s.shape, s.num_nan, s.num_posinf, s.num_neginf, s.first_bad


def seems_copy(a: Stats, b: Stats) -> bool:
    """Whether one array seems to be a copy of another, perhaps in another dtype."""
    return non_finite_pattern(a) == non_finite_pattern(b) and math.isclose(
        a.norm, b.norm, rel_tol=1e-6
    )


def try_measure(x: object, name: str | None = None) -> Stats | None:
    """Return the statistics of an operand, or None if it has no values that can be read."""
    try:
        s = measure(x, name, False)
    except (TypeError, ValueError):
        return None
    return None if s._is_traced_kind else s


def surely_finite(tree: Any, known: Container[int] = ()) -> bool:
    """Whether a tree has arrays and all are finite, with the least overhead for each.

    False only means that the caller must measure the tree properly. Arrays whose ids are in `known`
    are taken to be finite, and are not read.
    """
    # This runs at every call of a watched function, so it does without the paths and ancestors of
    # `trees.walk`. It gives up on a cycle, which the caller's measurement then reports.
    stack, others, pieces, seen = [iter((tree,))], [], [], False
    while stack:
        for x in stack[-1]:
            if type(x) is dict:
                below = iter(list(x.values()))  # another thread may change it
            elif type(x) in (list, tuple):
                below = iter(x)
            elif id(x) in known:
                seen = True
                continue
            elif (adapter := registry.adapter_for(x)) and (piece := adapter._host_piece(x)):
                pieces.append(piece)
                seen = True
                continue
            elif (is_finite := quick_is_finite(x)) is not None:
                if not is_finite:
                    return False
                seen = True
                continue
            elif (children := registry.children_of(x)) is not None:
                below = iter([child for _, child in children])
            else:
                others.append(x)
                continue
            if len(stack) == _MAX_DEPTH:
                return False
            stack.append(below)
            break
        else:
            stack.pop()
    # Only now is there a wait, so the walk has overlapped with the computation.
    if pieces:
        addresses = [wait() for _, wait in pieces]
        if cpu.read([layout for layout, _ in pieces], addresses, NAN | INF).finds(NAN | INF):
            return False
    if not others:
        return seen
    try:  # together, so that a GPU is waited for once
        opened = open_leaves(others, None, skip_unknown=None)
        return opened.tracer() is None and not opened.search(NAN | INF)
    except (TypeError, ValueError):
        return False


def quick_is_finite(x: object) -> bool | None:
    """Say whether a plain array in host memory is finite, or return None for any other."""
    adapter = registry.adapter_for(x)
    return None if adapter is None else adapter._is_finite_on_host(x)


def leaves(result: object) -> dict[str, Any]:
    """Return the leaves of a function's result by path. A bare array has the empty path."""
    return {} if registry.children_of(result) == () else dict(leaves_of(result, None)[1])


def to_host(hooks: Hooks, x: Any) -> HostArray:
    """Return the values of an operand, which may be a Python number."""
    return np.asarray(x) if is_number(x) else hooks.to_host(x)


def from_host(hooks: Hooks, values: HostArray, operand: Any) -> Any:
    """Return `values` in a form that can take the place of `operand`."""
    return values.item() if is_number(operand) else hooks.from_host(values, operand)
