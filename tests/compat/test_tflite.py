"""The drop-in for LiteRT."""

import os

import numpy as np
import pytest

from sporeling.compat.tflite import Interpreter
from tests.compat.processes import EXEC, assert_same, output, transcripts
from tests.compat.tflite_models import dense, shaped, write_models
from tests.formats.tflite.nets import Net, floats, options

INSTALL = "from sporeling.compat import tflite; tflite.install(); tflite.install()\n"


def test_a_program_prints_what_it_does_on_litert(tmp_path):
    write_models(tmp_path)
    assert_same(*transcripts("for_litert.py", folder=tmp_path))


def test_an_inner_tensor_is_computed_when_it_is_asked_for(tmp_path):
    (path := tmp_path / "gone.tflite").write_bytes(dense().serialize())
    interpreter = Interpreter(path)
    path.unlink()
    interpreter.resize_tensor_input(1, [2, 3])
    interpreter.allocate_tensors()
    for x in (floats(2, 3, seed=1), floats(2, 3, seed=2)):
        interpreter.set_tensor(1, x)
        interpreter.invoke()
        np.testing.assert_allclose(interpreter.get_tensor(2), x @ floats(2, 3).T, atol=1e-6)
    interpreter.invoke()
    interpreter.set_tensor(1, x)
    with pytest.raises(ValueError, match=r"tensor 2 \('t2'\) has no value"):
        interpreter.get_tensor(2)
    with pytest.raises(ValueError, match="is a constant"):
        interpreter.set_tensor(0, x)
    with pytest.raises(RuntimeError, match=r"'t1'.* cannot become \[-1, 3\]"):
        interpreter.resize_tensor_input(1, [-1, 3])


def test_a_tensor_may_be_listed_as_two_inputs():
    net = Net()
    x, y = net.input(floats(2)), net.input(floats(2))
    net.gives(net.op("SUB", [x, y], options("Sub"), shaped(2))).graph.inputs = [x, x, y]
    interpreter = Interpreter(model_content=net.serialize())
    interpreter.allocate_tensors()
    interpreter.set_tensor(x, np.float32([5, 7]))
    interpreter.set_tensor(y, np.float32([1, 2]))
    interpreter.invoke()
    assert interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).tolist() == [4, 5]


def test_all_the_import_names_give_it_and_litert_stays_unloaded(tmp_path):
    (library := tmp_path / "site-packages").mkdir()
    (library / "prober.py").write_text("try: import tensorflow\nexcept ImportError: tensorflow = None\n")
    program = """if True:
        import psutil, prober, tensorflow as tf, tflite_runtime.interpreter
        from ai_edge_litert import interpreter, schema_py_generated
        from tensorflow.lite.python.interpreter import Interpreter
        assert tf.lite.Interpreter is tflite_runtime.interpreter.Interpreter is interpreter.Interpreter is Interpreter
        assert Interpreter is tflite.Interpreter and prober.tensorflow is None and not hasattr(tf, "keras")
        assert not any("litert" in part.path.lower().rpartition("/")[2] for part in psutil.Process().memory_maps())
    """
    output("-c", INSTALL + program, cwd=library)


@pytest.mark.parametrize(
    "start",
    [
        ["-c", INSTALL + "assert 'tensorflow' not in __import__('sys').modules\n"],
        ["-c", "import tensorflow\n" + INSTALL],
        [*EXEC, "-c", ""],
    ],
    ids=["before", "after", "exec"],
)
def test_an_installed_tensorflow_keeps_all_but_its_interpreter(tmp_path, start):
    (package := tmp_path / "tensorflow").mkdir()
    (package / "__init__.py").write_text("from tensorflow import lite\nkeras = 'whole'\n")
    (package / "lite.py").write_text("Interpreter = TFLiteConverter = 'theirs'\n")
    program = "import tensorflow as tf; print(tf.keras, tf.lite.TFLiteConverter, tf.lite.Interpreter.__module__)"
    folders = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    printed = output(*start[:-1], start[-1] + program, env=os.environ | {"PYTHONPATH": folders})
    assert printed.startswith("whole theirs sporeling.")
