"""The rule for a tensor that is heading for the largest value of its dtype.

A line is fitted to the logarithm of each tensor's largest magnitude over its last samples, and is
extended to the limit. The fit is Theil and Sen's, the median of the slopes between all pairs, so a
single outlier or a step to a new level is no trend. Every tensor grows at the start of training, so
one counts only when it is already large.

The constants were tuned on the curves of benchmarks/alerts.py.
"""

import collections
import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..core.dtypes import DTYPES, limits

_WINDOW = 8  # samples
_STRIDES = (1, 8, 64)  # there is a window of every sample, and sparser ones for slow growth
_MIN_SAMPLES = 3
_HORIZON = 2000  # steps; an overflow that is further off than this is no alert
_MIN_RISE = 0.5  # doublings, over the window
_MAX_RISE = 16  # doublings, in one sample; more is an outlier
# Large is the square root of the limit, from which on a product of two such values overflows. The
# wide types are taken to have diverged long before that.
_LARGE_AT_MOST = 2.0**24
_QUIET_SAMPLES = 2 * _WINDOW  # with no growth, which end an event

Key = tuple[str, str]  # what kind of tensor it is, and its name
Sample = tuple[int, float]


class Peak(NamedTuple):
    """The largest magnitude in a tensor."""

    value: float
    dtype: str


class Trend(NamedTuple):
    """A tensor that grows."""

    steps_left: int
    key: Key
    peak: Peak
    limit: float
    doubling: float  # in steps


@dataclasses.dataclass
class _History:
    """One tensor's samples, each a step and the logarithm of the peak."""

    windows: list[list[Sample]] = dataclasses.field(default_factory=lambda: [[] for _ in _STRIDES])
    count: int = 0
    reported_at: float | None = None  # the height at which it was found to grow

    def add(self, step: int, height: float) -> None:
        for window, stride in zip(self.windows, _STRIDES, strict=True):
            while window and window[-1][0] >= step:  # the run has gone back to a checkpoint
                window.pop()
            if self.count % stride == 0:
                window.append((step, height))
                del window[:-_WINDOW]
        self.count += 1
        if self.reported_at is not None and height < self.reported_at - 1:
            self.reported_at = None


class Growth:
    """Finds growing tensors. Those that grow at the same time are one event."""

    def __init__(self) -> None:
        self._histories: dict[Key, _History] = collections.defaultdict(_History)
        self._quiet = _QUIET_SAMPLES

    def add(self, step: int, peaks: Mapping[Key, Peak]) -> list[Trend]:
        """Add the sample of one step. If it begins an event, return the trends, worst first."""
        found, is_growing = [], False
        for key, peak in peaks.items():
            if not 0 < peak.value < math.inf:
                continue
            history, height = self._histories[key], math.log2(peak.value)
            history.add(step, height)
            if peak.value < min(math.sqrt(_limit(peak.dtype)), _LARGE_AT_MOST):
                continue
            windows = ([x for x in window if x[0] < step] for window in history.windows)
            trends = (_trend(key, peak, [*earlier, (step, height)]) for earlier in windows)
            if (trend := next(filter(None, trends), None)) is not None:
                is_growing = True
                if history.reported_at is None:
                    history.reported_at = height
                    found.append(trend)
        is_new = self._quiet >= _QUIET_SAMPLES
        self._quiet = 0 if is_growing else min(self._quiet + 1, _QUIET_SAMPLES)
        return sorted(found) if is_new else []

    def state(self) -> dict[str, Any]:
        """Return what `restore` takes, in types that JSON has."""
        tensors = [
            [*key, [list(map(list, x)) for x in one.windows], one.count, one.reported_at]
            for key, one in self._histories.items()
        ]
        return {"tensors": tensors, "quiet": self._quiet}

    @classmethod
    def restore(cls, state: Mapping[str, Any]) -> "Growth":
        """Return the rule as it was."""
        rule = cls()
        for kind, name, saved, count, at in state["tensors"]:
            pairs = zip(saved, _STRIDES, strict=True)
            windows = [[(int(step), float(height)) for step, height in x] for x, _ in pairs]
            rule._histories[kind, name] = _History(windows, int(count), at and float(at))
        rule._quiet = int(state["quiet"])
        return rule


@functools.cache
def _limit(dtype: str) -> float:
    return float(limits(DTYPES[dtype]).largest)


def _trend(key: Key, peak: Peak, samples: list[Sample]) -> Trend | None:
    limit = _limit(peak.dtype)
    if len(samples) < _MIN_SAMPLES:
        return None
    heights = [height for _, height in samples]
    # Two rises that end in a record: one jump is a spike or a new level, and may go no further.
    rises = [later - earlier for earlier, later in itertools.pairwise(heights)]
    total = heights[-1] - heights[0]
    if heights[-1] < max(heights) or total < _MIN_RISE or total - max(rises) < _MIN_RISE / 2:
        return None
    if rises[-1] > _MAX_RISE:
        return None
    slopes = [(b - a) / (t - s) for (s, a), (t, b) in itertools.combinations(samples, 2)]
    slope = statistics.median(slopes)
    steps_left = (math.log2(limit) - heights[-1]) / slope if slope > 0 else math.inf
    if steps_left > _HORIZON:
        return None
    return Trend(max(round(steps_left), 1), key, peak, limit, 1 / slope)
