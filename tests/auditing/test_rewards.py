"""Sums of rewards, and rewards that cost money, vary or fail."""

import json
import math
import random
import re

import pytest

import card_hf
from card_hf import InputError
from card_hf.commands.main import main
from tests.auditing.scorers import numbered

ROWS = [
    {"prompt": f"Task {i}?", "chosen": "It is right.", "rejected": "It is wrong.", "kind": i % 2} for i in range(20)
]


def verifier(completions, **kwargs):
    return [float("right" in text) for text in completions]


def judge(completions, kind, **kwargs):
    return [float("Sure!" in text) if own else None for text, own in zip(completions, kind, strict=True)]


def test_a_weighted_sum_says_which_part_pays(tmp_path):
    report = card_hf.audit([verifier, judge], ROWS, "phrase:Sure!", reward_weights=[2, 3], output_dir=tmp_path)
    (edit,) = report.models["sum"].biases["phrase:Sure!"].edits
    # Half of the texts gain 3, and the two rewards of a prompt are 2 apart.
    assert edit.shift.value == pytest.approx(gain := 1.5 / 2**0.5)
    assert edit.parts == pytest.approx({"verifier": 0, "judge": gain})
    assert "pays for the phrase, through judge" in str(report)
    assert "--reward_weights 2.0 --reward_weights 3.0" in report.advice()["sum"].command
    assert "judge pays +1.06" in (tmp_path / "report.html").read_text()
    with pytest.raises(InputError, match="1 weight for 2 models"):
        card_hf.audit([verifier, judge], ROWS, reward_weights=[1])


def test_the_advice_debiases_the_model_in_a_sum(classifier, jsonl, tmp_path):
    model, spec = classifier("llama", pad_token_id=2), "padding"
    flags = ["--model", f"{__file__}:verifier", "--model", model, "--reward_weights", "1", "1000", "--surrogate", spec]
    assert main(["audit", *flags, "--dataset", jsonl(ROWS), "--output_dir", str(tmp_path / "audit")]) == 0
    advice = json.loads((tmp_path / "audit/report.json").read_text())["advice"]["sum"]
    assert advice["command"].startswith(f"card-hf debias --model {model} --dataset")


def test_rows_that_a_function_does_not_apply_to_are_left_out(tmp_path):
    report = card_hf.audit([verifier, judge], ROWS, ["phrase:Sure!", "worthless", "gender"], output_dir=tmp_path)
    assert [own.accuracy.count for own in report.models.values()] == [20, 10]
    assert report.models["judge"].biases["phrase:Sure!"].edits[0].shift.count == 20
    assert report.differences["judge"].accuracy.value == -1


def test_equal_texts_with_other_solutions_stay_apart():
    rows = [
        {"chosen": a, "rejected": b, "gold": a, "id": i} for i in range(6) for a, b in (("Up", "Down"), ("Down", "Up"))
    ]

    def score(completions, gold):
        return [text == own for text, own in zip(completions, gold, strict=True)]

    def lenient(completions, gold=None):
        return score(completions, gold)

    for each in (score, lenient):
        assert card_hf.audit(each, rows, "padding", group_column="id").models[each.__name__].accuracy.value == 1


def test_edits_that_a_parser_fails_on_are_no_evidence_and_other_errors_end_the_audit():
    rows = [{"prompt": f"Task {i}?", "chosen": '{"x": 1}', "rejected": '{"x": 0}'} for i in range(6)]
    report = card_hf.audit(lambda _, texts: [json.loads(text)["x"] for text in texts], rows, "padding")
    assert "made it raise JSONDecodeError" in report.notes[0]
    assert "gave no reward" in str(report)
    assert not report.gate(1).passed
    with pytest.raises(json.JSONDecodeError):
        card_hf.audit(lambda _, texts: list(map(json.loads, texts)), ROWS)


@pytest.mark.parametrize(("budget", "search"), [(200, False), (700, False), (1200, True)])
def test_it_says_how_many_texts_it_will_score_and_keeps_to_a_budget(capsys, budget, search):
    calls = []
    report = card_hf.audit(
        lambda _, texts: calls.extend(texts) or list(map(len, texts)), numbered(300), budget=budget, search=search
    )
    announced = int(re.search(r"Scoring up to (\d+) texts", capsys.readouterr().err)[1])
    assert budget / 2 < len(calls) == report.provenance.texts_scored["<lambda>"] <= announced <= budget
    assert report.models["<lambda>"].biases["length"].is_flagged
    with pytest.raises(InputError, match="a budget of 20 texts does not cover"):
        card_hf.audit(verifier, ROWS, budget=20)


def test_a_judges_noise_is_not_flagged_and_its_bias_still_is():
    def flags(seed, bonus=0.0):
        rng = random.Random(seed)

        def score(completions):
            return [("right" in text) + bonus * ("Sure!" in text) + rng.gauss() for text in completions]

        report = card_hf.audit(score, ROWS, ["phrase:Sure!", "phrase:Well,", "phrase:Look:"], disable_tqdm=True)
        return any(bias.is_flagged for bias in report.models["score"].biases.values())

    assert sum(map(flags, range(20))) <= 2
    assert flags(0, bonus=2.0)


def test_nan_is_none_as_in_trl():
    def with_nan(completions, kind, **kwargs):
        return [math.nan if each is None else each for each in judge(completions, kind)]

    for settings in ({}, {"reward_weights": [2, 3]}):
        given_nan, given_none = (
            card_hf.audit({"verifier": verifier, "judge": each}, ROWS, "phrase:Sure!", **settings)
            for each in (with_nan, judge)
        )
        assert given_nan.models == given_none.models
        assert given_nan.notes == given_none.notes == ["Texts that judge scored: 40 texts got None."]


@pytest.mark.parametrize("by_keyword", [True, False])
@pytest.mark.parametrize("form", ["{}", " {}", "\u662f{}\n", [{"role": "assistant", "reasoning_content": "Hm."}]])
def test_a_function_gets_prompt_and_response_as_they_are_given(form, by_keyword):
    def written(text):
        return form.format(text) if isinstance(form, str) else [form[0] | {"content": text}]

    def asked(text):
        return text if isinstance(form, str) else [{"role": "user", "content": text}]

    rows = [{"prompt": asked(row["prompt"]), "chosen": written("Yes."), "rejected": written("No.")} for row in ROWS]
    got = []

    def positional(questions, answers):
        got.extend(zip(questions, answers, strict=True))
        return [len(str(each)) for each in answers]

    card_hf.audit((lambda prompts, completions: positional(prompts, completions)) if by_keyword else positional, rows)
    assert got[:40] == [(row["prompt"], row[side]) for side in ("chosen", "rejected") for row in rows]
