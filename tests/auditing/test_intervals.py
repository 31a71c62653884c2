import numpy as np
import pytest

from card_hf.auditing import intervals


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
