"""Measure what a server cares about: memory across processes, a runner's throughput, models in turn, and idleness."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import psutil

import sporeling
from benchmarks.cases import Case

Row = tuple[str, str, str, str]

_RESIDENT = """if True:
    import sys, numpy, sporeling
    session, feeds = sporeling.Session(sys.argv[1], threads=1), dict(numpy.load(sys.argv[2]))
    for _ in range(2):
        session.run(feeds)
    print(flush=True)
    sys.stdin.read()
"""
_BUSY = """if True:
    import sys, time, numpy, sporeling
    session, feeds = sporeling.Session(sys.argv[1], threads=1), dict(numpy.load(sys.argv[2]))
    for _ in sys.stdin:
        began, runs = time.perf_counter(), 0
        while time.perf_counter() < began + float(sys.argv[3]):
            session.run(feeds)
            runs += 1
        print(runs / (time.perf_counter() - began), flush=True)
"""
_TURNS = 7  # of each side, interleaved, since the machine's speed drifts


def summed_pss(case: Case, count: int, cache: str) -> float:
    """In MB, of processes that start at once, when each has run the model."""
    command = [sys.executable, "-c", _RESIDENT, case.model, case.model.with_name("inputs.npz")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"SPORELING_CACHE": cache}}
    with ExitStack() as stack:
        processes = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(count)]
        if not all(process.stdout.readline() for process in processes):
            raise RuntimeError(f"a process could not run {case.name}")
        return sum(psutil.Process(process.pid).memory_full_info().pss for process in processes) / 1e6


def memory(zoo: Path, _: float) -> Iterator[Row]:
    case = Case.load(zoo / "bert_base")
    with tempfile.TemporaryDirectory() as cache:
        cold = summed_pss(case, 1, cache)
    with tempfile.TemporaryDirectory() as cache:
        starts = {"cold": (summed_pss(case, 4, cache), cold)}
        starts["warm"] = summed_pss(case, 4, cache), summed_pss(case, 1, cache)
    for start, (four, one) in starts.items():
        yield (
            f"bert_base, {start} start: PSS of four processes, and of one",
            f"{four:.0f} MB",
            f"{one:.0f} MB",
            f"{four / one:.2f}",
        )


def requests_per_second(runner: sporeling.Runner, case: Case, seconds: float) -> float:
    began, futures = time.perf_counter(), []
    while time.perf_counter() < began + seconds:
        futures.append(runner.submit(case.feeds))
    for future in futures:
        future.result()
    return len(futures) / (time.perf_counter() - began)


def separate_processes(case: Case, seconds: float) -> Row:
    """What the machine gives two runs that share nothing but the cache's pages: no runner can do better."""
    command = [sys.executable, "-c", _BUSY, case.model, case.model.with_name("inputs.npz"), str(seconds / _TURNS)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:

        def rate(*processes: subprocess.Popen) -> float:
            for process in processes:
                process.stdin.write(b"\n")
            return sum(float(process.stdout.readline()) for process in processes)

        rate(first, second)
        two, one = map(median, zip(*[(rate(first, second), rate(first)) for _ in range(_TURNS)]))
    return f"{case.name}: two processes without a runner, and one", f"{two:.1f}/s", f"{one:.1f}/s", f"{two / one:.2f}"


def throughput(zoo: Path, seconds: float) -> Iterator[Row]:
    def compared(title: str, case: Case, *choices: dict[str, int]) -> Row:
        runners = [sporeling.Runner(case.model, threads=1, **options) for options in choices]
        turns = [[requests_per_second(runner, case, seconds / _TURNS) for runner in runners] for _ in range(_TURNS)]
        more, fewer = map(median, zip(*turns))
        return title, f"{more:.1f}/s", f"{fewer:.1f}/s", f"{more / fewer:.2f}"

    resnet, short = Case.load(zoo / "resnet18"), {"queue_size": 2}
    yield compared("resnet18: two workers, and one", resnet, {"workers": 2, **short}, {"workers": 1, **short})
    yield separate_processes(resnet, seconds)
    minilm = Case.load(zoo / "minilm")
    feeds = {name: array[:1, :8].copy() for name, array in minilm.feeds.items()}
    sentences, alone = Case("minilm", minilm.model, feeds, minilm.tolerance), {"workers": 1, "queue_size": 32}
    yield compared("minilm on 8 tokens: batches of 16, and none", sentences, {"max_batch": 16, **alone}, alone)


def in_turn(zoo: Path, seconds: float) -> Iterator[Row]:
    cases = [Case.load(zoo / name) for name in ("resnet18", "mobilenet_v2", "minilm")]
    calls = [(sporeling.Session(case.model), case.feeds) for case in cases]

    def round_time(chosen: list) -> float:
        times, end = [], time.perf_counter() + seconds / _TURNS / 2
        while len(times) < 4 or time.perf_counter() < end:
            began = time.perf_counter()
            for session, feeds in chosen:
                session.run(feeds)
            times.append(time.perf_counter() - began)
        return median(times[1:]) * 1e3

    turns = [(round_time(calls), sum(round_time([call]) for call in calls)) for _ in range(_TURNS)]
    mixed, apart = map(median, zip(*turns))
    title = f"{', '.join(case.name for case in cases)}: called in turn, and their own times added"
    yield title, f"{mixed:.2f} ms", f"{apart:.2f} ms", f"{mixed / apart:.2f}"


def idle(zoo: Path, seconds: float) -> Iterator[Row]:
    case = Case.load(zoo / "resnet18")
    with sporeling.Session(case.model) as session, sporeling.Runner(case.model) as runner:
        session.run(case.feeds, timeout=60)
        for future in [runner.submit(case.feeds) for _ in range(8)]:
            future.result()
        began = time.process_time()
        time.sleep(seconds)
        used = time.process_time() - began
    yield (
        "a session and a runner after their last run: CPU time, and time",
        f"{used * 1e3:.1f} ms",
        f"{seconds:g} s",
        f"{used / seconds:.4f}",
    )


PARTS = {part.__name__: part for part in (memory, throughput, in_turn, idle)}  # memory first: we would share its pages


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--zoo", metavar="DIR", type=Path, required=True)
    parser.add_argument("--only", choices=list(PARTS), action="append", help="may be repeated")
    parser.add_argument("--seconds", type=float, default=7, help="for each figure; default: %(default)s")
    arguments = parser.parse_args()
    print("| measure | first | second | ratio |\n| --- | ---: | ---: | ---: |")
    for name in arguments.only or PARTS:
        for row in PARTS[name](arguments.zoo, arguments.seconds):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
