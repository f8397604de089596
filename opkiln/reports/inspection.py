"""What a model or an operator list holds, and what it will cost on a target. Nothing is compiled."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from opkiln.checking.drift import MOVEMENTS, is_quantized
from opkiln.codegen.emit.text import port_text
from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.importers.common import ImportedGraph
from opkiln.codegen.importers.core import Operator
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.ops.products import MatMul, Product
from opkiln.codegen.ops.quantized import Dequantize, Lookup, Quantize
from opkiln.codegen.ops.resampling import ConvTranspose
from opkiln.codegen.passes import optimize
from opkiln.codegen.program import Function
from opkiln.runtime.arguments import listed
from opkiln.targets.machines import Machine


def describe_model(graph: Graph, machine: Machine) -> Iterator[str]:
    optimized = optimize(graph)
    function = lower(optimized, machine)
    counts = Counter(node.op.label for node in optimized.nodes)
    constants = {tensor for node in graph.nodes for tensor in node.inputs if tensor.data is not None}
    yield from _ports(function)
    yield _row("operators", ", ".join(f"{count} {label}" for label, count in counts.most_common()) or "none")
    yield _row("multiply-adds", f"{sum(map(multiply_adds, graph.nodes)):,}")
    yield _row("weights", f"{sum(t.nbytes for t in constants):,} bytes; {_constant_bytes(function):,} as packed")
    yield _workspace(function, machine)
    parts = _float_parts(graph, optimized)
    if not parts and is_quantized(graph):
        yield _row("in float", "nothing")
    for reason, layers in parts.items():
        yield _row("in float", f"{reason}:")
        yield from (_row("", f"  {layer!r}") for layer in layers)
    yield _row("blockers", "none")


def describe_operators(operators: Iterable[Operator], machine: Machine) -> Iterator[str]:
    for operator in operators:
        function = lower(optimize(operator.graph()), machine)
        yield f"{operator.name} ({operator.op})"
        yield from _ports(function)
        if function.dims:
            yield _row("run-time sizes", ", ".join(function.dims))
        yield _row("constants", f"{_constant_bytes(function):,} bytes")
        yield _workspace(function, machine)


def _row(label: str, text: str) -> str:
    return f"  {label:15}{text}"


def _ports(function: Function) -> Iterator[str]:
    for role, ports in (("input", function.inputs), ("output", function.outputs)):
        yield from (_row(role, f"{listed([port])}: {port_text(port)}") for port in ports)


def _constant_bytes(function: Function) -> int:
    return sum(constant.nbytes for constant in function.constants)


def _workspace(function: Function, machine: Machine) -> str:
    text = f"{function.workspace_bytes + function.scratch_bytes:,} bytes on {machine.name}"
    more = f", and {function.scratch_bytes:,} for each further thread" if function.scratch_bytes else ""
    return _row("workspace", text + more)


def multiply_adds(node: Node) -> int:
    if not isinstance(node.op, Product) or not node.output.size:
        return 0
    x, w = node.inputs[:2]
    if isinstance(node.op, MatMul):
        return node.output.size * x.shape[-1]
    image = x if isinstance(node.op, ConvTranspose) else node.output  # every weight meets each of its pixels once
    return image.shape[0] * image.shape[1] * image.shape[2] * w.size


def _float_parts(imported: Graph, optimized: Graph) -> dict[str, list[str]]:
    """The layers of a quantized model that compute in float once the passes have run, grouped by the reason."""
    parts: dict[str, dict[str, None]] = defaultdict(dict)
    weight_only = imported.weight_only if isinstance(imported, ImportedGraph) else ()
    for layer in weight_only:
        parts["only the weights are quantized, so they are dequantized at build time"][layer] = None
    if is_quantized(imported):
        links = [(node.inputs, [node.output]) for node in optimized.nodes]
        after_integers = _reached(links)
        before_integers = _reached([(outputs, inputs) for inputs, outputs in reversed(links)])
        producers, consumers = optimized.producers(), optimized.consumers()
        for node in filter(_computes_in_float, optimized.nodes):
            sources = [producers[x].op if x in producers else None for x in node.inputs if x.data is None]
            readers = [reader.op for reader in consumers[node.output]]
            if node.name in weight_only:
                continue
            if node.output not in after_integers:
                reason = "the model quantizes nothing before this point"
            elif node.output not in before_integers:
                reason = "the model quantizes nothing after this point"
            elif not _all_are(sources, Dequantize):
                reason = "an input is the float result of another layer, with no scale and zero point"
            elif not _all_are(readers, Quantize):
                reason = "the model keeps the result in float for the next layer"
            else:
                reason = f"{node.op.label} has no integer form for these inputs"
            parts[reason][node.name] = None
    return {reason: list(layers) for reason, layers in parts.items()}


def _all_are(ops: Sequence[object], kinds: type | tuple[type, ...]) -> bool:
    return bool(ops) and all(isinstance(op, kinds) for op in ops)


def _computes_in_float(node: Node) -> bool:
    converts_or_moves = isinstance(node.op, (Quantize, Dequantize, Lookup, *MOVEMENTS))
    return not converts_or_moves and any(t.dtype.startswith("float") for t in (*node.inputs, node.output))


def _reached(links: Iterable[tuple[Sequence[Tensor], Sequence[Tensor]]]) -> set[Tensor]:
    """The tensors that links lead to, in their order, from any quantized activation."""
    reached: set[Tensor] = set()
    for sources, ends in links:
        if any(tensor in reached or (tensor.quant and tensor.data is None) for tensor in sources):
            reached.update(ends)
    return reached
