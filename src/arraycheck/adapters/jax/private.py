"""What JAX has no public way to do. tests/adapters/test_jax_private.py pins each use.

Here are JAX's undocumented attributes, the names of its functions that are looked for on the stack,
the names of classes that it does not export, and the wording of its errors. Most would break
silently if JAX changed them, so each has a canary test. The names and parameters of primitives,
which any printed jaxpr shows, are in `instrument.jax.equations`.

Two rules hold for this module. `arrays` must not import it, because that also serves versions of
JAX that are too old for what is here. And it must not bind the user's primitives: `watch` takes an
operation with a frame of `adapters` on its stack for part of a check, and passes over it.
"""

import contextlib
import re
import sys
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, new_jaxpr_eqn
from jax.interpreters.mlir import LoweringRuleContext

_Frame = tuple[CodeType, int]  # code, and the offset of its running instruction

_TRANSFORM = re.compile(r"\b\w+\(|\)")
_NOT_SCOPES = ("", "checkpoint", "rematted_computation")
_RANDOM_FILES = str(Path(jax.__file__).parent / "_src" / "random")  # a module, or a package


class TransparentTrace(jax.core.Trace):  # type: ignore[misc]
    """A trace that changes no value, and that JAX and Flax should therefore not notice."""

    def __init__(self, parent: jax.core.Trace) -> None:
        self.parent = parent
        super().__init__()
        self.requires_low = parent.requires_low

    # JAX identifies the current trace by this attribute, for two purposes.
    #
    # It is in the key of the cache of jitted calls. If each instance had its own, every watched
    # call would add an entry, slowing all later ones and pushing out the program's own. So all
    # instances share one.
    #
    # Flax NNX reads it through `get_opaque_trace_state`, and refuses to update a variable under
    # another trace than the one that it was made under. That caller gets the parent's.
    @property
    def _weakref(self) -> Any:
        if sys._getframe(1).f_code.co_name != "get_opaque_trace_state":
            return weakref.ref(TransparentTrace)
        trace = self.parent
        while isinstance(trace, TransparentTrace):
            trace = trace.parent
        return trace._weakref

    @_weakref.setter
    def _weakref(self, reference: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parent, name)


# An exception in a callback crosses XLA as text. What comes out is a new exception, with the
# printed traceback in its message and no reference to the original.


def wraps_exception_of(wrapper: Exception, kind: type[BaseException]) -> bool:
    """Whether JAX raised `wrapper` because a callback raised an exception of class `kind`.

    This serves for exceptions that we cannot record as they are raised: Ctrl-C may land in JAX's
    own code around a callback, and a check may fail in a callback of the user's.
    """
    return isinstance(wrapper, jax.errors.JaxRuntimeError) and f"\n{kind.__name__}" in str(wrapper)


def find_wrapped(wrapper: Exception, messages: Sequence[str]) -> int | None:
    """Given the messages of exceptions that callbacks raised, return which one `wrapper` is for."""
    # The fast path of a jitted call turns XLA's status into a ValueError.
    if not messages or not isinstance(wrapper, (jax.errors.JaxRuntimeError, ValueError)):
        return None
    text = str(wrapper)
    return next((i for i, message in enumerate(messages) if message in text), None)


def is_dispatch(frame: FrameType) -> bool:
    """Whether a frame is the one from which JAX launches a compiled program that has effects."""
    return frame.f_code.co_qualname == "ExecuteReplicated.__call__"


def inside_backward_pass(stack: Sequence[_Frame]) -> Sequence[_Frame]:
    """Return the frames that JAX's backward pass has called, if any. Innermost come first."""
    for depth, (code, _) in enumerate(stack):
        if code.co_name.startswith("backward_pass"):
            return stack[:depth]
    return ()


def calls_custom_vjp(stack: Iterable[_Frame]) -> bool:
    """Whether one of the frames is the call of a `jax.custom_vjp` function."""
    return any(code.co_qualname == "custom_vjp.__call__" for code, _ in stack)


def frames_of(source_info: Any) -> list[_Frame]:
    """Return the stack that JAX recorded for an equation, innermost frame first."""
    if source_info.traceback is None:
        return []
    return list(zip(*source_info.traceback.raw_frames(), strict=True))


class NameStack(NamedTuple):
    """What JAX's name stack, such as ``transpose(jvp(encoder))/attn``, says of an equation."""

    backward: bool
    linearized: bool  # it is under differentiation, in either pass
    scope: str  # the named scopes alone: ``encoder/attn``


def parse_name_stack(names: str) -> NameStack:
    """Read a printed name stack."""
    # `remat` runs the forward pass again inside the backward one, so the innermost name decides.
    backward = names.rfind("transpose(") > names.rfind("rematted_computation")
    pieces = _TRANSFORM.sub("", names).split("/")
    # `einsum` opens a scope that is named after its subscripts.
    scope = "/".join(piece for piece in pieces if piece not in _NOT_SCOPES and "->" not in piece)
    return NameStack(backward, "jvp(" in names, scope)


def is_transposed(names: str) -> bool:
    """Whether a name stack lies anywhere inside a backward pass, even in what `remat` repeats."""
    return "transpose(" in names


def defining_file(jaxpr: Jaxpr) -> str | None:
    """Return the file of the function that a jaxpr was traced from."""
    return jaxpr.debug_info.func_filename  # type: ignore[no-any-return]


def is_in_random_module(jaxpr: Jaxpr) -> bool:
    """Whether a jaxpr was traced from a function of `jax.random`."""
    return (defining_file(jaxpr) or "").startswith(_RANDOM_FILES)


def settings_of(eqn: JaxprEqn) -> contextlib.AbstractContextManager[Any]:
    """Return a context that restores the settings, such as the mesh, that `eqn` was traced with."""
    return eqn.ctx.manager  # type: ignore[no-any-return]


def equation_beside(neighbor: JaxprEqn, *fields: Any) -> JaxprEqn:
    """Return ``new_jaxpr_eqn(*fields)``, with the source line and the settings of `neighbor`."""
    return new_jaxpr_eqn(*fields, neighbor.source_info, neighbor.ctx)


def with_leaves(flat_tree: Any, leaves: Sequence[jax.Array]) -> Any:
    """Put other arrays into the flat tree that binding `shard_map` returns."""
    return flat_tree.update(leaves)


def params_for_bind(primitive: Primitive, params: dict[str, Any]) -> dict[str, Any]:
    """Convert the parameters of an equation to those that its primitive's `bind` takes."""
    return primitive.get_bind_params(params)  # type: ignore[no-any-return]


def scan_layout(params: dict[str, Any]) -> tuple[int, int]:
    """Return how many constants and carries a scan has."""
    if "num_carry" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()  # from JAX 0.11 on
    return len(consts), len(carry)


def is_unconstrained(params: dict[str, Any]) -> bool:
    """Whether a call leaves placement, layout and the compiler's options as they come."""
    keys = ("in_shardings", "out_shardings", "in_layouts", "out_layouts")
    given = {type(value).__name__ for key in keys for value in params.get(key, ())}
    return given <= {"UnspecifiedValue", "NoneType"} and not params.get("compiler_options_kvs")


def function_of_callback(params: dict[str, Any]) -> Any:
    """Return what a `pure_callback` calls: a function from its operands to a list of outputs."""
    return params["callback"]


def is_ref(x: Any) -> bool:
    """Whether `x` is a `jax.Ref`, or the abstract value of one."""
    return hasattr(x, "inner_aval") or (not isinstance(x, jax.Array) and isinstance(x, jax.Ref))


def is_io_effect(effect: object) -> bool:
    """Whether an effect of a jaxpr is that of an `io_callback`, ordered or not."""
    return "IOEffect" in type(effect).__name__


def is_write_effect(effect: object) -> bool:
    """Whether an effect of a jaxpr is a write to a `jax.Ref`."""
    return type(effect).__name__ in ("WriteEffect", "AccumEffect")


def platforms(ctx: LoweringRuleContext) -> tuple[str, ...]:
    """Return the platforms that a program is being compiled for."""
    return tuple(ctx.module_context.platforms)


def device_count(ctx: LoweringRuleContext) -> int | None:
    """Return how many devices a program is being compiled for, or None inside `shard_map`."""
    return getattr(ctx.module_context.axis_context, "num_devices", None)


def is_in_shard_map(ctx: LoweringRuleContext) -> bool:
    """Whether what is being compiled is the body of a `shard_map`."""
    return hasattr(ctx.module_context.axis_context, "manual_axes")


def may_donate(jitted: Any) -> bool:
    """Whether a jitted function was asked to donate any argument. If that is not known, it may."""
    info = getattr(jitted, "_jit_info", None)
    return info is None or bool(info.donate_argnums or info.donate_argnames)
