"""Comparing two checkpoints or trees, element by element."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..core.display import array_type, printable
from ..core.dtypes import DType
from ..core.stats import Stats
from ..core.trees import join
from ..files import checkpoints, finding
from ..files.stored import Loaded, Stored, Unread
from ..kernels.host import HostArray
from ..measuring import leaves_of
from . import rules
from .comparison import FINDINGS, SHAPE, Row, Table
from .differences import difference_of, measured
from .scanning import STATS_FIELDS, unreadable
from .values import stored_leaf


class ElementTable(Table):
    """The tensors of two checkpoints or trees, paired by name."""

    noun = "tensor"
    missing_counts = True

    def __init__(
        self, a: Any, b: Any, loss_scale: float, rtol: float | None, dtype: DType | None
    ) -> None:
        self.notes, self.failures = [], []
        self._rows: list[Row] = []
        self._failed: set[str] = set()
        with contextlib.ExitStack() as stack:
            in_a, in_b = self._side("a", a, dtype, stack), self._side("b", b, dtype, stack)
            if len(in_a) == len(in_b) == 1 and "" in (*in_a, *in_b):  # one array has no name
                name = max(*in_a, *in_b)
                in_a, in_b = ({name: next(iter(side.values()))} for side in (in_a, in_b))
            names = [name for name in {**in_a, **in_b} if name not in self._failed]
            gradients = set(filter(rules.is_gradient, names)) or set(names)
            for name in names:
                scale = loss_scale if name in gradients else 1.0
                try:
                    self._add(name, in_a.get(name), in_b.get(name), scale, rtol)
                except Exception as error:  # each format's library fails in its own way
                    self.failures.append(_cannot(name, checkpoints.cause_of(error)))

        rows = self._rows
        self.kinds = np.arange(len(rows))
        self.difference = np.array([row.difference for row in rows], float)
        self.codes = np.array([FINDINGS.index(row.finding) for row in rows], np.int8)
        self.has_a = np.array([row.a is not None for row in rows], bool)
        self.has_b = np.array([row.b is not None for row in rows], bool)
        has_nan = np.array([row.a is not None and row.a.num_nan > 0 for row in rows], bool)
        self.both_nan = has_nan & self.has_b & (self.codes == 0)
        if not (self.has_a & self.has_b).any():
            msg = f"no name is on both sides, such as {next(iter(in_a), '')!r} of a or "
            msg += f"{next(iter(in_b), '')!r} of b, so nothing was compared"
            raise ValueError(self.failures[0] if self.failures else msg)

    def _side(
        self, label: str, x: Any, dtype: DType | None, stack: contextlib.ExitStack
    ) -> dict[str, Stored]:
        if isinstance(x, Path):
            tensors = dict(self._stored(x, dtype, stack))
        else:
            tensors = {}
            for name, leaf in leaves_of(x, None)[1]:
                try:
                    tensors[name] = stored_leaf(name, leaf)
                except (TypeError, ValueError) as error:
                    kind = TypeError if isinstance(error, TypeError) else ValueError
                    raise kind(_cannot(join(label, name), str(error))) from error.__cause__
        if not tensors:
            msg = f"{x} holds no log and no arrays" if isinstance(x, Path) else f"{label} is empty"
            raise ValueError(self.failures[0] if self.failures else msg)
        return tensors

    def _stored(
        self, root: Path, dtype: DType | None, stack: contextlib.ExitStack
    ) -> Iterator[tuple[str, Stored]]:
        """Yield a checkpoint's tensors. Where it has several files, a name starts with its file's."""
        files, omissions = finding.find([root])
        prefixes = [_prefix(found, root) for found in files]
        taken: set[str] = set()
        for found, prefix in zip(files, prefixes, strict=True):
            try:
                members = stack.enter_context(checkpoints.opened(found.path, dtype))
            except Exception as error:
                omissions.append(
                    finding.Omission(str(found.path), "", checkpoints.cause_of(error), True)
                )
                continue
            omissions += finding.missing_from(found, (member.name for member in members))
            for member in members:
                name = (
                    member.name if len(set(prefixes)) == 1 else f"{prefix}:{member.name}".strip(":")
                )
                if name in taken:  # the same weights in two formats
                    name = f"{found.path.name}:{member.name}"
                taken.add(name)
                tensor = _as_stored(member) if isinstance(member, Loaded) else member
                if isinstance(tensor, Stored):
                    yield name, tensor
                    continue
                omissions.append(finding.Omission(str(found.path), *tensor))
                if tensor.is_failure:
                    self._failed.add(name)
        for omission in omissions:
            (self.failures if omission.is_failure else self.notes).append(str(omission))

    def _add(
        self, name: str, a: Stored | None, b: Stored | None, scale: float, rtol: float | None
    ) -> None:
        row = Row(
            index=len(self._rows),
            name=name or None,
            **dict.fromkeys(("finding", "reason", "difference", "tolerance", "a", "b")),
        )
        if a is not None and b is not None and a.shape == b.shape:
            row = dataclasses.replace(row, **difference_of(name, a, b, scale, rtol))
        else:
            x, y = (tensor and measured(name, tensor) for tensor in (a, b))
            row = dataclasses.replace(row, a=x, b=y)
            if x is not None and y is not None:
                reason = f"a is {array_type(x)}, and b is {array_type(y)}"
                row = dataclasses.replace(row, finding=SHAPE, reason=reason)
        self._rows.append(row)

    def rows(self, positions: HostArray) -> list[Row]:
        """Return some rows."""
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


def _as_stored(member: Loaded) -> Stored | Unread:
    try:
        return unreadable(member) or stored_leaf(*member)
    except (TypeError, ValueError) as error:
        return Unread(member.name, str(error), is_failure=True)


def _prefix(found: finding.Found, root: Path) -> str:
    """Name a file within its checkpoint, alike for every shard and whatever its format."""
    if not root.is_dir() or found.path == root:
        return ""
    path = found.path.relative_to(root)
    shard = finding.SHARD.fullmatch(path.name)
    stem = shard[1] if shard else path.stem
    return (path.parent / ("model" if stem == "pytorch_model" else stem)).as_posix()


def _cannot(name: str, cause: str) -> str:
    return f"cannot compare '{printable(name)}': {cause}" if name else f"cannot compare: {cause}"
