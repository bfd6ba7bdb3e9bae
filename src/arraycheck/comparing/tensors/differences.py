"""How two tensors of one shape differ, computed a block at a time.

A purely relative error would flag healthy results: an element that is near zero through
cancellation keeps the absolute error of the larger values that it was computed from. So an
element's error is its difference divided by its own magnitude or by a *typical* magnitude,
whichever is larger. The typical magnitude is the median of the elements that differ, so that equal
elements, such as padding or a mask, do not shift it.

That median is known only after a pass over the data. The first pass therefore uses purely relative
errors, which is stricter, and collects a histogram of exponents. The tensors are read a second time
only if floats mismatched in the first.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...adapters.host_blocks import typed, untyped_parts
from ...core.blocks import BlockIndex, HostArray, origin_of, shape_of, unravel
from ...core.dtypes import limits, part_of
from ...core.formatting import count, number
from ...core.partial import Partial
from ...core.stats import Stats
from ...core.tolerances import ELEMENT_DIGITS
from ...files.measure import partial_of, stats_of
from ...files.stored import Stored
from ...logs.format import NON_FINITE
from .. import thresholds
from ..api import DRIFT, UNDERFLOW

_BLOCK = 1 << 17  # elements, of which several float64 copies are made
_EXPONENTS = 1 << 15  # the histogram's offset: more than any type's largest binary exponent


def measured(name: str, tensor: Stored) -> Stats:
    """Measure a tensor that has no counterpart of its shape."""
    return stats_of(name, tensor, [partial_of(tensor, tensor.fetch(i), i) for i in tensor.tiles()])


def _blocks(a: Stored, b: Stored) -> Iterator[tuple[BlockIndex, HostArray, HostArray]]:
    """Yield each index with the block of either tensor there."""
    if a.order is not None and b.order is not None and a.order != b.order and 0 not in b.shape:
        # A contiguous block of `a` is scattered over all of `b`, so read `b` whole, once.
        b = dataclasses.replace(b, fetch=b.fetch_all().__getitem__, order=None)
    # Tile by the tensor for which it matters more. Any part of a chunk costs the whole chunk, so
    # that is the one with the larger chunks, and failing that one that is contiguous.
    lead = max(a, b, key=lambda x: (math.prod(x.chunk or ()), x.order is not None))
    for index in lead.tiles(min(a.block_size, b.block_size)):
        yield index, a.fetch(index), b.fetch(index)


class _Pass:
    """One pass over both tensors, made by the constructor. The results are its attributes."""

    def __init__(
        self, a: Stored, b: Stored, scale: float, tolerance: float, typical: float
    ) -> None:
        self._a, self._b, self._scale = a, b, scale if b.dtype.is_float else 1.0
        self._tolerance, self._typical = tolerance, typical
        self._spacing = max(limits(a.dtype).smallest, limits(b.dtype).smallest / self._scale)
        self._limits = [thresholds.underflow_limit(a.dtype), thresholds.underflow_limit(b.dtype)]
        self.underflowed = [0, 0]  # by side: its zeros where the other's value is too small for it
        self.partials: tuple[list[Partial], list[Partial]] = [], []
        self.exponents = np.zeros(2 * _EXPONENTS, np.int64)  # of the elements that differ
        self.non_finite = self.mismatched = 0
        self.first_non_finite: tuple[int, ...] | None = None
        self.difference = 0.0
        self.worst: tuple[tuple[int, ...], float, float] | None = None  # index, and both values
        for index, x, y in _blocks(a, b):
            self.partials[0].append(partial_of(a, x, index))
            self.partials[1].append(partial_of(b, y, index))
            columns = max(a.dtype.parts, b.dtype.parts)
            x, y = _parts(x, a, columns), _parts(y, b, columns)
            for start in range(0, len(x), _BLOCK):
                with np.errstate(all="ignore"):
                    self._compare(
                        x[start : start + _BLOCK], y[start : start + _BLOCK], index, start
                    )

    def _compare(self, x: HostArray, y: HostArray, index: BlockIndex, start: int) -> None:
        """Compare the elements of the block at `index` from `start` on, given as by `_parts`."""

        def index_of(position: np.integer[Any]) -> tuple[int, ...]:
            within = unravel(start + int(position), shape_of(index))
            return tuple(map(sum, zip(origin_of(index), within, strict=True)))

        if x.dtype == y.dtype and self._scale == 1 and x.tobytes() == y.tobytes():
            return
        wide: Any = np.longdouble if max(x.itemsize, y.itemsize) > 8 else np.float64
        u, v = x.astype(wide), y.astype(wide)
        distance = np.abs(u - v / self._scale)
        if x.dtype.kind in "iu" and y.dtype.kind in "iu":  # float64 cannot tell large ones apart
            distance = np.maximum(distance, x != y)
        magnitude = np.maximum(np.abs(u), np.abs(v) / self._scale)
        finite = np.isfinite(magnitude)
        if not finite.all():
            unmatched = ~finite & (u != v) & ~(np.isnan(u) & np.isnan(v))
            positions = np.flatnonzero(unmatched.any(axis=1))
            if len(positions):
                self.non_finite += len(positions)
                first = index_of(positions[0])
                self.first_non_finite = min(self.first_non_finite or first, first)
            distance[~finite] = magnitude[~finite] = 0
        # Ignore masks made for two different dtypes. The smallest is float16's, at 65504.
        if magnitude.max() > 6e4 and self._a.dtype.is_float and self._b.dtype.is_float:
            distance[thresholds.is_mask(u, v) & (distance > magnitude / 2)] = 0
        distance, magnitude = distance.max(axis=1), magnitude.max(axis=1)
        differs = distance > 0
        if not differs.any():
            return
        for side, (own, limit) in enumerate(
            [(u, self._limits[0]), (v, self._limits[1] / self._scale)]
        ):
            small = differs & (magnitude <= limit)
            self.underflowed[side] += int(np.count_nonzero(~own[small].any(axis=1)))
        exponents = np.frexp(magnitude[differs])[1]
        least = int(exponents.min())
        counts = np.bincount(exponents - least)
        self.exponents[least + _EXPONENTS :][: len(counts)] += counts

        relative = np.where(
            differs, np.minimum(distance / np.maximum(magnitude, self._typical), 2), 0
        )
        # Accept the error of rounding to a subnormal, however large it is in relative terms.
        relative[distance <= self._spacing / 2] = 0
        self.mismatched += int(np.count_nonzero(relative > self._tolerance))
        at = relative.argmax()
        if relative[at] > self.difference:
            part = np.abs(u[at] - v[at] / self._scale).argmax()
            self.difference = float(relative[at])
            self.worst = index_of(at), x[at, part].item(), y[at, part].item()

    def median_magnitude(self) -> float:
        """Return the median magnitude of the elements that differ, rounded down to a power of 2."""
        totals = np.cumsum(self.exponents)
        exponent = int(np.searchsorted(totals, totals[-1] / 2)) - _EXPONENTS
        return math.ldexp(0.5, min(exponent, 1024))


def _parts(block: HostArray, tensor: Stored, columns: int) -> HostArray:
    """Return a row for each element, with its real and, if `columns` is 2, imaginary part."""
    parts = typed(untyped_parts(block, tensor.dtype), part_of(tensor.dtype))
    parts = parts.reshape(-1, tensor.dtype.parts)
    return parts if tensor.dtype.parts == columns else np.hstack([parts, np.zeros_like(parts)])


def difference_of(
    name: str, a: Stored, b: Stored, scale: float, rtol: float | None
) -> dict[str, Any]:
    """Return the fields of the row for two tensors, of which `b` is `scale` times too large."""
    epsilon = max(limits(a.dtype).epsilon, limits(b.dtype).epsilon)
    # Two integer types have no epsilon, and must be equal whatever `rtol` is.
    tolerance = epsilon**ELEMENT_DIGITS if rtol is None or not epsilon else rtol
    typical = 0.0
    result = _Pass(a, b, scale, tolerance, typical)
    if result.mismatched and epsilon:
        typical = result.median_magnitude()
        result = _Pass(a, b, scale, tolerance, typical)
    x, y = stats_of(name, a, result.partials[0]), stats_of(name, b, result.partials[1])
    described = [
        thresholds.SideFacts(str(s.dtype), s.size, s.num_nan, s.num_inf, s.num_zero, (s.max, s.min))
        for s in (x, y)
    ]
    finding = reason = None
    worst = None if result.worst is None else result.worst[0]
    if result.non_finite:
        finding, worst = NON_FINITE, result.first_non_finite
        reason = thresholds.non_finite_reason(*described)
        if worst:
            reason += f"; first at {list(worst)}"
    elif lost := _underflows((x, y), (a, b), scale, result.underflowed):
        finding, reason = UNDERFLOW, thresholds.underflow_reason(described[0], described[1], lost)
    elif result.mismatched and result.worst is not None:
        _, u, v = result.worst
        values = thresholds.distinct_texts(u, v / scale if scale != 1 and b.dtype.is_float else v)
        finding = DRIFT
        reason = (
            f"{result.mismatched:,} of {count(x.size, 'value')} apart; the worst, at "
            f"{list(worst or ())}, is {values[0]} in a and {values[1]} in b"
        )
        if epsilon:
            reason += f": {thresholds.excess(result.difference, tolerance, given=rtol is not None)}"
            if typical > max(abs(u), abs(v) / scale):
                reason += f" of the typical magnitude, {number(typical)}"
    return {
        "finding": finding,
        "reason": reason,
        "difference": result.difference,
        "tolerance": tolerance,
        "num_mismatched": result.mismatched + result.non_finite,
        "worst": worst,
        "a": x,
        "b": y,
    }


def _underflows(
    stats: tuple[Stats, Stats], tensors: tuple[Stored, Stored], scale: float, counts: list[int]
) -> int:
    """Return how many values one side has lost to its type's range if they are many, or else 0."""
    lossy = int(stats[1].num_zero > stats[0].num_zero)
    kept = stats[1 - lossy]
    nonzero = kept.size - kept.num_zero
    if not nonzero or not tensors[lossy].dtype.is_float:
        return 0
    lost = min(counts[lossy], stats[lossy].num_zero - kept.num_zero)
    flushed = lost / nonzero
    scales = 1.0, scale
    normal = [
        limits(tensor.dtype).smallest_normal / s for tensor, s in zip(tensors, scales, strict=True)
    ]
    tiny = kept.norm / scales[1 - lossy] / math.sqrt(nonzero) < normal[lossy]
    narrower = normal[lossy] > normal[1 - lossy]
    many = (flushed >= thresholds.SOME_FLUSHED and tiny) or (
        flushed > thresholds.MOST_FLUSHED and narrower
    )
    return lost if many else 0
