"""Which elements the search starts from, and which of its findings is the answer."""

import dataclasses
import functools
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ...adapters import registry
from ...adapters.host_blocks import typed
from ...adapters.registry import host_blocks_of
from ...core.blocks import HostArray
from ...core.stats import Stats
from ...reporting.allow import KINDS, MISSING, count_of
from .. import session, values
from ..frames import OpContext
from ..hooks import OpKind, hooks_for
from ..origin import Origin
from . import exceptions, missing
from .explain import explain
from .fresh import FreshValues
from .provenance import BadInput, Lead, Provenance
from .search import Finding, Search
from .tape import Tape

Found = tuple[Origin, Finding]
Start = tuple[Lead, str]  # and where its trail ends, in words

_MAX_TRAILS = 8  # how many infinities are followed, as each may turn out to be a mask
_MAX_SECONDS = 10.0  # for following the elements of a result in which most are missing data


class Searches:
    """The searches of one tape. `fallback` is the line to give for a trail that has none."""

    def __init__(self, tape: Tape, allowed: frozenset[str], fallback: OpContext) -> None:
        self._tape, self._allowed, self._fallback = tape, allowed, fallback
        self._search = Search(tape, allowed)

    def of_result(self, result: Any, measured: Stats) -> Found | None:
        """Follow a result's non-finite values back, until one is found that is not a mask.

        If all are masks, return the origin of the first.
        """
        if MISSING in self._allowed:
            return self._of_new(result, measured)
        first = None
        for found in self._each(list(self._first_elements(result, measured))):
            if not _is_mask(found[1]):
                return found
            first = first or found
        return first

    def of_leads(self, leads: Iterable[Lead], destination: str) -> Found | None:
        """Return the origin of the first of some values that is not there on purpose."""
        wanted = [(lead, destination) for lead in leads if lead.kind not in self._allowed]
        found = self._each(
            sorted(wanted, key=lambda start: start[0].kind != "nan")[: 2 * _MAX_TRAILS]
        )
        return next((x for x in found if not (_is_mask(x[1]) or self._is_missing(x[1]))), None)

    def of_lead(self, lead: Lead, destination: str) -> Found:
        """Return the origin of one value, even if it is there on purpose."""
        return next(self._each([(lead, destination)]))

    def of_exception(self, error: BaseException) -> Found | None:
        """Return the origin of a NaN or Inf that had reached the call that raised, if one had."""
        with self._tape.searched():
            leads, is_tested = exceptions.reached(error, self._tape)
        found = self.of_leads(leads, f"the {type(error).__name__}")
        if found is None or is_tested:
            return found
        origin, finding = found
        is_read = finding.end is None and finding.hops[-1].node.call.kind is OpKind.IMPORTS
        if is_read or isinstance(finding.end, BadInput):
            return None  # most tables have missing values, and most errors have other causes
        return _doubted(
            origin, "it reached the call that raised, but may not be the cause"
        ), finding

    def of_first(self) -> Found | None:
        """Return the origin of the first NaN that the user's own code made."""
        assert self._tape.fresh is not None
        leads = self._tape.fresh.nans()
        for origin, finding in self._each((lead, "the first NaN") for lead in leads):
            made = [hop for hop in finding.hops if hop.kind == "nan"]
            is_computed = finding.end is None or finding.kind != "nan"
            # A library may well discard one of its own. If it returns one, that is an opaque piece.
            is_internal = (
                made and made[-1].node.where.in_library() and made[-1].node.culprits is None
            )
            if made and is_computed and not is_internal and not self._is_missing(finding):
                return origin, finding
        return None

    def of_decisions(self, result: Any) -> Found | None:
        """Return the origin of a NaN or Inf that decided an integer on which a result depends."""
        for decision, is_followed in self._tape.decisions.reaching(result):
            if decision.lead.kind not in self._allowed:
                [(origin, finding)] = self._each([(decision.lead, "an integer")])
                found = decision.origin(origin, finding, is_followed=is_followed)
                if found is not None and not (_is_mask(finding) or self._is_missing(finding)):
                    return found, finding
        return None

    def _each(self, starts: Iterable[Start]) -> Iterator[Found]:
        tape = self._tape
        for lead, destination in starts:
            tape.caveats, tape.remarks = [], []
            with tape.searched():
                finding = session.with_checks_off(functools.partial(self._search.follow, *lead))
                origin = explain(finding, tape, destination, self._fallback)
            if tape.unfollowed and not origin.exact:
                reason = f"{origin.reason}; statements were not all followed: {tape.unfollowed}"
                origin = dataclasses.replace(origin, reason=reason)
            if tape.has_skipped and origin.exact and finding.end is not None:
                origin = _doubted(origin, "a statement that was not read may have overwritten it")
            yield origin, finding

    def _arrays(self, result: Any, measured: Stats) -> Iterator[tuple[Any, Stats, Provenance]]:
        """Yield a result's bad arrays. The smallest, usually the loss, has the shortest trail."""
        tape, arrays = self._tape, values.leaves(result)
        leaves = measured.leaves if measured._is_tree else {"": measured}
        for path, s in sorted(leaves.items(), key=lambda item: item[1].size):
            if not s.ok:
                x = arrays[path]
                yield x, s, tape.scalar_sources.get(path) or tape.source_of(hooks_for(x), x, s)

    def _first_elements(self, result: Any, measured: Stats) -> Iterator[Start]:
        """Yield the first element of each kind in each array, up to the first NaN."""
        infinities = 0
        for x, s, source in self._arrays(result, measured):
            for kind in KINDS:
                if kind in self._allowed or not count_of(s, kind):
                    continue
                infinities += kind != "nan"
                if kind == "nan" or infinities <= _MAX_TRAILS:
                    is_mixed = count_of(s, kind) < s.num_nan + s.num_inf
                    index = values.first_of(_on_host(x), kind) if is_mixed else s.first_bad or ()
                    yield _start(s, Lead(source, index, kind))
                if kind == "nan":
                    return

    def _of_new(self, result: Any, measured: Stats) -> Found | None:
        """Follow a result's elements until one does not come from an input."""
        fresh = self._tape.fresh
        assert fresh is not None
        deadline, doubted = time.monotonic() + _MAX_SECONDS, None
        for found in self._each(self._likely_new(result, measured, fresh)):
            if found[0].phase != "input":
                return found
            if not found[0].exact:
                doubted = doubted or found[0]
            if time.monotonic() > deadline:
                return self._not_ruled_out("the result has too many missing values", doubted)
        if doubted is None:
            return None
        return self._not_ruled_out("a call cannot be looked into", doubted)

    def _likely_new(self, result: Any, measured: Stats, fresh: FreshValues) -> Iterator[Start]:
        arrays = list(self._arrays(result, measured))
        kinds = [values.kinds_of(_on_host(x)) for x, _, _ in arrays]
        wanted = [code for code, kind in enumerate(KINDS, 1) if kind not in self._allowed]
        suspects = [
            missing.Suspects(np.isin(each, wanted), _rows_of(x))
            for each, (x, _, _) in zip(kinds, arrays, strict=True)
        ]
        for number, index in missing.in_order(suspects, fresh, self._tape.inputs):
            _, s, source = arrays[number]
            yield _start(s, Lead(source, index, KINDS[kinds[number][index] - 1]))

    def _not_ruled_out(self, why: str, doubted: Origin | None) -> Found | None:
        """Return the origin of a new value, of which it is not known if it reached the result."""
        assert self._tape.fresh is not None
        starts = ((lead, "perhaps the result") for lead in self._tape.fresh.leads)
        for origin, finding in self._each(starts):
            if origin.phase != "input":
                return _doubted(
                    origin, f"{why}, so it is not known if this reached the result"
                ), finding
        if doubted is not None:
            self._tape.doubts.append(f"a new NaN may be among the missing data: {doubted.reason}")
        return None

    def _is_missing(self, finding: Finding) -> bool:
        return MISSING in self._allowed and isinstance(finding.end, BadInput)


def _doubted(origin: Origin, caveat: str) -> Origin:
    return dataclasses.replace(origin, reason=f"{origin.reason}; {caveat}", exact=False)


def _is_mask(finding: Finding) -> bool:
    """Whether the value that was followed is an infinity that is there on purpose."""
    return (
        finding.deliberate
        and all(hop.kind != "nan" for hop in finding.hops)
        and finding.kind != "nan"
    )


def _rows_of(x: Any) -> Any:
    """Return the labels of a column's first axis, if it has any."""
    adapter = registry.adapter_for(x)
    columns = adapter._columns(x) if adapter and adapter._is_table(type(x)) else None
    return columns[0].axes[0][1] if columns and columns[0].axes else None


def _start(s: Stats, lead: Lead) -> Start:
    return lead, f"{s.name or 'the checked array'}{list(lead.index) if lead.index else ''}"


def _on_host(x: Any) -> HostArray:
    if (hooks := hooks_for(x)) is not None:
        return np.ma.filled(x, 0) if isinstance(x, np.ma.MaskedArray) else hooks.to_host(x)
    blocks = host_blocks_of(x)
    return typed(blocks.fetch_all(), blocks.dtype).reshape(blocks.shape)
