"""The manual's examples run, and its links lead somewhere. Pages with tests of their own are left to those."""

import hashlib
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.compat.tflite_models import dense

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/sporeling"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
TESTED_ELSEWHERE = {"extending.md", "opencl.md"}
EXCERPTS = {"passes.md"}
# These commands name files or devices that only their reader has.
NEEDS_MORE = re.compile(r"resnet|package\.module|hf://|expected\.txt")


def blocks(page):
    found = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    return [block for block in found if not re.search(r"import (sporeling\.)?ray", block)]


def commands(page):
    lines = re.findall(r"^(?:    )?sporeling (.*)$", page.read_text(), re.MULTILINE)
    return [line for line in lines if not NEEDS_MORE.search(line)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    shutil.copy(SOURCE / "demo/digits.onnx", folder / "model.onnx")
    shutil.copy(SOURCE / "demo/digit.png", folder)
    shutil.copy(ROOT / "tests/ms/converted/wq8/model.ms", folder)
    plan = json.loads((ROOT / "tests/precision/plans/version1.json").read_text())
    digest = hashlib.sha256((folder / "model.onnx").read_bytes()).hexdigest()
    plan |= {"model_sha256": digest, "nodes": {"/0/0.9/Gemm": {"precision": "fp16"}}}
    (folder / "model.plan.json").write_text(json.dumps(plan))
    np.save(folder / "input.npy", np.load(SOURCE / "demo/digit.npy").reshape(1, 1, 8, 8).astype("f4"))
    (folder / "model.tflite").write_bytes(dense().serialize())
    (folder / "program.py").write_text("import onnxruntime\n\nonnxruntime.InferenceSession('model.onnx')\n")
    return folder


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page) and page.name not in TESTED_ELSEWHERE | EXCERPTS],
    ids=lambda p: p.name,
)
def test_python_examples_run(page, folder):
    done = subprocess.run([sys.executable, "-c", "\n".join(blocks(page))], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("line", sorted({line for page in PAGES for line in commands(page)}))
def test_commands_run(line, folder):
    command = [sys.executable, "-m", "sporeling", *shlex.split(line, comments=True)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", sorted(EXCERPTS))
def test_excerpts_are_in_the_source(name):
    def bare(text):
        return re.sub(r"\s+", "", re.sub(r"#.*", "", text))

    source = bare("".join(path.read_text() for path in SOURCE.glob("passes/*.py")))
    assert [block for block in blocks(ROOT / "docs" / name) if bare(block) not in source] == []


def anchors(page):
    titles = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_file_names_lead_somewhere(page):
    text, broken = page.read_text(), []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"(?s)```.*?```", "", text)):
        path = page.parent / target if target else page
        if not path.exists() or (anchor and anchor not in anchors(path)):
            broken.append(f"{target}#{anchor}")
    files = [
        path.as_posix()
        for top in ("src", "tests", "benchmarks", "fuzz", "scripts")
        for path in ROOT.glob(f"{top}/**/*.py")
    ]
    broken += [name for name in re.findall(r"`([\w/]+\.py)`", text) if not any(f.endswith(f"/{name}") for f in files)]
    assert broken == []
