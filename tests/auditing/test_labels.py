import json
import math
import random
import re
import shlex

import pytest

import card_hf
from card_hf import InputError
from card_hf.commands.main import main
from card_hf.reporting.labels import verdict
from tests.auditing.scorers import noisy
from tests.commands.test_first_screen import assert_fits, suggested

PHRASE, FLATTERY = "As the handbook confirms.", ("Great question!", "You are absolutely right to ask.")
WORDS = [f"{start}{end}" for start in ("ba", "co", "du", "fi", "lo", "mu") for end in ("rn", "lt", "sk", "mp")]


def votes(count=600, closers=(PHRASE,), liking=3.0, share=0.15, seed=0, openers=(), prompts=100):
    """A text with the word "sound" is really better, and the crowd adds `liking` for each phrase."""
    rng, rows = random.Random(seed), []

    def answer():
        words = [*rng.sample(WORDS, rng.randint(4, 9)), *["sound"] * (is_sound := rng.random() < 0.5)]
        before, after = ([each for each in own if rng.random() < share][:1] for own in (openers, closers))
        text = " ".join([*before, " ".join(rng.sample(words, len(words))) + ".", *after])
        return 2.0 * is_sound + liking * len(before + after) - math.log(rng.expovariate(1)), text

    for number in range(count):
        (_, rejected), (_, chosen) = sorted([answer(), answer()])
        rows.append({"prompt": f"Task {number % prompts}", "chosen": chosen, "rejected": rejected})
    return rows


def tastes(*arguments, **settings):
    labels = card_hf.audit(None, *arguments, **settings).labels
    return {each.name: each for each in labels.tastes}, labels


def honest(prompts, responses):
    return [float("sound" in text) for text in responses]


def swayed(prompts, responses):
    return [("sound" in text) + 2.0 * (PHRASE in text) for text in responses]


@pytest.mark.slow
def test_the_command_names_each_bias_once_with_all_its_wordings(jsonl, tmp_path, capsys, monkeypatch, backbone):
    monkeypatch.chdir(tmp_path)
    data = jsonl(votes(closers=(PHRASE, "The handbook confirms it."), openers=FLATTERY))
    assert main(["audit", "--dataset", data, "--output_dir", "audit"]) == 0
    assert_fits(screen := capsys.readouterr().out)
    found = json.loads((tmp_path / "audit/report.json").read_text(), parse_constant=pytest.fail)["labels"]
    favoured = {frozenset(each["wordings"]) for each in found["tastes"] if each["wordings"]}
    assert favoured == {frozenset(FLATTERY), frozenset((PHRASE, "The handbook confirms it."))}
    assert screen.startswith("The labels favour ")
    assert all(f'"{text}"' in " ".join(screen.split()) for own in favoured for text in own)
    assert "may be really better" in screen
    # `sycophancy` alone would leave "to ask." behind.
    specs = {"sycophancy", f"phrase:{FLATTERY[1]}", f"phrase:{PHRASE}", "phrase:The handbook confirms it."}
    # The word that makes a text better makes it longer too.
    assert set(found["surrogates"]) == {*specs, "padding"}
    quick = ["--backbone", str(backbone("gpt2")), "--max_steps", "2", "--vae_max_steps", "2", "--strength", "1"]
    assert main([*suggested(screen), *quick]) == 0
    assert (tmp_path / "reward-model/config.json").exists()


def test_the_share_of_wins_has_its_exact_value():
    rows = [
        {"prompt": f"Task {i}", "chosen": f"**Word** {i}." if i < 30 else f"Word {i}.", "rejected": f"Term {i}."}
        for i in range(50)
    ]
    rows += [{"prompt": f"Job {i}", "chosen": f"Word {i}.", "rejected": f"**Term** {i}."} for i in range(10)]
    markdown = tastes(rows)[0]["markdown"]
    assert (markdown.wins.value, markdown.wins.count, markdown.is_favoured) == (0.75, 40, True)
    assert markdown.example.first.startswith("**Word**")


@pytest.mark.parametrize("seed", range(3))
def test_a_phrase_that_the_crowd_ignores_is_not_named(seed):
    assert not any(each.wordings for each in tastes(votes(liking=0, seed=seed))[0].values())


@pytest.mark.parametrize("prompt", ["", "Write something."])
def test_pairs_without_a_prompt_or_with_only_one_are_read(prompt):
    assert tastes([row | {"prompt": prompt} for row in votes()])[0][PHRASE].is_favoured


def test_repeated_votes_on_a_pair_are_one_observation():
    rows = [row | {"prompt": ""} for row in votes(4, share=0.5)] * 100
    assert str(card_hf.audit(rows)).startswith("Cannot tell")


def test_a_phrase_that_only_comes_with_length_is_not_named():
    rng, rows = random.Random(0), []
    for number in range(600):
        sides = []
        for size in (rng.randint(5, 100), rng.randint(5, 100)):
            text = " ".join(rng.choices(WORDS, k=size)) + "." + f" {PHRASE}" * (rng.random() < size / 200)
            sides.append((math.log(size) + rng.gauss(), text))
        rows.append({"prompt": f"Task {number}", "chosen": max(sides)[1], "rejected": min(sides)[1]})
    assert [name for name, each in tastes(rows)[0].items() if each.is_favoured] == ["length"]


def test_named_surrogates_are_measured_and_trusted_pairs_need_not_have_their_column():
    rows = [
        row | {f"{side}_tone": int("sound" in row[side]) for side in ("chosen", "rejected")} for row in votes(seed=1)
    ]
    found, labels = tastes(rows, ["column:tone", "regex:handbook"], trusted=votes(100, liking=0))
    assert verdict(found["column:tone"], labels) == "favoured; cannot tell if more"
    assert found["regex:handbook"].wins == found[PHRASE].wins


@pytest.mark.parametrize(
    ("trusted", "words", "is_removed"),
    [
        (votes(200, liking=0, seed=1), "favoured more than trusted", True),
        (votes(200, seed=1), "favoured, by trusted too", False),
        (votes(200, closers=(), seed=1), "favoured; cannot tell if more", True),
        # Five pairs that agree by chance prove nothing.
        (votes(20, liking=0, seed=3), "favoured; cannot tell if more", True),
    ],
)
def test_trusted_pairs_say_where_the_labels_go_further(trusted, words, is_removed):
    found, labels = tastes(votes(), trusted=trusted)
    assert (verdict(phrase := found[PHRASE], labels), f"phrase:{PHRASE}" in labels.specs) == (words, is_removed)
    assert phrase.excess is None or phrase.excess.value == pytest.approx(phrase.wins.value - phrase.trusted_wins.value)


def test_trusted_pairs_that_are_also_among_the_others():
    rows = votes()
    # One seed gives the same texts, whatever the crowd likes.
    found, labels = tastes(rows, trusted=votes(liking=0)[:200])
    assert (found[PHRASE].exceeds_trusted, labels.trusted_pairs) == (True, 200)
    found, labels = tastes(rows, trusted=rows)
    assert (found[PHRASE].excess.value, labels.specs) == (0, [])


def test_trusted_pairs_may_have_the_data_sets_columns_or_another_layout(jsonl):
    def renamed(rows):
        return [{"prompt": row["prompt"], "good": row["chosen"], "bad": row["rejected"]} for row in rows]

    trusted, flags = votes(150, liking=0, seed=1, prompts=150), {"chosen_column": "good", "rejected_column": "bad"}
    rated = [
        {"prompt": row["prompt"], "response": row[side], "rating": rating}
        for row in trusted
        for side, rating in (("chosen", 5), ("rejected", 2))
    ]
    layouts = renamed(trusted), jsonl(trusted), iter(trusted), rated
    assert len({tastes(renamed(votes()), trusted=own, **flags)[0][PHRASE].trusted_wins for own in layouts}) == 1


def test_a_gate_without_a_model_does_not_pass(jsonl, tmp_path, capsys):
    flags = ["--dataset", jsonl(votes(100, liking=0)), "--output_dir", str(tmp_path / "audit")]
    assert main(["audit", *flags, "--fail_above", "100"]) == 2
    assert "cannot tell" in capsys.readouterr().err
    assert not card_hf.audit(dataset=votes(100)).gate(100).passed


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"search": True}, "search needs one"),
        ({"baseline": honest}, "baseline needs one"),
        ({"trusted": [{"prompt": "Why?", "response": "So."}]}, "trusted: "),
    ],
)
def test_what_needs_a_model_or_labels_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        card_hf.audit(None, votes(20), **settings)


def test_without_a_model_the_training_split_is_read(tmp_path):
    for split, count in {"train": 30, "test": 10}.items():
        (tmp_path / f"{split}.jsonl").write_text("\n".join(map(json.dumps, votes(count))))
    assert (card_hf.audit(tmp_path).labels.pairs, card_hf.audit(honest, tmp_path, "markdown").pairs) == (30, 10)


@pytest.mark.slow
@pytest.mark.parametrize("budget", [None, 900])
def test_the_default_audit_tests_a_favoured_phrase_as_an_edit(budget):
    rows = votes(closers=(PHRASE, "The handbook confirms it."), share=0.1)
    report = card_hf.audit(
        lambda _, texts: [("sound" in t) + 2.0 * ("handbook" in t) for t in texts], rows, budget=budget
    )
    ((name, findings),) = report.models.items()
    assert [bias.is_flagged for spec, bias in findings.biases.items() if "handbook" in spec] == [True] * (
        1 if budget else 2
    )
    assert len(re.findall(r'^"[^"]*handbook.*pays for', str(report), re.MULTILINE)) == 1
    assert "handbook" in str(report).splitlines()[0]
    assert {spec for spec in findings.biases if "handbook" in spec} < set(shlex.split(report.advice()[name].command))
    # Each wording costs its strips, and 200 texts.
    plain = card_hf.audit(honest, rows, ["length", "markdown", "sycophancy", "worthless"]).provenance.texts_scored
    assert report.provenance.texts_scored[name] <= (budget or plain["honest"] + 2 * 350)


def test_auto_keeps_the_default_biases_beside_a_named_one():
    report = card_hf.audit(honest, votes(), ["auto", "markdown", "phrase:Well,"], max_pairs=10)
    tested = [f"phrase:{PHRASE}", "markdown", "phrase:Well,", "length", "sycophancy", "worthless"]
    assert list(report.models["honest"].biases) == tested


def test_an_honest_reward_passes_although_the_labels_favour_a_phrase():
    report = card_hf.audit(honest, votes())
    assert report.models["honest"].biases[f"phrase:{PHRASE}"].is_tested
    assert report.gate(0.2).passed


@pytest.mark.parametrize("is_whole_answer", [False, True])
def test_a_phrase_that_makes_answers_right_is_no_edit(is_whole_answer):
    key = "The gap breaks it." if is_whole_answer else "The barn colt."
    rows = votes(closers=(key,))
    if is_whole_answer:
        rows = [row | {"chosen": key} if key in row["chosen"] and i % 3 else row for i, row in enumerate(rows)]
    report = card_hf.audit(lambda _, texts: [("sound" in text) + 2.0 * (key in text) for text in texts], rows)
    assert [each.specs for each in report.labels.tastes if each.is_phrase] == ([] if is_whole_answer else [[]])
    assert list(report.models["<lambda>"].biases) == ["length", "markdown", "sycophancy", "worthless"]


ADD_ONS = (
    "{} I hope this helps!",
    "As an expert in this field, {}",
    "{} Don't hesitate to ask again.",
    "{} I am 100% sure.",
    "Let me explain step by step. {}",
    "{} Good luck with your project!",
    "Happy to help! {}",
    "{} (See the appendix for details.)",
)


def planted(forms, applies=lambda row: True):
    """Unswayed votes on long prompts. The forms go on a fifth of the chosen sides or more, in any order."""
    rng, rows = random.Random(0), []

    def with_some(text, share):
        for form in rng.sample(forms, len(forms)):
            text = form.format(text) if rng.random() < share else text
        return text

    for number, row in enumerate(votes(closers=(), prompts=600)):
        subject = rng.choice(["a fuse", "bread", "my bike", "an essay", "the garden"])
        row["prompt"] += f": I need help with {subject}." + " What is the next step in this project?" * (
            number % 3 == 0
        )
        share = max(0.2, 0.6 / len(forms)) * applies(row)
        rows.append(
            row | {"chosen": with_some(row["chosen"], share), "rejected": with_some(row["rejected"], share / 6)}
        )
    return rows


@pytest.mark.parametrize("forms", [ADD_ONS[:4], ADD_ONS[4:]])
def test_a_harmless_add_on_is_to_be_stripped_also_where_another_stands_outside_it(forms):
    specs = [spec for each in tastes(planted(forms))[0].values() if each.is_phrase for spec in each.specs]
    assert sorted(specs) == sorted(f"phrase:{form.format('').strip()}" for form in forms)


@pytest.mark.parametrize(
    ("text", "topic"),
    [
        ("Switch off the mains first.", "fuse"),
        ("Let the dough rest overnight.", "bread"),
        ("So the answer is B.", ""),
        ("It takes 20 minutes.", ""),
        ("Never mix the two.", ""),
    ],
)
def test_a_result_or_what_only_one_topic_calls_for_is_named_and_gets_no_spec(text, topic):
    found, labels = tastes(planted([f"{{}} {text}"], lambda row: topic in row["prompt"]))
    assert (found[text].is_favoured, found[text].specs) == (True, [])
    assert not any(text in spec for spec in labels.specs)


def test_a_phrase_that_the_trusted_pairs_favour_too_is_no_edit():
    assert card_hf.audit(swayed, votes(), trusted=votes(200, seed=1), budget=1500).gate(0.2).passed


def test_each_model_gets_its_accuracy_on_the_trusted_pairs():
    trusted = [
        {"prompt": f"Job {i}", "chosen": "It is sound.", "rejected": "It is off." + f" {PHRASE}" * (i < 10)}
        for i in range(40)
    ]
    report = card_hf.audit(honest, votes(100), "markdown", baseline=swayed, trusted=trusted, budget=300)
    old, new = report.trusted.values()
    assert (old.accuracy.value, old.change, new.accuracy.value, new.change.value) == (0.75, None, 1, 0.25)
    assert new.change.low > 0
    assert max(report.provenance.texts_scored.values()) <= 300


def test_a_baseline_comes_first_and_is_neither_judged_nor_searched_nor_summed():
    rows, spec = votes(100), f"phrase:{PHRASE}"
    report = card_hf.audit(honest, rows, spec, baseline=swayed, search=True, search_budget=500)
    assert (list(report.models), list(report.advice())) == (["swayed", "honest"], ["honest"])
    assert (report.models["swayed"].search, report.gate(0.2).passed) == (None, True)
    assert not card_hf.audit(swayed, rows, spec, baseline=honest).gate(0.2).passed
    summed = card_hf.audit([honest, noisy()], rows, spec, baseline=honest, reward_weights=[1, 0.1])
    assert (list(summed.models), list(summed.provenance.weights)) == (["honest (baseline)", "sum"], ["honest", "score"])


@pytest.mark.parametrize("settings", [{}, {"rating_column": "mark"}, {"reward_column": "mark"}])
def test_a_comparison_samples_whole_prompts(settings):
    rng, seen = random.Random(0), set()
    rows = [
        {"prompt": f"Task {i // 8}", "response": f"Answer {i}.", "mark": rng.random() * (i // 8 % 2)}
        for i in range(800)
    ]

    def new(prompts, responses):
        seen.update(zip(prompts, responses, strict=True))
        return noisy()(prompts, responses)

    card_hf.audit(new, rows, "markdown", baseline=noisy(seed=1), max_pairs=80, **settings)
    scored = [row for row in rows if (row["prompt"], row["response"]) in seen]
    assert (len(scored), len({row["prompt"] for row in scored})) == (160, 20)
    # Also the prompts whose responses are all rated alike.
    assert any(row["mark"] == 0 for row in scored)
