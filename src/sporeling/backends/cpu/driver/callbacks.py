"""A node that only NumPy can run, inside a branch or a loop: the native code calls back into Python for it."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sporeling.backends.cpu.driver import launches, values
from sporeling.backends.cpu.driver.body import Body, handles
from sporeling.backends.cpu.driver.frame import Place
from sporeling.backends.cpu.driver.values import Held
from sporeling.backends.cpu.ir import system
from sporeling.backends.reference import stoppable
from sporeling.errors import RunError
from sporeling.graph import Expr, Node, Op, TensorType
from sporeling.graph.dims import evaluate
from sporeling.graph.types import INT64
from sporeling.ops.interpret import run_node
from sporeling.runtime import native_layout as layout
from sporeling.runtime.context import Context
from sporeling.runtime.native_state import State, array_at, words_at

_DONE = -1  # replaces the node's number in a request that was served


@handles(Op)
def _call_back(body: Body, op: Op, node: Node, inputs: Sequence[Held]) -> list[Place]:
    w = body.w
    given = [len(w.callbacks), *map(w.frame.dim, _symbols(node)), *(values.address(w, held) for held in inputs)]
    w.callbacks.append(node)
    request = w.f.stack(len(given) + len(node.outputs), INT64)
    for position, word in enumerate(given):
        system.put(request, position, word)  # type: ignore[arg-type]
    system.put(w.state, layout.REQUEST, request)
    with launches.in_python(w.state):
        system.call_address(w.state.load(layout.CALLBACK))
    w.fail_if(request.load().ne(_DONE), layout.STOPPED)
    blocks = [request.load(len(given) + position) for position in range(len(node.outputs))]
    return values.adopt(w, node, blocks)


def make_callback(nodes: Sequence[Node], kept: object, state: State, context: Context) -> Any:
    """`kept` only has to live as long as the program."""
    # The context holds the state, which holds this: a strong reference would keep their memory until a collection.
    requests = _serve(nodes, weakref.proxy(state), weakref.proxy(context))
    next(requests)
    return ctypes.CFUNCTYPE(None)(requests.__next__)


def _serve(nodes: Sequence[Node], state: State, context: Context) -> Iterator[None]:
    # A generator resumes inside its `try`, so not even a signal's exception can get past it.
    while True:
        try:
            while True:
                yield
                if context.cores is None:
                    _answer(nodes, state, context)
                else:
                    context.cores.step_out(_answer, nodes, state, context)
        except GeneratorExit:
            return
        except BaseException as error:
            context.stop(RunError(f"out of memory: {error}") if isinstance(error, MemoryError) else error)


def _answer(nodes: Sequence[Node], state: State, context: Context) -> None:
    start = state.words[layout.REQUEST]
    node = nodes[words_at(start, 1)[0]]
    request = words_at(start, 1 + len(node.symbols) + len(node.inputs) + len(node.outputs))
    given = iter(request[1:])
    symbols = dict(zip(_symbols(node), given))
    arguments = []
    for value, address in zip(node.inputs, given):
        if isinstance(value.type, TensorType):
            array = array_at(address, value.dtype, tuple(evaluate(dim, symbols) for dim in value.shape))
            array.flags.writeable = False
            arguments.append(array)
        else:
            arguments.append(state.fetch(address, value.dtype))
    with stoppable(context):
        results = run_node(node, arguments, symbols)
    for position, (value, result) in enumerate(zip(node.outputs, results), len(request) - len(node.outputs)):
        if isinstance(value.type, TensorType):
            result = np.asarray(result, value.dtype)
            if result.shape != (expected := tuple(evaluate(dim, symbols) for dim in value.shape)):
                shapes = f"{list(result.shape)}, expected {list(expected)}"
                raise RunError(f"node {node.name!r} ({node.op.kind}): a result has the shape {shapes}")
        request[position] = state.store(result)
    request[0] = _DONE


def _symbols(node: Node) -> list[Expr]:
    """In the order of their making, so that every reading of a model gives the same code."""
    return sorted(node.symbols, key=lambda symbol: symbol.terms)
