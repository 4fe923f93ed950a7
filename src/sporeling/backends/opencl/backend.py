"""The OpenCL back end as the scheduler sees it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from sporeling.backends.opencl import kernels
from sporeling.backends.opencl.device import Device, failing_as, refuse_after_fork
from sporeling.backends.opencl.limits import Limits
from sporeling.backends.opencl.lowering import Lowering
from sporeling.backends.opencl.program import OpenClProgram
from sporeling.backends.opencl.registry import decline
from sporeling.errors import DeviceError
from sporeling.graph import Graph, Node
from sporeling.schedule.backend import Progress

kernels.register_all()


class OpenClBackend:
    name = "opencl"

    def __init__(self, device: Device, precision: str = "fp32", limits: Limits | None = None) -> None:
        self.device, self.description = device, device.description
        self.kind = "gpu" if device.is_apart else None
        self._limits = limits or device.limits
        self.precision_of: Callable[[str], str] = lambda name: precision  # a session puts its plan here

    def decline(self, node: Node) -> str | None:
        return decline(node, self._limits)

    def compile(self, graph: Graph, progress: Progress | None = None) -> OpenClProgram:
        refuse_after_fork(DeviceError)
        if progress:
            progress("building OpenCL kernels", 0, 0)
        limits = self._limits
        with failing_as(DeviceError, f"build the model for {self.description}"):
            while True:
                lowered = Lowering(graph, limits, lambda name: self.precision_of(name) == "fp16").run()
                self.device.build(lowered.sources)
                sizes = {launch.kernel: launch.group_size for step in lowered.steps for launch in step.launches}
                if limits.group_size == 1 or all(self.device.largest_group(name) >= n for name, n in sizes.items()):
                    return OpenClProgram(self.device, lowered)
                # A kernel that needs many registers may allow fewer work-items than its device does.
                limits = replace(limits, group_size=limits.group_size // 2)
