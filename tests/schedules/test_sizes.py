"""The algebra of open sizes, against the same arithmetic on numbers."""

import itertools
import operator
import pickle
import random

import pytest

from opkiln.schedules.size_parser import parsed
from opkiln.schedules.sizes import (
    NeedsFixedSize,
    ceil_div,
    dimension,
    exact_quotient,
    least,
    maximum,
    minimum,
    most,
    pinned,
    solved,
    spelled,
)

RANGES = {"n": range(1, 8), "in": range(12)}
N, M = (dimension(name, values[0], values[-1]) for name, values in RANGES.items())


def random_pair(rng, depth):
    """A size, and a function that computes it on numbers."""
    if depth == 0:
        number = rng.randint(-5, 9)
        return rng.choice([(N, lambda n, m: n), (M, lambda n, m: m), (number, lambda n, m: number)])
    (a, f), (b, g), divisor = random_pair(rng, depth - 1), random_pair(rng, depth - 1), rng.choice([2, 3, 4, 6, -2])
    if rng.random() < 0.35:
        by_number = rng.choice([operator.floordiv, operator.mod])
        return by_number(a, divisor), lambda n, m: by_number(f(n, m), divisor)
    both = [(operator.add,) * 2, (operator.sub,) * 2, (operator.mul,) * 2, (maximum, max), (minimum, min)]
    on_sizes, on_numbers = rng.choice(both)
    return on_sizes(a, b), lambda n, m: on_numbers(f(n, m), g(n, m))


@pytest.mark.parametrize("seed", range(4))
def test_values_bounds_and_text_agree_with_arithmetic(seed):
    rng = random.Random(seed)
    for _ in range(60):
        size, function = random_pair(rng, 3)
        points = list(itertools.product(*RANGES.values()))
        wanted = [function(*point) for point in points]
        assert least(size) <= min(wanted) and max(wanted) <= most(size), size
        for form in (size, parsed(spelled(size)), pickle.loads(pickle.dumps(size))):
            assert [pinned(form, dict(zip(RANGES, point, strict=True))) for point in points[::5]] == wanted[::5], size


def test_equal_sizes_have_one_form():
    height = dimension("height", 32, 512)
    assert ((height + 2 - 3) // 2 + 1 + 2 - 3) // 2 + 1 == ceil_div(height, 4)
    assert ceil_div(height // 32 * 32, 2) == height // 32 * 16
    assert minimum(height, 512) == height and maximum(height - 5, 0) == height - 5
    assert dimension("batch", 1, 1) == 1


def test_a_sum_can_be_a_divisor():
    assert (N + M) * N * 64 // (N + M) == N * 64
    assert exact_quotient(N * M + 1, N) is None


def test_an_order_is_told_from_the_bounds_or_refused():
    assert N * (M + 1) >= N and maximum(5 - N, 0) + 2 * N - 1 <= 9 + 2 * maximum(N - 5, 0)
    with pytest.raises(NeedsFixedSize, match="pin 'n'"):
        assert N < 4


def test_dimensions_follow_from_shapes():
    assert solved([(N + M, 9), (N // 2 * 2, 4)]) == {"n": 4, "in": 5}


@pytest.mark.parametrize("text", ["", "n +", "n/0", "n/m", "1.5", "f(n)", "n.real"])
def test_other_text_is_no_size(text):
    with pytest.raises(ValueError, match="is no size"):
        parsed(text)
