"""The C interface, called as a library."""

import ctypes
import mmap
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from sporeling import Session
from tests.aot.harness import BAD_INPUT, BAD_WEIGHTS, OK, RUN_FAILED, TOO_SMALL, Caller, Failed, Library, assert_close
from tests.formats.tflite.nets import LiteRt, Net, const, floats, options, out
from tests.formats.tflite.test_state import accumulate, initialised, variable
from tests.session.models import ADD, AFFINE, model

LOOKUP = model("lookup (float[5, 2] table, int64[n] places) => (float[n, 2] rows) { rows = Gather(table, places) }")
TABLE = np.arange(10, dtype=np.float32).reshape(5, 2)


@pytest.fixture(scope="module")
def lookup(tmp_path_factory):
    return Library(LOOKUP, tmp_path_factory.mktemp("lookup"))


def test_ports_are_described(lookup):
    described = [
        (port.name, port.type, port.element_bytes, port.shape[: port.rank], port.dimensions[: port.rank])
        for port in lookup.inputs + lookup.outputs
    ]
    assert described == [
        (b"table", b"float32", 4, [5, 2], [None, None]),
        (b"places", b"int64", 8, [-1], [b"n"]),
        (b"rows", b"float32", 4, [-1, 2], [b"n", None]),
    ]
    assert not lookup.code.model_input(-1)


def test_measuring_needs_only_the_free_shapes(lookup):
    caller = Caller(lookup)
    caller.inputs[1].rank, caller.inputs[1].shape[0] = 1, 7
    assert caller.call("measure") == (OK, "")
    (rows,) = caller.outputs
    assert (rows.rank, rows.shape[:2], rows.bytes) == (2, [7, 2], 56)
    assert caller.context.workspace.bytes > 0 == caller.context.state.bytes == caller.context.weights.bytes


def test_any_size_runs_and_an_empty_tensor_needs_no_memory(lookup):
    for places in ([4, 0, -1], [1] * 1000):
        assert_close(lookup(TABLE, np.int64(places)), [TABLE[places]])
    caller = Caller(lookup).ready(TABLE, np.int64([]))
    caller.inputs[1].data = caller.outputs[0].data = None
    assert caller.call("run") == (OK, "")


def change(path, value):
    def apply(caller):
        *way, last = (int(step) if step.isdigit() else step for step in path.split("."))
        holder = caller
        for step in way:
            holder = holder[step] if isinstance(step, int) else getattr(holder, step)
        new = value(caller) if callable(value) else value
        holder.__setitem__(last, new) if isinstance(last, int) else setattr(holder, last, new)

    return apply


@pytest.mark.parametrize(
    ("spoil", "status", "message"),
    [
        (change("inputs.0.rank", 3), BAD_INPUT, "input 'table': the rank is 3, expected 2"),
        (change("inputs.0.shape.1", -12), BAD_INPUT, "input 'table': axis 1 is -12, expected 2"),
        (change("inputs.1.rank", 0), BAD_INPUT, "input 'places': axis 0 is free"),
        (change("inputs.1.shape.0", 2**62), BAD_INPUT, f"input 'places': axis 0 is {2**62}, which makes it too large"),
        (change("inputs.1.capacity", 15), BAD_INPUT, "input 'places' holds 15 bytes, expected 16"),
        (change("inputs.1.data", None), BAD_INPUT, "input 'places' holds 0 bytes, expected 16"),
        (change("inputs.0.data", lambda c: c.inputs[0].data + 2), BAD_INPUT, "input 'table' is not aligned"),
        (change("outputs.0.data", lambda c: c.inputs[0].data + 36), BAD_INPUT, "'rows' shares memory with an input"),
        (change("outputs.0.data", lambda c: c.context.workspace.data), BAD_INPUT, "shares memory with the workspace"),
        (change("outputs.0.capacity", 15), TOO_SMALL, "output 'rows' has room for 15 bytes, and needs 16"),
        (change("context.workspace.capacity", 100), TOO_SMALL, "the workspace has room for 100 bytes"),
        (change("context.workspace.data", None), TOO_SMALL, "the workspace has room for 0 bytes"),
        (change("context.threads", -1), BAD_INPUT, "the number of threads is -1"),
        (change("inputs", None), BAD_INPUT, "the inputs are NULL"),
    ],
)
def test_a_fault_of_the_caller_is_named(lookup, spoil, status, message):
    caller = Caller(lookup).ready(TABLE, np.int64([1, 2]))
    spoil(caller)
    answer = caller.call("run")
    assert answer[0] == status and message in answer[1]


def test_a_call_without_a_context_fails(lookup):
    assert lookup.code.model_run(None, None, None) == BAD_INPUT


def test_a_run_fails_with_the_message_of_a_session(lookup):
    with pytest.raises(Exception, match="gather0") as told:
        Session(LOOKUP).run([TABLE, np.int64([-77])])
    caller = Caller(lookup)
    with pytest.raises(Failed) as failure:
        caller.run(TABLE, np.int64([-77]))
    assert failure.value.args == (RUN_FAILED, str(told.value))
    assert_close(caller.run(TABLE, np.int64([3])), [TABLE[[3]]])


def test_shapes_that_break_an_assumption_run_as_in_a_session(tmp_path):
    add = Library(ADD, tmp_path / "add")
    tied = Library(model("g (float[n] a, float[n] b) => (float[k] c) { c = Concat<axis=0>(a, b) }"), tmp_path / "tied")
    for a, b in [(floats(3), floats(3, seed=1)), (floats(1), floats(40)), (floats(40), floats(1))]:
        assert_close(add(a, b), [a + b])
        assert_close(tied(a, b), [np.concatenate([a, b])])
    with pytest.raises(Failed, match=r"cannot take inputs of these shapes: node 'add0'") as failure:
        add(floats(2), floats(3))
    assert failure.value.args[0] == BAD_INPUT


def test_an_assumption_may_fail_in_the_middle_of_a_run(tmp_path):
    text = "g (float[n] x, bool[n] keep, float[m] y) => (float[k] z) { some = Compress(x, keep)  z = Add(some, y) }"
    library, x, y = Library(model(text), tmp_path), floats(5), floats(3, seed=1)
    for keep in (np.bool_([1, 0, 1, 1, 0]), np.bool_([0, 0, 1, 0, 0])):
        assert_close(library(x, keep, y), [x[keep] + y])


def test_shapes_that_only_numpy_takes_are_an_error_that_was_announced(tmp_path):
    text = "g (float[n, 3] x) => (float[?, ?] y) { s = Squeeze(x)  y = Relu(s) }"
    with pytest.warns(UserWarning, match="a plan for all others needs NumPy"):
        library = Library(model(text), tmp_path / "free")
    assert_close(library(floats(2, 3)), [np.maximum(floats(2, 3), 0)])
    with pytest.raises(Failed, match="must be compiled with their shapes fixed"):
        library(floats(1, 3))
    fixed = Library(model(text), tmp_path / "fixed", shapes={"x": (1, 3)})
    assert_close(fixed(floats(1, 3)), [np.maximum(floats(1, 3)[0], 0)])


def test_sizes_that_depend_on_data_are_asked_for(tmp_path):
    library = Library(model("g (float[n] x) => (int64[1, k] places) { places = NonZero(x) }"), tmp_path)
    caller = Caller(library).ready(x := np.maximum(floats(100_000), 0))
    assert (caller.outputs[0].shape[:2], caller.outputs[0].bytes) == ([1, -1], 0)
    assert_close(caller.run(x), [np.int64(np.nonzero(x))])
    assert 0 < caller.repeats < 8
    assert_close(library(np.zeros(9, np.float32)), [np.zeros((1, 0), np.int64)])


def test_the_workspace_of_a_loop_is_known_beforehand(tmp_path):
    shifting = model("""
        g (int64 turns, float[300] x) => (float[300] a, float[300] b, float[300] c) <bool go = {1}> {
            a, b, c = Loop(turns, go, x, x, x) <body = body (int64 i, bool on, p, q, r) => (bool on_, q_, r_, s) {
                on_ = Identity(on)  q_ = Identity(q)  r_ = Identity(r)  t = Add(p, r)  s = Sin(t)
            }>
        }
    """)
    caller, arguments = Caller(Library(shifting, tmp_path)), [np.int64(500), floats(300)]
    assert_close(caller.run(*arguments), Session(shifting, devices=["reference"]).run(arguments), atol=1e-4)
    (promised,) = re.findall(r"MODEL_WORKSPACE_BYTES (\d+)", (tmp_path / "model.h").read_text())
    assert (caller.repeats, caller.context.workspace.bytes) == (0, int(promised))


def test_calls_overlap_with_any_thread_count(tmp_path):
    text = "g (float[n, 200] x, float[200, 200] w) => (float[n, 200] y) { p = MatMul(x, w)  y = Softmax(p) }"
    library, w = Library(model(text), tmp_path), floats(200, 200) / 10

    def job(number):
        x, caller = floats(100 + number, 200, seed=number), Caller(library, threads=number % 5)
        powers = np.exp(x @ w)
        assert_close(caller.run(x, w), [powers / powers.sum(1, keepdims=True)])
        np.testing.assert_equal(caller.run(x, w), library(x, w))
        return caller.repeats

    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(job, range(20)))


def test_variables_live_in_the_callers_state(tmp_path):
    net = initialised()
    data = net.gives(accumulate(net, floats(2))).serialize()
    library, theirs = Library(data, tmp_path), LiteRt(data)
    first, second = Caller(library), Caller(library)
    for seed in range(3):
        assert_close(first.run(floats(2, seed=seed)), theirs.run([floats(2, seed=seed)]))
    assert f"MODEL_STATE_BYTES {first.context.state.bytes}\n" in (tmp_path / "model.h").read_text()
    assert [second.run(np.float32([1, 1]))[0].tolist() for _ in range(2)] == [[10, 20], [11, 21]]
    second.outputs[0].capacity = 0
    assert second.call("run")[0] == TOO_SMALL
    assert second.run(floats(2))[0].tolist() == [12, 22]
    ctypes.memset(second.context.state.data, 0, second.context.state.capacity)
    assert second.run(floats(2))[0].tolist() == [10, 20]
    ctypes.memset(second.context.state.data, 7, 8)
    assert second.call("run") == (BAD_INPUT, "the state is neither zero-filled nor as this model left it")


def test_a_variable_may_grow(tmp_path):
    net = Net()
    setup = net.subgraph()
    setup.op("ASSIGN_VARIABLE", [variable(setup), const(np.float32([7]))], None, [])
    net.op("CALL_ONCE", [], options("CallOnce", initSubgraphIndex=setup.index), [])
    old = net.op("READ_VARIABLE", [total := variable(net)], None, [out(np.float32, shape=1)])
    longer = net.op("CONCATENATION", [*old, floats(2)], options("Concatenation"), [out(np.float32, shape=3)])
    net.op("ASSIGN_VARIABLE", [total, *longer], None, [])
    caller = Caller(Library(net.gives(longer).serialize(), tmp_path))
    assert [caller.run(np.float32([n, n]))[0].tolist() for n in (1, 2)] == [[7, 1, 1], [7, 1, 1, 2, 2]]


def test_separate_weights_are_checked_against_the_code(tmp_path):
    other = onnx.load_from_string(AFFINE)
    other.graph.initializer[0].float_data[0] = 9
    library, _ = (
        Library(data, tmp_path / name, separate_weights=True)
        for name, data in (("own", AFFINE), ("other", other.SerializeToString()))
    )
    caller = Caller(library).ready(np.float32([[1, 0, 0]]))
    size = caller.context.weights.bytes
    memory = mmap.mmap(-1, size + 64)

    def answer(name, start=0, capacity=size):
        memory[start : start + size] = (tmp_path / name / "model.weights").read_bytes()
        caller.context.weights.data = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + start
        caller.context.weights.capacity = capacity
        return caller.call("run")

    assert caller.call("run") == (BAD_WEIGHTS, f"the weights have 0 bytes, expected {size}")
    assert answer("own", capacity=size - 1)[0] == BAD_WEIGHTS
    assert answer("own", start=8) == (BAD_WEIGHTS, "the weights are not aligned to 64 bytes")
    assert answer("other") == (BAD_WEIGHTS, "the weights are not those that were written with this code")
    assert answer("own") == (OK, "")
    assert caller.run(np.float32([[1, 0, 0]]))[0].tolist() == [[11, 22]]
