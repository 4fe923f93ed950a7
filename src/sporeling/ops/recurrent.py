"""LSTM, GRU and plain recurrent cells. Gates are in ONNX's order: i, o, f, c for an LSTM and z, r, h for a GRU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sporeling.errors import RunError
from sporeling.graph import Array, Dim, Op, TensorType
from sporeling.ops.formulas import FORMULAS
from sporeling.ops.numpy_math import NumpyMath, widen
from sporeling.ops.shapes import expect_float, expect_same_dtype

Cell = Literal["lstm", "gru", "rnn"]

GATES = {"lstm": 4, "gru": 3, "rnn": 1}

# Each function, and the defaults of as many of alpha and beta as it takes.
ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    **{name: (FORMULAS[name].compute, ()) for name in ("relu", "tanh", "sigmoid", "softplus")},
    "softsign": (lambda m, x: x / (1 + m.abs(x)), ()),
    "leakyrelu": (FORMULAS["leaky_relu"].compute, (0.01,)),
    "elu": (FORMULAS["elu"].compute, (1.0,)),
    "thresholdedrelu": (lambda m, x, alpha: m.where(x > alpha, x, m.like(x, 0)), (1.0,)),
    "hardsigmoid": (FORMULAS["hard_sigmoid"].compute, (0.2, 0.5)),
    "affine": (lambda m, x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda m, x, alpha, beta: m.tanh(x * beta) * alpha, (1.0, 1.0)),
}


@dataclass(frozen=True)
class Activation:
    name: str
    parameters: tuple[float, ...] = ()

    def __call__(self, m: Any, x: Any) -> Any:
        return ACTIVATIONS[self.name][0](m, x, *(m.like(x, number) for number in self.parameters))


@dataclass(frozen=True)
class Recurrent(Op):
    """One direction of a layer: `(x, weights, lengths, extra, h[, c])` gives `y [T, N, H]`, the last `h` [and `c`].

    `x [T, N, gates * H]` is the input's share of the gates, with the biases. `weights [H, gates * H]` multiply
    `h [N, H]`. Row n stops after `lengths[n]` steps (int64), and its later `y` are 0. `extra [3, H]` holds an LSTM's
    peepholes; `extra [1, H]` the bias that a GRU adds before its reset gate; otherwise it is `[0, H]`.
    """

    cell: Cell
    activations: tuple[Activation, ...]
    reverse: bool = False
    clip: float | None = None
    linear_before_reset: bool = False
    input_forget: bool = False
    folds = False

    @property
    def kind(self) -> str:
        return self.cell.upper()

    def infer(self, x: TensorType, weights: TensorType, *rest: TensorType) -> tuple[TensorType, ...]:
        _, extra, *states = rest
        expect_float(x)
        expect_same_dtype(x, weights, extra, *states)
        state = x.with_shape((x.shape[1], weights.shape[0]))
        return (x.with_dim(2, weights.shape[0]), *(state for _ in states))

    def flops(self, x: TensorType, weights: TensorType, *rest: TensorType) -> Dim:
        return 2 * x.size * weights.shape[0]

    # The cells, over the namespace `m` of elementwise formulas

    def gate(self, m: Any, activation: int, total: Any) -> Any:
        if self.clip is not None:
            total = FORMULAS["clip"].compute(m, total, m.like(total, -self.clip), m.like(total, self.clip))
        return self.activations[activation](m, total)

    def lstm(self, m: Any, totals: Sequence[Any], c: Any, peepholes: Sequence[Any]) -> tuple[Any, Any]:
        """The next h and c."""

        def peeping(gate: int, c: Any) -> Any:
            return self.gate(m, 0, totals[gate] + peepholes[gate] * c if len(peepholes) else totals[gate])

        admit = peeping(0, c)
        c = (1 - admit if self.input_forget else peeping(2, c)) * c + admit * self.gate(m, 1, totals[3])
        return peeping(1, c) * self.activations[2](m, c), c

    def gru(self, m: Any, update: Any, candidate: Any, h: Any) -> Any:
        """The next h, from the totals of the first and the last gate."""
        keep = self.gate(m, 0, update)
        return (1 - keep) * self.gate(m, 1, candidate) + keep * h

    def reference(self, x: Array, weights: Array, lengths: Array, extra: Array, *initial: Array) -> tuple[Array, ...]:
        if (wrong := lengths[(lengths < 0) | (lengths > len(x))]).size:
            raise RunError(f"the sequence length {wrong[0]} is out of range for {len(x)} steps")
        states = [widen(state) for state in initial]
        y = np.zeros((len(x), *states[0].shape), x.dtype)
        for step in reversed(range(len(x))) if self.reverse else range(len(x)):
            running = (step < lengths)[:, None]
            stepped = self._step(widen(x[step]), widen(weights), widen(extra), *states)
            states = [np.where(running, new, old) for new, old in zip(stepped, states)]
            y[step] = np.where(running, states[0], 0)
        return (y, *(state.astype(x.dtype) for state in states))

    def _step(self, x: Array, weights: Array, extra: Any, h: Array, *c: Array) -> Sequence[Array]:
        m = NumpyMath
        if self.cell == "rnn":
            return [self.gate(m, 0, x + h @ weights)]
        if self.cell == "lstm":
            return self.lstm(m, np.split(x + h @ weights, 4, 1), c[0], extra)
        (xz, xr, xh), (wz, wr, wh) = np.split(x, 3, 1), np.split(weights, 3, 1)
        reset = self.gate(m, 0, xr + h @ wr)
        recalled = reset * (h @ wh + extra[0]) if self.linear_before_reset else (reset * h) @ wh
        return [self.gru(m, xz + h @ wz, xh + recalled, h)]
