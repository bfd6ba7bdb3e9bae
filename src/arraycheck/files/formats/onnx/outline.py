"""Parsing an ONNX model without loading its weights.

A model is one protobuf message of up to 2 GB, which protobuf can only parse whole, and holds twice.
But a message is a sequence of fields that each say how long they are, and parsing may be done a
field at a time. So small fields go to protobuf as they are, large messages are entered, and the
data of a large tensor is left in the file, with a note of where it is.
"""

from typing import Any, BinaryIO

from ...trees import limit_depth

SMALL_BYTES = 4096
# A key of `TensorProto.external_data`, whose value is an offset and a size in the model's own file.
IN_PLACE = "arraycheck.range"
# The fields whose bytes are the tensor's little-endian elements.
_DATA_FIELDS = {f"onnx.TensorProto.{name}" for name in ("raw_data", "float_data", "double_data")}
_VARINT, _DELIMITED = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


def parse_into(message: Any, file: BinaryIO, end: int, depth: int = 0) -> None:
    """Fill a message from the fields between the file's position and `end`."""
    limit_depth(depth)
    while (start := file.tell()) < end:
        number, wire_type = divmod(_varint(file), 8)
        size = _payload_size(file, wire_type)
        payload = file.tell()
        if payload + size > end:
            state = "damaged" if depth else "truncated"
            msg = f"it is {state}: a field ends at byte {payload + size:,} of {end:,}"
            raise ValueError(msg)
        field = message.DESCRIPTOR.fields_by_number.get(number)
        if size > SMALL_BYTES and field is None:  # protobuf would skip it, and any weights in it
            msg = f"it has {size:,} bytes in a field that this release of onnx does not know"
            raise ValueError(msg)
        if size > SMALL_BYTES and field.message_type is not None:
            inner = getattr(message, field.name)
            parse_into(
                inner.add() if hasattr(inner, "add") else inner, file, payload + size, depth + 1
            )
        elif size > SMALL_BYTES and field.full_name in _DATA_FIELDS:
            message.external_data.add(key=IN_PLACE, value=f"{payload} {size}")
            file.seek(payload + size)
        else:
            file.seek(start)
            message.MergeFromString(file.read(payload + size - start))


def _payload_size(file: BinaryIO, wire_type: int) -> int:
    """Read up to a field's payload. A varint is passed, and counts as having none."""
    if wire_type in _FIXED_BYTES:
        return _FIXED_BYTES[wire_type]
    if wire_type not in (_VARINT, _DELIMITED):
        msg = "it is damaged, or is no ONNX model"
        raise ValueError(msg)
    value = _varint(file)
    return value if wire_type == _DELIMITED else 0


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            msg = "it is truncated: it ends inside a field"
            raise ValueError(msg)
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    msg = "it is damaged, or is no ONNX model"
    raise ValueError(msg)
