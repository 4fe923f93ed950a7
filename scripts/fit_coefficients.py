"""Fits the float32 approximations of the CPU back end, and writes `backends/cpu/numerics/coefficients.py`."""

import math
from pathlib import Path

import numpy as np
from numpy.polynomial.polynomial import polyval, polyvander

DESTINATION = Path(__file__).parent.parent / "src/sporeling/backends/cpu/numerics/coefficients.py"
HEADER = '"""Written by scripts/fit_coefficients.py. Coefficients run from the constant term up."""\n'
HALF_LN2 = 0.3466


def points(low, high, count=4000):
    return (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(count) + 0.5) / count)


def fit(t, wanted, scale, above, below=0):
    """P and Q of the degrees `above` and `below`, with Q(0) = 1, for the least largest `(P / Q - wanted) * scale`.

    Lawson's method: least squares, again and again, with more weight where the error is large.
    """
    columns = np.hstack([polyvander(t, above), -wanted[:, None] * polyvander(t, below)[:, 1:]])
    weights, denominator = np.ones_like(t), np.ones_like(t)
    for _ in range(200):
        rows = np.sqrt(weights) * np.abs(scale / denominator)
        norms = np.linalg.norm(columns * rows[:, None], axis=0)
        solution = np.linalg.lstsq(columns * rows[:, None] / norms, wanted * rows)[0] / norms
        p, q = solution[: above + 1], np.r_[1, solution[above + 1 :]]
        denominator = polyval(t, q)
        weights *= np.abs((polyval(t, p) / denominator - wanted) * scale) + 1e-30
        weights /= weights.sum()
    return p, q


def horner(t, coefficients, fused):
    """As the generated code rounds."""
    total = np.full_like(t, coefficients[-1])
    for coefficient in np.float32(coefficients[-2::-1]):
        total = (total * (np.float64(t) if fused else t) + coefficient).astype(np.float32)
    return total


def saturating(name, function, reach, degree):
    """An odd function that tends to 1, as x P(x^2) / Q(x^2), and the least x at which that rounds to exactly 1."""
    x = points(0, reach)
    p, q = fit(x * x, function(x) / x, x / function(x), degree, degree)
    near = np.arange(*np.float32([reach / 2, reach * 1.1]).view(np.int32), dtype=np.int32).view(np.float32)
    limits = []
    for fused in (False, True):
        values = near * horner(near * near, p, fused) / horner(near * near, q, fused)
        first = np.argmax(values >= 1)
        assert values[first] == 1
        limits.append(near[first])
    return {f"{name}_ABOVE": p, f"{name}_BELOW": q, f"{name}_LIMITS": limits}


def tables():
    r, f, angle = points(-HALF_LN2, HALF_LN2), points(math.sqrt(0.5) - 1, math.sqrt(2) - 1), points(0.01, 1.5708)
    return {
        "EXP": fit(r, np.expm1(r) / r, r / np.exp(r), 4)[0],
        "EXPM1": fit(r, (np.expm1(r) - r) / r**2, r**2 / np.expm1(r), 4)[0],
        "LOG": fit(f, (np.log1p(f) - f) / f**2, f**2 / np.log1p(f), 7)[0],
        "SIN": fit(angle**2, (np.sin(angle) - angle) / angle**3, angle**3 / np.sin(angle), 3)[0],
        **saturating("TANH", np.tanh, 8.5, 4),
        **saturating("ERF", np.vectorize(math.erf), 3.85, 5),
    }


if __name__ == "__main__":
    lines = [f"{name} = ({', '.join(map(str, np.float32(numbers)))})" for name, numbers in tables().items()]
    DESTINATION.write_text("\n".join([HEADER, *lines, ""]))
