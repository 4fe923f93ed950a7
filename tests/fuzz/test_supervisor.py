"""A search outlives whatever its inputs do."""

import argparse
import faulthandler
import os
import signal
import time

import pytest

from fuzz.arguments import keep, named_cases, seed_range
from fuzz.supervisor import Fault, Supervisor


def misbehave(seed):
    if seed == 1:
        faulthandler.disable()
        os.kill(os.getpid(), signal.SIGSEGV)
    if seed == 3:
        os._exit(7)
    return 10 // (seed - 2), os.getpid()


def test_crashes_and_exceptions_are_named_by_their_seeds():
    with Supervisor(misbehave) as supervisor:
        found = dict(supervisor.search(range(6)))
    assert (found[1], found[3]) == (Fault("crash", "SIGSEGV"), Fault("crash", "exit status 7"))
    assert found[2].kind == "ZeroDivisionError" and "misbehave" in found[2].detail
    assert [found[seed][0] for seed in (0, 4, 5)] == [-5, 5, 3]
    assert os.getpid() != found[0][1] != found[4][1] == found[5][1]


def test_a_hang_is_ended():
    with Supervisor(time.sleep, patience=0.2) as supervisor:
        assert supervisor(1000).kind == "hang"


def test_seeds():
    assert (seed_range("3:6"), seed_range("4")) == (range(3, 6), range(4, 5))
    with pytest.raises(argparse.ArgumentTypeError, match="FIRST:END"):
        seed_range("3-6")


def test_a_kept_case_runs_in_place_of_the_seeds(tmp_path):
    (failing,) = named_cases([], range(7, 8), lambda seed: {"size": seed})
    keep(tmp_path / "kept", *failing)
    assert list(named_cases(list(tmp_path.glob("kept/*")), range(3), str)) == [("seed-7", {"size": 7})]
