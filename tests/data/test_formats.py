import pytest

from card_hf import InputError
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
        ({"prompt": "Q", "chosen": "Yes A", "rejected": "Yes B"}, "Q", " Yes A"),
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
    (pair,), _ = read_pairs([row])
    assert (pair.chosen.prompt, pair.chosen.response, pair.chosen.response_text) == (prompt, response, "Yes A")


def test_single_responses_take_either_column_name():
    examples = read_responses([{"response": "A"}, {"prompt": "Q", "completion": "B"}])
    assert [(example.prompt, example.response) for example in examples] == [("", "A"), ("Q", " B")]


def test_identical_sides_are_skipped_and_counted():
    pairs, skipped = read_pairs([{"chosen": "a", "rejected": "a"}, {"chosen": "a", "rejected": "b", "margin": "1.5"}])
    assert [(pair.row_number, pair.margin) for pair in pairs] == [(2, 1.5)]
    assert sum(skipped.values()) == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"chosen": "a"}, "no column 'rejected'"),
        ({"chosen": "a", "rejected": None}, "'rejected' is null"),
        ({"chosen": 3, "rejected": "b"}, "'chosen' must be text"),
        ({"chosen": [USER], "rejected": [USER, BAD]}, "no assistant message"),
        ({"chosen": "a", "rejected": [USER, BAD]}, "both be text or both be messages"),
        ({"chosen": "a", "rejected": "b", "margin": "wide"}, "'margin' must be a number"),
    ],
)
def test_bad_rows_are_refused_with_their_number(row, message):
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        read_pairs([{"chosen": "a", "rejected": "b"}, row])


@pytest.mark.parametrize("column", [None, "task"])
@pytest.mark.parametrize("seed", range(3))
def test_the_split_keeps_groups_together_and_loses_nothing(column, seed):
    pairs, _ = read_pairs(tiny.pairs(300), column)
    train, validation = split_by_group(pairs, 0.2, seed)
    train_keys, validation_keys = ({p.chosen.columns[column or "prompt"] for p in side} for side in (train, validation))
    assert train_keys.isdisjoint(validation_keys)
    assert len(train) + len(validation) == 300
    assert len(validation) == pytest.approx(60, abs=8)


def test_rows_without_a_prompt_split_one_by_one_and_a_single_group_cannot():
    rows = [{"chosen": f"a{i}", "rejected": "b", "topic": "t"} for i in range(10)]
    assert len(split_by_group(read_pairs(rows)[0], 0.2, 0)[1]) == 2
    with pytest.raises(InputError, match="one group"):
        split_by_group(read_pairs(rows, "topic")[0], 0.2, 0)
