"""Inputs and outputs that lie in memory which the caller provides."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sporeling.errors import MisfitOutput
from sporeling.runtime.signature import describe_tensor

if TYPE_CHECKING:
    from sporeling.runtime.context import Context
    from sporeling.runtime.program import Program


class Resident:
    """A tensor in memory that the caller owns. Programs of other devices reach it through `read` and `write`."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def read(self) -> np.ndarray[Any, Any]:
        raise NotImplementedError

    def write(self, array: np.ndarray[Any, Any]) -> None:
        raise NotImplementedError

    def check_use(self, *, is_output: bool) -> None:
        """Raises an `InputError` if the memory cannot serve as that."""

    def overlaps(self, other: Resident) -> bool:
        return self is other

    def expect(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        if (dtype, shape) != (self.dtype, self.shape):
            raise MisfitOutput(self, describe_tensor(dtype, shape))


class HostArray(Resident):
    """An array in `out`, over the memory of its `owner`. Generated code fills it itself if it `is_direct`."""

    def __init__(self, array: np.ndarray[Any, Any], owner: Any, is_direct: bool) -> None:
        self.array, self.owner, self.is_direct = array, owner, is_direct
        self.dtype, self.shape = array.dtype, array.shape

    def write(self, array: np.ndarray[Any, Any]) -> None:
        if array is not self.array:
            self.array[...] = array

    def overlaps(self, other: Resident) -> bool:
        return isinstance(other, HostArray) and np.shares_memory(self.array, other.array)


def run_resident(
    program: Program, arguments: Sequence[Any], context: Context, out: Mapping[int, Resident]
) -> list[Any]:
    """As `program.run`. Arguments may be `Resident`, and the results at the places in `out` go there.

    A program that can do so without the host has a method `run_resident(arguments, context, out)`. One that can
    fill the caller's arrays has `run_into(arguments, context, arrays)`.
    """
    on_devices = {place: tensor for place, tensor in out.items() if not isinstance(tensor, HostArray)}
    if hasattr(program, "run_resident") and (on_devices or any(isinstance(x, Resident) for x in arguments)):
        return delivered(list(program.run_resident(arguments, context, on_devices)), out)
    arguments = [x.read() if isinstance(x, Resident) else x for x in arguments]
    if not hasattr(program, "run_into"):
        return delivered(program.run(arguments, context), out)
    arrays = {place: tensor for place, tensor in out.items() if isinstance(tensor, HostArray)}
    return delivered(program.run_into(arguments, context, arrays), out)


def delivered(results: list[Any], out: Mapping[int, Resident]) -> list[Any]:
    """Copies the results that are not yet where `out` wants them, if all fit."""
    waiting = {place: tensor for place, tensor in out.items() if results[place] is not tensor}
    for place, tensor in waiting.items():
        if not isinstance(result := results[place], np.ndarray):
            raise MisfitOutput(tensor, f"a {type(result).__name__}")
        tensor.expect(result.dtype, result.shape)
    for place, tensor in waiting.items():
        tensor.write(results[place])
        results[place] = tensor
    return results
