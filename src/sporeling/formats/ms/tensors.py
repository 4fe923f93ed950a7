"""The tensors of an `.ms` file, and what their quantisation parameters mean to each node."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from sporeling.errors import ModelError
from sporeling.formats.external import ExternalFiles
from sporeling.formats.ms.program import Port
from sporeling.formats.ms.schema import DTYPES, ENUMS, TENSOR_LIST, Record, dtype_of
from sporeling.formats.ms.weights import Levels, decode
from sporeling.formats.weights import StoredWeights
from sporeling.graph import Array, DType
from sporeling.graph.types import FLOAT32, INT32

# Only these have an int32 input that stands for real numbers: the bias, from the third input on.
_BIASED = ("Conv2DFusion", "Conv2dTransposeFusion", "FullConnection", "MatMulFusion", "LayerNormFusion", "ScaleFusion")


class Tensor:
    def __init__(self, index: int, record: Record, external: ExternalFiles, weights: StoredWeights) -> None:
        self.index, self.record, self.external = index, record, external
        self._weights = weights
        self.type_id: int = record["dataType"]
        self.dtype = DTYPES.get(self.type_id)

    @cached_property
    def name(self) -> str:
        return str(self.record["name"])

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.record["dims"].tolist())

    @property
    def is_stored(self) -> bool:
        """Whether it has a value if no node gives it one."""
        return self.type_id != TENSOR_LIST and (
            len(self.record["data"]) > 0 or len(self.record["externalData"]) > 0 or 0 in self.shape
        )

    def port(self, fallback: str) -> Port:
        return Port(self.name or fallback, self.dtype, self.shape if self.record.has("dims") else None)

    @cached_property
    def levels(self) -> Levels | None:
        if self.dtype is None or self.dtype.kind not in "iu" or not self.record.has("quantParams"):
            return None
        names = ("scale", "zeroPoint", "varCorr", "meanCorr", "numBits")
        columns = [self.record.column("quantParams", name) for name in names]
        return Levels.corrected(*columns) if len(columns[0]) else None

    @cached_property
    def array(self) -> Array:
        return self._weights[self] if self in self._weights else self._stored()

    def declare(self) -> None:
        """As a weight, which a user may replace."""
        self._weights.declare(self, self.name or f"tensor_{self.index}", self._stored)

    def _stored(self) -> Array:
        try:
            return self._decode()
        except ModelError as error:
            raise ModelError(f"tensor {self.name or self.index!r}: {error}") from error

    def _decode(self) -> Array:
        record, data = self.record, self.record["data"]
        for part in record["externalData"][:1]:
            length = part["length"] if part["length"] >= 0 else None
            data = np.frombuffer(self.external.read(part["location"], part["offset"], length), np.uint8)
        scheme = ENUMS["WeightQuantCompressType"].get(record["weightQuantCompressType"])
        if scheme is None:
            raise ModelError(f"compression {record['weightQuantCompressType']} is unknown")
        dtype = INT32 if self.dtype is None and 0 in self.shape else dtype_of(self.type_id)
        array = decode(data, dtype, self.shape, "HUFFMAN" if record["enableHuffmanCode"] else scheme, self.levels)
        clusters = record["quantClusters"]
        if not len(clusters) or array.dtype != np.int8:
            return array
        places = array.astype(np.int16) + 128
        if places.max(initial=0) >= len(clusters):
            raise ModelError(f"it refers to cluster {places.max()} of {len(clusters)}")
        return np.asarray(clusters[places])

    def is_quantized(self, kind: str, position: int) -> bool:
        """Whether this tensor, as that input of a primitive, stands for real numbers."""
        if self.levels is None or self.dtype is None or kind == "Cast":
            return False
        compressed = self.record["weightQuantCompressType"] != 0
        return self.dtype.itemsize <= 2 or compressed or (kind in _BIASED and position >= 2)

    @property
    def list_dtype(self) -> DType:
        """The element type that the header of an empty TensorList names, if it does."""
        return DTYPES.get(int.from_bytes(self.record["data"][:4].tobytes(), "little"), FLOAT32)
