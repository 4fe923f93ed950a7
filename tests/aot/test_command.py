"""`sporeling compile`, the folder that it writes, and the demo in it."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import sporeling
from benchmarks.programs import Demo, DemoFailed
from sporeling import InputError, UnsupportedError
from sporeling.cli import main
from tests.aot.harness import STRICT, Failed, Library, assert_close, demo, needs, output_of
from tests.session.models import AFFINE, MIXED, model

FILES = ["CMakeLists.txt", "main.c", "model.h", "model.o"]
PAIR = model("""
    g (float[batch, length, 2] x, float[batch, 3, h, w] image) => (float[batch, length, 2] y, float[?, 3, ?, ?] z)
    { y = Neg(x)  z = Abs(image) }
""")


def command(capsys, *words):
    with pytest.raises(SystemExit) as end:
        main(["compile", *map(str, words)])
    return end.value.code, "".join(capsys.readouterr())


@pytest.fixture
def pair(tmp_path):
    (path := tmp_path / "pair.onnx").write_bytes(PAIR)
    return path


def test_the_command_fixes_shapes_and_needs_no_c_compiler(pair, tmp_path, capsys, monkeypatch):
    folder = tmp_path / "new/folder"
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        status, told = command(
            capsys, pair, "-o", folder, "--shape", "image=2,3,4,-1", "--shape", "length=5", "--l2=1M"
        )
    assert status == 0 and "model.o" in told
    assert sorted(path.name for path in folder.iterdir()) == FILES
    header = (folder / "model.h").read_text()
    assert "x float32[2, 5, 2]" in header and "image float32[2, 3, 4, w]" in header
    needs("gcc")
    x, image = np.ones((2, 5, 2), np.float32), np.full((2, 3, 4, 7), -2, np.float32)
    assert_close(Demo(folder).run([x, image]), [-x, -image])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "mips-linux-gnu"], "mips"),
        (["--target", "aarch64-linux-gnu", "--cpu", "cortex-a999"], "cortex-a76"),
        (["--features", "+wings"], "wings"),
        (["--l2", "large"], "--l2 takes a size"),
        (["--prefix", "a b"], "the prefix must be"),
        (["--shape", "depth=3"], "their free dimensions"),
        (["--outputs", "nothing"], "nothing"),
        (["--precision", "fp7"], "precision must be"),
    ],
)
def test_a_wrong_option_writes_nothing(options, message, pair, tmp_path, capsys):
    status, told = command(capsys, pair, "-o", tmp_path / "out", *options)
    assert status == 1 and message in told
    assert not (tmp_path / "out").exists()


def test_what_needs_python_is_refused_with_its_nodes(tmp_path):
    nested = model("""
        g (bool c, float[2, 2] x) => (float y, float z) {
            y = Det(x)
            z = If(c) <then_branch = a () => (float d) { n = Neg(x)  [inner] d = Det(n) },
                       else_branch = b () => (float e) { e = Identity(y) }>
        }
    """)
    for data, options, error, message in [
        (nested, {}, UnsupportedError, r"need NumPy or Python: 'det0' \(Det.*'inner' \(Det"),
        (MIXED, {}, UnsupportedError, "'stringconcat0'"),
        (model("g (seq(float[2]) s) => (int64 n) { n = SequenceLength(s) }"), {}, UnsupportedError, "'s' is list of"),
        (model("g (float[] x) => (y) { y = Neg(x) }"), {}, UnsupportedError, "the rank of input 'x' is open"),
        (AFFINE, {"shapes": {"x": (1, 4)}}, InputError, "cannot take the shapes"),
        (AFFINE, {"shapes": {"z": (1, 3)}}, InputError, "no input 'z'"),
    ]:
        with pytest.raises(error, match=message):
            sporeling.compile(data, tmp_path, **options)
    assert not list(tmp_path.iterdir())
    sporeling.compile(model("g (float[] x) => (y) { y = Neg(x) }"), tmp_path, shapes={"x": (-1, 2)})
    assert "x float32[x_0, 2]" in (tmp_path / "model.h").read_text()


def test_the_users_files_are_never_lost(tmp_path):
    own = {"notes.txt": "mine", "CMakeLists.txt": "project(mine)", "model.weights": "someone else's"}
    for name, text in own.items():
        (tmp_path / name).write_text(text)
    with pytest.warns(UserWarning, match="CMakeLists.txt is your own"):
        written = sporeling.compile(AFFINE, tmp_path, prefix="old")
    assert sorted(path.name for path in written) == FILES[1:]
    with pytest.warns(UserWarning):
        sporeling.compile(AFFINE, tmp_path, prefix="newer")
    assert "newer_run" in (tmp_path / "main.c").read_text()
    own["main.c"] = (tmp_path / "main.c").read_text() + "/* edited */"
    (tmp_path / "main.c").write_text(own["main.c"])
    with pytest.warns(UserWarning):
        sporeling.compile(AFFINE, tmp_path, prefix="newest")
    assert "newest_run" in (tmp_path / "model.h").read_text()
    with pytest.raises(InputError, match=r"model\.weights was not written by"):
        sporeling.compile(AFFINE, tmp_path, separate_weights=True)
    with pytest.raises(InputError, match="is not a writable folder"):
        sporeling.compile(AFFINE, tmp_path / "notes.txt/below")
    assert {name: (tmp_path / name).read_text() for name in own} == own
    assert len(list(tmp_path.iterdir())) == 6


def test_names_stay_text(tmp_path):
    nasty = '*/ #error "a"\\\n??/ %s%n ${X} {0} é \x01@f( hidden '
    table = helper.make_tensor_value_info(nasty, TensorProto.FLOAT, [f"{nasty}n"])
    place = helper.make_tensor_value_info("place", TensorProto.INT64, [])
    node = helper.make_node("Gather", [nasty, "place"], [f"{nasty}y"], name=nasty * 3)
    graph = helper.make_graph([node], nasty, [table, place], [helper.make_empty_tensor_value_info(f"{nasty}y")])
    library = Library(helper.make_model(graph).SerializeToString(), tmp_path)
    assert (library.inputs[0].name.decode(), library.inputs[0].dimensions[0].decode()) == (nasty, f"{nasty}n")
    with pytest.raises(Failed) as failure:
        library(np.float32([1]), np.int64(5))
    assert repr(nasty * 3) in failure.value.args[1]
    output_of("gcc", "-std=c99", *STRICT, "-fsyntax-only", "main.c", cwd=tmp_path)
    assert all("#error" not in (tmp_path / name).read_text() for name in FILES[:3])


def test_a_long_message_is_cut_short(tmp_path):
    proto = onnx.load_from_string(model("g (float[2] x, int64 i) => (float y) { y = Gather(x, i) }"))
    proto.graph.node[0].name = "n" * 2000
    with pytest.raises(Failed) as failure:
        Library(proto.SerializeToString(), tmp_path)(np.float32([1, 2]), np.int64(5))
    assert failure.value.args[1] == "node '" + "n" * 505


def test_the_demo_works_out_what_the_files_decide(tmp_path):
    program = demo(PAIR, tmp_path)
    x, image = np.ones((1, 7, 2), np.float32), np.ones((1, 3, 4, 5), np.float32)
    assert_close(program.run([x, image], "--shape", "h=4"), [-x, image])
    assert_close(program.run([x[:, :0], image], "--shape", "w=5", "--runs", "3"), [-x[:, :0], image])
    assert program.median_seconds >= 0
    both = [np.concatenate([each, each]) for each in (x, image)]
    assert_close(program.run(both, "--shape", "image=2,3,4,5"), [-both[0], both[1]])
    for options, message in [
        ([], "the size of in1 leaves h open: give the shape of 'image' with --shape"),
        (["--shape", "h=7"], "in1 has 240 bytes, expected 252 for input 'image'"),
        (["--shape", "depth=7"], "no input or free dimension has that name"),
        (["--shape", "image=1,4,3,5"], "input 'image': axis 1 is 4, expected 3"),
        (["--shape", "h=-4"], "--shape takes"),
        (["--threads", "many"], "--threads takes a positive number"),
        (["one_more_file"], "status 2: usage"),
    ]:
        with pytest.raises(DemoFailed, match=message):
            program.run([x, image], *options)
