"""From the bytes of a constant to its elements: plain, bit-packed, text or sparse."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np

from sporeling.errors import ModelError
from sporeling.formats.flatbuffer import Table
from sporeling.graph import Array, DType
from sporeling.graph.types import BOOL, STRING
from sporeling.limits import allowance

_INDEX_TYPES = {1: np.int32, 2: np.uint16, 3: np.uint8}


def elements(raw: Array, count: int, dtype: DType, bits: int | None) -> Array:
    """The first `count` elements, as a view where they are stored plainly."""
    if dtype == STRING:
        return _strings(raw, count)
    size = -(-count * (bits or 8 * dtype.itemsize) // 8)
    if len(raw) < size:
        raise ModelError(f"its {count} elements take {size} bytes, but its buffer has {len(raw)}")
    if bits:
        # Each element goes to the top of its own byte, and comes down again with its sign.
        lifted = raw[:size, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        return (lifted.view(dtype) >> (8 - bits)).ravel()[:count]
    return raw[:size] != 0 if dtype == BOOL else np.require(raw[:size].view(dtype), requirements="A")


def _strings(raw: Array, count: int) -> Array:
    stored, *offsets = elements(raw, count + 2, np.dtype(np.int32), None).tolist()
    if stored != count or offsets != sorted(offsets) or offsets[0] < 0 or offsets[-1] > len(raw):
        raise ModelError(f"its buffer does not hold {count} strings")
    allowance().arrays.spend(len(raw))
    texts = (raw[start:end].tobytes().decode(errors="surrogateescape") for start, end in pairwise(offsets))
    return np.fromiter(texts, object, count)


def sparse_positions(sparsity: Table, shape: tuple[int, ...]) -> Array:
    """Where each stored element of a sparse tensor belongs, as a flat index.

    The tensor is a tree with a level for each axis, then one for each axis that is cut into blocks. A dense level
    lists all the children of each node, a compressed one only some.
    """
    order, blocked = sparsity.vector(0, np.int32).tolist(), sparsity.vector(1, np.int32).tolist()
    levels, rank = sparsity.tables(2), len(shape)
    if sorted(order) != list(range(len(levels))) or len(levels) != rank + len(set(blocked) & set(range(rank))):
        raise ModelError("its sparse layout does not fit its rank")
    blocks = [levels[order.index(axis)].scalar(1, np.int32) for axis in range(rank, len(levels))]
    lengths = [*shape, *blocks]
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for axis, block in zip(blocked, blocks, strict=True):
        if block < 1 or shape[axis] % block:
            raise ModelError(f"blocks of {block} do not divide its axis {axis}")
        strides.append(strides[axis])
        lengths[axis], strides[axis] = shape[axis] // block, strides[axis] * block

    positions = np.zeros(1, np.int64)
    for axis, level in zip(order, levels):
        if level.scalar(0, np.int8) == 0:
            positions = (positions[:, None] + np.arange(lengths[axis]) * strides[axis]).ravel()
            continue
        segments, indices = index_vector(level, 2), index_vector(level, 4)
        counts = np.diff(segments)
        if len(segments) != len(positions) + 1 or (counts < 0).any() or counts.sum() != len(indices):
            raise ModelError("its sparse segments do not fit its indices")
        if ((indices < 0) | (indices >= lengths[axis])).any():
            raise ModelError("a sparse index lies outside it")
        positions = np.repeat(positions, counts) + indices * strides[axis]
    return positions


def index_vector(level: Table, slot: int) -> Array:
    dtype, vector = _INDEX_TYPES.get(level.scalar(slot, np.uint8)), level.table(slot + 1)
    if dtype is None or vector is None:
        raise ModelError("a compressed axis of it has no indices")
    return vector.vector(0, dtype).astype(np.int64)
