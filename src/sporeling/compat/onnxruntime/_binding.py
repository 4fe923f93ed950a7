"""`IOBinding`: inputs and outputs that stay in place from run to run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sporeling.compat.onnxruntime._errors import Fail, InvalidArgument
from sporeling.compat.onnxruntime._values import OrtValue, check_device
from sporeling.runtime.signature import describe_tensor

if TYPE_CHECKING:
    from sporeling.compat.onnxruntime._options import RunOptions
    from sporeling.compat.onnxruntime._session import InferenceSession


class IOBinding:
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._buffers: dict[str, OrtValue | None] = {}  # None for an output that each run allocates
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if all(arg.name != name for arg in self._session.get_inputs() + self._session.get_overridable_initializers()):
            raise RuntimeError(f"the model has no input {name!r}")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue._content)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        check_device(device_type)
        self.bind_ortvalue_input(name, OrtValue._at(buffer_ptr, shape, element_type))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        check_device(device_type)
        self._buffers[name] = None if buffer_ptr is None else OrtValue._at(buffer_ptr, shape, element_type)
        self._results.pop(name, None)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._buffers[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return [buffer or self._results.get(name) or OrtValue(None) for name, buffer in self._buffers.items()]

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        from copy import deepcopy

        return [deepcopy(value._content) for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._buffers, self._results = {}, {}

    def synchronize_inputs(self) -> None:
        """Everything is in the host's memory, so there is nothing to wait for."""

    synchronize_outputs = synchronize_inputs

    def _run(self, options: RunOptions | None) -> None:
        if not self._buffers:
            raise RuntimeError("no output is bound")
        try:
            results = dict(zip(self._buffers, self._session.run(list(self._buffers), self._inputs, options)))
        except (Fail, InvalidArgument, ValueError) as error:
            raise RuntimeError(str(error)) from error
        # Filled afterwards, since programs bind one buffer as both the old and the new state.
        targets = {name: buffer.numpy() for name, buffer in self._buffers.items() if buffer is not None}
        for name, target in targets.items():
            result = np.asarray(results[name])
            if (target.dtype, target.shape) != (result.dtype, result.shape) or not target.flags.writeable:
                wanted, bound = (describe_tensor(array.dtype, array.shape) for array in (result, target))
                raise RuntimeError(f"output {name!r} needs a writable {wanted}, but is bound to {bound}")
        for name, target in targets.items():
            target[...] = results.pop(name)
        self._results = {name: OrtValue(result) for name, result in results.items()}
