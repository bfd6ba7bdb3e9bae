"""Running a compiled program one equation at a time, and reporting each.

A program is compared with float64 whole, compiled. Only if it turns out to be inaccurate is it
taken apart here, loops and all, so that the error can be followed through it. Unlike the
interpreter of `locate`, which passes over what is finite, this reports every equation.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, Primitive

from ...adapters.jax import private
from ...tracing.frames import OpContext
from ...tracing.hooks import Hooks
from ..widening import BRANCH, Reporter, is_float
from . import equations, wide_programs
from .calls import repeatable_call
from .equations import AnyJaxpr, EquationContext
from .wide_programs import Rearrangement, as_dtype, split


def _unstack(x: Any) -> list[Any]:
    if not equations.holds_numbers(x):  # random keys
        return list(x)
    rows = np.asarray(x)
    return [rows[i, ...] for i in range(len(rows))]


def _stack(*rows: Any) -> list[Any]:
    return [jnp.asarray(np.stack(rows)) if equations.holds_numbers(rows[0]) else jnp.stack(rows)]


# A loop's rows are taken apart and put together on the host. XLA would take long to compile an
# operation with thousands of operands.
_UNSTACK = Rearrangement("unstack", _unstack)
_STACK = Rearrangement("stack", _stack)
_BRANCH = Rearrangement(BRANCH, lambda test: [np.array(test)])
_UNLESS_DONE = Rearrangement(
    "select_n", lambda goes_on, new, old: wide_programs.unless_done(goes_on, [new], [old])
)


_UFUNCS = {"add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply}
_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal
_MAX_ON_HOST = 64  # elements


def apply(primitive: Any, params: dict[str, Any], target: str | None, *operands: Any) -> list[Any]:
    """Run one primitive. NumPy does small sums and products, which it rounds alike, much faster."""
    ufunc = _UFUNCS.get(primitive.name)
    if ufunc and not params.get("out_dtype") and all(x.size <= _MAX_ON_HOST for x in operands):
        x = np.asarray(ufunc(*map(np.asarray, operands)))
        # XLA may flush subnormal numbers to zero.
        if is_float(x.dtype.name) and not ((x != 0) & (abs(x) < _SMALLEST_NORMAL)).any():
            return [x]
    return wide_programs.apply(primitive, params, target, *operands)


def can_unroll(op: str, params: dict[str, Any]) -> bool:
    """Whether a primitive is a program that is taken apart."""
    if op == "jit" and wide_programs.is_random(params["jaxpr"]):
        return False
    return op in equations.PROGRAMS and op != "shard_map"


class Unroller:
    """Takes apart one call of a program. `caller` is the context of that call."""

    def __init__(self, hooks: Hooks, caller: OpContext, report: Reporter) -> None:
        self._hooks, self._caller, self._report = hooks, caller, report
        # Reading an equation's stack takes longer than running it, and a loop repeats it.
        self._contexts: dict[tuple[int, int], tuple[EquationContext, OpContext]] = {}
        self._iteration = caller.iteration

    def call(self, primitive: Primitive, params: dict[str, Any], operands: list[Any]) -> list[Any]:
        """Run the program, and return its outputs."""
        context = EquationContext(self._caller.frames, "", function=self._caller.derivative_of)
        return self._apply(primitive, params, operands, context, self._caller)

    def _evaluate(
        self, program: AnyJaxpr, operands: Sequence[Any], outer: EquationContext
    ) -> list[Any]:
        jaxpr, consts = equations.open_jaxpr(program)
        bound = zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *operands], strict=True)
        env = {var: _with_dtype(x, var) for var, x in bound}

        def read(var: Any) -> Any:
            return _with_dtype(var.val, var) if isinstance(var, Literal) else env[var]

        for eqn in jaxpr.eqns:
            key = id(eqn), id(outer)
            if key not in self._contexts:
                context = outer.within(eqn.source_info, jaxpr)
                if eqn.primitive.name == "jit":
                    context = context.calling(eqn.params)
                self._contexts[key] = context, self._under_caller(context.where())
            inputs = list(map(read, eqn.invars))
            outputs = self._apply(eqn.primitive, eqn.params, inputs, *self._contexts[key])
            env.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _under_caller(self, where: OpContext) -> OpContext:
        """Add what the name stack of the call said: a jaxpr does not know how it is being used."""
        caller = self._caller
        return where._replace(
            phase="backward" if "backward" in (where.phase, caller.phase) else "forward",
            scope="/".join(filter(None, [caller.scope, where.scope])),
            linearized=where.linearized or caller.linearized,
        )

    def _apply(
        self,
        primitive: Primitive,
        params: dict[str, Any],
        operands: list[Any],
        context: EquationContext,
        where: OpContext,
    ) -> list[Any]:
        op = primitive.name
        if not can_unroll(op, params):
            return self._bind(primitive, params, operands, where)
        if op == "scan":
            return self._scan(params, operands, context, where)
        if op == "while":
            return self._while(params, operands, context, where)
        if op == "cond":
            chosen = wide_programs.branch_for_platform(params)
            if chosen is None:
                chosen = int(self._bind(_BRANCH, {}, operands[:1], where)[0])
            return self._evaluate(params["branches"][chosen], operands[1:], context)
        return self._evaluate(*equations.callee(op, params, operands), context)

    def _bind(
        self, primitive: Any, params: dict[str, Any], operands: list[Any], where: OpContext
    ) -> list[Any]:
        outputs = apply(primitive, params, None, *operands)
        where = where._replace(iteration=self._iteration)
        call = repeatable_call(self._hooks, primitive, params, operands, lambda: where)
        call.operands = operands  # with no scalar taken for a literal
        given = set(map(id, operands))
        new = [None if id(x) in given else x for x in outputs]
        self._report(call, new)
        return outputs

    def _scan(
        self, params: dict[str, Any], operands: list[Any], context: EquationContext, at: OpContext
    ) -> list[Any]:
        consts, carry, stacked = split(operands, *private.scan_layout(params))
        length, outer = params["length"], self._iteration
        if not length:
            return wide_programs.apply(lax.scan_p, params, None, *operands)
        columns = [self._bind(_UNSTACK, {}, [x], at) for x in stacked]
        rows: list[Any] = [None] * length
        for count, i in enumerate(reversed(range(length)) if params["reverse"] else range(length)):
            self._iteration = (*outer, count)
            given = [*consts, *carry, *(column[i] for column in columns)]
            carry, rows[i] = split(self._evaluate(params["jaxpr"], given, context), len(carry))
        self._iteration = outer
        by_output = zip(*rows, strict=True)
        return [*carry, *(self._bind(_STACK, {}, list(xs), at)[0] for xs in by_output)]

    def _while(
        self, params: dict[str, Any], operands: list[Any], context: EquationContext, at: OpContext
    ) -> list[Any]:
        tested, consts, carry = split(operands, params["cond_nconsts"], params["body_nconsts"])
        outer, count = self._iteration, 0
        while True:
            self._iteration = (*outer, count)
            (goes_on,) = self._evaluate(params["cond_jaxpr"], [*tested, *carry], context)
            if not self._bind(_BRANCH, {}, [goes_on], at)[0].any():
                self._iteration = outer
                return carry
            new = self._evaluate(params["body_jaxpr"], [*consts, *carry], context)
            if np.ndim(goes_on):
                pairs = zip(new, carry, strict=True)
                new = [self._bind(_UNLESS_DONE, {}, [goes_on, *pair], at)[0] for pair in pairs]
            carry, count = new, count + 1


def _with_dtype(x: Any, var: Any) -> Any:
    """Give a literal its dtype. An array is left as it is, since it is known by its identity."""
    dtype = getattr(var.aval, "dtype", None)
    is_array = isinstance(x, jax.Array) or type(x) is np.ndarray
    return x if is_array and x.dtype == dtype else as_dtype(x, dtype)
