"""Named tuples for the modules that a warm start imports. Those of `typing` compile code for each class and field."""

from __future__ import annotations

from operator import itemgetter
from typing import TYPE_CHECKING, Any

__all__ = ["Record"]

if TYPE_CHECKING:
    from typing import NamedTuple as Record
else:

    class Record(tuple):
        """A subclass is written, and behaves, like one of `typing.NamedTuple`."""

        def __init_subclass__(cls) -> None:
            if hasattr(cls, "_fields"):
                return
            cls._fields = cls.__match_args__ = tuple(cls.__annotations__)
            cls._field_defaults = {name: vars(cls)[name] for name in cls._fields if name in vars(cls)}
            for place, name in enumerate(cls._fields):
                setattr(cls, name, property(itemgetter(place)))

        def __new__(cls, *values: Any, **named: Any) -> Record:
            if len(values) == len(cls._fields) and not named:
                return tuple.__new__(cls, values)
            rest, known = cls._fields[len(values) :], cls._field_defaults | named
            if len(values) > len(cls._fields) or not named.keys() <= set(rest) <= known.keys():
                raise TypeError(f"{cls.__name__} takes {list(cls._fields)}, got {len(values)} values and {list(named)}")
            return tuple.__new__(cls, (*values, *map(known.get, rest)))

        def __getnewargs__(self) -> tuple[Any, ...]:
            return tuple(self)

        def __repr__(self) -> str:
            return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self._asdict().items())})"

        @classmethod
        def _make(cls, values: Any) -> Record:
            return cls(*values)

        def _asdict(self) -> dict[str, Any]:
            return dict(zip(self._fields, self))

        def _replace(self, **changes: Any) -> Record:
            return type(self)(**self._asdict() | changes)

        __replace__ = _replace
