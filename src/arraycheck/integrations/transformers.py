"""`monitor` as a callback of transformers' `Trainer`.

A callback is given neither the batch nor the loss, and `Trainer` logs a running mean in place of a
loss that is NaN. So the monitor takes the loss from the backward pass, as in any loop, and the
batches come from a wrapper around the trainer's `training_step`.
"""

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any, Literal

from transformers import Trainer, TrainerCallback

from .. import Monitor, NonFiniteError, monitor

__all__ = ["MonitorCallback"]

# In `TrainerState.stateful_callbacks`. Under the class's name, `Trainer` would make a new callback
# from JSON when it resumes, and that would lose the `log`.
_STATE_KEY = "arraycheck.monitor"


class MonitorCallback(TrainerCallback):  # type: ignore[misc]
    """Monitors a `Trainer`. Its history is saved with each checkpoint, and resumed from it.

    Parameters
    ----------
    scaler, on_failure, every, log
        As for `arraycheck.monitor`. The scaler of ``fp16=True`` is found by itself.

    Attributes
    ----------
    monitor : Monitor or None
        That of the last call of ``train``.

    Examples
    --------
    ```python
    trainer = Trainer(model, args, train_dataset=data, callbacks=[MonitorCallback()])
    ```
    """

    def __init__(
        self,
        *,
        scaler: Any = None,
        on_failure: Literal["raise", "skip"] = "raise",
        every: int = 10,
        log: Any = None,
    ) -> None:
        self._settings: dict[str, Any] = {"on_failure": on_failure, "every": every, "log": log}
        monitor(**self._settings).close()  # to refuse a wrong one now
        self._scaler = scaler
        self._unwrap: Callable[[], None] = lambda: None
        self.monitor: Monitor | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._close()
        trainer = _calling_trainer()
        if trainer.is_deepspeed_enabled:
            msg = "MonitorCallback cannot check DeepSpeed, which makes its updates itself"
            raise TypeError(msg)
        self.monitor = watching = monitor(
            trainer.model_wrapped, given["optimizer"], scaler=self._scaler, **self._settings
        )
        if _STATE_KEY in state.stateful_callbacks:
            watching.load_state_dict(state.stateful_callbacks[_STATE_KEY])
        watching.step = state.global_step
        original, own = trainer.training_step, vars(trainer)

        @functools.wraps(original)
        def training_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            watching.track(inputs, lambda again: original(model, again, *args, **kwargs))
            return original(model, inputs, *args, **kwargs)

        if "training_step" in own:
            self._unwrap = functools.partial(own.update, training_step=original)
        else:
            self._unwrap = functools.partial(own.pop, "training_step", None)
        trainer.training_step = training_step

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        assert self.monitor is not None
        try:
            self.monitor.flush()
        except NonFiniteError:
            self._close()  # `Trainer` tells its callbacks nothing of an exception
            raise

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        # One may also follow an evaluation, if the model has become the best so far.
        if self.monitor is not None and (control.should_save or control.should_evaluate):
            state.stateful_callbacks[_STATE_KEY] = self.monitor.state_dict()

    on_epoch_end = on_step_end

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._close()

    def _close(self) -> None:
        self._unwrap()
        self._unwrap = lambda: None
        if self.monitor is not None:
            self.monitor.close()


def _calling_trainer() -> Any:
    """Return the trainer that has called a callback, which it does not pass."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if isinstance(caller := frame.f_locals.get("self"), Trainer):
            return caller
    msg = "MonitorCallback works only in a transformers.Trainer; elsewhere, use arraycheck.monitor"
    raise TypeError(msg)
