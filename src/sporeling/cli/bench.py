"""`sporeling bench`"""

from __future__ import annotations

import json
import time
from collections import Counter

import numpy as np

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
)
from sporeling.cli.start import start
from sporeling.cli.terminal import counted, duration, say
from sporeling.cli.timing import turns

_WARM_UP_SHARE = 0.1


def bench(
    model: ModelFile,
    inputs: InputFiles = None,
    shape: Shapes = None,
    seconds: Seconds = 2,
    runs: Runs = None,
    threads: Threads = None,
    cores: Cores = None,
    precision: Precisions = None,
    device: Devices = None,
    pin: Pins = None,
    as_json: AsJson = False,
) -> None:
    """Measure how long a model takes to load and to run."""
    session, feeds, _, load, first_run = start(
        model, inputs, shape, threads, device, pins=pin, precision=precision, cores=cores
    )
    for _turn in turns(0 if runs else seconds * _WARM_UP_SHARE, None, fewest=1):
        session.run(feeds)
    times = []
    for _turn in turns(seconds, runs):
        began = time.perf_counter()
        session.run(feeds)
        times.append(time.perf_counter() - began)
    latency = dict(zip(("min", "median", "p90", "p99"), np.percentile(times, [0, 50, 90, 99]).tolist()))
    steps, threads = Counter(step.device for step in session.plan.steps), session._threads
    if as_json:
        seconds_taken = {"load": load, "first_run": first_run, **latency}
        report = {"model": model, "threads": threads, "steps": steps, "runs": len(times), "seconds": seconds_taken}
        print(json.dumps(report, indent=2))
        return
    places = [f"{counted(count, 'step')} on {name}" for name, count in steps.items()]
    say(f"{model}: {', '.join([counted(threads, 'thread'), *places])}", "bold")
    say(f"load {duration(load)}, first run {duration(first_run)}")
    spread = ", ".join(f"{name} {duration(latency[name])}" for name in ("median", "min", "p90", "p99"))
    say(f"{spread} ({counted(len(times), 'run')}, {len(times) / sum(times):,.1f} a second)")
