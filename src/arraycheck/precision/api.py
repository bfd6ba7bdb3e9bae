"""The public `accuracy`: the order in which the parts of this package are used."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, ParamSpec, overload

import numpy as np

from ..adapters.compilers import refuse_compiling, tracing_caller
from ..core import formatting
from ..core.trees import join
from ..tracing import session
from ..tracing.hooks import OpKind, describe_fault
from ..tracing.locate.explain import origin_at
from ..tracing.origin import Origin
from ..tracing.results import NAME
from .blame import find_culprits
from .expansion import expanded
from .exports import ExportCheck
from .judge import Judgement, judge
from .lockstep import Lockstep
from .program import is_narrow
from .recording import Recording, record
from .replay import Replay, in_float64
from .result import Accuracy
from .wider import WiderSearch

P = ParamSpec("P")


@overload
def accuracy(fn: Callable[P, Any], *, rtol: float | None = None) -> Callable[P, Accuracy]: ...
@overload
def accuracy(
    fn: None = None, *, rtol: float | None = None
) -> Callable[[Callable[P, Any]], Callable[P, Accuracy]]: ...
def accuracy(fn: Callable[P, Any] | None = None, *, rtol: float | None = None) -> Any:
    """Wrap a function, to find how many digits of its result are right, and where the rest went.

    The reference is the same operations in float64, on the same inputs and random numbers.

    Parameters
    ----------
    fn : callable, optional
        A function of NumPy, JAX, PyTorch or CuPy arrays that computes in float32 or a narrower
        type, and returns arrays or a tree of them. Leave it out to get a decorator.
    rtol : float, optional
        The relative error to accept. The default goes by the narrowest type on the way to each
        array: 1.2e-4 for float32, 0.031 for float16 and 0.088 for bfloat16. It is twice that for
        a gradient.

    Returns
    -------
    callable
        A wrapper that takes the arguments of `fn`, calls it once, and returns an `Accuracy`.

    Raises
    ------
    TypeError
        If `fn` is not callable, or `rtol` is not a number. From the wrapper, if the result holds no
        array, or if it is called inside `torch.compile` or a JAX transformation such as `jit`.
    ValueError
        If `rtol` is not positive and finite.

    Examples
    --------
    >>> import arraycheck as ac, numpy as np
    >>> x = np.float32([10000.1, 10000.2, 10000.3])
    >>> found = ac.accuracy(lambda x: (x * x).mean() - x.mean() ** 2)(x)
    >>> found.ok, found.culprits[0].op
    (False, 'subtract')
    >>> ac.accuracy(lambda x: ((x - x.mean()) ** 2).mean())(x).ok
    True
    """
    if rtol is not None:
        if isinstance(rtol, bool) or not isinstance(rtol, numbers.Real):
            msg = f"rtol must be a number or None, not {rtol!r}"
            raise TypeError(msg)
        if not 0 < rtol < math.inf:
            msg = f"rtol must be positive and finite, not {rtol!r}"
            raise ValueError(msg)
        rtol = float(rtol)
    if fn is None:
        return lambda fn: accuracy(fn, rtol=rtol)
    session.require_function(fn, "accuracy")

    @session.wraps(fn)
    def measured(*args: Any, **kwargs: Any) -> Accuracy:
        if compiler := tracing_caller():
            compiler.outside(refuse_compiling, "accuracy")
        recording = record(fn, args, kwargs)
        with recording.program.replaying():
            return _assess(recording, rtol)

    return measured


def _assess(recording: Recording, rtol: float | None) -> Accuracy:
    try:
        judgement, skipped = _compare(recording, rtol)
    except Exception as error:
        return Accuracy(error=math.nan, rtol=math.nan, skipped=(describe_fault(error),))
    found = _summary(judgement, skipped)
    if judgement.excess <= 1:
        return found
    try:
        return _diagnose(recording, found, skipped, rtol)
    except Exception as error:  # the measurement stands without an explanation
        return _unexplained(found, describe_fault(error))


def _compare(recording: Recording, rtol: float | None) -> tuple[Judgement, list[str]]:
    """Run the program in float64. Return its judgement, and what else could not be compared."""
    program, skipped = recording.program, list(recording.skipped)
    check_exports = ExportCheck(program, recording.uses)
    reference = Replay(program, in_float64)
    reference.run(check_exports)
    judgement = judge(program, recording.result, reference.result, rtol)
    skipped += check_exports.skipped.values()
    if not any(ancestry.narrowest for ancestry in program.ancestries.values()):
        if not (skipped or any(is_narrow(view.dtype) for view in program.results.values())):
            skipped.append(
                "no traced operation in a type narrower than float64 leads to the result"
            )
        if skipped:
            judgement = judgement._replace(verdicts=[])
    return judgement, skipped


def _summary(judgement: Judgement, skipped: list[str]) -> Accuracy:
    everything = (*judgement.skipped, *skipped)
    if not judgement.verdicts:
        return Accuracy(error=math.nan, rtol=math.nan, skipped=everything)
    worst = judgement.verdicts[0]
    subject = f"'{formatting.printable(join(NAME, worst.path))}'" if worst.path else "the result"
    return Accuracy(
        error=worst.error, rtol=worst.rtol, skipped=everything, _subject=subject, _dtype=worst.dtype
    )


def _diagnose(
    recording: Recording, found: Accuracy, skipped: list[str], rtol: float | None
) -> Accuracy:
    program = expanded(recording.program)
    runs = Lockstep(program)
    if runs.has_ties and runs.branch is None:
        found = _summary(judge(program, recording.result, runs.wide.result, rtol), skipped)
        if found.error <= found.rtol:
            return found
    judgement = judge(program, runs.narrow.result, runs.wide.result, rtol)
    if judgement.excess <= 1 and runs.branch is not None:
        why = "near tie: this loop or branch goes another way in float64"
        origin = origin_at(runs.branch.where, None, why, "another path")
        return dataclasses.replace(found, culprits=(origin,))
    if judgement.excess <= 1 and program is not recording.program:
        why = "the operations are accurate one by one, so the compiler has rearranged them"
        return _unexplained(found, why)
    if program is recording.program and not _is_reproduced(recording, runs, judgement, rtol):
        why = (
            "running the recorded operations again gives another result than the call did, so "
            "code that is not traced has written to an array"
        )
        return Accuracy(error=math.nan, rtol=found.rtol, skipped=(why, *found.skipped))
    if judgement.excess <= 1:
        return _unexplained(found, "the error is within rtol when the operations are run again")
    culprits = find_culprits(runs, judgement, rtol)
    search = WiderSearch(program, [step for culprit in culprits for step in culprit.steps], rtol)
    origins = tuple(culprit.origin for culprit in culprits)
    return dataclasses.replace(found, culprits=origins, _search=search.run)


def _is_reproduced(
    recording: Recording, runs: Lockstep, judgement: Judgement, rtol: float | None
) -> bool:
    """Whether a replay gives what the call gave, but for the order of a parallel sum."""
    steps = runs.program.steps
    # An empty array that no step writes to has been filled by something else, such as a kernel.
    written = {x.buffer for s in steps if s.kind is not OpKind.RESERVES for x in s.outputs if x}
    if judgement.excess > 1 and all(
        step.widener.hooks.sees_every_write and all(x.buffer in written for x in step.outputs if x)
        for step in steps
    ):
        return True
    pairs = ((recording.result(v.path), runs.narrow.result(v.path)) for v in judgement.verdicts)
    if all(np.array_equal(*pair) for pair in pairs):
        return True
    return judge(runs.program, recording.result, runs.narrow.result, rtol).excess <= 1


def _unexplained(found: Accuracy, why: str) -> Accuracy:
    return dataclasses.replace(found, culprits=(Origin(reason=why, exact=False),))
