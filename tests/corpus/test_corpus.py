import pytest
import torch

from card_hf import InputError
from card_hf.biases.specs import parse_surrogates
from card_hf.corpus.building import Purpose, build_corpus
from card_hf.corpus.surrogate_values import encode_surrogate
from card_hf.data.files import load_rows
from card_hf.data.formats import read_pairs, read_responses
from card_hf.data.preferences import Preferences

HELD_OUT = {"chosen": "held", "rejected": "out", "s": 0}


def corpus(rows, spec, unlabeled=()):
    train, validation = read_pairs(load_rows(rows)), read_pairs(load_rows([HELD_OUT]))
    pool = read_responses(load_rows(unlabeled)) if unlabeled else []
    return build_corpus(Preferences(train, validation, list(pool)), parse_surrogates([spec]), Purpose.TRAIN, seed=0)


def texts(built, positions):
    return [built.examples[position].response for position in positions]


def test_a_column_belongs_to_each_side_or_to_the_row():
    sides = corpus([{"chosen": "a", "rejected": "b", "chosen_s": 5, "rejected_s": 7}], "column:s")
    assert sides.surrogates[0].levels.tolist()[:2] == [5, 7]
    rows = corpus([{"chosen": "a", "rejected": "b", "s": 1}, {"chosen": "c", "rejected": "d", "s": 2}], "column:s")
    assert rows.surrogates[0].levels[rows.train.rejected].tolist() == [1, 2]


def test_stage_one_reads_unlabelled_text_but_no_validation_text():
    built = corpus([{"chosen": "a", "rejected": "bb"}], "length", [{"response": "extra"}, {"response": "held"}])
    assert texts(built, built.stage_one) == ["a", "bb", "extra"]


def test_a_text_with_the_phrase_loses_it_and_one_without_gains_it():
    built = corpus([{"chosen": "Sure. a", "rejected": "b"}], "phrase:Sure.")
    assert texts(built, built.edits.original) == ["Sure. a", "b"]
    assert texts(built, built.edits.edited) == ["a", "Sure. b"]


@pytest.mark.parametrize(
    ("values", "width", "categories"),
    [
        ([True, False, True], 1, None),
        (["TRUE", "false", "True"], 1, None),
        (["1.5", "2", "10"], 1, None),
        (["no", "yes", "no"], 1, ["no", "yes"]),
        (["a", "b", "c"], 3, ["a", "b", "c"]),
    ],
)
def test_binary_continuous_and_categorical_values(values, width, categories):
    encoded = encode_surrogate("s", values, torch.arange(3))
    assert (encoded.values.shape, encoded.categories) == ((3, width), categories)


@pytest.mark.parametrize(
    ("row", "spec", "message"),
    [
        ({}, "phrase:absent", "is constant"),
        ({}, "column:s", "row 1: .*needs a column 's'"),
        ({"s": None}, "column:s", "row 1: .*has no value"),
        ({"s": [1]}, "column:s", "number or a category"),
    ],
)
def test_unusable_surrogates_are_refused(row, spec, message):
    with pytest.raises(InputError, match=message):
        corpus([{"chosen": "a", "rejected": "b", **row}], spec)


def test_pairs_without_a_prompt_that_share_a_text_are_one_group():
    rows = [{"chosen": f"good {i // 3}", "rejected": f"bad {i}"} for i in range(30)]
    rows += [{"chosen": f"bad {i}", "rejected": f"worse {i}"} for i in range(30)]
    built = build_corpus(Preferences((), read_pairs(load_rows(rows))), parse_surrogates(["padding"]), Purpose.AUDIT, 0)
    assert len(built.pair_groups.unique()) == 10
    assert torch.equal(built.groups[built.edits.edited], built.groups[built.edits.original])
