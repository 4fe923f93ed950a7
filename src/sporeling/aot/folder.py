"""Writes the files of a compiled model, and keeps those that are the user's."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sporeling.aot.objects import Content
from sporeling.aot.weights import MAGIC
from sporeling.errors import InputError

OBJECT, HEADER, WEIGHTS, DEMO, CMAKE = "model.o", "model.h", "model.weights", "main.c", "CMakeLists.txt"

_STAMP = re.compile(rb"[^\n]*Written by `sporeling compile` \(([0-9a-f]{16})\)[^\n]*\n")


def stamped(text: str, comment: str) -> Content:
    """With a first line by which a later compile knows the file, and whether it has been edited."""
    body = text.encode()
    return [comment.format(f"Written by `sporeling compile` ({_digest(body)}).").encode(), b"\n", body]


def expect_usable(folder: Path, model: str | None, *, writes_weights: bool) -> None:
    """Before the work: nothing that has to be written may take the place of the user's own."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{folder}: cannot write there: {nearest} is not a writable folder")
    for path in (folder / name for name in (OBJECT, HEADER, *[WEIGHTS] * writes_weights)):
        if path.exists() and (not _may_go(path) or (model and path.samefile(model))):
            raise InputError(f"{path} was not written by `sporeling compile`: move it away, or choose another folder")


def write_files(folder: Path, files: Mapping[str, Content]) -> list[Path]:
    """Gives those written, which leaves out a demo or a CMake file that is the user's."""
    wanted = [folder / name for name in files if name not in (DEMO, CMAKE) or _is_untouched(folder / name)]
    drafts: dict[Path, Path] = {}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in wanted:
            with (draft := path.with_name(f".{path.name}.{os.urandom(6).hex()}")).open("xb") as file:
                drafts[path] = draft
                file.writelines(files[path.name])
        for path, draft in drafts.items():  # a program that has the old weights mapped keeps them
            draft.replace(path)
    except OSError as error:
        raise InputError(f"{folder}: cannot write there: {error.strerror}") from None
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()
    return wanted


def _may_go(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(256)
    return path.name == OBJECT or not start or bool(start.startswith(MAGIC) or _STAMP.match(start))


def _is_untouched(path: Path) -> bool:
    if not path.is_file():
        return not os.path.lexists(path)
    content = path.read_bytes().replace(b"\r\n", b"\n")
    return bool((stamp := _STAMP.match(content)) and stamp[1].decode() == _digest(content[stamp.end() :]))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
