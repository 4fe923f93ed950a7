"""Files that must be refused."""

from pathlib import Path

import numpy as np
import pytest

import sporeling
from tests.ms.writer import File, one_node

HERE = Path(__file__).parent
X = np.ones((2, 3), np.float32)


def refused(data, error, message):
    with pytest.raises(error, match=message):
        sporeling.Session(data.to_bytes() if isinstance(data, File) else data)


def test_release_1_0():
    refused(one_node("Abs", X).to_bytes(identifier=None), sporeling.UnsupportedError, "MindSpore Lite 1.0")


def test_training_graph():
    refused(one_node("ActivationGrad", X, X), sporeling.UnsupportedError, "training graph .*ActivationGrad")


def test_obfuscated_and_encrypted():
    refused(one_node("Abs", X).to_bytes(obfuscate=True), sporeling.UnsupportedError, "obfuscated")
    refused((0x7F3A5ED8).to_bytes(4, "little") + bytes(60), sporeling.UnsupportedError, "encrypted")


def test_all_unknown_operators_are_listed():
    file = File()
    x = file.node("Custom", file.input([1]), type="Mine")
    file.give(file.node("AllGather", file.node(250, file.node("Custom", x, type="Mine"))))
    listed = r"AllGather \(node 'n3'\); Custom:Mine \(nodes 'n0', 'n1'\); primitive 250 \(node 'n2'\)"
    refused(file, sporeling.UnsupportedError, listed)


def test_a_fully_quantised_mindir_file():
    data = (HERE / "converted/wq8/model.mindir").read_bytes()
    assert b"quant_type\x18\x04" in data
    refused(data.replace(b"quant_type\x18\x04", b"quant_type\x18\x05"), sporeling.UnsupportedError, "fully quantised")


def test_int8_weights_without_scales():
    refused(one_node("MatMulFusion", X, np.ones((3, 2), np.int8)), sporeling.ModelError, "'n0'.*'t1' has no scale")


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("nodes", {"inputIndex": [0, 9]}, "node 'n0' refer to number 9, and the file has 3"),
        ("nodes", {"inputIndex": [0, 2]}, "node 'n0'.* read before"),
        ("nodes", {"inputIndex": [0]}, "node 'n0'.*'y' is missing"),
        ("nodes", {"primitive": ("PartialFusion", {"sub_graph_index": 4})}, "subgraph 4"),
        ("nodes", {"primitive": ("Call", {})}, "expected a closure"),
        ("graphs", {"nodeIndices": [1]}, "nodes refer to number 1"),
        ("tensors", {"dims": [4]}, r"'t1': float32\[4\] needs 16 bytes, got 12"),
        ("tensors", {"dims": [-3]}, "cannot have the shape"),
        ("tensors", {"dims": [2**20, 2**20], "weightQuantCompressType": "FSE"}, "would take .* bytes"),
        ("tensors", {"dataType": 99}, "99 is not the number of an element type"),
        ("tensors", {"dataType": 12}, "strings do not fit"),
    ],
)
def test_inconsistent(part, change, message):
    file = one_node("AddFusion", X, X[0])
    getattr(file, part)[part == "tensors"].update(change)
    refused(file, sporeling.ModelError, message)
