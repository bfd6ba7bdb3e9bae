"""Describing a JAX primitive that has run on values as an `OpCall`, for a listener."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive

from ...tracing.frames import OpContext
from ...tracing.hooks import Hooks, Invocation, Listener, OpCall, OpKind
from .equations import ELEMENTWISE, MOVES, SELECTS, bind, is_inexact, why_opaque, without_donation

Run = Callable[[Sequence[Any]], list[Any]]  # runs an operation: from its operands to its outputs

# By these, a Python number or a NumPy array becomes a JAX array.
_CONVERSIONS = ("convert_element_type", "device_put", "stage")


def call_of(
    hooks: Hooks, op: str, run: Run | None, operands: Sequence[Any], where: Callable[[], OpContext]
) -> OpCall:
    """Describe a primitive. `run` is None if it cannot be run again.

    A floating-point scalar that is not a JAX array is given to the listener as a Python number,
    which is how listeners recognize a literal. It gets its dtype back for a rerun.
    """
    dtypes = {i: jax.typeof(x).dtype for i, x in enumerate(operands) if is_constant(x)}
    as_numbers = [np.asarray(x).item() if i in dtypes else x for i, x in enumerate(operands)]
    if op.startswith("empty"):
        kind = OpKind.RESERVES
    elif op in (*_CONVERSIONS, "broadcast_in_dim") and len(dtypes) == len(operands):
        kind = OpKind.FILLS
    elif op in _CONVERSIONS and not isinstance(operands[0], jax.Array):
        kind = OpKind.IMPORTS
    elif op in MOVES:
        kind = OpKind.EXTRACTS
    elif op in SELECTS or op == "convert_element_type":
        kind = OpKind.MOVES
    else:
        kind = OpKind.COMPUTES
    rerun = functools.partial(_rerun, run, dtypes)
    return OpCall(
        hooks,
        op,
        kind,
        as_numbers,
        rerun,
        where,
        elementwise=op in ELEMENTWISE,
        opaque=why_opaque(op),
    )


def report_whole(
    hooks: Hooks,
    listener: Listener,
    primitive: Primitive,
    params: dict[str, Any],
    operands: Sequence[Any],
    where: Callable[[], OpContext],
) -> list[Any]:
    """Run a primitive and report it with its `invocation`, without looking into its programs.

    The listener may run it again later, so no operand is donated.
    """
    params = without_donation(params)
    outputs = bind(primitive, params, operands)
    try:
        given = set(map(id, operands))
        new = [x if isinstance(x, jax.Array) and id(x) not in given else None for x in outputs]
        listener.after(repeatable_call(hooks, primitive, params, operands, where), new)
    except Exception as error:
        listener.failed(primitive.name, error)
    return outputs


def repeatable_call(
    hooks: Hooks,
    primitive: Primitive,
    params: dict[str, Any],
    operands: Sequence[Any],
    where: Callable[[], OpContext],
) -> OpCall:
    """Describe a primitive, with an `invocation` whose arguments are pairs of operand and dtype.

    The dtype is None for a JAX array. A number or a NumPy array gets its own from the x64 setting,
    which may differ by the time that the primitive is run again.
    """
    call = call_of(hooks, primitive.name, None, operands, where)
    dtypes = [None if isinstance(x, jax.Array) else jax.typeof(x).dtype for x in operands]
    call.invocation = functools.partial(_invocation, primitive, params, dtypes)
    return call


def _invocation(
    primitive: Primitive, params: dict[str, Any], dtypes: list[Any], operands: Sequence[Any]
) -> Invocation:
    return Invocation(primitive, list(zip(operands, dtypes, strict=True)), params)


def is_constant(x: Any) -> bool:
    """Whether `x` is a floating-point scalar that the program gave as a number."""
    if isinstance(x, jax.Array):
        return False
    return isinstance(x, (float, complex)) or (is_inexact(x) and not x.shape)


def _rerun(run: Run | None, dtypes: dict[int, Any], operands: Sequence[Any]) -> list[Any]:
    if run is None:
        msg = "this operation cannot be run again"
        raise RuntimeError(msg)
    return run([np.asarray(x, dtypes[i]) if i in dtypes else x for i, x in enumerate(operands)])
