"""`InferenceSession`"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy import ndarray

from sporeling.compat.onnxruntime._binding import IOBinding
from sporeling.compat.onnxruntime._errors import Fail, InvalidArgument
from sporeling.compat.onnxruntime._model import LoadedModel
from sporeling.compat.onnxruntime._options import CPU, RunOptions, SessionOptions, check_providers
from sporeling.compat.onnxruntime._ports import NodeArg, check_none_missing, checked_feeds
from sporeling.compat.onnxruntime._values import OrtValue
from sporeling.errors import Error, InputError, RunError

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from sporeling.compat.onnxruntime._trace import Trace

Names = Sequence[str] | None
Feeds = Mapping[str, Any]


class ModelMetadata(NamedTuple):
    custom_metadata_map: dict[str, str]
    description: str
    domain: str
    graph_description: str
    graph_name: str
    producer_name: str
    version: int


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Any = None,
        provider_options: Any = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"the model must be a path or bytes, got {type(path_or_bytes).__name__}")
        if sess_options is not None and not isinstance(sess_options, SessionOptions):
            raise TypeError(f"sess_options must be SessionOptions, got {type(sess_options).__name__}")
        check_providers(providers)
        # Clients read these three, private as they are.
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._sess_options = options = sess_options or SessionOptions()
        self._loaded = LoadedModel(path_or_bytes, options)
        self._output_names = [arg.name for arg in self._loaded.outputs]
        self._workers: dict[int, Executor] = {}  # by process, since threads do not survive a fork
        self._trace: Trace | None = None
        if options.enable_profiling:
            from sporeling.compat.onnxruntime import _trace

            self._trace = _trace.Trace(options.profile_file_prefix)
        self._run_unchecked = None if self._trace or self._loaded.has_fixed_sizes else self._loaded.session.run

    def run(self, output_names: Names, input_feed: Feeds, run_options: RunOptions | None = None) -> list[Any]:
        # This is on the path of models that take microseconds. The session checks plain arrays anyway.
        if self._run_unchecked and run_options is None and type(output_names) is not str:
            for value in input_feed.values():
                if type(value) is not ndarray:
                    break
            else:
                try:
                    return list(map(self._run_unchecked(input_feed).__getitem__, output_names or self._output_names))
                except (InputError, KeyError):
                    pass  # either an error to name as ONNX Runtime does, or something that only it accepts
                except Error as error:
                    raise _translated(error) from error
        return self._run_checked(output_names, input_feed, run_options)

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Feeds, run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        return list(map(OrtValue, self._run_checked(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Names,
        input_feed: Feeds,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback(results, user_data, error)`, where `error` is "" or a message."""
        from concurrent.futures import ThreadPoolExecutor

        def answer(names: Names, feeds: Feeds) -> None:
            try:
                results, failure = self.run(names, feeds, run_options), ""
            except Exception as error:
                results, failure = [], f"{type(error).__name__}: {error}"
            try:
                callback(results, user_data, failure)
            except Exception:
                sys.excepthook(*sys.exc_info())  # nobody looks at the future

        check_none_missing(input_feed, self._loaded.inputs)
        if (process := os.getpid()) not in self._workers:
            self._workers[process] = ThreadPoolExecutor(self._loaded.threads)
        self._workers[process].submit(answer, output_names and output_names[:], dict(input_feed))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if iobinding._session is not self:
            raise ValueError("this binding belongs to another session")
        iobinding._run(run_options)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._loaded.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._loaded.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._loaded.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        about = self._loaded.session._header["about"]
        return ModelMetadata(**about | {"custom_metadata_map": dict(about["custom_metadata_map"])})

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        check_providers(providers)

    def enable_fallback(self) -> None:
        """There is only the provider to fall back on."""

    disable_fallback = enable_fallback

    def end_profiling(self) -> str:
        """Write the trace, and give the file's name; "" if there is none."""
        trace, self._trace = self._trace, None
        return trace.save() if trace else ""

    def _run_checked(self, names: Names, given: Feeds, options: RunOptions | None) -> list[Any]:
        feeds = checked_feeds(given, self._loaded.inputs, self._loaded.overridable)
        if isinstance(names, str):
            raise TypeError(f"output_names must be a list or None, got the string {names!r}")
        if options is not None and not isinstance(options, RunOptions):
            raise TypeError(f"run_options must be RunOptions, got {type(options).__name__}")
        names = list(names or self._output_names)
        if unknown := [name for name in names if name not in self._output_names]:
            raise InvalidArgument(f"the model has no output {unknown[0]!r}; its outputs are {self._output_names}")
        steer = None if options is None else options._steering()
        try:
            with self._loaded.fitted_to(feeds) as (session, arguments):
                trace = self._trace
                results = (
                    trace.run(session, arguments, steer) if trace else session._run(arguments, None, None, steer=steer)
                )
        except Error as error:
            raise _translated(error) from error
        return [results[name] for name in names]


def _translated(error: Error) -> Exception:
    """Of the faults that show while running, ONNX Runtime blames only a bad index on the arguments."""
    return (InvalidArgument if isinstance(error, RunError) and "out of range" in str(error) else Fail)(str(error))
