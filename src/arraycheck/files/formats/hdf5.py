"""HDF5 files, through h5py."""

from collections.abc import Iterator
from typing import Any

from ...core.dtypes import DTYPES, DType
from ..opening import OpenedPath, optional_library
from ..ranges import ReadAt
from ..stored import Member, Unread, fields_of, sliced
from . import hdf5_offset


def members(opened: OpenedPath) -> Iterator[Member]:
    """Describe the datasets of a file."""
    h5py = optional_library("h5py", "an HDF5 file", "hdf5")
    file = opened.cleanup.enter_context(h5py.File(opened.path, "r"))
    surplus = opened.size - _stated_size(opened.read_at, hdf5_offset(opened.file) or 0)
    if surplus > 0:
        yield Unread(
            "", f"it has {surplus:,} bytes after the end of its HDF5 data", is_failure=True
        )
    yield from datasets(h5py, file, opened.read_at, opened.dtype)


def datasets(h5py: Any, file: Any, read_at: ReadAt, untyped: DType | None) -> Iterator[Member]:
    """Describe the datasets of an open file. What it keeps in other files is not followed."""
    links: dict[str, Any] = {}
    file.visititems_links(links.__setitem__)
    # A soft link is passed over: it is another name for something that is listed under its own.
    for name, link in links.items():
        if isinstance(link, h5py.ExternalLink):
            cause = f"it is a link to the file {link.filename}; scan that, and exclude this"
            yield Unread(name, cause, is_failure=True)
        elif isinstance(link, h5py.HardLink):
            node = file[name]
            if isinstance(node, h5py.Dataset):
                yield from _dataset(h5py, name, node, read_at, untyped)


def _dataset(
    h5py: Any, name: str, dataset: Any, read_at: ReadAt, untyped: DType | None
) -> Iterator[Member]:
    stored, shape = dataset.dtype, dataset.shape
    if stored.kind == "V":  # Keras notes what such elements are
        untyped = DTYPES.get(str(dataset.attrs.get("dtype")), untyped)
    if dataset.is_virtual or dataset.external:  # a missing source would read as the fill value
        cause = "its values are in other files; scan those, and exclude this"
        yield Unread(name, cause, is_failure=True)
    elif shape is None:
        yield Unread(name, "it has no values")
    elif (stored.metadata or {}).get("vlen") not in (None, str, bytes):
        yield Unread(name, "its rows vary in length, and such are not read", is_failure=True)
    elif _lies_as_in_numpy(h5py, dataset):  # h5py would let only one thread read
        start = dataset.id.get_offset()
        yield from fields_of(
            name, stored, shape, read_at, start, fortran_order=False, untyped=untyped
        )
    else:
        fetch, chunk = dataset.__getitem__, dataset.chunks
        yield from sliced(name, stored, shape, fetch, chunk=chunk, untyped=untyped)


def _lies_as_in_numpy(h5py: Any, dataset: Any) -> bool:
    """Whether the dataset is one range of the file, whose elements h5py would not convert."""
    return bool(
        dataset.dtype.kind in "fiuV"
        and not dataset.dtype.names
        and dataset.id.get_offset() is not None
        and dataset.id.get_storage_size() == dataset.nbytes
        and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
    )


def _stated_size(read_at: ReadAt, superblock: int) -> int:
    """Return where the superblock says that the file ends. h5py ignores whatever follows."""
    head = read_at(superblock + 8, 6)
    version = int(head[0])
    # The addresses of the base, of something else, and of the end follow the fixed fields.
    fixed, width = (12, int(head[1])) if version >= 2 else (24 + 4 * version, int(head[5]))
    base, end = (
        int.from_bytes(read_at(superblock + fixed + number * width, width).data, "little")
        for number in (0, 2)
    )
    return end - base + superblock  # they differ if a user block was put in front later
