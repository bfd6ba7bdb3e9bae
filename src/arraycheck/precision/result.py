"""`Accuracy`, and how it prints."""

import dataclasses
import math
import textwrap
from collections.abc import Callable
from typing import Any

from ..core import formatting
from ..tracing.origin import Origin

_MAX_SKIPPED = 5


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Accuracy:
    """How far a result is from the same program's in float64, and why.

    `accuracy` makes these; the constructor is not public. It is true if it is `ok`.

    Attributes
    ----------
    error : float
        The relative error. Of several arrays, it is that of the one which is furthest beyond its
        tolerance, or nearest to it. NaN if nothing could be compared.
    rtol : float
        The tolerance for that array.
    culprits : tuple of Origin
        The operations that lost the digits, the worst first. Empty if the error is within `rtol`.
    skipped : tuple of str
        What could not be compared, and why.

    Examples
    --------
    >>> import arraycheck as ac, numpy as np
    >>> found = ac.accuracy(lambda x: np.exp(x) - 1)(np.float32([1e-6, 2e-6]))
    >>> found.ok, round(found.digits)
    (False, 1)
    >>> found.culprits[0].remedy
    'write expm1(x) for exp(x) - 1'
    """

    __module__ = "arraycheck"

    error: float
    rtol: float
    culprits: tuple[Origin, ...] = ()
    skipped: tuple[str, ...] = ()
    _subject: str = "the result"  # the array that `error` is of
    _dtype: str = ""  # the narrowest on the way to it
    _search: Callable[[], tuple[tuple[str, ...], str | None]] | None = None
    _wider: tuple[tuple[str, ...], str | None] = ((), None)  # and the type that they were run in

    @property
    def ok(self) -> bool:
        """Whether all of the result was compared, and its error is within `rtol`."""
        return self.error <= self.rtol and not self.skipped

    @property
    def digits(self) -> float:
        """How many decimal digits are right, from 0 to float64's 16. NaN if `error` is."""
        if math.isnan(self.error):
            return math.nan
        return 0.0 if self.error >= 1 else -math.log10(max(self.error, 1e-16))

    @property
    def needs_wider(self) -> tuple[str, ...]:
        """The lines and modules which, in a wider type, were seen to bring the error within `rtol`.

        A line is given as ``"file.py:12"``, and a library's module by its path in the model. The
        search runs when this is first read, so the inputs must not have been written to since.
        """
        if self._search is not None:
            vars(self).update(_wider=self._search(), _search=None)
        return self._wider[0]

    def __bool__(self) -> bool:
        return self.ok

    def __getstate__(self) -> dict[str, Any]:
        self.needs_wider  # noqa: B018 - the record that the search needs cannot be pickled
        return vars(self)

    def __repr__(self) -> str:
        lines = [self._headline()]
        lines += [_wrapped(f"not compared: {text}") for text in self.skipped[:_MAX_SKIPPED]]
        if len(self.skipped) > _MAX_SKIPPED:
            lines.append(f"not compared: {len(self.skipped) - _MAX_SKIPPED:,} more")
        parts = ["\n".join(lines), *map(repr, self.culprits)]
        units, dtype = self._wider
        if units:
            parts.append(_wrapped(f"within rtol with these in {dtype}: {', '.join(units)}"))
        return "\n\n".join(parts)

    def _headline(self) -> str:
        if math.isnan(self.error):
            return "unknown: nothing was compared with float64"
        status = "ok" if self.ok else "inaccurate" if self.error > self.rtol else "incomplete"
        if not self.error:
            return _wrapped(f"{status}: {self._subject} is the same as in float64")
        return _wrapped(
            f"{status}: {self._subject} has {self.digits:.1f} correct digits in {self._dtype} "
            f"(relative error {self.error:.2g}, rtol {self.rtol:.2g})"
        )


def _wrapped(text: str) -> str:
    return textwrap.fill(
        formatting.printable(text),
        100,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
