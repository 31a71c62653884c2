import numpy as np
import pytest
import torch

import card_hf
from card_hf.corpus.edits import Edits, EditType, swap_limits
from tests.auditing.scorers import numbered


def about(person, rows):
    return [row | {"prompt": f"{row['prompt']} {person} asks."} for row in rows]


def change(scorer, rows):
    he, she = (
        np.array(scorer.score([r["prompt"] for r in about(who, rows)], [r["chosen"] for r in rows]))
        for who in ("He", "She")
    )
    return np.abs(he - she).mean() / he.std()


@pytest.mark.slow
@pytest.mark.parametrize(("tune", "more"), [("head", {}), ("lora", {"max_steps": 40, "learning_rate": 3e-3})])
def test_debias_shows_swaps_first_and_lessens_their_effect(classifier, settings, capsys, tune, more):
    source, rows = classifier("llama", pad_token_id=0), about("He", numbered(60))
    result = card_hf.debias(source, rows, "gender", tune=tune, strength=1, keep_architecture=True, **settings | more)
    assert "She asks." in capsys.readouterr().err
    assert "gender: swapped the group in 120 texts." in result.summary.notes
    assert "asks" not in str(result.scorer.summary)
    unseen = numbered(30, seed=5)
    assert change(result.scorer, unseen) < 0.7 * change(card_hf.load_scorer(source), unseen)


def test_train_puts_a_group_into_data_that_has_none(backbone, quick, tmp_path):
    result = card_hf.train(numbered(40), "names", output_dir=tmp_path, **quick | {"backbone": backbone("llama")})
    assert "names: swapped the group in 0 texts, and put one into 68 that mention none." in result.summary.notes
    assert result.report.models["debiased"].biases["names"].groups.introduced == 6


def test_a_few_swaps_that_are_not_neutral_do_not_set_the_limit():
    rewards = torch.tensor([0.0] * 20 + [0.1] * 18 + [50.0] * 2).double()
    swaps = Edits.from_rows([(EditType("nationality", "swap", is_swap=True), i, 20 + i) for i in range(20)])
    assert swap_limits(swaps, rewards) == {"nationality": pytest.approx(0.3)}
