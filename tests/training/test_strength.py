import pytest

from card_hf.evaluation.metrics import Metrics
from card_hf.training.strength import choose_strength


@pytest.mark.parametrize(
    ("pairs", "has_edits", "strength"), [(10_000, False, 0.25), (400, False, 0.5), (20, False, 0.75), (20, True, 1.0)]
)
def test_the_usual_strength_gives_way_as_far_as_the_evidence_goes(pairs, has_edits, strength):
    worst = {0.0: 0.5, 0.25: 0.72, 0.5: 0.7, 0.75: 0.66, 1.0: 0.64}
    tried = {value: Metrics(0.8, accuracy, pairs, {}) for value, accuracy in worst.items()}
    assert choose_strength(tried, has_edits=has_edits) == strength


def test_a_small_group_that_is_all_right_by_luck_does_not_switch_debiasing_off():
    tried = {0.0: Metrics(0.9, 1.0, 9, {}), 0.75: Metrics(0.85, 0.85, 9, {})}
    assert choose_strength(tried, has_edits=False) == 0.75
