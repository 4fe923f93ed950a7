"""A `NativeProgram` whose code runs in an emulator. Everything else, compiling included, stays in this process."""

import ctypes
import os
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from sporeling.runtime import native, native_state
from sporeling.runtime import native_layout as layout
from sporeling.runtime.native_state import Heap, words_at
from tests.cpu.emulation.memory import is_shared, shared_bytes, shared_copy

_POLL, _CALLBACK, _HOOKS = range(3)  # places among the emulator's callbacks
_running = {}


def _emulator_for(target):
    """It and its pool of threads. One that has crashed is replaced."""
    if target.model not in _running or not _running[target.model][0].is_alive:
        _running[target.model] = target.emulator(target.model), shared_bytes(8 * layout.POOL_WORDS).view(np.int64)
    return _running[target.model]


class EmulatedProgram(native.NativeProgram):
    """`hooks` stand in for functions of the C library, and must give out shared memory.

    A run sees its context as it was at the start, so no other thread can stop it.
    """

    def __init__(self, target, image, make_callback, hooks):
        emulator, pool = _emulator_for(target)
        self._emulator, self._hooks = emulator, list(hooks.values())
        replaced = dict(zip(hooks, emulator.callbacks[_HOOKS:]))
        imports = [replaced.get(name) or emulator.address_of(name) for name in image.metadata["imports"]]
        start = emulator.load(image.code[: len(image.code) - 8 * len(imports)] + np.array(imports, np.int64).tobytes())
        self._entries = entries = {role: start + offset for role, offset in image.metadata["entries"].items()}
        if not pool[layout.SERVE]:
            pool[layout.SERVE], pool[layout.CORES] = entries["serve"], len(os.sched_getaffinity(0))
        code = SimpleNamespace(address=start)
        with patch.multiple(native, Code=lambda *_: code, thread_pool=lambda *_: pool.ctypes.data):
            super().__init__(image._replace(weights=shared_copy(image.weights).data), make_callback)
        self._enter = self._enter_emulator
        self._heap = Heap(*(partial(self._manage_heap, role) for role in ("allocate", "release", "clear")), code)

    def _new_state(self, context, lender):
        self._context_words = len(context.words)
        with patch.object(native_state, "private_memory", shared_bytes):
            return super()._new_state(context, lender)

    def _manage_heap(self, role, state, *number):
        arguments = self._emulator.after_pointer(*number) if number else ()
        if self._emulator.is_alive:
            return self._emulator.call(self._entries[role], state, *arguments, handlers=[None, None, *self._hooks])

    def _enter_emulator(self, pointer, arrays):
        state = words_at(pointer.value, layout.STATE_WORDS)
        context = words_at(state[layout.CONTEXT], self._context_words)
        poll = ctypes.CFUNCTYPE(ctypes.c_int64)(context[layout.POLL])
        callback = ctypes.CFUNCTYPE(None)(state[layout.CALLBACK])
        shared_context = shared_copy(context).view(np.int64)
        shared_context[layout.POLL] = self._emulator.callbacks[_POLL]
        copies = [each if is_shared(each) else shared_copy(each.tobytes()) for each in arrays]
        boundary = _boundary([array.shape for array in arrays], copies)

        # What the state points to in this process, and the code fills: the first word and the number of words.
        unknown_sizes = sum(shape.count(None) for _, shape in self._outputs if shape)
        tables = {layout.SHAPES: (0, unknown_sizes), layout.TIMINGS: (-4, 4 * (len(self.steps) + 1))}
        filled = {field: shared_bytes(8 * count) for field, (_, count) in tables.items() if state[field]}
        changes = {field: table.ctypes.data - 8 * tables[field][0] for field, table in filled.items()}
        changes[layout.CONTEXT], changes[layout.CALLBACK] = (
            shared_context.ctypes.data,
            self._emulator.callbacks[_CALLBACK],
        )
        changes[layout.TABLE_SKIP] = changes[layout.TENSOR_SKIP] = 0
        originals = {field: state[field] for field in changes}
        for field, word in changes.items():
            state[field] = word
        handlers = [lambda *_: poll(), lambda *_: callback(), *self._hooks]
        arguments = self._emulator.after_pointer(boundary.ctypes.data)
        status = self._emulator.call(self._entries["run"], pointer.value, *arguments, handlers=handlers)
        for field, word in originals.items():
            state[field] = word
        for field, table in filled.items():
            ctypes.memmove(state[field] + 8 * tables[field][0], table.ctypes.data, table.size)
        for array, copy in zip(arrays, copies):
            if copy is not array and array.flags.writeable:
                ctypes.memmove(array.ctypes.data, copy.ctypes.data, array.nbytes)
        return status & 0xFFFFFFFF


def _boundary(shapes, arrays):
    """The address of a (data, rank, address of the sizes) for each tensor, followed by those records."""
    words = shared_bytes(8 * sum(4 + len(shape) for shape in shapes)).view(np.int64)
    at = len(shapes)
    for place, (shape, array) in enumerate(zip(shapes, arrays)):
        words[place] = address = words.ctypes.data + 8 * at
        words[at : at + 3 + len(shape)] = array.ctypes.data, len(shape), address + 24, *shape
        at += 3 + len(shape)
    return words
