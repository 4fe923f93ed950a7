"""Writes `.ms` files with the flatbuffers library, and runs them."""

import flatbuffers
import numpy as np

import sporeling
from sporeling.formats.ms.schema import DTYPES, ENUMS, FIELDS, PRIMITIVES

TYPE_IDS = {dtype: number for number, dtype in DTYPES.items()}
_PRIMITIVE_IDS = {name: number for number, name in PRIMITIVES.items()}


def write_table(builder, kind, values):
    if kind == "Primitive":
        name, attributes = values
        inner = write_table(builder, name, attributes)
        builder.StartObject(2)
        builder.PrependUint8Slot(0, _PRIMITIVE_IDS.get(name, name), 0)
        builder.PrependUOffsetTRelativeSlot(1, inner, 0)
        return builder.EndObject()
    values = {"data": values} if kind in ("Vec", "Vec2D") else values
    fields = [(FIELDS[kind][name], value) for name, value in values.items()]
    offsets = [_outside(builder, field["type"], value) for field, value in fields]
    builder.StartObject(len(FIELDS.get(kind, ())))
    for (field, value), offset in zip(fields, offsets):
        if offset is not None:
            builder.PrependUOffsetTRelativeSlot(field["slot"], offset, 0)
            continue
        if isinstance(value, str):
            value = next(number for number, name in ENUMS[field["enum"]].items() if name == value.upper())
        getattr(builder, f"Prepend{field['type'].title()}Slot")(field["slot"], value, None)
    return builder.EndObject()


def _outside(builder, type_, value):
    """The offset of what is not stored in its table; None for a scalar."""
    item = type_.strip("[]")
    if type_ == "string":
        return builder.CreateString(value)
    if item not in FIELDS:
        return None if item == type_ else builder.CreateNumpyVector(np.array(value, item).ravel())
    if item == type_:
        return write_table(builder, item, value)
    offsets = [write_table(builder, item, part) for part in value]
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()


def narrowed(value):
    """Python numbers as the 32-bit arrays that the converter writes."""
    array = np.asarray(value)
    if array.dtype.kind == "U":
        return array.astype(object)
    return array if isinstance(value, np.ndarray) else array.astype({"i": "i4", "f": "f4", "b": "?"}[array.dtype.kind])


def _bytes(array):
    if array.dtype != object:
        return np.frombuffer(array.tobytes(), np.uint8)
    texts = [text.encode() for text in array.flat]
    offsets = np.cumsum([4 * (len(texts) + 2), *map(len, texts)])
    return np.frombuffer(np.int32([len(texts), *offsets]).tobytes() + b"".join(texts), np.uint8)


class File:
    """Tensors are their numbers. Nodes go into the subgraph that was begun last, or entered again."""

    def __init__(self):
        self.tensors, self.nodes, self.graphs = [], [], []
        self.begin()

    def begin(self):
        self.graph = {"name": f"g{len(self.graphs)}", "inputIndices": [], "outputIndices": [], "nodeIndices": []}
        self.graphs.append(self.graph)

    def tensor(self, dtype="f4", **fields):
        base = {"name": f"t{len(self.tensors)}", "nodeType": 2, "format": 1, "dataType": TYPE_IDS[np.dtype(dtype)]}
        self.tensors.append(base | fields)
        return len(self.tensors) - 1

    def input(self, shape, dtype="f4", **fields):
        self.graph["inputIndices"].append(self.tensor(dtype, dims=shape, **fields))
        return self.graph["inputIndices"][-1]

    def constant(self, value, **fields):
        array = narrowed(value)
        return self.tensor(array.dtype, **{"nodeType": 0, "dims": array.shape, "data": _bytes(array)} | fields)

    def node(self, kind, *inputs, outputs=1, **attributes):
        results = [self.tensor() for _ in range(outputs)] if isinstance(outputs, int) else outputs
        self.graph["nodeIndices"].append(len(self.nodes))
        node = {"name": f"n{len(self.nodes)}", "primitive": (kind, attributes)}
        self.nodes.append(node | {"inputIndex": inputs, "outputIndex": results})
        return results[0] if outputs == 1 else results

    def give(self, *outputs):
        self.graph["outputIndices"] = outputs

    def closure(self, graph, *arguments):
        return self.node("PartialFusion", *arguments, sub_graph_index=graph)

    def call(self, closure, tail=False, outputs=1):
        return self.node("Call", closure, is_tail_call=tail, outputs=outputs)

    def to_bytes(self, identifier=b"MSL2", **fields):
        builder, main = flatbuffers.Builder(), self.graphs[0]
        graphs = [graph | {"tensorIndices": range(len(self.tensors))} for graph in self.graphs]
        root = {"inputIndex": main["inputIndices"], "outputIndex": main["outputIndices"], "subGraph": graphs}
        root |= {"nodes": self.nodes, "allTensors": self.tensors}
        builder.Finish(write_table(builder, "MetaGraph", root | fields), identifier)
        return bytes(builder.Output())

    def run(self, *arrays, native=False):
        session = sporeling.Session(self.to_bytes())
        outputs = list(session.run([narrowed(array) for array in arrays]).values())
        if native:
            assert_native(session)
        return outputs


def assert_native(session):
    assert [step for step in session.plan.steps if step.device != "cpu"] == []


def one_node(kind, first, *others, outputs=1, **attributes):
    """A file whose only node takes an input like `first`, and the others as constants."""
    file, first = File(), narrowed(first)
    inputs = [file.input(first.shape, first.dtype), *map(file.constant, others)]
    file.give(*file.node(kind, *inputs, outputs=[file.tensor() for _ in range(outputs)], **attributes))
    return file
