"""How values pass between graphs: small tensors by value, everything else as one more reference to its block."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from sporeling.backends.cpu.driver import heap
from sporeling.backends.cpu.driver.frame import SELF, ZERO, Frame, Place, is_small
from sporeling.backends.cpu.driver.launches import Operand
from sporeling.backends.cpu.driver.writer import Writer
from sporeling.backends.cpu.ir import Val, system
from sporeling.backends.cpu.ir.system import BYTE, put, words
from sporeling.errors import UnsupportedError
from sporeling.graph import Dim, Expr, Node, Shape, TensorType, Type
from sporeling.graph.types import INT64, unwrapped
from sporeling.runtime import native_layout as layout


class Held(NamedTuple):
    """A contiguous tensor, `offset` bytes into its place. The address of a list or an optional is its block, or 0."""

    type: Type
    place: Place
    offset: Dim = 0


class Cell(NamedTuple):
    """A place that can be assigned to."""

    place: Place
    size: int | None = None  # of a small tensor that lies in the frame itself


class Parcel(NamedTuple):
    """A value in registers, on its way to a cell: the bytes of a small tensor, or an address and a reference."""

    contents: Val | None
    owner: Val | None
    sizes: Sequence[Val]


def byte_size(type_: Type) -> Dim:
    assert isinstance(type_, TensorType)
    return type_.size * type_.dtype.itemsize


def shape_of(type_: Type) -> Shape:
    """The dimensions that can bind symbols."""
    type_ = unwrapped(type_)
    return type_.shape if isinstance(type_, TensorType) else ()


def new_cell(frame: Frame, type_: Type) -> Cell:
    if not isinstance(type_, TensorType):
        slot = frame.reserve()
        return Cell(Place(slot, 0, slot))
    size = byte_size(type_)
    if isinstance(size, int) and is_small(size):
        return Cell(frame.room(size), size)
    return Cell(Place(frame.reserve(), 0, frame.reserve()))


def operand(w: Writer, held: Held) -> Operand:
    shift = w.frame.operand(held.offset)
    return Operand(held.place.offset + shift.number, held.place.base, shift.slot)


def address(w: Writer, held: Held) -> Val:
    return w.frame.read(operand(w, held))


def number(w: Writer, held: Held) -> Val:
    """The one element of an integer or bool tensor, as an int64."""
    assert isinstance(held.type, TensorType)
    return as_int64(w.f.as_pointer(address(w, held), held.type.dtype).load())


def as_int64(value: Val) -> Val:
    return (value.function.minimum(value, 2**63 - 1) if value.dtype == "uint64" else value).to(INT64)


def sizes_of(w: Writer, held: Held) -> list[Val]:
    if isinstance(held.type, TensorType):
        return [w.frame.dim(dim) for dim in held.type.shape]
    return sizes_in(w, address(w, held), len(shape_of(held.type)))


def sizes_in(w: Writer, block: Val, rank: int) -> list[Val]:
    """From the header of a block; zeros without one."""
    zero = w.current.value + ZERO
    return [w.f.select(block.eq(0), zero, words(block) + (layout.SIZES + axis)).load() for axis in range(rank)]


def pack(w: Writer, held: Held, by_value: int | None = None) -> Parcel:
    """`by_value` is the size of the cell that it goes to, if that is small."""
    start, sizes = address(w, held), sizes_of(w, held)
    if by_value is not None:
        return Parcel(w.f.as_pointer(start, BYTE).load(0, by_value) if by_value else None, None, sizes)
    if held.place.owner is None:
        block = copy_of(w, held)
        return Parcel(block, block, sizes)
    owner = w.frame[held.place.owner]
    if held.place.owner != ZERO:
        heap.retain(owner)
    return Parcel(start, owner, sizes)


def unpack(frame: Frame, parcel: Parcel, cell: Cell) -> None:
    if parcel.owner is not None:
        assert parcel.contents is not None and cell.place.owner is not None
        frame[cell.place.base], frame[cell.place.owner] = parcel.contents, parcel.owner
    elif parcel.contents is not None:
        parcel.contents.function.as_pointer(frame.address(cell.place), BYTE).store(parcel.contents)


def passed(w: Writer, held: Held) -> Place:
    """A place with a reference of its own, for a graph that runs within this frame."""
    if isinstance(held.offset, int) and (held.place.base == SELF or held.place.owner == ZERO):
        return held.place._replace(offset=held.place.offset + held.offset)
    cell = new_cell(w.frame, held.type)
    unpack(w.frame, pack(w, held, cell.size), cell)
    return cell.place


def copy_of(w: Writer, held: Held, *, is_item: bool = False) -> Val:
    size = w.frame.dim(byte_size(held.type))
    block = w.allocate(size) if is_item else w.allocate_one(byte_size(held.type))
    system.copy_bytes(block, address(w, held), size)
    return block


def boxed(w: Writer, held: Held) -> Val:
    """A reference to a block that describes itself, as the items of lists and the values of optionals do."""
    if not isinstance(held.type, TensorType):
        block = address(w, held)
        heap.retain(block)
        return block
    return describe(copy_of(w, held, is_item=True), sizes_of(w, held), w.frame.dim(byte_size(held.type)))


def describe(block: Val, sizes: Sequence[Val], size: Val) -> Val:
    if len(sizes) > layout.HIGHEST_RANK:
        raise UnsupportedError(f"generated code cannot hold a varying shape of rank {len(sizes)}")
    header = words(block)
    for field, value in enumerate((len(sizes), size, *sizes), layout.RANK):
        put(header, field, value)  # type: ignore[arg-type]
    return block


def bind(frame: Frame, symbols: Collection[Expr], types: Iterable[Type], sizes: Iterable[Sequence[Val]]) -> None:
    """Give each of `symbols` the size that it stands for in `types`. An absent optional's sizes are 0, and yield."""
    found = [(dim, size) for type_, row in zip(types, sizes) for dim, size in zip(shape_of(type_), row)]
    for symbol in symbols:
        claims = [size for dim, size in found if dim == symbol]
        frame[frame.slot_of(symbol)] = reduce(claims[0].function.maximum, claims) if claims else 0


def adopt(w: Writer, node: Node, blocks: Sequence[Val]) -> list[Place]:
    """Make boxed values the results of `node`."""
    types = [value.type for value in node.outputs]
    if node.op.binds:
        sizes = [sizes_in(w, block, len(shape_of(type_))) for block, type_ in zip(blocks, types)]
        bind(w.frame, node.op.binds, types, sizes)
    return [Place(slot, 0, slot) for slot in map(w.frame.keep, blocks)]
