"""The allocator against brute force."""

import itertools

import numpy as np
import pytest

from actnn.plan.allocation import allocate

BITS = np.array([1, 2, 3, 4, 8])


def problem(seed, count):
    random = np.random.default_rng(seed)
    harm, size = 10 ** random.uniform(-4, 0, count), 10 ** random.uniform(3, 5, count)
    loss, load = np.outer(harm, (2.0**BITS - 1) ** -2), np.outer(size, BITS)
    return loss, load, random.uniform(1.1, 7.9) * size.sum()


def total(table, choice):
    return table[np.arange(len(table)), choice].sum(-1)


def least_loss(loss, load, limit):
    choices = np.array(list(itertools.product(range(len(BITS)), repeat=len(loss))))
    return total(loss, choices)[total(load, choices) <= limit].min()


@pytest.mark.parametrize("count", [1, 2, 4, 7])
@pytest.mark.parametrize("seed", range(10))
def test_small_cases_are_optimal_both_ways_round(seed, count):
    loss, load, limit = problem(seed, count)
    choice = allocate(loss, load, limit)
    assert total(load, choice) <= limit
    assert total(loss, choice) == pytest.approx(least_loss(loss, load, limit))
    allowed = 3 * total(loss, choice)
    assert total(load, allocate(load, loss, allowed)) == pytest.approx(
        least_loss(load, loss, allowed)
    )


@pytest.mark.parametrize("seed", range(2))
def test_larger_cases_are_nearly_optimal(seed):
    loss, load, limit = problem(seed, 9)
    choice = allocate(loss, load, limit)
    assert total(load, choice) <= limit
    assert total(loss, choice) <= 1.05 * least_loss(loss, load, limit)


def test_equal_items_use_up_the_limit():
    loss, load = np.tile((2.0**BITS - 1) ** -2, (500, 1)), np.tile(BITS * 1.0, (500, 1))
    assert total(load, allocate(loss, load, 1251)) == 1251


def test_a_limit_out_of_reach_gives_the_least_load():
    loss, load, _ = problem(0, 5)
    assert not allocate(loss, load, 1).any()
