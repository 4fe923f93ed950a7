"""The precision that a plan reports for a step."""

from __future__ import annotations

from collections.abc import Sequence

from sporeling.graph import Node, TensorType, Value
from sporeling.ops.elementwise import Quantize
from sporeling.ops.low_precision import CompactMatMul, IntegerProduct

_NAMES = {"float16": "fp16", "bfloat16": "bf16", "int8": "int8", "uint8": "int8", "int4": "int4", "uint4": "int4"}


def precision_of(nodes: Sequence[Node]) -> str:
    """That of the weights if the step has a product in few bits, else that of what it stores."""
    for node in nodes:
        if isinstance(node.op, IntegerProduct):
            return "int8"
        if isinstance(node.op, CompactMatMul):
            return _NAMES[node.inputs[1].dtype.name]
    if len(nodes) > 1 and isinstance(nodes[-1].op, Quantize) and any(_has_weights(node) for node in nodes):
        return "fp32"
    return _stored_in(nodes[-1].outputs[0]) if nodes and nodes[-1].outputs else "fp32"


def _has_weights(node: Node) -> bool:
    return node.op.kind in ("Attention", "Conv", "MatMul")


def _stored_in(value: Value) -> str:
    return _NAMES.get(value.dtype.name, "fp32") if isinstance(value.type, TensorType) else "fp32"
