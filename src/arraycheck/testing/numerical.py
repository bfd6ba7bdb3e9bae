"""Checking a gradient against central differences: by element, or along random directions."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .slopes import RESOLUTION, SINGLE, Slope, Surface, Vector, norm
from .tolerances import typical

MAX_BY_ELEMENT = 64
_DIRECTIONS = 2
_SEARCHES = 3  # for the element behind a direction that differs
_SUSPECTS = 4
_SPOTS = 16
_TIES = 3


class Wrong(NamedTuple):
    """An element whose gradient the differences dispute."""

    position: int
    claimed: float
    measured: float
    sides: tuple[float, float] | None  # the one-sided slopes, at a kink


class Tie(NamedTuple):
    """Equal elements whose gradients do not add up to the slope that they have together."""

    position: int
    size: int
    claimed: float
    measured: float


@dataclasses.dataclass
class Findings:
    """What the differences say of the gradient for one input."""

    by_element: bool
    wrong: list[Wrong] = dataclasses.field(default_factory=list)
    along: tuple[float, float] | None = None  # claimed and measured, if no element is to blame
    tied: Tie | None = None
    kinks: int = 0
    unclear: int = 0  # elements on which the differences do not converge
    blind_below: float = 0.0  # the least error in one element that would show, if that is large
    coarse: bool = False
    sampled: int = 0  # if not 0, only this many elements were judged


class _Neighbourhood:
    """The range of the gradient at points all but equal to the input. It is wide at a kink."""

    def __init__(
        self, surface: Surface, gradient_at: Callable[[Vector], Vector], rng: np.random.Generator
    ) -> None:
        self._surface, self._gradient_at, self._rng = surface, gradient_at, rng
        claimed = surface.gradient
        self._margin = 1e-3 * (np.abs(claimed) + typical(claimed))
        self._low, self._high = np.full(claimed.shape, np.inf), np.full(claimed.shape, -np.inf)
        self._many = np.zeros(claimed.shape, bool)  # it has taken three values or more
        self._pairs = 0

    def explore(self, pairs: int) -> None:
        """Sample until there have been this many pairs of opposite points."""
        surface = self._surface
        while self._pairs < pairs:
            self._pairs += 1
            shift = surface.precision.jitter * _random(self._rng, surface.scale)
            for point in (surface.moved(shift), surface.moved(-shift)):
                seen = self._gradient_at(point)
                apart = np.minimum(np.abs(seen - self._low), np.abs(seen - self._high))
                self._many |= self.jumps() & (apart > self._margin)
                self._low, self._high = np.fmin(self._low, seen), np.fmax(self._high, seen)

    def jumps(self) -> Vector:
        """Mark the elements whose gradient jumps near the input."""
        return np.asarray(self._high - self._low > self._margin)

    def excess(self) -> Vector:
        """Return how far outside the range each claimed element is, or 0."""
        claimed = self._surface.gradient
        outside = np.maximum(self._low - claimed, claimed - self._high)
        return np.where((outside > self._margin) & ~self._many, outside, 0)


class Examination:
    """Judges the gradient of `surface`. `gradient_at` gives it at other points.

    Without an `atol`, it is `floor` times the typical size of the gradient.
    """

    def __init__(
        self,
        surface: Surface,
        gradient_at: Callable[[Vector], Vector],
        atol: float | None,
        rtol: float,
        floor: float,
        rng: np.random.Generator,
    ) -> None:
        surface.probe_precision(_random(rng, surface.scale))
        self._surface, self._rng = surface, rng
        self._near = _Neighbourhood(surface, gradient_at, rng)
        self._rtol = max(rtol, surface.precision.least_rtol)
        self._typical = typical(surface.gradient)
        floor = max(floor, surface.precision.least_rtol)
        self._atol = floor * self._typical if atol is None else atol
        self._found = Findings(surface.x.size <= MAX_BY_ELEMENT, coarse=surface.precision is SINGLE)
        self._open = surface.scale > 0  # what directions may vary: not a mask's -Inf, nor a kink
        self._kinked = np.zeros(surface.x.size, bool)

    def run(self) -> Findings:
        """Take the differences."""
        if self._found.by_element:
            for position in np.flatnonzero(self._open):
                self._examine(int(position))
        else:
            for _ in range(_DIRECTIONS):
                if not self._follow_direction():
                    break
        if not self._found.wrong:
            self._move_ties()
        return self._found

    def _move_ties(self) -> None:
        """Judge equal values at a kink together: those of a maximum must share one gradient."""
        surface = self._surface
        values, counts = np.unique(surface.x[self._kinked], return_counts=True)
        for value in values[counts > 1][-_TIES:]:
            alike = surface.x == value
            first = int(alike.argmax())
            scale, claimed = float(surface.scale[first]), surface.gradient[alike]
            size = max(float(np.abs(claimed).sum()), self._typical) * scale
            slope = surface.slope(
                surface.scale * alike, self._atol * scale + self._rtol * size, size
            )
            if slope.verdict == "differs" and not slope.kinked:
                measured = slope.best.central / scale
                self._found.tied = Tie(first, claimed.size, float(claimed.sum()), measured)
                return

    def _examine(self, i: int) -> bool:
        """Judge one element, and say whether the differences simply agree."""
        surface, found = self._surface, self._found
        claimed, scale = float(surface.gradient[i]), float(surface.scale[i])
        direction = np.zeros(surface.x.size)
        direction[i] = scale
        tolerance = (self._atol + self._rtol * abs(claimed)) * scale
        size = max(abs(claimed), self._typical) * scale
        slope = surface.slope(direction, tolerance, size, float(surface.reach[i]) / scale)
        best = slope.best
        if slope.verdict == "agrees":
            return True
        between = slope.kinked and abs(best.gap) <= 1.001 * best.slack + tolerance + slope.doubt
        if between or self._is_tie(i, slope):
            found.kinks += 1
            self._kinked[i] = True
        elif slope.verdict == "unclear":
            found.unclear += 1
        else:
            sides = (best.left / scale, best.right / scale) if slope.kinked else None
            found.wrong.append(Wrong(i, claimed, best.central / scale, sides))
        return False

    def _is_tie(self, i: int, slope: Slope) -> bool:
        """Say whether the gradient is one of those around a kink that involves several elements.

        Of three equal values that are sorted, one gets the middle cotangent, which moving it
        alone would never show.
        """
        surface, near = self._surface, self._near
        alike = surface.x == surface.x[i]
        if not (slope.kinked or np.count_nonzero(alike) > 2):
            return False
        near.explore(12)
        if near.jumps()[i] and not near.excess()[i]:
            return True
        if slope.kinked or not near.jumps()[alike].any():
            return False
        # Among many ties, the samples may never favour this one. Moved together, they stay tied.
        size = float(np.abs(surface.gradient[alike]).sum() * surface.scale[i])
        return surface.slope(surface.scale * alike, self._rtol * size, size).verdict == "agrees"

    def _follow_direction(self) -> bool:
        """Judge all elements at once, and say whether another direction is worth trying."""
        surface, found = self._surface, self._found
        # No element may outweigh a usual one, or its rounding would hide the errors of the rest.
        weights = np.abs(surface.gradient) * surface.scale
        usual = typical(weights)
        lengths = surface.scale * np.where(weights > usual, usual / weights, 1)
        whole = _random(self._rng, lengths)
        unit = typical(surface.scale)
        tolerance = self._rtol * usual / 2

        def measure() -> Slope:
            return surface.slope(whole * self._open, tolerance, usual)

        if not self._open.any() or (slope := measure()).verdict == "agrees":
            return True
        if self._set_kinks_aside():
            if found.wrong or not self._open.any():
                return False
            slope = measure()
        searches = 0
        while slope.verdict == "differs" and searches < _SEARCHES:
            searches += 1
            i = self._narrow(whole * self._open, slope)
            if self._examine(i):
                break
            if found.wrong:
                return False
            alike = self._open & (surface.x == surface.x[i])  # whatever it is, they share it
            found.kinks += int(np.count_nonzero(alike)) - 1
            self._open &= ~alike
            self._kinked |= alike
            if not self._open.any():
                return False
            slope = measure()
        if slope.verdict == "agrees":
            return True

        # Errors within the tolerance of each element add up, as does the rounding of each output.
        total, gap = norm(surface.gradient * whole * self._open), abs(slope.best.gap)
        allowed = 4 * (self._rtol * total + self._atol * norm(whole) + slope.doubt)
        if gap <= allowed and slope.doubt <= RESOLUTION * total:
            found.blind_below = max(found.blind_below, 2 * (gap + 4 * slope.doubt) / unit)
            return True
        if gap > allowed and not (found.kinks or found.unclear):
            found.along = (slope.best.central - slope.best.gap, slope.best.central)
        else:
            self._spot_check()
        return False

    def _spot_check(self) -> None:
        """Judge a few elements, where kinks are so dense that every direction crosses some."""
        candidates = np.flatnonzero(self._open)
        self._found.sampled, self._found.unclear = min(_SPOTS, candidates.size), 0
        for i in self._rng.choice(candidates, self._found.sampled, replace=False):
            if not self._found.wrong:
                self._examine(int(i))

    def _set_kinks_aside(self) -> bool:
        """Close the elements whose gradient jumps at the input, and say whether there were any."""
        near, found = self._near, self._found
        near.explore(2)
        excess = near.excess() * self._open
        closed = self._open & (near.jumps() | (excess > 0))
        kinks = found.kinks + int(np.count_nonzero(closed))
        for i in np.argsort(-excess)[:_SUSPECTS] if excess.any() else ():
            if excess[i] and not found.wrong:
                self._examine(int(i))
        found.kinks = kinks
        self._open &= ~closed
        self._kinked |= closed
        return bool(closed.any())

    def _narrow(self, direction: Vector, slope: Slope) -> int:
        """Halve a direction until one element is left, keeping the half that differs more."""
        suspects, gap = np.flatnonzero(direction), slope.best.gap
        while suspects.size > 1:
            first, second = np.array_split(suspects, 2)
            half = np.zeros(direction.size)
            half[first] = direction[first]
            part = self._surface.sample(half, slope.best.step).gap
            suspects, gap = (first, part) if abs(part) >= abs(gap - part) else (second, gap - part)
        return int(suspects[0])


def _random(rng: np.random.Generator, lengths: Vector) -> Vector:
    """Return a random direction in which no element is much shorter than its length."""
    spread = rng.uniform(-0.5, 0.5, lengths.size)
    direction: Vector = lengths * (spread + np.copysign(0.5, spread))
    return direction
