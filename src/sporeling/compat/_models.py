"""Opens a model a second time."""

from __future__ import annotations

import os
from contextlib import suppress

from sporeling.session.source import ModelSource


def same_model(source: ModelSource) -> str | bytes:
    """The path, while that still names what was read: programs delete a temporary file as soon as it is loaded."""
    if source.path is not None and source.status is not None:
        with suppress(OSError):
            now, then = os.stat(source.path), source.status
            if os.path.samestat(now, then) and (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns):
                return source.path
    return source.data().tobytes()
