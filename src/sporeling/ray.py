"""A model on a Ray cluster: a stage of Ray Data, and an application of Ray Serve."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib import import_module
from typing import Any

from sporeling.errors import InputError, UnsupportedError
from sporeling.serving.runner import checked_count
from sporeling.session import Session
from sporeling.session.options import checked_threads
from sporeling.session.source import ModelSource, is_on_the_hub

__all__ = ["deployment", "predict"]

Model = str | os.PathLike[str] | bytes | bytearray | memoryview


def predict(
    dataset: Any,
    model: Model,
    *,
    workers: int | None = None,
    threads: int = 1,
    batch_size: int = 32,
    columns: Mapping[str, str] | None = None,
    keep: Sequence[str] | None = None,
    ray_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """A `ray.data.Dataset` with a column added for each output of the model. The rows of a dead worker are run again.

    Each input comes from the column of its name, or from the one that `columns` gives for it. `keep` lists the columns
    to pass on; by default all are. Without `workers`, their number follows the load. `ray_options` go to `map_batches`,
    and the other options to `Session`.
    """
    data = _imported("ray.data")
    if isinstance(keep, str):
        raise InputError(f"keep must be a list of columns, got {keep!r}")
    size = None if workers is None else checked_count("workers", workers, 1)
    settings = {
        "compute": data.ActorPoolStrategy(size=size),
        "num_cpus": checked_threads(threads),
        "batch_size": checked_count("batch_size", batch_size, 1),
        "max_restarts": -1,
        "max_task_retries": -1,
        **(ray_options or {}),
    }
    arguments = _portable(model), {"threads": threads, **options}, dict(columns or {}), keep
    return dataset.map_batches(_Predict, fn_constructor_args=arguments, batch_format="numpy", **settings)


def deployment(
    model: Model,
    *,
    replicas: int | str = 1,
    workers: int = 1,
    threads: int = 1,
    queue_size: int = 8,
    ray_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """An application for `ray.serve.run`, in which each replica is a `Runner`. A dead one's requests are sent again.

    `replicas` may be "auto". `ray_options` go to the replicas' `serve.deployment`, and the other options to `Runner`.
    """
    serve = _imported("ray.serve")
    from sporeling.serving.replicas import Door, Replica

    workers = checked_count("workers", workers, 1)
    settings = {
        "num_replicas": replicas,
        "max_ongoing_requests": workers + checked_count("queue_size", queue_size, 0),
        **(ray_options or {}),
    }
    actor = {"num_cpus": workers * checked_threads(threads), **settings.pop("ray_actor_options", {})}
    runner = {"workers": workers, "threads": threads, "queue_size": queue_size, **options}
    behind = serve.deployment(Replica, ray_actor_options=actor, **settings).bind(_portable(model), runner)
    return serve.deployment(Door, ray_actor_options={"num_cpus": 0}, max_ongoing_requests=10_000).bind(behind)


class _Predict:
    """Loads at the first batch: Ray starts an actor that fails to begin again, and hides the kind of its error."""

    def __init__(self, model: str | bytes, options: dict[str, Any], *columns: Any) -> None:
        self._source, self._options, self._columns = model, options, columns

    @cached_property
    def _model(self) -> Any:
        from sporeling.serving.table import TableModel

        return TableModel(Session(self._source, **self._options), *self._columns)

    def __call__(self, table: dict[str, Any]) -> dict[str, Any]:
        return self._model(table)


def _portable(model: Model) -> str | bytes:
    """What means the same in a process with another working folder."""
    if not isinstance(model, str | os.PathLike):
        return bytes(ModelSource(model).data())
    path = os.fsdecode(model)
    return path if is_on_the_hub(path) else os.path.join(os.getcwd(), path)


def _imported(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise UnsupportedError(f"this needs {module}: pip install 'sporeling[ray]' ({error})") from None
