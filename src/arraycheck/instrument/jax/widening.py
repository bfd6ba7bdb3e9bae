"""Running JAX's primitives, and whole compiled programs, in a wider type.

x64 is turned on for this thread only while arraycheck's own operations run. The user's function is
never called or traced under it.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from ...adapters.jax import private
from ...tracing import values
from ...tracing.frames import OpContext
from ...tracing.hooks import OpCall
from ..widening import Contents, Recipe, Reporter, Widener, is_float
from . import effects, equations, unrolling, wide_programs
from .hooks import HOOKS
from .wide_programs import as_dtype, wide_dtype

_KEEP_ELEMENTS_APART = equations.ELEMENTWISE | equations.MOVES | set("eq ge gt le lt ne".split())

# By a jitted function's jaxpr: what it does, and its compiled forms by target. Neither refers to
# the jaxpr strongly, so both go when the program drops the function.
_contents: weakref.WeakKeyDictionary[Any, Contents] = weakref.WeakKeyDictionary()
_compiled: weakref.WeakKeyDictionary[Any, dict[str | None, Any]] = weakref.WeakKeyDictionary()


class JaxWidener(Widener):
    """JAX's widener. Some of the values that it handles are NumPy arrays, as operands may be."""

    hooks = HOOKS
    kinks = {"select_and_scatter_add": 1}  # noqa: RUF012

    def cast(self, x: Any, dtype: str, *, copy: bool = False) -> Any:
        return as_dtype(x, jnp.dtype(dtype)) if is_float(dtype) else x

    def run(self, recipe: Recipe, operands: Sequence[Any], target: str | None) -> list[Any]:
        if recipe.invocation is None:  # it only makes an array of its operand
            dtype = recipe.dtypes[0]
            if isinstance(operands[0], jax.Array) and not is_float(dtype):
                return [operands[0]]
            return [jnp.asarray(operands[0], dtype and wide_dtype(jnp.dtype(dtype), target))]
        primitive, params, arrays = _arguments(recipe, operands, target)
        if primitive.name == "jit":
            outputs = _compile(params["jaxpr"], target)(*arrays)
        else:
            params = effects.without_callbacks(params)
            outputs = unrolling.apply(primitive, params, target, *arrays)
        return list(outputs)

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        with (
            jax.core.eval_context(),
            jax.enable_x64(True),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard("allow"),
            values.quietly(),
        ):
            yield

    def element(self, x: Any, index: tuple[int, ...]) -> Any:
        return super().element(HOOKS.to_host(x), index)

    def existing_arrays(self) -> list[Any]:
        return list(jax.live_arrays())

    def refusal(self, call: OpCall) -> str | None:
        if call.invocation is None:
            return None
        params = effects.without_callbacks(call.invocation(call.operands).kwargs)
        effect = effects.lasting_effect(call.op, params, call.operands)
        return None if effect is None else f"it {effect}"

    def contents(self, call: OpCall) -> Contents | None:
        if call.invocation is None or call.op not in equations.PROGRAMS:
            return None
        params = call.invocation(call.operands).kwargs
        found = []
        for jaxpr in jaxprs_in_params(params):
            if jaxpr not in _contents:
                _contents[jaxpr] = _read(jaxpr)
            found.append(_contents[jaxpr])
        return _merged(found)._replace(can_expand=unrolling.can_unroll(call.op, params))

    def expand(
        self, recipe: Recipe, operands: Sequence[Any], where: OpContext, report: Reporter
    ) -> list[Any]:
        primitive, params, arrays = _arguments(recipe, operands, None)
        if primitive.name == "jit":
            where = where._replace(derivative_of=params["name"].lstrip("_"))
        unroller = unrolling.Unroller(HOOKS, where, report)
        return unroller.call(primitive, effects.without_callbacks(params), arrays)


def _arguments(
    recipe: Recipe, operands: Sequence[Any], target: str | None
) -> tuple[Any, dict[str, Any], list[Any]]:
    """Return the primitive, its parameters, and its operands with the dtypes that it expects."""
    assert recipe.invocation is not None
    primitive, pairs, params = recipe.invocation(operands)
    arrays = []
    for x, dtype in pairs:
        if dtype is not None and not (type(x) is np.ndarray and x.dtype == dtype and not target):
            x = as_dtype(x, wide_dtype(dtype, target))
        arrays.append(x)
    return primitive, params, arrays


def _compile(program: equations.AnyJaxpr, target: str | None) -> Callable[..., list[Any]]:
    compiled = _compiled.setdefault(program, {})
    if target not in compiled:
        quiet = effects.without_callbacks({"jaxpr": equations.copied(program)})["jaxpr"]
        compiled[target] = jax.jit(functools.partial(_call, quiet, target))
    return compiled[target]  # type: ignore[no-any-return]


def _call(program: equations.AnyJaxpr, target: str | None, *operands: Any) -> list[Any]:
    if not wide_programs.is_random(program):
        return wide_programs.evaluate(program, target, *operands)
    outputs = wide_programs.evaluate(program, None, *operands)
    return [as_dtype(x, wide_dtype(x.dtype, target)) for x in outputs]


def _read(jaxpr: Jaxpr) -> Contents:
    found: list[Contents] = []
    gradients: set[int] = set()
    for eqn in jaxpr.eqns:
        op = eqn.primitive.name
        dtypes = frozenset(v.aval.dtype.name for v in eqn.outvars if equations.is_inexact(v.aval))
        mixes = op not in _KEEP_ELEMENTS_APART and op not in equations.CALLS
        is_backward = private.is_transposed(str(eqn.source_info.name_stack))
        if is_backward:
            gradients.update(map(id, eqn.outvars))
        found.append(Contents(dtypes, mixes, is_backward))
        found += map(_read, jaxprs_in_params(eqn.params))
    slots = frozenset(slot for slot, var in enumerate(jaxpr.outvars) if id(var) in gradients)
    return _merged(found)._replace(gradients=slots)


def _merged(parts: list[Contents]) -> Contents:
    if len(parts) == 1:
        return parts[0]
    return Contents(
        frozenset().union(*(part.dtypes for part in parts)),
        any(part.mixes_elements for part in parts),
        any(part.differentiates for part in parts),
    )


WIDENER = JaxWidener()
