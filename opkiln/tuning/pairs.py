"""Judging times that were taken in turns, so that each pair of them shares its noise."""

import math
from dataclasses import dataclass

import numpy as np

LEAST_PAIRS = 16  # of which a winner may lose two
_SURE = 3.0  # standard deviations of the sign test: equal code passes it about once in 700 times


@dataclass(frozen=True)
class Pairs:
    """The default's time and a rival's in each round."""

    default: np.ndarray
    rival: np.ndarray

    @property
    def ratio(self) -> float:
        """The median, which stalls in a minority of the rounds do not move."""
        tick = 1e-9  # a coarse clock can read zero
        return float(np.median((self.rival + tick) / (self.default + tick)))

    @property
    def won(self) -> int:
        """In how many rounds the rival was the faster."""
        return int(np.count_nonzero(self.rival < self.default))

    def wins_by(self, margin: float) -> bool:
        """Whether the rival saves that share of the time, and wins more rounds than luck explains."""
        rounds = len(self.default)
        return self.ratio <= 1 - margin and 2 * self.won - rounds >= _SURE * math.sqrt(rounds)

    def may_win_by(self, margin: float) -> bool:
        """Whether the rounds, by the same test, fail to rule out that the rival saves that share."""
        rounds, short = len(self.default), np.count_nonzero(self.rival > (1 - margin) * self.default)
        return bool(2 * short - rounds < _SURE * math.sqrt(rounds))
