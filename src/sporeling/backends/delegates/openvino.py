"""OpenVINO, on its CPU, GPU or NPU."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from sporeling.backends.delegates.delegate import Delegate
from sporeling.backends.delegates.program import DelegateProgram, Engine
from sporeling.errors import DeviceError
from sporeling.graph import Array, Graph, Node, TensorType
from sporeling.graph.types import FLOAT32, is_integer
from sporeling.ops.elementwise import Cast, Map, Quantize, Where
from sporeling.ops.indexing import Gather
from sporeling.ops.low_precision import IntegerProduct
from sporeling.ops.movement import Pad
from sporeling.ops.symbolic import Iota
from sporeling.schedule.backend import Progress

_HINTS = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}
_NOT_EXACT = ("float64", "uint32", "uint64")
_LARGEST_INTEGER = 2**24  # it narrows int64 to int32, and takes some integers through float32


@cache
def _core() -> Any:
    # Importing OpenVINO's converter sends a usage report. The package does without a converter that is missing.
    converter = "openvino.tools.ovc"
    hidden = converter not in sys.modules
    if hidden:
        sys.modules[converter] = None  # type: ignore[assignment]
    try:
        import openvino
    except ImportError as error:
        raise DeviceError(f"it needs `pip install sporeling[openvino]` ({error})") from None
    finally:
        if hidden:
            del sys.modules[converter]
    return openvino.Core()


def list_devices() -> list[tuple[str, str]]:
    core = _core()
    version = sys.modules["openvino"].__version__.partition("-")[0]
    names = {device: core.get_property(device, "FULL_DEVICE_NAME").strip() for device in core.available_devices}
    return [(f"openvino:{device}", f"{name}, OpenVINO {version}") for device, name in names.items()]


class Runtime(Delegate):
    name = "openvino"
    largest_integer = _LARGEST_INTEGER

    def __init__(self, which: str, options: Mapping[str, Any], precision: str, threads: int) -> None:
        super().__init__()
        self._core, self._device = _core(), which.upper() or "CPU"
        kind = self._device.partition(":")[0].partition(".")[0]
        if kind not in ("CPU", "AUTO", "HETERO", "MULTI"):
            present = self._core.available_devices
            if not any(self._device in (device, device.partition(".")[0]) for device in present):
                raise DeviceError(f"OpenVINO finds no {self._device}, only {', '.join(present)}")
        options = dict(options)
        self.gains_from_fixed_shapes = str(options.pop("specialize", True)).lower() not in ("false", "0", "no")
        self.kind = kind.lower() if kind in ("GPU", "NPU") else None
        self._settings: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
        if kind == "CPU":
            self._settings["INFERENCE_NUM_THREADS"] = threads
        if kind in ("CPU", "GPU"):
            self._settings["INFERENCE_PRECISION_HINT"] = _HINTS.get(precision, "f32")
        self._settings |= {key.upper(): os.fspath(x) if isinstance(x, os.PathLike) else x for key, x in options.items()}
        hint = self._settings.get("INFERENCE_PRECISION_HINT", "f16" if kind == "NPU" else "f32")
        self.precision = next((ours for ours, theirs in _HINTS.items() if theirs == hint), "fp32")

    def decline(self, node: Node) -> str | None:
        tensors = [value for value in node.inputs + node.outputs if isinstance(value.type, TensorType)]
        if inexact := [value.dtype for value in tensors if value.dtype.name in _NOT_EXACT]:
            return f"it would narrow {inexact[0]}"
        if node.op.kind == "TopK":
            return "it puts equal values in another order"
        integers = [value for value in tensors if is_integer(value.dtype)]
        if any(x.data is not None and np.abs(x.data.astype(float)).max(initial=0) > _LARGEST_INTEGER for x in integers):
            return "it would narrow a large integer constant"
        if any(value in node.outputs for value in integers) and not _keeps_integers_exact(node):
            return "its integer arithmetic is not exact"
        return super().decline(node)

    def compile(self, graph: Graph, progress: Progress | None = None) -> DelegateProgram:
        for node in (node for node in graph.nodes if isinstance(node.op, IntegerProduct)):
            if any(reader is None or reader.op != Cast(FLOAT32) for reader in graph.users.get(node.output, ())):
                raise DeviceError(f"the integer sums of {node.name!r} would not be exact")
        return super().compile(graph, progress)

    def ask(self, model: bytes | str) -> str | None:
        read = self._core.read_model(model)
        taken = self._core.query_model(read, self._device)
        inner = (op for op in read.get_ops() if op.get_type_name() not in ("Parameter", "Constant", "Result"))
        left = {op.get_type_name() for op in inner if op.get_friendly_name() not in taken}
        return f"{self._device} does not support {', '.join(sorted(left))}" if left else None

    def build(self, model: bytes | str) -> Engine:
        read, settings = self._core.read_model(model), self._settings
        gives_flags = any(port.get_element_type().get_type_name() == "boolean" for port in read.outputs)
        if self._device == "CPU" and (gives_flags or any(op.get_type_name() == "IsNaN" for op in read.get_ops())):
            settings = {"SNIPPETS_MODE": "DISABLE"} | settings  # its fused kernels mix up several bool results
        compiled = self._core.compile_model(read, self._device, settings)
        names = [port.get_any_name() for port in compiled.inputs]
        tensor = sys.modules["openvino"].Tensor
        idle: list[Any] = []

        def run(feeds: dict[str, Array]) -> list[Array]:
            try:
                request = idle.pop()
            except IndexError:
                request = compiled.create_infer_request()
            for place, name in enumerate(names):  # quicker than leaving it to `infer`
                x = feeds[name]
                request.set_input_tensor(place, tensor(x, shared_memory=x.flags.writeable and x.ndim > 0))
            results = list(request.infer().to_tuple())
            idle.append(request)
            return results

        return run


def _keeps_integers_exact(node: Node) -> bool:
    """Whether the integers that a node gives are no larger than those that it takes."""
    op, source = node.op, node.inputs[0].dtype if node.inputs else None
    if isinstance(op, Cast):
        return source is not None and source.kind in "biu" and (np.can_cast(source, op.dtype) or op.dtype == np.int32)
    if isinstance(op, Map):
        return op.function in ("min", "max", "clip", "relu")
    selects = op.kind in ("ArgMin", "ArgMax", "ReduceMin", "ReduceMax", "MaxPool")
    return op.moves_data or selects or isinstance(op, Gather | IntegerProduct | Iota | Pad | Quantize | Where)
