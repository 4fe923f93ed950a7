"""Binding a session's threads to cores."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from sporeling import InputError, RunError, Session
from sporeling.runtime import cores
from tests.cpu.test_native_threads import in_a_child
from tests.session.models import AFFINE, model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's affinity masks")

ALLOWED = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
LARGE = model("g (float[n, 200] x) => (float[n, 200] y) { y = Softmax(x) }")
X = np.random.default_rng(0).standard_normal((1500, 200), np.float32)
needs_two_cores = pytest.mark.skipif(len(ALLOWED) < 2, reason="needs two cores")


def masks_of_other_threads():
    others = [int(task) for task in os.listdir("/proc/self/task") if int(task) != os.getpid()]
    return sorted(sorted(os.sched_getaffinity(task)) for task in others)


@needs_two_cores
def test_only_the_threads_of_a_bound_session_are_bound_also_after_a_fork():
    first, last = ALLOWED[:1], ALLOWED[-1:]
    sessions = [Session(LARGE, threads=2, cores=wanted) for wanted in (first, None, last, first)]
    expected = Session(LARGE, threads=1).run([X])["y"]

    def test():
        is_right = all(np.array_equal(session.run([X])["y"], expected) for session in sessions * 2)
        return is_right and sorted(os.sched_getaffinity(0)) == ALLOWED

    assert test()
    assert in_a_child(lambda: test() and masks_of_other_threads() == [first, ALLOWED, last])


@needs_two_cores
def test_the_caller_works_on_the_cores_and_gets_its_own_back_after_a_failure():
    def current_core():
        with open("/proc/thread-self/stat") as file:
            return int(file.read().rpartition(") ")[2].split()[36])

    for core in ALLOWED[:2]:
        assert cores.choose([core]).call(current_core) == core
    picking = model("g (float[3] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }")
    with pytest.raises(RunError):
        Session(picking, cores=ALLOWED[:1]).run([np.zeros(3, np.float32), np.array([7])])
    assert sorted(os.sched_getaffinity(0)) == ALLOWED


@needs_two_cores
def test_threads_that_a_callback_starts_are_not_bound():
    bound, free = Session(AFFINE, cores=ALLOWED[:1]), Session(LARGE, threads=2)

    def test():
        bound.run([np.zeros((2, 3), np.float32)], before=lambda *_: free.run([X]))
        return masks_of_other_threads() == [ALLOWED] and sorted(os.sched_getaffinity(0)) == ALLOWED

    assert in_a_child(test)


@pytest.mark.parametrize("wanted", [None, ALLOWED[:1]])
def test_a_run_binds_only_when_asked(monkeypatch, wanted):
    session, calls = Session(AFFINE, cores=wanted), []
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, mask: calls.append(sorted(mask)))
    session.run([np.zeros((2, 3), np.float32)])
    assert calls == ([wanted, ALLOWED] if wanted else [])


def test_threads_default_to_the_number_of_cores():
    assert Session(AFFINE, cores=np.array(ALLOWED[:1] * 2))._threads == 1
    assert Session(AFFINE, cores=iter(ALLOWED))._threads == len(ALLOWED)
    assert Session(AFFINE, cores=ALLOWED[:1], threads=3)._threads == 3


@pytest.mark.parametrize("wanted", [[], 0, "0", "little", b"\0", [-1], [True], [0.0], [[0]], {0: 1}])
def test_what_names_no_cores_is_refused(wanted):
    with pytest.raises(InputError, match="cores must be a list of core numbers, 'big', 'middle' or None, got "):
        Session(AFFINE, cores=wanted)


def test_cores_outside_the_mask_are_named(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 5})
    with pytest.raises(InputError, match="cores has 3-4, 9, but this process may use only the cores 0-2, 5"):
        Session(AFFINE, cores=[0, 3, 4, 9])


def test_cores_that_were_taken_away_are_an_error():
    with pytest.raises(RunError, match="cannot bind a thread to the cores 9999: "):
        cores.Cores((9999,), 1).call(int)


PHONE = [378] * 4 + [871] * 3 + [1024]


@pytest.mark.parametrize(
    ("capacities", "frequencies", "allowed", "big", "middle"),
    [
        (PHONE, [], range(8), [7], [4, 5, 6]),
        ([200, 200, 600, 800, 1024], [9, 9, 1, 1, 1], range(5), [4], [2, 3]),
        ([], [1400, 1400, 1800, 1800], range(4), [2, 3], [0, 1]),
        ([1024] * 4, [5000, 4900, 3800, 3800], range(4), [0, 1], [2, 3]),  # a favoured core is not a sort of its own
        ([1024] * 3, [3000] * 3, range(3), [0, 1, 2], [0, 1, 2]),
        ([], [], range(2), [0, 1], [0, 1]),
        (["", "junk"], ["<unknown>"], range(2), [0, 1], [0, 1]),
        (PHONE, [], [0, 4, 5], [4, 5], [4, 5]),
        (PHONE, [], [0, 1], [0, 1], [0, 1]),
    ],
)
def test_big_and_middle_cores(monkeypatch, tmp_path, capacities, frequencies, allowed, big, middle):
    for name, values in (("cpu_capacity", capacities), ("cpufreq/cpuinfo_max_freq", frequencies)):
        for core, value in enumerate(values):
            (path := tmp_path / f"sys/devices/system/cpu/cpu{core}" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")
            (tmp_path / "sys/devices/system/cpu/cpuidle").mkdir(exist_ok=True)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    assert cores.choose("big", str(tmp_path)) == (tuple(big), len(big))
    assert cores.choose("middle", str(tmp_path)) == (tuple(middle), len(middle))


def test_the_command_line_takes_cores(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(AFFINE)

    def bench(text):
        command = [sys.executable, "-m", "sporeling", "bench", path, "--runs", "1", "--json", "--cores", text]
        return subprocess.run(command, capture_output=True, text=True)

    assert json.loads(bench(f"{ALLOWED[0]}-{ALLOWED[0]}, {ALLOWED[0]}").stdout)["threads"] == 1
    assert "--cores takes big, middle, or numbers such as 0,2-3, got '1-0'" in bench("1-0").stderr
