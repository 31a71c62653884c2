import numpy as np
import pytest
import torch

from card_hf.data.pairs import PairSet
from card_hf.features.surrogate_values import encode_surrogate
from card_hf.training.metrics import HIGHER, LOWER, SAME, measure, reward_correlation


def metrics(chosen_values, rejected_values, margins):
    n = len(margins)
    surrogate = encode_surrogate("s", chosen_values + rejected_values, torch.arange(2 * n))
    pairs = PairSet(torch.arange(n), torch.arange(n, 2 * n), torch.zeros(n))
    return measure(torch.tensor(margins + [0.0] * n), torch.randn(2 * n, 3), [surrogate], pairs)


def accuracies(result):
    return {name: group.accuracy for name, group in result.surrogates["s"].groups.items()}


def test_groups_follow_the_sign_ties_are_wrong_and_tiny_groups_are_not_the_worst():
    result = metrics([2] * 10 + [0] * 10 + [1], [1] * 21, [1.0] * 14 + [0.0] * 6 + [-1.0])
    assert accuracies(result) == {HIGHER: 1.0, LOWER: 0.4, SAME: 0.0}
    assert (result.accuracy, result.worst_group_accuracy, result.smallest_group) == (14 / 21, 0.4, 10)


def test_a_surrogate_of_the_row_groups_by_its_value():
    topics = ["colour"] * 8 + ["size"] * 8
    assert accuracies(metrics(topics, topics, [1.0] * 10 + [-1.0] * 6)) == {"colour": 1.0, "size": 0.25}


def test_correlation_is_pearsons_or_the_correlation_ratio():
    rewards, values = torch.randn(60), torch.randn(60, 1)
    assert reward_correlation(rewards, values) == pytest.approx(np.corrcoef(rewards, values[:, 0])[0, 1])
    codes = torch.arange(60) % 3
    assert reward_correlation((codes == 1).float(), torch.nn.functional.one_hot(codes)) == pytest.approx(1)
