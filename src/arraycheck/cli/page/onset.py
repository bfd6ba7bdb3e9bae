"""The step at which the growth that led to a failure began, and the tensor that showed it first.

Each tensor is a series of *levels*, the base-10 logarithms of its largest magnitude at each step,
in which exponential growth is a straight line. A tensor has *grown* if, up to the failure, it stays
ten times above the geometric mean of its past, ends ten times above anything that it had before the
onset, and is not slowing down. Many tensors of a healthy run rise far, as a bias that starts at
zero or Adam's moments do, but ever more slowly. Others take off early in training and stay small,
so nothing is claimed unless some grown tensor has become large. Once a monitor has warned of
growth, which it judges by the limit of the dtype, growth that slows down counts too.

The onset is well before that tenfold level is reached. It is the bend of two straight lines, fitted
to the steps before. The fit is local, since the start of a run has bends of its own.
"""

from typing import NamedTuple

import numpy as np

from ...core.blocks import HostArray
from ...logs.columns import factorize
from .timeline import Timeline

_TENFOLD, _THREEFOLD = 1.0, 0.5  # differences of level
_MIN_HIGH_STEPS = 2  # a single high step before a failure is a jump, and no growth
_LARGE = 448  # the largest float8_e4m3fn. Growth that ends below it has overflowed nothing.
_MAX_FITS = 64  # so many tensors are fitted: those that were high first
_MIN_WINDOW = 16  # steps
_WINDOW_PER_RISE = 8  # a fit looks this many times further back than the rise is long
_RISE_PER_BASELINE = 4  # a bend needs flat steps before it: one for so many of the rise
_SLOPE_RATIO = 0.3  # before a bend, the slope is at most this part of that after it


class Onset(NamedTuple):
    """A tensor's growth, from the last step before it to the last finite value."""

    row: int  # the tensor's row at `step`
    side: int
    step: float
    peak: float
    last_step: float
    last_peak: float
    is_first_step: bool  # it was growing when the log began


class _Growth(NamedTuple):
    clear_step: float  # where the tensor has left its noise behind
    first_row: int
    onset: Onset


class _Bend(NamedTuple):
    at: int
    level: float
    noise: float  # the standard deviation of the levels about the two lines
    rise: float  # of the second line


def find_onset(timeline: Timeline) -> Onset | None:
    """Return where growth began in a run that has a finding or an alert, if anything grew."""
    if not (timeline.finding.any() or timeline.alerts) or np.isnan(timeline.step).all():
        return None
    for end in _ends(timeline):
        found = [
            growth
            for side in range(len(timeline.sides))
            for growth in _growths(timeline, side, end)
        ]
        if found:
            return _earliest(found)
    return None


def _earliest(growths: list[_Growth]) -> Onset:
    """Choose among the tensors that grew.

    A noisy tensor's bend may be early by chance, so the surest start is that of the tensor whose
    growth was clear first. Of those that start about then, the first to be computed is named, since
    it may have caused the others.
    """
    clear_step, _, surest = min(growths)
    margin = clear_step - surest.step
    alike = [growth for growth in growths if abs(growth.onset.step - surest.step) < margin]
    return min(alike, key=lambda growth: growth.first_row).onset


def _ends(timeline: Timeline) -> list[float]:
    """Return the steps that growth may have led up to.

    These are the first failure, and the one that the run never recovered from, since a loss
    scaler's early overflows are routine. If it did recover, its last step stands for that.
    """
    steps = np.unique(timeline.step[~np.isnan(timeline.step)])
    alerted = [alert.step for _, alert in timeline.alerts if alert.is_finding]
    failures = np.union1d(timeline.step[timeline.failed & ~np.isnan(timeline.step)], alerted)
    last_sound = np.setdiff1d(steps, failures).max(initial=-np.inf)
    final = failures[failures > last_sound][:1].tolist() or [last_sound]
    return list(dict.fromkeys([*failures[:1].tolist(), *final]))


def _growths(timeline: Timeline, side: int, end: float) -> list[_Growth]:
    """Return the tensors that grew up to the step `end`."""
    peaks = timeline.sides[side].peak
    rows = np.flatnonzero((peaks > 0) & (timeline.step <= end))
    if not len(rows):
        return []
    # One row for each tensor and step, the largest of its ranks, sorted by tensor and then step.
    cell = factorize(timeline.tensor[rows], timeline.step[rows])
    order = np.lexsort((-peaks[rows], cell))
    rows = rows[order[np.unique(cell[order], return_index=True)[1]]]
    steps, levels = timeline.step[rows], np.log10(peaks[rows])
    _, starts, lengths = np.unique(timeline.tensor[rows], return_index=True, return_counts=True)

    position, start = np.arange(len(rows)), np.repeat(starts, lengths)
    sums = np.cumsum(levels) - levels
    past = (sums - sums[start]) / np.maximum(position - start, 1)
    is_high = (levels >= past + _TENFOLD) & (position > start)
    lasts = starts + lengths - 1
    first_high = np.maximum.accumulate(np.where(is_high, 0, position))[lasts] + 1
    interval = (steps[lasts] - steps[starts]) / np.maximum(lengths - 1, 1)
    grown = (lasts - first_high + 1 >= _MIN_HIGH_STEPS) & (end - steps[lasts] <= 2 * interval)

    if not (peaks[rows[lasts[grown]]] > _LARGE).any():
        return []

    is_alerted = any(x.kind == "growth" and x.step <= end for _, x in timeline.alerts)
    found = []
    for i in sorted(np.flatnonzero(grown), key=lambda i: rows[first_high[i]])[:_MAX_FITS]:
        own, high = slice(starts[i], lasts[i] + 1), first_high[i] - starts[i]
        # One huge value must not outweigh the slow rise before it.
        rising = np.minimum(levels[own][: high + 1], past[first_high[i]] + _TENFOLD + _THREEFOLD)
        bend = _first_bend(steps[own][: high + 1], rising)
        if bend is None:  # it may have been growing since the log began
            bend, parts = _Bend(0, rising[-1], 0.0, 0.0), 4  # that is clear only once it is high
        else:
            parts = 2
        if levels[lasts[i]] < levels[own][: bend.at + 1].max() + _TENFOLD:
            continue
        if not (is_alerted or _keeps_pace(steps[own][bend.at :], levels[own][bend.at :], parts)):
            continue
        within = np.flatnonzero(rising[:-1] <= bend.level + 3 * bend.noise + 1e-6)
        clear = starts[i] + max(within.max(initial=0), bend.at) + 1
        row, last = rows[starts[i] + bend.at], rows[lasts[i]]
        onset = Onset(
            int(row),
            side,
            timeline.step[row],
            peaks[row],
            timeline.step[last],
            peaks[last],
            bend.at == 0,
        )
        found.append(_Growth(steps[clear], int(rows[starts[i]]), onset))
    return found


def _keeps_pace(steps: HostArray, levels: HostArray, parts: int) -> bool:
    """Whether the series rises in its first part, and by at least half as much in every other."""
    rises = np.diff(np.interp(np.linspace(steps[0], steps[-1], parts + 1), steps, levels))
    return bool(rises[0] > 0 and rises.min() >= rises[0] / 2)


def _first_bend(steps: HostArray, levels: HostArray) -> _Bend | None:
    """Return where the rise at the end of a series began."""
    size = len(levels)
    rise = size - 1 - np.flatnonzero(levels <= levels[-1] - _THREEFOLD).max(initial=0)
    window = max(_WINDOW_PER_RISE * int(rise), _MIN_WINDOW)
    while (bend := _fit(steps, levels, max(size - window, 0), size)) is None and window < size:
        window *= 2
    if bend is None:
        return None
    # A slow growth often ends in a blow-up, which is the sharper bend but not the first.
    while True:
        window = 2 * _WINDOW_PER_RISE * max(size - bend.at, _MIN_WINDOW)
        earlier = _fit(steps, levels, max(bend.at - window, 0), bend.at + 1)
        if earlier is None or earlier.rise < max(_THREEFOLD, 4 * earlier.noise):
            return bend
        bend = earlier


def _fit(steps: HostArray, levels: HostArray, start: int, stop: int) -> _Bend | None:
    """Fit two joined lines to part of a series by least squares. Return the bend if it is upward.

    The model is a straight line plus a multiple of the ramp ``max(t - t[k], 0)``. With the line
    projected out of the levels and the ramps, the best ``k`` is that whose ramp explains the most.
    All the sums over a ramp are sums over a suffix, so every ``k`` is tried in linear time.
    """
    if stop - start < 3:
        return None
    t, y = steps[start:stop] - steps[start:stop].mean(), levels[start:stop]
    slope = (t @ y) / (t @ t)
    residual = y - y.mean() - slope * t

    def after(values: HostArray) -> HostArray:
        return np.cumsum(values[::-1])[::-1][1:-1]

    knot, n = t[1:-1], after(np.ones(len(t)))
    ramp_sum = after(t) - n * knot
    ramp_dot_t = after(t * t) - knot * after(t)
    ramp_norm = ramp_dot_t - knot * ramp_sum - ramp_sum**2 / len(t) - ramp_dot_t**2 / (t @ t)
    ramp_dot_y = after(residual * t) - knot * after(residual)
    change = np.maximum(ramp_dot_y, 0) / np.maximum(ramp_norm, 1e-9)  # of the slope, at each knot
    k = int((change * ramp_dot_y).argmax())

    before = slope - change[k] * ramp_dot_t[k] / (t @ t)
    if before + change[k] <= 0 or before > _SLOPE_RATIO * (before + change[k]):
        return None
    if _RISE_PER_BASELINE * (start + k + 1) < len(t) - k:
        return None
    level = y.mean() - change[k] * ramp_sum[k] / len(t) + before * knot[k]
    noise = np.sqrt(max(residual @ residual - change[k] * ramp_dot_y[k], 0) / len(t))
    return _Bend(start + k + 1, level, noise, (before + change[k]) * (t[-1] - knot[k]))
