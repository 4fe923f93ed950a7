"""A program for LiteRT. It runs in the folder of `tflite_models.py`'s files."""

from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType, load_delegate
from transcript import show

X = np.float32([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]])
PLAIN = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES


def ready(name, **keywords):
    interpreter = Interpreter(f"{name}.tflite", **keywords)
    interpreter.allocate_tensors()
    return interpreter


def run(interpreter, *arrays):
    for port, array in zip(interpreter.get_input_details(), arrays):
        interpreter.set_tensor(port["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]


def ports(interpreter):
    return interpreter.get_input_details(), interpreter.get_output_details()


def construction():
    def opened(*arguments, **keywords):
        return Interpreter(*arguments, **keywords).num_subgraphs()

    content = Path("dense.tflite").read_bytes()
    show("path", opened, Path("dense.tflite"), num_threads=2, experimental_delegates=[])
    show("content", opened, model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    show("neither", opened)
    show("both", opened, "dense.tflite", content)
    show("absent", opened, "absent.tflite")
    show("junk", opened, "junk.tflite")
    show("cut short", opened, model_content=content[:100])
    show("content as text", opened, model_content="dense.tflite")
    show("no threads", opened, "dense.tflite", num_threads=0)
    show("threads as text", opened, "dense.tflite", num_threads="2")
    show("resolver", opened, "dense.tflite", experimental_op_resolver_type=7)
    show("misspelt keyword", opened, "dense.tflite", threads=2)
    show("absent delegate", load_delegate, "libabsent.so")
    show("unknown operator", ports, unknown := Interpreter("unknown.tflite"))
    show("unknown operator allocated", unknown.allocate_tensors)
    for name in ("dense", "quantised", "counter", "recurrent", "words", "sparse"):
        interpreter = Interpreter(f"{name}.tflite")
        show(f"ports of {name}", ports, interpreter)
        show(f"signatures of {name}", interpreter.get_signature_list)
        for index in range(interpreter.num_subgraphs() + 1):
            show(f"tensors of {name} {index}", interpreter.get_tensor_details, index)
    show("operators", Interpreter("dense.tflite")._get_ops_details)


def usual():
    interpreter = Interpreter("dense.tflite")
    show("set too early", interpreter.set_tensor, 1, X[:1])
    show("get too early", interpreter.get_tensor, 3)
    show("view too early", interpreter.tensor(1))
    show("invoke too early", interpreter.invoke)
    show("weight", interpreter.get_tensor, 0)
    interpreter.allocate_tensors()
    show("run", run, interpreter, X[:1])
    show("allocated again", lambda: (interpreter.allocate_tensors(), run(interpreter)))
    for label, value in {
        "float64": X[:1].astype(np.float64),
        "rank": X[0],
        "size": X,
        "list": [[1.0, 2.0, 3.0]],
        "list of arrays": [X[1]],
        "strided": X[:1, ::-1],
        "None": None,
    }.items():
        show(label, run, interpreter, value)
    for index in (-1, 99, "t1", np.int32(4)):
        show(f"get {index}", interpreter.get_tensor, index)
        show(f"set {index}", interpreter.set_tensor, index, X[:1])
    show("absent subgraph", interpreter.get_tensor, 0, 5)
    interpreter.set_tensor(1, given := X[:1].copy())
    given += 1
    interpreter.invoke()
    interpreter.get_tensor(3)[:] = 0
    show("copies", lambda: (interpreter.get_tensor(1), interpreter.get_tensor(3)))
    show("quantised", run, ready("quantised", experimental_op_resolver_type=PLAIN), np.int8([[-3, -2, -2]]))
    show("scalar", run, ready("scalar"), X[0, 0])
    show("twins", run, ready("twins"), X[0, :2], X[1, :2])
    show("out of range", run, ready("pick"), X[0], np.int32([7]))
    show("sizes from data", lambda i: (run(i, np.array([True, False, True])), ports(i)), ready("where"))
    for words in (np.array(["fern", "蕨"]), np.array([b"fern", b"\xff\xfe"])):
        show(f"words {words!r}", run, ready("words"), words, np.int32([1]))


def resizing():
    interpreter = ready("dense")
    show("same size", lambda: (interpreter.resize_tensor_input(1, [1, 3]), run(interpreter, X[:1])))
    show("resize", interpreter.resize_tensor_input, 1, X.shape, strict=True)
    show("resized", ports, interpreter)
    show("invoke unallocated", interpreter.invoke)
    interpreter.allocate_tensors()
    show("allocated", ports, interpreter)
    show("batch", run, interpreter, X)
    for size in ([2, 4], [2, 3, 1], [[2, 3]]):
        show(f"strict {size}", interpreter.resize_tensor_input, 1, size, strict=True)
    show("absent tensor", interpreter.resize_tensor_input, 99, [2, 3])
    show("misfit", lambda: (interpreter.resize_tensor_input(1, [2, 4]), interpreter.allocate_tensors()))
    show("mended", lambda: (interpreter.resize_tensor_input(1, [2, 3]), interpreter.allocate_tensors()))
    show("runs again", run, interpreter, X)
    fixed = ready("twins")
    for port in fixed.get_input_details():
        fixed.resize_tensor_input(port["index"], X.shape)
    show("fixed inputs", lambda: (fixed.allocate_tensors(), ports(fixed), run(fixed, X, X * 3)))


def views():
    interpreter = ready("dense")
    given, result = interpreter.tensor(1), interpreter.tensor(3)
    given()[0] = X[0]
    interpreter.invoke()
    show("through views", lambda: result().copy())
    held = given()[0]
    show("invoke while held", interpreter.invoke)
    show("allocate while held", interpreter.allocate_tensors)
    show("resize while held", interpreter.resize_tensor_input, 1, [2, 3])
    del held
    interpreter.resize_tensor_input(1, [2, 3])
    interpreter.allocate_tensors()
    given()[:] = X
    interpreter.invoke()
    show("views follow a resize", lambda: result().copy())
    kept = ready("dense", experimental_preserve_all_tensors=True, experimental_op_resolver_type=PLAIN)
    for row in X:
        run(kept, row[None])
        show("every tensor", list, map(kept.get_tensor, range(5)))
    kept.resize_tensor_input(1, [2, 3])
    kept.allocate_tensors()
    show("every shape", list, (tensor["shape"] for tensor in kept.get_tensor_details()))


def signatures():
    interpreter = Interpreter("dense.tflite")
    runner = interpreter.get_signature_runner()
    show("runner's ports", ports, runner)
    for x in (X[:1], X):
        show(f"runner with {len(x)}", runner, features=x)
    show("runner's ports after", ports, runner)
    show("the same tensors", interpreter.get_tensor, 3)
    show("runner without inputs", runner)
    show("runner with another name", runner, x=X)
    show("runner with another type", runner, features=X.astype(np.float64))
    show("runner with a misfit", runner, features=X[:, :2])
    show("absent signature", interpreter.get_signature_runner, "nothing")
    show("no signature", Interpreter("twins.tflite").get_signature_runner)
    show("which signature", Interpreter("counter.tflite").get_signature_runner)


def variables():
    counter = Interpreter("counter.tflite")
    add, scaled = map(counter.get_signature_runner, ("add", "scaled"))
    for turn, runner in enumerate((scaled, add, add, scaled, add)):
        show(f"shared variable {turn}", runner, x=np.float32([1, 2]))
    show("resources are not reset", lambda: (counter.reset_all_variables(), scaled(x=np.float32([1, 1]))))
    recurrent = ready("recurrent")
    index = next(tensor["index"] for tensor in recurrent.get_tensor_details() if tensor["name"] == "t5")
    for step in range(2):
        show(f"step {step}", lambda: (run(recurrent, X[:1]), recurrent.get_tensor(index)))
    show("state after allocating", lambda: (recurrent.allocate_tensors(), run(recurrent, X[:1])))
    show("reset", lambda: (recurrent.reset_all_variables(), recurrent.get_tensor(index), run(recurrent, X[:1])))
    show("state of our own", lambda: (recurrent.set_tensor(index, X[1:, :2]), run(recurrent, X[:1])))


for part in (construction, usual, resizing, views, signatures, variables):
    part()
