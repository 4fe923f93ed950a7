"""An x86-64 machine under Bochs, which has AVX-512 where qemu has not.

It has one core and no operating system. Its RAM is the shared memory, and this process's C library serves its calls.
A message lies in a mailbox, and is sent by stopping in Bochs's debugger.
"""

import ctypes
import mmap
import os
import re
import shutil
import subprocess
import tempfile
from errno import EAGAIN
from pathlib import Path

import numpy as np
from llvmlite import binding

from sporeling.backends.cpu.ir import Function, Module
from sporeling.backends.cpu.target import GENERIC
from sporeling.backends.cpu.toolchain import compiler, llvm
from sporeling.backends.cpu.toolchain.link import link
from sporeling.runtime.native_code import find_function
from tests.cpu.emulation import memory
from tests.cpu.emulation.memory import shared_bytes, shared_copy
from tests.cpu.emulation.process import ARGUMENTS, CALLBACKS, RETURN, Emulator

_X86 = GENERIC["sse2"]
_VGA_BIOS = Path("/usr/share/vgabios/vgabios.bin")
_HUGE_PAGE = 2 << 20
_RAM = _HUGE_PAGE  # the physical address of the shared memory
_PRESENT_AND_WRITABLE, _IS_HUGE = 3, 0x80
_MAP_FIXED = 0x10
_STUBS, _STUB_BYTES = 64, 16  # the callbacks, then functions of the C library
_PROMPT = re.compile(rb"<bochs:\d+> $")

_SETTINGS = """
cpu: model={cpu}, reset_on_triple_fault=0
memory: guest={megabytes}, host={megabytes}
romimage: file=rom, address=0xffff0000
vgaromimage: file={vga_bios}
display_library: term
sound: driver=dummy
magic_break: enabled=1
panic: action=fatal
log: /dev/null
"""

_ROM = """
    .code16
rom:
    lgdtl %cs:descriptors - rom
    movl $0x11, %eax
    movl %eax, %cr0  # protected mode
    ljmpl $8, $0xf0000 + 1f - rom
    .code32
1:  movl $16, %eax
    movl %eax, %ds
    movl %eax, %ss
    movl ${ram}, %esi
2:  movl (%esi), %eax  # Bochs lays its blocks of RAM out in the order of their first use
    addl $0x10000, %esi
    cmpl ${ram_end}, %esi
    jb 2b
    movl $0x40620, %eax
    movl %eax, %cr4  # wide page tables, SSE and XSAVE
    xorl %edx, %edx
    xorl %ecx, %ecx
    movl $0xe7, %eax
    xsetbv  # the registers of AVX and AVX-512
    movl $0xc0000080, %ecx
    movl $0x100, %eax
    wrmsr  # long mode
    movl ${page_tables}, %eax
    movl %eax, %cr3
    movl $0x80000013, %eax
    movl %eax, %cr0  # paging
    ljmpl $24, $0xf0000 + 3f - rom
    .code64
3:  movabsq ${stack_end}, %rsp
    movabsq ${server}, %rax
    callq *%rax
descriptors:
    .word 31
    .long 0xf0000 + 4f - rom
4:  .quad 0, 0x00cf9b000000ffff, 0x00cf93000000ffff, 0x00af9b000000ffff
    .org 0xfff0
    .code16
    ljmp $0xf000, $0
    .org 0x10000
"""

# The mailbox holds a message, then the first two floating-point registers.
_SERVER = """
    .set number, 1
    .rept {stubs}
    movl $number, %eax
    jmp send
    .balign {stub_bytes}
    .set number, number + 1
    .endr
send:
    movabsq ${mailbox}, %r11
    .set at, 0
    .irp register, rax, rdi, rsi, rdx, rcx, r8, r9, xmm0, xmm1
    movq %\\register, at(%r11)
    .set at, at + 8
    .endr
    .byte 0x66, 0x87, 0xdb  # xchg %bx, %bx stops Bochs
    .set at, 0
    .irp register, rax, rdi, rsi, rdx, rcx, r8, r9, xmm0
    movq at(%r11), %\\register
    .set at, at + 8
    .endr
    testq %rax, %rax
    jnz 1f
    movq %rdi, %rax
    retq
1:  pushq %rax
    callq *%rax
    popq %rcx
    movq %rax, %rdi
    xorl %eax, %eax
    jmp send
"""


class _Results(ctypes.Structure):
    """The two registers in which a function may leave its result."""

    _fields_ = (("integer", ctypes.c_int64), ("float", ctypes.c_double))


_AnyFunction = ctypes.CFUNCTYPE(_Results, *[ctypes.c_int64] * ARGUMENTS, ctypes.c_double, ctypes.c_double)


class Bochs(Emulator):
    needs = "Debian's bochs 2.7, bochs-term, vgabios and binutils, on x86-64"

    @staticmethod
    def is_installed():
        files = _VGA_BIOS, Path("/usr/lib/x86_64-linux-gnu/bochs/plugins/libbx_term_gui.so")
        if not all(map(shutil.which, ("bochs-bin", "ld"))) or not all(map(Path.exists, files)):
            return False
        return b"Emulator 2.7" in subprocess.run(["bochs-bin", "--help"], capture_output=True).stdout

    def __init__(self, cpu):
        self._kept, self._imports = [], {}
        self._mailbox = shared_bytes(8 * (3 + ARGUMENTS)).view(np.int64)
        self._stack, self._tables = shared_bytes(8 << 20), _page_tables()
        self._stubs = self.load(
            _assemble(_SERVER, stubs=_STUBS, stub_bytes=_STUB_BYTES, mailbox=self._mailbox.ctypes.data)
        )
        self.callbacks = [self._stubs + _STUB_BYTES * place for place in range(CALLBACKS)]
        places = {"ram": _RAM, "ram_end": _RAM + memory.SIZE, "page_tables": _physical(self._tables)}
        rom = _assemble(_ROM, **places, stack_end=self._stack.ctypes.data + self._stack.size, server=self._stubs)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "rom").write_bytes(rom)
            (folder / "settings").write_text(
                _SETTINGS.format(cpu=cpu, vga_bios=_VGA_BIOS, megabytes=_RAM + memory.SIZE >> 20)
            )
            environment = {**os.environ, "LD_PRELOAD": _write_allocator(folder), "TERM": "dumb"}
            super().__init__(
                ["bochs-bin", "-q", "-f", "settings"], cwd=folder, env=environment, stderr=subprocess.STDOUT
            )
            self._await_prompt()
        self._exchange()

    def address_of(self, name):
        place = self._imports.setdefault(name, CALLBACKS + len(self._imports))
        assert place < _STUBS
        return self._stubs + _STUB_BYTES * place

    def load(self, blob):
        # Never freed: Bochs would not notice that this process has put other code there.
        self._kept.append(shared_copy(blob.ljust(mmap.PAGESIZE)))
        return self._kept[-1].ctypes.data

    def _exchange(self, *words):
        self._mailbox[: len(words)] = words
        while True:
            self._process.stdin.write(b"continue\n")
            self._await_prompt()
            message = self._mailbox[: 1 + ARGUMENTS].tolist()
            if message[0] <= CALLBACKS:
                return message
            name, floats = list(self._imports)[message[0] - 1 - CALLBACKS], self._mailbox[-2:].view(np.float64)
            results = _Results(EAGAIN)
            if name != "pthread_create":
                results = _AnyFunction(find_function(name))(*message[1:], *floats)
            self._mailbox[:2], floats[0] = (RETURN, results.integer), results.float

    def _await_prompt(self):
        said = b""
        while not _PROMPT.search(said):
            said += (more := self._process.stdout.read(4096))
            assert more, f"Bochs ended: {said.decode()}"
        assert b"Magic breakpoint" in said or b"<bochs:1>" in said, f"the emulated code crashed: {said.decode()}"


def _physical(array):
    return array.ctypes.data - memory.START + _RAM


def _page_tables():
    """They map the shared memory, and the ROM at its own address."""
    tables = shared_bytes(6 * 4096).view(np.int64).reshape(6, 512)
    _, low, low_pages, high, *high_pages = (_physical(table) | _PRESENT_AND_WRITABLE for table in tables)
    tables[0, 0], tables[0, memory.START >> 39], tables[1, 0], tables[3, :2] = low, high, low_pages, high_pages
    tables[2, 0] = _PRESENT_AND_WRITABLE | _IS_HUGE
    pages = np.arange(_RAM, _RAM + memory.SIZE, _HUGE_PAGE)
    tables[4:].flat[: pages.size] = pages | _PRESENT_AND_WRITABLE | _IS_HUGE
    return tables


def _assemble(source, **numbers):
    binding.initialize_native_asmparser()
    lines = source.format(**numbers).replace("\\", "\\5C").splitlines()
    text = "\n".join(f'module asm "{line}"' for line in [".globl start", "start:", *lines])
    return link([llvm.compile_object(text, _X86.triple, _X86.cpu, _X86.features)]).code


def _write_allocator(folder):
    """A library whose `operator new[]` answers Bochs's request for its RAM with the shared memory."""
    f = Function(module := Module(_X86))
    size, (_, _, access, _, file, _) = f.parameter(), memory.mapping(memory.shared_file())
    with f.when(size < memory.SIZE):
        f.leave(f.call_for(size, "malloc", size))
    start = f.call_for(size, "mmap", 0, size, access, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    f.leave(f.call_for(size, "mmap", start, memory.SIZE, access, mmap.MAP_SHARED | _MAP_FIXED, file, 0))
    name = f.finish("new")
    text = compiler.text_of(module, [name]).replace(f"hidden i64 @{name}", "i64 @_Znam")
    (folder / "new.o").write_bytes(llvm.compile_object(text, _X86.triple, _X86.cpu, _X86.features))
    subprocess.run(["ld", "-shared", "-o", "new.so", "new.o"], cwd=folder, check=True)
    return folder / "new.so"
