"""PyTorch's part in tracing: a dispatch mode, which sees forward, backward and optimizer alike.

A dispatch mode is called for each ATen operation, below autograd and autocast. So it sees the
operations of the backward pass and the casts as they really run, and needs nothing from the model.
Each listener has a mode of its own.

Two rules hold throughout. The program gets each operation's own result, and a fault in our code
goes to `Listener.failed`. And the tensor operations that we run ourselves are `unobserved`, so that
no other mode takes them for the program's.

This code runs for every operation. Building an `OpCall` is put off until a listener needs one,
which `watch` does not for an operation whose outputs are finite.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from ...adapters.torch import private
from ...adapters.torch.tensors import require_memory, storage_of
from ...adapters.torch.unobserved import device_types, unobserved, without_autocast_or_grad
from ...core.blocks import HostArray
from ...core.undo import Undo
from ...kernels import settings
from ...tracing.contents import name_of
from ...tracing.footprint import Footprint
from ...tracing.hooks import Hooks, Invocation, Listener, MemoryLayout, OpCall, OpKind, RandomSource
from ..operands import extract_operands, flatten, insert_operands
from . import distributed, stance
from .context import ScopeTracker
from .operations import Operation, Operator, describe

_JUDGED_BY_OUTPUTS = (OpKind.COMPUTES, OpKind.MOVES, OpKind.FILLS)
_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_RANDOM_FUNCTIONS = re.compile(
    r"rand(n|int|perm)?(_like)?|multinomial|bernoulli_?|poisson|dropout\w*|distributions"
    r"|manual_seed|(normal|uniform|random|exponential)_"
)


class _Mode(private.DispatchMode):  # type: ignore[misc]
    """Tells one listener of each operation."""

    supports_higher_order_operators = True

    def __init__(self, listener: Listener, context: ScopeTracker) -> None:
        super().__init__()
        self.listener, self.context = listener, context

    def __torch_dispatch__(
        self,
        function: Operator,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        listener, kwargs = self.listener, kwargs or {}
        if types and any(map(distributed.is_dtensor, types)):
            # It comes back as operations on this rank's shards, and collectives. Those can be read
            # and run again on one rank alone, which an operation on a DTensor cannot.
            return NotImplemented
        try:
            on_result = self._prepare(function, args, kwargs)
        except Exception as error:
            on_result = None
            listener.failed(str(function), error)
        result = function(*args, **kwargs)
        try:
            if on_result is not None:
                on_result(result)
        except Exception as error:
            listener.failed(str(function), error)
        return result

    def _prepare(
        self, function: Operator, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Callable[[Any], None] | None:
        """Do what is due before an operation, and return the function to call with its result."""
        listener, context = self.listener, self.context
        if context.is_stopped or private.is_working_out_shapes():
            return None
        context.tag_last_operation()
        if not listener.wants():
            return None
        operation = describe(function)
        if operation.communicates:
            what = f"calls {operation.name}, which this rank alone must not repeat"
            listener.before_effect(what, _tensors(args[0]) if operation.is_all_reduce else ())

        def describe_call(which: Operation) -> OpCall:
            return _describe_call(function, which, args, kwargs, context)

        writes = [] if operation.kind is None else _written_tensors(operation, args, kwargs)
        call = None
        if writes and listener.needs_before(HOOKS, writes):
            call = describe_call(operation)
            self._announce(call)

        def on_result(result: object) -> None:
            done = operation
            if operation.as_copy is not None and _is_copy(args[0], result):
                done = operation.as_copy
            if done.kind is None:
                if outputs := _tensors(result):
                    listener.note_view(HOOKS, done.name, outputs[0])
            else:
                if listener.records_program and done.first_output_only:
                    done = done._replace(first_output_only=False)
                readable = outputs = _outputs(done, result, writes)
                if done.transfers and _is_non_blocking(args, kwargs):
                    sources = args[1] if writes else args[0]  # `copy_` takes its target first
                    readable = _readable_copies(outputs, sources, waits=listener.waits())
                self._notify(done, lambda: call or describe_call(done), readable)
            # A factory's output gets no autograd node, and PyTorch would detach it if we kept a
            # reference to it.
            if not (operation.is_factory and torch.is_grad_enabled()):
                context.remember_operation(operation.name, outputs)

        return on_result

    @unobserved
    def _announce(self, call: OpCall) -> None:
        self.listener.before(call)

    @unobserved
    def _notify(self, operation: Operation, call: Callable[[], OpCall], outputs: list[Any]) -> None:
        is_plain = operation.kind in _JUDGED_BY_OUTPUTS and not operation.transfers
        if not (is_plain and self.listener.accepts_if_finite(HOOKS, operation.name, outputs)):
            self.listener.after(call(), outputs)


def _is_copy(x: object, result: object) -> bool:
    """Whether a view of `x` is not in its memory, which can be so only in inference mode."""
    if result is x or not (isinstance(x, torch.Tensor) and isinstance(result, torch.Tensor)):
        return False
    if not (x.is_inference() or result.is_inference()):
        return False
    storage = storage_of(result) if result.layout is x.layout is torch.strided else None
    return storage is not None and storage is not storage_of(x)


def _is_non_blocking(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return bool(kwargs.get("non_blocking") or (len(args) > 2 and args[2]))


@unobserved
def _readable_copies(
    copies: list[torch.Tensor], sources: torch.Tensor | Sequence[torch.Tensor], *, waits: bool
) -> list[torch.Tensor]:
    """Return what to read for non-blocking copies, which may not have reached the host yet.

    A listener that `waits` gets the copies, after the device has finished. Any other gets the
    sources, cast on their device to the copies' dtypes.
    """
    readable = list(copies)
    for position, (copy, source) in enumerate(zip(copies, _tensors(sources), strict=False)):
        if copy.is_cpu and not (source.is_cpu or source.is_meta):
            if waits and source.is_mps:  # it has one stream, and no way to wait for that
                torch.mps.synchronize()
            elif waits:
                torch.accelerator.current_stream(source.device).synchronize()
            else:
                readable[position] = source.to(copy.dtype)
    return readable


def _tensors(result: object) -> list[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        return [result]
    return [x for x in flatten(result) if isinstance(x, torch.Tensor)]


def _written_arguments(operation: Operation, args: Sequence[Any]) -> frozenset[int | str]:
    """Return the positions and names of the arguments that this call writes to."""
    statistics = operation.statistics
    if statistics is None or not (statistics.flag is None or args[statistics.flag]):
        return operation.written
    return statistics.written


def _written_tensors(
    operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[torch.Tensor]:
    if not (written := _written_arguments(operation, args)):
        return []
    if operation.writes_only_first and args:  # as nearly every in-place operation does
        return _tensors(args[0])
    return _tensors([x for key, x in (*enumerate(args), *kwargs.items()) if key in written])


def _outputs(operation: Operation, result: object, writes: Sequence[Any]) -> list[torch.Tensor]:
    """Return the tensors that an operation returned, and then the others that it wrote to."""
    if isinstance(result, torch.Tensor) and (
        not writes or (len(writes) == 1 and writes[0] is result)
    ):
        return [result]
    outputs = _tensors(result)
    if operation.first_output_only:
        outputs = outputs[:1]
    returned = set(map(id, outputs))
    return outputs + [x for x in writes if id(x) not in returned]


class _WriteOnly:
    """Replaces an argument that is written and not read. A rerun gets new zeros for it."""

    def __init__(self, x: torch.Tensor) -> None:
        self.make = functools.partial(torch.zeros, x.shape, dtype=x.dtype, device=x.device)


def _describe_call(
    function: Operator,
    operation: Operation,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    context: ScopeTracker,
) -> OpCall:
    """Split a call into its operands and a template, from which it can be run on others."""
    written, writes = _written_arguments(operation, args), _written_tensors(operation, args, kwargs)
    bookkeeping = operation.statistics is not None
    numbers = (int, float, complex) if operation.elementwise else (float, complex)

    def is_operand(x: object) -> bool:
        return isinstance(x, torch.Tensor) or type(x) in numbers

    operands: list[Any] = []
    updates: list[int] = []
    template: dict[int | str, Any] = {}
    batch = next(x for x in args if isinstance(x, (list, tuple))) if operation.is_foreach else ()
    lanes: list[list[int]] = [[] for _ in batch]
    arguments: tuple[tuple[int | str, Any], ...] = (*enumerate(args), *kwargs.items())
    for key, argument in arguments:
        if (
            key in operation.unread
            and isinstance(argument, torch.Tensor)
            and not argument.is_nested
        ):
            template[key] = _WriteOnly(argument)
            continue
        start = len(operands)
        template[key] = extract_operands(argument, is_operand, operands)
        if key in written:
            updates += range(start, len(operands))
        if lanes and key not in operation.unread:
            _assign_to_lanes(lanes, argument, range(start, len(operands)))

    def invocation(others: Sequence[Any]) -> Invocation:
        given = {
            key: part.make() if isinstance(part, _WriteOnly) else insert_operands(part, others)
            for key, part in template.items()
        }
        positional = [part for key, part in given.items() if isinstance(key, int)]
        named = {key: part for key, part in given.items() if isinstance(key, str)}
        return Invocation(function, positional, named)

    @unobserved
    def rerun(others: Sequence[Any]) -> list[Any]:
        for x in _tensors(others):
            require_memory(x)
        _, positional, named = invocation(others)
        with without_autocast_or_grad(), _preserve_random_state(operation):
            result = function(*positional, **named)
        return _outputs(operation, result, _written_tensors(operation, positional, named))

    kind = operation.kind
    assert kind is not None
    if kind is OpKind.IMPORTS and not args[0].ndim:
        kind = OpKind.FILLS  # as from torch.tensor(float("-inf"))
    where = functools.partial(context.where, operation.name)
    call = OpCall(HOOKS, operation.name, kind, operands, rerun, where, updates, writes)
    call.elementwise, call.random = operation.elementwise, operation.random
    call.bookkeeping, call.lanes, call.invocation = bookkeeping, lanes, invocation
    return call


def _assign_to_lanes(lanes: list[list[int]], argument: object, positions: range) -> None:
    """Add the operands of one argument of a ``_foreach_`` operation to the lanes that read them.

    A lane is the operation on one tensor of the lists. It gets its own item of each list, and every
    scalar.
    """
    if isinstance(argument, (list, tuple)):
        if len(positions) == len(lanes):
            for lane, position in zip(lanes, positions, strict=True):
                lane.append(position)
    elif not getattr(argument, "ndim", 0):
        for lane in lanes:
            lane += positions


@contextlib.contextmanager
def _preserve_random_state(operation: Operation) -> Iterator[None]:
    generators = HOOKS.generators().values() if operation.random else ()
    states = [(generator, generator.save()) for generator in generators]
    try:
        yield
    finally:
        for generator, state in states:
            generator.restore(state)


def _generator(source: torch.Generator) -> RandomSource:
    return RandomSource(
        lambda: source.get_state().numpy(),
        lambda state: source.set_state(_as_state(state)),
        source,
    )


def _accelerator_generators() -> dict[str, RandomSource]:
    """Return those of MPS, XPU and the like, unless asking would start a device that is unused."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type == "cuda":
        return {}
    module = torch.get_device_module(accelerator)
    if not getattr(module, "is_initialized", module.is_available)():  # MPS has no such state
        return {}
    return {
        f"torch.{accelerator.type}{number}": RandomSource(
            lambda device=device: module.get_rng_state(device).numpy(),  # type: ignore[misc]
            lambda state, device=device: module.set_rng_state(_as_state(state), device),  # type: ignore[misc]
        )
        for number in range(module.device_count())
        for device in [torch.device(accelerator.type, number)]
    }


def _as_state(state: ArrayLike) -> torch.Tensor:
    return torch.from_numpy(np.array(state, np.uint8))


class TorchHooks(Hooks):
    """PyTorch's hooks. Values are tracked by storage, so views need no rules of their own."""

    def listen(self, listener: Listener, undo: Undo) -> None:
        stance.force_eager(undo)
        context = ScopeTracker(listener.note_derivative_end, listener.models)
        context.start(undo)
        mode = _Mode(listener, context)
        undo.add(private.remove_mode, mode)
        private.push_modes([mode])

    def preserve_modes(self, undo: Undo) -> None:
        undo.add(torch.set_grad_enabled, torch.is_grad_enabled())
        for kind in device_types():
            undo.add(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))

    def isolate(self, call: Footprint, arrays: list[Any], undo: Undo) -> str | None:
        # Casts that the call has cached would hide an overflow in them from the tape.
        undo.add(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        if private.has_saved_tensors_hooks():
            # A checkpoint around the call counts what is saved, and must not see the replay's.
            hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)
            hooks.__enter__()
            undo.add(hooks.__exit__)
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return None
        return distributed.keep_local([found.value for found in call.found.values()], undo)

    def attributes(self, x: torch.Tensor) -> tuple[str, ...]:
        return ("grad",) if x.requires_grad and x.is_leaf else ()

    def callbacks(self, x: torch.Tensor) -> list[dict[Any, Any]]:
        return private.gradient_hooks(x)

    def is_array(self, x: object) -> bool:
        return isinstance(x, torch.Tensor) and not torch.nn.parameter.is_lazy(x)

    def is_inexact(self, x: object) -> bool:
        return isinstance(x, torch.Tensor) and (x.dtype.is_floating_point or x.dtype.is_complex)

    def is_placeholder(self, x: torch.Tensor) -> bool:
        return bool(x.is_meta)

    def is_on_device(self, x: object) -> bool:
        return isinstance(x, torch.Tensor) and (not x.is_cpu or settings.kernel_choice() == "torch")

    def memory(self, x: torch.Tensor) -> tuple[Any, MemoryLayout | None]:
        if distributed.is_dtensor(type(x)):
            x = private.local_shard(x)
        plain = isinstance(x, torch.Tensor) and x.layout is torch.strided and not x.is_nested
        storage = storage_of(x) if plain else None
        if storage is None:
            return x, None
        size = x.element_size()
        strides = tuple([stride * size for stride in x.stride()])
        return storage, MemoryLayout(x.storage_offset() * size, tuple(x.shape), strides, size)

    @unobserved
    def view_of(self, owner: Any, place: MemoryLayout | None, dtype: torch.dtype) -> Any:
        if place is None:
            return owner
        strides = [stride // place.itemsize for stride in place.strides]
        end = place.start + sum(
            (n - 1) * s for n, s in zip(place.shape, place.strides, strict=True)
        )
        if end >= owner.nbytes():  # it has been freed, and `set_` would allocate it again
            return torch.empty(0, dtype=dtype)
        empty = torch.empty(0, dtype=dtype, device=owner.device)
        return empty.set_(owner, place.start // place.itemsize, place.shape, strides)

    @unobserved
    def alias(self, x: torch.Tensor) -> torch.Tensor:
        return x.detach()

    @unobserved
    def copy(self, x: torch.Tensor) -> torch.Tensor:
        require_memory(x)
        return x.detach().clone()

    @unobserved
    def harmless(self, x: torch.Tensor, *, keep_infinities: bool) -> torch.Tensor:
        filled = torch.full_like(x, 0.5)
        if not keep_infinities:
            return filled
        values = x.detach().float() if x.itemsize == 1 else x.detach()  # float8 has no `isinf`
        return torch.where(values.isinf(), x.detach(), filled)

    @unobserved
    def overwrite(self, x: torch.Tensor, earlier: torch.Tensor) -> None:
        # Not through `detach`: a graph that has saved `x` would refuse to run backward.
        with torch.inference_mode() if x.is_inference() else contextlib.nullcontext():
            x.data.copy_(earlier)

    @unobserved
    def prepare_rewind(self, x: torch.Tensor, alias: torch.Tensor, undo: Undo) -> str | None:
        if x.grad_fn is not None:
            return "it is part of an autograd graph, which a second write would alter"
        if x.is_cpu and x.is_shared():
            return "it is in shared memory, which another process may use"
        if (version := private.version(x)) is not None:
            undo.add(private.set_version, x, version)
        undo.add(setattr, x, "data", x.data)
        x.data = alias  # the call may have assigned to `data`
        return None

    @unobserved
    def element(self, x: torch.Tensor, index: tuple[int, ...]) -> Any:
        require_memory(x)
        return (x.unbind()[index[0]][index[1:]] if x.is_nested else x[index]).item()

    @unobserved
    def to_host(self, x: torch.Tensor) -> HostArray:
        """Return the values. A nested tensor's are padded, so that each element has an index."""
        is_nested = getattr(x, "is_nested", False)
        return super().to_host(x.detach().to_padded_tensor(0.0) if is_nested else x)

    @unobserved
    def from_host(self, values: HostArray, like: torch.Tensor) -> torch.Tensor:
        if like.is_nested:
            x = like.detach().clone()
            for piece, padded in zip(x.unbind(), values, strict=True):
                piece.copy_(self.from_host(padded[tuple(map(slice, piece.shape))], piece))
            return x
        data = np.array(values, order="C", copy=None if values.flags.writeable else True)
        if not data.size:
            return torch.empty(data.shape, dtype=like.dtype, device=like.device)
        # By way of bytes, since `from_numpy` does not take bfloat16 or float8.
        raw = torch.from_numpy(data.reshape(-1).view(np.uint8))
        return raw.view(like.dtype).reshape(data.shape).to(like.device)

    def from_storable(self, values: HostArray, like: torch.Tensor) -> torch.Tensor:
        # In the dtype that it was saved in, whatever that of `like`.
        x = self.from_host(values, like.new_empty(0, dtype=getattr(torch, values.dtype.name)))
        requires_grad = like.requires_grad and self.is_inexact(x)
        if isinstance(like, torch.nn.Parameter):
            return torch.nn.Parameter(x, requires_grad)
        return x.requires_grad_(requires_grad)

    def version(self, x: torch.Tensor) -> object:
        # Assigning to `data` leaves the version counter as it is, so the address counts too.
        storage = self.memory(x)[0]
        return private.version(x), storage is not x and storage.data_ptr()

    def bookkeeping(self, call: Footprint) -> list[Any]:
        """Return batch norms' statistics, and the buffers that DDP broadcasts before each call."""
        found = (x.value for x in call.found.values())
        wrappers = [x for x in found if isinstance(x, torch.nn.parallel.DistributedDataParallel)]
        return [x for wrapper in wrappers for x in wrapper.buffers()] + self.running_statistics(
            call
        )

    def running_statistics(self, call: Footprint) -> list[Any]:
        # A module's own name counts too: the shortest path may lead through a list, as in DDP.
        modules = [x.value for x in call.found.values() if isinstance(x.value, torch.nn.Module)]
        named = [pair for module in modules for pair in module.named_buffers(recurse=False)]
        named += [(name_of(x.path), x.value) for hooks, x in call.arrays if hooks is self]
        return [x for name, x in named if name.endswith(_RUNNING_STATISTICS)]

    def failure(self, error: Exception, last: Exception | None) -> Exception | None:
        return last if private.is_from_torchscript(error) else None

    def generators(self) -> dict[str, RandomSource]:
        default = _generator(torch.default_generator)
        found = {"torch": default._replace(is_global=True, drawn_by=("torch", _RANDOM_FUNCTIONS))}
        if torch.cuda.is_initialized():
            for number, source in enumerate(torch.cuda.default_generators):
                found[f"torch.gpu{number}"] = _generator(source)
        return found | _accelerator_generators()

    def generator(self, x: object) -> RandomSource | None:
        return _generator(x) if isinstance(x, torch.Generator) else None


HOOKS = TorchHooks()
