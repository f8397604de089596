"""Which multiply-add step a machine uses for a product."""

from opkiln.schedules.cpu.dot import Dot
from opkiln.schedules.neon.dots import ByteDot, FloatDot, MatrixDot, WideningDot
from opkiln.schedules.problems import Product
from opkiln.schedules.x86.dots import PairDot, QuadDot
from opkiln.targets.machines import Cpu


def byte_input_type(machine: Cpu) -> str | None:
    """The type in which a machine's dot instruction takes activations, if it multiplies bytes."""
    return {"vpdpbusd": "uint8", "sdot": "int8", "smmla": "int8"}.get(machine.integer_dot)


def dot_for(problem: Product, machine: Cpu) -> Dot:
    return _kind(problem, machine)(problem, machine)


def _kind(problem: Product, machine: Cpu) -> type[Dot]:
    if problem.w is not None:  # weights that arrive at run time are not packed
        return Dot
    if problem.x.dtype == "float32":
        return FloatDot if machine.multiplies_by_lane else Dot
    if problem.x.dtype == "int16" and problem.w_dtype != "int32":
        return WideningDot if machine.multiplies_by_lane else PairDot
    if (problem.x.dtype, problem.w_dtype) != (byte_input_type(machine), "int8"):
        return Dot
    if machine.integer_dot == "smmla" and problem.depth[-1] > ByteDot.term:
        return MatrixDot
    return ByteDot if machine.multiplies_by_lane else QuadDot
