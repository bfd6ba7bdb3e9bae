"""Whether two records differ by more than their dtypes explain, and how to say why.

A record has only statistics: the counts, the maximum, the minimum, the mean and the norm. Of the
findings that apply to a pair, the first of shape, non-finite, underflow and drift is given.

The tolerance comes from the coarsest dtype that either run has logged so far on that rank, and not
from the record's own, since a float32 operation inherits the error of a float16 input.

A log does not say which records a loss scale has multiplied. Where that is in doubt, the pair is
compared both scaled and unscaled, and the smaller difference counts.

Everything works on arrays of pairs, since the pairing asks about many candidates in long logs.
"""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...core.blocks import HostArray
from ...core.dtypes import DTYPES, limits
from ...core.formatting import count
from ...core.tolerances import LOG_DIGITS, PRINTED
from ...logs.columns import Log, positions_by_value
from ...logs.format import NON_FINITE
from .. import thresholds
from ..api import DRIFT, FINDINGS, SHAPE, UNDERFLOW

_NON_FINITE, _UNDERFLOW, _DRIFT, _SHAPE = map(FINDINGS.index, (NON_FINITE, UNDERFLOW, DRIFT, SHAPE))
_STATISTICS = ("max", "min", "mean", "root mean square")
_BATCH = 1 << 16


class _Side(NamedTuple):
    """Some records of one log."""

    statistics: HostArray  # a row for each of `_STATISTICS`; NaN where there is none
    rounding: HostArray  # the relative error that the mean may have
    size: HostArray
    nan: HostArray
    inf: HostArray
    signed_inf: HostArray  # the count of +Inf less that of -Inf; NaN if the log does not say
    zero: HostArray
    smallest: HostArray  # the least magnitude of the dtype, and its least normal one
    normal: HostArray
    underflow_limit: HostArray


class _Verdict(NamedTuple):
    code: HostArray
    difference: HostArray
    tolerance: HostArray
    statistic: HostArray  # which of `_STATISTICS` differs most
    scale: HostArray  # what the second run's statistics were divided by


class RecordComparer:
    """Compares records of two logs, given as arrays `in_a` and `in_b` of record numbers."""

    def __init__(self, logs: tuple[Log, Log], loss_scale: float, rtol: float | None) -> None:
        self._logs, self._loss_scale, self._rtol = logs, loss_scale, rtol
        # Each dtype's epsilon, least subnormal, least normal and underflow limit, by its number.
        self._limits = np.zeros((4, len(logs[0].vocabulary.values)))
        for log in logs:
            for word in np.unique(log["dtype"]).tolist():
                if dtype := DTYPES.get(log.vocabulary.values[word]):
                    self._limits[:, word] = *limits(dtype)[:3], thresholds.underflow_limit(dtype)
        # For each record, the largest epsilon so far on its rank.
        self._epsilon = [self._limits[0][log["dtype"]].astype(np.float32) for log in logs]
        for log, epsilon in zip(logs, self._epsilon, strict=True):
            for rows in positions_by_value(log.launcher_rank):
                epsilon[rows] = np.maximum.accumulate(epsilon[rows])

        b = logs[1]
        self._gradient = b.equals("phase", "backward") | (
            ~b.is_ours & b.map("op", thresholds.is_gradient)
        )
        self._named_gradient = b.map("name", thresholds.is_gradient)
        self._scale_is_seen = True

    def detect_loss_scale(self, in_a: HostArray, in_b: HostArray) -> bool:
        """See if any gradient looks scaled, and return whether the scale applies to any pair.

        A backward record may normally agree either scaled or unscaled. But if none looks scaled,
        the scale that the user gave is probably wrong, so later comparisons no longer accept an
        unscaled one that has several elements. Single values and all-zero records are no evidence
        either way.
        """
        chosen = self._gradient[in_b] & (self._logs[1]["size"][in_b] > 1)
        chosen &= self._logs[1]["num_zero"][in_b] != self._logs[1]["size"][in_b]
        batches = self._batches(in_a[chosen], in_b[chosen])
        self._scale_is_seen = any((verdict.scale != 1).any() for verdict in batches)
        return bool((self._gradient | self._named_gradient)[in_b].any())

    def _batches(self, in_a: HostArray, in_b: HostArray) -> Iterator[_Verdict]:
        for start in range(0, max(len(in_a), 1), _BATCH):
            yield self._verdict(in_a[start : start + _BATCH], in_b[start : start + _BATCH])

    def compare(self, in_a: HostArray, in_b: HostArray) -> tuple[HostArray, HostArray, HostArray]:
        """Return each pair's finding as a code, its relative difference, and the tolerance."""
        batches = [verdict[:3] for verdict in self._batches(in_a, in_b)]
        codes, differences, tolerances = map(np.concatenate, zip(*batches, strict=True))
        return codes, differences, tolerances

    def hash_extremes(
        self, in_a: HostArray, in_b: HostArray, width: float, offset: float
    ) -> HostArray:
        """Hash these records' extremes into 32 bits, rounded to `width` times the tolerance."""
        a, b = self._logs
        epsilon = max(self._epsilon[0][in_a].max(), self._epsilon[1][in_b].max())
        grain = width * min(max(float(epsilon) ** LOG_DIGITS, 1e-3), 0.1)
        scale = np.where(self._gradient[in_b], self._loss_scale, 1.0)
        low, high = (np.concatenate([a[f][in_a], b[f][in_b] / scale]) for f in ("min", "max"))
        with np.errstate(all="ignore"):
            magnitude = np.maximum(np.abs(low), np.abs(high))
            # Two things are binned: the peak, by its logarithm so that the bins have a relative
            # width, and the range's offset from zero as a fraction of the peak.
            level, skew = (
                np.nan_to_num(np.round(x / grain + offset), posinf=0, neginf=0).astype(np.int64)
                for x in (np.log(magnitude), (low + high) / magnitude)
            )
        hashed: HostArray = (level * 40_009 + skew) & 0xFFFFFFFF
        return hashed

    def _side(self, which: int, rows: HostArray) -> _Side:
        log = self._logs[which]
        size, nan, inf = log["size"][rows], log["num_nan"][rows], log["num_inf"][rows]
        with np.errstate(all="ignore"):
            rms = log["norm"][rows] / np.sqrt(size - nan - inf)
        statistics = np.stack([log["max"][rows], log["min"][rows], log["mean"][rows], rms])
        # Paddle's extremes depend on where a NaN stands, and it adds up its mean in float32.
        of_paddle = ~log.is_ours[rows]
        statistics[:, of_paddle & (nan > 0)] = math.nan
        rounding = np.where(of_paddle, size * 2.0**-24, 0.0)
        statistics[~np.isfinite(statistics)] = math.nan
        signed = log["num_posinf"][rows] - log["num_neginf"][rows]
        ranges = self._limits[1:, log["dtype"][rows]]
        return _Side(statistics, rounding, size, nan, inf, signed, log["num_zero"][rows], *ranges)

    def _verdict(self, in_a: HostArray, in_b: HostArray) -> _Verdict:
        a, b = self._side(0, in_a), self._side(1, in_b)
        epsilon = np.maximum(self._epsilon[0][in_a], self._epsilon[1][in_b]).astype(np.float64)
        tolerance = epsilon**LOG_DIGITS if self._rtol is None else np.full_like(epsilon, self._rtol)
        tolerance = np.maximum(tolerance, PRINTED)
        gradient = self._gradient[in_b]
        scale = np.where(gradient, self._loss_scale, 1.0)
        verdict = _compare_sides(a, b, tolerance, scale, gradient)
        if self._loss_scale == 1:
            return verdict
        # These may be scaled or not: a loss and the seed of its gradient, gradients that the
        # program checked itself, Paddle's sums and casts, which have no phase, and the backward
        # pass itself, which also computes local derivatives.
        maybe_scaled = self._named_gradient[in_b] | ~self._logs[1].is_ours[in_b]
        try_both = (b.size == 1) | np.where(gradient, self._scale_is_seen, maybe_scaled)
        other = _compare_sides(a, b, tolerance, self._loss_scale / scale, gradient)
        swap = try_both & (other.difference < verdict.difference)
        return _Verdict(*(np.where(swap, y, x) for x, y in zip(verdict, other, strict=True)))

    def reasons(self, codes: HostArray, in_a: HostArray, in_b: HostArray) -> list[str]:
        """Say in a sentence what each of these findings is. Row -1 stands for no record."""
        reasons = np.empty(len(codes), object)
        drifts = codes == _DRIFT
        if drifts.any():
            reasons[drifts] = self._drift_reasons(in_a[drifts], in_b[drifts])
        others = np.flatnonzero(~drifts)
        a, b = self._side_facts(0, in_a[others]), self._side_facts(1, in_b[others])
        for at, code, x, y in zip(others.tolist(), codes[others].tolist(), a, b, strict=True):
            if code == _NON_FINITE or x is None or y is None:
                reasons[at] = thresholds.non_finite_reason(x, y)
            elif code == _SHAPE:
                reasons[at] = f"a has {count(x.size, 'value')}, and b has {y.size:,}"
            else:
                reasons[at] = thresholds.underflow_reason(x, y)
        return list(reasons.tolist())

    def _drift_reasons(self, in_a: HostArray, in_b: HostArray) -> list[str]:
        """Quote the statistic that differs most. Once two runs have parted, every row needs one."""
        verdict = self._verdict(in_a, in_b)
        worst = verdict.statistic, np.arange(len(in_a))
        x = self._side(0, in_a).statistics[worst]
        y = self._side(1, in_b).statistics[worst] / verdict.scale
        texts_x, texts_y = thresholds.numbers(x), thresholds.numbers(y)
        for at in itertools.compress(itertools.count(), map(operator.eq, texts_x, texts_y)):
            texts_x[at], texts_y[at] = thresholds.distinct_texts(float(x[at]), float(y[at]))
        accepted = {
            tolerance: thresholds.accepted(tolerance, given=self._rtol is not None)
            for tolerance in np.unique(verdict.tolerance).tolist()
        }
        return [
            f"the {_STATISTICS[statistic]} is {u} in a and {v} in b"
            f"{' unscaled' if is_scaled else ''}: off by {difference}, {accepted[tolerance]}"
            for statistic, u, v, is_scaled, difference, tolerance in zip(
                verdict.statistic.tolist(),
                texts_x,
                texts_y,
                (verdict.scale != 1).tolist(),
                thresholds.percents(verdict.difference),
                verdict.tolerance.tolist(),
                strict=True,
            )
        ]

    def _side_facts(self, which: int, rows: HostArray) -> list[thresholds.SideFacts | None]:
        side = self._side(which, rows)
        dtypes = self._logs[which].columns(rows, ["dtype"])["dtype"]
        counts = [np.nan_to_num(c).tolist() for c in (side.size, side.nan, side.inf, side.zero)]
        return [
            thresholds.SideFacts(dtype, int(size), int(nan), int(inf), int(zero), statistics)
            if dtype
            else None
            for dtype, size, nan, inf, zero, statistics in zip(
                dtypes, *counts, side.statistics.T.tolist(), strict=True
            )
        ]


def _compare_sides(
    a: _Side, b: _Side, tolerance: HostArray, scale: HostArray, gradient: HostArray
) -> _Verdict:
    """Compare `a` with `b` divided by `scale`. `gradient` says which pairs are gradients."""
    with np.errstate(all="ignore"):
        x, y = a.statistics.copy(), b.statistics / scale
        # Ignore an extreme that is a mask's fill value, and the sums, which it dominates.
        masks = thresholds.is_mask(x[:2], b.statistics[:2])
        masks = np.concatenate([masks, [masks.any(axis=0)] * 2])
        unknown = masks | np.isnan(x) | np.isnan(y)
        x[unknown] = y[unknown] = 0.0
        magnitudes = np.maximum(np.abs(x), np.abs(y))
        peak = magnitudes.max(axis=0)
        # The extremes and the mean may be near zero by chance, so they count against the peak.
        distance = np.abs(x - y)
        distance[2] = np.maximum(distance[2] - (a.rounding + b.rounding) * magnitudes[2], 0)
        relative = np.nan_to_num(distance / np.stack([peak, peak, peak, magnitudes[3]]))
        steps = np.maximum(a.smallest, b.smallest / scale)  # the spacing of subnormals
        beyond = np.where(distance > 2 * steps, relative, 0.0)
        drifted = beyond.max(axis=0) > tolerance
        statistic = np.where(drifted, beyond.argmax(axis=0), relative.argmax(axis=0))
        difference = relative[statistic, np.arange(len(statistic))]

        flushed = np.abs(a.zero - b.zero) / (a.size - np.minimum(a.zero, b.zero))
        in_b = b.zero > a.zero
        kept = np.where(in_b, np.abs(x), np.abs(y))
        typical = np.where(kept[3] > 0, kept[3], kept.max(axis=0))
        normal = np.where(in_b, b.normal / scale, a.normal)
        narrower = normal > np.where(in_b, a.normal, b.normal / scale)
        tiny = (typical < normal) & (typical > 0)
        underflow = (flushed >= thresholds.SOME_FLUSHED) & tiny
        # Losing small values beside large ones is often harmless, as in a softmax, so it counts
        # only in a gradient. If the statistics drift too, larger values were lost or have changed.
        underflow |= (flushed > thresholds.MOST_FLUSHED) & narrower & gradient & ~drifted
        # Some lost value was at least this large: the peak if all are gone, or else the extreme
        # nearer to zero if all have one sign.
        one_sign = np.where(in_b, np.sign(x[0]) == np.sign(x[1]), np.sign(y[0]) == np.sign(y[1]))
        lost = np.where(flushed == 1, kept[:2].max(axis=0), kept[:2].min(axis=0) * one_sign)
        # If the type could hold that, it was lost in another way, such as a cancellation. But a
        # gradient below the normal range has come from smaller ones, which need not be in the log.
        fits = lost > np.where(in_b, b.underflow_limit / scale, a.underflow_limit)
        underflow &= ~(fits & drifted & ~gradient)

    non_finite = (a.nan != b.nan) | (a.inf != b.inf) | (np.abs(a.signed_inf - b.signed_inf) > 0)
    code = np.select(
        [a.size != b.size, non_finite, underflow, drifted],
        [_SHAPE, _NON_FINITE, _UNDERFLOW, _DRIFT],
        0,
    )
    return _Verdict(code.astype(np.int8), difference, tolerance, statistic, scale)
