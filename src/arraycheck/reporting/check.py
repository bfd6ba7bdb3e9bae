"""`check`: measure, then act on the result."""

from typing import Any

from ..core.stats import Stats
from ..measuring import stats
from .allow import Allow, offends, parse_allow
from .errors import NonFiniteError, describe_failure


def check(
    x: Any,
    name: str | None = None,
    *,
    op: str | None = None,
    level: str | int | None = None,
    allow: Allow = (),
    skip_unknown: bool = False,
) -> Stats:
    """Measure `x` as `stats` does, and raise `NonFiniteError` if it holds a NaN or Inf."""
    if level not in (None, "abort", 0, "off"):
        msg = f"level must be 'abort' or 'off', not {level!r}"
        raise ValueError(msg)
    allowed = parse_allow(allow)
    result = stats(x, name, skip_unknown=skip_unknown)
    if result.ok or level == "off":
        return result
    offenders = [leaf for leaf in result.leaves.values() or [result] if offends(leaf, allowed)]
    if offenders:
        raise NonFiniteError(describe_failure(result, offenders, op), result)
    return result
