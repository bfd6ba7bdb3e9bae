"""The rows of a run, or of a comparison, as the arrays that the page is made from."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...comparing.api import FINDINGS, Table
from ...comparing.logs.runs import RunTable
from ...comparing.logs.summary import Summary
from ...core.blocks import HostArray
from ...logs.alerts import LoggedAlert
from ...logs.columns import Log, factorize
from ...logs.format import NON_FINITE
from .tensors import Records, identify

_BOTH_NAN = len(FINDINGS)  # a code of `Timeline.finding`, after those of a comparison


class Magnitudes(NamedTuple):
    """One run's part of each row. NaN where it has none."""

    peak: HostArray
    typical: HostArray  # the root mean square, or for Paddle the size of the mean
    has_nan: HostArray
    has_inf: HostArray


class Timeline(NamedTuple):
    """Rows in the order of execution."""

    tensor: HostArray  # the same for an operation's output in every step and on every rank
    is_extra: HostArray  # which rows are of a pass that most steps lack, such as validation
    step: HostArray
    finding: HostArray  # 0, or a code for each kind of finding
    failed: HostArray  # which findings are a NaN or an Inf
    sides: list[Magnitudes]
    alerts: Sequence[tuple[str, LoggedAlert]]  # each with "a", "b", or "" for a single run


def _magnitudes(fields: Callable[..., HostArray], present: HostArray) -> Magnitudes:
    """Compute the magnitudes of rows, given a function from a field's name to a float64 column."""

    def magnitude(name: str) -> HostArray:
        column = fields(name)
        return np.where(present & np.isfinite(column), np.abs(column), math.nan)

    low, high, mean, norm = map(magnitude, ("min", "max", "mean", "norm"))
    nan, inf = fields("num_nan"), fields("num_inf")
    with np.errstate(all="ignore"):
        typical = np.where(np.isnan(norm), mean, norm / np.sqrt(fields("size") - nan - inf))
    return Magnitudes(np.fmax(low, high), typical, present & (nan > 0), present & (inf > 0))


def _of_log(log: Log, rows: HostArray) -> Magnitudes:
    return _magnitudes(lambda name: log[name][rows], rows >= 0)


def _identify(
    column: Callable[[Callable[[Log], HostArray]], HostArray], peak: HostArray, failed: HostArray
) -> tuple[HostArray, HostArray, HostArray]:
    """Return the first fields of a `Timeline`. `column` takes a log's column into row order."""

    def field(name: str) -> HostArray:
        return column(lambda log: log[name])

    records = Records(
        source=factorize(*map(field, ("op", "name", "phase", "filename", "lineno"))),
        stream=factorize(column(lambda log: log.launcher_rank), column(lambda log: log.file)),
        step=field("step"),
        shape=factorize(field("size"), field("shape")),
        is_backward=column(lambda log: log.equals("phase", "backward")),
        failed=failed,
        peak=peak,
    )
    return *identify(records), records.step


def of_run(summary: Summary) -> Timeline:
    """Return the timeline of one run."""
    log, rows = summary.log, summary.order
    side, failed = _of_log(log, rows), log.is_non_finite()[rows]
    tensors = _identify(lambda get: get(log)[rows], side.peak, failed)
    alerts = [("", alert) for alert in log.alerts]
    return Timeline(*tensors, log["finding"][rows], failed, [side], alerts)


def of_comparison(table: Table) -> Timeline:
    """Return the timeline of two runs, or of two checkpoints."""
    finding = np.where(table.both_nan, _BOTH_NAN, table.codes)
    failed = table.both_nan | (table.codes == FINDINGS.index(NON_FINITE))
    if isinstance(table, RunTable):
        (a, b), in_a, in_b = table.logs, table.in_a, table.in_b
        sides = [_of_log(a, in_a), _of_log(b, in_b)]
        tensors = _identify(
            lambda get: np.where(table.has_a, get(a)[in_a], get(b)[in_b]),
            np.where(table.has_a, sides[0].peak, sides[1].peak),
            failed,
        )
        return Timeline(*tensors, finding, failed, sides, table.alerts)

    everything = np.arange(len(finding))
    columns = table.columns(everything)
    with np.errstate(over="ignore"):  # of a longdouble
        sides = [
            _magnitudes(lambda name, side=side: np.array(columns[side][name], float), present)
            for side, present in (("a", table.has_a), ("b", table.has_b))
        ]
    no_steps = np.full(len(finding), math.nan)
    return Timeline(everything, np.zeros(len(finding), bool), no_steps, finding, failed, sides, ())
