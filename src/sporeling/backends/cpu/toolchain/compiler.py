"""Compiles the functions of a module in batches. Where that pays, other processes begin while it is being written."""

from __future__ import annotations

import hashlib
import marshal
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from queue import Empty, SimpleQueue
from typing import NamedTuple, Self

from sporeling.backends.cpu.ir import Module
from sporeling.backends.cpu.toolchain import llvm
from sporeling.backends.cpu.toolchain.link import Linked, elf_request
from sporeling.runtime.host import usable_cores
from sporeling.schedule.backend import Progress

_BATCH_LINES = 1500
_EARLY_LINES = 150  # a shorter function may yet be written in line, and never be called
_LINES_PER_PROCESS = 4000  # LLVM needs twice as long for these as Python needs to start
_MOST_PROCESSES = 8


class Compiled(NamedTuple):
    """An object file, and enough about it to use it again."""

    code: bytes
    definitions: dict[str, bytes]  # a digest of each
    callees: list[str]


def compile_module(module: Module, roots: Iterable[str], progress: Progress | None = None) -> list[bytes]:
    with Compilation(module) as compilation:
        return compilation.finish(roots, progress)


def text_of(module: Module, names: Sequence[str]) -> str:
    """These definitions, with a declaration of everything else that they use."""
    used = {name: line for each in names for name, line in module.definitions[each].callees.items()}
    declarations = [
        line if name in module.definitions else line.replace("declare hidden ", "declare ")
        for name, line in used.items()
        if name not in names
    ]
    return "\n".join([*declarations, *(module.definitions[name].text for name in names)])


class Compilation:
    """The objects do not depend on how many processes there are: llvmlite lets one thread of each compile.

    What the `earlier` objects hold is not compiled again. Their tables of numbers need `with_numbers`.
    """

    def __init__(self, module: Module, earlier: Sequence[Compiled] = ()) -> None:
        self._module = module
        self._earlier = {name: each for each in earlier for name in each.definitions}
        self._batches: list[list[str]] = []
        self.objects: list[Compiled] = []  # after `finish`
        self._lines: dict[str, int] = {}  # of each function that is in a batch
        self._batch: list[str] = []
        self._newest = ""
        self._requests: list[tuple[str, str, str, str]] = []
        self._waiting: SimpleQueue[int | None] = SimpleQueue()  # None sends an assistant home
        self._objects: dict[int, bytes] = {}
        self._progressed = threading.Condition()
        self._assistants: list[subprocess.Popen[bytes]] = []
        self._most_assistants = min(usable_cores(), _MOST_PROCESSES) - 1

    def __enter__(self) -> Self:
        self._module.on_definition = self._add_if_long
        return self

    def __exit__(self, *_: object) -> None:
        self._module.on_definition = None
        for process in self._assistants:
            self._waiting.put(None)
            process.kill()
            process.wait()

    def finish(self, roots: Iterable[str], progress: Progress | None = None) -> list[bytes]:
        """Object files with `roots` and all that they need."""
        needed, kept = self._needed([*roots, *self._lines])
        routines = sorted(self._module.routines.intersection(needed))
        tables = [name for name in needed if self._module.definitions[name].text.startswith("@")]
        for name in needed:
            if name not in routines and name not in tables:
                self._add(name)
        self._submit()
        self._batch = tables  # apart, since they alone keep their names when they change
        self._submit()
        report, count, started = progress or (lambda *_: None), len(self._requests), time.monotonic()
        common = [_compile_routines(*self._request(routines))] if routines else []
        with suppress(Empty):
            while (place := self._waiting.get_nowait()) is not None:
                report("compiling", len(self._objects), count)
                self._objects[place] = llvm.compile_object(*self._requests[place])
        with self._progressed:
            self._progressed.wait_for(lambda: len(self._objects) == count, max(time.monotonic() - started, 1))
        # Whatever another process failed at, or is too slow for, is done here.
        objects = [self._objects.get(place) or llvm.compile_object(*self._requests[place]) for place in range(count)]
        report("compiling", count, count)
        self.objects = kept + list(map(self._described, objects + common, [*self._batches, routines]))
        return [each.code for each in self.objects]

    def with_numbers(self, linked: Linked) -> Linked:
        """With the module's tables, where an earlier object had others of the same length."""
        code = bytearray(linked.code)
        for name, definition in self._module.definitions.items():
            if definition.data and name in linked.symbols:
                code[linked.symbols[name] : linked.symbols[name] + len(definition.data)] = definition.data
        return linked._replace(code=bytes(code))

    def _described(self, code: bytes, names: list[str]) -> Compiled:
        callees = {callee for name in names for callee in self._module.definitions[name].callees}
        return Compiled(code, {name: self._digest(name) for name in names}, sorted(callees))

    def _digest(self, name: str) -> bytes:
        definition = self._module.definitions[name]
        return hashlib.sha256(str(len(definition.data) or definition.text).encode()).digest()

    def _still_fits(self, earlier: Compiled) -> bool:
        own = self._module.definitions
        return all(name not in own or self._digest(name) == digest for name, digest in earlier.definitions.items())

    def _length(self, name: str) -> int:
        return self._module.definitions[name].text.count("\n")

    def _needed(self, pending: list[str]) -> tuple[list[str], list[Compiled]]:
        """What to compile, and what to keep. The longest first, so that no process is left with a long one."""
        lengths: dict[str, int] = {}
        kept: list[Compiled] = []
        at_hand: set[str] = set()
        while pending:
            if (name := pending.pop()) in at_hand or name in lengths:
                continue
            if name in self._earlier and self._still_fits(earlier := self._earlier[name]):
                kept.append(earlier)
                at_hand.update(earlier.definitions)
                pending += earlier.callees
            elif name in self._module.definitions:
                lengths[name] = self._length(name)
                pending += self._module.definitions[name].callees
        return sorted(lengths, key=lambda name: -lengths[name]), kept

    def _add_if_long(self, name: str) -> None:
        name, self._newest = self._newest, name  # one behind: a routine is marked as such after its definition
        is_new = name and name not in self._module.routines and name not in self._earlier
        if is_new and self._length(name) > _EARLY_LINES:
            self._add(name)

    def _add(self, name: str) -> None:
        if name not in self._lines:
            self._lines[name] = self._length(name)
            self._batch.append(name)
            if sum(self._lines[each] for each in self._batch) >= _BATCH_LINES:
                self._submit()

    def _submit(self) -> None:
        if not self._batch:
            return
        self._batches.append(self._batch)
        self._requests.append(self._request(self._batch))
        self._waiting.put(len(self._requests) - 1)
        self._batch = []
        if len(self._assistants) < min(self._most_assistants, sum(self._lines.values()) // _LINES_PER_PROCESS):
            self._hire()

    def _request(self, names: Sequence[str]) -> tuple[str, str, str, str]:
        return elf_request(text_of(self._module, names), self._module.target)

    def _hire(self) -> None:
        if (process := _start_process()) is None:
            self._most_assistants = 0
            return
        self._assistants.append(process)
        with suppress(RuntimeError):  # no thread is to be had
            threading.Thread(target=self._feed, args=[process], name="sporeling-compiler", daemon=True).start()

    def _feed(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin is not None and process.stdout is not None
        with suppress(OSError, EOFError, ValueError, TypeError), process.stdin, process.stdout:
            marshal.load(process.stdout)  # it is ready: until now, the work was better left to others
            for place in iter(self._waiting.get, None):
                marshal.dump(self._requests[place], process.stdin)
                process.stdin.flush()
                self._objects[place] = marshal.load(process.stdout)
                with self._progressed:
                    self._progressed.notify()


@lru_cache(maxsize=64)
def _compile_routines(text: str, triple: str, cpu: str, features: str) -> bytes:
    """They take longer than the kernels of a small model, and a process needs them for each of its models."""
    return llvm.compile_object(text, triple, cpu, features)


def _start_process() -> subprocess.Popen[bytes] | None:
    # In a frozen or an embedding application, the executable is not Python.
    if getattr(sys, "frozen", False) or "python" not in os.path.basename(sys.executable or "").lower():
        return None
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command, pipe = [sys.executable, "-P", "-S", llvm.__file__], subprocess.PIPE
    no_window = getattr(subprocess, "CREATE_NO_WINDOW", 0)  # or Windows would show a console
    try:
        return subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment, creationflags=no_window
        )
    except OSError:
        return None
