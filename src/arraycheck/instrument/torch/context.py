"""Where a dispatched operation comes from: its module, and in a backward pass its forward line.

In the forward pass, the line is on the stack, and global module hooks keep track of the module. In
the backward pass the stack only shows the call of ``backward()``, so each autograd node must be
told which forward operation it belongs to.

A dispatch mode runs below autograd, so the outputs that it sees have no ``grad_fn`` yet.
`remember_operation` therefore keeps them, with the stack, until the next operation is dispatched.
`tag_last_operation` then finds their nodes, and registers hooks that record the forward operation,
stack and module for `where` when a node runs. Nodes that cannot be reached that way, as under
`torch.func`, are found by their numbers: see `node_numbers`.

An operation of a backward pass may get a node too, for a second derivative. That node is given the
forward line of the node that made it.
"""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as modules

from ...adapters.torch import private
from ...adapters.torch.backward_threads import tracker
from ...core.locations import PACKAGE, folder_of, is_users
from ...core.trees import join
from ...core.undo import Undo
from ...tracing import frames
from ...tracing.call_state import models_of_running_call
from ...tracing.frames import Frame, OpContext
from ...tracing.memory import ByOwner
from .node_numbers import NodeNumbers

_TORCH = folder_of(torch.__file__)
_ENGINE = f"{_TORCH}autograd{os.sep}__init__.py"
_CHECKPOINT = f"{_TORCH}utils{os.sep}checkpoint.py"
_OPTIMIZERS = f"{_TORCH}optim{os.sep}"
_ACCUMULATIONS = ("add", "add_", "detach", "copy_")

_Scope = tuple[str, tuple[str, ...]]  # a module's path, and the classes of it and those around it


class _Forward(NamedTuple):
    """The operation that an autograd node differentiates."""

    op: str
    stack: Sequence[Frame]
    module: _Scope
    is_derived: bool = False  # the node was made by the derivative of `op`, and not by `op`
    sure: bool = True  # False if it was made in a backward pass whose forward line is unknown

    def compacted(self) -> "_Forward":
        """Return it without the frames that are never shown, which are most of them."""
        return self._replace(stack=frames.outside(self.stack, (_TORCH, PACKAGE)))


def _remove_filter(filters: list[Any], entry: object) -> None:
    if entry in filters:
        filters.remove(entry)


def _enters_engine(code: CodeType) -> bool:
    return code.co_filename == _ENGINE or private.starts_backward(code)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.modules: list[_Scope] = []  # those that are running, outermost first
        self.node: _Forward | None = None  # of the tagged node that started last
        self.in_node = False
        self.untagged: tuple[Sequence[torch.Tensor], str, _Forward] | None = None


class ScopeTracker:
    """Keeps track of the module and the autograd node that are running, on each thread."""

    def __init__(self, on_node_end: Callable[[object], None], models: Sequence[Any] = ()) -> None:
        self.is_stopped, self._on_node_end = False, on_node_end
        self._thread = _ThreadState()
        self._paths: ByOwner[str] = ByOwner()
        self._key = object()  # in the metadata of each node that has been tagged
        self._numbers = NodeNumbers(_Forward.compacted)
        self._caller = threading.get_ident()
        self._callers_last: tuple[str, _Forward] | None = None  # until it is tagged
        self._models, self._has_named_models = models, False

    def start(self, undo: Undo) -> None:
        """Track the modules that are called, until `undo` is run."""
        undo.add(self._stop)
        # A compiled module warns of global hooks, and these are not the program's.
        ignore_filter = ("ignore", private.GLOBAL_HOOKS_WARNING, UserWarning, None, 0)
        undo.add(_remove_filter, warnings.filters, ignore_filter)
        warnings.filters.insert(0, ignore_filter)  # type: ignore[attr-defined]
        undo.register(modules.register_module_forward_pre_hook, self._enter)
        undo.register(modules.register_module_forward_hook, self._leave, always_call=True)

    def _stop(self) -> None:
        self.is_stopped, self._thread.untagged = True, None
        self._on_node_end = lambda gradients: None  # a graph that is kept must not keep a listener

    def where(self, op: str = "") -> OpContext:
        """Return the stack, phase and module of the operation that is being dispatched."""
        thread, stack = self._thread, frames.current()
        scope, classes = thread.modules[-1] if thread.modules else ("", ())
        if not tracker.is_bw:
            if not scope and any(code.co_filename.startswith(_OPTIMIZERS) for code, _ in stack):
                scope = "optimizer"
            return OpContext(frames.outside(stack, _TORCH), "forward", scope, classes)

        # The first `depth` frames are those that autograd's engine has called.
        files = [code.co_filename for code, _ in stack]
        entries = (i for i, (code, _) in enumerate(stack) if _enters_engine(code))
        depth = next(entries, len(files))
        # Activation checkpointing repeats the forward pass inside the backward one.
        if _CHECKPOINT in files[:depth] and torch.is_grad_enabled():
            return OpContext(self._with_caller(stack, depth), "forward", scope, classes)
        inside = any(map(is_users, files[:depth]))
        node = self._running_node(op)
        if node is None:
            return OpContext(self._with_caller(stack, depth), "backward", sure=inside)
        both = frames.outside([*stack[:depth], *node.stack], _TORCH)
        # A hook, or the backward method of a Function, has lines of its own.
        forward = frames.CUSTOM_RULE if inside else node.op
        sure = inside or node.sure
        return OpContext(both, "backward", *node.module, derivative_of=forward, sure=sure)

    def _running_node(self, op: str) -> _Forward | None:
        """Return the forward operation of the node that dispatches `op`, if it is known."""
        thread, node = self._thread, private.running_node()
        if node is not None and self._key not in node.metadata:
            found = self._numbers.find(node)
            if found is not None:
                # `vmap` may have dispatched a view of its own first, so go by the node's name.
                keeps_name = found.is_derived or private.is_write_through_view(node)
                return found if keeps_name else found._replace(op=private.forward_name(node))
        # Between nodes, the engine sums the gradients that the last one gave.
        return thread.node if thread.in_node or op in _ACCUMULATIONS else None

    def _with_caller(self, stack: list[Frame], depth: int) -> tuple[Frame, ...]:
        """Return the stack, joined to that of the thread that called ``backward()``.

        On an accelerator, autograd runs the backward pass on a thread of its own.
        """
        if threading.get_ident() != self._caller:
            callers = frames.current(self._caller)
            start = next((i for i, (code, _) in enumerate(callers) if _enters_engine(code)), None)
            if start is not None:
                stack = stack[:depth] + callers[start:]
        return frames.outside(stack, _TORCH)

    def remember_operation(self, op: str, outputs: Sequence[torch.Tensor]) -> None:
        """Remember an operation until the next, when autograd will have given it a node."""
        # Gradients are off inside a Function's forward too, which then gets the last line of it.
        is_backward = tracker.is_bw
        if not torch.is_grad_enabled() and (is_backward or torch.is_inference_mode_enabled()):
            return
        thread = self._thread
        if is_backward:
            where = self.where(op)
            forward = _Forward(op, where.frames, (where.scope, where.classes), sure=where.sure)
            if where.derivative_of not in (None, frames.CUSTOM_RULE):
                forward = forward._replace(op=where.derivative_of, is_derived=True)
        else:
            module = thread.modules[-1] if thread.modules else ("", ())
            forward = _Forward(op, frames.current(), module)
        thread.untagged = outputs, op, forward
        if threading.get_ident() == self._caller:
            self._callers_last = op, forward

    def tag_last_operation(self) -> None:
        """Add hooks to the last operation's autograd nodes, so that `where` knows when they run."""
        thread = self._thread
        if threading.get_ident() == self._caller:
            self._callers_last = None
        elif self._callers_last is not None and tracker.is_bw:
            # The backward pass has begun on autograd's thread, and the node is already running.
            last, self._callers_last = self._callers_last, None
            self._numbers.record_for_caller(*last)
        if thread.untagged is not None:
            outputs, op, forward = thread.untagged
            thread.untagged = None
            hooked = sum([self._tag(output, forward) for output in outputs])
            self._numbers.record(op, forward, hooked)
        self._numbers.advance()

    def _tag(self, output: torch.Tensor, forward: _Forward) -> int:
        """Add hooks to the new nodes of an output, and return how many there are."""
        try:
            node, count = output.grad_fn, 0
        except RuntimeError:  # a view that autograd can no longer account for
            return 0
        while node is not None and self._key not in node.metadata:
            node.metadata[self._key] = True
            node.register_prehook(functools.partial(self._enter_node, forward))
            node.register_hook(self._leave_node)
            count += 1
            # A write through a view has its node on the base.
            node = node.next_functions[0][0]
            if node is not None and not private.is_write_through_view(node):
                break
        return count

    def _enter_node(self, forward: _Forward, gradients: object) -> None:
        self._thread.node, self._thread.in_node = forward, True

    def _leave_node(self, inputs: object, outputs: object) -> None:
        self._thread.in_node = False
        self._on_node_end(inputs)

    def _enter(self, module: torch.nn.Module, args: object) -> None:
        stack, name = self._thread.modules, type(module).__name__
        outer, classes = stack[-1] if stack else ("", ())
        if not self._has_named_models:
            self._name_models()
        path = self._paths.get(module)
        # A module that has not been seen names all those below it, by their paths from it.
        if path is None or (not stack and path == ""):
            path = join(outer, name) if stack else ""
            for inner, child in module.named_modules():
                self._paths.put(child, join(path, inner))
        stack.append((path or name, (*classes, name)))

    def _name_models(self) -> None:
        """Name the modules of the models that the traced function was given or has captured.

        No hook sees a model that is run by a method, as in ``model.generate(...)``. Without this,
        paths would start at the first module that the method calls.
        """
        self._has_named_models = True
        for model in reversed(self._models or models_of_running_call()):
            for path, module in model.named_modules():
                self._paths.put(module, path)

    def _leave(self, module: torch.nn.Module, args: object, output: object) -> None:
        if self._thread.modules:
            self._thread.modules.pop()
