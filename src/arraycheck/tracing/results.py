"""What `locate` and `guard` check: the arrays in a function's result."""

import warnings

from ..adapters import registry
from ..adapters.measure import OpenedInput, open_leaves
from ..core.formatting import printable

NAME = "result"


def open_result(result: object, wrapper: str, depth: int) -> OpenedInput:
    """Open the arrays of a result. Refuse one that has none, and warn of parts that may hide one.

    `depth` is the ``stacklevel`` that the caller would give the warning.
    """
    opened = open_arrays(result, wrapper, "return the loss or the updated arrays, or use watch")
    if unknown := opened.unknown():
        warnings.warn(skipped_warning(wrapper, unknown), RuntimeWarning, stacklevel=depth + 1)
    return opened


def open_arrays(result: object, wrapper: str, advice: str) -> OpenedInput:
    """Open the arrays of a result, or refuse one that has none."""
    opened = None
    if registry.adapter_for(result) is not None or registry.children_of(result):
        opened = open_leaves(result, NAME, skip_unknown=True)
    if opened is None or not opened.paths:
        what = "None" if result is None else f"a {type(result).__name__} with no array in it"
        msg = f"{wrapper} checks a function's result, and this one returned {what}; {advice}"
        raise TypeError(msg)
    return opened


def skipped_warning(wrapper: str, paths: list[str]) -> str:
    """Return the warning for parts of a result that were not read."""
    shown = ", ".join(printable(path) for path in paths[:5])
    return f"arraycheck.{wrapper} cannot look inside these parts of the result: {shown}"
