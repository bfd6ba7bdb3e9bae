"""`Stats`: the result that users see."""

import math
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from . import formatting
from .partial import Partial, merge

T = TypeVar("T")

# The fields of a `Stats` that an exported row has.
STATS_FIELDS = (
    *("name", "backend", "device", "dtype", "shape", "size", "num_nan", "num_posinf", "num_neginf"),
    *("num_inf", "num_zero", "num_subnormal", "min", "max", "mean", "norm", "first_bad", "ok"),
    "kernel",
)


class Description(NamedTuple):
    """What is known of an array before it is read. For a tree, what its leaves have in common."""

    backend: str | None
    device: str | None
    dtype: str | None
    shape: tuple[int, ...] | None


class Stats:
    """Exact statistics of an array, or the totals of a tree of arrays.

    `stats` and `check` return these; the constructor is not public. It prints as one line, or as
    a table for a tree. In a tree's totals, a field that has no single value is None.

    It is immutable, can be pickled, and compares with ``==``. It has no truth value: use `ok`.

    Examples
    --------
    >>> import arraycheck as ac
    >>> s = ac.stats([0.0, 0.5, float("nan")], "loss")
    >>> s.ok, s.num_nan, s.first_bad, s.max
    (False, 1, (2,), 0.5)
    >>> s
    loss: float64[3] cpu | 1 NaN, first at [2] | finite 0 to 0.5, mean 0.25, norm 0.5, 1 zero
    """

    __module__ = "arraycheck"
    __slots__ = ("_description", "_leaves", "_name", "_partial", "_skipped")
    _is_traced_kind = False  # True in the subclass whose fields are traced JAX scalars

    def __init__(
        self,
        name: str | None,
        description: Description,
        partial: Partial,
        leaves: "dict[str, Stats] | None" = None,
        skipped: tuple[str, ...] = (),
    ) -> None:
        self._name = name
        self._description = description
        self._partial = partial
        self._leaves = leaves
        self._skipped = skipped

    @property
    def name(self) -> str | None:
        """The name given. A leaf's is its path, after the tree's name."""
        return self._name

    @property
    def backend(self) -> str | None:
        """The array's library: ``"numpy"``, ``"jax"``, ``"torch"``..."""
        return self._description.backend

    @property
    def device(self) -> str | None:
        """Where the array is: ``"cpu"``, ``"gpu:0"``..."""
        return self._description.device

    @property
    def dtype(self) -> str | None:
        """The element type, named alike in every library: ``"float32"``, ``"bfloat16"``..."""
        return self._description.dtype

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The array's shape."""
        return self._description.shape

    @property
    def size(self) -> int:
        """How many elements were checked: all of them, less any that are masked or skipped."""
        return self._partial.size

    @property
    def num_nan(self) -> int:
        """How many elements are NaN."""
        return self._partial.num_nan

    @property
    def num_posinf(self) -> int:
        """How many elements are +Inf."""
        return self._partial.num_posinf

    @property
    def num_neginf(self) -> int:
        """How many elements are -Inf."""
        return self._partial.num_neginf

    @property
    def num_inf(self) -> int:
        """How many elements are infinite, of either sign."""
        return self.num_posinf + self.num_neginf

    @property
    def num_zero(self) -> int:
        """How many elements are 0.0 or -0.0."""
        return self._partial.num_zero

    @property
    def num_subnormal(self) -> int | None:
        """How many elements are subnormal. None if the device hides them and no adapter helps."""
        return self._partial.num_subnormal

    @property
    def min(self) -> float:
        """The least finite element, exactly: an int for integers, NaN if there is none."""
        return self._partial.min if self._partial.terms else math.nan

    @property
    def max(self) -> float:
        """The greatest finite element, exactly: an int for integers, NaN if there is none."""
        return self._partial.max if self._partial.terms else math.nan

    @property
    def mean(self) -> float:
        """The mean of the finite elements, NaN if there is none."""
        return self._partial.mean()

    @property
    def norm(self) -> float:
        """The L2 norm of the finite elements."""
        return self._partial.norm()

    @property
    def first_bad(self) -> tuple[int, ...] | None:
        """The index of the first NaN or Inf in C order."""
        return self._partial.first_bad

    @property
    def ok(self) -> bool:
        """Whether there is no NaN and no Inf, whatever `allow` said."""
        partial = self._partial
        return not (partial.num_nan or partial.num_posinf or partial.num_neginf)

    @property
    def kernel(self) -> str | None:
        """What computed this: ``"cpu"``, ``"cuda"``, ``"torch"`` or ``"array-api"``."""
        return self._partial.kernel

    @property
    def leaves(self) -> "Mapping[str, Stats]":
        """For a tree, each array's statistics by its dotted path. Empty for an array."""
        return MappingProxyType(self._leaves or {})

    @property
    def skipped(self) -> tuple[str, ...]:
        """The paths of a tree that were not read. `ok` says nothing about them."""
        return self._skipped

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain Python values, for a logger or a table.

        Returns
        -------
        dict
            Each field by its name. `leaves` is a dict of such dicts, and is empty for an array.

        Examples
        --------
        >>> import arraycheck as ac
        >>> fields = ac.stats([3.0, 4.0]).to_dict()
        >>> fields["norm"], fields["shape"], fields["ok"]
        (5.0, (2,), True)
        """
        fields = {name: _plain(getattr(self, name)) for name in STATS_FIELDS}
        leaves = {path: leaf.to_dict() for path, leaf in self.leaves.items()}
        return fields | {"leaves": leaves, "skipped": self.skipped}

    @property
    def _is_tree(self) -> bool:
        return self._leaves is not None

    def __bool__(self) -> NoReturn:
        msg = "a Stats is neither true nor false: use .ok, which is True if there is no NaN or Inf"
        raise TypeError(msg)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Stats):
            return NotImplemented
        return self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash((self._name, self._description, self._partial))

    def __reduce__(self) -> tuple[Any, ...]:
        return Stats, (self._name, self._description, self._partial, self._leaves, self._skipped)

    def __repr__(self) -> str:
        return formatting.line(self) if self._leaves is None else formatting.table(self)

    def _repr_html_(self) -> str | None:
        return None if self._leaves is None else formatting.html_table(self)


def _plain(value: Any) -> Any:
    """Convert a field that is NumPy's: an extreme in `longdouble`, or the lanes under `vmap`."""
    if isinstance(value, np.longdouble):
        return float(value)
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value


def tree_stats(name: str | None, leaves: dict[str, Stats], skipped: tuple[str, ...]) -> Stats:
    """Total the leaves of a tree."""
    total = merge([leaf._partial for leaf in leaves.values()])
    total = total._replace(first_bad=None, kernel=common(leaf.kernel for leaf in leaves.values()))
    description = describe_tree(leaf._description for leaf in leaves.values())
    return Stats(name, description, total, leaves, skipped)


def describe_tree(leaves: Iterable[Description]) -> Description:
    """Return what the leaves have in common."""
    distinct = set(leaves)
    backend = common(leaf.backend for leaf in distinct)
    device = common(leaf.device for leaf in distinct)
    dtype = common(leaf.dtype for leaf in distinct)
    return Description(backend, device, dtype, None)


def common(values: Iterable[T]) -> T | None:
    """Return the value if all are the same, or else None."""
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None
