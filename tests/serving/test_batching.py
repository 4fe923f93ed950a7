import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

from sporeling import InputError, RunError, Runner, Session, UnsupportedError
from sporeling.serving.batching import Batcher
from sporeling.serving.rows import MixesRows
from sporeling.serving.table import TableModel
from tests.serving.helpers import Held, affine, row
from tests.session.models import AFFINE, model

CONSTANTS = """
    int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] minus = {-1}, int64[1] far = {99},
    int64 first = {0}, int64 second = {1}, int64[2] flat = {-1, 3}, int64[3] back = {-1, 2, 3}, int64[3] odd = {2, -1, 3},
    int64[2] wide = {0, -1}, int64[2] pairs = {-1, 12}, int64[6] pads = {0, 1, 0, 0, 0, 1}, int64[6] shift = {1, 0, 0, -1, 0, 0},
    float[3, 3] w = {1, 2, 3, -4, 5, 6, 7, -8, 9}, float[2, 2, 1] kernel = {1, 2, 3, -4}, float[1, 1, 3] token = {1, 2, 3},
    float[1, 1, 3] into = {1, 2, 3}, float[1, 1, 1] again = {0.5}, float[3] gain = {1, 2, 3}
"""  # noqa: E501

NUMBERED = "s = Shape(x)  n = Gather(s, first)  r = Range(first, n, second)  a = Reshape(x, flat) "
APART = [
    NUMBERED + "m = Mul(r, two)  i = Add(m, one)  y = Gather(a, i)",
    "a = MatMul(x, w)  b = Softmax<axis = 1>(a)  y = LayerNormalization(b, gain)",
    "a = Conv(x, kernel)  y = MaxPool<kernel_shape = [2]>(a)",
    "a = Reshape(x, flat)  b = MatMul(a, w)  y = Reshape(b, back)",
    "a = Transpose<perm = [1, 0, 2]>(x)  b = Reshape(a, flat)  c = Reshape(b, odd)  y = Neg(c)",
    "k = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(x, k)  p = Softmax(s)  y = MatMul(p, x)",
    "n = Shape<end = 1>(x)  s = Concat<axis = 0>(n, one, one)  t = Expand(token, s)  y = Concat<axis = 1>(t, x)",
    "a = Pad(x, pads)  b = Slice(a, one, far, one)  y = Gather<axis = 1>(b, first)",
    "i = ArgMax<axis = 2>(x)  y = Gather(w, i)",
    "v, i = TopK(x, two)  y = GatherElements<axis = 2>(x, i)",
    "a = Transpose<perm = [1, 0, 2]>(x)  y = RNN<hidden_size = 1>(a, into, again)",
    "a = CumSum(x, second)  y = Reshape(a, wide)",
]
MIXING = [
    NUMBERED + "m = Mul(r, two)  i = Add(m, minus)  y = Gather(a, i)",
    NUMBERED + "i = Add(r, one)  y = Gather(a, i)",
    NUMBERED + "y = Gather(w, r)",
    NUMBERED + "y = Mul(r, two)",
    "m = ReduceMax(x)  y = Sub(x, m)",
    "y = Softmax<axis = 0>(x)",
    "y = CumSum(x, first)",
    "end = Neg(far)  y = Slice(x, minus, end, zero, minus)",
    "y = Slice(x, zero, one, zero)",
    "y = Pad(x, shift)",
    "y = Concat<axis = 0>(x, x)",
    "y = Reshape(x, odd)",
    "y = Reshape(x, pairs)",
    "y = Reshape(x, flat)",
    "a = Transpose<perm = [1, 0, 2]>(x)  y = Reshape(a, back)",
    "a = Reshape(x, flat) t = Transpose<perm = [1, 0, 2]>(x) b = Reshape(t, flat) c = Add(a, b) y = Reshape(c, back)",
    "a = Reshape(x, wide)  t = Transpose(a)  y = MatMul(a, t)",
    "a = Reshape(x, wide)  t = Transpose(a)  s = MatMul(t, a)  y = MatMul(a, s)",
    "n = Shape<end = 1>(x)  f = Cast<to = 1>(n)  y = Div(x, f)",
    "y = Gather(x, zero)",
    "y = RNN<hidden_size = 1>(x, into, again)",
    "q, scale, offset = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, scale, offset)",
    "r = RandomUniform<shape = [3]>()  y = Add(x, r)",
    "y = Squeeze(x)",
]


def built(body):
    return model(f"g (float[n, 2, 3] x) => (float[] y) <{CONSTANTS}> {{ {body} }}")


@pytest.mark.parametrize("body", APART)
def test_a_proven_batch_gives_each_request_its_own_answer(body):
    session, peer = Session(built(body), devices=["reference"]), onnxruntime.InferenceSession(built(body))
    batcher, rows = Batcher(session), [2, 1, 3]
    requests = [[np.random.default_rng(count).standard_normal((count, 2, 3), np.float32)] for count in rows]
    for (x,), outputs in zip(requests, batcher.split(session.run(batcher.join(requests)), rows), strict=True):
        assert_allclose(outputs["y"], peer.run(None, {"x": x})[0], rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("body", MIXING)
def test_a_model_that_may_mix_rows_is_not_batched(body):
    with pytest.raises(MixesRows):
        Batcher(Session(built(body), devices=["reference"]))


def test_int8_takes_its_range_from_each_row_and_may_be_batched():
    weights = ", ".join(map(str, np.arange(64 * 64) % 7))
    product = model(f"g (float[n, 64] x) => (float[n, 64] y) <float[64, 64] w = {{{weights}}}> {{ y = MatMul(x, w) }}")
    session, x = Session(product, precision="int8"), np.float32([np.linspace(0, 1, 64), *np.full((15, 64), 1000)])
    assert Batcher(session).sort([x])[1] == 16 and session.plan.steps[-1].precision == "int8"
    assert_allclose(session.run([x])["y"][0], session.run([x[:1]])["y"][0], rtol=0.01)


def queued(source, requests, **options):
    """The futures of requests that all wait behind a first one, and the inputs that the model then saw."""
    device = Held()
    with Runner(source, workers=1, devices=[device], **options) as runner:
        runner.submit(requests[0])
        device.wait_for(1)
        futures = [runner.submit(request) for request in requests]
        device.go.set()
    return futures, device.seen[1:]


def test_waiting_requests_run_together_up_to_the_limit():
    requests = [row(0), [np.float32([[1, 0, 0], [2, 0, 0]])], row(3), row(4)]
    futures, seen = queued(AFFINE, requests, max_batch=4)
    assert [future.result()["y"].tolist() for future in futures] == [
        affine(0),
        affine(1) + affine(2),
        affine(3),
        affine(4),
    ]
    assert [len(x) for x in seen] == [4, 1]
    assert all(future.result()["y"].base is None for future in futures[:3])


def test_only_equal_shapes_and_shared_inputs_are_joined():
    scaled = model("g (float[n, m] x, float scale) => (float[n, m] y) { y = Mul(x, scale) }")
    requests = [[[[1]], 2], [[[1, 2]], 2], [[[3]], 5], [[[4]], 2]]
    futures, seen = queued(scaled, requests, max_batch=8)
    assert [future.result()["y"].tolist() for future in futures] == [[[2]], [[2, 4]], [[15]], [[8]]]
    assert [x.tolist() for x in seen] == [[[1], [4]], [[1, 2]], [[3]]]


def test_a_bad_request_does_not_fail_its_batch():
    lookup = model("g (int64[n] i) => (float[n] y) <float[3] w = {5, 6, 7}> { y = Gather(w, i) }")
    (first, bad, misshapen, last), seen = queued(lookup, [[[0]], [[9]], [[[1]]], [[2]]], max_batch=8)
    assert seen[0].tolist() == [0, 9, 2]
    assert (first.result()["y"].tolist(), last.result()["y"].tolist()) == ([5], [7])
    assert isinstance(bad.exception(), RunError) and isinstance(misshapen.exception(), InputError)


def test_the_runner_says_why_it_does_not_batch():
    centred = model("g (float[n] x) => (float[n] y) { m = ReduceMax(x)  y = Sub(x, m) }")
    with pytest.warns(UserWarning, match="one by one: node 'reducemax0'"):
        futures, _ = queued(centred, [[[1, 2]], [[5, 9]]], max_batch=8)
    assert [future.result()["y"].tolist() for future in futures] == [[-1, 0], [-4, 0]]


def test_the_proof_follows_the_session():
    fixed = model(
        "g (float[1, 2] x) => (float[1, 2] y) <int64[1] axes = {1}> { s = ReduceSum(x, axes)  y = Div(x, s) }"
    )
    with pytest.warns(UserWarning, match="no input has a free first dimension"):
        runner = Runner(fixed, max_batch=8, devices=["reference"])
    runner.resize({"x": (-1, 2)})
    assert runner._executor.batcher is not None
    with pytest.warns(UserWarning, match="may mix"):
        runner.update_weights({"axes": np.int64([0])})
    assert runner._executor.batcher is None


@pytest.mark.parametrize("batch", ["n", "1"])
def test_a_table_gets_each_rows_own_answer(batch):
    source = model(
        f"g (float[{batch}, m] x) => (float[{batch}, m] y, float[] top) {{ y = Neg(x)  top = ReduceMax(x) }}"
    )
    apply = TableModel(Session(source, devices=["reference"]), {"x": "data"}, None)
    result = apply({"data": np.float64([[1, 2], [3, 4]]), "id": np.arange(2)})
    assert list(result) == ["data", "id", "y", "top"]
    assert (result["y"].tolist(), result["top"].tolist()) == ([[-1, -2], [-3, -4]], [[2], [4]])
    with pytest.raises(InputError, match="no column 'data'"):
        apply({"x": np.zeros((1, 2))})


def test_a_table_may_be_ragged():
    apply = TableModel(
        Session(model("g (int32[n, m] x) => (int32[n, m] y) { y = Neg(x) }"), devices=["reference"]), {}, []
    )
    ragged = np.fromiter(map(np.int64, ([1], [2, 3], [4])), object)
    assert {name: [x.tolist() for x in column] for name, column in apply({"x": ragged}).items()} == {
        "y": [[-1], [-2, -3], [-4]]
    }
    with pytest.raises(InputError, match="cannot hold"):
        apply({"x": np.int64([[2**40]])})


def test_a_model_with_variables_sees_its_requests_in_order():
    source = pytest.importorskip("tests.compat.tflite_models").counter().serialize()
    with (
        pytest.warns(UserWarning, match="variables"),
        Runner(source, workers=4, max_batch=4, signature="add") as runner,
    ):
        futures = [runner.submit([np.float32([number, 0])]) for number in range(50)]
    assert [future.result()["total"][0] for future in futures] == (10 + np.arange(50).cumsum()).tolist()
    with pytest.raises(UnsupportedError, match="variables"):
        TableModel(Session(source, signature="add"), {}, None)
