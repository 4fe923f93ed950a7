"""What `enable_profiling` records: an event for each run and each step, in Chrome's trace format."""

from __future__ import annotations

import json
import os
import threading
import time
from typing import Any

from sporeling.runtime.program import Timing
from sporeling.session import Session

_MOST_EVENTS = 1_000_000  # a server that never ends its profile must not fill the memory


class Trace:
    def __init__(self, prefix: str) -> None:
        self._path = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{time.time_ns() % 10**9:09}.json"
        self._start = time.perf_counter()
        self._events: list[dict[str, Any]] = []

    def run(self, session: Session, feeds: dict[str, Any], steer: Any) -> dict[str, Any]:
        timings: list[Timing] = []
        begin = time.perf_counter()
        results = session._run(feeds, None, timings, steer=steer)
        self._add("Session", "model_run", begin, time.perf_counter() - begin)
        for step, timing in zip(session.plan.steps, timings):
            self._add(
                "Node",
                f"{step.name}_kernel_time",
                begin,
                timing.seconds,
                op_name="+".join(step.ops),
                provider=step.device,
            )
            begin += timing.seconds
        return results

    def save(self) -> str:
        with open(self._path, "w", encoding="utf-8") as file:
            json.dump(self._events, file)
        return self._path

    def _add(self, category: str, name: str, begin: float, seconds: float, **details: str) -> None:
        if len(self._events) < _MOST_EVENTS:
            times = {"ts": round((begin - self._start) * 1e6), "dur": round(seconds * 1e6)}
            place = {"pid": os.getpid(), "tid": threading.get_native_id()}
            self._events.append({"cat": category, "name": name, "ph": "X", **times, **place, "args": details})
