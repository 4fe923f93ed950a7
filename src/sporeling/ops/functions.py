"""Traces functions. Each gets a version for the types and constants of a call; recursion generalises it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias, TypeVar

from sporeling.errors import ModelError
from sporeling.graph import TensorType, Value
from sporeling.graph.types import FLOAT32, symbols_of_type
from sporeling.limits import DEEPEST_CALLS, LimitError, allowance
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.control import Call, Function
from sporeling.ops.joins import Joined, bound_in, conformed, sizes_given, types_of

T = TypeVar("T")
FunctionBody: TypeAlias = Callable[[GraphBuilder, Sequence[Value]], Sequence[Value]]

_MOST_VERSIONS = 16  # of one function; later ones take as arguments the small constants that have differed
_MOST_RANK_CHANGES = 3  # along one recursion; after that the ranks are unknown
_LARGEST_VARYING_CONSTANT = 16  # elements


class NoResultYet(BaseException):
    """A path ends in a recursive call whose result types no other path has shown yet. It is traced again later.

    It is no `Exception`, as it must pass through whatever a reader catches.
    """


@dataclass(frozen=True)
class _Signature:
    joined: Joined
    constants: tuple[Value | None, ...]  # these arguments are built into the function

    @staticmethod
    def of(arguments: Sequence[Value]) -> _Signature:
        constants = tuple(None if value.data is None else value for value in arguments)
        symbols = {symbol for value in arguments for symbol in symbols_of_type(value.type)}
        return _Signature(Joined.of([types_of(arguments)], symbols), constants)

    @property
    def ranks(self) -> list[int | None]:
        return [type_.rank if isinstance(type_, TensorType) else None for type_ in self.joined.types]

    def widened(self, other: _Signature) -> _Signature:
        if len(other.constants) != len(self.constants):
            raise ModelError(f"a function of {len(self.constants)} arguments is called with {len(other.constants)}")
        constants = tuple(mine if mine is theirs else None for mine, theirs in zip(self.constants, other.constants))
        return _Signature(self.joined.widened(other.joined.types, other.joined.fresh), constants)

    def is_like(self, other: _Signature) -> bool:
        return self.constants == other.constants and self.joined.is_like(other.joined)


@dataclass(eq=False)
class _Version:
    key: Hashable
    signature: _Signature
    function: Function
    results: Joined | None = None
    rests_on: set[_Version] = field(default_factory=set)  # the unfinished versions whose types it took on trust


class _Widened(BaseException):
    """A recursive call does not fit the signature that the function is being traced for."""

    def __init__(self, version: _Version, signature: _Signature) -> None:
        self.version, self.signature = version, signature


@dataclass
class _Library:
    """The functions of one model."""

    unfinished: list[_Version] = field(default_factory=list)  # callers first
    finished: dict[Hashable, list[_Version]] = field(default_factory=dict)

    def recursing_into(self, key: Hashable, signature: _Signature) -> _Version | None:
        """The unfinished version that a call belongs to. One with other ranks starts a version of its own."""
        versions = [version for version in self.unfinished if version.key == key]
        last_resort = versions[-1] if len(versions) >= _MOST_RANK_CHANGES else None
        return next((version for version in versions if version.signature.ranks == signature.ranks), last_resort)

    def rely_on(self, version: _Version) -> None:
        callers = self.unfinished
        for base in version.rests_on | {version}:
            for caller in callers[callers.index(base) :] if base in callers else ():
                caller.rests_on.add(base)

    def forget_dependents(self, version: _Version) -> None:
        for versions in self.finished.values():
            versions[:] = [other for other in versions if version not in other.rests_on]

    def finish(self, version: _Version) -> None:
        for versions in self.finished.values():
            for other in versions:
                if version in other.rests_on:
                    other.rests_on |= version.rests_on
        self.finished.setdefault(version.key, []).append(version)


def call(
    b: GraphBuilder, key: Hashable, body: FunctionBody, arguments: Sequence[Value], *, result_count: int = 1
) -> Sequence[Value]:
    """Call the function that `key` names. `body(builder, arguments)` may use no other values but constants.

    `result_count` matters only for a function that never returns, of which no path shows the results.
    """
    library: _Library = b.shared.setdefault(_Library, _Library())
    signature = _Signature.of(arguments)
    if (version := library.recursing_into(key, signature)) is not None:
        if not (wider := version.signature.widened(signature)).is_like(version.signature):
            raise _Widened(version, wider)
    else:
        versions = library.finished.get(key, [])
        allowance().steps.spend(len(versions) / _MOST_VERSIONS)  # each is compared
        if len(versions) >= _MOST_VERSIONS:
            signature = _without_varying_constants(signature, versions)
        version = next((known for known in versions if known.signature.is_like(signature)), None)
        version = version or with_more_stack(
            partial(_trace, b, library, _Version(key, signature, Function(b.origin)), body, result_count)
        )
    library.rely_on(version)
    if version.results is None:
        raise NoResultYet
    entry = version.signature.joined
    results = version.results.renewed(sizes_given(entry.fresh, entry.types, types_of(arguments)))
    passed = zip(conformed(b, arguments, entry.types), version.signature.constants)
    op = Call(version.function, types=results.types, fresh=results.fresh)
    return b.apply_many(op, *(value for value, constant in passed if constant is None))


def with_more_stack(work: Callable[[], T]) -> T:
    """`work()`, on a new thread once this one is deep: a model's chain of calls may be longer than Python allows."""
    depth, frame = 0, inspect.currentframe()
    while frame is not None:
        depth, frame = depth + 1, frame.f_back
    if depth < sys.getrecursionlimit() // 2:
        return work()
    with ThreadPoolExecutor(1) as pool:
        try:
            done = pool.submit(copy_context().run, work)
        except RuntimeError:  # the system has no more threads, or no memory for a stack
            raise MemoryError("no thread could be started") from None
        return done.result()


def _without_varying_constants(signature: _Signature, versions: Sequence[_Version]) -> _Signature:
    def varies(place: int, value: Value) -> bool:
        is_small = value.constant().size <= _LARGEST_VARYING_CONSTANT
        return is_small and any(known.signature.constants[place : place + 1] != (value,) for known in versions)

    constants = (
        None if not value or varies(place, value) else value for place, value in enumerate(signature.constants)
    )
    return _Signature(signature.joined, tuple(constants))


def _trace(b: GraphBuilder, library: _Library, version: _Version, body: FunctionBody, result_count: int) -> _Version:
    if len(library.unfinished) >= DEEPEST_CALLS:
        raise LimitError(f"the model's functions call one another more than {DEEPEST_CALLS} deep")
    library.unfinished.append(version)
    try:
        while True:
            try:
                if _trace_once(b, version, body):
                    library.finish(version)
                    return version
            except _Widened as widened:
                if widened.version is not version:
                    raise
                version.signature, version.results = widened.signature, None
            except NoResultYet:
                if any(base.results is None for base in version.rests_on - {version}):
                    raise
                version.results = Joined((TensorType(FLOAT32, ()),) * result_count, ())
            library.forget_dependents(version)
    except BaseException:
        library.forget_dependents(version)
        raise
    finally:
        library.unfinished.pop()


def _trace_once(b: GraphBuilder, version: _Version, body: FunctionBody) -> bool:
    """Whether the results have the types that the recursive calls, if any, were given."""
    inner = b.nested()
    inner.parent = None
    entry, assumed = version.signature.joined, version.results
    given = [constant or inner.input(type_) for type_, constant in zip(entry.types, version.signature.constants)]
    results = body(inner, given)
    if assumed is None:
        version.results = Joined.of([types_of(results)], bound_in(inner))
    else:
        version.results = assumed.widened(types_of(results), bound_in(inner))
    if version in version.rests_on and version.results is not assumed:
        return False
    outputs = conformed(inner, results, version.results.types)
    version.function.graph = inner.finish(outputs, entry.fresh, version.function.name)
    return True
