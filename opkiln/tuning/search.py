"""Which candidates to try next."""

import heapq
import math
from collections.abc import Sequence
from typing import Any

from opkiln.tuning.sites import Pick, Plan, Site

_LEAST_URGENCY = 1 / 16  # of the most urgent kernel's: a round is not filled up with kernels that hardly matter
_NEARNESS = 4  # a measured candidate says this many times less about another for each knob in which they differ
_RANK_PENALTY = 0.05  # the slowdown that is expected of a family's last candidate, beside its first


def next_picks(sites: Sequence[Site], count: int, most_each: int) -> list[Pick]:
    """The most urgent first. Each kernel gets trials in proportion to its time."""
    options = {site: _most_promising(site)[:most_each] for site in sites}
    queue = [
        (site.seconds / (site.tried + 1 + rank), site, knobs)
        for site, candidates in options.items()
        for rank, knobs in enumerate(candidates)
    ]
    urgent = heapq.nlargest(count, queue, key=lambda entry: entry[0])
    return [(site, knobs) for urgency, site, knobs in urgent if urgency >= _LEAST_URGENCY * urgent[0][0]]


def _most_promising(site: Site) -> list[Any]:
    """The family's order, changed by how the nearest measured settings did."""
    known = {site.default: 1.0, **site.ratios}

    def expected(rank: int) -> float:
        settings = vars(site.untried[rank]).items()
        weights = [_NEARNESS ** -len(settings - vars(other).items()) for other in known]
        logs = sum(weight * math.log(ratio) for weight, ratio in zip(weights, known.values(), strict=True))
        return logs / sum(weights) + _RANK_PENALTY * rank / len(site.untried)

    return [site.untried[rank] for rank in sorted(range(len(site.untried)), key=expected)]


def plans_of(picks: Sequence[Pick]) -> list[Plan]:
    """The fewest plans that try every pick. Chains have their own, as their time is that of other sites' calls."""
    plans: dict[bool, list[dict[Site, Any]]] = {False: [], True: []}
    for site, knobs in picks:
        alike = plans[site.is_chain]
        if all(site in plan for plan in alike):
            alike.append({})
        next(plan for plan in alike if site not in plan)[site] = knobs
    return [*plans[False], *plans[True]]
