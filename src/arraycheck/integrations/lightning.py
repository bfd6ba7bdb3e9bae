"""`monitor` as a callback of Lightning's `Trainer`."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, Literal

from lightning.pytorch import Callback
from lightning.pytorch.strategies import DeepSpeedStrategy

from .. import Monitor, monitor

__all__ = ["MonitorCallback"]


class MonitorCallback(Callback):  # type: ignore[misc]
    """Monitors a `Trainer`. Its history is saved with each checkpoint, and resumed from it.

    Parameters
    ----------
    scaler, on_failure, every, log
        As for `arraycheck.monitor`. The scaler of ``precision="16-mixed"`` is found by itself.

    Attributes
    ----------
    monitor : Monitor or None
        That of the last call of ``fit``.

    Examples
    --------
    ```python
    trainer = lightning.Trainer(callbacks=[MonitorCallback(on_failure="skip")])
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
        self._loaded: dict[str, Any] = {}  # from a checkpoint, before there is a monitor
        self._parameters: list[str] = []  # of `training_step`
        self.monitor: Monitor | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if isinstance(trainer.strategy, DeepSpeedStrategy):
            msg = "MonitorCallback cannot check DeepSpeed, which makes its updates itself"
            raise TypeError(msg)
        state = self.state_dict() if trainer.global_step else {}
        self.monitor = monitor(
            trainer.strategy.model,
            trainer.optimizers,
            scaler=self._scaler_of(trainer),
            **self._settings,
        )
        self.monitor.step, self._loaded = trainer.global_step, {}
        if state:
            self.monitor.load_state_dict(state)
        self._parameters = list(inspect.signature(pl_module.training_step).parameters)

    def _scaler_of(self, trainer: Any) -> Any:
        return self._scaler or getattr(trainer.precision_plugin, "scaler", None)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, index: int) -> None:
        assert self.monitor is not None
        if "dataloader_iter" not in self._parameters:  # such a step fetches its own batches
            self.monitor.track(batch, functools.partial(self._rerun, trainer, pl_module, index))

    def _rerun(self, trainer: Any, module: Any, index: int, batch: Any) -> None:
        """Run `training_step` as Lightning does, but with no callback called and nothing logged."""
        own = vars(module)
        earlier = {"log": own["log"]} if "log" in own else {}
        own["log"] = lambda *args, **kwargs: None
        try:
            takes_index = len(self._parameters) > 1 or self._parameters == ["args"]
            result = trainer.strategy.training_step(batch, *[index][:takes_index])
        finally:
            del own["log"]
            own.update(earlier)
        loss = result.get("loss") if isinstance(result, Mapping) else result
        if module.automatic_optimization and loss is not None:
            loss, scaler = loss / trainer.accumulate_grad_batches, self._scaler_of(trainer)
            module.backward(loss if scaler is None else scaler.scale(loss))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any) -> None:
        assert self.monitor is not None
        self.monitor.flush()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        assert self.monitor is not None
        self.monitor.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self.monitor is not None:
            self.monitor.__exit__(type(exception), exception, exception.__traceback__)

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or ({} if self.monitor is None else self.monitor.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict
