"""An Arm process under qemu, with threads and the real C library. Messages go through its pipes."""

from __future__ import annotations

import mmap
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

from sporeling.backends.cpu.ir import Function, Module, Pointer, Val, system
from sporeling.backends.cpu.ir.system import Subroutine, call_c, put
from sporeling.backends.cpu.target import GENERIC
from sporeling.backends.cpu.toolchain import compiler, llvm
from sporeling.graph.types import INT64
from tests.cpu.emulation import memory
from tests.cpu.emulation.memory import shared_bytes, shared_copy
from tests.cpu.emulation.process import ARGUMENTS, CALLBACKS, RETURN, Emulator

_LIBRARIES = ("libc.so.6", "libm.so.6", "libgcc_s.so.1")
_MESSAGE = struct.Struct(f"<{1 + ARGUMENTS}q")
_STACK_BYTES = 8 << 20


class Qemu(Emulator):
    needs = "Debian's qemu-user, binutils-aarch64-linux-gnu and libgcc-s1-arm64-cross"
    target, program, triple, loader = GENERIC["neon"], "qemu-aarch64", "aarch64-linux-gnu", "ld-linux-aarch64.so.1"

    @classmethod
    def is_installed(cls):
        has_libraries = all(Path("/usr", cls.triple, "lib", name).exists() for name in _LIBRARIES)
        return has_libraries and all(map(shutil.which, (cls.program, f"{cls.triple}-ld")))

    def __init__(self, cpu):
        with tempfile.TemporaryDirectory() as folder:
            root = f"/usr/{self.triple}"
            server = self._write_server(Path(folder), f"{root}/lib")
            super().__init__([self.program, "-cpu", cpu, "-L", root, "-E", f"LD_LIBRARY_PATH={root}/lib", server])
            self._dlsym, map_at, move_to_thread, *_ = self._receive()
        self.callbacks = [self._receive()[0] for _ in range(CALLBACKS)]
        assert self.call(map_at, *memory.mapping(memory.shared_file())) == memory.START
        # From here on a thread serves whose stack is shared, since generated code hands callbacks parts of it.
        self._stack, attributes = shared_bytes(_STACK_BYTES), shared_bytes(256)
        self.call("pthread_attr_init", attributes)
        self.call("pthread_attr_setstack", attributes, self._stack, _STACK_BYTES)
        self.call(move_to_thread, attributes)

    def address_of(self, name):
        address = self.call(self._dlsym, 0, shared_copy(name.encode() + b"\0"))
        assert address, f"the C library for {self.triple} has no function {name!r}"
        return address

    def load(self, blob):
        """The address of an executable copy."""
        address = self.call("mmap", 0, len(blob), mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        self.call("memcpy", address, shared_copy(blob), len(blob))
        self.call("mprotect", address, len(blob), mmap.PROT_READ | mmap.PROT_EXEC)
        return address

    def _exchange(self, *words):
        self._process.stdin.write(_MESSAGE.pack(*words, *[0] * (1 + ARGUMENTS - len(words))))
        return self._receive()

    def _receive(self):
        data = self._process.stdout.read(_MESSAGE.size)
        assert data, f"the emulated process ended with status {self._process.wait()}"
        return _MESSAGE.unpack(data)

    def _write_server(self, folder, libraries):
        module = Module(target := self.target)
        start = module.shared("start", _start)
        text = compiler.text_of(module, list(module.definitions))
        (folder / "server.o").write_bytes(llvm.compile_object(text, target.triple, target.cpu, target.features))
        options = ["--entry", start, "--dynamic-linker", f"/lib/{self.loader}", "-rpath-link", libraries]
        inputs = ["server.o", *(f"{libraries}/{name}" for name in _LIBRARIES)]
        subprocess.run([f"{self.triple}-ld", *options, "-o", "server", *inputs], cwd=folder, check=True)
        return folder / "server"


# The emulated side


def _call(f, name, *arguments):
    return call_c(f, name, *(each if isinstance(each, Pointer) else f.in_one_register(each) for each in arguments))


def _send(f, *words):
    message = f.stack(1 + ARGUMENTS, INT64)
    for position, word in enumerate(words):
        put(message, position, word)
    _call(f, "write", 1, message, _MESSAGE.size)


@Subroutine
def _serve(f: Function, message: Pointer) -> Val:
    """Make the calls that come, until a result does."""
    with f.forever() as leave_if:
        with f.when(_call(f, "read", 0, message, _MESSAGE.size).ne(_MESSAGE.size)):
            f.call("_exit", 0)
        function, *arguments = (message.load(position) for position in range(1 + ARGUMENTS))
        leave_if(function.eq(RETURN))
        _send(f, RETURN, system.call_address(function, *map(f.in_one_register, arguments), has_result=True))
    return message.load(1)


def _address(f, name):
    f.declare(name, f"declare void @{name}()")
    return Pointer(f, f"@{name}", INT64)


def _callback(f, number):
    _send(f, number, *[f.parameter(system.size_type(f)).to(INT64) for _ in range(ARGUMENTS)])
    f.leave(_serve(f.stack(1 + ARGUMENTS, INT64)))


def _serve_forever(f):
    _send(f, RETURN)
    _serve(f.stack(1 + ARGUMENTS, INT64))


def _move_to_thread(f):
    attributes, serve = f.pointer_parameter(), _address(f, f.module.shared("serve", _serve_forever))
    _call(f, "pthread_create", f.stack(1, INT64), attributes, serve, 0)
    with f.forever():
        call_c(f, "pause")


def _start(f):
    _send(f, _address(f, "dlsym"), _address(f, "mmap"), _address(f, f.module.shared("move", _move_to_thread)))
    for number in range(CALLBACKS):
        _send(f, _address(f, f.module.shared("callback", _callback, number + 1)))
    _serve(f.stack(1 + ARGUMENTS, INT64))
