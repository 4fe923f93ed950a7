"""On a real Ray of this machine alone."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile

import numpy as np
import pytest

from sporeling import Session, UnsupportedError
from sporeling.ray import deployment, predict
from tests.manual import DEMO, PAGES, python_examples
from tests.serving.helpers import affine
from tests.session.models import AFFINE, model

BRANCHED = model("""
    g (float[batch, 3] x) => (float[batch, 2] y, float[batch, 3] side)
    <float[3, 2] w = {1, 2, 3, 4, 5, 6}, float[2] b = {10, 20}>
    { p = MatMul(x, w)  y = Add(p, b)  side = Neg(x) }
""")


def test_ray_is_an_extra(monkeypatch):
    for module in ("ray.data", "ray.serve"):
        monkeypatch.setitem(sys.modules, module, None)
    for call in (lambda: predict(None, AFFINE), lambda: deployment(AFFINE)):
        with pytest.raises(UnsupportedError, match=r"sporeling\[ray\]"):
            call()


@pytest.mark.skipif(not importlib.util.find_spec("ray") or sys.platform != "linux", reason="needs Ray on Linux")
def test_a_killed_worker_loses_no_rows_and_the_manuals_examples_run(tmp_path):
    """One test, in a process of its own: Ray takes long to start, and changes the process that starts it."""
    (tmp_path / "model.onnx").write_bytes(BRANCHED)
    (manual := tmp_path / "manual").mkdir()
    shutil.copy(DEMO / "digits.onnx", manual / "model.onnx")
    examples = [example for page in PAGES for example in python_examples(page, on_ray=True)]
    for number, example in enumerate(examples):
        (manual / f"example{number}.py").write_text(example)
    # Without this file Ray asks the clouds' metadata addresses where it is, even with its usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryDirectory() as short:  # the paths of its sockets have a limit
        settings = {
            "HOME": str(tmp_path),
            "RAY_TMPDIR": short,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps it to the loopback address
            "RAY_worker_niceness": "0",  # or the other tests would starve its workers
            "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",  # for a busy machine
            "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "120",
        }
        script = [sys.executable, os.path.join(os.path.dirname(__file__), "ray_job.py")]
        ended = subprocess.run(script, cwd=tmp_path, env=os.environ | settings, capture_output=True, timeout=600)
    assert ended.returncode == 0, ended.stderr.decode()[-4000:]
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen["deaths"] == ["data", "serve"]
    assert sorted(seen["rows"]) == [[number, *affine(number)] for number in range(40)]
    assert seen["answers"] == list(map(affine, range(20)))
    assert seen["refusal"].endswith("expected float32[batch, 3], got float32[1, 1] (axis 1 is 1, not 3)")
    assert seen["http"] == [[200, {"y": affine(2), "side": [[-2, 0, 0]]}], [400, {"error": seen["refusal"]}]]
    expected = Session(manual / "model.onnx").run([np.zeros((1, 1, 8, 8), np.float32)])["probabilities"][0]
    assert len(seen["printed"]) == len(examples) > 0
    for printed in seen["printed"]:
        shown = [float(number) for number in re.findall(r"\d\.\d+(?:e-\d+)?", printed)]
        np.testing.assert_allclose(shown, expected, atol=1e-5, err_msg=printed)
