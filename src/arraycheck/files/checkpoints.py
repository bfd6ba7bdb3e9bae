"""Opening an array file of any format, for `scan` and `compare`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ..core.dtypes import DType
from . import formats
from .formats import raw
from .opening import OpenedPath
from .stored import Member


@contextlib.contextmanager
def open_members(path: Path, dtype: DType | None) -> Iterator[list[Member]]:
    """Give what a file or a directory format holds. Its tensors can be fetched inside the block.

    `dtype` names raw and untyped elements. The libraries underneath raise errors of many kinds,
    here and in a fetch: see `cause_of`.
    """
    with contextlib.ExitStack() as cleanup:
        opened = OpenedPath(path, dtype, cleanup)
        yield list(_format_of(opened).reader().members(opened))


def _format_of(opened: OpenedPath) -> formats.Format:
    """Tell the format by the content or, failing that, by the name."""
    if opened.path.is_dir():
        found = formats.by_markers(opened.path)
        if found is None:
            msg = "it is a directory in no known format"
            raise ValueError(msg)
        return found
    if not opened.size:
        msg = "it is empty"
        raise ValueError(msg)
    raw.refuse_placeholders(opened.start)
    named = formats.by_suffix(opened.path) or formats.RAW
    if named is formats.DISTRIBUTED:  # it starts as a zip archive, but is many of them
        msg = "it is one shard of a distributed checkpoint, which is read as a directory, and only "
        raise ValueError(msg + "if that has its .metadata file")
    if formats.is_zip(opened.start):
        return formats.by_entries(opened.archive.namelist())
    found = formats.by_content(opened.file)
    if found is not None:
        return found
    if named is not formats.RAW and not named.trusts_suffix:
        msg = f"it does not start as a {named.name} file does"
        raise ValueError(msg)
    return named


def cause_of(error: Exception) -> str:
    """Say in one line why a file could not be read, whichever library found it."""
    if isinstance(error, MemoryError):
        return "there is not enough memory to read it"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    text = str(error).partition("\n")[0].partition(" [source locations=")[0]
    if isinstance(error, KeyError):
        return f"it is damaged: it lacks {text}"
    if isinstance(error, (ValueError, TypeError)) and not isinstance(error, UnicodeError):
        return text
    return f"it is damaged: {text or type(error).__name__}"
