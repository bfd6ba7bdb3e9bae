"""From the trail of a wrong element to the line that should be changed.

The first rounding on a trail is rarely at fault: every operation rounds. The digits are lost where
the relative error *grows*. So each hop gets the digits that were lost at it for good, those of one
expression are added up over its iterations, and the expression with the most is blamed.

There are two exceptions, where no rewrite of that expression could help because the information was
gone before it: a cast that made distinct values equal, and a term that was absorbed.
"""

import collections
import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from ..core import formatting
from ..core.trees import join
from ..instrument.widening import REFERENCE, is_float
from ..tracing import origin as origins
from ..tracing import values
from ..tracing.hooks import OpKind
from ..tracing.locate.explain import origin_at
from ..tracing.origin import Operand, Origin
from ..tracing.results import NAME
from . import causes, trail
from .evidence import Evidence, is_addition, loses_addend, merged_neighbours
from .judge import Judgement, Verdict, judge
from .lockstep import Lockstep
from .program import Program, Step, View, limits_of
from .replay import Replay, to_host
from .trail import Hop

_MAX_CULPRITS = 5
# An expression that loses fewer digits, and a smaller share of all, is one rounding among many.
_MIN_DIGITS, _MIN_SHARE = 1.0, 0.6
_MAX_ANCESTORS = 50  # how many steps are searched for a cast
_MIN_MERGED = 0.05  # of neighbours; a cast of random numbers merges far fewer
_MAXIMA = frozenset({"max", "amax", "maximum.reduce", "reduce_max"})


@dataclasses.dataclass
class Culprit:
    """A finding, with the steps for `wider` to try first."""

    origin: Origin
    steps: list[Step]


def find_culprits(runs: Lockstep, judgement: Judgement, rtol: float | None) -> list[Culprit]:
    """Explain the worst error of a run, and then whatever error is left without that cause.

    This takes `runs` over, so as to free its memory.
    """
    program = runs.program
    culprits: list[Culprit] = []
    explained: set[object] = set()
    lines = set()
    for _ in range(_MAX_CULPRITS):
        verdict = judgement.verdicts[0]
        del runs.narrow  # its results take memory, and have been judged
        hops = trail.follow(runs, verdict.path, verdict.position)
        if not hops:
            break
        evidence, loudest = _choose(runs, hops, verdict, rtol)
        origin = _describe(evidence, verdict)
        if culprits and not origin.exact:
            break
        if (line := (origin.filename, origin.lineno, origin.name)) not in lines:
            lines.add(line)
            steps = [evidence.hop.step, *(hop.step for hop in reversed(hops))]
            culprits.append(Culprit(origin, steps))
        if not origin.exact or loudest.site() in explained:
            break
        explained.add(loudest.site())
        del evidence
        runs.close()
        if _explains_all(program, explained):
            break
        runs = Lockstep(program, explained)
        judgement = judge(program, runs.narrow.result, runs.wide.result, rtol)
        if judgement.excess <= 1:
            break
    return culprits


def _explains_all(program: Program, explained: set[object]) -> bool:
    """Whether the results are only copies of explained steps, so that no run is needed to tell."""
    live = {view.buffer for view in program.results.values()}
    for step in reversed(program.steps):
        if any(view is not None and view.buffer in live for view in step.outputs):
            if step.site() in explained:
                if step.in_place:
                    return False
            elif step.only_moves():
                live.update(view.buffer for view in step.views())
            else:
                return False
    return True


def _choose(
    runs: Lockstep, hops: list[Hop], verdict: Verdict, rtol: float | None
) -> tuple[Evidence, Step]:
    """Return the evidence against the step to blame, and the step at which the error grew most."""
    lost = _digits_lost(hops, verdict)
    by_site: dict[object, list[int]] = collections.defaultdict(list)
    for position, hop in enumerate(hops):
        by_site[hop.step.site()].append(position)
    positions = max(by_site.values(), key=lambda own: (sum(lost[i] for i in own), own[-1]))
    worst = max(positions, key=lambda i: (lost[i], i))
    digits = sum(lost[i] for i in positions)
    evidence = Evidence(runs, hops, worst, positions, digits, sum(lost))
    loudest = hops[worst].step
    if hops[worst].inherited <= hops[worst].local and len(positions) == 1:
        return evidence, loudest
    if (cast := _merging_cast(evidence, verdict, rtol)) is not None:
        return cast, loudest
    before = next((i for i in reversed(range(worst)) if not _selects(hops[i].step)), None)
    if is_addition(hops[worst]) and before is not None and before not in positions:
        own = by_site[hops[before].step.site()]
        if _is_undone(hops[before], hops[worst], len(own)) or _is_offset_removed(evidence, before):
            digits += sum(lost[i] for i in own)
            return Evidence(runs, hops, before, own, digits, sum(lost), hops[worst]), loudest
    return evidence, loudest


def _digits_lost(hops: list[Hop], verdict: Verdict) -> list[float]:
    """Return the digits that each hop loses for good.

    An error that a later step dilutes does not count, so each is capped by all later ones. Nor does
    the first rounding, which any value has.
    """
    dtype = next((hop.dtype for hop in hops if is_float(hop.dtype)), verdict.dtype)
    rounding = limits_of(dtype).epsilon / 2
    errors = [min(verdict.error, 1.0), *(hop.error for hop in reversed(hops))]
    lasting = [max(error, rounding) for error in itertools.accumulate(errors, min)][:0:-1]
    return [
        math.log10(after / before) for before, after in itertools.pairwise([rounding, *lasting])
    ]


def _is_undone(update: Hop, subtraction: Hop, repeats: int) -> bool:
    """Whether a subtraction takes back out the large value that small updates were added to."""
    if not is_addition(update) or not (repeats > 2 or loses_addend(update)):
        return False
    others = [pair for i, pair in subtraction.elements.items() if i != subtraction.followed]
    large = max((abs(own) for own, _ in update.elements.values()), default=0.0)
    if repeats > 2:
        return any(own == exact for own, exact in others)
    return any(own == exact and abs(own) == large for own, exact in others)


def _selects(step: Step) -> bool:
    """Whether each output element is one of an operand's, as in a copy or a maximum."""
    return step.only_moves() or step.op in _MAXIMA


def _is_offset_removed(evidence: Evidence, before: int) -> bool:
    """Whether a large offset was added to a whole array, only for its maximum to be subtracted.

    A softmax does this to a row that is all masked by a large negative number.
    """
    update, hop, program = evidence.hops[before], evidence.hop, evidence.runs.program
    if not loses_addend(update):
        return False
    has_maximum = False
    for position in hop.elements:
        numbers = evidence.ancestors(_MAX_ANCESTORS, position)
        if update.number not in numbers:
            return False
        between = [program.steps[number] for number in numbers[: numbers.index(update.number)]]
        if not all(map(_selects, between)):
            return False
        has_maximum |= any(step.op in _MAXIMA for step in between)
    return has_maximum


def _merging_cast(evidence: Evidence, verdict: Verdict, rtol: float | None) -> Evidence | None:
    """Find a cast before the blamed step that merges values, and alone makes the result wrong."""
    runs, program, hops = evidence.runs, evidence.runs.program, evidence.hops
    on_trail = {hop.number: position for position, hop in enumerate(hops)}
    for number in evidence.ancestors(_MAX_ANCESTORS):
        step = program.steps[number]
        view = step.outputs[0]
        if not step.narrows() or view is None or _is_part_of_function(program, number):
            continue
        found = runs.values(number)
        own, exact = to_host(view, found.outputs[0]), to_host(view, found.wide_outputs[0])
        share, index = merged_neighbours(own, exact)
        # Two arrays may be merged with each other, as the starts and the ends of intervals are.
        between = hops[on_trail.get(number, 0) + 1 : evidence.position]
        is_direct = number == hops[0].number and all(hop.step.only_moves() for hop in between)
        if share < _MIN_MERGED and not (is_direct and is_addition(evidence.hop)):
            continue
        if not _is_enough(runs, step, rtol):
            continue
        if share < _MIN_MERGED:
            index = hops[on_trail[number]].index
        hop = Hop(number, step, 0, index, own[index].item(), exact[index].item())
        hop.local = trail.distance(hop.value, hop.exact)
        rest = hops[on_trail[number] + 1 if number in on_trail else evidence.position :]
        return Evidence(runs, [hop, *rest], 0, [0], evidence.total, evidence.total, evidence.hop)
    return None


def _is_part_of_function(program: Program, number: int) -> bool:
    """Whether a cast ends one of the library's functions, such as `mean`, or is a derivative's."""
    step = program.steps[number]
    writers = (program.last_writer(view, number) for view in step.views())
    makers = [program.steps[writer] for writer in writers if writer is not None]
    return step.where.phase == "backward" or any(
        maker.kind is OpKind.COMPUTES and maker.site() == step.site() for maker in makers
    )


def _is_enough(runs: Lockstep, cast: Step, rtol: float | None) -> bool:
    """Whether the result is wrong with everything in float64 but one cast."""
    site = cast.site()
    alone = Replay(runs.program, lambda s: None if s.narrows() and s.site() == site else REFERENCE)
    alone.run()
    return judge(runs.program, alone.result, runs.wide.result, rtol).excess > 1


def _describe(evidence: Evidence, verdict: Verdict) -> Origin:
    hop, step = evidence.hop, evidence.hop.step
    is_clear = evidence.digits >= min(_MIN_DIGITS, _MIN_SHARE * evidence.total)
    is_clear &= evidence.digits > math.log10(2)  # as two roundings give
    if step.contents is not None:
        is_clear, cause = False, causes.of_whole_program(evidence)
    else:
        cause = causes.explain(evidence) if is_clear else causes.of_drift(evidence)
    heading = f"{evidence.digits:.1f} digits lost"
    origin = origin_at(step.where, evidence.op, cause.reason, heading)
    steps = (origins.Step(h.step.op, *h.step.where.site(None)[1:]) for h in evidence.onward())
    return dataclasses.replace(
        origin,
        phase=evidence.phase,
        remedy=cause.remedy,
        index=hop.index,
        operands=tuple(filter(None, _operands(evidence))),
        trail=tuple(steps),
        exact=is_clear and step.where.sure,
        _excerpt=origin._excerpt._replace(destination=_destination(verdict.path)),
    )


def _destination(path: str) -> str:
    return f"'{formatting.printable(join(NAME, path))}'" if path else "the result"


def _operands(evidence: Evidence) -> list[Operand | None]:
    hop = evidence.hop
    found: list[Operand | None] = []
    step = hop.step
    for position in step.lanes[hop.slot] if step.lanes else range(len(step.operands)):
        operand, x = step.operands[position], evidence.values.operands[position]
        if type(operand) is View and (0 in operand.shape or operand.dtype.startswith("key")):
            continue
        stats = values.try_measure(x if type(operand) is View else np.asarray(x))
        element: Any = hop.elements.get(position, (None,))[0]
        found.append(None if stats is None else Operand(stats, element))
    return found
