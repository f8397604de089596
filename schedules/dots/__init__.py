"""Which multiply-add step a machine uses for a product."""

from opkiln.schedules.dots.base import Dot
from opkiln.schedules.dots.x86 import PairDot, QuadDot
from opkiln.schedules.problems import Product
from opkiln.targets.machines import Cpu


def byte_input_type(machine: Cpu) -> str | None:
    """The type in which a machine's dot instruction takes activations, if it multiplies bytes."""
    return {"vpdpbusd": "uint8"}.get(machine.integer_dot)


def dot_for(problem: Product, machine: Cpu) -> Dot:
    if problem.w is None and machine.architecture == "x86_64" and problem.x.dtype != "float32":
        return (PairDot if problem.x.dtype == "int16" else QuadDot)(problem, machine)
    return Dot(problem, machine)
