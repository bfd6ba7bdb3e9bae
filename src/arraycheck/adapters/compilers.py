"""Compilers that trace arraycheck's own Python, and so must be met before any of it runs."""

import sys
from collections.abc import Callable
from typing import Any


def probe_for_compiler() -> Callable[..., Any] | None:
    """Return a probe that the compiler now tracing the caller can follow, if one is."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.compiler.is_compiling():
        return None
    from .torch.compiled import probe

    return probe
