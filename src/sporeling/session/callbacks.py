"""Calls a run's `before` and `after`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from sporeling.errors import InputError, RunError
from sporeling.runtime.program import Step

Callback = Callable[[Step, dict[str, Any]], Any]


class Watcher:
    def __init__(self, before: Any, after: Any) -> None:
        for name, callback in (("before", before), ("after", after)):
            if callback is not None and not callable(callback):
                raise InputError(f"{name} must be a function of a step and its tensors, got {type(callback).__name__}")
        self._callbacks = before, after
        self.has_raised = False
        self._steps: dict[tuple[str, tuple[str, ...]], Step] = {}

    def follow(self, steps: tuple[Step, ...]) -> None:
        self._steps = {(step.name, step.ops): step for step in steps}

    def __call__(self, is_after: bool, name: str, kinds: tuple[str, ...], tensors: dict[str, Any]) -> None:
        if (callback := self._callbacks[is_after]) is None:
            return
        try:
            answer = callback(self._step(name, kinds), tensors)
        except BaseException:
            self.has_raised = True
            raise
        if answer is False or answer is np.False_:
            raise RunError(f"a callback stopped the run {'after' if is_after else 'before'} step {name!r}")

    def _step(self, name: str, kinds: tuple[str, ...]) -> Step:
        """The plan lists a device inside a loop by its own steps, of which the first stands for all."""
        found = self._steps.get((name, kinds)) or next((s for s in self._steps.values() if s.name == name), None)
        return found or Step(name, kinds, "cpu", "fp32")
