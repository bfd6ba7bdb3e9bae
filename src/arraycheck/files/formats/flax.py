"""What `flax.serialization.to_bytes` writes: a tree in MessagePack, with arrays as extensions.

The msgpack library parses the tree, but would load each array whole, up to a gigabyte at a time.
So the header of an extension is read here, and the parser starts again after the array's data.
"""

import io
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...adapters.host_blocks import typed
from ...core.dtypes import DTYPES, DType
from ..opening import OpenedPath, optional_library
from ..ranges import RangeFile, concatenated
from ..stored import Member, Unread, checked_shape, contiguous
from ..trees import Leaf, limit_depth, members_of
from ..unread import inner_file
from . import START_BYTES

# The first byte of each kind of value. Where a length follows, the table has its width.
_MAPS = frozenset({*range(0x80, 0x90), 0xDE, 0xDF})
_LISTS = frozenset({*range(0x90, 0xA0), 0xDC, 0xDD})
_BINARY = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_EXTENSION = {0xC7: 1, 0xC8: 2, 0xC9: 4}
_FIXED_EXTENSION = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}  # here, the length itself

_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3  # Flax's codes for its extensions
_CHUNKED = "__msgpack_chunked_array__"  # marks a map that stands for an array of over a gigabyte


def members(opened: OpenedPath) -> Iterator[Member]:
    """Describe the arrays and numbers of a tree."""
    msgpack = optional_library("msgpack", "a Flax checkpoint", "flax")
    parser = _Parser(msgpack, opened)
    try:
        tree = parser.value(0)
    except msgpack.OutOfData:
        raise parser.truncated() from None
    except (msgpack.UnpackException, UnicodeDecodeError, KeyError, TypeError) as error:
        msg = f"it is damaged, or is not what Flax writes ({type(error).__name__})"
        raise ValueError(msg) from None
    if surplus := opened.size - parser.position:
        yield Unread("", f"it has {surplus:,} bytes after the end of its tree", is_failure=True)
    yield from members_of(tree)


class _Array(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    start: int
    size: int


class _Parser:
    """Builds a file's tree, with a `Leaf` for each array."""

    def __init__(self, msgpack: Any, opened: OpenedPath) -> None:
        self._msgpack, self._read_at, self._size = msgpack, opened.read_at, opened.size
        self._file: io.RawIOBase = RangeFile(opened.read_at, opened.size)
        self._arrays: dict[Leaf, _Array] = {}
        self._restart(0)

    @property
    def position(self) -> int:
        """The offset of the next value."""
        return self._base + int(self._unpacker.tell())

    def truncated(self) -> ValueError:
        """Return the error for a file that ends too soon."""
        return ValueError(f"it is truncated: its {self._size:,} bytes end inside a value")

    def value(self, depth: int) -> object:
        """Parse the next value."""
        limit_depth(depth)
        kind = self._peek()
        if kind in _MAPS:
            count = self._unpacker.read_map_header()
            tree = {self._unpacker.unpack(): self.value(depth + 1) for _ in range(count)}
            if len(tree) < count:
                msg = "it is damaged: a name stands twice"
                raise ValueError(msg)
            return self._unchunked(tree) if _CHUNKED in tree else tree
        if kind in _LISTS:
            return [self.value(depth + 1) for _ in range(self._unpacker.read_array_header())]
        if kind in _BINARY:
            start, size = self._skip(self._length(_BINARY))
            return Leaf(
                inner_file("", self._read_at(start, min(size, START_BYTES)).tobytes(), size)
            )
        if kind in _EXTENSION or kind in _FIXED_EXTENSION:
            return self._extension()
        return self._unpacker.unpack()

    def _extension(self) -> object:
        if self._peek() in _FIXED_EXTENSION:
            size = _FIXED_EXTENSION[self._bytes(1)[0]]
        else:
            size = self._length(_EXTENSION)
        code = self._bytes(1)[0]
        if code == _COMPLEX:
            return complex(*self._unpacker.unpack())
        if code not in (_ARRAY, _SCALAR):
            self._skip(size)
            return Leaf(Unread("", f"its extension type {code} is not Flax's", is_failure=True))
        end = self.position + size
        self._unpacker.read_array_header()
        shape, name = checked_shape(self._unpacker.unpack()), self._unpacker.unpack()
        start, size = self._skip(self._length(_BINARY))
        if name not in DTYPES:
            is_text = str(name).startswith(("str", "bytes", "datetime", "timedelta"))
            return Leaf(Unread("", f"its dtype {name} is not read", is_failure=not is_text))
        array = _Array(DTYPES[name], shape, start, size)
        if self.position != end or size != math.prod(shape) * array.dtype.itemsize:
            msg = f"it is damaged: an array in it has {size:,} bytes, and is {name}{list(shape)}"
            raise ValueError(msg)
        tensor = contiguous("", array.dtype, shape, self._read_at, start)
        if code == _SCALAR and not shape:
            return typed(tensor.fetch_all(), array.dtype)[()]
        leaf = Leaf(tensor)
        self._arrays[leaf] = array
        return leaf

    def _unchunked(self, tree: dict[str, Any]) -> Leaf:
        """Join the flat pieces that Flax cuts a large array into."""
        shape = checked_shape(list(tree["shape"].values()))
        chunks = [self._arrays[tree["chunks"][str(n)]] for n in range(len(tree["chunks"]))]
        dtypes = {chunk.dtype for chunk in chunks}
        if len(dtypes) != 1 or sum(math.prod(c.shape) for c in chunks) != math.prod(shape):
            msg = f"it is damaged: the chunks of an array in it do not fill {list(shape)}"
            raise ValueError(msg)
        read_at = concatenated(self._read_at, [(chunk.start, chunk.size) for chunk in chunks])
        return Leaf(contiguous("", dtypes.pop(), shape, read_at, 0))

    def _peek(self) -> int:
        if self.position >= self._size:
            raise self.truncated()
        return int(self._read_at(self.position, 1)[0])

    def _bytes(self, count: int) -> bytes:
        if self.position + count > self._size:
            raise self.truncated()
        return bytes(self._unpacker.read_bytes(count))

    def _length(self, widths: dict[int, int]) -> int:
        return int.from_bytes(self._bytes(widths[self._bytes(1)[0]]), "big")

    def _skip(self, size: int) -> tuple[int, int]:
        """Move past some data without reading it, and return its offset and size."""
        start = self.position
        if start + size > self._size:
            raise self.truncated()
        self._restart(start + size)
        return start, size

    def _restart(self, position: int) -> None:
        self._base = self._file.seek(position)
        self._unpacker = self._msgpack.Unpacker(self._file, read_size=4096, strict_map_key=False)
