"""Rearrangements of several vectors at once."""

from __future__ import annotations

from collections.abc import Sequence

from sporeling.backends.cpu.ir.values import Val

_BLOCK_BYTES = 16  # x86 shuffles are cheapest within blocks of this size, and of whole blocks


def transpose(vectors: Sequence[Val]) -> list[Val]:
    """Of a square: as many vectors as each has lanes, a power of two."""
    rows, size = list(vectors), len(vectors)
    block = min(size, _BLOCK_BYTES // rows[0].dtype.itemsize)
    half = block // 2
    for _ in range(half.bit_length()):
        picks = [lane - lane % block + lane % block // 2 + lane % 2 * size for lane in range(size)]
        zipped = []
        for row in range(size):
            first = row - row % block + row % block // 2
            zipped.append(rows[first].shuffle([pick + row % 2 * half for pick in picks], rows[first + half]))
        rows = zipped
    while block < size:
        picks = [lane - block + size if lane & block else lane for lane in range(size)]
        rows = [
            rows[row & ~block].shuffle([pick + (row & block) for pick in picks], rows[row | block])
            for row in range(size)
        ]
        block *= 2
    return rows


def joined(vectors: Sequence[Val]) -> Val:
    """End to end. There are a power of two of them, all as long."""
    while len(vectors) > 1:
        vectors = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(vectors[::2], vectors[1::2])]
    return vectors[0]


def pick_lanes(vectors: Sequence[Val], picks: Sequence[int]) -> Val:
    """`Val.shuffle`, from any number of vectors laid end to end."""
    lanes = vectors[0].lanes
    result = None
    for source in sorted({pick // lanes for pick in picks}):
        part = vectors[source].shuffle([pick % lanes if pick // lanes == source else -1 for pick in picks])
        blend = [lane + len(picks) * (pick // lanes == source) for lane, pick in enumerate(picks)]
        result = part if result is None else result.shuffle(blend, part)
    assert result is not None
    return result
