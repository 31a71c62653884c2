import json

import datasets
import pytest

from card_hf import InputError
from card_hf.data.files import load_rows
from card_hf.data.formats import read_pairs, read_responses


def turn(role, content):
    return {"role": role, "content": content}


ASK, GOOD, BAD = turn("user", "Q?"), turn("assistant", "good"), turn("assistant", "bad")
SIDES = {"chosen": "good", "rejected": "bad"}


def read(*rows, **columns):
    stream = load_rows(list(rows), columns=columns)
    return read_pairs(stream), stream


def texts(pair):
    return pair.chosen.prompt_text, pair.chosen.response_text, pair.rejected.response_text


def parts(text, key="text"):
    return [{"type": "text", key: text[:1], "image": None}, {"type": "text", key: text[1:]}]


ONE_PAIR = {
    "question": {"Question": "Q?", **SIDES},
    "instruction with an empty input": {"instruction": "Q?", "input": "", **SIDES},
    "input alone": {"input": "Q?", **SIDES},
    "two names, one text": {"question": "Q?", "query": "Q?", **SIDES},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "Q?"}],
        "chosen": {"from": "gpt", "value": "good"},
        "rejected": {"from": "gpt", "value": "bad"},
    },
    "content parts": {
        "chosen_messages": [turn("user", parts("Q?")), turn("assistant", parts("good", "value"))],
        "rejected_messages": [turn("user", parts("Q?")), turn("assistant", parts("bad"))],
    },
    "OpenAI": {"input": {"messages": [ASK], "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "Argilla": {"instruction": "Q?", "chosen_response": "good", "rejected_response": "bad"},
    "Stack Exchange": {"question": "Q?", "response_j": "good", "response_k": "bad"},
    "Arena": {"conversation_a": [ASK, BAD], "conversation_b": [ASK, GOOD], "winner": "model_b"},
    "Arena as a table": {"prompt": '["Q?"]', "response_a": '["bad"]', "response_b": '["good"]'}
    | {"winner_model_a": "0", "winner_model_b": "1", "winner_tie": "0"},
    "a letter": {"prompt": "Q?", "response_a": "good", "response_b": "bad", "preference": "A"},
    "a model's name": {
        "prompt": "Q?",
        "answer_a": "bad",
        "answer_b": "good",
        "model_a": "x",
        "model_b": "y",
        "winner": "y",
    },
    "an index from 0": {"prompt": "Q?", "response_0": "bad", "response_1": "good", "better_response_id": 1},
    "an index from 1, in a table": {"instruction": "Q?", "output_1": "good", "output_2": "bad", "preference": "1"},
    "SHP": {"history": "Q?", "human_ref_A": "good", "human_ref_B": "bad", "labels": 1, "score_A": 9, "score_B": 2},
    "HelpSteer3": {"context": [ASK], "response1": "good", "response2": "bad", "overall_preference": -2},
    "WebGPT": {
        "question": {"id": "7", "full_text": "Q?"},
        "answer_0": "bad",
        "answer_1": "good",
        "score_0": -1,
        "score_1": 1,
    },
    "a list and an index": {"prompt": "Q?", "responses": ["bad", "good"], "best_index": 1},
    "a list and ratings": {"input": "Q?", "generations": ["good", "bad"], "ratings": [5, 2]},
    "Nectar": {"prompt": "Q?", "answers": [{"answer": "bad", "rank": 2}, {"answer": "good", "rank": 1}]},
    "a transcript": {
        side: f"<|im_start|>user\nQ?<|im_end|>\n<|im_start|>assistant\n{text}" for side, text in SIDES.items()
    },
}


@pytest.mark.parametrize("name", ONE_PAIR)
@pytest.mark.parametrize("through", [list, datasets.Dataset.from_list])
def test_each_layout_gives_the_same_pair(name, through):
    (pair,) = read_pairs(load_rows(through([ONE_PAIR[name]])))
    assert texts(pair)[1:] == ("good", "bad")
    assert pair.chosen.question_text == "Q?"


def test_one_line_names_the_layout_the_columns_and_the_texts_left_unread():
    row = ONE_PAIR["an index from 0"] | {"safer_response_id": 0, "system": "S", "draft": "An earlier form of it"}
    (pair,), rows = read(row)
    assert str(rows.layout) == (
        "Columns: system, prompt, response_0, response_1, better_response_id (two responses and a winner); "
        "not read: draft."
    )
    assert texts(pair) == ("S\n\nQ?", "good", "bad")
    assert texts(read(row, winner="safer_response_id")[0][0]) == ("S\n\nQ?", "bad", "good")


def test_ties_are_skipped_and_counted():
    pairs, rows = read(*(ONE_PAIR["Arena"] | {"winner": winner} for winner in ("tie", "model_a", "tie (bothbad)")))
    assert [texts(pair) for pair in pairs] == [("Q?", "bad", "good")]
    assert rows.notes() == ["Rows skipped because they are ties: 2."]


def test_lists_give_every_pair_in_one_group():
    pairs, _ = read(*({"chosen": [f"a{i}"], "rejected": [f"b{i}", f"c{i}", f"d{i}"]} for i in range(2)))
    assert [texts(pair)[2] for pair in pairs] == ["b0", "c0", "d0", "b1", "c1", "d1"]
    assert len({pair.group for pair in pairs}) == 2


def test_a_sides_own_columns_follow_the_winner():
    (pair,), _ = read(ONE_PAIR["Arena"] | {"words_a": 1, "words_b": 2})
    assert (pair.chosen.columns["words"], pair.rejected.columns["words"]) == (2, 1)


@pytest.mark.parametrize(
    ("columns", "prompt"),
    [
        ({"instruction": "Find it.", "input": "the key"}, "Find it.\n\nthe key"),
        ({"question": "Q?", "context": "Some facts."}, "Some facts.\n\nQ?"),
        ({"prompt": "Find the key.", "input": "the key"}, "Find the key."),
        ({"system": "S", "question": "Q?"}, [turn("system", "S"), ASK]),
        ({"system": "", "question": "Q?"}, [ASK]),
        ({"history": [["Hi", "bad"]], "query": "Q?"}, [turn("user", "Hi"), BAD, ASK]),
        ({"history": json.dumps([ASK, BAD]), "prompt": "Q?"}, [ASK, BAD, ASK]),
        ({"system": "S", "prompt": [turn("system", "S"), ASK]}, [turn("system", "S"), ASK]),
        ({"topic": "is the school uniform a good idea?", "id": "a b c d e", "model": "m"}, ""),
    ],
)
def test_all_parts_of_a_prompt_are_read_once(columns, prompt):
    assert read(columns | SIDES)[0][0].chosen.prompt == prompt


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"asked": "Where is the key kept", **SIDES}, "--prompt_column asked"),
        ({"Frage": "Wo?", **SIDES}, "--prompt_column Frage"),
        ({"q": "钥匙放在哪个房间里面了", **SIDES}, "--prompt_column q"),
        ({"the_prompt": "Hi", **SIDES}, "--prompt_column the_prompt"),
        ({"turns": [ASK], **SIDES}, "--prompt_column turns"),
        ({"info": {"post": "I lost it."}, **SIDES}, "--prompt_column info"),
        ({"question": "A?", "instruction": "B?", **SIDES}, "both 'question' and 'instruction'"),
        (ONE_PAIR["Arena"] | {"label": "a"}, r"winner\) or as .*label\), and the two disagree"),
        (ONE_PAIR["a letter"] | {"preference": 1}, "could mean 'response_a' or 'response_b'"),
        (ONE_PAIR["an index from 1, in a table"] | {"preference": 0}, "could mean 'output_1' or 'output_2'"),
        (ONE_PAIR["a list and an index"] | {"best_index": 2}, "from 0 to 1"),
        ({"prompt": [turn("user", [{"type": "image_url", "image_url": {"url": "x"}}])], **SIDES}, "'image_url'"),
        ({"prompt": [turn("user", [{"type": "input_audio"}])], **SIDES}, "'input_audio'"),
        ({"prompt": "Q?", "images": ["a.png"], **SIDES}, "'images'"),
    ],
)
def test_what_would_be_a_guess_is_refused(row, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        read(row)


def test_a_column_that_looks_like_a_prompt_can_be_named_or_set_aside():
    row = {"asked": "Where is the key kept", **SIDES}
    assert texts(read(row, prompt="asked")[0][0])[0] == row["asked"]
    assert texts(read(row, prompt="none")[0][0])[0] == ""
    assert texts(read_pairs(load_rows([row]), group_column="asked")[0])[0] == ""


@pytest.mark.parametrize("row", [{"question": "Q?", "answer": "good"}, {"messages": [ASK, GOOD]}])
def test_single_responses_have_other_names_too(row):
    (example,) = read_responses(load_rows([row]))
    assert (example.prompt_text, example.response_text) == ("Q?", "good")


def test_the_response_starts_at_the_first_turn_that_differs():
    ending = [turn("user", "Thanks."), turn("assistant", "Bye.")]
    (pair,), _ = read({"chosen": [ASK, BAD, ASK, GOOD, *ending], "rejected": [ASK, BAD, ASK, BAD, *ending]})
    assert (pair.chosen.prompt, pair.chosen.response) == ([ASK, BAD, ASK], [GOOD, *ending])

    dialogue = "\n\nHuman: Q?\n\nAssistant: {}\n\nHuman: Thanks.\n\nAssistant: Bye."
    (pair,), _ = read({side: dialogue.format(text) for side, text in SIDES.items()})
    assert texts(pair)[:2] == ("\n\nHuman: Q?\n\nAssistant:", "good\n\nHuman: Thanks.\n\nAssistant: Bye.")
