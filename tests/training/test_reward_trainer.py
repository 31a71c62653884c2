import math

import pytest
import torch
from transformers import TrainingArguments

from card_hf import CardConfig, CardRewardModel, CardRewardTrainer
from card_hf.training.objective import gentle_loss


def latent_pairs(n):
    first, second = torch.randn(2, n, 4)
    wins = (first[:, :1] > second[:, :1]).expand(-1, 4)
    return {"chosen_z_c": first.where(wins, second), "rejected_z_c": second.where(wins, first)}


@pytest.fixture
def trainer(tmp_path):
    torch.manual_seed(0)
    model = CardRewardModel(CardConfig(feature_size=6, bias_free_size=4))
    args = TrainingArguments(
        str(tmp_path), learning_rate=0.01, max_steps=60, per_device_train_batch_size=64, use_cpu=True, disable_tqdm=True
    )
    return CardRewardTrainer(model, args, latent_pairs(400), latent_pairs(200))


def test_learns_the_ranking_changes_only_the_mlp_and_calibrates(trainer):
    encoder = {name: tensor.clone() for name, tensor in trainer.model.latent_encoder.state_dict().items()}
    trainer.train()
    assert trainer.evaluate()["eval_accuracy"] > 0.95
    torch.testing.assert_close(trainer.model.latent_encoder.state_dict(), encoder, rtol=0, atol=0)
    rewards = trainer.model(
        z_c=torch.cat([trainer.train_dataset.columns[f"{side}_z_c"] for side in ("chosen", "rejected")])
    ).logits.detach()
    assert (float(rewards.mean()), float(rewards.std())) == pytest.approx((0, 1), abs=1e-2)


def test_the_margin_enters_the_loss(trainer):
    z_c = torch.randn(8, 4)
    tied = {"chosen_z_c": z_c, "rejected_z_c": z_c}
    assert trainer.evaluate(tied)["eval_loss"] == pytest.approx(math.log(2))
    with_margin = trainer.evaluate(tied | {"margin": torch.full((8,), 2.0)})
    assert with_margin["eval_loss"] == pytest.approx(math.log(1 + math.e**2))


def test_a_gap_is_regressed_on_and_a_row_that_is_no_better_costs_its_hinge(trainer):
    z_c = torch.randn(8, 4)
    tied = {"chosen_z_c": z_c, "rejected_z_c": z_c}
    assert trainer.evaluate(tied | {"gap": torch.full((8,), 2.0)})["eval_loss"] == pytest.approx(4)
    hinged = tied | {"margin": torch.tensor([0.0, 0.5] * 4), "no_better": torch.tensor([0.0, 3.0] * 4)}
    assert trainer.evaluate(hinged)["eval_loss"] == pytest.approx(math.log(2) + 1.5)


def test_padding_costs_nothing_unless_it_gains_and_little_for_a_small_gain():
    assert gentle_loss(torch.tensor([0.05, 0.0, -0.3, -3.0])).tolist() == pytest.approx([0, 0, 0.03, 3])
