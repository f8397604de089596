"""From a graph of any operators to the primitives that one machine's kernels compute."""

from collections.abc import Callable
from functools import partial

from opkiln.codegen.graph import Graph, Node, Rewrite, Rule, Tensor, folded, is_known
from opkiln.codegen.lowering import byte_forms, digit_sums, float_hardswish, integers, products, short_hardswish
from opkiln.codegen.lowering.attention import spell_out_attention
from opkiln.codegen.lowering.block_rounding import round_whole_blocks
from opkiln.codegen.lowering.byte_products import multiply_bytes
from opkiln.codegen.lowering.contractions import choose_schedule
from opkiln.codegen.lowering.deep_products import cut_deep_products
from opkiln.codegen.lowering.few_outputs import spread_taps
from opkiln.codegen.lowering.fused_quotients import divide_by_reciprocals
from opkiln.codegen.lowering.narrow_floats import NarrowFloats
from opkiln.codegen.lowering.narrow_weights import decode_picked_rows, multiply_blocks, widened_forms
from opkiln.codegen.lowering.normalization import keep_rows_whole
from opkiln.codegen.lowering.progressions import compute_progressions
from opkiln.codegen.lowering.rationing import use_faster_forms
from opkiln.codegen.lowering.segments import segment_forms
from opkiln.codegen.lowering.spread_reductions import spread_reduction
from opkiln.codegen.lowering.tied_tables import tie_tables
from opkiln.codegen.lowering.winograd import tile_forms
from opkiln.codegen.ops.base import Elementwise, ScalarSetup
from opkiln.codegen.ops.movement import Broadcast
from opkiln.codegen.ops.quantized import Center, Uncenter
from opkiln.codegen.settings import Dump
from opkiln.errors import InvalidArgument
from opkiln.schedules.cpu.instructions import instructions_of
from opkiln.schedules.sizes import NeedsFixedSize
from opkiln.targets.machines import Cpu, Gpu, Machine


def _expansion(graph: Rewrite, node: Node) -> Tensor | None:
    """Unlike other rules, it cannot be left out."""
    try:
        return node.op.expand(graph, node)
    except NeedsFixedSize as error:
        raise InvalidArgument(f"{node.op.label} {node.name!r}: {error}") from None


def _expanded(graph: Graph) -> Graph:
    while True:
        expanded = graph.rewritten(_expansion)
        if [node.output for node in expanded.nodes] == [node.output for node in graph.nodes]:
            return expanded
        graph = expanded


def _fold_known(graph: Rewrite, node: Node) -> Tensor | None:
    """A broadcast is smaller as a view, and a set-up may refuse its values."""
    stays = isinstance(node.op, Broadcast | ScalarSetup) and node.output.size
    return folded(node) if is_known(node) and not stays else None


def _share_conversions(graph: Graph) -> Graph:
    """Convert a tensor once for all the products and pools that read it. Elementwise readers fuse their own."""
    readers, seen = graph.consumers(), dict[object, Tensor]()

    def share(new: Rewrite, node: Node) -> Tensor | None:
        if not isinstance(node.op, Center | Uncenter) or node.inputs[1].data is None:
            return None
        if isinstance(node.op, Center) and all(isinstance(r.op, Elementwise) for r in readers[node.output]):
            return None
        first = seen.setdefault(
            (node.op, node.inputs[0], node.inputs[1].shape, node.inputs[1].data.tobytes()), node.output
        )
        return None if first is node.output or first.quant != node.output.quant else first

    return graph.rewritten(share)


def _in_turn(*rules: Rule) -> Callable[[Graph], Graph]:
    return lambda graph: graph.rewritten(*rules)


def primitive_graph(graph: Graph, machine: Machine, dump: Dump | None = None) -> Graph:
    machine = machine.for_model(graph.calling.precision) if isinstance(machine, Gpu) else machine
    byte_types = products.dot_input_types(machine)
    scarce = isinstance(machine, Cpu) and machine.scarce_memory
    roomy = isinstance(machine, Cpu) and not scarce
    lanes = machine.lanes if isinstance(machine, Cpu) else 0
    cancel_centering = byte_forms.convert_once if scarce else integers.cancel_centering
    has_byte_pairs = isinstance(machine, Cpu) and instructions_of(machine).has_byte_pairs
    has_fma = isinstance(machine, Cpu) and instructions_of(machine).has_fma
    narrows = isinstance(machine, Cpu) and machine.precision != "f32"
    # Winograd saves about what narrow vectors do, and far less than tile registers.
    transforms = isinstance(machine, Cpu) and not scarce and not (narrows and machine.has_tiles)
    stages: dict[str, Callable[[Graph], Graph] | None] = {
        "add_by_digits": _in_turn(digit_sums.add_by_digits) if has_byte_pairs else None,
        "spell_out_attention": partial(spell_out_attention, machine=machine),
        "keep_rows_whole": _in_turn(partial(keep_rows_whole, machine=machine)),
        "tie_tables": tie_tables if isinstance(machine, Cpu) else None,
        "multiply_blocks": partial(multiply_blocks, machine=machine) if isinstance(machine, Cpu) else None,
        "round_whole_blocks": _in_turn(partial(round_whole_blocks, machine=machine))
        if isinstance(machine, Gpu)
        else None,
        "decode_picked_rows": decode_picked_rows,
        "end_early_operands": _in_turn(byte_forms.end_early_operands) if scarce else None,
        "expand_composites": _expanded,
        "choose_schedules": _in_turn(partial(choose_schedule, machine=machine)),
        "lower_bodies": lambda graph: graph.with_bodies(lambda body: primitive_graph(body, machine)),
        "fold_known": _in_turn(_fold_known),
        "compose_tables": _in_turn(integers.compose_tables),
        "shorten_hardswish": _in_turn(short_hardswish.hardswish_in_16_bits) if has_byte_pairs else None,
        "hardswish_in_floats": _in_turn(float_hardswish.hardswish_in_floats) if roomy else None,
        "divide_by_reciprocals": _in_turn(divide_by_reciprocals) if has_fma else None,
        "narrow_bounds": _in_turn(integers.narrow_bounds),
        "read_bytes": _in_turn(partial(byte_forms.read_bytes, dot_types=byte_types)) if scarce else None,
        "multiply_bytes": partial(multiply_bytes, machine=machine) if byte_types else None,
        "cut_deep_products": cut_deep_products if roomy and not narrows else None,
        "legalize_products": _in_turn(partial(products.legalize_product, machine=machine)),
        "winograd": partial(use_faster_forms, offers=(tile_forms, segment_forms, widened_forms))
        if transforms
        else None,
        "spread_taps": _in_turn(partial(spread_taps, lanes=lanes)) if roomy else None,
        "narrow_floats": _in_turn(NarrowFloats(machine.precision)) if narrows else None,
        "keep_transposes": _in_turn(_fold_known, products.keep_transposes_for_the_product),
        "cancel_centering": _in_turn(cancel_centering, *[integers.stay_centered] * (not byte_types)),
        "narrow_before_reshaping": _in_turn(integers.narrow_before_reshaping),
        "share_conversions": _share_conversions,
        "store_once": integers.store_once,
        "simplify_sums": _in_turn(integers.sum_bytes_directly, integers.merge_offsets, integers.keep_sums_in_float),
        "spread_reductions": _in_turn(spread_reduction) if isinstance(machine, Gpu) else None,
        "stay_wide": _in_turn(partial(integers.stay_wide, floats=products.sums_integers_as_floats(machine))),
        "round_to_bytes": _in_turn(byte_forms.round_to_bytes) if scarce else None,
        "clamp_when_narrow": _in_turn(integers.clamp_when_narrow) if isinstance(machine, Cpu) else None,
        "compute_progressions": compute_progressions,
    }
    for name, stage in stages.items():
        if stage:
            graph = stage(graph)
            if dump:
                dump(name, str(graph))
    return graph
