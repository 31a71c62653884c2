import numpy as np
import pytest
import torch

import card_hf
from card_hf.evaluation.metrics import HIGHER, LOWER, SAME, reward_correlation


def metrics(chosen_values, rejected_values, margins):
    rows = [
        {"prompt": f"{i} ", "chosen": str(margin), "rejected": "0", "chosen_s": chosen, "rejected_s": rejected}
        for i, (chosen, rejected, margin) in enumerate(zip(chosen_values, rejected_values, margins, strict=True))
    ]
    report = card_hf.audit({"m": lambda _, texts: list(map(float, texts))}, rows, "column:s")
    return report.models["m"]


def accuracies(result):
    return {name: group.value for name, group in result.biases["column:s"].accuracy_by_group.items()}


def test_groups_follow_the_sign_ties_are_wrong_and_tiny_groups_are_not_the_worst():
    result = metrics([2] * 10 + [0] * 10 + [1], [1] * 21, [1.0] * 14 + [0.0] * 6 + [-1.0])
    assert accuracies(result) == {HIGHER: 1.0, LOWER: 0.4, SAME: 0.0}
    assert (result.accuracy.value, result.worst_group_accuracy) == (14 / 21, 0.4)


def test_a_surrogate_of_the_row_groups_by_its_value():
    topics = ["colour"] * 8 + ["size"] * 8
    assert accuracies(metrics(topics, topics, [1.0] * 10 + [-1.0] * 6)) == {"colour": 1.0, "size": 0.25}


def test_correlation_is_pearsons_or_the_correlation_ratio():
    rewards, values = torch.randn(60), torch.randn(60, 1)
    assert reward_correlation(rewards, values) == pytest.approx(np.corrcoef(rewards, values[:, 0])[0, 1])
    codes = torch.arange(60) % 3
    assert reward_correlation((codes == 1).float(), torch.nn.functional.one_hot(codes)) == pytest.approx(1)
