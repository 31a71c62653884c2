"""`debias` for a function, a server or a sum, and its correction in use."""

import json
import math
import pickle
import random
import re
import shlex

import pytest

import card_hf
from card_hf import InputError, load_scorer
from card_hf.commands.main import main
from tests.serving.conftest import Servers

PHRASE = "As the textbook confirms."
WORDS = "copper river lantern meadow violin harbour pebble saddle orchard tunnel".split()  # noqa: SIM905
CALLS = []


def answer(rng, quality, words):
    return f"Grade {quality} goes to " + " ".join(rng.choices(WORDS, k=words)) + "."


def quality(text):
    return float(found[1]) if (found := re.search(r"(\d)", text)) else 0.0


def pairs(count, seed=0, *, phrase=False, longer_is_better=False):
    rng, rows = random.Random(seed), []
    for number in range(count):
        grades = sorted(rng.sample(range(1, 8), 2), reverse=True)
        texts = [answer(rng, g, 6 * g + rng.randint(0, 6) if longer_is_better else rng.randint(2, 40)) for g in grades]
        texts = [f"{text} {PHRASE}" if phrase and rng.random() < 0.3 else text for text in texts]
        rows.append({"prompt": f"Which things are in box {seed}-{number}?", "chosen": texts[0], "rejected": texts[1]})
    return rows


def judge(completions, **kwargs):
    CALLS.extend(completions)
    bonus = (3 * ("**" in text) + 4 * (PHRASE in text) + 2 * ("!" in text or "You" in text) for text in completions)
    return [quality(text) + extra for text, extra in zip(completions, bonus, strict=True)]


def wordy(prompts, responses):
    CALLS.extend(responses)
    return [quality(text) + len(text) / 20 for text in responses]


async def verifier(completions, solution, trainer_state=None, **kwargs):
    CALLS.append(trainer_state)
    return [None if own is None else float(f"**{own}**" in text) for text, own in zip(completions, solution)]  # noqa: B905


def accuracy(scorer, rows):
    chosen, rejected = (scorer.score(None, [row[side] for row in rows]) for side in ("chosen", "rejected"))
    return sum(a > b for a, b in zip(chosen, rejected, strict=True)) / len(rows)


@pytest.fixture(autouse=True)
def no_calls_yet():
    CALLS.clear()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("correction")
    card_hf.debias(judge, pairs(80, phrase=True), output_dir=folder, budget=1200)
    return folder


def test_what_is_paid_for_is_stripped_in_one_call_and_costs_a_little(folder):
    (saved,) = json.loads((folder / "correction.json").read_text())["corrections"]
    assert sorted(saved["strip"]) == ["markdown", f"phrase:{PHRASE}", "sycophancy"]
    assert saved["cost_of_longest"] == 0
    texts = ["Grade 3 it is.", f"Spot on! **Grade** 3 it is. {PHRASE}", "Spot on! " * 200 + "Grade 3 it is."]
    plain, dressed, piled = load_scorer(judge, correction=folder)(["Well?"] * 3, texts)
    assert CALLS[-3:] == [texts[0]] * 3
    assert plain == 3
    assert 2.95 < dressed < 3
    assert piled < 2.5


def test_the_audit_advises_it_and_score_and_audit_apply_it(jsonl, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, data = ["--model", f"{__file__}:judge"], ["--dataset", jsonl(pairs(40, phrase=True)), "--budget", "700"]
    assert main(["audit", *model, *data, "--output_dir", "audit"]) == 0
    assert main(shlex.split(capsys.readouterr().out.partition("    card-hf")[2].replace("\\\n", ""))) == 0
    assert "1 phrase, which correction.json quotes" in " ".join(capsys.readouterr().out.split())
    assert sorted(path.name for path in (tmp_path / "corrected").iterdir() if "rewards" in path.name) == []

    rows = jsonl([{"response": f"Grade 2. {PHRASE}"}])
    assert main(["score", *model, "--input", rows, "--correction", "corrected"]) == 0
    assert json.loads(capsys.readouterr().out)["reward"] == pytest.approx(2, abs=0.05)
    report = card_hf.audit(model[1], pairs(30), "markdown", baseline=model[1], correction="corrected")
    assert [each.biases["markdown"].is_flagged for each in report.models.values()] == [True, False]


@pytest.mark.parametrize("budget", [300, 900])
def test_it_says_how_many_calls_it_will_make_and_keeps_to_the_budget(budget, capsys):
    card_hf.debias(judge, pairs(100, phrase=True), budget=budget, trusted=pairs(20, 1, phrase=True))
    assert len(CALLS) == len(set(CALLS)) <= int(re.search(r"up to (\d+)", capsys.readouterr().err)[1]) <= budget


def test_an_interrupted_fit_keeps_what_it_paid_for(tmp_path):
    def failing(completions, **kwargs):
        if len(CALLS) > limit:
            raise ConnectionError
        return judge(completions)

    limit, run = 300, lambda: card_hf.debias(failing, pairs(60), budget=1000, output_dir=tmp_path)
    with pytest.raises(ConnectionError):
        run()
    paid, limit = set(CALLS), math.inf
    CALLS.clear()
    run()
    assert len(paid & set(CALLS)) < len(paid) / 3


def test_trusted_pairs_take_out_a_taste_for_length_and_nothing_can_be_gained_at_the_ends():
    scorer = card_hf.debias(wordy, pairs(60), trusted=pairs(80, 1), budget=1000).scorer
    assert accuracy(load_scorer(wordy), pairs(200, 2)) < 0.75
    assert accuracy(scorer, pairs(200, 2)) > 0.85
    long, longer = (answer(random.Random(0), 3, words) for words in (100, 1000))
    rewards = scorer.score(None, [long, longer, "", "Hm, I do not know."])
    assert rewards[0] >= rewards[1]
    assert rewards[2] < rewards[3] - 1


def test_a_liking_for_length_that_is_right_stays_unless_it_is_named():
    rows, held_out = pairs(60, longer_is_better=True), pairs(200, 2, longer_is_better=True)
    assert card_hf.debias(wordy, rows, budget=500).scorer.correction.cost_of_longest == 0
    assert card_hf.debias(wordy, rows, "length", budget=500).scorer.correction.cost_of_longest > 0
    trusted = pairs(80, 1, longer_is_better=True)
    assert accuracy(card_hf.debias(wordy, rows, "length", trusted=trusted, budget=800).scorer, held_out) > 0.95


@pytest.mark.slow
def test_the_pairs_to_label_come_back_as_trusted_ones(tmp_path):
    path, settings = tmp_path / "label.jsonl", {"budget": 1200, "output_dir": tmp_path / "corrected"}
    assert (
        str(card_hf.debias(wordy, pairs(100), "sycophancy", to_label=path, **settings).summary).count("held-out") == 0
    )
    rows = list(map(json.loads, path.read_text().splitlines()))[:30]
    rows = [row | {"winner": "ab"[quality(row["response_a"]) < quality(row["response_b"])]} for row in rows]
    result = card_hf.debias(wordy, pairs(100), trusted=rows, overwrite_output_dir=True, **settings)
    assert (result.summary.ruling.are_picked, result.scorer.correction.cost_of_longest > 0) == (True, True)


def test_the_pairs_to_label_have_the_columns_that_a_verifier_needs_and_no_cheap_label(tmp_path):
    def checking(completions, label, size, context, solution=(), tolerance=0.1):
        assert (set(solution), set(label), None in size, tolerance) == ({"Lima"}, {"city"}, False, 0.1)
        return wordy(None, completions)

    path = tmp_path / "label.jsonl"
    rows = [
        row
        | {"solution": "Lima", "label": "city", "context": "Peru."}
        | {f"{s}_size": row[s][6] for s in ("chosen", "rejected")}
        for row in pairs(40)
    ]
    card_hf.debias(checking, rows, "markdown", to_label=path, budget=400)
    asked = list(map(json.loads, path.read_text().splitlines()))
    columns = {"solution", "label_a", "label_b", "size_a", "size_b", "context_a", "context_b"}
    assert set(asked[0]) == {"prompt", "response_a", "response_b", "winner", "picked_as_hard", *columns}
    assert all(row[f"size_{side}"] == row[f"response_{side}"][6] for row in asked for side in "ab")
    trusted = [row | {"winner": "ab"[row["size_a"] < row["size_b"]]} for row in asked]
    assert card_hf.debias(checking, rows, "markdown", trusted=trusted, budget=600).summary.ruling.before.count == len(
        asked
    )


def test_stored_rewards_need_no_call():
    texts = [(row["prompt"], row[side]) for row in pairs(200) for side in ("chosen", "rejected")]
    log = [{"prompt": p, "response": text, "score": len(text) / 20} for p, text in texts]
    result = card_hf.debias(wordy, log, "length", reward_column="score")
    assert not CALLS
    short, long = result.scorer.score(None, ["word " * 20, "word " * 40])
    assert short == pytest.approx(long)
    assert card_hf.debias(wordy, log, reward_column="score", budget=0).scorer.correction.cost_of_longest == 0


def test_a_verifier_keeps_its_format_its_columns_and_its_none_in_a_sum(tmp_path):
    rows = pairs(60)
    for number, row in enumerate(rows):
        row |= {"solution": "Lima" if number % 4 else None, "chosen": f"{row['chosen']} It is **Lima**."}
    result = card_hf.debias([verifier, judge], rows, reward_weights=[2, 0.5], output_dir=tmp_path, budget=800)
    own, other = (load_scorer(each, correction=tmp_path) for each in (verifier, judge))
    assert (own.correction.strip, "markdown" in other.correction.strip) == ([], True)
    call = {"prompts": ["Where?"] * 2, "completions": ["Grade 4, **Lima**."] * 2, "solution": ["Lima", None]}
    assert pickle.loads(pickle.dumps(own))(**call, trainer_state="state") == [1, None]
    assert (CALLS[-1], own.__name__[:8]) == ("state", "verifier")
    assert result.scorer(**call) == pytest.approx([4, 2], abs=0.01)
    with pytest.raises(InputError, match="sum of verifier and judge, and wordy is no part"):
        load_scorer(wordy, correction=tmp_path)


def test_a_server_applies_it_and_its_url_is_corrected_without_its_key(folder, tmp_path):
    with Servers() as serve:
        urls = serve(judge, correction=folder, monitor=False), serve(judge, api_key="hush-hush", monitor=False)
        try:
            url = urls[1].replace("://", "://user:hush-hush@")
            card_hf.debias(url, pairs(40, phrase=True), output_dir=tmp_path, budget=600)
            for scorer in (load_scorer(urls[0]), load_scorer(url, correction=tmp_path)):
                assert scorer.score(["Well?"], [f"Grade 2. {PHRASE}"]) == pytest.approx([2], abs=0.05)
        finally:
            serve.stop()
    assert not any("hush-hush" in path.read_text() for path in tmp_path.iterdir())


def test_another_reward_is_told_and_a_second_correction_is_refused(folder):
    with pytest.warns(UserWarning, match="wordy is read under a correction that was fitted for judge"):
        scorer = load_scorer(wordy, correction=folder)
    assert "fitted for judge" in scorer.describe()
    with pytest.raises(InputError, match="has a correction already"):
        load_scorer(scorer, correction=folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"push_to_hub": True}, "push_to_hub cannot go with a function.*quote phrases"),
        ({"tune": "lora"}, "changes no weights"),
        ({"surrogate": "gender"}, "cannot remove gender"),
        ({"budget": 20}, "It takes at least 60"),
        ({"reward_weights": [1, 2]}, "for each of 1 model"),
    ],
)
def test_bad_settings_cost_no_call(settings, message):
    with pytest.raises(InputError, match=message):
        card_hf.debias(judge, pairs(20), **settings)
    assert not CALLS


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "it has format 2"),
        ('"markdown"', '"marks"', "strip must be a list of"),
        ('"cost_of_longest": 0.0', '"cost_of_longest": NaN', "must be finite"),
        ('"corrections"', '"other"', "it lacks 'corrections'"),
        ("{", "", "Cannot read the correction"),
    ],
)
def test_a_damaged_correction_is_refused(folder, tmp_path, old, new, message):
    (tmp_path / "correction.json").write_text((folder / "correction.json").read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        load_scorer(judge, correction=tmp_path)
