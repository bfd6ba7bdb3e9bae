"""The error that a failed check raises, and its message."""

from typing import TYPE_CHECKING, Any, cast

from ..core import formatting
from ..core.locations import Site
from ..core.stats import Stats

if TYPE_CHECKING:
    from ..tracing.origin import Origin

_MAX_LEAVES = 5


class NonFiniteError(FloatingPointError):
    """A checked array holds a NaN or Inf that was not allowed.

    It is a `FloatingPointError`, and can be pickled.

    Parameters
    ----------
    message : str
        What failed, and where it was checked.
    stats : Stats, optional
        The statistics of what failed.

    Attributes
    ----------
    stats : Stats
        The statistics of the array or tree. The error keeps no other copy of the data. None if
        the error was rebuilt from its message alone, as a PyTorch DataLoader does, or if a
        `monitor` learnt of the failure when the array was gone.
    origin : Origin or None
        From `guard` or a `monitor`, where the value was made. Otherwise None.
    step : int or None
        From a `monitor`, the step that failed. Otherwise None.
    rank : int or None
        From a `monitor` in a job of several processes, the rank that failed first. Otherwise None.

    Examples
    --------
    >>> import arraycheck as ac
    >>> try:
    ...     ac.check([1.0, float("inf")], "loss")
    ... except ac.NonFiniteError as error:
    ...     print(error.stats.name, error.stats.first_bad)
    loss (1,)
    """

    __module__ = "arraycheck"

    origin: "Origin | None" = None
    step: int | None = None
    rank: int | None = None

    def __init__(self, message: str, stats: Stats | None = None) -> None:
        super().__init__(message)
        self.stats = cast(Stats, stats)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.stats), self.__dict__


def describe_failure(
    checked: Stats, offenders: list[Stats], site: Site, step: int, notes: list[str]
) -> str:
    """Write the message for `checked`, of whose arrays `offenders` failed."""
    # The first line is worded as PaddlePaddle's, because people search their logs for that.
    first = offenders[0]
    counts = f"num_nan={first.num_nan}, num_inf={first.num_inf}, num_zero={first.num_zero}"
    place = [
        ("device", first.device),
        ("op", site.op),
        ("tensor", first.name),
        ("dtype", first.dtype),
    ]
    fields = ", ".join(f"{key}={formatting.printable(value)}" for key, value in place if value)
    lines = [f"There are NAN or INF ({counts}) in [{fields}]"]
    lines += [f"  {formatting.line(leaf)}" for leaf in offenders[:_MAX_LEAVES]]
    if checked.leaves:
        total = formatting.count(len(checked.leaves), "array")
        more = "; print the error's .stats for the rest" if len(offenders) > _MAX_LEAVES else ""
        lines.append(f"  {len(offenders):,} of {total} failed{more}")
        lines += [f"  {note}" for note in formatting.skipped(checked)]
    facts = []
    if site.phase == "backward":
        facts.append("in the gradient (backward pass)")
    if site.filename:
        facts.append(f"checked at {site.filename}:{site.lineno}")
    if step:
        facts.append(f"step {step}")
    context = ", ".join(facts)
    lines += [f"  {formatting.printable(note)}" for note in (context, *notes) if note]
    if not (first.num_nan or first.num_posinf):
        lines.append("  If the -Inf is a deliberate mask, pass allow='-inf'.")
    return "\n".join(lines)
