"""Rewrites of the imported graph that pay on every target. Quantized results keep their bits."""

from dataclasses import replace

from opkiln.codegen.graph import Graph
from opkiln.codegen.passes import (
    attention,
    channels,
    cleanup,
    concats,
    halves,
    layout,
    operands,
    patterns,
    rotary,
    scaling,
    slices,
    tables,
    views,
    windows,
)
from opkiln.codegen.passes.rewriting import Pass
from opkiln.codegen.settings import Dump

PASSES: tuple[Pass, ...] = (
    cleanup.fold_constants,
    cleanup.broadcast_implicitly,
    cleanup.drop_identities,
    views.merge_views,
    cleanup.merge_duplicates,
    halves.halve_exact_weights,
    attention.find_attention,
    operands.scale_smaller_operands,
    operands.share_repeated_operands,
    # Layout comes first, since a Transpose between two nodes hides them from every rule below.
    layout.sink_transposes,
    views.reshape_for_unit_axes,
    rotary.swap_halves_in_place,
    views.sink_reshapes,
    cleanup.merge_duplicates,
    windows.merge_pads,
    windows.average_whole_images,
    concats.group_convolutions,
    # Tables are made before float arithmetic is rearranged, so they hold the bits of the model as it was written.
    tables.dequantize_after_moving,
    tables.quantize_before_moving,
    concats.compute_before_joining,
    tables.make_tables,
    windows.merge_pads,
    windows.drop_blind_taps,
    patterns.merge_clamps,
    patterns.find_activations,
    patterns.find_normalizations,
    scaling.fold_output_scales,
    scaling.merge_factors,
    scaling.fold_input_scales,
    slices.compute_only_sliced_rows,
    channels.find_shuffles,
    channels.sink_shuffles,
    channels.order_product_outputs,
    channels.sink_shuffles,
    channels.spell_out_shuffles,
    views.merge_views,
    cleanup.merge_duplicates,
)


def optimize(graph: Graph, dump: Dump | None = None) -> Graph:
    """The graph after every pass. `dump` is given the name of each, and the graph's text after it."""
    calling, graph = graph.calling, cleanup.expand_custom_operators(graph.pruned()).with_bodies(optimize)
    for rewrite in PASSES:
        graph = rewrite(graph)
        if dump:
            dump(rewrite.__name__, str(graph))
    return replace(graph, calling=calling)
