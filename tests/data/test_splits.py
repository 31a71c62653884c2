import random

import pytest

import card_hf
from card_hf.data.options import SplitOptions
from card_hf.data.preferences import read_preferences
from tests import tiny


def split(rows, **settings):
    return read_preferences(rows, None, None, SplitOptions(**settings))


def texts(pairs):
    return {side.response for pair in pairs for side in pair.examples}


@pytest.mark.parametrize("seed", range(3))
def test_equal_texts_without_a_prompt_stay_on_one_side(seed):
    rows = [{"chosen": f"a{i}", "rejected": other} for i in range(40) for other in (f"b{i}", f"b{i}", f"c{i // 2}")]
    data = split(random.Random(seed).sample(rows, len(rows)), data_seed=seed)
    assert texts(data.train).isdisjoint(texts(data.validation))
    assert len(data.validation) == 18


def test_where_one_text_links_all_pairs_copies_still_stay_together_and_a_warning_says_so():
    data = split([{"chosen": f"a{i % 20}", "rejected": "No."} for i in range(60)])
    assert texts(data.train) & texts(data.validation) == {"No."}
    assert "linked by texts" in data.notes[0]


@pytest.mark.slow
def test_one_validation_group_gives_no_verdict(quick, settings, classifier, tmp_path):
    rows, held_out = tiny.pairs(), [row | {"task": "one"} for row in tiny.pairs(40, seed=1)]
    given = {"eval_dataset": held_out, "group_column": "task", "strength": 1}
    trained = card_hf.train(rows, "length", output_dir=tmp_path, **quick | given)
    debiased = card_hf.debias(classifier("bert"), rows, "length", **settings | given).summary
    assert str(trained.summary).startswith("Cannot tell")
    assert not any(bias.is_tested for own in trained.report.models.values() for bias in own.biases.values())
    assert str(debiased).startswith("Cannot tell")
