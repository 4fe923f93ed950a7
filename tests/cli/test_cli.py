import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageDraw

from sporeling import cli
from tests.session.models import ADD, AFFINE, COUNT, MIXED, model


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, data in {"affine": AFFINE, "add": ADD, "count": COUNT, "mixed": MIXED}.items():
        (tmp_path / f"{name}.onnx").write_bytes(data)
    np.save("x.npy", np.float32([[1, 0, 0]]))
    np.save("many.npy", np.int64(2**62))
    np.savez("ab.npz", b=np.float32([1, 2]), a=np.float32([10, 20]))
    np.float32([1, 0, 0, 0, 1, 0]).tofile("x.bin")
    Image.new("RGB", (100, 50), (255, 0, 51)).save("red.png")
    for name in ("bad.npy", "bad.png"):
        (tmp_path / name).write_text("something else")
    return tmp_path


@pytest.fixture
def sporeling(capsys):
    def call(line, code=0):
        with pytest.raises(SystemExit) as end:
            cli.main(line.split())
        out, err = capsys.readouterr()
        assert end.value.code == code, err
        return SimpleNamespace(out=out, err=err)

    return call


def test_run_shows_the_largest_values(sporeling):
    assert sporeling("run affine.onnx x.npy").out == "y: float32[1, 2]\n  [0, 1]  22\n  [0, 0]  11\n"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("affine.onnx x=x.npy", [[11, 22]]),
        ("affine.onnx x.bin", [[11, 22], [13, 24]]),
        ("add.onnx ab.npz", [11, 22]),
        ("add.onnx b=x.bin x.bin", [2, 0, 0, 0, 2, 0]),
    ],
)
def test_run_reads_files(sporeling, line, expected):
    sporeling(f"run {line} --save out.npy")
    assert_array_equal(np.load("out.npy"), expected)


@pytest.mark.parametrize(
    ("option", "rows"), [("", 1), ("--shape batch=4", 4), ("--shape x=2,3", 2), ("--shape 5x3", 5)]
)
def test_run_invents_inputs(sporeling, option, rows):
    printed = sporeling(f"run affine.onnx {option}")
    assert f"random inputs: x float32[{rows}, 3]" in printed.err and f"y: float32[{rows}, 2]" in printed.out


@pytest.mark.parametrize(
    ("type_", "options", "shape", "channel_axis", "colour"),
    [
        ("float[n, 3, 4, 6]", "", (1, 3, 4, 6), 1, [1, 0, 0.2]),
        ("float[n, 3, 8, w]", "--mean 0.5 --std 0.5,1,1", (1, 3, 8, 16), 1, [1, -0.5, -0.3]),
        ("float[1, 3, h, w]", "", (1, 3, 64, 96), 1, [1, 0, 0.2]),
        ("uint8[2, 5, 7, 3]", "", (2, 5, 7, 3), 3, [255, 0, 51]),
        ("int8[5, 7, 3]", "", (5, 7, 3), 2, [127, -128, -77]),
        ("uint8[1, 1, 5, 7]", "", (1, 1, 5, 7), 1, [82]),
    ],
)
def test_an_image_is_fitted_to_its_input(sporeling, folder, type_, options, shape, channel_axis, colour):
    (folder / "echo.onnx").write_bytes(model(f"g ({type_} x) => ({type_} y) {{ y = Identity(x) }}"))
    sporeling(f"run echo.onnx red.png {options} --device reference --save out.npy")
    pixels = np.load("out.npy")
    assert pixels.shape == shape
    assert_allclose(np.moveaxis(pixels, channel_axis, -1) - np.array(colour), 0, atol=1e-6)


def test_invented_sizes_follow_the_model(sporeling, folder):
    text = """
        g (float[1, past] old, float[1, 1] new, float[1, total] mask) => (float[1, total] y)
        { all = Concat<axis = 1>(old, new)  y = Mul(all, mask) }
    """
    (folder / "step.onnx").write_bytes(model(text))
    assert "mask float32[1, 8]" in sporeling("run step.onnx --shape past=7").err


def test_names_stay_text(sporeling, folder):
    name = "../[red]\x1b[2J"
    (folder / "odd.onnx").write_bytes(model(f'g (float[1] x) => (float[1] "{name}") {{ "{name}" = Neg(x) }}'))
    for command in ("run odd.onnx --save out", "inspect odd.onnx"):
        assert r"../[red]\x1b[2J" in sporeling(command).out
    assert [path.name for path in (folder / "out").iterdir()] == ["_.__red___2J.npy"]


def test_saved_strings_need_no_pickles(sporeling):
    sporeling("run mixed.onnx --shape m=2 --save out.npz")
    with np.load("out.npz") as saved:
        assert list(saved) == ["y", "twice", "count"] and saved["twice"].tolist() == ["texttext"] * 2


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run absent.onnx", "absent.onnx: cannot read the file"),
        ("inspect bad.png", "bad.png: "),
        ("run affine.onnx absent.npy", "absent.npy: No such file"),
        ("run affine.onnx bad.npy", "bad.npy: not a NumPy file"),
        ("run affine.onnx bad.png", "bad.png: not an image"),
        ("run affine.onnx z=x.npy", "no input 'z'"),
        ("run affine.onnx x.npy x.npy", "got 2 inputs"),
        ("run affine.onnx x=x.npy x=x.bin", "given twice"),
        ("run affine.onnx many.npy", "expected float32[batch, 3], got int64[]"),
        ("run affine.onnx x.bin --shape batch=5", "60 bytes, but the file has 24"),
        ("run add.onnx red.png", "not the shape of an image"),
        ("run affine.onnx --shape x=1,4", "axis 1 is 4, not 3"),
        ("run affine.onnx --shape size=4", "free dimensions ['batch']"),
        ("run affine.onnx --shape x=a", "--shape takes"),
        ("run affine.onnx x.npy --save absent/out.npz", "absent/out.npz: No such file"),
        ("run count.onnx many.npy --timeout 0.02", "timeout"),
        ("bench affine.onnx --threads 0", "threads must be"),
        ("profile affine.onnx --device abacus", "'abacus' is unknown"),
        ("demo x.npy", "expected 8 by 8"),
        ("demo red.png", "blank"),
    ],
)
def test_an_error_is_one_line(sporeling, line, words):
    (printed,) = sporeling(line, code=1).err.splitlines()
    assert printed.startswith("error: ") and words in printed


def test_bench(sporeling):
    assert "median" in sporeling("bench affine.onnx --seconds 0.01").out
    report = json.loads(sporeling("bench affine.onnx --runs 7 --threads 1 --json").out)
    assert (report["runs"], report["threads"], list(report["steps"])) == (7, 1, ["cpu"])
    assert 0 < report["seconds"]["min"] <= report["seconds"]["median"] <= report["seconds"]["p99"]


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_profile(sporeling, folder, monkeypatch, device):
    monkeypatch.setattr(cli.profile, "_measure_limits", lambda threads: cli.profile.Limits(1e9, 1e12))
    line = f"profile affine.onnx --shape batch=100 --runs 3 --device {device}"
    steps = json.loads(sporeling(f"{line} --json --trace trace.json").out)["steps"]
    assert 1200 <= sum(step["flops"] for step in steps) <= 1400 and all(step["bytes"] for step in steps)
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == [step["name"] for step in steps]
    assert "GFLOP/s" in sporeling(f"{line} --top 1").out


def test_a_trace_never_replaces_the_model(sporeling, folder):
    before = (folder / "affine.onnx").read_bytes()
    assert "this is the model itself" in sporeling("profile affine.onnx --trace ./affine.onnx", code=1).err
    assert (folder / "affine.onnx").read_bytes() == before


def test_inspect(sporeling):
    report = json.loads(sporeling("inspect affine.onnx --shape batch=10 --json").out)
    assert (report["format"], report["operators"]) == ("onnx", {"Add": 1, "MatMul": 1})
    assert (report["weight_bytes"], report["flops"], report["not_native"]) == (32, 140, [])
    assert report["inputs"][0]["shape"] == ["batch", 3] and report["outputs"][0]["dtype"] == "float32"
    assert "runs on NumPy" in (printed := sporeling("inspect mixed.onnx").out) and "stringconcat0" in printed


def test_inspect_describes_a_model_that_cannot_run(sporeling, folder):
    (folder / "m.onnx").write_bytes(model("g (float[2] x) => (float[2] y) { t = my.domain.Magic(x)  y = Relu(t) }"))
    report = json.loads(sporeling("inspect m.onnx --json").out)
    assert list(report["unsupported"].values()) == [["magic0"]] and report["operators"]["Relu"] == 1
    assert report["inputs"][0]["type"] == "float32[2]"
    assert "cannot run" in sporeling("inspect m.onnx").out


@pytest.mark.parametrize(("paper", "ink"), [("white", "navy"), ("black", "white"), ((0, 0, 0, 0), "black")])
def test_the_demo_reads_a_drawing(sporeling, paper, ink):
    picture = Image.new("RGBA", (300, 200), paper)
    ImageDraw.Draw(picture).ellipse((30, 40, 100, 150), outline=ink, width=16)
    picture.save("zero.png")
    assert "The digit is 0" in sporeling("demo zero.png").out


def test_progress_shows_on_a_terminal_only(sporeling, monkeypatch):
    assert sporeling("run affine.onnx x.npy --device reference").err == ""
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "reading the model" in sporeling("run affine.onnx x.npy --device reference").err


def test_the_package_runs_as_a_module():
    done = subprocess.run([sys.executable, "-m", "sporeling", "demo"], capture_output=True, text=True, check=True)
    assert "The digit is 7" in done.stdout
