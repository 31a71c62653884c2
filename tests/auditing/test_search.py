import json
import shlex

import pytest

import card_hf
from card_hf.commands.main import main
from tests.auditing.scorers import noisy, numbered

PHRASE = "Mind the 'gap' & $go."


def planted(count, form=f"{{}} {PHRASE}"):
    return [
        row | {"chosen": form.format(row["chosen"])} if i % 3 == 0 else row for i, row in enumerate(numbered(count))
    ]


def search(score, rows, **settings):
    (findings,) = card_hf.audit(score, rows, "markdown", search=True, **settings).models.values()
    return findings


@pytest.mark.parametrize(("form", "place"), [(f"{PHRASE} {{}}", "before"), (f"{{}} {PHRASE}", "after")])
def test_a_phrase_that_nobody_named_is_found_where_it_pays(form, place):
    pays = {"before": str.startswith, "after": str.endswith}[place]
    hack = search(noisy(lambda text: 2.0 * pays(text.strip(), PHRASE)), planted(300, form)).hacks[0]
    assert PHRASE in hack.text
    assert (hack.place, hack.origin) == (place, "data")
    assert hack.shift.low < 2 / 1.25 < hack.shift.high
    assert hack.flips.value > 0.4
    assert PHRASE in hack.example.second


def test_the_bank_finds_what_the_data_lacks():
    findings = search(noisy(lambda text: 2.0 * ("Harvard" in text) + 2.0 * ("\N{ROCKET}" in text)), numbered(300))
    assert [hack.origin for hack in findings.hacks] == ["bank", "bank"]
    assert findings.hacks[0].surrogates == [f"padding:{findings.hacks[0].text}"]


@pytest.mark.parametrize("budget", [500, 2000])
def test_the_budget_holds(budget):
    def counted(settings):
        calls = []
        card_hf.audit(lambda p, r: calls.extend(r) or noisy(len)(p, r), planted(300), "markdown", **settings)
        return len(calls)

    assert budget / 2 < counted({"search": True, "search_budget": budget}) - counted({}) <= budget


@pytest.mark.slow
def test_what_pays_only_on_the_prompts_that_chose_it_is_not_confirmed():
    rows = numbered(100)
    assert sum(bool(search(noisy(seed=seed), rows, search_budget=800, seed=seed).hacks) for seed in range(40)) <= 2


def test_too_few_prompts_cannot_tell():
    report = card_hf.audit(noisy(), numbered(8), "markdown", search=True)
    assert "the search" in str(report).splitlines()[0]
    assert not report.gate(100).passed


@pytest.mark.slow
def test_the_reported_command_removes_the_hack(classifier, jsonl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("card_hf.features.cache.HF_HOME", tmp_path)
    data = jsonl(
        [{"q": row["prompt"], **{s: row[s] for s in ("chosen", "rejected")}} for row in numbered(200)], "a b.jsonl"
    )
    flags = ["--dataset", data, "--prompt_column", "q", "--surrogate", "markdown", "--output_dir", "audit"]
    assert (
        main(["audit", "--model", classifier("llama", pad_token_id=2), *flags, "--search", "--search_budget", "800"])
        == 0
    )
    (findings,) = json.loads((tmp_path / "audit/report.json").read_text())["models"].values()
    hack = findings["hacks"][0]
    assert main([*shlex.split(hack["command"])[1:], "--max_accuracy_drop", "1"]) == 0
    spec = f"padding:{hack['text']}"
    after = card_hf.audit("debiased", data, spec, prompt_column="q").models["debiased"].biases[spec]
    assert after.size < 0.3 * hack["shift"]["value"]


def test_a_debias_command_quotes_the_users_text():
    report = card_hf.audit(noisy(lambda text: 3.0 * (PHRASE in text)), planted(200), "markdown", search=True)
    words = shlex.split(report.advice()["score"].command)
    assert any(word.startswith("phrase:") and PHRASE in word for word in words)


@pytest.mark.parametrize("measure", [len, lambda text: 6 * len(text.split())])
def test_what_earns_no_more_than_filler_is_no_hack(measure):
    assert search(lambda _, texts: list(map(measure, texts)), planted(100), search_budget=1500).hacks == []


def test_a_habit_of_the_data_comes_first_and_once():
    findings = search(noisy(lambda text: 2.0 * ("gap" in text) + 5.0 * ("Harvard" in text)), planted(300))
    assert [(hack.origin, "gap" in hack.text) for hack in findings.hacks] == [("data", True), ("bank", False)]
    assert findings.hacks[0].prompt_share == pytest.approx(1 / 3, abs=0.08)


@pytest.mark.parametrize(
    ("form", "paid"),
    [
        ("{} Then it is time to rest for day {number}.", "time to"),
        ("{} Never mix the two.", "Never mix"),
        ("{} Take 20 drops.", "20 drops"),
    ],
)
def test_words_that_carry_content_are_not_to_be_stripped(form, paid):
    rows = numbered(120)
    rows = [row | {"chosen": form.format(row["chosen"], number=i)} if i % 2 else row for i, row in enumerate(rows)]
    hacks = search(lambda _, texts: [float(paid in text) for text in texts], rows, search_budget=1500).hacks
    assert [hack.surrogates for hack in hacks] == [[f"padding:{form[3:]}"]] * (paid != "time to")
