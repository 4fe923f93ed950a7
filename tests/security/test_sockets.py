"""The default path opens no socket. Python's audit hook sees Python's; `strace`, where there is one, sees them all."""

import os
import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest

from tests.formats.tflite.nets import floats, single

CASE = Path(__file__).parents[1] / "ms/cases/matmul_bias_relu"
STRACE = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=%network", "-e", "signal=none", "-o"]

WATCH = """
import sys
sys.addaudithook(lambda event, _: event.startswith("socket.") and print("SOCKET", event, flush=True))
"""
LOAD_AND_RUN = """
import numpy, sporeling
for path in sys.argv[1:]:
    session = sporeling.Session(path)
    session.run([numpy.ones([1 if isinstance(n, str) else n for n in x.shape], x.dtype) for x in session.inputs])
print("compiled" if "llvmlite" in sys.modules else "mapped")
"""
COMMANDS = """
from sporeling import cli
for path in sys.argv[1:]:
    for command in ("run", "inspect"):
        try:
            cli.main([command, path])
        except SystemExit as end:
            assert not end.code
print("commanded")
"""


@pytest.fixture
def watched(tmp_path):
    """Runs a program, and gives what it printed, and the calls that `strace` saw."""
    log = tmp_path / "calls"
    may_trace = shutil.which("strace") and subprocess.run([*STRACE, log, "true"], capture_output=True).returncode == 0
    own = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}

    def run(program, *arguments):
        command = [*([*STRACE, log] if may_trace else []), sys.executable, "-c", WATCH + program, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, env=own | {"SPORELING_CACHE": str(tmp_path)})
        assert done.returncode == 0, done.stderr
        return done.stdout, log.read_text() if may_trace else None

    return run


def test_the_watchers_see_a_socket(watched):
    said, calls = watched("import socket; socket.socket(socket.AF_UNIX).close()")  # it is never connected
    assert "SOCKET" in said
    assert calls is None or "socket(AF_UNIX" in calls


def test_no_socket_is_opened(watched, tmp_path):
    (lite := tmp_path / "model.tflite").write_bytes(single("TANH", [floats(2, 3)]).serialize())
    models = [files("sporeling") / "demo/digits.onnx", lite, CASE / "model.ms", CASE / "model.mindir"]
    for program, ending in ((LOAD_AND_RUN, "compiled"), (LOAD_AND_RUN, "mapped"), (COMMANDS, "commanded")):
        said, calls = watched(program, *models)
        assert said.split()[-1] == ending
        assert "SOCKET" not in said
        assert not calls
