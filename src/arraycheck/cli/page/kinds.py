"""Whether a tensor is a weight, a gradient or an activation, where the log shows it.

A monitor says so in the operation's place. For `watch`, `probe` and `check` it has to follow from
the phase, the operation and the name, and a tensor is left unnamed if it does not. In particular,
``fc.weight`` alone proves nothing: gradients and an optimizer's moments go by that name too.
"""

import re
from collections.abc import Sequence

from ...comparing.logs.runs import CAST

WEIGHT, GRADIENT, ACTIVATION, LOSS = "weight", "gradient", "activation", "loss"
_OPTIMIZER = "optimizer"  # `watch` gives this name to the operations of an optimizer's step

# Each of these matches one whole part of a dotted name.
_GRADIENT_PART = re.compile(r"(\w+[_@])?grad(s|ients?)?", re.IGNORECASE).fullmatch
_WEIGHTS_ROOT = re.compile(r"params|parameters|weights?").fullmatch
_MODEL_ROOT = re.compile(r"model|module|net|network").fullmatch
_WEIGHT_LEAF = re.compile(r"(in_proj_)?(weight|bias|kernel)(_[ih]h_l[0-9]+)?").fullmatch
_ACTIVATION_PART = re.compile(r"activations?|acts|hidden_states|logits").fullmatch
_OUTPUT_LEAF = re.compile(r"act|hidden|out|output").fullmatch  # if a gradient flows through it

# These operations, without a prefix such as ``aten.``, compute a layer's output.
_PRODUCT = re.compile(r"b?mm|matmul|dot_general|conv_general_dilated").fullmatch
_LAYER = re.compile(
    r"addmm|baddbmm|linear|convolution|embedding|relu|gelu|silu|(_safe|_log)?_?softmax"
    r"|(native_)?(layer|batch|group)_norm|_scaled_dot_product_\w*attention(_for_cpu)?"
).fullmatch
# These may as well rearrange a weight, or make a mask.
_NO_LAYER = re.compile(
    r"t|transpose|permute|reshape|view|broadcast_in_dim|clone|copy|cat"
    r"|bernoulli|(rand|ones|zeros|full|empty)\w*"
).fullmatch

_Texts = Sequence[str | None]


def kinds_of(ops: _Texts, names: _Texts, phases: _Texts, sizes: Sequence[int | None]) -> _Texts:
    """Return the kind of each tensor, or None. Each is evidence for the others."""
    operations = [op and op.removeprefix("aten.").partition(".")[0].removesuffix("_") for op in ops]
    tensors = list(zip(operations, names, phases, sizes, strict=True))
    has_gradient = set()
    activation_sizes = set()
    for op, name, phase, size in tensors:
        parts = (name or "").split(".")
        if not op and (phase == "backward" or any(map(_GRADIENT_PART, parts))):
            has_gradient.add(".".join(part for part in parts if not _GRADIENT_PART(part)))
        is_in_module = name not in (None, _OPTIMIZER) and phase == "forward"
        if op and is_in_module and (_LAYER(op) or _PRODUCT(op)):
            activation_sizes.add(size)

    def kind(op: str | None, name: str | None, phase: str | None, size: int | None) -> str | None:
        if op in (WEIGHT, GRADIENT, ACTIVATION, LOSS):
            return op
        if phase == "backward":  # which computes activations again, if they were checkpointed
            return None if op and _LAYER(op) else GRADIENT
        if op and op.endswith("_grad"):  # Paddle's, which has no phases
            return GRADIENT
        if op and name == _OPTIMIZER:
            return _OPTIMIZER
        if name is None:
            return None
        named = _by_name(name, is_differentiated=name in has_gradient)
        if op in (None, "observed") or named in (WEIGHT, GRADIENT):
            return named
        # An operation in a module. Those on its weights alone give outputs of other sizes.
        if op and phase == "forward" and size in activation_sizes:
            return None if CAST.fullmatch(op) or _NO_LAYER(op) else ACTIVATION
        return None

    return [kind(*tensor) for tensor in tensors]


def _by_name(name: str, *, is_differentiated: bool) -> str | None:
    parts = name.split(".")
    if any(map(_GRADIENT_PART, parts)):
        return GRADIENT
    if _WEIGHTS_ROOT(parts[0]):
        return WEIGHT
    if _WEIGHT_LEAF(parts[-1]) and len(parts) > 1:
        return WEIGHT if is_differentiated or _MODEL_ROOT(parts[0]) else None
    if _MODEL_ROOT(parts[0]):  # a parameter or a buffer
        return None
    if any(map(_ACTIVATION_PART, (parts[0], parts[-1]))):
        return ACTIVATION
    if is_differentiated and _OUTPUT_LEAF(parts[-1]):
        return ACTIVATION
    return LOSS if name == LOSS else None
