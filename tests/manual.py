"""Finds the examples in the manual, and makes the files that they name."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from sporeling.compat import mindspore_lite as mslite
from tests.compat.tflite_models import dense
from tests.ms.test_cases import recorded
from tests.session.models import model

ROOT = Path(__file__).parents[1]
DEMO = ROOT / "src/sporeling/demo"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])

_MLP = ROOT / "tests/ms/cases/ms_mlp"
_PROGRAM = "import onnxruntime\n\nonnxruntime.InferenceSession('model.onnx')\n"
_CLASSIFIER = model("""
    g (float[batch, 3, 8, 8] image) => (float[batch, 2] scores) <float[2, 3, 1, 1] w = {1, 2, 3, -3, 2, 1}>
    { c = Conv(image, w)  p = GlobalAveragePool(c)  scores = Flatten(p) }
""")


def python_examples(page, *, on_ray=False):
    """Those that use Ray would start one with its defaults, which asks the clouds' metadata addresses where it is."""
    found = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    return [block for block in found if bool(re.search(r"\bray\b", block)) == on_ray]


def command_examples(page):
    """The arguments of each run of `sporeling` lines. A line may need what the one before it wrote."""
    runs = re.findall(r"(?:^(?:    )?sporeling .*\n)+", page.read_text(), re.MULTILINE)
    return [tuple(line.split(maxsplit=1)[1] for line in run.splitlines()) for run in runs]


def furnish(folder):
    _add_digits(folder)
    _add_benchmark_files(folder)
    _add_classifier(folder)
    (folder / "model.tflite").write_bytes(dense().serialize())
    (folder / "package").mkdir()
    for name in ("program.py", "package/module.py"):
        (folder / name).write_text(_PROGRAM)


def _add_digits(folder):
    shutil.copy(DEMO / "digits.onnx", folder / "model.onnx")
    shutil.copy(DEMO / "digit.png", folder)
    np.save(folder / "input.npy", np.load(DEMO / "digit.npy").reshape(1, 1, 8, 8).astype("f4"))
    plan = json.loads((ROOT / "tests/precision/plans/version1.json").read_text())
    digest = hashlib.sha256((folder / "model.onnx").read_bytes()).hexdigest()
    plan |= {"model_sha256": digest, "nodes": {"/0/0.9/Gemm": {"precision": "fp16"}}}
    (folder / "model.plan.json").write_text(json.dumps(plan))


def _add_benchmark_files(folder):
    (x,), (y,) = recorded(_MLP)
    built = mslite.Model()
    built.build_from_file(str(shutil.copy(_MLP / "model.ms", folder)), mslite.ModelType.MINDIR_LITE)
    x.tofile(folder / "input.bin")
    lines = [built.get_outputs()[0].name, y.ndim, *y.shape], y.flat
    (folder / "expected.txt").write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))


def _add_classifier(folder):
    """A tiny one stands in for ResNet."""
    (folder / "resnet50.onnx").write_bytes(_CLASSIFIER)
    (folder / "photos").mkdir()
    names = ["cat.jpg", *(f"photos/{number}.jpg" for number in range(16))]
    for name, pixels in zip(names, np.random.default_rng(0).integers(256, size=(len(names), 12, 16, 3), dtype="u1")):
        Image.fromarray(pixels).save(folder / name)
