"""Reading logs, arraycheck's and PaddlePaddle's."""

import codecs
import gzip
import io
import re
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from .lines import TAG, NewerFormatError, Record, parse_line
from .logfile import NOTICE_PATTERN, PREFIX
from .options import StrPath

MAX_LINE = 1 << 20  # characters
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def read_log(path: StrPath) -> list[Record]:
    """Read a log file, or every ``worker_*`` file of a directory, in the order of their names.

    It reads PaddlePaddle's logs too, and console output with other text between the lines. A
    damaged line, or a log that reached its size limit, gives a warning that says where.

    Raises
    ------
    OSError
        If the path cannot be read, or is a directory with no log in it.
    ValueError
        If a file has content but no record, or was written in a newer format.
    """
    path = Path(path)
    files = [path]
    if not path.exists():
        msg = f"{path} does not exist; a run that had nothing to log makes no log"
        raise FileNotFoundError(msg)
    if path.is_dir():
        files = sorted((f for f in path.glob(f"{PREFIX}*") if f.is_file()), key=_natural_order)
        if not files:
            msg = f"{path} has no log in it: no file there is named {PREFIX}*"
            raise FileNotFoundError(msg)
    records: list[Record] = []
    for file in files:
        problems: list[str] = []
        records += _read_file(file, problems)
        for problem in problems:
            warnings.warn(problem, RuntimeWarning, stacklevel=2)
    return records


def _natural_order(path: Path) -> list[str]:
    return [
        piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", path.name)
    ]


def _read_file(path: Path, problems: list[str]) -> list[Record]:
    records, damaged, has_text = [], [], False
    for number, line in _lines(path):
        has_text = has_text or not line.isspace()
        line = _COLOUR.sub("", line) if "\x1b" in line else line
        if TAG in line:
            try:
                records.append(parse_line(line))
            except NewerFormatError as error:
                msg = f"{path}, line {number}: {error}"
                raise ValueError(msg) from None
            except ValueError as error:
                damaged.append(f"{path}, line {number}: skipped a damaged line ({error})")
        elif notice := re.search(NOTICE_PATTERN, line):
            lines, findings = map(int, notice.groups())
            problems.append(
                f"{path} was full: it dropped {lines:,} lines, {findings:,} of them findings"
            )
        elif line.strip() and TAG.startswith(line.strip()) and not line.endswith("\n"):
            damaged.append(f"{path}, line {number}: skipped a damaged line (it was cut short)")
    if damaged:
        problems.append(damaged[0] + (f", and {len(damaged) - 1:,} more" if damaged[1:] else ""))
    if not has_text:
        problems.append(f"{path} is empty, so it says nothing of the run")
    if not records and not problems:
        msg = f"{path} is not a log: no line of it holds {TAG}"
        raise ValueError(msg)
    return records


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open("rb") as raw, _decoded(raw) as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE), ""), 1):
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
