"""Time unchanged programs on ONNX Runtime and on the drop-in: whole jobs, in interleaved turns, with answers checked.

The programs are those of clients-requirements.txt. Each uses the threads that it asks for by default.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from contextlib import closing
from pathlib import Path

from benchmarks import results
from benchmarks.cases import Case
from benchmarks.client_jobs import JOBS
from benchmarks.contestant import Contestant
from benchmarks.race import race
from benchmarks.results import Row, add_json_argument
from benchmarks.runtimes import OURS, Loaded

PEER = "onnxruntime"
TOLERANCE = 1e-3


def _on_peer(case: Case, threads: int) -> Loaded:
    return Loaded(JOBS[case.name]())


def _on_ours(case: Case, threads: int) -> Loaded:
    from sporeling.compat import onnxruntime

    onnxruntime.install()
    return _on_peer(case, threads)


def measure(job: str, seconds: float) -> Row:
    with closing(Contestant(PEER, _on_peer)) as peer, closing(Contestant(OURS, _on_ours)) as ours:
        return race(Case(job, Path(), {}, TOLERANCE), 0, [peer, ours], seconds)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.clients", description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"default: {', '.join(JOBS)}")
    parser.add_argument("--seconds", type=float, default=4, help="for each job and runtime; default: %(default)s")
    add_json_argument(parser)
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"there is no job {min(unknown)}")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    rows = []
    for job in arguments.jobs or JOBS:
        rows.append(measure(job, arguments.seconds))
        print(json.dumps(rows[-1]), file=sys.stderr)
    print(results.clients_table(rows))
    results.save(arguments.json, "clients", rows, [OURS, PEER])


if __name__ == "__main__":
    main()
