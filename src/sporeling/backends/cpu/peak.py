"""Measures what this machine can do at best: the yardstick of a profile."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import numpy as np

from sporeling.backends.cpu.ir import Function, Module, Val
from sporeling.backends.cpu.target import Target
from sporeling.backends.cpu.toolchain.compiler import compile_module
from sporeling.backends.cpu.toolchain.link import link
from sporeling.runtime.native_code import Code, address_of, prefer_huge_pages, private_memory

_SUMS, _TURNS = 12, 2_000_000
_STREAMS, _BYTES = 4, 256 << 20  # more than the caches hold
_TRIALS = 7


def measure(target: Target, threads: int) -> tuple[float, float]:
    """Floating-point operations and bytes read from memory, in a second."""
    module = Module(target)
    names = [module.shared("peak", write) for write in (_write_multiply_adds, _write_reads)]
    linked = link(compile_module(module, names))
    code = Code(linked.code, linked.imports, {})
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
    multiply_add, read = (signature(code.address + linked.symbols[name]) for name in names)

    memory = private_memory(_BYTES)
    prefer_huge_pages(memory)
    np.frombuffer(memory, np.float32).fill(0)  # untouched pages would all be one
    share = _BYTES // threads // 4096 * 4096
    starts = [address_of(memory) + thread * share for thread in range(threads)]
    flops = 2 * target.lanes * _SUMS * _TURNS / _least_seconds(multiply_add, starts, _TURNS)
    return threads * flops, threads * share / _least_seconds(read, starts, share // 4 // _STREAMS)


def _least_seconds(function: Callable[[int, int], None], starts: list[int], count: int) -> float:
    times = []
    with ThreadPoolExecutor(len(starts)) as pool:
        for _ in range(_TRIALS):
            began = time.perf_counter()
            list(pool.map(function, starts, [count] * len(starts)))
            times.append(time.perf_counter() - began)
    return min(times)


def _write_multiply_adds(f: Function) -> None:
    data, turns, lanes = f.pointer_parameter(), f.parameter(), f.target.lanes
    factor, *sums = (f.variable(data.load(index * lanes, lanes)) for index in range(_SUMS + 1))
    with f.loop(turns):
        for total in sums:
            total.value = f.fma(total.value, factor.value, factor.value)
    data.store(reduce(Val.__add__, (total.value for total in sums)))


def _write_reads(f: Function) -> None:
    data, length, lanes = f.pointer_parameter(), f.parameter(), 16
    sums = [f.variable(f.constant(0, lanes=lanes)) for _ in range(_STREAMS)]
    with f.loop(0, length, lanes) as offset:
        for stream, total in enumerate(sums):
            total.value += data.load(stream * length + offset, lanes)
    data.store(reduce(Val.__add__, (total.value for total in sums)))
