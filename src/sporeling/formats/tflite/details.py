"""Tensors and operators as LiteRT's `Interpreter` describes them."""

from __future__ import annotations

from typing import Any

import numpy as np

from sporeling.formats.flatbuffer import Table
from sporeling.formats.tflite.buffers import index_vector
from sporeling.formats.tflite.file import BLOCKWISE, NO_FIELDS, Operator, Tensor
from sporeling.formats.tflite.schema import DTYPES
from sporeling.graph import Array


def tensor_details(tensor: Tensor, shape: tuple[int, ...]) -> dict[str, Any]:
    table = tensor._table
    quantization = table.table(4) or NO_FIELDS
    scales, zeros = quantization.vector(2, np.float32).copy(), _ints(quantization.vector(3, np.int64))
    blocks = quantization.table(5) if quantization.scalar(4, np.uint8) == BLOCKWISE else None
    sparsity = table.table(6)
    return {
        "name": table.text(3),
        "index": tensor.index,
        "shape": _ints(shape),
        "shape_signature": _ints(table.vector(7, np.int32).tolist() or shape),
        "dtype": _class_of(tensor),
        "quantization": (scales.item(), zeros.item() if len(zeros) == 1 else 0) if len(scales) == 1 else (0.0, 0),
        "quantization_parameters": {
            "scales": scales,
            "zero_points": np.resize(zeros, len(scales)),
            "quantized_dimension": quantization.scalar(6, np.int32) if len(scales) else 0,
            "block_size": blocks.scalar(2, np.int32) if blocks else 0,
        },
        "sparsity_parameters": _sparsity(sparsity) if sparsity else {},
    }


def operator_details(op: Operator, index: int) -> dict[str, Any]:
    return {
        "index": index,
        "op_name": op.kind,
        "inputs": _ints([tensor.index if tensor else -1 for tensor in op.inputs]),
        "outputs": _ints([tensor.index for tensor in op.outputs]),
        "operand_types": [_class_of(tensor) for tensor in op.inputs if tensor],
        "result_types": list(map(_class_of, op.outputs)),
    }


def _class_of(tensor: Tensor) -> type:
    if tensor._code not in DTYPES:
        return np.object_
    return np.bytes_ if tensor.dtype.hasobject else tensor.dtype.type


def _sparsity(table: Table) -> dict[str, Any]:
    def level(table: Table) -> dict[str, Any]:
        if table.scalar(0, np.int8) == 0:
            return {"format": 0, "dense_size": table.scalar(1, np.int32)}
        segments, indices = (_ints(index_vector(table, slot)) for slot in (2, 4))
        return {"format": 1, "array_segments": segments, "array_indices": indices}

    order, blocked = (_ints(table.vector(slot, np.int32)) for slot in (0, 1))
    return {"traversal_order": order, "block_map": blocked, "dim_metadata": list(map(level, table.tables(2)))}


def _ints(items: Any) -> Array:
    return np.array(items, np.int32)
