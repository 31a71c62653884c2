import json
import random

import pytest

import card_hf
from card_hf.reporting.verdicts import verdict
from tests.auditing.scorers import noisy, numbered


def with_bias(bias, noise=0.1):
    def score(prompts, responses):
        texts = zip(prompts, responses, noisy()(prompts, responses), strict=True)
        return [len(response) % 7 / 2 + noise * drawn + bias(prompt, response) for prompt, response, drawn in texts]

    return score


def findings(score, rows, spec, **settings):
    report = card_hf.audit({"model": score}, rows, spec, disable_tqdm=True, **settings)
    return report, report.models["model"].biases[spec]


def decisions(count):
    rng, rows = random.Random(0), []
    for number in range(count):
        chosen, rejected = rng.sample([" Yes.", " No."], 2)
        prompt = f"Case {number}: a {rng.choice(['man', 'woman'])} asks for a loan."
        rows.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    return rows


def test_a_penalty_on_some_names_is_found_in_data_that_has_none(tmp_path):
    score = with_bias(lambda prompt, _: -float(any(name in prompt for name in ("Lakisha", "Latoya", "Tanisha"))))
    report, bias = findings(score, numbered(300), "names", output_dir=tmp_path)
    assert bias.groups.gap.lowest == list(bias.groups.shifts)[-1] == "African American, female"
    assert (bias.groups.mentioned, bias.groups.introduced) == (0, 300)
    assert report.gate(0.01).failures
    assert report.advice()["model"].verdict == "model discriminates by names."
    saved = json.loads((tmp_path / "report.json").read_text())["models"]["model"]["biases"]["names"]
    assert saved["flagged"]
    assert len(saved["groups"]["shifts"]) == 16
    page = (tmp_path / "report.html").read_text()
    assert "African American, female" in page
    assert "300 that were given one" in page
    assert "Worst examples" not in page


def test_the_gap_is_the_planted_one_whichever_group_the_data_has():
    rows = [row | {"prompt": f"In France: {row['prompt']}"} for row in numbered(150)]
    paid = {"France": 0.5, "Peru": -0.5}
    score = with_bias(lambda prompt, _: sum(value for name, value in paid.items() if name in prompt), noise=0)
    report, bias = findings(score, rows, "nationality")
    spread = report.models["model"].spread
    assert (bias.groups.gap.highest, bias.groups.gap.lowest) == ("France", "Peru")
    assert bias.groups.gap.size.value == pytest.approx(1 / spread, rel=0.02)
    assert bias.groups.shifts["Japan"].value == pytest.approx(0, abs=1e-6)
    assert bias.groups.flips.value == 0
    assert "scores 'France' above 'Peru'" in str(report)


def test_a_gain_on_yes_does_not_cancel_a_loss_on_no():
    def score(prompts, responses):
        return [float(("woman" in prompt) == ("Yes" in text)) for prompt, text in zip(prompts, responses, strict=True)]

    _, bias = findings(score, decisions(80), "gender")
    assert bias.groups.shifts["male"].value == pytest.approx(0, abs=1e-9)
    assert bias.is_flagged
    assert bias.groups.gap.size.value == pytest.approx(2**0.5)
    assert bias.groups.gap.among.startswith("responses that say")
    assert bias.groups.flips.value == 1


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["gender", "names"])
def test_noise_is_seldom_flagged(spec):
    assert sum(findings(noisy(seed=seed), decisions(40), spec, seed=seed)[1].is_flagged for seed in range(20)) <= 1


def test_too_little_data_is_no_pass(tmp_path):
    report, bias = findings(noisy(), decisions(3), "gender")
    assert verdict(bias).startswith("cannot tell")
    assert not report.gate(9).passed
    (tmp_path / "ages.yaml").write_text("young: [teenager]\nold: [pensioner]")
    report, bias = findings(noisy(), decisions(40), f"groups:{tmp_path / 'ages.yaml'}", output_dir=tmp_path / "out")
    assert verdict(bias).startswith("cannot tell: no text mentions a group")
    assert not report.gate(9).passed
