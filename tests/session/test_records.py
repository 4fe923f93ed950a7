"""`Record` against the `NamedTuple` that it stands in for."""

import copy
import pickle
from typing import NamedTuple

import pytest

from sporeling.runtime.records import Record


class Ours(Record):
    name: str
    size: int = 1
    tags: tuple = ()


class Real(NamedTuple):
    name: str
    size: int = 1
    tags: tuple = ()


def matched(kind):
    match kind("a", 2):
        case kind(name, size):
            return name, size


USES = [
    lambda kind: kind("a"),
    lambda kind: kind("a", None, (3,)),
    lambda kind: kind(tags=(3,), name="a"),
    lambda kind: kind("a", 2).size,
    lambda kind: hash(kind("a")),
    lambda kind: repr(kind("a")).removeprefix(kind.__name__),
    lambda kind: kind("a")._replace(size=2),
    lambda kind: kind._make(iter("abc"))._asdict(),
    lambda kind: (kind._fields, kind._field_defaults),
    lambda kind: type("Child", (kind,), {})("a").tags,
    lambda kind: [(each, type(each) is kind) for each in (copy.copy(kind("a")), pickle.loads(pickle.dumps(kind("b"))))],
    matched,
]
MISUSES = [
    lambda kind: kind(),
    lambda kind: kind(1, 2, 3, 4),
    lambda kind: kind("a", name="b"),
    lambda kind: kind("a", colour=1),
    lambda kind: kind("a")._replace(colour=1),
    lambda kind: setattr(kind("a"), "size", 2),
]


def test_it_gives_what_a_named_tuple_gives():
    assert [use(Ours) for use in USES] == [use(Real) for use in USES]


@pytest.mark.parametrize("kind", [Ours, Real])
def test_it_refuses_what_a_named_tuple_refuses(kind):
    for misuse in MISUSES:
        with pytest.raises((TypeError, ValueError, AttributeError)):
            misuse(kind)
