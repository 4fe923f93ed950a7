"""Files that must be refused, and files with bytes changed at random."""

import contextlib
from pathlib import Path

import numpy as np
import pytest

import sporeling
from tests.ms.test_cases import recorded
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


VICTIMS = [
    *(f"cases/{name}/model.ms" for name in ("conv_same_relu6", "flow_if_in_loop", "int8_conv", "slice_masks")),
    *(f"cases/wq_{name}_table/model.ms" for name in ("fse", "indexed", "sparse")),
    "cases/ms_while_nested/model.mindir",
    "converted/dq/model.mindir",
    "exported/2.10-inplace/model.mindir",
]


def mutants(data, seed, count):
    """Most changes fall among small bytes: those are the structure, where the rest is weights and names."""
    random, original = np.random.default_rng(seed), np.frombuffer(data, np.uint8)
    small = np.flatnonzero(np.convolve(original < 32, np.ones(4), "same") >= 2)
    for _ in range(count):
        changed = original.copy()
        places = random.choice(small if random.random() < 0.8 else len(data), random.integers(1, 4))
        changed[places] = random.choice([0, 1, 2, 3, 127, 128, 255, *random.integers(0, 256, 3)], len(places))
        yield changed[: random.integers(len(data)) if random.random() < 0.05 else None].tobytes()


def outcome(data, inputs, device):
    """An error that is not ours fails the test."""
    with contextlib.suppress(sporeling.Error):
        session = sporeling.Session(data, threads=1, devices=[device])
        sizes = [size for port in session.outputs for size in port.shape or () if isinstance(size, int)]
        if max(sizes, default=0) < 10_000:  # a changed pad may make a valid model with gigabytes of output
            session.run(inputs, timeout=0.5)
        return "ran"
    return "refused"


@pytest.mark.parametrize("name", VICTIMS)
@pytest.mark.parametrize(("device", "count"), [("reference", 60), ("cpu", 8)])
def test_changed_bytes_run_or_are_refused(name, device, count):
    (inputs, _), data = recorded((HERE / name).parent), (HERE / name).read_bytes()
    outcomes = {outcome(mutant, inputs, device) for mutant in mutants(data, count, count)}
    assert "refused" in outcomes
