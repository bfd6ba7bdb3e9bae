"""The few figures that a monitor needs of each array, taken without waiting for a device.

The native kernels give the full statistics in the same single pass, so their results are used as
they are. Where there is no such kernel, the full statistics take many launches for each array. A
library then has a `Part` of its own, which takes only a `Summary`, of all its arrays at once.
"""

import abc
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..adapters.measure import open_leaves
from ..core.measurement import Group
from ..core.partial import INF, NAN, Partial
from ..core.readings import Need
from ..core.stats import Stats


class Summary(NamedTuple):
    """One array. Its figures mean nothing if it is `bad`."""

    bad: str | None  # "NaN" or "Inf"
    dtype: str
    size: int
    peak: float  # the largest magnitude
    norm: float
    mean: float  # it may be NaN, unless means were asked for
    stats: Stats | None = None

    @classmethod
    def of_figures(cls, dtype: str, size: int, peak: float, norm: float, mean: float) -> "Summary":
        """Make one from a device's reductions.

        A sum of squares is NaN exactly if an element is, even on a device whose maximum drops a
        NaN. It may overflow where no element is infinite, which only the maximum tells.
        """
        bad = "NaN" if math.isnan(norm) else None if math.isfinite(peak) else "Inf"
        return cls(bad, dtype, size, peak, norm if math.isfinite(norm) else peak, mean)


class Part(abc.ABC):
    """Arrays that are read together."""

    def is_ready(self) -> bool:
        """Whether the other methods would return without waiting."""
        return True

    @abc.abstractmethod
    def read(self) -> dict[str, Summary]:
        """Return the summary of each array, by its name."""

    def is_finite(self) -> bool:
        """Whether no array has a NaN or Inf."""
        return not any(summary.bad for summary in self.read().values())

    def norm(self) -> float:
        """Return the norm of all the arrays together."""
        return math.hypot(*(summary.norm for summary in self.read().values()))


class Measured(Part):
    """Arrays whose full statistics are being taken. The totals need no loop over them."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def is_ready(self) -> bool:
        return self._group.reading.is_ready()

    def read(self) -> dict[str, Summary]:
        names, descriptions, _, reading = self._group
        found = zip(names, descriptions, reading.partials(), strict=True)
        return {name: _summary(Stats(name, one, partial), partial) for name, one, partial in found}

    def is_finite(self) -> bool:
        return not self._group.reading.finds(NAN | INF)

    def norm(self) -> float:
        return self._group.reading.total().norm()


def _summary(s: Stats, partial: Partial) -> Summary:
    bad = "NaN" if s.num_nan else "Inf" if s.num_inf else None
    peak = max(-partial.min, partial.max) if partial.terms else 0.0
    return Summary(bad, str(s.dtype), s.size, peak, s.norm, s.mean, s)


def measure(arrays: Mapping[str, Any]) -> list[Part]:
    """Begin to take the full statistics of arrays of any library."""
    if not arrays:
        return []
    opened = open_leaves(dict(arrays), None, skip_unknown=None, need=Need.FIGURES_LATER)
    if opened.tracer() is not None:
        msg = "a monitor needs values, so call observe outside jit, on what the step returns"
        raise TypeError(msg)
    return [Measured(group) for group in opened.start().groups]


class Summaries:
    """Named arrays that are being read."""

    def __init__(self, parts: Iterable[Part] = (), order: Sequence[str] = ()) -> None:
        self.parts, self._order = list(parts), order

    def is_ready(self) -> bool:
        """Whether the other methods would return without waiting."""
        return all(part.is_ready() for part in self.parts)

    def is_finite(self) -> bool:
        """Whether no array has a NaN or Inf."""
        return all(part.is_finite() for part in self.parts)

    def norm(self) -> float:
        """Return the norm of all the arrays together."""
        return math.hypot(*(part.norm() for part in self.parts))

    def read(self) -> dict[str, Summary]:
        """Return the summary of each array, in the order in which they were given."""
        found = {name: one for part in self.parts for name, one in part.read().items()}
        return {name: found[name] for name in self._order if name in found}

    def bad(self) -> dict[str, Summary]:
        """Return those that have a NaN or Inf."""
        return {} if self.is_finite() else {k: one for k, one in self.read().items() if one.bad}
