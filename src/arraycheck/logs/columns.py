"""A run's log as columns. A million `Record` objects would take too long, and too much memory.

Each field is one NumPy array. Text and shapes are dictionary-encoded: a column holds integers, and
a `Vocabulary` has their values. Two logs that share a vocabulary can be compared by those integers.

The functions at the end group and order such columns, without a Python loop over the records.
"""

import array
import math
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..core.blocks import HostArray
from .format import FIELDS, NON_FINITE, OVERFLOW, Record
from .reader import Remarks, log_files, read_file

REALS = ("min", "max", "mean", "norm")
COUNTS = (
    *("size", "num_nan", "num_inf", "num_zero", "num_posinf", "num_neginf", "num_subnormal"),
    *("step", "rank", "lineno", "format"),
)
Columns = dict[str, list[Any]]


class Vocabulary:
    """The values of the fields that are not numbers, numbered. None is number 0."""

    def __init__(self) -> None:
        self.values: list[Any] = [None]
        self._numbers: dict[Hashable, int] = {None: 0}

    def number(self, value: Hashable) -> int:
        """Return the number of a value, which may be new."""
        number = self._numbers.setdefault(value, len(self.values))
        if number == len(self.values):
            self.values.append(value)
        return number

    def map(
        self, function: Callable[[Any], object], numbers: HostArray, dtype: DTypeLike
    ) -> HostArray:
        """Apply a function to a column, once for each value that it holds."""
        present = np.flatnonzero(np.bincount(numbers, minlength=1))
        results = np.zeros(len(self.values), dtype)
        results[present] = [function(self.values[number]) for number in present.tolist()]
        mapped: HostArray = results[numbers]
        return mapped


class _Memo(dict[str | None, float]):
    """A cache of parsed words. It is emptied when it grows large, as for a column of norms."""

    def __init__(self, read: Callable[[str | None], float]) -> None:
        self._read = read

    def __missing__(self, word: str | None) -> float:
        if len(self) > 1 << 16:
            self.clear()
        value = self[word] = self._read(word)
        return value


class Log:
    """The records of a run, a column for each field.

    A column of numbers is float64, with NaN for None. Any other holds numbers of the `vocabulary`,
    which two logs may share. `launcher_rank` is the rank, or what a launcher's prefix says of it;
    `file` numbers the files. A log that has `alerts` may have no record.
    """

    def __init__(self, path: Path, vocabulary: Vocabulary | None = None) -> None:
        self.path = path
        self.vocabulary = vocabulary = vocabulary or Vocabulary()
        self.remarks = Remarks()
        self._columns, ranks, self.file = self._read()
        # Ranks that agree on an alert may each have logged it.
        self.alerts = sorted(dict.fromkeys(self.remarks.alerts), key=lambda alert: alert.step)
        if not len(self) and not self.alerts:
            causes = "".join(f"; {gap}" for gap in self.remarks.gaps[:1])
            msg = f"{path} has no records, so nothing was checked{causes}"
            raise ValueError(msg)

        self.is_ours = ~np.isnan(self["format"])
        # A line leaves these counts out if they are zero. But Paddle never gives the signs of Inf,
        # so for its lines those stay unknown.
        for name in ("num_nan", "num_inf", "num_posinf", "num_neginf"):
            known = self.is_ours | (name in ("num_nan", "num_inf"))
            self._columns[name] = np.where(np.isnan(self[name]) & known, 0.0, self[name])
        overflows = (self["finding"] == 0) & (self["target"] != 0)
        self._columns["finding"] = np.where(overflows, vocabulary.number(OVERFLOW), self["finding"])
        self.launcher_rank = np.where(np.isnan(self["rank"]), ranks, self["rank"])

    def _read(self) -> tuple[dict[str, HostArray], HostArray, HostArray]:
        """Return the columns, each record's rank by a launcher's prefix, and its file's number."""

        def reader(name: str, parse: Callable[[str], Hashable]) -> Callable[[str | None], float]:
            if name in (*REALS, *COUNTS):
                return _Memo(lambda word: math.nan if word is None else float(word)).__getitem__
            number = self.vocabulary.number
            return _Memo(lambda word: 0 if word is None else number(parse(word))).__getitem__

        readers = [reader(field.name, field.parse) for field in FIELDS]
        stores: list[array.array[Any]] = [
            array.array("d" if f.name in (*REALS, *COUNTS) else "i") for f in FIELDS
        ]
        ranks, files = array.array("i"), array.array("i")
        for number, file in enumerate(log_files(self.path)):
            for lines, prefixed in read_file(file, self.remarks):
                columns = zip(*lines, strict=True)
                for field, read, store, words in zip(FIELDS, readers, stores, columns, strict=True):
                    # Many fields are the same throughout a batch, and are then parsed once.
                    if words[0] == words[-1] and words.count(words[0]) == len(words):
                        store += array.array(store.typecode, [read(words[0])]) * len(words)
                    else:
                        convert: Any = float if field.name in REALS and None not in words else read
                        store.fromlist(list(map(convert, words)))
                ranks.fromlist([prefixed.get(position, 0) for position in range(len(lines))])
                files.fromlist([number] * len(lines))
        named = zip(FIELDS, stores, strict=True)
        return {f.name: _compact(store) for f, store in named}, _compact(ranks), _compact(files)

    def __len__(self) -> int:
        return len(self["size"])

    def __getitem__(self, name: str) -> HostArray:
        return self._columns[name]

    def equals(self, name: str, value: Hashable) -> HostArray:
        """Return which records have this value in a field that is not a number."""
        matches: HostArray = self[name] == self.vocabulary.number(value)
        return matches

    def map(
        self, name: str, function: Callable[[Any], object], dtype: DTypeLike = bool
    ) -> HostArray:
        """Apply a function to a field that is not a number."""
        return self.vocabulary.map(function, self[name], dtype)

    def is_non_finite(self) -> HostArray:
        """Return which records have a NaN or Inf that was not allowed."""
        return self.equals("finding", NON_FINITE)

    def columns(self, rows: HostArray, names: Iterable[str] = Record.__slots__) -> Columns:
        """Return fields of some records as `Record` has them. Row -1 has None in each."""
        columns: Columns = {}
        absent = rows < 0
        for name in names:
            column: Any = self[name][rows]
            if name in REALS:
                # A minimum, maximum or mean is on every line, so a NaN there is its value.
                missing = absent | np.isnan(column) if name == "norm" else absent
            elif name in COUNTS:
                missing = absent | np.isnan(column)
                column = np.where(missing, 0, column)
                small = np.abs(column).max(initial=0) < 2**63
                column = column.astype(np.int64) if small else np.frompyfunc(int, 1, 1)(column)
            else:
                numbers = np.where(absent, 0, column).tolist()
                columns[name] = list(map(self.vocabulary.values.__getitem__, numbers))
                continue
            if missing.any():
                column = np.where(missing, np.array(None), column)
            columns[name] = column.tolist()
        return columns

    def records(self, rows: HostArray) -> list[Record | None]:
        """Return some records, and None for row -1."""
        columns = self.columns(rows)
        return [
            None if row < 0 else Record(**dict(zip(columns, values, strict=True)))
            for row, *values in zip(rows.tolist(), *columns.values(), strict=True)
        ]


def _compact(store: "array.array[Any]") -> HostArray:
    """Return a column, which takes no memory if all its values are the same."""
    column = np.frombuffer(store, store.typecode)
    bits = column.view(f"u{column.itemsize}")
    if len(column) and (bits == bits[0]).all():
        return np.broadcast_to(column[0], column.shape)
    return column


def factorize(*columns: HostArray) -> HostArray:
    """Return a number, from 0, for each distinct row that the columns make. NaN equals NaN."""
    numbers, count = np.zeros(len(columns[0]), np.int64), 1
    for column in columns:
        if not len(column) or (column == column[0]).all():
            continue
        values, inverse = np.unique(column, return_inverse=True)
        if count * len(values) >= 2**62:  # renumber densely, before the product overflows
            seen, numbers = np.unique(numbers, return_inverse=True)
            count = len(seen)
        numbers, count = numbers * len(values) + inverse, count * len(values)
    return np.unique(numbers, return_inverse=True)[1]


def occurrence_index(numbers: HostArray) -> HostArray:
    """Return how many times each element has come before."""
    order = np.argsort(numbers, kind="stable")
    ranked, counts = numbers[order], np.empty(len(numbers), np.int64)
    counts[order] = np.arange(len(numbers)) - np.searchsorted(ranked, ranked)
    return counts


def positions_by_value(numbers: HostArray) -> list[HostArray]:
    """Return the positions of each value, the least value first."""
    order = np.argsort(numbers, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)


def execution_order(streams: HostArray, steps: HostArray) -> HostArray:
    """Return an order of execution for the records of streams that ran concurrently.

    Logs have no timestamps. So records are ordered by step, and then by how far into that step of
    their own stream they are. Each stream keeps its own order, even where its step counter goes
    back.
    """
    reached = np.nan_to_num(steps, nan=-math.inf)
    for rows in positions_by_value(streams):
        reached[rows] = np.maximum.accumulate(reached[rows])
    return np.lexsort((streams, occurrence_index(factorize(streams, reached)), reached))
