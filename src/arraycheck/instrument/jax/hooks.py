"""JAX's part in tracing: a trace with no tracers of its own, which sees every primitive bound.

JAX hands every primitive to the current trace. `_ListeningTrace` makes itself current, and binds
each primitive under the trace that was current before, its parent. It wraps no value, so the
program sees the same arrays as without it. Transformations inside the traced function, such as
`jax.grad`, lie above it, and it sees the primitives that they turn into.

What it can do depends on the parent. If that evaluates primitives (`has_values`), outputs can be
read at once. Otherwise the function is being traced, as under an outer `jax.jit`, and outputs are
tracers: `watch` adds its checks to the function, and the tape records nothing.

Unlike the other libraries' hooks, these tell the two listeners apart, because each has its own way
into a compiled program: see the subpackages `watch` and `locate`.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, set_current_trace, take_current_trace

from ...adapters.jax import private
from ...adapters.jax.arrays import host_copy, is_on_accelerator
from ...core.blocks import HostArray
from ...core.undo import Undo
from ...tracing.frames import OpContext
from ...tracing.hooks import Hooks, Listener, MemoryLayout
from ...tracing.locate.tape import Tape
from ...tracing.watch.listener import WatchListener
from ...tracing.watch.masks import Mark
from ..numpy import hooks
from . import delivery, effects, equations
from .calls import Run, call_of, report_whole
from .equations import EquationContext, bind
from .locate.inside import ProgramCall
from .locate.interpreter import record_multiprocess, record_program
from .watch.program import run_program, stage_check
from .watch.rewrite import is_literal_mask

_ONLY_OUTPUTS_CHECKED = "it runs on several processes, so only its outputs were checked"


class _ListeningTrace(private.TransparentTrace):
    """Binds each primitive under the parent trace, and tells one listener of it."""

    def __init__(self, parent: jax.core.Trace, listener: Listener) -> None:
        self.listener, self.is_stopped = listener, False
        super().__init__(parent)
        with jax.core.eval_context(), take_current_trace() as evaluating:
            self.has_values = parent is evaluating or getattr(parent, "has_values", False)

    def stop(self) -> None:
        """Stop listening, and stop being the current trace once those above it have stopped too."""
        self.is_stopped = True
        trace = _current_trace()
        while isinstance(trace, _ListeningTrace) and trace.is_stopped:
            trace = trace.parent
        set_current_trace(trace).__enter__()

    def stage_value(self, value: object) -> Any:
        """Make an array of a Python or NumPy value. To a listener, that is an operation too."""
        if isinstance(value, jax.Array) and self.has_values:
            return value
        with set_current_trace(self.parent):
            staged = self.parent.stage_value(value)
            try:
                if self.has_values and self._wants():
                    run = lambda xs: [jnp.asarray(xs[0])]  # noqa: E731
                    self.listener.after(call_of(HOOKS, "stage", run, [value], _where), [staged])
                elif isinstance(self.listener, WatchListener) and is_literal_mask(value):
                    self.listener.marks.put(HOOKS, staged, Mark.MASK)
            except Exception as error:
                self.listener.failed("stage", error)
        return staged

    def process_primitive(
        self, primitive: Primitive, operands: Sequence[Any], params: dict[str, Any], /
    ) -> Any:
        with set_current_trace(self.parent):
            outputs = self._process(primitive, operands, params)
        return outputs if primitive.multiple_results else outputs[0]

    def _process(
        self, primitive: Primitive, operands: Sequence[Any], params: dict[str, Any]
    ) -> list[Any]:
        op, listener = primitive.name, self.listener
        if op.startswith("arraycheck_") or not self._wants():
            return bind(primitive, params, operands)
        is_multiprocess = self.has_values and effects.spans_processes(params, operands)
        if isinstance(listener, Tape):
            return self._record(
                listener, primitive, params, operands, is_multiprocess=is_multiprocess
            )
        if listener.records_program:
            return report_whole(HOOKS, listener, primitive, params, operands, _where)
        assert isinstance(listener, WatchListener)
        run = functools.partial(bind, primitive, params)
        if is_multiprocess:
            # Any change to the program, or a second run, would have to be made by every process.
            if op in equations.PROGRAMS:
                listener.unreadable[f"the operations inside {op}"] = _ONLY_OUTPUTS_CHECKED
            return self._notify(op, None, (), run(operands))
        if op in equations.PROGRAMS:
            outputs = run_program(HOOKS, listener, primitive, params, operands, self.has_values)
            if outputs is not None:
                return outputs
        return self._notify(op, run, operands, run(operands))

    def _record(
        self,
        tape: Tape,
        primitive: Primitive,
        params: dict[str, Any],
        operands: Sequence[Any],
        *,
        is_multiprocess: bool,
    ) -> list[Any]:
        """Run a primitive, and put it on the tape."""
        op = primitive.name
        try:
            if (effect := effects.lasting_effect(op, params, operands)) is not None:
                tape.before_effect(effect)
            if op in equations.PROGRAMS and not is_multiprocess:
                # The search needs the operands afterwards, and a check must not end the run.
                params = params if tape.keeps_checks else effects.without_checks(params)
                params = equations.without_donation(params)
        except Exception as error:
            tape.failed(op, error)
        run = functools.partial(bind, primitive, params)
        is_program = op in equations.PROGRAMS and not is_multiprocess
        outputs = None
        try:
            outputs = run(operands)
            if is_program:
                jax.block_until_ready(outputs)
        except Exception as error:
            try:
                if is_program:
                    ProgramCall(HOOKS, tape, primitive, params, operands).note_raised(error)
            except Exception as fault:
                tape.failed(op, fault)
            if outputs is None:
                raise
            return outputs  # it ran asynchronously, and raises when the function reads these
        try:
            if is_multiprocess:
                record_multiprocess(HOOKS, tape, op, outputs)
            elif op in equations.PROGRAMS:
                record_program(HOOKS, tape, primitive, params, operands, outputs)
            else:
                self._notify(op, run, operands, outputs)
        except Exception as error:
            tape.failed(op, error)
        return outputs

    def _wants(self) -> bool:
        if self.is_stopped:
            return False
        if self.has_values:
            return self.listener.wants()
        # Called only to let the listener know that it has seen an operation. Whether the step is
        # watched is decided when the program runs.
        self.listener.wants()
        return isinstance(self.listener, WatchListener)

    def _notify(
        self, op: str, run: Run | None, operands: Sequence[Any], outputs: list[Any]
    ) -> list[Any]:
        """Tell the listener of a primitive that has been bound, and return the outputs to use."""
        listener = self.listener
        try:
            if not self.has_values:
                assert isinstance(listener, WatchListener)
                return stage_check(HOOKS, listener, op, run, operands, outputs)
            given = set(map(id, operands))
            new = [x if isinstance(x, jax.Array) and id(x) not in given else None for x in outputs]
            listener.after(call_of(HOOKS, op, run, operands, _where), new)
        except Exception as error:
            listener.failed(op, error)
        return outputs

    def _process_call(
        self, method: str, primitive: Primitive, function: Any, *rest: Any, **params: Any
    ) -> Any:
        """Handle a `custom_jvp` or `custom_vjp` function. The last of `rest` is its operands."""
        if self.has_values:
            # Nothing below will differentiate it, so the rule is not needed.
            with set_current_trace(self):
                return function.call_wrapped(*rest[-1])
        with set_current_trace(self.parent):
            outputs = getattr(self.parent, method)(primitive, function, *rest, **params)
            return (
                self._notify(primitive.name, None, rest[-1], outputs) if self._wants() else outputs
            )

    process_custom_jvp_call = functools.partialmethod(_process_call, "process_custom_jvp_call")
    process_custom_vjp_call = functools.partialmethod(_process_call, "process_custom_vjp_call")

    def process_call(self, *args: Any, **params: Any) -> Any:
        with set_current_trace(self.parent):
            return self.parent.process_call(*args, **params)

    def process_shard_map(
        self, primitive: Primitive, function: Any, operands: Sequence[Any], **params: Any
    ) -> Any:
        """Run it under `jit`, where its body becomes a jaxpr like any other."""

        def mapped(*operands: jax.Array) -> list[jax.Array]:
            results.append(primitive.bind(*operands, subfuns=(function,), **params))
            return list(results[0])

        results: list[Any] = []
        with set_current_trace(self):
            outputs = jax.jit(mapped)(*operands)
        return private.with_leaves(results[0], outputs)


def _current_trace() -> jax.core.Trace:
    with take_current_trace() as trace:
        return trace


def _where() -> OpContext:
    return EquationContext.current().where()


_copy_all = jax.jit(lambda arrays: [x.copy() for x in arrays])


class JaxHooks(Hooks):
    """JAX's hooks. An operand may also be a NumPy array, so some methods take those too."""

    precomputes_derivatives = True

    def listen(self, listener: Listener, undo: Undo) -> None:
        hook = _ListeningTrace(_current_trace(), listener)
        undo.add(hook.stop)
        set_current_trace(hook).__enter__()

    def is_array(self, x: object) -> bool:
        return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)

    def is_inexact(self, x: object) -> bool:
        return equations.is_inexact(x)

    def is_on_device(self, x: object) -> bool:
        return is_on_accelerator(x)

    def harmless(self, x: Any, *, keep_infinities: bool) -> jax.Array:
        filled = jnp.full_like(x, 0.5)
        return jnp.where(jnp.isinf(x), x, filled) if keep_infinities else filled

    def memory(self, x: object) -> tuple[Any, MemoryLayout | None]:
        return hooks.HOOKS.memory(x) if isinstance(x, np.ndarray) else (x, None)

    def alias(self, x: Any) -> Any:
        return np.array(x) if isinstance(x, np.ndarray) else x

    def to_host(self, x: Any) -> HostArray:
        return host_copy(x) if is_on_accelerator(x) else np.asarray(x)

    def from_host(self, values: HostArray, like: object) -> jax.Array:
        sharding = like.sharding if isinstance(like, jax.Array) and like.committed else None
        return jax.device_put(np.array(values), sharding)

    def back_up(self, arrays: list[jax.Array], *, scarce: bool) -> list[Callable[[], Any] | None]:
        """Copy the arrays, since a call may donate them. With `scarce`, to the host if possible."""
        spares: list[Callable[[], Any] | None] = [None] * len(arrays)
        groups: dict[Any, list[int]] = {}
        for i, x in enumerate(arrays):
            if x.is_deleted():
                continue
            if scarce and x.is_fully_addressable and equations.holds_numbers(x) and not x.weak_type:
                sharding = x.sharding if x.committed else None
                spares[i] = functools.partial(jax.device_put, host_copy(x), sharding)
            else:
                groups.setdefault(frozenset(x.sharding.device_set), []).append(i)
        # One jitted call copies all the arrays that are on the same devices.
        with jax.core.eval_context():
            for positions in groups.values():
                copies = _copy_all([arrays[i] for i in positions])
                for i, copy in zip(positions, copies, strict=True):
                    spares[i] = lambda copy=copy: copy  # type: ignore[misc]
        return spares

    def is_donated(self, x: jax.Array) -> bool:
        return bool(x.is_deleted())

    def to_storable(self, x: jax.Array) -> jax.Array:
        return jax.random.key_data(x) if _is_key(x) else x

    def from_storable(self, values: HostArray, like: jax.Array) -> jax.Array:
        if _is_key(like):
            return jax.random.wrap_key_data(values, impl=jax.random.key_impl(like))
        return self.from_host(values, like)

    def leaves_inputs_alone(self, fn: object) -> bool:
        # It may write to a `jax.Ref`, but then it is never replayed.
        return isinstance(fn, type(_copy_all)) and not private.may_donate(fn)

    def uncompiled(self, fn: object) -> contextlib.AbstractContextManager[Any] | None:
        return jax.disable_jit() if isinstance(fn, type(_copy_all)) else None

    def failure(self, error: Exception, last: Exception | None) -> Exception | None:
        return delivery.unwrap_failure(error)


def _is_key(x: jax.Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jax.dtypes.prng_key))


HOOKS = JaxHooks()
