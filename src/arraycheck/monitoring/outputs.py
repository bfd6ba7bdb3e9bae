"""Where a monitor's figures and alerts go: the user's sink, our own log, and the console.

None of these may stop training. Each that fails gives one warning, and is still tried at later
steps, since a full disk or a lost connection may come back.
"""

import logging
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from ..core.formatting import printable
from ..core.locations import Site
from ..core.stats import Stats
from ..logs import writer
from ..logs.alerts import LoggedAlert, write_alert
from ..logs.format import NON_FINITE, write_line
from ..reporting import console, steps
from ..reporting.options import Options
from .alerts import Alert, in_one_line

PREFIX = "arraycheck/"  # of each scalar's name, which must not replace one of the user's

# What an array is to a training step. This is the `op` of its log line.
LOSS, ACTIVATION, GRADIENT, WEIGHT, OBSERVED = "loss activation gradient weight observed".split()
_PHASES: dict[str, Any] = {LOSS: "forward", ACTIVATION: "forward", GRADIENT: "backward"}
_CONSOLE = Site("monitor", "forward", None, None)

Sink = Callable[[dict[str, float], int], object]


def sink_of(log: Any) -> Sink | None:
    """Return the function for the argument `log`, or raise if it is of no known kind."""
    if hasattr(log, "add_scalar"):
        return lambda scalars, step: [log.add_scalar(*pair, step) for pair in scalars.items()]
    if log is None or callable(log):
        return log  # type: ignore[no-any-return]
    msg = (
        "log must have add_scalar, or be a function of (scalars, step) such as wandb.log, not a "
        f"{type(log).__name__}; for arraycheck's own log, use configure(output_dir=...)"
    )
    raise TypeError(msg)


class Outputs:
    """The outputs of one monitor."""

    def __init__(self, sink: Sink | None) -> None:
        self._sink = sink
        self._warned: set[str] = set()

    def scalars(self, values: dict[str, float], step: int) -> None:
        """Send one step's scalars to the sink."""
        if self._sink is not None:
            try:
                self._sink({PREFIX + name: float(value) for name, value in values.items()}, step)
            except Exception as error:
                self.warn_once("sink", f"its log failed at step {step}: {error!r}")

    def records(self, arrays: Iterable[tuple[str, Stats]], step: int, options: Options) -> None:
        """Append a log line for each array, given with what it is to the step."""
        rank, lines = steps.rank(), dict[str, list[tuple[str, bool]]]()
        for role, s in arrays:
            line = write_line(
                s,
                Site(role, _PHASES.get(role), None, None),  # type: ignore[arg-type]
                finding=None if s.ok or role == ACTIVATION else NON_FINITE,  # it may be a mask
                step=step,
                rank=rank,
                target=options.target,
                dump=None,
            )
            lines.setdefault(writer.file_name(s.device, rank), []).append((line, not s.ok))
        for name, batch in lines.items():
            self._append(name, batch, options)

    def alert(self, alert: Alert, options: Options, *, shown: bool) -> None:
        """Log an alert, and if it is to be `shown`, say it on the console."""
        if options.output_dir is not None:
            logged = LoggedAlert(alert.kind, alert.step, alert.name, alert.rank, in_one_line(alert))
            file = writer.file_name(None, steps.rank())
            self._append(file, [(write_alert(logged), True)], options)
        if shown:
            text = f"arraycheck: {alert}"
            console.say_rate_limited(logging.WARNING, text, _CONSOLE, alert.kind, id(self))

    def warn_once(self, topic: str, problem: str) -> None:
        """Warn of a problem of the monitor's own, unless there has been one on this topic."""
        if topic not in self._warned:
            self._warned.add(topic)
            text = f"arraycheck.monitor: {printable(problem)}. Training goes on."
            try:
                warnings.warn(text, RuntimeWarning, stacklevel=1)
            except RuntimeWarning:  # the program has made warnings errors
                console.say(logging.WARNING, text)

    def _append(self, name: str, lines: list[tuple[str, bool]], options: Options) -> None:
        assert options.output_dir is not None
        file = options.output_dir / name
        try:
            if writer.append(file, lines, options.max_log_bytes):
                self.warn_once("log", f"{file} has reached max_log_bytes, and is dropping lines")
        except OSError as error:
            self.warn_once("log", f"could not write {file}: {error.strerror or error}")
