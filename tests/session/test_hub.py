"""`hf://` paths, against a mock of the hub on the loopback address."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from sporeling import ModelError, Runner, Session, UnsupportedError, cli
from tests.session.mock_hub import MAIN, mock_hub
from tests.session.models import AFFINE

OLD, NEW = "1" * 40, MAIN
X = [np.float32([[1, 0, 0]])]


def with_bias_in(location):
    proto = onnx.load_from_string(AFFINE)
    bias = proto.graph.initializer[1]
    bias.ClearField("float_data")
    bias.data_location = onnx.TensorProto.EXTERNAL
    bias.external_data.add(key="location", value=location)
    return proto.SerializeToString()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path, monkeypatch) as server:
        server.branches |= {"v1": OLD, "refs/pr/7": OLD}
        server.files = {("/datasets/us/set", NEW, "model.onnx"): AFFINE, ("/us/net", NEW, "model.onnx"): AFFINE}
        server.files["/us/net", NEW, "onnx/escapes.onnx"] = with_bias_in("../model.onnx")
        server.files["/us/net", NEW, "onnx/lacks.onnx"] = with_bias_in("absent")
        for commit, bias in ((OLD, [30, 40]), (NEW, [50, 60])):
            server.files["/us/net", commit, "onnx/split.onnx"] = with_bias_in("data/bias")
            server.files["/us/net", commit, "onnx/data/bias"] = np.float32(bias).tobytes()
        yield server


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("hf://us/net/model.onnx", [11, 22]),
        (Path("hf://datasets/us/set/model.onnx"), [11, 22]),
        ("hf://us/net/onnx/split.onnx", [51, 62]),
        ("hf://us/net@v1/onnx/split.onnx", [31, 42]),
        ("hf://us/net@refs/pr/7/onnx/split.onnx", [31, 42]),
        (f"hf://us/net@{OLD}/onnx/split.onnx", [31, 42]),
    ],
)
def test_a_model_comes_with_its_data_files(hub, address, expected):
    assert Session(address).run(X)["y"].tolist() == [expected]


def test_data_files_come_from_the_models_commit(hub, monkeypatch):
    hub.pushes = {"main": OLD}
    assert Session("hf://us/net/onnx/split.onnx").run(X)["y"].tolist() == [[51, 62]]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.asked.clear()
    with Runner("hf://us/net/onnx/split.onnx") as runner:
        assert runner.run(X)["y"].tolist() == [[51, 62]] and not hub.asked


def test_data_files_may_lie_in_the_caches_shared_store(hub, tmp_path):
    address = f"hf://us/net@{OLD}/onnx/split.onnx"
    Session(address)
    (blob,) = (link.resolve() for link in tmp_path.glob("hub/*/snapshots/*/onnx/data/bias"))
    (shared := tmp_path / "hub" / "blobs" / "ab").mkdir(parents=True)
    blob.symlink_to(blob.rename(shared / "abcd"))
    assert Session(address, devices=["reference"]).run(X)["y"].tolist() == [[31, 42]]


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://us/net", "expected hf://OWNER/REPOSITORY/FILE"),
        ("hf://us/net/../x.onnx", "expected hf://OWNER/REPOSITORY/FILE"),
        ("hf://us/net/absent.onnx", "cannot download 'absent.onnx'.*404"),
        ("hf://us/net/onnx/lacks.onnx", "cannot download 'onnx/absent'.*404"),
        ("hf://us/net/onnx/escapes.onnx", "outside the model's folder"),
    ],
)
def test_errors_name_the_address(hub, address, message):
    with pytest.raises(ModelError, match=f"^{address}: .*{message}"):
        Session(address)
    assert "model.onnx" not in hub.asked


def test_commands_take_an_address(hub, capsys):
    for command in (["run"], ["draw"], ["inspect", "--json"]):
        capsys.readouterr()
        with pytest.raises(SystemExit) as end:
            cli.main([*command, "hf://us/net/onnx/split.onnx"])
        assert end.value.code == 0
    assert json.loads(capsys.readouterr().out)["file"] == "hf://us/net/onnx/split.onnx"


def test_the_client_is_an_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(UnsupportedError, match=r"sporeling\[hub\]"):
        Session("hf://us/net/model.onnx")
