"""ONNX Runtime, and through its providers TensorRT, CUDA, CoreML, NNAPI, QNN, CANN and others."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import Any

from sporeling.backends.delegates.delegate import Delegate
from sporeling.backends.delegates.program import Engine
from sporeling.errors import DeviceError

_SUFFIX = "ExecutionProvider"
_SILENT = 4
_ENTRIES = {
    "session.force_spinning_stop": "1",  # its threads must not spin while another subgraph runs
    "session.x64quantprecision": "1",  # or else processors without VNNI saturate 8-bit products
}
_KINDS = dict.fromkeys(("cuda", "tensorrt", "migraphx", "dml", "webgpu"), "gpu")
_KINDS |= dict.fromkeys(("cann", "coreml", "nnapi", "qnn"), "npu")
# What `cache_dir` stands for: the option that names the folder, and the one that turns the cache on.
_CACHES = {
    "tensorrt": ("trt_engine_cache_path", "trt_engine_cache_enable"),
    "coreml": ("ModelCacheDirectory",),
    "openvino": ("cache_dir",),
    "migraphx": ("migraphx_model_cache_dir",),
    "cpu": (),
}


def _runtime() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the library is loaded
    try:
        import onnxruntime

        runtime: ModuleType = getattr(onnxruntime, "_real_package", lambda: onnxruntime)()  # past our own drop-in
    except ImportError as error:
        raise DeviceError(f"it needs `pip install sporeling[onnxruntime]` ({error})") from None
    runtime.disable_telemetry_events()
    return runtime


def _short(provider: str) -> str:
    return provider.lower().removesuffix(_SUFFIX.lower())


def _providers() -> dict[str, str]:
    """Without Azure's, which runs no operator but sends tensors to a server."""
    return {_short(name): name for name in _runtime().get_available_providers() if _short(name) != "azure"}


def list_devices() -> list[tuple[str, str]]:
    version = _runtime().__version__
    return [(f"onnxruntime:{short}", f"{name}, ONNX Runtime {version}") for short, name in _providers().items()]


class Runtime(Delegate):
    name = "onnxruntime"

    def __init__(self, which: str, options: Mapping[str, Any], precision: str, threads: int) -> None:
        super().__init__()
        self._runtime, self._threads = _runtime(), threads
        short, providers = _short(which or "cpu"), _providers()
        if short not in providers:
            raise DeviceError(f"this ONNX Runtime has no provider {which!r}, only {', '.join(providers)}")
        self._provider, self.checks_indices = providers[short], short == "cpu"
        self.kind = _KINDS.get(short)
        given = {key: str(value) for key, value in options.items()}
        if "cache_dir" in given and short in _CACHES:
            given = dict(zip(_CACHES[short], (given.pop("cache_dir"), "True"))) | given
        if short == "tensorrt" and precision in ("fp16", "bf16"):
            self.precision = precision
            given.setdefault(f"trt_{precision}_enable", "True")
        # Session settings, such as "ep.context_file_path", have dots in their names; providers' options have none.
        self._entries = {key: value for key, value in given.items() if "." in key}
        self._options = {key: value for key, value in given.items() if "." not in key}

    def ask(self, model: bytes | str) -> str | None:
        settings = self._settings(threads=1)
        settings.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if _short(self._provider) != "cpu":
            settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        self._session(model, settings)
        return None

    def build(self, model: bytes | str) -> Engine:
        settings = self._settings(self._threads)
        for key, value in (_ENTRIES | self._entries).items():
            settings.add_session_config_entry(key, value)
        session = self._session(model, settings)
        names = [output.name for output in session.get_outputs()]
        if (native := getattr(session, "_sess", None)) is None:
            return partial(session.run, names)
        run = native.run  # the wrapper would check again what the session has checked
        options = self._runtime.RunOptions()  # its bindings take a microsecond longer to accept None
        return lambda feeds: run(names, feeds, options)

    def _settings(self, threads: int) -> Any:
        settings = self._runtime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = threads, _SILENT
        return settings

    def _session(self, model: bytes | str, settings: Any) -> Any:
        providers = [(self._provider, self._options)]
        lossy = ["WeightBiasQuantization"]  # rounds float weights that stand between quantised values
        session = self._runtime.InferenceSession(
            model, settings, providers, enable_fallback=0, disabled_optimizers=lossy
        )
        if self._provider not in session.get_providers():
            raise DeviceError(f"{self._provider} did not start")
        return session
