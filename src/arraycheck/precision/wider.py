"""The search for a small set of lines or modules that, in a wider type, make the result right.

The candidates are put in order, the likeliest first. A bisection finds the shortest prefix that is
enough, whose last candidate is therefore needed. That one is kept, and the search goes on among
those before it. So each member costs a logarithmic number of runs. Rounding errors may cancel, so
widening more does not always help; the set that is returned is one that was run and seen to pass.
"""

from collections.abc import Callable, Collection, Iterable

from tqdm import tqdm

from ..core.locations import is_users, place_of
from ..instrument.widening import REFERENCE, bits_of
from ..tracing.frames import OpContext
from .judge import judge
from .program import Program, Step, is_narrow
from .replay import Replay, in_float64

_QUIET_SECONDS = 1.0  # a shorter search shows no progress


def unit_of(where: OpContext) -> str:
    """Name what the user can widen: a line of their own, or else a library's module."""
    if where.scope and not _is_written_by_user(where):
        return where.scope
    line = where.line()
    return "?" if line is None else place_of(line.filename, line.lineno)


def _is_written_by_user(where: OpContext) -> bool:
    """Whether the code of the innermost module is the user's."""
    if where.in_library():
        return False
    if not where.classes:  # a named scope, or PyTorch's optimizer
        return True
    own = f"{where.classes[-1]}."
    return any(is_users(c.co_filename) and c.co_qualname.startswith(own) for c, _ in where.frames)


class WiderSearch:
    """A search that is put off until it is asked for. It keeps the program, and so its inputs."""

    def __init__(self, program: Program, suspects: Iterable[Step], rtol: float | None) -> None:
        self._program, self._rtol = program, rtol
        self._units = {
            step: unit_of(step.where)
            for step in program.steps
            if any(map(is_narrow, step.float_dtypes()))
        }
        ordered = [*suspects, *reversed(program.steps)]
        self._candidates = list(dict.fromkeys(filter(None, map(self._units.get, ordered))))
        self._fingerprint = program.fingerprint()

    def run(self) -> tuple[tuple[str, ...], str | None]:
        """Return the members in the program's order, and the type that they were run in."""
        program = self._program
        with program.replaying():
            if program.fingerprint() != self._fingerprint:
                msg = (
                    "needs_wider runs the call's operations again, and an input has been written "
                    "to since; read it before the arrays or the model are updated"
                )
                raise RuntimeError(msg)
            with tqdm(desc="needs_wider", unit=" runs", leave=False, delay=_QUIET_SECONDS) as bar:
                return self._search(bar)

    def _search(self, bar: tqdm) -> tuple[tuple[str, ...], str | None]:
        program = self._program
        reference = Replay(program, in_float64)
        reference.run()

        def is_enough(units: Collection[str], target: str) -> bool:
            chosen = set(units)
            trial = Replay(program, lambda s: target if self._units.get(s) in chosen else None)
            trial.run()
            bar.update()
            judgement = judge(program, trial.result, reference.result, self._rtol)
            return judgement.excess <= 1 and len(judgement.verdicts) == compared

        compared = len(judge(program, reference.result, reference.result, self._rtol).verdicts)
        narrowest = min(bits_of(dtype) for step in self._units for dtype in step.float_dtypes())
        for target in ("float32", REFERENCE):
            if bits_of(target) > narrowest and is_enough(self._candidates, target):
                members = _smallest(self._candidates, lambda x: is_enough(x, target), bar)  # noqa: B023
                ordered = dict.fromkeys(self._units.values())
                return tuple(unit for unit in ordered if unit in members), target
        return (), None


def _smallest(
    candidates: list[str], is_enough: Callable[[list[str]], bool], bar: tqdm
) -> list[str]:
    """Return a small subset that is enough. All the candidates together must be."""
    members: list[str] = []
    while candidates and not is_enough(members):
        # The members are enough with the first `high` candidates, and not with the first `low`.
        low, high = 0, len(candidates)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (
                (low, middle) if is_enough(members + candidates[:middle]) else (middle, high)
            )
        members.append(candidates[high - 1])
        candidates = candidates[: high - 1]
        bar.set_postfix(found=len(members), left=len(candidates), refresh=False)
    return members
