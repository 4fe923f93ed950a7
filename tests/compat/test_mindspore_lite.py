"""The drop-in for MindSpore Lite: against release 2.0.0, and in the forms of the releases before and after it."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sporeling.compat import mindspore_lite as mslite
from tests.compat.processes import EXEC, PROGRAMS, assert_same, output
from tests.ms.test_cases import HERE, recorded
from tests.session.models import AFFINE
from tests.session.test_config import THIRD

PROGRAM = PROGRAMS / "for_mindspore_lite.py"
MLP = str(HERE / "cases/ms_mlp/model.ms")
LITE, MINDIR, FLOAT32 = mslite.ModelType.MINDIR_LITE, mslite.ModelType.MINDIR, mslite.DataType.FLOAT32
(X,), (Y,) = recorded(HERE / "cases/ms_mlp")


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def near_lines(text):
    near = json.JSONDecoder(parse_float=lambda number: pytest.approx(float(number), abs=2e-5))
    return list(map(near.decode, text.splitlines()))


def built(context=None, **keywords):
    model = mslite.Model()
    model.build_from_file(MLP, LITE, context, **keywords)
    return model


def from_bytes(data, *arguments, **keywords):
    model = mslite.Model()
    model.build_from_buffer(data, *arguments, **keywords)
    return model


def only(outputs):
    (tensor,) = outputs
    return tensor.get_data_to_numpy()


def test_a_program_prints_what_it_printed_on_release_2_0():
    assert_same(lines(output(*EXEC, PROGRAM)), near_lines(PROGRAM.with_suffix(".jsonl").read_text()))


@pytest.mark.skipif("MSLITE_PYTHON" not in os.environ, reason="MSLITE_PYTHON names a Python with mindspore-lite 2.0.0")
def test_a_program_prints_what_it_prints_on_release_2_0():
    real = subprocess.run([os.environ["MSLITE_PYTHON"], PROGRAM], capture_output=True, text=True, check=True)
    assert_same(lines(output(*EXEC, PROGRAM)), near_lines(real.stdout))


def test_install_takes_over_the_modules():
    program = (
        "from sporeling.compat import mindspore_lite as ours; ours.install()\n"
        "from mindspore_lite.model import Model; import mindspore_lite.tensor, mindspore_lite.context\n"
        "print(mindspore_lite is ours, Model is ours.Model, mindspore_lite.context.Context is ours.Context)"
    )
    assert output("-c", program) == "True True True\n"


def test_the_form_before_2_0():
    context = mslite.Context(thread_num=1, thread_affinity_mode=1, enable_parallel=True)
    context.append_device_info(mslite.CPUDeviceInfo(enable_fp16=False))
    model = mslite.Model()
    model.build_from_file(MLP, MINDIR, context)
    outputs = model.get_outputs()
    for rows in (3, 2):
        model.resize(model.get_inputs(), [[rows, 9]])
        model.get_input_by_tensor_name("input_data").set_data_from_numpy(X[:rows].ravel())
        model.predict(model.get_inputs(), outputs)
        assert_allclose(only(outputs), Y[:rows], atol=1e-5)
    tensor = model.get_output_by_tensor_name(outputs[0].get_tensor_name())
    assert (tensor.get_shape(), tensor.get_data_type(), tensor.get_data_size()) == ([2, 4], FLOAT32, 32)
    with pytest.raises(RuntimeError, match="input_data"):
        model.get_input_by_tensor_name("other")


def test_the_runner_before_2_0():
    context = mslite.Context(thread_num=1)
    context.append_device_info(mslite.CPUDeviceInfo())
    runner = mslite.ModelParallelRunner()
    runner.init(model_path=MLP, runner_config=mslite.RunnerConfig(context=context, workers_num=2))

    def ask(outputs, order):
        inputs = runner.get_inputs()
        inputs[0].set_data_from_numpy(X[order])
        runner.predict(inputs, outputs)
        assert_allclose(only(outputs), Y[order], atol=1e-5)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(ask, [[], runner.get_outputs(), []], [[0, 1, 2], [2, 1, 0], [1, 1, 0]]))


def test_devices_come_in_their_order_and_end_with_the_cpu():
    context = mslite.Context()
    for device in (mslite.AscendDeviceInfo(device_id=0), mslite.GPUDeviceInfo(device_id=7), mslite.CPUDeviceInfo()):
        context.append_device_info(device)
    with pytest.warns(UserWarning) as caught:
        model = built(context)
    assert ["Ascend" in str(caught[0].message), "GPU" in str(caught[-1].message)] == [True, True]
    assert model._session._options["devices"] == ["opencl:7", "cpu"]
    assert_allclose(only(model.predict([X])), Y, atol=1e-5)


def test_predict_takes_arrays_and_fills_outputs():
    model, room = built(), np.zeros(12, "f4")
    (meta,) = outputs = model.get_outputs()
    assert isinstance(outputs, tuple) and isinstance(meta, mslite.TensorMeta)
    assert (meta.dtype, meta.shape, meta.element_num, meta.data_size) == (FLOAT32, [3, 4], 12, 48)
    first = only(model.predict((X.ravel(),)))
    for given in (mslite.Tensor(room), mslite.Tensor(shape=(3, 4), dtype=FLOAT32)):
        assert model.predict([mslite.Tensor(np.asfortranarray(X[::-1].astype(">f4")))], [given]) == [given]
        assert_allclose(given.get_data_to_numpy(), Y[::-1], atol=1e-5)
    assert_allclose([first, room.reshape(3, 4)], [Y, Y[::-1]], atol=1e-5)
    for inputs, wrong in [
        ([X[:2]], None),
        ([X.astype("f8")], None),
        ([X], [mslite.Tensor(room[1:])]),
        ([X], outputs * 2),
    ]:
        with pytest.raises(RuntimeError):
            model.predict(inputs, wrong)


def test_inputs_serve_on_after_each_resize():
    model = from_bytes(AFFINE)
    inputs, others = model.get_inputs(), model.get_inputs()
    with pytest.raises(RuntimeError, match="resize the model first"):
        model.predict([np.float32([[0, 0, 1]])])
    for rows in (2, 1, 3):
        model.resize(tuple(inputs), ((rows, 3),))
        assert (others[0].shape, model.get_outputs()[0].shape) == ([rows, 3], [rows, 2])
        if rows < 2:
            with pytest.raises(RuntimeError, match=r"still holds float32\[2, 3\]"):
                model.predict(inputs)
        inputs[0].set_data_from_numpy(np.eye(rows, 3, dtype="f4"))
        assert_array_equal(only(model.predict(inputs)), [[11, 22], [13, 24], [15, 26]][:rows])


def test_tensors_are_made_from_arrays_tensors_and_shapes():
    tensor = mslite.Tensor(mslite.Tensor(X), shape=(3, 9), dtype=FLOAT32, device="ascend:1")
    assert (tensor.device, mslite.Tensor().device) == ("ascend:1", "None:-1")
    assert_array_equal(tensor.get_data_to_numpy(), X)
    for wrong in ({"shape": [27]}, {"dtype": mslite.DataType.INT32}, {"device": "gpu"}, {"device": "ascend:-1"}):
        with pytest.raises(TypeError):
            mslite.Tensor(X, **wrong)
    with pytest.raises(TypeError, match="complex64"):
        mslite.Tensor(X.astype("c8"))


def test_weights_are_updated_by_name():
    model, bias = from_bytes(AFFINE), mslite.Tensor(np.float32([1, 2]))
    model.resize(model.get_inputs(), [[1, 3]])
    bias.name = "other"
    with pytest.raises(RuntimeError, match="other"):
        model.update_weights([[bias]])
    bias.name = "b"
    model.update_weights([[bias]])
    assert_array_equal(only(model.predict([np.zeros((1, 3), "f4")])), [[1, 2]])
    with pytest.raises(TypeError):
        model.update_weights([bias])
    with pytest.raises(RuntimeError):
        model.update_weights([[bias], [bias]])


def test_config_dict_overrides_the_file_and_float16_needs_the_context(tmp_path):
    def first_weight(**keywords):
        return only(from_bytes(THIRD, config_path=str(path), **keywords).predict([np.ones((1, 2), "f4")]))[0, 0]

    path, half = tmp_path / "a.cfg", mslite.Context()
    path.write_text("[execution_plan]\r\nmatmul0=data_type:float16\r\n", "utf-16")
    half.cpu.precision_mode = "preferred_fp16"
    exact = np.float32(0.3333333)
    assert first_weight(context=half) == np.float16(1 / 3)
    assert first_weight(context=half, config_dict={"execution_plan": {"matmul0": "data_type:float32"}}) == exact
    with pytest.warns(UserWarning, match="a.cfg, line 2: .* float16 must be enabled"):
        assert first_weight() == exact
    with pytest.raises(TypeError):
        built(config_dict={"a": {"b": 1}})


def test_the_runner_reads_config_info():
    context = mslite.Context()
    context.parallel.config_info = {"shared_thread_pool": {"enable_shared_thread_pool": "false"}, "a": {"b": "c"}}
    runner = mslite.ModelParallelRunner()
    with pytest.warns(UserWarning, match=r"config_info: \[a\] b has no effect") as caught:
        runner.build_from_file(MLP, context)
        assert_allclose(only(runner.predict([mslite.Tensor(X[:2])])), Y[:2], atol=1e-5)
    assert len(caught) == 1 and runner._runner._shares.among(1) == [1]


@pytest.mark.parametrize("fate", ["deleted", "replaced"])
def test_the_runner_keeps_its_model_for_new_shapes(tmp_path, fate):
    (path := tmp_path / "model.ms").write_bytes(Path(MLP).read_bytes())
    runner = mslite.ModelParallelRunner()
    runner.build_from_file(str(path))
    path.unlink()
    if fate == "replaced":
        path.write_bytes(AFFINE)
    assert_allclose(only(runner.predict([mslite.Tensor(X[:2])])), Y[:2], atol=1e-5)


def test_a_model_is_built_from_buffers():
    folder = HERE / "exported/2.10-external"
    graph, weights = (folder / "model.mindir").read_bytes(), (folder / "src_variables/data_0").read_bytes()
    inputs, expected = recorded(folder)
    assert_allclose(only(from_bytes(graph, weights, MINDIR).predict(inputs)), *expected, atol=1e-5)
    escaping = graph.replace(b"src_variables", b"../_variables")
    for arguments in [(b"",), (graph,), (graph, weights[:99]), (escaping, weights), (AFFINE, weights)]:
        with pytest.raises(RuntimeError):
            from_bytes(*arguments)
    with pytest.raises(TypeError):
        from_bytes(MLP)
    with pytest.raises(RuntimeError, match="decrypt"):
        built(dec_key=b"0" * 16)


def test_model_info_comes_from_the_file():
    def field(number, *parts):
        return bytes([number << 3 | 2, len(b"".join(parts))]) + b"".join(parts)

    data = (HERE / "cases/ms_mlp/model.mindir").read_bytes() + field(14, field(1, b"by"), field(2, b"me"))
    model = from_bytes(data)
    assert [model.get_model_info(key) for key in ("user_info", "dynamic_dims")] == ['{"by":"me"}', ""]
    with pytest.warns(UserWarning, match="input_shape"):
        assert model.get_model_info("other") == ""


def test_a_group_shares_an_arena(request):
    request.addfinalizer(mslite._single.arenas_by_path.clear)
    group, models = mslite.ModelGroup(), [mslite.Model(), mslite.Model()]
    group.add_model(models)
    for model in models:
        model.build_from_file(MLP, LITE)
    assert built()._session._options["arena"] is None
    group.add_model([MLP])
    assert group.cal_max_size_of_workspace(LITE, mslite.Context()) is None
    for model in [*models, built()]:
        assert model._session._options["arena"] is group._arena is not None
        assert_allclose(only(model.predict([X])), Y, atol=1e-5)
    with pytest.raises(RuntimeError):
        mslite.ModelGroup(2)
    with pytest.raises(RuntimeError):
        group.add_model([])
    with pytest.raises(TypeError):
        group.add_model([MLP, models[0]])


def test_a_multi_model_runner_has_one_executor():
    runner = mslite.MultiModelRunner()
    runner.build_from_file(MLP, LITE)
    (executor,) = runner.get_model_executor()
    executor_inputs = executor.get_inputs()
    executor_inputs[0].set_data_from_numpy(X)
    assert_allclose(only(executor.predict(executor_inputs)), Y, atol=1e-5)
