"""The rule for a spike in a series such as the loss or the gradient norm.

A value is compared with the median of the last steps, in units of how far their 90th percentile
lies above it. Unlike a mean and a deviation, neither moves for a few outliers, so one spike does
not hide the next. The comparison is of logarithms, since these series vary by factors, unless the
series has been zero or negative, as a log-likelihood may be.

The constants were tuned on the curves of benchmarks/alerts.py.
"""

import bisect
import collections
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

_WINDOW = 128
_ARMED_AT = 24  # values
_CALM_STEPS = 3  # in a row, which end an event
_NEW_LEVEL_AFTER = 24  # steps above the threshold in a row


class _Threshold(NamedTuple):
    """How far above the median a spike is. It must be both."""

    spreads: float  # twice as many if the values are not taken by their logarithms
    ratio: float  # since a smooth series has almost no spread


# One unusual batch moves a gradient's norm much further than it does the loss.
_OF_LOSS, _OF_NORM = _Threshold(4.0, 1.3), _Threshold(3.0, 5.0)


class Spike(NamedTuple):
    """A value, and the median that it is far above."""

    name: str
    value: float
    usual: float


class _Series:
    """The last values of one series, both in order of time and sorted."""

    def __init__(self, values: Iterable[float] = (), high: Iterable[float] = ()) -> None:
        self.recent = collections.deque(values)
        self._sorted = sorted(self.recent)
        self.high = list(high)  # the last values, as far back as all were above the threshold

    def median(self) -> float:
        return self._sorted[len(self._sorted) // 2]

    def add(self, value: float, threshold: _Threshold) -> bool:
        """Add a value, and return whether it is above the threshold."""
        is_high = len(self.recent) >= _ARMED_AT and self._is_high(value, threshold)
        self.high = [*self.high, value] if is_high else []
        if len(self.high) == _NEW_LEVEL_AFTER:
            # A window that held both levels would have a spread that hides every spike.
            self.recent, self._sorted, self.high = (
                collections.deque(self.high),
                sorted(self.high),
                [],
            )
        elif len(self.high) <= 1:  # so would one that held the whole of a long spike
            if len(self.recent) == _WINDOW:
                del self._sorted[bisect.bisect_left(self._sorted, self.recent.popleft())]
            self.recent.append(value)
            bisect.insort(self._sorted, value)
        return is_high

    def _is_high(self, value: float, threshold: _Threshold) -> bool:
        ordered = self._sorted
        median, upper = self.median(), ordered[len(ordered) * 9 // 10]
        if value <= upper:
            return False
        if ordered[0] > 0:
            rise = math.log(value) - math.log(median)
            spread = math.log(upper) - math.log(median)
            return rise > max(threshold.spreads * spread, math.log(threshold.ratio))
        # A series that is nearly always zero has no scale by which to judge.
        least = max(2 * threshold.spreads * (upper - median), (threshold.ratio - 1) * abs(median))
        return 0 < least < value - median


class Spikes:
    """Finds spikes in several series. Those that overlap in time are one event."""

    def __init__(self) -> None:
        self._series: dict[str, _Series] = {}
        self._calm = _CALM_STEPS

    def add(self, values: Mapping[str, float]) -> list[Spike]:
        """Add the values of one step. Return the spikes among them, if they begin an event."""
        found = []
        for name, value in values.items():
            if name not in self._series:
                self._series[name] = _Series()
            series = self._series[name]
            usual = series.median() if series.recent else math.nan
            threshold = _OF_NORM if "norm" in name else _OF_LOSS
            if math.isfinite(value) and series.add(value, threshold):
                found.append(Spike(name, value, usual))
        is_new = self._calm >= _CALM_STEPS
        self._calm = 0 if found else min(self._calm + 1, _CALM_STEPS)
        return found if is_new else []

    def state(self) -> dict[str, Any]:
        """Return what `restore` takes, in types that JSON has."""
        series = {name: [list(one.recent), list(one.high)] for name, one in self._series.items()}
        return {"series": series, "calm": self._calm}

    @classmethod
    def restore(cls, state: Mapping[str, Any]) -> "Spikes":
        """Return the rule as it was."""
        rule = cls()
        for name, (values, high) in state["series"].items():
            rule._series[name] = _Series(map(float, values[-_WINDOW:]), map(float, high))
        rule._calm = int(state["calm"])
        return rule
