"""Small `.ms`, MindIR and TFLite files that ask for a great deal. Each function gives a file's bytes."""

import struct
from itertools import pairwise

import numpy as np

from fuzz.files.trees import sized, varint
from sporeling.formats.flatbuffer import Table
from sporeling.formats.ms.schema import FIELDS
from tests.formats.tflite import test_state
from tests.formats.tflite.nets import Net, const, floats, ints, options, schema, single, state
from tests.ms.test_weights import bits_of
from tests.ms.writer import File, one_node

X = np.ones(1, np.float32)


def repeated(content, table, slot, count):
    """The vector of tables in `slot` now lists its first one `count` times."""
    size = 4 + 4 * count
    data = bytearray(content)
    first = table.tables(slot)[0]._start
    # Offsets only lead forwards, so the old file follows the new vector as a copy.
    struct.pack_into("<I", data, table._field(slot), len(data) - table._field(slot))
    offsets = size + first - 4 - 4 * np.arange(count)
    return bytes(data) + struct.pack("<I", count) + offsets.astype("<u4").tobytes() + content


def ms_repeated(file, field, count):
    content = file.to_bytes()
    return repeated(content, Table.root(memoryview(content)), FIELDS["MetaGraph"][field]["slot"], count)


def ms_many_nodes():
    return ms_repeated(one_node("Abs", X), "nodes", 3_000_000)


def ms_aliased_nodes():
    file = one_node("Concat", X)
    file.nodes[0]["inputIndex"] = [0] * 50_000
    return ms_repeated(file, "nodes", 50_000)


def ms_aliased_names():
    file = one_node("Abs", X)
    file.nodes[0]["name"] = "n" * 200_000
    return ms_repeated(file, "nodes", 50_000)


def ms_node_listed_often():
    file = one_node("Abs", X)
    file.graph["nodeIndices"] = [0] * 3_000_000
    return file.to_bytes()


def ms_inflating(count, elements, **fields):
    file = File()
    weights = [file.tensor(nodeType=0, dims=[elements], **fields) for _ in range(count)]
    file.give(file.node("AddN", file.input([1]), *weights))
    return file.to_bytes()


def ms_entropy_coded(count=200, elements=2**24):
    """One symbol, which takes no bits."""
    data = np.frombuffer(struct.pack("<HHI2I2fQB", 1, 5, 1, 32, 0, 1, 0, 0, 64), np.uint8)
    return ms_inflating(count, elements, data=data, weightQuantCompressType="FSE")


def ms_one_entropy_coded():
    return ms_entropy_coded(1, 2**31 - 1)


def ms_indexed():
    fields = {"weightQuantCompressType": "INDEXING", "quantParams": [{"scale": 1.0}], "dtype": "i1"}
    return ms_inflating(200, 2**24, data=bits_of((1, 8), (3, 8)), **fields)


def ms_many_parts():
    file = File()
    file.give(file.node("Split", file.input([2**30]), output_num=2**30))
    return file.to_bytes()


def ms_high_rank():
    file = File()
    file.give(file.node("Abs", file.input([1] * 100_000)))
    return file.to_bytes()


def ms_calls(depth, next_argument):
    """Each subgraph calls the next one twice."""
    file = File()
    for n in range(depth):
        x = file.input([1])
        first, second = (file.call(file.closure(n + 1, next_argument(file, x, side))) for side in (0, 1))
        file.give(file.node("AddFusion", first, second))
        file.begin()
    file.give(file.node("ReduceFusion", file.input([1]), file.constant([0]), keep_dims=True))
    return file.to_bytes(subGraph=file.graphs)


def ms_deep_calls():
    return ms_calls(1500, lambda file, x, side: x)


def ms_calls_of_every_shape():
    return ms_calls(30, lambda file, x, side: file.node("Concat", x, x, *[file.constant(X)] * side))


def mindir(*nodes):
    """Each node is its output, its operator and its inputs. The model takes `x`, and gives the last output."""
    port = sized(1, "x") + sized(2, varint(1 << 3) + varint(1) + varint(2 << 3) + varint(1))
    listed = (sized(2, y) + sized(4, kind) + b"".join(sized(1, x) for x in inputs) for y, kind, *inputs in nodes)
    graph = b"".join(sized(1, node) for node in listed) + sized(5, port) + sized(6, sized(1, nodes[-1][0]))
    return sized(1, "0.1.1") + sized(7, graph)


def mindir_many_nodes():
    return sized(1, "0.1.1") + sized(7, sized(1, b"") * 20_000_000)


def mindir_tuples(count=60, width=2):
    names = ["x", *map(str, range(count))]
    return mindir(*((new, "MakeTuple", *[old] * width) for old, new in pairwise(names)))


def mindir_deep_tuples():
    return mindir_tuples(5000, 1)


def mindir_deep_attribute():
    attribute = b""
    for _ in range(3000):
        attribute = varint(16 << 3) + varint(20) + sized(17, attribute)
    return sized(1, "0.1.1") + sized(7, sized(8, attribute))


def tflite_aliased_operators():
    net = single("CONCATENATION", [X], options("Concatenation"))
    net.graph.operators[0].inputs = np.zeros(50_000, np.int32)
    content = net.serialize()
    return repeated(content, Table.root(memoryview(content)).tables(2)[0], 3, 50_000)


def tflite_aliased_metadata():
    net = single("NEG", [X])
    net.model.metadata = [schema.MetadataT("name", net.buffer(b"a" * 2**20))]
    content = net.serialize()
    return repeated(content, Table.root(memoryview(content)), 6, 100_000)


def tflite_aliased_weights():
    net = single("ADD_N", [X, *[const(np.int8([1]))] * 4000])
    shared = net.buffer(bytes(2**20))
    for tensor in net.graph.tensors[2:]:
        tensor.buffer, tensor.type, tensor.shape = shared, schema.TensorType.INT4, [2**21]
    return net.serialize()


def tflite_variables():
    net = single("ADD_N", [X, *[state(1)] * 100])
    for tensor in net.graph.tensors[2:]:
        tensor.shape = [2**25]
    return net.serialize()


def tflite_doubling_calls():
    net = graph = Net()
    for _ in range(30):
        inner = net.subgraph()
        call = options("StableHLOComposite", name="next", decompositionSubgraphIndex=inner.index)
        graph.gives(graph.op("STABLEHLO_COMPOSITE", graph.op("STABLEHLO_COMPOSITE", [X], call), call))
        graph = inner
    graph.gives(graph.op("SIN", [X]))
    return net.serialize()


def tflite_endless_initialisation():
    net = Net()
    setup = net.subgraph()
    loop = test_state.countdown(net, lambda body, x: body.op("COS", [x]))
    _, last = setup.op("WHILE", [const(ints(2**31 - 1)), const(floats(2))], loop, [np.int32, np.float32])
    setup.op("ASSIGN_VARIABLE", [test_state.variable(setup), last], None, [])
    net.op("CALL_ONCE", [], options("CallOnce", initSubgraphIndex=setup.index), [])
    return net.gives(test_state.accumulate(net, floats(2))).serialize()
