"""`update_weights` on TFLite, `.ms` and MindIR models, against files with the same edit."""

from pathlib import Path

import numpy as np
import pytest

from sporeling import InputError, Session
from sporeling.formats import ReadOptions, Source, read_model
from tests.formats.tflite import nets
from tests.formats.tflite.test_weights import activation, layer
from tests.ms.test_cases import recorded
from tests.ms.writer import File
from tests.session.editing import assert_equal, floats

MS = Path(__file__).parent.parent / "ms"


def stored_in(content):
    return read_model(Source(memoryview(content)), ReadOptions(only_weights=True)).weights.by_name()


@pytest.mark.parametrize(
    "name",
    [
        "cases/conv_3x3_relu/model.ms",
        "cases/fp16_mlp/model.ms",
        "cases/int8_mlp/model.ms",
        "cases/wq8_dense/model.ms",
        "cases/flow_loop_scan/model.ms",
        "cases/ms_mlp/model.mindir",
        "converted/wq8/model.mindir",
    ],
)
def test_mindspore_files(name):
    content, (inputs, _) = (MS / name).read_bytes(), recorded((MS / name).parent)
    session, edited, changes = Session(content), content, {}
    before = session.run(inputs)
    for weight, array in stored_in(content).items():
        if array.size > 4 and content.count(array.tobytes()) == 1:
            changes[weight] = np.roll(array, 1)
            edited = edited.replace(array.tobytes(), changes[weight].tobytes())
    session.update_weights(changes)
    after = session.run(inputs)
    assert_equal(after, Session(edited).run(inputs))
    assert any((after[output] != before[output]).any() for output in before)


def test_a_compressed_weight_is_given_as_it_decodes():
    path = MS / "cases/wq_fse_dense/model.ms"
    session, stored, (inputs, _) = Session(path), stored_in(path.read_bytes()), recorded(path.parent)
    before, largest = session.run(inputs), max(stored, key=lambda name: stored[name].size)
    session.update_weights({largest: np.zeros_like(stored[largest])})
    assert all((result != before[name]).any() for name, result in session.run(inputs).items())
    session.update_weights({largest: stored[largest]})
    assert_equal(session.run(inputs), before)


def test_a_new_shape_in_an_ms_file():
    file, x, w = File(), floats(2, 3), floats(3, 5)
    file.give(file.node("MatMulFusion", file.input([2, 3]), file.constant(floats(3, 4), name="w")))
    session = Session(file.to_bytes())
    session.update_weights({"w": w})
    np.testing.assert_allclose(*session.run([x]).values(), x @ w, rtol=1e-5, strict=True)


def dense(x, *weights, result=np.float32):
    return nets.single("FULLY_CONNECTED", [x, *weights], nets.options("FullyConnected"), [result])


def test_a_new_shape_in_a_tflite_file():
    x, w, bias = floats(2, 4), floats(7, 4, seed=1), floats(7)
    session = Session(dense(x, nets.const(floats(5, 4)), nets.const(floats(5))).serialize())
    names = {port.shape: port.name for port in session.weights}
    session.update_weights({names[5, 4]: w, names[5,]: bias})
    expected = nets.LiteRt(dense(x, nets.const(w), nets.const(bias)).serialize()).run([x])
    nets.assert_close(list(session.run([x]).values()), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_quantised_tflite_weights_keep_their_scales(dtype):
    x, (w, bias), result = activation(floats(3, 4), dtype), layer((5, 4), 0, dtype), activation(floats(), dtype)
    session = Session(dense(x, w, bias, result=result).serialize())
    names = {port.shape: port.name for port in session.weights}
    w.data, bias.data = np.roll(w.data, 3), -bias.data
    session.update_weights({names[5, 4]: w.data, names[5,]: bias.data})
    with pytest.raises(InputError, match=f"expected elements of {np.dtype(dtype)}, got float32"):
        session.update_weights({names[5, 4]: floats(5, 4)})
    with pytest.raises(InputError, match="cannot update weight"):
        session.update_weights({names[5, 4]: w.data[:3]})
    expected = nets.LiteRt(dense(x, w, bias, result=result).serialize()).run([x.data])
    nets.assert_close(list(session.run([x.data]).values()), expected, slack=1)


def test_a_variable_keeps_its_value_unless_it_is_updated_itself():
    file = File()
    x, total, step = file.input([2]), file.constant([0.0, 0.0], name="total"), file.constant([1.0, 2.0], name="step")
    added = file.node("AddFusion", total, file.node("MulFusion", x, step))
    file.give(file.node("Depend", added, file.node("Assign", total, added)))
    session = Session(file.to_bytes())
    totals = []
    for changes in ({}, {"step": [10, 20]}, {"total": [100, 100]}):
        session.update_weights(changes)
        totals += [x.tolist() for x in session.run([[1, 1]]).values()]
    assert totals == [[1, 2], [11, 22], [110, 120]]
