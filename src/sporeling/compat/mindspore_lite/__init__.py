"""The Python interface of MindSpore Lite, from release 1.8 to 2.10, over `Session`."""

from __future__ import annotations

import sys
from typing import Any

from sporeling.compat._imports import take_over
from sporeling.compat.mindspore_lite import context, model, tensor
from sporeling.compat.mindspore_lite.context import (
    AscendDeviceInfo,
    Context,
    CPUDeviceInfo,
    DeviceInfo,
    GPUDeviceInfo,
    RunnerConfig,
)
from sporeling.compat.mindspore_lite.model import (
    Model,
    ModelExecutor,
    ModelGroup,
    ModelGroupFlag,
    ModelParallelRunner,
    ModelType,
    MultiModelRunner,
)
from sporeling.compat.mindspore_lite.tensor import DataType, Format, Tensor, TensorMeta

__version__ = "2.10.0"
__all__ = [
    "AscendDeviceInfo",
    "CPUDeviceInfo",
    "Context",
    "DataType",
    "DeviceInfo",
    "Format",
    "GPUDeviceInfo",
    "Model",
    "ModelExecutor",
    "ModelGroup",
    "ModelGroupFlag",
    "ModelParallelRunner",
    "ModelType",
    "MultiModelRunner",
    "RunnerConfig",
    "Tensor",
    "TensorMeta",
    "install",
]


def install() -> None:
    """Make `import mindspore_lite` give this package."""
    parts = {"": sys.modules[__name__], ".context": context, ".model": model, ".tensor": tensor}
    take_over({f"mindspore_lite{name}": module for name, module in parts.items()})


def __getattr__(name: str) -> Any:
    advice = ": build_from_file reads ONNX and TFLite files as they are" * (name in ("Converter", "FmkType"))
    raise AttributeError(f"Sporeling's mindspore_lite has no {name!r}{advice}")
