"""What PyTorch has no public way to do. tests/adapters/test_torch_private.py pins each use."""

import contextvars
import re
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch.utils import _python_dispatch

_TORCH = Path(torch.__file__).parent
_AOT_AUTOGRAD = {
    str(_TORCH / "_functorch" / "aot_autograd.py"),
    str(_TORCH / "_subclasses" / "functional_tensor.py"),
}
_CONTROL_FLOW = {
    str(_TORCH / "_higher_order_ops" / f"{name}.py"): name
    for name in ("cond", "switch", "while_loop", "scan", "associative_scan", "map")
}
# How the names of autograd's nodes for views start. The first kind keeps the elements' order.
_RESHAPE_NODES = ("Alias", "ReshapeAlias", "Squeeze", "Unsqueeze", "ViewBackward")
_VIEW_NODES = (
    *_RESHAPE_NODES,
    *"AsStrided Conj Expand Permute Select Slice TBackward Transpose Unfold View".split(),
)

GLOBAL_HOOKS_WARNING = re.compile(r"Using `torch.compile\(module\)` when there are global hooks")

DispatchMode = _python_dispatch.TorchDispatchMode
count_modes = torch._C._len_torch_dispatch_stack


def pop_modes(*, tracers_too: bool) -> list[Any]:
    """Switch this thread's dispatch modes off, and return them for `push_modes`.

    PyTorch's own modes, by which it traces programs, lie below all others.
    """
    stack = _python_dispatch._get_current_dispatch_mode_stack()
    count = sum(tracers_too or not mode.is_infra_mode() for mode in stack)
    return [_python_dispatch._pop_mode() for _ in range(count)]


def push_modes(modes: list[Any]) -> None:
    """Undo `pop_modes`."""
    for mode in reversed(modes):
        _python_dispatch._push_mode(mode)


def remove_mode(mode: Any) -> None:
    """Take a mode off this thread's stack, wherever in it it is."""
    if mode in _python_dispatch._get_current_dispatch_mode_stack():
        push_modes([other for other in pop_modes(tracers_too=False) if other is not mode])


def is_working_out_shapes() -> bool:
    """Whether operations are being run on fake tensors, as DTensor does to place their outputs."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def local_shard(x: Any) -> Any:
    """Return this rank's part of a DTensor. Unlike `to_local`, it runs no operation."""
    return x._local_tensor


def outside_transforms() -> Any:
    """Return a context in which `torch.func` does not wrap the results of operations."""
    return torch._C._DisableFuncTorch()


def _unwrap(x: Any, *, recurse: bool = True) -> Any:
    if not torch._C._functorch.is_functorch_wrapped_tensor(x):
        return x
    inner = torch._C._functorch.get_unwrapped(x)
    return _unwrap(inner) if recurse else inner


# Gives the tensor behind the wrappers of `torch.func`. It is public from PyTorch 2.7 on.
unwrapped = getattr(torch.func, "debug_unwrap", _unwrap)


def version(x: Any) -> int | None:
    """Return the count of writes to a tensor, unless it keeps none."""
    return None if x.is_inference() else int(x._version)


def set_version(x: Any, count: int) -> None:
    """Set the count of writes to a tensor, once the later ones have been taken back."""
    try:
        torch._C._autograd._unsafe_set_version_counter((x,), (count,))
    except TypeError:  # older versions take one tensor
        torch._C._autograd._unsafe_set_version_counter(x, count)


def version_counter(x: Any) -> int:
    """Return the count of a tensor that is known to keep one, even if it has inference data."""
    return int(x._version)


def largest_magnitudes(tensors: Sequence[Any]) -> Sequence[Any]:
    """Return each tensor's, or NaN, in a few launches for all of them."""
    return torch._foreach_norm(tensors, float("inf"))  # type: ignore[no-any-return]


def norms(tensors: Sequence[Any], dtype: Any) -> Sequence[Any]:
    """Return each tensor's L2 norm, computed in `dtype`, in a few launches for all of them."""
    return torch._foreach_norm(tensors, 2, dtype=dtype)  # type: ignore[no-any-return]


def copy_each(targets: Sequence[Any], sources: Sequence[Any]) -> None:
    """Copy each source into its target, in a few launches if all have one dtype and device."""
    torch._foreach_copy_(targets, sources)


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """From a gradient hook, have a function called when the pass ends, before any queued later."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_uneven_inputs(wrapper: Any) -> bool:
    """Whether DDP has been put under `Join`, so that some ranks may stop stepping early."""
    return bool(wrapper._join_config.enable)


def takes_found_inf(optimizer: Any) -> bool:
    """Whether a loss scaler calls this optimizer even after an overflow, and tells it so."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def has_compiled_forward(module: Any) -> bool:
    """Whether calling a module enters `torch.compile` at once."""
    forward = vars(module).get("forward")
    return module._compiled_call_impl is not None or hasattr(forward, "_torchdynamo_orig_callable")


def callers_context() -> contextvars.Context | None:
    """In a backward pass, return the context that it was called in, if PyTorch has kept it."""
    kept = torch._C._is_key_in_tls("context")
    return torch._C._get_obj_in_tls("context") if kept else None


def gradient_hooks(x: Any) -> list[dict[Any, Any]]:
    """Return the tables in which a tensor keeps the hooks that were registered on it."""
    tables = (x._backward_hooks, x._post_accumulate_grad_hooks)
    return [table for table in tables if table is not None]


def has_saved_tensors_hooks() -> bool:
    """Whether what autograd saves on this thread goes through hooks, as inside a checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_from_torchscript(error: Exception) -> bool:
    """Whether TorchScript's interpreter has made `error` of another, of which it keeps no trace."""
    return type(error) is RuntimeError and "TorchScript" in str(error)


def control_flow_being_traced() -> str | None:
    """Name the branch or loop whose body AOTAutograd is tracing, if it is. Only the stack tells."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)]
    body = next((_CONTROL_FLOW[file] for file in files if file in _CONTROL_FLOW), None)
    return body if _AOT_AUTOGRAD.issubset(files) else None


def starts_backward(code: CodeType) -> bool:
    """Whether this is the last Python function before autograd's engine runs."""
    return code.co_name == "_engine_run_backward"


def next_node_number() -> int:
    """Return the number that the next autograd node made on this thread will get."""
    return int(torch.autograd._get_sequence_nr())


def number_of(node: Any) -> int:
    """Return the number that an autograd node got from the thread that made it."""
    return int(node._sequence_nr())


def running_node() -> "torch.autograd.graph.Node | None":
    """Return the autograd node that this thread is running, or whose outputs it is summing."""
    return torch._C._current_autograd_node()


def forward_name(node: "torch.autograd.graph.Node") -> str:
    """Name the operation that an autograd node differentiates: ``pow`` for ``PowBackward1``."""
    stem = re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])
    return re.sub(r"(?<=.)(?=[A-Z])", "_", stem).lower()


def is_view_node(node: "torch.autograd.graph.Node") -> bool:
    """Whether an autograd node is that of a view. Only its name tells."""
    return bool(node.name().startswith(_VIEW_NODES))


def is_reshape_node(node: "torch.autograd.graph.Node") -> bool:
    """Whether an autograd node is that of a view with the same elements in the same order."""
    return bool(node.name().startswith(_RESHAPE_NODES))


def is_write_through_view(node: "torch.autograd.graph.Node") -> bool:
    """Whether an autograd node is the one that a base gets when a view of it is written to."""
    return "CopySlices" in node.name()


def is_zero_stand_in(x: Any) -> bool:
    """Whether `x` is autograd's stand-in for zeros, which has no memory."""
    return bool(x._is_zerotensor())


def arguments_of(operator: Any) -> Any:
    """Return what an operator's schema says of its arguments, such as which it writes to."""
    return operator._schema.arguments
