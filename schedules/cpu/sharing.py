"""Which kernels of a machine a poorer one's code can stand in for."""

from opkiln.schedules.cpu.block_product import BlockTiles
from opkiln.schedules.cpu.encoded_product import EncodedTiles
from opkiln.schedules.cpu.instructions import instructions_of
from opkiln.schedules.cpu.product import ProductTiles
from opkiln.schedules.kernel import Kernel
from opkiln.schedules.problems import Product, Window
from opkiln.targets.machines import Cpu


def has_same_code(kernel: Kernel, poorer: Cpu) -> bool:
    """With the same knobs, it reads its operands in the same order and is as fast."""
    machine, problem = kernel.machine, kernel.workload.problem
    if not (isinstance(machine, Cpu) and machine.extends(poorer)):
        return False
    if isinstance(problem, Product | Window) and machine.loads_beside_vectors != poorer.loads_beside_vectors:
        return False
    if not isinstance(problem, Product):
        return True
    ours, theirs = instructions_of(machine), instructions_of(poorer)
    if kernel.family is BlockTiles:
        return ours.block_dot is theirs.block_dot
    if problem.x.dtype == "int16" and machine.byte_dot and not poorer.byte_dot:  # LLVM may find `vpdpwssd`
        return False
    return kernel.family in (ProductTiles, EncodedTiles) and type(ours.dot(problem)) is type(theirs.dot(problem))
