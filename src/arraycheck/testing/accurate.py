"""`assert_accurate`."""

from collections.abc import Callable, Sequence
from typing import Any

from ..adapters.compilers import uncompiled
from ..core.errors import type_name
from ..precision.api import accuracy


@uncompiled
def assert_accurate(
    fn: Callable[..., Any], args: Sequence[Any] = (), *, rtol: float | None = None
) -> None:
    """Assert that a function's result is within `rtol` of the same program's in float64.

    Parameters
    ----------
    fn : callable
        As for `arraycheck.accuracy`. It is called once.
    args : tuple or list
        Its arguments, in the library and the dtypes to be tested.
    rtol : float, optional
        As for `arraycheck.accuracy`.

    Raises
    ------
    AssertionError
        If the error is larger, or part of the result could not be compared. The message names the
        line that lost the digits.
    TypeError
        If `fn` is not callable or returns no array, or `args` is not a tuple or a list.

    Examples
    --------
    >>> import numpy as np
    >>> from arraycheck.testing import assert_accurate
    >>> assert_accurate(np.log1p, (np.float32([1e-9, 1e-3]),))
    """
    __tracebackhide__ = True
    if not callable(fn):
        msg = f"assert_accurate takes a function and its arguments, not a {type_name(type(fn))}"
        raise TypeError(msg)
    if not isinstance(args, (tuple, list)):
        msg = f"args must be a tuple of the arguments, such as (x,), not a {type_name(type(args))}"
        raise TypeError(msg)
    found = accuracy(fn, rtol=rtol)(*args)
    if not found.ok:
        raise AssertionError(str(found))
