"""Which tensors of an ONNX file are weights: initializers and the values of Constant nodes, wherever they stand."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import numpy as np

from sporeling.formats.onnx.messages import AttributeProto
from sporeling.formats.onnx.nodes import Block, SourceNode
from sporeling.formats.onnx.tensors import Tensors
from sporeling.formats.weights import StoredWeights
from sporeling.graph.types import FLOAT32, INT64

# By the name of a Constant's attribute: its type, its field, and the element type unless the field holds a tensor.
_FORMS = {
    "value": (AttributeProto.TENSOR, "t", None),
    "sparse_value": (AttributeProto.SPARSE_TENSOR, "sparse_tensor", None),
    "value_float": (AttributeProto.FLOAT, "f", FLOAT32),
    "value_floats": (AttributeProto.FLOATS, "floats", FLOAT32),
    "value_int": (AttributeProto.INT, "i", INT64),
    "value_ints": (AttributeProto.INTS, "ints", INT64),
}


def declare_weights(weights: StoredWeights, tensors: Tensors, outermost: Iterable[Block]) -> None:
    """The key of an initializer is `(block, name)`, and that of a Constant is its node."""
    blocks = list(outermost)
    for block in blocks:  # which grows: outer graphs have the first claim to a name
        for name, tensor in block.stored.items():
            weights.declare((block, name), name, partial(tensors.array, tensor))
        for node in block.nodes:
            blocks += node.blocks.values()
            if node.operator == "Constant" and len(node.attributes) == len(node.outputs) == 1 and node.outputs[0]:
                _declare_constant(weights, tensors, node)


def _declare_constant(weights: StoredWeights, tensors: Tensors, node: SourceNode) -> None:
    (attribute,) = node.attributes.values()
    kind, field, dtype = _FORMS.get(attribute.name, (None, "", None))
    if attribute.type == kind and not attribute.ref_attr_name and not any(node.inputs):
        stored = getattr(attribute, field)
        decode = partial(tensors.array, stored) if dtype is None else partial(np.array, stored, dtype)
        weights.declare(node, node.outputs[0], decode)
