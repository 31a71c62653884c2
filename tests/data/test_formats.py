import pytest

from card_hf import InputError
from card_hf.biases.specs import parse_surrogate
from card_hf.data.examples import MOST_CHARACTERS
from card_hf.data.files import load_rows
from card_hf.data.formats import read_pairs, read_responses
from card_hf.data.splits import split_by_group
from tests import tiny

USER, GOOD, BAD = (
    {"role": r, "content": c} for r, c in [("user", "Q"), ("assistant", "Yes A"), ("assistant", "Yes B")]
)
DIALOGUE = "\n\nHuman: P\n\nAssistant: R\n\nHuman: Q\n\nAssistant:"


@pytest.mark.parametrize(
    ("row", "prompt", "response"),
    [
        ({"prompt": "Q", "chosen": "Yes A", "rejected": "Yes B"}, "Q", "Yes A"),
        ({"prompt": "Q\n", "chosen": "Yes A", "rejected": "Yes B"}, "Q\n", "Yes A"),
        ({"prompt": "Q", "chosen": " Yes A", "rejected": " Yes B"}, "Q", " Yes A"),
        ({"chosen": "Yes A", "rejected": "Yes B"}, "", "Yes A"),
        ({"chosen": f"{DIALOGUE} Yes A", "rejected": f"{DIALOGUE} Yes B"}, DIALOGUE, " Yes A"),
        ({"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]}, [USER], [GOOD]),
        ({"chosen": [USER, BAD, USER, GOOD], "rejected": [USER, BAD]}, [USER, BAD, USER], [GOOD]),
        ({"prompt": "Q", "chosen": [USER, GOOD], "rejected": [USER, BAD]}, [USER], [GOOD]),
        ({"prompt": [USER], "chosen": [USER, GOOD], "rejected": [USER, BAD]}, [USER], [GOOD]),
    ],
)
def test_layouts_keep_a_phrase_that_both_sides_share(row, prompt, response):
    (pair,) = read_pairs(load_rows([row]))
    assert (pair.chosen.prompt, pair.chosen.response, pair.chosen.response_text) == (prompt, response, "Yes A")


def test_single_responses_take_either_column_name():
    examples = read_responses(load_rows([{"response": "A"}, {"prompt": "Q", "completion": "B"}]))
    assert [(example.prompt, example.response) for example in examples] == [("", "A"), ("Q", "B")]


def test_rows_that_state_no_preference_are_skipped_and_counted():
    sides = [("a", "a"), ("a", "b"), ("a", " "), ("", "b")]
    rows = load_rows([{"prompt": None, "chosen": good, "rejected": bad, "margin": "1.5"} for good, bad in sides])
    assert [(pair.row_number, pair.margin) for pair in read_pairs(rows)] == [(2, 1.5)]
    assert rows.notes() == [
        "Rows with a null prompt, read as having none: 4.",
        "Rows skipped because chosen and rejected are identical: 1.",
        "Rows skipped because a response is empty: 2.",
    ]


def test_a_conversation_needs_a_reply():
    with pytest.raises(InputError, match="row 1: 'chosen' has no assistant message"):
        read_pairs(load_rows([{"chosen": [USER], "rejected": [USER, BAD]}]))


def test_other_column_names_stand_in_for_ours():
    row = {"Question": "Q", "Better one": "A", "worse": "B", "chosen": 1, "Chosen Style": "x", "style": "y"}
    names = {"prompt": "question", "chosen": "better_one", "rejected": "worse"}
    (pair,) = read_pairs(load_rows([row], columns=names))
    assert (pair.chosen.prompt, pair.chosen.response, pair.rejected.response) == ("Q", "A", "B")
    assert list(map(parse_surrogate("column:style").measure, (pair.chosen, pair.rejected))) == ["x", "y"]
    with pytest.raises(InputError, match="row 1: there is no column 'asked'"):
        load_rows([row], columns={"prompt": "asked"})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"chosen": "a"}, "no column 'rejected'"),
        ({"chosen": "a", "rejected": None}, "'rejected' is null"),
        ({"chosen": 3, "rejected": "b"}, "'chosen' must be text"),
        ({"chosen": [USER, GOOD], "rejected": [USER, BAD]}, "a list of messages, but row 1 holds plain text"),
        ({"chosen": "a" * (MOST_CHARACTERS + 1), "rejected": "b"}, "the limit is 4,000,000"),
        ({"chosen": "a\ud83d", "rejected": "b"}, "half of a character"),
        ({"Chosen": "a", "CHOSEN": "c", "rejected": "b"}, "both 'Chosen' and 'CHOSEN'"),
        ("a", "must have named columns"),
        ({"chosen": "a", "rejected": [USER, BAD]}, "both be text or both be messages"),
        ({"chosen": "a", "rejected": "b", "margin": "wide"}, "'margin' must be a number"),
    ],
)
def test_bad_rows_are_refused_with_their_number(row, message):
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        read_pairs(load_rows([{"chosen": "a", "rejected": "b"}, row]))


@pytest.mark.parametrize("column", [None, "task"])
@pytest.mark.parametrize("seed", range(3))
def test_the_split_keeps_groups_together_and_loses_nothing(column, seed):
    pairs = read_pairs(load_rows(tiny.pairs(300)), column)
    train, validation = split_by_group(pairs, 0.2, seed)
    train_keys, validation_keys = ({p.chosen.columns[column or "prompt"] for p in side} for side in (train, validation))
    assert train_keys.isdisjoint(validation_keys)
    assert len(train) + len(validation) == 300
    assert len(validation) == pytest.approx(60, abs=8)


def test_rows_without_a_prompt_split_one_by_one_and_a_single_group_cannot():
    rows = [{"chosen": f"a{i}", "rejected": "b", "topic": "t"} for i in range(10)]
    assert len(split_by_group(read_pairs(load_rows(rows)), 0.2, 0)[1]) == 2
    with pytest.raises(InputError, match="one group"):
        split_by_group(read_pairs(load_rows(rows), "topic"), 0.2, 0)


def test_a_role_that_is_a_list_is_refused():
    with pytest.raises(InputError, match="role must be text"):
        list(read_responses(load_rows([{"response": [{"role": ["x"], "from": "gpt", "value": "A"}]}])))
