"""The tool's three kinds of run: timing, accuracy and parallel prediction."""

from __future__ import annotations

import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import count
from time import perf_counter
from typing import Any

import sporeling
from sporeling.cli.mslite.accuracy import check_accuracy, first_values
from sporeling.cli.mslite.data import Array, load_inputs, read_expected
from sporeling.cli.mslite.flags import BIND_MODES, Flags, context_of
from sporeling.cli.terminal import printable, showing_progress
from sporeling.compat.mindspore_lite._options import session_options, warn_of_fallback
from sporeling.errors import InputError
from sporeling.runtime.program import Step, Timing
from sporeling.session import Session
from sporeling.session.config_file import warn
from sporeling.session.lite_names import by_own_names, lite_ports

_MOST_CALLERS = 200
_INPUT_VALUES = 20  # that are printed


def run_benchmark(flags: Flags) -> None:
    _print_settings(flags)
    print("start unified benchmark run")
    began = perf_counter()
    with showing_progress():
        engine = _load(flags)
    load_ms = 1e3 * (perf_counter() - began)
    with engine:
        inputs = load_inputs(lite_ports(_session_of(engine))[0], flags.inDataFile)
        if flags.enableParallelPredict:
            _predict_in_parallel(engine, inputs, flags, load_ms)
            return
        print(f"PrepareTime = {load_ms:g} ms")
        if flags.benchmarkDataFile:
            print("MarkAccuracy")
            _judge(engine, inputs, flags)(engine.run(inputs))
        else:
            _time(engine, inputs, flags)


def _print_settings(flags: Flags) -> None:
    settings = {
        "ModelPath": flags.modelFile,
        "ModelType": flags.modelType,
        "InDataPath": flags.inDataFile,
        "GroupInfoFile": flags.GroupInfoFile,
        "ConfigFilePath": flags.configFile,
        "InDataType": "bin",
        "LoopCount": flags.loopCount,
        "DeviceType": flags.device,
        "AccuracyThreshold": f"{flags.accuracyThreshold:g}",
        "CosineDistanceThreshold": f"{flags.cosineDistanceThreshold:g}",
        "WarmUpLoopCount": flags.warmUpLoopCount,
        "NumThreads": flags.numThreads,
        "InterOpParallelNum": flags.interOpParallelNum,
        "Fp16Priority": int(flags.enableFp16),
        "EnableParallel": int(flags.enableParallel),
        "calibDataPath": flags.benchmarkDataFile,
        "EnableGLTexture": int(flags.enableGLTexture),
        "cpuBindMode": BIND_MODES[flags.cpuBindMode],
        "CalibDataType": flags.benchmarkDataType,
    }
    for key, value in settings.items():
        print(f"{key} = {printable(str(value))}")
    lists = [("core list", flags.cpuCoreList)] * bool(flags.cpuCoreList)
    for label, numbers in lists + [("Resize Dims", s) for s in flags.inputShape.values() or flags.inputShapes]:
        print(f"{label}: " + "".join(f"{number} " for number in numbers))


def _load(flags: Flags) -> Any:
    """A session or a runner, with the shapes that were asked for."""
    pool = {}
    if flags.enableParallelPredict and flags.enableSharedThreadPool:
        pool = {
            "enable_shared_thread_pool": "true",
            "thread_num_limit_per_worker": flags.threadNumLimitPerWorker,
            "thread_num_remaining_per_worker": flags.threadNumRemainingPerWorker,
        }
    overrides = {"shared_thread_pool": {key: text for key, text in pool.items() if text}} if pool else None
    options = session_options(context_of(flags), flags.configFile, overrides, "the command line")
    if flags.device == "NPU":
        options["devices"] = ["openvino:NPU", "cpu"]
    if flags.enableParallelPredict:
        is_shared = "config" in options and options["config"].pool is not None
        engine: Any = sporeling.Runner(flags.modelFile, workers=flags.workersNum or None, lend=is_shared, **options)
    else:
        engine = Session(flags.modelFile, **options)
    names = [port.name for port in engine.inputs]
    if not flags.inputShape and len(flags.inputShapes) not in (0, len(names)):
        raise InputError(f"--inputShapes has {len(flags.inputShapes)} shapes, and the model takes {names}")
    if shapes := by_own_names(_session_of(engine), flags.inputShape) or flags.inputShapes:
        engine.resize(shapes)
    if flags.device != "Auto":
        warn_of_fallback(_session_of(engine), options["devices"])
    return engine


def _session_of(engine: Any) -> Session:
    return engine if isinstance(engine, Session) else engine._session


def _judge(engine: Any, inputs: list[Array], flags: Flags) -> Callable[[dict[str, Any]], None]:
    for index, array in enumerate(inputs):
        print(f"InData {index}: {first_values(array, _INPUT_VALUES)}")
    ports = lite_ports(_session_of(engine))[1]
    expected = read_expected(flags.benchmarkDataFile, ports, [port.name for port in engine.outputs])
    if inputs and not flags.inDataFile:
        warn("without --inDataFile the inputs are random, so the outputs are unlikely to be the expected ones")
    return lambda outputs: check_accuracy({port.name: x for port, x in zip(ports, outputs.values())}, expected, flags)


def _time(session: Session, inputs: list[Array], flags: Flags) -> None:
    print("Running warm up loops...")
    for _ in range(flags.warmUpLoopCount):
        session.run(inputs)
    print("Running benchmark loops...")
    times, profiles = [], list[list[Timing]]()
    for _ in range(flags.loopCount):
        began = perf_counter()
        if flags.timeProfiling:
            profiles.append([])
            session._run(inputs, None, profiles[-1])
        else:
            session.run(inputs)
        times.append(1e3 * (perf_counter() - began))
    if profiles:
        _print_profile("opName", lambda step: step.name, session.plan.steps, profiles)
        _print_profile("opType", lambda step: step.ops[0] if step.ops else step.name, session.plan.steps, profiles)
    print(
        f"Model = {printable(os.path.basename(flags.modelFile))}, NumThreads = {flags.numThreads}, "
        f"MinRunTime = {min(times):f} ms, MaxRuntime = {max(times):f} ms, AvgRunTime = {sum(times) / len(times):f} ms"
    )


def _print_profile(
    title: str, key_of: Callable[[Step], str], steps: Sequence[Step], profiles: list[list[Timing]]
) -> None:
    """As in the tool, `percent` is a fraction of 1."""
    times: dict[str, float] = defaultdict(float)
    calls: Counter[str] = Counter()
    for profile in profiles:
        for step, timing in zip(steps, profile):
            times[key_of(step)] += 1e3 * timing.seconds
            calls[key_of(step)] += timing.calls
    total = sum(times.values()) or 1
    rows = [(title, "avg(ms)", "percent", "calledTimes", "opTotalTime")]
    for key, ms in sorted(times.items()):
        rows.append((printable(key), f"{ms / len(profiles):f}", f"{ms / total:f}", str(calls[key]), f"{ms:f}"))
    widths = [max(map(len, column)) for column in zip(*rows)]
    print("-" * 73)
    for row in rows:
        print("".join(f"{cell:{width}}\t" for cell, width in zip(row, widths)))


def _predict_in_parallel(runner: Any, inputs: list[Array], flags: Flags, load_ms: float) -> None:
    if flags.parallelNum > _MOST_CALLERS:
        raise InputError(f"--parallelNum must be at most {_MOST_CALLERS}, got {flags.parallelNum}")
    judge = _judge(runner, inputs, flags) if flags.benchmarkDataFile else None
    printing, over = threading.Lock(), threading.Event()

    def request(label: str, is_judged: bool) -> None:
        began = perf_counter()
        outputs = runner.run(inputs)
        elapsed = perf_counter() - began
        with printing:
            print(f"{label} time: {1e3 * elapsed:g} ms")
            if judge and is_judged:
                judge(outputs)

    def call(caller: int) -> None:
        for task in count() if flags.parallelTaskNum == -1 else range(flags.parallelTaskNum):
            if over.is_set():
                return
            request(f"parallel index: {caller} | task index: {task} | predict", True)

    with ThreadPoolExecutor(flags.parallelNum) as pool:
        try:
            list(pool.map(lambda index: request(f"warm up index: {index} |", False), range(flags.warmUpLoopCount)))
            print("=============== end warm up ===============")
            began = perf_counter()
            for future in as_completed([pool.submit(call, caller) for caller in range(flags.parallelNum)]):
                future.result()
        finally:
            over.set()  # a failure, or Ctrl-C, ends the other callers too
    print("=" * 33)
    print(f"parallel predict init time: {load_ms:g} ms")
    print(f"parallel predict all run time: {1e3 * (perf_counter() - began):g} ms")
    print("=" * 33)
