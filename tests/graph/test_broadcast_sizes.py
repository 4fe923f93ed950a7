"""The sizes that a cautious builder gives to operands that broadcast."""

from itertools import product

import numpy as np

from sporeling.graph import TensorType
from sporeling.graph.dims import symbol
from sporeling.graph.types import FLOAT32
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.interpret import interpret


def test_layers_that_add_the_same_operands_again_keep_their_size():
    b = GraphBuilder(cautious=True)
    x, *others = (b.input(TensorType(FLOAT32, (symbol(),))) for _ in range(3))
    shapes = set()
    for _ in range(4):
        for other in others:
            x = b.map("add", other, x)
        shapes.add(x.shape)
    assert len(shapes) == 1
    graph = b.finish([x])
    for lengths in product((1, 5), repeat=3):
        first, second, third = (np.arange(1, length + 1, dtype=np.float32) for length in lengths)
        np.testing.assert_array_equal(interpret(graph, [first, second, third])[0], first + 4 * (second + third))
