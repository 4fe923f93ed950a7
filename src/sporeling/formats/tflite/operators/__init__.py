"""The rows of the table. Importing a family adds them."""

from sporeling.formats.tflite.operators import (  # noqa: F401
    arithmetic,
    control,
    detection,
    indexing,
    landmarks,
    movement,
    network,
    random,
    recurrent,
    stablehlo,
    text,
    unpooling,
)
