"""Makes a damaged model, and sends it through a `Session` as far as it goes."""

from __future__ import annotations

import math
import pickle
import shutil
import struct
import tempfile
from collections.abc import Hashable
from contextlib import ExitStack, suppress
from functools import cache
from itertools import accumulate
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

import sporeling
from fuzz.files import mutate
from fuzz.files.seeds import Seed, seeds
from fuzz.files.trees import CODECS, Tree
from sporeling.graph import Graph, Node, TensorType
from sporeling.graph.dims import estimate
from sporeling.ops.control import Fail
from sporeling.ops.elementwise import Elementwise
from sporeling.ops.late import Late
from sporeling.runtime.signature import Port
from sporeling.session.variant import observer

_BYTEWISE = 0.2  # the share of the mutants
_MOST_WORK = 2e7  # elements or operations; a changed pad may make a sound model that needs minutes
_NEVER_FITS = 2**33  # elements; such a run must fail at once
_PATIENCE = 0.3  # seconds, for a loop that no longer ends
_WRITERS_REFUSAL = (TypeError, ValueError, OverflowError, KeyError, AttributeError, StopIteration, struct.error)

_compiled: set[Hashable] = set()


def make(kind: str, chance: Random) -> Seed:
    place, other = chance.choices(range(len(seeds(kind))), cum_weights=_shares(kind), k=2)
    seed, is_bytewise = seeds(kind)[place], chance.random() < _BYTEWISE
    for _ in range(0 if is_bytewise or _tree(kind, place) is None else 10):
        tree = pickle.loads(_tree(kind, place))
        try:
            for _ in range(chance.choice([1, 1, 1, 2, 2, 3])):
                mutate.change(tree, _donor(kind, other), chance)
            if (changed := pickle.dumps(tree)) != _tree(kind, place):
                return seed._replace(content=CODECS[kind].write(pickle.loads(changed)))
        except _WRITERS_REFUSAL:
            continue
    while (content := mutate.with_other_bytes(seed.content, chance)) == seed.content:
        pass
    return seed._replace(content=content)


@cache
def _shares(kind: str) -> list[float]:
    """Small files come up more often: they have as much to go wrong, in less time."""
    return list(accumulate(1 / max(len(seed.content), 1000) for seed in seeds(kind)))


@cache
def _tree(kind: str, place: int) -> Any:
    """Pickled, which is the quickest way to copies. None for a seed that a test has damaged already."""
    try:
        tree = pickle.loads(pickle.dumps(CODECS[kind].read(seeds(kind)[place].content)))
    except Exception:  # each format's library has errors of its own
        return None
    return pickle.dumps(tree)


@cache
def _donor(kind: str, place: int) -> dict[str, list[mutate.Slot]]:
    tree: Tree = pickle.loads(pickled) if (pickled := _tree(kind, place)) else {}
    return mutate.slots_of(tree)


def trial(mutant: Seed, native: bool) -> list[str]:
    """How far it got. With `native`, or with a node of a new sort, it is compiled and run as well."""
    with ExitStack() as stack:
        model: Any = mutant.content
        if mutant.folder:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="sporeling-fuzz-"))
            shutil.copytree(mutant.folder, folder, dirs_exist_ok=True)
            (model := Path(folder, "mutant")).write_bytes(mutant.content)
        outcome, graph = _attempt(model, mutant.feeds, "reference")
        traits = {_traits(node) for node in graph.walk()} if graph else set()
        if not traits or (not native and traits <= _compiled):
            return [outcome]
        _compiled.update(traits)
        return [outcome, f"native: {_attempt(model, mutant.feeds, 'cpu')[0]}"]


def _traits(node: Node) -> Hashable:
    """What a generator may never have met: the operator, its element types, and an empty or a vast tensor."""
    tensors = [value for value in node.inputs + node.outputs if isinstance(value.type, TensorType)]
    sizes = [estimate(value.size, 4) for value in tensors]
    words = [value for value in vars(node.op).values() if isinstance(value, str)][:1]
    extent = None if isinstance(node.op, Elementwise) else (0 in sizes, max(sizes, default=0) > 1 << 16)
    return type(node.op), *words * (not isinstance(node.op, Late | Fail)), frozenset(x.dtype for x in tensors), extent


def _attempt(model: Any, given: list[Any], device: str) -> tuple[str, Graph | None]:
    graphs: list[Graph] = []
    token = observer.set(lambda _, planned: graphs.extend(stage.graph for stage in planned.stages))
    stage = "refused"
    try:
        with sporeling.Session(model, threads=1, devices=[device]) as session:
            stage, _ = "run refused", repr(session)
            feeds = [_feed(port, x) for port, x in zip(session.inputs, [*given, *[None] * len(session.inputs)])]
            if any(x is NotImplemented for x in feeds) or any(map(_is_laborious, graphs)):
                stage = "too large to run"
            else:
                session.run(feeds, timeout=_PATIENCE)
                stage = "ran"
                for side in (0, 1) if device == "cpu" else ():
                    with suppress(sporeling.Error):
                        session.run([_extreme(x, side) for x in feeds], timeout=_PATIENCE)
    except sporeling.Error as error:
        if stage == "refused" and (cause := _want_of_memory(error)):
            raise cause from None  # no limit stood in its way: without the cap, it might have got the memory
    finally:
        observer.reset(token)
    return stage, graphs[0] if graphs else None


def _want_of_memory(error: BaseException | None) -> MemoryError | None:
    while error is not None and not isinstance(error, MemoryError):
        error = error.__context__
    return error


def _feed(port: Port, given: Any) -> Any:
    if port.is_list or port.is_optional or port.dtype is None or port.shape is None:
        return given
    if isinstance(given, np.ndarray) and (given.dtype, given.ndim) == (port.dtype, len(port.shape)):
        shape = tuple(size if isinstance(size, int) else old for size, old in zip(port.shape, given.shape))
    else:
        shape = tuple(size if isinstance(size, int) else 2 for size in port.shape)
    if math.prod(size or 1 for size in shape) > 1e6:
        return NotImplemented
    if port.dtype.hasobject:
        return given if getattr(given, "shape", None) == shape else np.full(shape, "a b", object)
    is_usable = isinstance(given, np.ndarray) and given.size and not given.dtype.hasobject
    return np.resize(given if is_usable and given.dtype == port.dtype else np.arange(3).astype(port.dtype), shape)


def _extreme(x: Any, side: int) -> Any:
    """As an index, a size or a coordinate, it lies far outside any tensor."""
    if not isinstance(x, np.ndarray) or x.dtype.kind not in "iuf":
        return x
    ends = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    return np.full_like(x, ends.max if side else ends.min)


def _is_laborious(graph: Graph) -> bool:
    for node in graph.walk():
        types = [value.type for value in node.inputs + node.outputs]
        if all(isinstance(type_, TensorType) for type_ in types) and not node.op.graphs:
            size = max((estimate(type_.size, 4) for type_ in types), default=0)
            if size > _NEVER_FITS:
                return False
            if max(size, estimate(node.op.flops(*types[: len(node.inputs)]), 4)) > _MOST_WORK:
                return True
    return False
