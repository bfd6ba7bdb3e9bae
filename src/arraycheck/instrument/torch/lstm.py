"""One layer of an LSTM in float64, which oneDNN's operator for `nn.LSTM` on the CPU lacks.

The signatures are those of ``aten.mkldnn_rnn_layer`` and of its derivative. The sequence is on the
first axis whatever `batch_first` says, since PyTorch has transposed it already.
"""

from collections.abc import Callable
from typing import Any

import torch


def _layer(tensors: list[torch.Tensor], *, reverse: bool, has_biases: bool) -> list[torch.Tensor]:
    x, input_weight, hidden_weight, input_bias, hidden_bias, hidden, cell = tensors
    projected = x @ input_weight.T
    if has_biases:  # otherwise their places hold anything
        projected = projected + input_bias + hidden_bias
    outputs = []
    for row in projected.flip(0) if reverse else projected:
        enter, forget, candidate, leave = (row + hidden @ hidden_weight.T).chunk(4, -1)
        cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
        hidden = leave.sigmoid() * cell.tanh()
        outputs.append(hidden)
    return [torch.stack(outputs[::-1] if reverse else outputs), hidden, cell]


def _forward(*args: Any) -> list[Any]:
    outputs = _layer(list(args[:7]), reverse=args[7], has_biases=args[12])
    return [*outputs, None]  # the last is oneDNN's workspace, which `_backward` does without


def _backward(*args: Any) -> list[Any]:
    with torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in args[:7]]
        outputs = _layer(inputs, reverse=args[13], has_biases=args[17])
        total = sum(
            (y * g).sum() for y, g in zip(outputs, args[10:13], strict=True) if g is not None
        )
        gradients = list(torch.autograd.grad(total, inputs, materialize_grads=True))
    if not args[17]:
        gradients[3:5] = [inputs[1].new_zeros(len(inputs[1])) for _ in range(2)]
    return gradients


OPERATIONS: dict[str, Callable[..., list[Any]]] = {
    "mkldnn_rnn_layer": _forward,
    "mkldnn_rnn_layer_backward": _backward,
}
