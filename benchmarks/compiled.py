"""Time compiled programs against sessions of the same models, in turns, and give the sizes of their code."""

from __future__ import annotations

import argparse
import tempfile
import time
import warnings
from pathlib import Path
from statistics import median

import numpy as np

import sporeling
from benchmarks.cases import Case, add_zoo_arguments, chosen_folders
from benchmarks.programs import Demo
from benchmarks.results import Row, add_json_argument, compiled_table, save

MODELS = ["mobilenet_v2", "resnet50_int8", "minilm", "silero_vad", "loop_rnn"]
_TURNS = 5


def time_session(session: sporeling.Session, case: Case, runs: int) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        session.run(case.feeds)
        times.append(time.perf_counter() - start)
    return median(times)


def measure(case: Case, folder: Path, thread_counts: list[int], seconds: float) -> list[Row]:
    sporeling.compile(case.model, folder, separate_weights=True)
    sizes = {
        "code_bytes": (folder / "model.o").stat().st_size,
        "weight_bytes": (folder / "model.weights").stat().st_size,
    }
    sporeling.compile(case.model, folder)
    program, rows = Demo(folder), []
    for threads in thread_counts:
        session = sporeling.Session(case.model, threads=threads)
        inputs, expected = [case.feeds[port.name] for port in session.inputs], list(session.run(case.feeds).values())
        runs = max(int(seconds / (2 * _TURNS) / time_session(session, case, 3)), 5)
        turns = []
        for _ in range(_TURNS):
            results = program.run(inputs, "--threads", str(threads), "--runs", str(runs), with_shapes=True)
            np.testing.assert_equal(results, expected)
            turns.append((time_session(session, case, runs), program.median_seconds))
        times = dict(zip(("session_seconds", "compiled_seconds"), map(median, zip(*turns))))
        rows.append({"model": case.name, "threads": threads, **times, **sizes})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.compiled", description=__doc__)
    add_zoo_arguments(parser)
    parser.set_defaults(models=MODELS)
    parser.add_argument("--threads", default="1,2", help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=4, help="for each row; default: %(default)s")
    add_json_argument(parser)
    arguments, rows = parser.parse_intermixed_args(), []
    warnings.filterwarnings("ignore", "the code assumes")
    for case in map(Case.load, chosen_folders(parser, arguments)):
        with tempfile.TemporaryDirectory() as scratch:
            rows += measure(case, Path(scratch), list(map(int, arguments.threads.split(","))), arguments.seconds)
    print(compiled_table(rows))
    save(arguments.json, "compiled", rows, ["sporeling"])


if __name__ == "__main__":
    main()
