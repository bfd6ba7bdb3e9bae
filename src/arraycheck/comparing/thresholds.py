"""The rules and the sentences that the comparisons of logs and of elements share.

The default tolerances are in `core.tolerances`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..core.blocks import HostArray
from ..core.dtypes import DTYPES, DType, limits
from ..core.formatting import count, number

# The fractions of the nonzero values that must become zero for an underflow: the first if they are
# typically below the dtype's normal range, and the second if the dtype is merely the narrower one.
SOME_FLUSHED, MOST_FLUSHED = 0.1, 0.5

_LARGEST = [limits(DTYPES[name]).largest for name in ("float16", "bfloat16", "float32", "float64")]


def is_mask(a: HostArray, b: HostArray) -> HostArray:
    """Return where both are near the largest value of some float type, with the same sign.

    An attention mask is filled with ``finfo(dtype).min``, so it differs hugely between dtypes.
    """

    def at_a_limit(x: HostArray) -> HostArray:
        magnitude = np.abs(x)
        near = [(magnitude >= 0.998 * top) & (magnitude <= 1.002 * top) for top in _LARGEST]
        found: HostArray = np.logical_or.reduce(near) & np.isfinite(x)
        return found

    masks: HostArray = at_a_limit(a) & at_a_limit(b) & (np.sign(a) == np.sign(b))
    return masks


def underflow_limit(dtype: DType) -> float:
    """Return the largest magnitude that an underflow in this type can turn into zero.

    A larger value that became zero was lost in another way, such as a cancellation or a division
    by Inf. The limit allows for the rounding of the operands. From bfloat16 up it is the least
    normal value, since some devices flush the subnormals of those types.
    """
    found = limits(dtype)
    may_be_flushed = found.smallest_normal <= limits(DTYPES["bfloat16"]).smallest_normal
    return found.smallest_normal if may_be_flushed else 2 * found.smallest


def distinct_texts(u: float, v: float) -> tuple[str, str]:
    """Write two values briefly, or in full if they would then look the same."""
    texts = number(u), number(v)
    return texts if texts[0] != texts[1] else (str(u), str(v))


def is_gradient(name: str | None) -> bool:
    """Whether a name or an operation says that it is of a gradient."""
    return "grad" in (name or "").lower()


def percent(fraction: float) -> str:
    """Write a relative difference."""
    return f"{100 * fraction:.3g}%" if 1e-6 <= fraction < 10 else f"{fraction:.2g}"


def _texts(template: str, values: HostArray) -> list[str]:
    return (f"{template}\n" * len(values) % tuple(values.tolist())).splitlines()


def numbers(values: HostArray) -> list[str]:
    """Apply `number` to an array. The usual magnitudes take one formatting call between them."""
    texts = _texts("%.4g", values)
    for at in np.flatnonzero(np.abs(values) >= 1e4).tolist():
        texts[at] = number(float(values[at]))
    return texts


def percents(fractions: HostArray) -> list[str]:
    """Apply `percent` to an array, in the same way."""
    texts = _texts("%.3g%%", 100 * fractions)
    for at in np.flatnonzero(~((fractions >= 1e-6) & (fractions < 10))).tolist():
        texts[at] = percent(float(fractions[at]))
    return texts


def accepted(tolerance: float, *, given: bool) -> str:
    """Write what difference was accepted."""
    return f"where {'rtol allows' if given else 'the dtypes explain'} {percent(tolerance)}"


def excess(difference: float, tolerance: float, *, given: bool) -> str:
    """Write a difference beside what was accepted."""
    return f"off by {percent(difference)}, {accepted(tolerance, given=given)}"


class SideFacts(NamedTuple):
    """The statistics of one side that a finding's reason quotes, from a record or a tensor."""

    dtype: str
    size: int
    num_nan: int
    num_inf: int
    num_zero: int
    statistics: Sequence[float]  # the maximum and the minimum come first

    @property
    def peak(self) -> float:
        """The greatest finite magnitude, or NaN."""
        return max((abs(x) for x in self.statistics[:2] if math.isfinite(x)), default=math.nan)

    @property
    def bad(self) -> str:
        """The counts of NaN and Inf, as in ``2 NaN and 1 Inf``; empty if there are none."""
        kinds = [(self.num_nan, "NaN"), (self.num_inf, "Inf")]
        return " and ".join(f"{n:,} {kind}" for n, kind in kinds if n)


def non_finite_reason(a: SideFacts | None, b: SideFacts | None) -> str:
    """Say how two sides differ in what is not finite. One of them may be missing."""
    sides = [("a", a), ("b", b)]
    sides.sort(key=lambda side: -1 if side[1] is None else side[1].num_nan + side[1].num_inf)
    (other_label, other), (label, worse) = sides
    assert worse is not None
    text = f"{label} has {worse.bad}"
    if other is None:
        return f"{text} in {worse.dtype}, in a record that {other_label} lacks"
    if other.bad:
        rest = "as many, in other places or signs" if other.bad == worse.bad else other.bad
        return f"{text}, and {other_label} has {rest}"
    largest = limits(DTYPES[worse.dtype]).largest if worse.dtype in DTYPES else math.inf
    if other.peak > largest:
        return (
            f"{worse.dtype} overflow: {text}, where {other_label} reaches {number(other.peak)} "
            f"and {worse.dtype} ends at {number(largest)}"
        )
    return f"{text}, and {other_label} has none"


def underflow_reason(a: SideFacts, b: SideFacts, lost: int | None = None) -> str:
    """Say how many values became zero on the side that has more zeros.

    `lost` is how many of them underflowed, if the elements were seen.
    """
    (other_label, other), (label, lossy) = sorted([("a", a), ("b", b)], key=lambda s: s[1].num_zero)
    lost = lossy.num_zero - other.num_zero if lost is None else lost
    had = other.size - other.num_zero
    text = (
        f"{lossy.dtype} underflow: {lost:,} of {count(had, 'nonzero value')} became zero in "
        f"{label}, where {other_label} reaches {number(other.peak)}"
    )
    if lossy.dtype not in DTYPES:
        return text
    found = limits(DTYPES[lossy.dtype])
    if lost == had and other.peak > found.smallest:
        return f"{text} and normal {lossy.dtype} starts at {number(found.smallest_normal)}"
    return f"{text} and {lossy.dtype} starts at {number(found.smallest)}"
