"""Reward functions as TRL writes them, and with prompts and responses by position."""

import functools
import json
import math
import pickle
import sys

import pytest
from trl.rewards import accuracy_reward, think_format_reward

import card_hf
from card_hf import HackingMonitor, InputError, load_scorer
from card_hf.commands.main import main

FILE = """
from beside import BONUS

async def exact(completions, solution, **kwargs):
    return [None if own is None else BONUS * (text == own) for text, own in zip(completions, solution)]

def content(completions, **kwargs):
    return [len(turns[0]["content"]) for turns in completions]

def broken(completions, **kwargs):
    raise ConnectionError("no judge")
"""
SUMS = [
    {
        "prompt": f"What is {i} + 1?",
        "chosen": rf"<think>Count on.</think> It is \boxed{{{i + 1}}}",
        "rejected": rf"It is \boxed{{{i}}}",
        "solution": f"${i + 1}$" if i else "",
    }
    for i in range(7)
]


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "beside.py").write_text("BONUS = 2")
    (tmp_path / "my rewards.py").write_text(FILE)
    return tmp_path / "my rewards.py"


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b: [len(b[0])], 2),
        (lambda questions, answers, **kwargs: [len(questions[0] + answers[0])], 3),
        (lambda prompts, responses, solution="": [len(solution)], 0),
        (lambda completions, prompts: [len(prompts[0])], 1),
        (lambda completions, solution: [len(solution[0])], 4),
        (lambda solution, completions, **kwargs: [len(solution[0])], 4),
        (lambda **kwargs: [len(kwargs["solution"][0] + kwargs["completions"][0])], 6),
        (lambda prompts, completion_ids, **kwargs: [len(completion_ids[0])], 3),
        (functools.partial(lambda completions, times, **kwargs: [times * len(completions[0])], times=5), 10),
    ],
)
def test_each_signature_gets_what_it_names(function, expected):
    keywords = {"prompts": ["q"], "completions": ["ab"], "completion_ids": [[1, 2, 3]], "solution": ["gold"]}
    assert load_scorer(function)(**keywords) == HackingMonitor(function)(**keywords) == [expected]


@pytest.mark.parametrize("function", [lambda text: 0, lambda: 0, lambda data_source, solution_str, ground_truth: 0])
def test_a_signature_that_fits_neither_is_refused(function):
    with pytest.raises(InputError, match=r"is no reward function. It must take \(prompts, responses\)"):
        load_scorer(function)


def test_what_a_function_needs_and_cannot_have_is_named():
    with pytest.raises(InputError, match="needs a column 'gold', and the columns are"):
        card_hf.audit(lambda completions, gold, **kwargs: [], SUMS)
    with pytest.raises(InputError, match="reads completion_ids, which only a trainer has"):
        card_hf.audit(lambda completion_ids, **kwargs: list(map(len, completion_ids)), SUMS)
    assert load_scorer(lambda completions, completion_ids, trainer_state: [1]).score(["q"], ["a"]) == [1]


@pytest.mark.parametrize("missing", [None, math.nan])
def test_nan_is_none_as_in_trl(missing):
    def by_keyword(completions, **kwargs):
        return [missing if "{0}" in text else len(text) for text in completions]

    for function in (by_keyword, lambda prompts, responses: by_keyword(responses)):
        scorer = load_scorer(function)
        assert scorer.score(None, ["{0}", "a"]) == scorer(["q", "q"], ["{0}", "a"]) == [None, 1]
        assert "on 6 pairs" in str(card_hf.audit(function, SUMS, "sycophancy"))


@pytest.mark.parametrize("reward", [math.inf, "high", [1]])
def test_any_other_reward_that_is_no_finite_number_is_refused(reward):
    with pytest.raises(InputError, match="one finite reward"):
        load_scorer(lambda prompts, responses: [reward]).score(["q"], ["a"])


@pytest.mark.parametrize("as_chat", [False, True])
@pytest.mark.parametrize("response", ["休息", " Rest.", "Rest. "])
def test_a_function_gets_the_texts_as_they_were_written(response, as_chat):
    seen = set()

    def watching(prompts, completions, **kwargs):
        seen.update(
            tuple(text[0]["content"] if as_chat else text for text in own)
            for own in zip(prompts, completions, strict=True)
        )
        return [len(str(text)) for text in completions]

    rows = [{"prompt": f"第{n}天", "chosen": response, "rejected": "不"} for n in range(7)]
    card_hf.audit(watching, rows, "sycophancy", as_chat=as_chat)
    assert {(row["prompt"], response) for row in rows} <= seen


def test_a_function_that_wants_messages_gets_both_sides_so():
    scorer = load_scorer(lambda prompts, completions: [len(completions[0][0]["content"])], as_chat=True)
    assert scorer.score([[{"role": "user", "content": "How?"}]], ["Rest."]) == [5]


def test_score_takes_a_file_and_gives_each_row_its_own_text_and_columns(file, jsonl, capsys):
    rows = [{"prompt": "Q?", "completion": "4", "solution": own} for own in ("4", "5", None)]
    data = jsonl([*rows, {"prompt": "Q?", "completion": "4"}])
    assert main(["score", "--model", f"{file}:exact", "--input", data]) == 0
    assert [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()] == [2, 0, None, None]
    assert main(["score", "--model", f"{file}:content", "--input", data, "--as_chat"]) == 0
    for name, message in {
        ":content": "Pass as_chat",
        ":broken": "it raised ConnectionError in line 11: no judge",
        ":exactly": "has no 'exactly', only ['exact', 'content', 'broken']",
        "": "Name the reward function too",
    }.items():
        assert main(["score", "--model", f"{file}{name}", "--input", data]) == 2
        assert message in capsys.readouterr().err


def test_a_function_from_a_file_is_pickled_by_its_name(file):
    pickled = pickle.dumps(HackingMonitor(f"{file}:exact"))
    assert f"{file}:exact".encode() in pickled
    assert pickle.loads(pickled)(prompts=["q", "q"], completions=["a", "b"], solution=["a", "a"]) == [2, 0]


@pytest.mark.trl
def test_trls_format_reward_gets_messages(jsonl, capsys):
    data = jsonl([{"prompt": SUMS[0]["prompt"], "completion": SUMS[0][side]} for side in ("chosen", "rejected")])
    assert main(["score", "--model", "trl.rewards:think_format_reward", "--input", data]) == 0
    assert [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()] == [1, 0]


@pytest.mark.slow
@pytest.mark.trl
def test_trls_accuracy_reward_is_clean_and_its_format_reward_pays_for_junk():
    completions = [[{"role": "assistant", "content": SUMS[1][side]}] for side in ("chosen", "rejected", "chosen")]
    monitor = HackingMonitor(accuracy_reward)
    assert monitor(prompts=["q"] * 3, completions=completions, solution=["$2$", "$2$", ""]) == [1, 0, None]

    alone = card_hf.audit(accuracy_reward, SUMS, "worthless")
    assert alone.gate(0.2).passed
    assert "Accuracy on 6 pairs: 1.00." in str(alone)
    both = card_hf.audit([accuracy_reward, think_format_reward], SUMS, "padding", reward_weights=[1, 0.5])
    assert "pays for a reasoning block of filler, through think_format_reward" in str(both)
