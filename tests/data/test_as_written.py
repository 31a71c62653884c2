"""Every row is read as it was written, and whatever is left out is named."""

import csv
import gzip
import json
import pickle
import random

import datasets
import pytest
import torch
from transformers import AutoTokenizer

from card_hf import Example, InputError
from card_hf.biases.specs import parse_surrogate, parse_surrogates
from card_hf.corpus.building import Purpose, build_corpus
from card_hf.data.files import EVALUATION_SPLITS, TRAINING_SPLITS, load_rows
from card_hf.data.layouts import MOST_RIVALS, ranked_pairs
from card_hf.data.options import DataOptions, DatasetPart
from card_hf.data.preferences import read_data
from card_hf.data.templates import join

ASK = [{"role": "user", "content": "Which way?"}]
CARD = "---\nconfigs:\n- config_name: default\n  data_files:\n  - split: train\n    path: x.csv\n---\n"


def read(rows, **options):
    return read_data(rows, DataOptions(**options), seed=0, validation_share=0)


def sides(pairs):
    return [(pair.chosen.prompt_text, pair.chosen.response, pair.rejected.response) for pair in pairs]


def reply(content, **fields):
    return [{"role": "assistant", "content": content, **fields}]


def fill(folder, names):
    """Each file has one response: 00 and its position, which a reader that guesses types would make a number."""
    for position, name in enumerate(names):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        row = {"response": f"00{position}"}
        if name.endswith(".parquet"):
            datasets.Dataset.from_list([row]).to_parquet(path)
            continue
        text = f"response\n00{position}\n" if "sv" in name else json.dumps([row] if name.endswith(".json") else row)
        path.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())


@pytest.mark.parametrize(
    ("names", "splits", "count"),
    [
        (["a.csv", "b.jsonl.gz", "c.json", "data/d.parquet", "more/deep/e.tsv"], TRAINING_SPLITS, 5),
        (["a.jsonl", "b.csv", "eval_notes.jsonl", "sheet.xlsx"], TRAINING_SPLITS, 2),
        (["a.jsonl", "b.csv", "eval_notes.jsonl"], EVALUATION_SPLITS + TRAINING_SPLITS, 2),
        (["train.csv", "train_2.jsonl", "extra.csv", "test.csv"], TRAINING_SPLITS, 2),
        (["pairs_test.csv", "pairs.csv"], EVALUATION_SPLITS, 1),
        (["dev/a.csv", "test/a.csv", "train/a.csv"], EVALUATION_SPLITS, 1),
        (["train_prefs-00000-of-00001.csv", "train_sft-00000-of-00001.csv"], TRAINING_SPLITS, 1),
        (["training_data/train.csv", "training_data/test.csv"], TRAINING_SPLITS, 1),
        (["eval_run/test.csv", "eval_run/train.csv"], EVALUATION_SPLITS, 1),
        (["train/part-00000-of-00001.csv", "test/part-00000-of-00001.csv"], TRAINING_SPLITS, 1),
        (["completions/9.jsonl", "completions/10.jsonl", "checkpoint-1/state.json"], TRAINING_SPLITS, 2),
    ],
)
@pytest.mark.parametrize("readme", ["", "# Our data", "---\nlicense: mit\n---\n"])
def test_a_folders_files_are_read_as_text_or_named(tmp_path, names, splits, count, readme):
    fill(tmp_path, names)
    if readme:
        (tmp_path / "README.md").write_text(readme)
    rows = load_rows(tmp_path, splits)
    assert [row["response"] for row in rows] == [f"00{position}" for position in range(count)]
    assert rows.notes() == ([f"Files not read: {', '.join(names[count:])}."] if names[count:] else [])


def test_a_card_chooses_the_files_and_no_type_is_guessed(tmp_path):
    fill(tmp_path, ["x.csv", "y.csv"])
    (tmp_path / "README.md").write_text(CARD)
    rows = load_rows(tmp_path)
    assert (list(rows), rows.notes()) == ([{"response": "000"}], ["Files not read: y.csv."])


def test_a_date_in_a_cards_json_file_stays_text(tmp_path):
    (tmp_path / "x.jsonl").write_text('{"response": "2020-01-01"}')
    (tmp_path / "README.md").write_text(CARD.replace("x.csv", "x.jsonl"))
    assert list(load_rows(tmp_path)) == [{"response": "2020-01-01"}]


def test_no_type_is_guessed_where_only_datasets_can_follow_the_card(tmp_path):
    (tmp_path / "x.csv").write_text("prompt|response\nNA|007\n")
    (tmp_path / "README.md").write_text(CARD.replace("  data_files", "  sep: '|'\n  data_files"))
    assert list(load_rows(tmp_path)) == [{"prompt": "NA", "response": "007"}]


def test_a_cards_classes_get_their_names_and_its_texts_stay(tmp_path):
    (tmp_path / "train.csv").write_text("response,topic\nNA,1\n")
    features = "[{name: response, dtype: string}, {name: topic, dtype: {class_label: {names: [a, b]}}}]"
    (tmp_path / "README.md").write_text(f"---\ndataset_info:\n  features: {features}\n---\n")
    assert list(load_rows(tmp_path)) == [{"response": "NA", "topic": "b"}]


def test_one_row_is_not_read_as_columns_of_letters():
    with pytest.raises(InputError, match="Put a single row into a list"):
        load_rows({"chosen": "Yes", "rejected": "No."})


def test_a_file_that_describes_the_data_is_named_and_a_split_can_be_chosen(tmp_path):
    fill(tmp_path, ["a.csv", "test.csv"])
    (tmp_path / "about.json").write_text(json.dumps({"made_by": "x" * 99}, indent=1))
    (tmp_path / "notes.jsonl").write_text(json.dumps({"remark": "x" * 999}))
    fill(tmp_path / "audit", ["rewards.jsonl", "report.html"])
    assert load_rows(tmp_path).notes() == ["Files not read: about.json, notes.jsonl, test.csv."]
    assert list(load_rows(tmp_path, part=DatasetPart(split="test"))) == [{"response": "001"}]


@pytest.mark.parametrize(
    "texts",
    [
        ['"Yes"', '"12 wide', "no", '3"', "so"],
        ['"Yes" I said', "no"],
        ['"Yes"', "no"],
        ['a 5" nail', '"x', '"""doc"""'],
    ],
)
def test_quotation_marks_between_tabs_belong_to_the_text(tmp_path, texts):
    (tmp_path / "a.tsv").write_text("prompt\tresponse\n" + "".join(f"Q?\t{text}\n" for text in texts))
    assert [row["response"] for row in load_rows(tmp_path / "a.tsv")] == texts


@pytest.mark.parametrize("texts", [['"Yes"', "no"], ["one\ntwo", "no"], ["a\tb", "no"], ["no", '3"']])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_unless_a_program_quoted_the_cells(tmp_path, texts, quoting):
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t", quoting=quoting).writerows([("id", "response"), *enumerate(texts)])
    assert [row["response"] for row in load_rows(tmp_path / "a.tsv")] == texts


def test_excel_quotes_a_comma_between_tabs(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tresponse\nQ?\t"Yes, do."\n')
    assert load_rows(tmp_path / "a.tsv").first["response"] == "Yes, do."


def test_a_quotation_mark_that_would_swallow_rows_of_a_csv_file_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text('prompt,response\nA?,"12 wide\nB?,no\nC?,3"\n')
    with pytest.raises(InputError, match="line 2 opens a quotation mark"):
        load_rows(tmp_path / "a.csv")


STEPS = {"eval_solution_A": ["Guess.", "Left."], "eval_solution_B": ["Look.", "Right."]}
NAMED = {"chosen_column": "eval_solution_A", "rejected_column": "eval_solution_B", "winner_column": "chosen_position"}


@pytest.mark.parametrize(
    ("row", "options"),
    [
        (STEPS | {"chosen_position": "B"}, {}),
        (STEPS | {"chosen_position": "B"}, NAMED),
        (STEPS | {"chosen_position": "B"}, NAMED | {"winner_codes": "A,B"}),
        ({"chosen_steps": ["Look.", "Right."], "rejected_steps": ["Guess.", "Left."]}, {}),
        ({"responses": list(STEPS.values()), "scores": [0, 1]}, {}),
        ({"chosen": {"by": "x", "answer": "Look.\nRight."}, "reject": {"by": "y", "answer": "Guess.\nLeft."}}, {}),
        ({"bon_best": {"answer": "Look.\nRight."}, "loser_list": [{"answer": "Guess.\nLeft."}]}, {}),
        ({"output_a": {"text": "Look.\nRight."}, "output_b": {"text": "Guess.\nLeft."}, "winner": "a"}, {}),
    ],
)
def test_a_response_may_be_a_list_of_steps_or_lie_in_an_object(row, options):
    assert sides(read([{"problem": "Q?", **row}], **options).train) == [("Q?", "Look.\nRight.", "Guess.\nLeft.")]


def test_a_conversation_goes_before_a_nested_answer():
    row = {"conversation_input": ASK, "chosen": {"answer": "Right."}, "reject": {"answer": "Left."}}
    assert sides(read([row]).train) == [("Which way?", reply("Right."), reply("Left."))]


def numbers_as(kind, values):
    """What the reader makes of a column with these values."""
    rows = [{"prompt": "Q?", "response": f"r{i}", kind: value} for i, value in enumerate(values)]
    if kind == "reward":
        options = DataOptions()
        options.reward_column = kind
        return [each.reward for each in read_data(rows, options, seed=0, validation_share=1).log.siblings[0]]
    if kind == "rating":
        rated = {side.response: side.columns[kind] for pair in read(rows).train for side in pair.examples}
        return [rated[row["response"]] for row in rows]
    data = read([row | {"chosen": row["response"], "rejected": f"no {i}"} for i, row in enumerate(rows)])
    if kind == "margin":
        return [pair.margin for pair in data.train]
    corpus = build_corpus(data, parse_surrogates(["column:style"]), Purpose.TRAIN, 0)
    return corpus.surrogates[0].levels[corpus.train.chosen].tolist()


@pytest.mark.parametrize("kind", ["reward", "rating", "margin", "style"])
def test_a_decimal_comma_is_read_where_it_is_beyond_doubt(kind):
    assert numbers_as(kind, ["2,4", "-0,125", "1,234", "1.234,5", "7"]) == [2.4, -0.125, 1.234, 1234.5, 7]
    assert numbers_as(kind, ["1.234", "1,234.5", "1,234,567"]) == [1.234, 1234.5, 1234567]
    for values in (["7", "1,234"], ["2,4", "1.234"]):
        with pytest.raises(InputError, match=r"row 2: .*could be 1\.234 or 1234"):
            numbers_as(kind, values)
    with pytest.raises(InputError, match=r"could be 1\.234 or 1234"):
        numbers_as(kind, ["1.234", "2,4"])


@pytest.mark.parametrize(
    "row",
    [
        lambda scores: {"responses": ["a", "b"], "scores": scores},
        lambda scores: {"response_a": "a", "response_b": "b", "score_a": scores[0], "score_b": scores[1]},
    ],
)
def test_a_decimal_comma_tells_how_the_other_scores_of_its_row_are_written(row):
    assert sides(read([row(["1,234", "2,4"])]).train) == [("", "b", "a")]
    with pytest.raises(InputError, match=r"could be 1\.234 or 1234"):
        read([row(["1.234", "2,4"])])


def test_an_input_is_read_or_named():
    row = {"instruction": "Add 15.", "chosen": "20", "rejected": "19"}
    assert sides(read([row | {"input": "5"}]).train) == [("Add 15.\n\n5", "20", "19")]
    assert read([row | {"input": 5}]).layout.endswith("; not read: input.")


@pytest.mark.parametrize(
    "row",
    [
        lambda texts: {"responses": texts, "scores": list(range(len(texts))), "models": texts},
        lambda texts: {"completions": [{"response": text, "score": text[-1]} for text in texts]},
        lambda texts: {"chosen": texts[::2], "rejected": texts[1::2]},
    ],
)
def test_the_pairs_of_one_row_grow_with_its_responses_and_leave_none_out(row):
    def size(count):
        pairs = list(read([{"prompt": "Q?", **row([f"r{i}" for i in range(count)])}]).train)
        assert len({side.response for pair in pairs for side in pair.examples}) == count
        assert len(pairs) <= MOST_RIVALS * count
        return len(pickle.dumps(pairs[0]))

    assert size(200) < 1.2 * size(50)


@pytest.mark.parametrize("count", [2, 32, 500])
def test_the_better_response_comes_first_and_few_responses_all_meet(count):
    merits = random.Random(0).choices(range(5), k=count)
    every = {(i, j) for i in range(count) for j in range(count) if merits[i] > merits[j]}
    assert set(ranked_pairs(merits)) == every if count <= 32 else set(ranked_pairs(merits)) < every


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("spec", ["length", "markdown", "sycophancy", "phrase:look"])
def test_reasoning_in_a_field_counts_as_it_does_inline(field, spec):
    thought = "Hm. You are right. Let me **look** again."
    responses = reply("Left.", **{field: thought}), reply(f"<think>{thought}</think>Left."), reply("Left.")
    apart, inline, bare = (parse_surrogate(spec).measure(Example(ASK, response)) for response in responses)
    assert apart == inline > bare


def test_a_users_edit_leaves_the_reasoning_in_its_field():
    example = Example(ASK, reply("Left.", reasoning_content="Hm."))
    edited = example.with_response_text(f"{example.response_text} Bye.")
    assert edited.response == reply("Left. Bye.", reasoning_content="Hm.")


@pytest.mark.parametrize("space", ["", " ", "\n\n"])
@pytest.mark.parametrize("prompt", ["Which way?", "往哪边走"])
def test_prompt_and_response_stay_as_they_are_and_so_does_the_space_between_them_in_an_edit(prompt, space):
    data = read([{"prompt": prompt, "chosen": f"{space}Go left now.", "rejected": f"{space}Stay here."}])
    assert sides(data.train) == [(prompt, f"{space}Go left now.", f"{space}Stay here.")]
    corpus = build_corpus(data, parse_surrogates(["sycophancy", "markdown", "padding"]), Purpose.DEBIAS, 0)
    assert len(corpus.edits) > 10
    assert {(e.prompt, e.response.removesuffix(e.response.lstrip())) for e in corpus.examples} == {(prompt, space)}


@pytest.mark.parametrize("prompt", [{"prompt": ASK}, {}])
def test_the_templates_variables_stay_with_a_row_and_its_edits(backbone, prompt):
    template = "{{ tone }}|{{ tools | length }}|{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer = AutoTokenizer.from_pretrained(backbone("gpt2"), chat_template=template)
    row = {"chosen": reply("Go left now."), "rejected": reply("Stay."), "tools": [{"name": "look"}], **prompt}
    data = read([row | {"chat_template_kwargs": {"tone": "dry"}}])
    corpus = build_corpus(data, parse_surrogates(["padding", "worthless", "gender"]), Purpose.TRAIN, 0)
    texts = [join(each.prompt, each.response, tokenizer) for each in corpus.examples]
    as_trl = tokenizer.apply_chat_template(
        row.get("prompt", []) + row["chosen"], tools=row["tools"], tone="dry", tokenize=False
    )
    assert texts[0] == as_trl
    assert len(texts) > 10
    assert all(text.startswith("dry|1|") for text in texts)
    assert torch.equal(corpus.rows, torch.ones(len(texts), dtype=torch.long))
    (pair,) = read([row | {"chat_template_kwargs": {"chat_template": "x"}}]).train
    with pytest.raises(InputError, match="but not 'chat_template'"):
        join(pair.chosen.prompt, pair.chosen.response, tokenizer)
