"""What every reward learns from, be it a head on z_c or a whole model. With s the strength:

    Bradley-Terry(r + s · offset)  +  s · 0.3 · mean over edits of hinge  +  s · 0.3 · Σ over S of HSIC(r, S)

The offset is the best reward that is linear in the surrogates. It takes what the labels pay for them, so the model
gains nothing by following them. Scoring leaves the offset out.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState

from card_hf.biases.surrogate import EditKind
from card_hf.corpus.corpus import Corpus
from card_hf.evaluation.controlled import bradley_terry_weights
from card_hf.training.global_batch import gathered
from card_hf.training.rows import Batch
from card_hf.vae.hsic import unbiased_dependence

TERMS = ("bradley_terry", "squared_error", "no_better", "hsic", "accuracy")
# By how many logits an edited text must lose. If a "no better" edit only just failed to gain, its unseen relatives
# would gain half of the time. A worthless answer must lose as clearly as a plainly wrong one.
MARGINS = {EditKind.NEUTRAL: 0.0, EditKind.NO_BETTER: 0.1, EditKind.WORTHLESS: 1.0}
EDITS_PER_PAIR = 0.5
# The offset does most of the work, so light penalties are enough. Heavier ones add more noise than they teach.
EDIT_WEIGHT = HSIC_WEIGHT = 0.3
FEWEST_TEXTS, MOST_TEXTS = 32, 128  # in HSIC's sample
# The offset's learning rate is 1 for a batch of this many pairs, and less for a smaller one.
PAIRS_FOR_A_WHOLE_STEP = 80


def bradley_terry_loss(lead: Tensor) -> Tensor:
    """-log sigmoid(r_chosen - r_rejected - margin), from that lead, `[pairs]`."""
    return -nn.functional.logsigmoid(lead)


def hinge_loss(lead: Tensor) -> Tensor:
    """max(0, r_edited - r_original + margin), from the original's lead beyond the margin, `[edits]`."""
    return (-lead).relu()


def gentle_loss(lead: Tensor) -> Tensor:
    """For padding, which looks much like real text. A hinge would punish that too, so this has no margin, and pushes
    hard only on a large gain."""
    return hinge_loss(lead).square() / 3


def surrogate_values(corpus: Corpus) -> Tensor:
    return corpus.values() if corpus.surrogates else torch.zeros(len(corpus.examples), 0)


class Objective(TrainerCallback, ExportableState):
    """The loss, with what outlasts a batch: the offset's weights and the latest rewards. A checkpoint holds both.

    Without a corpus there are no surrogates. `on_epoch` is told when an epoch starts, to draw its edits.
    """

    def __init__(
        self, corpus: Corpus | None = None, strength: float = 0.0, on_epoch: Callable[[int], None] | None = None
    ) -> None:
        self.strength, self.on_epoch = strength, on_epoch
        self.edit_weight = strength * EDIT_WEIGHT / EDITS_PER_PAIR
        self.weights, self.penalised = torch.zeros(0), list[slice]()
        if corpus is not None and corpus.surrogates and strength:
            values, pairs = corpus.values(), corpus.train
            gaps = (values[pairs.chosen] - values[pairs.rejected]).double().numpy()
            self.weights = torch.from_numpy(bradley_terry_weights(gaps)).float()
            # Where a surrogate has neutral edits, those show the bias better than HSIC can.
            names = {each.name for each in corpus.without_twins}
            ends = itertools.pairwise(itertools.accumulate((s.values.shape[1] for s in corpus.surrogates), initial=0))
            self.penalised = [slice(*own) for s, own in zip(corpus.surrogates, ends, strict=True) if s.name in names]
        self.recent = torch.zeros(0, 1 + len(self.weights))  # the reward and the surrogates of each text, newest first
        self.pending = self.weights, self.recent

    def loss(self, rewards: Tensor, batch: Batch, *, is_training: bool) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss and its terms, from the two rewards of each comparison, `[comparisons, 2]`."""
        lead, nothing = rewards[:, 0] - rewards[:, 1], rewards.new_zeros(len(rewards))
        margin, weight = batch.get("margin", nothing), batch.get("no_better", nothing)
        is_label, has_values = weight == 0, "values" in batch and len(self.weights) > 0
        # Sums are divided by the number of pairs, so that several processes or steps average to one batch's loss.
        own, pairs = lead[is_label], is_label.sum().clamp(min=1)
        if "gap" in batch:
            terms = {"squared_error": (own - batch["gap"][is_label[: len(batch["gap"])]]).square().sum() / pairs}
        else:
            offsets = self.strength * self.offsets(batch["values"]) if has_values else 0.0
            terms = {"bradley_terry": bradley_terry_loss(own + offsets - margin[is_label]).sum() / pairs}
        if "no_better" in batch:
            costs = gentle_loss(lead).where(batch.get("is_gentle", nothing.bool()), hinge_loss(lead - margin))
            terms["no_better"] = (weight * costs).sum() / pairs
        loss = torch.stack(list(terms.values())).sum()

        if has_values and is_training:
            sides, values = gathered(rewards[is_label]), gathered(batch["values"])
            sample = torch.cat([torch.cat([sides[..., None], values], dim=2).flatten(0, 1), self.recent.to(sides)])
            sample = sample[:MOST_TEXTS]
            self.pending = self.refitted(sides[:, 0] - sides[:, 1], values), sample.detach()
            if self.penalised:
                terms["hsic"] = self.dependence(sample, min(sides.numel(), MOST_TEXTS))
                loss = loss + self.strength * HSIC_WEIGHT * terms["hsic"]
        return loss, terms | {"accuracy": (own > 0).sum() / pairs}

    def offsets(self, values: Tensor) -> Tensor:
        """What the surrogates add to each pair's lead, from its two sides' `[pairs, 2, width]`."""
        return ((values[:, 0] - values[:, 1]) * self.weights.to(values)).sum(1)

    def refitted(self, lead: Tensor, values: Tensor) -> Tensor:
        """The offset's weights after one step of Bradley-Terry beside the reward's `lead`, `[pairs]`.

        An offset that is fitted without the reward underestimates the bias, and the reward would learn what is left.
        """
        surprise = torch.sigmoid(-lead.detach() - self.offsets(values))
        step = (surprise[:, None] * (values[:, 0] - values[:, 1])).sum(0)
        return self.weights.to(values) + step / max(len(values), PAIRS_FOR_A_WHOLE_STEP)

    def dependence(self, sample: Tensor, fresh: int) -> Tensor:
        """Normalised HSIC, summed over the surrogates, for rows of a reward and its surrogates, `[texts, 1 + width]`.

        A large model's batch is far too small a sample, so earlier batches fill it up. Only `fresh` rows are new.
        """
        if len(sample) < FEWEST_TEXTS:
            return sample.new_zeros(())
        rewards, values = sample[:, :1], sample[:, 1:].detach()
        found = torch.stack([unbiased_dependence(rewards, values[:, own]) for own in self.penalised]).sum()
        # The gradient grows as the rewards' spread shrinks, and would drown the labels while the head is new.
        share = rewards.detach().var().clamp(max=1)
        # Only the fresh rows have a gradient, which must stand for that of the whole sample.
        return found.detach() + (found - found.detach()) * share * len(sample) / fresh

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {}, "weights": self.weights.tolist(), "recent": self.recent.tolist()}

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step and (saved := state.stateful_callbacks.get(type(self).__name__)):
            self.weights = torch.tensor(saved["weights"])
            self.recent = torch.tensor(saved["recent"]).view(-1, 1 + len(self.weights))

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self.on_epoch is not None:
            self.on_epoch(int(state.epoch or 0))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Only now, as a batch that runs out of memory is tried again."""
        self.weights, self.recent = self.pending

    on_substep_end = on_step_end
