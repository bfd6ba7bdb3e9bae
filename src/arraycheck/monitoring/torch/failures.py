"""When a failed update is diagnosed and reported.

The update is dropped at once. If its batches are at hand, the report waits until the loop asks for
the next batch, which is the only moment at which they can be run again.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ...core import formatting
from ...reporting.errors import NonFiniteError
from .. import alerts
from ..loss_scale import MAX_OVERFLOWS
from ..run import Run
from .diagnosis import Diagnosis
from .recorder import Recorder
from .verdicts import Verdict

_MAX_DIAGNOSES = 10  # under "skip", a job with many bad batches must not pay for one each time


class Failures:
    """The failures of one run. At most one is waiting at a time."""

    def __init__(self, run: Run, recorder: Recorder) -> None:
        self._run, self._recorder = run, recorder
        self.loaders: list[object] = []  # those that `Monitor.steps` is going through
        self._waiting: Diagnosis | None = None
        self._last_note = ""
        self._diagnoses = 0

    def is_waiting(self) -> bool:
        """Whether a failure has yet to be reported."""
        return self._waiting is not None

    def running(self) -> Diagnosis | None:
        """Return the failure whose second run is under way, if there is one."""
        is_running = self._waiting is not None and self._waiting.replay is not None
        return self._waiting if is_running else None

    def add(self, step: int, verdict: Verdict, scaler: Any, *, is_half_made: bool) -> None:
        """Count a failure. Report it now, unless it is to wait for its second run."""
        run, recorder = self._run, self._recorder
        run.count_skip()
        self._waiting = diagnosis = Diagnosis(step, verdict, recorder, scaler, self.loaders)
        if verdict.is_incurable:
            diagnosis.failure.kind = alerts.LOSS_SCALE
            diagnosis.failure.notes.append(
                f"No loss scale cures it: the gradients have overflowed {run.overflows.count} "
                f"times, and the scale has fallen to {formatting.number(verdict.scale)}."
            )
        self._last_note = (
            "This update was dropped. Another optimizer had made its own already."
            if is_half_made
            else "The update was dropped: the weights and the optimizer's state are as they were."
        )
        recorder.is_frozen = True
        recorder.take_back()
        is_due = run.raises or (run.skips_in_a_row == 1 and self._diagnoses < _MAX_DIAGNOSES)
        self._diagnoses += is_due
        waits = is_due and diagnosis.can_replay
        # A loop that is to go on should not have its body run twice, if the model alone will do.
        spares_loop = waits and not run.raises and diagnosis.batches[0].rerun is None
        if is_due and (spares_loop or not waits):
            diagnosis.call_model()
        if not waits or (spares_loop and diagnosis.is_located()):
            self.report()
        else:
            diagnosis.wait()

    def batches_again(self, loader: object) -> Iterator[object]:
        """Yield the batches of the failure that is waiting, if they are all from this loader."""
        diagnosis = self._waiting
        if diagnosis is not None and all(batch.source is loader for batch in diagnosis.batches):
            if not self._run.raises:
                count = formatting.count(len(diagnosis.batches), "more time")
                self._last_note += f" To find the line, the loop's body was run {count}."
            with contextlib.closing(diagnosis.replayed()) as batches:
                for batch in batches:
                    yield batch.fresh()

    def flush(self) -> None:
        """Report the failure that is waiting, after running it again if there is a function to."""
        diagnosis = self._waiting
        if diagnosis is not None and diagnosis.replay is None:
            if all(batch.rerun is not None for batch in diagnosis.batches):
                with contextlib.closing(diagnosis.replayed()) as batches, torch.enable_grad():
                    try:
                        for batch in batches:
                            assert batch.rerun is not None
                            batch.rerun(batch.fresh())
                    except Exception as error:
                        diagnosis.note_error(error)
            self.report()
        self._run.raise_held()

    def report(self, *, is_alone: bool = False) -> None:
        """Report the failure that is waiting, with what is known of it by now."""
        if (error := self._conclude(is_alone=is_alone, shown=False)) is not None:
            raise error

    def report_later(self) -> None:
        """Do so for a loop that was left, perhaps by an error on this rank alone."""
        if (error := self._conclude(is_alone=True, shown=True)) is not None:
            self._run.hold(error, "The loop was left before this could be raised.")

    def _conclude(self, *, is_alone: bool, shown: bool) -> NonFiniteError | None:
        if (diagnosis := self._waiting) is None:
            return None
        try:
            failure = diagnosis.conclude(is_alone=is_alone)
        finally:
            self._waiting, self._recorder.is_frozen = None, False
            self._recorder.release_batches()
        failure.notes.append(self._last_note)
        is_repeat = failure.kind == alerts.LOSS_SCALE and self._run.overflows.count > MAX_OVERFLOWS
        return self._run.fail(failure, is_new=not is_repeat, shown=shown)
