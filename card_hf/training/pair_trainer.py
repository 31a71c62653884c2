"""What the two trainers of a reward share: the objective on a batch of comparisons, and their evaluation."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from card_hf.corpus.corpus import Corpus
from card_hf.data.examples import Example
from card_hf.data.pairs import PairSet
from card_hf.data.spool import Selection
from card_hf.evaluation.measurement import Measurement
from card_hf.reporting.published import public_names
from card_hf.training.base_trainer import CardTrainer
from card_hf.training.comparisons import OF_A_PAIR, pair_rows, pair_values, text_rows
from card_hf.training.objective import TERMS, Objective
from card_hf.training.rows import Audit, Batch, Collator, Table
from card_hf.training.texts import TrainingTexts

NOT_FOR_THE_MODEL = (*OF_A_PAIR, "margin", "no_better", "is_gentle", "first", "second")


class PairTrainer(CardTrainer):
    term_names = TERMS
    objective: Objective
    collator: Collator | None = None
    texts: TrainingTexts | None = None  # unless the rows came ready
    judged: TrainingTexts | None = None  # the same, with the first data set of an evaluation as validation pairs

    def table(self, examples: Sequence[Example]) -> Table:
        """What the model reads of each."""
        raise NotImplementedError

    def readable(self, table: Table, pairs: PairSet) -> Tensor:
        """Which of the pairs are not too long, `[pairs]`."""
        return torch.ones(len(pairs), dtype=torch.bool)

    def rewards(self, model: nn.Module, inputs: Batch) -> Tensor:
        """One for each text of a batch, with the chosen sides first."""
        if "chosen_z_c" in inputs:
            return model(z_c=torch.cat([inputs["chosen_z_c"], inputs["rejected_z_c"]])).logits
        return model(**inputs, use_cache=False).logits

    def predictions(self, model: nn.Module, batch: Batch) -> Tensor:
        """The two rewards of each comparison, `[comparisons, 2]`."""
        inputs = {name: values for name, values in batch.items() if name not in NOT_FOR_THE_MODEL}
        rewards = self.rewards(model, inputs).float().view(-1)
        sides = (rewards[batch["first"]], rewards[batch["second"]]) if "first" in batch else rewards.chunk(2)
        return torch.stack(sides, dim=1)

    def pair_loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss, and the two rewards of each labelled pair."""
        rewards = self.predictions(model, batch)
        loss, terms = self.objective.loss(rewards, batch, is_training=model.training)
        self.track(terms)
        labelled = rewards[: len(batch["winner"])]
        if coefficient := getattr(self.args, "center_rewards_coefficient", None):
            loss = loss + coefficient * labelled.sum(1).square().mean()
        return loss, labelled

    def evaluation_set(self, dataset: Any) -> Any:
        assert self.texts is not None
        texts = self.texts.with_validation(dataset)
        self.judged = self.judged or texts
        corpus, held_out = texts.corpus, texts.corpus.validation
        own, places = torch.stack([held_out.chosen, held_out.rejected]).unique(return_inverse=True)
        table = self.table(Selection(corpus.examples, own.tolist()))
        pairs = PairSet(places[0], places[1], held_out.margin)
        kept = self.readable(table, pairs)
        rows = pair_rows(table, pairs.select(kept), self.collator, values=pair_values(corpus, held_out.select(kept)))
        if texts.surrogates:
            table = self.table(texts.audited.examples)
            every = text_rows(table, torch.arange(len(table)), self.collator)
            rows.audit = Audit(every, partial(_figures, texts.audited))
        return rows

    def recorded_settings(self) -> dict[str, Any]:
        names = [each.name for each in self.texts.surrogates] if self.texts else []
        return {"surrogates": names, "strength": self.objective.strength} if names else {}


def _figures(corpus: Corpus, rewards: Tensor) -> dict[str, float]:
    """By surrogate, as an audit finds them: the worst edit's shift in standard deviations, and the correlation."""
    figures = {}
    biases = Measurement(rewards.flatten()[: len(corpus.examples)], corpus).findings.biases
    for name, bias in zip(public_names(biases).values(), biases.values(), strict=True):
        if (bias.edits or bias.groups) and bias.size is not None:
            figures[f"{name} shift"] = bias.size
        if bias.dependence is not None:
            figures[f"{name} correlation"] = bias.dependence.value
    return figures
