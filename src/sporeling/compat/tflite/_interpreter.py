"""`Interpreter` and `SignatureRunner`. Bad models and arguments are a `ValueError`, failed runs a `RuntimeError`."""

from __future__ import annotations

import ctypes
import operator
import os
import warnings
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from sporeling.compat.tflite._subgraph import Shared, SubgraphRunner
from sporeling.errors import Error
from sporeling.formats import format_of
from sporeling.formats.tflite.details import operator_details
from sporeling.formats.tflite.file import File, Tensor
from sporeling.graph import Array
from sporeling.session.source import ModelSource

Details = dict[str, Any]


class OpResolverType(Enum):
    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class Delegate:
    """Stands for a delegate's library. Programs try to load one to learn whether its hardware is there."""

    def __init__(self, library: str, options: Any = None) -> None:
        ctypes.CDLL(library)


load_delegate = Delegate


class Interpreter:
    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Any] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: Any = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        *experimental_flags: bool,
        **experimental: Any,
    ) -> None:
        if unknown := [name for name in experimental if not name.startswith("experimental_")]:
            raise TypeError(f"Interpreter() has no argument {unknown[0]!r}")
        if getattr(experimental_op_resolver_type, "name", None) not in OpResolverType.__members__:
            raise ValueError(f"expected an OpResolverType, got {experimental_op_resolver_type!r}")
        if num_threads is not None and not (isinstance(num_threads, int) and num_threads >= 1):
            raise ValueError(f"num_threads must be an int of at least 1, or None, got {num_threads!r}")
        if bool(model_path) == bool(model_content):
            raise ValueError("give either `model_path` or `model_content`")
        if experimental_delegates:
            warnings.warn("Sporeling does not use LiteRT's delegates; the model runs on the CPU", stacklevel=2)
        if model_content and not isinstance(model_content, bytes | bytearray | memoryview):
            raise TypeError(f"model_content must be bytes, got {type(model_content).__name__}")
        source, file = _opened(os.fsdecode(model_path) if model_path else model_content)
        shared = Shared(source, num_threads, bool(experimental_preserve_all_tensors))
        self._subgraphs = [SubgraphRunner(subgraph, shared) for subgraph in file.subgraphs()]
        self._main = self._subgraphs[0]
        self._signatures = {key: file.signature(key) for key in sorted(file.signatures)}

    def allocate_tensors(self) -> None:
        self._main.allocate()

    def invoke(self) -> None:
        self._main.invoke()

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        self._main.set(self._main.tensor_at(tensor_index), value)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Any:
        subgraph = self._subgraph_at(subgraph_index)
        return subgraph.get(subgraph.tensor_at(tensor_index))

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives a writable view. No view may be held while the interpreter allocates or runs."""
        return partial(self._main.view, tensor_index)

    def resize_tensor_input(self, input_index: int, tensor_size: Any, strict: bool = False) -> None:
        sizes = np.array(tensor_size, np.int32)
        if sizes.ndim != 1:
            raise ValueError(f"the shape must be a list of sizes, got {tensor_size!r}")
        self._main.resize(operator.index(input_index), tuple(sizes.tolist()), strict)

    def reset_all_variables(self) -> None:
        """As in LiteRT, this clears the state of recurrent layers, and leaves resource variables as they are."""
        self._main.reset_variables()

    def get_input_details(self) -> list[Details]:
        return list(map(self._main.details, self._main.subgraph.inputs))

    def get_output_details(self) -> list[Details]:
        return list(map(self._main.details, self._main.subgraph.outputs))

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        return self._subgraph_at(subgraph_index).all_details()

    def num_subgraphs(self) -> int:
        return len(self._subgraphs)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {"inputs": sorted(dict(entry.inputs)), "outputs": sorted(dict(entry.outputs))}
            for key, entry in self._signatures.items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        keys = list(self._signatures)
        key = keys[0] if signature_key is None and len(keys) == 1 else signature_key
        if key not in self._signatures:
            raise ValueError(f"signature_key must be one of the model's signatures {keys}, got {signature_key!r}")
        entry = self._signatures[key]
        return SignatureRunner(self._subgraphs[entry.subgraph.index], dict(entry.inputs), dict(entry.outputs))

    def _get_ops_details(self) -> list[Details]:
        """Private in LiteRT too, but many programs call it."""
        return [operator_details(op, index) for index, op in enumerate(self._main.subgraph.operators)]

    def _subgraph_at(self, index: int) -> SubgraphRunner:
        if not 0 <= operator.index(index) < len(self._subgraphs):
            raise ValueError(f"the model has no subgraph {index}, only {len(self._subgraphs)} of them")
        return self._subgraphs[index]


class SignatureRunner:
    """Call it with the signature's inputs as keywords."""

    def __init__(self, subgraph: SubgraphRunner, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> None:
        self._subgraph = subgraph
        self._inputs, self._outputs = ({name: side[name] for name in sorted(side)} for side in (inputs, outputs))

    def __call__(self, /, **feeds: Any) -> dict[str, Any]:
        if feeds.keys() != self._inputs.keys():
            raise ValueError(f"the signature takes the inputs {list(self._inputs)}, got {list(feeds)}")
        arrays = {self._inputs[name]: np.asarray(value) for name, value in feeds.items()}
        for tensor, array in arrays.items():
            self._subgraph.resize(tensor.index, array.shape, strict=False)
        self._subgraph.allocate()
        for tensor, array in arrays.items():
            self._subgraph.set(tensor, array)
        self._subgraph.invoke()
        return {name: self._subgraph.get(tensor) for name, tensor in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._subgraph.details(tensor) for name, tensor in self._inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._subgraph.details(tensor) for name, tensor in self._outputs.items()}


def _opened(model: Any) -> tuple[ModelSource, File]:
    source = None
    try:
        source = ModelSource(model)
        if format_of(source.data()) != "tflite":
            raise Error("this is not a TFLite model")
        file = File(source.data())
        file.verify()
    except Error as error:
        if source is not None:
            source.name_in(error)
        raise ValueError(str(error)) from error
    return source, file
