"""The manual's examples run, and its links lead somewhere.

Pages with tests of their own are left to those, and the examples for Ray to `serving/test_ray.py`.
"""

import re
import shlex
import subprocess
import sys

import pytest

from sporeling import cli
from tests.manual import DEMO, PAGES, ROOT, command_examples, furnish, python_examples
from tests.session.mock_hub import MAIN, mock_hub

TESTED_ELSEWHERE = {"extending.md", "opencl.md"}
EXCERPTS = {"passes.md"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    furnish(made := tmp_path_factory.mktemp("manual"))
    return made


def run_python(*arguments, folder):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if python_examples(page) and page.name not in TESTED_ELSEWHERE | EXCERPTS],
    ids=lambda page: page.name,
)
def test_python_examples_run(page, folder):
    run_python("-c", "\n".join(python_examples(page)), folder=folder)


@pytest.mark.parametrize("lines", sorted({run for page in PAGES for run in command_examples(page)}), ids="; ".join)
def test_commands_run(lines, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    with mock_hub(tmp_path, monkeypatch) as hub:
        for repository, file in re.findall(r"hf:/(/[^/]+/[^/]+)/(\S+)", " ".join(lines)):
            hub.files[repository, MAIN, file] = (DEMO / "digits.onnx").read_bytes()
        for words in (shlex.split(line, comments=True) for line in lines):
            if words[0] == "exec":  # which takes over the process
                run_python("-m", "sporeling", *words, folder=folder)
                continue
            with pytest.raises(SystemExit) as end:
                cli.main(words)
            assert end.value.code == 0


@pytest.mark.parametrize("name", sorted(EXCERPTS))
def test_excerpts_are_in_the_source(name):
    def bare(text):
        return re.sub(r"\s+", "", re.sub(r"#.*", "", text))

    source = bare("".join(path.read_text() for path in ROOT.glob("src/sporeling/passes/*.py")))
    assert [block for block in python_examples(ROOT / "docs" / name) if bare(block) not in source] == []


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
