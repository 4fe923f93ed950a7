"""Sporeling behind ONNX's `Backend` interface. The module itself can be passed where one is expected."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, defs, helper, numpy_helper
from onnx.backend import base

from sporeling.errors import DeviceError, InputError, ModelError, UnsupportedError
from sporeling.session import Session

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_SESSION_OPTIONS = ("threads", "precision", "devices")


class BackendRep(base.BackendRep):
    def __init__(self, session: Session) -> None:
        self.session = session
        listed = session._header.get("outputs", session.outputs)  # only ONNX's own list has an output that repeats
        self._names = [name for name, *_ in listed]
        self._outputs = base.namedtupledict("Outputs", self._names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict, a list in the model's order, or the only input. Outputs go by position and by name."""
        if isinstance(inputs, Mapping):
            results = self.session.run({name: _plain(value) for name, value in inputs.items()})
        else:
            results = self.session.run(_plain(list(inputs) if isinstance(inputs, list | tuple) else [inputs]))
        return self._outputs(*(results[name] for name in self._names))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except (DeviceError, ModelError, UnsupportedError):
            return False
        return True

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """`model` is a `ModelProto`, or what `Session` takes. The keywords that `Session` has go to it."""
        if not cls.supports_device(device):
            raise DeviceError(f"the device must be 'CPU', got {device!r}")
        source = model.SerializeToString() if isinstance(model, ModelProto) else model
        return BackendRep(Session(source, **{name: kwargs[name] for name in _SESSION_OPTIONS if name in kwargs}))

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            raise InputError(f"the node has {len(names)} inputs, got {len(inputs)}")
        feeds = {name: _plain(x) for name, x in (inputs.items() if isinstance(inputs, Mapping) else zip(names, inputs))}
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = helper.make_graph([node], "node", [_declare(*feed) for feed in feeds.items()], outputs)
        newest = defs.onnx_ml_opset_version() if node.domain == defs.ONNX_ML_DOMAIN else defs.onnx_opset_version()
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", newest))
        return cls.run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device, **kwargs)


def _plain(value: Any) -> Any:
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return list(map(_plain, value)) if isinstance(value, list) else value


def _declare(name: str, value: Any) -> ValueInfoProto:
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(value[0].dtype), None)
    array = np.asarray(value)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
