"""NumPy's ``.npz`` format: a zip archive of ``.npy`` files."""

import io
from collections.abc import Iterator

from .. import unread
from ..archives import Entry
from ..opening import OpenedPath
from ..ranges import RangeFile
from ..stored import Member, Unread, fields_of
from . import RAW, by_suffix, npy


def members(opened: OpenedPath) -> Iterator[Member]:
    """Describe the arrays of an archive. Any zip archive that no format claims comes here."""
    archive = opened.archive
    yield from archive.surplus()
    if archive.files and not any(info.filename.endswith(".npy") for info in archive.files):
        yield _without_arrays(opened)
        return
    for info in archive.files:
        name = info.filename.removesuffix(".npy")
        try:
            entry = archive.entry(info)
            if name == info.filename and not _starts_as_npy(entry):
                yield archive.other_file(info)
                continue
            file = io.BufferedReader(RangeFile(entry.read_at, entry.size), 128)  # a short header
            stored, shape, is_fortran, start = npy.read_header(file, entry.size)
        except ValueError as error:
            yield Unread(name, str(error), is_failure=True)
            continue
        fields = fields_of(
            name,
            stored,
            shape,
            entry.read_at,
            start,
            fortran_order=is_fortran,
            untyped=opened.dtype,
        )
        yield from entry.holding(fields)


def _starts_as_npy(entry: Entry) -> bool:
    return entry.read_at(0, min(entry.size, len(npy.MAGIC))).tobytes() == npy.MAGIC


def _without_arrays(opened: OpenedPath) -> Unread:
    """Describe some other zip archive. It is a failure if its name or an entry suggests arrays."""
    if cause := unread.by_suffix(opened.path.name):
        return Unread("", cause, is_failure=True)
    for info in opened.archive.files:
        if opened.archive.other_file(info).is_failure:
            cause = f"it is a zip archive whose {info.filename} may hold arrays; unpack it first"
            return Unread("", cause, is_failure=True)
    promises_arrays = by_suffix(opened.path) not in (None, RAW)
    return Unread("", "a zip archive with no .npy file in it", is_failure=promises_arrays)
