"""What a function holds, and what it will cost on a target. Only a microcontroller's is compiled, for its size."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from opkiln.building import build_program
from opkiln.checking.drift import is_quantized
from opkiln.codegen.emit.manifest import Footprint
from opkiln.codegen.emit.text import port_text
from opkiln.codegen.graph import Graph, Node, Tensor
from opkiln.codegen.importers.common import ImportedGraph
from opkiln.codegen.lowering.lower import lower
from opkiln.codegen.ops.blocks import RoundInBlocks
from opkiln.codegen.ops.control import Control, Result, nested_graphs, nested_nodes
from opkiln.codegen.ops.quantized import Conversion, Dequantize, Lookup, Quantize
from opkiln.codegen.passes import optimize
from opkiln.codegen.program import Port
from opkiln.codegen.settings import Settings
from opkiln.runtime.arguments import listed
from opkiln.runtime.module import manifest_of
from opkiln.schedules.encodings import EncodedArray
from opkiln.schedules.sizes import is_open, most

_LISTED = 4  # inputs, and outputs, in the summary


@dataclass(frozen=True)
class Inspection:
    """Its fields are the keys of `inspect --json`."""

    name: str
    machine: str
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    dims: Sequence[str]
    operators: dict[str, int]  # the commonest first
    multiply_adds: int | str
    weight_bytes: int
    packed_bytes: int
    workspace_bytes: int
    workspace_bytes_per_thread: int
    is_quantized: bool
    in_float: dict[str, list[str]]  # layers by the reason
    footprint: Footprint | None


def inspected(graph: Graph, settings: Settings) -> Inspection:
    optimized, machine = optimize(graph), settings.target.variants[0]
    function, products = lower(optimized, machine), multiply_adds(graph)
    is_measured = settings.target.usual_system.is_freestanding
    module = build_program(lambda fitted: [lower(optimized, fitted)], settings) if is_measured else None
    counts = Counter(node.op.label for node in nested_nodes(optimized) if not isinstance(node.op, Result))
    weights = {x for node in nested_nodes(graph) for x in node.inputs if x.data is not None}
    return Inspection(
        *(function.name, machine.name, function.inputs, function.outputs, function.dims, dict(counts.most_common())),
        multiply_adds=str(products) if is_open(products) else products,
        weight_bytes=sum(x.data.stored_bytes if isinstance(x.data, EncodedArray) else x.nbytes for x in weights),
        packed_bytes=sum(packed.nbytes for packed in function.constants),
        workspace_bytes=most(function.workspace_bytes) + function.scratch_bytes,
        workspace_bytes_per_thread=function.scratch_bytes,
        is_quantized=is_quantized(graph),
        in_float=_float_parts(graph, optimized),
        footprint=manifest_of(module).footprint if module else None,
    )


def describe(facts: Inspection) -> Iterator[str]:
    """A summary whose length no model changes much, and then all that it leaves out."""
    details = []
    for role, ports in (("input", facts.inputs), ("output", facts.outputs)):
        rows = [_row(role, f"{listed([port])}: {port_text(port)}") for port in ports]
        yield from rows[:_LISTED]
        if rest := rows[_LISTED:]:
            yield _row("", f"and {len(rest)} more, below")
            details += rest
    if facts.dims:
        yield _row("run-time sizes", ", ".join(facts.dims))
    yield _row("operators", ", ".join(f"{count} {label}" for label, count in facts.operators.items()) or "none")
    products, scratch = facts.multiply_adds, facts.workspace_bytes_per_thread
    yield _row("multiply-adds", products if isinstance(products, str) else f"{products:,}")
    yield _row("weights", f"{facts.weight_bytes:,} bytes; {facts.packed_bytes:,} as packed")
    more = f", and {scratch:,} for each further thread" if scratch else ""
    yield _row("workspace", f"{facts.workspace_bytes:,} bytes on {facts.machine}{more}")
    if footprint := facts.footprint:
        yield _row("flash", f"{footprint.flash_bytes:,} bytes, with the code")
        yield _row("RAM", footprint.ram_text)
        yield _row("fullest layer", ", ".join(map(repr, footprint.fullest_layers)) or "none")
    if count := len({layer for layers in facts.in_float.values() for layer in layers}):
        yield _row("float layers", f"{count}, below")
    elif facts.is_quantized:
        yield _row("in float", "nothing")
    yield _row("blockers", "none")
    for reason, layers in facts.in_float.items():
        details += [_row("in float", f"{reason}:"), *(_row("", f"  {layer!r}") for layer in layers)]
    yield from ["", *details] if details else []


def _row(label: str, text: str) -> str:
    return f"  {label:15}{text}"


def multiply_adds(graph: Graph) -> int:
    return sum(node.op.multiply_adds(node) for node in graph.nodes)


def _float_parts(imported: Graph, optimized: Graph) -> dict[str, list[str]]:
    """The layers of a quantized model that compute in float once the passes have run, grouped by the reason."""
    parts: dict[str, dict[str, None]] = defaultdict(dict)
    rounded = {node.output for node in nested_nodes(imported) if isinstance(node.op, RoundInBlocks)}
    in_bytes = {node.name for node in nested_nodes(imported) if rounded.intersection(node.inputs)}
    weight_only = imported.weight_only if isinstance(imported, ImportedGraph) else ()
    for layer in (layer for layer in weight_only if layer not in in_bytes):
        parts["only the weights are quantized, so they are multiplied as floats"][layer] = None
    for graph in nested_graphs(optimized) if is_quantized(imported) else ():
        links = [(node.inputs, [node.output]) for node in graph.nodes]
        after_integers = _reached(links)
        before_integers = _reached([(outputs, inputs) for inputs, outputs in reversed(links)])
        producers, consumers = graph.producers(), graph.consumers()
        for node in filter(_computes_in_float, graph.nodes):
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
    converts_or_moves = node.op.moves or isinstance(node.op, Conversion | Lookup | Control | Result)
    return not converts_or_moves and any(t.dtype.is_float for t in (*node.inputs, node.output))


def _reached(links: Iterable[tuple[Sequence[Tensor], Sequence[Tensor]]]) -> set[Tensor]:
    """The tensors that links lead to, in their order, from any quantized activation."""
    reached: set[Tensor] = set()
    for sources, ends in links:
        if any(tensor in reached or (tensor.quant and tensor.data is None) for tensor in sources):
            reached.update(ends)
    return reached
