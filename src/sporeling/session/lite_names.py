"""MindSpore Lite has names of its own for the inputs and outputs of a MindIR model, and its users' files hold them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeVar

from sporeling.runtime.signature import Port
from sporeling.session.precision import meant_by

if TYPE_CHECKING:
    from sporeling.session import Session

T = TypeVar("T")


def lite_ports(session: Session) -> tuple[list[Port], list[Port]]:
    """The inputs and the outputs."""
    inputs, outputs = session._header.get("lite_names", ((), ()))
    return _renamed(session.inputs, inputs), _renamed(session.outputs, outputs)


def by_own_names(session: Session, given: Mapping[str, T]) -> dict[str, T]:
    """`given` is by input, under either name."""
    own = {port.name: port.name for port in session.inputs}
    names = own | {port.name: name for port, name in zip(lite_ports(session)[0], own)}
    return {names.get(meant_by(name, names) or "", name): value for name, value in given.items()}


def _renamed(ports: list[Port], names: list[str]) -> list[Port]:
    if len(set(filter(None, names))) != len(ports):
        return ports
    return [port._replace(name=name) for port, name in zip(ports, names)]
