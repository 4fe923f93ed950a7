"""Compiled models as programs and, through ctypes, as libraries whose every buffer has guards."""

import ctypes
import shutil
import subprocess
from ctypes import POINTER, c_char, c_char_p, c_int, c_int64, c_size_t, c_void_p

import numpy as np
import pytest

import sporeling
from benchmarks.programs import TOOLCHAINS, Demo

OK, TOO_SMALL, BAD_INPUT, RUN_FAILED, WRONG_CPU, BAD_WEIGHTS = range(6)
STRICT = ("-Wall", "-Wextra", "-Werror", "-pedantic")
GUARD = 256


def needs(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")


def demo(model, folder, toolchain="host", flags=(), **options):
    tools = TOOLCHAINS[toolchain]
    needs(tools.compiler[0], *tools.emulator)
    sporeling.compile(model, folder, **{"target": tools.target, "cpu": tools.cpu, **options})
    return Demo(folder, tools, flags)


def output_of(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_close(results, expected, rtol=1e-4, atol=1e-5):
    for got, wanted in zip(results, expected.values() if isinstance(expected, dict) else expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol, atol, strict=True)


class Buffer(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("capacity", c_size_t), ("bytes", c_size_t))


class Tensor(ctypes.Structure):
    _fields_ = (*Buffer._fields_, ("rank", c_int), ("shape", c_int64 * 16))


class Context(ctypes.Structure):
    _fields_ = (
        *((name, Buffer) for name in ("workspace", "state", "weights")),
        ("threads", c_int),
        ("message", c_char * 512),
    )


class Port(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("type", c_char_p),
        ("element_bytes", c_size_t),
        ("rank", c_int),
        ("shape", POINTER(c_int64)),
        ("dimensions", POINTER(c_char_p)),
    )


class Failed(Exception):
    pass


class Library:
    def __init__(self, model, folder, **options):
        needs("gcc")
        sporeling.compile(model, folder, **options)
        output_of("gcc", "-shared", "-Wl,-z,text", "model.o", "-lm", "-lpthread", "-o", "model.so", cwd=folder)
        self.folder, self.code = folder, ctypes.CDLL(str(folder / "model.so"))
        self.inputs, self.outputs = self._ports(self.code.model_input), self._ports(self.code.model_output)

    def _ports(self, function):
        function.restype, ports = POINTER(Port), []
        while port := function(len(ports)):
            ports.append(port.contents)
        return ports

    def __call__(self, *arrays, threads=1):
        return Caller(self, threads).run(*arrays)


class Caller:
    """Gives each buffer exactly the bytes asked for, full of rubbish, and counts how often a run asks for more."""

    def __init__(self, library, threads=1):
        self.library, self.context, self.repeats = library, Context(threads=threads), 0
        self.inputs, self.outputs = (Tensor * len(library.inputs))(), (Tensor * len(library.outputs))()
        self._memory = {}

    def give(self, *arrays):
        self._arrays = [np.asarray(array, order="C") for array in arrays]
        for tensor, array in zip(self.inputs, self._arrays, strict=True):
            tensor.data, tensor.capacity, tensor.rank = array.ctypes.data, array.nbytes, array.ndim
            tensor.shape[: array.ndim] = array.shape
        return self

    def call(self, role):
        status = getattr(self.library.code, f"model_{role}")(ctypes.byref(self.context), self.inputs, self.outputs)
        for memory in self._memory.values():
            assert (memory[:GUARD] == 0xA5).all() and (memory[-GUARD:] == 0xA5).all()
        return status, self.context.message.decode()

    def provide(self, *, exactly=False):
        buffers = {"workspace": self.context.workspace, "state": self.context.state, **dict(enumerate(self.outputs))}
        for key, buffer in buffers.items():
            if buffer.bytes > buffer.capacity or (exactly and key != "state"):
                memory = np.full(buffer.bytes + 2 * GUARD, 0xA5, np.uint8)
                if key == "state":
                    memory[GUARD:-GUARD] = 0
                    ctypes.memmove(memory.ctypes.data + GUARD, buffer.data, buffer.capacity)
                buffer.data, buffer.capacity, self._memory[key] = memory.ctypes.data + GUARD, buffer.bytes, memory
        return self

    def ready(self, *arrays):
        status, message = self.give(*arrays).call("measure")
        if status != OK:
            raise Failed(status, message)
        return self.provide(exactly=True)

    def run(self, *arrays):
        self.ready(*arrays)
        while (answer := self.call("run"))[0] == TOO_SMALL:
            self.repeats += 1
            assert self.repeats < 100
            self.provide()
        if answer != (OK, ""):
            raise Failed(*answer)
        return [
            np.frombuffer(ctypes.string_at(x.data, x.bytes), port.type.decode()).reshape(x.shape[: x.rank])
            for x, port in zip(self.outputs, self.library.outputs)
        ]
