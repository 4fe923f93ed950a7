"""Options of a session and of a run. Most tune parts that Sporeling lacks: those are checked, kept and read back."""

from __future__ import annotations

import _thread
import operator
import warnings
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any, ClassVar

from sporeling.compat.onnxruntime._errors import Fail, InvalidArgument
from sporeling.errors import RunError

if TYPE_CHECKING:
    from sporeling.compat.onnxruntime._values import OrtValue
    from sporeling.runtime.context import Context

CPU = "CPUExecutionProvider"

_TERMINATED = "the run was ended, since its options have `terminate` set"


class _Choice(IntEnum):
    def __str__(self) -> str:
        return f"{type(self).__name__}.{self.name}"


class GraphOptimizationLevel(_Choice):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(_Choice):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(_Choice):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Options:
    """Has an attribute for each of `_DEFAULTS`, which keeps the type of its default."""

    _DEFAULTS: ClassVar[dict[str, Any]]

    def __init__(self) -> None:
        vars(self).update(self._DEFAULTS)
        self._entries: dict[str, str] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._DEFAULTS:
            value = _as_type(type(self._DEFAULTS[name]), name, value)
        elif not name.startswith("_") and type(self).__module__ == __name__:
            raise AttributeError(f"{type(self).__name__} has no option {name!r}")
        super().__setattr__(name, value)

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[_as_type(str, "the key", key)] = _as_type(str, f"the entry {key!r}", value)

    def _get_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} has no entry {key!r}")
        return self._entries[key]


class SessionOptions(_Options):
    _DEFAULTS: ClassVar = {
        "intra_op_num_threads": 0,
        "inter_op_num_threads": 0,
        "execution_mode": ExecutionMode.ORT_SEQUENTIAL,
        "execution_order": ExecutionOrder.DEFAULT,
        "graph_optimization_level": GraphOptimizationLevel.ORT_ENABLE_ALL,
        "optimized_model_filepath": "",
        "enable_cpu_mem_arena": True,
        "enable_mem_pattern": True,
        "enable_mem_reuse": True,
        "enable_profiling": False,
        "profile_file_prefix": "onnxruntime_profile_",
        "log_severity_level": -1,
        "log_verbosity_level": 0,
        "logid": "",
        "use_deterministic_compute": False,
        "use_per_session_threads": True,
    }
    intra_op_num_threads: int
    optimized_model_filepath: str
    enable_profiling: bool
    profile_file_prefix: str

    add_session_config_entry = _Options._add_entry
    get_session_config_entry = _Options._get_entry

    def __init__(self) -> None:
        super().__init__()
        self._named_sizes: dict[str, int] = {}
        self._denoted_sizes: dict[str, int] = {}
        self._initializers: dict[str, OrtValue] = {}

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._named_sizes[_as_type(str, "the name", name)] = _as_type(int, "the size", size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._denoted_sizes[_as_type(str, "the denotation", denotation).lower()] = _as_type(int, "the size", size)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        if name in self._initializers:
            raise InvalidArgument(f"there is already a value for the initializer {name!r}")
        self._initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def register_custom_ops_library(self, path: str) -> None:
        raise Fail(f"{path}: Sporeling cannot load ONNX Runtime's operator libraries; see sporeling.register_kernel")

    def has_providers(self) -> bool:
        return False


class RunOptions(_Options):
    _DEFAULTS: ClassVar = {
        "terminate": False,
        "only_execute_path_to_fetches": False,
        "log_severity_level": -1,
        "log_verbosity_level": 0,
        "logid": "",
    }
    terminate: bool

    add_run_config_entry = _Options._add_entry
    get_run_config_entry = _Options._get_entry

    def __init__(self) -> None:
        super().__init__()
        self._runs: set[Context] = set()
        self._lock = _thread.RLock()  # a signal handler may set `terminate`

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "terminate" and self.terminate:
            with self._lock:
                for context in self._runs:
                    context.stop(RunError(_TERMINATED))

    def _steering(self) -> Callable[[Context | None], None]:
        """For `Session._run`: lets `terminate` end this one run, and no other of its session."""
        mine: list[Context] = []

        def steer(context: Context | None) -> None:
            with self._lock:
                if context is None:
                    self._runs.difference_update(mine)
                    return
                mine.append(context)
                self._runs.add(context)
                if self.terminate:
                    raise RunError(_TERMINATED)

        return steer


def check_providers(providers: Any) -> None:
    """Like ONNX Runtime, this only warns of what it cannot use, and goes on with the CPU."""
    given = providers if isinstance(providers, list | tuple) else [] if providers is None else [providers]
    for provider in given:
        if (name := provider[0] if isinstance(provider, tuple) and provider else provider) != CPU:
            warnings.warn(f"the provider {name!r} is not available in Sporeling; the model runs on {CPU}", stacklevel=3)


def _as_type(kind: type, name: str, value: Any) -> Any:
    try:
        if kind is bool and not isinstance(value, str | bytes):
            return bool(value)
        if kind is str and isinstance(value, str | bytes):
            return value if isinstance(value, str) else value.decode()
        if kind is not str:
            return kind(operator.index(value))
    except (TypeError, ValueError):
        pass
    raise TypeError(f"{name} must be of type {kind.__name__}, got {value!r}")
