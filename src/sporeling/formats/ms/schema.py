"""The tables, enums and primitives of the `.ms` format, read by name as `schema.json` describes them."""

from __future__ import annotations

import json
from importlib.resources import files
from typing import Any

import numpy as np

from sporeling.errors import ModelError
from sporeling.formats.dtypes import DTypeTable
from sporeling.formats.flatbuffer import Table, copied
from sporeling.graph import Array, DType
from sporeling.graph.types import STRING

_SCHEMA = json.loads(files(__package__).joinpath("schema.json").read_bytes())

ENUMS = {kind: {n: name.upper() for name, n in enum["values"].items()} for kind, enum in _SCHEMA["enums"].items()}
PRIMITIVES: dict[int, str] = {primitive["id"]: name for name, primitive in _SCHEMA["primitives"].items()}
FIELDS: dict[str, dict[str, dict[str, Any]]] = {
    name: {field["name"]: field for field in fields}
    for name, fields in (_SCHEMA["tables"] | {name: p["fields"] for name, p in _SCHEMA["primitives"].items()}).items()
}

TENSOR_LIST = 17
_NUMBERS = {30: "?", 31: "i4", 32: "i1", 33: "i2", 34: "i4", 35: "i8", 36: "u4", 37: "u1", 38: "u2", 39: "u4", 40: "u8"}
_FLOATS = {41: "f4", 42: "f2", 43: "f4", 44: "f8", 45: "bfloat16", 47: "c8"}
DTYPES = DTypeTable({12: STRING, **_NUMBERS, **_FLOATS})


def dtype_of(type_id: int) -> DType:
    if type_id not in DTYPES:
        raise ModelError(f"{type_id} is not the number of an element type")
    return DTYPES[type_id]


class Record:
    """A table of the file, with the name of its type."""

    def __init__(self, kind: str, table: Table) -> None:
        self.kind, self.table = kind, table

    def __getitem__(self, name: str) -> Any:
        field = FIELDS[self.kind][name]
        slot, type_ = field["slot"], field["type"].strip("[]")
        is_vector = type_ != field["type"]
        if type_ == "string":
            return self.table.text(slot)
        if type_ not in FIELDS:
            return self.table.vector(slot, type_) if is_vector else self.table.scalar(slot, type_, field["default"])
        if is_vector:
            return [Record(type_, table) for table in self.table.tables(slot)]
        inner = self.table.table(slot)
        return inner and Record(type_, inner)

    def has(self, name: str) -> bool:
        return self.table.has(FIELDS[self.kind][name]["slot"])

    def count(self, name: str) -> int:
        return self.table.count(FIELDS[self.kind][name]["slot"])

    def column(self, name: str, inner_name: str) -> Array:
        """One scalar of every table in the vector `name`."""
        field = FIELDS[self.kind][name]
        inner = FIELDS[field["type"].strip("[]")][inner_name]
        return self.table.column(field["slot"], inner["slot"], inner["type"], inner["default"])


def primitive_of(node: Record) -> tuple[str, dict[str, Any]]:
    """The name of a node's primitive and its attributes, without the vectors and texts that are absent."""
    union = node["primitive"]
    if union is None:
        raise ModelError(f"node {node['name']!r} has no primitive")
    kind = PRIMITIVES.get(union["value_type"], f"primitive {union['value_type']}")
    fields, table = FIELDS.get(kind, {}), union.table.table(FIELDS["Primitive"]["value"]["slot"])
    attributes = {name: field["default"] for name, field in fields.items() if field["default"] is not None}
    if table is not None:
        record = Record(kind, table)
        attributes |= {name: _plain(record[name]) for name in fields if record.has(name)}
    return kind, attributes


def _plain(item: Any) -> Any:
    if isinstance(item, Record):
        return (item["name"], copied(item["data"])) if item.kind == "Attribute" else _plain(item["data"])
    if isinstance(item, np.ndarray):
        return tuple(copied(item) if item.dtype == np.uint8 else item.tolist())
    return tuple(map(_plain, item)) if isinstance(item, list) else item
