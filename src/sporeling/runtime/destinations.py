"""The caller's `out`: where a run's results go."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sporeling.errors import InputError, MisfitOutput
from sporeling.runtime.borrowing import borrowed
from sporeling.runtime.context import Context
from sporeling.runtime.program import Program
from sporeling.runtime.resident import HostArray, Resident, run_resident
from sporeling.runtime.signature import describe_tensor


class Destinations:
    """`names` are the outputs that the run gives, and `places` those of its program."""

    def __init__(self, out: Any, names: Sequence[str], places: Sequence[str], arguments: Sequence[Any]) -> None:
        self._places = places
        self._tensors = {} if out is None else _by_place(out, names, places, arguments)

    def run(self, program: Program, arguments: Sequence[Any], context: Context) -> list[Any]:
        results = run_resident(program, arguments, context, self._tensors)
        return [x.owner if isinstance(x, HostArray) else x for x in results]

    def misfit(self, error: MisfitOutput) -> InputError:
        tensor, result = error.args
        name = next(self._places[place] for place, other in self._tensors.items() if other is tensor)
        given = describe_tensor(tensor.dtype, tensor.shape)
        return InputError(f"output {name!r} is {result}, but its tensor in `out` is {given}")


def _by_place(out: Any, names: Sequence[str], places: Sequence[str], arguments: Sequence[Any]) -> dict[int, Resident]:
    if isinstance(out, list | tuple):
        if len(out) != len(names):
            raise InputError(f"out must have one item for each of the outputs {list(names)}, got {len(out)} items")
        out = {name: given for name, given in zip(names, out) if given is not None}
    if not isinstance(out, Mapping):
        raise InputError(f"out must be a dict or a list of the outputs' arrays, got {type(out).__name__}")
    inputs = [x for x in arguments if isinstance(x, Resident)]
    checked: dict[int, Resident] = {}
    for name, given in out.items():
        if name not in names:
            raise InputError(f"the model has no output {name!r}; its outputs are {list(names)}")
        tensor = given if isinstance(given, Resident) else _host_array(name, given, arguments)
        if any(map(tensor.overlaps, (*inputs, *checked.values()))):
            raise InputError(f"out[{name!r}] shares memory with an input or another output")
        tensor.check_use(is_output=True)
        checked[places.index(name)] = tensor
    return checked


def _host_array(name: str, given: Any, arguments: Sequence[Any]) -> HostArray:
    array = given if type(given) is np.ndarray else _view_of(name, given)
    flags = array.flags
    if not flags.writeable or (
        not flags.c_contiguous and any(n > 1 and not s for n, s in zip(array.shape, array.strides))
    ):
        raise InputError(f"out[{name!r}] cannot be written to")
    is_input = any(isinstance(x, np.ndarray) and np.may_share_memory(x, array) for x in arguments)
    return HostArray(array, given, flags.c_contiguous and flags.aligned and not is_input)


def _view_of(name: str, given: Any) -> np.ndarray[Any, Any]:
    """Only protocols that never copy will do: a copy would take the result in the caller's place."""
    try:
        return borrowed(given if hasattr(given, "__dlpack__") else memoryview(given))
    except (BufferError, RuntimeError, TypeError, ValueError):
        kinds = "an array, a DLPack tensor on the CPU, a buffer or a sporeling.opencl.Tensor"
        raise InputError(f"out[{name!r}] must be {kinds}, got {type(given).__name__}") from None
