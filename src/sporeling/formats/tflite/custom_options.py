"""The bytes that a custom operator keeps its options in."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from sporeling.errors import ModelError
from sporeling.formats.tflite.file import Operator


def packed_options(op: Operator, count: int) -> list[int]:
    """MediaPipe's operators store a C struct of `count` integers. The first is the padding, counted from 1."""
    padding, *others = np.frombuffer(op.custom_options, np.int32, count).tolist()
    return [padding - 1, *others]


def named_options(op: Operator) -> dict[str, Any]:
    """The numbers and lists of numbers in a FlexBuffer map, as floats."""
    if (entries := flex_map(op.custom_options)) is None:
        raise ModelError("its options are not a FlexBuffer map")
    numbers = {key: float(item) for key, item in entries.items() if isinstance(item, int | float)}
    return numbers | {key: list(map(float, item)) for key, item in entries.items() if isinstance(item, list)}


def flex_map(stored: bytes) -> dict[str, Any] | None:
    """The entries of a FlexBuffer map, if the bytes are one."""
    left = len(stored)  # offsets may be shared, so that a few bytes stand for a vast tree

    def decoded(item: Any) -> Any:
        nonlocal left
        if (left := left - 1) < 0:
            raise ValueError
        if item.IsMap:
            entries = item.AsMap
            return {entries.Keys[i].AsKey: decoded(entries.Values[i]) for i in range(len(entries))}
        for form in ("Vector", "TypedVector", "FixedTypedVector"):
            if getattr(item, f"Is{form}"):
                items = getattr(item, f"As{form}")
                return [decoded(items[i]) for i in range(len(items))]
        return bytes(item.AsBlob) if item.IsBlob else item.Value

    try:
        root = flexbuffers.GetRoot(stored)
        return decoded(root) if root.IsMap else None
    except (LookupError, RecursionError, TypeError, ValueError, struct.error):
        return None
