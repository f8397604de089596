"""Gives each job its kernel, and packs its weights for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from opkiln.codegen.graph import constant
from opkiln.codegen.lowering.placer import Job
from opkiln.codegen.lowering.places import Place
from opkiln.codegen.ops.base import ScalarSetup
from opkiln.codegen.settings import KnobsFor
from opkiln.schedules.families import kernel_for
from opkiln.schedules.kernel import Kernel
from opkiln.schedules.problems import Product, Workload
from opkiln.targets.machines import Machine

OVERREAD_BYTES = 64  # what an integer product may read past its input


@dataclass(frozen=True, eq=False)
class Launch:
    job: Job
    kernel: Kernel
    places: tuple[Place, ...]  # in argument order, packed weights included

    @property
    def overreads(self) -> bool:
        problem = self.kernel.workload.problem
        return isinstance(problem, Product) and problem.x.dtype != "float32"


def tuned(kernel: Kernel, knobs_for: KnobsFor | None) -> Kernel:
    knobs = knobs_for(kernel) if knobs_for else None
    return kernel if knobs is None else replace(kernel, knobs=knobs)


def launches_of(jobs: Sequence[Job], machine: Machine, knobs_for: KnobsFor | None) -> list[Launch]:
    """Of the jobs that are kernels."""

    @cache
    def kernel_of(workload: Workload) -> Kernel:
        return tuned(kernel_for(workload, machine), knobs_for)

    @cache  # every step of a recurrent layer has the same weights
    def packed(kernel: Kernel, weights: Place) -> Place:
        problem = kernel.workload.problem
        assert isinstance(problem, Product)
        values = weights.values().reshape(weights.shape[0], *problem.depth, weights.shape[-1])
        return Place.dense(constant(kernel.pack(values)), "constant")

    def launch(job: Job) -> Launch:
        kernel, (x, *others) = kernel_of(job.work), job.places
        if job.weights is not None:
            others.insert(0, packed(kernel, job.weights))
        return Launch(job, kernel, (x, *others))

    return [launch(job) for job in jobs if not isinstance(job.work, ScalarSetup)]
