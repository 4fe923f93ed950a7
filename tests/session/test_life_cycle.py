"""Threads, closing, arenas, fork and pickles."""

import gc
import os
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from benchmarks.stress import stress
from sporeling import Arena, ModelError, RunError, Session
from sporeling.runtime import native_layout as layout
from sporeling.session import pickling
from tests.session.models import AFFINE, COUNT, model

X, Y = np.float32([[1, 0, 2]]), [[21, 34]]
PATIENCE = 120  # seconds
COUNTER = Path(__file__).parents[1] / "ms/exported/2.10-counter"


def powers(size):
    return model(f"m (float[{size}, {size}] x) => (float[{size}, {size}] y) {{ s = MatMul(x, x)  y = MatMul(s, x) }}")


class Paused:
    """A run that stands still in a callback."""

    def __init__(self, pool, session):
        arrived, self.go = threading.Event(), threading.Event()
        self.future = pool.submit(session.run, [X], before=lambda *_: arrived.set() or self.go.wait(PATIENCE))
        assert arrived.wait(PATIENCE)


def in_child(check):
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.parametrize("change", [lambda session: session.resize({"x": (4, 3)}), Session.close])
def test_runs_go_at_once_and_a_change_waits_for_them(change):
    session = Session(AFFINE)
    with ThreadPoolExecutor() as pool:
        first, second = Paused(pool, session), Paused(pool, session)
        changed = pool.submit(change, session)
        first.go.set()
        assert first.future.result(PATIENCE)["y"].tolist() == Y
        with pytest.raises(TimeoutError):
            changed.result(0.05)
        second.go.set()
        assert second.future.result(PATIENCE)["y"].tolist() == Y
        changed.result(PATIENCE)


def test_a_resize_that_changes_nothing_does_not_wait():
    session = Session(AFFINE)
    session.resize({"x": (1, 3)})
    with ThreadPoolExecutor() as pool:
        run = Paused(pool, session)
        try:
            pool.submit(session.resize, {"x": (1, 3)}).result(PATIENCE)
            assert not run.future.done()
        finally:
            run.go.set()
    with pytest.raises(RunError, match="from inside one of its runs"):
        session.run([X], before=lambda *_: session.resize({"x": (1, 3)}))


def test_closing_frees_everything_without_a_collection():
    gc.disable()
    try:
        with Session(AFFINE) as session:
            y = session.run([X])["y"]
            held = [weakref.ref(session._latest.program), weakref.ref(session._gate.idle[0])]
        assert [reference() for reference in held] == [None, None]
    finally:
        gc.enable()
    session.close()
    assert y.tolist() == Y and session.inputs[0].name == "x"
    for use in (
        lambda: session.run([X]),
        lambda: session.resize({}),
        lambda: session.plan,
        lambda: pickle.dumps(session),
    ):
        with pytest.raises(RunError, match="the session is closed"):
            use()


def test_sessions_in_one_arena_take_turns_in_the_same_blocks():
    arena, sizes = Arena(), (300, 200, 250)
    sessions = {size: Session(powers(size), arena=arena) for size in sizes}
    counting = Session(COUNT, arena=arena)

    def run(size):
        assert counting.run([size])["total"] == size
        return np.array_equal(sessions[size].run([2 * np.eye(size, dtype="f4")])["y"], 8 * np.eye(size))

    assert run(300) and run(200) and run(250)
    blocks = arena._state.words[layout.BLOCK_COUNT]
    alone = Session(powers(300))
    alone.run([np.eye(300, dtype="f4")])
    assert blocks < 3 * next(iter(alone._gate.idle[0].scratch.values())).words[layout.BLOCK_COUNT]
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(run, sizes * 5))
    sessions.pop(300).close()
    assert run(200)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("arena", [None, Arena()])
def test_a_child_can_use_a_session_that_another_thread_was_running(arena):
    session = Session(AFFINE, threads=2, arena=arena)

    def use():
        session.resize({"x": (1, 3)})
        return session.run([X])["y"].tolist() == Y

    with ThreadPoolExecutor() as pool:
        paused = Paused(pool, session)
        try:
            assert in_child(use) == 0
        finally:
            paused.go.set()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("device", "successor"), [("onnxruntime", "onnxruntime"), ("openvino", "cpu")])
def test_a_child_opens_its_device_again_or_falls_back(device, successor):
    session = Session(AFFINE, devices=[device, "cpu"])
    session.run([X])
    assert in_child(lambda: session.run([X])["y"].tolist() == Y and session.plan.steps[0].device == successor) == 0
    assert session.plan.steps[0].device == device


def test_a_pickle_keeps_options_and_shapes_and_outlives_its_file(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(powers(2))
    session = Session(path, outputs=["s"], threads=1)
    session.resize({"x": (3, 3)})
    stored = pickle.dumps(session)
    path.write_bytes(AFFINE)
    copy = pickle.loads(stored)
    assert copy.outputs == session.outputs
    assert copy.run([np.full((3, 3), 2, "f4")])["s"].tolist() == [[12] * 3] * 3


def test_a_large_file_is_only_named_and_must_not_change(tmp_path, monkeypatch):
    monkeypatch.setattr(pickling, "_LARGEST_CARRIED", 0)
    (path := tmp_path / "m.onnx").write_bytes(AFFINE)
    stored = pickle.dumps(Session(path))
    assert AFFINE not in stored and pickle.loads(stored).run([X])["y"].tolist() == Y
    path.write_bytes(powers(2))
    with pytest.raises(ModelError, match=r"m\.onnx: the model has changed since"):
        pickle.loads(stored)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_threads_that_run_resize_update_and_fork_get_right_answers():
    done = stress(threads=3, seconds=0.5)
    assert min(done[action] for action in ("resizes", "updates", "forks")) >= 3


def test_memory_for_a_huge_input_is_given_back_after_a_small_one():
    session = Session(model("m (float[n, m] x) => (float y) { s = Softmax(x)  y = ReduceSum<keepdims = 0>(s) }"))
    blocks = []
    for rows in (5000, 4000, 10):
        np.testing.assert_allclose(session.run([np.ones((rows, 1024), "f4")])["y"], rows, rtol=1e-3)
        blocks.append(next(iter(session._gate.idle[0].scratch.values())).words[layout.BLOCK_COUNT])
    assert blocks[0] == blocks[1] > blocks[2] == 0


def test_variables_pass_through_a_pickle():
    session = Session(COUNTER / "model.mindir")
    feeds = [np.ones(port.shape, port.dtype) for port in session.inputs]
    first = session.run(feeds)
    second = pickle.loads(pickle.dumps(session)).run(feeds)
    np.testing.assert_equal(second, session.run(feeds))
    assert not np.array_equal(*(next(iter(results.values())) for results in (first, second)))


def test_a_pickle_of_the_first_version_still_opens():
    session = pickle.loads((Path(__file__).parent / "pickles/version1.pickle").read_bytes())
    assert session.inputs[0].shape == (1, 3)
    assert {name: x.tolist() for name, x in session.run([X]).items()} == {"p": [[11, 14]], "y": [[111, 214]]}


def test_closing_does_not_wait_for_a_run_that_was_interrupted_as_it_began():
    session = Session(AFFINE)
    session.run([X])
    session._gate.idle.pop()
    with ThreadPoolExecutor() as pool:
        assert pool.submit(session.close).result(PATIENCE) is None
