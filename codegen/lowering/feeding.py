"""On a GPU a small kernel takes less time than its launch. One that only feeds a product becomes a part of that."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opkiln.codegen.graph import constant
from opkiln.codegen.lowering.placer import Job
from opkiln.codegen.lowering.places import Place
from opkiln.schedules.addressing import coalesced
from opkiln.schedules.cuda.fed_product import FedProduct, FedTiles, can_feed
from opkiln.schedules.cuda.tiled_products import TiledProduct
from opkiln.schedules.families import has_family, kernel_for
from opkiln.schedules.problems import Elementwise, Product, Reduction, Window, Workload
from opkiln.schedules.sizes import Shape, open_sizes
from opkiln.targets.machines import Gpu

_CYCLES_SAVED = 2500  # a rough figure for a launch within a graph, and for the feeder's own wait for memory


def with_fed_products(jobs: Sequence[Job], machine: Gpu) -> list[Job]:
    if not has_family(FedProduct, machine):
        return list(jobs)
    uses, merged = Counter(place.buffer for job in jobs for place in job.places), list[Job]()
    for job in jobs:
        is_private = merged and merged[-1].places and uses[merged[-1].places[-1].buffer] == 2
        if is_private and (fed := _fed(merged[-1], job)) and _pays(fed.work, job.work, machine):
            merged[-1] = fed
        else:
            merged.append(job)
    return merged


def _is_dense(shape: Shape, strides: Shape) -> bool:
    return coalesced(shape, strides)[1] == [(1,)]


def _fed(first: Job, second: Job) -> Job | None:
    feeder, work = first.work, second.work
    if not (isinstance(feeder, Workload) and isinstance(work, Workload)) or open_sizes((feeder, work)):
        return None
    if type(feeder.problem) not in (Elementwise, Product, Reduction, Window) or not can_feed(feeder):
        return None
    if type(product := work.problem) is not Product or product.w or product.encoding or len(product.depth) > 1:
        return None
    (*operands, made), (x, *ends), x_shape = first.places, second.places, (*work.shape[:-1], *product.depth)
    if not operands or made.buffer.space != "workspace" or (made.buffer, made.offset) != (x.buffer, x.offset):
        return None
    if work.shape[0] > 1 or math.prod(x_shape) != math.prod(feeder.shape) or not math.prod(work.shape + x_shape):
        return None
    if not (_is_dense(x_shape, product.x.strides) and _is_dense(feeder.shape, feeder.epilogue.output.strides)):
        return None
    if any(place.buffer is ends[-1].buffer for place in operands):  # it would write what other blocks still read
        return None
    if first.weights:
        operands.insert(1, Place.dense(constant(np.ascontiguousarray(first.weights.values())), "constant"))
    problem = FedProduct(product.x, product.depth, None, product.w_dtype, feeder=feeder)
    layers = tuple(dict.fromkeys(first.layers + second.layers))
    return replace(second, layers=layers, work=replace(work, problem=problem), places=(*operands, *ends))


def _pays(fed: object, alone: object, machine: Gpu) -> bool:
    assert isinstance(fed, Workload) and isinstance(alone, Workload)
    family = kernel_for(alone, machine).family()
    assert isinstance(family, TiledProduct)
    return FedTiles().cycles(fed) < family.cycles(alone) + _CYCLES_SAVED
