"""Small ONNX files that ask for a great deal. Each function gives a model."""

from itertools import pairwise

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from fuzz.files.trees import sized
from tests.onnx.models import f32, i64, parsed

FUNCTION = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'


def graph(body, inputs="float[1] x"):
    return parsed(f"g ({inputs}) => (y) {{ {body} }}")


def sizes(name, *numbers):
    return f"{name} = Constant<value_ints = {list(numbers)}>() "


def chain(step, count, first="x"):
    """`step` makes {new} of {old}. The last is called `last`."""
    names = [first, *(f"v{n}" for n in range(count - 1)), "last"]
    return " ".join(step.format(old=old, new=new) for old, new in pairwise(names)) + " "


def ones(*shape):
    return sizes("s", *shape) + "c = ConstantOfShape<value = float[1] {1}>(s) "


def summed(name="last"):
    return f"total = ReduceSum<keepdims = 0>({name}) y = Add(x, total)"


def many_nodes():
    return graph("y = Neg(x)").SerializeToString() + sized(7, sized(1, b"") * 5_000_000)


def doubling_functions(count=19):
    calls = [f"{FUNCTION} f{n} (i) => (o) {{ t = local.f{n + 1}(i) o = local.f{n + 1}(t) }}" for n in range(count)]
    last = f"{FUNCTION} f{count} (i) => (o) {{ o = Sin(i) }}"
    return parsed(f"g (float[1] x) => (y) {{ y = local.f0(x) }} {' '.join(calls)} {last}")


def long_names():
    model = doubling_functions(14)
    model.graph.node[0].name = "n" * 2**20
    return model


def many_inputs_in_each_call():
    model = doubling_functions(14)
    model.functions[-1].node[0].CopyFrom(helper.make_node("Concat", ["i"] * 100_000, ["joined"], axis=0))
    model.functions[-1].node.append(helper.make_node("ReduceMax", ["joined"], ["o"]))
    return model


def long_attribute_in_each_call():
    model = doubling_functions(14)
    model.functions[-1].node.append(helper.make_node("Constant", [], ["unread"], value_strings=["a"] * 300_000))
    return model


def in_ifs(inner, depth):
    """`inner` defines `r0`."""
    for n in range(depth):
        other = f"e () => (o{n}) {{ o{n} = Neg(x) }}"
        inner = f"r{n + 1} = If(c) <then_branch = t () => (r{n}) {{ {inner} }}, else_branch = {other}>"
    return inner


def deep_branches():
    content = b""
    for _ in range(5000):
        content = sized(1, sized(4, "If") + sized(5, sized(1, "then_branch") + sized(6, content)))
    return graph("y = Neg(x)").SerializeToString() + sized(7, content)


def branches_in_functions():
    calls = [f"{FUNCTION} f{n} (x, c) => (r9) {{ {in_ifs(f'r0 = local.f{n + 1}(x, c)', 9)} }}" for n in range(60)]
    last = f"{FUNCTION} f60 (x, c) => (o) {{ o = Sin(x) }}"
    return parsed(f"g (float[1] x, bool c) => (y) {{ y = local.f0(x, c) }} {' '.join(calls)} {last}")


def nested_loops(depth=24):
    """Each body is traced twice, as it carries a value that grows."""
    inner = "r0 = Identity(z)"
    for n in range(depth):
        body = f"{inner} k{n} = Identity(c{n}) w{n} = Concat<axis = 0>(a{n}, r{n})"
        inner = f'r{n + 1} = Loop(n, "", z) <body = b (i{n}, c{n}, a{n}) => (k{n}, w{n}) {{ {body} }}>'
    return graph(f"z = Neg(x) {inner} y = Neg(r{depth})", "float[1] x, int64 n")


def high_rank_input():
    return graph("y = Neg(x)", f"float{[1] * 100_000} x")


def high_rank_result():
    return graph(sizes("a", 0) + chain("{new} = Unsqueeze({old}, a)", 100) + "y = Neg(last)")


def long_shape(operator="Reshape"):
    vast = "c = ConstantOfShape<value = int64[1] {4611686018427387904}>(s)"
    return graph(f"{sizes('s', 10**6)} {vast} y = {operator}(x, c)")


def long_expansion():
    return long_shape("Expand")


def vast_input():
    return graph("y = Neg(x)", f"float{[2**32] * 4} x")


def vast_empty_tensor():
    return graph(ones(0, 2**62, 2**62) + "y = Neg(c)")


def vast_constant():
    return graph(ones(2**31, 2**31, 4) + summed("c"))


def vast_range():
    limits = " ".join(f"{name} = Constant<value_int = {n}>()" for name, n in (("a", 0), ("b", 2**62), ("c", 1)))
    return graph(f"{limits} y = Range(a, b, c)")


def tiles():
    return graph(ones(4) + sizes("r", 4) + chain("{new} = Tile({old}, r)", 40, "c") + summed())


def concatenations():
    return graph(ones(4) + chain("{new} = Concat<axis = 0>({old}, {old}, {old})", 60, "c") + summed())


def large_output():
    return graph(sizes("s", 2**17, 2**17) + "y = Expand(x, s)")


def growing_constant():
    """Each result is only four times its input, up to 16 GiB."""
    step = "{new}a = Neg({old}) {new} = Concat<axis = 0>({old}, {new}a, {new}a, {old})"
    return graph(ones(2**20) + chain(step, 6, "c") + "y = Add(x, last)")


def many_constants():
    return graph(ones(2**20) + chain("{new} = Add({old}, c)", 1500, "c") + summed())


def costly_constants():
    step = "{new} = MatMul({old}, w)"
    return graph(ones(1024, 1024) + "w = Cast<to = 7>(c)" + chain(step, 100, "w") + "y = Add(x, last)", "int64[1] x")


def doubling_text():
    joins = chain("{new} = StringConcat({old}, {old})", 60, "t")
    return graph(f't = Constant<value_string = "ab">() {joins} y = Identity(last)')


def backtracking_pattern():
    return graph(f't = Constant<value_string = "{"a" * 60}b">() y = RegexFullMatch<pattern = "(a+)+">(t)')


def sparse_weights():
    model = graph(f"y = Sum(x, {', '.join(f'w{n}' for n in range(100))})")
    for n in range(100):
        parts = numpy_helper.from_array(f32([7]), f"w{n}"), numpy_helper.from_array(i64([1]))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2**25]))
    return model


def aliased_weights():
    """Each takes the same bytes of the file for its own, and widens them to a byte for each bit."""
    model = graph(f"y = Concat<axis = 0>(x, {', '.join(f'w{n}' for n in range(8000))})", "bool[1] x")
    model.doc_string = "a" * 2**20
    for n in range(8000):
        weight = model.graph.initializer.add(name=f"w{n}", data_type=TensorProto.BOOL, dims=[2**20], data_location=1)
        weight.external_data.add(key="location", value="")
    return model


def sized_by(steps, count):
    """A tensor whose length is a chain of `steps` on the input's two lengths."""
    lengths = "n = Shape<end = 1>(x) m = Shape<start = 1>(x)" + sizes("three", 3)
    return graph(lengths + chain(steps, count, "n") + "y = ConstantOfShape(last)", "float[N, M] x")


def squared_sizes():
    return sized_by("{new} = Mul({old}, {old})", 60)


def squared_sums():
    return sized_by("{new}a = Add({old}, m) {new}b = Mul({new}a, {new}a) {new} = Div({new}b, three)", 60)


def shared_sizes():
    return sized_by("{new}a = Mod({old}, three) {new}b = Div({old}, m) {new} = Max({new}a, {new}b)", 50)


def nested_sizes():
    return sized_by("{new}a = Add({old}, n) {new} = Mod({new}a, m)", 2000)


def many_terms():
    """The number of elements has a term for each subset of the axes."""
    declared = f"float[{', '.join(f'd{n}' for n in range(24))}] x"
    return graph(sizes("p", *[0] * 24, *[1] * 24) + sizes("s", -1) + "a = Pad(x, p) y = Reshape(a, s)", declared)


def outer_products():
    step = "{new}a = Unsqueeze({old}, a) {new}b = Mul({new}a, {old}) {new} = Reshape({new}b, s)"
    return graph(sizes("a", 1) + sizes("s", -1) + chain(step, 40) + "y = Neg(last)", "float[N] x")


def wide_window():
    return graph(f"y = AveragePool<kernel_shape = {[2**15] * 2}, pads = {[2**14] * 4}>(x)", "float[1, 1, 2, 2] x")


def wide_constant_window():
    pool = f"p = MaxPool<kernel_shape = {[2**12] * 2}, pads = {[2**11] * 4}>(c)"
    return graph(f"{ones(1, 1, 2, 2)} {pool} {summed('p')}")


def deep_window():
    conv = "y = Conv<pads = [50000, 0, 0, 50000, 0, 0]>(x, c)"
    return graph(ones(1, 1, 100_000, 1, 1) + conv, "float[1, 1, 2, 2, 2] x")


def many_axes():
    turned = f"t = Transpose<perm = {np.arange(32)[::-1].tolist()}>(x) y = Add(x, t)"
    return graph(turned, f"float[{', '.join(['N'] * 32)}] x")
