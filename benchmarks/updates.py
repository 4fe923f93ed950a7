"""Time `update_weights` beside a cold start. Each session is in a new process, and each time ends with an answer."""

from __future__ import annotations

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import results
from benchmarks.cases import Case, add_zoo_arguments, chosen_folders
from benchmarks.results import Row, add_json_argument
from benchmarks.runtimes import OURS
from benchmarks.startup import compile_bytecode


def in_this_process(folder: str, repeats: str) -> None:
    """Prints the times of a start, of updates of the last vector, and of one of the largest weight."""
    case, begin = Case.load(Path(folder)), time.perf_counter()
    import sporeling

    session = sporeling.Session(case.model)
    session.run(case.feeds)
    seconds = [time.perf_counter() - begin]
    ports = [port for port in session.weights if port.dtype == np.float32 and math.prod(port.shape) > 1]
    vector = [port for port in ports if len(port.shape) == 1][-1]
    for port in [vector] * int(repeats) + [max(ports, key=lambda port: math.prod(port.shape))]:
        array = np.random.default_rng(len(seconds)).random(port.shape, np.float32)
        begin = time.perf_counter()
        session.update_weights({port.name: array})
        session.run(case.feeds)
        seconds.append(time.perf_counter() - begin)
    print(json.dumps(seconds))


def measure(folder: Path, repeats: int) -> Row:
    def times(count: int) -> list[float]:
        code = "import sys, benchmarks.updates as u; u.in_this_process(*sys.argv[1:])"
        return json.loads(subprocess.check_output([sys.executable, "-c", code, folder, str(count)]))

    with tempfile.TemporaryDirectory() as os.environ["SPORELING_CACHE"]:
        cold = times(0)[0]
        _, first, *later, largest = times(1 + repeats)
    return {"model": folder.name, "cold": cold, "first": first, "later": median(later), "largest": largest}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.updates", description=__doc__)
    add_zoo_arguments(parser)
    parser.add_argument("--repeats", type=int, default=5, help="later updates of each model; default: %(default)s")
    add_json_argument(parser)
    arguments = parser.parse_intermixed_args()
    compile_bytecode()
    rows = [measure(folder, arguments.repeats) for folder in chosen_folders(parser, arguments)]
    print(results.updates_table(rows))
    results.save(arguments.json, "updates", rows, [OURS])


if __name__ == "__main__":
    main()
