"""Operators for which the user has a kernel. It takes and gives tensors as the file stores them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sporeling.errors import UnsupportedError
from sporeling.formats.tflite.custom_options import flex_map
from sporeling.formats.tflite.file import Operator
from sporeling.formats.tflite.table import TABLE, Row
from sporeling.graph import Value
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.custom import Kernel, apply_kernel


def kernel_row(kernel: Kernel, op: Operator, apply_row: Callable[..., list[Value]]) -> Row:
    own = TABLE.get(op.kind)
    if own is not None and (own.scoped or own.updates):
        raise UnsupportedError("a kernel cannot stand for an operator that has subgraphs or state")
    attributes = (own.options(op) if own else {}) | _custom_attributes(op.custom_options)

    def translate(b: GraphBuilder, op: Operator, *inputs: Value | None) -> list[Value]:
        def built_in() -> list[Value]:
            assert own is not None
            own.check_inputs(inputs)
            return apply_row(b, own, op, [x for x in inputs if x is not None], op.outputs)

        return apply_kernel(b, op.kind, kernel, inputs, attributes, built_in if own else None)

    return Row(translate, raw=True)


def _custom_attributes(stored: bytes) -> dict[str, Any]:
    """Bytes that are no FlexBuffer map are the attribute "options"."""
    entries = flex_map(stored) if stored else {}
    return {"options": stored} if entries is None else entries
