"""On made-up leads: a reward is a quality plus a multiple of a size, and the trusted labels are known."""

import numpy as np
import pytest

from card_hf.evaluation.trusted import consult, most_telling


def leads(seed, worth_of_size, count=100):
    """The quality's and the size's, with a tenth of the labels wrong."""
    rng = np.random.default_rng(seed)
    quality, size = rng.normal(size=(2, count))
    signs = np.sign(quality + worth_of_size * size) * np.where(np.arange(count) % 10, 1, -1)
    return quality * signs, size * signs


def ruling(seed, worth_of_size, count=100):
    quality, size = leads(seed, worth_of_size, count)
    return consult(quality + 2 * size, quality + 2 * size, -2 * size[None], np.arange(count))


@pytest.mark.parametrize(("worth", "share"), [(0, 1), (1, 0.5), (2, 0)])
def test_as_much_of_a_correlation_stays_as_the_labels_support(worth, share):
    assert np.mean([ruling(seed, worth, 200).shares for seed in range(10)]) == pytest.approx(share, abs=0.1)


def test_with_weak_evidence_nothing_changes():
    assert [ruling(seed, 0, count=2).shares for seed in range(5)] == [[0]] * 5


def test_a_reward_that_was_right_already_is_rarely_called_truer():
    assert sum(ruling(seed, 2).change.sign > 0 for seed in range(60)) <= 1
    assert sum(ruling(seed, 0).change.sign > 0 for seed in range(20)) >= 16


def test_no_pair_is_judged_by_a_share_that_it_chose():
    """Only the first group speaks against the size, so no pair gains."""
    source, groups = np.array([-1.0] * 30 + [1.0] * 10), np.array([0] * 30 + list(range(1, 11)))
    found = consult(source, source, 2.0 * (groups == 0)[None], groups)
    assert found.shares[0] > 0.5
    assert found.change.value == 0


def test_a_worse_result_is_refused_and_a_tie_is_half_a_win():
    quality, size = leads(0, 0)
    assert consult(quality, size, np.zeros((0, 100)), np.arange(100)).is_vetoed
    found = consult(0 * quality, quality, np.zeros((0, 100)), np.arange(100))
    assert (found.is_vetoed, found.before.value, found.after.value) == (False, 0.5, pytest.approx(0.9))


def test_the_widest_disagreements_are_labelled_first():
    assert most_telling(np.array([3, 0.1, 2, -1]), np.array([3, -3, -2, 1])).tolist() == [2, 3, 1, 0]
