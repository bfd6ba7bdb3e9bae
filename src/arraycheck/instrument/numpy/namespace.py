"""Following the arrays that the user's code makes from nothing, for `accuracy`.

A stand-in only sees operations that have one among their operands. That leaves out ``np.zeros``,
``np.arange`` and random numbers, and ``np.asarray`` and SciPy drop the subclass. `locate` can find
a NaN in such an array afterwards. A rounding error cannot be seen in an array, so `accuracy` has to
know how each one was computed.

So for the length of the call, the user's code gets *proxies* of these functions and of random
generators, which give stand-ins. Each module has its class swapped for one that hands proxies out,
but only to the user's code on the calling thread. Its identity and its contents stay as they are,
and any other code gets the real function: a compiler such as Numba knows functions by identity.
"""

import functools
import sys
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ...core.locations import is_project_file
from ...core.undo import Undo
from ...tracing import contents
from ...tracing.contents import Holder
from ...tracing.hooks import Listener, hooks_for
from ..operands import flatten, map_leaves
from ..stand_ins import StandInHooks
from .hooks import HOOKS

_MAKERS = frozenset(
    """arange array asanyarray asarray ascontiguousarray asfortranarray bartlett blackman
    column_stack concatenate diag empty empty_like eye full full_like geomspace hamming hanning
    hstack identity kaiser linspace logspace ones ones_like stack tri vander vstack where zeros
    zeros_like""".split()
)
# The functions of these give the same result each time, and so can be run again.
_PURE_PACKAGES = tuple(
    f"scipy.{name}"
    for name in "fft integrate linalg ndimage signal spatial.distance special".split()
)
_RANDOM = "numpy.random"
_MODULES = ("numpy", "cupy", _RANDOM, *_PURE_PACKAGES)

_active: list["Proxies"] = []  # those of the calls that are running, on any thread
_lock = threading.RLock()


class Proxies:
    """The proxies of one call. `on_random` is told of each array of random numbers."""

    def __init__(self, listener: Listener, on_random: Callable[[Any], None]) -> None:
        self._listener, self._on_random = listener, on_random
        self.thread = threading.get_ident()
        self._tokens: dict[StandInHooks, Any] = {}
        self._made: dict[int, Any] = {}  # by the id of what each proxy is of, and keeps alive

    def install(self, holders: Iterable[Holder], undo: Undo) -> None:
        """Hand out proxies, and bind them in the holders, until `undo` is run."""
        undo.add(self._remove)
        with _lock:
            _active.append(self)
            _swap_classes(types.ModuleType, _Module)
        for holder in holders:
            # Numba reads a function's globals itself. Outside them, a function is more likely to
            # be compared or stored than called.
            takes_functions = type(holder.target) is contents.Globals and "numba" not in sys.modules
            for key, x in holder.items.items():
                if takes_functions or type(x) is np.random.Generator:
                    proxy = self._proxy(x)
                    if proxy is not x and contents.get(holder.target, key) is x:
                        undo.add(_restore, holder.target, key, proxy, x)
                        contents.put(holder.target, key, proxy)

    def _remove(self) -> None:
        with _lock:
            if self in _active:
                _active.remove(self)
            if not _active:
                _swap_classes(_Module, types.ModuleType)

    @property
    def _is_active(self) -> bool:
        return self.thread == threading.get_ident() and self in _active

    def look_up(self, module: str, x: Any) -> Any:
        """Return what the user's code gets for an attribute of a module."""
        if module == _RANDOM and callable(x) and not isinstance(x, type):
            return functools.wraps(x)(functools.partial(self.draw, x))
        return self._proxy(x)

    def _proxy(self, x: Any) -> Any:
        """Return the proxy of `x`, the same one each time, or `x` if it needs none."""
        if id(x) not in self._made and (proxy := self._new_proxy(x)) is not x:
            self._made[id(x)] = proxy
        return self._made.get(id(x), x)

    def _new_proxy(self, x: Any) -> Any:
        if type(x) is np.random.Generator:
            return _Generator(x, self)
        if x is np.random.default_rng:
            return self.look_up(_RANDOM, x)
        if not isinstance(x, (types.FunctionType, types.BuiltinFunctionType, type(np.stack))):
            return x
        if str(x.__module__).startswith(_PURE_PACKAGES):
            return self._followed(x, "numpy")
        for library in ("numpy", "cupy") if x.__name__ in _MAKERS else ():
            if getattr(sys.modules.get(library), x.__name__, None) is x:
                return self._followed(x, library)
        return x

    def _followed(self, function: Any, library: str) -> Callable[..., Any]:
        def without_token(token: object, *args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        @functools.wraps(function)
        def followed(*args: Any, **kwargs: Any) -> Any:
            given = flatten([args, list(kwargs.values())])
            if not self._is_active or not all(map(_can_be_repeated, given)):
                return function(*args, **kwargs)
            hooks, token = self._token(library)
            return hooks.run(function.__name__, without_token, (token, *args), kwargs)

        return followed

    def _token(self, library: str) -> tuple[StandInHooks, Any]:
        """Return a stand-in to add to the operands, which brings the listener to an operation."""
        token = sys.modules[library].empty(0, bool)
        hooks = hooks_for(token)
        assert isinstance(hooks, StandInHooks)
        if hooks not in self._tokens:
            self._tokens[hooks] = hooks.wrap(token, (self._listener,))
        return hooks, self._tokens[hooks]

    def draw(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a function of `numpy.random`, and follow what it returns."""
        result = function(*args, **kwargs)
        if not self._is_active:
            return result
        if type(result) is np.random.Generator:
            return _Generator(result, self)
        given: list[Any] = []
        map_leaves((args, kwargs), given.append)
        # Numbers that were drawn around an array, or from it, depend on it in a way unseen.
        if type(result) is not np.ndarray or any(map(HOOKS.is_inexact, given)):
            return result
        self._on_random(result)
        return HOOKS.wrap(result, (self._listener,))


def _can_be_repeated(x: object) -> bool:
    """Whether an argument is a value: not a callback, an iterator or another library's array."""
    if isinstance(x, (type, np.dtype, np.generic, str, int, float, complex, range, type(None))):
        return True
    hooks = hooks_for(x)
    kinds = (hooks.array_type, hooks.stand_in_types[0]) if isinstance(hooks, StandInHooks) else ()
    return type(x) in kinds


def _restore(target: Any, key: Any, proxy: object, original: object) -> None:
    if contents.get(target, key) is proxy:
        contents.put(target, key, original)


def _swap_classes(old: type[types.ModuleType], new: type[types.ModuleType]) -> None:
    for module in map(sys.modules.get, _MODULES):
        if type(module) is old:
            module.__class__ = new


class _Module(types.ModuleType):
    """The class of the modules while a call is running."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        x = super().__getattribute__(name)
        if name[0] != "_" and is_project_file(sys._getframe(1).f_code.co_filename):
            for proxies in _active[::-1]:
                if proxies.thread == threading.get_ident():
                    return proxies.look_up(self.__name__, x)
        return x


class _Generator(np.random.Generator):
    """Stands in for a generator. The two share their state, which is in the bit generator."""

    def __init__(self, generator: np.random.Generator, proxies: Proxies) -> None:
        super().__init__(generator.bit_generator)
        self._generator, self._proxies = generator, proxies

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or name == "bit_generator":
            return super().__getattribute__(name)
        return functools.partial(self._proxies.draw, getattr(self._generator, name))
