"""`sporeling devices`"""

from __future__ import annotations

import json
from collections.abc import Iterator
from importlib import import_module
from typing import NamedTuple

import numpy as np

from sporeling.cli.options import AsJson
from sporeling.cli.terminal import counted, show_table
from sporeling.runtime.host import usable_cores
from sporeling.session.devices import OPTIONAL, Devices, entry_points


class _Found(NamedTuple):
    name: str
    available: bool
    description: str  # or why it is not available


def devices(as_json: AsJson = False) -> None:
    """List the devices on this machine, by the names that --device takes."""
    found = list(_look())
    if as_json:
        print(json.dumps([each._asdict() for each in found], indent=2))
    else:
        show_table(("device", "here", ""), [(name, "yes" if here else "no", about) for name, here, about in found])


def _look() -> Iterator[_Found]:
    from sporeling.backends.cpu.target import host_target
    from sporeling.backends.foreign import Absent

    target = host_target()
    yield _Found("cpu", True, f"machine code for {target.cpu}, {target.isa}, {counted(usable_cores(), 'core')}")
    yield _Found("reference", True, f"NumPy {np.__version__}")
    for name, module in OPTIONAL.items():
        try:
            yield from (_Found(device, True, about) for device, about in import_module(module).list_devices())
        except Exception as error:  # drivers fail in their own ways
            yield _Found(name, False, " ".join(str(error).split()))
    for name, entry in entry_points().items():
        backend = Devices([name]).backends[0]
        yield _Found(name, False, backend.reason) if isinstance(backend, Absent) else _Found(name, True, entry.value)
