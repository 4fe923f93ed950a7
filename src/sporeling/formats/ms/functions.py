"""Walks a `Program`'s functions: follows closures and calls, and hands the other steps to their converters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sporeling.errors import Error, ModelError, UnsupportedError
from sporeling.formats.ms.closures import (
    Choice,
    Closure,
    fork,
    map_leaves,
    put_together,
    select,
    take_apart,
    with_tensors,
)
from sporeling.formats.ms.program import Function, Program, Step
from sporeling.formats.ms.table import Operator, Values, as_value, describe
from sporeling.formats.names import Names
from sporeling.graph import ListType, NotStatic, Type, UnknownType, Value
from sporeling.graph.types import BOOL, INT32
from sporeling.ops import structured
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.custom import Kernel, Kernels, apply_kernel
from sporeling.ops.lists import ListMake
from sporeling.ops.numpy_math import working_dtype

State = tuple[Value, ...]


@dataclass(frozen=True)
class Variable:
    """A weight that the model assigns to. Its value is part of the state, which passes through every call."""

    index: int


def cast_any_rank(b: GraphBuilder, value: Value, dtype: Any) -> Value:
    return b.attempt("Cast", lambda b, x: [b.cast(x[0], dtype)], [value], lambda: [UnknownType(dtype)])[0]


def read_variables(item: Any, state: State) -> Any:
    return map_leaves(item, lambda leaf: state[leaf.index] if isinstance(leaf, Variable) else leaf)


class Translator:
    def __init__(self, program: Program, b: GraphBuilder, kernels: Kernels) -> None:
        self.program, self.root, self.kernels = program, b, kernels
        steps = [step for function in program.functions for step in function.steps]
        self.variables = _variables(steps, program.constants)
        self.constants: dict[Hashable, Any] = {name: Variable(index) for index, name in enumerate(self.variables)}
        named = (program.constants.get(name) for step in steps for name in step.inputs)
        self.mentions = Counter([program.entry, *(item for item in named if isinstance(item, Function))])
        self.inlined: set[Function] = set()
        self.result_skeletons: dict[Hashable, Any] = {}

    def run(self, b: GraphBuilder, function: Function, arguments: tuple[Any, ...], state: State) -> tuple[Any, State]:
        if len(arguments) != len(function.inputs):
            raise ModelError(f"subgraph {function.name!r} takes {len(function.inputs)} inputs, got {len(arguments)}")
        frame = _Frame(self, b, dict(zip(function.inputs, arguments)), state)
        for step in function.steps:
            frame.run(step)
        result = function.result
        return tuple(map(frame.read, result)) if isinstance(result, list) else frame.read(result), frame.state

    def call(self, callee: Any, arguments: tuple[Any, ...], state: State, b: GraphBuilder) -> tuple[Any, State]:
        if isinstance(callee, Choice):
            paths = [partial(self.call, option, arguments, state) for option in callee.options]
            result, state = fork(b, callee.selector, paths)
            return result, state
        if not isinstance(callee, Closure):
            raise ModelError(f"expected a closure to call, got {describe(callee)}")
        function, arguments = callee.function, callee.arguments + arguments
        if self.mentions[function] == 1 and function not in self.inlined:
            self.inlined.add(function)
            try:
                return self.run(b, function, arguments, state)
            finally:
                self.inlined.remove(function)
        skeleton, values = take_apart((tuple(with_tensors(b, argument) for argument in arguments), state))
        key = (function, skeleton)

        def body(inner: GraphBuilder, inputs: Sequence[Value]) -> list[Value]:
            outcome = self.run(inner, function, *put_together(skeleton, inputs))
            self.result_skeletons[key], results = take_apart(map_leaves(outcome, partial(with_tensors, inner)))
            return results

        results = structured.call(b, key, body, values)
        if key not in self.result_skeletons:
            raise ModelError(f"subgraph {function.name!r} never returns: all of its paths call it again")
        result, state = put_together(self.result_skeletons[key], results)
        return result, state

    def constant(self, name: Hashable) -> Any:
        def of_leaf(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray):
                stored = self.root.constant(leaf, name=self.program.names.get(name, ""))
                return self.root.cast(stored, working_dtype(leaf.dtype))
            return Closure(leaf) if isinstance(leaf, Function) else leaf

        if name not in self.constants:
            if name not in self.program.constants:
                raise ModelError(f"tensor {name!r} is read before anything gives it a value")
            self.constants[name] = map_leaves(self.program.constants[name], of_leaf)
        return self.constants[name]


def _variables(steps: list[Step], constants: Mapping[Hashable, Any]) -> list[Hashable]:
    targets = [name for step in steps if step.kind.startswith("Assign") for name in step.inputs[:1]]
    if not all(name in constants for name in targets):  # a subgraph assigns to whatever it is handed
        targets += [name for step in steps if step.kind in ("Call", "Partial", "PartialFusion") for name in step.inputs]
    return [name for name in dict.fromkeys(targets) if isinstance(constants.get(name), np.ndarray)]


@dataclass
class _Frame:
    """One activation of a function."""

    translator: Translator
    b: GraphBuilder
    items: dict[Hashable, Any]
    state: State

    def read(self, name: Hashable) -> Any:
        item = self.items[name] if name in self.items else self.translator.constant(name)
        return self.b.apply(ListMake(item.dtype)) if isinstance(item, ListType) else item

    def run(self, step: Step) -> None:
        self.b.begin(step.name, len(step.inputs))
        try:
            inputs = tuple(map(self.read, step.inputs))
            operator = step.operator
            if step.kind not in CONTROL and (kernel := self.translator.kernels.get(step.kind.removeprefix("Custom:"))):
                operator, step = _as_kernel(kernel, step), replace(step, channels_first=False)
            result = self._convert(step, operator, inputs) if operator else self._steer(step, inputs)
            results = result if isinstance(result, tuple) and not step.packs else (result,)
            if len(results) < len(step.outputs):
                raise ModelError(f"it lists {len(step.outputs)} outputs, and gives {len(results)}")
        except NotStatic as reason:
            raise UnsupportedError(f"node {step.name!r} ({step.kind}): {reason}") from reason
        except Error as error:
            if str(error).startswith("node "):
                raise
            raise type(error)(f"node {step.name!r} ({step.kind}): {error}") from error
        self.items.update(zip(step.outputs, results))
        Names.note(self.b, step.name, self._named(step, results))

    def _named(self, step: Step, results: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
        for key, result in zip(step.outputs, results):
            if (name := self.translator.program.tensors.get(key)) is None:
                continue
            if isinstance(result, tuple):
                yield from ((f"{name}:{position}", item) for position, item in enumerate(result))
            else:
                yield name, result

    def _convert(self, step: Step, operator: Operator, inputs: tuple[Any, ...]) -> Any:
        skeleton, values = take_apart(read_variables(inputs, self.state))
        shapes: list[Any] = []

        def translate(b: GraphBuilder, values: Sequence[Value]) -> list[Value]:
            shape, results = take_apart(_apply(b, step, operator, put_together(skeleton, values)))
            shapes[:] = [shape]
            return results

        def late_types() -> list[Type]:
            return [UnknownType(dtype and working_dtype(dtype)) for dtype in step.dtypes]

        results = self.b.attempt(step.kind, translate, values, late_types)
        late: Any = results[0] if len(results) == 1 else tuple(results)
        result = put_together(shapes[0], results) if shapes else late
        if operator.assigns and isinstance(inputs[0], Variable):
            self.state = (*self.state[: inputs[0].index], result, *self.state[inputs[0].index + 1 :])
        elif operator.assigns:
            self.items[step.inputs[0]] = result
        return result

    def _steer(self, step: Step, inputs: tuple[Any, ...]) -> Any:
        least, handler = CONTROL[step.kind]
        if len(inputs) < least:
            raise ModelError(f"it takes at least {least} inputs, got {len(inputs)}")
        return map_leaves(handler(self, *inputs), lambda leaf: leaf)  # which counts them

    def call(self, callee: Any, *arguments: Any) -> Any:
        result, self.state = self.translator.call(callee, arguments, self.state, self.b)
        return result

    def bind(self, callee: Any, *arguments: Any) -> Any:
        if isinstance(callee, Choice):
            return Choice(callee.selector, tuple(self.bind(option, *arguments) for option in callee.options))
        if not isinstance(callee, Closure):
            raise ModelError(f"expected a subgraph or a closure, got {describe(callee)}")
        return Closure(callee.function, callee.arguments + arguments)

    def switch(self, condition: Any, *options: Any) -> Any:
        return select(self.b, cast_any_rank(self.b, self.tensor(condition), BOOL), options)

    def switch_layer(self, index: Any, *options: Any) -> Any:
        options = options[0] if isinstance(options[0], tuple) and options[0] else options

        def wrap(b: GraphBuilder, values: Sequence[Value]) -> list[Value]:
            position = b.cast(values[0], INT32)
            return [b.where(b.map("less", position, 0), b.map("add", position, len(options)), position)]

        (position,) = self.b.attempt("SwitchLayer", wrap, [self.tensor(index)], lambda: [UnknownType(INT32)])
        return select(self.b, position, options)

    def item(self, items: Any, index: Any, *_: Any) -> Any:
        items = items if isinstance(items, tuple) else (items,)
        position = self.tensor(index)
        if position.data is None:
            return self.switch_layer(position, items)
        if position.data.size != 1 or position.data.item() not in range(-len(items), len(items)):
            raise ModelError(f"a tuple of {len(items)} has no item {position.data}")
        return items[int(position.data.item())]

    def tensor(self, item: Any) -> Value:
        return as_value(self.b, read_variables(item, self.state))


def _as_kernel(kernel: Kernel, step: Step) -> Operator:
    def convert(b: GraphBuilder, inputs: Values) -> Any:
        def built_in() -> list[Value]:
            assert step.operator is not None
            return take_apart(_apply(b, step, step.operator, tuple(inputs)))[1]

        kind = step.kind.removeprefix("Custom:")
        results = apply_kernel(b, kind, kernel, inputs, step.attributes, built_in if step.operator else None)
        return results[0] if len(results) == 1 else results

    return Operator(convert)


def _apply(b: GraphBuilder, step: Step, operator: Operator, inputs: tuple[Any, ...]) -> Any:
    images = operator.images if step.channels_first else 0
    try:
        moved = tuple(b.move_axis(as_value(b, image), 1, -1) for image in inputs[:images])
        attributes = {"outputs": len(step.dtypes), "channels_first": step.channels_first, **step.attributes}
        with np.errstate(all="ignore"):
            result = operator.convert(b, **operator.bind(b, moved + inputs[images:], attributes))
        if isinstance(result, Value):
            return b.move_axis(result, -1, 1) if images else result
        return (b.move_axis(result[0], -1, 1), *result[1:]) if images else tuple(result)
    except Error:
        raise
    except (ArithmeticError, LookupError, MemoryError, TypeError, ValueError) as error:
        # Converters unpack and index what they are given, and leave it to this one place to say that it did not fit.
        raise ModelError(f"its attributes do not fit its inputs {describe(inputs)}: {error}") from error


# Nodes that handle closures, tuples and the order of effects: the fewest inputs of each, and its meaning.
CONTROL: dict[str, tuple[int, Callable[..., Any]]] = {
    "Call": (1, _Frame.call),
    "Partial": (1, _Frame.bind),
    "PartialFusion": (1, _Frame.bind),
    "Switch": (3, _Frame.switch),
    "SwitchLayer": (2, _Frame.switch_layer),
    "switch_layer": (2, _Frame.switch_layer),
    "Depend": (1, lambda frame, item, *_: item),
    "Load": (1, lambda frame, item, *_: read_variables(item, frame.state)),
    **dict.fromkeys(("Return", "return", "StopGradient", "stop_gradient", "mutable"), (1, lambda frame, x, *_: x)),
    **dict.fromkeys(("UpdateState", "Print"), (0, lambda frame, *_: None)),
    **dict.fromkeys(("MakeTuple", "make_tuple", "MakeList", "make_list", "RealMakeTuple"), (0, lambda frame, *x: x)),
    **dict.fromkeys(
        ("TupleGetItem", "tuple_getitem", "ListGetItem", "list_getitem", "RealTupleGetItem"), (2, _Frame.item)
    ),
}
