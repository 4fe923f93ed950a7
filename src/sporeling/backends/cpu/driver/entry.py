"""The entry of a program: `int run(state, boundary)`, which gives 0, or 1 with the failure noted in the state.

`boundary` is a table with the address of a (data, rank, address of the sizes) for each input, then for each output.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from sporeling.backends.cpu import worker
from sporeling.backends.cpu.driver import heap, launches, pool, values
from sporeling.backends.cpu.driver.body import Body
from sporeling.backends.cpu.driver.frame import DEPTH, SELF, ZERO, Place
from sporeling.backends.cpu.driver.memory import Weights
from sporeling.backends.cpu.driver.writer import Writer
from sporeling.backends.cpu.ir import Function, Module, Pointer, system
from sporeling.backends.cpu.ir.system import put, words
from sporeling.backends.cpu.lowering import Shared
from sporeling.graph import Expr, Graph, Node, TensorType, Value
from sporeling.graph.core import whole_symbols
from sporeling.graph.dims import symbols_of
from sporeling.graph.types import INT32, INT64
from sporeling.runtime import native_layout as layout

if TYPE_CHECKING:
    from sporeling.backends.cpu.updates.repacking import Repacking

DATA, RANK, SIZES = range(3)


class Driver(NamedTuple):
    entries: dict[str, str]  # the function for each role
    metadata: dict[str, Any]
    weights: Weights
    callbacks: list[Node]
    kept: list[object]


def write_driver(graph: Graph, module: Module, *, isolated: bool = False, repacking: Repacking | None = None) -> Driver:
    w = Writer(Shared(module, repacking=repacking), isolated=isolated)
    run, known = write_run(w, graph), known_outputs(graph)
    entries = {"allocate": heap.allocate, "release": heap.release, "clear": heap.clear, "serve": pool.serve}
    metadata = {
        "steps": [list(step) for step in w.steps],
        "failures": w.failures,
        "has_control": any(node.op.graphs for node in graph.nodes),
        "sizes_vary": bool(graph.local_symbols),
        "boxed_inputs": [place for place, value in enumerate(graph.inputs) if not isinstance(value.type, TensorType)],
        "outputs": [
            [value.dtype.name, [None if isinstance(dim, Expr) else int(dim) for dim in value.shape] if fits else None]
            for value, fits in zip(graph.outputs, known)
        ],
    }
    names = {role: routine.name_in(module) for role, routine in entries.items()}
    return Driver({"run": run, **names}, metadata, w.weights, w.callbacks, w.kept)


def write_run(w: Writer, graph: Graph) -> str:
    """Gives the name of the entry."""
    w.frame = w.new_frame()
    w.enter(w.frame)
    w.frame[DEPTH] = -1
    body, known = Body(w, graph, read_inputs(w, graph)), known_outputs(graph)
    body.test_checks(from_inputs=True)
    _tell_shapes(w, [value for value, is_known in zip(graph.outputs, known) if is_known])
    _write_outputs(w, body, known)
    _succeed(w)
    if w.functions:
        w.functions.write()
    return w.shared.module.shared("run", _run, w.finish())


def input_symbols(graph: Graph) -> dict[Expr, None]:
    return dict.fromkeys((*graph.parameters, *whole_symbols(graph.inputs)))


def known_outputs(graph: Graph) -> list[bool]:
    """Whether the shape of each follows from those of the inputs."""
    late = graph.bound_symbols
    return [isinstance(v.type, TensorType) and late.isdisjoint(symbols_of(v.shape)) for v in graph.outputs]


def tensor_at(w: Writer, position: int) -> Pointer:
    table = words(w.boundary + w.state.load(layout.TABLE_SKIP))
    return words(table.load(position) + w.state.load(layout.TENSOR_SKIP))


def read_inputs(w: Writer, graph: Graph) -> list[Place]:
    places, sizes = [], []
    for position, value in enumerate(graph.inputs):
        tensor, rank = tensor_at(w, position), len(values.shape_of(value.type))
        if isinstance(value.type, TensorType):
            places.append(Place(w.frame.keep(tensor.load(DATA)), 0, ZERO))
            sizes.append([words(tensor.load(SIZES)).load(axis) for axis in range(rank)])
        else:
            block = words(tensor.load(DATA)).load()
            slot = w.frame.keep(block)
            places.append(Place(slot, 0, slot))
            sizes.append(values.sizes_in(w, block, rank))
    values.bind(w.frame, input_symbols(graph), (value.type for value in graph.inputs), sizes)
    return places


def _tell_shapes(w: Writer, outputs: list[Value]) -> None:
    sizes = [w.frame.dim(dim) for value in outputs for dim in value.shape if isinstance(dim, Expr)]
    shapes = w.state.load(layout.SHAPES)
    with w.f.when(shapes.ne(0)):
        for position, size in enumerate(sizes):
            put(words(shapes), position, size)
        _succeed(w)


def _write_outputs(w: Writer, body: Body, known: list[bool]) -> None:
    graph = body.graph
    starts = (tensor_at(w, len(graph.inputs) + position).load(DATA) for position in range(len(known)))
    places = [Place(w.frame.keep(start), 0, ZERO) for start in starts]
    body.write({value: place for value, place, is_known in zip(graph.outputs, places, known) if is_known})
    for result, place, is_known in zip(body.results(), places, known):
        if not is_known:
            words(w.frame.address(place)).store(values.boxed(w, result))
        elif result.place != place:
            size = w.frame.dim(values.byte_size(result.type))
            system.copy_bytes(w.frame.address(place), values.address(w, result), size)
    body.let_go()


def _succeed(w: Writer) -> None:
    w.release(w.frame[SELF])
    w.f.leave(w.f.index(0))


def _run(f: Function, drive: str) -> None:
    state, boundary = f.pointer_parameter(INT64), f.parameter()
    put(state, layout.FLOAT_MODE, system.float_mode(f))
    system.flush_subnormals(f)
    put(pool.record_of(state, 0), worker.COUNT, 1)
    put(pool.record_of(state, 0), worker.COMPLAINT, 0)
    put(state, layout.STEP, launches.NO_STEP)
    status = f.call_for(f.index(0), drive, state, boundary)
    with f.when(state.load(layout.TIMINGS).ne(0)):
        launches.charge(state, launches.NO_STEP, 0, 0, 0)
    pool.dismiss(state)
    system.set_float_mode(state.load(layout.FLOAT_MODE))
    f.leave(status.to(INT32))
