"""Recording what leads up to an update: the batches, the model's calls and the backward passes."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ...adapters.torch import private
from ...core.undo import Undo
from ...instrument.torch.distributed import is_dtensor
from ..loss_scale import MAX_OVERFLOWS
from ..run import Run
from . import backward_calls, ranks
from .model import Model
from .optimizers import Marks, Optimizers
from .snapshots import Buffers, Kept, MicroBatch, ModelCall
from .summaries import summarize
from .verdicts import BackwardPass, Gradients, Work

_MAX_PASSES = 1024  # that are kept for one update


class Recorder:
    """Holds the `work` since the last decision, and what is needed to take it back."""

    def __init__(self, run: Run, root: Any, on_model_call: Callable[..., Any], undo: Undo) -> None:
        self._run = run
        self.model = None if root is None else Model(root, on_model_call, undo)
        self.buffers = None if root is None else Buffers(root)
        self.optimizers = Optimizers(self.model)
        self.work = Work()
        self.batches: Kept[MicroBatch] = Kept()
        self.calls: Kept[ModelCall] = Kept()  # those that a backward pass has come through
        # The loop computes on an earlier batch than the last that it took, so batches that are
        # given again would not land where they did.
        self.reads_ahead = False
        # The tensors of the last batch, and of the one before it.
        self._tensors: list[list[weakref.ref[torch.Tensor]]] = [[], []]
        self.changes_gradients = False  # between the backward pass and the update, as clipping does
        self.is_frozen = False  # the copy of the buffers is being kept for a second run
        self._own = ranks.OwnGradients(self.optimizers.name_of, undo)
        self._has_begun = self._are_batches_spent = False
        # Autograd numbers its nodes, so a change in the next number shows that a forward pass ran.
        self._at_decision = self._at_batch = private.next_node_number()
        self._unused = 0
        if self.buffers is not None:
            self.buffers.save(is_certain=False)

    def world(self) -> int:
        """Return the number of ranks that come to every decision."""
        return 1 if self.has_uneven_inputs() else ranks.world_size()

    def has_uneven_inputs(self) -> bool:
        """Whether some ranks of DDP may have stopped stepping."""
        ddp = None if self.model is None else self.model.ddp
        return ddp is not None and private.has_uneven_inputs(ddp)

    def has_begun(self) -> bool:
        """Whether there has been any work towards the next update."""
        is_computing = self._at_decision != private.next_node_number()
        return self._has_begun or is_computing or bool(self.work.passes)

    def note_batch(self, batch: MicroBatch) -> None:
        """Note that a micro-batch is about to run."""
        self._tensors = [batch.references(), self._tensors[0]]
        self.release_batches()
        self._begin()
        self.batches.add(batch)
        self._at_batch = private.next_node_number()

    def release_batches(self) -> None:
        """Let go of the batches so far, unless the next update will be computed from them."""
        was_idle = not self.work.passes and self._at_batch == private.next_node_number()
        if self._are_batches_spent or was_idle:
            self.batches.clear()
            self._are_batches_spent = self._has_begun = False

    def note_model_call(
        self, module: torch.nn.Module, args: Any, kwargs: Any
    ) -> Callable[[], None]:
        """Note that the model is about to run. Return what to call if that is trained on."""
        assert self.model is not None
        self._begin()
        self.model.is_sampling = self._run.is_sampled()
        self.model.wants_exact = self._run.wants_records()
        call, batch = ModelCall(module, args, kwargs), next(reversed(self.batches.items), None)
        given = {id(x) for x in (*args, *kwargs.values()) if x is not None}
        current, earlier = (given & {id(x()) for x in some} for some in self._tensors)
        is_stale = bool(earlier and not current)

        def use() -> None:
            kept = self.batches.items
            is_kept = batch in kept and len(kept) == self.batches.count
            call.micro_batch = kept.index(batch) if batch and is_kept else self.work.count
            self.reads_ahead |= is_stale
            self.calls.add(call)

        return use

    def is_last_batch_unused(self) -> bool:
        """Whether the model's calls are known, and none was on the last batch that was taken."""
        calls = self.calls.all() if self.batches.count else []
        return bool(calls) and max(call.number for call in calls) < self._at_batch

    def _begin(self) -> None:
        if not (self._has_begun or self.is_frozen) and self.buffers is not None:
            self.buffers.save(is_certain=True)
        self._has_begun = True

    def _micro_batch(self) -> int:
        return self.batches.count - 1 if self.batches.count else self.work.count

    def before_backward(self, roots: list[torch.Tensor]) -> Callable[[], None]:
        """Prepare for a backward pass, which may turn out to be another model's."""
        before = self.optimizers.marks()
        if self.work.passes and before != self.work.marks:
            self._abandon()
        if self.world() > 1:
            # FSDP calls the hooks of its shards too, when their gradients have been reduced.
            weights = [x for x in self.optimizers.weights().values() if not is_dtensor(type(x))]
            if self._run.is_sampled() or not self._own.has_hooks():
                self._own.cover([*weights, *backward_calls.leaves_below(roots)])
            ddp = None if self.model is None else self.model.ddp
            self._own.start(weights if ddp is None or ddp.gradient_as_bucket_view else [])
        return lambda: self._after_backward(roots, before)

    def _after_backward(self, roots: list[torch.Tensor], before: dict[int, Marks]) -> None:
        work, own, marks = self.work, self._own.finish(), self.optimizers.marks()
        # A shard's marks tell nothing: FSDP leaves it alone in a pass that is not reduced, and a
        # write to it may not be counted.
        is_sharded = self.optimizers.is_sharded()
        touched = {n for n in marks if is_sharded or marks[n] != before.get(n)}
        if not touched:
            return
        losses = [x.detach() for x in roots if x.numel() == 1]
        loss = summarize({str(i): x for i, x in enumerate(losses)}, means=True)
        # A sampled step finds out whether this read is needed, by comparing it with the later one.
        reads = self.changes_gradients or is_sharded or self._run.is_sampled()
        gradients = {n: Gradients(self.optimizers.weights(n)) for n in sorted(touched) if reads}
        work.passes.append(BackwardPass(self._micro_batch(), losses, loss, gradients, own))
        work.touched |= touched
        work.roots, work.marks, work.count = roots, marks, work.count + 1
        work.observed = len(work.observations)
        if len(work.passes) > _MAX_PASSES:  # of the old ones, only a loss that failed still matters
            del work.passes[0 if work.passes[0].loss.is_finite() else 1]

    def _abandon(self) -> None:
        """Forget the backward passes so far, whose gradients the loop has thrown away."""
        self.calls.clear()
        self.batches.keep(self.batches.items[-1:])
        self.work = Work(observations=self.work.observations[self.work.observed :])
        self.count_unused(True)

    def count_unused(self, is_unused: bool) -> None:
        """Count the gradients in a row that were not used for an update, for no known reason."""
        self._unused = self._unused + 1 if is_unused else 0
        if self._unused == MAX_OVERFLOWS:
            self._run.outputs.warn_once(
                "unused",
                f"no update was seen after any of the last {MAX_OVERFLOWS} backward passes, so "
                "nothing is being checked; if a GradScaler skips them, pass scaler=",
            )

    def take_back(self) -> None:
        """Undo what the forward passes have done to the model, and `reset`."""
        if self.buffers is not None:
            self.buffers.restore()
        self.reset()

    def reset(self) -> None:
        """Begin the work for the next decision. The batch stays, since it may have more updates."""
        if self.buffers is not None and not self.is_frozen:
            if self._run.is_sampled():
                self.buffers.choose()
            if not self._has_begun:  # no hook tells when this model's steps start
                self.buffers.save(is_certain=False)
        if self.model is not None:
            self.model.end_call()
        self.calls.clear()
        self.work, self._has_begun, self._are_batches_spent = Work(), False, True
        self._at_decision = private.next_node_number()
