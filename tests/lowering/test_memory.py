import random
from itertools import combinations

import pytest
from support.lowered import lowered
from support.random_graphs import random_network

from opkiln.codegen.lowering import memory
from opkiln.codegen.program import Block


@pytest.mark.parametrize("seed", range(20))
def test_blocks_that_are_alive_together_do_not_overlap_and_waste_little(seed):
    numbers = random.Random(seed)
    lives = [(step, step + numbers.choice([1, 1, 1, 2, 3, 9])) for step in range(60)]
    planned = memory.plan([Block("", 0, 64 * numbers.randint(1, 200), first, last) for first, last in lives])

    assert [(block.first_step, block.last_step) for block in planned] == lives
    for a, b in combinations(planned, 2):
        together = a.first_step <= b.last_step and b.first_step <= a.last_step
        assert not (together and a.offset < b.offset + b.size and b.offset < a.offset + a.size)
    assert memory.extent(planned) <= 1.25 * memory.most_alive(planned)


def test_most_alive_counts_a_block_through_its_last_step():
    assert memory.most_alive([Block("", 0, 64, 0, 1), Block("", 0, 128, 1, 2), Block("", 0, 32, 2, 2)]) == 192


@pytest.mark.parametrize("seed", range(12))
def test_a_networks_workspace_is_near_the_most_bytes_alive(seed):
    function = lowered(random_network(seed)[0])
    assert function.workspace_bytes + function.scratch_bytes <= 1.25 * memory.most_alive(function.blocks) + 64
