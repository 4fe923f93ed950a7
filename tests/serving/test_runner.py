import asyncio
import gc
import os
import pickle
import subprocess
import sys
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
import pytest

from sporeling import InputError, QueueFull, RunError, Runner, Session
from sporeling.runtime import native_layout as layout
from sporeling.serving import runner as runner_module
from sporeling.serving.lending import Shares
from tests.serving.helpers import PATIENCE, Held, affine, row, wait_until
from tests.session.models import AFFINE, COUNT

FOREVER = [np.int64(2**62)]


@pytest.fixture
def held():
    device = Held()
    yield device
    device.go.set()


def running(runner):
    return list(runner._executor._lender._contexts.values())


def test_every_caller_gets_its_own_answer():
    with Runner(AFFINE, workers=3, threads=1, queue_size=2) as runner, ThreadPoolExecutor(8) as callers:
        futures = [runner.submit(row(number)) for number in range(200)]
        answers = callers.map(lambda number: runner.run(row(number)), range(200))
        assert all(isinstance(future, Future) for future in futures)
        assert [future.result()["y"].tolist() for future in futures] == list(map(affine, range(200)))
        assert [answer["y"].tolist() for answer in answers] == list(map(affine, range(200)))
        assert (runner.inputs, runner.outputs) == (Session(AFFINE).inputs, Session(AFFINE).outputs)


@pytest.mark.parametrize("name", ["workers", "threads", "queue_size", "max_batch"])
@pytest.mark.parametrize("value", [-1, 1.5, True, "2"])
def test_a_wrong_option_is_named(name, value):
    with pytest.raises(InputError, match=name):
        Runner(AFFINE, **{name: value})


def test_a_bad_request_fails_alone():
    with Runner(AFFINE, workers=1) as runner:
        with pytest.raises(InputError, match="no input 'z'"):
            runner.submit({"z": 1})
        bad, good = runner.submit([np.float32([[1, 2]])]), runner.submit(row(1))
        assert isinstance(bad.exception(), InputError) and good.result()["y"].tolist() == affine(1)


def test_the_queue_is_bounded_and_keeps_its_order(held):
    runner = Runner(AFFINE, workers=2, queue_size=2, devices=[held])
    futures = [runner.submit(row(number), block=False) for number in range(4)]
    held.wait_for(2)
    for refused in (runner.submit, runner.run):
        with pytest.raises(QueueFull, match="queue of 2 is full"):
            refused(row(9), block=False)
    with pytest.raises(QueueFull, match=r"no room for 0\.01 s"):
        runner.submit(row(9), timeout=0.01)
    with pytest.raises(RunError, match=r"timeout of 0\.01 s"):
        runner.run(row(9), timeout=0.01)
    with ThreadPoolExecutor(1) as other:
        blocked = other.submit(runner.submit, row(4))
        wait_until(lambda: runner._dispatcher.count_waiting() == 3)
        assert not blocked.done() and len(held.seen) == 2
        assert futures.pop(2).cancel()  # which makes room
        futures.append(blocked.result(PATIENCE))
    held.go.set()
    assert [future.result()["y"].tolist() for future in futures] == list(map(affine, [0, 1, 3, 4]))
    assert sorted(x[0, 0] for x in held.seen) == [0, 1, 3, 4]


def test_a_caller_without_room_is_served_after_the_threads_have_idled(held, monkeypatch):
    monkeypatch.setattr("sporeling.serving.dispatch._LINGER", 0.001)
    runner = Runner(AFFINE, workers=1, queue_size=0, devices=[held])
    with ThreadPoolExecutor(2) as callers:
        first = callers.submit(runner.run, row(0))
        held.wait_for(1)
        second = callers.submit(runner.run, row(1), timeout=PATIENCE)
        assert not wait([second], 0.05).done
        held.go.set()
        assert [first.result()["y"].tolist(), second.result()["y"].tolist()] == [affine(0), affine(1)]


def test_submit_copies_the_inputs(held):
    runner, feeds = Runner(AFFINE, workers=1, devices=[held]), row(1)
    _, future = runner.submit(row(0)), runner.submit(feeds)
    feeds[0][:] = 7
    held.go.set()
    assert future.result()["y"].tolist() == affine(1)


def test_a_timeout_covers_the_wait_and_the_run():
    with Runner(COUNT, workers=1) as runner:
        long, late = runner.submit(FOREVER, timeout=0.05), runner.submit([np.int64(1)], timeout=0.001)
        assert "timeout of 0.05 s" in str(long.exception()) and "timeout of 0.001 s" in str(late.exception())
        assert runner.run([np.int64(3)], timeout=float("inf"))["total"] == 3


def test_callbacks_may_use_the_runner(held):
    runner, results = Runner(AFFINE, workers=1, queue_size=0, devices=[held]), []

    def again(_):
        results.extend([runner.run(row(1)), runner.submit(row(2))])
        runner.close()
        raise SystemExit

    runner.submit(row(0)).add_done_callback(again)
    held.go.set()
    wait_until(lambda: results)
    assert [results[0]["y"].tolist(), results[1].result(PATIENCE)["y"].tolist()] == [affine(1), affine(2)]


def test_awaiting_leaves_the_event_loop_free(held):
    async def main():
        tasks = [asyncio.create_task(runner.run_async(row(number))) for number in range(6)]
        while not held.seen:
            await asyncio.sleep(0.001)
        with pytest.raises(QueueFull):
            await runner.run_async(row(9), block=False)
        with pytest.raises(RunError, match="timeout"):
            await runner.run_async(row(9), timeout=0.01)
        tasks.pop(4).cancel()
        await asyncio.sleep(0.001)
        held.go.set()
        return [*await asyncio.gather(*tasks), await runner.submit(row(6))]

    runner = Runner(AFFINE, workers=1, queue_size=1, devices=[held])
    assert [answer["y"].tolist() for answer in asyncio.run(main())] == list(map(affine, [0, 1, 2, 3, 5, 6]))
    assert [x[0, 0] for x in held.seen] == [0, 1, 2, 3, 5, 6]


def test_cancelling_a_task_stops_its_run_and_no_other():
    async def main():
        first, second = (asyncio.create_task(runner.run_async(FOREVER)) for _ in range(2))
        while len(running(runner)) < 2:
            await asyncio.sleep(0.001)
        first.cancel()
        assert (await runner.run_async([np.int64(5)], timeout=PATIENCE))["total"] == 5
        assert first.cancelled() and not second.done()
        await asyncio.to_thread(runner.close, cancel=True)
        with pytest.raises(RunError, match="cancelled"):
            await second

    with Runner(COUNT, workers=2) as runner:
        asyncio.run(main())


@pytest.mark.parametrize(("lend", "alone", "in_pairs"), [(True, [3], [2, 1]), (False, [1], [1, 1])])
def test_idle_cores_are_lent_and_taken_back_in_mid_run(monkeypatch, lend, alone, in_pairs):
    monkeypatch.setattr("sporeling.session.options.usable_cores", lambda: 3)
    runner = Runner(COUNT, lend=lend)

    def threads_become(expected):
        wait_until(lambda: [context.words[layout.THREADS] for context in running(runner)] == expected)

    try:
        runner.submit(FOREVER)
        threads_become(alone)
        second = runner.submit(FOREVER)
        threads_become(in_pairs)
        second.abandon()
        threads_become(alone)
    finally:
        runner.close(cancel=True)


def test_shares():
    assert runner_module._shares(None, None, True, 8)[:2] == (8, 1)
    assert runner_module._shares(2, None, True, 8)[:2] == (2, 4)
    assert runner_module._shares(None, 3, True, 8)[:2] == (2, 3)
    assert Shares(2, 2, cores=16, most=16).among(1) == [4]  # only what the workers own
    assert Shares(8, 2, cores=4, most=4).among(3) == [2, 2, 2]
    assert Shares(4, 2, cores=8, most=8, kept=1).among(1) == [5]


def test_close_finishes_what_was_taken_on(held):
    runner = Runner(AFFINE, workers=1, devices=[held])
    futures = [runner.submit(row(number)) for number in range(3)]
    threading.Timer(0.02, held.go.set).start()
    runner.close()
    assert [future.result(0)["y"].tolist() for future in futures] == list(map(affine, range(3)))
    for call in (runner.run, runner.submit):
        with pytest.raises(RunError, match="closed"):
            call(row(0))
    runner.close()


def test_an_error_in_with_cancels_everything():
    with ThreadPoolExecutor(2) as callers:
        with pytest.raises(KeyError), Runner(COUNT, workers=2) as runner:
            ours, callers_own = runner.submit(FOREVER), callers.submit(runner.run, FOREVER)
            wait_until(lambda: len(running(runner)) == 2)
            queued, callers_queued = runner.submit(FOREVER), callers.submit(runner.run, FOREVER)
            wait_until(lambda: runner._dispatcher.count_waiting() == 2)
            raise KeyError
        assert wait([queued], 0).done and queued.cancelled()
        assert all("cancelled" in str(future.exception()) for future in (ours, callers_own, callers_queued))


def test_a_forgotten_runner_finishes_and_goes(held):
    before = set(threading.enumerate())
    runner = Runner(AFFINE, workers=2, devices=[held])
    futures, session = [runner.submit(row(number)) for number in range(4)], weakref.ref(runner._session)
    del runner
    held.go.set()
    assert [future.result()["y"].tolist() for future in futures] == list(map(affine, range(4)))
    wait_until(lambda: set(threading.enumerate()) <= before)
    gc.collect()
    assert session() is None


def test_the_interpreter_waits_for_the_requests(tmp_path):
    (path := tmp_path / "count.onnx").write_bytes(COUNT)
    script = """if True:
        import sys, sporeling
        assert "concurrent.futures" not in sys.modules
        runner = sporeling.Runner(sys.argv[1], workers=1)
        for _ in range(3):
            runner.submit([3_000_000]).add_done_callback(lambda future: print(int(future.result()["total"])))
    """
    Session(path)
    ended = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, timeout=PATIENCE)
    assert (ended.returncode, ended.stdout.split(), ended.stderr) == (0, ["3000000"] * 3, "")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_starts_with_an_empty_queue():
    runner = Runner(COUNT, workers=1, queue_size=1)
    futures = [runner.submit(FOREVER), runner.submit(FOREVER)]
    wait_until(lambda: running(runner))
    if (child := os.fork()) == 0:
        try:
            total = runner.submit([np.int64(7)], block=False).result(PATIENCE)["total"]
            runner.close()
            os._exit(int(total))
        finally:
            os._exit(1)
    status = os.waitpid(child, 0)[1]
    were_done = [future.done() for future in futures]
    runner.close(cancel=True)
    assert (os.waitstatus_to_exitcode(status), were_done) == (7, [False, False])


def test_changes_reach_every_worker_whole():
    with Runner(AFFINE, workers=2, max_batch=4) as runner:
        futures = [runner.submit(row(1)) for _ in range(30)]
        runner.update_weights({"w": np.zeros((3, 2), np.float32), "b": np.float32([5, 6])})
        assert all(future.result()["y"].tolist() in (affine(1), [[5, 6]]) for future in futures)
        runner.resize({"x": (2, 3)})
        with pickle.loads(pickle.dumps(runner)) as copy:
            for each in (runner, copy):
                assert each.outputs[0].shape == (2, 2)
                assert each.submit([np.ones((2, 3), np.float32)]).result()["y"].tolist() == [[5, 6]] * 2
