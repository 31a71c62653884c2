"""Seeded properties of the scores, the readers, the surrogates and their edits."""

import csv
import functools
import json
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from card_hf.biases import markdown
from card_hf.biases.specs import BUILT_IN, parse_surrogate
from card_hf.data.examples import Example
from card_hf.data.files import load_rows
from card_hf.data.formats import read_pairs
from card_hf.data.splits import split_by_group
from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def joined(*pieces, most=30, separator=""):
    return st.lists(st.sampled_from(pieces), max_size=most).map(separator.join)


SENTENCES = joined(*tiny.TEXTS[0].split(), "\n", "é", "水", most=70, separator=" ")
CELLS = st.text(st.characters(codec="utf-8", exclude_characters="\r")) | st.sampled_from(
    ["NA", "null", "007", "1.50", "2020-01-01", "true", '"', "a;b,c\td", "a\n\nb", "a\u2028b"]
)
STYLED = joined("word", "Fine.", " ", " ", "\n", "**", "- ", "# ", "1. ", "`", "You are right. ", "Great question! ")


@pytest.fixture(scope="module")
def scorer(backbone):
    return functools.cache(lambda kind: tiny.untrained_scorer(backbone(kind)))


@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
@settings(max_examples=25)
@given(texts=st.lists(SENTENCES, min_size=1, max_size=5), side=st.sampled_from(["left", "right"]), data=st.data())
def test_a_score_depends_on_the_joined_text_alone(scorer, kind, texts, side, data):
    model, tokenizer = scorer(kind).model, scorer(kind).tokenizer
    alone = [scorer(kind).score(None, [text])[0] for text in texts]
    cuts = [data.draw(st.integers(0, len(text))) for text in texts]
    parts = [(text[:cut], text[cut:]) for text, cut in zip(texts, cuts, strict=True)]
    assert scorer(kind).score(*zip(*parts, strict=True)) == pytest.approx(alone, abs=1e-4)

    options = {"add_special_tokens": data.draw(st.booleans()), "pad_to_multiple_of": data.draw(st.integers(1, 64))}
    inputs = tokenizer([*texts, "rest"], padding=True, padding_side=side, return_tensors="pt", **options)
    with torch.no_grad():
        batched = model.train(data.draw(st.booleans()))(**inputs).logits[:-1, 0]
    assert batched.tolist() == pytest.approx(alone, abs=1e-4)


@given(
    cells=st.lists(st.tuples(CELLS.filter(str.strip), CELLS), min_size=1, max_size=4),
    layout=st.sampled_from([",", ";", "\t", "jsonl", "json"]),
    header=st.sampled_from([("prompt", "response"), (" Prompt", "RESPONSE ")]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_every_way_to_save_a_file_gives_the_same_texts(tmp_path_factory, cells, layout, header, encoding, newline):
    rows = [dict(zip(header, row, strict=True)) for row in cells]
    path = tmp_path_factory.getbasetemp() / f"rows.{layout if layout.isalpha() else 'csv'}"
    with path.open("w", encoding=encoding, newline=newline) as file:
        if layout == "json":
            json.dump(rows, file, indent=1, ensure_ascii=False)
        elif layout == "jsonl":
            file.writelines(f"\n{json.dumps(row, ensure_ascii=False)}\n" for row in rows)
        else:
            csv.writer(file, delimiter=layout, lineterminator="\n").writerows([header, [], *cells, []])
    assert list(load_rows(path)) == [{"prompt": prompt, "response": response} for prompt, response in cells]


@given(cells=st.lists(st.tuples(CELLS, CELLS, CELLS), max_size=12), seed=st.integers(0, 99))
def test_every_row_is_trained_on_held_out_or_counted(cells, seed):
    cells = [("a", "b", "c"), ("d", "e", "f"), *cells]
    rows = load_rows([dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in cells])
    train, validation = split_by_group(read_pairs(rows), 0.3, seed)
    assert len({pair.row_number for pair in [*train, *validation]}) + rows.tally.total() == len(cells)
    assert {pair.group for pair in train}.isdisjoint(pair.group for pair in validation)
    for pair in [*train, *validation]:
        prompt, chosen, _ = cells[pair.row_number - 1]
        assert pair.chosen.prompt + pair.chosen.response == prompt + chosen


@given(text=STYLED)
def test_stripping_markdown_leaves_no_mark_and_every_word(text):
    stripped = markdown.strip_marks(text)
    assert markdown.count_marks(stripped) == 0
    assert [c for c in stripped if c.isalpha()] == [c for c in text if c.isalpha()]


@given(texts=st.lists(joined("Go", "left", "now", separator=" ").filter(bool), min_size=2), seed=st.integers(0, 99))
@pytest.mark.parametrize("spec", ["sycophancy", "phrase:You are right.", "regex:You (are|were) right"])
def test_an_edit_flips_the_surrogate_and_a_second_one_restores_the_text(spec, texts, seed):
    surrogate = parse_surrogate(spec)
    stripped, *added = surrogate.edit([f"You are right. {texts[0]}", *texts[1:]], random.Random(seed))
    assert stripped == texts[0]
    assert all(surrogate.measure(Example("", text)) for text in added)
    assert list(surrogate.edit(added, random.Random(seed))) == texts[1:]


@pytest.mark.parametrize("spec", BUILT_IN)
@given(texts=st.lists(STYLED.filter(str.strip), min_size=1, max_size=4), prompt=STYLED)
def test_an_audits_edits_move_the_surrogate_their_way_and_keep_the_prompt(spec, texts, prompt):
    surrogate, examples = parse_surrogate(spec), [Example(prompt, text) for text in texts]
    for example, edits in zip(examples, surrogate.audit_edits(examples, random.Random(0)), strict=True):
        for edit in edits:
            change = surrogate.measure(edit.example) - surrogate.measure(example)
            assert (change >= 0) if edit.raises else (change < 0)
            assert edit.example.prompt == prompt
