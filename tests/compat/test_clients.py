"""Unchanged programs give ONNX Runtime's answers. They are listed in benchmarks/clients-requirements.txt."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from benchmarks.race import relative_error
from tests.compat.processes import EXEC, output

pytestmark = pytest.mark.slow

JOBS = {
    "rapidocr": "rapidocr_line rapidocr_page",
    "magika": "magika",
    "silero_vad": "silero_vad silero_vad_16k silero_vad_sequence",
    "piper": "piper piper_hebrew piper_arabic",
    "faster_whisper": "faster_whisper_vad",
    "fastembed": "fastembed",
    "kokoro_onnx": "kokoro",
}


@pytest.mark.parametrize(("package", "job"), [(package, job) for package, jobs in JOBS.items() for job in jobs.split()])
def test_a_client_gives_the_same_answers(package, job, tmp_path):
    if find_spec(package) is None:
        pytest.skip(f"{package} is not installed")

    def answers(*start):
        output(*start, "-m", "benchmarks.client_jobs", job, tmp_path / "answers.npz", cwd=Path(__file__).parents[2])
        with np.load(tmp_path / "answers.npz") as saved:
            return list(saved.values())

    theirs = answers()
    assert all(answer.size for answer in theirs)
    assert relative_error(answers(*EXEC), theirs) < 1e-3
