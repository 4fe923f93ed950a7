"""Runs a case through `Session`, and says what is wrong with the results."""

from __future__ import annotations

import ctypes
import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import numpy as np

import sporeling
from fuzz.models.case import Case, Feeds
from fuzz.models.oracle import Oracle
from fuzz.supervisor import Fault
from sporeling.backends.cpu import backend, compiler

INVALID = "invalid"  # the kind of a fault that is the generator's

_LIBC = ctypes.CDLL(None)
_M_PERTURB = -6


def trial(case: Case, *, with_peer: bool = False) -> Fault | None:
    """`with_peer` also asks ONNX Runtime, which finds the faults that NumPy shares with the reader."""
    try:
        oracles = [Oracle(case.model, feeds) for feeds in case.feeds]
    except sporeling.Error as error:
        return Fault("refused" if _peer_results(case) else INVALID, str(error))
    with _machine(case):
        alone = _results(case, threads=1)
        for run, (oracle, results) in enumerate(zip(oracles, alone)):
            if objection := oracle.objection(results):
                return Fault("wrong", f"run {run}, {objection}")
        for threads, branches in zip(case.threads, (None, True) if case.device == "cpu" else ()):
            for run, shared in enumerate(_results(case, threads=threads, parallel_branches=branches)):
                if changed := [name for name in shared if _bits(shared[name]) != _bits(alone[run][name])]:
                    return Fault("threads", f"run {run}, outputs {changed} change with {threads} threads")
    for run, (oracle, results) in enumerate(zip(oracles, _peer_results(case) if with_peer else ())):
        if objection := oracle.objection(results):
            return Fault("peer", f"run {run}, ONNX Runtime's {objection}")
    return None


def _bits(array: np.ndarray) -> tuple[tuple[int, ...], bytes]:
    return array.shape, array.tobytes()


@contextmanager
def _machine(case: Case) -> Iterator[None]:
    """The first session compiles for the case's target, and the others find its code in a cache of their own."""
    with (
        tempfile.TemporaryDirectory(prefix="sporeling-fuzz-") as folder,
        mock.patch.dict(os.environ, SPORELING_CACHE=folder),
        mock.patch.object(backend, "host_target", lambda: case.target),
        mock.patch.object(compiler, "_MOST_PROCESSES", 1),
    ):
        yield


def _results(case: Case, **options: object) -> list[Feeds]:
    session, results = sporeling.Session(case.model, devices=[case.device], **options), []
    for feeds in case.feeds:
        fenced = {name: _fenced(array, at_end=options["threads"] == 1) for name, array in feeds.items()}
        with _poisoned_memory():
            results.append(session.run(fenced))
    return results


def _fenced(array: np.ndarray, *, at_end: bool) -> np.ndarray:
    """A copy that cannot be written, against a page that cannot be read."""
    page = mmap.PAGESIZE
    inside = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, page + (inside - array.nbytes) * at_end)
    copy[...] = array
    for start, size, rights in ((0, len(memory), 0), (page, inside, mmap.PROT_READ)):
        _LIBC.mprotect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(size), rights)
    return copy


@contextmanager
def _poisoned_memory() -> Iterator[None]:
    """Has glibc fill new blocks with ones, which are NaN in every floating-point type."""
    set_option = getattr(_LIBC, "mallopt", lambda *_: None)
    set_option(_M_PERTURB, 0x100)
    try:
        yield
    finally:
        set_option(_M_PERTURB, 0)


def _peer_results(case: Case) -> list[Feeds]:
    """None if ONNX Runtime does not take the model."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(case.model, options)
        names = [port.name for port in session.get_outputs()]
        return [dict(zip(names, session.run(None, feeds))) for feeds in case.feeds]
    except Exception:  # its errors share no class
        return []
