"""Chooses a precision for each layer: as fast as can be within an error.

Each setting's gain is measured in a plan that has it everywhere, and its harm with it in one layer alone. Changes
are then taken in the order of their gain for their harm, for as long as whole plans stay within the error.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sporeling.accuracy.bench import Bench
from sporeling.accuracy.calibration import calibrate
from sporeling.accuracy.distance import largest_error, squared_error
from sporeling.accuracy.layers import Assignment, Layer, as_precision, layers_of, seconds_by_layer
from sporeling.accuracy.probe import Probe
from sporeling.backends.cpu.target import host_target
from sporeling.passes import simplify
from sporeling.runtime.program import Program
from sporeling.session.precision import Setting
from sporeling.session.wishes import has_integer_dots

Report = Callable[[str, int, int], None]

_MARGIN = 0.9  # of the error allowed: other inputs may fare a little worse than the samples
_LEAST_GAIN = 0.03  # of a layer's or the model's time; less is noise
_MOST_PROBED_SAMPLES = 3
_TIMING_SECONDS, _FEWEST_TIMED, _MOST_TIMED = 1.0, 7, 300  # for each plan


class Trial(NamedTuple):
    assignment: Assignment
    program: Program
    errors: list[float]  # on each sample


class Tuned(NamedTuple):
    assignment: Assignment
    layers: int
    seconds_before: float
    seconds_after: float
    error: float  # on the samples that were held out
    calibrated_on: int
    held_out: int


class Effect(NamedTuple):
    gain: float  # in seconds
    harm: float
    setting: Setting | None


class Tuner:
    def __init__(self, bench: Bench, max_error: float, report: Report) -> None:
        self._bench, self._max_error, self._report = bench, max_error, report
        count = len(bench.samples)
        self._held_out, self._calibration = range(0, count, 2), range(1, count, 2)
        self._report("running in float32", 0, 0)
        self._graph = simplify(bench.model.graph)
        self._layers = layers_of(self._graph)
        self._exact = Trial({}, bench.compile(), [0.0] * count)
        self._expected = [bench.outputs(self._exact.program, sample) for sample in bench.samples]

    def tune(self) -> Tuned:
        self._calibrate()
        uniform = list(self._uniform_trials())
        mixed = self._search(ranked_changes(self._effects(self._gains(uniform))))
        trials = [self._exact, *(trial for trial in (*uniform, mixed) if trial.assignment and self._is_close(trial))]
        seconds = self._timed("timing the best plans", trials, self._run_time).ravel().tolist()
        best = int(np.argmin(seconds))
        best = best if seconds[best] < seconds[0] * (1 - _LEAST_GAIN) else 0
        error = max(trials[best].errors[index] for index in self._held_out)
        counts = len(self._calibration), len(self._held_out)
        return Tuned(trials[best].assignment, len(self._layers), seconds[0], seconds[best], error, *counts)

    def _calibrate(self) -> None:
        """Matrix products measure each row while running, which costs them little and is more exact."""
        convolutions = [layer for layer in self._layers if layer.is_convolution]
        if convolutions and self._calibration:
            samples = [self._bench.samples[index] for index in self._calibration]

            def report(done: int) -> None:
                self._report("calibrating", done, len(samples))

            report(0)
            calibrate(self._bench, self._graph, convolutions, samples, report)

    def _uniform_trials(self) -> Iterator[Trial]:
        target = host_target()
        kinds = [Setting("int8"), Setting("fp16")]
        if target.is_avx and not has_integer_dots(target):
            kinds.append(Setting("int8", weight_bits=7))
        if target.computes_in_bfloat16:
            kinds.append(Setting("bf16"))
        for done, kind in enumerate(kinds):
            self._report("trying each precision everywhere", done, len(kinds))
            if assignment := {layer: setting for layer in self._layers if (setting := layer.setting(kind))}:
                yield self._trial(assignment)

    def _gains(self, uniform: Sequence[Trial]) -> dict[Layer, dict[Setting, float]]:
        before, *after = self._timed("timing the layers", [self._exact, *uniform], self._layer_times).tolist()
        gains: dict[Layer, dict[Setting, float]] = {}
        for trial, seconds in zip(uniform, after):
            for layer, old, new in zip(self._layers, before, seconds):
                if layer in trial.assignment and new < old * (1 - _LEAST_GAIN):
                    gains.setdefault(layer, {})[trial.assignment[layer]] = old - new
        return {layer: gains[layer] for layer in self._layers if layer in gains}

    def _effects(self, gains: Mapping[Layer, Mapping[Setting, float]]) -> dict[Layer, list[Effect]]:
        if not gains:
            return {}
        self._report("measuring each layer's harm", 0, len(gains))
        probe = Probe(self._bench, self._graph, {layer: list(settings) for layer, settings in gains.items()})
        probed = (self._calibration or self._held_out)[:_MOST_PROBED_SAMPLES]

        def harm(layer: Layer, setting: Setting) -> float:
            results = (probe.outputs(self._bench.samples[index], layer, setting) for index in probed)
            return sum(squared_error(result, self._expected[index]) for result, index in zip(results, probed))

        effects = {}
        for done, (layer, settings) in enumerate(gains.items()):
            self._report("measuring each layer's harm", done, len(gains))
            effects[layer] = [Effect(gain, harm(layer, setting), setting) for setting, gain in settings.items()]
        return effects

    def _search(self, changes: Sequence[tuple[Layer, Setting]]) -> Trial:
        best, fits, fails = self._exact, 0, len(changes) + 1
        count, done = len(changes), 0
        while fails - fits > 1:
            self._report("searching", done, len(changes).bit_length() + 1)
            chosen = dict(changes[:count])
            trial = self._trial({layer: chosen[layer] for layer in self._layers if layer in chosen})
            best, fits, fails = (trial, count, fails) if self._is_close(trial) else (best, fits, count)
            count, done = (fits + fails) // 2, done + 1
        return best

    def _trial(self, assignment: Assignment) -> Trial:
        program = self._bench.compile(as_precision(assignment))
        results = (self._bench.outputs(program, sample) for sample in self._bench.samples)
        return Trial(assignment, program, list(map(largest_error, results, self._expected)))

    def _is_close(self, trial: Trial) -> bool:
        return max(trial.errors) <= self._max_error * _MARGIN

    def _timed(self, doing: str, trials: Sequence[Trial], measure: Callable[[Program], list[float]]) -> np.ndarray:
        """The plans take turns, and the fastest runs count, so that other work on the machine counts for little."""
        rounds: list[list[list[float]]] = []
        end = time.perf_counter() + _TIMING_SECONDS * len(trials)
        while len(rounds) < _FEWEST_TIMED or (len(rounds) < _MOST_TIMED and time.perf_counter() < end):
            self._report(doing, min(len(rounds), _FEWEST_TIMED), _FEWEST_TIMED)
            rounds.append([measure(trial.program) for trial in trials for _ in range(2)][1::2])  # with warm caches
        return np.asarray(np.quantile(rounds, 0.1, axis=0))

    def _run_time(self, program: Program) -> list[float]:
        began = time.perf_counter()
        self._bench.run(program, self._bench.samples[0])
        return [time.perf_counter() - began]

    def _layer_times(self, program: Program) -> list[float]:
        seconds = (timing.seconds for timing in self._bench.profile(program, self._bench.samples[0]))
        return list(seconds_by_layer(self._layers, zip(program.steps, seconds)).values())


def ranked_changes(effects: Mapping[Layer, Sequence[Effect]]) -> list[tuple[Layer, Setting]]:
    """The least harm for its gain first. A layer may come again, with a setting that is faster and less exact."""
    changes = []
    for layer, options in effects.items():
        path = [Effect(0, 0, None)]
        while faster := [option for option in options if option.gain > path[-1].gain and math.isfinite(option.harm)]:
            path.append(min(faster, key=lambda option: _price(path[-1], option)))
        changes += [(_price(old, new), layer, new.setting) for old, new in pairwise(path) if new.setting]
    return [(layer, setting) for _, layer, setting in sorted(changes, key=lambda change: change[0])]


def _price(old: Effect, new: Effect) -> float:
    return (new.harm - old.harm) / (new.gain - old.gain)
