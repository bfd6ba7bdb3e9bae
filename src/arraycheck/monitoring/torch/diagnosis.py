"""From a failed update to the line: run it again, on every rank at once, and pool what is found.

With the step's batches, the whole step is run again. Without them, only the model's calls are, with
the arguments that its hook kept. Every rank must do the same, or one would wait for ever in a
collective of DDP or FSDP. So each choice here is made from what all ranks have been told.
"""

import copy
import gc
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from ...core.undo import Undo, undoing
from ...tracing.hooks import describe_fault
from ..alerts import Failure
from ..observing import leaves_by_path, save_batch
from . import ranks
from .model import Model
from .replay import Located, Replay, Stage
from .snapshots import Buffers, MicroBatch, ModelCall, RandomState
from .suspects import Suspect
from .updates import parameters_of, unwrapped

T = TypeVar("T")

_USE_STEPS = "take the batches from monitor.steps(loader)"
_PASSED = (
    "The step passed when it was run again, with the same batch and random state. That points to "
    "faulty hardware or a race, unless it depends on something that cannot be rewound: a counter "
    "or a generator of your own, or torch.compile, which is off in the second run."
)


class Job(NamedTuple):
    """What a step runs on."""

    model: Model | None
    buffers: Buffers | None
    weights: Mapping[str, torch.Tensor]
    optimizers: Sequence[torch.optim.Optimizer]
    scaler: Any
    world: int


class _Account(NamedTuple):
    """What each rank tells the others first."""

    suspect: Suspect | None
    batches: int  # how many it can run again
    calls: int  # and of the model's calls


class Diagnosis:
    """One failed update. Making it takes a collective."""

    def __init__(
        self, job: Job, own: Suspect | None, batches: list[MicroBatch], passes: int
    ) -> None:
        self._job, self.batches = job, batches
        self._calls: list[ModelCall] = list(job.model.calls) if job.model else []
        self.replay: Replay | None = None  # while one is running
        self._last_run: Replay | None = None
        self._notes: list[str] = []
        self._ran_step = False
        calls = len(self._calls) if all(call.can_repeat() for call in self._calls) else 0
        accounts = self._gather(_Account(own, len(batches), calls))
        suspects = {rank: one.suspect for rank, one in enumerate(accounts) if one.suspect}
        self._rank = min(suspects, key=lambda rank: suspects[rank][:3])
        self._first = first = suspects[self._rank]
        self.failure = first.failure
        self.failure.micro_batches = len(batches) or passes
        self._peers = [r for r, one in suspects.items() if one[:3] == first[:3] and r != self._rank]
        is_old = first.micro_batch < 0  # it was in the weights, so this step has no line to show
        self.can_replay = not is_old and {one.batches for one in accounts} == {len(batches)} - {0}
        self._can_call = not is_old and {one.calls for one in accounts} == {calls} - {0}

    def _gather(self, own: T) -> list[T]:
        return ranks.gather_objects(own) if self._job.world > 1 else [own]

    def replayed(self, scale: float | None, *, is_loss_finite: bool) -> Iterator[MicroBatch]:
        """Yield each micro-batch for its second run, and then take back what that has changed."""
        job, undo = self._job, Undo()
        try:
            self._rewind(undo)
            _preserve_schedules(job.optimizers, undo)
            if job.scaler is not None and scale is not None:
                state = job.scaler.state_dict()
                undo.add(job.scaler.load_state_dict, state)
                job.scaler.load_state_dict(state | {"scale": scale})
            _clear_gradients(job.optimizers, undo)
            replay = self._start(undo)
            replay.follows_gradients = scale is None or is_loss_finite
            if any(batch.has_changed() for batch in self.batches):
                self._notes.append("The loop had written to the batch before the second run.")
            for number, batch in enumerate(self.batches):
                replay.begin(number, batch.leaves())
                batch.random.restore()
                yield batch
            self._ran_step = True
        finally:
            undo.run()

    def note_error(self, error: Exception) -> None:
        """Note that a second run has raised."""
        self._notes.append(f"The second run raised {error!r}.")

    def call_model(self) -> None:
        """Run the model's calls again, which shows the origin of a loss that failed in it."""
        if not self._can_call or self._first.stage is not Stage.FORWARD:
            return

        def call(undo: Undo) -> None:
            self._rewind(undo)
            if self._job.model is not None:
                undo.add(_reshard, self._job.model.root)
            replay = self._start(undo)
            for one in self._calls:
                replay.begin(one.micro_batch, {})
                replay.note_arguments(one.args, one.kwargs)
                outputs = one.repeat()
                replay.has_run = True
                replay.examine(leaves_by_path([outputs], "output"), Stage.FORWARD, masks_too=False)

        try:
            undoing(call)
        except Exception as error:
            self.note_error(error)

    def _rewind(self, undo: Undo) -> None:
        undo.add(RandomState().restore)
        if self._job.buffers is not None:
            self._job.buffers.restore()
            undo.add(self._job.buffers.restore)

    def _start(self, undo: Undo) -> Replay:
        undo.add(setattr, self, "replay", None)
        self.replay = self._last_run = Replay(self._job.model, self._job.weights, undo)
        return self.replay

    def conclude(self, *, is_alone: bool = False) -> Failure:
        """Put together what is known. If `is_alone`, the other ranks may not be listening."""
        run, failure = self._last_run, self.failure
        if run is not None and run.fault():
            self._notes.append(f"The line is not known: {run.fault()}.")
        own = None if run is None else run.located, self._notes
        everyone = dict(enumerate([own] if is_alone else self._gather(own)))
        me = 0 if self._job.world == 1 else int(torch.distributed.get_rank())
        everyone = {me: own} if is_alone else everyone
        found = {rank: located for rank, (located, _) in everyone.items() if located is not None}
        if is_alone and self._rank != me:
            found = {}  # this rank has at most seen the NaN arrive
        rank = min(
            found, key=lambda r: (found[r].when, not found[r].origin.exact), default=self._rank
        )
        doubts = list(dict.fromkeys(note for _, notes in everyone.values() for note in notes))
        if found:
            self._add(found[rank], rank)
        else:
            failure.notes += self._unexplained(is_sure=not (doubts or is_alone))
        saved = self._save() if rank == me else []
        saved = saved if is_alone else self._gather(saved)[rank]
        failure.notes += doubts + saved
        return failure

    def _add(self, located: Located, rank: int) -> None:
        failure, origin = self.failure, located.origin
        failure.origin, failure.rows = origin, located.rows
        failure.micro_batch, failure.batch_size = located.when[0], located.batch_size
        failure.rank = failure.rank if self._job.world == 1 else rank
        if origin.phase == "input":
            failure.name = origin.name
        else:
            failure.module = origin.name

    def _unexplained(self, *, is_sure: bool) -> list[str]:
        """Say why there is no origin."""
        notes, has_run = [], self._last_run is not None and self._last_run.has_run
        if self._job.world > 1 and self._first.is_shared:
            notes.append("It was first seen after a reduction, so any rank may have made it.")
        elif self._peers and self._first.micro_batch >= 0:
            notes.append(f"{len(self._peers):,} more of the ranks failed at the same point.")
        if self._first.micro_batch < 0 or not is_sure:
            return notes
        if self._ran_step and has_run and self._first.stage is not Stage.LATER:
            notes.append(_PASSED)
        elif has_run and not self._ran_step:
            notes.append(
                "The model's outputs were finite when it was called again, so the loss function "
                "is the likeliest cause."
            )
        if not self.batches:
            notes.append(f"For the line, {_USE_STEPS}.")
        return notes

    def _save(self) -> list[str]:
        at, step = self.failure.micro_batch, self.failure.step
        if self.batches:
            chosen = self.batches[at : at + 1] if at is not None else self.batches
            batches = [batch.fresh() for batch in chosen]
        else:
            calls = [call for call in self._calls if at in (None, call.micro_batch)]
            batches = [call.arguments() for call in calls]
        try:
            return save_batch(batches[0] if len(batches) == 1 else batches or None, step)
        except Exception as error:
            return [f"The batch is not saved: {describe_fault(error)}."]


def _clear_gradients(optimizers: Sequence[torch.optim.Optimizer], undo: Undo) -> None:
    """Clear the gradients now and after the second run, wherever the loop itself does that."""
    weights = [(x, x.grad is None) for one in optimizers for x in parameters_of(one)]

    def clear() -> None:
        for x, was_unset in weights:
            if was_unset or x.grad is None:
                x.grad = None
            else:
                x.grad.detach().zero_()

    undo.add(clear)
    clear()


def _preserve_schedules(optimizers: Sequence[torch.optim.Optimizer], undo: Undo) -> None:
    """Take back the steps that the loop makes of learning-rate schedulers in the second run."""
    # An optimizer does not know its schedulers, so they are looked for among all objects.
    base = torch.optim.lr_scheduler.LRScheduler
    for scheduler in [x for x in gc.get_objects() if issubclass(type(x), base)]:
        if any(unwrapped(vars(scheduler).get("optimizer")) is one for one in optimizers):
            state = {k: copy.copy(v) if type(v) is list else v for k, v in vars(scheduler).items()}
            undo.add(vars(scheduler).update, state)
    for group in (group for one in optimizers for group in one.param_groups):
        undo.add(group.update, dict(group))
        if isinstance(rate := group.get("lr"), torch.Tensor):
            undo.add(rate.copy_, rate.clone())


def _reshard(root: torch.nn.Module) -> None:
    """Free the weights that FSDP has gathered for a backward pass that will not come."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in root.modules() if fsdp else ():
        if isinstance(module, fsdp.FSDPModule):  # type: ignore[union-attr]
            module.reshard()
