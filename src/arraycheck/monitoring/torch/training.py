"""Following a training loop from update to update.

A *step* has at most one update by each optimizer. It ends when all have had theirs, or when one
comes again. An update is decided on when an optimizer is about to step with new gradients. One
decision covers every optimizer that those gradients belong to, so such a step is never half made.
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
from ...instrument.torch.optimizers import is_inside_step
from ...reporting.errors import NonFiniteError
from ...reporting.options import resolve
from ...tracing.session import is_replaying
from .. import alerts, outputs
from ..observing import Observation, leaves_by_path
from ..run import Figures, Raised, Run
from ..summaries import Summaries
from . import backward_calls, verdicts
from .failures import Failures
from .ranks import weakly
from .recorder import Recorder
from .replay import Replay, Stage
from .snapshots import MicroBatch
from .summaries import summarize
from .suspects import spoilt_weight
from .updates import Gate, around_scaled_steps, has_gate, parameters_of
from .verdicts import Gradients, Outcome, Verdict

_BUFFER = "buffer"
_MAX_OBSERVATIONS = 1024  # that are kept for one update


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
        self._recorder = Recorder(run, model, self._on_model_call, self._undo)
        self._failures = Failures(run, self._recorder)
        self._optimizers = self._recorder.optimizers
        self._step, self._last_step = _Step(), _Step()
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._scaled: tuple[int, bool] | None = None  # in `scaler.step`: whose, and if it may step
        self._is_attached = True
        self._gates: dict[int, Undo] = {}
        self._observed_steps = 0  # that `observe` has counted, while no optimizer was known
        self._input_bytes = 0  # of the last update
        self._spoilt_buffers: set[str] = set()
        for number, optimizer in enumerate(optimizers):
            self._attach(optimizer, number)
        # An optimizer that was given keeps its monitor alive. With none, this hook has to.
        find = weakly(self._find) if optimizers else self._find
        self._undo.register(register_optimizer_step_pre_hook, lambda *x: outside(find, *x))
        if self._scaler is not None:
            self._recorder.changes_gradients = True
            around_scaled_steps(scaler, self._scaled_step, self._undo)
        self._undo.add(backward_calls.unsubscribe, id(self))
        backward_calls.subscribe(self)

    def _attach(self, optimizer: torch.optim.Optimizer, number: int) -> None:
        if number not in self._gates:
            self._gates[number] = Undo()
            self._undo.add(self._gates[number].run)
        self._gates[number].run()
        self._optimizers.all[number : number + 1] = [optimizer]
        Gate(optimizer, lambda again: self._allows(number, again=again), self._gates[number])

    def _find(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Attach any other optimizer that updates our parameters. Its own hooks run after this."""
        optimizers, model = self._optimizers, self._recorder.model
        if optimizers.number_of(optimizer) is not None or (optimizers.all and has_gate(optimizer)):
            return
        ours = optimizers.ids().union(map(id, () if model is None else model.root.parameters()))
        if ours.isdisjoint(map(id, parameters_of(optimizer))):
            return
        if not any(map(is_inside_step, optimizers.all)):  # as ZeRO calls an optimizer of its own
            replaced = optimizers.replaced_by(optimizer)
            self._attach(optimizer, len(optimizers.all) if replaced is None else replaced)
            self._run.step -= self._observed_steps  # those were part of this one
            self._observed_steps = 0

    def has_optimizer(self) -> bool:
        """Whether updates are what ends a step."""
        return bool(self._optimizers.all)

    def flush(self) -> None:
        """Report the failure that is waiting, if there is one."""
        self._failures.flush()

    def close(self, *, is_alone: bool) -> None:
        """Report all that is outstanding, and remove every hook."""
        work = self._recorder.work
        try:
            if self._step.stepped:
                self._end_step()
            if not is_alone:
                self._failures.flush()
            self._failures.report(is_alone=is_alone)
            # No later step will come upon these.
            step, observations = self._run.step, [] if work.passes else work.observations
            found = [observation.failure(step) for observation in observations]
            if self._last_step.verdict and not (is_alone or self._last_step.has_failed):
                found.append(spoilt_weight(step, self._optimizers.weights()))
            if (failure := next(filter(None, found), None)) is not None:
                self._run.count_skip()
                if (error := self._run.fail(failure)) is not None:
                    raise error
        finally:
            self._is_attached = False
            self._undo.run()

    def steps(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Yield each batch, and those of a step that has failed a second time.

        An error is yielded as `Raised`. Raising it here would end a loop that means to go on.
        """
        failures = self._failures
        failures.loaders.append(loader)
        try:
            for batch in loader:
                self.track(batch, loader, None)
                yield batch
                yield from failures.batches_again(loader)
                try:
                    failures.flush()
                except NonFiniteError as error:
                    yield Raised(error)
        except GeneratorExit:
            failures.report_later()
            raise
        finally:
            del failures.loaders[[x is loader for x in failures.loaders].index(True)]
            self._recorder.release_batches()

    def track(self, batch: object, source: object, rerun: Callable[[Any], object] | None) -> None:
        """Note that a micro-batch is about to run."""
        if self._is_attached and self._failures.running() is None:
            self._failures.flush()
            self._recorder.note_batch(MicroBatch(batch, source, rerun))

    def _on_model_call(self, module: Any, args: Any, kwargs: Any) -> Callable[[], None] | None:
        if (diagnosis := self._failures.running()) is not None:
            diagnosis.note_model_call(module, args, kwargs)
            return None
        return None if is_replaying.get() else self._recorder.note_model_call(module, args, kwargs)

    def _replay(self) -> Replay | None:
        diagnosis = self._failures.running()
        return None if diagnosis is None else diagnosis.replay

    @unobserved
    def before_backward(self, roots: list[torch.Tensor]) -> Callable[[], None] | None:
        """Prepare for a backward pass, and return what to call after it."""
        if is_replaying.get():
            return None
        after = (self._replay() or self._recorder).before_backward(roots)
        return None if after is None else unobserved(after)

    def observe(self, named: Mapping[str, object]) -> None:
        """Add arrays to the step that is under way, or if none is, to the one that has ended."""
        run, last, observations = self._run, self._last_step, self._recorder.work.observations
        if (replay := self._replay()) is not None:
            for name, tree in named.items():
                replay.examine(leaves_by_path(tree, name), Stage.LATER)
        elif self._recorder.has_begun() or self._step.stepped or last.verdict is None:
            observations.append(Observation(named, is_sampled=run.is_sampled()))
        else:
            observation = Observation(named, is_sampled=(run.step - 1) % run.every == 0)
            if observation.summaries.is_finite():
                figures = Figures()
                observation.add_to(figures)
                for name in figures.series.keys() & last.figures.series.keys():
                    figures.scalars[name] = figures.series.pop(name)  # the rule has had one
                run.record(run.step - 1, figures, failed=last.has_failed)
            elif last.verdict.outcome is Outcome.SOUND:
                observations.append(observation)  # so it stops the next update
        del observations[:-_MAX_OBSERVATIONS]

    def take_gradients(self) -> dict[str, object]:
        """End a step that no optimizer is known to, and return the model's gradients."""
        self._observed_steps += 1
        self._recorder.reset()
        self._recorder.count_unused(False)
        weights = self._optimizers.weights()
        return {name: x.grad for name, x in weights.items() if x.grad is not None}

    @contextlib.contextmanager
    def _scaled_step(self, optimizer: Any) -> Iterator[None]:
        """Decide before the scaler does, since it steps only if the gradients are finite."""
        self._find(optimizer)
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
        if is_replaying.get():
            return False
        if (diagnosis := self._failures.running()) is not None:
            diagnosis.before_update(self._optimizers.weights(number))
            return False
        self._run.raise_held()
        if again:
            return self._allows_evaluation(number)
        if number in self._step.stepped:
            self._end_step()
        step = self._step
        if not step.has_failed:
            self._failures.report()  # if one waits, the loop has gone on without a next batch
        step.stepped.add(number)
        try:
            if step.has_failed:
                self._recorder.take_back()
                return False
            verdict = self._decide(number)
        except NonFiniteError:
            self._end_step()
            raise
        finally:
            if step is self._step and len(step.stepped) == len(self._optimizers.all):
                self._end_step()
        if verdict.outcome is Outcome.OVERFLOW:
            # The scaler skips each optimizer whose own gradients overflowed. A fused one is called
            # all the same, and told to do nothing.
            is_told = private.takes_found_inf(self._optimizers.all[number])
            return is_told or verdict.final[number].summaries.is_finite()
        return verdict.outcome is Outcome.SOUND

    def _allows_evaluation(self, number: int) -> bool:
        """Decide on a later evaluation of a closure. Its step has been counted with the first."""
        verdict = self._measure(number, {})
        if verdict.outcome is not Outcome.FAILED:
            self._recorder.reset()
            return True
        is_ended = number not in self._step.stepped
        (self._last_step if is_ended else self._step).has_failed = True
        self._recorder.batches.clear()  # a second run would stop at the first evaluation
        self._failures.add(self._run.step - is_ended, verdict, self._scaler, is_half_made=False)
        return False

    def _decide(self, number: int) -> Verdict:
        run, step, verdict = self._run, self._step, self._step.verdict
        undecided: list[Observation] = []
        if verdict is not None and number in verdict.final and not self._recorder.work.passes:
            undecided = self._recorder.work.observations  # they count in the next decision
            verdict.final[number] = Gradients(self._optimizers.weights(number))
            if verdict.outcome is Outcome.SOUND and not verdict.final[number].summaries.is_finite():
                # They have been spoilt since the decision. The other ranks are not listening now.
                verdict.outcome, verdict.world = Outcome.FAILED, 1
        else:
            sampled = self._sample() if run.is_sampled() else {}
            step.verdict = verdict = self._measure(number, sampled)
            overflowed = verdict.outcome is Outcome.OVERFLOW
            self._recorder.count_unused(overflowed and self._scaler is None)
            if verdict.scale is not None and verdict.outcome is not Outcome.FAILED:
                verdict.is_incurable = run.overflows.add(verdict.scale, overflowed=overflowed)
                verdict.outcome = Outcome.FAILED if verdict.is_incurable else verdict.outcome
            self._add_figures(number, verdict, sampled)
        if verdict.outcome is not Outcome.OVERFLOW:
            step.figures.series.setdefault(_series("grad_norm", number), verdict.norms[number])
        if verdict.outcome is Outcome.FAILED:
            step.has_failed = True
            self._failures.add(run.step, verdict, self._scaler, is_half_made=len(step.stepped) > 1)
        else:
            self._recorder.reset()
            self._recorder.work.observations += undecided
        return verdict

    def _sample(self) -> dict[str, list[Summaries]]:
        """Begin the costlier figures. Weights that cannot be read must not stop training."""
        model = self._recorder.model
        sampled = {outputs.ACTIVATION: [] if model is None else list(model.activations.values())}
        try:
            if outputs.WEIGHT not in self._step.figures.arrays:
                weights = summarize(self._optimizers.weights(), exact=self._run.wants_records())
                sampled[outputs.WEIGHT] = [weights]
                if (buffers := self._recorder.buffers) is not None:
                    sampled[_BUFFER] = [summarize(buffers.copies())]
        except (TypeError, ValueError) as error:
            self._run.outputs.warn_once("weights", f"the weights are not watched: {error}")
        return sampled

    def _measure(self, number: int, sampled: dict[str, list[Summaries]]) -> Verdict:
        recorder, optimizers = self._recorder, self._optimizers
        work, exact = recorder.work, self._run.wants_records()
        covered = sorted({number, *work.touched})
        final = {n: Gradients(optimizers.weights(n), exact=exact) for n in covered}
        scale = None
        if self._scaler is not None:  # `get_scale` would wait for the device
            device = next(iter(optimizers.weights(number).values())).device
            scale = self._scaler.scale(torch.ones((), dtype=torch.float32, device=device))
        verdict = verdicts.decide(
            work,
            final,
            sampled.get(outputs.WEIGHT, [Summaries()])[0],
            [x for role, several in sampled.items() if role != outputs.WEIGHT for x in several],
            optimizers=len(optimizers.all),
            scale=scale,
            is_scaled=scale is not None or hasattr(optimizers.all[number], "found_inf"),
            world=recorder.world(),
            trusts_loss=not recorder.has_uneven_inputs(),
        )
        if work.passes and not recorder.changes_gradients:
            recorder.changes_gradients = work.marks != optimizers.marks() or work.differs(final)
        return verdict

    def _add_figures(
        self, number: int, verdict: Verdict, sampled: dict[str, list[Summaries]]
    ) -> None:
        figures, is_sampled = self._step.figures, self._run.is_sampled()
        if verdict.loss is not None:
            figures.series[_series("loss", number)] = verdict.loss
        if verdict.scale is not None:
            figures.scalars["loss_scale"] = verdict.scale
        # The few examples at the end of an epoch give a loss and a norm that are rightly unusual.
        size = sum(call.nbytes for call in self._recorder.calls.items)
        figures.is_comparable &= 4 * size >= self._input_bytes
        self._input_bytes = size if len(self._optimizers.all) == 1 else 0
        for buffers in sampled.pop(_BUFFER, []):
            self._check_buffers(buffers)
        for role, several in sampled.items():
            for summaries in several:
                figures.add_arrays(role, summaries.read())
        if verdict.outcome is Outcome.OVERFLOW:
            return
        has_failed = verdict.outcome is Outcome.FAILED
        if (is_sampled or has_failed) and verdict.loss is not None:
            loss = summarize({_series("loss", number): verdict.loss}, exact=True)
            figures.add_arrays(outputs.LOSS, loss.read())
        for observation in self._recorder.work.observations:
            observation.add_to(figures)
        # A scaler may not have unscaled them yet, and their size is then its own doing.
        for n, read in verdict.final.items():
            if is_sampled and (has_failed or verdict.scale is None):
                figures.add_arrays(outputs.GRADIENT, read.summaries.read())
            elif has_failed and resolve(None).output_dir is not None:
                exact = Gradients(self._optimizers.weights(n), exact=True)
                figures.add_arrays(outputs.GRADIENT, exact.summaries.bad())

    def _check_buffers(self, buffers: Summaries) -> None:
        """Warn of a NaN that was left by a step that the loop or a scaler has dropped."""
        model = self._recorder.model
        bad = [path for path, one in buffers.bad().items() if one.bad == "NaN"]
        if model is not None and not self._spoilt_buffers.issuperset(bad):
            self._spoilt_buffers.update(bad)
            name = model.clean(bad[0])
            what = f"the buffer {name} holds NaN, which a checkpoint or an evaluation would get"
            self._run.warn(alerts.NON_FINITE, self._run.step, name, what)

    def _end_step(self) -> None:
        run, step = self._run, self._step
        self._last_step, self._step = step, _Step()
        if self._recorder.model is not None:
            self._recorder.model.activations.clear()
        run.step += 1
        run.record(run.step - 1, step.figures, failed=step.has_failed)


def _series(name: str, number: int) -> str:
    """Name a series of the optimizer with this number."""
    return f"{name}_{number}" if number else name
