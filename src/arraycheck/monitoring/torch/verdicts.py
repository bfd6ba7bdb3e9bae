"""Measuring the work that leads up to an update, and deciding on it.

The gradients are always read just before the update, since a write through ``.data`` leaves no
trace. A loop that clips them has them read after each backward pass too: clipping hides a spike in
their norm, may hide an Inf, and spreads a NaN from one of them to all.
"""

import dataclasses
import enum
import math
from collections.abc import Mapping
from typing import Any

import torch

from ..observing import Observation
from ..summaries import Summaries, Summary
from . import ranks
from .summaries import summarize, wait_for


class Gradients:
    """One optimizer's gradients, which are being read."""

    def __init__(self, weights: Mapping[str, torch.Tensor], *, exact: bool = False) -> None:
        found = {name: g for name, x in weights.items() if (g := x.grad) is not None}
        by_shards = {1: found}
        if any(cls is not torch.Tensor for cls in set(map(type, found.values()))):
            by_shards = {}
            for name, x in found.items():
                by_shards.setdefault(ranks.shards_of(x), {})[name] = x
        self._by_shards = {n: summarize(some, exact=exact) for n, some in by_shards.items()}
        parts = [part for some in self._by_shards.values() for part in some.parts]
        self.summaries = Summaries(parts, list(found))

    def squares(self, world: int) -> float:
        """Return this rank's share of the squared norm. The shares of all ranks add up to it."""
        norms = [(some.norm(), shards) for shards, some in self._by_shards.items()]
        return sum(norm * norm * shards / world for norm, shards in norms)


@dataclasses.dataclass
class BackwardPass:
    """One call of ``backward()``."""

    micro_batch: int
    losses: list[torch.Tensor]  # detached
    loss: Summaries
    gradients: dict[int, Gradients]  # by the optimizer's number; empty if they were not read
    own: Summaries  # this rank's gradients, before any reduction


@dataclasses.dataclass
class Work:
    """What has happened since the last decision."""

    passes: list[BackwardPass] = dataclasses.field(default_factory=list)
    observations: list[Observation] = dataclasses.field(default_factory=list)
    touched: set[int] = dataclasses.field(default_factory=set)  # the optimizers with new gradients
    roots: list[torch.Tensor] = dataclasses.field(default_factory=list)  # of the last pass
    marks: dict[int, Any] = dataclasses.field(default_factory=dict)  # of the gradients after it
    observed: int = 0  # how many of the observations came before the last pass ended
    count: int = 0  # of the passes, of which not all may have been kept

    def before_changes(self) -> dict[int, Gradients]:
        """Return each optimizer's gradients as the backward passes left them, if they were read."""
        return {number: read for one in self.passes for number, read in one.gradients.items()}

    def differs(self, final: dict[int, Gradients]) -> bool:
        """Whether the gradients are seen to have changed since the last backward pass."""
        return any(
            not math.isclose(read.summaries.norm(), final[n].summaries.norm(), rel_tol=1e-4)
            for n, read in self.passes[-1].gradients.items()
        )


class Outcome(enum.Enum):
    """What becomes of an update."""

    SOUND = enum.auto()
    OVERFLOW = enum.auto()  # the loss scaler's own, which it deals with
    FAILED = enum.auto()


@dataclasses.dataclass
class Verdict:
    """The decision on one update. All but `final` is the same on every rank."""

    outcome: Outcome
    loss: float | None  # the sum over the backward passes, and the mean over the ranks
    is_loss_finite: bool
    norms: dict[int, float]  # by optimizer, before clipping
    scale: float | None
    final: dict[int, Gradients]  # as the optimizers would get them
    world: int  # the ranks that have agreed on it
    is_incurable: bool = False  # it failed as an overflow that no loss scale cures


def decide(
    work: Work,
    final: dict[int, Gradients],
    weights: Summaries,
    others: list[Summaries],
    *,
    optimizers: int,
    scale: torch.Tensor | None,
    is_scaled: bool,
    world: int,
    trusts_loss: bool,
) -> Verdict:
    """Wait once for all that has been launched, `others` too, and agree with the other ranks.

    The `weights`, if any were read, must have no NaN. Unless it `trusts_loss`, only the gradients
    count, which are the same on every rank of DDP.
    """
    scales = summarize({} if scale is None else {"scale": scale}, means=True)
    earlier = [read.summaries for one in work.passes for read in one.gradients.values()]
    observed = [one.summaries for one in work.observations]
    losses = [one.loss for one in work.passes]
    finals = [read.summaries for read in final.values()]
    wait_for([*others, weights, *losses, *earlier, *observed, *finals, scales])

    values = [_value(one) for summaries in losses for one in summaries.read().values()]
    chosen = final | work.before_changes()
    own = [
        sum(values),
        not all(map(math.isfinite, values)) or any(one.has_bad_loss() for one in work.observations),
        not all(summaries.is_finite() for summaries in observed)
        or any(one.bad == "NaN" for one in weights.bad().values()),
        not all(summaries.is_finite() for summaries in earlier),
        not all(summaries.is_finite() for summaries in finals),
        *(chosen[n].squares(world) if n in chosen else 0.0 for n in range(optimizers)),
    ]
    everyone: Any = ranks.gather_numbers(own) if world > 1 else [own]
    loss, bad_loss, bad_observed, bad_earlier, bad_final, *squares = map(sum, zip(*everyone))  # noqa: B905

    outcome = Outcome.SOUND
    if bad_loss and trusts_loss:
        outcome = Outcome.FAILED
    elif is_scaled and (bad_earlier or (bad_final and not earlier)):
        outcome = Outcome.OVERFLOW
    elif bad_earlier or bad_final or (bad_observed and trusts_loss):
        outcome = Outcome.FAILED
    factor = None if scale is None else scales.read()["scale"].mean
    divisor = factor or (1.0 if factor is None else math.nan)
    norms = {
        n: math.nan if bad_earlier or bad_final else math.sqrt(squares[n]) / divisor for n in chosen
    }
    mean = loss / world / divisor if values else None
    return Verdict(outcome, mean, not bad_loss, norms, factor, final, world)


def _value(loss: Summary) -> float:
    return {"NaN": math.nan, "Inf": math.inf}[loss.bad] if loss.bad else loss.mean
