"""What one rank can say of a failed update from what it has measured, with no second run."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from ...core import formatting
from ...reporting import steps
from ...tracing import values
from ..alerts import Failure
from ..observing import describe
from ..summaries import Summary
from .backward_calls import leaves_below
from .replay import Stage
from .verdicts import Verdict, Work


class Suspect(NamedTuple):
    """One rank's account. Of those of all ranks, the one that sorts first is nearest the cause."""

    is_shared: bool  # what it saw had been through a reduction, and may be another rank's
    micro_batch: int
    stage: Stage
    failure: Failure


def first_suspect(
    step: int, work: Work, verdict: Verdict, weights: Mapping[str, torch.Tensor]
) -> Suspect | None:
    """Return the earliest thing that this rank saw go wrong, if it saw any."""
    rank = steps.rank()

    def suspect(
        what: str, name: str, x: object, at: int | None, stage: Stage, *, is_shared: bool = False
    ) -> Suspect:
        stats = values.try_measure(x, name)
        stats = None if stats is None or stats.ok else stats
        failure = Failure(step, rank, what, name, stats, micro_batch=at)
        return Suspect(is_shared, work.count if at is None else at, stage, failure)

    def of_gradients(bad: list[str], one: Summary, at: int | None, *, is_shared: bool) -> Suspect:
        what = describe(f"the gradient of {bad[0]}", one)
        if bad[1:]:
            what += f", and {formatting.count(len(bad) - 1, 'other gradient')} failed too"
        found = suspect(what, bad[0], weights[bad[0]].grad, at, Stage.BACKWARD, is_shared=is_shared)
        if one.stats is not None:  # from before any clipping
            found.failure.stats = one.stats
        return found

    if (spoilt := spoilt_weight(step, weights)) is not None:
        return Suspect(False, -1, Stage.FORWARD, spoilt)

    # With a scaler, gradients that overflow beside a loss that failed are no evidence.
    reads_gradients = verdict.scale is None or verdict.is_loss_finite
    reduced = [(one.micro_batch, read) for one in work.passes for read in one.gradients.values()]
    reduced += [(None, read) for read in verdict.final.values()]  # type: ignore[misc]
    shared = None
    for at, read in reduced if reads_gradients else ():
        if bad := read.summaries.bad():
            names = _in_backward_order(list(bad), weights, work.roots)
            shared = of_gradients(names, bad[names[0]], at, is_shared=True)
            if at is None and work.before_changes():
                shared = shared._replace(stage=Stage.LATER)
                note = "They were finite after the backward pass, so code between that and the "
                shared.failure.notes.append(f"{note}update did this.")
            break
    for one in work.passes:
        for name, summary in one.loss.bad().items():
            what = describe("the loss", summary)
            return suspect(what, "loss", one.losses[int(name)], one.micro_batch, Stage.FORWARD)
        if reads_gradients and (bad := one.own.bad()):
            if (named := [name for name in bad if name in weights]) and named[0] == next(iter(bad)):
                return of_gradients(named, bad[named[0]], one.micro_batch, is_shared=False)
            # It is not the optimizer's, or FSDP has gathered it and no model gives its name.
            what = describe("a gradient", next(iter(bad.values())))
            failure = shared.failure if shared else Failure(step, rank, what, None)
            failure.micro_batch = one.micro_batch
            return Suspect(False, one.micro_batch, Stage.BACKWARD, failure)
    for observation in work.observations:
        if (observed := observation.failure(step)) and (observation.has_bad_loss() or not shared):
            stage = Stage.FORWARD if observation.has_bad_loss() else Stage.LATER
            return Suspect(False, work.count, stage, observed)
    return shared


def spoilt_weight(step: int, weights: Mapping[str, torch.Tensor]) -> Failure | None:
    """Describe the first parameter that is not finite, if one is not. A -Inf may be a mask."""
    for name, x in weights.items():
        s = values.try_measure(x, name)
        if s is not None and (s.num_nan or s.num_posinf):
            what = f"the parameter {name} already holds {'NaN' if s.num_nan else 'Inf'}"
            note = "So an earlier update made it from finite gradients, or it was loaded that way."
            return Failure(step, steps.rank(), what, name, s, notes=[note])
    return None


def _in_backward_order(
    names: list[str], weights: Mapping[str, torch.Tensor], roots: list[torch.Tensor]
) -> list[str]:
    """Sort parameters as their gradients were made. A NaN is in every one after its origin."""
    places = {id(x): place for place, x in enumerate(leaves_below(roots))}
    # Those that the graph hides, inside a reentrant checkpoint or FSDP, are taken last to first.
    if all(id(weights[name]) in places for name in names):
        return sorted(names, key=lambda name: places[id(weights[name])])
    return sorted(names, key={name: -i for i, name in enumerate(weights)}.__getitem__)
