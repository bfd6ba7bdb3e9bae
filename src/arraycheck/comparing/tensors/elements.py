"""The table of a comparison by elements: a row for each tensor name on either side."""

import contextlib
import dataclasses
from typing import Any

import numpy as np

from ...core.blocks import HostArray
from ...core.dtypes import DType
from ...core.formatting import array_type
from ...core.stats import STATS_FIELDS, Stats
from ...files.checkpoints import cause_of
from ...files.stored import Stored
from .. import thresholds
from ..api import FINDINGS, SHAPE, Row, Table
from .differences import difference_of, measured
from .sides import Side, by_name, cannot_compare


class ElementTable(Table):
    """The tensors of two checkpoints or trees, paired by name."""

    noun = "tensor"
    by_element = True

    def __init__(
        self, a: object, b: object, loss_scale: float, rtol: float | None, dtype: DType | None
    ) -> None:
        self._rows: list[Row] = []
        with (
            contextlib.closing(Side("a", a, dtype)) as first,
            contextlib.closing(Side("b", b, dtype)) as second,
        ):
            omissions = dict.fromkeys(first.omissions + second.omissions)
            self.notes = [str(omission) for omission in omissions if not omission.is_failure]
            self.failures = [str(omission) for omission in omissions if omission.is_failure]
            in_a, in_b = by_name(first, second)
            names = list(in_a | in_b)
            # The loss scale applies to the tensors named as gradients, or to all if none is.
            gradients = set(filter(thresholds.is_gradient, names)) or set(names)
            for name in names:
                if any(name in side and side[name] is None for side in (in_a, in_b)):
                    continue  # it cannot be read, and is already among the failures
                try:
                    x, y = (get() if get else None for get in (in_a.get(name), in_b.get(name)))
                    self._add(name, x, y, loss_scale if name in gradients else 1.0, rtol)
                except Exception as error:  # each format's library fails in its own way
                    self.failures.append(cannot_compare(name, cause_of(error)))

        rows = self._rows
        self.kinds = np.arange(len(rows))
        self.has_two_precisions = any(
            row.a is not None and row.b is not None and row.a.dtype != row.b.dtype for row in rows
        )
        self.difference = np.array([row.difference for row in rows], float)
        self.codes = np.array([FINDINGS.index(row.finding) for row in rows], np.int8)
        self.has_a = np.array([row.a is not None for row in rows], bool)
        self.has_b = np.array([row.b is not None for row in rows], bool)
        has_nan = np.array([row.a is not None and row.a.num_nan > 0 for row in rows], bool)
        self.both_nan = has_nan & self.has_b & (self.codes == 0)
        has_inf = np.array([row.a is not None and row.a.num_inf > 0 for row in rows], bool)
        self.both_inf = int((has_inf & self.has_b & (self.codes == 0)).sum())
        if not (self.has_a & self.has_b).any():
            msg = f"no name is on both sides, such as {next(iter(in_a), '')!r} of a or "
            msg += f"{next(iter(in_b), '')!r} of b, so nothing was compared"
            raise ValueError(self.failures[0] if self.failures else msg)

    def _add(
        self, name: str, a: Stored | None, b: Stored | None, scale: float, rtol: float | None
    ) -> None:
        row = Row(
            index=len(self._rows),
            name=name or None,
            finding=None,
            reason=None,
            difference=None,
            tolerance=None,
            a=None,
            b=None,
        )
        if a is not None and b is not None and a.shape == b.shape:
            row = dataclasses.replace(row, **difference_of(name, a, b, scale, rtol))
        else:
            x, y = (None if tensor is None else measured(name, tensor) for tensor in (a, b))
            row = dataclasses.replace(row, a=x, b=y)
            if x is not None and y is not None:
                reason = f"a is {array_type(x)}, and b is {array_type(y)}"
                row = dataclasses.replace(row, finding=SHAPE, reason=reason)
        self._rows.append(row)

    def rows(self, positions: HostArray) -> list[Row]:
        """Return the rows at these positions."""
        return [self._rows[position] for position in positions.tolist()]

    def columns(self, positions: HostArray) -> dict[str, Any]:
        """Return some rows as a list for each field."""
        rows = self.rows(positions)
        columns: dict[str, Any] = {
            field.name: [getattr(row, field.name) for row in rows]
            for field in dataclasses.fields(Row)
        }
        for side in "ab":
            stats: list[Stats | None] = columns[side]
            columns[side] = {name: [getattr(s, name, None) for s in stats] for name in STATS_FIELDS}
        return columns
