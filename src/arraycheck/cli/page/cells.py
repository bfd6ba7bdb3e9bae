"""The cells of the page's table: a list for each column, by its heading."""

import math
from typing import Any

import numpy as np

from ...comparing.api import Table
from ...comparing.logs.summary import Summary
from ...comparing.thresholds import percent
from ...core.blocks import HostArray
from ...logs.columns import Columns
from .kinds import kinds_of


def of_run(summary: Summary, rows: HostArray) -> Columns:
    """Return the cells of some rows of one run."""
    records = summary.order[rows]
    c = summary.log.columns(records)
    reasons = [summary.reason(r) if r and r.finding else None for r in summary.log.records(records)]
    return {
        "finding": c["finding"],
        **_identity(c, [c]),
        **_values(c),
        "mean": [mean if math.isfinite(mean) else None for mean in c["mean"]],
        "zeros": c["num_zero"],
        "source": _sources(c),
        "reason": reasons,
    }


def of_comparison(table: Table, rows: HostArray) -> Columns:
    """Return the cells of some rows of a comparison."""
    c = table.columns(rows)
    states = np.select(
        [table.both_nan[rows], ~table.has_b[rows], ~table.has_a[rows]],
        ["non-finite in both", "only in a", "only in b"],
        "",
    )
    columns = {
        "finding": _either(c["finding"], [state or None for state in states.tolist()]),
        **_identity(c, [c["a"], c["b"]]),
    }
    for side in "ab":
        columns |= {f"{side} {name}": cells for name, cells in _values(c[side]).items()}
    columns["difference"] = [None if d is None else percent(d) for d in c["difference"]]
    if "filename" in c["a"]:
        columns["source"] = _either(_sources(c["b"]), _sources(c["a"]))
    return columns | {"reason": c["reason"]}


def _either(first: list[Any], second: list[Any]) -> list[Any]:
    return [y if x is None else x for x, y in zip(first, second, strict=True)]


def _identity(c: Columns, sides: list[Columns]) -> Columns:
    sizes, shapes = (_either(sides[0][name], sides[-1][name]) for name in ("size", "shape"))
    return {
        "name": c["name"],
        "operation": c["op"],
        "kind": list(kinds_of(c["op"], c["name"], c["phase"], sizes)),
        "phase": [None if phase == "forward" else phase for phase in c["phase"]],
        "step": c["step"],
        "rank": c["rank"],
        "shape": _either([None if s is None else str(list(s)) for s in shapes], sizes),
    }


def _values(c: Columns) -> Columns:
    fields = ("num_nan", "num_inf", "num_neginf", "num_posinf", "min", "max")
    lows, highs, counts = [], [], []
    for nan, inf, negative, positive, low, high in zip(*(c[name] for name in fields), strict=True):
        least, greatest = "-Inf" if negative else None, "Inf" if positive else None
        # The log's extremes are of the finite values, and NaN if there is none.
        lows.append(least or _extreme(low, greatest or ("NaN" if nan else None)))
        highs.append(greatest or _extreme(high, least or ("NaN" if nan else None)))
        counts.append(", ".join(f"{n:,} {kind}" for n, kind in [(nan, "NaN"), (inf, "Inf")] if n))
    return {
        "dtype": c["dtype"],
        "min": lows,
        "max": highs,
        "has": [text or None for text in counts],
    }


def _extreme(value: Any, in_place_of_nan: str | None) -> object:
    if value is None or isinstance(value, int) or np.isfinite(value):
        return value
    if np.isinf(value):  # Paddle's extremes include the infinities
        return "Inf" if value > 0 else "-Inf"
    return in_place_of_nan


def _sources(c: Columns) -> list[str | None]:
    lines = zip(c["filename"], c["lineno"], strict=True)
    return [file and f"{file.rpartition('/')[2]}:{line}" for file, line in lines]
