"""A kernel of the user's that is machine code: the driver calls it directly."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sporeling.backends.cpu.driver import launches, values
from sporeling.backends.cpu.driver.body import Body, handles
from sporeling.backends.cpu.driver.frame import WEIGHTS, Place
from sporeling.backends.cpu.driver.values import Held
from sporeling.backends.cpu.ir import system
from sporeling.backends.lowering.views import Buffer
from sporeling.graph import Node
from sporeling.graph.types import INT32, INT64
from sporeling.ops.custom import NativeCustom


@handles(NativeCustom)
def _call(body: Body, op: NativeCustom, node: Node, inputs: Sequence[Held]) -> list[Place]:
    w, f, frame = body.w, body.w.f, body.w.frame
    w.poll()
    results = []
    for type_ in op.types:
        size = frame.dim(values.byte_size(type_))
        slot = frame.keep(w.allocate(size))
        system.zero_bytes(frame[slot], size)
        results.append(Held(type_, Place(slot, 0, slot)))
    tensors = [*inputs, *results]
    sizes = [values.sizes_of(w, held) for held in tensors]
    tables = []
    for words in ([values.address(w, held) for held in tensors], [x for row in sizes for x in (len(row), *row)]):
        tables.append(f.stack(len(words), INT64))
        for position, word in enumerate(words):
            system.put(tables[-1], position, word)  # type: ignore[arg-type]
    text = np.frombuffer(op.attribute_text + b"\0", np.uint8)
    attributes = frame.address(Place(WEIGHTS, w.weights.offset_of(Buffer(text.nbytes, text))))
    w.kept.append(op)
    with launches.in_python(w.state):  # in the caller's floating-point mode
        answer = system.call_address(f.index(op.kernel.address or 0), *tables, attributes, has_result=True)
    status = answer.to(INT32).to(INT64)
    w.fail_if(status.ne(0), w.complaint(node, "its kernel failed with status {0}"), status)
    return [held.place for held in results]
