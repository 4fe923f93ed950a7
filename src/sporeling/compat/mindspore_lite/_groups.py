"""The classes that hold several models."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from enum import Enum

from sporeling.compat.mindspore_lite._checks import list_of, of_type
from sporeling.compat.mindspore_lite._single import Model, ModelType, Sections, arenas_by_path
from sporeling.compat.mindspore_lite.context import Context
from sporeling.compat.mindspore_lite.tensor import Array, Tensor
from sporeling.runtime.arena import Arena


class ModelGroupFlag(Enum):
    SHARE_WEIGHT = 1
    SHARE_WORKSPACE = 2
    SHARE_WEIGHT_WORKSPACE = 3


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
            arenas_by_path.update(dict.fromkeys(map(os.path.realpath, self._paths), self._arena))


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
