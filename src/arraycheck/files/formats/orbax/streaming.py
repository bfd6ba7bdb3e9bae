"""Reading an array whose chunks are too large to decode whole.

Orbax writes a device's whole shard as one chunk, which may be gigabytes, and TensorStore holds two
or three copies of a chunk to read any of it. But such a chunk is just its elements in C order, in
one Zstandard frame, so it can be decompressed a block at a time. Other layouts are TensorStore's.
"""

import dataclasses
import itertools
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from ....core.blocks import HostArray
from ... import stored
from ...opening import optional_library
from ...ranges import RangeFile, ReadAt, reopening_reader, shifted
from ...shards import Shards
from ...stored import Stored, contiguous
from .locations import Location

_LITTLE_ENDIAN = ({"name": "bytes"}, {"name": "bytes", "configuration": {"endian": "little"}})
# In Zarr 3 a chunk is wrapped in a "shard", which ends with its offset and size, and their CRC.
_SHARD_INDEX = struct.Struct("<QQ4x")


def streamed(
    tensor: Stored, metadata: dict[str, Any], locate: Callable[[str], Location | None]
) -> Stored:
    """Return a tensor that streams its chunks if it should and can, and else the one given.

    `locate` finds a chunk by its key.
    """
    dtype, shape, chunk = tensor.dtype, tensor.shape, tensor.chunk or ()
    chunk_bytes, layout = math.prod(chunk) * dtype.itemsize, _layout(metadata, chunk)
    if chunk_bytes <= stored.BLOCK_BYTES or layout is None or dtype.bits < 8:
        return tensor
    if any(extent % step for extent, step in zip(shape, chunk, strict=True)):
        return tensor
    key_of, has_index = layout
    origins = list(itertools.product(*map(range, itertools.repeat(0), shape, chunk)))
    found = [
        locate(key_of([str(at // n) for at, n in zip(o, chunk, strict=True)])) for o in origins
    ]
    locations = [location for location in found if location is not None]
    if len(locations) < len(found):  # TensorStore knows whether an absent chunk is a fault
        return tensor
    zstandard = optional_library("zstandard", "an Orbax checkpoint", "orbax")

    def open_chunk(number: int) -> Stored:
        frame = _Frame(zstandard, locations[number], chunk_bytes, has_index=has_index)
        return contiguous("", dtype, chunk, frame.read_at, 0)

    shards = Shards(shape, [(origin, chunk) for origin in origins], open_chunk)
    # Read in C order and by one thread, the array goes through each of its chunks only forwards.
    return dataclasses.replace(
        tensor,
        fetch=shards.fetch,
        order=tuple(range(len(shape))),
        chunk=None,
        block_size=stored.BLOCK_BYTES // dtype.itemsize,
    )


def _layout(
    metadata: dict[str, Any], chunk: tuple[int, ...]
) -> tuple[Callable[[list[str]], str], bool] | None:
    """Recognize Orbax's layouts. Return what makes a chunk's key, and whether it has an index."""
    match metadata:
        case {"compressor": {"id": "zstd"}, "order": "C", "filters": None, "dtype": str(dtype)}:
            if not dtype.startswith(">"):
                return metadata.get("dimension_separator", ".").join, False
        case {
            "chunk_grid": {"configuration": {"chunk_shape": outer}},
            "chunk_key_encoding": encoding,
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        } if tuple(outer) == chunk and encoding == {"name": "default"}:
            match sharding:
                case {"codecs": [order, {"name": "zstd"}], "index_codecs": [_, {"name": "crc32c"}]}:
                    if order in _LITTLE_ENDIAN and sharding.get("index_location", "end") == "end":
                        return lambda cell: "/".join(["c", *cell]), True
    return None


class _Frame:
    """The `size` bytes that a chunk decompresses to. Reading backwards starts it again."""

    def __init__(self, zstandard: Any, location: Location, size: int, *, has_index: bool) -> None:
        self._zstandard, self._name, self._size = zstandard, location.file.name, size
        self._compressed: ReadAt = shifted(reopening_reader(location.file), location.offset)
        self._compressed_size = location.size - has_index * _SHARD_INDEX.size
        self._stream: Any = None
        if has_index:
            index = self._compressed(max(0, self._compressed_size), _SHARD_INDEX.size)
            if _SHARD_INDEX.unpack(index.data) != (0, self._compressed_size):
                detail = "its index is wrong"
                raise self._damaged(detail)

    def read_at(self, offset: int, size: int) -> HostArray:
        """Decompress a range."""
        if self._stream is None or offset < self._stream.tell():
            source = RangeFile(self._compressed, self._compressed_size)
            self._stream = self._zstandard.ZstdDecompressor().stream_reader(source, 1 << 19)
        try:
            self._stream.seek(offset)
            data = self._stream.read(size)
            is_last = offset + size == self._size
            # Going on to the end of the frame verifies its checksum, if it has one.
            is_whole = len(data) == size and not (is_last and self._stream.read(1))
        except self._zstandard.ZstdError as error:
            self._stream = None
            raise self._damaged(str(error)) from None
        if is_last or not is_whole:
            self._stream = None  # it holds megabytes
        if not is_whole:
            detail = f"it does not decompress to {self._size:,} bytes"
            raise self._damaged(detail)
        return np.frombuffer(data, np.uint8)

    def _damaged(self, detail: str) -> ValueError:
        return ValueError(f"its chunk in the file {self._name} is truncated or damaged: {detail}")
