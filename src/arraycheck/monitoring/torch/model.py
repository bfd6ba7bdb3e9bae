"""What a monitor knows of the model: names, its calls, and a sample of its activations.

There is one lasting hook, on the model itself. At a sampled step it adds a hook to each module, and
takes those off again as the model returns. Under `torch.compile` the hooks do nothing, so the
compiled graph is the same as without them.
"""

import functools
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ...adapters.torch import private
from ...adapters.torch.backward_threads import tracker
from ...adapters.torch.batches import find_memory, is_jit_tracing
from ...adapters.torch.unobserved import unobserved
from ...core.undo import Undo
from ...instrument.operands import flatten
from ...instrument.torch.distributed import is_dtensor
from ..summaries import Summaries
from .backward_calls import is_capturing
from .summaries import Collector

# What torch.compile, activation checkpointing and the first FSDP add to a module's path.
_WRAPPERS = re.compile(r"(^|\.)(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(?=\.|$)")
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class _Hook:
    """A hook that a copy or a pickle of the model does not take along, nor keep the monitor by."""

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = weakref.WeakMethod(method)

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and (method := self._method()) is not None:
            method(module, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # `None.__init__` takes any arguments and does nothing, and unpickles without arraycheck.
        return getattr, (None, "__init__")


class Model:
    """The monitored model.

    `on_call` is given each call that records gradients, and returns what to call if a backward pass
    comes through it, or None to have it ignored.
    """

    def __init__(
        self,
        root: nn.Module,
        on_call: Callable[[nn.Module, Any, Any], Callable[[], None] | None],
        undo: Undo,
    ) -> None:
        self.root, self._on_call = root, on_call
        self.is_sampling = self.wants_exact = False
        self.activations: dict[str, Summaries] = {}  # by the path of the entry that was called
        self.ddp = next((x for x in root.modules() if isinstance(x, _PARALLEL[0])), None)
        self._running = Undo()  # removes the hooks of the call that is running
        self._is_running = False
        self._clean_paths: dict[str, str] = {}
        self._entries = {id(module): path for path, module in _entries(root, "")}
        for _, module in _entries(root, ""):
            undo.register(module.register_forward_pre_hook, _Hook(self._enter), with_kwargs=True)
        undo.add(self._running.run)

    def clean(self, path: str) -> str:
        """Return a path in the model as it would be with no wrapper around any module."""
        if path not in self._clean_paths:
            self._clean_paths[path] = self._without_wrappers(path)
        return self._clean_paths[path]

    def _without_wrappers(self, path: str) -> str:
        kept, module = [], self.root
        for key in path.split("."):
            if not (isinstance(module, _PARALLEL) and key == "module"):
                kept.append(key)
            module = getattr(module, key, None)
        return _WRAPPERS.sub("", ".".join(kept)).lstrip(".")

    def parameters(self) -> dict[str, torch.Tensor]:
        """Return the parameters by their clean paths."""
        return {self.clean(path): x for path, x in self.root.named_parameters()}

    def path_of(self, parameter: torch.Tensor) -> str | None:
        """Return the clean path of one parameter."""
        paths = (path for path, x in self.root.named_parameters() if x is parameter)
        return next(map(self.clean, paths), None)

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        is_training = torch.is_grad_enabled() and not tracker.is_bw
        if self._is_running or not is_training or id(module) not in self._entries:
            return
        if is_jit_tracing() or is_capturing():
            return
        if (on_use := self._on_call(module, args, kwargs)) is None:
            return
        self._is_running = True
        undo, path = self._running, self._entries[id(module)]
        undo.add(setattr, self, "_is_running", False)
        leave = _eager(functools.partial(self._leave, [on_use]))
        undo.register(module.register_forward_hook, leave, always_call=True)
        if self.is_sampling and path not in self.activations:
            self._sample(module, path, undo)

    def _leave(self, on_use: list[Callable[[], None]], _: object, args: Any, output: Any) -> None:
        self._running.run()

        # Until it is used, only the call's graph holds it. So one that is never trained on, as in
        # a validation pass, is neither kept nor run again.
        def use(gradients: object) -> None:
            if on_use:
                on_use.pop()()

        for x in _tensors(output):
            if x.grad_fn is not None:
                x.grad_fn.register_prehook(use)

    def end_call(self) -> None:
        """End a call that Ctrl-C has cut short, if there is one."""
        self._running.run()

    def _sample(self, entry: nn.Module, entry_path: str, undo: Undo) -> None:
        """Read each module's output in the call that is about to run."""
        collector, thread = Collector(exact=self.wants_exact), threading.get_ident()
        seen: set[str] = set()
        last: list[Callable[[], Any]] = [lambda: None]

        @unobserved
        def note(path: str, module: nn.Module, args: Any, output: Any) -> None:
            x = next((x for x in _tensors(output) if x.ndim), None)
            # A container returns its last child's output, and the child is the better name.
            if x is None or x is last[0]() or path in seen or threading.get_ident() != thread:
                return
            seen.add(path)
            last[0] = weakref.ref(x)
            local = private.local_shard(x) if is_dtensor(type(x)) else x
            if local.is_floating_point() and find_memory(local) is not None:
                collector.add(path, local.detach())

        undo.add(lambda: self.activations.update({entry_path: collector.finish()}))
        for path, module in _uncompiled_modules(entry, entry_path):
            hook = functools.partial(note, self.clean(path) or type(module).__name__)
            undo.register(module.register_forward_hook, _eager(hook), prepend=True)


def _eager(hook: Callable[..., None]) -> Callable[..., None]:
    """Make a hook do nothing in code that is being compiled."""

    def eager(module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            hook(module, args, output)

    return eager


def _tensors(output: Any) -> list[torch.Tensor]:
    values = list(output.values()) if isinstance(output, dict) else output
    return [x for x in flatten(values) if isinstance(x, torch.Tensor)]


def _children(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if not isinstance(child, torch.jit.ScriptModule):  # those take no hooks
            yield f"{path}.{name}".lstrip("."), child


def _entries(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules that a training step calls: the model, or the parts of a container."""
    is_container = type(module).forward is nn.Module.forward and "forward" not in vars(module)
    if not (is_container or isinstance(module, torch.jit.ScriptModule)):
        yield path, module
    if is_container or hasattr(module, "training_step"):  # Lightning's may not call its `forward`
        for child_path, child in _children(module, path):
            yield from _entries(child, child_path)


def _uncompiled_modules(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield a module and those below it, down to any that is compiled."""
    yield path, module
    if not private.has_compiled_forward(module):
        for child_path, child in _children(module, path):
            yield from _uncompiled_modules(child, child_path)
