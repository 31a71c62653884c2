"""Each ingredient of the default recipe reaches the result of `train`."""

import random
from dataclasses import replace

import pytest
import torch

import card_hf
from card_hf import CardConfig, CardRewardModel, CardRewardTrainer, CardVAETrainer
from card_hf.training.methods import METHODS
from card_hf.training.stage_two import HeadOnly
from tests import tiny


@pytest.fixture
def trainers(monkeypatch):
    """Every trainer that runs, by its run's name."""
    seen = {}
    for kind in (CardVAETrainer, CardRewardTrainer):

        def train(self, train=kind.train, **options):
            seen[self.args.run_name] = self
            return train(self, **options)

        monkeypatch.setattr(kind, "train", train)
    return seen


def without(monkeypatch, weight):
    card = METHODS["card"]
    monkeypatch.setitem(METHODS, "card", replace(card, vae_arguments={**card.vae_arguments, weight: 0.0}))


def last_logged(trainer, term):
    return [logs[term] for logs in trainer.state.log_history if term in logs][-1]


@pytest.mark.parametrize(("strength", "share"), [(0, 0), (0.25, 0.5), (0.5, 1), (1, 1)])
def test_the_offset_takes_the_surrogates_log_odds_out_of_the_labels(quick, trainers, strength, share):
    rng = random.Random(0)
    marks = [rng.random() < 0.8 for _ in range(300)]
    rows = [row | {"chosen_s": s, "rejected_s": not s} for row, s in zip(tiny.pairs(300), marks, strict=True)]
    card_hf.train(rows, "column:s", strength=strength, eval_dataset=rows[:20], **quick)
    margins = trainers[f"stage2-strength-{strength:g}"].train_dataset.source["margin"]
    log_odds = torch.tensor(sum(marks) / 300).logit().item()
    assert margins.tolist() == pytest.approx([share * log_odds * (-1 if s else 1) for s in marks], abs=0.01)


@pytest.mark.parametrize(("term", "surrogate"), [("twin", "sycophancy"), ("hsic", "length")])
def test_each_penalty_lowers_its_term(quick, trainers, monkeypatch, term, surrogate):
    settings = quick | {"strength": 1, "vae_max_steps": 60, "vae_learning_rate": 0.01}
    card_hf.train(tiny.pairs(120), surrogate, **settings)
    penalised = last_logged(trainers["stage1"], term)
    without(monkeypatch, f"{term}_weight")
    card_hf.train(tiny.pairs(120), surrogate, **settings)
    assert penalised < 0.8 * last_logged(trainers["stage1"], term)


@pytest.mark.parametrize(("strength", "copies"), [(0, 1), (0.25, 4)])
def test_stage_two_reads_the_twins_at_any_strength_above_0(quick, trainers, strength, copies):
    result = card_hf.train(tiny.pairs(), "sycophancy", strength=strength, **quick)
    rows = len(trainers[f"stage2-strength-{strength:g}"].train_dataset)
    assert rows == copies * result.summary.counts["training pairs"]


@pytest.mark.parametrize(("use_peft", "weights"), [(False, (0.3, 1.0)), (True, (0.15, 0.5))])
def test_the_strength_acts_once_in_stage_one(quick, trainers, use_peft, weights):
    result = card_hf.train(tiny.pairs(20), "sycophancy", strength=0.5, use_peft=use_peft, **quick)
    assert (trainers["stage1"].args.hsic_weight, trainers["stage1"].args.twin_weight) == weights
    trained, kept = (model.latent_encoder.bias_free.output.weight for model in (result.vae, result.model))
    assert torch.equal(trained, kept) == use_peft


@pytest.mark.slow
def test_with_lora_strength_0_erases_nothing(quick):
    def dependence(strength):
        data = {"dataset": tiny.pairs(200), "eval_dataset": tiny.pairs(100, seed=5)}
        summary = card_hf.train(surrogate="sycophancy", strength=strength, use_peft=True, **data, **quick).summary
        return summary.validation["card"].surrogates["sycophancy"].latent_dependence

    assert dependence(0) > 4 * dependence(1)


def test_stage_two_checkpoints_keep_the_names_and_config_of_format_1():
    whole = CardRewardModel(CardConfig(feature_size=8, encoder_type="identity"))
    head = HeadOnly(whole.score, 8)
    assert head.config.to_dict() == whole.config.to_dict()
    assert list(head.state_dict()) == [name for name in whole.state_dict() if name.startswith("score.")]
