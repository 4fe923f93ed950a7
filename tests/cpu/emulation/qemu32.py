"""A 32-bit Arm process under qemu. Sporeling has no linker for such code, so binutils make its image."""

import subprocess
import tempfile
from pathlib import Path

from sporeling.backends.cpu.target import NEON32
from sporeling.backends.cpu.toolchain.link import Linked
from tests.cpu.emulation.qemu import Qemu

_SCRIPT = "SECTIONS { .text 0 : { *(.text*) *(.rodata*) *(.imports) } /DISCARD/ : { *(.ARM.exidx*) } }"
_STUB = """
.text; .global {0}; .type {0}, %function; {0}: ldr ip, 2f; 1: ldr pc, [pc, ip]; 2: .word 3f - 1b - 8
.section .imports, "a"; .balign 8; 3: .quad 0
"""


class Qemu32(Qemu):
    needs = "Debian's qemu-user, binutils-arm-linux-gnueabihf and libgcc-s1-armhf-cross"
    target, program, triple, loader = NEON32, "qemu-arm", "arm-linux-gnueabihf", "ld-linux-armhf.so.3"

    def after_pointer(self, number):
        return 0, number & 0xFFFFFFFF, number >> 32  # in an even and an odd register

    def _receive(self):
        return [word & 0xFFFFFFFF for word in super()._receive()]

    @classmethod
    def link(cls, objects):
        with tempfile.TemporaryDirectory() as name:
            folder, parts = Path(name), [f"{number}.o" for number in range(len(objects))]

            def run(tool, *arguments, text=None):
                command = [f"{cls.triple}-{tool}", *arguments]
                return subprocess.check_output(command, cwd=folder, input=text, text=True)

            for part, code in zip(parts, objects):
                (folder / part).write_bytes(code)
            (folder / "script").write_text(_SCRIPT)
            run("ld", "-r", "-o", "all.o", *parts)
            imports = run("nm", "-uj", "all.o").split()
            run("as", "-o", "stubs.o", text="".join(map(_STUB.format, imports)))
            run("ld", "-T", "script", "-z", "noexecstack", "-o", "image", "all.o", "stubs.o")
            symbols = {line[11:]: int(line[:8], 16) for line in run("nm", "image").splitlines()}
            run("objcopy", "-O", "binary", "image")
            return Linked((folder / "image").read_bytes(), symbols, imports)
