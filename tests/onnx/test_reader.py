"""How files are read, and refused."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import sporeling
from sporeling import onnx_backend
from sporeling.formats.model import ReadOptions, Source
from sporeling.formats.onnx import operator_names, read
from tests.onnx.models import Fixed, assert_same, f32, floats, i64, one_node, parsed, run

WEIGHTS, X = floats(40, 30), floats(2, 40)


def read_bytes(model, **options):
    data = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return read(Source(memoryview(data)), ReadOptions(**options))


def product_model(weights=None):
    model = parsed("g (float[n, 40] x) => (y) { y = MatMul(x, w) }")
    model.graph.initializer.append(weights or numpy_helper.from_array(WEIGHTS, "w"))
    return model


def external(location, **place):
    entries = [{"key": key, "value": str(value)} for key, value in {"location": location, **place}.items()]
    tensor = TensorProto(name="w", dims=WEIGHTS.shape, data_type=1, data_location=1, external_data=entries)
    return product_model(tensor).SerializeToString()


def assert_multiplies(model):
    assert_same(run(model, {"x": X}), [X @ WEIGHTS], 1e-4, 1e-5)


@pytest.mark.parametrize("form", ["raw", "floats", "constant"])
def test_weights_are_views_of_the_file(form):
    model = product_model(helper.make_tensor("w", 1, WEIGHTS.shape, WEIGHTS.ravel()) if form == "floats" else None)
    if form == "constant":  # and after its reader
        model.graph.node.append(helper.make_node("Constant", [], ["w"], value=model.graph.initializer.pop()))
    data = model.SerializeToString()
    weights = read_bytes(data).graph.nodes[0].inputs[1]
    assert weights.name == "w" and np.shares_memory(weights.data, np.frombuffer(data, np.uint8))
    assert_multiplies(data)


@pytest.mark.parametrize("code", sorted(helper.get_all_tensor_dtypes()))
def test_every_element_type_is_read(code):
    dtype = helper.tensor_dtype_to_np_dtype(code)
    ones = np.random.default_rng(0).integers(0, 2, (99, 101))
    array = ones.astype(str).astype(object) if dtype.hasobject else ones.astype(np.float32).astype(dtype)
    (stored,) = read_bytes(one_node("Identity", [Fixed(array)])[0]).graph.outputs
    assert stored.data.dtype == dtype and repr(stored.data.tolist()) == repr(array.tolist())


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers(indices):
    model = parsed("g (float x) => (y) { y = Add(x, w) }")
    parts = numpy_helper.from_array(f32([7, 8]), "w"), numpy_helper.from_array(i64(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    assert_same(run(model, {"x": f32(1)}), [f32([[1, 8, 1], [1, 1, 9]])])


def test_weights_count_as_they_are_stored():
    model, _ = one_node("DequantizeLinear", [Fixed(np.zeros(100, ml_dtypes.int4)), Fixed(f32(2))])
    assert read_bytes(model).weight_bytes == 50 + 4


def test_an_initializer_among_the_inputs_is_a_constant():
    model = product_model()
    model.ir_version = 3
    model.graph.input.insert(0, helper.make_tensor_value_info("w", 1, WEIGHTS.shape))
    assert list(read_bytes(model).inputs) == ["x"]
    assert_multiplies(model)


def test_declared_output_shapes_are_only_hints():
    model = product_model()
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, ["rows", 7]))
    assert str(read_bytes(model).outputs["y"]) == "float32[rows, 30]"
    assert_multiplies(model)


def test_dimensions_are_shared_by_name_unless_cautious():
    model = parsed("g (float x) => (x) { }")
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", 1, ["n", "n", "?", "?", -1, None, 3]))
    assert len(set(read_bytes(model).inputs["x"].shape)) == 6
    assert len(set(read_bytes(model, cautious=True).inputs["x"].shape)) == 7
    assert read_bytes(model, shapes={"x": (2, 5)}).inputs["x"].shape == (2, 5)


def test_external_data(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/w").write_bytes(b"abc" + WEIGHTS.tobytes() + b"z")
    (tmp_path / "model.onnx").write_bytes(external("parts/w", offset=3))
    assert_multiplies(tmp_path / "model.onnx")
    with pytest.raises(sporeling.ModelError, match="by its path"):
        read_bytes(external("parts/w"))


def test_external_data_in_a_hugging_face_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/main/onnx"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    for name, blob, content in (("model.onnx", "1", external("model.data")), ("model.data", "2", WEIGHTS.tobytes())):
        (blobs / blob).write_bytes(content)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    path = snapshot / "model.onnx"
    assert read(Source(memoryview(path.read_bytes()), path), ReadOptions()).files == (snapshot / "model.data",)
    assert_multiplies(path)


@pytest.mark.parametrize(
    ("location", "place", "complaint"),
    [
        ("../outside", {}, "outside the model's folder"),
        ("{root}/outside", {}, "outside the model's folder"),
        ("link", {}, "outside the model's folder"),
        ("absent", {}, "missing"),
        ("w", {"offset": 8}, "4800 bytes"),
        ("w", {"length": 9999}, "outside 'w'"),
        ("w", {"offset": -4}, "outside 'w'"),
        ("w", {"offset": "x"}, "tensor 'w'"),
    ],
)
def test_bad_external_data_is_refused(tmp_path, location, place, complaint):
    (folder := tmp_path / "model").mkdir()
    for path in (tmp_path / "outside", folder / "w"):
        path.write_bytes(WEIGHTS.tobytes())
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "model.onnx").write_bytes(external(location.format(root=tmp_path), **place))
    with pytest.raises(sporeling.ModelError, match=complaint):
        sporeling.Session(folder / "model.onnx")


def test_all_unsupported_operators_are_listed_at_once():
    model = parsed("""g (bool c, float x) => (y) {
        [first] a = acme.Frob(x)
        b = local.wrapper(a)
        y = If(c) <then_branch = t () => (p) { [second] p = acme.Frob(b) }, else_branch = e () => (q) { q = Nope(b) }>
    }
    <domain: "local", opset_import: ["" : 21]> wrapper (i) => (o) { [third] o = Hidden(i) }""")
    with pytest.raises(sporeling.UnsupportedError) as caught:
        read_bytes(model)
    assert caught.value.nodes == {"acme.Frob": ["first", "second"], "Nope": ["Nope:q"], "Hidden": ["third"]}


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("[mix] y = MatMul(x, x)", r"node 'mix' \(MatMul of float32\[2, 3\], float32\[2, 3\]\)"),
        ("y = Add(x, ghost)", "reads 'ghost', which nothing defines"),
        ("z = Relu(x)", "nothing defines the output 'y'"),
        ("y = Relu(z) z = Relu(y)", "cycle"),
        ("y = Relu(x) y = Neg(x)", "defined already"),
        ("y = Add(x)", r"input 1 \(y\) is missing"),
        ("y = Relu(x, x)", "at most 1 inputs"),
        ("y, z = Relu(x)", "names 2 outputs"),
        ("y = Concat(x, x)", "'axis' is missing"),
        ('y = Softmax<axis = "last">(x)', "'axis' must be an integer"),
        ("y = Softmax<axis = 2>(x)", "axis 2 is out of range"),
        ("y = Cast<to = 99>(x)", "99 is not an element type"),
        ('y = Gelu<approximate = "fast">(x)', "must be one of 'none', 'tanh'"),
        ("y = local.again(x)", "calls itself"),
    ],
)
def test_inconsistent_graphs_are_refused(body, complaint):
    function = '<domain: "local", opset_import: ["local" : 1]> again (i) => (o) { o = local.again(i) }'
    with pytest.raises(sporeling.ModelError, match=complaint):
        read_bytes(parsed(f"g (float[2, 3] x) => (y) {{ {body} }} {function}"))


def test_functions_that_would_inline_without_end_are_refused():
    header = '<domain: "local", opset_import: ["local" : 1]>'
    chain = [f"{header} f{n} (i) => (o) {{ t = local.f{n + 1}(i) o = local.f{n + 1}(t) }}" for n in range(40)]
    text = f"g (float x) => (y) {{ y = local.f0(x) }} {' '.join(chain)} {header} f40 (i) => (o) {{ o = Neg(i) }}"
    with pytest.raises(sporeling.UnsupportedError, match="inlined"):
        read_bytes(parsed(text))


def test_an_unknown_attribute_is_not_passed_over():
    with pytest.raises(sporeling.UnsupportedError, match="'leak'"):
        read_bytes(one_node("Relu", [X], leak=0.1)[0])


def test_every_standard_operator_is_supported():
    schemas = [schema for schema in onnx.defs.get_all_schemas() if schema.name != "Gradient"]
    assert {f"{schema.domain}.{schema.name}".lstrip(".") for schema in schemas} <= set(operator_names())


def test_the_backend_interface():
    assert_same(onnx_backend.run_node(helper.make_node("Add", ["a", "a"], ["y"]), [X, X])["y"], X + X)
    assert_same(onnx_backend.run_model(product_model(), X)[0], X @ WEIGHTS, 1e-4, 1e-5)
    assert onnx_backend.is_compatible(product_model())
    assert not onnx_backend.is_compatible(parsed("g (float x) => (y) { y = Nope(x) }"))
    assert not onnx_backend.supports_device("CUDA:0")


def test_the_backend_gives_a_repeated_output_in_each_place():
    twice = parsed("g (float[2] x) => (float[2] y, float[2] y, float[2] z) { y = Neg(x)  z = Abs(x) }")
    results = onnx_backend.run_model(twice, np.float32([1, -2]), devices=["reference"])
    assert [x.tolist() for x in (*results, results["z"])] == [[-1, 2], [-1, 2], [1, 2], [1, 2]]
