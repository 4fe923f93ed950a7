"""Damaged configuration files, precision plans and cache entries, each tried with a small sound model."""

from __future__ import annotations

import hashlib
import json
import marshal
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from functools import cache
from pathlib import Path
from random import Random
from typing import Any
from unittest import mock

import numpy as np

import sporeling
from fuzz.files import mutate
from fuzz.files.seeds import TESTS, Seed
from sporeling.runtime import cache as disk
from sporeling.session.plan_file import FORMAT, VERSION

_MODEL = TESTS / "ms/cases/dyn_mlp_batch/model.ms"
_CONFIG = """# every key that has an effect, and some that have none
[execution_plan]
{node}=data_type:float16
"other node" = data_type:float32 ; a comment
[model_file]
mindir_path=model.ms
[weight]
weight_path="."
[common_context]
model_cache_dir=cache
[gpu_context]
input_shape={input}:[3,{width}]
dynamic_dims=[1~4]
[shared_thread_pool]
enable_shared_thread_pool=true
thread_num_limit_per_worker=4
thread_num_remaining_per_worker=0
"""
_WORD = re.compile(r"\w+|\W")
_VALUES = (None, True, 1.5, -1, 10**400, "int8", "fp16", "*", "[", [], [[]], {}, [0, 1], [1e30, 1e36], {"precision": 8})


@cache
def _sound() -> tuple[str, str, np.ndarray]:
    """The model's first node, its input's name, and something to feed it."""
    session = sporeling.Session(_MODEL, devices=["reference"])
    (port,) = session.inputs
    return session.plan.steps[0].name, port.name, np.ones((3, port.shape[1]), port.dtype)


def make_config(kind: str, chance: Random) -> Seed:
    node, name, x = _sound()
    words = _WORD.findall(_CONFIG.format(node=node, input=name, width=x.shape[1]))
    for _ in range(chance.randint(1, 4)):
        at = chance.randrange(len(words))
        new = [str(mutate.number(chance)), chance.choice(words), words[at] * chance.choice([0, 2, 300]), "\n"]
        words[at] = chance.choice(new)
    content = "".join(words).encode(chance.choice(["utf-8"] * 4 + ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"]))
    return Seed(kind, mutate.with_other_bytes(content, chance) if chance.random() < 0.3 else content, [x])


def try_config(mutant: Seed, native: bool) -> list[str]:
    make_folder = os.mkdir

    def only_inside(path: Any, *more: Any) -> None:
        if not Path(path).resolve().is_relative_to(folder):
            raise PermissionError(13, "a changed path may not leave the trial's folder")
        make_folder(path, *more)

    with _folder() as folder, chdir(folder), mock.patch("os.mkdir", only_inside), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        Path("given").write_bytes(mutant.content)
        return [_outcome(mutant, "reference", config="given")]  # this device keeps no cache


def make_plan(kind: str, chance: Random) -> Seed:
    node, _, x = _sound()
    nodes = {"*": "fp32", node: {"precision": "int8", "weight_bits": 6, "input_range": [-1.0, 2.5]}}
    digest = hashlib.sha256(_MODEL.read_bytes()).hexdigest()
    plan = {"format": FORMAT, "version": VERSION, "model_sha256": digest, "measured": {"error": 0.1}, "nodes": nodes}
    if (roll := chance.random()) < 0.3:
        return Seed(kind, mutate.with_other_bytes(json.dumps(plan).encode(), chance), [x])
    if roll < 0.7:
        mutate.change(plan, {}, chance)
    else:
        holder, key = chance.choice(chance.choice(list(mutate.slots_of(plan).values())))
        holder[key] = chance.choice(_VALUES)
    return Seed(kind, json.dumps(plan).encode(), [x])


def try_plan(mutant: Seed, native: bool) -> list[str]:
    with _folder() as folder:
        (path := folder / "plan.json").write_bytes(mutant.content)
        outcome = _outcome(mutant, "reference", precision=path)
        is_compiled = native and outcome == "ran"
        return [outcome, f"native: {_outcome(mutant, 'cpu', precision=path)}"] if is_compiled else [outcome]


@cache
def _entry() -> tuple[str, bytes, list[np.ndarray]]:
    """The name and the content of the model's entry, and the right results."""
    with _folder() as folder, mock.patch.dict(os.environ, SPORELING_CACHE=str(folder)):
        results = sporeling.Session(_MODEL, threads=1).run([_sound()[2]])
        (path,) = folder.glob("plans/*.plan")
        return path.name, path.read_bytes(), list(results.values())


def make_entry(kind: str, chance: Random) -> Seed:
    """Some get a changed header with a right checksum, as another version of Sporeling might write it."""
    content = _entry()[1]
    header, code, end = disk.header_in(memoryview(content))
    if chance.random() < 0.7:
        cut = chance.choice([disk.PREFIX.size, end, len(content)])
        return Seed("damaged", mutate.with_other_bytes(content[:cut], chance) + content[cut:], [_sound()[2]])
    frame = {key: header[key] for key in ("key", "weights", "checksum")}
    holder, key = chance.choice(chance.choice(list(mutate.slots_of(frame).values())))
    holder[key] = chance.choice([*_VALUES, mutate.number(chance)])
    text = marshal.dumps(header | frame)
    front = disk.PREFIX.pack(disk.MAGIC, len(text), len(code), disk.checksum([text, code])) + text + code
    return Seed(
        "foreign", front.ljust(end + -end % disk.PAGE, b"\0") + content[end + -end % disk.PAGE :], [_sound()[2]]
    )


def try_entry(mutant: Seed, native: bool) -> list[str]:
    """An entry must be a miss or the same as before. Only with `native` does a session go on to compile."""
    name, content, expected = _entry()
    header, sound = disk.entry_in(memoryview(content))
    with _folder() as folder, mock.patch.dict(os.environ, SPORELING_CACHE=str(folder)):
        (folder / "plans").mkdir(0o700)
        (folder / "plans" / name).touch(0o600)
        (folder / "plans" / name).write_bytes(mutant.content)
        digest, *_, setting = header["key"].split(" ", 4)
        found = disk.Cache(str(folder / "plans")).load(digest, setting)
        assert found is None or found == sound, "a changed entry was loaded"
        if native:
            results = sporeling.Session(_MODEL, threads=1).run(mutant.feeds)
            assert all(map(np.array_equal, results.values(), expected)), "the results have changed"
    return ["ran" if found else "refused", *["native: ran"] * native]


@contextmanager
def _folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="sporeling-fuzz-") as folder:
        yield Path(folder).resolve()


def _outcome(mutant: Seed, device: str, **options: Any) -> str:
    stage = "refused"
    with suppress(sporeling.Error), sporeling.Session(_MODEL, threads=1, devices=[device], **options) as session:
        stage = "run refused"
        session.run(mutant.feeds)
        stage = "ran"
    return stage
