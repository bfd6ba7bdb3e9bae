"""The log line: PaddlePaddle's, with more fields at its end. docs/formats.md describes it.

Paddle's tools must be able to read our lines, which fixes the order of the first fields and what
`escape` hides. Our lines end in ``format=N``, which tells them from Paddle's and shows that a line
is complete.

Reading has two steps. `split_line` cuts a line into *words*, the unparsed text of each field, and
`record_of` parses those. `columns` needs only the first step, and so makes no object for each line.
`split_line` tries one regular expression that matches a line exactly as either writer gives it.
Anything else goes to a slower parser, which accepts unknown fields and text after the line, and
says what is wrong with a damaged line. The two must give the same words.
"""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from ..core.dtypes import SHORT_NAMES, name_of
from ..core.locations import Site
from ..core.stats import Stats

FORMAT = 1
TAG = "[PRECISION]"
NON_FINITE, OVERFLOW = "non-finite", "overflow"


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Record:
    """One log line. `read_log` returns these. A field is None if the line lacks it.

    The statistics have the names and meanings that they have in `Stats`: `name`, `backend`,
    `device`, `dtype`, `shape`, `size`, `num_nan`, `num_inf`, `num_posinf`, `num_neginf`,
    `num_zero`, `num_subnormal`, `min`, `max`, `mean`, `norm`, `first_bad` and `kernel`.

    Attributes
    ----------
    finding : str or None
        ``"non-finite"``, ``"overflow"``, or None if the line reports no fault.
    target : str or None
        For an overflow, the dtype that the array would not fit.
    op : str or None
        The operation that made the array.
    phase : str or None
        ``"forward"`` or ``"backward"``.
    step : int or None
        The step counter at the check.
    rank : int or None
        The process's rank, in a job of several.
    filename : str or None
        The source file of the check.
    lineno : int or None
        Its line.
    dump : str or None
        The file in which the array was saved.
    format : int or None
        The version of the log format. None for a line that PaddlePaddle wrote, whose `min`,
        `max` and `mean` include NaN and Inf.

    Examples
    --------
    >>> import arraycheck as ac
    >>> with ac.options(level="report", output_dir="logs"):
    ...     s = ac.check([2.0, float("inf")], "scale")
    >>> [record] = ac.read_log("logs")
    >>> record.name, record.finding, record.max, record.ok
    ('scale', 'non-finite', 2.0, False)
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


def _real(value: float) -> str:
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
    r"\[PRECISION\](?P<error> \[ERROR\])? in \[device=(?P<device>[^,]*), op=(?>(?P<op>.*?), "
    r"tensor=)(?P<name>.*), dtype=(?P<dtype>[^\],]*)\], (?P<rest>numel=.*)"
)


def _parse_index(word: str) -> tuple[int, ...]:
    return () if word == "()" else tuple(map(int, re.split("[x:]", word)))


class Field(NamedTuple):
    """A field of the line: its key there, its name in a `Record`, and how its word is read."""

    key: str
    name: str
    parse: Callable[[str], Any]
    pattern: str  # a regular expression for a complete word


# An escaped word. Its bytes above 127 are not known to be UTF-8 until they have been decoded.
_TEXT = r"[^,]*+"
_COUNT = r"[0-9]{1,200}+"
_REAL = r"-?(?:[0-9]\.[0-9]++e[-+][0-9]{2,}+|nan|inf)"
_INDEX = r"\(\)|[0-9]{1,200}+(?:[x:][0-9]{1,200}+)*+"


def _counts(*keys: str) -> list[Field]:
    return [Field(key, key, int, _COUNT) for key in keys]


# In the order that they are written in.
_PLACE = [
    Field("device", "device", _unescape, _TEXT),
    Field("op", "op", _unescape, _TEXT),
    Field("tensor", "name", _unescape, _TEXT),
    Field("dtype", "dtype", name_of, r"\w++"),
]
_REST = [
    Field("numel", "size", int, _COUNT),
    *_counts("num_nan", "num_inf", "num_zero"),
    *(Field(key, key, float, _REAL) for key in ("max", "min", "mean", "norm")),
    Field("step", "step", int, f"-?{_COUNT}"),
    Field("phase", "phase", _unescape, _TEXT),
    *_counts("rank"),
    *(Field(key, key, _unescape, _TEXT) for key in ("backend", "kernel")),
    Field("shape", "shape", _parse_index, _INDEX),
    *_counts("num_subnormal", "num_posinf", "num_neginf"),
    Field("first_bad", "first_bad", _parse_index, _INDEX),
    Field("overflows", "target", str, _TEXT),
    Field("dump", "dump", _unescape, _TEXT),
    Field("file", "filename", _unescape, _TEXT),
    Field("line", "lineno", int, f"-?{_COUNT}"),
    *_counts("format"),
]
FIELDS = [Field("", "finding", lambda _: NON_FINITE, ""), *_PLACE, *_REST]
# The word of each of `FIELDS`, escaped as arraycheck writes it, or None.
Words = tuple[Any, ...]


def _usual_line() -> re.Pattern[str]:
    """Match a whole line as arraycheck or Paddle writes it, with a group for each field."""
    place = ", ".join(f"{field.key}=({field.pattern})" for field in _PLACE)
    word = {field.key: f", {field.key}=({field.pattern})" for field in _REST}
    keys = list(word)
    ours = "".join(f"(?:{word[key]})?+" for key in keys[keys.index("norm") : -1])
    # The counts of NaN and Inf are optional, except after [ERROR]: `(?(1)(?!))` fails if that group
    # matched. Possessive quantifiers keep a damaged line from causing backtracking.
    return re.compile(
        rf"\[PRECISION\]( \[ERROR\])?+ in \[{place}\]{word['numel']}"
        rf"(?:{word['num_nan']}{word['num_inf']}|(?(1)(?!)))(?:{word['num_zero']})?+"
        rf"{word['max']}{word['min']}{word['mean']}(?:{ours}, format=({FORMAT}))?\s*+"
    )


_USUAL = _usual_line().fullmatch


class NewerFormatError(ValueError):
    """A line is in a format that this release does not know."""


def split_line(text: str) -> Words:
    """Take apart a line that holds `TAG`. Raise ValueError if it is damaged."""
    start = text.find(TAG)
    usual = _USUAL(text, start)
    if usual is not None and text.find(TAG, start + 1) < 0:
        words = usual.groups()
        # Two cases need the slower parser: a % in a line of Paddle's is literal and must be
        # escaped, and escaped bytes above 127 in one of ours may not be valid UTF-8.
        if "%" not in text or (words[-1] and not _HIGH_BYTE(text)):
            return words
    return _split_any_line(text)


_HIGH_BYTE = re.compile(r"%[89A-Fa-f]").search


# On a console, other output may follow a line before its newline does, and may start with a digit,
# as a timestamp does. So digits after our own format's belong to it only if they end the line.
_VERSION = re.compile(rf", format=({FORMAT}(?![0-9]++\s*+$)|[0-9]{{1,9}})")
# Paddle's line ends with its mean. If a comma and a space follow, it is ours, and was cut short.
_PADDLES_END = re.compile(r", mean=-?(?:[0-9]\.[0-9]++e[-+][0-9]{2}|nan|inf)(?![0-9]|,\s|,$)")


def before_version(text: str) -> str | None:
    """Return what precedes the last field of one of our lines, or None if it lacks that field."""
    found = _VERSION.search(text)
    if found is not None and int(found[1]) > FORMAT:
        msg = f"it has log format {found[1]}, which needs a newer arraycheck"
        raise NewerFormatError(msg)
    return None if found is None or int(found[1]) != FORMAT else text[: found.start()]


def _without_later_text(fields: str) -> str:
    if (ours := before_version(fields)) is not None:
        return f"{ours}, format={FORMAT}"
    end = _PADDLES_END.search(fields)
    return fields[: end.end()] if end else fields.rstrip()


def _split_any_line(text: str) -> Words:
    """Split a line field by field, or raise ValueError with what is wrong with it."""
    head = _HEAD.search(text) if text.count(TAG) == 1 else None
    if head is None:
        msg = "it is not one whole record"
        raise ValueError(msg)
    words = dict(word.partition("=")[::2] for word in _without_later_text(head["rest"]).split(", "))
    ours = "format" in words
    needed = ["numel", "max", "min", "mean"]
    if not ours and list(words)[-1] != "mean":  # Paddle's end there, so this is ours, cut short
        needed.append("format")
    if head["error"]:
        needed += ["num_nan", "num_inf"]
    if missing := [key for key in needed if key not in words]:
        msg = f"it ends before its {missing[0]}"
        raise ValueError(msg)

    place = [head[key] if ours else escape(head[key]) for key in ("device", "op", "name")]
    # Keys that are not known are passed over: a later release may add some within one format.
    rest = [words.get(field.key) for field in _REST]
    for field, word in zip(_REST, rest, strict=True):
        if word is not None and not re.fullmatch(field.pattern, word):
            msg = f"its {field.key} is {word[:40]!r}, which is no complete value"
            raise ValueError(msg)
    split = (head["error"], *place, head["dtype"], *rest)
    for field, word in zip(FIELDS, split, strict=True):
        if field.parse is _unescape and word:
            _unescape(word)  # raises if it is not UTF-8
    return split


def record_of(words: Words) -> Record:
    """Parse the words of a line."""
    values = {
        field.name: field.parse(word)
        for field, word in zip(FIELDS, words, strict=True)
        if word is not None
    }
    if "format" in values:  # we leave these two out if there is no Inf; Paddle never has them
        values = {"num_posinf": 0, "num_neginf": 0} | values
    if "target" in values:
        values.setdefault("finding", OVERFLOW)
    return Record(**values)
