"""Gives each job its kernel, and packs its weights for it."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar

from opkiln.codegen.graph import constant
from opkiln.codegen.lowering.placer import BodyStart, Job
from opkiln.codegen.lowering.places import Buffer, Place
from opkiln.codegen.lowering.shared_packings import SharedPackings
from opkiln.codegen.lowering.tied_tables import PickColumns
from opkiln.codegen.mapped_files import release_pages
from opkiln.codegen.settings import KnobsFor
from opkiln.schedules.cpu.packed_columns import packed_columns
from opkiln.schedules.encodings import EncodedArray
from opkiln.schedules.families import kernel_for
from opkiln.schedules.kernel import Kernel, Tunable
from opkiln.schedules.problems import Indexed, Product, TileTransform, Transform, Workload
from opkiln.schedules.sizes import is_open, most, rounded_up
from opkiln.targets.machines import Cpu, Machine

OVERREAD_BYTES = 64  # what an integer product may read past its input

_Tuned = TypeVar("_Tuned", bound=Tunable)


@dataclass(frozen=True, eq=False)
class Launch:
    job: Job
    kernel: Kernel
    places: tuple[Place, ...]  # in argument order, packed weights included

    @property
    def overreads(self) -> bool:
        problem = self.kernel.workload.problem
        return isinstance(problem, Product) and problem.x.dtype.is_integer

    @property
    def own_constants(self) -> list[Place]:
        """Less the weights that a Winograd transform shares with its product, or reads only beside an outlier."""
        problem, places = self.kernel.workload.problem, self.places
        if isinstance(problem, Transform):
            places = places[-1 - len(self.kernel.workload.epilogue.operands) :]
        return [place for place in places if place.buffer.space == "constant"]


def tuned(default: _Tuned, knobs_for: KnobsFor | None) -> _Tuned:
    knobs = knobs_for(default) if knobs_for else None
    return default if knobs is None else replace(default, knobs=knobs)


def _likeness(weights: Place) -> Hashable:
    """Equal for equal weights, which each body holds in a buffer of its own. A chance match costs only a choice."""
    data: Any = weights.buffer.data
    if isinstance(data, EncodedArray):
        data = data.scaling.scales if data.scaling else data.stored()
    return weights.shape, weights.strides, weights.offset, data.flat[:: data.size // 256 + 1].tobytes()


def _leaders(jobs: Sequence[Job]) -> dict[Job, Workload]:
    """For each product, the largest that has the same weights. Where sizes vary, all pack them as that one does."""
    if not any(isinstance(job.work, BodyStart) or is_open(*job.places[-1].shape) for job in jobs):
        return {}
    sharing: dict[Hashable, dict[Job, Workload]] = defaultdict(dict)
    for job in jobs:
        if job.weights and isinstance(job.work, Workload) and isinstance(job.work.problem, Product):
            sharing[_likeness(job.weights)][job] = job.work
    return {job: max(group.values(), key=lambda work: most(work.steps)) for group in sharing.values() for job in group}


def launches_of(
    jobs: Sequence[Job], machine: Machine, knobs_for: KnobsFor | None, packings: SharedPackings | None = None
) -> list[Launch]:
    """Of the jobs that are kernels. `packings` are those of the library's other variants, if it has any."""
    leaders, default_of, likeness = _leaders(jobs), cache(partial(kernel_for, machine=machine)), cache(_likeness)
    transforms = (job for job in jobs if isinstance(job.work, Workload) and isinstance(job.work.problem, TileTransform))
    read_by_transforms = {job.weights.buffer for job in transforms if job.weights}

    @cache
    def kernel_of(workload: Workload, leader: Workload) -> Kernel:
        if leader != workload:
            first = kernel_of(leader, leader)
            if knobs := first.family().knobs_sharing(workload, machine, first):
                return replace(first, workload=workload, knobs=knobs)
        return tuned(default_of(workload), knobs_for)

    @cache
    def following(kernel: Kernel, leader: Workload, weights: Place) -> Kernel:
        """Tuned knobs were measured with their own packing, and keep it."""
        if not packings or kernel_of(leader, leader) != default_of(leader):
            return kernel
        return packings.following(kernel, likeness(weights), keeps_padding=weights.buffer in read_by_transforms)

    @cache
    def fitted(kernel: Kernel, weights: Place) -> Kernel:
        return replace(kernel, knobs=kernel.family().knobs_for_weights(kernel.workload, kernel.knobs, weights.values))

    @cache  # every step of a recurrent layer has the same weights
    def packed(kernel: Kernel, weights: Place) -> Place:
        problem = kernel.workload.problem
        depth = problem.depth if isinstance(problem, Product) else weights.shape[1:-1]
        values = weights.values().reshape(weights.shape[0], *depth, weights.shape[-1])
        array = kernel.pack(values)
        array = packings.kept(kernel, likeness(weights), array) if packings else array
        place = Place.dense(constant(array), "constant")
        release_pages()
        return place

    products: dict[Buffer, Launch] = {}  # by their weights

    def shared_weights(kernel: Kernel, weights: Place) -> list[Place]:
        """For a Winograd transform. The panels' width is data, so that tuning the product changes no other kernel."""
        assert isinstance(machine, Cpu)
        if product := products.get(weights.buffer):
            place, packing = product.places[1], product.kernel.packing
            assert packing
            width = packing.width
        else:  # it runs alone, to be checked
            place, width = packed(kernel, weights), rounded_up(weights.shape[-1], machine.lanes)
        return [place, Place.dense(constant(width, "int32"), "constant")]

    def launch(job: Job) -> Launch:
        kernel, (x, *others) = kernel_of(job.work, leader := leaders.get(job, job.work)), job.places
        if job.weights is None:
            return Launch(job, kernel, job.places)
        if isinstance(kernel.workload.problem, TileTransform):
            return Launch(job, kernel, (x, *shared_weights(kernel, job.weights), *others))
        kernel = following(fitted(kernel, job.weights), leader, job.weights)
        products[job.weights.buffer] = Launch(job, kernel, (x, packed(kernel, job.weights), *others))
        return products[job.weights.buffer]

    def from_panels(picking: Launch) -> Launch:
        """A tied table's gather reads what its product has packed."""
        workload, (matrix, *others) = picking.kernel.workload, picking.places
        is_tied = isinstance(workload.problem, Indexed) and isinstance(workload.problem.rule, PickColumns)
        product = products.get(matrix.buffer) if is_tied else None
        if not (product and (rule := packed_columns(product.kernel))):
            return picking
        buffer = product.places[1].buffer
        parts = [Place(buffer, dtype, (buffer.size // dtype.bytes,), (1,)) for dtype in rule.panels.types]
        operands = (*parts, others[0])
        problem = Indexed(rule, tuple(each.access for each in operands), tuple(each.shape for each in operands))
        job = replace(picking.job, work=replace(workload, problem=problem), places=(*parts, *others))
        return Launch(job, kernel_for(replace(workload, problem=problem), machine), job.places)

    launches = [launch(job) for job in jobs if isinstance(job.work, Workload)]
    return [from_panels(each) for each in launches]
