"""Summaries of JAX arrays, by one compiled reduction that is queued behind the step.

Nothing is copied to the host or exported, so the next step can be dispatched at once, and may
donate the arrays. A sharded array is reduced where it lies, and every process gets the result.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..adapters.jax.arrays import is_in_host_memory
from ..adapters.jax.reduction import standard_promotion, widest_float
from .summaries import Part, Summary


@functools.partial(jax.jit, static_argnames="means")
def _reduce(arrays: list[jax.Array], *, means: bool) -> jax.Array:
    """Return a row for each array: its peak, its norm and its mean."""
    rows = []
    with standard_promotion():
        for x in arrays:
            wide = x.astype(jnp.float64 if x.dtype == jnp.float64 else jnp.float32)
            mean = wide.mean() if means or x.size == 1 else jnp.nan
            figures = jnp.abs(wide).max(), jnp.sqrt(jnp.square(wide).sum()), mean
            rows.append(jnp.stack([jnp.asarray(one, widest_float()) for one in figures]))
    return jnp.stack(rows)


class _Reduced(Part):
    def __init__(self, arrays: dict[str, jax.Array], *, means: bool) -> None:
        self._described = [(name, x.dtype.name, x.size) for name, x in arrays.items()]
        # Without these, `watch` or JAX's own checker would report the reduction of a NaN.
        with jax.core.eval_context(), jax.debug_nans(False), jax.debug_infs(False):
            self._rows = _reduce(list(arrays.values()), means=means)

    def is_ready(self) -> bool:
        return bool(self._rows.is_ready())

    def read(self) -> dict[str, Summary]:
        with jax.transfer_guard_device_to_host("allow"):
            rows = np.asarray(self._rows.addressable_data(0)).tolist()
        pairs = zip(self._described, rows, strict=True)
        return {name: Summary.of_figures(dtype, size, *row) for (name, dtype, size), row in pairs}


def start(arrays: Mapping[str, Any], *, means: bool) -> tuple[list[Part], dict[str, Any]]:
    """Begin to read the real JAX arrays among `arrays`. Return the others too."""
    groups: dict[object, dict[str, jax.Array]] = {}
    others = {}
    for name, x in arrays.items():
        if _is_reducible(x):
            # The arguments of one compiled function must be on the same devices, in one order.
            sharding = x.sharding
            groups.setdefault(getattr(sharding, "mesh", sharding), {})[name] = x
        else:
            others[name] = x
    return [_Reduced(group, means=means) for group in groups.values()], others


def _is_reducible(x: Any) -> bool:
    if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer) or x.is_deleted():
        return False
    if x.dtype == jnp.float64 and widest_float() != jnp.float64:
        return False  # it was made while x64 was on, and would now be rounded
    return bool(x.size and _is_real(x.dtype) and not is_in_host_memory(x))


@functools.cache
def _is_real(dtype: Any) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))


def has_peers() -> bool:
    """Whether this is one of several JAX processes."""
    return bool(jax.distributed.is_initialized() and jax.process_count() > 1)
