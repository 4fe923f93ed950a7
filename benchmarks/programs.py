"""Links the demo of a compiled model, and runs it on arrays."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sporeling.runtime.signature import dtype_named


class Toolchain(NamedTuple):
    target: str | None
    cpu: str | None
    compiler: tuple[str, ...]
    emulator: tuple[str, ...] = ()


TOOLCHAINS = {
    "host": Toolchain(None, None, ("gcc",)),
    "aarch64": Toolchain("aarch64-linux-gnu", "cortex-a76", ("aarch64-linux-gnu-gcc", "-static"), ("qemu-aarch64",)),
    "arm": Toolchain("arm-linux-gnueabihf", "cortex-a7", ("arm-linux-gnueabihf-gcc", "-static"), ("qemu-arm",)),
}


class DemoFailed(Exception):
    pass


class Demo:
    def __init__(self, folder: Path, toolchain: Toolchain = TOOLCHAINS["host"], flags: Sequence[str] = ()) -> None:
        command = [*toolchain.compiler, *flags, "main.c", "model.o", "-lm", "-lpthread", "-o", "demo"]
        subprocess.run(command, cwd=folder, check=True)
        self.folder, self.command, self.printed = folder, [*toolchain.emulator, "./demo"], ""
        usage = subprocess.run([*self.command, "--help"], cwd=folder, capture_output=True, text=True).stdout
        self._inputs, self._outputs = (re.findall(rf"^{side} +(.*): ", usage, re.M) for side in ("input", "output"))

    def run(self, inputs: Sequence[np.ndarray], *options: str, with_shapes: bool = False) -> list[np.ndarray]:
        """Unless `with_shapes`, the demo has to work them out from the sizes of the files."""
        for name, array in zip(self._inputs, inputs) if with_shapes else ():
            options += ("--shape", f"{name}={','.join(map(str, array.shape))}")
        sources = [f"in{place}" for place in range(len(inputs))]
        results = [f"out{place}" for place in range(len(self._outputs))]
        for name, array in zip(sources, inputs):
            (self.folder / name).write_bytes(array.tobytes())
        command = [*self.command, *options, *sources, *results]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise DemoFailed(f"status {done.returncode}: {done.stderr}")
        self.printed = done.stdout
        described = re.findall(r"^output .*: (\w+)\[([\d, ]*)\]$", done.stdout, re.MULTILINE)
        return [
            np.fromfile(self.folder / name, dtype_named(dtype)).reshape([int(n) for n in re.findall(r"\d+", shape)])
            for name, (dtype, shape) in zip(results, described, strict=True)
        ]

    @property
    def median_seconds(self) -> float:
        """Of the last run with `--runs`."""
        return float(re.search(r"median +([\d.]+) ms", self.printed)[1]) / 1e3
