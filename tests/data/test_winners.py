"""Winners in other codings, several votes, nested columns and rated responses."""

import pytest

import card_hf
from card_hf import InputError
from card_hf.data.files import load_rows
from card_hf.data.formats import read_pairs
from card_hf.data.options import DataOptions
from card_hf.data.preferences import read_data
from tests import tiny

LETTERS = {"prompt": "Q?", "response_A": "one", "response_B": "two"}
NUMBERS = {"prompt": "Q?", "output_1": "one", "output_2": "two"}


def winners(rows, codes=None, **columns):
    return [pair.chosen.response_text for pair in read_pairs(load_rows(rows, columns=columns), winner_codes=codes)]


@pytest.mark.parametrize(
    ("sides", "column", "values", "codes"),
    [
        (LETTERS, "label", ["A>B", "B>>A", "A=B"], None),
        (LETTERS, "winner", ["left", "right", "tie"], None),
        (NUMBERS, "preference", [1.0002, "1.97", 1.5], None),
        (NUMBERS, "label", [0, 1, 2], "0,1,2"),
        (NUMBERS, "label", [0.2, 0.9, 0.5], "0,1"),
        (LETTERS, "labels", [True, False, "?"], "true,false,?"),
        (LETTERS, "label", [1, -1, 0], (1, -1, 0)),
    ],
)
def test_the_first_the_second_and_a_tie(sides, column, values, codes):
    assert winners([sides | {column: value} for value in values], codes) == ["one", "two"]


@pytest.mark.parametrize(
    ("row", "codes", "message"),
    [
        (NUMBERS | {"label": 1}, None, "--winner_codes"),
        (NUMBERS | {"best_index": 1}, None, "--winner_codes"),
        (LETTERS | {"preference": 0.8}, None, "--winner_codes"),
        ({"response1": "one", "response2": "two", "overall_preference": 0.3}, None, "--winner_codes"),
        (NUMBERS | {"label": 2}, "0,1", "not among the winner_codes"),
        (NUMBERS | {"label": 1}, "1,1", "two or three different values"),
        ({"prompt": "Q?", "responses": ["one", "two"], "best": 1}, "1,2", "winner_codes needs two responses"),
    ],
)
def test_an_uncertain_coding_is_refused(row, codes, message):
    with pytest.raises(InputError, match=message):
        winners([row], codes)


def test_codes_for_named_responses_need_the_winners_column():
    with pytest.raises(InputError, match="Pass winner_column too"):
        DataOptions(chosen_column="x", rejected_column="y", winner_codes="0,1")


def test_each_vote_is_a_pair_with_its_own_annotator():
    votes = [{"for": "a", "by": "x"}, {"for": "tie", "by": "y"}, {"for": "b", "by": "z"}]
    rows = load_rows([LETTERS | {"votes": votes}, LETTERS | {"votes": []}], columns={"winner": "votes.for"})
    pairs = read_pairs(rows, annotator_column="votes.by")
    assert [(pair.chosen.response_text, pair.annotator) for pair in pairs] == [("one", "x"), ("two", "z")]
    assert rows.notes() == [
        "Rows with a tie among their votes, which was skipped: 1.",
        "Rows skipped because they have no votes: 1.",
    ]
    assert winners([LETTERS | {"votes_a": 1, "votes_b": 4}]) == ["two"]


def test_paths_lead_into_nested_columns():
    row = {"info": {"post": "Q?", "id": 7}, "texts": [{"text": "one"}, {"text": "two"}], "pick": 1}
    columns = {"prompt": "info.post", "chosen": "texts.0.text", "rejected": "texts.1.text", "winner": "pick"}
    (pair,) = read_pairs(load_rows([row], columns=columns), "info.id", winner_codes="0,1")
    assert (pair.chosen.prompt_text, pair.chosen.response_text) == ("Q?", "two")
    with pytest.raises(InputError, match=r"no column 'info\.title'"):
        load_rows([row], columns={"prompt": "info.title"})


def test_label_studios_votes_follow_the_order_in_which_the_answers_were_shown():
    def vote(shown, selected, **more):
        result = {"type": "pairwise", "from_name": "pw", "to_name": shown, "value": {"selected": selected}}
        return {"completed_by": 1, "result": [result], **more}

    data = {"prompt": "Q?", "x": "one", "y": "two"}
    votes = [vote("x,y", "left"), vote("y,x", "left"), vote("x,y", "right", was_cancelled=True)]
    assert winners([{"data": data, "annotations": []}, {"data": data, "annotations": votes}]) == ["one", "two"]


def test_rated_responses_are_paired_within_their_prompt():
    rated = [("A?", "a1", 1), ("B?", "b1", 9), ("A?", "a2", 5), ("A?", "a2", 1), ("A?", "a3", 3), ("C?", "c1", 0)]
    rows = [{"prompt": p, "response": r, "stars": s} for p, r, s in rated]
    data = read_data(rows, DataOptions(rating_column="stars"), seed=0, validation_share=0)
    pairs = [(pair.chosen.response_text, pair.rejected.response_text) for pair in data.train]
    assert pairs == [("a2", "a1"), ("a3", "a1")]
    assert [(pair.row_number, pair.rejected_row_number) for pair in data.train] == [(3, 1), (5, 1)]
    assert data.notes == ["Rows skipped because no response to their prompt has another rating: 2."]


@pytest.mark.slow
def test_every_command_reads_ratings_and_winner_codes(classifier, quick, settings):
    pairs = [row | {"prompt": f"{number} {row['prompt']}"} for number, row in enumerate(tiny.pairs(20))]
    sides = (("chosen", 4), ("rejected", 1))
    rated = [{"prompt": row["prompt"], "response": row[side], "stars": stars} for row in pairs for side, stars in sides]
    coded = [{"prompt": r["prompt"], "output_1": r["rejected"], "output_2": r["chosen"], "label": 1} for r in pairs]
    for rows, flags in ((rated, {"rating_column": "stars"}), (coded, {"winner_codes": "0,1"})):
        assert card_hf.audit(classifier("bert"), rows, "length", **flags).pairs == 20
        for result in (
            card_hf.train(rows, "length", strength=1, **quick | flags),
            card_hf.debias(classifier("bert"), rows, "length", **settings | flags),
        ):
            assert "no labels" not in str(result.summary)
