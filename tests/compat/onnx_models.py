"""Small models for the programs that are written for ONNX Runtime."""

import numpy as np
import onnx
from onnx import TensorProto, helper, parser


def model(text, ir_version=9):
    return parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": 18, "ai.onnx.ml": 3]> {text}')


def affine():
    made = model("""affine (float[batch, 2] x, int64 k, float[2] bias) => (float[batch, 2] y, int64 twice)
        <float[2, 2] w = {1, 2, 3, 4}, float[2] bias = {10, 20}> {
            product = MatMul(x, w)
            y = Add(product, bias)
            twice = Add(k, k)
        }""")
    made.producer_name, made.producer_version, made.domain, made.model_version = "maker", "1.2", "org.example", 7
    made.doc_string, made.graph.doc_string = "about the model", "about the graph"
    helper.set_model_props(made, {"character": "a\nb\n蕨", "description": "the author's own"})
    made.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    return made


def vague():
    """Dimensions as exporters leave them: -1, two different ones as "?", and an output without a shape."""
    made = model("vague (float[a, b, c, d] x, float[n, 3] z) => (float[] y, float[] w) { y = Relu(x)  w = Neg(z) }")
    first, second, third, fourth = made.graph.input[0].type.tensor_type.shape.dim
    first.dim_value, second.dim_param, third.dim_param = -1, "?", "?"
    fourth.Clear()
    return made


def endless():
    return model("""endless (int64 turns, float[1] x) => (float[1] y) {
        y = Loop(turns, "", x) <body = turn (int64 i, bool go, float[1] a) => (bool again, float[1] b) {
            again = Identity(go)
            b = Cos(a)
        }>
    }""")


MODELS = {
    "affine": affine,
    "vague": vague,
    "endless": endless,
    "old": lambda: model("old (float[2] x, float[2] b) => (float[2] y) <float[2] b = {1, 2}> { y = Add(x, b) }", 3),
    "pick": lambda: model("pick (float[n] x, int32[m] at) => (float[m] y) { y = Gather(x, at) }"),
    "add": lambda: model("add (float[n] a, float[m] b) => (float[k] y) { y = Add(a, b) }"),
    "fold": lambda: model("fold (float[n] x) => (float[2, 2] y) <int64[2] s = {2, 2}> { y = Reshape(x, s) }"),
    "words": lambda: model("words (string[n] x) => (string[n] y) { y = Identity(x) }"),
    "items": lambda: model("""items (seq(float[2]) xs, optional(float[2]) o) => (seq(float[2]) ys, bool given) {
        ys = Identity(xs)
        given = OptionalHasElement(o)
    }"""),
    "classes": lambda: model("""classes (float[n, 2] x) => (seq(map(int64, float[])) y) {
        y = ai.onnx.ml.ZipMap <classlabels_int64s = [3, 5]> (x)
    }"""),
    "unknown": lambda: model("unknown (float[2] x) => (float[2] y) { y = Sprout(x) }"),
    "incomplete": lambda: model("incomplete (float[2] x) => (float[2] y) { y = Add(x) }"),
}


def write_models(folder):
    for name, make in MODELS.items():
        onnx.save(make(), folder / f"{name}.onnx")
    apart = model("apart (float[2] x) => (float[2] y) { y = Add(x, b) }")
    apart.graph.initializer.append(helper.make_tensor("b", TensorProto.FLOAT, [2], np.float32([5, 6]).tobytes(), True))
    onnx.save(apart, folder / "apart.onnx", save_as_external_data=True, size_threshold=0, location="apart.data")
    (folder / "junk.onnx").write_bytes(b"this is not a model at all")
