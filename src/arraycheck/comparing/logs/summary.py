"""The summary of one run's log, for ``arraycheck report``."""

from pathlib import Path

import numpy as np

from ...core.blocks import HostArray
from ...core.dtypes import DTYPES, limits
from ...core.formatting import count, number, printable
from ...logs.columns import Log, execution_order, factorize
from ...logs.format import OVERFLOW, Record
from ..thresholds import SideFacts


def steps_text(steps: HostArray) -> list[str]:
    """Write ``steps 0 to 9`` as a list of one phrase, which is empty if no step is known."""
    steps = steps[~np.isnan(steps)]
    if not len(steps):
        return []
    low, high = int(steps.min()), int(steps.max())
    return [f"step {low}" if low == high else f"steps {low} to {high}"]


def incompleteness(log: Log) -> str:
    """Say how much there is of a log that has gaps."""
    lost = log.remarks.lost_findings
    state = f"has lost {count(lost, 'finding')}" if lost else "is incomplete"
    extent = " of ".join([count(len(log), "record"), *steps_text(log["step"])])
    return f"{log.path} {state}: only {extent} could be read"


class Summary:
    """A run: its records in the order of execution, its first finding, and its tallies."""

    def __init__(self, path: Path) -> None:
        self.log = log = Log(path)
        self.order = execution_order(factorize(log.launcher_rank, log.file), log["step"])
        self.failure_alert = next((alert for alert in log.alerts if alert.is_finding), None)
        found = log["finding"] != 0
        self.first = self._first(found)
        self.first_non_finite = self._first(log.is_non_finite())
        self.allowed = int(((log["num_nan"] + log["num_inf"] > 0) & ~log.is_non_finite()).sum())
        self.findings_by_op = self._tally("finding", np.flatnonzero(found))
        self.calls_by_op = self._tally("dtype", self.order)

    def _first(self, chosen: HostArray) -> tuple[int, Record] | None:
        """Return the position in the order of execution, and the record, of the first chosen."""
        if not chosen.any():
            return None
        index = int(chosen[self.order].argmax())
        (record,) = self.log.records(self.order[[index]])
        return (index, record) if record else None

    def _tally(self, field: str, rows: HostArray) -> dict[str | None, dict[str, int]]:
        """Count records by operation, and then by a field."""
        words = self.log.vocabulary.values
        pairs = self.log["op"][rows].astype(np.int64) * len(words) + self.log[field][rows]
        tally: dict[str | None, dict[str, int]] = {}
        kinds, counts = np.unique(pairs, return_counts=True)
        for kind, n in zip(kinds.tolist(), counts.tolist(), strict=True):
            op, value = divmod(kind, len(words))
            tally.setdefault(words[op], {})[str(words[value])] = n
        return tally

    @staticmethod
    def reason(r: Record) -> str:
        """Say what a record's finding is."""
        described = SideFacts(r.dtype, r.size, r.num_nan, r.num_inf, 0, (r.max, r.min))
        if r.finding == OVERFLOW:
            text = f"{r.dtype} values reach {number(described.peak)}"
            if r.target in DTYPES:
                text += f", and {r.target} ends at {number(limits(DTYPES[r.target]).largest)}"
        else:
            text = f"{described.bad} in {count(r.size, f'{r.dtype} value')}"
            if r.first_bad:
                text += f", first at {list(r.first_bad)}"
        return printable(text)
