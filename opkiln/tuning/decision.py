"""Deciding which of the fastest candidates a build gets.

The best of many noisy times flatters its candidate, so each stage measures anew and trusts no earlier figure.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from opkiln.tuning.pairs import Pairs
from opkiln.tuning.search import plans_of
from opkiln.tuning.sites import Pick, Plan, Site
from opkiln.tuning.trials import Duel, Trials

KERNEL_MARGIN = 0.015  # smaller gains come and go with where the linker puts the code
WHOLE_MARGIN = 0.003
_SHORTLISTED = 3


@dataclass(frozen=True)
class Decision:
    plan: Plan = field(default_factory=dict)  # what a build is to take
    ratios: dict[Site, float] = field(default_factory=dict)  # of the plan's kernels
    race: Pairs | None = None  # the plan, or else the best of those that lost, against the defaults
    in_doubt: int = 0  # with no plan, the kernels for which noise may have hidden a gain


def shortlist(sites: Sequence[Site]) -> list[Pick]:
    """What the file has chosen before, and then each kernel's leaders, with the largest gains first."""
    chosen = [(site, site.chosen) for site in sites if site.chosen in site.ratios]
    leaders = [(site, knobs) for site in sites for knobs in site.leaders(_SHORTLISTED) if knobs != site.chosen]
    return chosen + sorted(leaders, key=lambda pick: pick[0].seconds * (pick[0].ratios[pick[1]] - 1))


def decide(trials: Trials, until: float, is_hurried: bool, announce: Callable[[str], None]) -> Decision:
    """In a hurry, each kernel's leader goes to be confirmed without first meeting its runners-up again."""

    def duels(doing: str, plans: Sequence[Plan], share: float, profile: bool = True) -> list[Duel]:
        """They take about that share of the time that is left."""
        announce(doing)
        return trials.repeat(plans, time.monotonic() + share * (until - time.monotonic()), profile)

    ready = [*filter(trials.stock.has, shortlist(trials.sites))]
    earlier = {site: knobs for site, knobs in ready if knobs == site.chosen}
    ratios = {(site, knobs): site.ratios[knobs] for site, knobs in ready}
    doubts: dict[Pick, bool] = {}  # by each candidate's latest times
    for duel in [] if is_hurried else duels("Timing the shortlist", plans_of(ready), 0.3):
        ratios |= {(site, knobs): duel.of_site(site).ratio for site, knobs in duel.plan.items()}
        doubts |= {pick: duel.of_site(pick[0]).may_win_by(KERNEL_MARGIN) for pick in duel.plan.items()}
    best = dict(pick for pick in sorted(ratios, key=ratios.__getitem__, reverse=True) if ratios[pick] < 1)

    winners = {}
    for duel in duels("Confirming the winners", plans_of(list(best.items())), 0.45):
        for site, knobs in duel.plan.items():
            if (pairs := duel.of_site(site)).wins_by(KERNEL_MARGIN):
                winners[site], ratios[site, knobs] = knobs, pairs.ratio
            doubts[site, knobs] = site not in winners and pairs.may_win_by(KERNEL_MARGIN)

    # Kernels and bands were timed apart, and may not gain together.
    unbanded = {site: knobs for site, knobs in winners.items() if not site.is_chain}
    still_good = {site: knobs for site, knobs in earlier.items() if ratios[site, knobs] < 1}
    rivals: list[Plan] = []
    for plan in (earlier, still_good | winners, still_good | unbanded):
        if plan and plan not in rivals:
            rivals.append(plan)
    races = sorted(duels("Racing the tuned whole", rivals, 0.8, profile=False), key=lambda duel: duel.whole.ratio)
    for race in races:
        # An earlier choice has won such a race already. A noisy rerun takes it back only if it now is slower.
        if race.whole.wins_by(WHOLE_MARGIN) or (race.plan == earlier and race.whole.ratio < 1):
            return Decision(race.plan, {site: ratios[site, k] for site, k in race.plan.items()}, race.whole)
    in_doubt = {site for (site, _), is_open in doubts.items() if is_open}
    in_doubt.update(site for race in races if race.whole.may_win_by(WHOLE_MARGIN) for site in race.plan)
    return Decision(race=races[0].whole if races else None, in_doubt=len(in_doubt))
