"""Putting NumPy arrays on a GPU, real or emulated, with their strides and alignment."""

import numpy as np

from .. import cases


def upload(x):
    """Copy the bytes that `x` spans to the current device. Return where its first element is."""
    import cupy

    memory, start = cases.span(x)
    lead = (x.__array_interface__["data"][0] - start) % 16
    padded = np.concatenate([np.full(lead, 0xFF, np.uint8), memory])
    # Not from the pool, so that a sanitizer knows where it ends.
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.Memory(max(padded.size, 1)), 0)
    if padded.size:
        stream = cupy.cuda.get_current_stream()
        pointer.copy_from_host_async(padded.ctypes.data, padded.size, stream)
        stream.synchronize()
    return pointer + lead + start


def to_cupy(x):
    import cupy

    return cupy.ndarray(x.shape, x.dtype, upload(x), x.strides)


class Interfaced:
    """An array of a library that offers the CUDA array interface and nothing else."""

    __module__ = "interfaced"

    def __init__(self, array, **changes):
        self.array, self.changes = array, changes

    @property
    def __cuda_array_interface__(self):
        return {**self.array.__cuda_array_interface__, **self.changes}


class Exported:
    """An array of a library that offers DLPack and nothing else."""

    __module__ = "exported"

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()
