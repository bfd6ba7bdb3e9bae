"""The two layouts that `torch.save` writes: a pickle, and the storages that it refers to.

The present one is a zip archive, with an entry for the pickle and one for each storage. The older
one has them end to end.
"""

import functools
import io
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from ....core.trees import join
from ...archives import Archive, Entry
from ...ranges import RangeFile, ReadAt, memory_reader, shifted
from ...stored import Member, Unread
from ...trees import Leaf, members_of
from .. import PYTORCH, START_BYTES, by_entries, by_signature, is_zip
from .objects import TreeBuilder
from .tensors import STORAGE_DTYPES, Rebuilder, Storage
from .unpickling import name_of, unpickle

# The pickles of an archive, and what their tensors' names start with. Each has a folder of its own
# name for its storages. Only TorchScript has the second.
_PICKLES = {"data": "", "constants": "constants"}
# What holds no weights. Of the inputs that a module was traced with, only the shapes are kept.
_BOOKKEEPING = re.compile(
    r"version|\.format_version|\.storage_alignment|\.data/(serialization_id|version)"
    r"|code/.*|traced_inputs(\.pkl|/.*)"
)


def read_saved(read_at: ReadAt, size: int) -> Iterator[Member]:
    """Describe what `torch.save` wrote into the first `size` bytes of a `ReadAt`."""
    if is_zip(read_at(0, min(size, 4)).tobytes()):
        return archive_members(Archive(read_at, size))
    return sequence_members(io.BufferedReader(RangeFile(read_at, size)), read_at, size)


def archive_members(archive: Archive) -> Iterator[Member]:
    """Describe the content of the zip layout."""
    yield from archive.surplus()
    # Every entry is in one folder, which is named after the file as it was saved.
    main = min((i.filename for i in archive.files if i.filename.endswith("/data.pkl")), key=len)
    root = main.removesuffix("data.pkl")
    unused = {info.filename: info for info in archive.files}
    if len(unused) < len(archive.files):
        msg = "it is damaged: two of its entries have one name"
        raise ValueError(msg)
    checksummed = unused[main].CRC != 0  # `torch.serialization.set_crc32_options` turns them off

    @functools.cache
    def entry(name: str) -> Entry:
        if root + name not in unused:
            msg = f"it is damaged: the archive lacks its entry {root}{name}"
            raise ValueError(msg)
        return archive.entry(unused.pop(root + name), checksummed=checksummed)

    big_endian = f"{root}byteorder" in unused and entry("byteorder").read() == b"big"
    for stem, prefix in _PICKLES.items():
        if f"{root}{stem}.pkl" in unused:
            content = _Content(io.BytesIO(entry(f"{stem}.pkl").read()))
            yield from content.members(
                lambda storage, stem=stem: entry(f"{stem}/{storage.key}"),  # type: ignore[misc]
                prefix,
                big_endian=big_endian,
            )
    for name, info in unused.items():
        if name.startswith(f"{root}data/"):
            yield Unread(name, "it is a storage that the pickle does not use", is_failure=True)
        elif not _BOOKKEEPING.fullmatch(name.removeprefix(root)):
            other = archive.other_file(info)
            yield from [other] if other.is_failure else []


def sequence_members(file: IO[bytes], read_at: ReadAt, size: int) -> Iterator[Member]:
    """Describe the content of the older layout."""
    for _ in ("a magic number", "the version", "the sizes of C's types"):
        unpickle(file)
    content = _Content(file)
    keys, entries = unpickle(file), {}
    position = file.tell()
    for key in keys:  # each is a count of elements, and then the elements
        if position + 8 > size:
            position += 8
            break
        count = int.from_bytes(read_at(position, 8).data, "little")
        length = count * content.storages[key].itemsize
        entries[key] = Entry(shifted(read_at, position + 8), length)
        position += 8 + length
    if position > size:
        msg = f"it is truncated: its storages need at least {position:,} bytes, and it has {size:,}"
        raise ValueError(msg)
    if position < size:
        cause = f"it has {size - position:,} bytes after the end of the checkpoint"
        yield Unread("", cause, is_failure=True)
    yield from content.members(lambda storage: entries[storage.key], "", big_endian=False)


class _Content:
    """The pickle at a file's position, and the storages that it refers to."""

    def __init__(self, file: IO[bytes]) -> None:
        self.storages: dict[str, Storage] = {}
        start = file.tell()
        self._value = unpickle(file, self._referred_to)
        self._size = file.tell() - start

    def _referred_to(self, reference: Any) -> object:
        match reference:
            case "module", module, *_:  # the older layout keeps the source of a model's classes
                return module
            case "storage", kind, str(key), _, int(size), *view:
                dtype = STORAGE_DTYPES.get(name_of(kind).rpartition(".")[2], name_of(kind))
                storage = self.storages.setdefault(key, Storage(key, dtype, size))
                if view and view[0]:  # the oldest files have storages that are part of another
                    return Storage(key, dtype, size=view[0][2], first=view[0][1])
                return storage._replace(dtype=dtype)
        msg = "it refers to something that is no storage"
        raise ValueError(msg)

    def members(
        self, entry_of: Callable[[Storage], Entry], prefix: str, *, big_endian: bool
    ) -> Iterator[Member]:
        """Describe its tensors and numbers."""
        rebuilder = Rebuilder(entry_of, big_endian=big_endian)

        def special(value: object) -> object:
            return _nested(value) if isinstance(value, bytes) else rebuilder.rebuilt(value)

        yield from members_of(TreeBuilder(self._size, special).tree(self._value), prefix)
        # Whatever kept a tensor from being found above, its values are still read.
        for key, storage in self.storages.items():
            if key not in rebuilder.used:
                yield from members_of(rebuilder.rebuilt(storage), join(prefix, f"storage.{key}"))


def _nested(data: bytes) -> Leaf | None:
    """Read bytes that `torch.save` wrote, as the extra state of some layers is kept."""
    read_at = memory_reader(data)
    try:
        if is_zip(data):
            found = by_entries(Archive(read_at, len(data)).namelist())
        else:
            found = by_signature(data[:START_BYTES])  # type: ignore[assignment]
        return Leaf(*read_saved(read_at, len(data))) if found is PYTORCH else None
    except ValueError as error:
        return Leaf(Unread("", str(error), is_failure=True))
