"""The right side of a product, whatever its type: which tile suits it, and how it is packed."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from sporeling.backends.cpu.epilogue import SHORT_CHAIN, rows_together
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.products.arithmetic import Arithmetic
from sporeling.backends.cpu.products.blocks import Depth
from sporeling.backends.cpu.products.compact import pack_compact, pack_if_halves
from sporeling.backends.cpu.products.deep import rows_per_pass
from sporeling.backends.cpu.products.panels import Matrices, Panels, pack
from sporeling.backends.cpu.products.pixels import typical_side
from sporeling.backends.cpu.products.shallow import MOST_EPILOGUE_NODES, shallow_tile
from sporeling.backends.cpu.products.tiles import Tile, tile_for
from sporeling.backends.cpu.products.word_panels import pack_halves, pack_integers, word_tile
from sporeling.backends.cpu.target import Target
from sporeling.backends.lowering.result import Result
from sporeling.graph import Dim, Node
from sporeling.graph.dims import ceil_div, estimate
from sporeling.ops.low_precision import CompactMatMul, IntegerProduct

_MOST_REPEATED_ROWS = 1.08  # by tiles that step back at the end of a line
_SHORT_DEPTH = 64


@dataclass(frozen=True)
class Weights:
    node: Node
    matrices: Matrices
    arithmetic: Arithmetic | None = None  # None for float32

    @property
    def _is_compact(self) -> bool:
        return isinstance(self.node.op, CompactMatMul) and self.matrices.value is self.node.inputs[1]

    def inline_tile(self, target: Target, runs: int, line: Dim, result: Result) -> Tile | None:
        """The tile for `multiply_shallow` on lines of so many pixels, if that suits."""
        depth, columns = self.matrices.depth, self.matrices.columns
        if self.arithmetic is None:
            return None if self._is_compact else shallow_tile(target, runs, depth // runs, columns, line, result)
        tile, pixels = self.tile(target, line), typical_side(line)
        fits, together = 4 * estimate(self._words * columns) <= target.l2_bytes // 2, rows_together(target, result)
        if 1 < together <= tile.rows and len(result.nodes) > SHORT_CHAIN and estimate(depth) <= _SHORT_DEPTH:
            # The epilogue weighs as much as the sums. It is written once, for a tile of the rows that it takes.
            repeats_few = math.ceil(pixels / together) * together <= pixels * _MOST_REPEATED_ROWS
            return replace(tile, rows=together) if fits and repeats_few else None
        best = self.tile(target, 1 << 12).row_cycles(estimate(columns)) * pixels
        cycles = tile.row_cycles(estimate(columns)) * math.ceil(pixels / tile.rows) * tile.rows
        is_quick = tile.rows <= pixels and cycles <= best * _MOST_REPEATED_ROWS
        return tile if fits and is_quick and len(result.nodes) <= MOST_EPILOGUE_NODES else None

    def tile(self, target: Target, pixels: Dim) -> Tile:
        """For `multiply_deep`."""
        columns = self.matrices.columns
        return (
            word_tile(target, self.arithmetic, estimate(columns), pixels)
            if self.arithmetic
            else tile_for(target, columns)
        )

    def rows_per_pass(self, target: Target, tile: Tile) -> int:
        return rows_per_pass(target, tile, self._words)

    @property
    def _words(self) -> Dim:
        per_word = 1 if self.arithmetic is None else 4 if isinstance(self.node.op, IntegerProduct) else 2
        return ceil_div(self.matrices.depth, per_word)

    def pack(self, lowering: Lowering, tile: Tile, depth: Depth, *, is_streamed: bool = False) -> Panels:
        """`is_streamed` tells that the time will go into reading the weights."""
        op = self.node.op
        if self.arithmetic and isinstance(op, IntegerProduct):
            return pack_integers(lowering, self.matrices, tile, self.arithmetic, depth, self.node.inputs[2])
        if self.arithmetic:
            return pack_halves(lowering, self.matrices, tile, self.arithmetic)
        if isinstance(op, CompactMatMul) and self._is_compact:
            return pack_compact(lowering, self.node, op.block, tile)
        data = self.matrices.value.data
        if is_streamed and data is not None and not self.matrices.batch and data.nbytes > lowering.target.l2_bytes // 2:
            return pack_if_halves(lowering, self.matrices, tile) or pack(lowering, self.matrices, tile)
        return pack(lowering, self.matrices, tile)
