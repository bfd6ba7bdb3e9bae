"""The HTML page: one file, with its data as JSON that ``page.js`` draws.

Names come from logs and checkpoints, and are untrusted, so none is ever parsed as markup. Text in
the HTML is escaped, and so is ``<`` in the JSON, which could otherwise end its script element. The
page's content security policy allows only our script, by its hash.
"""

import base64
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
from ...comparing.thresholds import percent
from ...core.blocks import HostArray
from ...core.dtypes import DTYPES, limits
from ...core.formatting import number, printable
from . import ranges

MAX_BYTES = 4_500_000
MAX_TENSORS = 8000
_MAX_TEXT = 300
_MAX_NOTES = 50
_LIMITS = ("float16", "float8_e4m3fn", "float8_e5m2")
_STATES = ("sound", "findings", "unknown")  # by exit status

# A row's finding and its reason, and then the cells of each column by its heading.
_Cells = tuple[list[Any], list[Any], dict[str, list[Any]]]


def summary_page(summary: Summary, status: int) -> str:
    """Write the page of one run."""

    def cells(rows: HostArray) -> _Cells:
        c = summary.log.columns(summary.order[rows])
        records = summary.log.records(summary.order[rows])
        reasons = [summary.reason(r) if r and r.finding else None for r in records]
        figures = {name: c[name] for name in ("dtype", "size", "min", "max", "mean")}
        return c["finding"], reasons, {**_where(c), **figures, "zeros": c["num_zero"], **_source(c)}

    tables = messages.summary_tables(summary, 10 * messages.MAX_LISTED)
    return _page(
        f"Report on {summary.log.path}",
        [*messages.summary_verdict(summary), messages.summary_totals(summary)],
        status,
        ranges.timeline_of_run(summary),
        cells,
        {"noun": "record", "sides": [str(summary.log.path)], "tables": tables},
        summary.log.remarks.gaps,
    )


def comparison_page(comparison: Comparison, paths: tuple[Path, Path], status: int) -> str:
    """Write the page of two runs."""
    table = comparison._table

    def cells(rows: HostArray) -> _Cells:
        c = table.columns(rows)
        columns = _where(c)
        for side in "ab":
            columns |= {f"{side} {name}": c[side][name] for name in ("dtype", "min", "max")}
        columns["difference"] = [None if d is None else percent(d) for d in c["difference"]]
        if "filename" in c["a"]:
            pairs = zip(_source(c["a"])["source"], _source(c["b"])["source"], strict=True)
            columns["source"] = [y or x for x, y in pairs]
        states = np.select(
            [table.both_nan[rows], ~table.has_b[rows], ~table.has_a[rows]],
            ["NaN in both", "only in a", "only in b"],
            "",
        )
        findings = [x or y for x, y in zip(c["finding"], states.tolist(), strict=True)]
        return findings, c["reason"], columns

    return _page(
        f"Comparison of {paths[0]} (a) with {paths[1]} (b)",
        [*messages.comparison_verdict(comparison), messages.comparison_totals(table)],
        status,
        ranges.timeline_of_comparison(table),
        cells,
        {"noun": table.noun, "sides": [f"a: {paths[0]}", f"b: {paths[1]}"], "tables": []},
        list(comparison.skipped),
    )


def _where(c: dict[str, Any]) -> dict[str, list[Any]]:
    phases = [None if phase == "forward" else phase for phase in c["phase"]]
    named = {"operation": c["op"], "name": c["name"], "phase": phases}
    return {"step": c["step"], "rank": c["rank"], **named}


def _source(c: dict[str, Any]) -> dict[str, list[Any]]:
    lines = zip(c["filename"], c["lineno"], strict=True)
    return {"source": [file and f"{file.rpartition('/')[2]}:{line}" for file, line in lines]}


def _text(value: object) -> Any:
    """Write a value, or each in a nest of lists, as short and printable text."""
    if isinstance(value, (list, tuple)):
        return [_text(item) for item in value]
    if not isinstance(value, str):
        return "" if value is None else number(value)
    half = _MAX_TEXT // 2
    return printable(value if len(value) <= _MAX_TEXT else f"{value[:half]}…{value[-half:]}")


def _page(
    title: str,
    verdict: list[str],
    status: int,
    timeline: ranges.Timeline,
    cells: Callable[[HostArray], _Cells],
    facts: dict[str, Any],
    notes: list[str],
) -> str:
    """Fill in the template, halving the number of tensors until the data fits `MAX_BYTES`."""
    if len(notes) > _MAX_NOTES:
        notes = [*notes[:_MAX_NOTES], f"... and {len(notes) - _MAX_NOTES:,} more"]
    shared = {name: _text(value) for name, value in facts.items()}
    shared["limits"] = {name: list(map(math.log2, limits(DTYPES[name])[1:])) for name in _LIMITS}
    limit = MAX_TENSORS
    while True:
        rows, charts = ranges.downsample(timeline, limit)
        findings, reasons, columns = cells(rows)
        columns = {name: column for name, column in columns.items() if set(column) != {None}}
        data = {
            **shared,
            **charts,
            "positions": (rows + 1).tolist(),
            "found": timeline.found[rows].astype(int).tolist(),
            "findings": _text(findings),
            "reasons": _text(reasons),
            "columns": {name: _text(column) for name, column in columns.items()},
        }
        text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
        if len(text) <= MAX_BYTES or limit == 1:
            break
        limit //= 2

    def markup(tag: str, lines: list[str]) -> str:
        return "".join(f"<{tag}>{html.escape(_text(line))}</{tag}>" for line in lines)

    def asset(name: str) -> str:
        return resources.files(__package__).joinpath(name).read_text("utf-8")

    script = asset("page.js")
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
