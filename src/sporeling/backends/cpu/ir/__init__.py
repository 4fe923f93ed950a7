"""A small typed builder of LLVM IR text. Only this package knows LLVM's syntax."""

from sporeling.backends.cpu.ir.function import Function
from sporeling.backends.cpu.ir.memory import Count, Pointer
from sporeling.backends.cpu.ir.module import Module
from sporeling.backends.cpu.ir.shuffles import joined, pick_lanes, transpose
from sporeling.backends.cpu.ir.values import NATIVE_DTYPES, Index, Val, is_narrow
from sporeling.backends.cpu.ir.variable import Variable

__all__ = [
    "NATIVE_DTYPES",
    "Count",
    "Function",
    "Index",
    "Module",
    "Pointer",
    "Val",
    "Variable",
    "is_narrow",
    "joined",
    "pick_lanes",
    "transpose",
]
