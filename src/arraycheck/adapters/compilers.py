"""Compilers that trace arraycheck's own Python, and so must be met before any of it runs."""

import os
import sys
from types import ModuleType

# Part of the path of the frames that such a compiler puts between a caller and its callee.
FRAMES = f"{os.sep}torch{os.sep}_dynamo{os.sep}"


def tracing_caller(*, exporting: bool = False) -> ModuleType | None:
    """Return the module that serves the compiler now tracing the caller, if one is.

    It has ``probe``, which that compiler can follow, and ``outside(function, *args, **kwargs)``,
    which it leaves to be run as plain Python. With `exporting`, one that runs the caller on
    tensors with no values counts too.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    if not (torch.compiler.is_dynamo_compiling() or (exporting and torch.compiler.is_exporting())):
        return None
    from .torch import compiled

    return compiled
