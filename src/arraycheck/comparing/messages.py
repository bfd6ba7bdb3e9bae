"""The text of a comparison and of a run's summary, for the terminal and the HTML page."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..core.formatting import aligned, count, printable
from ..core.stats import Stats
from ..logs.alerts import LoggedAlert
from ..logs.format import NON_FINITE, Record
from .api import DRIFT, FINDINGS, Comparison, Row, Table
from .logs.runs import RunTable
from .logs.summary import Summary, steps_text
from .thresholds import percent

MAX_LISTED = 20
_EVERY_ROW = "--csv gives every row"
_ONLY_STATISTICS = "a log's extremes, means and norms do not show an error in a few elements"
_TRY_ACCURACY = "to find a line that loses digits, use arraycheck.accuracy(fn)(*args)"
_MAY_NOT_BE_FIRST = "lines are missing from the log, so there may have been an earlier finding"


def _location(x: Row | Record, source: Record | Stats | None) -> list[str]:
    """Write which tensor `x` is, and the device, source line and dump that `source` has."""
    parts = [x.op]
    if x.name:
        parts.append(f"tensor {x.name}")
    if x.phase == "backward":
        parts.append("backward")
    if x.step is not None:
        parts.append(f"step {x.step}")
    if x.rank is not None:
        parts.append(f"rank {x.rank}")
    if source is not None and source.device != "cpu":
        parts.append(source.device)
    lines = [", ".join(filter(None, parts))]
    if isinstance(source, Record):
        if source.filename:
            lines.append(f"at {source.filename}:{source.lineno}")
        if source.dump:
            lines.append(f"saved to {source.dump}")
    return [printable(line) for line in lines if line]


def _alert_details(alert: LoggedAlert) -> list[str]:
    parts = [alert.name and f"tensor {alert.name}", f"step {alert.step}"]
    if alert.rank is not None:
        parts.append(f"rank {alert.rank}")
    return [printable(", ".join(filter(None, parts))), printable(alert.message)]


def _row_details(row: Row) -> list[str]:
    reason = printable(row.reason) if row.reason else "both runs have NaN"
    return [*_location(row, row.a if row.b is None else row.b), reason]


def first_non_finite(table: Table) -> int | None:
    """Return the first row with a non-finite finding, or with NaN in both runs."""
    chosen = (table.codes == FINDINGS.index(NON_FINITE)) | table.both_nan
    return int(chosen.argmax()) if chosen.any() else None


def comparison_verdict(comparison: Comparison) -> list[str]:
    """Write the headline, and then its details."""
    table, first = comparison._table, comparison.first
    total = f"of {len(table.codes):,}"
    bad = first_non_finite(table)
    side, alert = next((pair for pair in table.alerts if pair[1].is_finding), ("", None))
    if first is None:
        if bad is not None:
            row = comparison.rows[bad]
            start = "The runs agree" if table.by_element else "No difference was seen"
            head = f"{start}, but both have NaN, first at {table.noun} {bad + 1:,} {total}"
            return [head, *_location(row, row.b)]
        if alert is not None:
            return [f"The monitor of {side} saw NaN or Inf", *_alert_details(alert)]
        return _verdict_without_findings(table)

    head = f"The runs part at {table.noun} {first.index + 1:,} {total}: {first.finding}"
    details = _row_details(first)
    if first.finding == DRIFT and table.has_two_precisions:
        details.append(_TRY_ACCURACY)
    # Runs often drift a little long before they fail, and the failure is what the reader came for.
    if bad is not None and first.finding != NON_FINITE:
        place = f"{table.noun} {bad + 1:,}"
        head += f"; NaN or Inf from {place}"
        details.append(f"{place}: {', '.join(_row_details(comparison.rows[bad]))}")
    elif bad is None and alert is not None:
        head += f"; the monitor of {side} saw NaN or Inf"
        details.append(f"the alert: {', '.join(_alert_details(alert))}")
    if isinstance(table, RunTable) and any(log.remarks.gaps for log in table.logs):
        details.append(_MAY_NOT_BE_FIRST)
    return [head, *details]


def _verdict_without_findings(table: Table) -> list[str]:
    """Claim what was seen: that elements agree, or only that statistics do, and in how much."""
    paired = int((table.has_a & table.has_b).sum())
    alone = len(table.codes) - paired
    pairs = count(paired, f"paired {table.noun}")
    if not paired:
        return ["Nothing could be compared"]
    if table.failures:
        steps = steps_text(table.paired_steps()) if isinstance(table, RunTable) else []
        return [
            f"Not all could be compared. No difference was seen in {' of '.join([pairs, *steps])}"
        ]
    claim = "The runs agree" if table.by_element else "The statistics match"
    if alone:
        head = f"{claim} in {pairs}; {alone:,} unpaired could not be compared"
    else:
        head = f"{claim} in {'all ' if paired > 1 else ''}{pairs}"
    return [head] if table.by_element else [head, _ONLY_STATISTICS, _TRY_ACCURACY]


def comparison_totals(table: Table) -> str:
    """Write how many rows there are of each kind."""
    paired = table.has_a & table.has_b
    parts = [f"{count(int(paired.sum()), table.noun)} paired"]
    for side, has in (("a", table.has_a), ("b", table.has_b)):
        if alone := int((has & ~paired).sum()):
            parts.append(f"{alone:,} only in {side}")
    if table.both_inf:
        parts.append(f"{table.both_inf:,} with Inf in both")
    if table.alerts:
        parts.append(count(len(table.alerts), "alert"))
    text = ", ".join(parts)
    tally = np.bincount(table.codes, minlength=len(FINDINGS)).tolist()
    kinds = [f"{n:,} {kind}" for kind, n in zip(FINDINGS, tally, strict=True) if kind and n]
    if kinds:
        return f"{text}; findings: {', '.join(kinds)}"
    if not paired.any():
        return text
    largest = float(np.nanmax(table.difference, initial=0))
    if table.by_element:
        return f"{text}; " + (
            f"the largest difference is {percent(largest)}" if largest else "no difference"
        )
    return f"{text}; " + (
        f"statistics differ by up to {percent(largest)}" if largest else "equal statistics"
    )


def comparison_lines(comparison: Comparison) -> list[str]:
    """Write the verdict, the findings, the alerts and the unpaired rows."""
    table = comparison._table
    head, *details = comparison_verdict(comparison)
    lines = [head, *(f"  {line}" for line in details), comparison_totals(table)]
    findings = comparison.findings
    if len(findings) > 1:
        rows = [
            [*_cells(row), str(row.finding), printable(str(row.reason))]
            for row in findings[:MAX_LISTED]
        ]
        lines += _listing([table.noun, *_NAMES, "finding", "why"], rows, len(findings))
    lines += _alert_listing(table.alerts)

    alone = np.flatnonzero(table.has_a != table.has_b)
    if len(alone):
        # If there are too many to list, those of one kind and one side share a line.
        kinds = 2 * table.kinds[alone].astype(np.int64) + table.has_b[alone]
        if len(alone) <= MAX_LISTED:
            kinds = alone
        _, firsts, counts = np.unique(kinds, return_index=True, return_counts=True)
        order = np.argsort(firsts)[:MAX_LISTED]
        rows = [
            [
                *_cells(row),
                "b" if row.a is None else "a",
                f"and {n - 1:,} more like it" if n > 1 else "",
            ]
            for row, n in zip(table.rows(alone[firsts[order]]), counts[order].tolist(), strict=True)
        ]
        unlisted = len(alone) - int(counts[order].sum())
        lines += _listing([table.noun, *_NAMES, "only in", ""], rows, len(rows) + unlisted)
    return lines


_NAMES = ("step", "rank", "operation", "name")


def _texts(*values: object) -> list[str]:
    return ["" if x is None else printable(str(x)) for x in values]


def _cells(row: Row) -> list[str]:
    return [f"{row.index + 1:,}", *_texts(row.step, row.rank, row.op, row.name)]


def most_telling(
    alerts: Sequence[tuple[str, LoggedAlert]], limit: int
) -> list[tuple[str, LoggedAlert]]:
    """Return at most `limit` alerts, in order: the first ones of each kind in each run.

    So a long series of warnings cannot crowd out the failure that follows it.
    """
    seen: Counter[tuple[str, str]] = Counter()
    turns = []
    for side, alert in alerts:
        seen[side, alert.kind] += 1
        turns.append((seen[side, alert.kind], not alert.is_finding))
    return [alerts[i] for i in sorted(sorted(range(len(alerts)), key=turns.__getitem__)[:limit])]


def _alert_listing(alerts: Sequence[tuple[str, LoggedAlert]]) -> list[str]:
    if not alerts:
        return []
    rows = [
        _texts(side, alert.step, alert.rank, alert.kind, alert.name, alert.message)
        for side, alert in most_telling(alerts, MAX_LISTED)
    ]
    header = ["run", "step", "rank", "alert", "name", "message"]
    return _listing(header, rows, len(alerts), "--json gives every alert")


def _listing(
    header: list[str], rows: list[list[str]], total: int, rest: str = _EVERY_ROW
) -> list[str]:
    """Write a table without its empty columns. Those of numbers align right."""
    used = [i for i in range(len(header)) if any(row[i] for row in rows)]
    cells = [[row[i] for i in used] for row in (header, *rows)]
    numeric = [
        all(c.replace(",", "").isdigit() or not c for c in col[1:])
        for col in zip(*cells, strict=True)
    ]
    lines = ["", *aligned(cells, [i for i, is_numeric in enumerate(numeric) if not is_numeric])]
    if total > len(rows):
        lines.append(f"... and {total - len(rows):,} more; {rest}")
    return lines


def summary_verdict(summary: Summary) -> list[str]:
    """Write the headline, and then its details."""
    log, alert = summary.log, summary.failure_alert
    if summary.first is not None:
        index, record = summary.first
        head = f"First finding at record {index + 1:,} of {len(log):,}: {record.finding}"
        lines = [head, *_location(record, record), summary.reason(record)]
        first_bad_step = None
        if summary.first_non_finite is not None:
            bad_index, bad = summary.first_non_finite
            first_bad_step = bad.step
            if bad_index != index:
                place = f"the first NaN or Inf is at record {bad_index + 1:,}"
                lines.append(", ".join([place, *_location(bad, bad)]))
        if alert is not None and (first_bad_step is None or alert.step < first_bad_step):
            lines.append(f"the monitor first saw NaN or Inf: {', '.join(_alert_details(alert))}")
    elif alert is not None:
        lines = ["The monitor saw NaN or Inf", *_alert_details(alert)]
    else:
        return [_summary_without_findings(summary)]
    return [*lines, _MAY_NOT_BE_FIRST] if log.remarks.gaps else lines


def _summary_without_findings(summary: Summary) -> str:
    log = summary.log
    records, alerts = count(len(log), "record"), count(len(log.alerts), "alert")
    if not len(log):
        return f"The log has {alerts} but no record, so no array was checked"
    if log.remarks.gaps:
        lost = log.remarks.lost_findings
        state = f"has lost {count(lost, 'finding')}" if lost else "is incomplete"
        extent = " of ".join([records, *steps_text(log["step"])])
        return f"The log {state}. There is no finding in the {extent} that could be read"
    return f"No findings in {records}" + (f", but the monitor gave {alerts}" if log.alerts else "")


def summary_totals(summary: Summary) -> str:
    """Write the size of a run."""
    parts = [count(len(summary.order), "record"), *steps_text(summary.log["step"])]
    ranks = len(np.unique(summary.log.launcher_rank))
    if ranks > 1:
        parts.append(count(ranks, "rank"))
    findings = int(np.count_nonzero(summary.log["finding"]))
    if findings or summary.failure_alert is None:  # "0 findings" would contradict the alert
        parts.append(count(findings, "finding"))
    if summary.log.alerts:
        parts.append(count(len(summary.log.alerts), "alert"))
    if summary.allowed:
        parts.append(f"{summary.allowed:,} with NaN or Inf that was allowed")
    return ", ".join(parts)


def summary_tables(
    summary: Summary, limit: int
) -> list[tuple[str, list[str], list[list[str]], int]]:
    """Return the title, header, first rows and number of rows of each table."""
    tables = []
    for title, tally in [
        ("Findings by operation", summary.findings_by_op),
        ("Calls by operation and dtype", summary.calls_by_op),
    ]:
        labels = sorted({label for counts in tally.values() for label in counts})[:MAX_LISTED]
        ordered = sorted(tally.items(), key=lambda item: -sum(item[1].values()))[:limit]
        rows = [
            [printable(op or "(none)"), *(f"{counts.get(label, 0):,}" for label in labels)]
            for op, counts in ordered
        ]
        if rows:
            tables.append((title, ["operation", *map(printable, labels)], rows, len(tally)))
    return tables


def summary_lines(summary: Summary) -> list[str]:
    """Write the verdict, the alerts and the tables."""
    head, *details = summary_verdict(summary)
    lines = [head, *(f"  {line}" for line in details), summary_totals(summary)]
    lines += _alert_listing([("", alert) for alert in summary.log.alerts])
    for title, header, rows, total in summary_tables(summary, 10 * MAX_LISTED):
        blank, *table = _listing(header, rows, total)
        lines += [blank, title, *table]
    return lines
