"""`Model`, which serves one caller."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np

from sporeling.compat.mindspore_lite._checks import Failing, list_of, of_type, sections
from sporeling.compat.mindspore_lite._options import session_options, warn_of_fallback
from sporeling.compat.mindspore_lite._ports import WithPorts
from sporeling.compat.mindspore_lite.context import Context
from sporeling.compat.mindspore_lite.tensor import Array, Format, Tensor, blank
from sporeling.errors import InputError
from sporeling.runtime.arena import Arena
from sporeling.runtime.signature import Port
from sporeling.session import Session

Sections = dict[str, dict[str, str]]

_BUILD, _BUILD_FROM_BUFFER, _PREDICT = Failing("build_from_file"), Failing("build_from_buffer"), Failing("predict")
_INFO_KEYS = ("user_info", "input_shape", "dynamic_dims")

arenas_by_path: dict[str, Arena] = {}  # by the real path of each model that a group was given by name


class ModelType(Enum):
    MINDIR = 0
    MINDIR_LITE = 4


class Model(WithPorts):
    """It reads ONNX and TFLite files too, under either `ModelType`."""

    _session: Session

    def __init__(self) -> None:
        super().__init__()
        self._arena: Arena | None = None

    def build_from_file(
        self,
        model_path: str,
        model_type: ModelType,
        context: Context | None = None,
        config_path: str = "",
        config_dict: Sections | None = None,
        dec_key: bytes | None = None,
        dec_mode: str = "AES-GCM",
        dec_num_parallel: int = 0,
    ) -> None:
        of_type("model_path", model_path, str)
        if dec_key:
            of_type("dec_key", dec_key, bytes)
            of_type("dec_num_parallel", dec_num_parallel, int)
            if not of_type("dec_mode", dec_mode, str):
                raise ValueError("dec_mode must not be empty")
            raise RuntimeError("build_from_file failed! Sporeling cannot decrypt; export the model without a key.")
        self._build(model_path, model_type, context, config_path, config_dict)
        self.model_path_ = model_path

    def build_from_buffer(
        self,
        model_bytes: bytes,
        weight_bytes: bytes | None = None,
        model_type: ModelType | None = None,
        context: Context | None = None,
        config_path: str = "",
        config_dict: Sections | None = None,
    ) -> None:
        of_type("model_bytes", model_bytes, bytes)
        overrides = sections("config_dict", config_dict or {})
        if of_type("weight_bytes", weight_bytes, bytes, type(None)) and model_bytes:
            from sporeling.compat.mindspore_lite._buffers import folder_with_weights

            with _BUILD_FROM_BUFFER:
                folder = folder_with_weights(model_bytes, weight_bytes or b"")
            weakref.finalize(self, folder.cleanup)
            overrides["model_file"] = {"mindir_path": folder.name}
        self._build(model_bytes, model_type, context, config_path, overrides)

    def predict(self, inputs: Sequence[Tensor | Array], outputs: Sequence[Tensor] | None = None) -> list[Tensor]:
        """Tensors that are given as `outputs` are filled."""
        self._check_count("predict", list_of("inputs", inputs, Tensor, np.ndarray))
        self._check_outputs(outputs)
        arrays = list(map(self._argument, self._inputs, self._input_shapes, inputs))
        with _PREDICT:
            return self._deliver(self._session.run(arrays), outputs)

    def resize(self, inputs: Sequence[Tensor], dims: Sequence[Sequence[int]]) -> None:
        """The tensors in `inputs` get the new shapes too."""
        list_of("inputs", inputs, Tensor)
        shapes = [list_of("each shape in dims", shape, int) for shape in list_of("dims", dims, list, tuple)]
        if len(inputs) != len(shapes):
            raise ValueError(f"resize got {len(inputs)} inputs and {len(shapes)} shapes")
        self._check_count("resize", inputs)
        if any(size < 1 for shape in shapes for size in shape):
            raise RuntimeError(f"resize failed! Every size must be at least 1, got {shapes}.")
        if shapes != self._input_shapes:
            with Failing("resize"):
                self._session.resize(shapes)
            self._take_ports(self._session)
        for tensor, shape in [*zip(inputs, shapes), *zip(self._own[0] if self._own else (), shapes)]:
            if tensor._shape != shape:
                tensor.shape = shape

    def update_weights(self, weights: list[list[Tensor]]) -> None:
        """Each tensor replaces the weight of its name."""
        groups = list_of("weights", weights, list, containers=(list,))
        tensors = [tensor for group in groups for tensor in list_of("each list in weights", group, Tensor)]
        self._check_built("update_weights")
        arrays = {tensor.name: tensor._array() for tensor in tensors}
        if not tensors or len(arrays) < len(tensors):
            raise RuntimeError("update_weights failed! It needs tensors, each with the name of a different weight.")
        with Failing("update_weights"):
            self._session.update_weights(arrays)
        self._take_ports(self._session)

    def get_model_info(self, key: str) -> str:
        """Empty if the file does not say."""
        if of_type("key", key, str) not in _INFO_KEYS:
            warnings.warn(f"get_model_info knows the keys {list(_INFO_KEYS)}, got {key!r}", stacklevel=2)
            return ""
        return self._session.metadata.get(key, "") if self._outputs else ""

    def _build(self, model: str | bytes, model_type: Any, context: Any, config_path: Any, config_dict: Any) -> None:
        is_path = isinstance(model, str)
        of_type("model_type", model_type, ModelType, *[type(None)] * (not is_path))
        context = of_type("context", context, Context, type(None)) or Context()
        of_type("config_path", config_path, str)
        overrides = sections("config_dict", config_dict or {})
        with _BUILD if is_path else _BUILD_FROM_BUFFER:
            if self._outputs:
                raise InputError("The model is built already; make another Model.")
            if model_type is not None and not context._is_old:
                _check_model_type(model, model_type)
            options = session_options(context, config_path, overrides, "config_dict")
            arena = self._arena or (arenas_by_path.get(os.path.realpath(model)) if isinstance(model, str) else None)
            self._session = Session(model, arena=arena, **options)
            warn_of_fallback(self._session, options["devices"])
        self._take_ports(self._session)
        self._homes = self.get_inputs()
        if context._is_old:
            self._formats = Format.NHWC, Format.NHWC
            self._own = self.get_inputs(), list(self.get_outputs())

    @staticmethod
    def _argument(port: Port, shape: list[int], given: Tensor | Array) -> Array:
        if not isinstance(given, Tensor):
            (tensor := blank(port, shape, Format.DEFAULT)).set_data_from_numpy(given)
            return tensor._array()
        if given._shape != shape:
            raise RuntimeError(
                f"predict failed! Input {port.name!r} has the shape {shape}, and got {given._shape}; resize the model."
            )
        return given._array()


def _check_model_type(model: str | bytes, model_type: ModelType) -> None:
    try:
        if isinstance(model, str):
            with open(model, "rb") as file:
                model = file.read(8)
    except (OSError, ValueError):
        return  # the session will say why
    found = ModelType.MINDIR_LITE if model[4:8] == b"MSL2" else ModelType.MINDIR if model[:1] == b"\n" else model_type
    if found is not model_type:
        raise InputError(f"The model is of {found}, not {model_type}.")
