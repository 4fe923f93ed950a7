"""Results as JSON, and as Markdown tables. Times are in seconds, memory in bytes."""

from __future__ import annotations

import argparse
import json
import platform
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean
from textwrap import shorten
from typing import Any

from benchmarks import mslite
from benchmarks.cases import GROUPS
from benchmarks.runtimes import OURS

Row = dict[str, Any]

TITLES = {
    OURS: "Sporeling",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "litert": "LiteRT",
    "mslite": "MindSpore Lite",
}
_PACKAGES = {"litert": "ai-edge-litert"}


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results for benchmarks.report")


def save(path: Path | None, kind: str, rows: list[Row], runtimes: Iterable[str]) -> None:
    if path is None:
        return
    info = Path("/proc/cpuinfo")
    cpu = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    result = {
        "kind": kind,
        "cpu": cpu[1] if cpu else platform.machine(),
        "versions": {TITLES[name]: _version(name) for name in runtimes},
        "command": f"python -m {sys.modules['__main__'].__spec__.name} {_options(sys.argv[1:])}".strip(),
        "rows": rows,
    }
    path.write_text(json.dumps(result, indent=1) + "\n")


def _version(runtime: str) -> str:
    return mslite.version() if runtime == "mslite" else metadata.version(_PACKAGES.get(runtime, runtime))


def _options(words: list[str]) -> str:
    """The command line without its local paths."""
    return re.sub(
        r"--(zoo|json|conversions|keep)[ =]('[^']*'|\S+)", lambda m: f"--{m[1]} {m[1].upper()}", shlex.join(words)
    )


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first column is aligned left, the others right."""
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    padded = ([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])] for first, *rest in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)


def _figure(number: float | None, unit: float = 1) -> str:
    """Three significant digits, and no exponent."""
    if number is None:
        return "-"
    scaled = number / unit
    return f"{scaled:.0f}" if scaled >= 100 else f"{scaled:#.3g}"


def _ratio(number: float | None) -> str:
    return "-" if number is None else f"{number:.2f}"


def speedup(row: Row, peer: str | None = None) -> float | None:
    """How many times as fast as `peer` Sporeling is; by default, as the fastest peer."""
    times = [time for name, time in row["seconds"].items() if name != OURS and peer in (name, None)]
    return min(times) / row["seconds"][OURS] if times and OURS in row["seconds"] else None


def race_remarks(row: Row) -> list[str]:
    remarks = [f"{TITLES[name]}: {shorten(reason, 160)}" for name, reason in row["failures"].items()]
    return remarks + [f"{count} operators on {device}" for device, count in row["devices"].items() if device != "cpu"]


def race_table(rows: list[Row]) -> str:
    return "\n\n".join(
        _race_table([row for row in rows if row["threads"] == threads], threads)
        for threads in dict.fromkeys(row["threads"] for row in rows)
    )


def _race_table(rows: list[Row], threads: int) -> str:
    runtimes = [name for name in TITLES if any(name in row["seconds"] for row in rows)]
    peers: list[str | None] = [name for name in runtimes if name != OURS]
    peers += [None] if len(peers) > 1 else []
    header = [f"{threads} thread{'s' * (threads > 1)}", *(f"{TITLES[name]}, ms" for name in runtimes)]
    header += [*(f"speed vs {TITLES[peer] if peer else 'fastest'}" for peer in peers), "error"]
    lines = [
        [
            row["model"],
            *(_figure(row["seconds"].get(name), 1e-3) for name in runtimes),
            *(_ratio(speedup(row, peer)) for peer in peers),
            f"{row['errors'][OURS]:.0e}" if OURS in row["errors"] else "-",
        ]
        for row in rows
    ]
    raced = {row["model"] for row in rows}
    groups = {f", {name}": set(models.split()) for name, models in GROUPS.items() if set(models.split()) < raced}
    for label, models in ({"": raced} | groups).items() if len(raced) > 1 else ():
        ratios = ([speedup(row, peer) for row in rows if row["model"] in models] for peer in peers)
        means = (_mean_of_known(column) for column in ratios)
        lines.append([f"**geometric mean{label}**", *[""] * len(runtimes), *means, ""])
    remarks = [f"- {row['model']}: {remark}" for row in rows for remark in race_remarks(row)]
    if all(set(row["devices"]) == {"cpu"} for row in rows):
        remarks.append("- Every step of Sporeling's runs on generated code.")
    return "\n".join([markdown(header, lines), "", *remarks]).strip()


def _mean_of_known(ratios: list[float | None]) -> str:
    known = [ratio for ratio in ratios if ratio is not None]
    count = "" if len(known) == len(ratios) else f" ({len(known)} of {len(ratios)})"
    return f"**{geometric_mean(known):.2f}**{count}" if known else "-"


def startup_table(rows: list[Row]) -> str:
    header = ["model", "cold start, s", "warm start, s", "peer's start, s", "warm / peer"]
    header += ["peak memory, MB", "peer's, MB", "memory / peer"]
    lines = []
    for row in rows:
        cold, warm, peer = row["cold"], row["warm"], row["peer"]
        times = [
            *(_figure(start["seconds"]) for start in (cold, warm, peer)),
            _ratio(warm["seconds"] / peer["seconds"]),
        ]
        memory = [*(_figure(start["memory"], 1e6) for start in (warm, peer)), _ratio(warm["memory"] / peer["memory"])]
        lines.append([row["model"], *times, *memory])
    remarks = [
        f"- {row['model']}: the first run at an unseen length takes {_ratio(row['new_length'])} times a repeat."
        for row in rows
        if "new_length" in row
    ]
    return "\n".join([markdown(header, lines), "", *remarks]).strip()


def updates_table(rows: list[Row]) -> str:
    header = ["model", "cold start, s", "first update, s", "later updates, s", "of the largest weight, s"]
    keys = ("cold", "first", "later", "largest")
    return markdown(header, ([row["model"], *(_figure(row[key]) for key in keys)] for row in rows))


def devices_table(rows: list[Row]) -> str:
    header = ["model", "device", "threads", "operators taken", "on the device, ms", "runtime alone, ms", "ratio"]
    lines = []
    for row in rows:
        through, alone = (row["seconds"].get(name) for name in (f"{OURS} on {row['device']}", row["device"]))
        share = row["devices"].get(row["device"], 0) / (sum(row["devices"].values()) or 1)
        times = _figure(through, 1e-3), _figure(alone, 1e-3), _ratio(through / alone if through and alone else None)
        lines.append([row["model"], row["device"], str(row["threads"]), f"{share:.0%}", *times])
    hardware = dict.fromkeys(f"- {row['device']}: {row['hardware']}" for row in rows)
    failures = [f"- {row['model']}: {name}: {reason}" for row in rows for name, reason in row["failures"].items()]
    return "\n".join([markdown(header, lines), "", *hardware, *failures])


def clients_table(rows: list[Row]) -> str:
    header = ["job", "Sporeling, ms", "ONNX Runtime, ms", "speed", "largest difference"]
    lines = []
    for row in rows:
        times = (_figure(row["seconds"].get(name), 1e-3) for name in (OURS, "onnxruntime"))
        difference = f"{row['errors'][OURS]:.0e}" if OURS in row["errors"] else "-"
        lines.append([row["model"], *times, _ratio(speedup(row)), difference])
    remarks = [f"- {row['model']}: {remark}" for row in rows for remark in race_remarks(row)]
    return "\n".join([markdown(header, lines), "", *remarks]).strip()


def tuning_table(rows: list[Row]) -> str:
    header = ["model", "threads", "error allowed", "held-out error", "float32, ms", "tuned, ms", "speed", "layers"]
    lines = []
    for row in rows:
        before, after = row["seconds_before"], row["seconds_after"]
        errors = (f"{row[key]:.1%}" for key in ("max_error", "error"))
        times = _figure(before, 1e-3), _figure(after, 1e-3), _ratio(before / after)
        layers = ", ".join(f"{count} {word}" for word, count in row["layers"].items())
        lines.append([row["model"], str(row["threads"]), *errors, *times, layers, f"{row['tuning_seconds']:.0f}"])
    return markdown([*header, "time to tune, s"], lines)


def compiled_table(rows: list[Row]) -> str:
    lines = []
    for row in rows:
        session, compiled = row["session_seconds"], row["compiled_seconds"]
        times = _figure(session, 1e-3), _figure(compiled, 1e-3), _ratio(session / compiled)
        sizes = _figure(row["code_bytes"], 1e3), _figure(row["weight_bytes"], 1e6)
        lines.append([row["model"], str(row["threads"]), *times, *sizes])
    return markdown(["model", "threads", "Session, ms", "compiled, ms", "speed", "code, KB", "weights, MB"], lines)


TABLES = {
    "compiled": compiled_table,
    "clients": clients_table,
    "tuning": tuning_table,
    "race": race_table,
    "devices": devices_table,
    "startup": startup_table,
    "updates": updates_table,
}
