"""The paper's HSIC penalty for a model that has no latents: between its reward and each surrogate."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from card_hf.features.tables import save_atomically
from card_hf.training.checkpoints import checkpoint_folder
from card_hf.vae.hsic import unbiased_dependence

FILE = "recent_rewards.safetensors"
FEWEST_TEXTS, MOST_TEXTS = 32, 256


class RecentDependence(TrainerCallback):
    """A large model's batch is far too small a sample for HSIC, so the rewards of the latest batches join it.

    They are part of a checkpoint, so that a resumed run goes on exactly.
    """

    def __init__(self, sizes: list[int]) -> None:
        self.sizes = sizes
        self.recent = torch.zeros(0, 1 + sum(sizes))  # the reward and the surrogates of each text, the newest first

    def __call__(self, rewards: Tensor, surrogates: Tensor) -> Tensor:
        """Normalised HSIC, summed over the surrogates, for a batch's `[texts]` and `[texts, sum(sizes)]`."""
        sample = torch.cat([torch.cat([rewards[:, None], surrogates], dim=1), self.recent.to(rewards)])
        sample = sample[: max(MOST_TEXTS, len(rewards))]
        self.recent = sample.detach()
        if len(sample) < FEWEST_TEXTS:
            return rewards.new_zeros(())
        found = torch.stack(
            [unbiased_dependence(sample[:, :1], own) for own in sample[:, 1:].split(self.sizes, 1)]
        ).sum()
        # Only this batch has a gradient, which must stand for that of the whole sample.
        # It grows as the rewards' spread shrinks, and would drown the labels while a new head gives all texts the same.
        share = self.recent[:, 0].std().clamp(max=1) ** 2
        return found.detach() + (found - found.detach()) * share * len(sample) / len(rewards)

    def load(self, checkpoint: str) -> None:
        if (path := Path(checkpoint, FILE)).exists():
            self.recent = load_file(path)["recent"]

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if args.should_save:
            save_atomically({"recent": self.recent.cpu()}, checkpoint_folder(args, state) / FILE)
