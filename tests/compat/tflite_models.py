"""Small models for the program that is written for LiteRT."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.formats.tflite.nets import Net, T, const, floats, options, out, single, state


def shaped(*shape):
    return [out(np.float32, shape=shape)]


def sign(net, key, inputs, outputs):
    sides = ([schema.TensorMapT(*port) for port in side.items()] for side in (inputs, outputs))
    net.model.signatureDefs = [*(net.model.signatureDefs or []), schema.SignatureDefT(*sides, key, net.index)]


def dense():
    """Tensor 0 is a weight, 1 the input, 2 lies inside, and 3 and 4 are the outputs, in the other order."""
    net = Net()
    weights, x = net.input(const(floats(2, 3))), net.input(floats(1, 3))
    (inner,) = net.op("FULLY_CONNECTED", [x, weights, None], options("FullyConnected"), shaped(1, 2))
    (first,), (second,) = (net.op(kind, [inner], None, shaped(1, 2)) for kind in ("EXP", "NEG"))
    for index in (x, inner, first, second):
        net.graph.tensors[index].shapeSignature = [-1, net.graph.tensors[index].shape[1]]
    sign(net, "serving_default", {"features": x}, {"negative": second, "grown": first})
    return net.gives([second, first])


def quantised():
    weights = const(np.int8([[10, -20, 30], [40, 50, -60]]), scale=[0.5, 0.25], zero=0)
    inputs = [T(np.int8([[1, 2, 3]]), 0.25, -3), weights, None]
    return single("FULLY_CONNECTED", inputs, options("FullyConnected"), [out(np.int8, 0.125, 4, (1, 2))])


def handle(graph):
    return graph.op("VAR_HANDLE", [], options("VarHandle", container="", sharedName="total"), [graph.handle()])[0]


def counter():
    """Two signatures share a variable: one adds to it, the other reads it."""
    net = Net()
    reader, setup = net.subgraph(), net.subgraph()
    setup.op("ASSIGN_VARIABLE", [handle(setup), const(np.float32([10, 20]))], None, [])
    for graph, kind, key in ((net, "ADD", "add"), (reader, "MUL", "scaled")):
        graph.op("CALL_ONCE", [], options("CallOnce", initSubgraphIndex=setup.index), [])
        total, x = handle(graph), graph.input(floats(2))
        old = graph.op("READ_VARIABLE", [total], None, shaped(2))
        new = graph.op(kind, [*old, x], options(kind.title()), shaped(2))
        if key == "add":
            graph.op("ASSIGN_VARIABLE", [total, *new], None, [])
        sign(graph.gives(new), key, {"x": x}, {"total": new[0]})
    return net


def recurrent():
    parts = [const(floats(*shape) / 2) for shape in ((2, 3), (2, 2), (2,))]
    return single("RNN", [floats(1, 3), *parts, state(1, 2)], options("RNN"), shaped(1, 2))


def twins():
    """Its inputs have one name."""
    net = single("SUB", [floats(2), floats(2)], options("Sub"), shaped(2))
    for tensor in net.graph.tensors:
        tensor.name = "same"
    return net


def sparse():
    net = single("DENSIFY", [const(np.float32([[1, 2], [3, 0]]))], None, shaped(2, 2))
    rows = schema.DimensionMetadataT(denseSize=2)
    columns = schema.DimensionMetadataT(1, 0, 1, schema.Int32VectorT([0, 2, 3]), 1, schema.Int32VectorT([0, 1, 0]))
    net.graph.tensors[1].sparsity = schema.SparsityParametersT([0, 1], [], [rows, columns])
    net.graph.tensors[1].buffer = net.buffer(np.float32([1, 2, 3]).tobytes())
    return net


def pick(table):
    return single("GATHER", [table, np.int32([0])], options("Gather"), [out(table.dtype, shape=1)])


MODELS = {
    "dense": dense,
    "quantised": quantised,
    "counter": counter,
    "recurrent": recurrent,
    "twins": twins,
    "sparse": sparse,
    "pick": lambda: pick(floats(3)),
    "words": lambda: pick(np.array(["a", "b"], object)),
    "scalar": lambda: single("NEG", [np.array(1, np.float32)]),
    "where": lambda: single("WHERE", [np.array([True, False, True])], None, [out(np.int64, shape=(1, 1))]),
    "unknown": lambda: single("Sprout", [floats(2)], b"", shaped(2)),
}


def write_models(folder):
    for name, make in MODELS.items():
        (folder / f"{name}.tflite").write_bytes(make().serialize())
    (folder / "junk.tflite").write_bytes(b"this is not a model at all")
