"""A file whose sizes make no sense is refused, and takes little memory."""

import tracemalloc

import numpy as np
import pytest
from onnx import helper, numpy_helper

import sporeling
from tests.formats.tflite.nets import single
from tests.formats.tflite.test_state import lstm_step
from tests.formats.tflite.test_weights import sparse_net
from tests.onnx.models import ML, Fixed, f32, i64, one_node, parsed
from tests.onnx.test_classical import MARGINS, X, votes

pytestmark = pytest.mark.filterwarnings("error")


def resized(net, place, shape):
    net.graph.tensors[place].shape = shape
    return net.serialize()


def sparse_initializer():
    model = parsed("g (float x) => (y) { y = Add(x, w) }")
    parts = numpy_helper.from_array(f32([7]), "w"), numpy_helper.from_array(i64([1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2**15, 2**15]))
    return model.SerializeToString()


VAST = {
    "sparse initialiser": sparse_initializer,
    "sparse weights": lambda: resized(sparse_net((1, 1))[0], 1, [4, 2**28]),
    "variable": lambda: resized(lstm_step(), -1, [2**28, 4]),
    "list of sizes": lambda: resized(single("RESHAPE", [X, np.int32([36])]), -1, [2**30]),
    "targets": lambda: one_node(
        "TreeEnsembleRegressor", [X], domain=ML, n_targets=2**25, **votes("target", [0] * 5, MARGINS)
    )[0],
    "mel bands": lambda: one_node("MelWeightMatrix", [*map(Fixed, (2**14, 2**15, 8000, f32(0), f32(99)))])[0],
}


@pytest.mark.parametrize("name", VAST)
def test_a_vast_size_is_refused_before_it_is_allocated(name):
    content = VAST[name]()
    tracemalloc.start()
    try:
        with pytest.raises(sporeling.ModelError, match=r"would take \d+ bytes|at most \d+ sizes"):
            sporeling.Session(content)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
