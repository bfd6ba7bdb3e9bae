"""Keras's ``.keras`` files: a zip archive of a config and of the weights as an HDF5 file.

Keras itself would build the model, which runs code that the config names. So h5py reads them.
"""

import shutil
import tempfile
from collections.abc import Iterator

from ..archives import Entry
from ..opening import OpenedPath, optional_library
from ..ranges import RangeFile, reader_of
from ..stored import Member
from . import hdf5

_WEIGHTS = "model.weights.h5"


def members(opened: OpenedPath) -> Iterator[Member]:
    """Describe the variables of a model and its optimizer, named as in a ``.weights.h5`` file."""
    h5py = optional_library("h5py", "a Keras model", "keras")
    archive = opened.archive
    yield from archive.surplus()
    for info in archive.files:
        entry = archive.entry(info)
        if info.filename == _WEIGHTS:
            if not entry.thread_safe:
                entry = _inflated(entry, opened)
            file = opened.cleanup.enter_context(h5py.File(RangeFile(entry.read_at, entry.size)))
            yield from entry.holding(hdf5.datasets(h5py, file, entry.read_at, opened.dtype))
        elif (other := archive.other_file(info)).is_failure:
            yield other
        elif entry.verify:
            entry.verify()


def _inflated(entry: Entry, opened: OpenedPath) -> Entry:
    """Unpack a compressed entry. HDF5 seeks backwards, and each time would inflate it anew."""
    copy = opened.cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(RangeFile(entry.read_at, entry.size), copy)
    copy.flush()
    return Entry(reader_of(copy), entry.size, entry.verify)
