"""The table of file formats. To add a format, write a module here and a row in `FORMATS`.

A row says how the format is recognized, so that a directory can be searched without importing any
format's module or library. The module is imported when a file of its format is opened. It defines
`Reader.members` for `scan` and `compare` and, if the row has a `dump_suffix`, the functions of
`Codec` for `dump` and `load`. If the row says `has_parts`, it defines `Reader.parts` too.

`scan` and `compare` go by content before name, since names mislead: a ``.bin`` may be a PyTorch
checkpoint or raw values, and a ``.ckpt`` may be anything. `dump` and `load` go by the name alone.
"""

import importlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Protocol, cast

from ...adapters.host_blocks import HostBlocks
from ...core.blocks import HostArray
from ...core.dtypes import DType

if TYPE_CHECKING:
    from ..opening import OpenedPath
    from ..stored import Member

START_BYTES = 4096  # how much of a file is looked at to recognize it


class Reader(Protocol):
    """What the module of a format defines."""

    def members(self, opened: "OpenedPath") -> Iterable["Member"]:
        """Describe what is in a file or a directory, or raise ValueError with the cause."""

    def parts(self, path: Path) -> Iterable[Path]:
        """List the other files and directories that `members` accounts for.

        They are not searched for formats of their own. The rest of a directory is.
        """


class Codec(Protocol):
    """What the module of a format that `dump` and `load` take defines as well."""

    def holds(self, dtype: DType) -> bool:
        """Whether the format can store elements of `dtype`."""

    def write(self, file: BinaryIO, tensors: Mapping[str, HostBlocks], *, is_tree: bool) -> None:
        """Write tensors by path. An array that is not in a tree has the path ``""``."""

    def read(
        self, file: BinaryIO, size: int, dtype: DType | None, shape: tuple[int, ...] | None
    ) -> HostArray | dict[str, HostArray]:
        """Read a whole file. `dtype` and `shape` are the user's, for what it does not state."""


class Format(NamedTuple):
    """A file format: how to recognize it, and which module reads it."""

    name: str  # in messages and in the command's help
    module: str  # as `importlib.import_module` takes it, from this package
    suffixes: tuple[str, ...] = ()  # in lower case
    signature: bytes | None = None  # a regular expression that the file's first bytes match
    zip_entry: str | None = None  # for a zip archive: one that the name of some entry matches
    markers: tuple[str, ...] = ()  # for a directory: it has a file of one of these names
    marker_start: bytes = b""  # how that file starts, if other programs use its name too
    has_parts: bool = False  # without this, a directory's module accounts for all that is in it
    trusts_suffix: bool = False  # whether a file so named is read though it has no signature
    dump_suffix: str | None = None  # if `dump` and `load` take it
    dumps_trees: bool = False

    def reader(self) -> Reader:
        """Import its module, for `scan` and `compare`."""
        return cast(Reader, importlib.import_module(self.module, __name__))

    def codec(self) -> Codec:
        """Import its module, for `dump` and `load`."""
        return cast(Codec, self.reader())


# These two are the last resorts: for a zip archive that no format claims, and for any other file.
NPZ = Format(".npz", ".npz", (".npz",))
RAW = Format("raw", ".raw", (".bin", ".raw"), dump_suffix=".bin")

ZARR = Format("Zarr", ".zarr", markers=("zarr.json", ".zarray", ".zgroup"))
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
HDF5 = Format("HDF5", ".hdf5", (".h5", ".hdf5"), signature=_HDF5_SIGNATURE)
PYTORCH = Format(
    "PyTorch",
    ".pytorch",
    (".pt", ".pth", ".ckpt"),
    # The older layout, which is no zip archive, starts with a pickle of a magic number.
    signature=rb"\x80.(\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19",
    zip_entry=r".*/data\.pkl",
)
DISTRIBUTED = Format(
    "PyTorch distributed",
    ".pytorch_distributed",
    (".distcp",),
    markers=(".metadata", "__0.metadata"),
    marker_start=b"\x80",  # a pickle
    has_parts=True,
)

# Flax writes no signature. It starts with a map, whose first key is a short name, and whose first
# value is a map, an array or a number.
_MSGPACK_KEY = b"|".join(rb"\x%x[ -~]{%d}" % (0xA0 + length, length) for length in range(1, 32))
_MSGPACK = rb"([\x81-\x8f]|\xde..)(%b)[\0\x80-\x8f\xc7-\xce\xd8\xde]" % _MSGPACK_KEY

# Where two rows match, the earlier wins. Messages list the formats in this order too.
FORMATS = (
    Format(
        "safetensors",
        ".safetensors",
        (".safetensors",),
        signature=rb".{5}\0\0\0\{\s*[\"}]",  # the length of a header, and the start of its JSON
        trusts_suffix=True,  # its reader can say just what is wrong with a header
        dump_suffix=".safetensors",
        dumps_trees=True,
    ),
    Format(".npy", ".npy", (".npy",), signature=rb"\x93NUMPY", dump_suffix=".npy"),
    NPZ,
    RAW,
    PYTORCH,
    DISTRIBUTED,
    Format("Orbax", ".orbax", markers=("_METADATA", "manifest.ocdbt"), has_parts=True),
    Format("Flax", ".flax", (".msgpack",), signature=_MSGPACK, trusts_suffix=True),
    Format("Keras", ".keras", (".keras",), zip_entry=r"model\.weights\.h5"),
    Format(
        "ONNX",
        ".onnx",
        (".onnx",),
        signature=rb"\x08[\3-\x1f]\x12[\4-\x40][ -~]{4}",  # a version, and the producer's name
        trusts_suffix=True,  # the producer is optional
        has_parts=True,
    ),
    Format("GGUF", ".gguf", (".gguf",), signature=rb"GGUF"),
    HDF5,
    ZARR,
)


def is_zip(start: bytes) -> bool:
    """Whether a file that starts so is a zip archive, which may be empty."""
    return start.startswith((b"PK\3\4", b"PK\5\6"))


def by_signature(start: bytes) -> Format | None:
    """Return the format whose signature a file starts with. For a zip archive, see `by_entries`."""
    return next(
        (f for f in FORMATS if f.signature and re.match(f.signature, start, re.DOTALL)), None
    )


def by_content(file: BinaryIO) -> Format | None:
    """Return the format that an open file's signature says, and rewind the file."""
    file.seek(0)
    found = by_signature(file.read(START_BYTES))
    if found is None and hdf5_offset(file) is not None:
        found = HDF5
    file.seek(0)
    return found


def hdf5_offset(file: BinaryIO) -> int | None:
    """Find the signature of HDF5. A block of the user's may precede it: 512 bytes, 1024, ..."""
    offset = 0
    while True:
        file.seek(offset)
        start = file.read(len(_HDF5_SIGNATURE))
        if start in (_HDF5_SIGNATURE, b""):
            return offset if start else None
        offset = max(512, 2 * offset)


def by_entries(names: list[str]) -> Format:
    """Return the format of a zip archive whose entries have these names."""
    for row in FORMATS:
        if row.zip_entry and any(map(re.compile(row.zip_entry, re.DOTALL).fullmatch, names)):
            return row
    return NPZ


def by_markers(directory: Path) -> Format | None:
    """Return the format of a directory that is one checkpoint, and not a folder of them."""
    for row in FORMATS:
        for marker in row.markers:
            if (directory / marker).is_file():
                with (directory / marker).open("rb") as file:
                    if file.read(len(row.marker_start)) == row.marker_start:
                        return row
    return None


def by_suffix(path: PurePath) -> Format | None:
    """Return the format that a file's name suggests."""
    suffix = path.suffix.lower()
    return next((f for f in FORMATS if suffix in f.suffixes), None)


def dumpable() -> dict[str, Format]:
    """Return the formats that `dump` and `load` take, by suffix."""
    return {f.dump_suffix: f for f in FORMATS if f.dump_suffix}


def listed() -> str:
    """Name the formats, as in ``safetensors, .npy or Zarr``."""
    *others, last = (f.name for f in FORMATS)
    return f"{', '.join(others)} or {last}"
