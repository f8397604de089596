"""What `tune` says at its end."""

import shlex
from collections import Counter
from collections.abc import Iterator

import numpy as np

from opkiln.reports.tables import microseconds
from opkiln.tuning.decision import Decision
from opkiln.tuning.session import Session


def closing_lines(session: Session) -> Iterator[str]:
    total = session.tried + sum(len(site.untried) for site in session.sites)
    faults = Counter(result for site in session.sites for result in site.faults.values())
    resumed = f", {session.resumed} of them in earlier runs" if session.resumed else ""
    left_out = "".join(f"; {count} {result}" for result, count in faults.items())
    yield f"tried {session.tried} of {total} candidates for {session.target} on {session.processor}{resumed}{left_out}"
    if (decision := session.decision) is None:
        yield f"the time ran out before the final race; {session.path} keeps every trial, and a rerun goes on from them"
        return
    if race := decision.race:
        yield (
            f"final race: {microseconds(float(np.median(race.default)))} us untuned, {race.ratio - 1:+.1%} tuned, "
            f"which was the faster in {race.won} of {len(race.default)} rounds"
        )
    if decision.plan:
        flags = shlex.join(["--tuning", str(session.path), *session.stock.build_flags])
        yield f"tuned {len(decision.plan)} of {len(session.sites)} kernels; build with {flags}"
    else:
        yield f"tuned 0 of {len(session.sites)} kernels: nothing was surely faster, so the defaults stay"
        yield why_nothing(decision, total - session.tried, session.stock.left_out)


def why_nothing(decision: Decision, untried: int, left_out: int = 0) -> str:
    if decision.in_doubt:
        return (
            f"the times were too noisy to tell for {decision.in_doubt} kernel{'s' * (decision.in_doubt > 1)}; "
            "run again on a quieter machine, or with more --seconds"
        )
    if untried:
        return f"the defaults are best of what was tried; run again to go on with the other {untried} candidates"
    if left_out:
        return f"the defaults are best of the bundle's; `--prepare --tuning` goes on with {left_out} other candidates"
    return "the defaults are best: every candidate was tried, and none gains enough to count"
