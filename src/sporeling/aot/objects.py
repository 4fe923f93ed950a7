"""From plans to the object file."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sporeling.aot.boundary import first_state
from sporeling.aot.exports import Program, write_exports
from sporeling.aot.plans import Plans
from sporeling.aot.routines import Workshop
from sporeling.aot.weights import heading
from sporeling.backends.cpu.driver.heap import WorkspaceModule
from sporeling.backends.cpu.ir import linkage
from sporeling.backends.cpu.target import Target
from sporeling.backends.cpu.toolchain import llvm
from sporeling.backends.lowering.views import Buffer
from sporeling.errors import UnsupportedError
from sporeling.graph import Expr
from sporeling.graph.dims import symbols_of
from sporeling.session.variant import reporter

Content = list[bytes | memoryview]  # of a file, in parts, so that weights are not copied once more

_MOST_HELD_BYTES = 3 << 29  # code reaches only 2 GiB around itself, and the rest of the program needs some of that


class Built(NamedTuple):
    object: Content
    weights: Content | None  # if they are not in the object
    workspace_bytes: int | None  # for one thread, if that is the same for all inputs
    state_bytes: int | None


def build_object(plans: Plans, target: Target, prefix: str, *, has_threads: bool, holds_weights: bool) -> Built:
    reporter.get()("writing kernels", 0, 0)
    module = WorkspaceModule(target)
    module.has_system = has_threads
    workshop = Workshop(module)
    routines = [workshop.write(graph, len(plans.outputs)) for graph in plans.graphs]
    state = np.frombuffer(first_state(plans.state), np.uint8)
    state_place = workshop.weights.offset_of(Buffer(state.nbytes, state)), state.nbytes
    weights = workshop.weights.gather()
    if holds_weights and len(weights) > _MOST_HELD_BYTES:
        raise UnsupportedError(
            f"{len(weights)} bytes of weights do not fit into an object file: ask for separate weights"
        )
    head = heading(weights)
    program = Program(plans, routines, workshop.failures, head, len(head) + len(weights), holds_weights, state_place)
    text = linkage.whole_text(module, write_exports(module, program, prefix))
    reporter.get()("compiling", 0, 0)
    code = llvm.compile_object(text, target.triple, target.cpu, target.features)

    needs = [sum(each.workspace) for each in routines]
    is_fixed = all(each.is_counted for each in routines) and not any(isinstance(need, Expr) for need in needs)
    variables = [value for graph in plans.graphs for value in graph.outputs[len(plans.outputs) :]]
    state_bytes = None if symbols_of(dim for value in variables for dim in value.shape) else state.nbytes
    sizes = max(map(int, needs)) if is_fixed else None, state_bytes if plans.state else 0  # type: ignore[arg-type]
    if not holds_weights:
        return Built([code], [head, weights], *sizes)
    # LLVM would take minutes to read the weights as text, so it has left them blank.
    start, whole = code.index(head) + len(head), memoryview(code)
    return Built([whole[:start], weights, whole[start + len(weights) :]], None, *sizes)
