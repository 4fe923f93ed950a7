"""The optimisers of `ai.onnx.preview.training`, which are plain formulas."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from sporeling.errors import ModelError
from sporeling.formats.composites.basics import plus, scaled
from sporeling.formats.onnx.converters.common import scalar
from sporeling.formats.onnx.registry import choose, converter
from sporeling.graph import Value
from sporeling.ops.builder import GraphBuilder


def _each_tensor(
    b: GraphBuilder, step: Callable[..., Sequence[Value]], inputs: Sequence[Value], states: int, penalty: float
) -> list[Value]:
    """The inputs are the rate, the count of updates, all the tensors, all their gradients, then each kind of state."""
    count, rest = divmod(len(inputs) - 2, 2 + states)
    if count < 1 or rest:
        raise ModelError(f"expected a rate, a count, and {2 + states} inputs for each tensor, got {len(inputs)}")
    results = []
    for x, gradient, *state in (inputs[2 + index :: count] for index in range(count)):
        rate, updates = (b.cast(scalar(b, value), x.dtype) for value in inputs[:2])
        results.append(step(rate, updates, x, plus(b, gradient, scaled(b, x, penalty)), *state))
    return [value for kind in zip(*results) for value in kind]


def _descended(b: GraphBuilder, x: Value, rate: Value, direction: Value, squares: Value, epsilon: float) -> Value:
    return b.map("sub", x, b.map("div", b.map("mul", rate, direction), b.map("add", b.map("sqrt", squares), epsilon)))


@converter("ai.onnx.preview.training.Adagrad")
def adagrad(
    b: GraphBuilder, *inputs: Value, decay_factor: float = 0.0, epsilon: float = 1e-6, norm_coefficient: float = 0.0
) -> list[Value]:
    def step(rate: Value, updates: Value, x: Value, gradient: Value, squares: Value) -> list[Value]:
        rate = b.map("div", rate, b.map("add", scaled(b, updates, decay_factor), 1))
        squares = plus(b, squares, b.map("mul", gradient, gradient))
        return [_descended(b, x, rate, gradient, squares, epsilon), squares]

    return _each_tensor(b, step, inputs, 1, norm_coefficient)


@converter("ai.onnx.preview.training.Adam")
def adam(
    b: GraphBuilder,
    *inputs: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Value]:
    def step(rate: Value, updates: Value, x: Value, gradient: Value, mean: Value, squares: Value) -> list[Value]:
        mean = plus(b, scaled(b, mean, alpha), scaled(b, gradient, 1 - alpha))
        squares = plus(b, scaled(b, squares, beta), scaled(b, b.map("mul", gradient, gradient), 1 - beta))
        first, second = (b.map("sub", 1, b.map("pow", decay, updates)) for decay in (alpha, beta))
        rate = b.map("mul", rate, b.where(b.map("greater", updates, 0), b.map("div", b.map("sqrt", second), first), 1))
        return [scaled(b, _descended(b, x, rate, mean, squares, epsilon), 1 - norm_coefficient_post), mean, squares]

    return _each_tensor(b, step, inputs, 2, norm_coefficient)


@converter("ai.onnx.preview.training.Momentum")
def momentum(
    b: GraphBuilder, *inputs: Value, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> list[Value]:
    looks_ahead = choose("mode", mode, {"standard": False, "nesterov": True})

    def step(rate: Value, updates: Value, x: Value, gradient: Value, speed: Value) -> list[Value]:
        push = b.where(b.map("greater", updates, 0), scaled(b, gradient, beta), gradient)
        speed = plus(b, scaled(b, speed, alpha), push)
        direction = plus(b, gradient, scaled(b, speed, alpha)) if looks_ahead else speed
        return [b.map("sub", x, b.map("mul", rate, direction)), speed]

    return _each_tensor(b, step, inputs, 1, norm_coefficient)
