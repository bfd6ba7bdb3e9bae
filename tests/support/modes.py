"""The floating-point mode of the calling thread."""

import contextlib
import ctypes
import platform

import pytest


@contextlib.contextmanager
def flush_to_zero():
    """Flush subnormal results to zero, and read subnormal inputs as zero."""
    if (platform.libc_ver()[0], platform.machine()) != ("glibc", "x86_64"):
        pytest.skip("sets the x86 control register through glibc")
    libm = ctypes.CDLL("libm.so.6")
    saved, flushing = (ctypes.c_uint32 * 8)(), (ctypes.c_uint32 * 8)()
    libm.fegetenv(saved)
    libm.fegetenv(flushing)
    flushing[7] |= 0x8040  # MXCSR
    libm.fesetenv(flushing)
    try:
        yield
    finally:
        libm.fesetenv(saved)
