"""From a failed update to the line: run it again, on every rank at once, and pool what is found.

With the step's batches, the whole step is run again. Without them, only the model's calls are, with
the arguments that its hook kept. Every rank must do the same, or one would wait for ever in a
collective of DDP or FSDP. So each choice here is made from what all ranks have been told.
"""

import dataclasses
import sys
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from ...core.undo import Undo
from ..alerts import Failure
from ..observing import leaves_by_path, save_batch
from . import ranks
from .recorder import Recorder
from .replay import Located, Replay, Stage
from .snapshots import MicroBatch, ModelCall, RandomState, Schedules
from .suspects import Suspect, first_suspect
from .updates import parameters_of
from .verdicts import Verdict

T = TypeVar("T")

_CARRIED = "if the loop carries it from step to step, the first run may have left it so"
_OTHER_ARGUMENTS = "The second run gave the model other arguments, so it could not show the line."
_READS_AHEAD = (
    "The loop takes each batch before it is done with the last, so the step cannot be run again; "
    "for the line, use monitor.track."
)
_IN_THE_LOSS = (
    "The model's outputs were finite when it was called again, so the loss function is the "
    "likeliest cause, or else faulty hardware or a race."
)
_PASSED = (
    "The step passed when it was run again, with the same batch and random state. That points to "
    "faulty hardware or a race, unless it depends on something that cannot be rewound: other data, "
    "a counter or a generator of your own, or torch.compile, which is off in the second run."
)


class _Account(NamedTuple):
    """What each rank tells the others first."""

    suspect: Suspect | None
    batches: int  # how many it can run again
    calls: int  # and of the model's calls


class Diagnosis:
    """One failed update. Making it takes a collective. `loaders` can give their batches again."""

    def __init__(
        self, step: int, verdict: Verdict, recorder: Recorder, scaler: Any, loaders: list[object]
    ) -> None:
        self._verdict, self._scaler = verdict, scaler
        self._model, self._buffers = recorder.model, recorder.buffers
        self._optimizers = recorder.optimizers.all
        self._weights = {} if self._model is None else self._model.parameters()
        self._weights |= recorder.optimizers.weights()
        self._reads_ahead = recorder.reads_ahead or recorder.is_last_batch_unused()
        self.batches = [] if self._reads_ahead else recorder.batches.all()
        self._calls = sorted(recorder.calls.all(), key=lambda call: call.number)
        self._lost_batches = recorder.batches.count > len(self.batches)
        self._repeated: set[int] = set()  # those that the second run has made alike
        self.replay: Replay | None = None  # while one is running
        self._undo = Undo()  # ends it
        self._schedules: Schedules | None = None
        self._located: Located | None = None
        self._ran_step = self._ran_model = False
        self._doubts: list[str] = []

        can_give = all(x.rerun or any(x.source is one for one in loaders) for x in self.batches)
        can_call = all(call.can_repeat() for call in self._calls)
        own = first_suspect(step, recorder.work, verdict, self._weights)
        counts = len(self.batches) * can_give, len(self._calls) * can_call
        accounts = self._gather(_Account(own, *counts))
        suspects = {rank: one.suspect for rank, one in enumerate(accounts) if one.suspect}
        self._rank = min(suspects, key=lambda rank: suspects[rank][:3])
        self._first = first = suspects[self._rank]
        self._peers = sum(one[:3] == first[:3] for one in suspects.values()) - 1
        self.failure = first.failure
        self.failure.micro_batches = len(self.batches) or recorder.work.count
        is_new = first.micro_batch >= 0  # or it was in the weights, and this step has no line
        self.can_replay = is_new and {one.batches for one in accounts} == {counts[0]} - {0}
        self._can_call = is_new and {one.calls for one in accounts} == {counts[1]} - {0}

    def _gather(self, own: T) -> list[T]:
        return ranks.gather_objects(own) if self._verdict.world > 1 else [own]

    def wait(self) -> None:
        """Prepare for a second run that comes after the rest of the loop's body."""
        self._schedules = Schedules(self._optimizers)

    def replayed(self) -> Generator[MicroBatch, None, None]:
        """Yield each micro-batch for its second run, and then take back what that has changed."""
        undo, scale = self._undo, self._verdict.scale
        self._ran_model = False
        try:
            if self._schedules is not None:
                undo.add(Schedules(self._optimizers).restore)
                self._schedules.restore()
            if scale is not None:
                state = self._scaler.state_dict()
                undo.add(self._scaler.load_state_dict, state)
                self._scaler.load_state_dict(state | {"scale": scale})
            _clear_gradients(self._optimizers, undo)
            if any(batch.has_changed() for batch in self.batches):
                self._doubts.append("The loop had written to the batch before the second run.")
            replay = self._start()
            # Beside a loss that failed, a scaler's own overflows would be a false lead.
            replay.follows_gradients = scale is None or self._verdict.is_loss_finite
            for number, batch in enumerate(self.batches):
                if self.replay is None:  # the monitor has been closed
                    return
                replay.begin(number, batch.leaves())
                batch.random.restore()
                yield batch
            self._ran_step = replay.has_run
        finally:
            undo.run()

    def before_update(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Handle an update of the second run, which is dropped like that of the first."""
        assert self.replay is not None
        self.replay.before_update(weights)
        if self._buffers is not None:  # the loop may be about to save or to average them
            self._buffers.restore()

    def note_model_call(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """Handle a call of the model in the second run."""
        assert self.replay is not None
        self.replay.note_arguments(args, kwargs)
        again = ModelCall(module, args, kwargs)
        self._repeated |= {n for n, call in enumerate(self._calls) if call.is_like(again)}

    def is_located(self) -> bool:
        """Whether any rank has found an exact origin. It takes a collective."""
        own = self._located
        return any(self._gather(own is not None and own.origin.exact and not own.is_from_outside))

    def note_error(self, error: Exception) -> None:
        """Note that a second run has raised."""
        self._doubts.append(f"The second run raised {error!r}.")

    def call_model(self) -> None:
        """Run the model's calls again, which shows the origin of a loss that failed in it."""
        if not self._can_call or self._first.stage is not Stage.FORWARD:
            return
        assert self._model is not None
        try:
            self._undo.add(_reshard, self._model.root)
            replay = self._start()
            for call in self._calls:
                batches = self.batches[call.micro_batch : call.micro_batch + 1]
                replay.begin(call.micro_batch, batches[0].leaves() if batches else {})
                replay.note_arguments(call.args, call.kwargs)
                outputs = leaves_by_path(call.repeat(), "output")
                replay.examine(outputs, Stage.FORWARD, masks_too=False)
            self._ran_model = True
        except Exception as error:
            self.note_error(error)
        finally:
            self._undo.run()

    def _start(self) -> Replay:
        undo = self._undo
        undo.add(RandomState().restore)
        if self._buffers is not None:
            self._buffers.restore()
            undo.add(self._buffers.restore)
        undo.add(self._end)
        self.replay = Replay(self._model, self._weights, undo)
        return self.replay

    def _end(self) -> None:
        replay, self.replay = self.replay, None
        if replay is not None:
            self._located = replay.located
            if fault := replay.fault():
                self._doubts.append(f"The line is not known: {fault}.")

    def conclude(self, *, is_alone: bool) -> Failure:
        """Put together what is known. If `is_alone`, the other ranks may not be listening."""
        self._undo.run()
        me = int(torch.distributed.get_rank()) if self._verdict.world > 1 else 0
        rank, located, doubts = self._pool(me if is_alone else None)
        # A loop that carries a state, such as an RNN's, now has the one that the failure left, and
        # one with a second source of data has its next batch. The model's own arguments were kept.
        is_other = self._ran_step and len(self._repeated) < len(self._calls)
        is_other = is_other if is_alone else any(self._gather(is_other))
        is_carried = self._ran_step and located is not None and located.is_from_outside
        if is_carried or (is_other and located is None):
            earlier, self._located = (rank, located), None
            if is_other and not is_carried:
                self.batches = []  # they are not what failed
            if not is_alone:
                self.call_model()
                rank, located, doubts = self._pool(None)
            if located is None and earlier[1] is not None:
                rank, located = earlier[0], _doubted(earlier[1], _CARRIED)
            elif located is None:
                doubts = [*doubts, _OTHER_ARGUMENTS]
        if located is None:
            self.failure.notes += self._unexplained(is_sure=not (doubts or is_alone))
        else:
            self._add(_doubted(located, "see the notes above") if doubts else located, rank)
        saved = self._save() if rank == me else []
        self.failure.notes += doubts + (saved if is_alone else self._gather(saved)[rank])
        return self.failure

    def _pool(self, alone: int | None) -> tuple[int, Located | None, list[str]]:
        """Return the rank that failed first, what it found, and every rank's doubts."""
        if alone is not None:  # any other rank has at most seen the NaN arrive
            return self._rank, self._located if alone == self._rank else None, self._doubts
        everyone = self._gather((self._located, self._doubts))
        found = {rank: located for rank, (located, _) in enumerate(everyone) if located is not None}
        order = {rank: (one.when, not one.origin.exact) for rank, one in found.items()}
        rank = min(order, key=order.__getitem__, default=self._rank)
        return rank, found.get(rank), list(dict.fromkeys(x for _, own in everyone for x in own))

    def _add(self, located: Located, rank: int) -> None:
        failure, origin = self.failure, located.origin
        failure.origin, failure.rows = origin, located.rows
        failure.micro_batch, failure.batch_size = located.when[0], located.batch_size
        failure.rank = failure.rank if self._verdict.world == 1 else rank
        if origin.phase == "input":
            failure.name = origin.name
        else:
            failure.module = origin.name

    def _unexplained(self, *, is_sure: bool) -> list[str]:
        """Say why there is no origin."""
        first, notes = self._first, list[str]()
        if first.micro_batch < 0:
            return notes
        if self._verdict.world > 1 and first.is_shared:
            notes.append("It was first seen after a reduction, so any rank may have made it.")
        elif self._peers:
            notes.append(f"{self._peers:,} more of the ranks failed at the same point.")
        if is_sure and self._ran_step and first.stage is not Stage.LATER:
            notes.append(_PASSED)
        elif is_sure and self._ran_model:
            notes.append(_IN_THE_LOSS)
        if self._reads_ahead:
            notes.append(_READS_AHEAD)
        elif self._lost_batches:
            notes.append("The step's batches were too many or too large to keep for a second run.")
        elif not (self.batches or self._ran_step):
            notes.append("For the line, take the batches from monitor.steps(loader).")
        return notes

    def _save(self) -> list[str]:
        at = self.failure.micro_batch
        batches = [batch.fresh() for n, batch in enumerate(self.batches) if at in (None, n)]
        batches = batches or [x.arguments() for x in self._calls if at in (None, x.micro_batch)]
        return save_batch(batches[0] if len(batches) == 1 else batches or None, self.failure.step)


def _doubted(located: Located, caveat: str) -> Located:
    reason = f"{located.origin.reason}; {caveat}"
    return located._replace(origin=dataclasses.replace(located.origin, reason=reason, exact=False))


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


def _reshard(root: torch.nn.Module) -> None:
    """Free the weights that FSDP has gathered for a backward pass that will not come."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in root.modules() if fsdp else ():
        if isinstance(module, fsdp.FSDPModule):  # type: ignore[union-attr]
            module.reshard()
