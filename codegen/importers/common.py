"""What every importer needs: checks on the file, folded constants and sizes, and a list of blockers."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from opkiln.codegen.graph import MAX_FOLDED_BYTES, Graph, Node, Quant, Tensor, constant, folded, is_known, kept_narrow
from opkiln.codegen.importers.dimensions import Dimensions
from opkiln.codegen.importers.input_shapes import identifiers
from opkiln.codegen.importers.measuring import Measurer
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.importers.shape_tensors import MOST_SIZES, Computed, Tabulated, followed, is_size
from opkiln.codegen.ops.arithmetic import Cast
from opkiln.codegen.ops.base import Op, Unequal
from opkiln.codegen.ops.control import Control, Restated, nested_nodes
from opkiln.codegen.ops.movement import Broadcast
from opkiln.codegen.ops.products import Product
from opkiln.codegen.ops.quantized import Dequantize
from opkiln.codegen.ops.run_time_sizes import size_tensor, with_reported_sizes
from opkiln.errors import Blocker, Error, InvalidArgument, UnsupportedModel
from opkiln.schedules.limits import Limit
from opkiln.schedules.sizes import (
    MAX_ELEMENTS,
    NeedsFixedSize,
    Shape,
    Size,
    dimensions_in,
    is_open,
    most,
    require_fixed,
)

MAX_FILE_BYTES = 2 * 2**30
MAX_NODES = 100_000
CHECK_THE_SHAPES = "check the input shapes, or export the model again"  # for a layer that its inputs do not fit

# What is most often saved in a model's place, by its first bytes.
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer, not the model; fetch the model with 'git lfs pull'",
    b"<!doctype": "a web page, not a model; download the raw file",
    b"<html": "a web page, not a model; download the raw file",
    b"pk\x03\x04": "a zip archive (or a PyTorch or Keras file); unpack it, or export the model to ONNX or TFLite",
    b"\x1f\x8b": "a gzip archive; unpack it first",
    b"\x89hdf": "a Keras HDF5 file; convert it to TFLite or ONNX first",
}


def read_model_file(path: Path) -> bytes:
    """The bytes of a file that may be a model of the format that its suffix names."""
    try:
        size = path.stat().st_size
        if size > MAX_FILE_BYTES:
            raise Error(f"{path} has {size:,} bytes, and the limit for a model file is 2 GiB; split or quantize it")
        content = path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}; give the path of a model file") from None
    if not content:
        raise Error(f"{path} is empty; export or download the model again")
    for start, description in _LOOKALIKES.items():
        if content[:64].lstrip().lower().startswith(start) and not is_tflite(content):
            raise Error(f"{path} is {description}")
    if is_tflite(content) and path.suffix.lower() == ".onnx":
        raise Error(f"{path} is a TFLite model, not an ONNX model; rename it to end in .tflite")
    return content


def is_tflite(content: bytes) -> bool:
    return content[4:8] == b"TFL3"


def check_node_count(model: str, count: int) -> None:
    if count > MAX_NODES:
        raise Error(f"{model} has {count:,} nodes, and the limit is {MAX_NODES:,}; split it into smaller models")


class Unsupported(Exception):
    """Raised while one node is translated. It becomes that node's blocker."""

    def __init__(self, reason: str, remedy: str = "rewrite or remove this layer and export the model again") -> None:
        super().__init__(reason, remedy)
        self.reason, self.remedy = reason, remedy


class AfterBlocker(Exception):
    """A node reads what a blocked node would have made. That is no blocker of its own."""


@dataclass(eq=False)
class ImportedGraph(Graph):
    weight_only: tuple[str, ...] = ()  # the layers that multiply floats by weights that the file stores quantized


class GraphBuilder(Graph):
    """The graph that an importer adds to. A node whose output is known already becomes a constant."""

    def __init__(self, model: str, dimensions: Dimensions) -> None:
        super().__init__()
        self.model, self.dimensions = model, dimensions
        self.names = dimensions.names  # that no further dimension may have
        self.blockers: list[Blocker] = []
        self.refused: set[Hashable] = set()  # what the main graph's layers with a blocker write, in the file's terms
        self.enclosing: list[list[Node]] = []  # the nodes of each graph around the body that is being added to
        self.passes: list[Size] = []  # the counter of each loop around it
        self._dequantized: dict[int, Tensor] = {}  # by the id of the data, which outlasts a tensor's renaming

    @property
    def request(self) -> SizeRequest:
        return self.dimensions.request

    def add(self, op: Op, *inputs: Tensor, name: str = "", like: Tensor | None = None) -> Tensor:
        try:
            output = super().add(op, *inputs, name=name, like=like)
        except Unequal as unequal:
            return self.add(op, *self._matched(inputs, unequal), name=name, like=like)
        self._require_limits(self.nodes[-1])
        if not output.size and is_open(*output.shape):
            return self.empty(self.nodes.pop().output)
        if not is_known(self.nodes[-1]):
            elements = followed(self.nodes[-1])
            return output if elements is None else self._holding(elements)
        node = self.nodes.pop()
        if not (narrow := kept_narrow(node)):
            check_folded_size(output.nbytes)
        output = narrow or folded(node)
        if isinstance(op, Dequantize) or any(id(tensor.data) in self._dequantized for tensor in inputs):
            self._dequantized[id(output.data)] = output
        return output

    def quantized_weights(self, values: np.ndarray, name: str) -> Tensor:
        """A float32 constant that the file stores quantized."""
        weights = constant(values, "float32", name)
        self._dequantized[id(weights.data)] = weights
        return weights

    def _matched(self, inputs: Sequence[Tensor], unequal: Unequal) -> list[Tensor]:
        """With one expression for two sizes that must be equal."""
        pair = unequal.wanted, unequal.found
        held = [size for size in pair if is_open(size) and any(size in x.shape for x in inputs)]
        if not held:
            raise unequal
        self.dimensions.equate(*pair, str(unequal))
        old = max(reversed(held), key=lambda size: len(str(size)))
        new = pair[old == pair[0]]
        return [self.restated(x, tuple(new if extent == old else extent for extent in x.shape)) for x in inputs]

    def empty(self, x: Tensor) -> Tensor:
        """In place of a tensor that never has an element, so that nothing is computed for it."""
        if not is_open(*x.shape):
            return replace(x, data=np.zeros(x.shape, x.dtype))
        return super().add(Broadcast(x.shape), constant(0, x.dtype, quant=x.quant), like=x)

    def restated(self, x: Tensor, shape: Shape) -> Tensor:
        """In a shape that is known to have the same values."""
        return x if shape == x.shape else self.add(Restated(shape), x)

    def _require_limits(self, node: Node) -> None:
        y = node.output
        if not is_open(*y.shape) and not any(is_open(*x.shape) for x in node.inputs):
            return
        check_bounded(y)
        varying = [x for x in node.inputs if x.data is None]
        if y.size and varying and not any(x.size for x in varying) and not isinstance(node.op, Control):
            require_fixed("where a result is made from an empty tensor", *varying[0].shape)
        for limit in (*node.op.limits(node), *(Limit("the length of an axis", size) for size in y.shape)):
            self.require(limit)

    def require(self, limit: Limit) -> None:
        self.dimensions.require(replace(limit, what=f"{limit.what} in {self.layer!r}"))

    def _holding(self, elements: np.ndarray) -> Tensor:
        """The latest node's output with what is known of its elements. Sizes alone need none of its inputs."""
        y = self.nodes[-1].output
        if y.dtype.is_float and all(isinstance(each, int | float) for each in elements.flat):
            return replace(self.nodes.pop().output, data=elements.astype(y.dtype))
        if all(map(is_size, elements.flat)):
            self.nodes.pop()
            return self.shape_tensor(elements, y.dtype)
        own = [Computed(y, index) if each is None else each for index, each in enumerate(elements.flat)]
        if all(isinstance(each, Computed) and each.tensor is y for each in own):
            return y
        return self._annotated(np.array(own, object).reshape(y.shape))

    def _annotated(self, elements: np.ndarray) -> Tensor:
        node, sizes = self.nodes[-1], elements.copy()
        y = replace(node.output, sizes=sizes)
        for index, each in enumerate(elements.flat):
            if isinstance(each, Computed) and each.tensor is node.output:
                sizes.flat[index] = Computed(y, index)
        self.nodes[-1] = replace(node, output=y)
        return y

    def shape_tensor(self, sizes: Size | Sequence[Size] | np.ndarray, dtype: str) -> Tensor:
        """One size or several as a tensor, which shape arithmetic can look into."""
        elements = np.asarray(sizes, object)
        y = size_tensor(self, elements, dtype)
        return y if y.data is not None else self._annotated(elements)

    def sizes_in(self, x: Tensor, role: str) -> list[Any]:
        """The elements of an input that gives sizes, such as a shape or a slice's ends, as numbers or open sizes."""
        if x.data is not None or is_open(*x.shape) or x.size > MOST_SIZES:
            return constant_value(x, role).ravel().tolist()
        measurer = Measurer(self)
        if x.dtype.is_float and any(measurer.known(x, index) is None for index in range(x.size)):
            return constant_value(x, role).ravel().tolist()
        return [measurer.size(x, index) for index in range(x.size)]

    def data_limit(self, what: str) -> int:
        if (limit := self.request.data_limit) is None:
            raise Unsupported(f"{what} depends on the data, and has no bound", "give one with --data-limit N")
        return limit

    def new_name(self, text: str) -> str:
        """An identifier that no other dimension, input or output has."""
        word = identifiers([text])[text]
        names = (f"{word}_{number}" if number > 1 else word for number in count(1))
        self.names.add(name := next(each for each in names if each not in self.names))
        return name

    def labelled(self, x: Tensor, quant: Quant | None) -> Tensor:
        """The same stored numbers with another scale and zero point, or with none."""
        if x.quant == quant:
            return x
        if x.data is not None:
            return replace(x, quant=quant)
        return self.add(Cast(x.dtype), x, like=replace(x, quant=quant))

    @contextmanager
    def translating(self, op: str, node: str) -> Iterator[None]:
        """Names the nodes that are added inside, and turns a refusal into a blocker so that importing goes on."""
        self.layer = node
        try:
            yield
        except AfterBlocker:
            pass
        except (Unsupported, NeedsFixedSize) as refusal:
            self.blockers.append(Blocker(op, node, refusal.reason, refusal.remedy))
        except InvalidArgument as error:
            self.blockers.append(Blocker(op, node, str(error), CHECK_THE_SHAPES))

    @contextmanager
    def inside(self, body: Graph) -> Iterator[None]:
        """Nodes and measured sizes go to the body of a loop or branch."""
        outer = self.nodes, self.outputs, self.layer
        self.enclosing.append(self.nodes)
        self.nodes, self.outputs = body.nodes, body.outputs
        try:
            yield
        finally:
            self.enclosing.pop()
            self.nodes, self.outputs, self.layer = outer

    def named(self, first_node: int, results: Mapping[Tensor, str]) -> dict[Tensor, Tensor]:
        """Gives the model's own names, by which `verify` matches a peer's tensors, to what the latest nodes made.

        A result that was merely passed through keeps its own.
        """
        latest = self.nodes[first_node:]
        made = {node.output for node in latest}
        new = {x: replace(x, name=name) if x in made or x.data is not None else x for x, name in results.items()}
        self.nodes[first_node:] = [
            replace(node, inputs=tuple(new.get(x, x) for x in node.inputs), output=new.get(node.output, node.output))
            for node in latest
        ]
        return new

    def finished(self, advice: Callable[[], str] = str) -> ImportedGraph:
        """The graph of what the outputs need, or `UnsupportedModel` with every blocker and the advice."""
        for x in self.inputs:
            with self.translating("input", x.name):
                check_bounded(x)
        if self.blockers:
            raise UnsupportedModel(self.model, self.blockers, advice())
        pruned = self.pruned()
        products = (
            node for node in nested_nodes(pruned) if isinstance(node.op, Product) and node.inputs[0].quant is None
        )
        weight_only = tuple(node.name for node in products if id(node.inputs[1].data) in self._dequantized)
        return ImportedGraph(self.inputs, with_reported_sizes(self), pruned.nodes, weight_only=weight_only)


def check_bounded(x: Tensor) -> None:
    if most(x.size) > MAX_ELEMENTS:
        names = " or ".join(repr(each.name) for each in dimensions_in(x.size))
        raise Unsupported(
            f"{x} has {most(x.size):,} elements at its bounds, and must have fewer than 2^31",
            f"lower the bound of {names}",
        )


def check_folded_size(nbytes: int) -> None:
    """Call it before a constant is computed."""
    if nbytes > MAX_FOLDED_BYTES:
        raise Unsupported(
            f"it folds to a constant of {nbytes:,} bytes, and the limit is 1 GiB",
            "pass that tensor as an input, or make it smaller",
        )


def constant_value(tensor: Tensor, role: str) -> np.ndarray:
    """The value of an input that shapes the computation, such as axes or pads."""
    if tensor.data is None:
        elements = () if tensor.sizes is None else tensor.sizes.flat
        sizes = (each.size if isinstance(each, Tabulated) else each for each in elements)
        require_fixed(f"for its {role}", *tensor.shape, *sizes)
        raise Unsupported(
            f"its {role} {tensor.name!r} is computed at run time, and shapes must not depend on data",
            f"export the model with a constant {role}",
        )
    return tensor.data
