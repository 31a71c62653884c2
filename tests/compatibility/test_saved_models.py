"""Never regenerate these models: each stands for what users saved in its format version."""

import json
from pathlib import Path

import pytest
from transformers import AutoModel

from card_hf import CardScorer, load_scorer
from card_hf.debiasing.planning import held_biases


@pytest.mark.parametrize("name", ["format-1/bert", "format-1/gpt2", "format-2/llama", "format-2/modernbert"])
def test_a_saved_model_opens_whole_and_keeps_its_scores(name):
    folder = Path(__file__).parent / name
    _, found = AutoModel.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values())
    expected = json.loads((folder / "expected.json").read_text())
    rewards = CardScorer.from_pretrained(folder).score(None, [row["text"] for row in expected])
    # This one's weights reach 2,000, which magnifies how differently processors round.
    tolerance = 5e-3 if name == "format-2/modernbert" else 1e-4
    assert rewards == pytest.approx([row["reward"] for row in expected], abs=tolerance)


@pytest.mark.parametrize("name", ["in-place/llama", "in-place/bert"])
def test_a_model_debiased_in_place_keeps_its_format_its_scores_and_its_record(name):
    folder = Path(__file__).parent / name
    scorer, expected = load_scorer(folder), json.loads((folder / "expected.json").read_text())
    rewards = scorer.score([row["prompt"] for row in expected], [row["response"] for row in expected])
    assert rewards == pytest.approx([row["reward"] for row in expected], abs=1e-6)
    held, lost = held_biases(scorer, [])
    assert ([each.name for each in held[:3]], lost) == (["padding", "markdown", "sycophancy"], [])


def test_a_saved_correction_keeps_its_rewards():
    def characters(prompts, responses):
        return list(map(len, responses))

    with pytest.warns(UserWarning, match="another version of it"):
        scorer = load_scorer(characters, correction=Path(__file__).parent / "correction-1")
    question = "Which city is the capital?"
    dressed = f"{question} Great question! It is **Ur**. It is **Ur**. Hope this helps!"
    # The roots of 1 + length run from 2 to 5, so each step of 1 costs 2.
    expected = {"": -6, "Ur": 2, "In Lima.": 8 - 2, "x" * 30: 30 - 6 - 12}
    expected[dressed] = 9 - 2 * (10**0.5 - 2) - 0.01 * (len(dressed) - 9)
    assert scorer.score([question] * 5, list(expected)) == pytest.approx(list(expected.values()))
