"""What programs import from `mindspore_lite.model`."""

from sporeling.compat.mindspore_lite._groups import ModelExecutor, ModelGroup, ModelGroupFlag, MultiModelRunner
from sporeling.compat.mindspore_lite._parallel import ModelParallelRunner
from sporeling.compat.mindspore_lite._single import Model, ModelType

__all__ = [
    "Model",
    "ModelExecutor",
    "ModelGroup",
    "ModelGroupFlag",
    "ModelParallelRunner",
    "ModelType",
    "MultiModelRunner",
]
