import numpy as np
import pytest

from card_hf.evaluation import intervals


@pytest.mark.parametrize("group_count", [6, 40])
def test_intervals_cover_the_truth_although_a_groups_rows_are_alike(group_count):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(group_count), 10)
    trials = (rng.normal(size=group_count)[groups] + 0.1 * rng.normal(size=len(groups)) for _ in range(400))
    misses = sum(intervals.mean(values, groups).excludes_zero for values in trials)
    # 5% of 400 is 20, with a standard deviation of 4.4.
    assert 8 <= misses <= 32


def test_too_few_groups_give_a_value_and_no_interval():
    assert intervals.mean([1.0, 2.0, 6.0], [0, 0, 1]) == intervals.Estimate(3.0, None, None, 3)


@pytest.mark.parametrize(("flag", "bounds"), [(True, (0.6915, 1)), (False, (0, 0.3085))])
def test_a_share_of_all_or_none_gets_the_exact_binomial_interval_for_its_groups(flag, bounds):
    found = intervals.share([flag] * 30, np.arange(30) % 10)
    assert (found.low, found.high) == pytest.approx(bounds, abs=1e-4)


def test_a_perfect_correlation_on_a_few_pairs_is_not_certain():
    assert intervals.cosine(np.ones(6), np.ones(6), np.arange(6)).low < 0.2
