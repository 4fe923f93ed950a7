"""The lines of a MindSpore Lite configuration file, however it was saved."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sporeling.errors import InputError

_LARGEST_FILE = 16 << 20  # bytes
_LONGEST_QUOTE = 100
_SECTION = re.compile(r"\[([^\]]*)\]\s*([#;].*)?")
_NAMES_NODES = "execution_plan"


class Entry(NamedTuple):
    section: str  # in lower case
    key: str  # too, unless it names a node
    value: str
    place: str  # "model.cfg, line 3"

    def remark(self, text: str) -> str:
        return f"{self.place}: [{_shown(self.section)}] {_shown(self.key)} {text}"

    def ignore(self, reason: str) -> None:
        warn(self.remark(f"has no effect: {reason}"))


Entries = dict[tuple[str, str], Entry]


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def read_lines(path: str, largest: int = -1) -> list[str]:
    """Of a text file in UTF-8, UTF-16 or UTF-32. Other bytes become surrogates, which do no harm in a comment."""
    try:
        with open(path, "rb") as file:
            data = file.read(largest)
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot read the file: {getattr(error, 'strerror', error)}") from None
    if "\0" in text or len(data) == largest:
        raise InputError(f"{path}: this is not a text file, or far too large")
    return re.split(r"\r*\n|\r", text.replace("\ufeff", "").removesuffix("\x1a"))


def entries_of_file(path: str | os.PathLike[str]) -> Entries:
    """As in MindSpore Lite, the first of two equal keys or sections counts."""
    label = os.fsdecode(path)
    entries: Entries = {}
    first_lines: dict[str, int] = {}
    section, refusal = "", "it stands before any [section]"
    for number, line in enumerate(map(str.strip, read_lines(label, _LARGEST_FILE)), 1):
        place = f"{label}, line {number}"
        if not line or line.startswith(("#", ";", "// ")):
            continue
        key, equals, value = line.partition("=")
        if heading := _SECTION.fullmatch(line):
            section = heading[1].strip().lower()
            first = first_lines.setdefault(section, number)
            refusal = "" if first == number else f"[{_shown(section)}] is on line {first} too, and only that one counts"
        elif line.startswith("[") and not equals:
            warn(f"{place}: {_shown(line)!r} is no heading, as in [execution_plan]")
            refusal = f"the heading on line {number} cannot be read"
        elif re.search("[\udc80-\udcff]", line):
            warn(f"{place}: the line has no effect: it is not UTF-8 or UTF-16; save the file as one of those")
        elif refusal or not equals:
            warn(f"{place}: {_shown(line)!r} has no effect: {refusal or 'a line must be key=value'}")
        else:
            _add(entries, [_entry(section, key, value, place)])
    return entries


def entries_of_dict(sections: Mapping[str, Mapping[str, str]], label: str) -> Entries:
    entries: Entries = {}
    for section, values in sections.items():
        _add(entries, (_entry(section, key, value, label) for key, value in values.items()))
    return entries


def unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] + text[-1] in ('""', "''", "\u201c\u201d") else text


def _entry(section: str, key: str, value: str, place: str) -> Entry:
    section, key = section.strip().lower(), unquoted(key)
    return Entry(section, key if section == _NAMES_NODES else key.lower(), value.strip(), place)


def _add(entries: Entries, more: Iterable[Entry]) -> None:
    for entry in more:
        if (first := entries.setdefault((entry.section, entry.key), entry)).value != entry.value:
            entry.ignore(f"it was first given as {_shown(first.value)!r} ({first.place}), and that counts")


def _shown(text: str) -> str:
    text = text if text.isprintable() else ascii(text)[1:-1]
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."
