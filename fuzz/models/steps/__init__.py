"""The steps by which a model grows, one family to a file. Each takes the grower and a tensor."""

from fuzz.models.steps import (  # noqa: F401  (importing them registers them)
    attention,
    control,
    elementwise,
    formulas,
    idioms,
    indexing,
    movement,
    products,
    quantised,
    reductions,
    windows,
)
