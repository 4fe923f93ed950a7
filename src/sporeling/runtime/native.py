"""Runs a program of machine code. Nothing here needs a compiler."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from sporeling import errors
from sporeling.runtime import native_layout as layout
from sporeling.runtime.context import Context
from sporeling.runtime.native_code import Code, thread_pool
from sporeling.runtime.native_state import Heap, State, Word
from sporeling.runtime.program import Image, Step, Timing
from sporeling.runtime.signature import dtype_named

if TYPE_CHECKING:
    from sporeling.runtime.resident import HostArray

_MOST_IDLE_BLOCKS = 4096  # a run that needed more, for a deep recursion or a long list, gives them back


class NativeProgram:
    """The entry takes a tuple of arrays: the arguments, then room for the results.

    Lists, optionals and results whose sizes depend on the data are `boxed`: their array holds a block of the heap.
    """

    def __init__(
        self,
        image: Image,
        make_callback: Callable[[State, Context], Any] | None = None,
        replacements: Mapping[str, int] | None = None,
    ) -> None:
        self.image, self._make_callback = image, make_callback
        self.calls_python = make_callback is not None  # if not, `image` alone makes an equal program
        about = image.metadata
        code = Code(image.code, about["imports"], replacements or {})

        def entry(name: str, result: Any, *parameters: Any) -> Any:
            return ctypes.CFUNCTYPE(result, *parameters)(code.address + about["entries"][name])

        self._enter = entry("run", ctypes.c_int, ctypes.c_void_p, ctypes.py_object)
        self._heap = Heap(
            entry("allocate", Word, Word, Word), entry("release", None, Word, Word), entry("clear", None, Word), code
        )
        self._pool_for = partial(thread_pool, code, about["entries"]["serve"])
        self._boxed_inputs = about["boxed_inputs"]
        self._outputs = [(dtype_named(dtype), shape) for dtype, shape in about["outputs"]]
        self._boxed_outputs = [place for place, (_, shape) in enumerate(self._outputs) if shape is None]
        self._shapes_vary = any(shape is not None and None in shape for _, shape in self._outputs)
        self._sizes_vary = about["sizes_vary"]
        self._is_plain = not (self._boxed_inputs or self._boxed_outputs or about["has_control"])
        self.steps = tuple(Step(name, tuple(ops), *rest) for name, ops, *rest in about["steps"])

    def run(self, arguments: Sequence[Any], context: Context) -> list[Any]:
        state = context.scratch.get(self) or self._state_in(context)
        if not self._is_plain:
            return self._run_with_heap(arguments, state, context, {})
        if self._shapes_vary and (shapes := [array.shape for array in arguments]) != state.input_shapes:
            self._measure(arguments, state, context)
            state.input_shapes = shapes
        try:
            results = [np.empty(shape, dtype) for shape, dtype in state.results]
        except (MemoryError, ValueError) as error:
            raise errors.RunError(f"no memory for the outputs: {error}") from None
        if state.enter((*arguments, *results)):
            raise self._failure(state, context)
        if self._sizes_vary:
            state.trim()
        return results

    def run_into(self, arguments: Sequence[Any], context: Context, out: Mapping[int, HostArray]) -> list[Any]:
        """As `run`. A result whose size is known beforehand goes straight to its array in `out`."""
        return self._run_with_heap(arguments, self._state_in(context), context, out)

    def result_shapes(self, shapes: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]] | None:
        """Without running; None if they depend on more than the arguments' shapes. Raises as a run would."""
        if self._boxed_inputs or self._boxed_outputs:
            return None
        try:
            stand_ins = [np.broadcast_to(np.uint8(0), shape) for shape in shapes]
        except ValueError:
            return None
        self._measure(stand_ins, state := self._state_in(context := Context()), context)
        return [shape for shape, _ in state.results]

    def profile(self, arguments: Sequence[Any], context: Context) -> tuple[list[Any], list[Timing]]:
        state = self._state_in(context)
        totals = np.zeros((len(self.steps) + 1, 4), np.int64)
        state.words[layout.TIMINGS] = totals[1:].ctypes.data if self.steps else 0  # the row before is for no step
        try:
            results = self.run(arguments, context)
        finally:
            state.words[layout.TIMINGS] = 0
        return results, [Timing(nanoseconds / 1e9, *rest) for nanoseconds, *rest in totals[1:].tolist()]

    def _state_in(self, context: Context) -> State:
        """A state in an arena is not kept under the usual key, since each run has to set its words again."""
        lender = context.arena._lend(self._heap) if context.arena else None
        key = self if lender is None else (self, lender)
        if (state := context.scratch.get(key)) is None:
            state = context.scratch[key] = self._new_state(context, lender)
        for field, word in state.own_words.items():
            state.words[field] = word
        return state

    def _new_state(self, context: Context, lender: State | None) -> State:
        state = State(self._heap, lender)
        enter = partial(self._enter, state.pointer)
        state.enter = enter if context.cores is None else partial(context.cores.call, enter)
        words = state.own_words
        words[layout.CONTEXT] = context.address
        words[layout.POOL] = self._pool_for(context.cores.numbers if context.cores else ())
        words[layout.WEIGHTS] = np.frombuffer(self.image.weights, np.uint8).ctypes.data
        words[layout.TABLE_SKIP], words[layout.TENSOR_SKIP] = tuple.__basicsize__, object.__basicsize__
        if self._make_callback:
            state.callback = callback = self._make_callback(state, context)
            words[layout.CALLBACK] = ctypes.cast(callback, ctypes.c_void_p).value or 0
        self._expect(state, ())
        return state

    def _expect(self, state: State, sizes: Sequence[int]) -> None:
        """Note the arrays that the results need, given the `sizes` that their shapes leave open."""
        given = iter(sizes)
        state.results = [
            ((), np.int64) if shape is None else (tuple(next(given, 0) if dim is None else dim for dim in shape), dtype)
            for dtype, shape in self._outputs
        ]

    def _measure(self, arguments: Sequence[Any], state: State, context: Context) -> None:
        state.input_shapes = None
        sizes = (Word * sum(shape.count(None) for _, shape in self._outputs if shape))()
        try:
            state.words[layout.SHAPES] = ctypes.addressof(sizes)
            failed = self._enter(state.pointer, tuple(arguments))
        finally:
            state.words[layout.SHAPES] = 0
        if failed:
            raise self._failure(state, context)
        self._expect(state, sizes[:])

    def _run_with_heap(
        self, arguments: Sequence[Any], state: State, context: Context, out: Mapping[int, HostArray]
    ) -> list[Any]:
        try:
            given = list(arguments)
            for place in self._boxed_inputs:
                given[place] = np.array(state.store(given[place]), np.int64)
            shapes = [getattr(argument, "shape", None) for argument in arguments] if self._shapes_vary else None
            if shapes != state.input_shapes:
                self._measure(given, state, context)
                state.input_shapes = shapes
            results = self._room(state, out)
            if state.enter((*given, *results)):
                raise self._failure(state, context)
            for place in self._boxed_outputs:
                results[place] = state.take(results[place].item(), self._outputs[place][0])
        except BaseException as error:
            state.clear()
            if isinstance(error, MemoryError | ValueError) and not isinstance(error, errors.Error):
                raise errors.RunError(f"no memory for the outputs: {error}") from None
            raise
        if state.words[layout.BLOCK_COUNT] > _MOST_IDLE_BLOCKS:
            state.clear()
        state.trim()
        return results

    def _room(self, state: State, out: Mapping[int, HostArray]) -> list[Any]:
        """A misfit is told only after the run: these shapes may rest on an assumption that the data will break."""
        known = {place: tensor for place, tensor in out.items() if place not in self._boxed_outputs}
        all_fit = all((tensor.shape, tensor.dtype) == state.results[place] for place, tensor in known.items())
        direct = {place: tensor.array for place, tensor in known.items() if all_fit and tensor.is_direct}
        arrays = (direct.get(place) for place in range(len(state.results)))
        return [np.empty(*result) if array is None else array for result, array in zip(state.results, arrays)]

    def _failure(self, state: State, context: Context) -> BaseException:
        failure, first, second = state.words[layout.FAILURE : layout.SECOND + 1]
        state.clear()
        if failure == layout.STOPPED:
            return context.stop_error()
        if failure == layout.NO_MEMORY:
            return errors.RunError(f"out of memory: cannot allocate {first} bytes")
        kind, text, template = self.image.metadata["failures"][failure - layout.OWN_FAILURES]
        return getattr(errors, kind)(text + template.format(first, second))
