"""The HTML page: one file, with its data as JSON that the scripts draw.

Names come from logs and checkpoints, and are untrusted, so none is ever parsed as markup. Text in
the HTML is escaped, and so is ``<`` in the JSON, which could otherwise end its script element. The
page's content security policy allows only our script, by its hash.
"""

import base64
import functools
import hashlib
import html
import json
import math
import string
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from ...comparing import messages
from ...comparing.api import Comparison
from ...comparing.logs.summary import Summary
from ...core.blocks import HostArray
from ...core.dtypes import DTYPES, limits
from ...core.formatting import number, printable
from ...logs.columns import Columns
from . import cells, ranges, timeline
from .onset import Onset, find_onset
from .timeline import Timeline

MAX_BYTES = 4_500_000  # of data. The rows of findings may pass it, since they are never merged.
_MAX_TENSORS = 32_000  # those without a finding, before any is merged
_MIN_TENSORS = 50
_MAX_TEXT, _MAX_LINE = 300, 1000  # characters of a cell, and of a line of the verdict
_MAX_NOTES = 50
_MAX_ALERTS = 500
_LIMITS = ("float16", "float8_e4m3fn", "float8_e5m2")
_STATES = ("sound", "findings", "unknown")  # by exit status
_SCRIPTS = ("data.js", "chart.js", "steps.js", "order.js", "table.js", "page.js")

_Cells = Callable[[HostArray], Columns]


def summary_page(summary: Summary, status: int) -> str:
    """Write the page of one run."""
    tables = messages.summary_tables(summary, 10 * messages.MAX_LISTED)
    return _page(
        f"Report on {summary.log.path}",
        [*messages.summary_verdict(summary), messages.summary_totals(summary)],
        status,
        timeline.of_run(summary),
        functools.partial(cells.of_run, summary),
        {"noun": "record", "sides": [str(summary.log.path)], "tables": tables},
        summary.log.remarks.gaps,
    )


def comparison_page(comparison: Comparison, paths: tuple[Path, Path], status: int) -> str:
    """Write the page of two runs."""
    table = comparison._table
    return _page(
        f"Comparison of {paths[0]} (a) with {paths[1]} (b)",
        [*messages.comparison_verdict(comparison), messages.comparison_totals(table)],
        status,
        timeline.of_comparison(table),
        functools.partial(cells.of_comparison, table),
        {"noun": table.noun, "sides": [f"a: {paths[0]}", f"b: {paths[1]}"], "tables": []},
        list(comparison.skipped),
    )


def _text(value: object, limit: int = _MAX_TEXT) -> Any:
    """Write a value, or each in a nest of lists, as short and printable text."""
    if isinstance(value, (list, tuple)):
        return [_text(item) for item in value]
    if not isinstance(value, str):
        return "" if value is None else number(value)
    half = limit // 2
    return printable(value if len(value) <= limit else f"{value[:half]}…{value[-half:]}")


def _json(data: object) -> str:
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _packed(column: list[Any]) -> object:
    """Write a column's texts, each distinct one once if most of them repeat."""
    texts = _text(column)
    codes = {text: code for code, text in enumerate(dict.fromkeys(texts))}
    if 2 * len(codes) > len(texts):
        return texts
    return {"texts": list(codes), "codes": [codes[text] for text in texts]}


def _table(
    rows: Timeline, cells_of: _Cells, kept: list[int]
) -> tuple[ranges.Selection, dict[str, Any]]:
    """Return the table, with tensors merged until it leaves the charts a third of `MAX_BYTES`."""
    limit = _MAX_TENSORS
    while True:
        selection = ranges.select(rows, limit, kept)
        chosen = selection.rows
        columns = cells_of(chosen)
        columns["pass"] = ["extra" if extra else None for extra in rows.is_extra[chosen].tolist()]
        table: dict[str, Any] = {
            "positions": (chosen + 1).tolist(),
            "groups": selection.group[chosen].tolist(),
            "found": (rows.finding[chosen] != 0).astype(int).tolist(),
            "groupSizes": selection.sizes.tolist(),
            "omitted": selection.omitted,
            "ranges": ranges.over_the_run(rows, selection),
            "columns": {
                name: _packed(column)
                for name, column in columns.items()
                if name in ("finding", "reason") or set(column) - {None}
            },
        }
        limit = min(limit, table["found"].count(0)) // 2
        if len(_json(table)) <= MAX_BYTES * 2 // 3 or limit < _MIN_TENSORS:
            return selection, table


def _growth(onset: Onset, columns: Columns, *, has_sides: bool) -> str:
    """Say where growth began. `columns` has the cells of the onset's row."""
    parts = [
        columns[name][0] for name in ("name", "operation", "kind", "source") if name in columns
    ]
    tensor = " · ".join(dict.fromkeys(filter(None, parts))) or "a tensor with no name"
    where = f" in {'ab'[onset.side]}" if has_sides else ""
    when = "is under way at" if onset.is_first_step else "begins near"
    return (
        f"Growth{where} {when} step {onset.step:.0f}, first seen in {tensor}, which goes from "
        f"{number(onset.peak)} to {number(onset.last_peak)} by step {onset.last_step:.0f}"
    )


def _events(
    rows: Timeline, selection: ranges.Selection, onset: Onset | None
) -> list[dict[str, Any]]:
    """Return what the timeline marks, in order of steps."""
    # If one row is both, the second label stands.
    firsts = {"first finding": rows.finding != 0, "first NaN or Inf": rows.failed}
    marked = {int(chosen.argmax()): label for label, chosen in firsts.items() if chosen.any()}
    places = [("finding", label, row) for row, label in marked.items()]
    if onset is not None:
        places.append(("onset", "growth begins", onset.row))
    events: list[dict[str, Any]] = [
        {"type": kind, "label": label, "step": rows.step[row], "position": row + 1}
        | {"group": int(selection.group[row])}
        for kind, label, row in places
        if not math.isnan(rows.step[row])
    ]
    for side, alert in messages.most_telling(rows.alerts, _MAX_ALERTS):
        whose = [side and f"in {side}", "" if alert.rank is None else f"on rank {alert.rank}"]
        label = " ".join(filter(None, [f"{alert.kind} alert", *whose]))
        texts = {"label": _text(label), "name": _text(alert.name), "message": _text(alert.message)}
        events.append(
            {"type": "failure" if alert.is_finding else "alert", "step": alert.step} | texts
        )
    return sorted(events, key=lambda event: event["step"])


def _page(
    title: str,
    verdict: list[str],
    status: int,
    rows: Timeline,
    cells_of: _Cells,
    facts: dict[str, Any],
    notes: list[str],
) -> str:
    """Fill in the template."""
    if len(notes) > _MAX_NOTES:
        notes = [*notes[:_MAX_NOTES], f"... and {len(notes) - _MAX_NOTES:,} more"]
    if len(rows.alerts) > _MAX_ALERTS:
        notes = [*notes, f"The page has {_MAX_ALERTS} of the alerts; --json gives every alert"]
    onset = find_onset(rows)
    if onset is not None:
        growth = _growth(onset, cells_of(np.array([onset.row])), has_sides=len(rows.sides) > 1)
        verdict = [*verdict[:-1], growth, verdict[-1]]
    selection, table = _table(rows, cells_of, [] if onset is None else [onset.row])
    events = _events(rows, selection, onset)
    data = {name: _text(value) for name, value in facts.items()} | table
    data["limits"] = {name: list(limits(DTYPES[name])[1:]) for name in _LIMITS}
    data["events"] = events
    # Steps stay single around the first event of each type, and not around every alert.
    focus = [event["step"] for event in events if "group" in event]
    for kind in ("failure", "alert"):
        focus += [event["step"] for event in events if event["type"] == kind][:1]
    room = max(MAX_BYTES - len(_json(data)), MAX_BYTES // 4)
    text = _json(data | ranges.over_steps(rows, selection, focus, room))

    def markup(tag: str, lines: list[str]) -> str:
        return "".join(f"<{tag}>{html.escape(_text(line, _MAX_LINE))}</{tag}>" for line in lines)

    def asset(name: str) -> str:
        return resources.files(__package__).joinpath(name).read_text("utf-8")

    script = "\n".join(map(asset, _SCRIPTS))
    return string.Template(asset("page.html")).substitute(
        title=html.escape(_text(title)),
        state=_STATES[status],
        verdict=markup("h1", verdict[:1]) + markup("p", verdict[1:]),
        notes=markup("li", notes),
        style=asset("page.css"),
        data=text,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
