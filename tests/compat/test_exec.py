"""`sporeling exec`"""

import os

import pytest

from tests.compat.processes import EXEC, output, python

PROGRAM = """
import sys, sitecustomize
print(__name__, __file__, sys.argv, sys.path, sitecustomize.MARK, input(), "numpy" in sys.modules)
if "fail" in sys.argv:
    raise KeyError("as it is")
sys.exit(7)
"""

PARENT = """
import multiprocessing, subprocess, sys

def origins():
    import mindspore_lite, onnxruntime
    from ai_edge_litert.interpreter import Interpreter
    print(*(thing.__module__ for thing in (mindspore_lite.Model, onnxruntime.InferenceSession, Interpreter)))

if __name__ == "__main__":
    (child := multiprocessing.get_context("spawn").Process(target=origins)).start()
    child.join()
    subprocess.run([sys.executable, "-c", "import onnxruntime; print(onnxruntime.__name__)"])
"""


@pytest.mark.parametrize(
    "arguments",
    [["program.py", "--help", "-I", "--", "-m", "two words"], ["-X", "utf8", "-m", "program", "--help", "fail"]],
)
def test_the_program_runs_as_it_does_under_python(tmp_path, arguments):
    (tmp_path / "program.py").write_text(PROGRAM)
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("MARK = 'its own'\n")
    folders = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    settings = {"cwd": tmp_path, "input": "typed\n", "env": os.environ | {"PYTHONPATH": folders}}
    ours, plain = (python(*start, *arguments, **settings) for start in (EXEC, ()))
    assert (ours.returncode, ours.stdout, ours.stderr) == (plain.returncode, plain.stdout, plain.stderr)
    assert plain.stdout.endswith("its own typed False\n")


def test_children_get_the_drop_ins_too(tmp_path):
    (tmp_path / "parent.py").write_text(PARENT)
    origins = [module.split(".")[:3] for module in output(*EXEC, tmp_path / "parent.py").split()]
    assert origins == [
        ["sporeling", "compat", name] for name in ("mindspore_lite", "onnxruntime", "tflite", "onnxruntime")
    ]


def test_an_option_that_would_leave_the_drop_ins_out_is_refused():
    finished = python(*EXEC, "-W", "ignore", "-uI", "-c", "print('ran')")
    assert (finished.returncode, finished.stdout) == (2, "") and "-I" in finished.stderr
