"""`compare`, its result, and the `Table` that both kinds of comparison fill in.

Two logs can make millions of rows. So a `Table` keeps in NumPy arrays what is needed of every row,
such as its finding, and a `Comparison` asks it for `Row` objects only as they are read.
"""

import abc
import dataclasses
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np

from ..adapters.compilers import uncompiled
from ..core.blocks import HostArray
from ..core.dtypes import DType
from ..core.stats import Stats
from ..logs.alerts import LoggedAlert
from ..logs.format import NON_FINITE, TAG, Record

UNDERFLOW, DRIFT, SHAPE = "underflow", "drift", "shape"
FINDINGS = (None, NON_FINITE, UNDERFLOW, DRIFT, SHAPE)  # a finding's code is its index here
_BATCH = 1024


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Row:
    """A tensor in both runs, or in one. docs/compare.md describes the fields."""

    index: int
    name: str | None
    op: str | None = None
    step: int | None = None
    phase: str | None = None
    rank: int | None = None
    finding: str | None
    reason: str | None
    difference: float | None
    tolerance: float | None
    num_mismatched: int | None = None
    worst: tuple[int, ...] | None = None
    a: Record | Stats | None
    b: Record | Stats | None


class Table(abc.ABC):
    """The rows of a comparison. A long log's are made only when they are asked for."""

    noun: str  # what messages call a row: "record" or "tensor"
    # Whether it is of tensors, not logs. Only then is an unpaired row a fault, since two healthy
    # logs may differ in their casts and other operations.
    by_element: bool
    codes: HostArray  # each row's finding, as an index into FINDINGS
    difference: HostArray  # NaN where there is none
    has_a: HostArray
    has_b: HostArray
    kinds: HostArray  # in a long listing, unpaired rows of one kind share a line
    both_nan: HostArray  # which rows agree, but have NaN on both sides
    both_inf: int  # how many rows agree and have Inf on both sides, as an attention mask does
    notes: list[str]  # what was skipped, without affecting the verdict
    failures: list[str]  # what ought to have been compared, and could not be
    alerts: Sequence[tuple[str, LoggedAlert]] = ()  # those of a monitor, each with "a" or "b"
    has_two_precisions: bool  # whether the sides differ in their floating-point types

    @property
    def has_failure_alert(self) -> bool:
        """Whether a monitor saw a NaN or Inf in either run."""
        return any(alert.is_finding for _, alert in self.alerts)

    @abc.abstractmethod
    def rows(self, positions: HostArray) -> list[Row]:
        """Return the rows at these positions."""

    @abc.abstractmethod
    def columns(self, positions: HostArray) -> dict[str, Any]:
        """Return some rows as a list for each field. ``a`` and ``b`` are dicts of such lists."""


class _Rows(Sequence[Row]):
    """Some rows of a table, fetched as they are read."""

    def __init__(self, table: Table, positions: HostArray) -> None:
        self._table, self._positions = table, positions

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return self._table.rows(self._positions[index])
        return self._table.rows(self._positions[[index]])[0]

    def __iter__(self) -> Iterator[Row]:
        for start in range(0, len(self), _BATCH):
            yield from self[start : start + _BATCH]

    def __repr__(self) -> str:
        return f"<{len(self):,} rows>"


class Comparison:
    """Two runs, side by side. `compare` returns these; the constructor is not public.

    It prints as a summary. It has no truth value: use `ok` or `first`.

    A row is one tensor, with the fields `index`, `name`, `op`, `step`, `phase` and `rank`;
    `finding` (``"non-finite"``, ``"underflow"``, ``"drift"``, ``"shape"`` or None) and its
    `reason`; `difference` and `tolerance`; `num_mismatched` and `worst`; and each side's `Record`
    or `Stats` as `a` and `b`.

    Examples
    --------
    >>> import arraycheck as ac
    >>> result = ac.compare({"w": [1.0, 2.0], "b": [0.5]}, {"w": [1.0, 2.5]})
    >>> result.ok
    False
    >>> [(row.name, row.finding, row.worst) for row in result.findings]
    [('w', 'drift', (1,))]
    >>> [row.name for row in result.unpaired]
    ['b']
    """

    __module__ = "arraycheck"

    def __init__(self, table: Table) -> None:
        self._table = table

    @property
    def rows(self) -> Sequence[Row]:
        """Every row, paired or not, in the order of execution or of the first tree."""
        return _Rows(self._table, np.arange(len(self._table.codes)))

    @property
    def findings(self) -> Sequence[Row]:
        """The rows where the runs differ."""
        return _Rows(self._table, np.flatnonzero(self._table.codes))

    @property
    def unpaired(self) -> Sequence[Row]:
        """The rows that only one side has."""
        return _Rows(self._table, np.flatnonzero(self._table.has_a != self._table.has_b))

    @property
    def first(self) -> Row | None:
        """The first row where the runs differ, or None."""
        return next(iter(self.findings[:1]), None)

    @property
    def skipped(self) -> tuple[str, ...]:
        """What was not compared, and why."""
        return (*self._table.failures, *self._table.notes)

    @property
    def ok(self) -> bool:
        """Whether all could be compared, no difference was found, and the runs share no NaN.

        Trees and checkpoints must also lack no tensor, and logs have no ``"non-finite"`` alert.
        """
        table = self._table
        lacking = table.by_element and len(self.unpaired)
        faults = table.codes.any() or table.both_nan.any() or table.has_failure_alert
        return not (faults or lacking or table.failures)

    def __bool__(self) -> bool:
        msg = "a Comparison is neither true nor false: use .ok, or .first"
        raise TypeError(msg)

    def __repr__(self) -> str:
        from .messages import comparison_lines

        return "\n".join([*comparison_lines(self), *self.skipped])


@uncompiled
def compare(a: Any, b: Any, *, loss_scale: float = 1.0, rtol: float | None = None) -> Comparison:
    """Find the first place where two runs differ, and why.

    Parameters
    ----------
    a, b : path or tree
        Two logs (files or directories, arraycheck's or PaddlePaddle's), whose records are paired
        and compared by their statistics. Or two checkpoints or trees, which are compared element
        by element.
    loss_scale : float
        How many times larger the gradients of `b` are meant to be than those of `a`.
    rtol : float, optional
        The relative difference to accept. By default it depends on the dtypes.

    Returns
    -------
    Comparison
        A row for each tensor, with the first difference as `Comparison.first`.

    Raises
    ------
    OSError
        If a path does not exist or cannot be opened.
    ValueError
        If a side is damaged, only one is a log, or the two have nothing in common.
    TypeError
        If a tree holds something that cannot be compared, such as a sparse array.

    Examples
    --------
    >>> import arraycheck as ac, numpy as np
    >>> a = {"w": np.array([0.1, 0.2]), "g": np.array([1e-9, 2e-9])}
    >>> first = ac.compare(a, {k: v.astype(np.float16) for k, v in a.items()}).first
    >>> first.name, first.finding
    ('g', 'underflow')
    """
    comparison = build_comparison(a, b, loss_scale=loss_scale, rtol=rtol, dtype=None)
    table = comparison._table
    if table.by_element and table.failures:
        raise ValueError(table.failures[0])
    if not table.by_element:
        for problem in table.notes:
            warnings.warn(problem, RuntimeWarning, stacklevel=2)
    return comparison


def build_comparison(
    a: Any, b: Any, *, loss_scale: float, rtol: float | None, dtype: DType | None
) -> Comparison:
    """Compare two inputs, for `compare` and for the command.

    What could not be read is left in the table's `failures` and `notes`: `compare` turns those into
    an error or warnings, and the command prints them after the result. `dtype` is for raw files.
    """
    from ..core.errors import positive

    loss_scale = positive("loss_scale", loss_scale)
    if rtol is not None and rtol != 0:
        rtol = positive("rtol", rtol)
    a, b = (Path(x) if isinstance(x, (str, os.PathLike)) else x for x in (a, b))
    logs = [isinstance(x, Path) and _is_log(x, dtype) for x in (a, b)]
    if all(logs):
        from .logs.runs import RunTable

        return Comparison(RunTable(a, b, loss_scale, rtol))
    if any(logs):
        from ..logs.columns import Log

        log = Log(a if logs[0] else b).path  # raises first, if this is no log either
        other = b if logs[0] else a
        what = f"{other} has no log" if isinstance(other, Path) else "the other side is not"
        msg = f"{log} is a log, and {what}; compare two logs, or two checkpoints or trees"
        raise ValueError(msg)
    from .tensors.elements import ElementTable

    return Comparison(ElementTable(a, b, loss_scale, rtol, dtype))


def _is_log(path: Path, dtype: DType | None) -> bool:
    """Whether a path is to be read as a log. A file is, unless it looks like arrays."""
    from ..files import discovery
    from ..logs.reader import logs_in

    if not path.exists():
        msg = f"{path} does not exist"
        raise FileNotFoundError(msg)
    if path.is_dir():
        return any(_is_log(file, None) for file in logs_in(path))
    if not path.is_file():  # a pipe
        return True
    with path.open("rb") as file:
        if discovery.holds_arrays(path):
            return False
        # With a dtype, the file may be raw values, which no signature identifies.
        return dtype is None or TAG.encode() in file.read(1 << 16)
