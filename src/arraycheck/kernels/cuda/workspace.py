"""The scratch memory of a batch of launches.

A workspace is lent to one batch, and comes back only after that batch's stream has been waited
for, so the next may use it on any stream and thread. None is freed, because freeing waits for the
whole device. It is not from CuPy's pool, whose blocks are tied to the stream that last used them.
"""

import collections

import cupy

_MIN_BYTES = 1 << 17


class Workspace:
    """Device memory, and as much pinned host memory for the copies to and from it."""

    def __init__(self, device: int, size: int) -> None:
        self._key = device, size
        self._device_memory = cupy.cuda.Memory(size)
        self._host_memory = cupy.cuda.alloc_pinned_memory(size)
        self.device_address: int = self._device_memory.ptr
        self.host_address: int = self._host_memory.ptr
        self.host = memoryview(self._host_memory).cast("B")
        # For arrays that have their values: the default stream would wait for unrelated work.
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.event = cupy.cuda.Event(disable_timing=True)

    def give_back(self) -> None:
        """Offer it to the next batch. No queued work may still use it."""
        _idle[self._key].append(self)


_idle: collections.defaultdict[tuple[int, int], list[Workspace]] = collections.defaultdict(list)


def borrow(device: int, size: int) -> Workspace:
    """Return a workspace of at least `size` bytes on `device`, which must be current."""
    size = max(1 << (size - 1).bit_length(), _MIN_BYTES)
    try:
        return _idle[device, size].pop()
    except IndexError:
        return Workspace(device, size)
