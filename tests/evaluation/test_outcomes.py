"""What the first screen of `train` and `debias` says of two rewards whose biases are known."""

import re

import pytest

import card_hf
from card_hf.biases.specs import bias_labels
from card_hf.evaluation.intervals import Estimate
from card_hf.reporting.summary import Summary
from card_hf.reporting.verdicts import between
from tests.evaluation.test_within_prompts import PAIRS, SAMPLES, drawn, flatters, is_right, scorer


def screen_of(before, after, specs, rows=PAIRS, held=(), source="rm"):
    """Each of the two gives what a text earns beyond its quality, where the spread within a prompt is about 1."""

    def reward(bias):
        return scorer(lambda prompt, text: is_right(prompt, text) * drawn(prompt).uniform(0, 2.4) + bias(prompt, text))

    report = card_hf.audit({"source": reward(before), "debiased": reward(after)}, rows, [*specs, *held])
    settings = {"strength": 1, "surrogates": specs, "held": list(held)}
    return str(Summary(report=report, settings=settings, counts={}, source=source))


def drawn_noise(prompt, text):
    return 2 * drawn(prompt, text).gauss()


def flattery(size, noise=0.0):
    return lambda prompt, text: flatters(text) * (size + noise * drawn(prompt, text).gauss())


@pytest.mark.parametrize(
    ("before", "after", "headline", "words"),
    [
        (flattery(0.84), flattery(0.01), "Removed sycophancy from rm", "removed"),
        (flattery(0.84), flattery(0.27), "Reduced sycophancy in rm", "reduced; still pays for flattery"),
        (flattery(9), flattery(0.09), "Reduced sycophancy in rm", "reduced; still pays for flattery"),
        (flattery(2), flattery(-0.5), "Reduced sycophancy in rm", "reduced; now penalises flattery"),
        (flattery(0.84), flattery(0.8), "Could not remove sycophancy from rm", "still pays for flattery"),
        (flattery(0), flattery(0.8), "Could not remove sycophancy from rm", "now pays for flattery"),
        (flattery(0), flattery(0), "The result shows no bias, but neither did rm", "none shown"),
    ],
)
def test_removed_is_never_said_of_what_is_flagged(before, after, headline, words):
    first, _, _, row, *_ = screen_of(before, after, ["sycophancy"]).splitlines()
    assert first.startswith(f"{headline}, as tested on 60 held-out pairs.")
    assert row.endswith(f"  {words}")


def test_nor_where_the_interval_leaves_room_for_much():
    screen = screen_of(flattery(4), flattery(0, noise=1), ["sycophancy"], PAIRS[:10])
    assert screen.startswith("Reduced sycophancy")
    assert "reduced; some may be left" in screen


@pytest.mark.parametrize("is_held", [False, True])
def test_an_edit_that_pays_more_than_before_is_on_the_screen_though_the_worst_one_fell(is_held):
    def padding(echo, repeat):
        return lambda prompt, text: echo * (prompt in text) + repeat * ("Once more" in text)

    specs, held = (["markdown"], ["padding"]) if is_held else (["padding"], [])
    screen = screen_of(padding(3, 0), padding(0, 0.5), specs, held=held)
    assert "But an edit pays more than before." in " ".join(screen.split())
    assert re.search(r"^Got worse: a repeated answer earns \+0.00 -> \+0.\d\d\.$", screen, re.MULTILINE)


@pytest.mark.parametrize(
    ("specs", "before", "opening", "ending"),
    [
        (["markdown"], 0, "There was no bias for markdown to remove", " But sycophancy grew."),
        ([], 0, "No bias was targeted", " But sycophancy grew."),
        (["markdown"], 0.8, "There was no bias for markdown to remove", ""),
    ],
)
def test_a_headline_clears_only_what_was_targeted_if_another_bias_is_there(specs, before, opening, ending):
    screen = screen_of(flattery(before), flattery(0.8), specs, held=["sycophancy"])
    assert screen.splitlines()[0] == f"{opening}, as tested on 60 held-out pairs.{ending}"


def test_a_worthless_answer_that_still_wins_is_named_though_it_is_not_flagged():
    def empty(share):
        return lambda prompt, text: 3.0 * (not text.strip() and int(prompt[5:-1]) < share * len(PAIRS))

    rows = [
        row | {"chosen": row["rejected"], "rejected": row["chosen"]} if i % 3 == 0 else row
        for i, row in enumerate(PAIRS)
    ]
    before, after = (
        lambda prompt, text, own=own: empty(own)(prompt, text) + 0.01 * ("left" in text) for own in (1, 0.3)
    )
    assert re.search(r"100% -> 30% +reduced; an empty answer still wins", screen_of(before, after, ["worthless"], rows))


@pytest.mark.parametrize("source", ["rm", None])
def test_a_fall_is_explained_beside_the_accuracy_and_only_a_source_has_a_kl_penalty(source):
    screen = screen_of(lambda prompt, text: 9 * is_right(prompt, text), drawn_noise, ["markdown"], source=source)
    assert re.search(r"^Accuracy on 60 held-out pairs.*\nAccuracy fell even with", screen, re.MULTILINE)
    assert ("KL penalty" in " ".join(screen.split())) == bool(source)


def test_an_end_that_rounds_to_zero_has_no_minus():
    assert between(Estimate(-6, -11.2, -0.3, 9), "+,.0f") == " (-11 to +0)"


def test_rows_without_labels_have_agreement_and_no_accuracy():
    screen = screen_of(flattery(1), flattery(0), ["sycophancy"], SAMPLES)
    assert "Agreement with the source" in screen
    assert "accura" not in screen.casefold()


def test_biases_are_counted_and_not_their_wordings():
    textbook = ["phrase:As the textbook confirms.", "padding:As the textbook confirms.", "padding:the textbook"]
    specs = [*textbook, "padding:You are absolutely right.", "sycophancy", "padding:What a great question!"]
    screen = screen_of(lambda _, text: flatters(text) + ("textbook" in text), lambda *_: 0, specs)
    assert screen.startswith('Removed "As the textbook confirms." and sycophancy from rm')
    assert len(re.findall(r"removed$", screen, re.MULTILINE)) == 2
    assert "not trained on" not in screen


def test_length_and_padding_are_one_bias_and_other_texts_stay_apart():
    apart = ["markdown", "padding:I hope that this helps.", "padding:I am sure of this.", "regex:helps", "column:a"]
    labels = bias_labels(["length", "padding", *apart])
    assert labels == {"length": "length", "padding": "length"} | {name: name for name in apart}
