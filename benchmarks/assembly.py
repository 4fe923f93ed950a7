"""The innermost loops of the code for a graph, as LLVM prints them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from sporeling.backends.cpu.driver import write_driver
from sporeling.backends.cpu.ir import Module
from sporeling.backends.cpu.target import Target
from sporeling.backends.cpu.toolchain import compiler, llvm
from sporeling.graph import Graph

_PRODUCTS = ("tile", "matmul", "convolution", "chain", "sliding", "winograd", "attention", "rnn", "gru", "lstm")
_BLOCK = re.compile(r"^(?=\.LBB\d+_\d+:|(?://|@|#) %bb\.)", re.MULTILINE)
_COMMENT = re.compile(r"//.*|@ .*|# .*")
_FRAME_POINTERS = {"x29": r"(mov|add) x29, sp", "r11": r"(mov|add) r11, sp", "%rbp": r"movq %rsp, %rbp"}
_ARM_MULTIPLY = re.compile(r"(fml[as]|sdot|usmmla|bfdot|[su]mlal2?) v|vmlal?\.[fs]\d+ q")


@dataclass(frozen=True)
class Loop:
    function: str
    instructions: tuple[str, ...]  # a frame pointer reads as "sp"

    @property
    def kind(self) -> str:
        return self.function.rpartition("_")[0]

    @property
    def stack_accesses(self) -> list[str]:
        return [line for line in self.instructions if re.search(r"[\[(](%r)?sp\b|Spill|Reload", line)]

    @property
    def multiplies(self) -> list[str]:
        """Arm's vector multiply-adds."""
        return list(filter(_ARM_MULTIPLY.match, self.instructions))

    @property
    def sums_products(self) -> bool:
        """Whether it walks the depth of a product. Epilogues and transforms, in contrast, store what they compute."""
        stores = (line for line in self.instructions if re.match(r"v?st", line) and line not in self.stack_accesses)
        return bool(self.multiplies) and not any(stores)

    @property
    def is_bound_by_loads(self) -> bool:
        """Whether it loads a vector for each multiply-add, as a product of one row must."""
        return sum(line.count("q") for line in self.instructions if re.match(r"ld(u?r|p) q", line)) >= len(
            self.multiplies
        )


def product_functions(graph: Graph, target: Target) -> tuple[Module, list[str]]:
    write_driver(graph, module := Module(target))
    return module, [name for name in module.definitions if name.startswith(_PRODUCTS)]


def inner_loops(graph: Graph, target: Target) -> Iterator[Loop]:
    return loops_of(*product_functions(graph, target))


def loops_of(module: Module, names: Iterable[str]) -> Iterator[Loop]:
    target = module.target
    for name in names:
        machine, code = llvm.optimised(compiler.text_of(module, [name]), target.triple, target.cpu, target.features)
        machine.set_asm_verbosity(True)  # it then says which loop each block belongs to, and marks spills
        text = re.sub(r"[ \t]+", " ", machine.emit_assembly(code))
        for register, setting in _FRAME_POINTERS.items():
            text = text.replace(register, "sp") if re.search(setting, text) else text
        blocks = _BLOCK.split(text)
        for header in (block for block in blocks if "This Inner Loop Header" in block):
            member = f"Header={header[2 : header.index(':')]} "
            lines = (line for block in blocks if block is header or member in block for line in block.splitlines())
            yield Loop(name, tuple(filter(None, map(_instruction, lines))))


def _instruction(line: str) -> str:
    code = _COMMENT.sub("", line).strip()
    if not re.match(r" [a-z{]", line):
        return ""
    return f"{code} // {found[0]}" if (found := re.search("Spill|Reload", line)) else code
