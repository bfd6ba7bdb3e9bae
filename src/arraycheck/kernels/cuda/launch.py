"""Compiling the kernel, and running a batch of arrays with one wait for each device."""

import itertools
import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy.cuda import runtime

from ...core.partial import Partial
from ...core.parts import Deferred, Part
from . import GpuMemory, plan, source, streams, warn, workspace

# A launch needs scratch memory for each of its blocks. This many read 8 GiB at least.
_MAX_LAUNCH_BLOCKS = 1 << 16

_COUNT = struct.Struct("<I")
_JOB_BYTES = plan.PLACE.size + plan.LAYOUT.size
# CuPy passes a NumPy array of one structure by value.
_ARGUMENT = np.dtype([("launch", "u1", plan.POINTERS.size + plan.FORMAT.size + _JOB_BYTES)])


class _Kernel(NamedTuple):
    function: Any
    resident: int  # how many of its blocks the device runs at once


class _Task(NamedTuple):
    """An array that is ready to be read. It keeps the memory alive."""

    memory: GpuMemory
    kernel: _Kernel
    plan: plan.Plan


_kernels: dict[tuple[int, source.Variant], _Kernel | None] = {}


def read(memory: GpuMemory, wanted: int) -> Part | None:
    """Make sure of the kernel, and plan the reading. None if the kernel cannot take the array."""
    pointer, shape, strides, dtype, _ = memory.buffer
    variant = source.VARIANTS.get(dtype.name)
    if variant is None:
        return None
    try:
        kernel = _kernels[memory.device, variant]
    except KeyError:
        kernel = _compile(memory, variant)
    if kernel is None:
        return None
    if 0 in shape or (wanted and not dtype.is_float):
        return Partial(math.prod(shape), kernel="cuda")
    how = plan.plan(dtype.name, shape, strides, pointer % plan.VECTOR_BYTES, kernel.resident)
    return Deferred(_run, _Task(memory, kernel, how))


def _compile(memory: GpuMemory, variant: source.Variant) -> _Kernel | None:
    key, device = (memory.device, variant), cupy.cuda.Device(memory.device)
    try:
        processors = device.attributes["MultiProcessorCount"]
    except runtime.CUDARuntimeError as error:  # this CuPy may need a newer driver
        return _give_up(key, error)
    with device:
        if memory.stream is not None:  # loading a module could spoil a capture
            streams.refuse_capture(memory.stream)
        try:
            code = source.text() + variant.definition()
            function = cupy.RawKernel(code, variant.name, source.OPTIONS)
            function.compile()
        except Exception as error:  # NVRTC, its headers and the driver each fail in their own way
            return _give_up(key, error)
    return _kernels.setdefault(key, _Kernel(function, processors * variant.resident_blocks))


def _give_up(key: tuple[int, source.Variant], error: Exception) -> _Kernel | None:
    _kernels[key] = None
    warn(f"{type(error).__name__}: {error}")
    return None


def _run(tasks: list[_Task], wanted: int) -> list[Partial]:
    """Read the arrays. A search reads them in full too."""
    batches: dict[int, _Batch] = {}
    for number, task in enumerate(tasks):
        device = task.memory.device
        if device not in batches:
            batches[device] = _Batch(device)
        batches[device].add(number, task)
    try:
        for batch in batches.values():
            batch.start()
    finally:
        # Whatever went wrong, the arrays must outlive the work that has been queued.
        for batch in batches.values():
            batch.wait()
    results = {number: r for batch in batches.values() for number, r in batch.take_results()}
    return [results[number] for number in range(len(tasks))]


class _Launch:
    """Arrays of one dtype, and the tables that describe them to the kernel."""

    def __init__(self) -> None:
        self.tasks: list[tuple[int, _Task]] = []
        self.blocks = 0
        self.jobs, self.axes, self.owners = bytearray(), bytearray(), bytearray()

    def add(self, number: int, task: _Task) -> None:
        how = task.plan
        lowest = task.memory.buffer.pointer + how.offset
        self.jobs += plan.PLACE.pack(lowest, self.blocks, len(self.axes) // plan.AXIS.size)
        self.jobs += how.layout
        self.axes += how.axes
        self.owners += _COUNT.pack(len(self.tasks)) * how.blocks
        self.blocks += how.blocks
        self.tasks.append((number, task))

    def append_tables(self, upload: bytearray) -> tuple[int, ...] | None:
        """Return where they start, or None if the argument alone can describe the work."""
        if self.blocks == 1 and not self.axes:
            return None
        starts = []
        for table in (self.jobs, self.owners, self.axes, bytes(_COUNT.size * len(self.tasks))):
            starts.append(len(upload))
            upload += table + bytes(-len(table) % 8)
        return tuple(starts)

    def queue(self, tables: list[int], partials: int, results: int) -> None:
        _, first = self.tasks[0]
        argument = b"".join(
            [
                plan.POINTERS.pack(*tables, partials, results),
                plan.format_of(first.plan.dtype.name),
                self.jobs[:_JOB_BYTES],
            ]
        )
        first.kernel.function(
            (self.blocks,), (plan.BLOCK_THREADS,), (np.frombuffer(argument, _ARGUMENT),)
        )


class _Batch:
    """All the work for one device, on one stream.

    Its workspace holds the tables, then the results, then the blocks' partial results.
    """

    def __init__(self, device: int) -> None:
        self._device = cupy.cuda.Device(device)
        self._stream: int | None = None
        self._producers: dict[int, None] = {}
        self._count = 0
        self._launches: list[_Launch] = []
        self._filling: dict[str, _Launch] = {}

    def add(self, number: int, task: _Task) -> None:
        if task.memory.stream is not None:
            self._producers[streams.canonical(task.memory.stream)] = None
        launch = self._filling.get(task.plan.dtype.name)
        if launch is None or launch.blocks + task.plan.blocks > _MAX_LAUNCH_BLOCKS:
            launch = self._filling[task.plan.dtype.name] = _Launch()
            self._launches.append(launch)
        launch.add(number, task)
        self._count += 1

    def start(self) -> None:
        upload = bytearray()
        tables = [launch.append_tables(upload) for launch in self._launches]
        results = self._results_at = len(upload)
        partials = results + self._count * plan.RESULT.size
        size = partials + max(launch.blocks for launch in self._launches) * plan.RESULT.size
        with self._device:
            for producer in self._producers:
                streams.refuse_capture(producer)
            space = self._space = workspace.borrow(self._device.id, size)
            device, host = space.device_address, space.host_address
            stream, *others = self._producers or [space.stream.ptr]
            self._stream = stream
            for other in others:
                runtime.eventRecord(space.event.ptr, other)
                runtime.streamWaitEvent(stream, space.event.ptr)
            if upload:
                space.host[:results] = upload
                runtime.memcpyAsync(device, host, results, runtime.memcpyHostToDevice, stream)
            with streams.current(stream):
                at = device + results
                for launch, starts in zip(self._launches, tables, strict=True):
                    addresses = [device + start for start in starts] if starts else [0] * 4
                    launch.queue(addresses, device + partials, at)
                    at += len(launch.tasks) * plan.RESULT.size
            back = runtime.memcpyDeviceToHost
            runtime.memcpyAsync(host + results, device + results, partials - results, back, stream)

    def wait(self) -> None:
        if self._stream is not None:
            with self._device:  # the default streams' handles mean those of the current device
                runtime.streamSynchronize(self._stream)

    def take_results(self) -> Iterator[tuple[int, Partial]]:
        offsets = itertools.count(self._results_at, plan.RESULT.size)
        for launch in self._launches:
            for number, task in launch.tasks:
                yield number, plan.interpret(task.plan, self._space.host, next(offsets))
        self._space.give_back()
