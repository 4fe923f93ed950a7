"""Time Sporeling on each other device, and each delegate against its runtime alone."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys

from benchmarks import results
from benchmarks.cases import Case, add_zoo_arguments, chosen_folders
from benchmarks.contestant import lineup
from benchmarks.race import add_race_arguments, race
from benchmarks.runtimes import DEVICES, OURS, PEERS


def hardware() -> dict[str, str]:
    """What each device that is here runs on."""
    listed = json.loads(subprocess.check_output([sys.executable, "-m", "sporeling", "devices", "--json"]))
    return {each["name"].partition(":")[0]: each["description"] for each in reversed(listed) if each["available"]}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.devices", description=__doc__)
    add_zoo_arguments(parser)
    add_race_arguments(parser, threads="1,2")
    parser.add_argument(
        "--device", action="append", choices=DEVICES, help="may be repeated; default: all that are here"
    )
    parser.set_defaults(models=["mobilenet_v2", "resnet18", "minilm"])
    arguments, present, rows = parser.parse_intermixed_args(), hardware(), []
    if absent := set(arguments.device or ()) - present.keys():
        parser.error(f"not on this machine: {' '.join(absent)}")
    devices = arguments.device or [device for device in DEVICES if device in present]
    with lineup() as contestant:
        for case in map(Case.load, chosen_folders(parser, arguments)):
            for device, threads in ((device, threads) for device in devices for threads in arguments.threads):
                peers = PEERS[case.model.suffix]
                runtimes = [device if device in peers else peers[0], f"{OURS} on {device}"]
                row = race(case, threads, [contestant(name) for name in runtimes], arguments.seconds)
                rows.append(row | {"device": device, "hardware": present[device]})
    print(results.devices_table(rows))
    results.save(arguments.json, "devices", rows, [OURS, *(device for device in devices if device in results.TITLES)])
    return 0 if all(f"{OURS} on {row['device']}" in row["seconds"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
