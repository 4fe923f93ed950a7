"""What a `Context` and a configuration come to, as the options of a `Session` or a `Runner`."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sporeling.compat.mindspore_lite.context import Context
from sporeling.runtime.host import allowed_cores, usable_cores
from sporeling.runtime.program import OWN_DEVICES

if TYPE_CHECKING:
    from sporeling.session import Session
    from sporeling.session.config import Config

_CLUSTERS = {1: "big", 2: "middle"}


def session_options(
    context: Context, path: str = "", overrides: Mapping[str, Mapping[str, str]] | None = None, label: str = ""
) -> dict[str, Any]:
    """`path` is that of a configuration file. `overrides` come before its entries, and messages call them `label`."""
    cpu, targets = context.cpu, [target.lower() for target in context.target]
    if "ascend" in targets:
        warnings.warn("Sporeling does not use Ascend devices; the model runs without them", stacklevel=3)
    if context.group_info_file:
        warnings.warn("group_info_file has no effect: Sporeling runs a model in one process", stacklevel=3)
    gpu = f"opencl:{context.gpu.device_id}" if context.gpu.device_id else "opencl:GPU"
    devices = list(dict.fromkeys([*(gpu if name == "gpu" else name for name in targets if name != "ascend"), "cpu"]))
    wants_fp16 = (cpu if devices[0] == "cpu" else context.gpu).precision_mode == "preferred_fp16"
    options: dict[str, Any] = {
        "threads": min(cpu.thread_num, usable_cores()) or None,
        "devices": devices,
        "precision": "fp16" if wants_fp16 else "fp32",
        "parallel_branches": True if cpu.inter_op_parallel_num > 1 or context._enable_parallel else None,
        "cores": _usable(cpu.thread_affinity_core_list) or _CLUSTERS.get(cpu.thread_affinity_mode),
    }
    if path or overrides:
        from sporeling.session.config import load_config

        options["config"] = _allowed(load_config(path or None, overrides, label), wants_fp16, gpu in devices)
    return options


def runner_options(context: Context) -> dict[str, Any]:
    parallel = context.parallel
    if set(parallel.device_ids) - {context.gpu.device_id}:
        warnings.warn("parallel.device_ids has no effect: all workers use the context's devices", stacklevel=3)
    options = session_options(context, parallel.config_path, parallel._sections, "config_info")
    return options | {"workers": parallel.workers_num or None}


def warn_of_fallback(session: Session, devices: list[str]) -> None:
    """If the first of `devices` got none of the model."""
    steps = () if devices[0] == "cpu" else session.plan.steps
    if steps and all(step.device in OWN_DEVICES for step in steps):
        kind = "NPU" if devices[0].endswith("NPU") else "GPU"
        warnings.warn(f"the CPU runs the model, not the {kind}: {steps[0].reason}", stacklevel=3)


def _usable(cores: list[int]) -> list[int]:
    """MindSpore Lite runs on when it cannot bind a thread."""
    usable = set() if sys.platform == "darwin" else allowed_cores()
    if absent := sorted(set(cores) - usable):
        warnings.warn(
            f"no thread is bound to the cores {absent}: threads can be bound to {sorted(usable)}", stacklevel=4
        )
    return [core for core in dict.fromkeys(cores) if core in usable]


def _allowed(config: Config, has_fp16: bool, has_gpu: bool) -> Config:
    """Without the entries that MindSpore Lite heeds only in another context."""
    if not has_fp16 and not has_gpu:
        for entry, word in config.precisions:
            if word == "fp16":
                entry.ignore("float16 must be enabled too, by precision_mode 'preferred_fp16' or --enableFp16")
        config = config._replace(precisions=tuple(pair for pair in config.precisions if pair[1] != "fp16"))
    if config.shapes and not has_gpu:
        config.shapes[0].ignore("the GPU is not among the targets; resize the model, or give --inputShape")
        config = config._replace(shapes=None)
    return config
