"""Branches and loops. Their graphs are written in line, and share the frame of the graph around them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from sporeling.backends.cpu.driver import heap, values
from sporeling.backends.cpu.driver.body import Body, handles
from sporeling.backends.cpu.driver.frame import ZERO, Place
from sporeling.backends.cpu.driver.values import Cell, Held
from sporeling.backends.cpu.driver.writer import Writer
from sporeling.backends.cpu.instructions import Claim
from sporeling.backends.cpu.ir import Val, system
from sporeling.graph import Expr, Node, TensorType, Type
from sporeling.graph.dims import symbols_of
from sporeling.ops.control import Fail, Loop, Switch
from sporeling.runtime.native_layout import REFERENCES


@handles(Fail)
def _fail(outer: Body, op: Fail, node: Node, inputs: Sequence[Held]) -> list[Place]:
    outer.w.fail_if(True, outer.w.failure(f"node {node.name!r} ({op.kind}): {op.message}"))
    return [Place(ZERO, 0, ZERO)] * len(node.outputs)


@handles(Claim)
def _claim(body: Body, op: Claim, node: Node, inputs: Sequence[Held]) -> list[Place]:
    w, (held,) = body.w, inputs
    place = Place(w.frame.reserve(), 0, owner := w.frame.reserve())
    # Before the branch, so that the dimensions in them are computed on either path.
    start, _ = values.address(w, held), w.frame.dim(values.byte_size(held.type))
    block = w.frame[held.place.owner or ZERO]
    references = w.f.select(block.eq(0), w.current.value + ZERO, system.words(block) + REFERENCES).load()
    for is_alone in w.f.either(body.is_last_use(held) and references.eq(1)):
        if is_alone:
            heap.retain(block)
            w.frame[place.base], w.frame[owner] = start, block
        else:
            w.frame[place.base] = w.frame[owner] = values.copy_of(w, held)
    return [place]


@handles(Switch)
def _switch(outer: Body, op: Switch, node: Node, inputs: Sequence[Held]) -> list[Place]:
    w, f, frame = outer.w, outer.w.f, outer.w.frame
    index, arguments = values.number(w, inputs[0]), inputs[1:]
    places = [values.passed(w, held) for held in arguments]
    outer.let_go()
    returns = outer.returns if outer.ends_function(node) else None
    cells = [values.new_cell(frame, type_) for type_ in op.types]
    for symbol in op.fresh:
        frame.slot_of(symbol)
    labels, neither, after = [f.fresh("branch") for _ in op.branches], f.fresh("neither"), f.fresh("after")
    system.jump_to_one_of(index, labels, neither)
    for label, graph in zip(labels, op.branches):
        f.label(label)
        with frame.scope():
            if graph.parameters:
                sizes = [values.sizes_of(w, Held(held.type, place)) for held, place in zip(arguments, places)]
                values.bind(frame, graph.parameters, (value.type for value in graph.inputs), sizes)
            body = Body(w, graph, places, returns=returns)
            body.write()
            if not returns:
                _assign(body, body.results(), cells, op.types, op.fresh)
        f.jump(after)
    f.label(neither)
    w.fail_if(True, w.complaint(node, f"index {{0}} is out of range for {len(labels)} branches"), index)
    f.jump(after)
    f.label(after)
    w.charge(outer.step, calls=0)
    return [cell.place for cell in cells]


def _assign(
    body: Body, given: Sequence[Held], cells: Sequence[Cell], types: Sequence[Type], symbols: Sequence[Expr]
) -> None:
    """All is read before anything is written, since a loop may swap its values. What `body` is done with goes."""
    w = body.w
    parcels = [values.pack(w, held, cell.size) for held, cell in zip(given, cells, strict=True)]
    body.let_go()
    for parcel, cell in zip(parcels, cells):
        values.unpack(w.frame, parcel, cell)
    values.bind(w.frame, symbols, types, (parcel.sizes for parcel in parcels))


@handles(Loop)
def _loop(outer: Body, op: Loop, node: Node, inputs: Sequence[Held]) -> list[Place]:
    w, f, frame, graph = outer.w, outer.w.f, outer.w.frame, op.body
    trips, goes_on = (frame.keep(values.number(w, held)) for held in inputs[:2])
    turn = frame.keep(0)
    types = [value.type for value in graph.inputs[1:]]
    carried = [values.new_cell(frame, type_) for type_ in types[: op.carried]]
    captured = [values.passed(w, held) for held in inputs[2 + op.carried :]]
    scans = [_Scan(w, node, type_, op.fresh) for type_ in op.types[op.carried :]]
    _assign(outer, inputs[2 : 2 + op.carried], carried, types, graph.parameters)

    repeated, w.shared.repeats = w.shared.repeats, True
    counting = w.budget.loop(sum(cell.size is None for cell in carried)) if w.budget else nullcontext()
    with f.forever() as leave_if, frame.scope(), counting:
        leave_if((frame[turn] >= frame[trips]) | frame[goes_on].eq(0))
        w.poll()
        body = Body(
            w, graph, [frame.place_of(turn), *(cell.place for cell in carried), *captured], borrowed=len(captured)
        )
        body.write()
        condition, *results = body.results()
        frame[goes_on] = values.number(w, condition)
        for scan, item in zip(scans, results[op.carried :]):
            scan.append(item, frame[turn])
        _assign(body, results[: op.carried], carried, types, graph.parameters)
        frame[turn] += 1
        w.charge(outer.step, calls=0)

    w.shared.repeats = repeated
    for place in captured:
        if place.owner:
            w.release(frame[place.owner])
    with frame.scope():
        sizes = [values.sizes_of(w, Held(type_, cell.place)) for type_, cell in zip(types, carried)] if op.fresh else []
    sizes += [[frame[turn], *(frame[slot] for slot in scan.sizes)] for scan in scans]
    values.bind(frame, op.fresh, op.types, sizes)
    return [*(cell.place for cell in carried), *(Place(scan.block, 0, scan.block) for scan in scans)]


class _Scan:
    """The items so far, in one block that doubles when it is full. One of known length never is."""

    def __init__(self, w: Writer, node: Node, type_: Type, fresh: Sequence[Expr]) -> None:
        assert isinstance(type_, TensorType)
        self._w, self._node = w, node
        self._varies = [not symbols_of([dim]).isdisjoint(fresh) for dim in type_.shape]
        self.block = w.frame.keep(w.allocate(0) if any(self._varies) else w.allocate_one(values.byte_size(type_)))
        self.sizes = [w.frame.keep(0) for _ in type_.shape[1:]]

    def append(self, item: Held, turn: Val) -> None:
        w, frame = self._w, self._w.frame
        for axis, (slot, size) in enumerate(zip(self.sizes, values.sizes_of(w, item))):
            if self._varies[axis + 1]:
                change = w.complaint(self._node, f"the shape of a scan output changes: axis {axis} from {{0}} to {{1}}")
                w.fail_if(turn.ne(0) & frame[slot].ne(size), change, frame[slot], size)
                frame[slot] = size
        size = frame.dim(values.byte_size(item.type))
        used = turn * size
        if any(self._varies):
            frame[self.block] = w.obtained(heap.grown(w.state, frame[self.block], used, used + size))
        system.copy_bytes(frame[self.block] + used, values.address(w, item), size)
