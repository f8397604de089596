"""The many inputs of one direction of a fused LSTM, by name."""

from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.codegen.graph import Tensor
from opkiln.codegen.importers.layer import Layer
from opkiln.codegen.ops.base import require

_GATES = ("input", "forget", "cell", "output")


@dataclass(frozen=True)
class LstmInputs:
    """Each mapping is by gate. Without an input gate, a cell admits as much as it forgets."""

    weights: dict[str, Tensor]
    recurrent: dict[str, Tensor]
    peepholes: dict[str, Tensor]
    biases: dict[str, Tensor]
    norms: dict[str, Tensor]
    projection: Tensor | None
    projection_bias: Tensor | None
    output_state: Tensor
    cell_state: Tensor

    @classmethod
    def of(cls, operands: Sequence[Tensor | None]) -> "LstmInputs":
        """From those after the sequence."""

        def by_gate(start: int, gates: Sequence[str] = _GATES) -> dict[str, Tensor]:
            return {gate: x for gate, x in zip(gates, operands[start:], strict=False) if x and x.size}

        weights, recurrent, biases, norms = map(by_gate, (0, 4, 11, 19))
        projection, projection_bias, h, c = (x if x and x.size else None for x in operands[15:19])
        is_whole = weights.keys() == recurrent.keys() == biases.keys() >= set(_GATES[1:])
        require(is_whole and (not norms or norms.keys() == weights.keys()), "it lacks some gate's weights")
        if not (h and c):
            raise ValueError("it has no state")
        peepholes = by_gate(8, ("input", "forget", "output"))
        return cls(weights, recurrent, peepholes, biases, norms, projection, projection_bias, h, c)

    def by_gate(self, layer: Layer, joined: Tensor) -> dict[str, Tensor]:
        """The parts of a product with all gates' weights."""
        parts = layer.split(joined, joined.rank - 1, [w.shape[0] for w in self.weights.values()])
        return dict(zip(self.weights, parts, strict=True))

    def states(self, layer: Layer, sequence: Tensor) -> list[Tensor]:
        cells, outputs = self.recurrent["output"].shape
        batch = sequence.shape[1]
        return [layer.reshape(self.output_state, (batch, outputs)), layer.reshape(self.cell_state, (batch, cells))]
