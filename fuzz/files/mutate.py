"""Changes to bytes, and to the trees of `trees`, where they leave a file well formed."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from random import Random
from typing import Any

import numpy as np

from fuzz.files.trees import Tree

_BYTES = (0, 1, 2, 3, 127, 128, 255)
_SMALL = (0, 0, 1, 1, 2, 3, 4, 5, 7, 8, 9, 16, -1, -1, -2, -3, -4)
_EDGES = (33, 65, 127, 128, 255, 256, 2**15, 2**24, 2**31 - 1, 2**32 - 1, 2**32, 2**40, 2**62, 2**63 - 1)
_FLOATS = (0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 1e-45, 1e-20, 1e9, 1e20, 3e38, -3e38, math.inf, -math.inf, math.nan)
_TEXTS = ("", " ", "\0", "\n", '"', "%s{}", "../x", "/", "é\u202e", "a:b", "9" * 30, "-1", "...", "x" * 300)
_RARELY = ("name", "doc_string", "producer", "producer_name", "version", "description", "domain", "min", "max", "table")
_TYPE_FIELDS = (".elem_type", ".data_type", ".data_type[]", ".dataType", "tensors.type")

Slot = tuple[Any, Any]  # a dict or a list, and a key of it


def with_other_bytes(content: bytes, chance: Random) -> bytes:
    data = bytearray(content)
    for _ in range(chance.randint(1, 3)):
        places = [chance.randrange(len(data)) for _ in range(4)]
        at = min(places, key=lambda at: data[at] >= 32)  # small bytes are structure; the rest is weights and names
        match chance.randrange(12):
            case 0:
                data[at:at] = data[places[1] : places[1] + chance.randint(1, 40)]
            case 1:
                del data[at + 1 : at + chance.choice([2, 5, 9, len(data)])]
            case 2 | 3 | 4:
                data[at & -4 : (at & -4) + 4] = (number(chance) % 2**32).to_bytes(4, "little")
            case 5 | 6:
                data[at] ^= 1 << chance.randrange(8)
            case _:
                data[at] = chance.choice([*_BYTES, chance.randrange(256)])
    return bytes(data)


def number(chance: Random, near: int = 0) -> int:
    edge = chance.choice(_EDGES)
    return chance.choice([*chance.sample(_SMALL, 3), near + 1, near - 1, 2 * near, edge, chance.choice([edge, ~edge])])


def slots_of(tree: Tree) -> dict[str, list[Slot]]:
    """By the names of the last two fields on the way. So a rare field is picked as often as a common one."""
    found = defaultdict(list)

    def visit(holder: Any, field: str, label: str) -> None:
        if isinstance(holder, list):
            places = [(index, field, f"{label}[]") for index in range(min(len(holder), 200))]
        else:
            names = ((key, key[0] if isinstance(key, tuple) else key) for key in holder)
            places = [(key, name, f"{field}.{name}") for key, name in names]
        for key, name, inner in places:
            found[inner].append((holder, key))
            if isinstance(holder[key], dict | list):
                visit(holder[key], name, inner)

    visit(tree, "", "")
    return found


def change(tree: Tree, donor: dict[str, list[Slot]], chance: Random) -> None:
    """Change one place. What comes from a like place in the tree rewires it; `donor` brings other operators."""
    slots = slots_of(tree)
    weights = [_weight(label, places) for label, places in slots.items()]
    (label,) = chance.choices(list(slots), weights)
    holder, key = chance.choice(slots[label])
    old, roll = holder[key], chance.random()
    if label.endswith(_TYPE_FIELDS) and isinstance(old, int) and chance.random() < 0.7:
        _retype(slots, old, chance.choice([*range(1, 13), 16]) + (29 if old >= 30 else 0))
    elif roll < 0.04 and isinstance(holder, dict):
        del holder[key]
    elif roll < (0.8 if isinstance(old, str | dict) else 0.25):
        places = donor[label] if label in donor and chance.random() < 0.5 else slots[label]
        other, other_key = chance.choice(places)
        taken = copy.deepcopy(other[other_key])
        holder[key] = taken if taken != old else _changed(old, chance)
    elif isinstance(old, list) and roll < 0.45 and (more := donor.get(f"{label}[]")):
        other, other_key = chance.choice(more)
        old.append(copy.deepcopy(other[other_key]))
    else:
        holder[key] = _changed(old, chance)


def _retype(slots: dict[str, list[Slot]], old: int, new: int) -> None:
    """Everywhere at once, since operators mostly want their inputs alike."""
    for label, places in slots.items():
        for holder, key in places if label.endswith(_TYPE_FIELDS) else ():
            holder[key] = new if holder[key] == old else holder[key]


def _weight(label: str, places: list[Slot]) -> float:
    holder, key = places[0]
    if label.rpartition(".")[2].removesuffix("[]") in _RARELY or label.startswith("."):
        return 0.1
    if label.endswith(_TYPE_FIELDS):
        return 4
    is_leaf = not isinstance(holder[key], dict | list)
    is_setting = any(word in label for word in ("attribute.", "fields.", "Options", "values.", "data", "dim", "shape"))
    return (1 if is_leaf else 0.4) * (4 if is_setting else 1)


def _changed(old: Any, chance: Random) -> Any:
    match old:
        case bool():
            return not old
        case int():
            return number(chance, old)
        case float():
            return chance.choice([*_FLOATS, -old, 2 * old])
        case str():
            return chance.choice([*_TEXTS, old[:-1], old + old, old.upper()])
        case bytes():
            return _changed_data(old, chance)
        case list():
            return _changed_list(old, chance)
    return old


def _changed_list(old: list[Any], chance: Random) -> list[Any]:
    at = chance.randrange(len(old) or 1)
    again = copy.deepcopy(old[at : at + 1]) or [1]
    options = [old[:at] + old[at + 1 :], old + again, again + old, old[::-1], chance.sample(old, len(old)), old[:at]]
    return chance.choice([*options, [], old + again * chance.choice([3, 8, 70])])


def _changed_data(old: bytes, chance: Random) -> bytes:
    """Short data are mostly sizes, axes and indices, and long data start with the header of their compression."""
    dtype = np.dtype(chance.choice(["i4", "i4", "i8", "i8", "f4", "u1", "u2"]))
    if len(old) < dtype.itemsize or len(old) % dtype.itemsize or chance.random() < 0.15:
        return with_other_bytes(old or b"\0", chance)
    items = np.frombuffer(old, dtype).copy()
    at = chance.randrange(min(len(items), chance.choice([8, len(items)])))
    new = chance.choice(_FLOATS) if dtype.kind == "f" else np.uint64(number(chance, int(items[at])) % 2**64)
    items[at if chance.random() < 0.9 else slice(None)] = np.array(new).astype(dtype)
    return items.tobytes()
