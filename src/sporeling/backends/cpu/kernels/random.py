"""Random numbers."""

from __future__ import annotations

from sporeling.backends.cpu.ir import Val, system
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.numerics.vector_math import VectorMath
from sporeling.backends.cpu.registry import generator
from sporeling.backends.cpu.systems import system_of
from sporeling.graph import Node
from sporeling.ops.random import UINT64, Random


@generator(Random)
def random(lowering: Lowering, op: Random, node: Node) -> None:
    result, lanes = lowering.allocate(node.output), lowering.target.lanes
    with lowering.kernel("random") as k:
        destination = k.pointer(result)
        key = (_new_tick(k) ^ (destination.address << 16)) if op.seed is None else k.constant(op.new_key(), UINT64)
        for start, count in k.vectors(k.dim(result.size), lanes):
            places = k.vector(range(lanes), UINT64) + k.index(start).to(UINT64)
            destination.store(op.compute(VectorMath(k), key.to(UINT64), places), start, count)


def _new_tick(k: Kernel) -> Val:
    """A reading of the processor's clock that no earlier launch has had, however coarse the clock is."""
    if k.target.architecture == "arm":  # a program may not read its counter, and is always compiled ahead of time
        return (system.update(system.zeroed_words(k, "draws", 1), "add", 1) << 40) + system_of(k).nanoseconds()

    def read() -> Val:
        return k.call_for(k.index(0), "llvm.readcyclecounter")

    before = read()
    with k.forever() as leave_if:
        leave_if(read().ne(before))
    return read()
