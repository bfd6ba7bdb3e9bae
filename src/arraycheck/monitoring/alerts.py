"""What a monitor reports: an `Alert`, and for a failed step the `Failure` that it is made from."""

import dataclasses

from ..core import formatting
from ..core.locations import place_of
from ..core.stats import Stats
from ..tracing.origin import Origin

NON_FINITE, SPIKE, GROWTH, LOSS_SCALE = "non-finite", "spike", "growth", "loss-scale"
_MAX_ROWS = 8


@dataclasses.dataclass(frozen=True)
class Alert:
    """Something that a `Monitor` has noticed. It prints as its message and its origin.

    Attributes
    ----------
    kind : str
        ``"non-finite"``, ``"spike"``, ``"growth"`` or ``"loss-scale"``.
    step : int
        The step, counted from 0.
    name : str or None
        The module, parameter or observed path that began it. For a spike, the series.
    rank : int or None
        In a job of several processes, the rank that failed first, or else the one that noticed.
    message : str
        What happened, in plain words.
    origin : Origin or None
        Where the NaN or Inf was made, if the step could be run again and failed again.
    micro_batch : int or None
        Which of the step's batches failed, counted from 0, if that is known.
    rows : tuple of int or None
        The rows of that batch in which the NaN or Inf began, if it began in rows.

    Examples
    --------
    >>> import arraycheck as ac
    >>> with ac.monitor(on_failure="skip") as monitor:
    ...     for loss in [0.9, 0.8, float("nan")]:
    ...         monitor.observe(loss=loss)
    >>> [(alert.kind, alert.step, alert.name) for alert in monitor.alerts]
    [('non-finite', 2, 'loss')]
    """

    __module__ = "arraycheck"

    kind: str
    step: int
    name: str | None
    rank: int | None
    message: str
    origin: Origin | None = None
    micro_batch: int | None = None
    rows: tuple[int, ...] | None = None

    def __str__(self) -> str:
        return self.message if self.origin is None else f"{self.message}\n\n{self.origin!r}"


@dataclasses.dataclass
class Failure:
    """What is known of a failed step. A diagnosis adds to it, and ranks send it to each other."""

    step: int
    rank: int | None
    what: str  # such as "the loss is NaN"
    name: str | None
    stats: Stats | None = None
    kind: str = NON_FINITE
    origin: Origin | None = None
    module: str | None = None
    micro_batch: int | None = None
    micro_batches: int = 1
    rows: tuple[int, ...] | None = None
    batch_size: int = 0
    notes: list[str] = dataclasses.field(default_factory=list)

    def to_alert(self) -> Alert:
        """Write it up."""
        facts = []
        if self.micro_batch is not None and self.micro_batches > 1:
            facts.append(f"micro-batch {self.micro_batch} of {self.micro_batches} (counted from 0)")
        if self.rows:
            facts.append(self._describe_rows(self.rows))
        if self.module:
            facts.append(f"module {self.module}")
        began = f"It began in {', '.join(facts)}." if facts else None
        lines = [f"{heading(self.step, self.rank)}: {self.what}", began, *self.notes]
        message = "\n  ".join(formatting.printable(line) for line in lines if line)
        name = self.module or self.name
        return Alert(
            self.kind, self.step, name, self.rank, message, self.origin, self.micro_batch, self.rows
        )

    def _describe_rows(self, rows: tuple[int, ...]) -> str:
        if len(rows) == self.batch_size > 1:
            return "every row of the batch"
        more = f" and {len(rows) - _MAX_ROWS:,} more" if len(rows) > _MAX_ROWS else ""
        listed = ", ".join(map(str, rows[:_MAX_ROWS]))
        return f"{'row' if len(rows) == 1 else 'rows'} {listed}{more} of the batch"


def in_one_line(alert: Alert) -> str:
    """Write an alert for a table, whose other columns have the step and the rank."""
    first, *rest = alert.message.partition(": ")[2].split("\n  ")
    if (origin := alert.origin) is not None:
        place = f", at {place_of(origin.filename, origin.lineno)}" if origin.filename else ""
        rest.insert(0, f"Origin{'' if origin.exact else ', not exact'}: {origin.reason}{place}.")
    return " ".join([f"{first}." if rest else first, *rest])


def heading(step: int, rank: int | None) -> str:
    """Write how a message starts."""
    return f"step {step}" if rank is None else f"step {step}, rank {rank}"
