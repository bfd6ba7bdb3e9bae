"""Reading logs, arraycheck's and PaddlePaddle's.

A log is often a job's console output, so a record may have a launcher's prefix before it, colour
codes in it and other text after it, and the file may be gzipped or in UTF-16. A run that was killed
may end in the middle of a line.

A damaged line is skipped with a warning. But a log that has lost lines must not pass for a clean
one, so `Remarks` keeps each gap, and counts the findings that are known to have been in one.
"""

import codecs
import dataclasses
import functools
import gzip
import io
import re
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ..core.atomic import StrPath
from ..core.formatting import count, natural_order
from . import finish_writing
from .alerts import ALERT_TAG, LoggedAlert, read_alert
from .format import FIELDS, TAG, NewerFormatError, Record, Words, record_of, split_line
from .writer import NOTICE_PATTERN, PREFIX

MAX_LINE = 1 << 20  # characters
_COLOUR = re.compile(r"\x1b(\[[0-9;:?]*[A-Za-z]|\(B)")
_RANK = re.compile(r"\[(?:rank ?|default|[0-9]{1,9},)([0-9]{1,9})\]", re.IGNORECASE).search
_CUT_SHORT = "it was cut short"
_OUR_TAG = "[ARRAYCHECK]"  # of an alert, and of a full log's notice
_AT_EACH_TAG = re.compile(f"(?={re.escape(TAG)}|{re.escape(_OUR_TAG)})").split
_LAST_BRACKET = len(f"{TAG} [ERROR] in ")  # where a record has it, at the latest
_RECORDS_TAIL = re.compile(r"\], numel=[0-9]|, (?:line|num_subnormal)=[0-9]+, format=[0-9]").search
_SIGNS_OF_A_FINDING = (f"{TAG} [E", ", overflows=", f"{ALERT_TAG}kind=n")  # [ERROR], non-finite
_STEP, _TARGET = map([field.name for field in FIELDS].index, ("step", "target"))
_NOTICE_LENGTH = 1000  # characters, at most
_BATCH = 256  # lines; few enough that their words stay in the CPU's cache


def read_log(path: StrPath) -> list[Record]:
    """Read the records of a log.

    It reads PaddlePaddle's logs too, and console output with other text between the lines. A
    monitor's alerts are not records, and are passed over.

    Parameters
    ----------
    path : str or path
        A log file, or a directory, whose ``worker_*`` files are read in the order of their names.

    Returns
    -------
    list of Record
        One for each log line.

    Raises
    ------
    OSError
        If the path cannot be read, or is a directory with no log in it.
    ValueError
        If a file has content but no record or alert, or was written in a newer format.

    Warns
    -----
    RuntimeWarning
        If a line is damaged, a file is empty, or a log reached its size limit.

    Examples
    --------
    >>> import arraycheck as ac
    >>> with ac.options(level="all", output_dir="logs"):
    ...     s = ac.check({"w": [1.0, 2.0], "b": [float("nan")]})
    >>> sorted((record.name, record.num_nan) for record in ac.read_log("logs"))
    [('b', 1), ('w', 0)]
    """
    records: list[Record] = []
    for file in log_files(Path(path)):
        remarks = Remarks()
        for batch in read_file(file, remarks):
            records += map(record_of, batch.lines)
        for gap in remarks.gaps:
            warnings.warn(gap, RuntimeWarning, stacklevel=2)
    return records


def log_files(path: Path) -> list[Path]:
    """Return a file itself, or the logs of a directory."""
    for finish in finish_writing:
        finish()
    if not path.exists():
        msg = f"{path} does not exist; a run that had nothing to log makes no log"
        raise FileNotFoundError(msg)
    if not path.is_dir():
        return [path]
    files = logs_in(path)
    if not files:
        msg = f"{path} has no log in it: no file there is named {PREFIX}*"
        raise FileNotFoundError(msg)
    return sorted(files, key=lambda file: natural_order(file.name))


def logs_in(directory: Path) -> list[Path]:
    """Return the files of a directory that are named as logs, in no particular order."""
    return [file for file in directory.glob(f"{PREFIX}*") if not file.is_dir()]


@dataclasses.dataclass
class Remarks:
    """What logs hold, or lack, besides their records."""

    alerts: list[LoggedAlert] = dataclasses.field(default_factory=list)
    gaps: list[str] = dataclasses.field(default_factory=list)  # a sentence for each
    lost_findings: int = 0  # in lines that were damaged or dropped


class LineBatch(NamedTuple):
    """Consecutive records."""

    lines: list[Words]
    ranks: dict[int, int]  # by position: the rank in a launcher's prefix, for a line of Paddle's


def read_file(path: Path, remarks: Remarks) -> Iterator[LineBatch]:
    """Yield the records of one file, and add all else that it says to `remarks`."""
    reader = _FileReader(path, remarks)
    for number, line in _lines(path):
        reader.read(number, line)
        if len(reader.batch.lines) >= _BATCH:
            yield reader.take_batch()
    if reader.batch.lines:
        yield reader.take_batch()
    reader.finish()


class _FileReader:
    """Sorts the lines of one file into records, alerts, damaged lines and other text."""

    def __init__(self, path: Path, remarks: Remarks) -> None:
        self.batch = LineBatch([], {})
        self._path, self._remarks = path, remarks
        self._last: Words | None = None
        self._last_routine: Words | None = None  # a full log goes on taking findings
        self._damaged, self._first_damage = 0, ""
        self._has_text = self._has_remark = False

    def take_batch(self) -> LineBatch:
        batch, self.batch = self.batch, LineBatch([], {})
        return batch

    def read(self, number: int, line: str) -> None:
        if "\0" in line:
            # A crash of the machine leaves a run of zeros in place of what was not yet on disk.
            # Single ones are the high bytes of UTF-16, which PowerShell's >> adds to any file.
            if "\0\0\0\0" in line:
                self._skip(number, "", "zero bytes stand in place of its text")
            line = line.replace("\0", "")
        line = line.replace("\N{NO-BREAK SPACE}", " ")  # as in text copied from a web page
        if "\x1b" in line:
            line = _COLOUR.sub("", line)
        # Processes that share a console may each write a line before either writes its newline.
        entries = [line]
        is_one_record = line.startswith(TAG) and line.rfind("[") <= _LAST_BRACKET
        if not is_one_record and (TAG in line or _OUR_TAG in line):
            prefix, *entries = _AT_EACH_TAG(line)
            entries[0] = prefix + entries[0]
        for entry in entries:
            try:
                if is_one_record or TAG in entry:
                    self._read_record(entry)
                else:
                    self._read_other(entry)
            except NewerFormatError as error:
                msg = f"{self._path}, line {number}: {error}"
                raise ValueError(msg) from None
            except ValueError as error:
                self._skip(number, entry, str(error))

    def _read_record(self, text: str) -> None:
        words = split_line(text)
        if words[-1] is None:  # it has no `format` field, so it is Paddle's
            # Cut right after its mean, a line of ours reads as a whole one of Paddle's.
            if self._last is not None and self._last[-1] and not text.endswith("\n"):
                raise ValueError(_CUT_SHORT)
            if not text.startswith(TAG) and (rank := _RANK(text, 0, text.find(TAG))):
                self.batch.ranks[len(self.batch.lines)] = int(rank[1])
        self.batch.lines.append(words)
        self._last = words
        if not (words[0] or words[_TARGET]):
            self._last_routine = words

    def _read_other(self, text: str) -> None:
        if ALERT_TAG in text:
            self._remarks.alerts.append(read_alert(text))
            self._has_remark = True
        elif _OUR_TAG in text:
            self._read_notice(text[text.index(_OUR_TAG) :][:_NOTICE_LENGTH])
        elif _ends_in_partial_tag(text):
            raise ValueError(_CUT_SHORT)
        elif _RECORDS_TAIL(text):
            msg = "its start is missing"
            raise ValueError(msg)
        elif not text.isascii() and TAG.encode() in text.encode("utf-16"):
            msg = "the file starts in UTF-16, and goes on in another encoding"
            raise ValueError(msg)
        elif text.strip():
            self._has_text = True

    def _read_notice(self, text: str) -> None:
        notice = re.match(NOTICE_PATTERN, text)
        if notice is None:
            msg = "it is not one whole alert or notice"
            raise ValueError(msg)
        lines, findings = map(int, notice.groups())
        self._remarks.lost_findings += findings
        self._add_gap(
            f"{self._path} was full{_at_step(self._last_routine)}: it dropped "
            f"{count(lines, 'line')}, {findings:,} of them findings"
        )

    def _skip(self, number: int, text: str, cause: str) -> None:
        if not self._damaged:
            self._first_damage = (
                f"{self._path}, line {number}: skipped a damaged line ({cause})"
                f"{_at_step(self._last)}"
            )
        self._damaged += 1
        if any(sign in text for sign in _SIGNS_OF_A_FINDING):
            self._remarks.lost_findings += 1

    def _add_gap(self, sentence: str) -> None:
        self._remarks.gaps.append(sentence)
        self._has_remark = True

    def finish(self) -> None:
        """Sum up the damage. Raise ValueError if the file has turned out to be no log."""
        if self._damaged:
            more = f", and {self._damaged - 1:,} more" if self._damaged > 1 else ""
            self._add_gap(self._first_damage + more)
        if self._last is None and not self._has_remark:
            if self._has_text:
                msg = f"{self._path} is not a log: no line of it holds {TAG}"
                raise ValueError(msg)
            self._add_gap(f"{self._path} is empty, so it says nothing of the run")


def _at_step(record: Words | None) -> str:
    return "" if record is None or record[_STEP] is None else f" at step {record[_STEP]}"


def _ends_in_partial_tag(line: str) -> bool:
    """Whether a line stops within a tag.

    The next writer ends such a line, so it may have a newline. But so has most other text, and
    more of the tag is then asked for.
    """
    text = line.strip()
    start = text.rfind("[")
    if start < 0 or not (TAG.startswith(text[start:]) or _OUR_TAG.startswith(text[start:])):
        return False
    if line.endswith("\n"):
        return len(text) - start >= len("[PRE")
    return text == "[" or len(text) - start > 1


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line with its number. A limit on its length keeps a binary file out of memory."""
    try:
        with path.open("rb") as raw, _decoded(raw) as text:
            for number, line in enumerate(iter(functools.partial(text.readline, MAX_LINE), ""), 1):
                if len(line) == MAX_LINE:
                    msg = f"{path} is not a log: line {number} has over {MAX_LINE:,} characters"
                    raise ValueError(msg)
                yield number, line
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        msg = f"{path} is a damaged gzip file: {error}"
        raise ValueError(msg) from None


def _decoded(raw: io.BufferedReader) -> IO[str]:
    binary: io.BufferedReader | gzip.GzipFile = raw
    if raw.peek(2)[:2] == b"\x1f\x8b":
        binary = gzip.GzipFile(fileobj=raw)
    start = binary.peek(2)[:2]
    utf16 = start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # as PowerShell redirects
    return io.TextIOWrapper(binary, "utf-16" if utf16 else "utf-8-sig", errors="replace")
