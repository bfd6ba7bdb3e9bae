"""The safetensors format: a length, a JSON header, and raw data.

The format's own library cannot stream, nor give float8 to NumPy, so it is done here.
"""

import json
import math
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

from ...adapters.host_blocks import HostBlocks, little_endian, read_array
from ...core.blocks import HostArray
from ...core.dtypes import DTYPES, DType
from ..opening import OpenedPath
from ..ranges import packed_size, reader_of
from ..stored import Member, contiguous, packed

FORMAT = 1
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_HEADER_ITEMS = 3_000_000  # about 300,000 tensors; each item takes up to 100 bytes once parsed
_METADATA = "__metadata__"
_RAW = "arraycheck.dtype."  # before a tensor's name: the true dtype of one stored as bytes

_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
# These share their bytes, lowest bits first. They are read, and never written.
_PACKED_CODES = {"float4_e2m1fn": "F4", "float6_e2m3fn": "F6_E2M3", "float6_e3m2fn": "F6_E3M2"}
_DTYPES = {code: DTYPES[name] for name, code in (_CODES | _PACKED_CODES).items()}


class Entry(NamedTuple):
    """A tensor of a file, whose data is at `start` bytes from the file's beginning."""

    dtype: DType
    shape: tuple[int, ...]
    start: int
    is_packed: bool = False


def holds(dtype: DType) -> bool:
    """Whether the format can name `dtype`."""
    return dtype.name in _CODES


def header_bound(metadata: Mapping[str, str]) -> int:
    """Return the most bytes that a header takes beside those of its tensors."""
    return 150 + len(json.dumps(metadata))


def entry_bound(name: str, tensor: HostBlocks) -> int:
    """Return the most bytes that a tensor adds to the header."""
    return 150 + 2 * len(json.dumps(name)) + len(str(tensor.shape))


def write(
    file: BinaryIO,
    tensors: Mapping[str, HostBlocks],
    *,
    is_tree: bool,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write tensors by path. One whose dtype the format cannot name is stored as bytes."""
    if not is_tree:
        tensors = {"array": tensors[""]}
    kind = "tree" if is_tree else "array"
    notes = {"producer": "arraycheck", "format": str(FORMAT), "content": kind}
    notes.update(metadata or {})
    header: dict[str, Any] = {_METADATA: notes}
    # Wide elements first, so that every tensor is aligned. The header keeps the caller's order.
    order = sorted(tensors, key=lambda name: -tensors[name].dtype.part_bytes)
    offsets, end = {}, 0
    for name in order:
        start, end = end, end + tensors[name].nbytes
        offsets[name] = [start, end]
    for name, tensor in tensors.items():
        if name == _METADATA or name != name.encode(errors="replace").decode():
            msg = f"the format cannot hold a tensor named {name!r}"
            raise ValueError(msg)
        if holds(tensor.dtype):
            code, shape = _CODES[tensor.dtype.name], tensor.shape
        else:
            code, shape = "U8", (*tensor.shape, tensor.dtype.itemsize)
            notes[_RAW + name] = tensor.dtype.name
        header[name] = {"dtype": code, "shape": shape, "data_offsets": offsets[name]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    for name in order:
        tensors[name].write(file)


def read(
    file: BinaryIO, size: int, dtype: DType | None, shape: tuple[int, ...] | None
) -> HostArray | dict[str, HostArray]:
    """Read a file of `size` bytes: as one array if it was dumped from one, else as a dict."""
    entries, metadata = read_header(file, size)
    arrays = {}
    for name, entry in entries.items():
        dtype_stored = little_endian(entry.dtype)
        if entry.is_packed and 0 not in entry.shape:
            tensor = packed(name, entry.dtype, entry.shape, reader_of(file), entry.start)
            arrays[name] = tensor.fetch_all().view(dtype_stored)
        else:
            file.seek(entry.start)
            arrays[name] = read_array(file, dtype_stored, entry.shape)
    if _is_lone_array(entries, metadata):
        return next(iter(arrays.values()))
    return arrays


def members(opened: OpenedPath) -> list[Member]:
    """Describe the tensors of a file. One that was dumped from a lone array has no name."""
    entries, metadata = read_header(opened.file, opened.size)
    is_lone = _is_lone_array(entries, metadata)
    return [
        (packed if is_packed else contiguous)(
            "" if is_lone else name, dtype, shape, opened.read_at, start
        )
        for name, (dtype, shape, start, is_packed) in entries.items()
    ]


def _is_lone_array(entries: dict[str, Entry], metadata: dict[str, Any]) -> bool:
    return metadata.get("content") == "array" and len(entries) == 1


def read_header(file: BinaryIO, size: int) -> tuple[dict[str, Entry], dict[str, Any]]:
    """Return the tensors and, if it is ours, the metadata. Raise unless they fill the file."""
    prefix = file.read(9)
    length = int.from_bytes(prefix[:8], "little")
    if len(prefix) == 9 and (prefix[8:] != b"{" or not 0 < length <= MAX_HEADER_BYTES):
        msg = f"it does not start with a safetensors header of at most {MAX_HEADER_BYTES:,} bytes"
        raise ValueError(msg)
    if len(prefix) < 9 or 8 + length > size:
        msg = f"it is truncated: its {size:,} bytes end inside the header"
        raise ValueError(msg)
    file.seek(8)
    text = _header_text(file, length)
    try:
        header = json.loads(text.decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        msg = f"its header is damaged: {error}"
        raise ValueError(msg) from None

    metadata = header.pop(_METADATA, None)
    if not isinstance(metadata, dict) or metadata.get("producer") != "arraycheck":
        metadata = {}
    elif metadata.get("format") != str(FORMAT):
        msg = f"it has dump format {metadata.get('format')!r}, which needs a newer arraycheck"
        raise ValueError(msg)
    entries = {
        name: _entry(name, fields, 8 + length, metadata.get(_RAW + name))
        for name, fields in header.items()
    }
    end = 8 + length
    for start, stop, name in sorted((e.start, e.start + _nbytes(e), n) for n, e in entries.items()):
        if start != end:
            msg = f"its tensor {name!r} overlaps the one before it, or leaves a gap"
            raise ValueError(msg)
        end = stop
    if end != size:
        state = "is truncated" if size < end else "has data past its last tensor"
        msg = f"it {state}: the header describes {end:,} bytes, and it has {size:,}"
        raise ValueError(msg)
    return entries, metadata


def _header_text(file: BinaryIO, length: int) -> bytearray:
    """Read the header, but stop at one so full of items that parsing it would exhaust memory."""
    text, items = bytearray(), 0
    while piece := file.read(min(length - len(text), 1 << 20)):
        text += piece
        items += sum(map(piece.count, b",[{"))
        if items > MAX_HEADER_ITEMS:
            msg = f"its header has more items than the limit of {MAX_HEADER_ITEMS:,}"
            raise ValueError(msg)
    return text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        msg = "a name stands twice"
        raise ValueError(msg)
    return fields


def _nbytes(entry: Entry) -> int:
    bits = entry.dtype.bits if entry.is_packed else 8 * entry.dtype.itemsize
    return packed_size(bits, math.prod(entry.shape))


def _is_size(n: object) -> bool:
    return type(n) is int and 0 <= n < 2**63


def _entry(name: str, fields: object, data_start: int, true_dtype: Any) -> Entry:
    """Check what the header says of a tensor. One that is stored as bytes has a `true_dtype`."""
    match fields:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [begin, end]}:
            is_proper = len(shape) <= 64 and all(map(_is_size, (*shape, begin, end)))
        case _:
            is_proper = False
    if not is_proper:
        msg = f"its tensor {name!r} has no proper dtype, shape and offsets"
        raise ValueError(msg)
    if code not in _DTYPES:
        msg = f"its tensor {name!r} has dtype {code!r}; these can be read: {', '.join(_DTYPES)}"
        raise ValueError(msg)
    entry = Entry(_DTYPES[code], tuple(shape), data_start + begin, _DTYPES[code].bits < 8)
    if true_dtype is not None:
        if str(true_dtype) not in DTYPES:
            msg = f"its tensor {name!r} has dtype {true_dtype!r}, which needs a newer arraycheck"
            raise ValueError(msg)
        entry = entry._replace(dtype=DTYPES[true_dtype], shape=entry.shape[:-1])
    if _nbytes(entry) != end - begin:
        msg = f"its tensor {name!r} has {end - begin:,} bytes, which is not {code}{shape}"
        raise ValueError(msg)
    return entry
