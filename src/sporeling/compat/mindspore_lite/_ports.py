"""The inputs and outputs of a built model, as `Tensor`s."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sporeling.compat.mindspore_lite._checks import list_of, of_type
from sporeling.compat.mindspore_lite.tensor import Array, Format, Tensor, blank, shape_of
from sporeling.runtime.signature import Port
from sporeling.session import Session
from sporeling.session.lite_names import lite_ports


class WithPorts:
    """Has none until it is built."""

    def __init__(self) -> None:
        self.model_path_ = ""
        self._inputs: list[Port] = []
        self._outputs: list[Port] = []
        self._input_shapes: list[list[int]] = []  # shared with the tensors that were handed out
        self._output_shapes: list[list[int]] = []
        self._formats = Format.NCHW, Format.DEFAULT  # what release 2.0 reports, whatever the layout
        self._homes: list[Tensor] = []
        # Before that release, every call gave the model's own tensors.
        self._own: tuple[list[Tensor], list[Tensor]] | None = None

    def __str__(self) -> str:
        return f"model_path: {self.model_path_}."

    def get_inputs(self) -> list[Tensor]:
        if self._own:
            return list(self._own[0])
        tensors = [blank(port, shape, self._formats[0]) for port, shape in zip(self._inputs, self._input_shapes)]
        for tensor, home in zip(tensors, self._homes):
            tensor._home = home
        return tensors

    def get_outputs(self) -> Sequence[Tensor]:
        """They describe the outputs, and `predict` can fill them."""
        if self._own:
            return list(self._own[1])
        return tuple(blank(port, shape, self._formats[1]) for port, shape in zip(self._outputs, self._output_shapes))

    def get_input_by_tensor_name(self, tensor_name: str) -> Tensor:
        return _named(tensor_name, self.get_inputs(), "input")

    def get_output_by_tensor_name(self, tensor_name: str) -> Tensor:
        return _named(tensor_name, self.get_outputs(), "output")

    def _take_ports(self, session: Session) -> None:
        inputs, outputs = lite_ports(session)
        if not self._outputs:
            self._input_shapes, self._output_shapes = [[] for _ in inputs], [[] for _ in outputs]
        self._inputs, self._outputs = inputs, outputs
        for shape, port in zip(self._input_shapes + self._output_shapes, inputs + outputs):
            shape[:] = shape_of(port)

    def _check_built(self, action: str) -> None:
        if not self._outputs:
            raise RuntimeError(f"{action} failed! The model is not built.")

    def _check_count(self, action: str, inputs: Sequence[Any]) -> None:
        self._check_built(action)
        if len(inputs) != len(self._inputs):
            raise RuntimeError(f"{action} failed! The model has {len(self._inputs)} inputs, and got {len(inputs)}.")

    def _check_outputs(self, outputs: Any) -> None:
        if outputs is not None and len(list_of("outputs", outputs, Tensor)) not in (0, len(self._outputs)):
            raise RuntimeError(f"predict failed! The model has {len(self._outputs)} outputs, and got {len(outputs)}.")

    def _deliver(self, results: Mapping[str, Any], outputs: Any) -> list[Tensor]:
        """An empty list of `outputs` receives the new tensors."""
        arrays = list(map(_as_array, results, results.values()))
        if outputs:
            for tensor, array in zip(outputs, arrays):
                tensor._check_room_for(array)
            return list(map(Tensor._fill, outputs, (port.name for port in self._outputs), arrays))
        tensors = [blank(port, [], self._formats[1]) for port in self._outputs]
        for tensor, array in zip(tensors, arrays):
            tensor._hold(array)
        if isinstance(outputs, list):
            outputs.extend(tensors)
        return tensors


def _named(name: str, tensors: Sequence[Tensor], side: str) -> Tensor:
    of_type("tensor_name", name, str)
    for tensor in tensors:
        if tensor.name == name:
            return tensor
    raise RuntimeError(f"the model has no {side} {name!r}; it has {[tensor.name for tensor in tensors]}")


def _as_array(name: str, result: Any) -> Array:
    if not isinstance(result, np.ndarray):
        raise RuntimeError(f"predict failed! Output {name!r} is not a tensor; sporeling.Session can give it.")
    return result
