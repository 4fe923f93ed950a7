"""Each format as a tree of dicts, lists, numbers, texts and bytes, and back again. Writing may refuse a number."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import flatbuffers
import numpy as np

from sporeling.formats import protobuf
from sporeling.formats.flatbuffer import Table
from sporeling.formats.mindir import messages
from sporeling.formats.ms.schema import FIELDS, PRIMITIVES, Record

Tree = dict[Any, Any]


class Codec(NamedTuple):
    read: Callable[[bytes], Tree]
    write: Callable[[Tree], bytes]


def _read_ms(content: bytes) -> Tree:
    def tree(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            return item.tobytes() if item.dtype == np.uint8 else item.tolist()
        if not isinstance(item, Record):
            return list(map(tree, item)) if isinstance(item, list) else item
        if item.kind == "Primitive":
            kind, table = PRIMITIVES.get(item["value_type"]), item.table.table(1)
            return {"type": item["value_type"], "fields": tree(Record(kind, table)) if kind and table else {}}
        fields = FIELDS[item.kind]
        return {name: tree(item[name]) for name in fields if item.has(name) or fields[name]["default"] is not None}

    return tree(Record("MetaGraph", Table.root(memoryview(content))))


def _write_ms(root: Tree) -> bytes:
    from tests.ms.writer import write_table

    def plain(item: Any) -> Any:
        if isinstance(item, bytes):
            return np.frombuffer(item, np.uint8)
        if not isinstance(item, dict):
            return list(map(plain, item)) if isinstance(item, list) else item
        if "fields" in item:
            kind = PRIMITIVES.get(item["type"], item["type"])
            return kind, {name: plain(x) for name, x in item["fields"].items() if name in FIELDS.get(kind, ())}
        return plain(item["data"]) if list(item) == ["data"] else {name: plain(x) for name, x in item.items()}

    builder = flatbuffers.Builder()
    builder.Finish(write_table(builder, "MetaGraph", plain(root)), b"MSL2")
    return bytes(builder.Output())


def _read_tflite(content: bytes) -> Tree:
    from ai_edge_litert import schema_py_generated as schema

    def tree(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            return item.tobytes() if item.dtype == np.uint8 else item.tolist()
        if isinstance(item, list):
            return list(map(tree, item))
        if hasattr(item, "Pack"):
            return {name: tree(x) for name, x in vars(item).items() if x is not None} | {"table": type(item)}
        return item.decode(errors="replace") if isinstance(item, bytes) else item

    return tree(schema.ModelT.InitFromPackedBuf(content))


def _write_tflite(root: Tree) -> bytes:
    def table(item: Any) -> Any:
        if isinstance(item, bytes):
            return np.frombuffer(item, np.uint8)
        if not isinstance(item, dict):
            return list(map(table, item)) if isinstance(item, list) else item
        made = item["table"]()
        vars(made).update((name, table(x)) for name, x in item.items())
        return made

    builder = flatbuffers.Builder()
    builder.Finish(table(root).Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _read_onnx(content: bytes) -> Tree:
    import onnx

    def tree(item: Any) -> Any:
        if hasattr(item, "ListFields"):
            return {field.name: tree(x) for field, x in item.ListFields()}
        return item if isinstance(item, int | float | str | bytes) else list(map(tree, item))

    return tree(onnx.ModelProto.FromString(content))


def _write_onnx(root: Tree) -> bytes:
    import onnx

    return bytes(onnx.ModelProto(**root).SerializeToString())


_MINDIR_MESSAGES = {  # by the name of the field that holds them
    **dict.fromkeys(["graph", "functions"], messages.GRAPH),
    **dict.fromkeys(["attribute", "attr_info", "values"], messages.ATTRIBUTE),
    **dict.fromkeys(["parameter", "tensor", "t", "tensors"], messages.TENSOR),
    **dict.fromkeys(["input", "output"], messages.VALUE_INFO),
    "node": messages.NODE,
    "primitives": messages.PRIMITIVE,
    "external_data": messages.EXTERNAL_DATA,
    "quant_params": messages.QUANTIZATION,
}
_MINDIR_FLOATS = {1: np.dtype("f8"), 5: np.dtype("f4")}  # by their kind on the wire


def _read_mindir(content: bytes, fields: dict[str, int] = messages.MODEL) -> Tree:
    """A key is a field's name, number and kind. Every field is a list."""
    data, names, tree = memoryview(content), {number: name for name, number in fields.items()}, {}
    for number, kind, _, start, end in protobuf.walk(data, 0, len(data)):
        name, value = names.get(number, ""), content[start:end]
        if kind == protobuf.VARINT:
            item: Any = protobuf.varint(data, start, end)[0]
        elif kind in _MINDIR_FLOATS:
            item = np.frombuffer(value, _MINDIR_FLOATS[kind]).item()
        elif name in _MINDIR_MESSAGES and (fields is not messages.NODE or name == "attribute"):
            item = _read_mindir(value, _MINDIR_MESSAGES[name])
        else:
            item = value.decode() if name != "raw_data" and value.isascii() else value
        if name:
            tree.setdefault((name, number, kind), []).append(item)
    return tree


def _write_mindir(tree: Tree) -> bytes:
    def field(number: int, kind: int, item: Any) -> bytes:
        if kind == protobuf.VARINT:
            return varint(number << 3) + varint(item)
        if kind in _MINDIR_FLOATS:
            return varint(number << 3 | kind) + np.array(item, _MINDIR_FLOATS[kind]).tobytes()
        return sized(number, _write_mindir(item) if isinstance(item, dict) else item)

    return b"".join(field(number, kind, item) for (_, number, kind), items in tree.items() for item in items)


def varint(number: int) -> bytes:
    number, parts = number % 2**64, bytearray()
    while number >= 0x80:
        parts.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*parts, number])


def sized(number: int, content: bytes | str) -> bytes:
    """A protobuf field that holds a text or a message."""
    content = content.encode() if isinstance(content, str) else content
    return varint(number << 3 | protobuf.SIZED) + varint(len(content)) + content


_ONNX = Codec(_read_onnx, _write_onnx)
CODECS = {
    "ms": Codec(_read_ms, _write_ms),
    "mindir": Codec(_read_mindir, _write_mindir),
    "tflite": Codec(_read_tflite, _write_tflite),
    "onnx": _ONNX,
    "onnx-spec": _ONNX,
}
