"""Comparing a whole result with the reference: the error of each array, and what was left out."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..core.blocks import HostArray
from ..core.errors import UnsupportedError
from ..core.trees import join
from ..instrument.widening import bits_of, is_float
from ..tracing.results import NAME
from . import errors
from .errors import Discrepancy
from .program import Program, is_narrow
from .replay import GapError, Replay, in_float64

Results = Callable[[str], HostArray]  # gives the values of a result by its path

_TRIALS = 4
_MARGIN = 100  # how many times the effect of the inputs' last digit an error must be


class Verdict(NamedTuple):
    """The error of one array of the result."""

    path: str
    error: float
    rtol: float
    position: int  # the flat index of the element to explain
    dtype: str  # the narrowest on the way to it

    @property
    def excess(self) -> float:
        """The error in units of the tolerance."""
        return self.error / self.rtol


class Judgement(NamedTuple):
    """The verdicts, the worst first, and a sentence for each array that has none."""

    verdicts: list[Verdict]
    skipped: list[str]

    @property
    def excess(self) -> float:
        """The worst error in units of its tolerance."""
        return self.verdicts[0].excess if self.verdicts else 0.0


def judge(program: Program, actual: Results, reference: Results, rtol: float | None) -> Judgement:
    """Compare each result of a program with its reference."""
    found: dict[str, tuple[Verdict, Discrepancy]] = {}
    skipped = []
    for path, view in program.results.items():
        name, ancestry = join(NAME, path), program.ancestries[path]
        dtype = ancestry.narrowest or view.dtype
        if not is_narrow(dtype):
            if ancestry.narrowest and not ancestry.has_narrow_input:
                skipped.append(f"'{name}' is computed in {dtype}, so there is no wider reference")
                continue
            dtype = "float32"  # nothing was rounded to a narrow type, so any tolerance will do
        # A gradient has the errors of both passes, and is a sum of terms of either sign.
        tolerance = rtol or errors.default_rtol(dtype) * (2 if program.is_gradient(view) else 1)
        try:
            discrepancy = errors.measure(actual(path), reference(path), dtype, tolerance)
        except (GapError, UnsupportedError) as gap:
            skipped.append(f"'{name}': {gap}")
            continue
        if discrepancy.has_nan:
            skipped.append(f"'{name}' has NaN in float64 too; locate finds its origin")
        verdict = Verdict(path, discrepancy.error, tolerance, discrepancy.position, dtype)
        found[path] = verdict, discrepancy
    verdicts = [_with_zero_gradient(program, *pair, found) for pair in found.values()]
    if all(verdict.excess <= 1 for verdict in verdicts):
        verdicts = [
            _with_lone_element(program, verdict, found[verdict.path][1], actual, reference)
            for verdict in verdicts
        ]
    return Judgement(sorted(verdicts, key=lambda verdict: -verdict.excess), skipped)


def _with_zero_gradient(
    program: Program,
    verdict: Verdict,
    own: Discrepancy,
    found: dict[str, tuple[Verdict, Discrepancy]],
) -> Verdict:
    """Measure a gradient that is exactly zero in theory against the other gradients.

    Most models have one, such as that of a bias before a normalization. It is all rounding noise,
    and has no relative error of its own.
    """
    if verdict.excess <= 1 or not program.ancestries[verdict.path].differentiates:
        return verdict
    ancestries = program.ancestries
    scale = max(d.scale for path, (_, d) in found.items() if ancestries[path].differentiates)
    is_zero = own.scale < scale * errors.RESOLUTION or errors.is_noise(
        own.scale, own.largest_difference, verdict.dtype
    )
    return verdict._replace(error=own.largest_difference / scale) if is_zero and scale else verdict


def _with_lone_element(
    program: Program, verdict: Verdict, own: Discrepancy, actual: Results, reference: Results
) -> Verdict:
    """Find a small element of a formula that is wrong, though too few are for `errors` to tell.

    An element that is small because its inputs happen to cancel changes as much when they change in
    their last digit. One that is wrong by far more than that, as ``log(1 + x)`` is for a tiny `x`,
    is the formula's fault. Each trial is a run, so this is only done for element-wise programs.
    """
    path, suspects = verdict.path, own.small
    if not suspects.size or program.ancestries[path].mixes_elements:
        return verdict
    exact = reference(path).flat[suspects]
    wrong_by = errors.difference(actual(path).flat[suspects], exact)
    is_suspect = np.ones(suspects.size, bool)
    for trial in range(_TRIALS):
        moved = _with_perturbed_inputs(program, verdict.dtype, trial).result(path).flat[suspects]
        is_suspect &= wrong_by > _MARGIN * errors.difference(moved, exact)
        if not is_suspect.any():
            return verdict
    relative = np.where(is_suspect, wrong_by / abs(exact), 0.0)
    return verdict._replace(error=float(relative.max()), position=int(suspects[relative.argmax()]))


def _with_perturbed_inputs(program: Program, dtype: str, seed: int) -> Replay:
    replay = Replay(program, in_float64)
    random = np.random.default_rng(seed)
    for buffer in program.inputs:
        if is_float(buffer.dtype):
            widener = buffer.widener
            values = errors.as_wide(np.asarray(widener.hooks.to_host(buffer.initial)))
            noise = random.standard_normal(values.shape, np.float32) * math.ldexp(
                1, -bits_of(dtype)
            )
            values = np.asarray(values + values * noise)
            like = widener.cast(buffer.initial, values.dtype.name)
            replay.replace_input(buffer, widener.hooks.from_host(values, like))
    replay.run()
    return replay
