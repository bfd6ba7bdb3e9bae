"""The log line: PaddlePaddle's, with more fields at its end. docs/formats.md describes it."""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote

from ..core.dtypes import SHORT_NAMES, name_of
from ..core.stats import Stats
from .site import Site

FORMAT = 1
TAG = "[PRECISION]"
NON_FINITE, OVERFLOW = "non-finite", "overflow"


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Record:
    """One log line. The fields are named as in `Stats`, and are None where a line lacks them.

    `finding` is ``"non-finite"``, ``"overflow"`` (of the dtype `target`) or None; `dump` is the
    file that holds the array; and `format` is None for a line that PaddlePaddle wrote, whose
    `min`, `max` and `mean` take in NaN and Inf.
    """

    __module__ = "arraycheck"

    name: str | None = None
    op: str | None = None
    device: str
    dtype: str
    size: int
    num_nan: int = 0
    num_inf: int = 0
    num_zero: int | None = None
    min: float
    max: float
    mean: float
    finding: str | None = None
    format: int | None = None
    step: int | None = None
    phase: str | None = None
    rank: int | None = None
    filename: str | None = None
    lineno: int | None = None
    backend: str | None = None
    kernel: str | None = None
    shape: tuple[int, ...] | None = None
    norm: float | None = None
    num_posinf: int | None = None
    num_neginf: int | None = None
    num_subnormal: int | None = None
    first_bad: tuple[int, ...] | None = None
    target: str | None = None
    dump: str | None = None

    @property
    def ok(self) -> bool:
        """Whether there is no NaN and no Inf, allowed or not."""
        return not (self.num_nan or self.num_inf)


def escape(text: str | None) -> str:
    """Make any text one ASCII word that no reader of these lines will split or misread."""
    word = quote(text or "", safe="/.:@#()+<>*", errors="surrogatepass")
    # Paddle's readers lose a line at the word None, and search whole lines for the counts' keys.
    word = word.replace("num_nan", "num%5Fnan").replace("num_inf", "num%5Finf")
    return "%4Eone" if word == "None" else word


def _unescape(word: str) -> str | None:
    return unquote(word, errors="surrogatepass") or None


def _real(value: Any) -> str:
    try:
        return f"{float(value):e}"
    except OverflowError:  # a Python integer
        return f"{math.inf if value > 0 else -math.inf}"


def _index(values: tuple[int, ...] | None, separator: str) -> str | None:
    return None if values is None else separator.join(map(str, values)) or "()"


def write_line(
    s: Stats,
    site: Site,
    *,
    finding: str | None,
    step: int,
    rank: int | None,
    target: str,
    dump: str | None,
) -> str:
    """Return the line for one array, with no newline."""
    dtype = SHORT_NAMES.get(s.dtype or "", s.dtype)
    place = (
        f"device={escape(s.device)}, op={escape(site.op)}, tensor={escape(s.name)}, dtype={dtype}"
    )
    counts = {} if s.ok else {"num_nan": s.num_nan, "num_inf": s.num_inf}
    signs = {"num_posinf": s.num_posinf, "num_neginf": s.num_neginf} if s.num_inf else {}
    fields = {
        "numel": s.size,
        **counts,
        "num_zero": s.num_zero,
        "max": _real(s.max),
        "min": _real(s.min),
        "mean": _real(s.mean),
        "norm": _real(s.norm),
        "step": step,
        "phase": site.phase,
        "rank": rank,
        "backend": escape(s.backend),
        "kernel": s.kernel,
        "shape": _index(s.shape, "x"),
        "num_subnormal": s.num_subnormal,
        **signs,
        "first_bad": _index(s.first_bad, ":"),
        "overflows": target if finding == OVERFLOW else None,
        "dump": dump and escape(dump),
        "file": site.filename and escape(site.filename),
        "line": site.lineno,
        "format": FORMAT,  # last, so that a line that was cut short never reads as whole
    }
    rest = ", ".join(f"{key}={value}" for key, value in fields.items() if value is not None)
    return f"{TAG}{' [ERROR]' if finding == NON_FINITE else ''} in [{place}], {rest}"


_HEAD = re.compile(
    r"\[PRECISION\](?P<error> \[ERROR\])? in \[device=(?P<device>[^,]*), op=(?P<op>.*?), "
    r"tensor=(?P<name>.*), dtype=(?P<dtype>[^\]]*)\], (?P<rest>numel=.*)"
)
_REAL = re.compile(r"-?(\d\.\d+e[-+]\d{2,}|nan|inf)")


def _parse_real(word: str) -> float:
    if not _REAL.fullmatch(word):
        msg = f"{word!r} is not a complete number"
        raise ValueError(msg)
    return float(word)


def _parse_index(word: str) -> tuple[int, ...]:
    return () if word == "()" else tuple(map(int, re.split("[x:]", word)))


_INTEGERS = ("num_nan", "num_inf", "num_zero", "num_posinf", "num_neginf", "num_subnormal")
_FIELDS: dict[str, tuple[str, Callable[[str], Any]]] = {
    **{key: (key, int) for key in (*_INTEGERS, "format", "step", "rank")},
    **{key: (key, _parse_real) for key in ("min", "max", "mean", "norm")},
    **{key: (key, _unescape) for key in ("phase", "backend", "kernel", "dump")},
    **{key: (key, _parse_index) for key in ("shape", "first_bad")},
    "numel": ("size", int),
    "overflows": ("target", str),
    "file": ("filename", _unescape),
    "line": ("lineno", int),
}


class NewerFormatError(ValueError):
    """A line is in a format that this release does not know."""


def parse_line(text: str) -> Record:
    """Read a line that holds `TAG`. Raise ValueError if it is damaged."""
    head = _HEAD.search(text)
    if head is None or text.count(TAG) > 1:
        msg = "it is not one whole record"
        raise ValueError(msg)
    words = dict(word.partition("=")[::2] for word in head["rest"].rstrip().split(", "))
    if (version := words.get("format", "")).isdecimal() and int(version) > FORMAT:
        msg = f"it has log format {version}, which needs a newer arraycheck"
        raise NewerFormatError(msg)
    ours = "format" in words
    needed = ["numel", "max", "min", "mean"]
    needed += [] if ours or list(words)[-1] == "mean" else ["format"]
    needed += ["num_nan", "num_inf"] if head["error"] else []
    if missing := [key for key in needed if key not in words]:
        msg = f"it ends before its {missing[0]}"
        raise ValueError(msg)

    # Keys that are not known are passed over: a later release may add some within one format.
    values = {
        _FIELDS[key][0]: _FIELDS[key][1](word) for key, word in words.items() if key in _FIELDS
    }
    if ours:
        values = {"num_posinf": 0, "num_neginf": 0} | values
    for key in ("device", "op", "name"):
        values[key] = _unescape(head[key]) if ours else head[key] or None
    finding = NON_FINITE if head["error"] else OVERFLOW if "target" in values else None
    return Record(dtype=name_of(head["dtype"]), finding=finding, **values)
