"""The parts of a stock classifier's loss that outlast a batch: the offset, and HSIC between reward and surrogates."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from card_hf.corpus.corpus import Corpus
from card_hf.evaluation.controlled import bradley_terry_weights
from card_hf.features.tables import save_atomically
from card_hf.training.checkpoints import checkpoint_folder
from card_hf.vae.hsic import unbiased_dependence

FILE = "running_terms.safetensors"
FEWEST_TEXTS, MOST_TEXTS = 32, 256
# The offset's learning rate is 1 for a batch of this many pairs, and less for a smaller one.
PAIRS_FOR_A_WHOLE_STEP = 80


class RunningTerms(TrainerCallback):
    """Its state is part of a checkpoint, so that a resumed run goes on exactly.

    Args:
        weights: Where the offset starts, `[width]`, for all surrogates side by side.
        penalised: The columns of each surrogate that HSIC is for.
    """

    def __init__(self, weights: Tensor, penalised: Sequence[slice]) -> None:
        self.weights, self.penalised = weights, penalised
        self.recent = torch.zeros(0, 1 + len(weights))  # the reward and the surrogates of each text, the newest first

    @classmethod
    def of(cls, corpus: Corpus) -> "RunningTerms":
        values, pairs, penalised = corpus.values(), corpus.train, {each.name for each in corpus.without_twins}
        weights = bradley_terry_weights((values[pairs.chosen] - values[pairs.rejected]).double().numpy())
        ends = itertools.pairwise(itertools.accumulate((each.values.shape[1] for each in corpus.surrogates), initial=0))
        columns = [slice(*own) for each, own in zip(corpus.surrogates, ends, strict=True) if each.name in penalised]
        return cls(torch.from_numpy(weights).float(), columns)

    def offsets(self, values: Tensor) -> Tensor:
        """What the surrogates add to each pair's margin, from its two sides' `[pairs, 2, width]`."""
        self.weights = self.weights.to(values)
        return ((values[:, 0] - values[:, 1]) * self.weights).sum(1)

    def refit(self, margins: Tensor, values: Tensor) -> None:
        """One step of Bradley-Terry on the offset, beside the reward's `margins`, `[pairs]`.

        Fitted alone it is too small, as the quality that it cannot see is noise to it. The reward would take the rest.
        """
        surprise = torch.sigmoid(-margins.detach() - self.offsets(values))
        step = (surprise[:, None] * (values[:, 0] - values[:, 1])).sum(0)
        self.weights = self.weights + step / max(len(values), PAIRS_FOR_A_WHOLE_STEP)

    def dependence(self, rewards: Tensor, values: Tensor) -> Tensor:
        """Normalised HSIC, summed over the surrogates, for a batch's `[texts]` and `[texts, width]`.

        A large model's batch is far too small a sample, so the rewards of the latest batches join it.
        """
        sample = torch.cat([torch.cat([rewards[:, None], values], dim=1), self.recent.to(rewards)])
        sample = sample[: max(MOST_TEXTS, len(rewards))]
        self.recent = sample.detach()
        if len(sample) < FEWEST_TEXTS:
            return rewards.new_zeros(())
        found = torch.stack([unbiased_dependence(sample[:, :1], sample[:, 1:][:, own]) for own in self.penalised]).sum()
        # The gradient grows as the rewards' spread shrinks, and would drown the labels while the head is new.
        share = self.recent[:, 0].var().clamp(max=1)
        # Only this batch has one, which must stand for that of the whole sample.
        return found.detach() + (found - found.detach()) * share * len(sample) / len(rewards)

    @contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        before = self.weights, self.recent
        try:
            yield
        except Exception:
            self.weights, self.recent = before
            raise

    def load(self, checkpoint: str) -> None:
        if (path := Path(checkpoint, FILE)).exists():
            saved = load_file(path)
            self.weights, self.recent = saved["weights"], saved["recent"]

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if args.should_save:
            saved = {"weights": self.weights.cpu(), "recent": self.recent.cpu()}
            save_atomically(saved, checkpoint_folder(args, state) / FILE)
