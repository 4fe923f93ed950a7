"""MindIR's operators that cut a tensor into a tuple."""

import numpy as np
import pytest

from sporeling import UnsupportedError
from sporeling.formats.mindir.operators import OPERATORS
from sporeling.ops.builder import GraphBuilder


def cut(kind, length, *arguments):
    b = GraphBuilder()
    return [part.data.tolist() for part in OPERATORS[kind].convert(b, b.constant(np.arange(length)), *arguments)]


def test_a_tuple_holds_every_element():
    assert cut("TensorToTuple", 3) == [0, 1, 2]
    assert cut("SplitTensor", 5, 2) == [[0, 1], [2, 3], [4]]


@pytest.mark.parametrize(("kind", "arguments"), [("TensorToTuple", ()), ("SplitTensor", (1,))])
def test_a_tuple_that_is_too_long_is_refused_and_not_cut_short(kind, arguments):
    with pytest.raises(UnsupportedError, match="5000 tensors, more than 4096"):
        cut(kind, 5000, *arguments)
