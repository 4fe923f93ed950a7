"""`sporeling profile`"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from sporeling.cli.options import (
    AsJson,
    Cores,
    Devices,
    InputFiles,
    ModelFile,
    Pins,
    Precisions,
    Runs,
    Seconds,
    Shapes,
    Threads,
    refuse_the_model,
)
from sporeling.cli.start import start
from sporeling.cli.terminal import counted, duration, note, quantity, say, show_table
from sporeling.cli.timing import median_timings, turns
from sporeling.runtime.program import Step, Timing

_MOST_RUNS = 1000  # unless more are asked for; medians gain nothing from more
_COLUMNS = (">time", ">share", ">speed", ">of limit")


class Limits(NamedTuple):
    """What this machine was measured to do in a second."""

    flops: float
    bytes: float


def profile(
    model: ModelFile,
    inputs: InputFiles = None,
    shape: Shapes = None,
    top: Annotated[int | None, typer.Option(min=0, help="Show only this many steps, the slowest first.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Write a Chrome trace, for Perfetto, to this file.")] = None,
    seconds: Seconds = 1,
    runs: Runs = None,
    threads: Threads = None,
    cores: Cores = None,
    precision: Precisions = None,
    device: Devices = None,
    pin: Pins = None,
    as_json: AsJson = False,
) -> None:
    """Show where a model's time goes, and how near each step comes to this machine's limits."""
    refuse_the_model(trace, model)
    session, feeds, *_ = start(model, inputs, shape, threads, device, pins=pin, precision=precision, cores=cores)
    medians, count = median_timings(session, feeds, islice(turns(seconds, runs), runs or _MOST_RUNS))
    steps = list(zip(session.plan.steps, medians))
    threads = session._threads
    limits = session._cores.call(_measure_limits, threads) if session._cores else _measure_limits(threads)
    if trace is not None:
        trace.write_text(json.dumps(_chrome_trace(steps)))
        note(f"wrote {trace}")
    if as_json:
        listed = [step._asdict() | timing._asdict() for step, timing in steps]
        print(json.dumps({"threads": threads, "runs": count, "limits": limits._asdict(), "steps": listed}, indent=2))
        return
    total = _sum([timing for _, timing in steps])
    say(f"{model}: {duration(total.seconds)} in {counted(len(steps), 'step')}, {counted(threads, 'thread')}", "bold")
    say(f"medians of {counted(count, 'run')}; this machine's limits: {_rates(limits)}")
    _show_steps(steps, top, total, limits)
    _show_operators(steps, total, limits)


def _measure_limits(threads: int) -> Limits:
    from sporeling.backends.cpu import peak
    from sporeling.backends.cpu.target import host_target

    return Limits(*peak.measure(host_target(), threads))


def _rates(limits: Limits) -> str:
    return f"{quantity(limits.flops, 'FLOP/s')} and {quantity(limits.bytes, 'B/s')} from memory"


def _show_steps(steps: list[tuple[Step, Timing]], top: int | None, total: Timing, limits: Limits) -> None:
    if top is not None:
        steps = sorted(steps, key=lambda item: -item[1].seconds)[:top]
    rows = []
    for step, timing in steps:
        remarks = f" x{timing.calls}" * (timing.calls != 1) + f" ({step.device})" * (step.device != "cpu")
        rows.append((step.name, "+".join(step.ops) + remarks, *_figures(timing, total, limits)))
    if rows:
        show_table(("step", "operators", *_COLUMNS), rows)


def _show_operators(steps: list[tuple[Step, Timing]], total: Timing, limits: Limits) -> None:
    """A fused step counts for its first operator."""
    groups = defaultdict(list)
    for step, timing in steps:
        groups[step.ops[0] if step.ops else step.name].append(timing)
    ranked = sorted(groups.items(), key=lambda item: -_sum(item[1]).seconds)
    rows = [(kind, len(timings), *_figures(_sum(timings), total, limits)) for kind, timings in ranked]
    show_table(("operator", ">steps", *_COLUMNS), [*rows, ("all", len(steps), *_figures(total, total, limits))])


def _sum(timings: Sequence[Timing]) -> Timing:
    return Timing(*map(sum, zip(*timings)))


def _figures(timing: Timing, total: Timing, limits: Limits) -> tuple[str, ...]:
    """The speed is given against whichever limit would take longer over this step's work."""
    if timing.seconds <= 0:
        return "", "", "", ""
    by_flops, by_bytes = timing.flops / limits.flops, timing.bytes / limits.bytes
    work, unit = (timing.flops, "GFLOP/s") if by_flops >= by_bytes else (timing.bytes, "GB/s")
    time = duration(timing.seconds), f"{timing.seconds / total.seconds:.1%}"
    if not work:
        return *time, "", ""
    return *time, f"{work / timing.seconds / 1e9:.1f} {unit}", f"{max(by_flops, by_bytes) / timing.seconds:.0%}"


def _chrome_trace(steps: list[tuple[Step, Timing]]) -> dict[str, Any]:
    """The steps end to end, each as long as all its calls."""
    starts = accumulate((timing.seconds for _, timing in steps), initial=0.0)
    events = [
        {"name": step.name, "cat": step.device, "ph": "X", "pid": 1, "tid": 1}
        | {"ts": began * 1e6, "dur": timing.seconds * 1e6, "args": {"ops": step.ops, **timing._asdict()}}
        for (step, timing), began in zip(steps, starts)
        if timing.calls
    ]
    return {"traceEvents": events, "displayTimeUnit": "ms"}
