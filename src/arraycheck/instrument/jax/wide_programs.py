"""A jaxpr in a wider type, as a function that JAX can compile.

Each equation is bound again on wider operands, with the dtypes in its parameters replaced. Control
flow is built anew with `lax`, so a loop in float64 ends when float64 says that it should. All of
this needs x64 to be on.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive

from ...adapters.jax import private
from ..widening import CannotRunError, widened
from . import equations
from .equations import AnyJaxpr

# These work on a float's bits, or on its neighbours, so they keep the program's own dtypes.
_ON_BITS = frozenset({"bitcast_convert_type", "nextafter"})


class Rearrangement(NamedTuple):
    """A function of ours that moves elements, and takes the place of a primitive."""

    name: str
    function: Callable[..., list[Any]]


def wide_dtype(dtype: Any, target: str | None) -> Any:
    """Return the dtype that takes the place of one at a target. That of a random key stays."""
    return jnp.dtype(widened(dtype.name, target)) if isinstance(dtype, np.dtype) else dtype


def as_dtype(x: Any, dtype: Any) -> Any:
    """Return an array, or a number of any kind, as an array of a dtype."""
    if isinstance(x, jax.Array):
        return x if x.dtype == dtype else lax.convert_element_type(x, dtype)
    return np.asarray(x, dtype) if isinstance(dtype, np.dtype) else x


def is_random(program: AnyJaxpr) -> bool:
    """Whether a jaxpr is of a function of `jax.random`, whose draws depend on the dtype."""
    return private.is_in_random_module(equations.open_jaxpr(program)[0])


def evaluate(program: AnyJaxpr, target: str | None, *operands: Any) -> list[Any]:
    """Evaluate a jaxpr at a target."""
    jaxpr, consts = equations.open_jaxpr(program)
    bound = zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *operands], strict=True)
    env = {var: as_dtype(x, _dtype_of(var, target)) for var, x in bound}

    def read(var: Any) -> Any:
        return as_dtype(var.val, _dtype_of(var, target)) if isinstance(var, Literal) else env[var]

    for eqn in jaxpr.eqns:
        inputs = list(map(read, eqn.invars))
        with private.settings_of(eqn):
            if _keeps_dtypes(eqn.primitive, eqn.params):
                own = [as_dtype(x, v.aval.dtype) for x, v in zip(inputs, eqn.invars, strict=True)]
                outputs = apply(eqn.primitive, eqn.params, None, *own)
            else:
                outputs = apply(eqn.primitive, eqn.params, target, *inputs)
        for var, x in zip(eqn.outvars, outputs, strict=True):
            env[var] = as_dtype(x, _dtype_of(var, target))
    return list(map(read, jaxpr.outvars))


def _dtype_of(var: Any, target: str | None) -> Any:
    return wide_dtype(getattr(var.aval, "dtype", None), target)


def _keeps_dtypes(primitive: Primitive, params: dict[str, Any]) -> bool:
    return primitive.name in _ON_BITS or (primitive.name == "jit" and is_random(params["jaxpr"]))


def apply(
    primitive: Primitive, params: dict[str, Any], target: str | None, *operands: Any
) -> list[Any]:
    """Bind a primitive at a target, on operands that have been cast already."""
    if isinstance(primitive, Rearrangement):
        return primitive.function(*operands)
    op = primitive.name
    if equations.why_opaque(op) and target is not None:
        msg = f"{op} runs code that cannot be given another dtype"
        raise CannotRunError(msg)
    if op in equations.CALLS:
        program, given = equations.callee(op, params, operands)
        return evaluate(program, None if is_random(program) else target, *given)
    if op in _CONTROL_FLOW:
        return list(_CONTROL_FLOW[op](params, target, operands))
    if op == "reduce_precision" and target is not None:
        return list(operands)
    if target is not None and op not in _ON_BITS:
        params = {key: _widen_parameter(x, target) for key, x in params.items()}
        if op == "dot_general" and not isinstance(params["precision"], tuple):
            params["precision"] = None  # an algorithm names the dtypes that it works in
    return equations.bind(primitive, private.params_for_bind(primitive, params), operands)


def _widen_parameter(x: Any, target: str) -> Any:
    """Widen a dtype, or the jaxpr by which an operation such as `scatter` combines elements."""
    if not isinstance(x, (Jaxpr, ClosedJaxpr)):
        return wide_dtype(x, target)
    jaxpr, _ = equations.open_jaxpr(x)
    shapes = [jax.ShapeDtypeStruct(v.aval.shape, _dtype_of(v, target)) for v in jaxpr.invars]
    traced = jax.make_jaxpr(functools.partial(evaluate, x, target))(*shapes)
    return equations.closed_like(x, *equations.open_jaxpr(traced))


def split(operands: Sequence[Any], *lengths: int) -> list[list[Any]]:
    """Cut off parts of these lengths. The rest is the last part."""
    cuts = [0, *itertools.accumulate(lengths), len(operands)]
    return [list(operands[start:end]) for start, end in itertools.pairwise(cuts)]


def _scan(params: dict[str, Any], target: str | None, operands: Sequence[Any]) -> list[Any]:
    consts, carry, rows = split(operands, *private.scan_layout(params))

    def body(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = evaluate(params["jaxpr"], target, *consts, *carry, *row)
        return outputs[: len(carry)], outputs[len(carry) :]

    carry, stacked = lax.scan(body, carry, rows, params["length"], params["reverse"])
    return [*carry, *stacked]


def _while(params: dict[str, Any], target: str | None, operands: Sequence[Any]) -> list[Any]:
    tested, consts, carry = split(operands, params["cond_nconsts"], params["body_nconsts"])

    def test(carry: list[Any]) -> Any:
        return evaluate(params["cond_jaxpr"], target, *tested, *carry)[0]

    def body(carry: list[Any]) -> list[Any]:
        return unless_done(
            test(carry), evaluate(params["body_jaxpr"], target, *consts, *carry), carry
        )

    return list(lax.while_loop(lambda carry: jnp.any(test(carry)), body, carry))


def unless_done(goes_on: Any, new: list[Any], old: list[Any]) -> list[Any]:
    """Keep the old values in the lanes of a `while_loop` under `vmap` that have ended."""
    if not np.ndim(goes_on):
        return new
    axes = tuple(range(goes_on.ndim))
    return [
        lax.select(lax.broadcast_in_dim(goes_on, x.shape, axes), x, y)
        for x, y in zip(new, old, strict=True)
    ]


def _cond(params: dict[str, Any], target: str | None, operands: Sequence[Any]) -> list[Any]:
    branches = [functools.partial(evaluate, branch, target) for branch in params["branches"]]
    index, *given = operands
    if (chosen := branch_for_platform(params)) is not None:
        return branches[chosen](*given)
    return list(lax.switch(index, branches, *given))


def branch_for_platform(params: dict[str, Any]) -> int | None:
    """Return the branch that `lax.platform_dependent` takes here, or None for any other `cond`."""
    names = {jax.default_backend(), *(("cuda", "rocm") if jax.default_backend() == "gpu" else ())}
    platforms = enumerate(params.get("branches_platforms") or ())
    return next((i for i, own in platforms if own is None or names.intersection(own)), None)


def _shard_map(params: dict[str, Any], target: str | None, operands: Sequence[Any]) -> list[Any]:
    def body(*shards: Any) -> tuple[Any, ...]:
        return tuple(evaluate(params["jaxpr"], target, *shards))

    specs = {key: tuple(params[key]) for key in ("in_specs", "out_specs")}
    mapped = jax.shard_map(body, mesh=params["mesh"], check_vma=params["check_vma"], **specs)
    return list(mapped(*operands))


_CONTROL_FLOW = {"scan": _scan, "while": _while, "cond": _cond, "shard_map": _shard_map}
