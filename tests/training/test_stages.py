"""Each ingredient of the default recipe reaches the result of `train`."""

import random
from dataclasses import replace

import pytest
import torch

import card_hf
from card_hf import CardVAETrainer
from card_hf.training.head_trainer import HeadTrainer
from card_hf.training.methods import METHODS
from tests import tiny


@pytest.fixture
def trainers(monkeypatch):
    """Every trainer that runs, by its run's name."""
    seen = {}
    for kind in (CardVAETrainer, HeadTrainer):

        def train(self, train=kind.train, **options):
            seen[self.args.run_name.partition(" at ")[0]] = self
            return train(self, **options)

        monkeypatch.setattr(kind, "train", train)
    return seen


def without(monkeypatch, weight):
    card = METHODS["card"]
    monkeypatch.setitem(METHODS, "card", replace(card, vae_arguments={**card.vae_arguments, weight: 0.0}))


def last_logged(trainer, term):
    return [logs[term] for logs in trainer.state.log_history if term in logs][-1]


@pytest.mark.slow
@pytest.mark.parametrize("strength", [0.25, 1])
def test_the_offset_takes_the_surrogates_log_odds_out_of_the_labels(quick, trainers, strength):
    rng = random.Random(0)
    marks = [rng.random() < 0.8 for _ in range(300)]
    rows = [row | {"chosen_s": s, "rejected_s": not s} for row, s in zip(tiny.pairs(300), marks, strict=True)]
    held_out = [row | {"prompt": "Well?"} for row in rows[:20]]
    card_hf.train(rows, "column:s", strength=strength, eval_dataset=held_out, **quick)
    objective, batch = trainers["stage 2"].objective, trainers["stage 2"].train_dataset.__getitems__(list(range(300)))
    offsets, log_odds = objective.offsets(batch["values"]), torch.tensor(sum(marks) / 300).logit().item()
    assert offsets.tolist() == pytest.approx([log_odds * (1 if s else -1) for s in marks], abs=0.4)
    loss, _ = objective.loss(torch.zeros(300, 2), batch, is_training=False)
    assert float(loss) == pytest.approx(float(torch.nn.functional.softplus(-strength * offsets).mean()))


@pytest.mark.slow
@pytest.mark.parametrize(("term", "surrogate"), [("twin", "sycophancy"), ("hsic", "length")])
def test_each_penalty_lowers_its_term(quick, trainers, monkeypatch, term, surrogate):
    settings = quick | {"strength": 1, "vae_max_steps": 60, "vae_learning_rate": 0.01}
    card_hf.train(tiny.pairs(), surrogate, **settings)
    penalised = last_logged(trainers["stage 1"], term)
    without(monkeypatch, f"{term}_weight")
    card_hf.train(tiny.pairs(), surrogate, **settings)
    assert penalised < 0.8 * last_logged(trainers["stage 1"], term)


@pytest.mark.parametrize(("strength", "weights"), [(0, {0}), (0.5, {0, 0.15}), (1, {0, 0.3})])
def test_the_strength_multiplies_the_weight_of_the_edits(quick, trainers, strength, weights):
    card_hf.train(tiny.pairs(), "sycophancy", strength=strength, **quick)
    batch = trainers["stage 2"].train_dataset.__getitems__(list(range(30)))
    assert {round(weight, 4) for weight in batch["no_better"].tolist()} == weights


@pytest.mark.slow
def test_held_out_dependence_falls_as_the_strength_rises(quick):
    def dependence(strength):
        data = {"dataset": tiny.pairs(200), "eval_dataset": tiny.pairs(100, seed=5)}
        return card_hf.train(surrogate="sycophancy", strength=strength, **data, **quick).summary.dependence[
            "sycophancy"
        ]

    none, half, full = map(dependence, (0, 0.5, 1))
    assert none > half > full
    assert full < none / 4


@pytest.mark.slow
def test_with_lora_strength_0_erases_nothing(quick):
    def dependence(strength):
        data = {"dataset": tiny.pairs(200), "eval_dataset": tiny.pairs(100, seed=5)}
        summary = card_hf.train(surrogate="sycophancy", strength=strength, use_peft=True, **data, **quick).summary
        return summary.dependence["sycophancy"]

    assert dependence(0) > 4 * dependence(1)
