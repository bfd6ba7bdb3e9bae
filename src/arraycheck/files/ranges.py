"""Reading ranges of bytes at any offset, and from any thread.

A `ReadAt` is all that a tensor needs of its file. The functions here make one from a file, or one
from another: for a part of a file, for pieces that are joined, or for values that must be decoded.
"""

import bisect
import io
import itertools
import math
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..core.blocks import HostArray

_ENDED_EARLY = "it ended early, while it was being read"

# Takes an offset and a size, and gives those bytes as a uint8 array.
ReadAt = Callable[[int, int], HostArray]


def reader_of(file: IO[bytes]) -> ReadAt:
    """Read a file from any thread. A memory map would crash the process if the file shrank."""
    if not hasattr(os, "preadv"):
        return seeking_reader(lambda: file)

    def read_at(offset: int, size: int) -> HostArray:
        data, done = np.empty(size, np.uint8), 0
        while done < size:
            got = os.preadv(file.fileno(), [data[done:].data], offset + done)
            if not got:
                raise ValueError(_ENDED_EARLY)
            done += got
        return data

    return read_at


def reopening_reader(path: Path) -> ReadAt:
    """Open a file for each read: a checkpoint may have more files than a process may keep open."""

    def read_at(offset: int, size: int) -> HostArray:
        with path.open("rb", buffering=0 if hasattr(os, "preadv") else -1) as file:
            return reader_of(file)(offset, size)

    return read_at


def seeking_reader(stream: Callable[[], IO[bytes]]) -> ReadAt:
    """Read a stream that has one position, and so must be read by one thread at a time."""
    lock = threading.Lock()

    def read_at(offset: int, size: int) -> HostArray:
        with lock:
            file = stream()
            file.seek(offset)
            data = file.read(size)
        if len(data) < size:
            raise ValueError(_ENDED_EARLY)
        return np.frombuffer(data, np.uint8)

    return read_at


def memory_reader(data: bytes | bytearray) -> ReadAt:
    """Read bytes that are in memory already."""
    return lambda offset, size: np.frombuffer(data, np.uint8, size, offset)


def shifted(read_at: ReadAt, start: int) -> ReadAt:
    """Read the part of a file that begins at `start`."""
    return lambda offset, size: read_at(start + offset, size)


def concatenated(read_at: ReadAt, pieces: Sequence[tuple[int, int]]) -> ReadAt:
    """Read some pieces of a file, each given by its offset and size, as if they lay end to end."""
    starts = [0, *itertools.accumulate(size for _, size in pieces)]

    def read_joined(offset: int, size: int) -> HostArray:
        parts, end = [], offset + size
        while offset < end:
            number = bisect.bisect_right(starts, offset) - 1
            stop = min(end, starts[number + 1])
            parts.append(read_at(pieces[number][0] + offset - starts[number], stop - offset))
            offset = stop
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    return read_joined


def decoded(
    read_at: ReadAt, stored_bytes: int, decoded_bytes: int, decode: Callable[[HostArray], HostArray]
) -> ReadAt:
    """Read values that are encoded in groups of a fixed size, as if they were stored decoded.

    `decode` takes an array with a row of `stored_bytes` for each group, and gives a row of
    `decoded_bytes` for each.
    """

    def read_decoded(offset: int, size: int) -> HostArray:
        first, skip = divmod(offset, decoded_bytes)
        count = -(-(skip + size) // decoded_bytes)
        groups = read_at(first * stored_bytes, count * stored_bytes).reshape(count, stored_bytes)
        return decode(groups).reshape(-1).view(np.uint8)[skip : skip + size]

    return read_decoded


def unpacked(read_at: ReadAt, bits: int, count: int) -> ReadAt:
    """Give a byte to each of `count` values of under 8 bits, packed with the lowest bits first."""
    group_bits, total = math.lcm(bits, 8), packed_size(bits, count)

    def padded(offset: int, size: int) -> HostArray:  # the last group of 6-bit values may be cut
        data = read_at(offset, min(size, total - offset))
        return data if data.size == size else np.pad(data, (0, size - data.size))

    def unpack(groups: HostArray) -> HostArray:
        values = np.empty((len(groups), group_bits // bits), np.uint8)
        for column in range(values.shape[1]):
            byte, shift = divmod(column * bits, 8)
            value = groups[:, byte] >> shift
            if shift + bits > 8:
                value |= groups[:, byte + 1] << (8 - shift)
            values[:, column] = value & ((1 << bits) - 1)
        return values

    return decoded(padded, group_bits // 8, group_bits // bits, unpack)


def packed_size(bits: int, count: int) -> int:
    """Return the bytes that `count` values of `bits` bits take, with no padding between them."""
    return -(-bits * count // 8)


class RangeFile(io.RawIOBase):
    """The first `size` bytes of a `ReadAt`, for a library that wants a file."""

    def __init__(self, read_at: ReadAt, size: int) -> None:
        self._read_at, self._size, self._position = read_at, size, 0

    def readable(self) -> bool:
        """Return True."""
        return True

    def seekable(self) -> bool:
        """Return True."""
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Move to a position. One before the start is an OSError, which `zipfile` relies on."""
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            msg = "an offset in it lies before its start"
            raise OSError(msg)
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        """Fill a buffer as far as there is data."""
        view = memoryview(buffer).cast("B")
        size = max(0, min(len(view), self._size - self._position))
        if size:
            view[:size] = self._read_at(self._position, size).data
        self._position += size
        return size
