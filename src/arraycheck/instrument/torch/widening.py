"""Running PyTorch's dispatched operations in a wider type.

The operations were recorded below autograd and autocast. So the backward pass and autocast's casts
are among them as ordinary operations, and a cast is widened like any other dtype in the arguments.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...adapters.torch import private
from ...adapters.torch.unobserved import without_autocast_or_grad
from ...tracing import values
from ...tracing.hooks import Invocation, MemoryLayout, OpCall
from ..operands import map_leaves
from ..widening import CannotRunError, Recipe, Widener, is_float, widened
from . import lstm
from .hooks import HOOKS, _outputs, _written_tensors
from .operations import describe

_GIVE_PYTHON_VALUES = frozenset({"_local_scalar_dense", "item", "allclose", "equal", "is_nonzero"})
# These take a tensor only for its shape, or for the odds of a draw.
_ONLY_DRAW = ("_like", "bernoulli", "multinomial", "poisson", "binomial")
# An operation that is tagged as random draws nothing if one of these arguments is zero or false.
_SWITCHES = ("dropout_p", "dropout", "train")


class TorchWidener(Widener):
    """PyTorch's widener."""

    hooks = HOOKS
    kinks = {  # noqa: RUF012
        **dict.fromkeys("threshold_backward leaky_relu_backward hardtanh_backward".split(), 1),
        **dict.fromkeys("hardswish_backward hardsigmoid_backward".split(), 1),
        **dict.fromkeys("sgn sign".split(), 0),
    }

    scratch = {"mkldnn_rnn_layer": 3}  # noqa: RUF012

    def cast(self, x: torch.Tensor, dtype: str, *, copy: bool = False) -> torch.Tensor:
        return x.to(getattr(torch, dtype), copy=copy)

    def run(self, recipe: Recipe, operands: Sequence[Any], target: str | None) -> list[Any]:
        assert recipe.invocation is not None
        function, args, kwargs = recipe.invocation(operands)
        if target is not None:
            args, kwargs = self._widen_arguments(recipe, function, args, kwargs, target)
        if recipe.op in lstm.OPERATIONS and target is not None:
            return lstm.OPERATIONS[recipe.op](*args)
        if recipe.op == "_amp_foreach_non_finite_check_and_unscale_" and target is not None:
            return _unscale(*args)
        result = function(*args, **kwargs)
        if recipe.op in _GIVE_PYTHON_VALUES:
            like = args[0].dtype if isinstance(result, (float, complex)) else None
            return [torch.tensor(result, dtype=like, device="cpu")]
        if function is _dropout:
            return list(result)
        operation = describe(function)._replace(first_output_only=False)
        return _outputs(operation, result, _written_tensors(operation, args, kwargs))

    def _widen_arguments(
        self,
        recipe: Recipe,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        target: str,
    ) -> tuple[list[Any], dict[str, Any]]:
        def widen(x: Any) -> Any:
            if isinstance(x, torch.dtype):
                return getattr(torch, widened(values.dtype_name(x), target))
            # The operands are wide already, but not the tensors that are only written to.
            return self.cast(x, widened(self.dtype(x), target)) if torch.is_tensor(x) else x

        args, kwargs = map_leaves((list(args), kwargs), widen)
        if recipe.op.startswith("_fused_"):  # an optimizer takes these two only in float32
            flags = {key: kwargs.get(key) for key in ("grad_scale", "found_inf")}
            kwargs |= {key: x.float() for key, x in flags.items() if x is not None}
        if recipe.op in ("_softmax", "_log_softmax"):
            args[2] = False  # `half_to_float`
        dtype = recipe.dtypes[0] if recipe.dtypes else None
        tensors = [x for x in args if torch.is_tensor(x)]
        if dtype is None or not is_float(dtype) or any(map(HOOKS.is_inexact, tensors)):
            return args, kwargs
        # With no float to go by, as in `arange` or an integer's `sqrt`, the default dtype is used.
        wide = getattr(torch, widened(dtype, target))
        if any(a.name == "dtype" and a.kwarg_only for a in private.arguments_of(function)):
            return args, kwargs | {"dtype": wide}
        if describe(function).elementwise and recipe.op != "where":
            args = [x.to(wide) if torch.is_tensor(x) else x for x in args]
        return args, kwargs

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        modes = private.pop_modes(tracers_too=True)
        try:
            with torch.inference_mode(False), without_autocast_or_grad(), values.quietly():
                yield
        finally:
            private.push_modes(modes)

    def draws(self, call: OpCall) -> bool:
        if not call.random or call.invocation is None:
            return False
        function, args, kwargs = call.invocation(call.operands)
        for position, argument in enumerate(private.arguments_of(function)):
            if argument.name in _SWITCHES:
                default = kwargs.get(argument.name, argument.default_value)
                value = args[position] if position < len(args) else default
                if value is not None and not value:
                    return False
        return True

    def as_deterministic(self, call: OpCall, outputs: Sequence[Any]) -> OpCall | None:
        if call.op == "native_dropout":  # as on a GPU; it returns its mask too
            operands = [call.operands[0], outputs[1].clone(), float(call.operands[1])]
            return dataclasses.replace(
                call, operands=operands, invocation=functools.partial(_invocation, _dropout)
            )
        if any(map(HOOKS.is_inexact, call.operands)) and not any(
            part in call.op for part in _ONLY_DRAW
        ):
            msg = "it draws random numbers inside its computation, where they cannot be repeated"
            raise CannotRunError(msg)
        return None

    def exported(self, call: OpCall) -> Any:
        if call.op not in _GIVE_PYTHON_VALUES:
            return None
        return self.run(Recipe(call.op, call.invocation, (), ()), call.operands, None)[0]

    def extent(self, owner: Any) -> tuple[int, int]:
        return 0, owner.nbytes()

    def flat(self, owner: Any, like: torch.Tensor) -> torch.Tensor:
        with private.outside_transforms():
            empty = torch.empty(0, dtype=like.dtype, device=like.device)
            return empty.set_(owner, 0, (owner.nbytes() // like.itemsize,), (1,))

    def zeros(self, size: int, like: torch.Tensor) -> torch.Tensor:
        return like.new_zeros(size)

    def strided(self, flat: torch.Tensor, layout: MemoryLayout, *, parts: int = 0) -> torch.Tensor:
        if parts:
            flat = flat.view(flat.dtype.to_real() if parts == 1 else flat.dtype.to_complex())
        return flat.as_strided(layout.shape, layout.strides, flat.storage_offset() + layout.start)

    def lazy_form(self, x: torch.Tensor) -> Callable[[Any], Any] | None:
        return torch.conj_physical if x.is_conj() else torch.neg if x.is_neg() else None


def _invocation(function: Callable[..., Any], operands: Sequence[Any]) -> Invocation:
    return Invocation(function, operands, {})


def _dropout(x: torch.Tensor, mask: torch.Tensor, p: float) -> tuple[torch.Tensor, torch.Tensor]:
    return x * mask * (0.0 if p == 1 else 1 / (1 - p)), mask


def _unscale(
    gradients: list[torch.Tensor], found_inf: torch.Tensor, inverse: torch.Tensor
) -> list[torch.Tensor]:
    """Do as `GradScaler`'s operator does, which takes its two scalars only in float32."""
    is_finite = all(gradient.isfinite().all() for gradient in gradients)
    unscaled = [gradient * inverse.reshape(()) for gradient in gradients]
    return [*unscaled, found_inf if is_finite else torch.ones_like(found_inf)]


WIDENER = TorchWidener()
