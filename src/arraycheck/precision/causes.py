"""Why a step lost digits, in words. Each reason begins with the name of its kind.

The kind is read from the values, and not from the source: whether the step amplified an error that
it inherited or made its own, and how its operands and its result lie in their type's range.
"""

import cmath
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from ..core import formatting
from ..core.locations import place_of
from ..instrument.widening import REFERENCE, bits_of, is_float
from ..tracing.origin import format_scalar
from . import remedies
from .evidence import Evidence, common_name, is_addition, large_addend, small_addend
from .program import limits_of
from .trail import Hop

_SOLVERS = frozenset(
    """solve solve_ex lstsq inv inv_ex pinv lu lu_factor lu_factor_ex lu_solve cho_factor cho_solve
    cholesky cholesky_ex cholesky_solve cholesky_inverse solve_triangular triangular_solve det
    slogdet polyfit qr geqrf svd svdvals eig eigh eigvals eigvalsh tensorsolve roots
    solve_banded""".split()
)
# These subtract numbers that may be nearly equal, inside one operation.
_SUBTRACT_INSIDE = frozenset(
    """diff ediff1d gradient cross ptp polyval var std var_mean cov corrcoef euclidean_dist
    cdist_forward native_layer_norm native_batch_norm native_group_norm sigmoid_backward
    tanh_backward one_minus_square softmax_backward_data log_softmax_backward_data""".split()
)
_ADD_SQUARES = frozenset({"norm", "var", "std", "hypot", "dot"})
_STEPS = frozenset("floor ceil round rint trunc sign floor_divide".split())
_MIN_REPEATS = 4
_MIN_CANCELLING = 30  # the sum of a sum's magnitudes, over its own magnitude


class Cause(NamedTuple):
    """A reason, and the way out if one is known."""

    reason: str
    remedy: str | None = None


def explain(evidence: Evidence) -> Cause:
    """Explain a step that lost a large part of the digits."""
    rules = (_out_of_range, _cast, _solver, _decision, _repeated, _addition, _near_one, _sum)
    cause = next(filter(None, (rule(evidence) for rule in rules)), None) or _function(evidence)
    if evidence.phase == "backward":
        subject = f"the derivative of {evidence.function or 'this line'}"
        return cause._replace(reason=f"{cause.reason}, in {subject}")
    return cause


def of_drift(evidence: Evidence) -> Cause:
    """Explain an error to which no one step gave much."""
    count = sum(not hop.step.only_moves() for hop in evidence.hops)
    return Cause(
        f"drift: no line loses much, but the rounding of {formatting.count(count, 'operation')} "
        f"adds up to {evidence.total:.1f} digits; this one loses the most",
        "needs_wider lists what to keep in a wider type",
    )


def of_whole_program(evidence: Evidence) -> Cause:
    """Explain an error that arose in a compiled program which was not taken apart."""
    return Cause(
        f"unknown: {_outcome(evidence.hop)}; it is too long or cannot be taken apart, so the line "
        "is somewhere inside it",
        "try fewer iterations, or call its body alone",
    )


def _out_of_range(evidence: Evidence) -> Cause | None:
    hop = evidence.hop
    if not is_float(hop.dtype) or hop.local < hop.inherited or evidence.revealed_by:
        return None
    limits, size = limits_of(hop.dtype), abs(hop.exact)
    if not cmath.isfinite(hop.value) and math.isfinite(size):
        what = "it" if size > limits.largest else "a value inside it"
        reason = f"overflow: {_outcome(hop)}, as {what} passes {_text(limits.largest)}"
        return Cause(reason, remedies.for_range(evidence, overflows=True))
    is_tiny = 0 < size < limits.smallest_normal and evidence.name not in ("add", "sub")
    if evidence.name in _ADD_SQUARES and not is_tiny:
        largest = max((float(abs(x).max(initial=0)) for x in evidence.arrays()), default=1.0)
        is_tiny = 0 < largest**2 < limits.smallest_normal
    if not is_tiny:
        return None
    reason = (
        f"underflow: {_outcome(hop)}, since {hop.dtype} loses digits below "
        f"{_text(limits.smallest_normal)}"
    )
    return Cause(reason, remedies.for_range(evidence, overflows=False))


def _cast(evidence: Evidence) -> Cause | None:
    hop, later = evidence.hop, evidence.revealed_by
    if not hop.step.narrows():
        return None
    own, exact = _apart(hop.value, hop.exact)
    reason = (
        f"cast: {hop.dtype} merges distinct values, such as {exact} with {own}, since its spacing "
        f"there is {_text(_spacing(hop.value, hop.dtype))}"
    )
    if later is not None:
        reason += f"; {_mention(later, hop)} needs the digits that are gone"
    wider = _wider(hop.dtype)
    return Cause(reason, f"keep these values in {wider}, and cast what is computed from them")


def _solver(evidence: Evidence) -> Cause | None:
    names = {evidence.name, common_name(evidence.function or "")}
    if not names & _SOLVERS:
        return None
    name = evidence.function if evidence.function in _SOLVERS else evidence.op
    dtype = evidence.hop.dtype if is_float(evidence.hop.dtype) else "float32"
    condition = _condition_number(evidence)
    matrix = "its matrix is too near to a singular one"
    if condition is not None:
        if condition * limits_of(dtype).epsilon < evidence.hop.error / 1000:
            return None  # the matrix does not explain it
        matrix = f"its matrix has the condition number {condition:.2g}"
    reason = f"ill-conditioned: {name} loses digits since {matrix}, and {_digits_of(dtype)}"
    return Cause(reason, remedies.for_solver(evidence, _wider(dtype)))


def _condition_number(evidence: Evidence) -> float | None:
    """Return that of the matrix which the solver was given, or the worst of a batch."""
    # A solver may be several steps, such as a factorization and two substitutions.
    site, program = evidence.hop.step.site(), evidence.runs.program
    numbers = [n for n in evidence.ancestors(50) if program.steps[n].site() == site]
    for number in sorted([*numbers, evidence.hop.number]):
        step = program.steps[number]
        if common_name(step.op) in _SOLVERS - {"polyfit", "roots"}:
            matrices = [x for x in evidence.arrays(number) if x.ndim >= 2 and x.size]
            if matrices and np.isfinite(matrices[0]).all() and matrices[0].shape[-1] <= 2000:
                return float(np.max(np.linalg.cond(matrices[0])))
    return None


def _decision(evidence: Evidence) -> Cause | None:
    hop = evidence.hop
    if is_float(hop.dtype) and evidence.name not in _STEPS:
        return None
    reason = f"near tie: {_outcome(hop)}, since the last digits of its operand decide it"
    return Cause(reason, "compute the operand in a wider type, or allow a margin")


def _repeated(evidence: Evidence) -> Cause | None:
    """Explain the rounding of one expression in a loop, if it is not amplified but adds up."""
    hops = [evidence.hops[i] for i in evidence.positions]
    hops = [hop for hop in hops if hop.step.op == evidence.op]
    last = hops[-1] if hops else evidence.hop
    if len(hops) < _MIN_REPEATS or not is_float(last.dtype):
        return None
    rounded = sum(hop.local / max(abs(hop.value), abs(hop.exact), 1e-300) for hop in hops)
    if rounded < last.error / 4:
        return None
    own, exact = _apart(last.value, last.exact)
    outcome = f"it reaches {own} where float64 has {exact}"
    remedy = f"keep the running value in {_wider(last.dtype)}"
    if not is_addition(last):
        reason = f"accumulation: the rounding of {len(hops):,} repetitions of {evidence.op} adds up"
        return Cause(f"{reason} in {last.dtype}, and {outcome}", remedy)
    spacing = _text(_spacing(last.value, last.dtype))
    absorbed = [hop for hop in hops if hop.local and hop.value == large_addend(hop)]
    if 2 * len(absorbed) > len(hops) and not _grew_here(evidence, hops[0]):
        reason = (
            f"absorption: an update of {_text(small_addend(absorbed[-1]))} is lost, since the "
            f"spacing of {last.dtype} there is {spacing}; after {len(hops):,} updates {outcome}"
        )
        return Cause(reason, f"keep a copy of the value in {_wider(last.dtype)}, and update that")
    reason = (
        f"accumulation: a running sum in {last.dtype} rounds each term to a spacing of {spacing}, "
        f"and {outcome}"
    )
    return Cause(reason, f"accumulate in {_wider(last.dtype)}")


def _grew_here(evidence: Evidence, first: Hop) -> bool:
    """Whether the same expression had built a value up, exactly, before its first rounding."""
    program = evidence.runs.program
    pending = [first.number]
    for number in itertools.islice(pending, 20):  # through a few copies and selections
        for view in program.steps[number].views():
            if (writer := program.last_writer(view, number)) is None:
                continue
            if program.steps[writer].site() == first.step.site():
                return True
            if program.steps[writer].only_moves():
                pending.append(writer)
    return False


def _addition(evidence: Evidence) -> Cause | None:
    hop, later = evidence.hop, evidence.revealed_by
    if not is_addition(hop):
        return None
    if later is not None:
        reason = (
            f"absorption: {_text(small_addend(hop))} is added to {_text(large_addend(hop))}, where "
            f"the spacing of {hop.dtype} is {_text(_spacing(hop.value, hop.dtype))}, and "
            f"{_mention(later, hop)} needs what was rounded away"
        )
        return Cause(reason, f"use the small term itself, or add in {_wider(hop.dtype)}")
    size = max(abs(own) for own, _ in hop.elements.values())
    reason = (
        f"cancellation: {_outcome(hop)}, since its operands, of size {_text(size)}, nearly cancel "
        f"and leave only their rounding errors"
    )
    return Cause(reason, remedies.for_cancellation(evidence, _wider(evidence.rounded_to())))


def _near_one(evidence: Evidence) -> Cause | None:
    """Explain a logarithm or a power of a number whose difference from 1 has been rounded."""
    hop = evidence.hop
    if evidence.name not in ("log", "log2", "log10", "pow", "xlogy") or hop.followed is None:
        return None
    own, exact = hop.elements.get(hop.followed, (0, 0))
    if abs(exact - 1) > 0.1 or hop.inherited < hop.local:
        return None
    reason = (
        f"absorption: {_outcome(hop)}, since its operand differs from 1 by "
        f"{_text(abs(exact - 1))}, and {hop.dtype} has rounded that to {_text(abs(own - 1))}"
    )
    return Cause(reason, remedies.for_near_one(evidence, _wider(hop.dtype)))


def _sum(evidence: Evidence) -> Cause | None:
    hop = evidence.hop
    if evidence.name not in ("sum", "dot", "prod"):
        return None
    wider = _wider(hop.dtype)
    total = abs(hop.exact) if evidence.name == "prod" else evidence.sum_of_magnitudes()
    if total > _MIN_CANCELLING * abs(hop.exact):
        reason = (
            f"cancellation: {_outcome(hop)}, since terms whose magnitudes add up to "
            f"{_text(total)} nearly cancel"
        )
        return Cause(reason, f"compute the terms and their sum in {wider}")
    if hop.inherited > hop.local:
        reason = f"accumulation: {_outcome(hop)}, as the rounding errors of its terms add up"
        return Cause(reason, remedies.for_rounded_terms(evidence, wider))
    reason = f"accumulation: {_outcome(hop)}, since it keeps its running value in {hop.dtype}"
    if evidence.name == "dot":
        return Cause(reason, f"cast the operands to {wider}")
    return Cause(reason, f"accumulate in {wider}: cast the operand, or pass dtype={wider}")


def _function(evidence: Evidence) -> Cause:
    hop = evidence.hop
    wider = _wider(hop.dtype)
    if evidence.name in _SUBTRACT_INSIDE:
        reason = f"cancellation: {_outcome(hop)}, since it subtracts nearly equal numbers"
        return Cause(reason, remedies.for_function(evidence, wider))
    if hop.local >= hop.inherited or not evidence.position:
        reason = f"rounding: {_outcome(hop)}, and the digits are lost inside it"
        return Cause(reason, f"call it in {wider}")
    operand = evidence.hops[evidence.position - 1]
    own, exact = _apart(operand.value, operand.exact)
    reason = f"sensitivity: {_outcome(hop)}, since its operand is {own} in place of {exact}"
    source = next(iter(evidence.earlier()), hop)
    if (
        is_float(source.dtype)
        and is_float(hop.dtype)
        and bits_of(source.dtype) < bits_of(hop.dtype)
    ):
        module = f" in {source.step.where.scope}" if source.step.where.scope else ""
        maker = f"{_mention(source, hop)}{module}"
        return Cause(reason, f"run {maker} in {_wider(source.dtype)}; it gives {source.dtype}")
    return Cause(reason, remedies.for_function(evidence, wider))


def _outcome(hop: Hop) -> str:
    own, exact = _apart(hop.value, hop.exact)
    return f"{hop.step.op} gives {own} where float64 gives {exact}"


def _apart(a: Any, b: Any) -> tuple[str, str]:
    """Write two numbers with enough digits to show how they differ."""
    if not (isinstance(a, float) and isinstance(b, float) and math.isfinite(a - b)) or a == b:
        return _text(a), _text(b)
    digits = min(17, max(4, 2 + math.ceil(math.log10(max(abs(a), abs(b)) / abs(a - b)))))
    return f"{a:.{digits}g}", f"{b:.{digits}g}"


def _text(x: Any) -> str:
    return str(x) if isinstance(x, bool) else format_scalar(x)


def _mention(later: Hop, blamed: Hop) -> str:
    """Name another hop, by its line if that is another."""
    line, own = later.step.where.line(), blamed.step.where.line()
    if line is None or own is None or line[:2] == own[:2]:
        return later.step.op
    place = f"line {line.lineno}" if line[0] == own[0] else place_of(line.filename, line.lineno)
    return f"{later.step.op} at {place}"


def _spacing(x: Any, dtype: str) -> float:
    limits = limits_of(dtype)
    return max(limits.smallest, math.ldexp(limits.epsilon, math.frexp(abs(x))[1] - 1))


def _digits_of(dtype: str) -> str:
    return f"{dtype} has {-math.log10(limits_of(dtype).epsilon / 2):.0f} digits"


def _wider(dtype: str) -> str:
    return "float32" if is_float(dtype) and bits_of(dtype) < bits_of("float32") else REFERENCE
