"""Joins ELF objects into one blob that runs at any page boundary, once the table at its end has been filled."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from sporeling.backends.cpu.target import Target
from sporeling.errors import UnsupportedError

_SYMBOLS, _RELOCATIONS, _NO_BITS = 2, 4, 8  # types of sections
_ALLOCATED = 2
_X86_64, _AARCH64 = 62, 183


class Linked(NamedTuple):
    code: bytes
    symbols: dict[str, int]  # where each function begins
    imports: list[str]  # the functions whose addresses go into the last words of `code`


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Object:
    """Appends its sections to `blob`."""

    def __init__(self, data: bytes, blob: bytearray) -> None:
        self._data = data
        self.machine, table, count = struct.unpack_from("<18xH20xQ12xH", data)
        self._sections = [_Section(*struct.unpack_from("<IIQQQQIIQQ", data, table + 64 * i)) for i in range(count)]
        self._starts: dict[int, int] = {}
        for number, section in enumerate(self._sections):
            if section.flags & _ALLOCATED:
                _align(blob, max(section.alignment, 64))
                self._starts[number] = len(blob)
                blob += bytes(section.size) if section.type == _NO_BITS else self._contents(section)
        symbols = next(section for section in self._sections if section.type == _SYMBOLS)
        names = self._contents(self._sections[symbols.link])
        # Each symbol's name, its position if this object defines it, and whether other objects see it.
        self.symbols = [
            (
                names[name : names.index(0, name)].decode(),
                self._starts[at] + value if at in self._starts else None,
                info > 15,
            )
            for name, info, at, value in struct.iter_unpack("<IBxHQ8x", self._contents(symbols))
        ]

    def relocations(self) -> Iterator[tuple[int, int, str, int | None, int]]:
        """Position, kind, the symbol's name and position, and the addend."""
        for section in self._sections:
            if section.type == _RELOCATIONS and section.info in self._starts:
                for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", self._contents(section)):
                    yield self._starts[section.info] + offset, kind, *self.symbols[symbol][:2], addend

    def _contents(self, section: _Section) -> bytes:
        return self._data[section.offset : section.offset + section.size]


def elf_request(text: str, target: Target) -> tuple[str, str, str, str]:
    """The text, triple, CPU and features for an ELF object whose code keeps to the conventions of `target`."""
    triple, features = target.triple, target.features
    if target.is_x86 and target.system == "windows":
        triple = "x86_64-pc-windows-elf"
    elif target.object_format != "elf":  # calls differ from Linux's only in kinds of arguments that we never pass to C
        triple = f"{target.architecture}-unknown-linux-gnu"
        if not target.is_x86:
            features += ",+reserve-x18"  # the system may change it at any time
        if target.system == "windows":  # its stacks grow a page at a time
            text = text.replace(" nounwind ", ' nounwind "probe-stack"="inline-asm" ')
    return text, triple, target.cpu, features


def link(objects: Sequence[bytes]) -> Linked:
    blob = bytearray()
    parsed = [_Object(data, blob) for data in objects]
    machine = parsed[0].machine
    symbols = {name: at for each in parsed for name, at, is_global in each.symbols if is_global and at is not None}
    relocations = [relocation for each in parsed for relocation in each.relocations()]
    imports = sorted({name for _, _, name, at, _ in relocations if at is None and name not in symbols})

    _align(blob, 16)
    table, stubs = len(blob) + 8 * len(imports), {}
    for place, name in enumerate(imports):
        stubs[name] = len(blob)
        blob += _STUBS[machine](table + 8 * place - len(blob))
    blob += bytes(8 * len(imports))

    known = stubs | symbols
    for position, kind, name, at, addend in relocations:
        if (machine, kind) not in _PATCHES:
            raise UnsupportedError(f"cannot link {name!r}: relocations of type {kind} are not supported")
        (old,) = struct.unpack_from("<I", blob, position)
        new = _PATCHES[machine, kind](old, (known[name] if at is None else at) + addend, position)
        struct.pack_into("<I", blob, position, new & 0xFFFFFFFF)
    return Linked(bytes(blob), symbols, imports)


def _align(blob: bytearray, alignment: int) -> None:
    blob += bytes(-len(blob) % alignment)


# Eight bytes that jump to the address in the word at this distance.
_STUBS: dict[int, Callable[[int], bytes]] = {
    _X86_64: lambda distance: struct.pack("<2si2x", b"\xff\x25", distance - 6),  # jmp [rip + ...]
    _AARCH64: lambda distance: struct.pack("<II", 0x58000010 | distance >> 2 << 5, 0xD61F0200),  # ldr x16, ...; br x16
}

_Patch = Callable[[int, int, int], int]  # the new 32 bits, from the old ones, the target and their own position


def _distance(old: int, target: int, position: int) -> int:
    return target - position


def _branch(old: int, target: int, position: int) -> int:
    return old | (target - position) >> 2 & 0x3FFFFFF


def _page(old: int, target: int, position: int) -> int:
    steps, distance = (target >> 12) - (position >> 12), (target & ~0xFFF) - position
    # A Cortex-A53 can get an ADRP at the end of a page wrong (erratum 843419). An ADR, which counts bytes, is safe.
    if position & 0xFFF >= 0xFF8 and abs(distance) < 1 << 20:
        old, steps = old & 0x7FFFFFFF, distance
    return old | (steps & 3) << 29 | (steps >> 2 & 0x7FFFF) << 5


def _within_page(scale: int) -> _Patch:
    return lambda old, target, position: old | (target & 0xFFF) >> scale << 10


_PATCHES: dict[tuple[int, int], _Patch] = {
    (_X86_64, 2): _distance,  # PC32
    (_X86_64, 4): _distance,  # PLT32
    (_AARCH64, 261): _distance,  # PREL32
    (_AARCH64, 275): _page,  # ADR_PREL_PG_HI21
    (_AARCH64, 277): _within_page(0),  # ADD_ABS_LO12_NC
    (_AARCH64, 278): _within_page(0),  # LDST8_ABS_LO12_NC, and so on
    (_AARCH64, 284): _within_page(1),
    (_AARCH64, 285): _within_page(2),
    (_AARCH64, 286): _within_page(3),
    (_AARCH64, 299): _within_page(4),
    (_AARCH64, 282): _branch,  # JUMP26
    (_AARCH64, 283): _branch,  # CALL26
    (_AARCH64, 314): _distance,  # PLT32
}
