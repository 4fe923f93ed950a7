"""Goes through the interface of MindSpore Lite 2.0, and prints what each call gives as a line of JSON.

It runs on Python 3.7, which that release needs. `for_mindspore_lite.jsonl` is what mindspore-lite 2.0.0 printed.
"""

import json
import os
import tempfile
import threading

import mindspore_lite as mslite
import numpy as np

CASES = os.path.join(os.path.dirname(os.path.abspath(__file__)), "..", "..", "ms", "cases")
LITE, MINDIR = mslite.ModelType.MINDIR_LITE, mslite.ModelType.MINDIR
MLP = "ms_mlp/model.ms"


def plain(value):
    if isinstance(value, mslite.Tensor):
        return [value.name, str(value.dtype), value.shape, str(value.format), value.element_num, value.data_size]
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.name, "shape": list(value.shape), "values": value.ravel().tolist()}
    return [plain(item) for item in value] if isinstance(value, (list, tuple)) else value


def show(label, function, *arguments):
    try:
        result = plain(function(*arguments))
    except Exception as error:
        result = {"raises": type(error).__name__}
    print(json.dumps([label, result]))


def path_of(name):
    return os.path.join(CASES, name)


def built(name, context=None, config_path=""):
    model = mslite.Model()
    model.build_from_file(path_of(name), LITE if name.endswith(".ms") else MINDIR, context, config_path)
    return model


def numbers(shape, dtype="float32"):
    return (np.arange(int(np.prod(shape))) * 7 % 11 / 4 - 1).reshape(shape).astype(dtype)


def tensor_of(array):
    tensor = mslite.Tensor()
    tensor.shape, tensor.dtype = list(array.shape), mslite.DataType[array.dtype.name.upper()]
    tensor.set_data_from_numpy(array)
    return tensor


def results(model, inputs):
    return [(output, output.get_data_to_numpy()) for output in model.predict(inputs)]


def predicted(model, shapes=None):
    inputs = model.get_inputs()
    if shapes:
        model.resize(inputs, shapes)
    for tensor in inputs:
        tensor.set_data_from_numpy(numbers(tensor.shape, tensor.dtype.name.lower()).ravel())
    return inputs, results(model, inputs)


def assigned(holder, name, value):
    setattr(holder, name, value)
    return str(getattr(holder, name))


def enumerations():
    for kind in (mslite.ModelType, mslite.DataType, mslite.Format):
        show(kind.__name__, dict, {member.name: member.value for member in kind})


def contexts():
    context = mslite.Context()
    for part in (context, context.cpu, context.gpu, context.ascend, context.parallel, mslite.Model()):
        show("as text", str, part)
    counts, precisions = [3, 0, -1, 1.5, "2", None], ["preferred_fp16", "enforce_fp32", "enforce_origin", "fp16", 16]
    for part, name, values in [
        ("", "target", [["CPU"], ["gpu", "cpu"], ["Ascend"], [], None, ["npu"], "cpu", ("cpu",), [1]]),
        ("cpu", "thread_num", counts),
        ("cpu", "inter_op_parallel_num", counts),
        ("cpu", "thread_affinity_mode", [7, 1, 2, 0, "1"]),
        ("cpu", "thread_affinity_core_list", [[0, 1], [], (0,), [0.5], 0]),
        ("cpu", "precision_mode", precisions),
        ("gpu", "precision_mode", precisions),
        ("gpu", "device_id", counts),
        ("gpu", "rank_id", [1]),
        ("gpu", "group_size", [2]),
        ("ascend", "precision_mode", precisions),
        ("ascend", "device_id", counts),
        ("parallel", "workers_num", counts),
        ("parallel", "config_path", ["", "no such file", 1]),
        ("parallel", "config_info", [{"b": {"y": "1", "x": "2"}, "a": {"k": "v"}}, {"b": {"z": "3"}}]),
        ("parallel", "config_info", [[], {1: {}}, {"a": "b"}, {"a": {"k": 1}}]),
    ]:
        for value in values:
            show(f"{part}.{name} = {value!r}", assigned, getattr(context, part) if part else context, name, value)


def tensors():
    tensor = mslite.Tensor()
    show("a new tensor", lambda: (tensor, str(tensor), tensor.get_data_to_numpy()))
    show("a tensor of a list", mslite.Tensor, [1.0])
    for name, values in [
        ("name", ["x", 1]),
        ("dtype", [mslite.DataType.INT32, np.int32, mslite.DataType.FLOAT32]),
        ("format", [mslite.Format.NHWC, "NHWC"]),
        ("shape", [[2, 3], [2.0], 6]),
        ("element_num", [1]),
        ("data_size", [1]),
    ]:
        for value in values:
            show(f"{name} = {value!r}", assigned, tensor, name, value)
    show("without data", lambda: (tensor, tensor.get_data_to_numpy()))
    x = numbers((2, 3))
    for label, data in [
        ("flat", x.ravel()),
        ("strided", numbers((2, 6))[:, ::2]),
        ("float64", x.astype("float64")),
        ("int32", x.astype("int32")),
        ("complex", x.astype("complex64")),
        ("too short", x[0]),
        ("a list", x.tolist()),
        ("itself", x),
    ]:
        show(f"data: {label}", lambda data: (tensor.set_data_from_numpy(data), tensor.get_data_to_numpy()), data)
    x[0, 0] = 9
    show("the array is held by reference", tensor.get_data_to_numpy)
    tensor.get_data_to_numpy()[1, 1] = 8
    show("and given as a view", lambda: x)
    for dtype in ("bool", "int8", "int16", "int64", "uint8", "uint16", "uint32", "uint64", "float16", "float64"):
        show(dtype, lambda made: (made, made.get_data_to_numpy()), tensor_of(np.arange(3).astype(dtype)))


def building():
    for label, arguments in [
        ("a missing file", (path_of("none.ms"), LITE)),
        ("junk", (path_of("ms_mlp/io.npz"), LITE)),
        ("a folder", (CASES, LITE)),
        (".ms as MindIR", (path_of(MLP), MINDIR)),
        ("MindIR as .ms", (path_of("ms_mlp/model.mindir"), LITE)),
        ("bytes for a path", (path_of(MLP).encode(), LITE)),
        ("a number for a type", (path_of(MLP), 4)),
        ("a dict for a context", (path_of(MLP), LITE, {})),
        ("a missing configuration", (path_of(MLP), LITE, None, "none.cfg")),
        ("None for a configuration", (path_of(MLP), LITE, None, None)),
    ]:
        show(f"build from {label}", mslite.Model().build_from_file, *arguments)
    show("build twice", built(MLP).build_from_file, path_of(MLP), LITE)
    show("inputs before building", mslite.Model().get_inputs)
    show("predict before building", mslite.Model().predict, [])
    show("resize before building", mslite.Model().resize, [], [])
    for name, value in [
        ("thread_num", 1),
        ("thread_affinity_mode", 1),
        ("thread_affinity_mode", 2),
        ("thread_affinity_core_list", [9999]),
        ("inter_op_parallel_num", 2),
    ]:
        context = mslite.Context()
        setattr(context.cpu, name, value)
        show(f"with {name} {value}", lambda context: predicted(built(MLP, context)), context)
    with tempfile.TemporaryDirectory() as folder:
        config = os.path.join(folder, "model.cfg")
        with open(config, "w") as file:
            file.write("# a comment\nloose=1\n[execution_plan]\nnone=data_type:float16\nbad=8\n[other]\nkey=value\n")
        show("with a configuration", lambda: predicted(built(MLP, None, config)))


def predicting():
    for name in ("ms_lenet/model.ms", "ms_lenet/model.mindir", "matmul_bias_relu/model.mindir"):
        show(name, lambda name: predicted(built(name)), name)
    model = built(MLP)
    show("without data", results, model, model.get_inputs())
    model.get_inputs()[0].get_data_to_numpy()[...] = numbers((3, 9))
    show("with data written through a view", results, model, model.get_inputs())
    for label, inputs in [
        ("a tensor of its own", [tensor_of(numbers((3, 9)))]),
        ("no inputs", []),
        ("two inputs", [tensor_of(numbers((3, 9)))] * 2),
        ("another type", [tensor_of(numbers((3, 9), "int32"))]),
        ("another batch", [tensor_of(numbers((5, 9)))]),
        ("another rank", [tensor_of(numbers((27,)))]),
        ("a bare tensor", tensor_of(numbers((3, 9)))),
        ("a number", [1]),
    ]:
        show(f"predict on {label}", results, model, inputs)
    free = built("dyn_mlp_batch/model.ms")
    show("free sizes", free.get_inputs)
    show("predict before resize", results, free, free.get_inputs())
    show("predict on its own tensor before resize", results, free, [tensor_of(numbers((3, 10)))])
    free = built("dyn_mlp_batch/model.ms")  # that failure leaves the real one unable to run
    for batch in (2, 1, 1):
        show(f"a free batch of {batch}", predicted, free, [[batch, 10]])
    show("predict on another batch after resize", results, free, [tensor_of(numbers((3, 10)))])


def resizing():
    for shape in ([3, 9], [5, 9], [2, 2, 9], [5, 10], [5], [], [-1, 9], [0, 9], [5.0, 9], [np.int64(5), 9]):
        model = built(MLP)
        show(f"resize to {[float(size) for size in shape]}", predicted, model, [shape])
        show("the inputs then", model.get_inputs)
    show("the old shape still runs", predicted, model)
    for label, dims in [("no shapes", []), ("two shapes", [[3, 9]] * 2), ("a bare shape", [3, 9]), ("a number", 3)]:
        show(f"resize to {label}", model.resize, model.get_inputs(), dims)
    show("resize no inputs", model.resize, [], [])
    show("resize an array", model.resize, [numbers((3, 9))], [[3, 9]])
    show("another image size", predicted, built("conv_3x3_relu/model.ms"), [[2, 3, 10, 3]])
    show("more channels", predicted, built("ms_lenet/model.ms"), [[1, 2, 14, 10]])


def in_parallel():
    def answer(batch):
        (tensor,) = runner.get_inputs()
        tensor.shape = [batch, tensor.shape[1]]
        tensor.set_data_from_numpy(numbers(tensor.shape))
        answers[batch] = results(runner, [tensor])

    show("a runner from a missing file", mslite.ModelParallelRunner().build_from_file, path_of("none.ms"))
    show("a runner from junk", mslite.ModelParallelRunner().build_from_file, path_of("ms_mlp/io.npz"))
    show("a runner with a dict", mslite.ModelParallelRunner().build_from_file, path_of(MLP), {})
    show("a runner's inputs before building", mslite.ModelParallelRunner().get_inputs)
    for name in ("dyn_mlp_batch/model.ms", MLP):
        context, runner, answers = mslite.Context(), mslite.ModelParallelRunner(), {}
        context.cpu.thread_num, context.parallel.workers_num = 1, 2
        runner.build_from_file(path_of(name), context)
        threads = [threading.Thread(target=answer, args=(batch,)) for batch in (3, 5)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        show(f"a runner of {name}", list, [runner.get_inputs(), answers[3], answers[5]])
    show("a runner on an array", runner.predict, [numbers((3, 9))])
    show("a runner on no inputs", runner.predict, [])
    show("a runner on a wrong width", runner.predict, [tensor_of(numbers((3, 8)))])


for part in (enumerations, contexts, tensors, building, predicting, resizing, in_parallel):
    part()
