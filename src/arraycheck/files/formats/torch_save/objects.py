"""From the description of a pickle's objects to a tree of the numbers in them.

An object of any class is searched like a container, through its arguments, attributes and items, so
an array inside a config object or a whole model is found. The integers among an object's attributes
are left out: they cannot be NaN, and a model or a config has hundreds.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ...ranges import memory_reader
from ...stored import Unread, checked_shape, fields_of
from ...trees import Leaf, limit_depth
from ...unread import inner_file, is_text
from .. import START_BYTES
from .unpickling import Pickled, name_of

# What these would give is not in the file, so it cannot be vouched for.
_RUNS_A_PROGRAM = re.compile(
    r"(os|posix|nt)\.(system|popen|exec|spawn|posix_spawn).*|(subprocess|commands|runpy|pty)\..*"
    r"|(builtins|_?io)\.(eval|exec|open)"
)
_CONTAINER = re.compile(r"collections\.\w+|builtins\.(frozen)?set|torch\.Size")
_MODULE_FIELDS = ("_parameters", "_buffers", "_modules")  # which a state_dict has no level for
_PLAIN_KEYS = (str, bytes, int, float, tuple, type(None))
_NUMBERS = frozenset({bool, int, float})
# A pickle can refer to one container many times over, and so describe a vast tree in a few bytes.
_FREE_VALUES, _VALUES_PER_BYTE = 1_000_000, 2


class TreeBuilder:
    """Turns what `unpickle` gave into plain containers, numbers and `Leaf` objects.

    `special` may take over a value, by returning something other than None to go on with instead.
    """

    def __init__(self, pickle_size: int, special: Callable[[Any], object]) -> None:
        self._budget = _FREE_VALUES + _VALUES_PER_BYTE * pickle_size
        self._special = special
        self._ancestors: set[int] = set()
        self._seen: set[Pickled] = set()

    def tree(self, value: Any, *, in_object: bool = False) -> object:
        """Convert a value. What holds no numbers becomes None."""
        self._spend(1)
        if value is None or isinstance(value, str) or (in_object and isinstance(value, int)):
            return None
        if isinstance(value, (int, float, bytearray, Leaf)):
            return value
        if id(value) in self._ancestors:  # a reference back to a parent
            return None
        self._ancestors.add(id(value))
        limit_depth(len(self._ancestors))
        try:
            return self._container(value, in_object)
        finally:
            self._ancestors.remove(id(value))

    def _spend(self, values: int) -> None:
        self._budget -= values
        if self._budget < 0:
            msg = "its pickle repeats the same containers more often than the limit allows"
            raise ValueError(msg)

    def _container(self, value: Any, in_object: bool) -> object:
        if isinstance(value, Pickled) and (data := _bytes_of(value)) is not None:
            return self.tree(data)
        if (replacement := self._special(value)) is not None:
            return self.tree(replacement, in_object=in_object)
        if isinstance(value, Pickled):
            return self._object(value, in_object)
        if isinstance(value, bytes):
            start = value[:START_BYTES]
            return None if is_text(start) else Leaf(inner_file("", start, len(value)))
        if isinstance(value, dict):
            return self._mapping((key, item, in_object) for key, item in value.items())
        if _is_array_state(value):
            return self._numpy_array(*value[1:5])
        if isinstance(value, (list, tuple, set, frozenset)):
            types = set(map(type, value))
            if types <= _NUMBERS:
                self._spend(len(value))
                return list(value) if float in types or not in_object else None
            return [self.tree(item, in_object=in_object) for item in value]
        return None  # a reference to a class or a function

    def _mapping(self, entries: Iterable[tuple[Any, Any, bool]]) -> dict[object, object]:
        """Convert keys and values, each with whether it is inside an object."""
        tree: dict[object, object] = {}
        originals: dict[object, object] = {}
        for position, (key, value, in_object) in enumerate(entries):
            if not isinstance(key, _PLAIN_KEYS):  # an optimizer keys its state by tensors
                key = position
            if key in originals and originals[key] is value:  # both an item and an attribute
                continue
            while key in originals:
                key = f"{key}#2"
            originals[key], tree[key] = value, self.tree(value, in_object=in_object)
        return tree

    def _object(self, value: Pickled, in_object: bool) -> object:
        match value.name.replace("numpy._core", "numpy.core"), value.args:
            case name, _ if _RUNS_A_PROGRAM.fullmatch(name):
                cause = f"it holds a pickled call of {name}, and only tensors and plain data are"
                return Leaf(Unread("", f"{cause} loaded", is_failure=True))
            case "builtins.complex", (float(real), float(imaginary)):
                return complex(real, imaginary)
            case "numpy.core.multiarray.scalar", (dtype, data) if _bytes_of(data) is not None:
                stored = _numpy_dtype(dtype)
                if stored.kind in "SUMm" or (in_object and stored.kind in "biu"):
                    return None
                return np.frombuffer(_bytes_of(data) or b"", stored)[0]
            case "numpy.core.numeric._frombuffer", (data, dtype, shape, order, *_):
                return self._numpy_array(shape, dtype, order == "F", data)
            case "array._array_reconstructor", (_, str(code), _, data):
                return None if code in "uw" else np.frombuffer(_bytes_of(data) or b"", code)
            case "collections.OrderedDict", ([*pairs],):  # as Python 2 wrote it
                return self._mapping((key, item, in_object) for key, item in pairs)
        if _is_array_state(value.state):
            return self._numpy_array(*value.state[1:5])
        for argument in value.args:  # JAX passes the state of a NumPy array to a function
            if value.name.startswith("jax.") and _is_array_state(argument):
                return self._numpy_array(*argument[1:5])
        is_container = bool(_CONTAINER.fullmatch(value.name))
        if not is_container:
            # The objects of a config refer to each other in every direction. Once is enough.
            if value in self._seen:
                return None
            self._seen.add(value)
        hides_integers = in_object or not is_container
        if len(value.args) == 1 and not (value.items or value.elements or value.state):
            return self.tree(value.args[0], in_object=hides_integers)
        return self._mapping(
            [
                *((key, item, in_object) for key, item in value.items),
                *((key, item, in_object) for key, item in enumerate(value.elements)),
                *((key, item, True) for key, item in _attributes(value.state)),
                *((key, item, hides_integers) for key, item in enumerate(value.args)),
            ]
        )

    def _numpy_array(self, shape: Any, dtype: Any, fortran_order: bool, data: Any) -> object:
        if isinstance(data, list):  # an array of objects
            return self.tree(data, in_object=True)
        try:
            stored, shape, content = _numpy_dtype(dtype), checked_shape(shape), _bytes_of(data)
        except (TypeError, ValueError) as error:
            return Leaf(Unread("", str(error), is_failure=True))
        if content is None or len(content) != np.prod(shape, dtype=object) * stored.itemsize:
            msg = "it is damaged: a NumPy array in it does not have the size of its shape"
            raise ValueError(msg)
        read_at = memory_reader(content)
        return Leaf(
            *fields_of("", stored, shape, read_at, 0, fortran_order=fortran_order, untyped=None)
        )


def _attributes(state: Any) -> Iterator[tuple[Any, Any]]:
    """Yield an object's attributes by name. Those of a module are named as in its state_dict."""
    match state:
        case (dict() | None as attributes, dict(slots)):
            yield from _attributes(attributes)
            yield from slots.items()
        case dict():
            for key, value in state.items():
                if key in _MODULE_FIELDS and isinstance(value, dict):
                    yield from value.items()
                elif key in _MODULE_FIELDS and isinstance(value, Pickled) and value.items:
                    yield from value.items
                else:
                    yield key, value
        case _:
            yield "state", state


def _bytes_of(value: Any) -> bytes | bytearray | None:
    """Return the bytes that a value stands for. Protocol 2 can only write them as text."""
    if isinstance(value, Pickled):
        match value.name, value.args:
            case "_codecs.encode", (str(text), "latin1"):
                return text.encode("latin1")
            case "builtins.bytes", ():
                return b""
            case "builtins.bytearray", (inner, *_):
                return bytearray(_bytes_of(inner) or b"")
        return None
    if isinstance(value, str):
        return value.encode("latin1", "replace")
    return value if isinstance(value, (bytes, bytearray)) else None


def _is_array_state(value: Any) -> bool:
    """Whether a value is what NumPy pickles for an array: version, shape, dtype, order and data."""
    match value:
        case tuple((int(), tuple(), Pickled(name="numpy.dtype"), int(), _, *_)):
            return True
    return False


def _numpy_dtype(pickled: Any) -> np.dtype[Any]:
    match pickled:
        case Pickled(args=(code, *_), state=(_, str(order), subarray, names, fields, size, *_)):
            if name_of(code).startswith("ml_dtypes."):
                import ml_dtypes  # noqa: F401  (it teaches NumPy the names)

                return np.dtype(name_of(code).rpartition(".")[2])
            if subarray:
                return np.dtype((_numpy_dtype(subarray[0]), checked_shape(subarray[1])))
            if names:
                types = [_numpy_dtype(fields[name][0]) for name in names]
                offsets = [fields[name][1] for name in names]
                return np.dtype(
                    {"names": names, "formats": types, "offsets": offsets, "itemsize": size}
                )
            if isinstance(code, str) and re.fullmatch(r"[biufcSUVMm]\d+", code):
                return np.dtype(order + code)
    msg = "its NumPy dtype is not known"
    raise ValueError(msg)
