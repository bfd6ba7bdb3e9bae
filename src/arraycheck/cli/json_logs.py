"""The records and alerts of logs as JSON Lines, at a small part of the cost of reading them.

A row of a comparison has 68 fields, and two logs may make millions of rows, so there is no time to
format each value in Python. A batch of rows is a grid of strings instead, which is joined once:

- A field that is the same throughout the batch becomes part of the text between the other fields.
- A field with few distinct values has each of them encoded once, and NumPy looks them up.
- A statistic has the seven digits of the log line, which are looked up in groups.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ..comparing.api import FINDINGS, Row
from ..comparing.logs.runs import SHARED, RunTable
from ..comparing.logs.summary import Summary
from ..core.blocks import HostArray
from ..logs.alerts import LoggedAlert
from ..logs.columns import COUNTS, REALS, Log
from ..logs.format import NON_FINITE, Record
from .exports import json_floats

_BATCH = 8192  # rows
_LINES_PER_TEXT = 32  # so few that a text stays in the CPU's cache, and needs no fresh memory
_EXACT_POWERS = 22  # float64 holds the powers of ten up to this one exactly
_POWERS = np.array([float(10**n) for n in range(_EXACT_POWERS + 1)])


def of_run(summary: Summary) -> Iterator[str]:
    """Yield the records in the order of execution, many lines at a time, and then the alerts."""
    for start in range(0, len(summary.order), _BATCH):
        rows = summary.order[start : start + _BATCH]
        yield from _record_grid(summary.log, rows).lines()
    for alert in summary.log.alerts:
        yield _alert_line(alert, Record.__slots__)


def of_comparison(table: RunTable) -> Iterator[str]:
    """Yield the rows, many lines at a time, and then the alerts."""
    for start in range(0, len(table.codes), _BATCH):
        yield from _row_grid(table, np.arange(start, min(start + _BATCH, len(table.codes)))).lines()
    for side, alert in table.alerts:
        yield _alert_line(alert, [field.name for field in dataclasses.fields(Row)], side=side)


def _alert_line(alert: LoggedAlert, keys: Iterable[str], **more: str) -> str:
    """Write an alert with the keys of the other lines too, so that their readers need no case."""
    own = {"name": alert.name, "step": alert.step, "rank": alert.rank}
    own |= {"finding": NON_FINITE if alert.is_finding else None}
    own |= {"alert": alert.kind, "message": alert.message}
    return json.dumps(dict.fromkeys(keys) | own | more)


class _Grid:
    """JSON objects in the making: each is its row of `_columns`, followed by `_pending`."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._columns: list[HostArray | list[str] | str] = []
        self._pending = "{"
        self._separator = ""
        self._nulls: list[tuple[HostArray, int, int]] = []  # some rows, and an object's columns

    def _add_key(self, key: str) -> None:
        self._pending += f'{self._separator}"{key}": '
        self._separator = ", "

    def add_null(self, key: str) -> None:
        self._add_key(key)
        self._pending += "null"

    def add_texts(self, key: str, *parts: HostArray | list[str] | str) -> None:
        """Add a field whose values are already JSON, in one part or several."""
        self._add_key(key)
        self._columns += [self._pending, *parts]
        self._pending = ""

    def add_repeating(self, key: str, column: HostArray, encode: Callable[[Any], str]) -> None:
        """Add a field that has few distinct values."""
        self._add_key(key)
        bits = column.view(f"u{column.itemsize}")  # so that NaN equals NaN
        if (bits == bits[0]).all():
            self._pending += encode(column[0].item())
            return
        distinct, inverse = np.unique(bits, return_inverse=True)
        texts = [self._pending + encode(value) for value in distinct.view(column.dtype).tolist()]
        self._columns.append(np.array(texts, object)[inverse])
        self._pending = ""

    def add_objects(self, key: str, inner: "_Grid", present: HostArray) -> None:
        """Add a field of objects, which is null where it is not `present`."""
        self.add_texts(key, *inner._columns, inner._pending + "}")
        stop = len(self._columns)
        self._nulls.append((np.flatnonzero(~present), stop - len(inner._columns) - 1, stop))

    def lines(self) -> Iterator[str]:
        """Yield the objects, a line each, in texts that have no newline at their end."""
        cells = np.empty((len(self._columns) + 1, self._size), object)
        for at, column in enumerate([*self._columns, self._pending + "}\n"]):
            cells[at] = column
        for rows, start, stop in self._nulls:
            cells[start, rows], cells[start + 1 : stop, rows] = "null", ""
        for start in range(0, self._size, _LINES_PER_TEXT):
            yield "".join(cells[:, start : start + _LINES_PER_TEXT].T.ravel().tolist())[:-1]


def _integer(value: float) -> str:
    return "null" if math.isnan(value) else str(int(value))


def _real(value: float) -> str:
    return repr(value) if math.isfinite(value) else "null"


def _add_field(grid: _Grid, log: Log, name: str, column: HostArray) -> None:
    if name in REALS:
        grid.add_texts(name, *_statistics(column))
    elif name in COUNTS:
        grid.add_repeating(name, column, _integer)
    else:
        grid.add_repeating(name, column, lambda number: _word(log.vocabulary.values[number]))


_word = functools.lru_cache(1 << 16)(json.dumps)


def _record_grid(log: Log, rows: HostArray) -> _Grid:
    grid = _Grid(len(rows))
    for name in Record.__slots__:
        _add_field(grid, log, name, log[name][rows])
    return grid


def _row_grid(table: RunTable, positions: HostArray) -> _Grid:
    grid = _Grid(len(positions))
    (a, b), in_a, in_b = table.logs, table.in_a[positions], table.in_b[positions]
    grid.add_texts("index", list(map(str, positions.tolist())))
    for name in SHARED:
        none = math.nan if name in COUNTS else 0
        x, y = np.where(in_a < 0, none, a[name][in_a]), np.where(in_b < 0, none, b[name][in_b])
        _add_field(grid, a, name, np.where(np.isnan(x) if name in COUNTS else x == 0, y, x))
    codes = table.codes[positions]
    grid.add_repeating("finding", codes, lambda code: _word(FINDINGS[code]))
    if codes.any():
        # Encoded as one list. A newline can only be the separator, since JSON escapes the others.
        reasons = json.dumps(table.reasons(positions), separators=("\n", ""))
        grid.add_texts("reason", reasons[1:-1].split("\n"))
    else:
        grid.add_null("reason")
    grid.add_texts("difference", json_floats(table.difference[positions].tolist()))
    grid.add_repeating("tolerance", table.tolerance[positions], _real)
    grid.add_null("num_mismatched")
    grid.add_null("worst")
    for side, log, rows in [("a", a, in_a), ("b", b, in_b)]:
        # A missing record borrows one from this batch, so that no constant field seems to vary.
        borrowed = np.where(rows < 0, rows.max(), rows)
        grid.add_objects(side, _record_grid(log, borrowed), rows >= 0)
    return grid


@functools.cache
def _digit_groups() -> tuple[HostArray, HostArray]:
    """Return ``-1.234`` by its digits and sign, and ``567e-08`` by its digits and exponent."""
    heads = [f"{sign}{n / 1000:.3f}" for sign in ("", "-") for n in range(10_000)]
    exponents = range(6 - _EXACT_POWERS, 7 + _EXACT_POWERS)
    tails = [f"{n:03}e{exponent:+03}" for exponent in exponents for n in range(1000)]
    return np.array(heads, object), np.array(tails, object)


def _statistics(values: HostArray) -> tuple[HostArray, HostArray]:
    """Write numbers in two parts, as the log line has them: ``-1.234`` and ``567e-08``."""
    size = np.abs(values)
    with np.errstate(all="ignore"):
        shift = np.nan_to_num(np.floor(np.log10(size)), posinf=0, neginf=0).astype(np.int64) - 6
        shift = shift.clip(-_EXACT_POWERS, _EXACT_POWERS)
        scale = _POWERS[np.abs(shift)]
        digits = np.rint(np.where(shift < 0, size * scale, size / scale))
        # One operation on exact operands rounds as a parser does, so this proves the round trip.
        exact = (np.where(shift < 0, digits / scale, digits * scale) == size) & (digits < 1e7)
    high, low = np.divmod(np.where(exact, digits, 0).astype(np.int64), 1000)
    heads, tails = _digit_groups()
    head = heads[high + 10_000 * np.signbit(values)]
    tail = tails[low + 1000 * (shift + _EXACT_POWERS)]
    if not exact.all():
        head[~exact], tail[~exact] = json_floats(values[~exact].tolist()), ""
    return head, tail
