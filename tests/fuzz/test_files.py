"""A sample of the search through damaged files, and the smallest case of each fault that it has found."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sporeling
from fuzz.files import search
from fuzz.files.seeds import Seed, seeds
from fuzz.files.trees import CODECS
from fuzz.supervisor import Supervisor
from tests.ms import writer
from tests.ms.test_cases import recorded
from tests.onnx.models import ML, Fixed, floats, one_node

QUICK = [kind for kind in search.PARSERS if kind != "onnx-spec"]  # collecting ONNX's own cases takes seconds
ROOT = Path(__file__).parents[2]


def counts(*arguments):
    """In a process of its own, since making the seeds calls other tests."""
    done = subprocess.run([sys.executable, "-m", "fuzz.files", *arguments], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = done.stdout.rpartition("in all")[2].splitlines()[1:]
    return {kind.strip(): json.loads(count) for kind, _, count in (row.partition(":") for row in rows)}


def test_a_sample():
    found = counts("--seeds", "0:200", "--only", *QUICK)
    assert list(found) == QUICK
    for kind, count in found.items():
        assert 0 < count["ran"] < count["files"], kind


@pytest.mark.slow
def test_many():
    assert sum(count["files"] for count in counts("--seeds", "0:10000").values()) == 10_000


def test_a_seed_always_gives_the_same_file():
    number = next(number for number in range(100) if search.kind_of(number) == "mindir")
    first, again, other = (search.generate(n).mutant.content for n in (number, number, number + 100))
    assert first == again != other
    assert first not in [seed.content for seed in seeds("mindir")]


@pytest.mark.parametrize("kind", ["ms", "mindir"])
def test_a_tree_holds_all_of_its_model(kind):
    folder = ROOT / "tests/ms/cases/ms_while_counted"
    inputs, expected = recorded(folder)
    rewritten = CODECS[kind].write(CODECS[kind].read((folder / f"model.{kind}").read_bytes()))
    results = sporeling.Session(rewritten, devices=["reference"]).run(inputs)
    np.testing.assert_allclose(*results.values(), *expected, 1e-4)


def test_a_stray_exception_is_a_fault(monkeypatch):
    monkeypatch.setattr("sporeling.formats.format_of", lambda data: {}[0])
    with Supervisor(search.trial) as supervisor:
        assert supervisor(search.Case("onnx", Seed("any", b"any", []), False)).kind == "KeyError"


def refusal(content):
    with pytest.raises(sporeling.Error) as caught:
        sporeling.Session(content)
    return str(caught.value)


def test_complex_sizes():
    assert "expected sizes" in refusal(one_node("Reshape", [floats(2), Fixed([2], np.complex64)])[0])


@pytest.mark.filterwarnings("error")
def test_a_complex_number_is_cast_by_its_real_part():
    content, feeds = one_node("Cast", [np.complex64([2.5 + 1j])], to=6)
    assert sporeling.Session(content).run(feeds)["y0"].tolist() == [2]


@pytest.mark.filterwarnings("error")
def test_a_signalling_nan_gives_no_warning():
    content, feeds = one_node("Div", [floats(2), Fixed(np.uint32([0x7F800001]).view(np.float32))])
    assert np.isnan(sporeling.Session(content).run(feeds)["y0"]).all()


@pytest.mark.filterwarnings("error")
def test_a_complex_exponent_gives_no_warning():
    content, feeds = one_node("Pow", [np.float32([3]), Fixed([2], np.complex64)])
    assert sporeling.Session(content).run(feeds)["y0"].tolist() == [9]


def test_a_box_with_a_negative_aspect_ratio():
    image = np.ones((1, 2, 2, 1), np.float32)
    file = writer.one_node("PriorBox", image, image, min_sizes=[1], aspect_ratios=[-2], variances=[1] * 4)
    assert "do not fit" in refusal(file.to_bytes())


def test_a_vast_map():
    content, _ = one_node("CastMap", [floats(1)], domain=ML, map_form="SPARSE", max_map=2**31)
    assert "the file accounts for" in refusal(content)


def test_an_attribute_whose_name_is_no_text():
    content, _ = one_node("ReduceSum", [floats(2, 2), np.int64([0])], _other=1)
    assert "do not fit" in refusal(content.replace(b"_other", b"_othe\xee"))


def test_interpolated_truth_values():
    inputs = [np.ones(2, bool), None, None, Fixed([4])]
    assert "only numbers" in refusal(one_node("Resize", inputs, mode="linear")[0])
