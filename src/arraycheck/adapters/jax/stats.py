"""`Stats` as a pytree: device scalars inside a trace, and an ordinary result once returned."""

import functools
import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.dtypes import DTYPES, DType
from ...core.partial import Partial
from ...core.stats import Description, Stats, tree_stats
from .reduction import Reading, power_of_two, widest_float

_COUNTS = ("num_nan", "num_posinf", "num_neginf", "num_zero", "num_subnormal")


def _figure(field: str) -> Any:
    return property(lambda self: self._figure(field), doc=getattr(Stats, field).__doc__)


class TracedStats(Stats):
    """The statistics of one traced array (`reading`), or of a tree (`leaves`) that has some."""

    __slots__ = ("_lanes", "_reading")

    def __init__(
        self,
        name: str | None,
        description: Description,
        reading: Reading | None,
        leaves: dict[str, Stats] | None = None,
        skipped: tuple[str, ...] = (),
    ) -> None:
        # The fields are all worked out from `reading` or `leaves`; this gives size and kernel.
        if leaves is None:
            known = Partial(math.prod(description.shape or ()), kernel="array-api")
        else:
            known = tree_stats(name, leaves, skipped)._partial
        super().__init__(name, description, known, leaves, skipped)
        self._reading = reading
        self._lanes: Any = None

    num_nan, num_posinf, num_neginf, num_zero, num_subnormal = map(_figure, _COUNTS)
    num_inf, first_bad, ok = map(_figure, ("num_inf", "first_bad", "ok"))
    min, max, mean, norm = map(_figure, ("min", "max", "mean", "norm"))

    @property
    def device(self) -> str | None:
        """Where the statistics were computed, once that is known."""
        scalars = jax.tree.leaves(self)
        if self._is_traced() or not isinstance(scalars[0], jax.Array):
            return self._description.device
        from . import ADAPTER

        return ADAPTER.device(scalars[0])

    @property
    def leaves(self) -> Mapping[str, Stats]:
        """For a tree, each array's statistics by its dotted path."""
        return MappingProxyType(self._leaves or {})

    def _is_traced(self) -> bool:
        return any(isinstance(scalar, jax.core.Tracer) for scalar in jax.tree.leaves(self))

    def _on_host(self) -> Any:
        """Return a `Stats`, or an array of them with one for each lane."""
        if self._lanes is None:
            device, fetched = self.device, jax.device_get(self)
            lanes = np.empty(np.shape(jax.tree.leaves(fetched)[0]), object)
            for lane in np.ndindex(lanes.shape):
                one = jax.tree.map(lambda a, lane=lane: np.asarray(a)[lane], fetched)
                lanes[lane] = one._settled(device)
            self._lanes = lanes
        return self._lanes if self._lanes.ndim else self._lanes[()]

    def _settled(self, device: str | None) -> Stats:
        """Return the plain result of one lane that is on the host."""
        if self._reading is None:
            leaves = {
                path: leaf._settled(device) if isinstance(leaf, TracedStats) else leaf
                for path, leaf in self.leaves.items()
            }
            return tree_stats(self.name, leaves, self.skipped)
        partial = self._reading.to_partial(DTYPES[str(self.dtype)], self.size)
        return Stats(self.name, self._description._replace(device=device), partial)

    def _figure(self, field: str) -> Any:
        if self._is_traced():
            return _in_trace(self, field)
        result = self._on_host()
        if isinstance(result, Stats):
            return getattr(result, field)
        figures = np.frompyfunc(lambda lane: getattr(lane, field), 1, 1)(result)
        if field == "first_bad":
            return figures
        # NumPy would take a mix of small and very large integers for floats.
        unsigned = field in ("min", "max") and self.dtype == "uint64" and self.size
        return np.array(figures.tolist(), np.uint64 if unsigned else None)

    def __reduce__(self) -> tuple[Any, ...]:
        result = self._on_host()
        if isinstance(result, Stats):
            return result.__reduce__()
        description = self._description._replace(device=self.device)
        reading = jax.device_get(self._reading)
        return TracedStats, (self.name, description, reading, self._leaves, self.skipped)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Stats) or self._is_traced():
            return NotImplemented
        theirs: Any = other._on_host() if isinstance(other, TracedStats) else other
        return bool(np.array_equal(self._on_host(), theirs))

    def __hash__(self) -> int:
        return id(self) if self._is_traced() else hash(self._on_host())

    def __repr__(self) -> str:
        if not all(
            isinstance(a, (jax.Array, np.ndarray, np.generic)) for a in jax.tree.leaves(self)
        ):
            return f"Stats of {self.name or 'an array'}, with no values"
        if self._is_traced():
            return f"Stats of {self.name or 'an array'}, being traced"
        result = self._on_host()
        if isinstance(result, Stats):
            return repr(result)
        return "\n".join(f"lane {list(i)} {result[i]!r}" for i in np.ndindex(result.shape))

    def _repr_html_(self) -> str | None:
        result = None if self._is_traced() else self._on_host()
        return result._repr_html_() if isinstance(result, Stats) else None


def _flatten(s: TracedStats) -> tuple[Any, Any]:
    # Leaves that had values while tracing are constants of the structure.
    leaves = s._leaves
    fixed = leaves and tuple(
        (p, None if isinstance(v, TracedStats) else v) for p, v in leaves.items()
    )
    traced = [leaf for leaf in (leaves or {}).values() if isinstance(leaf, TracedStats)]
    return (s._reading, traced), (s.name, s._description, fixed, s.skipped)


def _unflatten(structure: Any, children: Any) -> TracedStats:
    (name, description, fixed, skipped), (reading, traced) = structure, children
    remaining = iter(traced)
    leaves = fixed and {path: next(remaining) if leaf is None else leaf for path, leaf in fixed}
    return TracedStats(name, description, reading, leaves, skipped)


jax.tree_util.register_pytree_node(TracedStats, _flatten, _unflatten)


def _in_trace(s: Stats, field: str) -> Any:
    """Work a field out on the device."""
    arrays = list(s.leaves.values()) if s._is_tree else [s]
    if field == "ok":
        return functools.reduce(jnp.logical_and, [_count(a, "bad") == 0 for a in arrays])
    if field == "num_inf":
        return _saturating_sum([_count(a, kind) for a in arrays for kind in _COUNTS[1:3]])
    if field in _COUNTS:
        return _saturating_sum([_count(a, field) for a in arrays])
    if field in ("min", "max"):
        pick: Callable[[Any, Any], Any] = jnp.fmin if field == "min" else jnp.fmax
        extremes = [_extreme(a, field) for a in arrays]
        if s._is_tree and s.dtype is None:
            extremes = [jnp.asarray(value, widest_float()) for value in extremes]
        return functools.reduce(pick, extremes)
    if field == "first_bad":
        if not isinstance(s, TracedStats) or s._reading is None:
            return None
        sound = _count(s, "bad") == 0
        return tuple(jnp.where(sound, -1, i.astype(_count_type())) for i in s._reading.first_bad)

    terms, sums, squares, exponents = map(_stack, zip(*map(_sums, arrays), strict=True))
    top = jnp.max(jnp.where(squares > 0, exponents, exponents.min()), axis=0)
    scale = power_of_two(jnp.minimum(exponents - top, 0), sums.dtype)
    if field == "mean":
        return _times_power_of_two((sums * scale).sum(0) / terms.sum(0), top)
    return _times_power_of_two(jnp.sqrt((squares * scale * scale).sum(0)), top)


def _stack(values: Any) -> Any:
    return jnp.stack(jnp.broadcast_arrays(*values))


def _count_type() -> Any:
    return jax.dtypes.canonicalize_dtype(np.int64)


def _saturating_sum(counts: list[Any]) -> Any:
    most = jnp.iinfo(_count_type()).max
    return functools.reduce(lambda a, b: a + jnp.minimum(b, most - a), counts)


def _words(s: TracedStats, field: str) -> tuple[Any, Any]:
    assert s._reading is not None
    bad, posinf, neginf, zero, subnormal = (
        (words[0].astype(jnp.uint32), words[1] if len(words) > 1 else jnp.uint32(0))
        for words in s._reading.counts
    )
    if field != "num_nan":
        return dict(
            zip(("bad", *_COUNTS[1:]), (bad, posinf, neginf, zero, subnormal), strict=True)
        )[field]
    low, high = bad
    for less_low, less_high in (posinf, neginf):
        low, high = low - less_low, high - less_high - (low < less_low)
    return low, high


def _count(s: Stats, field: str) -> Any:
    lane = _count_type()
    most = jnp.iinfo(lane).max
    if not isinstance(s, TracedStats):
        known = s.num_nan + s.num_inf if field == "bad" else getattr(s, field) or 0
        return jnp.asarray(min(known, most), lane)
    low, high = _words(s, field)
    if lane.itemsize == 8:
        return low.astype(lane) + (high.astype(lane) << 32)
    return jnp.where(high > 0, most, jnp.minimum(low, most).astype(lane))


def _extreme(s: Stats, field: str) -> Any:
    if not isinstance(s, TracedStats):
        return getattr(s, field)
    assert s._reading is not None
    dtype, key = DTYPES[str(s.dtype)], s._reading.low if field == "min" else s._reading.high
    if not s.size:
        return jnp.float32(jnp.nan)
    if not dtype.is_float:
        return key
    return jnp.where(s._reading.low <= s._reading.high, _decode(dtype, key), jnp.nan)


def _decode(dtype: DType, key: Any) -> Any:
    code = jnp.abs(key)
    if dtype.bits >= 32 or dtype.name == "bfloat16":
        # Built from the bits, so that a subnormal stays one.
        real = jnp.float64 if dtype.bits == 64 else jnp.float32
        sign = jnp.where(key < 0, jnp.iinfo(key.dtype).min, 0).astype(key.dtype)
        return lax.bitcast_convert_type((code << 16 * (dtype.bits == 16)) | sign, real)
    exponent = jnp.maximum(code >> dtype.mantissa, 1 if dtype.mantissa else 0)
    significand = (code - ((exponent - 1) << dtype.mantissa)) * jnp.where(key < 0, -1, 1)
    return _times_power_of_two(
        significand.astype(jnp.float32), exponent - dtype.bias - dtype.mantissa
    )


def _sums(s: Stats) -> tuple[Any, ...]:
    """Return the number of terms, the scaled sum and squares, and their exponent."""
    work = widest_float()
    if not isinstance(s, TracedStats):
        p = s._partial
        shift = math.frexp(p.squares)[1] // 2  # into float32's range
        scaled = (p.terms, math.ldexp(p.sum, -shift), math.ldexp(p.squares, -2 * shift))
        return (*(work.type(value) for value in scaled), np.int32(p.exponent + shift))
    assert s._reading is not None
    low, high = _words(s, "bad")
    size_high, size_low = (np.uint32(word) for word in divmod(s.size, 2**32))
    finite = (size_low - low).astype(work) + (size_high - high - (size_low < low)) * work.type(
        2**32
    )
    reading = s._reading
    return finite * DTYPES[str(s.dtype)].parts, reading.sum, reading.squares, reading.exponent


def _times_power_of_two(value: Any, exponent: Any) -> Any:
    """Scale in two steps, since the power may be out of range where the product is not."""
    limit = jnp.finfo(value.dtype).maxexp - 2
    first = jnp.clip(exponent // 2, -limit, limit)
    second = jnp.clip(exponent - first, -limit, limit)
    # The barrier keeps XLA from multiplying the two powers first.
    halfway = lax.optimization_barrier(value * power_of_two(first, value.dtype))
    return halfway * power_of_two(second, value.dtype)
