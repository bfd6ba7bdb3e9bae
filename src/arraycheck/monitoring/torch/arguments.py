"""The forms in which `monitor` takes a model, optimizers and a scaler."""

from typing import Any

import torch
from torch import nn

from ..observing import not_torch
from .updates import unwrapped


def validate(model: Any, optimizer: Any, scaler: Any) -> tuple[Any, list[Any], Any]:
    """Return one module or None, a list of optimizers, and the scaler. Raise for anything else."""
    if isinstance(model, torch.optim.Optimizer):
        msg = "the model comes first: write monitor(model, optimizer), or monitor(optimizer=...)"
        raise TypeError(msg)
    for part in _items(model):
        if not isinstance(part, nn.Module):
            raise not_torch(part)
    if isinstance(model, dict):
        model = nn.ModuleDict(model)
    elif isinstance(model, (list, tuple)):
        model = nn.ModuleList(model) if model else None
    given = _items(optimizer)
    optimizers = list({id(one): one for one in map(unwrapped, given)}.values())
    for one in optimizers:
        if not isinstance(one, torch.optim.Optimizer):
            raise not_torch(one)
    if model is None and not optimizers:
        msg = "monitor has nothing to attach to; pass the model, the optimizer or both"
        raise TypeError(msg)
    if scaler is None:  # Accelerate's optimizer has the scaler that it steps by
        found = (getattr(one, "scaler", None) for one in given)
        scaler = next((one for one in found if isinstance(one, torch.amp.GradScaler)), None)
    elif not isinstance(scaler, torch.amp.GradScaler):
        msg = f"scaler must be a torch.amp.GradScaler, not a {type(scaler).__name__}"
        raise TypeError(msg)
    return model, optimizers, scaler


def _items(x: Any) -> list[Any]:
    if isinstance(x, (dict, list, tuple)):
        return list(x.values() if isinstance(x, dict) else x)
    return [] if x is None else [x]
