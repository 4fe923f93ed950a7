"""`update_weights` against ONNX Runtime, and against a new session, on a file with the same edit."""

import gc
import pickle
import shutil
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from sporeling import InputError, ModelError, Session
from sporeling.backends.cpu.products import panels, word_panels
from tests.opencl.conftest import device  # noqa: F401
from tests.session.editing import (
    FEEDS,
    FRESHLY_INITIALISED,
    assert_close,
    assert_equal,
    by_onnxruntime,
    compiled,  # noqa: F401
    floats,
    net,
    trained,
    with_weights,
)
from tests.session.models import AFFINE, model

# ruff: noqa: F811

TRAINED = {name: trained(name, seed) for seed, name in enumerate(FRESHLY_INITIALISED, 10)}
X = {"x": np.float32([[1, 0, 2]])}
TWO_LAYERS = (
    "two (float[n, 512] x) => (float[n, m] y) { a = MatMul(x, v)  b = Relu(a)  c = MatMul(b, w)  y = Add(c, bias) }"
)
LARGE = {"v": floats(512, 512), "w": floats(512, 256, seed=1), "bias": floats(256)}
ROWS = {"x": floats(24, 512, seed=2)}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPORELING_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_weights_are_listed_as_the_file_has_them():
    listed = {port.name: (port.dtype, port.shape) for port in Session(net()).weights}
    assert listed == {"rows": (np.int64, (2,))} | {name: (x.dtype, x.shape) for name, x in FRESHLY_INITIALISED.items()}


def test_each_weight_in_turn_after_a_warm_start_compiles_nothing(compiled):
    Session(net())
    session, so_far = Session(net()), {}
    compiled.clear()
    for name, array in TRAINED.items():
        session.update_weights({name: array})
        so_far[name] = array
        assert_close(session.run(FEEDS), by_onnxruntime(net(**so_far), FEEDS))
        assert not compiled, name
    assert_equal(session.run(FEEDS), Session(net(**TRAINED)).run(FEEDS))


def drawn(name, kind):
    """Large matrices and the variance stay such that the net is well conditioned."""
    first = FRESHLY_INITIALISED[name]
    if kind == "first":
        return first
    if isinstance(kind, int) or first.ndim > 1 or name == "variance":
        return trained(name, (abs(int(kind)), *name.encode()))
    return np.full_like(first, kind)


KINDS = st.sampled_from(["first", 5, 6, 0.0, 1.0, 0.5, -2.0])


@settings(max_examples=6, phases=[Phase.generate])
@given(st.lists(st.dictionaries(st.sampled_from(list(TRAINED)), KINDS, min_size=3), min_size=2, max_size=3))
def test_updates_add_up(history):
    session, so_far = Session(net()), {}
    for kinds in history:
        update = {name: drawn(name, kind) for name, kind in kinds.items()}
        session.update_weights(update)
        so_far |= update
        assert_close(session.run(FEEDS), by_onnxruntime(net(**so_far), FEEDS))


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "fp16"},
        {"precision": "bf16"},
        {"precision": {"*": "int8"}},
        {"devices": ["reference"]},
        {"devices": ["onnxruntime", "cpu"]},
        {"pin": {"relu2": "reference"}},
        {"outputs": ["b", "q"]},
    ],
    ids=str,
)
def test_the_result_is_that_of_an_edited_file(options):
    session, changes = Session(net(), **options), {name: TRAINED[name] for name in ("filters", "gamma", "wk", "bq")}
    session.update_weights(changes)
    assert_equal(session.run(FEEDS), Session(net(**changes), **options).run(FEEDS))


@pytest.mark.parametrize(
    ("precision", "packer"), [("fp32", panels), ({"*": "int8"}, word_panels)], ids=["fp32", "int8"]
)
def test_only_what_changed_is_packed(precision, packer, monkeypatch):
    session, packed, in_panels = Session(with_weights(TWO_LAYERS, LARGE), precision=precision), [], packer.in_panels
    monkeypatch.setattr(packer, "in_panels", lambda x, width: packed.append(x.shape) or in_panels(x, width))
    changes = {"w": floats(512, 256, seed=7), "bias": floats(256, seed=8)}
    for name, array in changes.items():
        session.update_weights({name: array})
        assert packed == [(512, 256)]
    assert_equal(session.run(ROWS), Session(with_weights(TWO_LAYERS, LARGE | changes), precision=precision).run(ROWS))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps pages a second time")
def test_other_pages_stay_those_of_the_cache_even_once_it_is_cleared(cache):
    def mapped_bytes():
        lines = (line for line in Path("/proc/self/maps").read_text().splitlines() if str(cache) in line)
        return sum(int(stop, 16) - int(start, 16) for start, stop in (line.split()[0].split("-") for line in lines))

    session, so_far = Session(with_weights(TWO_LAYERS, LARGE)), dict(LARGE)
    shutil.rmtree(cache)
    for seed, name in enumerate(("w", "bias", "w", "bias"), 5):
        so_far[name] = floats(*LARGE[name].shape, seed=seed)
        session.update_weights({name: so_far[name]})
        assert_close(session.run(ROWS), by_onnxruntime(with_weights(TWO_LAYERS, so_far), ROWS))
    gc.collect()
    assert LARGE["v"].nbytes // 2 < mapped_bytes() <= LARGE["v"].nbytes


def test_neither_another_session_nor_the_cache_is_touched(cache):
    def files():
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in cache.rglob("*") if path.is_file()}

    content = with_weights(TWO_LAYERS, LARGE)
    session, other = Session(content), Session(content)
    expected, before = other.run(ROWS), files()
    for changes in ({"v": floats(512, 512, seed=3)}, {"w": floats(512, 8), "bias": floats(8)}):
        session.update_weights(changes)
        session.run(ROWS, outputs=["a"])
    assert before and files() == before
    for untouched in (other, Session(content)):
        assert_equal(untouched.run(ROWS), expected)


def test_weights_on_opencl(device, cache):
    session = Session(AFFINE, devices=["opencl"])
    before = set(cache.rglob("*"))
    session.update_weights({"w": np.ones((3, 3), np.float32), "b": [10, 20, 30]})
    assert session.run(X)["y"].tolist() == [[13, 23, 33]] and set(cache.rglob("*")) == before
    assert {step.device for step in session.plan.steps} == {"opencl"}


def test_damaged_notes_only_cost_a_compile(compiled):
    session = Session(AFFINE)
    (variant,) = session._plans.main.variants()
    variant.images = [image._replace(notes=bytes(image.notes)[:-9] + bytes(9)) for image in variant.images]
    compiled.clear()
    session.update_weights({"b": [1, 2]})
    assert compiled and session.run(X)["y"].tolist() == [[12, 16]]


def test_a_new_shape_compiles_only_what_differs(compiled):
    session, changes = Session(net()), {"fc": floats(24, 16), "fc_bias": floats(24), "head": floats(24, 1)}
    compiled.clear()
    session.update_weights(changes)
    assert compiled and not [name for name in compiled if "conv" in name or "winograd" in name]
    assert session.outputs[0].shape == ("n", 24) and {port.name: port.shape for port in session.weights}["fc"] == (
        24,
        16,
    )
    assert_close(session.run(FEEDS), by_onnxruntime(net(**changes), FEEDS))


def test_values_that_shape_the_code():
    text = "f (float[2, 3] x) => (float[a, b] y) { p = Pow(x, power)  m = Mul(p, scale)  y = Reshape(m, target) }"
    weights, feeds = {"power": np.float32(2), "scale": np.float32(1), "target": np.int64([3, 2])}, {"x": floats(2, 3)}
    session = Session(with_weights(text, weights))
    for change in ({"scale": np.float32(3)}, {"power": np.float32(3)}, {"target": np.int64([1, 6])}):
        session.update_weights(change)
        weights |= change
        assert_close(session.run(feeds), by_onnxruntime(with_weights(text, weights), feeds))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"B": [0, 0]}, r"no weight 'B' \(did you mean 'b'\?\)"),
        ({"nothing": 0, 3: 0}, r"no weight 'nothing' \(see Session.weights\); the model has no weight 3"),
        ({"b": np.zeros(2)}, r"weight 'b': expected elements of float32, got float64\[2\]"),
        ({"b": None}, "weight 'b': expected elements of float32, got NoneType"),
        ({"b": [[1], [2, 3]]}, "weight 'b': .* makes no array"),
        ({"b": floats(5)}, r"weight 'b' from float32\[2\] to float32\[5\]: node 'add1'"),
        ({"w": floats(4, 2)}, r"weight 'w' from float32\[3, 2\] to float32\[4, 2\]: node 'matmul0'"),
    ],
)
def test_a_bad_update_changes_nothing(changes, message, devices):
    session = Session(AFFINE, devices=devices)
    session.update_weights({"b": [1, 2]})
    listed = session.weights
    with pytest.raises(InputError, match=message):
        session.update_weights({"w": floats(3, 2)} | changes)
    assert session.run(X)["y"].tolist() == [[12, 16]] and session.weights == listed
    session.update_weights({"b": [0, 0]})
    assert session.run(X)["y"].tolist() == [[11, 14]]


def test_text_can_be_updated():
    text = 'f (int64[1] i) => (string[1] y) <string[2] labels = {"a", "b"}> { y = Gather(labels, i) }'
    session = Session(model(text))
    session.update_weights({"labels": ["cat", b"dog", "eel"]})
    assert [session.run([[i]])["y"].tolist() for i in range(3)] == [["cat"], ["dog"], ["eel"]]


def test_weights_come_as_a_dict():
    session = Session(AFFINE)
    session.update_weights({})
    with pytest.raises(InputError, match="expected a dict"):
        session.update_weights([floats(3, 2)])


def test_arrays_are_copied_whatever_their_layout(devices):
    session, w = Session(AFFINE, devices=devices), np.arange(6, dtype=">f4").reshape(2, 3).T
    session.update_weights({"w": w, "b": (b := np.float32([1, 2]))})
    w[:], b[:] = 0, 0
    assert session.run(X)["y"].tolist() == [[5, 15]]
    assert session.run(X, outputs=["p"])["p"].tolist() == [[4, 13]]


NESTED = model("""
    nested (float[2] x, bool which, int64 turns) => (float[2] y, float[2] z) <bool go = {1}> {
        y = If(which) <
            then_branch = yes () => (float[2] a) <float[2] k = {1, 2}> { a = Mul(x, k) },
            else_branch = no () => (float[2] b) <float[2] k = {3, 4}> { b = Add(x, k) }
        >
        looped = Loop(turns, go, x) <body = body (int64 i, bool on, float[2] sum) => (bool on_, float[2] next) {
            step = Constant<value_floats = [0.0, 0.0]>()
            on_ = Identity(on)
            next = Add(sum, step)
        }>
        once = my.domain.Scaled(looped)
        z = my.domain.Scaled(once)
    }
    <domain: "my.domain", opset_import: ["" : 21]>
    Scaled (given) => (scaled) { factor = Constant<value = float[2] {1, 1}>()  scaled = Mul(given, factor) }
""")


def test_weights_in_branches_loops_and_functions(devices, compiled):
    session = Session(NESTED, devices=devices)
    assert [port.name for port in session.weights] == ["go", "factor", "k", "k#2", "step"]
    compiled.clear()
    session.update_weights({"k": [5, 6], "k#2": [7, 8], "step": [1, 2], "factor": [2, 3]})
    with pytest.raises(InputError, match=r"'k#2' from float32\[2\] to float32\[3\]"):
        session.update_weights({"k#2": [1, 2, 3]})
    for which, y in ((True, [5, 6]), (False, [8, 9])):
        assert [x.tolist() for x in session.run([[1, 1], which, 3]).values()] == [y, [16, 63]]
    assert not compiled


def test_every_plan_has_the_update_and_none_is_compiled_again(compiled):
    text = "f (float[n, 2] a, float[m, 2] b) => (float[k, 2] y) { s = Add(a, b)  t = Tanh(s)  y = Mul(t, w) }"
    session = Session(with_weights(text, {"w": floats(2)}))
    equal, broadcast = ({"a": floats(3, 2), "b": floats(rows, 2, seed=1)} for rows in (3, 1))
    for seed in range(3):
        for _ in range(2 * (seed > 0)):
            session.update_weights({"w": floats(2, seed=seed)})
        for feeds in (equal, broadcast):
            expected = by_onnxruntime(with_weights(text, {"w": floats(2, seed=seed)}), feeds)
            assert_close(session.run(feeds), expected)
        assert_close(session.run(broadcast, after=lambda *_: True), expected)
        assert not (seed and compiled)
        compiled.clear()


def test_open_ranks_are_taken_from_earlier_runs():
    proto = onnx.load_from_string(with_weights(TWO_LAYERS, LARGE))
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    session = Session(proto.SerializeToString())
    expected = session.run(ROWS)
    with pytest.raises(InputError, match="cannot update weight 'w'"):
        session.update_weights({"w": floats(7, 256)})
    assert_equal(session.run(ROWS), expected)


def test_updates_and_resizes_outlast_each_other_and_a_pickle():
    session = Session(AFFINE)
    session.resize({"x": (1, 3)})
    session.update_weights({"b": [1, 2]})
    assert session.inputs[0].shape == (1, 3) and session.outputs[0].shape == (1, 2)
    assert pickle.loads(pickle.dumps(session)).run(X)["y"].tolist() == [[12, 16]]
    session.resize({"x": (1, -1)})
    session.update_weights({"w": np.ones((4, 2), np.float32)})
    session.resize({"x": (1, 4)})
    for each in (session, pickle.loads(pickle.dumps(session))):
        assert each.inputs[0].shape == (1, 4) and each.run([[[1, 2, 3, 4]]])["y"].tolist() == [[11, 12]]


def test_a_run_sees_all_of_an_update_or_none():
    session, seen, done = Session(AFFINE), set(), threading.Event()

    def run():
        while not done.wait(0.001):
            seen.add(tuple(session.run(X)["y"][0]))

    (thread := threading.Thread(target=run)).start()
    try:
        for n in range(1, 6):
            session.update_weights({"w": np.full((3, 2), n, np.float32), "b": [100 * n, 0]})
    finally:
        done.set()
        thread.join()
    assert seen and seen <= {(21, 34), *((103 * n, 3 * n) for n in range(1, 6))}


def test_replaced_weights_are_freed():
    session = Session(with_weights(TWO_LAYERS, LARGE))
    session.update_weights({"bias": floats(256, seed=1)})
    session.run(ROWS)
    held = weakref.ref(session._latest.images[0].weights.obj), weakref.ref(session._plans.workshop.updates["bias"])
    session.update_weights({"bias": floats(256, seed=2)})
    gc.collect()
    assert [reference() is None for reference in held] == [True, True]


def test_external_data_is_updated_in_memory_and_must_stay_as_it_was(tmp_path):
    def save(weights):
        proto = onnx.load_from_string(with_weights(TWO_LAYERS, weights))
        (tmp_path / "data").unlink(missing_ok=True)
        onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, location="data")

    save(LARGE)
    session, changes = Session(tmp_path / "model.onnx"), {"w": floats(512, 256, seed=5)}
    session.update_weights(changes)
    save(LARGE | {"v": floats(512, 512, seed=6)})
    with pytest.raises(ModelError, match="has changed"):
        session.update_weights({"bias": floats(256, seed=1)})
    assert_close(session.run(ROWS), by_onnxruntime(with_weights(TWO_LAYERS, LARGE | changes), ROWS))
