"""PyTorch."""

from .tensors import TorchAdapter

ADAPTER = TorchAdapter()
