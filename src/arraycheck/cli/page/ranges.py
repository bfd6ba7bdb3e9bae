"""Each tensor's range of magnitudes, downsampled to what a page can hold.

A log has a record for every operation in every step, which is too many for a page. The table has a
row for each kind of finding that a tensor has, or else one for its largest record. If there are
still too many, tensors without a finding are merged with their neighbours into *groups*. Steps are
merged into *buckets*, except near those that a reader will look for. A merged range runs from the
least typical magnitude to the greatest peak, so that merging never hides a peak.
"""

import base64
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...core.blocks import HostArray
from ...logs.columns import factorize, occurrence_index
from .timeline import Timeline

MAX_FINDINGS = 50_000  # rows for each kind of finding
_MAX_BUCKETS, _MIN_BUCKETS = 1000, 10
# A point is two magnitudes of three bytes each, and a byte of flags. data.js decodes them.
_POINT_CHARACTERS = 7 * 4 / 3
_HAS_NAN, _HAS_INF, _HAS_FINDING = 1, 2, 4
_LEAST_EXPONENT = -324


class Selection(NamedTuple):
    """The rows of the page's table, and the groups of tensors that they stand for."""

    rows: HostArray  # sorted by group
    group: HostArray  # of every row of the timeline
    sizes: HostArray  # how many tensors each group has
    omitted: int  # the rows of findings past `MAX_FINDINGS`


def select(timeline: Timeline, limit: int, kept: Sequence[int]) -> Selection:
    """Choose the table's rows, with at most `limit` for tensors that have no finding.

    The tensors of the `kept` rows are not merged either.
    """
    found = np.flatnonzero(timeline.finding)
    kinds = factorize(timeline.tensor[found], timeline.finding[found])
    found = np.sort(found[np.unique(kinds, return_index=True)[1]])
    listed = found[occurrence_index(timeline.finding[found]) < MAX_FINDINGS]

    _, firsts = np.unique(timeline.tensor, return_index=True)
    order = np.lexsort((firsts, timeline.is_extra[firsts]))
    is_alone = np.isin(order, timeline.tensor[[*listed.tolist(), *kept]])
    others = np.flatnonzero(~is_alone)
    part = np.arange(len(others)) * min(limit, len(others)) // max(len(others), 1)
    leader = np.arange(len(order))  # the place in `order` of the first tensor of the same group
    leader[others] = others[np.searchsorted(part, part)]
    group_of_tensor = np.empty(len(order), np.int64)
    group_of_tensor[order] = factorize(leader)
    group = group_of_tensor[timeline.tensor]

    peak = np.nan_to_num(np.fmax.reduce([side.peak for side in timeline.sides]))
    by_peak = np.lexsort((-peak, group))
    largest = by_peak[np.unique(group[by_peak], return_index=True)[1]]
    rows = np.concatenate([listed, largest[~np.isin(group[largest], group[listed])]])
    rows = rows[np.lexsort((rows, group[rows]))]
    return Selection(rows, group, np.bincount(group_of_tensor), len(found) - len(listed))


def over_the_run(timeline: Timeline, selection: Selection) -> list[str]:
    """Return for each side a point for each group."""
    return _points(timeline, slice(None), selection.group, len(selection.sizes))


def over_steps(
    timeline: Timeline, selection: Selection, focus: Sequence[float], room: int
) -> dict[str, object]:
    """Return the buckets, and for each side a point for each group and bucket.

    The points take at most `room` characters, and there are none if that allows too few buckets.
    """
    stepped = ~np.isnan(timeline.step)
    steps = np.union1d(timeline.step[stepped], [alert.step for _, alert in timeline.alerts])
    groups = len(selection.sizes)
    affordable = int(room / _POINT_CHARACTERS / max(groups * len(timeline.sides), 1))
    has_series = len(steps) > 1 and affordable >= min(len(steps), _MIN_BUCKETS)
    starts = _bucket_starts(
        steps, focus, min(affordable, _MAX_BUCKETS) if has_series else _MAX_BUCKETS
    )
    bucket = np.searchsorted(steps[starts], timeline.step[stepped], side="right") - 1
    cells = selection.group[stepped] * len(starts) + bucket
    return {
        "firstSteps": steps[starts].tolist(),
        "lastSteps": steps[np.roll(starts, -1) - 1].tolist(),
        "series": _points(timeline, stepped, cells, groups * len(starts)) if has_series else [],
    }


def _bucket_starts(steps: HostArray, focus: Sequence[float], limit: int) -> HostArray:
    """Return where each bucket starts in `steps`. Half of them are single steps near `focus`."""
    everything = np.arange(len(steps))
    if len(steps) <= limit:
        return everything
    single = everything[:0]
    if len(focus):
        distance = np.abs(everything - np.searchsorted(steps, focus)[:, None]).min(axis=0)
        nearest = np.argsort(distance, kind="stable")[: limit // 2]
        single = np.union1d(nearest, nearest + 1)[: limit - 1]
    even = limit - len(single)
    starts: HostArray = np.union1d(
        np.arange(even) * len(steps) // even, single[single < len(steps)]
    )
    return starts


def _points(timeline: Timeline, rows: HostArray | slice, cells: HostArray, count: int) -> list[str]:
    """Reduce some rows into `count` cells, given the cell of each, and encode them in base64."""
    encoded = []
    for side in timeline.sides:
        peak, typical = np.full((2, count), math.nan)
        np.fmax.at(peak, cells, side.peak[rows])
        np.fmin.at(typical, cells, np.where(side.typical > 0, side.typical, math.nan)[rows])
        flags = np.zeros(count, np.uint8)
        for flag, chosen in [
            (_HAS_NAN, side.has_nan),
            (_HAS_INF, side.has_inf),
            (_HAS_FINDING, timeline.finding != 0),
        ]:
            flags[cells[chosen[rows]]] |= flag
        points = np.column_stack([_three_bytes(peak), _three_bytes(typical), flags])
        encoded.append(base64.b64encode(points.tobytes()).decode())
    return encoded


def _three_bytes(magnitudes: HostArray) -> HostArray:
    """Encode 0 for nothing, 1 for zero, and from 2 up the numbers of four significant digits.

    That covers all of float64 in less room than float32 would take.
    """
    with np.errstate(all="ignore"):
        level = np.log10(magnitudes)
        exponent = np.floor(level)
        digits = np.rint(1000 * 10 ** (level - exponent))
        codes = 2 + (exponent - _LEAST_EXPONENT) * 9000 + digits - 1000
    codes = np.where(np.isfinite(codes), codes, magnitudes == 0)
    low_bytes: HostArray = codes.astype("<u4").view(np.uint8).reshape(-1, 4)[:, :3]
    return low_bytes
