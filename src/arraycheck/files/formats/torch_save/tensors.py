"""PyTorch's tensors, from the calls that a pickle would make to rebuild them.

A tensor is a strided view of a storage, and a storage is a range of the file. So most tensors are
read like those of any other format, without PyTorch. It is imported only for sparse ones.
"""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ....adapters.host_blocks import typed
from ....core.blocks import BlockIndex, HostArray
from ....core.dtypes import DTYPES
from ...archives import Entry
from ...opening import optional_library
from ...ranges import unpacked
from ...stored import Loaded, Stored, Unread, checked_shape, strided
from ...trees import Leaf
from .unpickling import Pickled, name_of

# The dtype of each class of storage. Newer dtypes use the untyped one, and are named by the tensor.
STORAGE_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "ComplexDoubleStorage": "complex128",
    "ComplexFloatStorage": "complex64",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "QInt32Storage": "int32",
    "QInt8Storage": "int8",
    "QUInt8Storage": "uint8",
    "QUInt4x2Storage": "quint4x2",
    "QUInt2x4Storage": "quint2x4",
    "UntypedStorage": "uint8",
}
_MAX_REPEATED = 2**32  # `expand` can make a tensor of any size from a few bytes
_FLOAT4_PAIR = "float4_e2m1fn_x2"
_PACKED_INTEGERS = {"quint4x2": "uint4", "quint2x4": "uint2"}


class Storage(NamedTuple):
    """A pickle's reference to `size` elements of the data called `key`, from the `first` on."""

    key: str
    dtype: str
    size: int
    first: int = 0

    @property
    def itemsize(self) -> int:
        """The bytes that one of its elements takes."""
        return DTYPES[self.dtype].itemsize if self.dtype in DTYPES else 1


def dtype_name(reference: object) -> str:
    """Name the dtype that a pickle refers to, as in ``torch.float16``."""
    name = name_of(reference).removeprefix("torch.")
    return "uint16" if name == "bits16" else "uint8" if name.startswith("bits") else name


class Rebuilder:
    """Describes the tensors of one pickle. `entry_of` opens the data of a storage."""

    def __init__(self, entry_of: Callable[[Storage], Entry], *, big_endian: bool) -> None:
        self._entry_of, self._big_endian = entry_of, big_endian
        self.used: set[str] = set()  # the keys of the storages that some tensor has referred to

    def rebuilt(self, value: object) -> object:
        """Return a `Leaf` or a tree to stand for a tensor, or None for any other value."""
        try:
            if isinstance(value, Storage):
                return Leaf(self._view(value, value.dtype, 0, (value.size,), (1,)))
            if isinstance(value, Pickled) and value.name.startswith("torch."):
                return self._call(value.name.rpartition(".")[2], value.args)
        except ValueError as error:
            return Leaf(Unread("", str(error), is_failure=True))
        return None

    def _call(self, function: str, args: tuple[Any, ...]) -> object:
        match function, args:
            case "_rebuild_tensor" | "_rebuild_tensor_v2", (Storage() as storage, at, *rest):
                shape, strides, *more = rest
                tensor = self._view(storage, storage.dtype, at, shape, strides)
                return Leaf(_with_signs(tensor, *more[2:]))
            case "_rebuild_tensor_v3", (Storage() as storage, at, shape, strides, _, _, *rest):
                tensor = self._view(storage, dtype_name(rest[0]), at, shape, strides)
                return Leaf(_with_signs(tensor, *rest[1:]))
            case "_rebuild_qtensor", (Storage() as storage, at, shape, strides, quantizer, *_):
                integers = self._view(storage, storage.dtype, at, shape, strides)
                return Leaf(self._dequantized(integers, *quantizer[1:]))
            case "_rebuild_sparse_tensor", (Pickled(args=(str(layout),)), parts):
                return Leaf(Loaded("", self._sparse(layout.removeprefix("torch."), parts)))
            case "_rebuild_nested_tensor", (Pickled(args=(Storage() as storage, *_)), *layout):
                rows = zip(*(self._values(part).tolist() for part in layout), strict=True)
                return [
                    Leaf(self._view(storage, storage.dtype, at, shape, strides))
                    for shape, strides, at in rows
                ]
            case "_rebuild_meta_tensor_no_storage", _:
                msg = "it is a meta tensor, which has no values"
                raise ValueError(msg)
            case "_rebuild_parameter_with_state", (data, _, _, state):
                return _with_attributes(self.rebuilt(data) or data, state)
            case "_rebuild_from_type" | "_rebuild_from_type_v2", (rebuild, _, tuple(inner), state):
                # A subclass such as DTensor may have no data but the tensors in its attributes.
                if name_of(rebuild).endswith(("._rebuild_wrapper_subclass", "._rebuild_njt")):
                    no_data = Leaf(Unread("", "it is a tensor with no data", is_failure=True))
                    return _with_attributes(None, state) or no_data
                data = rebuild(*inner)
                return _with_attributes(self.rebuilt(data) or data, state)
            case name, (data, *_) if name.startswith(("_rebuild_parameter", "_rebuild_device")):
                return data
        return None

    def _view(self, storage: Storage, dtype: str, at: Any, shape: Any, strides: Any) -> Stored:
        """Describe a view of a storage. `at` and `strides` count elements of the tensor."""
        self.used.add(storage.key)
        entry = self._entry_of(storage)
        shape, (at, *strides) = checked_shape(shape), checked_shape([at, *strides])
        read_at, size = entry.read_at, entry.size
        if dtype == _FLOAT4_PAIR:
            dtype, at, strides = "float4_e2m1fn", 2 * at, [2 * stride for stride in strides]
            if shape and (strides[-1] == 2 or shape[-1] == 1):
                shape, strides = (*shape[:-1], 2 * shape[-1]), [*strides[:-1], 1]
            else:  # the pairs are apart, so they get an axis of their own
                shape, strides = (*shape, 2), [*strides, 1]
            read_at, size = unpacked(read_at, 4, 2 * size), 2 * size
        elif dtype in _PACKED_INTEGERS:
            dtype = _PACKED_INTEGERS[dtype]
            size = size * 8 // DTYPES[dtype].bits
            read_at = unpacked(read_at, DTYPES[dtype].bits, size)
        if dtype not in DTYPES:
            msg = f"its dtype {dtype} is not known"
            raise ValueError(msg)
        itemsize = DTYPES[dtype].itemsize
        start = storage.first * storage.itemsize + at * itemsize
        steps = tuple(stride * itemsize for stride in strides)
        last = start + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
        if math.prod(shape) and last + itemsize > size:
            msg = f"it is damaged: it reaches past the {entry.size:,} bytes of its storage"
            raise ValueError(msg)
        if math.prod(shape) > max(size, _MAX_REPEATED):
            msg = f"it repeats its storage to more values than the limit of {_MAX_REPEATED:,}"
            raise ValueError(msg)
        view = strided("", DTYPES[dtype], shape, steps, read_at, start, big_endian=self._big_endian)
        return dataclasses.replace(
            view, backend="torch", verify=entry.verify, thread_safe=entry.thread_safe
        )

    def _values(self, value: object) -> HostArray:
        """Load a tensor that describes another, such as its scales or its indices."""
        if not isinstance(value, Pickled):
            return np.asarray(value, np.float64)
        match self.rebuilt(value):
            case Leaf(members=(Stored() as tensor,)):
                if 0 in tensor.shape:
                    return typed(np.empty(tensor.shape, f"V{tensor.dtype.itemsize}"), tensor.dtype)
                values = typed(tensor.fetch_all(), tensor.dtype)
                if tensor.verify:
                    tensor.verify()
                return values
        msg = "it is damaged: a tensor that describes it cannot be read"
        raise ValueError(msg)

    def _dequantized(self, integers: Stored, scale: Any, zero: Any, axis: Any = None) -> Stored:
        """Give the values that a quantized tensor stands for. With `axis`, by channel."""
        along = [-1 if number == axis else 1 for number in range(len(integers.shape))]
        scales, zeros = (
            np.broadcast_to(self._values(x).astype(np.float32).reshape(along), integers.shape)
            for x in (scale, zero)
        )

        def fetch(index: BlockIndex) -> HostArray:
            block = typed(integers.fetch(index), integers.dtype).astype(np.float32)
            with np.errstate(all="ignore"):
                return np.asarray((block - zeros[index]) * scales[index])

        block_size = max(1, integers.block_size // 4)
        return dataclasses.replace(
            integers, dtype=DTYPES["float32"], fetch=fetch, block_size=block_size
        )

    def _sparse(self, layout: str, parts: tuple[Any, ...]) -> object:
        """Have PyTorch build a sparse tensor, and check its indices before any is followed."""
        torch = optional_library("torch", "a sparse PyTorch tensor", "torch")

        def tensor(part: object) -> Any:
            values = np.array(self._values(part), order="C")
            dtype = getattr(torch, values.dtype.name)
            if not values.size:
                return torch.empty(values.shape, dtype=dtype)
            data = values.reshape(-1).view(np.uint8)  # PyTorch does not know those of ml_dtypes
            return torch.from_numpy(data).view(dtype).reshape(values.shape)

        count = 2 if layout == "sparse_coo" else 3  # of the tensors of indices and of values
        tensors, size = map(tensor, parts[:count]), parts[count]
        shape = checked_shape(size.args[0] if isinstance(size, Pickled) else size)
        try:
            with warnings.catch_warnings(action="ignore"):  # that the layout is in beta
                if layout == "sparse_coo":
                    return torch.sparse_coo_tensor(*tensors, shape, check_invariants=True)
                return torch.sparse_compressed_tensor(
                    *tensors, shape, layout=vars(torch).get(layout), check_invariants=True
                )
        except (RuntimeError, TypeError) as error:
            msg = f"it is a damaged sparse tensor: {str(error).partition(chr(10))[0]}"
            raise ValueError(msg) from None


def _with_signs(tensor: Stored, flags: Any = None) -> Stored:
    """Apply a negation or a conjugation that PyTorch had only noted."""
    if not flags or not (flags.get("neg") or flags.get("conj")):
        return tensor

    def fetch(index: BlockIndex) -> HostArray:
        block = typed(tensor.fetch(index), tensor.dtype)
        block = np.conj(block) if flags.get("conj") else block
        return np.asarray(-block if flags.get("neg") else block)

    return dataclasses.replace(tensor, fetch=fetch)


def _with_attributes(data: object, state: object) -> object:
    """Join a tensor and the attributes that were set on it, which may be tensors too."""
    if not state:
        return data
    joined = Pickled()
    joined.items, joined.state = [("", data)], state
    return joined
