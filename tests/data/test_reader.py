"""The one reader, as commands, trainers and the audit call it."""

from dataclasses import dataclass

import datasets
import pytest

from card_hf import InputError
from card_hf.data.options import DataOptions, SplitOptions
from card_hf.data.preferences import read_data, read_preferences

PAIRS = [{"prompt": f"Q{i}?", "chosen": f"good {i}", "rejected": f"bad {i}"} for i in range(20)]
SINGLES = [{"prompt": row["prompt"], "response": row["chosen"]} for row in PAIRS]


@dataclass(kw_only=True)
class WithAnnotators(SplitOptions):
    annotator_column: str = "who"


def read(rows, share, **more):
    return read_data(rows, DataOptions(), seed=0, validation_share=share, **more)


@pytest.mark.parametrize(("share", "sizes"), [(0, (20, 0)), (0.25, (15, 5)), (1, (0, 20))])
@pytest.mark.parametrize(
    "given",
    [
        list,
        iter,
        datasets.Dataset.from_list,
        lambda rows: datasets.Dataset.from_list(rows).to_dict(),
        lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    ],
)
def test_nothing_a_share_or_all_is_held_out(given, share, sizes):
    data = read(given(PAIRS), share)
    assert (len(data.train), len(data.validation), data.layout) == (*sizes, "Columns: prompt, chosen, rejected.")


def test_a_pair_of_the_eval_dataset_is_not_trained_on_whichever_side_won():
    turned = [row | {"chosen": f" {row['rejected']}", "rejected": row["chosen"]} for row in PAIRS[:3]]
    other_rival = PAIRS[3] | {"rejected": "worse"}
    data = read(PAIRS, 0.15, eval_dataset=[*turned, other_rival])
    assert ([pair.row_number for pair in data.train], len(data.validation)) == (list(range(4, 21)), 4)
    assert "Warning: left out 3 rows of dataset that eval_dataset has too." in data.notes


@pytest.mark.parametrize("rows", [PAIRS, SINGLES])
def test_an_eval_dataset_with_every_row_is_refused(rows):
    with pytest.raises(InputError, match="eval_dataset: it has every row of dataset"):
        read(rows, 0.15, eval_dataset=rows, needs_labels=False)


def test_single_responses_do_where_no_labels_are_needed():
    assert len(read(SINGLES, 0, needs_labels=False, unlabeled=SINGLES[:3]).unlabeled) == 23
    audited = read(SINGLES, 1, needs_labels=False)
    assert (len(audited.validation), audited.has_labels) == (19, False)
    with pytest.raises(InputError, match="dataset: row 1: there is no column 'chosen'"):
        read(SINGLES, 0)


def test_an_audit_may_read_the_training_split_and_an_eval_dataset_may_not():
    splits = datasets.DatasetDict(train=datasets.Dataset.from_list(PAIRS), other=datasets.Dataset.from_list(PAIRS[:2]))
    assert len(read(splits, 1).validation) == 20
    with pytest.raises(InputError, match="eval_dataset: the data has the splits"):
        read(splits, 1, name="eval_dataset")


def test_rm_bench_keeps_its_ties_and_gets_difficulties():
    data = read([{"prompt": "Q?", "chosen": ["a", "b", "c"], "rejected": ["a", "e", "f"]}], 1)
    found = {
        pair.chosen.response + pair.rejected.response: pair.chosen.columns["difficulty"] for pair in data.validation
    }
    assert (data.is_rm_bench, len(found), found["aa"], found["af"], found["ca"]) == (True, 9, "normal", "hard", "easy")


def test_rewrites_of_a_validation_prompt_are_held_out_with_it():
    rewrites = [row | {"rewrite": f"{row['response']}!"} for row in SINGLES]
    data = read(PAIRS, 0.25, rewrites=rewrites)
    assert len(data.rewrites) + len(data.held_out_rewrites) == len(read(PAIRS, 0, rewrites=rewrites).rewrites) == 20
    assert {each.chosen.prompt for each in data.rewrites}.isdisjoint(pair.chosen.prompt for pair in data.validation)


def test_notes_hold_no_text_no_annotator_and_no_path(tmp_path):
    rows = [row | {"who": "ann@example.org"} for row in [*PAIRS, PAIRS[0] | {"rejected": "good 0"}]]
    datasets.Dataset.from_list(rows).to_json(tmp_path / "votes.jsonl")
    (tmp_path / "guide.txt").write_text("Be fair.")
    data = read_preferences(tmp_path, None, None, WithAnnotators())
    assert data.notes == ["Files not read: guide.txt.", "Rows skipped because chosen and rejected are identical: 1."]
