"""Reading a pickle without running any of it.

A pickle runs code by naming a function or a class and then calling it. Here no name is ever looked
up. Each stands for a subclass of `Pickled`, which merely records what it is called with and what is
put into it. The result is a description of the objects, whatever libraries they came from.
"""

import functools
import pickle
import pickletools
from collections.abc import Callable, Iterable, Sequence
from typing import IO, Any, ClassVar, Self

_PYTHON2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}  # which protocol 2 writes


class Pickled:
    """An object that was not made: the call that would make it, and what would then be done to it.

    A function or a class that is only referred to is a subclass, not an instance.
    """

    __slots__ = ("args", "elements", "items", "state")  # there may be millions

    name: ClassVar[str] = ""  # of what would be called, with its module
    args: tuple[Any, ...]
    state: Any  # usually its attributes
    items: Sequence[tuple[Any, Any]]  # of a mapping
    elements: Sequence[Any]  # of a list or a set

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        """Record a call. An unpickler may skip `__init__`, and never skips this."""
        self = super().__new__(cls)
        self.args, self.state, self.items, self.elements = args, None, (*keywords.items(),), ()
        return self

    def __call__(self, *args: Any) -> "Pickled":
        """Record the call of a result, such as a method that `getattr` would have found."""
        return Pickled(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state if self.state is None else [self.state, state]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items = _extended(self.items, [(key, value)])

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def extend(self, elements: Iterable[Any]) -> None:
        """Record the elements of a list."""
        self.elements = _extended(self.elements, elements)

    def append(self, element: Any) -> None:
        """Record an element of a list or a set."""
        self.extend([element])

    add = append


def _extended(values: Sequence[Any], more: Iterable[Any]) -> list[Any]:
    """Extend a list that is only made when it is needed."""
    values = values if isinstance(values, list) else list(values)
    values.extend(more)
    return values


def name_of(reference: object) -> str:
    """Return the name of the function or class that a value refers to, or else nothing."""
    is_reference = isinstance(reference, type) and issubclass(reference, Pickled)
    return reference.name if is_reference else ""  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=1024)
def _stand_in(name: str) -> type[Pickled]:
    return type("Pickled", (Pickled,), {"name": name, "__slots__": ()})


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], persistent: Callable[[Any], object]) -> None:
        super().__init__(file, encoding="latin1")  # as Python 2's strings of bytes need
        self._persistent = persistent

    def persistent_load(self, pid: Any) -> object:
        return self._persistent(pid)

    def find_class(self, module: str, name: str) -> type[Pickled]:
        return _stand_in(f"{_PYTHON2_MODULES.get(module, module)}.{name}")


def unpickle(file: IO[bytes], persistent: Callable[[Any], object] = Pickled) -> Any:
    """Read the pickle at a file's position, and stop at its end.

    `persistent` gives the value for each reference to something outside the pickle.
    """
    start = file.tell()
    try:
        _check_opcodes(file)
        end = file.tell()
        file.seek(start)
        value = _Unpickler(file, persistent).load()
    except MemoryError:
        msg = "it is damaged, or its pickle is larger than the memory"
        raise ValueError(msg) from None
    except Exception as error:  # an unpickler raises anything
        msg = f"it is truncated or damaged: its pickle cannot be read ({str(error)[:200]})"
        raise ValueError(msg) from None
    file.seek(end)
    return value


def _check_opcodes(file: IO[bytes]) -> None:
    """Go through a pickle, and refuse the two instructions that `find_class` does not make safe."""
    for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        if opcode.name.startswith("EXT"):  # it takes an object from a cache of the process
            msg = "it uses the registry of extensions"
            raise ValueError(msg)
        # The unpickler would allocate a table of that size, up to 64 GB for one damaged byte.
        if opcode.name.endswith("PUT") and argument > count + (1 << 16):  # type: ignore[operator]
            msg = f"it numbers an object {argument:,}"
            raise ValueError(msg)
