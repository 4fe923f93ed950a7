"""Loads a model under `SessionOptions`, and serves the feeds that ONNX Runtime takes but a plain `Session` does not."""

from __future__ import annotations

import _thread
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from sporeling.compat._models import same_model
from sporeling.compat.onnxruntime import _errors
from sporeling.compat.onnxruntime._options import SessionOptions
from sporeling.compat.onnxruntime._ports import declared_inputs, inferred_outputs
from sporeling.errors import Error, InputError, ModelError, UnsupportedError
from sporeling.session import Session
from sporeling.session.source import ModelSource

_MOST_FITTED = 4

Shapes = tuple[tuple[str, tuple[int, ...]], ...]


class LoadedModel:
    def __init__(self, model: str | bytes | os.PathLike[str], options: SessionOptions) -> None:
        self._asked_threads = options.intra_op_num_threads if options.intra_op_num_threads > 0 else None
        self._replaced = {name: value.numpy() for name, value in options._initializers.items()}
        try:
            self.session = self._open(model)
        except Error as error:
            raise _load_error(error, model)(str(error)) from error
        self.threads, header = self.session._threads, self.session._header
        if "about" not in header:
            raise _errors.InvalidProtobuf(f"{self.session._source.label or 'the model'} is not an ONNX file")
        self.inputs, self.overridable = (declared_inputs(header[side], options) for side in ("inputs", "overridable"))
        self.has_fixed_sizes = bool(options._named_sizes or options._denoted_sizes)
        ports = {port.name: port for port in self.session.inputs}
        renamed = {dim: size for arg in self.inputs for dim, size in zip(ports[arg.name].shape or (), arg.shape)}
        self.outputs = inferred_outputs(header["outputs"], self._output_ports(), renamed)
        self._scalars = [name for name, port in ports.items() if port.shape == () and not port.is_list]
        self._fitted: dict[tuple[tuple[str, ...], Shapes], _Fitted] = {}
        if options.optimized_model_filepath:  # programs load it next time, and no graph of ours is ONNX
            _save(options.optimized_model_filepath, self.session._source.data().tobytes())

    @contextmanager
    def fitted_to(self, feeds: dict[str, Any]) -> Iterator[tuple[Session, dict[str, Any]]]:
        """A session that takes `feeds`, which may override initializers, or hold a larger array for a scalar."""
        weights = {arg.name: feeds.pop(arg.name) for arg in self.overridable if arg.name in feeds}
        shapes = tuple((name, shape) for name in self._scalars if (shape := getattr(feeds.get(name), "shape", ())))
        if not weights and not shapes:
            yield self.session, feeds
            return
        key = tuple(weights), shapes
        if (fitted := self._fitted.get(key)) is None:
            fitted = _Fitted(self._open(same_model(self.session._source)), shapes)
            self._fitted = dict([*self._fitted.items(), (key, fitted)][-_MOST_FITTED:])
        with fitted.lock:
            fitted.override(weights)
            yield fitted.session, feeds | {name: feeds[name].reshape(()) for name in fitted.scalars}

    def _open(self, model: Any) -> Session:
        session = Session(model, threads=self._asked_threads)
        _update(session, self._replaced)
        return session

    def _output_ports(self) -> dict[str, Any]:
        """With the sizes that follow from fixed inputs."""
        fixed = {arg.name: arg.shape for arg in self.inputs if arg.shape and all(type(dim) is int for dim in arg.shape)}
        if self.has_fixed_sizes and fixed:
            try:
                self.session.resize(fixed)
            except Error as error:
                raise _errors.Fail(str(error)) from error
        return {port.name: port for port in self.session.outputs}


class _Fitted:
    """A session of its own for one kind of unusual feeds. Its runs take turns."""

    def __init__(self, session: Session, shapes: Shapes) -> None:
        self.session, self.lock = session, _thread.allocate_lock()
        self.scalars: list[str] = []  # inputs whose one element the graph takes only as a scalar
        self._weights: dict[str, bytes] = {}
        try:
            if shapes:
                session.resize(dict(shapes))
        except InputError:
            if any(size != 1 for _, shape in shapes for size in shape):
                raise
            self.scalars = [name for name, _ in shapes]

    def override(self, weights: Mapping[str, np.ndarray[Any, Any]]) -> None:
        contents = {name: repr(array.shape).encode() + array.tobytes() for name, array in weights.items()}
        changed = {
            name: x for name, x in weights.items() if x.dtype.hasobject or contents[name] != self._weights.get(name)
        }
        _update(self.session, changed)
        self._weights = contents


def _update(session: Session, weights: Mapping[str, Any]) -> None:
    """ONNX Runtime passes over a value for an initializer that the graph does not use."""
    used = {port.name for port in session.weights} if weights else set()
    if wanted := {name: array for name, array in weights.items() if name in used}:
        session.update_weights(wanted)


def _save(path: str, content: bytes) -> None:
    with suppress(ModelError):
        if ModelSource(path).data() == content:
            return  # writing to the model's own file would disturb the session that maps it
    try:
        with open(path, "wb") as file:
            file.write(content)
    except OSError as error:
        raise _errors.InvalidArgument(f"cannot write optimized_model_filepath {path!r}: {error.strerror}") from None


def _load_error(error: Error, model: Any) -> type[Exception]:
    from sporeling.formats.model import UnsupportedOperators
    from sporeling.formats.onnx import wire

    try:
        data = ModelSource(model).data()
    except Error:
        return _errors.InvalidProtobuf if os.path.isdir(model) else _errors.NoSuchFile
    try:
        wire.parse(data)
    except ModelError:
        return _errors.InvalidProtobuf
    if isinstance(error, UnsupportedOperators):
        return _errors.Fail if any("." in operator for operator in error.nodes) else _errors.InvalidGraph
    kinds = {
        UnsupportedError: _errors.NotImplemented,
        ModelError: _errors.InvalidGraph,
        InputError: _errors.InvalidArgument,
    }
    return kinds.get(type(error), _errors.Fail)
