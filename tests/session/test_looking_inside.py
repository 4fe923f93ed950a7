"""Callbacks, and intermediate tensors as outputs."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from sporeling import InputError, RunError, Session
from tests.session.models import COUNT, MIXED, model


def numbers(count):
    return ", ".join(map(str, np.random.default_rng(count).standard_normal(count).round(2)))


NET = model(f"""
    net (float[n, 3, 6, 5] x) => (float[n, 2, 3, 2] y, float[n, 120] flat)
    <float[4, 3, 3, 3] k = {{{numbers(108)}}}, float[2, 4, 1, 1] j = {{{numbers(8)}}}> {{
        c = Conv<pads = [1, 1, 1, 1]>(x, k)
        r = Relu(c)
        flat = Flatten(r)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
        d = Conv(p, j)
        y = Softmax<axis = 1>(d)
        left, right = Split<axis = 1, num_outputs = 2>(p)
    }}
""")
X = np.random.default_rng(0).standard_normal((2, 3, 6, 5)).astype("f4")


@pytest.fixture(scope="module")
def truth():
    proto = onnx.load_from_string(NET)
    names = [name for node in proto.graph.node for name in node.output]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in ("y", "flat"))
    return {"x": X, **dict(zip(names, onnxruntime.InferenceSession(proto.SerializeToString()).run(names, {"x": X})))}


def watch(session, feeds):
    calls = []
    results = session.run(
        feeds,
        before=lambda step, tensors: calls.append(("before", step, tensors)),
        after=lambda step, tensors: calls.append(("after", step, tensors)),
    )
    return results, calls


@pytest.mark.parametrize("device", ["cpu", "reference", "onnxruntime"])
def test_callbacks_see_the_plans_steps_and_the_models_tensors(device, truth):
    session = Session(NET, devices=[device])
    plain, steps = session.run([X]), session.plan.steps
    results, calls = watch(session, [X])
    assert [call[:2] for call in calls] == [(side, step) for step in steps for side in ("before", "after")]
    seen = {(side, name) for side, _, tensors in calls for name in tensors}
    inner = set() if device == "onnxruntime" else {("after", "r"), ("before", "r"), ("after", "p"), ("after", "d")}
    assert {("before", "x"), ("after", "y"), ("after", "flat")} | inner <= seen
    for _, _, tensors in calls:
        for name, tensor in tensors.items():
            np.testing.assert_allclose(tensor, truth[name], atol=1e-5, strict=True)
    np.testing.assert_array_equal(results["y"], plain["y"])


@pytest.mark.parametrize("side", ["before", "after"])
def test_false_stops_the_run_and_none_does_not(devices, side):
    session, seen = Session(NET, devices=devices), []
    with pytest.raises(RunError, match=f"stopped the run {side} step 'maxpool3'"):
        session.run([X], **{side: lambda step, _: seen.append(step.name) or step.name != "maxpool3"})
    assert seen[-1] == "maxpool3" and "conv4" not in seen
    assert session.run([X], **{side: lambda *_: None})["y"].shape == (2, 2, 3, 2)


def test_a_callbacks_exception_comes_out_as_it_is(devices):
    def fail(step, tensors):
        raise KeyError(step.name)

    with pytest.raises(KeyError, match="conv0"):
        Session(NET, devices=devices).run([X], after=fail)


def test_a_callback_may_run_its_session_but_not_change_it():
    session, sums = Session(NET), []
    session.run([X], before=lambda *_: sums.append(session.run([X])["y"].sum()))
    np.testing.assert_allclose(sums, 12, rtol=1e-5)
    with pytest.raises(RunError, match="from inside one of its runs"):
        session.run([X], before=lambda *_: session.close())


def test_each_turn_of_a_loop_is_seen():
    results, calls = watch(Session(COUNT), [3])
    assert [tensors["next"] for side, _, tensors in calls if side == "after" and "next" in tensors] == [1, 2, 3]
    assert results["total"] == 3


def test_steps_on_numpy_are_seen_among_the_others():
    session = Session(MIXED)
    _, calls = watch(session, [[1, 2], ["a", "b", "c"]])
    after = {name: tensor.tolist() for side, _, tensors in calls if side == "after" for name, tensor in tensors.items()}
    assert after["twice"] == ["aa", "bb", "cc"] and after["y"] == [3, 6]
    assert {step.device for _, step, _ in calls} == {"cpu", "reference"}


def test_any_tensor_or_node_can_be_an_output(devices, truth):
    asked = {"c": "c", "maxpool3": "p", "y": "y", "x": "x"}
    results = Session(NET, devices=devices).run([X], outputs=[*asked, "split6"])
    assert list(results) == [*asked, "left", "right"]
    for name, result in results.items():
        np.testing.assert_allclose(result, truth[asked.get(name, name)], atol=1e-5, strict=True)


def test_a_session_can_be_cut_short(truth):
    session = Session(NET, outputs=["r"], precision={"conv4": "fp16"})
    assert [(port.name, port.shape) for port in session.outputs] == [("r", ("n", 4, 6, 5))]
    np.testing.assert_allclose(session.run([X])["r"], truth["r"], atol=1e-5)
    assert "conv4" not in {step.name for step in session.plan.steps}


def test_unknown_and_nested_names_are_refused():
    with pytest.raises(InputError, match="no tensor or node 'flatt'; it has 'flat'"):
        Session(NET).run([X], outputs=["flatt"])
    with pytest.raises(InputError, match="'next' lies inside a loop"):
        Session(COUNT, outputs=["next"])


@pytest.mark.parametrize(
    "file", ["converted/wq8/model.ms", "converted/wq8/model.mindir", "exported/2.10-convs/model.mindir"]
)
def test_mindspore_files_show_the_same_tensors_either_way(file):
    path = Path(__file__).parents[1] / "ms" / file
    session = Session(path)
    feeds = [np.random.default_rng(0).standard_normal(port.shape).astype(port.dtype) for port in session.inputs]
    seen = {name: x for side, _, tensors in watch(session, feeds)[1] if side == "after" for name, x in tensors.items()}
    assert seen.keys() > {port.name for port in session.outputs}
    for name, expected in Session(path, devices=["reference"], outputs=list(seen)).run(feeds).items():
        np.testing.assert_allclose(seen[name], expected, rtol=1e-3, atol=1e-3, strict=True)
