"""Finds the nodes that a session's precision names, and says in the plan why some stayed in float32."""

from __future__ import annotations

from collections.abc import Callable
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import islice
from typing import TYPE_CHECKING

from sporeling.errors import InputError
from sporeling.graph import Graph, Node
from sporeling.passes.precision import Choice, Wishes
from sporeling.runtime.program import OWN_DEVICES, Step
from sporeling.schedule import Choices
from sporeling.schedule.backend import is_own
from sporeling.session.precision import Precision, meant_by
from sporeling.session.source import ModelSource

if TYPE_CHECKING:
    from sporeling.backends.cpu.target import Target

_NAMES_SHOWN = 3


def check_fit(precision: Precision, source: ModelSource, graph: Graph) -> None:
    if precision.model_hash and (digest := source.sha256()) != precision.model_hash:
        raise InputError(
            f"the precision plan was made for another model: its model_sha256 is {precision.model_hash[:12]}..., "
            f"and this model's is {digest[:12]}...; run `sporeling tune` on this one"
        )
    names = _names(graph) if precision.nodes else {}
    for pattern, _ in precision.nodes:
        if pattern not in names and not any(fnmatchcase(name, pattern) for name in names):
            nearest = [name for name in names if pattern.strip("*").lower() in name.lower()][:_NAMES_SHOWN]
            nearest = get_close_matches(pattern, names) or nearest or get_close_matches(pattern, names, cutoff=0)
            raise InputError(
                f"precision is given for {pattern!r}, but no node that does any work has this name"
                + (f"; the nearest are {', '.join(map(repr, nearest))}" if nearest else "")
            )


class NodePrecisions:
    """A whole name wins over patterns, and a later pattern over an earlier one."""

    def __init__(self, precision: Precision, graph: Graph) -> None:
        self._default = Choice(precision.default)
        given = {key: Choice(word, True, bits, limits) for key, (word, bits, limits) in precision.nodes}
        names = _names(graph) if given or precision.hints else {}
        patterns = [key for key in given if key not in names]
        self._chosen = {meant_by(key, names) or key: Choice(word, True) for key, word in precision.hints}
        self._chosen |= {name: given[key] for key in patterns for name in names if fnmatchcase(name, key)} | given
        self._refusals: dict[str, str] = {}

    def of(self, name: str) -> Choice:
        return self._chosen.get(name, self._default)

    def wishes(self, choices: Choices) -> Wishes:
        """Other devices have the session's precision as an option of their own, and get their nodes as they are."""

        def choose(node: Node) -> Choice:
            choice = self.of(node.name)
            return choice if choice.is_firm or choice.precision == "fp32" or _is_ours(node, choices) else Choice("fp32")

        return wishes_for(getattr(choices.cpu, "target", None), choose, self._refusals)

    def explain(self, step: Step) -> Step:
        wanted = self.of(step.name).precision
        if step.reason or step.precision != "fp32" or wanted == "fp32" or step.device not in OWN_DEVICES:
            return step
        has_product = any(kind.endswith(("MatMul", "Conv", "ConvTranspose")) for kind in step.ops)
        refusal = self._refusals.get(step.name) if has_product else None
        return step._replace(reason=refusal or f"not {wanted}: there is no such kernel for {step.ops[0]}")


def wishes_for(target: Target | None, choose: Callable[[Node], Choice], refusals: dict[str, str]) -> Wishes:
    return Wishes(choose, has_integer_dots(target), refusals, target is not None and "fullfp16" in target.extensions)


def has_integer_dots(target: Target | None) -> bool:
    return target is not None and not target.extensions.isdisjoint(("avxvnni", "avx512vnni", "dotprod", "i8mm"))


def _is_ours(node: Node, choices: Choices) -> bool:
    pinned = [choices.pins[node.name].backend] if node.name in choices.pins else []
    takers = (each for each in (*pinned, *choices.backends) if is_own(each) or each.decline(node) is None)
    return any(map(is_own, islice(takers, 1)))


def _names(graph: Graph) -> dict[str, None]:
    return dict.fromkeys(node.name for node in graph.walk())
