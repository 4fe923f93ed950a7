"""Runs programs in processes of their own, since `install()` cannot be undone."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")
EXEC = ("-m", "sporeling", "exec")


def python(*arguments, **settings):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=900, **settings)


def output(*arguments, **settings):
    finished = python(*arguments, **settings)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def transcripts(program, folder):
    """What a program that uses `transcript.show` prints: on Sporeling, and on the runtime that it is written for."""

    def lines(*start, parse_float=float):
        printed = output(*start, PROGRAMS / program, cwd=folder)
        return [json.loads(line, parse_float=parse_float) for line in printed.splitlines()]

    return lines(*EXEC), lines(parse_float=lambda text: pytest.approx(float(text), abs=1e-5))


def assert_same(ours, theirs):
    assert theirs
    assert [(mine, other) for mine, other in zip(ours, theirs, strict=True) if mine != other] == []
