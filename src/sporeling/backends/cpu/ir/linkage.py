"""What a program needs to be joined with others by the system's linker: data, exported names, and the processor's word
on what it can do."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sporeling.backends.cpu.ir.function import Definition, Function
from sporeling.backends.cpu.ir.memory import Pointer
from sporeling.backends.cpu.ir.module import Module
from sporeling.backends.cpu.ir.system import BYTE
from sporeling.backends.cpu.ir.values import Val
from sporeling.graph.types import INT32, INT64

# As bytes, because llvmlite can assemble only for the machine that it runs on. In System V's convention.
_CPUID = bytes.fromhex(
    "53 4989d0 89f8 89f1 0fa2"  # push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi; cpuid
    "418900 41895804 41894808 4189500c 5bc3"  # store eax, ebx, ecx and edx at r8; pop rbx; ret
)
_XGETBV = bytes.fromhex("31c9 0f01d0 8907 c3")  # xor ecx, ecx; xgetbv; mov [rdi], eax; ret
_OLDEST = {
    "x86_64": '"target-cpu"="x86-64" "target-features"=""',
    "aarch64": '"target-features"=""',
    "arm": '"target-features"="+vfp3d16,-neon,-d32"',
}


def data(f: Function, content: bytes, blank: int = 0, alignment: int = 8) -> Pointer:
    """Constant bytes, then `blank` more that are filled in once the object has been made."""
    if not blank:
        return _constant(f, _bytes(content), {}, alignment)
    type_ = f"<{{[{len(content)} x i8], [{blank} x i8]}}>"
    return _constant(f, f"{type_} <{{{_bytes(content)}, [{blank} x i8] zeroinitializer}}>", {}, alignment).opaque()


def text(f: Function, string: str) -> Pointer:
    return data(f, string.replace("\0", "\\0").encode(errors="backslashreplace") + b"\0", alignment=1)


def record(f: Function, fields: Sequence[Pointer | int | None]) -> Pointer:
    """Constant fields, each as wide as a pointer. A pointer must be one that this module gave."""
    width = f"i{8 * f.target.pointer_bytes}"
    types = ["ptr" if isinstance(field, Pointer) else width for field in fields]
    items = [str(field) if isinstance(field, Pointer) else f"{width} {field or 0}" for field in fields]
    used = {field.ref[1:]: "" for field in fields if isinstance(field, Pointer)}
    return _constant(f, f"{{{', '.join(types)}}} {{{', '.join(items)}}}", used, 8)


def _bytes(content: bytes) -> str:
    escaped = "\\" + content.hex("\\") if content else ""
    return f'[{len(content)} x i8] c"{escaped}"'


def _constant(f: Function, value: str, used: dict[str, str], alignment: int) -> Pointer:
    name = f"data_{hashlib.blake2b(f'{value} {alignment}'.encode(), digest_size=8).hexdigest()}"
    f.module.definitions[name] = Definition(f"@{name} = private constant {value}, align {alignment}", used)
    f.declare(name, "")
    return Pointer(f, f"@{name}", BYTE)


def load_shared(cell: Pointer) -> Val:
    """An int32 that other threads may store, in no particular order."""
    return cell.function.value(f"load atomic i32, {cell} monotonic, align 4", INT32)


def store_shared(cell: Pointer, value: Val) -> None:
    cell.function.emit(f"store atomic {value}, {cell} monotonic, align 4")


def cpuid(f: Function, leaf: int, subleaf: int = 0) -> Pointer:
    """EAX, EBX, ECX and EDX."""
    answer = f.stack(4, INT32)
    _call_bytes(f, "cpuid", _CPUID, f.constant(leaf, INT32), f.constant(subleaf, INT32), answer)
    return answer


def saved_registers(f: Function) -> Val:
    """XCR0: the kinds of x86 registers that the system saves."""
    answer = f.stack(1, INT32)
    _call_bytes(f, "xgetbv", _XGETBV, answer)
    return answer.load()


def _call_bytes(f: Function, name: str, code: bytes, *arguments: Val | Pointer) -> None:
    types = ", ".join("ptr" if isinstance(item, Pointer) else item.type for item in arguments)
    head = f"define hidden x86_64_sysvcc void @{name}({types}) noinline nounwind prologue {_bytes(code)}"
    f.module.definitions[name] = Definition(f"{head} {{\nret void\n}}", {})
    f.declare(name, "")
    f.emit(f"call x86_64_sysvcc void @{name}({', '.join(map(str, arguments))})")


def system_register(f: Function, name: str) -> Val:
    """One of Arm's, as an int64."""
    dtype = INT64 if f.target.pointer_bytes == 8 else INT32
    type_ = f"i{8 * dtype.itemsize}"
    read = f"llvm.read_register.{type_}"
    f.declare(read, f"declare {type_} @{read}(metadata)")
    return f.value(f'call {type_} @{read}(metadata !{{!"{name}"}})', dtype).to(INT64)


def keep_to_the_oldest(module: Module, name: str) -> None:
    """Have a function use only the instructions that every processor of its architecture has."""
    definition, attributes = module.definitions[name], _OLDEST[module.target.architecture]
    if attributes not in definition.text:
        marked = definition.text.replace(" nounwind ", f" nounwind {attributes} ", 1)
        module.definitions[name] = replace(definition, text=marked)


def whole_text(module: Module, exports: Mapping[str, str]) -> str:
    """All that the exported functions need. `exports` gives each symbol's function; no other symbol is global."""
    needed: dict[str, Definition] = {}
    declarations: dict[str, str] = {}
    pending = list(exports.values())
    while pending:
        if (name := pending.pop()) not in needed:
            needed[name] = module.definitions[name]
            for callee, line in needed[name].callees.items():
                if callee in module.definitions:
                    pending.append(callee)
                else:
                    declarations[callee] = line.replace("declare hidden ", "declare ")
    symbols = {name: symbol for symbol, name in exports.items()}

    def linked(name: str, code: str) -> str:
        if name in symbols:
            return code.replace("define hidden ", "define ", 1).replace(f"@{name}(", f"@{symbols[name]}(", 1)
        return code.replace(" hidden ", " internal ", 1)

    return "\n".join([*declarations.values(), *(linked(name, each.text) for name, each in needed.items())])
