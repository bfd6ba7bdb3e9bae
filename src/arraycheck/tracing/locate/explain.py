"""From a trail to an `Origin`: which operation is to blame, in which phase, and why.

The operation at the end of the trail is not always the answer. A mask is there on purpose, so the
blame goes to the operation that turned it into NaN. A forward value that was discarded, and reaches
the result only through its derivative, is a failure of the backward pass. Whatever the search had
to assume is added to the reason, and makes the origin inexact.

A `Finding` lists its hops from the result backwards. Every list named `hops` here is reversed, and
starts at the origin.
"""

import dataclasses
import itertools
import linecache
import traceback

from ...core import formatting
from ...reporting.allow import count_of
from .. import values
from ..frames import CUSTOM_RULE, OpContext, SourceSpan
from ..hooks import OpKind
from ..origin import Excerpt, Operand, Origin, Step
from . import causes
from .causes import derivatives, masks, overflow
from .causes.evidence import Cause, Evidence
from .provenance import BadInput, TrailLostError, UnknownSource, UntracedEvent
from .search import Finding, Hop
from .tape import Tape


def explain(finding: Finding, tape: Tape, destination: str, fallback: OpContext) -> Origin:
    """Describe a finding. `fallback` is the line to give if the trail has none."""
    hops, end = finding.hops[::-1], finding.end  # from the origin to the result
    value = values.KIND_LABELS[finding.kind]
    caveats = list(tape.caveats)
    first_nan = next((i for i, hop in enumerate(hops) if hop.kind == "nan"), None)
    is_unknown = isinstance(end, UnknownSource) and bool(hops)
    if is_unknown and (constant := overflow.of_folded_constant(Evidence(hops))):
        origin = _at_hop(hops, constant)
    elif finding.deliberate and finding.kind != "nan" and first_nan is not None:
        value = values.KIND_LABELS[hops[first_nan - 1].kind] if first_nan else value
        before, rest = hops[:first_nan], hops[first_nan:]
        origin = _at_hop(
            rest, masks.of_mask(Evidence(rest), before, value, _describe_mask(finding))
        )
    elif end is None:
        origin = _at_hop(hops, _cause(hops))
    elif isinstance(end, BadInput):
        origin = _input(end, finding, hops)
    elif isinstance(end, UnknownSource) and end.is_number and hops:
        written = Evidence(hops)
        # Name the operation that mixed it into the data, rather than one that only spread it.
        while (
            len(hops) > 1
            and _has_only_scalar_operands(hops[0])
            and hops[1].node.where.same_line(hops[0].node.where)
        ):
            hops = hops[1:]
        origin = _at_hop(hops, masks.of_literal(written, finding.kind, hops[0].node.call.op))
        where = hops[0].node.where
        if finding.kind == "nan" and where.in_library() and _nan_elsewhere(end, tape, where):
            caveats.append("it may do so because it was given a NaN, since there was one before")
        elif finding.kind == "nan" and masks.may_be_computed(written):
            origin = _lost(finding, hops, tape, fallback, caveats)
    else:
        origin = _lost(finding, hops, tape, fallback, caveats)
    if origin.phase == "backward" and hops and not hops[0].node.where.sure:
        caveats.append(
            "the forward line of this derivative was not seen; this is the backward call"
        )
    reason = "; ".join([origin.reason, *dict.fromkeys([*tape.remarks, *caveats])])
    excerpt = origin._excerpt._replace(destination=destination)
    return dataclasses.replace(
        origin, reason=reason, exact=origin.exact and not caveats, _excerpt=excerpt
    )


def _nan_elsewhere(literal: UnknownSource, tape: Tape, where: OpContext) -> bool:
    """Whether an input or another line had a NaN before a literal one was placed."""
    if any(given.stats.num_nan for given in tape.inputs):
        return True
    if (before := literal.latest.get("nan")) is None:
        return False
    return before.only_line is None or not before.only_line.same_line(where)


def _has_only_scalar_operands(hop: Hop) -> bool:
    return all(s is None or not s.shape for s, _, _ in hop.node.operands)


def _describe_mask(finding: Finding) -> str:
    if isinstance(finding.end, BadInput) and finding.end.name:
        return f"from the input '{finding.end.name}'"
    line = finding.hops[-1].node.where.line()
    what = "allowed" if finding.end is None else "a mask"
    return f"{what} from line {line.lineno}" if line else what


def _cause(hops: list[Hop]) -> Cause:
    """Explain the first of `hops`, which made the value from finite ones."""
    hop = hops[0]
    cause = causes.of_finite(Evidence(hops), in_derivative=_is_in_derivative(hops))
    if hop.node.reword is None:
        return cause
    return Cause(*hop.node.reword(hop.made.slot, hop.element, cause.reason, cause.remedy))


def _at_hop(hops: list[Hop], cause: Cause) -> Origin:
    """Blame the first of `hops`."""
    evidence = Evidence(hops)
    where, phase, shown = evidence.where, "forward", evidence.kind
    entry = derivatives.entry_to_backward(evidence)
    comes_back = any(
        hop.node.where.phase == "backward" and hop.node.where.same_line(where) for hop in hops
    )
    if _is_in_derivative(hops):
        phase = "backward"
        if where.derivative_of == CUSTOM_RULE:
            cause = cause._replace(reason=f"{cause.reason}, in {CUSTOM_RULE}")
        else:
            subject = f"the derivative of {where.derivative_of or 'this line'}"
            cause = derivatives.of_derivative(evidence, cause, subject)
    elif entry is not None and derivatives.is_discarded(evidence):
        if comes_back:
            phase, shown = "backward", entry.kind
            reason = f"{entry.text} in the derivative of a value that was discarded"
            cause = Cause(f"{reason} ({cause.reason})", derivatives.WHERE)
        else:
            cause = cause._replace(remedy=cause.remedy or derivatives.WHERE)
    elif entry is not None and comes_back and overflow.saturates(evidence):
        phase, shown = "backward", entry.kind
        cause = cause._replace(reason=f"{entry.text} in the derivative of exp ({cause.reason})")
    operands = [
        Operand(s, value)
        for s, value in zip(evidence.operands, evidence.elements, strict=True)
        if s is not None
    ]
    origin = _at(where, evidence.node.call.op, cause.reason, shown, hops)
    return dataclasses.replace(
        origin, phase=phase, remedy=cause.remedy, index=evidence.element, operands=tuple(operands)
    )


def _is_in_derivative(hops: list[Hop]) -> bool:
    """Whether the first of `hops` is part of a derivative."""
    phases = [hop.node.where.phase for hop in hops]
    return phases[0] == "backward" or ("backward" in phases and _is_derived_ahead(hops))


def _is_derived_ahead(hops: list[Hop]) -> bool:
    """Whether the first of `hops` is part of a derivative, though it ran in the forward pass."""
    flow, span = hops[0].made.flow, hops[0].node.where.line()
    ahead = itertools.takewhile(lambda hop: hop.node.where.phase == "forward", hops)
    # What `remat` recomputes also feeds only the backward pass. Unlike a part of a derivative, it
    # goes through the computations of other expressions first.
    alone = all(
        hop.node.where.line() == span or hop.node.call.kind is not OpKind.COMPUTES for hop in ahead
    )
    return flow is not None and alone and flow.only_feeds_backward()


def _source_text(where: OpContext) -> tuple[str, tuple[int, int] | None]:
    """Return the text of the line, without its indent, and the part of it that was running."""
    if (line := where.line()) is None:
        return "", None
    raw = linecache.getline(line.filename, line.lineno).rstrip()
    text = raw.lstrip()
    if line.columns is None or not text.isprintable():
        return formatting.printable(text), None
    start, end = (len(raw.encode()[:n].decode(errors="ignore")) for n in line.columns)
    indent = len(raw) - len(text)
    return text, (max(start - indent, 0), end - indent)


def _at(where: OpContext, op: str | None, reason: str, kind: str, hops: list[Hop]) -> Origin:
    stack, library = where.stack(), where.in_library()
    inside = None if library is None or library == stack[0] else _summary(library)
    return Origin(
        op=op,
        filename=stack[0].filename if stack else None,
        lineno=stack[0].lineno if stack else None,
        stack=traceback.StackSummary.from_list([_summary(at) for at in reversed(stack)]),
        inside=inside,
        phase=where.phase,
        name=where.scope or None,
        iteration=where.iteration,
        reason=reason,
        trail=_trail(hops),
        exact=True,
        _excerpt=Excerpt(values.KIND_LABELS[kind], *_source_text(where)),
    )


def origin_at(where: OpContext, op: str | None, reason: str, heading: str) -> Origin:
    """Describe an operation that is blamed for something other than a NaN or Inf."""
    origin = _at(where, op, reason, "nan", [])
    return dataclasses.replace(origin, _excerpt=origin._excerpt._replace(value=heading))


def _summary(at: SourceSpan) -> traceback.FrameSummary:
    """Return a frame with its text, which is read now since the file may change."""
    text = linecache.getline(at.filename, at.lineno).strip()
    return traceback.FrameSummary(at.filename, at.lineno, at.function, line=text)


def _trail(hops: list[Hop]) -> tuple[Step, ...]:
    return tuple(Step(hop.node.call.op, *hop.node.where.site(None)[1:]) for hop in hops)


def _input(given: BadInput, finding: Finding, hops: list[Hop]) -> Origin:
    place = f" at {list(finding.element)}" if finding.element else ""
    name = f"the input '{given.name}'" if given.name else "an array from outside the call"
    value = float(finding.kind)
    return Origin(
        phase="input",
        name=given.name,
        index=finding.element,
        operands=(Operand(given.stats, value),),
        reason=f"{name} already held {values.KIND_LABELS[finding.kind]}{place}",
        trail=_trail(hops),
        exact=True,
        _excerpt=Excerpt(values.KIND_LABELS[finding.kind]),
    )


def _lost(
    finding: Finding, hops: list[Hop], tape: Tape, fallback: OpContext, caveats: list[str]
) -> Origin:
    """Describe a trail that was lost, by the nearest line that is known. May add to `caveats`."""
    end, value = finding.end, values.KIND_LABELS[finding.kind]
    where, op = (hops[0].node.where, hops[0].node.call.op) if hops else (fallback, None)
    if isinstance(end, TrailLostError):
        where, op, reason = end.where or where, end.op or op, end.reason
    elif isinstance(end, UntracedEvent):
        where, op, reason = end.where, None, end.what
        others = [(g.what, g.where.line()) for g in tape.untraced_events if g is not end]
        caveats += [f"line {line.lineno} also had this: {what}" for what, line in others if line]
    elif given := next((g for g in tape.inputs if count_of(g.stats, finding.kind)), None):
        caveats.append(
            "the trail was lost in code that is not traced, so this is only the likeliest"
        )
        return _input(given, finding._replace(element=given.stats.first_bad or ()), hops)
    elif hops:
        reason = (
            f"the trail was lost here: an operand of {op} already held {value}, from before the "
            "call or from code that is not traced"
        )
    else:
        reason = (
            f"the trail was lost: the {value} comes from code that is not traced, in this function"
        )
    return dataclasses.replace(_at(where, op, reason, finding.kind, hops), exact=False)
