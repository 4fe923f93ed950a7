"""`Context`, in the form of release 2.0 and in the one before it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from copy import copy
from typing import Any

from sporeling.compat.mindspore_lite._checks import count, list_of, of_type, sections

_TARGETS = ("cpu", "gpu", "ascend")
_ASCEND_PRECISIONS = ("enforce_fp32", "preferred_fp32", "enforce_fp16", "enforce_origin", "preferred_optimal")


class _Option:
    """An attribute whose new values pass through `check`."""

    def __init__(self, default: Any, check: Callable[[str, Any], Any]) -> None:
        self._default, self._check = default, check

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, holder: Any, _owner: type) -> Any:
        return self if holder is None else copy(vars(holder).get(self._name, self._default))

    def __set__(self, holder: Any, value: Any) -> None:
        vars(holder)[self._name] = self._check(self._name, value)


def _text(name: str, value: Any) -> str:
    return str(of_type(name, value, str))


def _one_of(*words: str) -> Callable[[str, Any], str]:
    def check(name: str, value: Any) -> str:
        if _text(name, value) not in words:
            raise ValueError(f"{name} must be one of {list(words)}, got {value!r}")
        return str(value)

    return check


def _integers(name: str, value: Any) -> list[int]:
    return list_of(name, value, int, containers=(list,))


def _affinity_mode(name: str, value: Any) -> int:
    if of_type(name, value, int) in (0, 1, 2):
        return int(value)
    warnings.warn(f"{name} must be 0, 1 or 2, got {value}; the threads are not bound", stacklevel=3)
    return 0


def _targets(name: str, value: Any) -> list[str]:
    targets = list_of(name, value or ["cpu"], str, containers=(list,))
    for target in targets:
        _one_of(*_TARGETS)(f"each {name}", target.lower())
    return targets


def _existing_path(name: str, value: Any) -> str:
    if _text(name, value) and not os.path.exists(value):
        raise ValueError(f"{name} {value!r} does not exist")
    return str(value)


def _fp16_mode(enable_fp16: Any) -> str:
    return "preferred_fp16" if of_type("enable_fp16", enable_fp16, bool) else "enforce_fp32"


class DeviceInfo:
    _kind = ""
    _shown: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = (f"{name}: {getattr(self, name)}" for name in ("precision_mode", *self._shown))
        return ",\n".join([f"device_type: DeviceType.k{self._kind}", *lines]) + "."


class CPUDeviceInfo(DeviceInfo):
    _kind = "CPU"
    _shown = ("thread_num", "inter_op_parallel_num", "thread_affinity_mode", "thread_affinity_core_list")

    precision_mode = _Option("enforce_fp32", _one_of("enforce_fp32", "preferred_fp16"))
    thread_num = _Option(0, count)
    inter_op_parallel_num = _Option(0, count)
    thread_affinity_mode = _Option(0, _affinity_mode)
    thread_affinity_core_list = _Option([], _integers)

    def __init__(self, enable_fp16: bool = False) -> None:
        self.precision_mode = _fp16_mode(enable_fp16)


class GPUDeviceInfo(DeviceInfo):
    _kind = "GPU"
    _shown = ("device_id", "rank_id", "group_size")

    precision_mode = _Option("enforce_fp32", _one_of("enforce_fp32", "preferred_fp16"))
    device_id = _Option(0, count)

    def __init__(self, device_id: int = 0, enable_fp16: bool = False) -> None:
        self.device_id, self.precision_mode = device_id, _fp16_mode(enable_fp16)

    def get_rank_id(self) -> int:
        return 0

    def get_group_size(self) -> int:
        return 1

    rank_id, group_size = property(get_rank_id), property(get_group_size)


class AscendDeviceInfo(DeviceInfo):
    _kind = "Ascend"
    _shown = ("device_id",)

    precision_mode = _Option("", _one_of(*_ASCEND_PRECISIONS))
    device_id = _Option(0, count)
    rank_id = _Option(0, count)
    provider = _Option("", _text)

    def __init__(self, device_id: int = 0) -> None:
        self.device_id = device_id


class _Parallel:
    workers_num = _Option(0, count)
    config_path = _Option("", _existing_path)
    device_ids = _Option([], lambda name, ids: [count(f"each of {name}", one) for one in _integers(name, ids)])

    def __init__(self) -> None:
        self._sections: dict[str, dict[str, str]] = {}

    @property
    def config_info(self) -> Any:
        """Is given as `{section: {key: value}}`, and read as text."""
        return "\n".join(
            f"{section}: " + "\n".join(f"{key} {value}" for key, value in sorted(entries.items()))
            for section, entries in sorted(self._sections.items())
        )

    @config_info.setter
    def config_info(self, config_info: dict[str, dict[str, str]]) -> None:
        self._sections |= sections("config_info", config_info)

    def __str__(self) -> str:
        return f"workers num: {self.workers_num},\nconfig info: {self.config_info},\nconfig file: {self.config_path}."


class Context:
    """The arguments and `append_device_info` are the form before release 2.0."""

    target = _Option(["cpu"], _targets)
    group_info_file = _Option("", _text)

    def __init__(
        self,
        thread_num: int | None = None,
        inter_op_parallel_num: int | None = None,
        thread_affinity_mode: int | None = None,
        thread_affinity_core_list: list[int] | None = None,
        enable_parallel: bool = False,
    ) -> None:
        self.cpu, self.gpu, self.ascend = CPUDeviceInfo(), GPUDeviceInfo(), AscendDeviceInfo()
        self.parallel = _Parallel()
        given = (thread_num, inter_op_parallel_num, thread_affinity_mode, thread_affinity_core_list)
        for name, value in zip(self.cpu._shown, given):
            if value is not None:
                setattr(self.cpu, name, value)
        self._enable_parallel = of_type("enable_parallel", enable_parallel, bool)
        self._is_old = False  # whether the program was written for a release before 2.0

    def append_device_info(self, device_info: DeviceInfo) -> None:
        kind = of_type("device_info", device_info, CPUDeviceInfo, GPUDeviceInfo, AscendDeviceInfo)._kind.lower()
        if isinstance(device_info, CPUDeviceInfo):
            self.cpu.precision_mode = device_info.precision_mode
        else:
            setattr(self, kind, device_info)
        self.target = [*(self.target if self._is_old else ()), kind]
        self._is_old = True

    def __str__(self) -> str:
        return f"target: {self.target}."


class RunnerConfig:
    """The options of a `ModelParallelRunner` before release 2.0."""

    def __init__(
        self,
        context: Context | None = None,
        workers_num: int | None = None,
        config_info: dict[str, dict[str, str]] | None = None,
        config_path: str = "",
    ) -> None:
        self._context = copy(of_type("context", context, Context, type(None)) or Context())
        self._context.parallel = parallel = _Parallel()
        parallel.workers_num = 0 if workers_num is None else workers_num
        parallel.config_info = {} if config_info is None else config_info
        parallel.config_path = config_path

    def __str__(self) -> str:
        return str(self._context.parallel)
