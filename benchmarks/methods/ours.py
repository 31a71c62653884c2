"""The methods that `train` offers, through its public interface."""

import torch
from torch import Tensor

import card_hf
from benchmarks.harness.experiment import Rows
from benchmarks.methods.head import fit_head
from benchmarks.methods.trial import Trial
from benchmarks.tasks.task import Figures


def judged(trial: Trial, result: card_hf.TrainResult) -> Figures:
    return trial.judge(result.scorer) | {"strength": result.summary.settings["strength"]}


def card(trial: Trial) -> Rows:
    result = trial.train()
    return {"card": judged(trial, result), "vanilla": trial.judge(result.vanilla)}


@torch.no_grad()
def _latents(result: card_hf.TrainResult, features: Tensor) -> list[Tensor]:
    return [part.cpu() for part in result.model.encode(features=features.to(result.model.device))]


def other_latents(trial: Trial, result: card_hf.TrainResult, prefix: str) -> Rows:
    """The paper's ablation: the same reward MLP on z_s, and on both parts."""
    prepared, rows = trial.prepare(), {}
    z_c, z_s = _latents(result, torch.cat([prepared.stages.features, prepared.test_features]))
    for name, latents in (("z_s", z_s), ("z_c and z_s", torch.cat([z_c, z_s], dim=1))):
        head = fit_head(latents, prepared.stages.corpus.train, prepared.stages.corpus.validation, trial.seed)
        rows[f"{prefix}reward on {name}"] = trial.figures(head(latents[len(prepared.stages.features) :]))
    return rows


def oracle(trial: Trial) -> Rows:
    result = card_hf.train(trial.task.unbiased_pairs, method="vanilla", **trial.settings)
    generator = torch.Generator().manual_seed(trial.seed)
    random_rewards = 20 * torch.rand(len(trial.test_examples), generator=generator) - 10
    return {"oracle": trial.judge(result.scorer), "random": trial.figures(random_rewards)}
