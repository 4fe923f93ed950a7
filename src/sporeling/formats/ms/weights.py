"""Turns stored bytes into arrays: plain, text, compressed and quantised."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sporeling import limits
from sporeling.errors import ModelError
from sporeling.formats.ms import compression
from sporeling.graph import Array, DType
from sporeling.graph.types import BOOL, STRING


@dataclass(frozen=True)
class Levels:
    """The real value of level q is `(q - zero) * scale + shift`. Each has one entry, or one for each channel."""

    scale: Array
    zero: Array
    shift: Array
    bits: int = 8

    @classmethod
    def corrected(cls, scale: Array, zero: Array, variance: Array, mean: Array, bits: Array) -> Levels:
        """From the stored parameters. The corrections count only where each channel has its own."""
        if len(scale) == 1:
            return cls(scale, zero, np.zeros_like(mean), int(bits[0]))
        with np.errstate(all="ignore"):
            return cls(scale * np.where((variance < 0) | (variance > 10), 1, variance), zero, mean, int(bits[0]))

    def shaped_for(self, q: Array, axis: int) -> Levels:
        """The files do not store the axis: if the likely one has the wrong length, the first that fits is taken."""
        count = len(self.scale)
        fitting = [other for other in (axis, *range(q.ndim)) if -q.ndim <= other < q.ndim and q.shape[other] == count]
        if count > 1 and not fitting:
            raise ModelError(f"{count} sets of quantisation parameters fit no axis of {list(q.shape)}")
        shape = (count,) + (1,) * (q.ndim - 1 - fitting[0] % q.ndim) if count > 1 else ()
        return Levels(self.scale.reshape(shape), self.zero.reshape(shape), self.shift.reshape(shape), self.bits)

    def dequantize(self, q: Array, axis: int) -> Array:
        shaped = self.shaped_for(q, axis)
        with np.errstate(all="ignore"):
            real = np.subtract(q, shaped.zero, dtype=np.float32)
            real *= shaped.scale.astype(np.float32)
            real += shaped.shift
        return np.asarray(real)


def channel_axis(kind: str, attributes: Mapping[str, Any], position: int, gathered: Any) -> int:
    """The axis along which a weight, as that input of a node, has one set of parameters for each channel.

    `gathered` is the node's third input, where that is a constant.
    """
    if kind == "MatMulFusion" and position < 2:
        return (-1 if attributes.get("transpose_a") else -2, -2 if attributes.get("transpose_b") else -1)[position]
    if kind == "Gather" and np.asarray(gathered).dtype.kind == "i":
        return int(np.sum(gathered))
    if kind == "QuantDTypeCast":
        return int(attributes["axis"])
    return -1 if kind == "Conv2dTransposeFusion" else 0


def decode(
    data: Array, dtype: DType, shape: tuple[int, ...], scheme: str = "NONE", levels: Levels | None = None
) -> Array:
    """`scheme` is a `WeightQuantCompressType`, or HUFFMAN. Data that is not compressed is not copied."""
    limits.expect_possible(shape, dtype)
    if min(shape, default=0) < 0:
        raise ModelError(f"a constant cannot have the shape {list(shape)}")
    count = math.prod(shape)
    if dtype == STRING:
        texts = _strings(data)
        return texts.reshape(shape) if len(texts) == count else texts
    bits = levels.bits if levels else 8
    if scheme in ("NONE", "BITPACKING"):
        if len(data) == count * dtype.itemsize and (scheme == "NONE" or bits % 8 == 0):
            return (data != 0 if dtype == BOOL else data.view(dtype)).reshape(shape)
        if bits % 8 == 0 or dtype.kind != "i":
            raise ModelError(f"{dtype}{list(shape)} needs {count * dtype.itemsize} bytes, got {len(data)}")
    limits.expect_modest(shape, np.int64, len(data))  # the decoders work in those
    return _decompress(data, count, dtype, scheme, levels).reshape(shape)


def _decompress(data: Array, count: int, dtype: DType, scheme: str, levels: Levels | None) -> Array:
    if scheme == "HUFFMAN":
        return compression.huffman(data, count)
    if scheme.startswith("FSE"):
        return compression.finite_state(data, count, "<i4" if scheme == "FSE_INT" else "<f4")
    if levels is None or not 1 <= levels.bits <= 16 or dtype.kind != "i":
        raise ModelError(f"{scheme} compression needs integers with quantisation parameters of 1 to 16 bits")
    if scheme == "SPARSE":
        return compression.sparse(data, count, levels.bits, levels.zero).astype(dtype)
    decode = compression.indexed if scheme == "INDEXING" else compression.bit_packed
    return decode(data, count, levels.bits).astype(dtype)


def _strings(data: Array) -> Array:
    limits.allowance().arrays.spend(len(data))
    raw = data.tobytes()
    count = int.from_bytes(raw[:4], "little")
    offsets = np.frombuffer(raw, "<u4", count + 1, 4).tolist() if 4 * count + 8 <= len(raw) else []
    if raw and (not offsets or offsets != sorted(offsets) or offsets[-1] > len(raw)):
        raise ModelError(f"the offsets of {count} strings do not fit their {len(raw)} bytes")
    return np.array([raw[a:b].decode(errors="surrogateescape") for a, b in itertools.pairwise(offsets)], object)
