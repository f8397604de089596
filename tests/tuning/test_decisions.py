"""What is tried next and who wins, on made-up times."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from opkiln.reports.outcome import why_nothing
from opkiln.tuning.decision import KERNEL_MARGIN, decide
from opkiln.tuning.pairs import Pairs
from opkiln.tuning.search import next_picks, plans_of
from opkiln.tuning.sites import Site
from opkiln.tuning.trials import Duel, RoundTimes


@dataclass(frozen=True)
class Knobs:
    tile: int
    unroll: int = 1


def site_of(number, seconds=1.0, untried=(), **known):
    return Site(None, Knobs(0), [number], (f"layer{number}",), list(untried), seconds, **known)


def noisy(rng, rounds):
    """A third of the rounds are stalled, some for long."""
    return rng.normal(1, 0.02, rounds) + (rng.random(rounds) < 1 / 3) * rng.exponential(2, rounds)


@pytest.mark.parametrize(("ratio", "least", "most"), [(1.05, 0, 0), (1.0, 0, 4), (0.9, 360, 400)])
def test_noise_makes_hardly_any_winners_and_hides_hardly_any(ratio, least, most):
    rng = np.random.default_rng(0)
    wins = sum(Pairs(noisy(rng, 100), ratio * noisy(rng, 100)).wins_by(KERNEL_MARGIN) for _ in range(400))
    assert least <= wins <= most


def test_a_few_lucky_rounds_or_a_tiny_gain_do_not_win():
    assert not Pairs(np.ones(5), np.full(5, 0.5)).wins_by(KERNEL_MARGIN)
    assert not Pairs(np.ones(99), np.full(99, 0.995)).wins_by(KERNEL_MARGIN)


def test_trials_go_to_the_kernels_that_cost_most():
    sites = [site_of(i, seconds, map(Knobs, range(1, 99))) for i, seconds in enumerate([8, 2, 0.01])]
    for _ in range(12):
        picks = next_picks(sites, 4, 4)
        assert [pick for plan in plans_of(picks) for pick in plan.items()] == sorted(
            picks, key=lambda pick: [k for s, k in picks if s is pick[0]].index(pick[1])
        )
        for site, knobs in picks:
            site.untried.remove(knobs)
            site.ratios[knobs] = 1.0
    assert [site.tried for site in sites] == [39, 9, 0]


def test_the_search_turns_towards_what_did_well():
    untried = [Knobs(tile, unroll) for tile in (1, 2) for unroll in (2, 4)]
    site = site_of(0, untried=untried, ratios={Knobs(1): 1.3, Knobs(2): 0.8})
    assert [knobs for _, knobs in next_picks([site], 2, 2)] == untried[2:]


def verdict_of(sites, truth, together=1.0):
    """`truth` is each candidate's real ratio, and `together` what any plan costs the whole on top."""

    def repeat(plans, until, profile):
        def times(plan, factor):
            calls = np.tile([truth.get((site, plan.get(site)), 1.0) for site in sites], (20, 1))
            return RoundTimes(calls.sum(1) * factor, calls)

        return [Duel(plan, times({}, 1), times(plan, together)) for plan in plans]

    trials = SimpleNamespace(sites=sites, stock=SimpleNamespace(has=bool), repeat=repeat)
    return decide(trials, 0, False, print)


def test_only_what_is_fast_again_is_chosen():
    lucky, fast = site_of(0, ratios={Knobs(1): 0.5}), site_of(1, ratios={Knobs(1): 0.7, Knobs(2): 0.9})
    truth = {(lucky, Knobs(1)): 1.1, (fast, Knobs(1)): 0.95, (fast, Knobs(2)): 0.8}
    verdict = verdict_of([lucky, fast], truth)
    assert verdict.plan == {fast: Knobs(2)} and verdict.ratios == {fast: pytest.approx(0.8)}
    assert verdict_of([lucky, fast], truth, together=1.2).plan == {}


@pytest.mark.parametrize(("now", "stays"), [(0.999, True), (1.05, False)])
def test_an_earlier_choice_stays_unless_it_has_become_slower(now, stays):
    site = site_of(0, ratios={Knobs(1): 0.9}, chosen=Knobs(1))
    assert bool(verdict_of([site], {(site, Knobs(1)): now}).plan) == stays


@pytest.mark.parametrize(
    ("noise", "untried", "reason"),
    [(0.3, 0, "too noisy to tell for 1 kernel;"), (0.002, 0, "defaults are best:"), (0.002, 7, "the other 7")],
)
def test_a_run_that_finds_nothing_says_why(noise, untried, reason):
    rng, site = np.random.default_rng(0), site_of(0, ratios={Knobs(1): 0.9})

    def times():
        return RoundTimes(whole := rng.lognormal(0, noise, 30), whole[:, None])

    def repeat(plans, until, profile):
        return [Duel(plan, times(), times()) for plan in plans]

    decision = decide(SimpleNamespace(sites=[site], stock=SimpleNamespace(has=bool), repeat=repeat), 0, False, print)
    assert not decision.plan and reason in why_nothing(decision, untried)
