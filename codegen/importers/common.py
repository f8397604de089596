"""What every importer needs: checks on the file, pinned input shapes, folded constants and a list of blockers."""

import shlex
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from opkiln.codegen.graph import MAX_FOLDED_BYTES, Graph, Quant, Tensor, folded, is_known
from opkiln.codegen.ops.arithmetic import Cast
from opkiln.codegen.ops.base import Op
from opkiln.codegen.ops.products import Product
from opkiln.codegen.ops.quantized import Dequantize
from opkiln.errors import Blocker, Error, InvalidArgument, UnsupportedModel
from opkiln.schedules.sizes import Shape

MAX_FILE_BYTES = 2 * 2**30
MAX_NODES = 100_000

Notice = Callable[[str], None]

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


def pin_shapes(
    declared: Mapping[str, Sequence[int | str | None] | None], shapes: Mapping[str, Shape], notice: Notice
) -> dict[str, Shape]:
    """Each input's shape, from the model's declaration and the user's `--shape` flags.

    A dimension is a number, a symbol or None (unknown); a declaration of None has no known rank either. A symbol
    that one flag pins is pinned for every input.
    """
    check_shape_names(shapes, declared)
    symbols: dict[str, int] = {}
    for name, shape in shapes.items():
        _bind_symbols(name, declared[name], shape, symbols)
    pinned, problems = {name: tuple(map(int, shape)) for name, shape in shapes.items()}, []
    for name, dims in declared.items():
        if name in pinned:
            continue
        if dims is None:
            problems.append(f"input {name!r} has no shape; pass {_shape_flag(name, ['D0', 'D1', '...'])}")
            continue
        known = [symbols.get(dim, dim) if isinstance(dim, str) else dim for dim in dims]
        batch_is_open = bool(known) and not isinstance(known[0], int)
        if batch_is_open:
            known[0] = 1
        if not all(isinstance(dim, int) for dim in known):
            problems.append(f"input {name!r} has the open shape {_shape_text(dims)}; pass {_shape_flag(name, known)}")
            continue
        if batch_is_open:
            other = _shape_flag(name, ["N", *known[1:]])
            notice(f"input {name!r} has an open batch, which is taken as 1; pass {other} for another")
        pinned[name] = tuple(dim for dim in known if isinstance(dim, int))
    if problems:
        raise InvalidArgument(", with a number for each name\n".join([*problems, ""]).rstrip())
    return {name: pinned[name] for name in declared}


def check_shape_names(shapes: Mapping[str, Shape], inputs: Collection[str]) -> None:
    if unknown := [name for name in shapes if name not in inputs]:
        known = ", ".join(map(repr, inputs)) or "none"
        raise InvalidArgument(f"--shape names {unknown[0]!r}, which is no input of the model; its inputs are {known}")


def _bind_symbols(name: str, dims: Sequence[int | str | None] | None, shape: Shape, symbols: dict[str, int]) -> None:
    if dims is None:
        return
    if len(dims) != len(shape) or any(isinstance(d, int) and d != size for d, size in zip(dims, shape, strict=True)):
        raise InvalidArgument(
            f"{_shape_flag(name, shape)} does not fit input {name!r}, whose shape is {_shape_text(dims)}; "
            "keep its rank and its fixed dimensions"
        )
    for dim, size in zip(dims, shape, strict=True):
        if isinstance(dim, str):
            symbols.setdefault(dim, int(size))


def _shape_text(dims: Sequence[int | str | None]) -> str:
    return f"[{', '.join('?' if dim is None else str(dim) for dim in dims)}]"


def _shape_flag(name: str, dims: Sequence[int | str | None]) -> str:
    sizes = "x".join(f"D{axis}" if dim is None else str(dim).upper() for axis, dim in enumerate(dims))
    return f"--shape {shlex.quote(f'{name}={sizes}')}"


class Unsupported(Exception):
    """Raised while one node is translated. It becomes that node's blocker."""

    def __init__(self, reason: str, remedy: str = "rewrite or remove this layer and export the model again") -> None:
        super().__init__(reason, remedy)
        self.reason, self.remedy = reason, remedy


class AfterBlocker(Exception):
    """A node reads what a blocked node would have made. That is no blocker of its own."""


@dataclass
class ImportedGraph(Graph):
    weight_only: tuple[str, ...] = ()  # the layers that multiply floats by weights that the file stores quantized


class GraphBuilder(Graph):
    """The graph that an importer adds to. A node whose output is known already becomes a constant."""

    def __init__(self, model: str) -> None:
        super().__init__()
        self.model = model
        self.blockers: list[Blocker] = []
        self._dequantized: dict[int, Tensor] = {}  # by the id of the data, which outlasts a tensor's renaming

    def add(self, op: Op, *inputs: Tensor, name: str = "", like: Tensor | None = None) -> Tensor:
        output = super().add(op, *inputs, name=name, like=like)
        if not is_known(self.nodes[-1]):
            return output
        node = self.nodes.pop()
        check_folded_size(output.nbytes)
        output = folded(node)
        if isinstance(op, Dequantize) or any(id(tensor.data) in self._dequantized for tensor in inputs):
            self._dequantized[id(output.data)] = output
        return output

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
        except Unsupported as refusal:
            self.blockers.append(Blocker(op, node, refusal.reason, refusal.remedy))
        except InvalidArgument as error:
            self.blockers.append(Blocker(op, node, str(error), "check the input shapes, or export the model again"))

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

    def finished(self) -> ImportedGraph:
        """The graph of what the outputs need, or `UnsupportedModel` with every blocker."""
        if self.blockers:
            raise UnsupportedModel(self.model, self.blockers)
        nodes = self.pruned().nodes
        products = (node for node in nodes if isinstance(node.op, Product) and node.inputs[0].quant is None)
        weight_only = tuple(node.name for node in products if id(node.inputs[1].data) in self._dequantized)
        return ImportedGraph(self.inputs, self.outputs, nodes, weight_only=weight_only)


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
        raise Unsupported(
            f"its {role} {tensor.name!r} is computed at run time, and shapes must not depend on data",
            f"export the model with a constant {role}",
        )
    return tensor.data
