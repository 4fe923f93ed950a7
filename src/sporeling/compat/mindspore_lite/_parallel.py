"""`ModelParallelRunner`, which serves many callers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import sporeling
from sporeling.compat._models import same_model
from sporeling.compat.mindspore_lite._checks import Failing, list_of, of_type
from sporeling.compat.mindspore_lite._options import runner_options, warn_of_fallback
from sporeling.compat.mindspore_lite._ports import WithPorts
from sporeling.compat.mindspore_lite.context import Context, RunnerConfig
from sporeling.compat.mindspore_lite.tensor import Format, Tensor
from sporeling.runtime.signature import Port
from sporeling.session import Session
from sporeling.session.source import ModelSource

if TYPE_CHECKING:
    from sporeling.serving.runner import Runner

_MOST_OTHER_SHAPES = 8

Shapes = tuple[tuple[int, ...], ...]


class ModelParallelRunner(WithPorts):
    """Any number of threads may call `predict`, each with shapes of its own."""

    _runner: Runner
    _resized: Callable[[Shapes], Session]

    def build_from_file(self, model_path: str, context: Context | None = None) -> None:
        of_type("model_path", model_path, str)
        context = of_type("context", context, Context, type(None)) or Context()
        if self._outputs:
            raise RuntimeError("build_from_file failed! The runner is built already; make another.")
        with Failing("build_from_file"):
            options = runner_options(context)
            self._runner = sporeling.Runner(model_path, **options)
            warn_of_fallback(self._runner._session, options["devices"])
        del options["workers"]
        self._resized = lru_cache(_MOST_OTHER_SHAPES)(partial(_resized_session, self._runner._session._source, options))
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
        with Failing("predict"):
            engine = self._runner if all(map(_takes, self._inputs, shapes)) else self._resized(shapes)
            return self._deliver(engine.run(arrays), outputs)


def _takes(port: Port, shape: tuple[int, ...]) -> bool:
    if port.shape is None:
        return True
    return len(shape) == len(port.shape) and all(isinstance(b, str) or a == b for a, b in zip(shape, port.shape))


def _resized_session(source: ModelSource, options: dict[str, Any], shapes: Shapes) -> Session:
    """For shapes other than those that the file fixes. Resizing the runner would make the other callers wait."""
    config = options.get("config")
    session = Session(same_model(source), **options | ({"config": config.again()} if config else {}))
    session.resize(shapes)
    return session
