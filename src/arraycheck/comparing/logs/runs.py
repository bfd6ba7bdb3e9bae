"""Comparing two logs: which records belong together, and which pairs differ.

Records carry no identifier, and two healthy runs need not log the same ones: a run in mixed
precision has extra casts, for example. So they are paired in these steps:

1. Each record gets an integer *key*, from its operation, size, name, phase and step, as far as the
   two logs have those in common. Only records of equal key can pair.
2. Each log is split into *streams*, one for each rank and device, since only within one does the
   order of records mean anything.
3. A stream is paired with its counterpart by `alignment`, or for JAX's records by `matching`.
4. The streams are merged into one order of execution, which defines the first finding.

A row is then two record numbers, `in_a` and `in_b`, with -1 for a side that lacks it. Indexing a
column with -1 reads its last record, so such values must be masked by `has_a` or `has_b`.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...core.blocks import HostArray
from ...core.dtypes import DTYPES
from ...core.formatting import count
from ...logs.columns import Log, Vocabulary, execution_order, factorize, positions_by_value
from ...logs.format import NON_FINITE
from ..api import FINDINGS, Row, Table
from .alignment import NO_PAIRS, Pairs, align
from .matching import match, pair_in_order
from .summary import incompleteness
from .verdicts import RecordComparer

CAST = re.compile(
    r"(.*[.:])?(cast|cast_grad|to|_to_copy|astype|convert_element_type|transfer_dtype)_?(\.\w+)?"
)
_WHAT_PAIRS = "a pair has the same operation, tensor name, size and rank"
SHARED = ("name", "op", "step", "phase", "rank")  # a row has these of a, or else of b
# A healthy run may end with a few operations that the other lacks, as a loss scaler's update.
_MAX_EXTRA_AT_END = 8


class RunTable(Table):
    """The paired records of two logs."""

    noun = "record"
    by_element = False

    def __init__(self, a: Path, b: Path, loss_scale: float, rtol: float | None) -> None:
        vocabulary = Vocabulary()
        self.logs = Log(a, vocabulary), Log(b, vocabulary)
        self.comparer = comparer = RecordComparer(self.logs, loss_scale, rtol)
        sides = zip("ab", self.logs, strict=True)
        alerts = [(side, alert) for side, log in sides for alert in log.alerts]
        self.alerts = sorted(alerts, key=lambda pair: pair[1].step)
        self.has_two_precisions = _float_types(self.logs[0]) != _float_types(self.logs[1])
        in_a, in_b = _pair_logs(self.logs, comparer)
        self.in_a, self.in_b = in_a, in_b
        self.has_a, self.has_b = in_a >= 0, in_b >= 0
        paired = self.has_a & self.has_b
        no_pair = f"no record of {a} pairs with one of {b}, so nothing was compared; {_WHAT_PAIRS}"
        if not paired.any() and not alerts:  # which are worth listing even so
            raise ValueError(no_pair)

        self.kinds = np.where(self.has_a, self.logs[0]["op"][in_a], self.logs[1]["op"][in_b])
        self.codes = np.zeros(len(in_a), np.int8)
        self.difference, self.tolerance = np.full((2, len(in_a)), math.nan)
        scale_is_unused = False
        if loss_scale != 1:
            scale_is_unused = not comparer.detect_loss_scale(in_a[paired], in_b[paired])
        verdict = comparer.compare(in_a[paired], in_b[paired])
        self.codes[paired], self.difference[paired], self.tolerance[paired] = verdict

        # An unpaired record is a finding if it is not finite, unless it inherited that: the latest
        # pair before it was non-finite in both runs, and had NaN if this record has.
        bad_a, bad_b = (
            log.is_non_finite()[rows] & (rows >= 0)
            for log, rows in zip(self.logs, (in_a, in_b), strict=True)
        )
        latest = np.maximum.accumulate(np.where(paired, np.arange(len(paired)), 0))
        has_nan = np.where(bad_a, self.logs[0]["num_nan"][in_a], self.logs[1]["num_nan"][in_b]) > 0
        inherited = (bad_a & bad_b)[latest] & (has_nan[latest] | ~has_nan)
        self.codes[~paired & (bad_a | bad_b) & ~inherited] = FINDINGS.index(NON_FINITE)
        self.both_nan = bad_a & bad_b & has_nan & (self.codes == 0)

        has_inf = self.logs[0]["num_inf"][in_a] > 0
        self.both_inf = int((has_inf & paired & (self.codes == 0)).sum())

        self.notes = [gap for log in self.logs for gap in log.remarks.gaps]
        if scale_is_unused:
            self.notes.append(f"no paired record of {b} is a gradient, so the loss scale is unused")
        self.failures = [incompleteness(log) for log in self.logs if log.remarks.gaps]
        if paired.any():
            self.failures += _coverage_failures(self.logs, (in_a[paired], in_b[paired]))
            self.failures += _early_ends(self.logs, (in_a[paired], in_b[paired]))
        else:
            empty = [log.path for log in self.logs if not len(log)]
            self.failures += [f"{path} has alerts, but no record" for path in empty] or [no_pair]

    def paired_steps(self) -> HostArray:
        """Return the step of each pair, as the first run counts them."""
        steps: HostArray = self.logs[0]["step"][self.in_a[self.has_a & self.has_b]]
        return steps

    def reasons(self, positions: HostArray) -> list[str | None]:
        """Return the sentence of each of these rows, or None where there is no finding."""
        reasons = np.full(len(positions), None)
        found = self.codes[positions] != 0
        if found.any():
            at = positions[found]
            reasons[found] = self.comparer.reasons(self.codes[at], self.in_a[at], self.in_b[at])
        return list(reasons.tolist())

    def _own_columns(self, positions: HostArray) -> dict[str, Any]:
        """Return every field of some rows but ``a`` and ``b``."""
        in_a, in_b, codes = self.in_a[positions], self.in_b[positions], self.codes[positions]
        a, b = self.logs[0].columns(in_a, SHARED), self.logs[1].columns(in_b, SHARED)
        shared = {
            name: [y if x is None else x for x, y in zip(a[name], b[name], strict=True)]
            for name in SHARED
        }
        measures = {
            name: [None if math.isnan(x) else x for x in column[positions].tolist()]
            for name, column in [("difference", self.difference), ("tolerance", self.tolerance)]
        }
        reasons = self.reasons(positions)
        findings = [FINDINGS[code] for code in codes.tolist()]
        own = {"index": positions.tolist(), **shared, "finding": findings, "reason": reasons}
        return own | measures | dict.fromkeys(("num_mismatched", "worst"), [None] * len(positions))

    def rows(self, positions: HostArray) -> list[Row]:
        """Return the rows at these positions."""
        columns = self._own_columns(positions)
        columns["a"] = self.logs[0].records(self.in_a[positions])
        columns["b"] = self.logs[1].records(self.in_b[positions])
        rows = zip(*columns.values(), strict=True)
        return [Row(**dict(zip(columns, values, strict=True))) for values in rows]

    def columns(self, positions: HostArray) -> dict[str, Any]:
        """Return some rows as a list for each field."""
        a, b = (
            self.logs[0].columns(self.in_a[positions]),
            self.logs[1].columns(self.in_b[positions]),
        )
        return self._own_columns(positions) | {"a": a, "b": b}


def _coverage_failures(logs: tuple[Log, Log], paired: Pairs) -> Iterator[str]:
    """Yield a failure wherever too little was paired to conclude that the runs agree."""
    for log, other, rows in zip(logs, logs[::-1], paired, strict=True):
        ranks = np.setdiff1d(log.launcher_rank, log.launcher_rank[rows])
        if len(ranks):
            more = f" (nor of {count(len(ranks) - 1, 'other rank')})" if len(ranks) > 1 else ""
            which = f"rank {ranks[0]:.0f}{more} in {log.path}"
            yield f"no record of {which} pairs with one of {other.path}"
    fewest = min(int(np.count_nonzero(~_casts(log))) for log in logs)
    if 2 * len(paired[0]) < fewest:
        yield f"under half of either log could be paired; {_WHAT_PAIRS}"


def _early_ends(logs: tuple[Log, Log], paired: Pairs) -> Iterator[str]:
    """Yield a failure if a log stops, on some rank, while the other goes on.

    Lines are written whole, so nothing in the log of a killed run says that it was cut short.
    """
    casts = [_casts(log) for log in logs]
    for pairs in positions_by_value(logs[0].launcher_rank[paired[0]]):
        rests, goes_on = [], []
        for log, rows, is_cast in zip(logs, paired, casts, strict=True):
            own = rows[pairs]
            last = np.full(int(log.file.max()) + 1, len(log))  # by file; a rank may have several
            last[log.file[own]] = 0
            np.maximum.at(last, log.file[own], own)
            rest = (np.arange(len(log)) > last[log.file]) & ~is_cast
            rest &= log.launcher_rank == log.launcher_rank[own[0]]
            rests.append(int(rest.sum()))
            goes_on.append(bool((log["step"][rest] > log["step"][own].max()).any()))
        for short, long in [(0, 1), (1, 0)]:
            has_later_steps = goes_on[long] and not goes_on[short]
            if has_later_steps or rests[long] > rests[short] + _MAX_EXTRA_AT_END:
                log, own = logs[short], paired[short][pairs]
                step, rank = log["step"][own].max(), log.launcher_rank[own[0]]
                where = "" if np.isnan(step) else f" at step {step:.0f}"
                where += f" on rank {rank:.0f}" if log.launcher_rank.any() else ""
                more = count(rests[long], "more record")
                yield f"{log.path} ends{where}, and {logs[long].path} has {more} after that"
                return


def _float_types(log: Log) -> set[str]:
    names = (log.vocabulary.values[number] for number in np.unique(log["dtype"]).tolist())
    return {name for name in names if name in DTYPES and DTYPES[name].is_float}


def _casts(log: Log) -> HostArray:
    return log.map("op", lambda op: bool(op and CAST.fullmatch(op)))


def _pair_logs(logs: tuple[Log, Log], comparer: RecordComparer) -> Pairs:
    """Return each row's record in either log, or -1, in the order of execution.

    There are no rows if no record pairs.
    """
    a, b = logs
    if not (len(a) and len(b)):  # a log may hold alerts alone
        return NO_PAIRS
    fields = ["op", "size"]
    if a.is_ours.any() == b.is_ours.any():  # Paddle has no phases, and names tensors its own way
        fields += ["name", "phase"]
    # Runs that share no step are taken to count their steps differently.
    by_step = len(np.intersect1d(np.unique(a["step"]), np.unique(b["step"]))) > 0
    if by_step:
        fields.append("step")
    columns = {f: np.concatenate([a[f], b[f]]) for f in fields}
    if "name" in columns:  # a unique name pairs whatever the size, so a wrong size is a finding
        columns["size"] = np.where(_named_once(logs, columns), 0, columns["size"])
    both = factorize(*columns.values())
    del columns
    keys = both[: len(a)], both[len(a) :]
    casts = [_casts(log) for log in logs]
    # XLA runs the independent operations of a program side by side, in any order.
    of_jax = np.concatenate([log.equals("backend", "jax") for log in logs])
    is_unordered = [np.isin(side, both[of_jax]) for side in keys]

    pieces = []
    for stream in _streams(logs):
        found = [(stream[0][:0], stream[1][:0])]
        for unordered, pair in [(False, _pair_ordered), (True, _pair_unordered)]:
            at = [np.flatnonzero(is_unordered[s][stream[s]] == unordered) for s in (0, 1)]
            if len(at[0]) and len(at[1]):
                i, j = pair((stream[0][at[0]], stream[1][at[1]]), keys, casts, logs, comparer)
                found.append((at[0][i], at[1][j]))
        i, j = (np.concatenate(side) for side in zip(*found, strict=True))
        pieces.append(_stream_rows(stream, (i, j)))
    in_a, in_b = (np.concatenate(side) for side in zip(*pieces, strict=True))
    if not ((in_a >= 0) & (in_b >= 0)).any():
        return NO_PAIRS
    if len(pieces) == 1:
        return in_a, in_b
    streams = np.repeat(np.arange(len(pieces)), [len(piece[0]) for piece in pieces])
    steps = np.where(in_a >= 0, a["step"][in_a], b["step"][in_b] if by_step else math.nan)
    order = execution_order(streams, steps)
    return in_a[order], in_b[order]


def _named_once(logs: tuple[Log, Log], columns: dict[str, HostArray]) -> HostArray:
    """Return which records have no operation, and a name that is unique in its step and rank."""
    named: HostArray = (columns["name"] != 0) & (columns["op"] == 0)
    if named.any():
        ranks = np.concatenate([log.launcher_rank for log in logs])
        kinds = factorize(*(c[named] for f, c in columns.items() if f != "size"))
        own = factorize(kinds, ranks[named], np.flatnonzero(named) < len(logs[0]))
        named[named] = ~np.isin(kinds, kinds[np.bincount(own)[own] > 1])
    return named


def _streams(logs: tuple[Log, Log]) -> Iterator[Pairs]:
    """Yield the records of each rank and device, with their counterparts in the other log."""
    ranks = [
        {log.launcher_rank[rows[0]]: rows for rows in positions_by_value(log.launcher_rank)}
        for log in logs
    ]
    # Two logs of one rank each are compared even if the ranks differ.
    if len(ranks[0]) == len(ranks[1]) == 1:
        ranks = [{0: next(iter(by_rank.values()))} for by_rank in ranks]
    for rank in sorted({*ranks[0], *ranks[1]}):
        records = [by_rank.get(rank, np.zeros(0, np.int64)) for by_rank in ranks]
        a, b = (
            {
                log["device"][rows[at[0]]]: rows[at]
                for at in positions_by_value(log["device"][rows])
                if len(at)
            }
            for log, rows in zip(logs, records, strict=True)
        )
        if len(a) == len(b):
            # Devices pair by name, and those that only one run has pair in order.
            others = iter([rows for device, rows in b.items() if device not in a])
            yield from ((rows, b[d] if d in b else next(others)) for d, rows in a.items())
            continue
        # One run used a device that the other did not, so each is taken as a single sequence.
        for i, log in enumerate(logs):
            steps = log["step"][records[i]]
            records[i] = records[i][np.argsort(steps, kind="stable")]
        yield records[0], records[1]


def _pair_ordered(
    stream: Pairs,
    keys: Pairs,
    casts: list[HostArray],
    logs: tuple[Log, Log],
    comparer: RecordComparer,
) -> Pairs:
    """Return the positions in one stream that are paired, among records in a reproducible order.

    Casts are left out of the alignment, since one run may have many that the other lacks.
    """
    a, b = stream
    main = [np.flatnonzero(~cast[rows]) for cast, rows in zip(casts, stream, strict=True)]
    main_a, main_b = a[main[0]], b[main[1]]

    def value_tokens(width: float, offset: float) -> Pairs:
        hashes = comparer.hash_extremes(main_a, main_b, width, offset)
        both = np.concatenate([keys[0][main_a], keys[1][main_b]]) << 32 | hashes
        return both[: len(main_a)], both[len(main_a) :]

    i, j = align(
        (keys[0][main_a], keys[1][main_b]),
        value_tokens,
        lambda i, j: comparer.compare(main_a[i], main_b[j])[0] == 0,
    )
    paired = main[0][i], main[1][j]

    # Casts are paired where both runs have as many of one kind between the same two pairs.
    cast_at = [np.flatnonzero(cast[rows]) for cast, rows in zip(casts, stream, strict=True)]
    between = np.concatenate([np.searchsorted(paired[s], cast_at[s]) for s in (0, 1)])
    kinds = np.concatenate([keys[s][stream[s][cast_at[s]]] for s in (0, 1)])
    extra = [pair_in_order(factorize(between, kinds), cast_at)]

    # A tensor with a name of its own is paired even if it came in another order.
    left = []
    for s in (0, 1):
        own = keys[s][stream[s]]
        free = (np.bincount(own)[own] == 1) & (logs[s]["name"][stream[s]] != 0)
        free[paired[s]] = free[cast_at[s]] = False
        left.append(np.flatnonzero(free))
    extra.append(pair_in_order(np.concatenate([keys[s][stream[s][left[s]]] for s in (0, 1)]), left))
    i, j = (np.concatenate(side) for side in zip(paired, *extra, strict=True))
    return i, j


def _pair_unordered(
    stream: Pairs,
    keys: Pairs,
    casts: list[HostArray],
    logs: tuple[Log, Log],
    comparer: RecordComparer,
) -> Pairs:
    """Return the positions that are paired, among records whose order varies from run to run."""
    a, b = stream
    statistics = (np.concatenate([logs[0][f][a], logs[1][f][b]]) for f in ("min", "max", "mean"))
    values = factorize(*statistics)

    def distance(i: HostArray, j: HostArray) -> HostArray:
        codes, difference, tolerance = comparer.compare(a[i], b[j])
        return np.where(codes == 0, np.minimum(difference / tolerance, 1), math.inf)

    return match(
        (keys[0][a], keys[1][b]),
        (values[: len(a)], values[len(a) :]),
        (casts[0][a], casts[1][b]),
        distance,
    )


def _stream_rows(stream: Pairs, paired: Pairs) -> Pairs:
    """Make the rows of one stream, in the first run's order.

    A record that only the second run has goes after every pair that precedes it in that run.
    """
    a, b = stream
    partner = np.full(len(a), -1)
    partner[paired[0]] = b[paired[1]]
    after = np.full(len(b), -1)
    after[paired[1]] = paired[0]
    alone = after < 0
    place = np.concatenate([np.arange(len(a)), np.maximum.accumulate(after)[alone]])
    order = np.argsort(place, kind="stable")
    in_a = np.concatenate([a, np.full(alone.sum(), -1)])
    return in_a[order], np.concatenate([partner, b[alone]])[order]
