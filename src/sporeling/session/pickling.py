"""A session as plain data. Users store pickles, so a change to the record needs a new version that reads the old."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from sporeling.errors import InputError, ModelError
from sporeling.session.config import Config
from sporeling.session.precision import Precision, Setting
from sporeling.session.source import ModelSource

if TYPE_CHECKING:
    from sporeling.session import Session

_VERSION = 1
_LARGEST_CARRIED = 64 << 20  # bytes; a larger file is only named, so that processes go on sharing it


def record_of(session: Session) -> dict[str, Any]:
    with session._gate.alone():
        source, plans, state = session._source, session._plans, list(session._state)
        files = [name for name, _ in plans.main.outline.files]
        is_carried = source.path is None or (source.size <= _LARGEST_CARRIED and not files)
        default, nodes, model_hash, _ = plans.workshop.precision
        return {
            "version": _VERSION,
            "path": source.name,
            "sha256": source.sha256(),
            "files": _digests(source, files),
            "content": bytes(source.data()) if is_carried else None,
            "options": session._options,
            "precision": (default, [(name, *setting) for name, setting in nodes], model_hash),
            "shapes": plans.asked,
            "weights": dict(plans.workshop.updates),
            "state": state,
        }


def restore(session: Session, record: dict[str, Any]) -> None:
    if record["version"] > _VERSION:
        raise ModelError(f"this session was pickled by a later Sporeling, as version {record['version']}")
    default, nodes, model_hash = record["precision"]
    precision: Any = Precision(default, tuple((name, Setting(*setting)) for name, *setting in nodes), model_hash)
    config = record["options"]["config"] and Config.from_record(record["options"]["config"])
    options = record["options"] | {"precision": precision, "config": config}
    type(session).__init__(session, _model(record, config), **options)
    _reapply(session, record["shapes"], record["weights"])
    session._state = record["state"]


def _reapply(session: Session, shapes: dict[str, tuple[int, ...]], weights: dict[str, Any]) -> None:
    try:
        session.resize(shapes)
    except InputError:  # these inputs fit only the updated weights
        declared = {port.name: port.shape or () for port in session.inputs}
        for name, shape in shapes.items():
            sizes = zip(shape, declared[name] if len(declared[name]) == len(shape) else (-1,) * len(shape))
            declared[name] = tuple(new if new == old else -1 for new, old in sizes)
        session.resize({name: declared[name] for name in shapes})
    if weights:
        session.update_weights(weights)
    session.resize(shapes)


def _model(record: dict[str, Any], config: Config | None) -> Any:
    """The file if it is still what it was, since errors then name it and processes share its pages."""
    path, content = record["path"], record["content"]
    try:
        source = ModelSource(path or content)
        if config:
            config.locate(source)
        if source.sha256() != record["sha256"] or _digests(source, record["files"]) != record["files"]:
            raise ModelError(f"{path}: the model has changed since its session was pickled")
    except ModelError:
        if content is None:
            raise
        return content
    return path or content


def _digests(source: ModelSource, names: Iterable[str]) -> dict[str, str]:
    digests = {}
    for name in names:
        if source.fetch:
            source.fetch(name)
        digests[name] = ModelSource(os.path.join(os.path.dirname(source.home or ""), name)).sha256()
    return digests
