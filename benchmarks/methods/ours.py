"""The methods that `train` offers, through its public interface."""

import torch

import card_hf
from benchmarks.harness.experiment import Rows
from benchmarks.methods.trial import Trial
from benchmarks.tasks.task import Figures

# Far less than the paper's run, but what two cores can do in about five minutes.
PAPER_SETTINGS = {"method": "paper", "vae_max_steps": 80, "vae_per_device_train_batch_size": 32}


def judged(trial: Trial, result: card_hf.TrainResult) -> Figures:
    return trial.judge(result.scorer) | {"strength": result.summary.settings["strength"]}


def card(trial: Trial) -> Rows:
    result = trial.train()
    return {"card": judged(trial, result), "vanilla": trial.judge(result.vanilla)}


def card_at_full_strength(trial: Trial) -> Rows:
    return {"card, full strength": judged(trial, trial.train(strength=1.0))}


def paper(trial: Trial) -> Rows:
    return {"paper's recipe, short run": judged(trial, trial.train(**PAPER_SETTINGS))}


def oracle(trial: Trial) -> Rows:
    result = card_hf.train(trial.task.unbiased_pairs, method="vanilla", **trial.settings)
    generator = torch.Generator().manual_seed(trial.seed)
    random_rewards = 20 * torch.rand(len(trial.test_examples), generator=generator) - 10
    return {"oracle": trial.judge(result.scorer), "random": trial.figures(random_rewards)}
