"""The adapter protocol.

The public methods of `Adapter` are all that a plugin defines. The private ones have defaults that
are built on those, and the adapters in this package override them for speed or for unusual arrays.
"""

import abc
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..core.blocks import BlockIndex, HostArray
from ..core.deferred import Part
from ..core.dtypes import DTYPES, DType, dtype_named
from ..core.errors import UnreadableError, UnsupportedError
from ..core.partial import Partial
from ..core.readings import Need
from ..core.stats import Description, Stats
from ..core.trees import Children
from ..kernels import cuda, host
from ..kernels.buffers import Layout
from .batches import Batch
from .host_blocks import HostBlocks, blocks_of_view

if TYPE_CHECKING:
    from ..core.array_api import LibraryExtras
    from .measure import OpenedInput


class OpenedArray(NamedTuple):
    """An array that has been checked and described, but not read yet."""

    description: Description
    read: Callable[[int], Iterable[Part]]  # takes `wanted`: EVERYTHING, NAN or INF
    unread: str | None = None  # the piece of it that this process cannot reach
    final_description: Callable[[], Description] | None = None  # if it is known only once read
    traced: Any = None  # the array, if it has no values yet because a compiler is tracing it
    plain: Any = None  # an array with the same values, which may go into a batch

    def described(self) -> Description:
        """Describe the array, once it has been read."""
        if self.final_description is None:
            return self.description
        return self.final_description()._replace(backend=self.description.backend)

    def with_backend(self, backend: str) -> "OpenedArray":
        """Report the array as belonging to the library that wraps it."""
        return self._replace(description=self.description._replace(backend=backend), plain=None)


class Column(NamedTuple):
    """One array of a *table*: a value, such as a DataFrame, whose arrays have labels or masks."""

    name: Hashable
    values: HostArray  # with NaN for what is missing; text and dates are otherwise all 0
    axes: tuple[tuple[str, Any], ...] = ()  # for each, a name, and a pandas Index or None
    is_numeric: bool = True


class Adapter(abc.ABC):
    """What arraycheck needs to know about one array library.

    Subclass it, set `name`, define `handles`, and register the class in the
    ``arraycheck.adapters`` entry-point group. The other methods have defaults that suit a
    library that follows the Array API standard. Any other library must define `dtype` and
    `host_view`. Arrays need a ``shape``.

    Examples
    --------
    >>> import arraycheck as ac, numpy as np
    >>> class Grid:
    ...     def __init__(self, cells):
    ...         self.cells, self.shape = cells, cells.shape
    >>> class GridAdapter(ac.Adapter):
    ...     name = "grid"
    ...
    ...     def handles(self, cls):
    ...         return issubclass(cls, Grid)
    ...
    ...     def dtype(self, x):
    ...         return "bfloat16"
    ...
    ...     def host_view(self, x):
    ...         return x.cells
    >>> adapter, grid = GridAdapter(), Grid(np.zeros((2, 3), np.uint16))
    >>> adapter.handles(Grid), adapter.device(grid), adapter.host_view(grid).shape
    (True, 'cpu', (2, 3))
    """

    __module__ = "arraycheck"

    name: str
    """What `Stats.backend` says."""

    @abc.abstractmethod
    def handles(self, cls: type) -> bool:
        """Say whether instances of a class are this library's arrays. The answer is cached.

        Parameters
        ----------
        cls : type
            The class of an object that is being checked.

        Returns
        -------
        bool
            True if this adapter reads them.
        """

    def dtype(self, x: Any) -> str:
        """Name the element type. By default it is looked up in the Array API namespace.

        Parameters
        ----------
        x : array
            One of this library's arrays.

        Returns
        -------
        str
            The name that NumPy or ml_dtypes gives it: ``"float32"``, ``"bfloat16"``...
        """
        from array_api_compat import array_namespace

        xp = array_namespace(x)
        names = (name for name in DTYPES if hasattr(xp, name) and x.dtype == getattr(xp, name))
        return next(names, str(x.dtype))

    def device(self, x: Any) -> str:
        """Name where an array is. By default DLPack says, or else ``x.device``.

        Parameters
        ----------
        x : array
            One of this library's arrays.

        Returns
        -------
        str
            ``"cpu"``, ``"gpu:0"``...
        """
        from .dlpack import device_name

        return device_name(x) or str(getattr(x, "device", "cpu"))

    def synchronize(self, x: Any) -> None:  # noqa: B027
        """Wait until the memory of an array holds its values. Called before `host_view`.

        Parameters
        ----------
        x : array
            One of this library's arrays.
        """

    def host_view(self, x: Any) -> np.ndarray[Any, Any] | None:
        """View an array's memory as a NumPy array, with no copy.

        With a view, the CPU kernel reads `x`. Without, its own library's Array API functions do,
        on its own device.

        Parameters
        ----------
        x : array
            One of this library's arrays.

        Returns
        -------
        ndarray or None
            The view, or None (the default) if `x` is not in host memory. Only the bytes and byte
            order count, so any NumPy dtype of the right size will do.
        """
        return None

    def bits(self, x: Any) -> Any:
        """Reinterpret a 1-D array as signed integers of the same width, on the same device.

        Define it to get exact counts on devices that flush subnormals, and for dtypes that the
        library cannot reduce.

        Parameters
        ----------
        x : array
            One of this library's arrays.

        Returns
        -------
        array
            An integer for each element. A complex element gives two, real part first.

        Raises
        ------
        NotImplementedError
            Unless a subclass defines it.
        """
        raise NotImplementedError

    def intercept(self, run: Callable[..., Any]) -> AbstractContextManager[object]:
        """Return a block in which the library routes this thread's operations through `run`.

        Define this and `from_host` for `watch`, `locate` and `guard` to see the library.

        Parameters
        ----------
        run
            In place of ``function(*args)``, the library calls ``run(name, function, args)`` and
            uses its result. `function` may be called again later with other arrays, so it must
            take all its arrays from `args`, in which lists, tuples and dicts are searched. An
            operation that overwrites some of them lists those, as in ``writes=[args[0]]``.

        Returns
        -------
        context manager
            It is entered when a tool starts, and left when the tool stops.
        """
        raise NotImplementedError

    def from_host(self, values: np.ndarray[Any, Any], like: Any) -> Any:
        """Make an array of this library, on which `locate` can run an operation again.

        Parameters
        ----------
        values
            The elements, in host memory.
        like
            An array of this library, whose dtype and device the new one must have.

        Returns
        -------
        array
            It has the shape of `values`.
        """
        raise NotImplementedError

    # The rest is for the adapters in this package, and may change.

    _EXACT_TYPES: tuple[type, ...] = ()  # array classes that the registry may cache for good

    def _children(self, x: Any) -> Children | None:
        """Return the contents of `x` if it is a container and not an array."""
        return None

    def _registered_children(self, x: Any) -> Children | None:
        """Return the contents of `x` if its class has been registered with the library."""
        return None

    def _holds_labels(self, x: Any) -> bool:
        """Say whether `x`, which `_open` has refused, is a column of only text or only dates."""
        return False

    def _open(self, x: Any) -> OpenedArray:
        """Describe `x`, or raise if it cannot be read."""
        dtype = dtype_named(self.dtype(x))
        if any(extent is None for extent in x.shape):
            msg = "its shape is not known yet; compute it first"
            raise UnreadableError(msg)
        description = Description(self.name, self.device(x), dtype.name, tuple(map(int, x.shape)))
        return OpenedArray(description, lambda wanted: self._read(x, dtype, wanted))

    def _read(self, x: Any, dtype: DType, wanted: int) -> Iterable[Part]:
        """Read a dense array that is on one device."""
        self.synchronize(x)
        view = self.host_view(x)
        if view is None:
            memory = self._gpu_memory(x, dtype)
            part = None if memory is None else cuda.read(memory, wanted)
            return self._read_on_device(x, dtype, wanted) if part is None else (part,)
        if view.shape != tuple(x.shape):
            msg = f"the {self.name} adapter gave a view of shape {view.shape}, not {tuple(x.shape)}"
            raise UnreadableError(msg)
        return host.read(view, dtype, wanted)

    def _gpu_memory(self, x: Any, dtype: DType) -> cuda.GpuMemory | None:
        """Say where `x` is and which stream fills it, if it is in a GPU's memory."""
        return None

    def _read_on_device(self, x: Any, dtype: DType, wanted: int) -> Iterable[Part]:
        """Read an array with its own library's Array API functions, where no kernel can."""
        from ..core.array_api import reduce

        return reduce(x, dtype, wanted, self._library_extras())

    def _library_extras(self) -> "LibraryExtras":
        """Return what the library offers the Array API reduction beyond the standard."""
        from ..core.array_api import LibraryExtras

        return LibraryExtras(bits=None if type(self).bits is Adapter.bits else self.bits)

    def _batches(self, leaves: Sequence[Any], need: Need) -> list[Batch]:
        """Batch those of the leaves that are plain arrays of this library."""
        return []

    def _shortcut(self, x: Any, wanted: int) -> tuple[Description, Partial] | None:
        """Read a single plain array with the least overhead. None means that it must be opened."""
        return None

    def _is_finite_on_host(self, x: Any) -> bool | None:
        """Say whether a plain array in host memory is finite, or return None for any other."""
        return None

    def _host_piece(self, x: Any) -> tuple[Layout, Callable[[], int]] | None:
        """Describe a plain host array as one run of elements, with what waits for its address.

        Many such arrays can be searched for a NaN in one call, in which their order is no matter.
        """
        return None

    def _blocks(self, x: Any, dtype: DType) -> HostBlocks:
        """Give the elements of an opened array, for a dump. As in `host_view`, only bytes count."""
        self.synchronize(x)
        view = self.host_view(x)
        if view is not None:
            return blocks_of_view(view, dtype)

        def fetch(index: BlockIndex) -> HostArray:
            try:
                return np.from_dlpack(x[index] if index else x, device="cpu")
            except (AttributeError, BufferError, RuntimeError, TypeError) as error:
                msg = f"its library cannot copy it to the host through DLPack: {error}"
                raise UnsupportedError(msg) from error

        return HostBlocks(dtype, tuple(map(int, x.shape)), fetch)

    def _stored_values(self, x: Any) -> Any:
        """Return a dense array of the elements of `x`, less masked ones and implicit zeros."""
        return x

    def _rank(self) -> int | None:
        """Return this process's rank, if the library has set up a job of several."""
        return None

    def _callers_value(self, variable: ContextVar[Any], by_thread: Callable[[int], Any]) -> Any:
        """Return a context variable's value for the thread on whose behalf this one runs, or None.

        PyTorch runs a GPU's backward pass on a thread of its own while the caller waits.
        `by_thread` gives the value for a thread's identifier.
        """
        return None

    def _may_have_gradient(self, x: Any) -> bool:
        """Say whether `probe` should hand `x` to the library's probe module."""
        return False

    def _holds_state(self, cls: type) -> bool:
        """Say whether instances of `cls` keep arrays in their attributes, as a model does."""
        return False

    def _is_model(self, cls: type) -> bool:
        """Say whether instances of `cls` have `_named_arrays`."""
        return False

    def _named_arrays(self, x: Any) -> list[tuple[str, Any]]:
        """Return the arrays of a model, each once, by the names that its own library gives them."""
        raise NotImplementedError

    def _scratch_copy(self, x: Any) -> Any:
        """Copy a DataFrame or the like for a replay, or return None. The copy has ``equals``."""
        return None

    def _is_table(self, cls: type) -> bool:
        """Say whether instances of `cls` have `_columns`."""
        return False

    def _is_grouping(self, cls: type) -> bool:
        """Say whether instances of `cls` only group a table's rows, and can be deep-copied."""
        return False

    def _columns(self, x: Any) -> list[Column] | None:
        """Return the arrays of a table, or None if they are not in this process's memory."""
        raise NotImplementedError

    def _is_plain_table(self, x: Any) -> bool:
        """Say whether a table is in memory, and holds no objects that a copy of it would share."""
        columns = self._columns(x)
        return columns is not None and not any(c.values.dtype.hasobject for c in columns)

    def _with_columns(self, x: Any, values: Mapping[int, HostArray]) -> Any:
        """Return a deep copy of a table, with other `values` in some of its `_columns`."""
        raise NotImplementedError

    def _rebuilder(self, x: Any) -> Callable[[list[Any]], Any] | None:
        """Return what makes a container like `x` from new `_registered_children`."""
        return None


class TracerAdapter(Adapter):
    """An adapter for a library that traces functions, and runs them later."""

    @abc.abstractmethod
    def _traced_stats(self, opened: "OpenedInput") -> Stats:
        """Return statistics whose fields are traced scalars."""

    @abc.abstractmethod
    def _traced_search(self, opened: "OpenedInput", wanted: int) -> Any:
        """Return a traced bool."""
