"""What the driver needs beyond arithmetic: subroutines, tables, atomics, checked integers, the floating-point mode."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sporeling.backends.cpu.ir.function import Definition, Function
from sporeling.backends.cpu.ir.memory import Pointer
from sporeling.backends.cpu.ir.module import Module
from sporeling.backends.cpu.ir.values import Index, Val
from sporeling.graph.types import BOOL, INT32, INT64, DType

BYTE = np.dtype(np.uint8)


class Subroutine:
    """Decorates `write(f, *parameters)`. Calling it emits a call; its own code is written once for each module.

    Parameters annotated as `Pointer` point to int64 words. The others, and the result, are int64.
    """

    def __init__(self, write: Callable[..., Val | None]) -> None:
        self._write = write
        signature = inspect.signature(write)
        self._pointers = [parameter.annotation == "Pointer" for parameter in signature.parameters.values()][1:]
        self._has_result = signature.return_annotation != "None"

    def name_in(self, module: Module) -> str:
        name = module.shared(self._write.__name__.strip("_"), self._fill)
        module.routines.add(name)
        return name

    def address_in(self, f: Function) -> Val:
        name = self.name_in(f.module)
        parameters = ", ".join("ptr" if is_pointer else "i64" for is_pointer in self._pointers)
        f.declare(name, f"declare hidden {'i64' if self._has_result else 'void'} @{name}({parameters})")
        return Pointer(f, f"@{name}", INT64).address

    def __call__(self, first: Val | Pointer, *others: Index | Pointer) -> Any:
        f = first.function
        if self._has_result:
            return f.call_for(f.index(0), self.name_in(f.module), first, *others)
        return f.call(self.name_in(f.module), first, *others)

    def _fill(self, f: Function) -> None:
        parameters = [f.pointer_parameter(INT64) if is_pointer else f.parameter() for is_pointer in self._pointers]
        f.leave(self._write(f, *parameters))


def words(address: Val) -> Pointer:
    return address.function.as_pointer(address, INT64)


def put(record: Pointer, field: Index, value: Index | Pointer) -> None:
    record.store(value.address if isinstance(value, Pointer) else record.function.index(value), field)


def increase(record: Pointer, field: Index, amount: Index = 1) -> Val:
    total = record.load(field) + amount
    record.store(total, field)
    return total


def size_type(f: Function) -> DType:
    """As wide as C's `size_t`."""
    return INT64 if f.target.pointer_bytes == 8 else INT32


def copy_bytes(destination: Val, source: Val, count: Index, *, overlapping: bool = False) -> None:
    f = destination.function
    name = f"llvm.{'memmove' if overlapping else 'memcpy'}.p0.p0.i64"
    f.call(name, words(destination), words(source), count, f.constant(False, BOOL))


def zero_bytes(destination: Val, count: Index) -> None:
    f = destination.function
    f.call("llvm.memset.p0.i64", words(destination), f.constant(0, BYTE), count, f.constant(False, BOOL))


def call_c(f: Function, name: str, *arguments: Index | Pointer) -> Val:
    """Call a function of the C library that gives an `int`."""
    return f.call_for(f.constant(0, INT32), name, *arguments)


def call_address(address: Val, *arguments: Index | Pointer, has_result: bool = False) -> Any:
    f = address.function
    listed = ", ".join(str(item if isinstance(item, Pointer) else f.index(item)) for item in arguments)
    callee = f"{words(address).ref}({listed})"
    return f.value(f"call i64 {callee}", INT64) if has_result else f.emit(f"call void {callee}")


def call_in_line(f: Function, name: str, *arguments: Pointer) -> None:
    """Call a private copy of a function of the module, which LLVM dissolves into the caller."""
    original, copy = f.module.definitions[name], f"{name}_in_line"
    head, body = original.text.split(" nounwind ", 1)
    f.call(copy, *arguments)
    f.declare(copy, f"{head.replace('hidden', 'private').replace(name, copy)} alwaysinline nounwind {body}")
    for callee, declaration in original.callees.items():
        f.declare(callee, declaration)


def jump_to_one_of(index: Val, labels: Sequence[str], otherwise: str) -> None:
    cases = " ".join(f"i64 {number}, label %{label}" for number, label in enumerate(labels))
    index.function.emit(f"switch {index}, label %{otherwise} [{cases}]")


def checked(operation: str, a: Val, b: Val) -> tuple[Val, Val]:
    """The signed "add" or "mul", and whether it overflowed."""
    f, name = a.function, f"llvm.s{operation}.with.overflow.i64"
    f.declare(name, f"declare {{i64, i1}} @{name}(i64, i64)")
    pair = "{i64, i1} " + f.assign(f"call {{i64, i1}} @{name}({a}, {b})")
    return f.value(f"extractvalue {pair}, 0", INT64), f.value(f"extractvalue {pair}, 1", BOOL)


def leading_zeros(x: Val) -> Val:
    return x.function.intrinsic("ctlz", x, x.function.constant(False, BOOL))


# Tables


def table(f: Function, name: str) -> Pointer:
    """The start of a table that `define_numbers` or `define_functions` fills."""
    f.declare(name, f"@{name} = external hidden constant [0 x i64]")
    return Pointer(f, f"@{name}", INT64)


def define_numbers(module: Module, name: str, numbers: Sequence[int]) -> None:
    data = np.array(numbers, "<i8").tobytes()
    text = "\\" + data.hex("\\") if data else ""
    module.definitions[name] = Definition(f'@{name} = hidden constant [{len(data)} x i8] c"{text}", align 8', {}, data)


def define_functions(module: Module, name: str, functions: Sequence[str]) -> None:
    """Each entry is an int32: how far its function lies from the table's start, which holds wherever it is loaded."""
    distance = "i32 sub (i32 ptrtoint (ptr @{} to i32), i32 ptrtoint (ptr @{} to i32))"
    if module.target.pointer_bytes == 8:
        distance = f"i32 trunc ({distance.replace('i32', 'i64')} to i32)"
    entries = ", ".join(distance.format(function, name) for function in functions)
    declarations = {function: f"declare hidden void @{function}(ptr, ptr)" for function in functions}
    text = f"@{name} = hidden constant [{len(functions)} x i32] [{entries}], align 8"
    module.definitions[name] = Definition(text, declarations)


def zeroed_words(f: Function, name: str, count: int) -> Pointer:
    """Words that last as long as the process. Only a program that the system's linker joins can write to them."""
    f.module.definitions[name] = Definition(f"@{name} = hidden global [{count} x i64] zeroinitializer, align 128", {})
    f.declare(name, f"@{name} = external hidden global [{count} x i64]")
    return Pointer(f, f"@{name}", INT64)


# Atomics, on int64 words


def load_acquire(word: Pointer) -> Val:
    return word.function.value(f"load atomic i64, {word} acquire, align 8", INT64)


def store_release(word: Pointer, value: Index) -> None:
    word.function.emit(f"store atomic {word.function.index(value)}, {word} release, align 8")


def update(word: Pointer, operation: str, value: Index) -> Val:
    """Apply "add" or "xchg", and give the old value."""
    return word.function.value(f"atomicrmw {operation} {word}, {word.function.index(value)} seq_cst", INT64)


def replace_if(word: Pointer, expected: Index, new: Index) -> Val:
    """Compare and swap; whether it happened."""
    f = word.function
    pair = f.assign(f"cmpxchg {word}, {f.index(expected)}, {f.index(new)} seq_cst seq_cst")
    return f.value(f"extractvalue {{i64, i1}} {pair}, 1", BOOL)


def pause(f: Function) -> None:
    """Tell the core that this loop only waits."""
    if f.target.is_x86:
        f.call("llvm.x86.sse2.pause")
    elif f.target.architecture == "aarch64":
        f.call("llvm.aarch64.isb", f.constant(15, INT32))
    else:
        f.call("llvm.arm.hint", f.constant(1, INT32))  # yield


# The floating-point mode


def float_mode(f: Function) -> Val:
    if f.target.architecture == "aarch64":
        return f.call_for(f.index(0), "llvm.aarch64.get.fpcr")
    if f.target.architecture == "arm":
        return f.call_for(f.constant(0, INT32), "llvm.arm.get.fpscr").to(INT64)
    cell = f.stack(1, INT32)
    f.call("llvm.x86.sse.stmxcsr", cell)
    return cell.load().to(INT64)


def set_float_mode(mode: Val) -> None:
    f = mode.function
    if f.target.architecture == "aarch64":
        return f.call("llvm.aarch64.set.fpcr", mode)
    if f.target.architecture == "arm":
        return f.call("llvm.arm.set.fpscr", mode.to(INT32))
    cell = f.stack(1, INT32)
    cell.store(mode.to(INT32))
    f.call("llvm.x86.sse.ldmxcsr", cell)


def flush_subnormals(f: Function) -> None:
    """Enter the mode of kernels: round to nearest, no traps, subnormal inputs and results are zero."""
    set_float_mode(f.index(0x9FC0 if f.target.is_x86 else 1 << 24))
