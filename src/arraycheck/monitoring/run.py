"""The record of a training run, whatever its library: counts, rules, alerts and what is raised."""

import dataclasses
import math
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..core import formatting
from ..reporting import pending, steps
from ..reporting.errors import NonFiniteError
from ..reporting.options import resolve
from . import alerts
from .alerts import Alert, Failure
from .growth import Growth, Peak, Trend
from .loss_scale import Overflows
from .outputs import ACTIVATION, GRADIENT, OBSERVED, WEIGHT, Outputs
from .spikes import Spike, Spikes
from .summaries import Summary

MAX_SKIPS_IN_A_ROW = 50
_STATE_FORMAT = 1
_SUBJECTS = {
    ACTIVATION: "the output of {}",
    GRADIENT: "the gradient of {}",
    WEIGHT: "the weight {}",
    OBSERVED: "{}",
}


@dataclasses.dataclass
class Figures:
    """What was measured in one step."""

    series: dict[str, float] = dataclasses.field(default_factory=dict)  # watched for spikes
    scalars: dict[str, float] = dataclasses.field(default_factory=dict)  # only logged
    # By what they are to the step, and then by name. Only every so many steps have these.
    arrays: dict[str, dict[str, Summary]] = dataclasses.field(default_factory=dict)
    is_comparable: bool = True  # whether its series can be held against those of other steps

    def add_arrays(self, role: str, summaries: Mapping[str, Summary]) -> None:
        """Add arrays of one kind."""
        self.arrays.setdefault(role, {}).update(summaries)


class Raised(NamedTuple):
    """Stands for an error among the batches that a generator yields."""

    error: NonFiniteError


class Run:
    """One monitor's counts and history."""

    def __init__(self, outputs: Outputs, *, raises: bool, every: int) -> None:
        self.outputs, self.raises, self.every = outputs, raises, every
        self.step = self.skipped = 0
        self.skips_in_a_row = 0
        self.alerts: list[Alert] = []
        self.overflows = Overflows()
        self.has_held = False  # a failure is waiting in `pending` to be raised
        self._spikes, self._growth = Spikes(), Growth()
        self._first_skip: Alert | None = None  # of those in a row

    def is_sampled(self) -> bool:
        """Whether the current step gets the costlier figures."""
        return self.step % self.every == 0

    def wants_records(self) -> bool:
        """Whether the current step's arrays get log lines, which need their full statistics."""
        return self.is_sampled() and resolve(None).output_dir is not None

    def record(self, step: int, figures: Figures, *, failed: bool) -> None:
        """Apply the rules to a step's figures, and log them."""
        options = resolve(None)
        if options.output_dir is not None:
            arrays = [
                (role, one) for role, named in figures.arrays.items() for one in named.values()
            ]
            self.outputs.records(
                [(r, one.stats) for r, one in arrays if one.stats is not None], step, options
            )
        peaks = {
            (role, name): Peak(one.peak, one.dtype)
            for role, named in figures.arrays.items()
            for name, one in named.items()
            if role in _SUBJECTS and not one.bad and one.dtype.startswith(("float", "bfloat"))
        }
        if not failed:
            self.skips_in_a_row = 0
            if figures.is_comparable and (spikes := self._spikes.add(figures.series)):
                self.warn(alerts.SPIKE, step, spikes[0].name, _describe_spikes(spikes))
            if peaks and (trends := self._growth.add(step, peaks)):
                self.warn(alerts.GROWTH, step, trends[0].key[1], _describe_trends(trends))
        scalars = figures.series | figures.scalars | {"skipped": self.skipped}
        for (role, _), peak in peaks.items():
            scalars[f"max_{role}"] = max(scalars.get(f"max_{role}", 0), peak.value)
        self.outputs.scalars(scalars, step)

    def count_skip(self) -> None:
        """Count a step whose update was not made."""
        self.skipped += 1
        self.skips_in_a_row += 1

    def fail(
        self, failure: Failure, *, is_new: bool = True, shown: bool = False
    ) -> NonFiniteError | None:
        """Report a failed step that has been counted. Return the error to raise, if there is one.

        If it is not `is_new`, it is part of an event that has had its alert. One that is raised
        is not also said on the console, unless it is to be `shown`.
        """
        alert = failure.to_alert()
        if self.skips_in_a_row <= 1 or self._first_skip is None:
            self._first_skip = alert
        text = str(alert)
        stops = not self.raises and self.skips_in_a_row >= MAX_SKIPS_IN_A_ROW
        if stops:
            alert = dataclasses.replace(alert, origin=self._first_skip.origin)
            text = (
                f"{alerts.heading(alert.step, alert.rank)}: the last {self.skips_in_a_row} steps "
                f"were all skipped, so this run is no longer training. The first was:\n\n"
                f"{self._first_skip}"
            )
        if is_new:
            self.add(alert, shown=shown or not (self.raises or stops))
        if not (self.raises or stops):
            return None
        error = NonFiniteError(text, failure.stats)
        error.step, error.rank, error.origin = alert.step, alert.rank, alert.origin
        return error

    def hold(self, error: NonFiniteError, note: str) -> None:
        """Keep an error that cannot be raised now, for the next call or the program's exit."""
        self.has_held = True
        pending.hold(error, note, threading.get_ident())

    def raise_held(self) -> None:
        """Raise the error that was held, unless a check has raised it since."""
        if self.has_held:
            try:
                pending.deliver()
            finally:
                self.has_held = False

    def add(self, alert: Alert, *, shown: bool) -> None:
        """List an alert, and log it."""
        self.alerts.append(alert)
        self.outputs.alert(alert, resolve(None), shown=shown)

    def warn(self, kind: str, step: int, name: str, what: str) -> None:
        """Give an alert that drops no step."""
        rank = steps.rank()
        message = formatting.printable(f"{alerts.heading(step, rank)}: {what}")
        self.add(Alert(kind, step, name, rank, message), shown=True)

    def state(self) -> dict[str, Any]:
        """Return what `restore` takes, in types that JSON has."""
        counts = {name: getattr(self, name) for name in ("step", "skipped", "skips_in_a_row")}
        rules = {"spikes": self._spikes.state(), "growth": self._growth.state()}
        return {"format": _STATE_FORMAT, **counts, **rules, "overflows": self.overflows.state()}

    def restore(self, state: Any) -> None:
        """Go on from a saved state. If that is not valid, raise and change nothing."""
        try:
            if state["format"] != _STATE_FORMAT:
                msg = f"it has format {state['format']!r}, which needs a newer arraycheck"
                raise ValueError(msg)
            counts = [int(state[name]) for name in ("step", "skipped", "skips_in_a_row")]
            rules = Spikes.restore(state["spikes"]), Growth.restore(state["growth"])
            self.overflows = Overflows.restore(state["overflows"])
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            why = f"it has no {error}" if isinstance(error, KeyError) else error
            msg = f"this is not what Monitor.state_dict returns: {why}"
            raise ValueError(msg) from None
        self.step, self.skipped, self.skips_in_a_row = counts
        self._spikes, self._growth = rules


def _describe_spikes(spikes: list[Spike]) -> str:
    number = formatting.number
    return "; ".join(
        f"{name} spiked to {number(value)}, from about {number(usual)}"
        for name, value, usual in spikes
    )


def _describe_trends(trends: list[Trend]) -> str:
    steps_left, (role, name), peak, limit, doubling = trends[0]
    others = formatting.count(len(trends) - 1, "other tensor grows", "other tensors grow")
    return (
        f"{_SUBJECTS[role].format(name)} has reached {formatting.number(peak.value)} and doubles "
        f"every {formatting.count(math.ceil(doubling), 'step')}. At that rate it passes "
        f"{formatting.number(limit)}, the limit of {peak.dtype}, in about "
        f"{formatting.count(steps_left, 'step')}{f'; {others} too' if trends[1:] else ''}"
    )
