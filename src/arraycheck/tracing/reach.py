"""What a call can get at: its arguments, and all that the function has captured."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ..adapters import registry
from ..adapters.numpy import NUMPY
from .frames import is_ours, is_users

# What is captured is searched breadth first, and only so far: a closure may hold a whole dataset.
_MAX_CAPTURED = 20_000
_SCALARS = frozenset({type(None), bool, int, str, bytes, range, slice, set, frozenset})
_NUMBERS = (float, complex)
# Attributes in which containers keep their contents. A user would not name them in a path.
_PLUMBING = frozenset({"_modules", "_parameters", "_buffers", "_dict", "_raw_value", "__wrapped__"})

Path = tuple[Any, Any] | None  # the parent's path, and a key
Remade = dict[int, tuple[Any, Any]]  # by the id of a new tuple: it, and the one that it replaces


class Leaf(NamedTuple):
    """An array, a number, or an object that is not looked into."""

    path: Path
    value: Any
    captured: bool

    @property
    def name(self) -> str:
        """Its dotted path."""
        keys, path = [], self.path
        while path is not None:
            path, key = path
            keys.append(str(key))
        return ".".join(key for key in reversed(keys) if key not in _PLUMBING)


class _Holder(NamedTuple):
    """Something whose contents can be replaced, and what they were."""

    target: Any
    items: dict[Any, Any]
    captured: bool


class _Attributes:
    """Some attributes of an object, or names of a namespace, as a mapping."""

    def __init__(self, get: Callable[[Any], Any], put: Callable[[Any, Any], None]) -> None:
        self.get, self.put = get, put

    def read(self, keys: Any) -> dict[Any, Any]:
        items = {}
        for key in keys:
            with contextlib.suppress(AttributeError, KeyError, ValueError):  # not set
                items[key] = self.get(key)
        return items


class Reach:
    """A snapshot of the objects around a call. Call with `args` and `kwargs`."""

    def __init__(
        self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, captured: bool = True
    ) -> None:
        self.fn, self.args, self.kwargs = fn, list(args), dict(kwargs)
        self.leaves: list[Leaf] = []
        self._holders = [
            _Holder(self.args, dict(enumerate(args)), False),
            _Holder(self.kwargs, dict(kwargs), False),
        ]
        self._seen: dict[int, Any] = {}
        positional = [(_Parameter(fn, i), value) for i, value in enumerate(args)]
        self._search([*positional, *kwargs.items()], False, sys.maxsize)
        if captured:
            self._search([("__wrapped__", fn)], True, _MAX_CAPTURED)

    def call(self) -> Any:
        """Call the function."""
        return self.fn(*self.args, **self.kwargs)

    def numbers(self) -> dict[str, Any]:
        """Return the arguments that are Python numbers, by name."""
        positional, named = (holder.items for holder in self._holders[:2])
        given = {str(_Parameter(self.fn, i)): x for i, x in positional.items()} | named
        return {name: x for name, x in given.items() if type(x) in (bool, int, *_NUMBERS)}

    def replace(
        self,
        change: Callable[[Any], Any],
        remade: Remade,
        *,
        captured: bool = True,
        as_now: bool = False,
    ) -> None:
        """Put ``change(leaf)`` in place of each leaf of the snapshot, or of each that is there now.

        Tuples in `remade` are put back whole.
        """
        for holder in self._holders:
            if captured or not holder.captured:
                for key, value in (_read(holder) if as_now else holder.items).items():
                    if (new := _replaced(value, change, remade)) is not value:
                        _put(holder.target, key, new)

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Bind everything as it was at the snapshot, and afterwards as it is now."""
        now = [(holder, _read(holder)) for holder in self._holders]
        try:
            for holder in self._holders:
                _write(holder, holder.items)
            yield
        finally:
            for holder, items in now:
                _write(holder, items)

    def _search(self, roots: list[tuple[Any, Any]], captured: bool, budget: int) -> None:
        queue: collections.deque[tuple[Path, Any]]
        queue = collections.deque([((None, key), value) for key, value in roots])
        seen, leaves = self._seen, self.leaves
        while queue and budget > 0:
            path, x = queue.popleft()
            budget -= 1
            cls: Any = type(x)
            if cls in _NUMBERS:
                leaves.append(Leaf(path, x, captured))
            elif id(x) not in seen:
                seen[id(x)] = x
                opener = _opener(cls)
                if opener is None:
                    leaves.append(tuple.__new__(Leaf, (path, x, captured)))
                    continue
                if captured and cls in (list, tuple, dict) and len(x) > budget:
                    continue
                for target, items in opener(x):
                    if target is not None:
                        self._holders.append(tuple.__new__(_Holder, (target, items, captured)))
                    queue += [((path, k), v) for k, v in items.items() if type(v) not in _SCALARS]


def _replaced(x: Any, change: Callable[[Any], Any], remade: Remade) -> Any:
    """Return ``change(x)``, or for a tuple, one of the changed contents."""
    if type(x) in _SCALARS:
        return x
    if not isinstance(x, tuple):
        return change(x)
    if id(x) in remade:
        return remade[id(x)][1]
    new = [_replaced(child, change, remade) for child in x]
    if all(a is b for a, b in zip(x, new, strict=True)):
        return x
    twin = x._make(new) if hasattr(x, "_make") else type(x)(new)
    remade[id(twin)] = (twin, x)
    return twin


Opened = list[tuple[Any, dict[Any, Any]]]


@functools.lru_cache(2048)
def _opener(cls: type) -> Callable[[Any], Opened] | None:
    """Return what gives the holders inside instances of `cls`, or None for a leaf."""
    if issubclass(cls, tuple):
        return lambda x: [(None, dict(zip(getattr(x, "_fields", range(len(x))), x, strict=True)))]
    if issubclass(cls, list):
        return lambda x: [(x, dict(enumerate(x)))]
    if cls in (dict, collections.OrderedDict, collections.defaultdict):
        return lambda x: [(x, dict(x))]
    if issubclass(cls, dict):
        return lambda x: [(x, dict(dict.items(x))), *_open_object(x)]
    if cls is types.FunctionType:
        return _open_function
    if cls is types.MethodType:
        return lambda x: [(None, {"self": x.__self__, "__wrapped__": x.__func__})]
    if issubclass(cls, functools.partial):
        return lambda x: [(None, {"__wrapped__": x.func, "args": x.args, "keywords": x.keywords})]
    if issubclass(cls, (type, types.ModuleType)):
        return None
    adapters = (NUMPY, *registry.imported())
    if any(adapter._holds_state(cls) for adapter in adapters):
        return _open_object
    wrapper = _open_wrapper if "__call__" in vars(cls) else None
    if any(adapter.handles(cls) for adapter in adapters):
        return wrapper
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    own = is_users(file) if file else cls.__module__ not in sys.stdlib_module_names
    record = dataclasses.is_dataclass(cls) or issubclass(cls, (Mapping, types.SimpleNamespace))
    if (own or record) and not (file and is_ours(file)):
        return _open_object
    return wrapper


def _open_wrapper(x: Any) -> Opened:
    wrapped = getattr(x, "__dict__", {}).get("__wrapped__")
    return [(None, {"__wrapped__": wrapped})]


def _open_object(x: Any) -> Opened:
    opened: Opened = []
    with contextlib.suppress(AttributeError):
        namespace = object.__getattribute__(x, "__dict__")
        opened.append((namespace, dict(namespace)))
    if slots := _slots(x.__class__):
        attributes = _Attributes(
            functools.partial(object.__getattribute__, x), functools.partial(object.__setattr__, x)
        )
        opened.append((attributes, attributes.read(slots)))
    if isinstance(method := getattr(type(x), "__call__", None), types.FunctionType):  # noqa: B004
        opened.append((None, {"__wrapped__": method}))
    return opened


@functools.lru_cache(2048)
def _slots(cls: type) -> tuple[str, ...]:
    members = (item for base in cls.__mro__[:-1] for item in vars(base).items())
    slots = (name for name, member in members if isinstance(member, types.MemberDescriptorType))
    return tuple(name for name in slots if not name.startswith("__"))


def _open_function(fn: types.FunctionType) -> Opened:
    code = fn.__code__
    opened = _open_wrapper(fn)
    if is_ours(code.co_filename) or not is_users(code.co_filename):
        return opened
    cells = dict(zip(code.co_freevars, fn.__closure__ or (), strict=True))
    closure = _Attributes(
        lambda name: cells[name].cell_contents,
        lambda name, value: setattr(cells[name], "cell_contents", value),
    )
    module = _Attributes(fn.__globals__.__getitem__, fn.__globals__.__setitem__)
    parameters = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(reversed(parameters), reversed(fn.__defaults__ or ()), strict=False))
    return [
        *opened,
        (closure, closure.read(cells)),
        (module, module.read(name for name in _names(code) if name in fn.__globals__)),
        (None, defaults | (fn.__kwdefaults__ or {})),
    ]


@functools.lru_cache(2048)
def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = (name for c in code.co_consts if isinstance(c, types.CodeType) for name in _names(c))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


class _Parameter(NamedTuple):
    """The key of a positional argument. Its name is looked up only if it is shown."""

    fn: Any
    position: int

    def __str__(self) -> str:
        try:
            parameters = list(inspect.signature(self.fn).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
        if self.position < len(names):
            return names[self.position]
        rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
        return f"{rest}.{self.position - len(names)}"


def _read(holder: _Holder) -> dict[Any, Any]:
    target = holder.target
    if isinstance(target, _Attributes):
        return target.read(holder.items)
    return dict(enumerate(target)) if isinstance(target, list) else dict(dict.items(target))


def _put(target: Any, key: Any, value: Any) -> None:
    if isinstance(target, _Attributes):
        target.put(key, value)
    else:
        (list if isinstance(target, list) else dict).__setitem__(target, key, value)


def _write(holder: _Holder, items: dict[Any, Any]) -> None:
    target, now = holder.target, _read(holder)
    if isinstance(target, list) and len(now) != len(items):
        target[:] = items.values()
    elif isinstance(target, dict) and now.keys() != items.keys():
        target.clear()
        target.update(items)
    else:
        for key, value in items.items():
            if key not in now or now[key] is not value:
                _put(target, key, value)
