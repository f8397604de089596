"""Under --precision, a CPU's products read narrow floats, which the kernel before them stores."""

from dataclasses import replace

import numpy as np

from opkiln.codegen.graph import Node, Rewrite, Tensor, constant
from opkiln.codegen.lowering.segments import ToSegments
from opkiln.codegen.lowering.winograd import ToTiles
from opkiln.codegen.ops.arithmetic import Cast, ToBfloat16
from opkiln.codegen.ops.movement import Pad
from opkiln.codegen.ops.products import Conv, MatMul
from opkiln.schedules.dtypes import DType
from opkiln.schedules.encodings import EncodedArray

_RUN = 8  # every machine's step divides a multiple of it, so none reads past a row
_LEAST_COLUMNS = 16  # with fewer, converting the rows costs what the product saves


class NarrowFloats:
    """A rule for bare products. It converts each tensor once."""

    def __init__(self, precision: str) -> None:
        self.precision, self.dtype = precision, DType.float16 if precision == "f16" else DType.bfloat16
        self._narrow: dict[Tensor, Tensor] = {}

    def __call__(self, graph: Rewrite, node: Node) -> Tensor | None:
        if not isinstance(op := node.op, Conv | MatMul):
            return None
        x, w = node.inputs
        if not (x.dtype == w.dtype == "float32" and w.data is not None and (isinstance(op, Conv) or w.rank == 2)):
            return None
        if graph.producer(x, ToTiles | ToSegments):  # Winograd's transforms would magnify the rounding
            return None
        if isinstance(w.data, EncodedArray) and w.data.scaling:  # they are narrower already
            return None
        columns = w.shape[op.outputs_axis] // (op.groups if isinstance(op, Conv) else 1)
        with np.errstate(over="ignore"):
            weights = np.asarray(w.data).astype(self.dtype.numpy)
        if w.shape[op.inputs_axis] % _RUN or columns < _LEAST_COLUMNS or not np.isfinite(weights).all():
            return None
        op = replace(op, precision=self.precision)
        return graph.add(op, self._converted(graph, x), constant(weights, name=w.name), like=node.output)

    def _converted(self, graph: Rewrite, x: Tensor) -> Tensor:
        if x not in self._narrow:
            pad = graph.producer(x, Pad)
            if pad and isinstance(pad.op, Pad) and pad.op.value == 0:
                self._narrow[x] = graph.add(pad.op, self._converted(graph, pad.inputs[0]))
            else:
                self._narrow[x] = graph.add(Cast(self.dtype) if self.precision == "f16" else ToBfloat16(), x)
        return self._narrow[x]
