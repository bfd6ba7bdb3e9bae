"""Following a training loop: its batches, its backward passes and its updates.

A *step* has at most one update by each optimizer. It ends when all have had theirs, or when one
comes again. An update is decided on when an optimizer is about to step with new gradients. One
decision covers every optimizer that those gradients belong to, so a step is never half made.

A failed update is dropped at once. If its batches are at hand, the report waits until the loop asks
for the next batch, which is the only moment at which they can be run again.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...adapters.torch import private
from ...adapters.torch.uncompiled import outside
from ...adapters.torch.unobserved import unobserved
from ...core.undo import Undo
from ...reporting.errors import NonFiniteError
from ...reporting.options import resolve
from .. import alerts, outputs
from ..alerts import Failure
from ..loss_scale import MAX_OVERFLOWS
from ..observing import Observation, leaves_by_path
from ..run import Figures, Run
from ..summaries import Summaries
from . import backward_calls, ranks, verdicts
from .diagnosis import Diagnosis, Job
from .model import Model
from .optimizers import Marks, Optimizers
from .replay import Stage
from .snapshots import Buffers, MicroBatch
from .summaries import summarize
from .suspects import describe_overflows, first_suspect
from .updates import Gate, around_scaled_steps, parameters_of, unwrapped
from .verdicts import BackwardPass, Gradients, Outcome, Verdict, Work

_MAX_KEPT = 1024  # micro-batches, and backward passes, for one update
_MAX_DIAGNOSES = 10  # under "skip", a job with many bad batches must not pay for one each time


@dataclasses.dataclass
class _Step:
    """The step that is under way."""

    figures: Figures = dataclasses.field(default_factory=Figures)
    stepped: set[int] = dataclasses.field(default_factory=set)  # the optimizers, by number
    verdict: Verdict | None = None  # the last
    has_failed: bool = False


class Training:
    """Drives a run from the hooks on its model and optimizers."""

    def __init__(self, run: Run, model: Any, optimizers: Sequence[Any], scaler: Any) -> None:
        self._run, self._undo = run, Undo()
        self._model = None if model is None else Model(model, self._on_model_call, self._undo)
        self._buffers = None if model is None else Buffers(model)
        self._optimizers = Optimizers(self._model)
        self._own = ranks.OwnGradients(self._optimizers.name_of, self._undo)
        self._scaler: Any = None
        self._step, self._last_step, self._work = _Step(), _Step(), Work()
        self._batches: list[MicroBatch] = []
        self._has_begun = self._are_batches_spent = False
        self._node_number = private.next_node_number()  # at the last decision
        self._reads_each_pass = True
        self._abandoned = self._diagnoses = 0
        self._scaled: tuple[int, bool] | None = None  # in `scaler.step`: whose, and if it may step
        self._waiting: Diagnosis | None = None
        self._adopting = Undo()
        self._undo.add(self._adopting.run)
        for optimizer in optimizers:
            self._attach(unwrapped(optimizer))
        self._attach_scaler(scaler)
        if not optimizers:
            self._adopting.register(register_optimizer_step_pre_hook, self._adopt)
        if self._buffers is not None:
            self._buffers.save(is_certain=False)
        self._undo.add(backward_calls.unsubscribe, id(self))
        backward_calls.subscribe(self)

    # Attaching

    def _attach(self, optimizer: torch.optim.Optimizer) -> None:
        number = self._optimizers.add(optimizer)
        Gate(optimizer, lambda again: self._allows(number, again=again), self._undo)

    def _attach_scaler(self, scaler: Any) -> None:
        if scaler is not None and scaler.is_enabled():
            self._scaler = scaler
            around_scaled_steps(scaler, self._scaled_step, self._undo)

    def _adopt(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Attach an optimizer that updates the model, if it was given none. Its hook runs next."""

        def adopt() -> None:
            assert self._model is not None
            mine = set(map(id, parameters_of(optimizer))) - self._optimizers.ids()
            if not mine.isdisjoint(map(id, self._model.root.parameters())):
                self._attach(optimizer)

        if self._optimizers.number_of(optimizer) is None:
            outside(adopt)

    def has_optimizer(self) -> bool:
        """Whether updates are what ends a step."""
        return bool(self._optimizers.all)

    def detach(self) -> None:
        """Remove every hook."""
        self._undo.run()
        self._work, self._batches, self._buffers = Work(), [], None

    # Batches and model calls

    def steps(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Yield each batch, and those of a step that has failed a second time."""
        for batch in loader:
            self.track(batch, None)
            try:
                yield batch
                if self._waiting is not None:
                    with contextlib.closing(self._replayed(self._waiting)) as batches:
                        for again in batches:
                            yield again.fresh()
            except GeneratorExit:
                # The loop was left, perhaps by an error on this rank alone. Nothing can be raised.
                if (error := self._conclude(is_alone=True, shown=True)) is not None:
                    self._run.hold(error, "The loop was left before this could be raised.")
                raise
            self.flush()
        self._batches = []

    def track(self, batch: object, rerun: Callable[[Any], object] | None) -> None:
        """Note that a micro-batch is about to run."""
        if self._replay() is not None:
            return
        self.flush()
        if self._are_batches_spent or not self._work.passes:  # the last ones led to no gradient
            self._batches, self._are_batches_spent, self._has_begun = [], False, False
        self._begin()
        self._batches.append(MicroBatch(batch, rerun))
        if len(self._batches) > _MAX_KEPT:
            self._batches[-1:] = []

    def _begin(self) -> None:
        if not self._has_begun and self._buffers is not None and self._waiting is None:
            self._buffers.save(is_certain=True)
        self._has_begun = True

    def _micro_batch(self) -> int:
        return len(self._batches) - 1 if self._batches else self._work.count

    def _on_model_call(self, args: Any, kwargs: Any) -> int | None:
        """Return the micro-batch that a call belongs to, or None if it is not to be kept."""
        if (replay := self._replay()) is not None:
            replay.note_arguments(args, kwargs)
            return None
        assert self._model is not None
        self._begin()
        self._model.is_sampling = self._run.is_sampled()
        self._model.wants_exact = self._model.is_sampling and _is_logged()
        return self._micro_batch()

    def _replay(self) -> Any:
        return None if self._waiting is None else self._waiting.replay

    # Backward passes

    @unobserved
    def before_backward(self, roots: list[torch.Tensor]) -> Callable[[], None] | None:
        """Prepare to record a backward pass, which may turn out to be another model's."""
        if (replay := self._replay()) is not None:
            return replay.before_backward(roots)  # type: ignore[no-any-return]
        before = self._optimizers.marks()
        if self._work.passes and before != self._work.marks:
            self._abandon()
        if self._world() > 1:
            weights = list(self._optimizers.weights().values())
            if self._run.is_sampled() or not self._own.has_hooks():
                self._own.cover([*weights, *backward_calls.leaves_below(roots)])
            ddp = self._model and self._model.ddp
            self._own.start([] if ddp and not ddp.gradient_as_bucket_view else weights)
        return unobserved(lambda: self._after_backward(roots, before))

    def _after_backward(self, roots: list[torch.Tensor], before: dict[int, Marks]) -> None:
        work, own, marks = self._work, self._own.finish(), self._optimizers.marks()
        # FSDP leaves its shards' gradients alone in a pass that is not reduced.
        is_sharded = self._optimizers.is_sharded()
        touched = {n for n in marks if is_sharded or marks[n] != before.get(n)}
        if not touched:
            return
        losses = [x.detach() for x in roots if x.numel() == 1]
        loss = summarize({str(i): x for i, x in enumerate(losses)}, means=True)
        reads = touched if self._reads_each_pass or self._scaler is not None else ()
        gradients = {n: Gradients(self._optimizers.weights(n)) for n in sorted(reads)}
        work.passes.append(BackwardPass(self._micro_batch(), losses, loss, gradients, own))
        work.touched |= touched
        work.roots, work.marks, work.count = roots, marks, work.count + 1
        work.observed = len(work.observations)
        if len(work.passes) > _MAX_KEPT:  # the first loss that failed is all that the old ones tell
            del work.passes[0 if work.passes[0].loss.is_finite() else 1]

    def _abandon(self) -> None:
        """Forget the backward passes so far, whose gradients the loop has thrown away."""
        current = self._micro_batch()
        self._work = Work(observations=self._work.observations[self._work.observed :])
        self._batches = self._batches[-1:]
        self._abandoned += 1
        if self._model is not None:
            self._model.keep_calls_of(current)
        if self._abandoned == MAX_OVERFLOWS:
            self._run.outputs.warn_once(
                "abandoned",
                f"the optimizer has not stepped after any of the last {MAX_OVERFLOWS} backward "
                "passes, so nothing is being checked; if a GradScaler skips them, pass scaler=",
            )

    def _world(self) -> int:
        """Return the number of ranks that come to every decision."""
        return 1 if self._has_uneven_inputs() else ranks.world_size()

    def _has_uneven_inputs(self) -> bool:
        ddp = self._model and self._model.ddp
        return bool(ddp and private.has_uneven_inputs(ddp))

    # What the user passes

    def observe(self, named: Mapping[str, object]) -> None:
        """Add arrays to the step that is under way, or if none is, to the one that has ended."""
        if (replay := self._replay()) is not None:
            for name, tree in named.items():
                replay.examine(leaves_by_path(tree, name), Stage.LATER)
            return
        run = self._run
        has_begun = self._has_begun or self._work.passes or self._step.stepped
        if has_begun or self._node_number != private.next_node_number() or not run.step:
            self._work.observations.append(Observation(named, is_sampled=run.is_sampled()))
            del self._work.observations[:-_MAX_KEPT]
            return
        observation = Observation(named, is_sampled=(run.step - 1) % run.every == 0)
        last = self._last_step
        if observation.summaries.is_finite():
            figures = Figures()
            observation.add_to(figures)
            figures.series = {
                k: v for k, v in figures.series.items() if k not in last.figures.series
            }
            run.record(run.step - 1, figures, failed=last.has_failed)
        elif last.verdict is None or last.verdict.outcome is Outcome.SOUND:
            self._work.observations.append(observation)  # so it stops the next update

    def take_gradients(self) -> dict[str, object]:
        """End a step that no optimizer will, and return what is to be observed of the model."""
        assert self._model is not None
        self._adopting.run()
        weights = self._optimizers.weights()
        self._reset()
        self._model.activations.clear()
        return {name: x.grad for name, x in weights.items() if x.grad is not None}

    # Updates

    @contextlib.contextmanager
    def _scaled_step(self, optimizer: Any) -> Iterator[None]:
        """Decide before the scaler does, since it steps only if the gradients are finite."""
        number = self._optimizers.number_of(optimizer)
        if number is None and not self._optimizers.all:
            self._adopt(optimizer)
            number = self._optimizers.number_of(optimizer)
        try:
            self._scaled = None if number is None else (number, self._allows(number))
            yield
        finally:
            self._scaled = None

    @unobserved
    def _allows(self, number: int, *, again: bool = False) -> bool:
        """Return whether an optimizer may update. `again` is for a closure's later calls."""
        if self._scaled is not None and self._scaled[0] == number:
            return self._scaled[1]
        if (replay := self._replay()) is not None:
            weights = self._optimizers.weights(number) if replay.follows_gradients else {}
            replay.examine(
                {f"the gradient of {k}": x.grad for k, x in weights.items()}, Stage.LATER
            )
            return False
        self._run.raise_held()
        if again:
            return self._allows_evaluation(number)
        if number in self._step.stepped:
            self._end_step()
        if self._waiting is not None and not self._step.has_failed:
            self._raise(self._conclude())  # the loop has gone on, with no call for a next batch
        step = self._step
        step.stepped.add(number)
        try:
            if step.has_failed:
                self._drop()
                return False
            verdict = self._decide(number)
            if verdict.outcome is Outcome.OVERFLOW:
                # The scaler skips each optimizer whose own gradients overflowed. A fused one is
                # called all the same, and told to do nothing.
                optimizer = self._optimizers.all[number]
                is_told = self._scaler is None or private.takes_found_inf(optimizer)
                return is_told or verdict.final[number].summaries.is_finite()
            return verdict.outcome is Outcome.SOUND
        except NonFiniteError:
            self._end_step()
            raise
        finally:
            if step is self._step and len(step.stepped) == len(self._optimizers.all):
                self._end_step()

    def _allows_evaluation(self, number: int) -> bool:
        """Decide on a later evaluation of a closure. Its step has been counted with the first."""
        verdict = self._measure(number, is_sampled=False)
        if verdict.outcome is not Outcome.FAILED:
            self._reset()
            return True
        is_ended = number not in self._step.stepped
        step = self._last_step if is_ended else self._step
        step.has_failed, self._batches = True, []  # a second run would stop at the first evaluation
        self._fail(verdict, self._run.step - is_ended)
        return False

    def _decide(self, number: int) -> Verdict:
        run, step, verdict = self._run, self._step, self._step.verdict
        if verdict is not None and number in verdict.final and not self._work.passes:
            verdict.final[number] = Gradients(self._optimizers.weights(number))
            if verdict.outcome is Outcome.SOUND and not verdict.final[number].summaries.is_finite():
                verdict.outcome = Outcome.FAILED  # since the decision, so this rank is on its own
                step.has_failed = True
                self._fail(verdict, run.step, world=1)
        else:
            step.verdict = verdict = self._measure(number, is_sampled=run.is_sampled())
            self._add_figures(number, verdict)
            overflowed = verdict.outcome is Outcome.OVERFLOW
            is_incurable = (
                verdict.scale is not None
                and verdict.outcome is not Outcome.FAILED
                and run.overflows.add(verdict.scale, overflowed=overflowed)
            )
            if is_incurable or verdict.outcome is Outcome.FAILED:
                verdict.outcome, step.has_failed = Outcome.FAILED, True
                self._fail(verdict, run.step, is_incurable=is_incurable)
            else:
                self._reset()
        if number in verdict.norms and (verdict.outcome is not Outcome.OVERFLOW):
            step.figures.series.setdefault(self._series("grad_norm", number), verdict.norms[number])
        return verdict

    def _series(self, name: str, number: int) -> str:
        return f"{name}_{number}" if number else name

    def _measure(self, number: int, *, is_sampled: bool) -> Verdict:
        work, optimizers = self._work, self._optimizers
        exact = is_sampled and _is_logged()
        self._sampled: dict[str, list[Summaries]] = {}
        if is_sampled and not self._step.figures.arrays.get(outputs.WEIGHT):
            self._sampled[outputs.WEIGHT] = [summarize(optimizers.weights(), exact=exact)]
        if is_sampled and self._model is not None:
            self._sampled[outputs.ACTIVATION] = list(self._model.activations.values())
        covered = sorted({number, *work.touched.intersection(range(len(optimizers.all)))})
        final = {n: Gradients(optimizers.weights(n), exact=exact) for n in covered}
        if work.passes:
            self._reads_each_pass = work.marks != optimizers.marks() or self._run.step == 0
        scale = None
        if self._scaler is not None:
            device = next(iter(optimizers.weights(number).values())).device
            scale = self._scaler.scale(torch.ones((), dtype=torch.float32, device=device))
        return verdicts.decide(
            work,
            final,
            [summaries for several in self._sampled.values() for summaries in several],
            optimizers=len(optimizers.all),
            scale=scale,
            is_scaled=scale is not None or hasattr(optimizers.all[number], "found_inf"),
            world=self._world(),
            trusts_loss=not self._has_uneven_inputs(),
        )

    def _add_figures(self, number: int, verdict: Verdict) -> None:
        figures, is_sampled = self._step.figures, self._run.is_sampled()
        if verdict.loss is not None:
            figures.series[self._series("loss", number)] = verdict.loss
        if verdict.scale is not None:
            figures.scalars["loss_scale"] = verdict.scale
        if verdict.outcome is Outcome.OVERFLOW:
            return
        for observation in self._work.observations:
            observation.add_to(figures)
        has_failed = verdict.outcome is Outcome.FAILED
        for role, several in self._sampled.items():
            for summaries in several:
                figures.add_arrays(role, summaries.read())
        if is_sampled or has_failed:
            if verdict.loss is not None and outputs.LOSS not in figures.arrays:
                figures.add_arrays(
                    outputs.LOSS, summarize({"loss": verdict.loss}, exact=True).read()
                )
            # A scaler may not have unscaled them yet, and their size is then its own doing.
            for read in verdict.final.values() if verdict.scale is None or has_failed else ():
                found = read.summaries.read() if is_sampled else read.summaries.bad()
                figures.add_arrays(outputs.GRADIENT, found)

    def _reset(self) -> None:
        """Begin the work for the next decision."""
        if self._buffers is not None and self._waiting is None:
            if self._run.is_sampled():
                self._buffers.choose()
            if not self._has_begun:  # no hook tells when this model's steps start
                self._buffers.save(is_certain=False)
        if self._model is not None:
            self._model.forget_calls()
        self._work, self._sampled, self._abandoned = Work(), {}, 0
        self._has_begun, self._are_batches_spent = False, True
        self._node_number = private.next_node_number()

    def _end_step(self) -> None:
        run, step = self._run, self._step
        self._last_step, self._step = step, _Step()
        if self._model is not None:
            self._model.activations.clear()
        run.step += 1
        run.record(run.step - 1, step.figures, failed=step.has_failed)

    # Failures

    def _drop(self) -> None:
        if self._buffers is not None:
            self._buffers.restore()
        self._reset()

    def _fail(
        self, verdict: Verdict, step: int, *, is_incurable: bool = False, world: int | None = None
    ) -> None:
        run, weights = self._run, self._optimizers.weights()
        run.count_skip()
        job = Job(
            self._model,
            self._buffers,
            weights,
            self._optimizers.all,
            self._scaler,
            world or self._world(),
        )
        batches = self._batches if len(self._batches) < _MAX_KEPT else []
        suspect = first_suspect(step, self._work, verdict, weights)
        diagnosis = Diagnosis(job, suspect, list(batches), self._work.count)
        failure = diagnosis.failure
        if is_incurable:
            assert verdict.scale is not None
            failure.kind = alerts.LOSS_SCALE
            failure.notes.append(describe_overflows(run.overflows.count, verdict.scale))
        self._waiting, self._failed_verdict = diagnosis, verdict
        self._is_half_made = len(self._step.stepped) > 1
        self._drop()
        is_due = run.raises or (run.skips_in_a_row == 1 and self._diagnoses < _MAX_DIAGNOSES)
        self._diagnoses += is_due
        if is_due and diagnosis.can_replay:
            return
        if is_due:
            diagnosis.call_model()
        self._raise(self._conclude())

    def _replayed(self, diagnosis: Diagnosis) -> Any:
        verdict = self._failed_verdict
        return diagnosis.replayed(verdict.scale, is_loss_finite=verdict.is_loss_finite)

    def flush(self) -> None:
        """Report the failure that is waiting for its second run, if there is one."""
        diagnosis = self._waiting
        if diagnosis is not None and diagnosis.replay is None:
            if all(batch.rerun is not None for batch in diagnosis.batches):
                with contextlib.closing(self._replayed(diagnosis)) as batches:
                    try:
                        for batch in batches:
                            with torch.enable_grad():
                                batch.rerun(batch.fresh())
                    except Exception as error:
                        diagnosis.note_error(error)
            self._raise(self._conclude())
        self._run.raise_held()

    def finish(self, *, is_alone: bool) -> None:
        """Report all that is outstanding, before the hooks are removed."""
        if is_alone:
            self._raise(self._conclude(is_alone=True))
        self.flush()
        if self._step.stepped:
            self._end_step()
        for observation in self._work.observations:
            if not self._work.passes and (failure := observation.failure(self._run.step)):
                self._work = Work()
                self._run.count_skip()
                self._raise(self._run.fail(failure))
                break

    def _conclude(self, *, is_alone: bool = False, shown: bool = False) -> NonFiniteError | None:
        diagnosis, self._waiting = self._waiting, None
        if diagnosis is None:
            return None
        failure: Failure = diagnosis.conclude(is_alone=is_alone)
        spared = "The update was dropped: the weights and the optimizer's state are as they were."
        if self._is_half_made:
            spared = "This update was dropped. Another optimizer had made its own already."
        failure.notes.append(spared)
        self._batches, self._has_begun = [], False
        is_repeat = failure.kind == alerts.LOSS_SCALE and self._run.overflows.count > MAX_OVERFLOWS
        return self._run.fail(failure, is_new=not is_repeat, shown=shown)

    @staticmethod
    def _raise(error: NonFiniteError | None) -> None:
        if error is not None:
            raise error


def _is_logged() -> bool:
    return resolve(None).output_dir is not None
