import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from sporeling import cli
from tests.ms.test_cases import HERE, recorded
from tests.session.models import ADD, MIXED
from tests.session.test_config import THIRD

SUM = "--modelFile=add.onnx --inputShape=a:3;b:3 --inDataFile=a.bin,b.bin --benchmarkDataFile=out.txt"
EXPECTED = "sum 1 3\n11 0 -30\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, data in {"add": ADD, "third": THIRD, "mixed": MIXED}.items():
        Path(f"{name}.onnx").write_bytes(data)
    np.float32([1, 2, 3]).tofile("a.bin")
    np.float32([10, -2, -33]).tofile("b.bin")
    Path("out.txt").write_text(EXPECTED)


@pytest.fixture
def tool(capsys):
    def call(line, *more, code=0):
        with pytest.raises(SystemExit) as end:
            cli.main(["mslite-benchmark", *line.split(), *more])
        out, err = capsys.readouterr()
        assert end.value.code == code, err
        return SimpleNamespace(out=out, err=err, lines=out.splitlines())

    return call


def test_a_timing_run_prints_the_tools_lines(tool):
    shown = tool("--modelFile=./add.onnx --inputShapes=3:1 --loopCount=4 --numThreads=1 --cpuBindMode=0")
    assert {"ModelPath = ./add.onnx", "ModelType = MindIR", "InDataPath = ", "LoopCount = 4"} <= set(shown.lines)
    assert {"NumThreads = 1", "cpuBindMode = NO_BIND", "Resize Dims: 3 ", "Resize Dims: 1 "} <= set(shown.lines)
    assert re.search(r"^PrepareTime = [\d.]+ ms$", shown.out, re.MULTILINE)
    times = r"MinRunTime = (T) ms, MaxRuntime = (T) ms, AvgRunTime = (T) ms".replace("(T)", r"(\d+\.\d{6})")
    least, most, mean = map(float, re.fullmatch(f"Model = add.onnx, NumThreads = 1, {times}", shown.lines[-2]).groups())
    assert least <= mean <= most
    assert (shown.lines[-1], shown.err) == ("Run Benchmark add.onnx Success.", "")


def test_time_profiling_has_a_table_by_node_and_one_by_type(tool):
    rows = [line.split() for line in tool("--modelFile=third.onnx --timeProfiling=true --loopCount=7").lines]
    for title, key in (("opName", "matmul0"), ("opType", "MatMul")):
        row = rows[rows.index([title, "avg(ms)", "percent", "calledTimes", "opTotalTime"]) + 1]
        assert (row[0], row[3]) == (key, "7")


@pytest.mark.parametrize(
    ("values", "flags", "bias", "code"),
    [
        ("11 0 -30", "", 0, 0),
        ("11.0001 0.000009 -30", "--accuracyThreshold=0", 100, 255),  # only the second is off
        ("11 0.0000001 -30", "--accuracyThreshold=0", 0, 0),
        ("10 0 -30", "", 10, 255),
        ("10 0 -25", "--accuracyThreshold=15.1", 15, 0),
        ("10 0 -25", "--accuracyThreshold=14.9", 15, 255),
    ],
)
def test_bias_is_the_mean_error_of_the_elements_that_are_off(tool, values, flags, bias, code):
    Path("out.txt").write_text(f"sum 1 3\n{values}\n")
    shown = tool(f"{SUM} {flags}", code=code)
    assert {"InData 0: 1 2 3 ", "Data of node sum : 11 0 -30 "} <= set(shown.lines)
    assert {f"Mean bias of node/tensor sum : {bias}%", f"Mean bias of all nodes/tensors: {bias}%"} <= set(shown.lines)
    assert "AvgRunTime" not in shown.out and ("Success" in shown.out) == (not code)
    assert shown.err.endswith("Run Benchmark add.onnx Failed : -1\n") == bool(code)


@pytest.mark.parametrize(
    ("values", "threshold", "code"),
    [("11 0 -30", 1, 0), ("22 0 -60", 0.99, 0), ("30 0 11", 0.1, 255), ("30 0 11", -0.1, 0), ("0 0 0", 0.5, 255)],
)
def test_the_cosine_threshold_is_the_least_similarity(tool, values, threshold, code):
    Path("out.txt").write_text(f"sum 1 3\n{values}\n")
    shown = tool(f"{SUM} --accuracyThreshold=1e9 --cosineDistanceThreshold={threshold}", code=code)
    assert "Cosine distance of all nodes/tensors: " in shown.out


@pytest.mark.parametrize(
    "content",
    [
        EXPECTED.encode("utf-8-sig"),
        EXPECTED.replace("\n", "\r\n").encode("utf-16"),
        b"# saved by hand\n\n  SUM\t3 3 1 1 \n1.1E+01, 0,\n\n-30",
    ],
)
def test_expected_outputs_load_as_people_save_them(tool, content):
    Path("out.txt").write_bytes(content)
    assert "Mean bias of all nodes/tensors: 0%" in tool(SUM).lines


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "lacks the model's output 'sum'"),
        (f"{EXPECTED}other 1 1\n0", "line 3: expected an output's name"),
        ("sum 2 3\n11 0 -30", "line 1: expected"),
        ("sum 2 3 0\n", "sizes above 0"),
        ("sum 2 1 3\n11 0 -30", "line 1: output 'sum' has the shape [3], and the file has [1, 3]"),
        ("sum 1 3\n11 0", "2 values follow"),
        ("sum 1 3\n11 0 -30 4", "4 values follow"),
        ("sum 1 3\n11,0 0,0 -30,0", "line 2: value 1 of 3 is '11,0'"),
        ("sum 1 3\n11 nan -30", "nan or inf"),
    ],
)
def test_a_wrong_file_of_outputs_fails_with_its_line(tool, text, cause):
    Path("out.txt").write_text(text)
    assert cause in tool(SUM, code=255).err


def test_random_floats_lie_between_a_tenth_and_one(tool):
    shown = tool("--modelFile=add.onnx --inputShapes=30:30 --benchmarkDataFile=out.txt", code=255)
    values = [float(word) for line in shown.lines if line.startswith("InData 0: ") for word in line.split()[2:]]
    assert len(set(values)) == 20 and 0.1 <= min(values) <= max(values) <= 1
    assert "the inputs are random" in shown.err


def test_an_output_that_is_not_finite_fails(tool):
    np.float32([1, np.inf, 3]).tofile("a.bin")
    assert "output 'sum' has nan or inf data" in tool(SUM, code=255).err


def test_strings_have_a_line_each(tool):
    Path("word.txt").write_text("a b")
    flags = "--modelFile=mixed.onnx --inputShapes=3:1 --benchmarkDataFile=out.txt"
    for twice, code in (("a ba b", 0), ("a b", 255)):
        Path("out.txt").write_text(f"count 1 1\n1\ntwice 1 1\n{twice}\ny 1 3\n1 2 3\n")
        tool(flags, "--inDataFile=a.bin word.txt", code=code)


@pytest.mark.parametrize("suffix", ["ms", "mindir"])
def test_files_made_for_mindspore_lite_pass(tool, suffix):
    (x,), (y,) = recorded(HERE / "cases/ms_mlp")
    x[:2].tofile("x.bin")
    Path("out.txt").write_text(f"Default/0-Dense/BiasAdd-op25 2 2 4\n{' '.join(map(str, y[:2].ravel()))}\n")
    flags = "--inputShape=input_data:2,9 --inDataFile=x.bin --benchmarkDataFile=out.txt"
    assert tool(flags, f"--modelFile={HERE}/cases/ms_mlp/model.{suffix}").err == ""


def test_it_reads_tflite(tool):
    nets = pytest.importorskip("tests.formats.tflite.nets")
    Path("neg.tflite").write_bytes(
        nets.single("NEG", [nets.floats(3)], None, [nets.out(np.float32, shape=(3,))]).serialize()
    )
    assert tool("--modelFile=neg.tflite --inDataFile=a.bin").lines[-1] == "Run Benchmark neg.tflite Success."


def test_parallel_prediction_checks_every_request(tool):
    flags = f"{SUM} --enableParallelPredict=true --parallelNum=3 --parallelTaskNum=2 --workersNum=2 --numThreads=1"
    shown = tool(flags)
    tasks = re.findall(r"^parallel index: (\d) \| task index: (\d) \| predict time: ", shown.out, re.MULTILINE)
    assert sorted(tasks) == [(caller, task) for caller in "012" for task in "01"]
    assert (shown.out.count("warm up index"), shown.lines.count("Mean bias of all nodes/tensors: 0%")) == (3, 6)
    assert "parallel predict all run time: " in shown.out
    Path("out.txt").write_text("sum 1 3\n1 2 3")
    assert "too big" in tool(flags.replace("TaskNum=2", "TaskNum=-1"), code=255).err


def test_flags_and_the_configuration_reach_the_session(tool, monkeypatch):
    made = []
    monkeypatch.setattr("sporeling.Session.close", lambda session: made.append(session))
    Path("a.cfg").write_text("[EXECUTION_PLAN]\r\nmatmul0 = data_type:float32\r\n[ms_cache]\r\nvocab_size=1", "utf-16")
    shown = tool("--modelFile=third.onnx --configFile=a.cfg --enableFp16=true --enableParallel --cpuBindMode=2")
    assert shown.err.startswith("warning: a.cfg, line 4: [ms_cache] vocab_size has no effect")
    (session,) = made
    assert [step.precision for step in session.plan.steps] == ["fp32"]
    assert [session._options[key] for key in ("threads", "parallel_branches", "cores")] == [2, True, "middle"]


@pytest.mark.parametrize(
    "flag",
    ["rankId=1", "delegateMode=CoreML", "provider=tensorrt", "perfEvent=STALL", "workersNum=3", "accuracyThreshold=1"],
)
def test_a_flag_without_effect_gets_a_warning(tool, flag):
    assert tool(f"--modelFile=third.onnx --{flag}").err.startswith(f"warning: --{flag.split('=')[0]} has no effect: ")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--modelFile=", "--modelFile is required"),
        ("--modelFile=none.ms", "Run Benchmark none.ms Failed : -1"),
        ("--modelFile=add.onnx", "as in --inputShape=a:1"),
        ("--loopcont=1", "did you mean --loopCount?"),
        ("--loopCount 1", "--loopCount needs a value"),
        ("--loopCount=0", "--loopCount: expected a whole number of at least 1"),
        ("--numThreads=0", "at least 1"),
        ("--numThreads=1 --enableParallel=true", "at least 2"),
        ("--enableFp16=perhaps", "true or false"),
        ("--accuracyThreshold=0,5", "a number such as 0.5"),
        ("--modelType=ONNX", "one of MindIR, MindIR_Lite"),
        ("--cpuBindMode=3", "0, 1 or 2"),
        ("--device=Ascend", "does not use Ascend"),
        ("--decryptKey=00", "encrypted"),
        ("--perfProfiling=true", "use timeProfiling"),
        ("--enableGLTexture=true", "OpenGL"),
        ("--inputShape=z:1,2", "'z'"),
        ("--inputShape=x:1,5", "float32[1, 5]"),
        ("--inputShapes=1,2:1,2", "has 2 shapes"),
        ("--inDataFile=a.bin", "8 bytes, but the file has 12"),
        ("--inDataFile=a.bin,b.bin", "has 2 files"),
        ("--inDataFile=none.bin", "none.bin: No such file"),
        ("--configFile=none.cfg", "none.cfg: cannot read"),
    ],
)
def test_a_failure_names_its_cause(tool, flags, cause):
    assert cause in tool(f"--modelFile=third.onnx {flags}", code=255).err


def test_help_lists_the_flags(tool):
    assert "--warmUpLoopCount=3 " in tool("--help").out
