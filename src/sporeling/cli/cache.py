"""`sporeling cache`"""

from __future__ import annotations

import json
import os
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any

import typer

from sporeling.cli.options import AsJson
from sporeling.cli.terminal import quantity, say, show_table
from sporeling.errors import InputError
from sporeling.runtime import cache_files, cache_memory
from sporeling.runtime.cache import DAMAGE, Cache, entry_in, open_private
from sporeling.runtime.cache_files import File


class Action(StrEnum):
    SHOW = "show"
    CLEAR = "clear"


def cache(
    action: Annotated[Action, typer.Argument(help="List the entries, or remove them all.")] = Action.SHOW,
    clear: Annotated[bool, typer.Option("--clear", help="The same as `sporeling cache clear`.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show or clear the cache of compiled models."""
    if (store := Cache.open()) is None:
        raise InputError("the cache's folder cannot be found; set SPORELING_CACHE to an absolute path")
    files = cache_files.own_files(store.folder) if os.path.isdir(store.folder) else []
    folder = os.path.dirname(store.folder)
    entries = [_describe(file, store) for file in files if file.kind == "plan"]
    size = _remove(files) if clear or action == Action.CLEAR else None
    total = sum(file.size for file in files) if size is None else size
    if as_json:
        print(json.dumps({"folder": folder, "bytes": total, "entries": entries}, indent=2))
        return
    summary = f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {quantity(total, 'B')}"
    say(f"{folder}: {summary}" if size is None else f"{folder}: removed {summary}", "bold")
    if entries and size is None:
        rows = [(each["model"], quantity(each["bytes"], "B"), each["last_used"], each["state"]) for each in entries]
        show_table(("model", ">size", "last used", "state"), rows)


def _describe(file: File, store: Cache) -> dict[str, Any]:
    try:
        with open_private(file.path) as opened:
            header, _ = entry_in(cache_memory.content(opened, os.fstat(opened.fileno()), is_mapped=True))
        model, state = header.get("name") or "(unnamed)", "current" if store.is_current(header["key"]) else "outdated"
    except DAMAGE as error:
        model, state = "(unknown)", "foreign" if isinstance(error, PermissionError) else "damaged"
    used = datetime.fromtimestamp(file.used).isoformat(" ", "seconds")
    return {"model": model, "bytes": file.size, "last_used": used, "state": state, "file": file.path}


def _remove(files: list[File]) -> int:
    """Gives the bytes that were freed. What cannot be removed is told of after the rest is gone."""
    freed, failures = 0, []
    for file in files:
        try:
            freed += file.size * cache_files.remove(file)
        except FileNotFoundError:
            pass
        except OSError as error:
            failures.append(error)
    if failures:
        raise failures[0]
    return freed
