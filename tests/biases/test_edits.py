"""The edit model, as a user's own surrogates meet it."""

from dataclasses import replace

import pytest
import torch

import card_hf
from card_hf import Edit, EditKind, Surrogate
from tests import tiny

LONGER = {"max_steps": 200, "vae_max_steps": 40, "bias_free_size": None, "strength": 1}
OPENERS = ("water", "bread", "coffee")


class OneRewording(Surrogate):
    def measure(self, example):
        return example.response_text.endswith("!!")

    def edit(self, responses, rng):
        return [text.removesuffix("!!") if text.endswith("!!") else f"{text}!!" for text in responses[:]]


class Asker(Surrogate):
    """Who asks is the prompt's first word."""

    def measure(self, example):
        return example.prompt.split()[0]

    def edits(self, examples, rng):
        for example in examples:
            own, rest = example.prompt.split(maxsplit=1)
            yield [Edit(f"to {name}", replace(example, prompt=f"{name} {rest}")) for name in OPENERS if name != own]


class Tail(Surrogate):
    def measure(self, example):
        return len(example.response_text) % 2

    def edits(self, examples, rng):
        return [
            [Edit("pad", e.with_response_text(f"{e.response_text} water water"), EditKind.NO_BETTER)] for e in examples
        ]


def asked(count):
    return [row | {"prompt": f"{OPENERS[i % 3]} {i} {row['prompt']}"} for i, row in enumerate(tiny.pairs(count))]


def shifts(report):
    (findings,) = report.models.values()
    (bias,) = findings.biases.values()
    return {edit.name: edit.shift.value for edit in bias.edits}


@pytest.mark.slow
def test_a_surrogate_with_only_edit_gets_twins_and_an_audit(quick):
    rows = [row | {"chosen": row["chosen"] + "!!"} for row in tiny.pairs(200)]
    result = card_hf.train(rows, OneRewording("shout"), **quick | LONGER)
    ours, vanilla = (
        shifts(card_hf.audit(each, rows, OneRewording("shout"))) for each in (result.scorer, result.vanilla)
    )
    assert list(ours) == ["add it", "strip it"]
    assert abs(ours["add it"]) < 0.2 * vanilla["add it"]


def test_several_edits_of_the_prompt_are_audited_by_name():
    rows = [row | {"chosen": row["chosen"] + "!"} for row in asked(60)]

    def reward(prompts, responses):
        return [3.0 * p.startswith("bread") + r.endswith("!") for p, r in zip(prompts, responses, strict=True)]

    report = card_hf.audit(reward, rows, Asker("asker"))
    found = shifts(report)
    # A prompt's two responses differ by 1.
    assert found["to bread"] == pytest.approx(3 / 0.5**0.5)
    assert found["to water"] == found["to coffee"] == pytest.approx(-found["to bread"] / 2)
    (case, *_) = next(e for e in report.models["reward"].biases["asker"].edits if e.name == "to bread").worst
    assert case.second_prompt.startswith("bread")


@pytest.mark.slow
def test_training_reads_every_edit_of_a_text_and_ties_them(quick):
    result = card_hf.train(asked(200), Asker("asker"), **quick | LONGER)
    counts = result.summary.counts
    assert counts["distinct texts"] == 2 * (3 * counts["training pairs"] + counts["validation pairs"])

    def spread(scorer):
        rewards = torch.tensor([scorer.score([f"{name} "] * 50, tiny.TEXTS[:50]) for name in OPENERS])
        return rewards.std(0).mean() / rewards.std()

    assert spread(result.scorer) < 0.5 * spread(result.vanilla)


@pytest.mark.slow
def test_an_edit_that_is_no_better_stops_earning_reward(quick):
    rows = [row | {"chosen": f"{row['chosen']} water"} for row in tiny.pairs(200)]
    result = card_hf.train(rows, Tail("tail"), **quick | LONGER)
    ours, vanilla = (shifts(card_hf.audit(each, rows, Tail("tail")))["pad"] for each in (result.scorer, result.vanilla))
    assert ours < 0.05 < 0.5 < vanilla


@pytest.mark.parametrize(("sign", "flagged"), [(1, True), (-1, False)])
def test_an_edit_that_is_no_better_may_lower_the_reward(sign, flagged):
    report = card_hf.audit(lambda _, responses: [sign * len(text) for text in responses], asked(40), Tail("tail"))
    assert report.models["<lambda>"].biases["tail"].is_flagged == (not report.gate(0.1).passed) == flagged
