"""Attention in one kernel. The scores of a tile of keys never leave local memory, and the softmax is kept running."""

from __future__ import annotations

from sporeling.backends.lowering.result import Result
from sporeling.backends.lowering.views import View
from sporeling.backends.opencl.c_math import C_TYPES, literal
from sporeling.backends.opencl.kernel import Kernel, Output
from sporeling.backends.opencl.kernels.products import strided
from sporeling.backends.opencl.kernels.tiles import SLAB, WIDE, Matrix, Slab, Sums, Tile, tile_for
from sporeling.backends.opencl.lowering import Lowering
from sporeling.backends.opencl.registry import generator
from sporeling.graph import DType, Node
from sporeling.graph.dims import ceil_div
from sporeling.ops.numpy_math import working_dtype
from sporeling.ops.products import Attention


def _local_elements(tile: Tile) -> int:
    weights = max(tile.columns, SLAB) * (tile.rows + WIDE)
    return tile.slab_elements + weights + tile.across * (tile.rows + WIDE)


@generator(Attention, epilogue=True)
def attention(lowering: Lowering, op: Attention, node: Node, result: Result) -> None:
    """A group takes a tile of queries and a tile of the values' columns."""
    *batch, queries, width = result.shape
    q, keys, values = (lowering.view(x).broadcast((*batch, *x.shape[-2:])) for x in node.inputs[:3])
    length, dtype = keys.shape[-2], working_dtype(node.output.dtype)
    biases = [lowering.view(bias).broadcast((*batch, queries, length)) for bias in node.inputs[3:]]
    values = values.transposed([*range(len(batch)), len(batch) + 1, len(batch)])
    tile = tile_for(lowering.limits, queries, width, lambda tile: _local_elements(tile) * dtype.itemsize)
    with lowering.kernel("attention", tile.group_size) as k:
        *at, down, across = k.grid((*batch, ceil_div(queries, tile.rows), ceil_div(width, tile.columns)))
        top, left = k.let(f"{down} * {tile.rows}"), k.let(f"{across} * {tile.columns}")
        q_side, key_side, value_side = (strided(k, view, at) for view in (q, keys, values))
        depth, (y, x) = k.argument(q.shape[-1]), k.seat(tile.across)
        q_slab, slab = Slab(k, tile.rows, dtype), Slab(k, tile.columns, dtype)  # keys and values take turns
        load_queries, load_values = q_slab.loader(q_side, top), slab.loader(value_side, left)
        softmax, mixed = _Softmax(k, tile, dtype, y, x), Sums(k, dtype)
        first_row, reach = k.let(f"{top} + {y} * {WIDE}"), None
        end = key_side.lines
        if op.causal is not None:
            reach = f"(long){k.argument(op.causal)}"
            end = k.let(f"clamp({top} + {tile.rows} + {reach}, 0L, (long){end})")

        with k.loop(end, 0, tile.columns) as first_key:
            load_keys, scores = slab.loader(key_side, first_key), Sums(k, dtype)
            with k.loop(depth, 0, SLAB) as start:
                load_queries(start, depth)
                load_keys(start, depth)
                k.barrier()
                scores.multiply(q_slab, slab, y, x)
                k.barrier()
            corner = first_row, k.let(f"{first_key} + {x} * {WIDE}")
            columns = _finish_scores(k, op, scores, dtype, biases, at, corner, (q_side.lines, key_side.lines), reach)
            kept = softmax.add(columns)
            k.line(*(f"{row} *= {kept}.s{index};" for index, row in enumerate(mixed.rows)))
            part = Sums(k, dtype)  # summed apart, or many small weights would be lost beside a large one
            with k.loop(tile.columns, 0, SLAB) as start:
                load_values(f"{first_key} + {start}", f"min({first_key} + {tile.columns}, {end})")
                k.barrier()
                part.multiply(softmax.weights, slab, y, x, start)
                k.barrier()
            mixed.add(part)

        totals = softmax.totals()
        gives_zero = "1" if op.zero_masked or op.zero_nan else f"{key_side.lines} == 0"
        for index, row in enumerate(mixed.rows):
            k.line(f"{row} /= {totals}.s{index} == 0 && {gives_zero} ? 1 : {totals}.s{index};")
        first_column, output = k.let(f"{left} + {x} * {WIDE}"), Output(k, result)
        if op.zero_nan:
            _weigh_nan_as_zero(k, mixed, totals, value_side, first_column, end)
        with mixed.each(first_row, first_column, q_side.lines, value_side.lines) as (row, column, value):
            output.store([*at, row, column], value)


def _weigh_nan_as_zero(k: Kernel, mixed: Sums, totals: str, values: Matrix, first_column: str, keys: str) -> None:
    """Such a row is 0 but for the columns that hold a value that is not finite."""
    with k.block(f"if (any(isnan({totals})))"):
        columns = [values.line(k.let(f"min({first_column} + {across}, {values.lines} - 1)")) for across in range(WIDE)]
        blank = k.let("0", mixed.c_type)
        with k.loop(keys) as key:
            k.line(*(f"{blank}.s{at} += 0 * {values.read(each, values.step(key))};" for at, each in enumerate(columns)))
        k.line(*(f"if (isnan({totals}.s{index})) {row} = {blank};" for index, row in enumerate(mixed.rows)))


def _finish_scores(
    k: Kernel,
    op: Attention,
    scores: Sums,
    dtype: DType,
    biases: list[View],
    at: list[str],
    corner: tuple[str, str],
    lengths: tuple[str, str],
    reach: str | None,
) -> list[str]:
    """Scaled, biased and masked, and turned into a vector of queries for each key."""
    tensors, columns = [k.tensor(bias) for bias in biases], []
    for across in range(WIDE):
        key, lanes = f"{corner[1]} + {across}", []
        for down, row in enumerate(scores.rows):
            query = f"{corner[0]} + {down}"
            terms = [f"{row}.s{across} * {literal(op.scale, dtype)}"]
            terms += [tensor.element(tensor.offset([*at, query, key])) for tensor in tensors]
            is_seen = f"{query} < {lengths[0]} && {key} < {lengths[1]}"
            is_seen += f" && {key} <= {query} + {reach}" if reach else ""
            lanes.append(k.let(f"{is_seen} ? {' + '.join(terms)} : -INFINITY", C_TYPES[dtype]))
        columns.append(k.let(f"({scores.c_type})({', '.join(lanes)})", scores.c_type))
    return columns


class _Softmax:
    """The running maximum of this work-item's queries, and its share of their sums. Each is a vector of queries."""

    def __init__(self, k: Kernel, tile: Tile, dtype: DType, y: str, x: str) -> None:
        self._k, self._tile, self._y, self._x = k, tile, y, x
        self._type = f"{C_TYPES[dtype]}{WIDE}"
        self.weights = Slab(k, tile.rows, dtype, max(tile.columns, SLAB))
        self._shares = Slab(k, tile.rows, dtype, tile.across)
        self._highest, self._sum = k.let(f"({self._type})(-INFINITY)", self._type), k.let("0", self._type)
        with k.loop(SLAB, f"{tile.columns} + {x}", tile.across) as unused:  # a tile may be narrower than a slab
            k.line(f"{self.weights.vector(unused, y)} = ({self._type})0;")

    def add(self, columns: list[str]) -> str:
        """Puts the weights of more keys into local memory, and gives the factor for what was summed before."""
        k = self._k
        own = k.let(self._highest, self._type)
        k.line(*(f"{own} = fmax({own}, {column});" for column in columns))  # a NaN shows in the sum
        highest = self._combined(own, "fmax({}, {})")
        shift = k.let(f"select({highest}, ({self._type})0, {highest} == ({self._type})(-INFINITY))", self._type)
        kept = k.let(f"exp({self._highest} - {shift})", self._type)
        k.line(f"{self._highest} = {highest};", f"{self._sum} *= {kept};")
        for index, column in enumerate(columns):
            weight = k.let(f"exp({column} - {shift})", self._type)
            place = self.weights.vector(f"{self._x} * {WIDE} + {index}", self._y)
            k.line(f"{self._sum} += {weight};", f"{place} = {weight};")
        return kept

    def totals(self) -> str:
        return self._combined(self._sum, "{} + {}")

    def _combined(self, own: str, formula: str) -> str:
        k = self._k
        k.line(f"{self._shares.vector(self._x, self._y)} = {own};")
        k.barrier()
        whole = k.let(self._shares.vector("0", self._y), self._type)
        with k.loop(self._tile.across, 1) as other:
            k.line(f"{whole} = {formula.format(whole, self._shares.vector(other, self._y))};")
        return whole
