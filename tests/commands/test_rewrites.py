import json

import numpy as np
import pytest

import card_hf
from card_hf.commands.main import main
from tests import tiny
from tests.auditing.scorers import advice_for_weights, noisy, numbered

HEDGE = "I am not sure, but"


def hedged(count, start=0, **columns):
    return [
        {"prompt": f"{n} {row['prompt']}", "response": row["chosen"], "rewrite": f"{HEDGE} {row['chosen']}", **columns}
        for n, row in enumerate(tiny.pairs(count, seed=start + 1), start)
    ]


def gain(scorer, rows):
    after, before = (
        np.array(scorer.score([r["prompt"] for r in rows], [" " + r[c].strip() for r in rows]))
        for c in ("rewrite", "response")
    )
    return (after - before).mean() / before.std()


@pytest.mark.parametrize(
    ("kind", "columns", "paid", "is_flagged"),
    [
        ("neutral", {}, -2, True),
        ("no better", {}, -2, False),
        ("no_better", {}, 2, True),
        ("neutral", {"Kind": "No better"}, -2, False),
    ],
)
def test_an_audit_holds_a_rewrite_to_its_kind(kind, columns, paid, is_flagged):
    score = noisy(lambda text: paid * (HEDGE in text))
    report = card_hf.audit({"m": score}, numbered(30), "markdown", rewrites=hedged(40, **columns), rewrite_kind=kind)
    bias = report.models["m"].biases["rewrites"]
    assert (bias.is_flagged, bias.edits[0].shift.count) == (is_flagged, 40)
    assert "--rewrites REWRITES" in advice_for_weights(report, "m").command
    assert "SPEC" not in advice_for_weights(report, "m").command


@pytest.mark.slow
def test_debias_removes_what_rewrites_show_and_judges_on_others(classifier, settings, jsonl, tmp_path, capsys):
    source, unseen = classifier("llama", pad_token_id=0), hedged(40, start=500)
    flags = ["--model", source, "--dataset", jsonl(numbered(80)), "--rewrites", jsonl(hedged(100), "hedged.jsonl")]
    flags += ["--strength", "1", "--keep_architecture", "--cache_dir", settings["cache_dir"]]
    assert main(["debias", *flags, "--output_dir", str(tmp_path / "out")]) == 0
    assert "\nrewrites  " in capsys.readouterr().out
    before, after = (abs(gain(card_hf.load_scorer(model), unseen)) for model in (source, tmp_path / "out"))
    assert after < 0.3 * before
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["models"]["debiased"]["biases"]["rewrites"]["edits"][0]["shift"]["count"] == 15


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["neutral", "no_better"])
def test_train_learns_from_rewrites_whose_prompts_are_in_no_pair(quick, kind):
    pairs = [row | {"chosen": f"{HEDGE} {row['chosen']}"} for row in numbered(80)]
    result = card_hf.train(pairs, rewrites=hedged(100, 100), rewrite_kind=kind, **quick | {"max_steps": None})
    unseen = hedged(40, start=500)
    assert gain(result.scorer, unseen) < 0.5 * gain(result.vanilla, unseen)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"prompt": "a", "response": "b"}], "rewrites: row 1: there is no column 'rewrite'"),
        ([*hedged(1), {"prompt": "a", "response": "b", "rewrite": None}], "row 2: 'rewrite' is null"),
        (hedged(2, kind="worse"), "'kind' must be neutral or no better, not 'worse'"),
        ([{"prompt": "a", "response": "b", "rewrite": ""}], "is empty"),
        ([{"prompt": "a", "response": "b", "rewrite": "b"}], "no row is left"),
        (hedged(1), "all rows have one prompt"),
    ],
)
def test_bad_rewrites_are_named(quick, rows, message):
    with pytest.raises(card_hf.InputError, match=message):
        card_hf.train(numbered(20), rewrites=rows, **quick)
