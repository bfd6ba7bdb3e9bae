"""The environment variables that steer the kernels. They are read at each call."""

import os
from collections.abc import Callable, Sequence

# `os.environ` takes longer to miss a variable than the kernel takes to read 1,000 values.
getenv: Callable[[str], str | None]
try:
    from ._cpu import getenv
except ImportError:
    getenv = os.environ.get


def kernels_allowed() -> bool:
    """Whether ``ARRAYCHECK_KERNEL`` leaves the native kernels in use."""
    choice = getenv("ARRAYCHECK_KERNEL")
    if not choice or choice == "auto":
        return True
    if choice == "array-api":
        return False
    msg = f"ARRAYCHECK_KERNEL must be 'auto' or 'array-api', not {choice!r}"
    raise ValueError(msg)


def max_threads() -> int:
    """Return the most threads that the CPU kernel may use, or 0 for every usable CPU."""
    if setting := os.environ.get("ARRAYCHECK_THREADS"):
        if not (setting.isdecimal() and int(setting) > 0):
            msg = f"ARRAYCHECK_THREADS must be a positive whole number, not {setting!r}"
            raise ValueError(msg)
        return min(int(setting), 1 << 16)
    # Launchers set this so that the processes of one machine do not fight over its cores.
    shared = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(shared), 1 << 16) if shared.isdecimal() else 0


def instruction_set(available: Sequence[str]) -> int:
    """Return the position of ``ARRAYCHECK_SIMD`` in `available`, by default the last."""
    choice = os.environ.get("ARRAYCHECK_SIMD") or available[-1]
    if choice not in available:
        msg = f"ARRAYCHECK_SIMD must be one of {', '.join(available)} on this CPU, not {choice!r}"
        raise ValueError(msg)
    return available.index(choice)
