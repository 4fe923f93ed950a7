"""Common processors by name: the features that generators use, and the L2 cache that one core can count on."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import NamedTuple

from sporeling.backends.cpu.target.triples import Architecture, architecture_of, system_of
from sporeling.errors import InputError

# Each feature, and the one that it builds on.
FEATURES: dict[Architecture, dict[str, str | None]] = {
    "x86_64": {
        "sse4.2": None,
        "avx2": "sse4.2",
        "avxvnni": "avx2",
        "avx512": "avx2",
        "avx512vnni": "avx512",
        "avx512bf16": "avx512",
        "avx512fp16": "avx512",
    },
    "aarch64": {"dotprod": None, "i8mm": "dotprod", "bf16": None, "fullfp16": None},
    "arm": {"fp16": None, "hwdiv-arm": None},
}


class Processor(NamedTuple):
    features: frozenset[str]
    l2_kib: int


def _table(*rows: tuple[str, str, int]) -> dict[str, Processor]:
    return {name: Processor(frozenset(has.split()), kib) for names, has, kib in rows for name in names.split()}


_V82, _V86 = "dotprod fullfp16", "dotprod fullfp16 i8mm bf16"
_ALSO_32_BITS = (
    ("cortex-a35 cortex-a53", "", 128),
    ("cortex-a57 cortex-a72 cortex-a73", "", 256),
    ("cortex-a55", _V82, 128),
    ("cortex-a75 cortex-a76 cortex-a77", _V82, 256),
    ("cortex-a78 cortex-x1", _V82, 512),
    ("cortex-a710", _V86, 512),
    ("neoverse-n1", _V82, 1024),
)
# Where chip makers choose the size of the cache, or cores share it, this is a small common share.
PROCESSORS: dict[Architecture, dict[str, Processor]] = {
    "x86_64": _table(
        ("generic x86-64", "", 256),
        ("x86-64-v2 nehalem westmere sandybridge ivybridge silvermont goldmont tremont", "sse4.2", 256),
        ("x86-64-v3 znver1 znver2 znver3", "avx2", 512),
        ("haswell broadwell skylake", "avx2", 256),
        ("gracemont sierraforest", "avxvnni", 512),
        ("alderlake", "avxvnni", 1280),
        ("raptorlake meteorlake arrowlake lunarlake", "avxvnni", 2048),
        ("x86-64-v4 skylake-avx512", "avx512", 1024),
        ("icelake-client rocketlake", "avx512vnni", 512),
        ("cascadelake", "avx512vnni", 1024),
        ("icelake-server tigerlake", "avx512vnni", 1280),
        ("cooperlake znver4 znver5", "avx512vnni avx512bf16", 1024),
        ("sapphirerapids emeraldrapids graniterapids", "avx512vnni avx512bf16 avx512fp16", 2048),
    ),
    "aarch64": _table(
        ("generic", "", 256),
        *_ALSO_32_BITS,
        ("cortex-a510 cortex-a520", _V86, 128),
        ("cortex-a715 cortex-a720 cortex-a725", _V86, 512),
        ("cortex-x2 cortex-x3 cortex-x4 neoverse-n2 neoverse-v1 neoverse-v2", _V86, 1024),
        ("apple-m1", _V82, 2048),
        ("apple-m2 apple-m3 apple-m4", _V86, 2048),
    ),
    "arm": _table(
        ("generic cortex-a8 cortex-a9", "", 128),  # Linux cannot tell a program of the A9's fp16
        ("cortex-a5", "fp16", 128),
        ("cortex-a7 cortex-a32", "fp16 hwdiv-arm", 128),
        ("cortex-a15 cortex-a17", "fp16 hwdiv-arm", 256),
        *((names, "fp16 hwdiv-arm", kib) for names, _, kib in _ALSO_32_BITS),
    ),
}


def processor_for(triple: str, name: str | None) -> Processor:
    """Without a name, what every machine of the triple has."""
    architecture = architecture_of(triple)
    least = {("aarch64", "macos"): "apple-m1", ("x86_64", "macos"): "x86-64-v2", ("x86_64", "android"): "x86-64-v2"}
    key = least.get((architecture, system_of(triple)), "generic") if name is None else str(name).strip().lower()
    known = PROCESSORS[architecture]
    if key in known:
        return known[key]
    if others := [other for other, table in PROCESSORS.items() if key in table]:
        raise InputError(f"the CPU {name!r} is for {' and '.join(others)} targets, not for {triple}")
    close = difflib.get_close_matches(key, known, 1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    raise InputError(f"unknown CPU {name!r}{hint}; those for {architecture} are {', '.join(sorted(known))}")


def changed(features: Iterable[str], changes: str | Iterable[str], architecture: Architecture) -> frozenset[str]:
    """After changes such as "+dotprod,-i8mm". A feature brings what it builds on, and takes along what builds on it."""
    known = FEATURES[architecture]

    def with_bases(name: str | None) -> set[str]:
        return set() if name is None else {name, *with_bases(known[name])}

    result: set[str] = set().union(*map(with_bases, features))
    text = changes if isinstance(changes, str) else ",".join(map(str, changes))
    for change in text.lower().replace(",", " ").split():
        name = change[change[0] in "+-" :]
        if name not in known:
            raise InputError(f"unknown feature {change!r}; those for {architecture} are {', '.join(known)}")
        result = {n for n in result if name not in with_bases(n)} if change[0] == "-" else result | with_bases(name)
    return frozenset(result)
