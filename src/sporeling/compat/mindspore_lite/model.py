"""`Model`, and the classes that run several."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Callable, Sequence
from enum import Enum
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

import sporeling
from sporeling.compat.mindspore_lite._checks import Failing, list_of, of_type, sections
from sporeling.compat.mindspore_lite._options import runner_options, session_options, warn_of_fallback
from sporeling.compat.mindspore_lite._ports import WithPorts
from sporeling.compat.mindspore_lite.context import Context, RunnerConfig
from sporeling.compat.mindspore_lite.tensor import Array, Format, Tensor, blank
from sporeling.errors import InputError
from sporeling.runtime.arena import Arena
from sporeling.runtime.signature import Port
from sporeling.session import Session

if TYPE_CHECKING:
    from sporeling.serving.runner import Runner

Sections = dict[str, dict[str, str]]

_BUILD, _BUILD_FROM_BUFFER, _PREDICT = Failing("build_from_file"), Failing("build_from_buffer"), Failing("predict")
_INFO_KEYS = ("user_info", "input_shape", "dynamic_dims")
_MOST_OTHER_SHAPES = 8

_arenas: dict[str, Arena] = {}  # by the real path of each model that a group was given by name


class ModelType(Enum):
    MINDIR = 0
    MINDIR_LITE = 4


class ModelGroupFlag(Enum):
    SHARE_WEIGHT = 1
    SHARE_WORKSPACE = 2
    SHARE_WEIGHT_WORKSPACE = 3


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
        self._check_count("update_weights", self._inputs)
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
            arena = self._arena or (_arenas.get(os.path.realpath(model)) if isinstance(model, str) else None)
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


class ModelParallelRunner(WithPorts):
    """Any number of threads may call `predict`, each with shapes of its own."""

    _runner: Runner
    _resized: Callable[[tuple[tuple[int, ...], ...]], Session]

    def build_from_file(self, model_path: str, context: Context | None = None) -> None:
        of_type("model_path", model_path, str)
        context = of_type("context", context, Context, type(None)) or Context()
        if self._outputs:
            raise RuntimeError("build_from_file failed! The runner is built already; make another.")
        with _BUILD:
            options = runner_options(context)
            self._runner = sporeling.Runner(model_path, **options)
            warn_of_fallback(self._runner._session, options["devices"])
        del options["workers"]
        self._resized = lru_cache(_MOST_OTHER_SHAPES)(partial(_resized_session, os.path.abspath(model_path), options))
        self._formats = Format.NCHW, Format.NCHW
        self._take_ports(self._runner._session)
        self.model_path_ = model_path

    def init(self, model_path: str, runner_config: RunnerConfig | None = None) -> None:
        """The form before release 2.0."""
        config = of_type("runner_config", runner_config, RunnerConfig, type(None))
        self.build_from_file(model_path, config and config._context)

    def get_outputs(self) -> list[Tensor]:
        return list(super().get_outputs())

    def predict(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor] | None = None) -> list[Tensor]:
        self._check_count("predict", list_of("inputs", inputs, Tensor))
        self._check_outputs(outputs)
        arrays = [tensor._array() for tensor in inputs]
        shapes = tuple(array.shape for array in arrays)
        with _PREDICT:
            engine = self._runner if all(map(_takes, self._inputs, shapes)) else self._resized(shapes)
            return self._deliver(engine.run(arrays), outputs)


class ModelGroup:
    """Its models share their working memory, and take turns. Models of one file always share their weights."""

    def __init__(self, flags: ModelGroupFlag = ModelGroupFlag.SHARE_WORKSPACE) -> None:
        if not isinstance(flags, ModelGroupFlag):
            raise RuntimeError(f"flags must be a ModelGroupFlag, got {flags!r}")
        self._arena = None if flags is ModelGroupFlag.SHARE_WEIGHT else Arena()
        self._paths: list[str] = []

    def add_model(self, models: Sequence[str] | Sequence[Model]) -> None:
        """Paths, or models that are yet to be built."""
        if not of_type("models", models, list, tuple):
            raise RuntimeError("add_model failed! The list of models is empty.")
        for model in list_of("models", models, Model if isinstance(models[0], Model) else str):
            if isinstance(model, str):
                self._paths.append(model)
            elif not model._outputs:
                model._arena = self._arena or model._arena
            elif self._arena is not None:
                warnings.warn(f"{model.model_path_} is built already, so it keeps its own memory", stacklevel=2)

    def cal_max_size_of_workspace(self, model_type: ModelType, context: Context) -> None:
        """From now on, models that are built from the group's paths share its memory, which grows as they need it."""
        of_type("context", context, Context)
        of_type("model_type", model_type, ModelType)
        if missing := [path for path in self._paths if not os.path.isfile(path)]:
            raise RuntimeError(f"cal_max_size_of_workspace failed! There is no file {missing[0]!r}.")
        if self._arena is not None:
            _arenas.update(dict.fromkeys(map(os.path.realpath, self._paths), self._arena))


class ModelExecutor:
    """One of the models of a `MultiModelRunner`."""

    def __init__(self, executor: Model | None = None) -> None:
        self._model = executor or Model()

    def get_inputs(self) -> list[Tensor]:
        return self._model.get_inputs()

    def get_outputs(self) -> Sequence[Tensor]:
        return self._model.get_outputs()

    def predict(self, inputs: Sequence[Tensor | Array], outputs: Sequence[Tensor] | None = None) -> list[Tensor]:
        return self._model.predict(inputs, outputs)


class MultiModelRunner:
    """Only the converter for Ascend cuts a file into several models, so any file that Sporeling runs holds one."""

    def __init__(self) -> None:
        self._model = Model()

    def build_from_file(
        self,
        model_path: str,
        model_type: ModelType,
        context: Context | None = None,
        config_path: str = "",
        config_dict: Sections | None = None,
    ) -> None:
        self._model.build_from_file(model_path, model_type, context, config_path, config_dict)

    def get_model_executor(self) -> list[ModelExecutor]:
        return [ModelExecutor(self._model)] if self._model._outputs else []

    get_model_ececutor = get_model_executor  # as MindSpore Lite's own example spells it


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


def _takes(port: Port, shape: tuple[int, ...]) -> bool:
    if port.shape is None:
        return True
    return len(shape) == len(port.shape) and all(isinstance(b, str) or a == b for a, b in zip(shape, port.shape))


def _resized_session(path: str, options: dict[str, Any], shapes: tuple[tuple[int, ...], ...]) -> Session:
    """For shapes other than those that the file fixes. Resizing the runner would make the other callers wait."""
    config = options.get("config")
    session = Session(path, **options | ({"config": config.again()} if config else {}))
    session.resize(shapes)
    return session
