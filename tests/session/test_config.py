"""MindSpore Lite's configuration file, in a session and in a runner."""

import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import sporeling
from sporeling.session.config import load_config
from tests.ms.test_cases import HERE, assert_close, recorded
from tests.session.models import AFFINE, model

pytestmark = pytest.mark.filterwarnings("error")

THIRD = model("third (float[1, 2] x) => (float[1, 2] y) <float[2, 2] w = {0.3333333, 0, 0, 1}> { y = MatMul(x, w) }")
TEXT = """# r\xe9glages
[execution_plan]
matmul0=data_type:float16
[common_context]
model_cache_dir=caf\xe9 cache
[gpu_context]
input_shape=x:[3,2]
[shared_thread_pool]
enable_shared_thread_pool=true
thread_num_limit_per_worker=4
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(content):
    Path("a.cfg").write_bytes(content if isinstance(content, bytes) else content.encode())
    return "a.cfg"


def messages(function, *arguments, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*arguments, **keywords)
    return result, [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r").rstrip(),
        TEXT.encode().replace(b"r\xc3\xa9glages", "\u914d\u7f6e".encode("gbk")),
        TEXT.replace("=", " = ").replace(":", " : ").replace("\n", " \t\n\n  ").replace("[e", "[ e"),
        TEXT.upper().replace("CAF\xc9 CACHE", "caf\xe9 cache"),
        TEXT.replace("data_type:float16", '"data_Type: float16"').replace("caf\xe9 cache", "'caf\xe9 cache' # here"),
        TEXT.replace("true", "yes  # lend").replace("plan]", "plan] ; by node").replace("# r", "; r"),
    ],
    ids=lambda _: "",
)
def test_the_file_loads_as_people_save_it(content):
    config = load_config(written(content))
    assert [(entry.key.lower(), word) for entry, word in config.precisions] == [("matmul0", "fp16")]
    assert config.cache_folder[1] == str(Path("caf\xe9 cache").absolute())
    assert list(config.shapes[1].values()) == [(3, 2)]
    assert config.pool[:3] == (True, 4, 0)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("key=value", 1, "before any [section]"),
        ("[weight]\nweight_path: a", 2, "must be key=value"),
        ("\n[weight", 2, "is no heading"),
        ("[execution_plan]\na=data_type:int8", 2, "expected data_type:float16 or"),
        ("[execution_plan]\na=data_type:float32\na=data_type:float16", 3, "(a.cfg, line 2)"),
        ("[weight]\n[Weight]\nweight_path=.", 3, "is on line 1 too"),
        ("[comon_context]\nmodel_cache_dir=a", 2, "did you mean 'common_context'?"),
        ("[common_context]\nmodel_cache=a", 2, "did you mean 'model_cache_dir'?"),
        ("[common_context]\nmodel_cache_dir=a # b", 2, "a path and a comment"),
        ("[common_context]\nmodel_cache_dir=C:\\cache", 2, "Windows path"),
        ("[common_context]\nmodel_cache_dir=", 2, "empty"),
        ("[common_context]\nmodel_cache_dir=a.cfg/b", 2, "cannot make the folder"),
        (b"[common_context]\nmodel_cache_dir=caf\xe9", 2, "not UTF-8"),
        ("[weight]\nweight_path=none/a", 2, "there is no folder"),
        ("[weight]\nweight_path=../a\n[model_file]\nmindir_path=a", 2, "mindir_path (a.cfg, line 4)"),
        ("[ascend_context]\nrank_table_file=a", 2, "Ascend"),
        ("[ge_graph_options]\nge.exec.precision_mode=a", 2, "Ascend"),
        ("[ms_cache]\nserialize_path=a", 2, "TensorRT"),
        ("[build_session]\nobf_ratio=1.5", 2, "obfuscated"),
        ("[inner_common]\ngroup_id=1", 2, "internal"),
        ("[gpu_context]\ndynamic_dims=[1~4]", 2, "every size"),
        ("[gpu_context]\ninput_shape=x:[1.5]", 2, "whole numbers"),
        ("[shared_thread_pool]\nenable_shared_thread_pool=perhaps", 2, "true or false"),
        ("[shared_thread_pool]\nthread_num_limit_per_worker=2", 2, "needs enable_shared_thread_pool=true"),
        ("[shared_thread_pool]\nenable_shared_thread_pool=1\nthread_num_limit_per_worker=0", 3, "at least 1"),
    ],
)
def test_what_has_no_effect_gets_a_warning_with_its_line(text, line, cause):
    _, (message,) = messages(load_config, written(text))
    assert message.startswith(f"a.cfg, line {line}: ") and cause in message


@settings(max_examples=60)
@given(st.lists(st.sampled_from([*TEXT.splitlines()[1::5], "[", "=", "a=b", "[]", "x:", "\n", "\n", "\ufeff", '"'])))
def test_any_text_loads(tmp_path_factory, parts):
    path = tmp_path_factory.mktemp("any") / "a.cfg"
    path.write_text("".join(parts), "utf-8")
    assert all(message.startswith(f"{path}, line ") for message in messages(load_config, path)[1])


def test_a_semicolon_between_shapes_starts_no_comment():
    config = load_config(written("[gpu_context]\ninput_shape=a:0:[1, -1] ; b:[2] # two"))
    assert config.shapes[1] == {"a:0": (1, -1), "b": (2,)}


def test_a_file_that_cannot_be_read_is_an_error():
    for config, cause in [("none.cfg", "none.cfg: cannot read"), (written(b"MSL2\0\0"), "not a text"), (3, "path")]:
        with pytest.raises(sporeling.InputError, match=cause):
            sporeling.Session(AFFINE, config=config)


def test_a_session_heeds_precisions_shapes_and_the_cache_folder():
    text = TEXT.partition("[shared")[0].replace("matmul0", "MatMul0").replace("x:", "X:")
    session = sporeling.Session(THIRD, config=Path(written(text)))
    Path("a.cfg").unlink()
    for each in (session, pickle.loads(pickle.dumps(session))):
        assert_array_equal(each.run([np.ones((3, 2), "f4")])["y"], [[np.float16(1 / 3), 1]] * 3)
    assert list(Path("caf\xe9 cache").glob("plans/*.plan"))


def test_entries_that_come_to_nothing_in_this_model_are_named():
    text = (
        "[execution_plan]\nmatmul0=data_type:float16\nmatmul=data_type:float32\n[weight]\nweight_path=.\n"
        "[shared_thread_pool]\nenable_shared_thread_pool=false"
    )
    for _start in ("cold", "warm"):
        session, told = messages(sporeling.Session, THIRD, config=written(text), precision={"matmul0": "fp32"})
        assert sorted(told) == [
            "a.cfg, line 2: [execution_plan] matmul0 has no effect: the node runs in fp32",
            "a.cfg, line 3: [execution_plan] matmul has no effect: no node of this name has a step of its own; "
            "did you mean 'matmul0'?",
            "a.cfg, line 5: [weight] weight_path has no effect: the model holds all its weights itself",
            "a.cfg, line 7: [shared_thread_pool] enable_shared_thread_pool has no effect: only a runner has workers",
        ]
    assert_allclose(session.run([np.ones((1, 2), "f4")])["y"], [[1 / 3, 1]], 1e-6)


def test_a_shape_that_does_not_fit_is_an_error():
    with pytest.raises(sporeling.InputError, match=r"a.cfg, line 2: .*float32\[1, 5\]"):
        sporeling.Session(THIRD, devices=["reference"], config=written("[gpu_context]\ninput_shape=x:[1,5]"))


def test_weights_are_found_where_the_file_says():
    case = HERE / "cases/external_weights"
    inputs, expected = recorded(case)
    shutil.copytree(case, "there")
    shutil.move("there/model.ms", "model.ms")
    for text in ("[model_file]\nmindir_path=there/model.ms", "[weight]\nweight_path=there"):
        for source in ("model.ms", Path("model.ms").read_bytes()):
            session = sporeling.Session(source, config=written(text))
            assert_close(pickle.loads(pickle.dumps(session)).run(inputs), expected)
    with pytest.raises(sporeling.ModelError, match="is missing"):
        sporeling.Session("model.ms")


@pytest.mark.parametrize(
    ("entries", "threads"),
    [
        ("false", 2),
        ("true", 8),
        ("true\nthread_num_limit_per_worker=3", 3),
        ("true\nthread_num_remaining_per_worker=1", 5),
    ],
)
def test_the_shared_pool_limits_what_a_lone_run_borrows(monkeypatch, entries, threads):
    monkeypatch.setattr("sporeling.session.options.usable_cores", lambda: 8)
    config = written(f"[shared_thread_pool]\nenable_shared_thread_pool={entries}")
    with sporeling.Runner(AFFINE, workers=4, threads=2, devices=["reference"], config=config) as runner:
        assert runner._shares.among(1) == [threads]
