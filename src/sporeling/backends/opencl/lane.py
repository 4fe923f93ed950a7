"""What one run at a time has to itself: a queue, an arena, and kernels with their arguments set."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyopencl as cl

from sporeling.backends.lowering.views import Buffer
from sporeling.backends.opencl.device import Device
from sporeling.backends.opencl.memory import Layout, Sizes
from sporeling.graph import Array
from sporeling.runtime.context import Context


class Lane:
    def __init__(self, device: Device, layout: Layout, constants: Mapping[Buffer, Any], *, is_timed: bool) -> None:
        self._device, self._layout = device, layout
        properties: Any = cl.command_queue_properties.PROFILING_ENABLE if is_timed else 0
        self.queue = cl.CommandQueue(device.context, device.handle, properties)
        self._own = dict(constants)
        self.memory: dict[Buffer, Any] = {}
        self._kernels = [device.kernel(launch.kernel) for launch in layout.launches]
        self._arguments: list[list[Any]] = [[None] * len(launch.arguments) for launch in layout.launches]
        self._prepared: tuple[Sizes, dict[Buffer, int]] | None = None
        self._transfers: list[Any] = []  # pyopencl waits for one as soon as its event is dropped

    def prepare(self, sizes: Sizes, bound: Mapping[Buffer, Any]) -> None:
        """`bound` is the caller's memory, which stands in for some buffers. A steady run finds nothing to do."""
        # By identity, since a new buffer may get the handle of one that the caller released.
        wanted_state = sizes, {buffer: id(memory) for buffer, memory in bound.items()}
        if self._prepared == wanted_state:
            return
        self._prepared = None
        for buffers, size in zip(self._layout.regions, sizes.regions):
            held = self._own.get(buffers[0])
            if held is None or held.size < size:
                self._own.update(dict.fromkeys(buffers, self._device.allocate(size)))
        self.memory = {**self._own, **bound}
        for buffer, table in sizes.tables.items():
            self.upload(buffer, table)
        for kernel, known, wanted, count in zip(self._kernels, self._arguments, sizes.arguments, sizes.work_items):
            for place, item in enumerate(wanted if count else ()):
                if isinstance(item, Buffer):
                    if known[place] is not self.memory[item]:
                        kernel.set_arg(place, self.memory[item])
                        known[place] = self.memory[item]
                elif known[place] != item:
                    kernel.set_arg(place, np.int32(item))
                    known[place] = item
        self._prepared = wanted_state

    def upload(self, buffer: Buffer, array: Array) -> None:
        if array.size:
            self._transfers.append(cl.enqueue_copy(self.queue, self.memory[buffer], array, is_blocking=False))

    def download(self, buffer: Buffer, array: Array) -> Array:
        """The array is filled by the time that `wait` returns."""
        if array.size:
            self._transfers.append(cl.enqueue_copy(self.queue, array, self.memory[buffer], is_blocking=False))
        return array

    def launch(self, sizes: Sizes, context: Context) -> list[Any]:
        """An event for each launch; None for one with nothing to do."""
        events, enqueue = [], cl.enqueue_nd_range_kernel
        for kernel, launch, count in zip(self._kernels, self._layout.launches, sizes.work_items):
            context.check()
            events.append(enqueue(self.queue, kernel, (count,), (launch.group_size,)) if count else None)
        return events

    def wait(self) -> None:
        transfers, self._transfers = self._transfers, []
        self.queue.finish()
        if any(event.command_execution_status < 0 for event in transfers):
            cl.wait_for_events(transfers)  # raises what `finish` keeps quiet about
