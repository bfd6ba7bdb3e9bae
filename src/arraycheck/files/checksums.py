"""Verifying a CRC-32 in the pass that reads the tensors.

A second pass over the file would double the time of a scan. So the CRC of each range is taken as
it is read, on the thread that reads it and while it is in the cache. The CRCs of adjacent ranges
can be joined afterwards, and only what no tensor covered has to be read for the checksum alone.
"""

import functools
import zlib

from ..core.blocks import HostArray
from .ranges import ReadAt

_GAP_BYTES = 2 << 20
# The CRC's arithmetic is that of polynomials over GF(2), whose top bit here is the constant term.
_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31


class Checksummed:
    """The first `size` bytes of a `ReadAt`, whose CRC-32 should be `expected`."""

    def __init__(self, read_at: ReadAt, size: int, expected: int, label: str) -> None:
        self._read_at, self._size, self._expected, self._label = read_at, size, expected, label
        self._runs: dict[int, tuple[int, int]] = {}  # by the end of a range: its start and its CRC
        self._crc: int | None = None

    def read_at(self, offset: int, size: int) -> HostArray:
        """Read a range, and note its CRC. Threads need no lock: a lost run is merely read again."""
        data = self._read_at(offset, size)
        if self._crc is None:
            start, crc = self._runs.pop(offset, (offset, 0))
            self._runs[offset + size] = start, zlib.crc32(data.data, crc)
        return data

    def verify(self) -> None:
        """Read what has not been read yet, and raise ValueError if the CRC is wrong."""
        if self._crc is None:
            crc = done = 0
            for end, (start, run_crc) in sorted(self._runs.items(), key=lambda run: run[1][0]):
                if start >= done and end <= self._size:  # views of one storage may overlap
                    crc = self._continued(crc, done, start)
                    crc, done = _product(_shift(end - start), crc) ^ run_crc, end
            self._crc = self._continued(crc, done, self._size)
            self._runs.clear()
        if self._crc != self._expected:
            msg = f"it is damaged: Bad CRC-32 for {self._label}"
            raise ValueError(msg)

    def _continued(self, crc: int, start: int, end: int) -> int:
        for offset in range(start, end, _GAP_BYTES):
            crc = zlib.crc32(self._read_at(offset, min(_GAP_BYTES, end - offset)).data, crc)
        return crc


@functools.lru_cache(maxsize=1024)
def _shift(size: int) -> int:
    """Return x ** (8 * size): appending `size` bytes multiplies the CRC so far by that."""
    if size <= 1:
        return _ONE >> (8 * size)
    return _product(_shift(size // 2), _shift(size - size // 2))


def _product(a: int, b: int) -> int:
    """Multiply two polynomials, modulo that of the CRC."""
    product = 0
    while b:
        if b & _ONE:
            product ^= a
        a = (a >> 1) ^ (_POLYNOMIAL if a & 1 else 0)
        b = (b << 1) & 0xFFFFFFFF
    return product
