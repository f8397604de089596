"""Variants that add only instructions for products. What they do as a poorer one does is lowered and compiled once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from opkiln.codegen.graph import Graph
from opkiln.codegen.ops.blocks import RoundInBlocks
from opkiln.codegen.ops.control import nested_nodes
from opkiln.codegen.ops.custom.primitives import Contract
from opkiln.codegen.program import Function
from opkiln.schedules.kernel import Kernel
from opkiln.targets.machines import Cpu, Machine


def lowers_alike(graphs: Sequence[Graph], machine: Machine, poorer: Machine) -> bool:
    """Whether these graphs have no product that the machine's further instructions could serve."""
    if not (isinstance(machine, Cpu) and isinstance(poorer, Cpu) and machine.extends(poorer)):
        return False
    nodes = [node for graph in graphs for node in nested_nodes(graph)]
    if any(isinstance(node.op, Contract) and node.op.schedules for node in nodes):  # a user's may name the machine
        return False
    products = [node for node in nodes if node.op.multiply_adds(node)]
    if products and machine.loads_beside_vectors != poorer.loads_beside_vectors:
        return False
    has_integers = any(not x.dtype.is_float for node in products for x in node.inputs[:2])
    has_integers |= any(isinstance(node.op, RoundInBlocks) for node in nodes)
    has_narrow_floats = machine.precision != "f32" and any(node.output.dtype.is_float for node in products)
    if (has_integers and machine.byte_dot != poorer.byte_dot) or (has_narrow_floats and machine.has_tiles):
        return False
    return not has_narrow_floats or machine.precision == poorer.precision


def poorest_kernel(kernel: Kernel, machines: Iterable[Cpu]) -> Kernel:
    """The same code, as that of the poorest among these machines that would have it. They come best first."""
    from opkiln.schedules.cpu.sharing import has_same_code  # imports TVM

    alike = [replace(kernel, machine=machine) for machine in machines if has_same_code(kernel, machine)]
    return alike[-1] if alike else kernel


def without_repeats(variants: Mapping[Cpu, Sequence[Function]]) -> dict[Cpu, Sequence[Function]]:
    """Less each one that equals the variant which its processors would take in its absence."""

    def same(first: Function, second: Function) -> bool:
        if first is second:
            return True
        ours, theirs = ([poorest_kernel(call.kernel, variants) for call in each.calls] for each in (first, second))
        pairs = zip_longest(first.constants, second.constants)
        return ours == theirs and all(np.array_equal(*pair) for pair in pairs)

    kept: list[Cpu] = []
    for machine in reversed([*variants]):
        instead = next((other for other in kept if set(other.features) <= set(machine.features)), None)
        if not (instead and machine.extends(instead) and all(map(same, variants[machine], variants[instead]))):
            kept.insert(0, machine)
    return {machine: variants[machine] for machine in kept}
