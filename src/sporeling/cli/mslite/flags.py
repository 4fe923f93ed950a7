"""The tool's flags, and the context that they describe."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from types import SimpleNamespace
from typing import Any, NamedTuple

from sporeling.compat.mindspore_lite import Context
from sporeling.errors import InputError, UnsupportedError
from sporeling.session.config import at_least, named_shapes, truth, whole_numbers
from sporeling.session.config_file import unquoted, warn

Flags = SimpleNamespace  # with an attribute for each flag, spelled as the flag is


class Flag(NamedTuple):
    default: str
    read: Callable[[str], Any]
    help: str


def _one_of(*words: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        for word in words:
            if word.lower() == text.lower():
                return word
        raise ValueError(f"expected one of {', '.join(words)}, got {text!r}")

    return read


def _number(text: str) -> float:
    if not re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text) or math.isinf(float(text)):
        raise ValueError(f"expected a number such as 0.5, got {text!r}")
    return float(text)


def _shapes_in_order(text: str) -> list[tuple[int, ...]]:
    return [whole_numbers(part) for part in text.split(":")] if text else []


def _optional(read: Callable[[str], int]) -> Callable[[str], str]:
    return lambda text: text and str(read(text))


_FLAGS = {
    "modelFile": Flag("", str, "A .ms, MindIR, ONNX or TFLite file. Required."),
    "modelType": Flag("MindIR", _one_of("MindIR", "MindIR_Lite"), "Or MindIR_Lite. The file's content decides."),
    "inDataFile": Flag("", str, "A file of raw elements for each input, with commas between them. Else random data."),
    "inputShape": Flag("", named_shapes, 'Shapes by name: "a:1,32,32,3;b:1,8".'),
    "inputShapes": Flag("", _shapes_in_order, "Shapes by position: 1,32,32,3:1,8."),
    "configFile": Flag("", str, "A configuration file."),
    "loopCount": Flag("10", at_least(1), "The runs that are timed."),
    "warmUpLoopCount": Flag("3", at_least(0), "The runs before those."),
    "timeProfiling": Flag("false", truth, "Print the times by step and by operator."),
    "device": Flag("CPU", _one_of("CPU", "GPU", "NPU", "Ascend", "Auto"), "Or GPU, NPU or Auto."),
    "deviceId": Flag("-1", at_least(-1), "The number of an OpenCL device."),
    "numThreads": Flag("2", at_least(1), "The most threads of a run."),
    "cpuBindMode": Flag("1", at_least(-1), "0 for unbound threads, 1 for the big cores, 2 for the middle ones."),
    "cpuCoreList": Flag("", whole_numbers, "The cores to bind threads to: 0,1."),
    "enableFp16": Flag("false", truth, "Use float16 where that is quicker."),
    "enableParallel": Flag("false", truth, "Run independent branches side by side."),
    "interOpParallelNum": Flag("1", at_least(0), "Above 1, as enableParallel."),
    "benchmarkDataFile": Flag("", str, "The expected outputs. With it, accuracy is checked instead of time."),
    "benchmarkDataType": Flag("FLOAT", _one_of("FLOAT", "INT32", "INT8", "UINT8"), "Or INT32, INT8 or UINT8."),
    "accuracyThreshold": Flag("0.5", _number, "The largest mean bias that passes, in percent."),
    "cosineDistanceThreshold": Flag("-1.1", _number, "The least mean cosine similarity that passes. Off below -1."),
    "enableParallelPredict": Flag("false", truth, "Run through a Runner."),
    "workersNum": Flag("2", at_least(0), "Its workers."),
    "parallelNum": Flag("2", at_least(1), "The threads that send it requests."),
    "parallelTaskNum": Flag("2", at_least(-1), "The requests of each; -1 for no end."),
    "enableSharedThreadPool": Flag("false", truth, "Busy workers use the cores of idle ones."),
    "threadNumLimitPerWorker": Flag("", _optional(at_least(1)), "The most threads that a worker then uses."),
    "threadNumRemainingPerWorker": Flag("", _optional(at_least(0)), "The threads that an idle worker does not lend."),
    "decryptKey": Flag("", str, "Refused: Sporeling reads no encrypted models."),
    "cryptoLibPath": Flag("", str, "No effect: Sporeling reads no encrypted models."),
    "enableGLTexture": Flag("false", truth, "Refused: Sporeling takes no OpenGL textures."),
    "perfProfiling": Flag("false", truth, "Refused: Sporeling reads no hardware counters; use timeProfiling."),
    "perfEvent": Flag("CYCLE", _one_of("CYCLE", "CACHE", "STALL"), "No effect: Sporeling reads no hardware counters."),
    "provider": Flag("litert", str, "No effect: the device alone decides what runs the model."),
    "delegateMode": Flag("", str, "No effect: Sporeling has no CoreML or NNAPI delegate."),
    "GroupInfoFile": Flag("", str, "No effect: Sporeling runs a model in one process."),
    "rankId": Flag("-1", at_least(-1), "No effect: Sporeling runs a model in one process."),
}
_OF_THE_POOL = ("threadNumLimitPerWorker", "threadNumRemainingPerWorker")
_OF_THE_RUNNER = ("workersNum", "parallelNum", "parallelTaskNum", "enableSharedThreadPool", *_OF_THE_POOL)
_OF_TIMING = ("loopCount", "timeProfiling")
_OF_ACCURACY = ("accuracyThreshold", "cosineDistanceThreshold", "benchmarkDataType")
BIND_MODES = {-1: "NO_BIND", 0: "NO_BIND", 1: "HIGHER_CPU", 2: "MID_CPU"}


def usage() -> str:
    lines = (f"  --{f'{name}={flag.default}':32}{flag.help}" for name, flag in _FLAGS.items())
    return "\n".join(["Usage: sporeling mslite-benchmark --modelFile=FILE [--name=value ...]", "", *lines])


def parse_flags(words: Sequence[str]) -> Flags:
    defaults = {name: flag.read(flag.default) for name, flag in _FLAGS.items()}
    given: dict[str, Any] = {}
    for name, text in map(_split, words):
        try:
            value = _FLAGS[name].read(text)
        except ValueError as error:
            raise InputError(f"--{name}: {error}") from None
        if given.get(name, value) != value:
            warn(f"--{name} is given twice, and the last counts")
        given[name] = value
    flags = Flags(**defaults | given)
    _check(flags, [name for name, value in given.items() if value != defaults[name]])
    return flags


def context_of(flags: Flags) -> Context:
    mode, cores = max(flags.cpuBindMode, 0), list(flags.cpuCoreList)
    context = Context(flags.numThreads, flags.interOpParallelNum, mode, cores, flags.enableParallel)
    context.target = ["gpu"] if flags.device in ("GPU", "Auto") else ["cpu"]
    context.cpu.precision_mode = context.gpu.precision_mode = "preferred_fp16" if flags.enableFp16 else "enforce_fp32"
    context.gpu.device_id = max(flags.deviceId, 0)
    context.parallel.workers_num = flags.workersNum
    return context


def _split(word: str) -> tuple[str, str]:
    key, equals, text = word.strip().partition("=")
    names = {f"--{name}".lower(): name for name in _FLAGS}
    if (name := names.get(key.strip().lower())) is None:
        near = "".join(f"; did you mean --{names[one]}?" for one in get_close_matches(key.lower(), names, 1))
        raise InputError(f"{word!r} is not one of the flags, which are written --name=value{near}")
    if not equals and _FLAGS[name].read is not truth:
        raise InputError(f"--{name} needs a value, as in --{name}={_FLAGS[name].default or '...'}")
    return name, unquoted(text) if equals else "true"


def _check(flags: Flags, changed: list[str]) -> None:
    if not flags.modelFile:
        raise InputError("--modelFile is required; --help lists the flags")
    if flags.cpuBindMode not in BIND_MODES:
        raise InputError(f"--cpuBindMode must be 0, 1 or 2, got {flags.cpuBindMode}")
    if flags.enableParallel and flags.numThreads < 2:
        raise InputError("--enableParallel needs a --numThreads of at least 2")
    if flags.device == "Ascend":
        raise UnsupportedError("--device=Ascend: Sporeling does not use Ascend devices; choose CPU, GPU, NPU or Auto")
    reasons: dict[str, str] = {}
    for is_idle, names, reason in (
        (not flags.enableSharedThreadPool, _OF_THE_POOL, "it needs --enableSharedThreadPool=true"),
        (not flags.enableParallelPredict, _OF_THE_RUNNER, "it needs --enableParallelPredict=true"),
        (flags.enableParallelPredict, _OF_TIMING, "--enableParallelPredict times each request instead"),
        (flags.benchmarkDataFile, _OF_TIMING, "with --benchmarkDataFile, accuracy is checked instead of time"),
        (not flags.benchmarkDataFile, _OF_ACCURACY, "it needs --benchmarkDataFile"),
        (flags.inputShape, ["inputShapes"], "--inputShape is given too"),
        (flags.device not in ("GPU", "Auto"), ["deviceId"], "it needs --device=GPU"),
    ):
        reasons |= dict.fromkeys(names if is_idle else (), reason)
    for name in changed:
        verdict, _, reason = _FLAGS[name].help.removesuffix(".").partition(": ")
        if verdict == "Refused":
            raise UnsupportedError(f"--{name}: {reason}")
        if verdict == "No effect" or name in reasons:
            warn(f"--{name} has no effect: {reasons.get(name, reason)}")
