"""Parses a model without copying its weights: they are cut out of the protobuf before the library sees it."""

from __future__ import annotations

from google.protobuf.message import DecodeError

from sporeling.errors import ModelError
from sporeling.formats.onnx.messages import ModelProto, StringStringEntryProto, TensorProto
from sporeling.formats.protobuf import SIZED, walk
from sporeling.limits import expect_few_nodes

_SMALL = 2048  # bytes; shorter fields are left to the library
_DEEPEST = 100  # protobuf's own limit

# The fields that lead to tensors, as message: {field number: message}.
_PATHS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
_RAW_FIELDS = (TensorProto.RAW_DATA_FIELD_NUMBER, TensorProto.FLOAT_DATA_FIELD_NUMBER)  # packed floats are raw too


def parse(data: memoryview) -> ModelProto:
    """Large tensors come back as external data with no location, whose offsets point into `data`."""
    try:
        model = ModelProto.FromString(_without_weights(data, 0, len(data), "model", 0))
    except (DecodeError, ModelError) as error:
        raise ModelError(f"the file is damaged, or is no ONNX, .ms, MindIR or TFLite model: {error}") from error
    if not model.HasField("graph"):
        raise ModelError("the file holds no graph: it is no ONNX, .ms, MindIR or TFLite model")
    return model


def _without_weights(data: memoryview, start: int, end: int, message: str, depth: int) -> bytes:
    if depth > _DEEPEST:
        raise DecodeError("graphs are nested too deeply")
    fields = ((number, *places) for number, kind, *places in walk(data, start, end) if kind == SIZED)
    if message == "tensor":
        raw = [field for field in fields if field[0] in _RAW_FIELDS]
        if len(raw) != 1:
            return bytes(data[start:end])
        _, head, first, last = raw[0]
        return b"".join([data[start:head], data[last:end], _reference(first, last - first)])
    pieces: list[bytes | memoryview] = []
    nodes = 0
    for number, head, first, last in fields:
        if _PATHS[message].get(number) == "node":
            expect_few_nodes(nodes := nodes + 1)
        if last - first >= _SMALL and number in _PATHS[message]:
            inner = _without_weights(data, first, last, _PATHS[message][number], depth + 1)
            pieces += [data[start:head], _encode(number << 3 | SIZED), _encode(len(inner)), inner]
            start = last
    return b"".join([*pieces, data[start:end]])


def _reference(offset: int, length: int) -> bytes:
    place = {"location": "", "offset": str(offset), "length": str(length)}
    entries = [StringStringEntryProto(key=key, value=value) for key, value in place.items()]
    return TensorProto(data_location=TensorProto.EXTERNAL, external_data=entries).SerializeToString()


def _encode(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode(value >> 7)
