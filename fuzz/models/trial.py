"""Runs a case through `Session`, and says what is wrong with the results."""

from __future__ import annotations

import ctypes
import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np

import sporeling
from fuzz.models.case import Case, Feeds
from fuzz.models.oracle import Oracle
from fuzz.supervisor import Fault
from sporeling.backends.cpu import backend
from sporeling.backends.cpu.driver import launches
from sporeling.backends.cpu.toolchain import compiler

INVALID = "invalid"  # the kind of a fault that is the generator's

_PEER_SLACK = 2e-3  # its approximations are coarser, and it is asked about meanings only

_compile_routines = cache(compiler._compile_routines)  # more machines are tried here than it remembers
_LIBC = ctypes.CDLL(None)
_M_PERTURB = -6
_ANY_USE = mmap.PROT_READ | mmap.PROT_WRITE


def trial(case: Case, *, with_peer: bool = False) -> Fault | None:
    """`with_peer` also asks ONNX Runtime, which finds the faults that NumPy shares with the reader."""
    try:
        oracles = [Oracle(case.model, feeds) for feeds in case.feeds]
    except sporeling.Error as error:
        return Fault("refused" if _peer_results(case) else INVALID, str(error))
    with _machine(case):
        alone = _results(case, None, threads=1)
        for run, (oracle, results) in enumerate(zip(oracles, alone)):
            if objection := oracle.objection(results):
                return Fault("wrong", f"run {run}, {objection}")
        for threads, branches in zip(case.threads, (None, True) if case.device == "cpu" else ()):
            for run, shared in enumerate(_results(case, alone, threads=threads, parallel_branches=branches)):
                if changed := [name for name in shared if _bits(shared[name]) != _bits(alone[run][name])]:
                    return Fault("threads", f"run {run}, outputs {changed} change with {threads} threads")
    peer = _peer_results(case) if with_peer and not case.is_wild else []
    for run, (oracle, results) in enumerate(zip(oracles, peer)):
        if objection := oracle.objection(results, _PEER_SLACK):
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
        mock.patch.object(launches, "CYCLES_PER_THREAD", case.cycles_per_thread),
        mock.patch.object(compiler, "_compile_routines", _compile_routines),
        mock.patch.object(compiler, "_MOST_PROCESSES", 1),
    ):
        yield


def _results(case: Case, earlier: list[Feeds] | None, **options: object) -> list[Feeds]:
    """With `earlier` results to give their shapes, the outputs are fenced too."""
    session, results = sporeling.Session(case.model, devices=[case.device], **options), []
    at_end = not options.get("parallel_branches")
    for run, feeds in enumerate(case.feeds):
        fenced = {name: _fenced(x, at_end, mmap.PROT_READ) for name, x in feeds.items()}
        out = earlier and {name: _fenced(_poisoned(y), at_end, _ANY_USE) for name, y in earlier[run].items()}
        with _poisoned_memory():
            results.append(session.run(fenced, out=out))
    return results


def _fenced(array: np.ndarray, at_end: bool, rights: int) -> np.ndarray:
    """A copy that ends, or else starts, at a page that cannot be touched."""
    page = mmap.PAGESIZE
    inside = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, page + (inside - array.nbytes) * at_end)
    copy[...] = array
    for start, size, allowed in ((0, len(memory), 0), (page, inside, rights)):
        _LIBC.mprotect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(size), allowed)
    return copy


def _poisoned(like: np.ndarray) -> np.ndarray:
    return np.ndarray(like.shape, like.dtype, b"\xff" * like.nbytes)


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
    """Empty if ONNX Runtime does not take the model."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.x64quantprecision", "1")
    try:
        session = onnxruntime.InferenceSession(case.model, options)
        names = [port.name for port in session.get_outputs()]
        return [dict(zip(names, session.run(None, feeds))) for feeds in case.feeds]
    except Exception:  # its errors share no class
        return []
