"""The rule for a tensor that is heading for the largest value of its dtype.

A line is fitted to the logarithm of each tensor's largest magnitude over its last samples, and is
extended to the limit. The fit is Theil and Sen's, the median of the slopes between all pairs, so a
single outlier or a step to a new level is no trend. Every tensor grows at the start of training, so
one counts only when it is already large.

The constants were tuned on the curves of benchmarks/alerts.py.
"""

import collections
import itertools
import math
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..core.dtypes import DTYPES, limits

_WINDOW = 8  # samples
_MIN_SAMPLES = 3
_HORIZON = 2000  # steps; an overflow that is further off than this is no alert
_MIN_RISE = 0.5  # doublings, over the window
# Large is the square root of the limit, from which on a product of two such values overflows. The
# wide types are taken to have diverged long before that.
_LARGE_AT_MOST = 2.0**24
_QUIET_SAMPLES = 2 * _WINDOW  # with no growth, which end an event

Key = tuple[str, str]  # what kind of tensor it is, and its name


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


class Growth:
    """Finds growing tensors. Those that grow at the same time are one event."""

    def __init__(self) -> None:
        self._samples: dict[Key, collections.deque[tuple[int, float]]] = {}  # steps and log2(peak)
        self._quiet = _QUIET_SAMPLES

    def add(self, step: int, peaks: Mapping[Key, Peak]) -> list[Trend]:
        """Add the sample of one step. If it begins an event, return the trends, worst first."""
        found = []
        for key, peak in peaks.items():
            if not (0 < peak.value < math.inf and DTYPES[peak.dtype].is_float):
                continue
            if key not in self._samples:
                self._samples[key] = collections.deque(maxlen=_WINDOW)
            samples = self._samples[key]
            while samples and samples[-1][0] >= step:  # the run has gone back to a checkpoint
                samples.pop()
            samples.append((step, math.log2(peak.value)))
            if (trend := _trend(key, peak, samples)) is not None:
                found.append(trend)
        is_new = self._quiet >= _QUIET_SAMPLES
        self._quiet = 0 if found else min(self._quiet + 1, _QUIET_SAMPLES)
        return sorted(found) if is_new else []

    def state(self) -> dict[str, Any]:
        """Return what `restore` takes, in types that JSON has."""
        samples = [[*key, list(map(list, pairs))] for key, pairs in self._samples.items()]
        return {"samples": samples, "quiet": self._quiet}

    @classmethod
    def restore(cls, state: Mapping[str, Any]) -> "Growth":
        """Return the rule as it was."""
        rule = cls()
        for kind, name, pairs in state["samples"]:
            samples = ((int(step), float(height)) for step, height in pairs)
            rule._samples[kind, name] = collections.deque(samples, _WINDOW)
        rule._quiet = int(state["quiet"])
        return rule


def _trend(key: Key, peak: Peak, samples: collections.deque[tuple[int, float]]) -> Trend | None:
    limit = float(limits(DTYPES[peak.dtype]).largest)
    if len(samples) < _MIN_SAMPLES or peak.value < min(math.sqrt(limit), _LARGE_AT_MOST):
        return None
    heights = [height for _, height in samples]
    # Two rises that end in a record: one jump is a spike or a new level, and may go no further.
    rises = [later - earlier for earlier, later in itertools.pairwise(heights)]
    total = heights[-1] - heights[0]
    if heights[-1] < max(heights) or total < _MIN_RISE or total - max(rises) < _MIN_RISE / 2:
        return None
    slopes = [(b - a) / (t - s) for (s, a), (t, b) in itertools.combinations(samples, 2)]
    slope = statistics.median(slopes)
    steps_left = (math.log2(limit) - heights[-1]) / slope if slope > 0 else math.inf
    if steps_left > _HORIZON:
        return None
    return Trend(max(round(steps_left), 1), key, peak, limit, 1 / slope)
