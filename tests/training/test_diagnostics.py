import random

import pytest

import card_hf
from card_hf.training.diagnostics import dependence_warnings
from tests import tiny


def verdicts(tied):
    """Rows whose topic tells, or does not tell, which of two fixed responses wins."""
    rng = random.Random(0)
    rows = []
    for number, prompt in enumerate(sorted(set(tiny.TEXTS))):
        chosen, rejected = rng.sample(["water", "bread"], 2)
        topic = chosen if tied else f"topic {number % 2}"
        rows.append({"prompt": prompt[:60] + f" {number} ", "chosen": chosen, "rejected": rejected, "topic": topic})
    return rows


@pytest.mark.parametrize("tied", [True, False])
def test_a_surrogate_of_the_row_that_tells_the_winner_is_named_with_the_remedy(quick, tied):
    notes = " ".join(card_hf.train(verdicts(tied), "column:topic", **quick).summary.notes)
    assert ("column:topic decides nearly every training pair" in notes) == tied
    assert ("or unlabeled text in which the two are unrelated" in notes) == tied


@pytest.mark.parametrize(
    ("dependence", "strength", "pairs", "remedy"),
    [
        (0.2, 1.0, 200, "Add unlabeled text"),
        (0.2, 0.5, 200, "Raise the strength"),
        (0.2, 0.0, 200, None),
        (0.2, 1.0, 10, None),
        (0.02, 1.0, 200, None),
        (None, 1.0, 200, None),
    ],
)
def test_high_held_out_dependence_is_named_with_the_remedy(dependence, strength, pairs, remedy):
    metrics = {} if dependence is None else {"length": dependence}
    assert [remedy in line for line in dependence_warnings(metrics, strength, pairs)] == ([True] if remedy else [])
