"""Zip archives, which ``.npz``, ``.keras`` and PyTorch's files all are.

`zipfile` reads the directory and inflates. An uncompressed entry is read straight from the file
instead, so that several threads can read it at once. Either way its checksum is verified.
"""

import dataclasses
import functools
import itertools
import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple

from .checksums import Checksummed
from .formats import START_BYTES
from .ranges import RangeFile, ReadAt, seeking_reader, shifted
from .stored import Member, Stored, Unread
from .unread import inner_file

# What precedes an entry's data: this, then a name and an extra field of the two lengths in it.
_LOCAL_HEADER = struct.Struct("<26xHH")
_END_RECORD_BYTES = 22  # only the archive's comment may follow it


class Entry(NamedTuple):
    """The content of an entry, or of any other range that tensors are stored in."""

    read_at: ReadAt
    size: int
    verify: Callable[[], None] | None = None  # these two as in `Stored`
    thread_safe: bool = True

    def read(self) -> bytes:
        """Return it whole, and verified."""
        content = self.read_at(0, self.size).tobytes()
        if self.verify:
            self.verify()
        return content

    def holding(self, members: Iterable[Member]) -> Iterator[Member]:
        """Pass on the members that were found in it, each with its checksum."""
        for member in members:
            if isinstance(member, Stored):
                thread_safe = member.thread_safe and self.thread_safe
                member = dataclasses.replace(member, verify=self.verify, thread_safe=thread_safe)
            yield member


class Archive(zipfile.ZipFile):
    """An archive that should fill the first `size` bytes of a `ReadAt`."""

    def __init__(self, read_at: ReadAt, size: int) -> None:
        try:
            super().__init__(RangeFile(read_at, size))
        except zipfile.BadZipFile:
            msg = "it is truncated, or other data follows it: it starts as a zip archive, and does "
            raise ValueError(msg + "not end as one") from None
        self._read_at, self._size = read_at, size
        self.files = [info for info in self.infolist() if not info.is_dir()]
        spans = sorted((i.header_offset, i.header_offset + i.compress_size) for i in self.files)
        edges = itertools.pairwise([(0, 0), *spans, (size, size)])
        if any(end > start for (_, end), (start, _) in edges):
            msg = "its members overlap, or lie past its end"
            raise ValueError(msg)
        self._stream: tuple[zipfile.ZipInfo, IO[bytes]] | None = None

    def surplus(self) -> Iterator[Unread]:
        """Report data that is outside the archive, which `zipfile` passes over in silence."""
        # Of two archives end to end it finds the second, whose first entry is then not at 0.
        first = min((info.header_offset for info in self.infolist()), default=0)
        if first:
            cause = f"several archives lie end to end in it, and the first {first:,} bytes are not"
            yield Unread("", f"{cause} read", is_failure=True)
        end_record = self._size - _END_RECORD_BYTES - len(self.comment)
        if self._read_at(end_record, 4).tobytes() != b"PK\5\6":
            yield Unread("", "it has data after the end of the archive", is_failure=True)

    def entry(self, info: zipfile.ZipInfo, *, checksummed: bool = True) -> Entry:
        """Open an entry for reading at any offset."""
        # The other methods of compression have no bound on the memory that one read takes.
        methods = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if info.compress_type not in methods or info.flag_bits & 1:
            msg = "it is encrypted, or not compressed as NumPy does it"
            raise ValueError(msg)
        in_place = info.compress_type == zipfile.ZIP_STORED
        if in_place:
            read_at = shifted(self._read_at, self._data_offset(info))
        else:
            read_at = seeking_reader(functools.partial(self._inflating, info))
        if not checksummed:
            return Entry(read_at, info.file_size, None, in_place)
        checked = Checksummed(read_at, info.file_size, info.CRC, f"its entry {info.filename}")
        return Entry(checked.read_at, info.file_size, checked.verify, in_place)

    def other_file(self, info: zipfile.ZipInfo) -> Unread:
        """Describe an entry that the format does not account for."""
        try:
            start = self.entry(info).read_at(0, min(info.file_size, START_BYTES)).tobytes()
        except ValueError as error:
            return Unread(info.filename, str(error), is_failure=True)
        return inner_file(info.filename, start, info.file_size)

    def _data_offset(self, info: zipfile.ZipInfo) -> int:
        if info.file_size != info.compress_size:
            msg = "the archive gives it two different sizes"
            raise ValueError(msg)
        self.open(info).close()  # which holds the entry's own header to the directory
        lengths = _LOCAL_HEADER.unpack(self._read_at(info.header_offset, _LOCAL_HEADER.size).data)
        return info.header_offset + _LOCAL_HEADER.size + int(sum(lengths))

    def _inflating(self, info: zipfile.ZipInfo) -> IO[bytes]:
        """Return an entry's stream. Only the last one stays open, since each holds buffers."""
        if self._stream is None or self._stream[0] is not info:
            self._stream = info, self.open(info)
        return self._stream[1]
