"""The way out of `torch.compile`, for code that reads real values."""

from collections.abc import Callable
from typing import Any

import torch


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


outside = torch.compiler.disable(_call, reason="arraycheck reads real values; probe() compiles")
