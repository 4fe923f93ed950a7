"""Functions. A Python `for` unrolls while generating; `with f.loop(...)` is a loop in the machine code."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sporeling.backends.cpu.ir.memory import Count, Pointer
from sporeling.backends.cpu.ir.shuffles import pick_lanes
from sporeling.backends.cpu.ir.values import Index, Operand, Val, literal, mangled, type_name
from sporeling.backends.cpu.ir.variable import T, Variable
from sporeling.graph.types import BOOL, FLOAT32, INT32, INT64, DType

if TYPE_CHECKING:
    from sporeling.backends.cpu.ir.module import Module


@dataclass(frozen=True)
class Definition:
    text: str
    callees: dict[str, str]  # the declaration of each function that it calls
    data: bytes = b""  # of a table of plain numbers


class Function:
    may_spill_vectors = False

    def __init__(self, module: Module) -> None:
        self.module, self.target = module, module.target
        self._parameters: list[str] = []
        self._entry: list[str] = []
        self._body: list[str] = []
        self._callees: dict[str, str] = {}
        self._result = "void"
        self._names = 0
        self.fuses_products = True  # with the sums that follow, where the machine can

    # Text

    def fresh(self, prefix: str = "v") -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def emit(self, text: str) -> None:
        self._body.append(text)

    def assign(self, text: str, *, at_entry: bool = False) -> str:
        ref = "%" + self.fresh()
        (self._entry if at_entry else self._body).append(f"{ref} = {text}")
        return ref

    def value(self, text: str, dtype: DType, lanes: int = 1) -> Val:
        return Val(self, self.assign(text), dtype, lanes)

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Write straight-line code at the start of the function, so that its values serve everywhere."""
        body, self._body = self._body, self._entry
        yield
        self._body = body

    def finish(self, label: str) -> str:
        """Add the function to its module, and give its name. `label` is ours, never a model's."""
        end = "ret void" if self._result == "void" else "unreachable"
        attributes = f'nounwind "min-legal-vector-width"="{8 * self.target.vector_bytes}"'
        if self.may_spill_vectors and self.target.is_x86:  # LLVM would let half of them straddle two cache lines
            attributes += f" alignstack({self.target.vector_bytes})"
        code = "\n".join([f"({', '.join(self._parameters)}) {attributes} {{", *self._entry, *self._body, end, "}"])
        name = f"{label}_{hashlib.blake2b(code.encode(), digest_size=6).hexdigest()}"
        self.module.definitions[name] = Definition(f"define hidden {self._result} @{name}{code}", self._callees)
        if self.module.on_definition:
            self.module.on_definition(name)
        return name

    # Values

    def parameter(self, dtype: DType = INT64) -> Val:
        value = Val(self, "%" + self.fresh(), dtype)
        self._parameters.append(str(value))
        return value

    def pointer_parameter(self, dtype: DType = FLOAT32) -> Pointer:
        pointer = Pointer(self, "%" + self.fresh(), dtype)
        self._parameters.append(str(pointer))
        return pointer

    def constant(self, number: float, dtype: DType = FLOAT32, lanes: int = 1) -> Val:
        text = literal(number, dtype)
        return Val(self, text if lanes == 1 else f"splat ({type_name(dtype)} {text})", dtype, lanes)

    def vector(self, numbers: Iterable[float], dtype: DType) -> Val:
        items = [self.constant(number, dtype) for number in numbers]
        return items[0] if len(items) == 1 else Val(self, f"<{', '.join(map(str, items))}>", dtype, len(items))

    def index(self, index: Index) -> Val:
        return index if isinstance(index, Val) else self.constant(index, INT64)

    def in_one_register(self, index: Index) -> Val:
        """For an address, or a count of what lies in memory: a 32-bit machine has no need for the upper half."""
        return self.index(index).to(INT64 if self.target.pointer_bytes == 8 else INT32)

    def as_offset(self, index: Index) -> Index:
        """For use in a loop. On a 32-bit machine LLVM is kept from holding each of its terms in a register."""
        if self.target.pointer_bytes == 8:
            return index
        return self.value(f'call i32 asm "", "=r,0"({self.in_one_register(index)})', INT32).to(INT64)

    def as_pointer(self, address: Val, dtype: DType) -> Pointer:
        return Pointer(self, self.assign(f"inttoptr {address} to ptr"), dtype)

    def variable(self, initial: T) -> Variable[T]:
        return Variable(self, initial)

    def stack(self, count: int, dtype: DType = FLOAT32) -> Pointer:
        """Uninitialised room in the frame. Keep it to a few kilobytes."""
        return Pointer(self, self.assign(f"alloca [{count * dtype.itemsize} x i8], align 64", at_entry=True), dtype)

    # Operations

    def select(self, condition: Val | bool, a: Any, b: Any) -> Any:
        """Between two values, two indices or two pointers."""
        if not isinstance(condition, Val):
            return a if condition else b
        if isinstance(a, Pointer):
            return Pointer(self, self.assign(f"select {condition}, {a}, {b}"), a.dtype)
        a, b = self._alike(a, b)
        lanes = max(a.lanes, condition.lanes)
        return self.value(f"select {condition}, {a.splat(lanes)}, {b.splat(lanes)}", a.dtype, lanes)

    def minimum(self, a: Any, b: Any) -> Any:
        """Of floats, `b` if either is NaN, which is one instruction on x86."""
        return self.select(a < b, a, b)

    def maximum(self, a: Any, b: Any) -> Any:
        return self.select(a > b, a, b)

    def clamp(self, x: Any, low: Any, high: Any) -> Any:
        return self.minimum(high, self.maximum(low, x))

    def ceil_div(self, a: Any, b: Any) -> Any:
        return (a + (b - 1)) // b

    def fma(self, a: Val, b: Operand, c: Operand) -> Val:
        """`a * b + c`, in one instruction where there is one."""
        second, third = a.like(b), a.like(c)
        return self.intrinsic(
            "fmuladd", *(x.splat(max(a.lanes, second.lanes, third.lanes)) for x in (a, second, third))
        )

    def intrinsic(self, name: str, *operands: Val) -> Val:
        """`llvm.<name>`, overloaded on the first operand's type and giving that type."""
        return self.call_for(operands[0], f"llvm.{name}.{mangled(operands[0].dtype, operands[0].lanes)}", *operands)

    def fold_lanes(self, vector: Val, combine: Callable[[Val, Val], Val]) -> Val:
        """Combine the lanes, a power of two of them, into a scalar."""
        while vector.lanes > 2:
            half = vector.lanes // 2
            vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, vector.lanes)))
        return vector if vector.lanes == 1 else combine(vector.lane(0), vector.lane(1))

    def any(self, mask: Val) -> Val:
        if mask.lanes == 1:
            return mask
        return self.call_for(self.constant(0, BOOL), f"llvm.vector.reduce.or.{mangled(BOOL, mask.lanes)}", mask)

    def first_lanes(self, count: Index, lanes: int) -> Val:
        """A mask that is true in the first `count` lanes."""
        if isinstance(count, Val):
            return self.vector(range(lanes), INT32) < count.to(INT32)
        return self.vector([lane < count for lane in range(lanes)], BOOL)

    def keep_order(self) -> None:
        """No load moves across this point or is shared across it. LLVM does both until it runs out of registers."""
        self.emit('call void asm sideeffect "", "~{memory}"()')

    def complete(self, vectors: Iterable[Val]) -> None:
        """On Arm and AVX-512, these are in registers at this point, and no load moves across it.

        LLVM would start a tile with its loads and put off its arithmetic, until it runs out of registers.
        """
        if not (kind := self._register_kind):
            return
        parts = []
        for vector in vectors:
            size = self.target.vector_bytes // vector.dtype.itemsize
            parts += [vector.shuffle(range(at, min(at + size, vector.lanes))) for at in range(0, vector.lanes, size)]
        constraints = f"{kind}," * len(parts)
        self.emit(f'call void asm sideeffect "", "{constraints}~{{memory}}"({", ".join(map(str, parts))})')

    def withheld(self, vector: Val) -> Val:
        """The same register. On Arm and AVX-512, nothing is computed from it before this point."""
        if not (kind := self._register_kind):
            return vector
        return self.value(f'call {vector.type} asm sideeffect "", "={kind},0"({vector})', vector.dtype, vector.lanes)

    @property
    def _register_kind(self) -> str | None:
        """LLVM's letter for a vector register, on the machines where its order of instructions needs a hand."""
        return "v" if self.target.is_avx512 else None if self.target.is_x86 else "w"

    def abreast(self, vector: Val) -> Val:
        """The same vector. On AVX2, all of its registers are computed before any is used.

        LLVM would finish a chain of operations in one register before it starts the next, and wait at each link.
        """
        size = self.target.vector_bytes // vector.dtype.itemsize
        if not self.target.is_avx2 or vector.lanes <= 2 * size:
            return vector
        parts = [vector.shuffle(range(at, at + size)) for at in range(0, vector.lanes, size)]
        types, numbers = "{" + ", ".join(part.type for part in parts) + "}", range(len(parts))
        constraints = "=x," * len(parts) + ",".join(map(str, numbers))
        tied = self.assign(f'call {types} asm "", "{constraints}"({", ".join(map(str, parts))})')
        parts = [self.value(f"extractvalue {types} {tied}, {number}", vector.dtype, size) for number in numbers]
        return pick_lanes(parts, range(vector.lanes))

    def _alike(self, a: Operand, b: Operand) -> tuple[Val, Val]:
        model = a if isinstance(a, Val) else b if isinstance(b, Val) else self.index(0)
        second = model.like(b)
        return second.like(a), second

    # Calls

    def call(self, name: str, *arguments: Index | Pointer) -> None:
        self.emit(self._call_text("void", name, arguments))

    def call_for(self, sample: Val, name: str, *arguments: Index | Pointer) -> Val:
        """Call a function whose result has the type of `sample`."""
        return self.value(self._call_text(sample.type, name, arguments), sample.dtype, sample.lanes)

    def declare(self, name: str, declaration: str) -> None:
        self._callees[name] = declaration

    def _call_text(self, result: str, name: str, arguments: Sequence[Index | Pointer]) -> str:
        typed = [item if isinstance(item, Pointer) else self.index(item) for item in arguments]
        types = ", ".join("ptr" if isinstance(item, Pointer) else item.type for item in typed)
        self._callees[name] = f"declare {'' if name.startswith('llvm.') else 'hidden '}{result} @{name}({types})"
        return f"call {result} @{name}({', '.join(map(str, typed))})"

    # Control flow

    def label(self, name: str) -> None:
        self.emit(f"{name}:")

    def jump(self, label: str) -> None:
        self.emit(f"br label %{label}")

    def branch(self, condition: Val, then: str, otherwise: str) -> None:
        self.emit(f"br {condition}, label %{then}, label %{otherwise}")

    def leave(self, result: Val | None = None) -> None:
        """Return from the function."""
        self._result = "void" if result is None else result.type
        self.emit("ret void" if result is None else f"ret {result}")
        self.label(self.fresh("dead"))

    @contextmanager
    def when(self, condition: Val | bool) -> Iterator[None]:
        then, after = self.fresh("then"), self.fresh("after")
        self.branch(condition if isinstance(condition, Val) else self.constant(condition, BOOL), then, after)
        self.label(then)
        yield
        self.jump(after)
        self.label(after)

    def either(self, condition: Val | bool) -> Iterator[bool]:
        """`for holds in f.either(c):` writes both sides of a branch, or the one that is known to be taken."""
        if not isinstance(condition, Val):
            yield condition
            return
        then, otherwise, after = self.fresh("then"), self.fresh("else"), self.fresh("after")
        self.branch(condition, then, otherwise)
        for label in (then, otherwise):
            self.label(label)
            yield label == then
            self.jump(after)
        self.label(after)

    @contextmanager
    def forever(self) -> Iterator[Callable[[Val], None]]:
        """A loop that gives a function `leave_if(condition)`."""
        head, after = self.fresh("loop"), self.fresh("after")

        def leave_if(condition: Val) -> None:
            stay = self.fresh("stay")
            self.branch(condition, after, stay)
            self.label(stay)

        self.jump(head)
        self.label(head)
        yield leave_if
        self.jump(head)
        self.label(after)

    @contextmanager
    def loop(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Index]:
        """As `range`, with a positive step. A loop of one known turn is no loop, and its index is an `int`."""
        if stop is None:
            start, stop = 0, start
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and start < stop <= start + step:
            yield start
            return
        first, limit = self.index(start), self.index(stop)
        counter = self.variable(self.in_one_register(first))
        head, after = self.fresh("loop"), self.fresh("after")
        self.branch(first < limit, head, after)
        self.label(head)
        index = counter.value
        yield index.to(INT64)
        following = index.binary("add nsw", self.in_one_register(step))
        counter.value = following
        self.branch(following < self.in_one_register(limit), head, after)
        self.label(after)

    def vectors(self, total: Index, lanes: int) -> Iterator[tuple[Index, Count]]:
        """`for offset, count in f.vectors(n, lanes):` writes a loop over whole vectors, then the partial one."""
        rest = total % lanes if lanes > 1 else 0
        whole = total - rest
        if whole != 0:
            with self.loop(0, whole, lanes) as offset:
                yield offset, None
        if rest != 0:
            for needed in self.either(rest > 0):
                if needed:
                    yield whole, rest
